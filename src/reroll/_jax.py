"""Everything that depends on JAX's private API or on its version."""

from typing import Any

import jax
from jax._src import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr

if not (0, 10, 2) <= jax.__version_info__[:3] < (0, 13):
    raise ImportError(
        f"reroll supports JAX 0.10.2 to 0.12.x, but JAX {jax.__version__} is installed. "
        'Run `pip install "jax>=0.10.2,<0.13"`.'
    )

# Later versions merged the two classes, so that any jaxpr may carry constants.
JAXPRS_ARE_CLOSED: bool = Jaxpr is ClosedJaxpr

is_outside_jax = source_info_util.is_user_filename


def as_closed(jaxpr: Any) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())
