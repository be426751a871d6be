"""The CPU rules: tile each fusion group, run the tiles in parallel, and vectorize each block within a tile."""

from __future__ import annotations

import math

from cinnpy.auto.context import ScheduleContext, balanced_tile, ceil_div, round_up
from cinnpy.auto.cpu import contractions, elementwise, reductions
from cinnpy.auto.groups import Group, group_of
from cinnpy.auto.inlining import inline_cheap_stages
from cinnpy.auto.structure import as_contraction, contiguous_axis, largest_read, transposed_axis
from cinnpy.auto.tiling import fuse_members, tile_root
from cinnpy.cost.points import point_cost
from cinnpy.cost.processor import LEVEL_1, LEVEL_2, Processor
from cinnpy.ir.expr import Const

_MIN_PARALLEL_COST = 200_000  # in scalar instructions
_MIN_TILE_COST = 16_000  # likewise
_TILE_TO_HALO = 16  # a tile is at least this many times its halo
_TILE_LOCAL_ROWS = 96  # rows per tile with a tile-local contraction: enough to amortize packing its operand


def schedule_for_cpu(ctx: ScheduleContext) -> None:
    processor = Processor.of(ctx.s.module.target)
    inline_cheap_stages(ctx)
    for site in ctx.tree.all_sites():
        ctx.attempt(reductions.split_long_reduction, ctx, processor, site.name)
    waiting = dict.fromkeys(site.name for site in ctx.tree.all_sites())
    while waiting:
        root, _ = waiting.popitem()
        group = group_of(ctx, root, waiting, min_tiles=2)
        if len(group.members) == 1 and ctx.attempt(elementwise.flatten, ctx, root):
            ctx.attempt(_schedule_flattened, ctx, processor, root)
            continue
        cost = sum(_block_cost(ctx, member.name) for member in group.members)
        loop = tile_root(ctx, root, _tile_sizes(ctx, processor, group, cost))
        names = fuse_members(ctx, group, loop)
        if loop is not None and _should_parallelize(ctx, root, cost):
            ctx.attempt(ctx.s.parallel, loop)
        # The contraction goes first: it may change the layout of its result, which affects its consumers' schedules.
        for name in sorted(names, key=lambda name: name != group.contraction):
            waiting.pop(name, None)
            _schedule_in_tile(ctx, processor, name, int(loop is not None))


def _block_cost(ctx: ScheduleContext, name: str) -> int:
    block = ctx.block(name)
    return ctx.points(block) * point_cost(block)


def _should_parallelize(ctx: ScheduleContext, root: str, cost: int) -> bool:
    is_symbolic = any(axis.extent.free for axis in ctx.block(root).axes)
    default = cost >= _MIN_PARALLEL_COST or is_symbolic
    is_borderline = _MIN_PARALLEL_COST // 8 <= cost <= _MIN_PARALLEL_COST * 8
    return ctx.choices.pick(f"{root}.parallel", default, [True, False]) if is_borderline else default


