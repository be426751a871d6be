"""Schedules one block by the candidate that the cost model predicts to be the fastest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.cpu import packing
from cinnpy.auto.cpu.candidates import ranked_plans
from cinnpy.auto.cpu.contractions import Blocking, ranked_blockings
from cinnpy.auto.cpu.describing import Conversion, LoopNest, describe
from cinnpy.auto.cpu.low_precision import converted, issue, prefetch_next_rows
from cinnpy.auto.cpu.packing import Operand
from cinnpy.auto.cpu.plans import Applied, apply_plan, store_innermost
from cinnpy.auto.structure import as_contraction
from cinnpy.cost import model
from cinnpy.cost.nests import Plan
from cinnpy.cost.processor import Processor
from cinnpy.schedule.handles import Loop


@dataclass(frozen=True)
class DotProducts:
    """A plan whose lanes run along the sum, with an instruction in each vector. Its operands are read in place."""

    described: LoopNest
    plan: Plan

    def __str__(self) -> str:
        return f"{self.plan} tensorized"


Candidate = Plan | Blocking | DotProducts
_OFFERED, _WIDE_TILES = 8, 24
UNROLLED_TERMS = 4  # of a contraction share one turn of its loop
_UNROLLED_PRODUCTS = 1 << 28  # with fewer, that is not worth the longer code
_TILES_AHEAD = 3
_TRIED = 3  # if a step of a candidate is refused, the next is tried


def candidates(
    ctx: ScheduleContext, processor: Processor, described: LoopNest, has_tasks: bool, is_wide: bool = False
) -> list[tuple[float, Candidate]]:
    """With their cycles, the fastest first. A `Plan` is for `described` once it is coalesced."""
    found: list[tuple[float, Candidate]] = []
    if as_contraction(ctx, ctx.block(described.name)) and (narrow := converted(ctx, described, in_passes=True)):
        found += (blockings := ranked_blockings(ctx, processor, narrow, has_tasks, is_wide))
        if blockings and not blockings[0][1].is_narrow:
            return found
    found += (dots := _dot_products(ctx, processor, described, has_tasks))
    if not dots:
        found += (blockings := ranked_blockings(ctx, processor, described, has_tasks, is_wide))
        if not blockings or blockings[0][1].is_narrow or is_wide:
            found += ranked_plans(described.coalesced().nest, processor, has_tasks, *[_WIDE_TILES] * is_wide)
    return sorted(found, key=lambda each: each[0])


def _dot_products(
    ctx: ScheduleContext, processor: Processor, described: LoopNest, has_tasks: bool
) -> list[tuple[float, DotProducts]]:
    narrow = converted(ctx, described, in_passes=False)
    conversion = narrow.conversion if narrow else None
    if narrow is None or conversion is None or conversion.intrinsic is None:
        return []
    nest, names = (narrow := narrow.coalesced()).nest, {buffer.name for buffer in conversion.dtypes}
    along = [d for d, loops in enumerate(narrow.loops) if loops[-1].axis == conversion.axis]
    if any(x.strides[d] != 1 for x in nest.accesses for d in along if x.buffer in names):
        return []
    plans = ranked_plans(nest, processor, has_tasks)
    return [(cycles, DotProducts(narrow, x)) for cycles, x in plans if along and [d for d, _ in x.tile.lanes] == along]


def shortlist(
    ctx: ScheduleContext, processor: Processor, described: LoopNest, has_tasks: bool, key: str = ""
) -> list[Candidate]:
    """The candidates to try in turn: the model's pick, unless the tuner has another, and those after it."""
    forms: dict[object, tuple[float, Candidate]] = {}
    for cycles, each in candidates(ctx, processor, described, has_tasks):
        plan = each if isinstance(each, Plan) else each.plan
        form = plan.tile, plan.passes, (each.packed, each.converted) if isinstance(each, Blocking) else ()
        forms.setdefault(form, (cycles, each))  # near twins would crowd the others out
    offered = [*forms.values()][:_OFFERED]
    offered += candidates(ctx, processor, described, has_tasks, is_wide=True) if ctx.choices.is_wide else []
    names = [str(each) for _, each in offered]
    prices = {name: cycles for name, (cycles, _) in zip(names, offered, strict=True)}
    first = offered[names.index(ctx.choices.priced(f"{key or described.name}.plan", names[0], prices))][1]
    return [first, *[each for _, each in offered[:_TRIED] if each is not first]][:_TRIED]


def schedule_in_tile(
    ctx: ScheduleContext, processor: Processor, name: str, depth: int, tile_cycles: float, key: str = ""
) -> None:
    """Schedules the block's loops inside the outermost `depth`, on one thread.

    `tile_cycles` are those of all the blocks there. `key` names the tuner's choice.
    """
    if not ctx.block(name).is_call:
        described = describe(ctx, name, depth, processor)
        described = replace(described, nest=described.nest._replace(beside=int(tile_cycles)))
        for each in shortlist(ctx, processor, described, False, key):
            if ctx.attempt(carry_out, ctx, processor, described, each, depth):
                return


