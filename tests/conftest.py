import os
import tempfile

import jax
import pytest

# The environment is inherited by the processes that tests launch.
_cache = tempfile.TemporaryDirectory(prefix="reroll-tests-")
os.environ["REROLL_CACHE_DIR"] = os.path.join(_cache.name, "cache")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def nnx():
    """Flax 0.12.12's NNX cannot be imported on JAX 0.12.2. The run on the oldest JAX still covers it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
