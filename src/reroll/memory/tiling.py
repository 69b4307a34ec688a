"""The tiling pass: a program in, the program that holds less and the decisions out."""

import functools
import heapq
import warnings

from jax.extend.core import ClosedJaxpr

from reroll import _jax
from reroll.errors import MemoryLimitError, RewriteWarning
from reroll.graph.source import place_of
from reroll.memory.buffers import bytes_of, largest_array
from reroll.memory.call import Source, as_one_call
from reroll.memory.decision import TileDecision
from reroll.memory.estimate import estimate
from reroll.memory.fit import Fit, fit
from reroll.memory.gain import WORTH_TILING
from reroll.memory.refusal import refusal
from reroll.memory.sizes import round_up
from reroll.options import Options


def tile_arrays(jaxpr: ClosedJaxpr, options: Options) -> tuple[ClosedJaxpr, list[TileDecision]]:
    """Compute big intermediates block by block. Raises `MemoryLimitError` if a limit cannot be met."""
    if options.memory_limit is None and largest_array(jaxpr) <= WORTH_TILING:
        return jaxpr, []
    # Constants may be tracers of an outer transformation, which must see them as operands.
    traced = _jax.with_consts_as_inputs(jaxpr)
    if _jax.uses_refs(traced):
        _require_fit(jaxpr, options.memory_limit)
        return jaxpr, []
    fitted = _fit_or_keep(traced, options)
    # With a limit, even a program that fits becomes a call, since its gradient or batch may not fit.
    if fitted.jaxpr is traced and options.memory_limit is None:
        return jaxpr, fitted.decisions
    source = Source(traced, functools.partial(_retile, options=options))
    return as_one_call(jaxpr, fitted.jaxpr, source), fitted.decisions


def _require_fit(jaxpr: ClosedJaxpr, limit: int | None) -> None:
    """A mutable array cannot pass through a `tiled_call`, so such a program must fit as it is."""
    if limit is not None and (memory := estimate(jaxpr)).peak > limit:
        raise refusal(limit, memory, round_up(memory.peak), "is not tiled in a function that uses a `Ref`")


def _retile(jaxpr: ClosedJaxpr, options: Options) -> ClosedJaxpr:
    return _fit_or_keep(jaxpr, options).jaxpr


def _fit_or_keep(jaxpr: ClosedJaxpr, options: Options) -> Fit:
    try:
        return fit(jaxpr, options)
    except MemoryLimitError:
        raise
    except Exception as error:
        sizes = ((bytes_of(var.aval), eqn) for eqn in jaxpr.eqns for var in eqn.outvars)
        where = "".join(f"{place_of(eqn)}: " for _, eqn in heapq.nlargest(1, sizes, key=lambda pair: pair[0]))
        unmet = "" if options.memory_limit is None else ", and memory_limit is not enforced"
        warnings.warn(
            f"{where}tiling failed, so the program is kept as traced{unmet}: "
            f"{type(error).__name__}: {error}. This is a fault in reroll; the results are not affected.",
            RewriteWarning,
            stacklevel=2,
        )
        return Fit(jaxpr, [])
