"""The CPU's rules: cut each group into tiles, share the tiles among threads, and vectorize each block within one."""

from __future__ import annotations

import math

from cinnpy.auto.context import ScheduleContext, ceil_div, even_part, round_up
from cinnpy.auto.cpu import contractions, elementwise, reductions
from cinnpy.auto.groups import Group, group_of
from cinnpy.auto.inlining import inline_cheap_stages
from cinnpy.auto.structure import as_contraction, contiguous_axis, heaviest_read, transposed_axis
from cinnpy.auto.tiling import join_members, tile_root
from cinnpy.cost.points import point_cost
from cinnpy.cost.processor import LEVEL_1, LEVEL_2, Processor
from cinnpy.ir.expr import Const

_WORTH_THREADS = 200_000  # instructions, before vectorizing
_LEAST_TILE = 16_000
_HALO_SHARE = 16  # a tile is this many times its halo
_HELD_ROWS = 96  # enough that packing an operand for each tile costs little


def schedule_for_cpu(ctx: ScheduleContext) -> None:
    processor = Processor.of(ctx.s.module.target)
    inline_cheap_stages(ctx)
    for site in ctx.tree.all_sites():
        ctx.tried(reductions.cut_long_reduction, ctx, processor, site.name)
    waiting = dict.fromkeys(site.name for site in ctx.tree.all_sites())
    while waiting:
        root, _ = waiting.popitem()
        group = group_of(ctx, root, waiting, least_tiles=2)
        if len(group.members) == 1 and ctx.tried(elementwise.flatten, ctx, root):
            ctx.tried(_run_flat, ctx, processor, root)
            continue
        effort = sum(_effort(ctx, member.name) for member in group.members)
        loop = tile_root(ctx, root, _tile_sizes(ctx, processor, group, effort))
        names = join_members(ctx, group, loop)
        if loop is not None and _wants_threads(ctx, root, effort):
            ctx.tried(ctx.s.parallel, loop)
        # A contraction may change the layout of its results, which their readers must know.
        for name in sorted(names, key=lambda name: name != group.contraction):
            waiting.pop(name, None)
            _schedule_in_tile(ctx, processor, name, int(loop is not None))


def _effort(ctx: ScheduleContext, name: str) -> int:
    block = ctx.block(name)
    return ctx.points(block) * point_cost(block)


def _wants_threads(ctx: ScheduleContext, root: str, effort: int) -> bool:
    is_symbolic = any(axis.extent.free for axis in ctx.block(root).axes)
    rule = effort >= _WORTH_THREADS or is_symbolic
    is_close = _WORTH_THREADS // 8 <= effort <= _WORTH_THREADS * 8
    return ctx.choices.pick(f"{root}.parallel", rule, [True, False]) if is_close else rule


