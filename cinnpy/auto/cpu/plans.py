"""Carries out a plan, as schedule steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cinnpy.auto.context import AxisLoop, ScheduleContext, ceil_div, handles
from cinnpy.auto.cpu.describing import LoopNest
from cinnpy.cost.nests import Nest, Plan
from cinnpy.ir.expr import index
from cinnpy.ir.nodes.block import Axis
from cinnpy.schedule.handles import Loop

_LONG_STREAM = 8192  # bytes


@dataclass(frozen=True)
class Applied:
    inner: str  # the block that now holds the formula: after rfactor, that of the partial results
    depth: int  # the loops round the plan's own, with that of its tasks
    loops: list[Loop | None]  # for each of the plan's `loops`, or None where it has one iteration
    is_finished: bool  # if not, the original block combines a vector's lanes, and is still to be scheduled
    sums: list[Loop]  # along the axis whose terms an instruction will take. The last is over one group of them


def apply_plan(ctx: ScheduleContext, described: LoopNest, plan: Plan, depth: int, is_parallel: bool = False) -> Applied:
    s, name, dims, tile = ctx.s, described.name, described.nest.dims, plan.tile
    described, group = _grouped(ctx, described)
    rest, far_apart = _fused(ctx, described), _streamed_rows(described.nest, plan)

    def take(d: int, count: int) -> Loop | None:
        """The loop over the parts of `count` iterations of what is left of dimension `d`."""
        loop = rest[d]
        if loop is None or count == 1:
            rest[d] = None
            return loop.loop if loop else None
        if (d, count) == far_apart and loop.is_fixed and loop.size % count == 0:
            copies, each = s.split(loop.loop, [count, -1])
            rest[d] = AxisLoop(copies, loop.axis, count, True)
            return each
        outer, inner = ctx.split_by(loop, count)
        rest[d] = AxisLoop(inner, loop.axis, count, True) if outer else loop
        return outer[0] if outer else None

    factors = tile.extents(len(dims))
    tasks = _present([take(d, span) for d, span in plan.tasks])
    loops = [
        take(d, next((span for other, span in plan.loops[k + 1 :] if other == d), factors[d]))
        for k, (d, _) in enumerate(plan.loops)
    ]
    axis = described.conversion and described.conversion.axis
    sums = [x for (d, _), x in zip(plan.loops, loops, strict=True) if any(y.axis == axis for y in described.loops[d])]
    unrolled, lanes = ([x for d, _ in part if (x := rest[d])] for part in (tile.unrolled, tile.lanes))
    placed = {d for d, _ in tile.unrolled + tile.lanes}
    units = [*described.units, *[x for d, x in enumerate(rest) if x and d not in placed]]
    outer_units = handles(x for x in units if x.axis.kind == "spatial")
    inner_units = handles(x for x in units if x.axis.kind != "spatial" and x.loop != group)
    ctx.reorder([*outer_units, *tasks, *_present(loops), *inner_units, *_present([group]), *handles(unrolled + lanes)])
    if tasks:
        task = _fuse(ctx, outer_units + tasks)
        depth += 1
        if is_parallel:
            s.parallel(task)

    inner = name
    innermost = [each.axis for d, _ in tile.unrolled + tile.lanes for each in described.loops[d]]
    partial = next((each for each in lanes if each.axis.kind == "reduce"), None)
    if partial is not None:
        position = len(ctx.block(name).stored_axes) if partial is lanes[-1] else 0
        inner = s.rfactor(partial.loop, position).name
        innermost = [ctx.block(inner).axes[position] if x == partial.axis else x for x in innermost]
        store_innermost(ctx, inner, innermost)
        if depth and not ctx.tree.sites[name].is_under((around := s.get_loops(inner)[depth - 1]).var):
            s.reverse_compute_at(name, around)
    if lanes:
        s.vectorize(ctx.fused(lanes).loop)
    for each in unrolled:
        s.unroll(each.loop)
    if passes := _present([loops[k] for k in plan.passes]):
        later = list(zip(plan.loops, loops, strict=True))[plan.passes[-1] + 1 :]
        loops[plan.passes[-1]] = each_pass = _fuse(ctx, passes)
        loops[plan.passes[0] : plan.passes[-1]] = [None] * (len(plan.passes) - 1)
        around = _present([each_pass, *[loop for (d, _), loop in later if dims[d].kind == "spatial"]])[-1]
        inner = _add_each_pass(ctx, inner, each_pass, around, not described.nest.is_on_tiles)
        is_spatial = tile.lanes and dims[tile.lanes[-1][0]].kind == "spatial"
        store_innermost(ctx, inner, innermost, len(described.loops[tile.lanes[-1][0]]) if is_spatial else 1)
    return Applied(inner, depth, loops, partial is None, _present([*sums, group]))


def _streamed_rows(nest: Nest, plan: Plan) -> tuple[int, int] | None:
    """The unrolled rows of a large matrix times a vector, if they are short. Then they are best taken far apart.

    Each is the start of a long stream, where adjacent ones would be over before the hardware had begun to prefetch.
    """
    matrix, tile = nest.large_accesses()[0], plan.tile
    if len(tile.unrolled) != 1 or [nest.dims[d].kind for d, _ in tile.unrolled + tile.lanes] != ["spatial", "reduce"]:
        return None
    d, _ = rows = tile.unrolled[0]
    is_short = 0 < matrix.strides[d] * matrix.itemsize < _LONG_STREAM < matrix.held / 16
    return rows if is_short and not plan.passes and rows not in plan.tasks and d in dict(plan.loops) else None


def _grouped(ctx: ScheduleContext, described: LoopNest) -> tuple[LoopNest, Loop | None]:
    """Splits off the terms that an instruction takes at once, so that what is left is as the nest describes it."""
    conversion = described.conversion
    if conversion is None or conversion.intrinsic is None:
        return described, None
    old = next(x for loops in (*described.loops, described.units) for x in loops if x.axis == conversion.axis)
    outer, group = ctx.s.split(old.loop, [-1, conversion.group])
    new = replace(old, loop=outer, size=ceil_div(old.size, conversion.group))
    *loops, units = (tuple(new if x is old else x for x in each) for each in (*described.loops, described.units))
    return replace(
        described, loops=tuple(loops), units=(*units, AxisLoop(group, old.axis, conversion.group, True))
    ), group


def _present(loops: Sequence[Loop | None]) -> list[Loop]:
    return [loop for loop in loops if loop is not None]


def _fuse(ctx: ScheduleContext, loops: Sequence[Loop]) -> Loop:
    return ctx.s.fuse(loops) if len(loops) > 1 else loops[0]


def _fused(ctx: ScheduleContext, described: LoopNest) -> list[AxisLoop | None]:
    """One loop for each dimension."""
    if any(len(group) > 1 for group in described.loops):
        groups = [*filter(None, described.loops), *[(unit,) for unit in described.units]]
        groups.sort(key=lambda group: len(ctx.tree.paths[group[0].loop.var]))
        ctx.reorder([each.loop for group in groups for each in group])
    return [ctx.fused(group) if group else None for group in described.loops]


def _add_each_pass(ctx: ScheduleContext, name: str, each_pass: Loop, around: Loop, is_unrolled: bool) -> str:
    """Sums each pass in registers, and adds that tile to the results with the same vectors. Returns the sum's block."""
    s = ctx.s
    site = ctx.tree.sites[name]
    vector = {loop.var for loop in site.loops if loop.kind == "vectorize"}
    stored = [k for k, binding in enumerate(site.block.bindings) if vector & binding.free]
    inner = s.rfactor(each_pass).name
    s.reverse_compute_at(name, around)
    loops = ctx.loops(name, len(ctx.tree.paths[around.var]))
    in_lanes = [x for x in loops if ctx.block(name).axes.index(x.axis) in stored]
    ctx.reorder(handles([x for x in loops if x not in in_lanes] + in_lanes))
    if in_lanes:
        s.vectorize(ctx.fused(in_lanes).loop)
    for each in loops:
        if is_unrolled and each not in in_lanes:
            s.unroll(each.loop)
    return inner


def store_innermost(ctx: ScheduleContext, name: str, innermost: Sequence[Axis], fused: int = 1) -> None:
    """Lays a temporary out with these of its axes last, in this order.

    The last `fused` of them share a loop. They become one dimension, so that a part of that loop is contiguous in it.
    """
    axes = ctx.block(name).stored_axes
    last = [axes.index(axis) for axis in innermost if axis in axes]
    order = [*[k for k in range(len(axes)) if k not in last], *last]
    moving = [k for k in order if ctx.size(axes[k].extent) > 1 or axes[k].extent.free]
    extents = [index.as_int(axes[k].extent) or 0 for k in order[-fused:]]
    if 1 < fused <= len(last) and all(extents[1:]):
        steps = {k: math.prod(extents[position + 1 :]) for position, k in enumerate(order[-fused:])}
        ctx.s.transform_layout(
            name, lambda *at: (*[at[k] for k in order[:-fused]], sum(at[k] * step for k, step in steps.items()))
        )
    elif moving != sorted(moving):
        ctx.s.transform_layout(name, lambda *at: tuple(at[k] for k in order))
