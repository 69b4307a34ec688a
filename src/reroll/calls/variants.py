"""The compiled callables behind one `reroll.jit` function."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from reroll.calls.boundary import PLAIN, Boundary, Variant
from reroll.calls.build import Cache, build
from reroll.options import Options, disabled


class Variants:
    def __init__(
        self, fn: Callable[..., Any], options: Options, jit_options: dict[str, Any], cache: Cache
    ) -> None:
        self.boundary, self.options, self.cache = Boundary(fn, jit_options), options, cache
        self.built: dict[Variant, Any] = {}
        self.plain = self.get(PLAIN)

    def get(self, variant: Variant) -> Any:
        if variant not in self.built:
            opened, jit_options = self.boundary.prepare(variant)
            self.built[variant] = build(opened, self.options, jit_options, self.cache)
        return self.built[variant]


_known: weakref.WeakKeyDictionary[Callable[..., Any], dict[Hashable, Variants]] = weakref.WeakKeyDictionary()


def variants_of(
    fn: Callable[..., Any], options: Options, jit_options: dict[str, Any], cache: Cache
) -> Variants:
    """Shared by every `jit(fn)` of equal options, since `jax.jit(fn)(x)` in a loop traces only once.

    The caller must keep `fn` alive.
    """
    leaves, treedef = jax.tree.flatten(jit_options)
    key = options, cache, disabled(), treedef, tuple(leaves)
    by_identity = type(fn).__hash__ is object.__hash__ and type(fn).__weakrefoffset__
    if (
        cache == "source"
        or not by_identity
        or not all(isinstance(part, Hashable) for part in (cache, *leaves))
    ):
        return Variants(fn, options, jit_options, cache)
    known = _known.setdefault(fn, {})
    if key not in known:
        # An entry that held its own key would never be dropped.
        known[key] = Variants(weakref.proxy(fn), options, jit_options, cache)
    return known[key]