def _run_flat(ctx: ScheduleContext, processor: Processor, name: str) -> None:
    """A block whose loops have been fused into one."""
    (loop,) = ctx.loops(name, 0)
    effort = _effort(ctx, name)
    if _wants_threads(ctx, name, effort):
        outer, _ = ctx.cut(loop, round_up(ceil_div(_WORTH_THREADS // 4 * loop.size, effort), 256))
        for each in outer:
            ctx.s.parallel(each)
        elementwise.schedule(ctx, processor, name, len(outer))
    else:
        elementwise.schedule(ctx, processor, name, 0)


def _schedule_in_tile(ctx: ScheduleContext, processor: Processor, name: str, depth: int) -> None:
    block = ctx.block(name)
    if block.is_reduction:
        if not (as_contraction(ctx, block) and ctx.tried(contractions.schedule, ctx, processor, name, depth)):
            ctx.tried(reductions.schedule, ctx, processor, name, depth)
    elif not block.is_call:
        ctx.tried(elementwise.schedule, ctx, processor, name, depth)


def _tile_sizes(ctx: ScheduleContext, processor: Processor, group: Group, effort: int) -> list[int | None]:
    """For each spatial axis of the root, how much of it a tile has. None is all of it."""
    root = ctx.block(group.root)
    if root.updates_in_place:
        return _scatter_tile(ctx, group.root)
    if group.contraction and not group.held:
        member = next(each for each in group.members if each.name == group.contraction)
        own = contractions.cache_tile(ctx, processor, member.name)
        by_root_axis = {dim.axis: size for dim, size in zip(member.dims, own, strict=True) if dim}
        return [by_root_axis.get(k, 1) for k in range(len(group.axes))]
    sizes = [ctx.size(axis.extent) for axis in group.axes]
    wanted = _least_sizes(ctx, processor, group)
    # From the innermost axis outwards, a tile grows until it fills the cache, or is worth handing to a thread.
    temporaries = sum(_bytes(ctx, member.name) for member in group.members[1:])
    share = _HELD_ROWS / math.prod(sizes[: group.depth]) if group.held else _LEAST_TILE / effort
    share = min(share, (4 * LEVEL_2 if group.held else LEVEL_1) / max(temporaries, 1))
    room = share * math.prod(sizes[: group.depth])
    tile: list[int | None] = [None] * len(sizes)
    for k in reversed(range(group.depth)):
        size = max(min(int(room), 1 << 20), wanted[k], 1)
        if size >= sizes[k] and (k or isinstance(group.axes[k].extent, Const)):
            room /= sizes[k]
            continue
        unit = 64 if k == len(sizes) - 1 and size >= 64 else 12 if group.held else 16
        unit = unit if size > unit else 1
        size = even_part(sizes[k], size, unit) if size < sizes[k] and size != wanted[k] else size
        tile[k] = size = ctx.choices.scaled(f"{group.root}.tile{k}", size, unit) if size > 1 or room >= 0.25 else 1
        room /= size
    return [size for size, axis in zip(tile, group.axes, strict=True) if axis.kind == "spatial"]


def _least_sizes(ctx: ScheduleContext, processor: Processor, group: Group) -> list[int]:
    """What halos, transposed reads and reductions down columns ask of each axis."""
    least = [1] * len(group.axes)
    if least:
        is_elementwise = not ctx.block(group.root).is_reduction
        least[-1] = 4096 if is_elementwise and group.depth == len(least) else 1
    if group.held:
        least[group.depth - 1] = _HELD_ROWS // 2
    for member in group.members:
        block = ctx.block(member.name)
        dims = dict(zip(block.stored_axes, member.dims, strict=True))
        for each in filter(None, member.dims):
            least[each.axis] = max(least[each.axis], each.halo * _HALO_SHARE)
        if block.is_elementwise:
            across = transposed_axis(ctx, block)
            if across and (dim := dims[across]):
                least[dim.axis] = max(least[dim.axis], elementwise.TRANSPOSE_ROWS)
        elif not as_contraction(ctx, block):
            along = contiguous_axis(ctx, block, heaviest_read(ctx, block))
            last = group.axes[-1:] if member.name == group.root else []
            if along not in dims and last and reductions.shares_an_operand(block, last[0]):
                least[-1] = max(least[-1], reductions.ROWS_TOGETHER)
            if along in dims and (dim := dims[along]):
                others = ctx.count(axis.extent for axis in dims if axis is not along)
                parts = ceil_div(processor.threads, others)
                least[dim.axis] = max(least[dim.axis], min(round_up(ceil_div(ctx.size(along.extent), parts), 64), 4096))
    return least


def _bytes(ctx: ScheduleContext, name: str) -> int:
    buffer = ctx.block(name).buffer
    return ctx.count(buffer.shape) * buffer.dtype.itemsize


def _scatter_tile(ctx: ScheduleContext, name: str) -> list[int | None]:
    """Threads can share out only the axes along which a scatter's writes cannot meet."""
    block = ctx.block(name)
    spatial = block.axes_of("spatial")
    sizes: list[int | None] = [1] * len(spatial)
    if spatial and spatial[-1].var is block.indices[-1]:
        sizes[-1] = 256
    return sizes