def carry_out(ctx: ScheduleContext, processor: Processor, described: LoopNest, chosen: Candidate, depth: int) -> None:
    if isinstance(chosen, Blocking):
        carry_out_blocking(ctx, processor, chosen, depth)
        return
    described, chosen = (described.coalesced(), chosen) if isinstance(chosen, Plan) else (chosen.described, chosen.plan)
    serial, tasks = model.run_cycles(described.nest, chosen, processor), model.task_count(described.nest, chosen)
    is_parallel = bool(chosen.tasks) and wants_threads(ctx, processor, described.name, serial, tasks)
    applied = apply_plan(ctx, described, chosen, depth, is_parallel)
    if not applied.is_finished:
        beside = described.nest.beside or serial / tasks[1]
        schedule_in_tile(ctx, processor, described.name, applied.depth, beside, f"{applied.inner}.lanes")
    _tensorize(ctx, described, applied)
    ctx.attempt(prefetch_next_rows, ctx, processor, applied.inner)


def _tensorize(ctx: ScheduleContext, described: LoopNest, applied: Applied) -> None:
    if described.conversion and described.conversion.intrinsic:
        ctx.attempt(issue, ctx, applied.inner, described.conversion.intrinsic, applied.sums)


def wants_threads(
    ctx: ScheduleContext, processor: Processor, name: str, serial: float, tasks: tuple[int, float]
) -> bool:
    parallel = model.parallel_cycles(serial, tasks, processor)
    if any(axis.extent.free & ctx.s.module.signature.sizes for axis in ctx.block(name).axes):
        return True  # with small sizes there is one task, which runs with no fork
    is_close = 0.7 < parallel / serial < 2
    return ctx.choices.pick(f"{name}.parallel", parallel < serial, [True, False] if is_close else [])


def as_tasks(ctx: ScheduleContext, loops: Sequence[Loop], is_parallel: bool) -> Loop:
    """Fuses the longest run of the loops, and returns the innermost loop that is left.

    Only the first of a run may have a symbolic extent, or later steps could prove nothing about the fused index.
    """
    extents = {loop: ctx.tree.paths[loop.var][-1].stop for loop in loops}
    starts = [k for k, loop in enumerate(loops) if not k or extents[loop].free]
    runs = [loops[start:end] for start, end in itertools.pairwise([*starts, len(loops)])]
    run = max(runs, key=lambda each: ctx.count(extents[loop] for loop in each))
    task = ctx.s.fuse(run) if len(run) > 1 else run[0]
    if is_parallel:
        ctx.s.parallel(task)
    return task if run is runs[-1] else loops[-1]


def carry_out_blocking(ctx: ScheduleContext, processor: Processor, chosen: Blocking, depth: int) -> None:
    """The block's loops are those of one task, if the blocking has tasks."""
    s, name = ctx.s, chosen.described.name
    if depth and chosen.is_transposed:
        ctx.attempt(_store_lanes_innermost, ctx, processor, chosen, depth)
    loops = {each.axis: each for each in ctx.loops(name, depth)}
    groups = tuple(tuple(loops.pop(x.axis) for x in group if x.axis in loops) for group in chosen.described.loops)
    described = replace(chosen.described, loops=groups, units=tuple(loops.values()))
    plan = chosen.plan._replace(tasks=())
    applied = apply_plan(ctx, described, plan, depth)
    inside = plan.loops[max(plan.passes, default=-1) + 1 :]
    terms = [x.axis.var for d, _ in inside for x in groups[d] if x.axis.kind == "reduce"]

    def loop_at(place: int) -> Loop | None:
        around = [*s.get_loops(applied.inner)[:depth], *filter(None, applied.loops[:place])]
        return around[-1] if around else None

    def convert(operand: Operand, loop: Loop | None, conversion: Conversion) -> None:
        copy = packing.convert(ctx, applied.inner, operand, loop, conversion)
        schedule_in_tile(ctx, processor, copy, ctx.depth_of(loop), 0)

    for operand, place in chosen.packed:
        ctx.attempt(packing.pack, ctx, processor, applied.inner, operand, loop_at(place), terms, described.conversion)
    for operand, place in chosen.converted:
        ctx.attempt(convert, operand, loop_at(place), described.conversion)
    _tensorize(ctx, described, applied)
    if not described.conversion and ctx.points(ctx.block(applied.inner)) >= _UNROLLED_PRODUCTS:
        ctx.attempt(_unroll_sum, ctx, applied.inner)
    # The hardware does not keep up with so many streams, when each is read in short bursts.
    if (streamed := chosen.streamed) and ctx.bytes(streamed.load.buffer) > 4 * processor.caches[1]:
        across = [x for (d, _), x in zip(plan.loops, applied.loops, strict=True) if x and d == streamed.along]
        for loop in across[-1:]:
            ctx.attempt(s.prefetch, applied.inner, streamed.load, loop, _TILES_AHEAD)


def _unroll_sum(ctx: ScheduleContext, name: str) -> None:
    *_, last = (x for x in ctx.loops(name) if x.axis.kind == "reduce" and x.size > 1)
    if last.is_fixed and last.size % UNROLLED_TERMS == 0 and last.size > UNROLLED_TERMS:
        ctx.s.unroll(ctx.s.split(last.loop, [-1, UNROLLED_TERMS])[1])


def _store_lanes_innermost(ctx: ScheduleContext, processor: Processor, chosen: Blocking, depth: int) -> None:
    """Stores a tile's results with the vectorized axis innermost. Their consumer transposes them in registers."""
    s, name = ctx.s, chosen.described.name
    copy = None if ctx.tree.scope(ctx.block(name).buffer) else s.cache_write(name, "local")
    if copy is not None:
        s.reverse_compute_at(copy, s.get_loops(name)[depth - 1])
    store_innermost(ctx, name, [each.axis for each in chosen.described.loops[-1]])
    if copy is not None:
        schedule_in_tile(ctx, processor, copy.name, depth, chosen.task_cycles)
