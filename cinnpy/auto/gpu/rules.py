"""The GPU rules: one kernel for each fusion group, with threads mapped so that accesses are coalesced."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TypeVar

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext, ceil_div, handles
from cinnpy.auto.cycles import Cycle, cycles_among, distribute_step
from cinnpy.auto.gpu import contractions, cycles
from cinnpy.auto.gpu.thread_mapping import BLOCKS_TO_FILL_GPU, THREADS, VECTOR_BYTES, bind_terms, distribute
from cinnpy.auto.groups import Group, group_of
from cinnpy.auto.inlining import inline_cheap_stages
from cinnpy.auto.structure import (
    as_contraction,
    contiguous_axis,
    is_pointwise,
    largest_read,
    reads,
    transposed_axis,
)
from cinnpy.auto.tiling import fuse_members, tile_root
from cinnpy.ir.expr import Const, Load
from cinnpy.ir.nodes.fragment import WARP
from cinnpy.ir.passes.gpu.check_gpu import check_gpu
from cinnpy.ir.planning.gpu import bound_loops
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.schedule.handles import Loop

_THREADS_TO_FILL_GPU = 1 << 15
_CHUNK = 8192  # elements that one block sums in the first stage of a long reduction
_TILE = 32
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
    check_gpu(StoragePlan(ctx.s.module), what.names if isinstance(what, Cycle) else None)


def _launch_each_step(ctx: ScheduleContext, cycle: Cycle) -> None:
    if ctx.depth or cycle.levels != {0}:
        raise Inapplicable("the host runs only the outermost loop")
    distribute_step(ctx, cycle.names, ctx.loops(cycle.root)[0].loop)
    with ctx.one_step(cycle.names):
        _schedule_blocks(ctx, list(cycle.names))


def _warn_of_one_thread(ctx: ScheduleContext, cycle: Cycle) -> None:
    serial = [name for name in cycle.names if not bound_loops(ctx.tree.sites[name].loops)]
    steps = ctx.count(axis.extent for axis in cycle.steps(ctx)) if len(serial) < len(cycle.names) else 1
    if large := [name for name in serial if ctx.points(ctx.block(name)) > WARP * steps]:
        _log.warning("%s runs in one GPU thread, as no rule found parallel work in its steps.", large[-1])


def _schedule_blocks(ctx: ScheduleContext, names: list[str]) -> None:
    """Schedules the whole module, or the blocks of one step of a cycle."""
    waiting = dict.fromkeys(names)
    for cycle in cycles_among(ctx, names):
        for steps in (cycles.thread_per_point, cycles.block_per_point, _launch_each_step):
            if ctx.attempt(_checked, ctx, steps, cycle):
                break
        _warn_of_one_thread(ctx, cycle)
        waiting = {name: None for name in waiting if name not in cycle.names}
    known = set(ctx.tree.sites) - set(waiting)
    for name in waiting:
        ctx.attempt(_split_long_reduction, ctx, name)
        scanned: list[str] = []
        known |= set(scanned) if ctx.attempt(_split_long_scan, ctx, name, scanned) else set()
    waiting = dict.fromkeys(site.name for site in ctx.tree.all_sites() if site.name not in known)
    while waiting:
        root, _ = waiting.popitem()
        group = group_of(ctx, root, waiting, min_tiles=2, hold=False)
        done: list[str] = []
        for rule in (contractions.schedule, _block_per_row, _tiled_transpose):
            if ctx.attempt(rule, ctx, group, done):
                break
            done.clear()
        else:
            _thread_per_element(ctx, root)
        for name in done:
            waiting.pop(name, None)


def _is_row_reduction(ctx: ScheduleContext, name: str) -> bool:
    block = ctx.block(name)
    along = contiguous_axis(ctx, block, largest_read(ctx, block))
    terms = ctx.count(axis.extent for axis in block.axes_of("reduce"))
    return block.is_reduction and terms >= WARP and (along is None or along.kind == "reduce")


def _split_long_scan(ctx: ScheduleContext, name: str, done: list[str]) -> None:
    """With too few rows to fill the GPU, each thread scans a chunk of one."""
    s, block = ctx.s, ctx.block(name)
    along = next((x for x in ctx.loops(name) if x.axis.kind == "ordered" and block.stores_each_step), None)
    if along is None or along.size < _LONG_SCAN or ctx.results(block) // along.size >= _THREADS_TO_FILL_GPU // 8:
        raise Inapplicable("it is no long scan")
    chunks, steps = s.split(along.loop, [-1, 1 << along.size.bit_length() // 2])
    others = handles(x for x in ctx.loops(name) if x.axis != along.axis)
    ctx.reorder([*others, chunks, steps])
    done += [s.rfactor(chunks).name, name]
    blocks, threads = s.split(s.fuse([*others, chunks]) if others else chunks, [-1, 2 * WARP])
    s.bind(blocks, "blockIdx.x")
    s.bind(threads, "threadIdx.x")


def _split_long_reduction(ctx: ScheduleContext, name: str) -> None:
    """Splits a reduction into chunks with rfactor if it has too few results to fill the GPU."""
    block = ctx.block(name)
    reducing = [each for each in ctx.loops(name, 0) if each.axis.kind == "reduce"]
    if not block.is_reduction or not reducing or as_contraction(ctx, block):
        return
    terms, results = math.prod(each.size for each in reducing), ctx.results(block)
    is_row = _is_row_reduction(ctx, name)
    has_unknown_length = results == 1 and any(ctx.is_unknown(each.axis.extent) for each in reducing)
    if is_row and (has_unknown_length or (results < BLOCKS_TO_FILL_GPU and terms > 2 * _CHUNK)):
        ctx.s.rfactor(ctx.s.split(ctx.fused(reducing).loop, [-1, _CHUNK])[0], -1)
    elif not is_row and results < _THREADS_TO_FILL_GPU and terms >= 256:
        rows = max(ceil_div(terms * results, 4 * _THREADS_TO_FILL_GPU), math.isqrt(terms))
        ctx.s.rfactor(ctx.s.split(ctx.fused(reducing).loop, [-1, rows])[0])


def _block_per_row(ctx: ScheduleContext, group: Group, done: list[str]) -> None:
    """One thread block per row runs all the group's stages, with intermediates in registers or shared memory."""
    names = [member.name for member in group.members]
    rows = [name for name in names if _is_row_reduction(ctx, name)]
    is_plain = all(ctx.block(name).is_elementwise or ctx.block(name).is_reduction for name in names)
    if not rows or not is_plain or group.contraction:
        raise Inapplicable("no row is reduced")
    length = max(ctx.count(axis.extent for axis in ctx.block(name).axes_of("reduce")) for name in rows)
    default = min(THREADS, max(WARP, 1 << (length // 8).bit_length() >> 1))
    threads = ctx.choices.pick(f"{group.root}.threads", default, [32, 64, 128, 256, 512])
    loop = tile_root(ctx, group.root, [1 if k in group.tiled else None for k in range(len(group.axes))])
    if loop is not None:
        ctx.s.bind(loop, "blockIdx.x")
    done += fuse_members(ctx, group, loop)
    for name in done:
        loops = ctx.loops(name, ctx.depth_of(loop))
        spatial = [each for each in loops if each.axis.kind == "spatial" and (each.size > 1 or not each.is_fixed)]
        reducing = [each for each in loops if each.axis.kind == "reduce"]
        if name in rows:
            _reduce_across_threads(ctx, name, reducing, threads)
        elif spatial:
            whole = ctx.fused([each for each in loops if each.axis.kind == "spatial"])
            lanes = _lanes(ctx, name) if not reducing else 1
            distribute(ctx, whole, threads, lanes, vectorize=not reducing)


def _reduce_across_threads(ctx: ScheduleContext, name: str, reducing: list[AxisLoop], threads: int) -> None:
    is_rectangle = all(each.axis.extent.free <= ctx.s.module.signature.sizes for each in reducing)
    lanes, block = _lanes(ctx, name), ctx.block(name)
    if block.reducer is not None and not block.reducer.commutes:
        bind_terms(ctx, name, ctx.fused(reducing) if is_rectangle else reducing[0], threads)
        return
    serial = distribute(ctx, ctx.fused(reducing) if is_rectangle else reducing[-1], threads, lanes, vectorize=False)
    source = largest_read(ctx, block)
    is_one_read = source and sum(load.buffer is source.buffer for load in reads(block)) == 1
    if source and is_one_read and lanes > 1 and not ctx.tree.scope(source.buffer):
        ctx.attempt(_load_as_vector, ctx, name, source, serial, lanes)


def _load_as_vector(ctx: ScheduleContext, name: str, source: Load, serial: Loop, lanes: int) -> None:
    copy = ctx.s.cache_read(name, source, "local")
    ctx.s.compute_at(copy, serial)
    own = ctx.loops(copy.name, len(ctx.tree.paths[serial.var]))
    if [(each.size, each.is_fixed) for each in own] != [(lanes, True)]:
        raise Inapplicable("the lanes are not neighbours")
    ctx.s.vectorize(own[0].loop)


def _lanes(ctx: ScheduleContext, name: str) -> int:
    block = ctx.block(name)
    return min(
        VECTOR_BYTES // max(x.dtype.itemsize for x in (block.buffer, *block.reads) if x.shape or x is block.buffer), 4
    )


def _tiled_transpose(ctx: ScheduleContext, group: Group, done: list[str]) -> None:
    """Transposes through a padded shared-memory tile, so that both the loads and the stores are coalesced."""
    s, name = ctx.s, group.root
    block = ctx.block(name)
    across = transposed_axis(ctx, block) if block.is_elementwise else None
    if across is None or min(ctx.size(across.extent), ctx.size(block.axes[-1].extent)) < _TILE // 2:
        raise Inapplicable("nothing is transposed")
    sizes = [_TILE if axis in (across, block.axes[-1]) else 1 for axis in block.axes]
    loop = tile_root(ctx, name, sizes)
    transposed = [x for x in reads(block) if ctx.stride(x, across.var) == 1 and ctx.stride(x, block.axes[-1].var) > 1]
    if (
        loop is None
        or len(transposed) > 2
        or any(sum(x.buffer is y.buffer for y in reads(block)) > 1 for x in transposed)
    ):
        raise Inapplicable("the tiles would not be small")
    s.bind(loop, "blockIdx.x")
    for load in transposed:
        tile = s.cache_read(name, load, "shared")
        s.compute_at(tile, loop)
        whole = ctx.fused(ctx.loops(tile.name, ctx.depth_of(loop)) or ctx.loops(tile.name, 0))
        if not whole.is_fixed or whole.size > _TILE * _TILE:
            raise Inapplicable("the tile is not a square")
        s.storage_align(tile, -2, _TILE, 1)
        distribute(ctx, whole, THREADS, 1, vectorize=False)
    distribute(ctx, ctx.fused(ctx.loops(name, ctx.depth_of(loop))), THREADS, 1, vectorize=False)


def _thread_per_element(ctx: ScheduleContext, name: str) -> None:
    """The fallback schedule, which applies to any block."""
    s, block, loops = ctx.s, ctx.block(name), ctx.loops(name, 0)
    free = ("spatial", "reduce") if block.updates_in_place else ("spatial",)
    spatial = ctx.spatial_loops(name, free)
    if not spatial:
        reducing = [each for each in loops if each.axis.kind == "reduce"]
        for each in reducing[-1:] if block.reducer is None or block.reducer.commutes else reducing[:1]:
            bind_terms(ctx, name, each, THREADS)
        return
    ctx.reorder(handles(spatial) + handles(each for each in loops if each not in spatial))
    last = spatial[-1].axis
    lanes = _lanes(ctx, name) if block.is_elementwise else 1
    if not is_pointwise(block) and not (isinstance(last.extent, Const) and last.extent.value % lanes == 0):
        lanes = 1
    blocks, thread, *lane = s.split(ctx.fused(spatial).loop, [-1, THREADS, lanes] if lanes > 1 else [-1, THREADS])
    s.bind(blocks, "blockIdx.x")
    s.bind(thread, "threadIdx.x")
    if lane:
        s.vectorize(lane[0])