def _schedule_flattened(ctx: ScheduleContext, processor: Processor, name: str) -> None:
    """Parallelizes and vectorizes a block whose loops have been fused into one."""
    (loop,) = ctx.loops(name, 0)
    cost = _block_cost(ctx, name)
    if _should_parallelize(ctx, name, cost):
        outer, _ = ctx.split_by(loop, round_up(ceil_div(_MIN_PARALLEL_COST // 4 * loop.size, cost), 256))
        for each in outer:
            ctx.s.parallel(each)
        elementwise.schedule(ctx, processor, name, len(outer))
    else:
        elementwise.schedule(ctx, processor, name, 0)


def _schedule_in_tile(ctx: ScheduleContext, processor: Processor, name: str, depth: int) -> None:
    block = ctx.block(name)
    if block.is_reduction:
        if not (as_contraction(ctx, block) and ctx.attempt(contractions.schedule, ctx, processor, name, depth)):
            ctx.attempt(reductions.schedule, ctx, processor, name, depth)
    elif not block.is_call:
        ctx.attempt(elementwise.schedule, ctx, processor, name, depth)


def _tile_sizes(ctx: ScheduleContext, processor: Processor, group: Group, cost: int) -> list[int | None]:
    """The tile size along each spatial axis of the root. None means the whole axis."""
    root = ctx.block(group.root)
    if root.updates_in_place:
        return _scatter_tile(ctx, group.root)
    if group.contraction and not group.tile_local:
        member = next(each for each in group.members if each.name == group.contraction)
        own = contractions.cache_tile(ctx, processor, member.name)
        by_root_axis = {dim.axis: size for dim, size in zip(member.dims, own, strict=True) if dim}
        return [by_root_axis.get(k, 1) for k in range(len(group.axes))]
    sizes = [ctx.size(axis.extent) for axis in group.axes]
    minimum = _min_tile_sizes(ctx, processor, group)
    # Grow the tile from the innermost axis outwards, until it fills the cache or is enough work for a parallel task.
    temporaries = sum(_bytes(ctx, member.name) for member in group.members[1:])
    fraction = _TILE_LOCAL_ROWS / math.prod(sizes[: group.depth]) if group.tile_local else _MIN_TILE_COST / cost
    fraction = min(fraction, (4 * LEVEL_2 if group.tile_local else LEVEL_1) / max(temporaries, 1))
    budget = fraction * math.prod(sizes[: group.depth])
    tile: list[int | None] = [None] * len(sizes)
    for k in reversed(range(group.depth)):
        size = max(min(int(budget), 1 << 20), minimum[k], 1)
        if size >= sizes[k] and (k or isinstance(group.axes[k].extent, Const)):
            budget /= sizes[k]
            continue
        unit = 64 if k == len(sizes) - 1 and size >= 64 else 12 if group.tile_local else 16
        unit = unit if size > unit else 1
        size = balanced_tile(sizes[k], size, unit) if size < sizes[k] and size != minimum[k] else size
        tile[k] = size = ctx.choices.scaled(f"{group.root}.tile{k}", size, unit) if size > 1 or budget >= 0.25 else 1
        budget /= size
    return [size for size, axis in zip(tile, group.axes, strict=True) if axis.kind == "spatial"]


def _min_tile_sizes(ctx: ScheduleContext, processor: Processor, group: Group) -> list[int]:
    """The minimum tile size along each axis, as required by halos, transposed loads and column reductions."""
    minimum = [1] * len(group.axes)
    if minimum:
        is_elementwise = not ctx.block(group.root).is_reduction
        minimum[-1] = 4096 if is_elementwise and group.depth == len(minimum) else 1
    if group.tile_local:
        minimum[group.depth - 1] = _TILE_LOCAL_ROWS // 2
    for member in group.members:
        block = ctx.block(member.name)
        dims = dict(zip(block.stored_axes, member.dims, strict=True))
        for each in filter(None, member.dims):
            minimum[each.axis] = max(minimum[each.axis], each.halo * _TILE_TO_HALO)
        if block.is_elementwise:
            across = transposed_axis(ctx, block)
            if across and (dim := dims[across]):
                minimum[dim.axis] = max(minimum[dim.axis], elementwise.TRANSPOSE_ROWS)
        elif not as_contraction(ctx, block):
            along = contiguous_axis(ctx, block, largest_read(ctx, block))
            last = group.axes[-1:] if member.name == group.root else []
            if along not in dims and last and reductions.shares_an_operand(block, last[0]):
                minimum[-1] = max(minimum[-1], reductions.ROWS_TOGETHER)
            if along in dims and (dim := dims[along]):
                others = ctx.count(axis.extent for axis in dims if axis is not along)
                parts = ceil_div(processor.threads, others)
                minimum[dim.axis] = max(
                    minimum[dim.axis], min(round_up(ceil_div(ctx.size(along.extent), parts), 64), 4096)
                )
    return minimum


def _bytes(ctx: ScheduleContext, name: str) -> int:
    buffer = ctx.block(name).buffer
    return ctx.count(buffer.shape) * buffer.dtype.itemsize


def _scatter_tile(ctx: ScheduleContext, name: str) -> list[int | None]:
    """Tiles only the spatial axes of a scatter: along the others, the writes of two threads could collide."""
    block = ctx.block(name)
    spatial = block.axes_of("spatial")
    sizes: list[int | None] = [1] * len(spatial)
    if spatial and spatial[-1].var is block.indices[-1]:
        sizes[-1] = 256
    return sizes
