"""The GPU rules: one kernel for each fusion group, with threads mapped so that accesses are coalesced."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TypeVar

from cinnpy.auto.context import Inapplicable, ScheduleContext, handles
from cinnpy.auto.cycles import Cycle, cycles_among, distribute_step
from cinnpy.auto.gpu import attention, contractions, cycles, reductions
from cinnpy.auto.gpu.thread_mapping import IN_FLIGHT, THREADS, THREADS_TO_FILL_GPU, bind_terms, distribute, lanes_for
from cinnpy.auto.groups import Group, group_of
from cinnpy.auto.inlining import inline_cheap_stages
from cinnpy.auto.structure import (
    as_contraction,
    is_pointwise,
    largest_read,
    reads,
    transposed_axis,
)
from cinnpy.auto.tiling import tile_root
from cinnpy.ir.expr import index
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.ir.nodes.fragment import WARP
from cinnpy.ir.passes.gpu.check_gpu import check_gpu
from cinnpy.ir.passes.pipeline import check_fragments
from cinnpy.ir.planning.gpu import bound_loops
from cinnpy.ir.planning.storage import StoragePlan

_TILE = 32
_MANY_ELEMENTS = 1 << 20
_LONG_SCAN = 1024
_log = logging.getLogger("cinnpy.auto")

T = TypeVar("T")


def schedule_for_gpu(ctx: ScheduleContext) -> None:
    inline_cheap_stages(ctx)
    names = [site.name for site in ctx.tree.all_sites()]
    if not ctx.attempt(_checked, ctx, _schedule_blocks, names):
        in_cycles = {name for cycle in cycles_among(ctx, names) for name in cycle.names}
        for name in [name for name in names if name not in in_cycles]:
            _thread_per_element(ctx, name)


def _checked(ctx: ScheduleContext, rule: Callable[[ScheduleContext, T], None], what: T) -> None:
    """Some faults show only once the kernels are laid out."""
    rule(ctx, what)
    blocks = [name for name in what.names if name in ctx.tree.sites] if isinstance(what, Cycle) else None
    check_gpu(StoragePlan(ctx.s.module), blocks)


def _launch_each_step(ctx: ScheduleContext, cycle: Cycle) -> None:
    if ctx.depth or cycle.levels != {0}:
        raise Inapplicable("the host runs only the outermost loop")
    distribute_step(ctx, cycle.names, ctx.loops(cycle.root)[0].loop)
    with ctx.one_step(cycle.names):
        _schedule_blocks(ctx, list(cycle.names))


def _warn_of_one_thread(ctx: ScheduleContext, cycle: Cycle) -> None:
    serial = [name for name in cycle.names if name in ctx.tree.sites and not bound_loops(ctx.tree.sites[name].loops)]
    steps = ctx.count(axis.extent for axis in cycle.steps(ctx)) if len(serial) < len(cycle.names) else 1
    if large := [name for name in serial if ctx.points(ctx.block(name)) > WARP * steps]:
        _log.warning("%s runs in one GPU thread, as no rule found parallel work in its steps.", large[-1])


def _without_chains(ctx: ScheduleContext, names: list[str]) -> dict[str, None]:
    """Schedules the chains of products among the blocks, and returns the blocks that are left."""
    waiting = dict.fromkeys(names)
    cycles = {name: cycle for cycle in cycles_among(ctx, names) for name in cycle.names}
    for name in [x for x in names if as_contraction(ctx, ctx.block(x))]:
        done: list[str] = []
        if name in waiting and ctx.attempt(_checked_chain, ctx, name, cycles.get(name), [*waiting], done):
            waiting = {x: None for x in waiting if x not in done}
    return waiting


def _checked_chain(ctx: ScheduleContext, first: str, cycle: Cycle | None, waiting: list[str], done: list[str]) -> None:
    """Other stages than attention's may use a row in ways that its layout does not allow."""
    attention.schedule(ctx, first, cycle, waiting, done)
    check_fragments(ctx.s.module, first)


def _schedule_blocks(ctx: ScheduleContext, names: list[str]) -> None:
    """Schedules the whole module, or the blocks of one step of a cycle."""
    waiting = _without_chains(ctx, names)
    for cycle in cycles_among(ctx, waiting):
        for steps in (cycles.thread_per_point, cycles.block_per_point, _launch_each_step):
            if ctx.attempt(_checked, ctx, steps, cycle):
                break
        _warn_of_one_thread(ctx, cycle)
        waiting = {name: None for name in waiting if name not in cycle.names}
    known = set(ctx.tree.sites) - set(waiting)
    for name in waiting:
        ctx.attempt(reductions.split_if_long, ctx, name)
        scanned: list[str] = []
        known |= set(scanned) if ctx.attempt(_split_long_scan, ctx, name, scanned) else set()
    waiting = dict.fromkeys(site.name for site in ctx.tree.all_sites() if site.name not in known)
    while waiting:
        root, _ = waiting.popitem()
        group = group_of(ctx, root, waiting, min_tiles=2, hold=False)
        done: list[str] = []
        for rule in (contractions.schedule, reductions.team_per_row, _tiled_transpose):
            if ctx.attempt(rule, ctx, group, done):
                break
            done.clear()
        else:
            _thread_per_element(ctx, root)
        for name in done:
            waiting.pop(name, None)


