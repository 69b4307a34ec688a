"""Calling JAX for real. It gets only data that it handles alone, and functions that are interpreted."""

import functools
import inspect
import sys
from collections.abc import Callable, Container
from types import CellType, FrameType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from reroll import _jax
from reroll._jax.sandbox import JitFunction, Sandbox, static_arguments, type_of_result
from reroll.capture import arrays
from reroll.capture.operators import Operators
from reroll.capture.remarks import Obstacle, Refusal
from reroll.capture.values import (
    Host,
    Method,
    Routine,
    class_attribute,
    is_array,
    is_from_jax,
    is_generated,
    is_plain,
    is_plain_atom,
    is_record,
    is_simple_class,
    makes_plainly,
    now,
    parts_of,
    rebuilt,
)
from reroll.provenance import FOUNDATION, Owner, is_jax_own, owner_of_class, owner_of_file

Policy = Callable[[Any], Any]  # what JAX gets in place of a `Host`

_PURE_MODULES = """numpy numpy.linalg numpy.fft lax lax.linalg nn random ops image dtypes scipy.special
    scipy.linalg scipy.signal scipy.ndimage scipy.fft""".split()
_DISTRIBUTIONS = "jax.scipy.stats."
_IMPURE = frozenset(
    """save savez load fromfile fromiter frombuffer fromstring from_dlpack set_printoptions
    printoptions array_repr array_str create_token after_all composite""".split()
)
_TREES = dict.fromkeys("leaves flatten unflatten structure transpose all".split(), "tree")
_TREES |= dict.fromkeys("map reduce map_with_path".split(), "tree map")
_TRANSFORMS = ["grad", "value_and_grad", "vmap", "jacfwd", "jacrev", "hessian", "checkpoint", "remat"]
_WRAPPERS = frozenset({*_TRANSFORMS, "api_boundary"})  # those whose inner functions a transformed one runs
_CONTROL_FLOW = lax.cond, lax.switch, lax.scan, lax.while_loop, lax.fori_loop
_CONVERTS = jnp.array, jnp.asarray, jnp.stack, jnp.hstack, jnp.concatenate
_FILLS = jnp.full, jnp.full_like
# The positions at which a function that is not jitted as a whole treats a tracer as it would a number.
_TAKE_TRACERS: dict[Any, Container[int]] = {
    **dict.fromkeys([jnp.sum, jnp.mean, jnp.max, jnp.min, jnp.interp, jax.nn.one_hot], (0,)),
    **dict.fromkeys([jnp.dot, jnp.take, lax.dynamic_slice], (0, 1)),
    lax.dynamic_update_slice: (0, 1, 2),
    jax.random.bernoulli: (1,),
}
_COUNTERS: dict[Any, int] = {jax.random.fold_in: 1, jax.random.key: 0, jax.random.PRNGKey: 0}  # by position


@functools.lru_cache(maxsize=1)
def _functions(imported: int) -> dict[int, tuple[Any, str]]:
    """JAX's functions that have no effect, by id, each with its kind. An import may add to them."""
    modules = [name for name in list(sys.modules) if name.startswith(_DISTRIBUTIONS)]
    modules += filter(sys.modules.get, map("jax.{}".format, _PURE_MODULES))
    named = [
        (each, "pure") for m in modules for name, each in vars(sys.modules[m]).items() if name not in _IMPURE
    ]
    named += [
        (getattr(jax, name), "pure")
        for name in ["jvp", "vjp", "linearize", "typeof", "eval_shape", "named_scope"]
    ]
    named += [(class_attribute(type(jnp.r_), "__getitem__"), "pure")]
    named += [(getattr(jax.tree, name), kind) for name, kind in _TREES.items()]
    named += [(getattr(jax.tree_util, f"tree_{name}"), kind) for name, kind in _TREES.items()]
    named += [(getattr(jax, name), "transform") for name in _TRANSFORMS]
    return {id(each): (each, kind) for each, kind in named if callable(each) and is_from_jax(each)}


def jitted_behind(function: Any) -> Any:
    """JAX's own jitted function, if `function` is one or is reroll's."""
    is_ours = type(function).__module__ == "reroll.api.jit" and type(function).__name__ == "Jitted"
    return function._plain if is_ours else function if type(function) is JitFunction else None


