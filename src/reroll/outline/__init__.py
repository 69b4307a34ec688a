"""The outlining pass: XLA compiles a repeated block once, and each copy calls it with its own arrays.

It runs before the loop pass, for layers whose weights a loop would have to stack, and after it for the rest.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.sharding import NamedSharding

from reroll import _jax
from reroll.errors import RewriteWarning
from reroll.ir.bodies import (
    bodies_of,
    count_equations,
    distinct_examples,
    map_bodies,
    map_calls,
    stated_shardings,
)
from reroll.ir.failure import kept_as_traced
from reroll.ir.flat import aval_of, shape_of
from reroll.ir.folding import Folding
from reroll.ir.masks import Masks
from reroll.ir.primitives import CALLS, FACTS, PRODUCTS, P, call_of, facts_of, outlined_p, trips_of
from reroll.ir.source import place_of_function
from reroll.ir.survey import call_positions, examples_in, first_alike
from reroll.options import Job
from reroll.outline.blocks import Block, emit_program, make_block
from reroll.outline.cost import BlockPricer, size_of_nodes
from reroll.outline.graph import ArrayType, BlockGraph, Operations, read_program
from reroll.outline.groups import Group, fusion_groups, wiring
from reroll.outline.remarks import BlockOutcome, BlockReason, by_line, place_of_block
from reroll.outline.repeats import find_repeats
from reroll.targets import costs_on, cpu, outline_costs, tile_costs
from reroll.targets.costs import OutlineCosts
from reroll.verify import verify_rewrite


def outline_layers(jaxpr: ClosedJaxpr, job: Job) -> tuple[ClosedJaxpr, list[BlockOutcome]]:
    """Outline the blocks of a model whose layers have weights of their own, if that beats rolling them."""
    if _why_ruled_out(job) or not _may_have_layers(jaxpr):
        return jaxpr, []
    return _Outliner(job, before_loops=True).run(jaxpr)


def outline_blocks(jaxpr: ClosedJaxpr, job: Job) -> tuple[ClosedJaxpr, list[BlockOutcome]]:
    """Outline what the loop pass left."""
    if _why_ruled_out(job) and not job.reports:
        return jaxpr, []
    return _Outliner(job, before_loops=False).run(jaxpr)


def _why_ruled_out(job: Job) -> BlockReason | None:
    if outline_costs(job.target.platform) is None:
        return BlockReason.BACKEND
    return None if job.options.memory_limit is None else BlockReason.MEMORY_LIMIT


class _Outliner:
    def __init__(self, job: Job, before_loops: bool) -> None:
        self._job, self._before_loops, platform = job, before_loops, job.target.platform
        self._costs = costs_on(platform)
        # Where it is ruled out, the CPU's costs still find the blocks that a report should mention.
        self._outlining = outline_costs(platform) or cpu.OUTLINE_COSTS
        self._operations = Operations(largest=tile_costs(platform).worth_tiling)
        self._outcomes: list[BlockOutcome] = []
        self._done: dict[int, tuple[ClosedJaxpr | None, Any]] = {}  # None: unchanged

    def run(self, jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, list[BlockOutcome]]:
        self._whole = jaxpr
        try:
            return self._outline(jaxpr, runs=1, carried=()), by_line(self._outcomes)
        except RewriteWarning:  # a filter made it an error
            raise
        except Exception as error:
            kept_as_traced(place_of_function(jaxpr), error)
            return jaxpr, []

    def _outline(self, jaxpr: ClosedJaxpr, runs: int, carried: Sequence[Any]) -> ClosedJaxpr:
        """The stages, for a jaxpr that runs `runs` times in a call, and carries values of these types."""
        if _may_repeat(jaxpr, self._outlining, self._operations):
            source = self._masks.as_selects(jaxpr)
            program, reused = read_program(source, self._operations), self._reused(jaxpr, carried)
            groups = fusion_groups(program, reused if jaxpr is self._whole else None)
            pricer = BlockPricer(program, self._costs, self._outlining, reused, Folding(source).folded)
            if blocks := self._select(
                jaxpr, program, list(_blocks_in(program, groups, pricer)), pricer, runs
            ):
                jaxpr = emit_program(
                    source, program, (node for group in groups for node in group.nodes), blocks
                )
                verify_rewrite(source, jaxpr, reorder_sums=False, hints=False)
        return map_calls(jaxpr, lambda eqn: self._inside(eqn, runs))

    @functools.cached_property
    def _masks(self) -> Masks:
        return Masks(self._whole, self._job.target.platform)

    def _inside(self, eqn: JaxprEqn, runs: int) -> JaxprEqn:
        call = call_of(eqn)
        if not call.rolls or _jax.is_annotated(eqn):
            return eqn

        def outline(body: ClosedJaxpr) -> ClosedJaxpr:
            if id(body) not in self._done:
                with _jax.context_of_bodies(eqn):
                    new = self._outline(body, runs * trips_of(eqn), body.out_avals if call.repeats else ())
                self._done[id(body)] = None if new is body else new, body
            return self._done[id(body)][0] or body

        return map_bodies(eqn, outline)

    def _reused(self, jaxpr: ClosedJaxpr, carried: Sequence[Any]) -> set[ArrayType]:
        """The types of the inputs that XLA may write results over."""
        donated = self._job.target.donated
        inputs = [
            aval
            for aval in jaxpr.in_avals
            if (getattr(aval, "shape", ()), getattr(aval, "dtype", None)) in donated
        ]
        return set(map(self._operations.type_of, [*inputs, *carried]))

    def _select(
        self, jaxpr: ClosedJaxpr, program: BlockGraph, blocks: list[Block], pricer: BlockPricer, runs: int
    ) -> dict[Block, bool]:
        """The blocks to emit as calls, and for each whether XLA is to compile it apart."""
        benefits = {block: benefit for block in blocks if (benefit := pricer.benefit(block)).saved > 0}
        if sum(benefit.saved for benefit in benefits.values()) < self._outlining.least_saving:
            return {}
        if ruled_out := _why_ruled_out(self._job) or self._why_sharded(jaxpr):
            objections = dict.fromkeys(benefits, ruled_out)
        else:
            objections = pricer.objections(benefits, self._job.options.optimize, runs)
        chosen = {block: benefit for block, benefit in benefits.items() if block not in objections}
        if self._before_loops and not (chosen and pricer.beats_loops(chosen, runs)):
            return {}
        if self._job.reports:
            outlined = BlockReason.COPIES_NOTHING if self._before_loops else BlockReason.NO_LOOP
            for block in benefits:
                stacked = sum(program.types[value].nbytes for value in pricer.stacked([block]))
                self._outcomes.append(_outcome(block, objections.get(block, outlined), stacked))
        # As a call that XLA inlines, a declined layer costs the loop pass and JAX's lowering next to nothing.
        return {block: block in chosen for block in (benefits if self._before_loops else chosen)}

    def _why_sharded(self, jaxpr: ClosedJaxpr) -> BlockReason | None:
        """A compiled body is not split over devices, so XLA would gather the arrays that it takes."""
        meshes = _meshes(jaxpr)
        if any(0 < len(mesh.manual_axes) < len(mesh.axis_names) for mesh in meshes):
            return BlockReason.SHARDED  # even over axes of size 1, XLA can crash on the body's shardings
        if not getattr(jax.config, "jax_use_shardy_partitioner", True) and any(
            mesh.manual_axes for mesh in meshes
        ):
            return BlockReason.SHARDED  # the older partitioner aborts on a body inside `shard_map`
        if not any(mesh.manual_axes for mesh in meshes):
            if self._job.target.devices > 1:
                return BlockReason.SHARDED
            meshes |= set() if jaxpr is self._whole else _meshes(self._whole)
        axes = (mesh.shape[axis] for mesh in meshes for axis in set(mesh.axis_names) - set(mesh.manual_axes))
        return BlockReason.SHARDED if max(axes, default=1) > 1 else None


def _meshes(jaxpr: ClosedJaxpr) -> set[Any]:
    avals = [var.aval for eqn in examples_in(jaxpr) for var in eqn.outvars]
    shardings = [
        *(getattr(aval, "sharding", None) for aval in (*jaxpr.in_avals, *avals)),
        *stated_shardings(jaxpr),
    ]
    distinct = {id(one): one for one in shardings}.values()
    return {one.mesh.abstract_mesh for one in distinct if isinstance(one, NamedSharding)}


def _outcome(block: Block, reason: BlockReason, stacked_bytes: int) -> BlockOutcome:
    size, copies = size_of_nodes(block.copies[0]), len(block.copies)
    after = size + copies if reason.is_outlined else size * copies
    return BlockOutcome(place_of_block(block.copies[-1]), copies, reason, size * copies, after, stacked_bytes)


def _blocks_in(program: BlockGraph, groups: list[Group], pricer: BlockPricer) -> Iterator[Block]:
    uses = collections.Counter([*program.outputs, *[arg for node in program.nodes for arg in node.args]])
    kinds, sizes = [group.kind for group in groups], [size_of_nodes(group.nodes) for group in groups]
    for starts, length in find_repeats(kinds, sizes, pricer.worth):
        alike = collections.defaultdict(list)
        for start in starts:
            copy = [node for group in groups[start : start + length] for node in group.nodes]
            alike[wiring(copy)].append(copy)
        blocks = (make_block(program, copies, uses) for copies in alike.values() if len(copies) > 1)
        yield from (block for block in blocks if block.outputs)


# --- Prefilters ---

_FEWEST_WEIGHTS = 4
_MOST_PER_WEIGHT = 400  # equations; a program with more is a long loop over the same few weights
_STRETCH = 4  # equations that are compared at a time
_LEAST_REPEATED = 0.3  # of the equations


def _may_have_layers(jaxpr: ClosedJaxpr) -> bool:
    weights = sum(len(shape_of(var)) > 1 for var in (*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars))
    if weights < _FEWEST_WEIGHTS or len(jaxpr.eqns) > _MOST_PER_WEIGHT * weights:
        return False
    has_products = any(eqn.primitive in PRODUCTS for eqn in distinct_examples(jaxpr))
    return has_products and count_equations(jaxpr) <= _MOST_PER_WEIGHT * weights


def _may_repeat(jaxpr: ClosedJaxpr, outlining: OutlineCosts, operations: Operations) -> bool:
    """Whether `jaxpr` is worth reading, judged quickly from its primitives and shapes."""
    eqns, known, least = jaxpr.eqns, dict[int, int](), outlining.least_saving / outlining.compile_copy
    sizes = [1] * len(eqns)
    for at in call_positions(jaxpr):
        if eqns[at].primitive not in FACTS and eqns[at].primitive is not outlined_p:
            sizes[at] += sum(count_equations(body, known) for body in bodies_of(eqns[at]))
    if sum(sizes) < least or _is_one_group(jaxpr, operations):
        return False
    alike, needed = first_alike(jaxpr), max(least, _LEAST_REPEATED * sum(sizes))
    shapes = {at: shape_of(eqns[at].outvars[0]) for at in set(alike) if eqns[at].outvars}
    kinds = [(eqns[at].primitive, size, shapes[at]) for at, size in zip(alike, sizes) if at in shapes]
    seen, repeated = set(), 0
    for at, (primitive, size, _) in enumerate(kinds):
        stretch = tuple(kinds[at : at + (1 if size > _STRETCH else _STRETCH)])
        if stretch in seen or (2 * size > least and primitive in CALLS and CALLS[primitive].inlines):
            repeated += size
            if repeated >= needed:
                return True
        seen.add(stretch)
    return False


def _is_one_group(jaxpr: ClosedJaxpr, operations: Operations) -> bool:
    """Whether it is one elementwise expression. That is one fusion group, and has nowhere to be cut."""

    def joins_its_consumer(eqn: JaxprEqn) -> bool:
        may_be_mask = eqn.primitive is P.convert_element_type and aval_of(eqn.invars[0]).dtype == bool
        facts = facts_of(eqn)
        return facts.elementwise and facts.fusible and not may_be_mask and operations.of(eqn).movable

    return len(jaxpr.jaxpr.outvars) == 1 and all(map(joins_its_consumer, examples_in(jaxpr)))
