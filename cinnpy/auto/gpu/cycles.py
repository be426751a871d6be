"""The GPU's rules for a cycle that runs in one kernel: a thread, or a block, for each point of its free axes."""

from __future__ import annotations

import math

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext
from cinnpy.auto.cycles import Cycle, distribute_step, hoist, loop_of, make_wavefront
from cinnpy.auto.gpu.thread_mapping import THREADS, bind_terms, distribute
from cinnpy.auto.structure import as_contraction, reads
from cinnpy.ir.nodes.fragment import WARP

_MAX_PER_THREAD = 64  # points of one step
_MAX_PER_BLOCK = 1 << 15
_ENOUGH_THREADS, _ENOUGH_BLOCKS = 1 << 13, 64
_THREADS_OVER_AXES = 64  # a small block, since the free axes are seldom long enough to fill the GPU


def _work(ctx: ScheduleContext, cycle: Cycle) -> tuple[int, float]:
    """The points of the free axes, and for each of them the points of the largest block in one step."""
    count = math.prod(cycle.size(ctx, axis) for axis in cycle.free)
    steps = ctx.count(axis.extent for axis in cycle.steps(ctx))
    return count, max(ctx.points(ctx.block(name)) for name in cycle.names) / count / steps


def thread_per_point(ctx: ScheduleContext, cycle: Cycle) -> None:
    count, work = _work(ctx, cycle)
    has_fronts = cycle.is_wavefront(ctx) and count < _ENOUGH_THREADS
    if not cycle.free or has_fronts or work > (_MAX_PER_THREAD if count >= _ENOUGH_THREADS else WARP // 2):
        raise Inapplicable("a step has work for several threads")
    loop, _ = hoist(ctx, cycle, [(axis, 1) for axis in cycle.free])
    blocks, threads = ctx.s.split(loop, [-1, _THREADS_OVER_AXES])
    ctx.s.bind(blocks, "blockIdx.x")
    ctx.s.bind(threads, "threadIdx.x")


def block_per_point(ctx: ScheduleContext, cycle: Cycle) -> None:
    """The threads of a block share each step, with barriers in between. That costs less than a launch for each."""
    s, (count, work) = ctx.s, _work(ctx, cycle)
    is_large = work > _MAX_PER_BLOCK and count < _ENOUGH_BLOCKS
    if not ctx.depth and (is_large or any(as_contraction(ctx, ctx.block(name)) for name in cycle.names)):
        raise Inapplicable("a step is worth a launch")
    if cycle.free:
        loop, steps = hoist(ctx, cycle, [(axis, 1) for axis in cycle.free])
        s.bind(loop, "blockIdx.x")
    else:
        steps = [loop_of(ctx, cycle.root, axis).loop for axis in cycle.steps(ctx)]
        distribute_step(ctx, cycle.names, steps[-1])
    if cycle.is_wavefront(ctx) and ctx.attempt(_threads_along_fronts, ctx, cycle.root):
        return
    threads = min(THREADS, max(WARP, 1 << int(work).bit_length() >> 1))
    for name in cycle.names:
        ctx.attempt(_over_threads, ctx, name, ctx.loops(name, ctx.depth_of(steps[-1])), threads)


def _threads_along_fronts(ctx: ScheduleContext, name: str) -> None:
    _, along, _ = make_wavefront(ctx, name)
    ctx.s.bind(ctx.s.split(along, [-1, THREADS])[1], "threadIdx.x")


def _over_threads(ctx: ScheduleContext, name: str, loops: list[AxisLoop], threads: int) -> None:
    """Shares out the block's elements, or the terms of its reduction if those are more."""
    block, own = ctx.block(name), ctx.tree.own_depth(ctx.tree.sites[name])
    loops = [x for x in loops if ctx.depth_of(x.loop) > own]
    spatial, reducing = ([x for x in loops if x.axis.kind == kind] for kind in ("spatial", "reduce"))
    elements = math.prod(x.size for x in spatial)
    if reducing and block.is_reduction and elements < min(WARP, reducing[0].size):
        bind_terms(ctx, name, reducing[0], threads)
        return
    # In a cycle inside this one's step, the threads take its free axes, or else the points of each of its own steps.
    free = [x for x in spatial if x.axis not in block.recurrent_axes]
    depth = block.axes.index(spatial[0].axis) if spatial else 0
    is_cycle = any(
        load.buffer is block.buffer and load.indices[:depth] == block.indices[:depth] for load in reads(block)
    )
    shared, others = (free, loops) if free else (spatial[is_cycle:], loops[is_cycle:])
    if shared:
        ctx.reorder([x.loop for x in (*shared, *[x for x in others if x not in shared])])
        distribute(ctx, ctx.fused(shared), threads, 1, vectorize=False)