class Native:
    def __init__(self, operations: Operators, check_jitted: Callable[[Any], None], trap: Any) -> None:
        self._ops, self._rec, self._check_jitted, self._trap = operations, operations.rec, check_jitted, trap
        self._given: list[Any] = []  # what JAX has been handed in the present call
        self._traced = functools.partial(arrays.traced, self._rec)

    @property
    def _functions(self) -> dict[int, tuple[Any, str]]:
        return _functions(len(sys.modules))

    def knows(self, function: Any) -> bool:
        return id(function) in self._functions or jitted_behind(function) is not None or _is_wrapper(function)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rec, kind = self._rec, self._functions.get(id(function), (None, None))[1]
        if (jitted := jitted_behind(function)) is not None:
            return self._call_jitted(function, jitted, args, kwargs, is_jaxs=kind is not None)
        if kind is None:
            return self._call_transformed(self._interpreting(function), args, kwargs, function)
        if kind == "transform":
            return self._transform(function, args, kwargs)
        if kind != "pure":
            args = (*map(self._as_routine, args[:1]), *args[1:]) if kind == "tree map" else args
            return self.run(function, args, kwargs, _as_it_is)
        if any(function is each for each in (jax.jvp, jax.vjp, jax.linearize)):  # they keep no trace
            _refuse_callable_trees([*args[:1], *kwargs.values()])
        else:
            self._hand_over([*args, *kwargs.values()])
        if any(function is each for each in _CONTROL_FLOW):
            return self._control_flow(function, args, kwargs)
        if not self._ops.varies((args, kwargs)):
            return self.run(function, args, kwargs, rec.fixed, transforms=True)
        if type(function) is jnp.ufunc or (function is jnp.where and len(args) == 3):
            return self.run(function, args, kwargs, self._traced)
        if any(function is each for each in _CONVERTS + _FILLS) or type(function) is type(jnp.float32):
            return self._convert(function, args, kwargs)
        if len(args) == 2 and function in (jnp.power, jnp.pow):
            args = (
                self._traced(args[0]),
                args[1] if is_array(now(args[1])) else arrays.as_exponent(rec, args[1]),
            )
        elif len(args) - 1 == _COUNTERS.get(function):
            args = *args[:-1], arrays.as_counter(rec, args[-1])
        elif "allow_negative_indices" not in kwargs and (positions := _TAKE_TRACERS.get(function)):
            args = tuple(self._data(a, self._traced) if at in positions else a for at, a in enumerate(args))
        return self.run(function, args, kwargs, rec.fixed, transforms=True)

    def _control_flow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        takes_tracers = function is lax.cond or (function is lax.switch and self._has_choice(args))
        policy = self._traced if takes_tracers else self._rec.fixed
        if any(map(self._is_lasting, [*args, *kwargs.values()])):
            return self._run_lasting(function, function, args, kwargs, policy)
        return self.run(function, args, kwargs, policy, transforms=True)

    def _is_lasting(self, value: Any) -> bool:
        """Whether it is a program's function from before the loop, or a sequence with one."""
        if type(value) in (list, tuple):
            return any(map(self._is_lasting, value))
        is_function = callable(value) and not isinstance(value, type) and id(value) not in self._functions
        return is_function and self._ops.is_outer(value) and not jax.tree_util.is_tree_node(type(value))

    def _run_lasting(self, checked: Any, real: Any, args: Any, kwargs: Any, policy: Policy) -> Any:
        """JAX keeps the trace of a lasting function, whatever becomes of the variables that this reads.

        So it gets the function itself, once `checked`, which interprets it, has shown it to be harmless.
        """
        rec = self._rec
        with rec.read_only(), Sandbox().entered():  # a change would happen twice
            self.run(checked, args, kwargs, policy, transforms=True)

        def given(value: Any) -> Any:
            if not self._is_lasting(value):
                return self._data(value, policy, functions=False)
            if type(value) in (list, tuple):
                return type(value)(map(given, value))
            if (
                is_simple_class(type(value))
                and not jitted_behind(value)
                and not self._is_static_object(value)
            ):
                raise Refusal(Obstacle.OBJECT)
            self._check_jitted(value)
            return value

        if real is not checked:
            self._check_jitted(real)
        args, kwargs = tuple(map(given, args)), {name: given(value) for name, value in kwargs.items()}
        return self._ops.adopted(rec.run(real, *args, **kwargs), (args, kwargs))

    def _has_choice(self, args: tuple[Any, ...]) -> bool:
        """`switch` calls a lone branch directly."""
        return len(args) > 1 and self._rec.fixed(self._ops.length(args[1])) > 1

    def _as_routine(self, function: Any) -> Routine:
        """So that it is interpreted even if it is a class, a pytree or one of JAX's functions."""
        if not callable(function) and type(function) is not Method:
            raise Refusal(Obstacle.RAISES)
        return Routine(functools.partial(self._rec.call, function))

    def _hand_over(self, args: list[Any]) -> None:
        """JAX keeps the trace of a function, so a second use would not see what the closure holds by then."""
        rec, items = self._rec, [item for arg in args if type(arg) in (list, tuple) for item in arg]
        functions = list(filter(callable, args + items))
        _refuse_callable_trees(functions)
        for each in functions if rec.changed else ():
            if type(each) is Routine and not rec.is_made(each):  # a bound method, which equals the last one
                raise Refusal(Obstacle.CLOSURE)
            if self._is_lasting(each):
                self._check_jitted(each)
        for function in {id(each) for each in functions if rec.is_made(each)}:
            if rec.path.made.pop(function, None) is None:
                raise Refusal(Obstacle.CLOSURE)

    def _transform(self, transformation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Routine:
        rec, path = self._rec, self._rec.path
        if not args:
            raise Refusal(Obstacle.CALL)
        if keeps_trace := any(transformation is each for each in (jax.checkpoint, jax.remat)):
            self._hand_over([*args, *kwargs.values()])
            if "policy" in kwargs:
                kwargs = dict(kwargs)
                transformation = functools.partial(transformation, policy=_as_policy(kwargs.pop("policy")))
        function, *options = args
        made = self.run(
            transformation, (self._as_routine(function), *options), kwargs, rec.fixed, transforms=True
        )
        real = None
        if keeps_trace and self._is_lasting(function):
            real = self.run(functools.partial(transformation, function), options, kwargs, rec.fixed)

        def invoke(*args: Any, **kwargs: Any) -> Any:
            if keeps_trace and rec.path is not path:  # the trace would hold values of another path
                raise Refusal(Obstacle.CLOSURE)
            return self._call_transformed(made, args, kwargs, real)

        return rec.made(Routine(invoke))

    def method(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Of an array, or of `array.at[index]`."""
        if type(method.receiver) is not arrays.Indexed:
            return self.run(
                getattr(self._ops.array(method.receiver), method.name), args, kwargs, self._rec.fixed
            )
        if "wrap_negative_indices" in kwargs:
            raise Refusal(Obstacle.CALL)
        values = [each if type(each) is Host else self._data(each, self._rec.fixed) for each in args]
        return method.receiver.update(method.name, values, self._data(kwargs, self._rec.fixed))

    def run(self, function: Any, args: Any, kwargs: Any, policy: Policy, transforms: bool = False) -> Any:
        before, self._given = self._given, []
        try:
            args, kwargs = self._data((args, kwargs), policy, transforms)
            self._given += args, kwargs
            result = self._rec.run(function, *args, **kwargs)
            return self._ops.adopted(result, tuple(self._given))
        finally:
            self._given = before

    def _call_transformed(self, function: Any, args: Any, kwargs: Any, real: Any) -> Any:
        """`grad` and `vmap` pass on what they do not transform. `checkpoint` traces all.

        `function` interprets what it wraps. If that is a lasting function, `real` wraps it as it is.
        """
        wrappers = _chain(function)
        if not any(name in ("checkpoint", "remat") for name, _ in wrappers):
            return self.run(function, args, kwargs, self._unless_array, transforms=True)
        has_static = any(
            closure.get("static_argnums") or closure.get("static_argnames") for _, closure in wrappers
        )
        is_outermost = wrappers[0][0] in ("checkpoint", "remat") and not has_static
        policy = self._traced if is_outermost else self._rec.fixed
        if real:
            return self._run_lasting(function, real, args, kwargs, policy)
        return self.run(function, args, kwargs, policy, transforms=True)

    def _unless_array(self, value: Host) -> Any:
        return self._ops.array(value)

    def _call_jitted(self, function: Any, jitted: Any, args: Any, kwargs: Any, is_jaxs: bool) -> Any:
        """JAX traces it once for many calls, so it is pure by contract, and runs as it is."""
        numbers, names = static_arguments(jitted)
        keyed = {**dict(enumerate(args)), **kwargs}
        for key, value in keyed.items():
            is_static = key in numbers or key in names or (type(key) is int and key - len(args) in numbers)
            if is_static and not is_jaxs and self._is_static_object(value):
                self._check_jitted(value)
            else:
                keyed[key] = self._data(
                    value, self._rec.fixed if is_static else self._traced, functions=is_jaxs
                )
        args = [keyed.pop(position) for position in range(len(args))]
        if not is_jaxs:
            self._check_jitted(function)
        was_on, self._trap.is_on = self._trap.is_on, self._trap.is_on and is_jaxs  # its trace is kept
        try:
            result = self._rec.run(function, *args, **keyed)
        finally:
            self._trap.is_on = was_on
        self._data(result, _as_it_is, functions=False)  # nothing tells what another kind of pytree holds
        return self._ops.adopted(result, (*args, keyed))

    def _is_static_object(self, value: Any) -> bool:
        """Whether it was there before the loop, and JAX can look it up without running a program's code."""
        kind = type(value)
        if not self._ops.is_outer(value) or not (kind is FunctionType or is_simple_class(kind)):
            return False
        methods = [class_attribute(kind, name) for name in ("__hash__", "__eq__")]
        if methods == [object.__hash__, object.__eq__]:
            return True
        if not is_record(value) or not makes_plainly(kind) or not all(map(is_generated, methods)):
            return False
        return all(is_plain(field) or self._is_static_object(field) for field in vars(value).values())

    def _convert(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A function that only converts its numbers to the type of its result."""
        rec, at = self._rec, int(function in _FILLS)
        if len(args) <= at:
            return self.run(function, args, kwargs, rec.fixed)
        others, kwargs = self._data((args[:at] + args[at + 1 :], kwargs), rec.fixed)

        def apply(policy: Policy) -> Any:
            return rec.run(function, *others[:at], self._data(args[at], policy), *others[at:], **kwargs)

        real = type_of_result(lambda: apply(lambda host: host.value))
        result = apply(lambda host: arrays.converted(rec, host, real.dtype))
        if (result.shape, result.dtype) != (real.shape, real.dtype):
            return apply(rec.fixed)
        return _jax.as_weak_as(result, real)

    def _data(self, value: Any, policy: Policy, transforms: bool = False, functions: bool = True) -> Any:
        rec = self._rec
        rec.spend()
        value = self._ops.sequence(value)
        if type(value) is Host:
            return rec.lifted(value) if is_array(value.value) and policy is not _as_it_is else policy(value)
        if is_array(value) or (is_plain_atom(value) and not _is_programs_class(value)):
            return value
        if (type(value) is Routine and value.is_pytree) or (is_record(value) and rec.is_changed(value)):
            raise Refusal(Obstacle.OBJECT)
        if (parts := parts_of(value)) and (children := _which_are_children(value, *parts)) is not None:
            functions = functions and not is_record(value)
            items = [
                self._data(item, policy if is_child else rec.fixed, transforms, functions)
                for item, is_child in zip(parts[1], children)
            ]
            is_same = all(new is old for new, old in zip(items, parts[1]))
            return value if is_same else self._copy(value, rebuilt(type(value), parts[0], items), policy)
        if type(value) in (slice, set, frozenset) and is_plain(value):
            return value
        if id(value) in self._functions or self._is_description(value):
            return value
        is_function = type(value) is Method or (
            callable(value) and not jax.tree_util.is_tree_node(type(value))
        )
        if not functions or not is_function:
            raise Refusal(Obstacle.OBJECT)
        return self._callback(value, policy, transforms)

    def _copy(self, original: Any, copy: Any, policy: Policy) -> Any:
        """Where JAX may hand `copy` back as it is, it stands for `original`, and neither may change."""
        if policy in (_as_it_is, self._unless_array) and not isinstance(copy, tuple):
            if self._rec.is_changed(original):
                raise Refusal(Obstacle.OBJECT)
            self._rec.freeze(original)
            self._rec.identify(copy, self._rec.token(original))
        return copy

    def _is_description(self, value: Any) -> bool:
        """Whether it is one of JAX's own small objects, and leads to nobody else's code."""
        if type(value) is jax.tree_util.PyTreeDef:
            return self._rec.is_made(value)
        if type(value) is functools.partial or isinstance(value, jax.tree_util.Partial):
            return False
        return is_jax_own(type(value)) and not callable(value)

    def _callback(self, function: Any, policy: Policy, transforms: bool) -> Routine:
        """JAX may hand it back as an argument or a leaf, and then it can only be called."""
        rec = self._rec

        def interpreted(*args: Any, **kwargs: Any) -> Any:
            self._ops.adopted((args, tuple(kwargs.values())), tuple(self._given))
            rec.in_transformation += transforms
            try:
                result = rec.call(function, *args, **kwargs)
                self._given.append(result := self._data(result, policy, functions=False))
                return result
            finally:
                rec.in_transformation -= transforms

        routine = Routine(functools.partial(rec.call, function), interpreted)
        vars(routine)["__name__"] = function.__name__ if type(function) is FunctionType else "f"
        return routine

    def _interpreting(self, wrapper: FunctionType) -> FunctionType:
        """A copy of what `jax.grad` or the like returned, which interprets the function that it wraps."""

        def cell(name: str, content: Any) -> CellType:
            if _is_wrapper(content):
                return CellType(self._interpreting(content))
            if name == "policy":
                return CellType(_as_policy(content))
            content = self._as_routine(content) if name in ("fun", "f") else content
            return CellType(self._data(content, self._unless_array, transforms=True))

        contents = (each.cell_contents for each in wrapper.__closure__ or ())
        cells = tuple(map(cell, wrapper.__code__.co_freevars, contents))
        made = FunctionType(
            wrapper.__code__, wrapper.__globals__, wrapper.__name__, wrapper.__defaults__, cells
        )
        made.__kwdefaults__ = wrapper.__kwdefaults__
        return made


def _as_it_is(value: Any) -> Any:
    return value


def _refuse_callable_trees(values: list[Any]) -> None:
    """Nothing tells whether JAX will take one apart, or call it, and then by which key it keeps the trace."""
    for value in filter(callable, values):
        if value.is_pytree if type(value) is Routine else jax.tree_util.is_tree_node(type(value)):
            raise Refusal(Obstacle.OBJECT)


def _as_policy(policy: Any) -> Any:
    """One for `checkpoint`. JAX calls it later and for each equation, so it must be all JAX's own."""
    if policy is not None and not is_from_jax(policy):
        raise Refusal(Obstacle.CALL)
    for cell in getattr(policy, "__closure__", None) or ():
        if callable(cell.cell_contents):
            _as_policy(cell.cell_contents)
    return policy


def _is_programs_class(value: Any) -> bool:
    """JAX may call it. Any other class is a dtype."""
    is_class = issubclass(type(value), type) and not issubclass(value, np.generic)
    return is_class and owner_of_class(value) not in FOUNDATION


def _which_are_children(container: Any, keys: Any, items: list[Any]) -> list[bool] | None:
    """The others are static. None unless JAX flattens it without calling a function of the program's."""
    if not is_record(container):
        return [True] * len(items)

    def stop(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and owner_of_file(frame.f_code.co_filename) is not Owner.JAX:
            raise Refusal(Obstacle.OBJECT)

    if sys.getprofile() is not None or not makes_plainly(type(container)):
        return None
    numbered = rebuilt(type(container), keys, list(range(len(items))))
    sys.setprofile(stop)
    try:
        leaves = jax.tree.leaves(numbered)
    finally:
        sys.setprofile(None)
    return None if any(leaf is numbered for leaf in leaves) else [at in leaves for at in range(len(items))]


def _is_wrapper(function: Any) -> bool:
    if type(function) is not FunctionType or not is_from_jax(function):
        return False
    outer, inside, _ = function.__code__.co_qualname.partition(".<locals>")
    return bool(inside) and outer in _WRAPPERS


def _chain(function: Any) -> list[tuple[str, dict[str, Any]]]:
    """The transformations around a function, outermost first, each with its variables."""
    if not _is_wrapper(function):
        return []
    variables, name = (
        dict(inspect.getclosurevars(function).nonlocals),
        function.__code__.co_qualname.partition(".")[0],
    )
    inner = [link for value in variables.values() for link in _chain(value)]
    return inner if name == "api_boundary" else [(name, variables), *inner]
