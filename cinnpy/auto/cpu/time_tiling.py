"""Time tiling: takes a part of a stencil's grid through several steps while it is in the cache."""

from __future__ import annotations

import math

from cinnpy.auto.context import Inapplicable, ScheduleContext, balanced_tile, ceil_div
from cinnpy.auto.cpu import blocks
from cinnpy.auto.cycles import Cycle, loop_of, share_tiles
from cinnpy.auto.structure import reads
from cinnpy.cost.processor import Processor
from cinnpy.ir.analysis.region import reach_of
from cinnpy.ir.expr import Buffer
from cinnpy.schedule.handles import Loop

_BANDS = (12, 8, 6, 4)  # steps that a tile is taken through
_GRANULE = 256  # bytes: a long last axis is skewed in pieces of this size, which keeps its vectors aligned
_SPILL = 4  # a tile may be this many times the second-level cache: short rows cost more than reading the third does
_CACHE_SHARE = 0.6
_TILE_TO_SKEW = 6


def tile_in_time(ctx: ScheduleContext, processor: Processor, cycle: Cycle) -> None:
    """The tiles are parallelograms in space and time. Those of different bands of steps run as a wavefront."""
    s, own = ctx.s, [ctx.block(name) for name in cycle.names]
    root, first = own[-1], ctx.depth + 1
    states = [block for block in own if ctx.tree.is_carried(block.buffer)]
    shape = [axis.extent for axis in root.axes[first:]]
    if (
        cycle.levels != {ctx.depth}
        or not shape
        or root not in states
        or any(not x.is_elementwise or x.buffer.shape != root.buffer.shape for x in states)
    ):
        raise Inapplicable("the state is not one grid")
    fields: set[Buffer] = {x for block in own for x in block.reads if ctx.count(x.shape) >= ctx.count(shape)}
    point = sum(x.dtype.itemsize for x in fields - {block.buffer for block in own})
    point += sum(block.buffer.dtype.itemsize for block in states)  # each has two steps, and the initial one is unused
    steps, sizes = ctx.size(root.axes[ctx.depth].extent), [ctx.size(extent) for extent in shape]
    is_large = point * math.prod(sizes) > 2 * processor.threads * processor.caches[1]
    if not ctx.choices.pick(f"{cycle.root}.time_tiles", is_large and steps >= _BANDS[-1], [True, False]):
        raise Inapplicable("the grid stays in the cache")

    free = [k for k, axis in enumerate(root.axes[first:-1]) if any(x[cycle.root] == axis for x in cycle.free)]
    moving = [k for k in range(len(shape)) if k not in free]
    _, second, last = processor.caches
    room = _CACHE_SHARE * max(second, min(_SPILL * second, last // processor.threads)) / point
    granules = {moving[0]: 1} if len(moving) > 1 else {}
    if math.prod(sizes[k] for k in moving[1:]) * (_BANDS[-2] + 3) > room or len(moving) == 1:
        k = moving[len(granules)]
        granules[k] = 1 if k < moving[-1] else _GRANULE // root.buffer.dtype.itemsize
    slopes = {k: ceil_div(_radius(ctx, cycle, k - len(shape)), size) for k, size in granules.items()}
    lead, *across = granules
    # A band of steps keeps this many slices along the leading axis alive.
    live = {band: (band + 2) * slopes[lead] + 1 for band in _BANDS}
    piece = math.prod(granules.get(k, sizes[k]) for k in moving)
    fitting = [x for x in _BANDS if live[x] * piece * math.prod(4 * x * max(slopes[k], 1) for k in across) <= room]
    band = ctx.choices.pick(f"{cycle.root}.band", [*fitting, _BANDS[-1]][0], _BANDS)
    widths = {k: max(int(room / live[band] / piece) - band * slopes[k], band) for k in across}
    band = balanced_tile(steps, band) if not root.axes[ctx.depth].extent.free else band

    time = loop_of(ctx, cycle.root, root.axes[ctx.depth]).loop
    tiles = [({x.name: x.axes[first + k] for x in states}, granules.get(k, 1)) for k in [*free, *granules]]
    shared = share_tiles(ctx, cycle.names, tiles)
    bands, step = s.split(time, [-1, band])
    loops: dict[int, Loop] = dict(zip([*free, *granules], shared, strict=True))
    for k in granules:
        loops[k] = s.skew(step, loops[k], slopes[k])[1]
    extent = ceil_div(sizes[lead], granules[lead])
    length = max(ceil_div(extent, 8 * processor.threads), _TILE_TO_SKEW * band * slopes[lead] // 2, 1)
    stretches, slices = s.split(loops[lead], [-1, length])
    parts = [
        s.split(loops[k], [-1, balanced_tile(ceil_div(sizes[k], granules[k]) + band * slopes[k], widths[k])])
        for k in across
    ]
    order = [stretches, *[outer for outer, _ in parts], slices, step, *[inner for _, inner in parts]]
    # A band lags the one before by a stretch, and by the one into which that band's slope reaches.
    order[0] = s.skew(bands, stretches, 2)[1]
    s.reorder([*[loops[k] for k in free], order[0], bands, *order[1:]])
    s.parallel(bands)
    for name in cycle.names:
        blocks.schedule_in_tile(ctx, processor, name, ctx.depth_of(order[-1]), 0)


def _radius(ctx: ScheduleContext, cycle: Cycle, dim: int) -> int:
    """How far one step looks along a dimension of the grid, counted from the last."""
    radii: dict[Buffer, int] = {}
    for block in map(ctx.block, cycle.names):
        inner = [x for x in reads(block) if x.buffer in radii or ctx.tree.is_carried(x.buffer)]
        found = [(reach_of(block, [x.indices[dim] * sign]), x) for x in inner for sign in (1, -1) if x.indices[dim:]]
        if any(each is None or abs(each[1]) != 1 for each, _ in found):
            raise Inapplicable("the step is no stencil")
        radii[block.buffer] = max((each[2] + radii.get(x.buffer, 0) for each, x in found if each), default=0)
    return max(radii.values())