def _split_long_scan(ctx: ScheduleContext, name: str, done: list[str]) -> None:
    """With too few rows to fill the GPU, each thread scans a chunk of one."""
    s, block = ctx.s, ctx.block(name)
    along = next((x for x in ctx.loops(name) if x.axis.kind == "ordered" and block.stores_each_step), None)
    if along is None or along.size < _LONG_SCAN or ctx.results(block) // along.size >= THREADS_TO_FILL_GPU // 8:
        raise Inapplicable("it is no long scan")
    chunks, steps = s.split(along.loop, [-1, 1 << along.size.bit_length() // 2])
    others = handles(x for x in ctx.loops(name) if x.loop != steps)
    ctx.reorder([*[x for x in others if x != chunks], chunks, steps])
    done += [s.rfactor(chunks).name, name]
    ctx.reorder(others)  # neighbouring threads go along the last axis
    blocks, threads = s.split(s.fuse(others) if others[1:] else chunks, [-1, 2 * WARP])
    s.bind(blocks, "blockIdx.x")
    s.bind(threads, "threadIdx.x")


def _tiled_transpose(ctx: ScheduleContext, group: Group, done: list[str]) -> None:
    """Transposes through a padded shared-memory tile, so that both the loads and the stores are coalesced."""
    s, name = ctx.s, group.root
    block = ctx.block(name)
    across = transposed_axis(ctx, block) if block.is_elementwise else None
    last = [x for x in ctx.in_one_step(block.axes) if ctx.size(x.extent) > 1][-1:]
    transposed = [x for x in reads(block) if across and ctx.stride(x, across.var) == 1 < ctx.stride(x, last[0].var)]
    if not 0 < len(transposed) <= 2 or any(sum(x.buffer is y.buffer for y in reads(block)) > 1 for x in transposed):
        raise Inapplicable("nothing is transposed, or the tiles would not be small")
    packed = max(4 // block.buffer.dtype.itemsize, 1)  # elements in a bank
    side, sizes = _TILE * min(packed, 2), dict.fromkeys(block.axes, 1)
    moving = [x for x in block.axes[ctx.depth :] if x.var in transposed[0].free]
    # Short axes join their neighbours, until the tile has a run of `side` elements in the source and in the result.
    for order in (block.axes[ctx.depth :][::-1], sorted(moving, key=lambda x: ctx.stride(transposed[0], x.var))):
        run = 1
        for axis in order:
            size = min(ctx.size(axis.extent), side // run)
            sizes[axis], run = max(sizes[axis], size), run * size if size == ctx.size(axis.extent) else side
    if across is None or (loop := tile_root(ctx, name, [*sizes.values()])) is None:
        raise Inapplicable("it is one tile")
    s.bind(loop, "blockIdx.x")
    for load in transposed:
        tile = s.cache_read(name, load, "shared")
        s.compute_at(tile, loop)
        whole = ctx.fused(ctx.loops(tile.name, ctx.depth_of(loop)) or ctx.loops(tile.name, 0))
        if not whole.is_fixed or whole.size > side * side:
            raise Inapplicable("the tile is not a square")
        s.storage_align(tile, -2, 2 * packed, packed)
        distribute(
            ctx,
            whole,
            THREADS,
            math.gcd(lanes_for([load.buffer]), index.as_int(across.extent) or 1, sizes[across]),
            True,
        )
    whole = ctx.fused(ctx.loops(name, ctx.depth_of(loop)))
    distribute(ctx, whole, THREADS, math.gcd(_lanes_along(ctx, block, last[0]), sizes[last[0]]), vectorize=True)


def _thread_per_element(ctx: ScheduleContext, name: str) -> None:
    """The fallback schedule, which applies to any block."""
    s, block, loops = ctx.s, ctx.block(name), ctx.loops(name, 0)
    free = ("spatial", "reduce") if block.updates_in_place else ("spatial",)
    own = {axis.var for axis in block.axes}  # a ragged axis has no place in a grid
    spatial = [
        x for x in ctx.spatial_loops(name, free) if not x.axis.extent.has_load and own.isdisjoint(x.axis.extent.free)
    ]
    if not spatial:
        reducing = [each for each in loops if each.axis.kind == "reduce"]
        for each in reducing[-1:] if block.reducer is None or block.reducer.commutes else reducing[:1]:
            bind_terms(ctx, name, each, THREADS)
        return
    if block.is_reduction and (source := largest_read(ctx, block)) and all(x.axis.var in source.free for x in spatial):
        spatial.sort(key=lambda x: -ctx.stride(source, x.axis.var) if x.size > 1 else -math.inf)  # it is mostly reads
    others = handles(each for each in loops if each not in spatial)
    ctx.reorder(handles(spatial) + others)
    lanes = _lanes_along(ctx, block, spatial[-1].axis)
    copies = IN_FLIGHT if lanes == 1 and block.is_elementwise and ctx.results(block) >= _MANY_ELEMENTS else 1
    blocks, *parts = s.split(ctx.fused(spatial).loop, [-1, *[copies] * (copies > 1), THREADS, *[lanes] * (lanes > 1)])
    s.bind(blocks, "blockIdx.x")
    s.bind(parts[copies > 1], "threadIdx.x")
    if copies > 1:
        s.unroll(parts[0])
    if lanes > 1:
        ctx.reorder([*others, parts[-1]])
        s.vectorize(parts[-1])


def _lanes_along(ctx: ScheduleContext, block: Block, last: Axis) -> int:
    if block.is_elementwise:
        lanes = lanes_for([block.buffer, *block.reads])
    else:
        source = largest_read(ctx, block)
        is_dense = block.is_reduction and source and ctx.stride(source, last.var) == 1
        lanes = lanes_for([source.buffer]) if source and is_dense and not block.extent_reads else 1
        lanes = min(lanes, 1 << max(ctx.results(block) // THREADS_TO_FILL_GPU, 1).bit_length() - 1)
    return lanes if block.is_elementwise and is_pointwise(block) else math.gcd(lanes, index.as_int(last.extent) or 1)
