"""The CPU's rule for a table each of whose cells needs those above it and beside it."""

from __future__ import annotations

from cinnpy.auto.context import Inapplicable, ScheduleContext
from cinnpy.auto.cpu.lanes import CHUNK, is_wanted_whole, lanes_of
from cinnpy.auto.cycles import Cycle, make_wavefront
from cinnpy.cost.processor import Processor


def as_wavefront(ctx: ScheduleContext, processor: Processor, cycle: Cycle) -> None:
    """Vectorizes a table along its slanted fronts, which are stored as rows."""
    s, name = ctx.s, cycle.root
    block, width = ctx.block(name), lanes_of(processor, ctx.block(cycle.root))
    if not cycle.is_wavefront(ctx) or min(ctx.size(x.extent) for x in block.axes[-2:]) < width:
        raise Inapplicable("the fronts would be short")
    outside = [x.block for x in ctx.tree.consumers(ctx.tree.sites[name]) if x.name != name]
    copy = s.cache_write(name, "global") if is_wanted_whole(ctx, block, outside) else None
    front, along, factor = make_wavefront(ctx, name)
    sign = 1 if block.axes[-2].reverse == block.axes[-1].reverse else -1
    s.transform_layout(name, lambda *at: (*at[:-2], factor * at[-2] + sign * at[-1], at[-2]))
    if copy is not None:
        front, _ = s.split(front, [-1, CHUNK])
        s.reverse_compute_at(copy, front)
        *_, rows_loop, fronts = s.get_loops(copy)
        tiles, lane = s.split(rows_loop, [-1, width])
        s.reorder([tiles, fronts, lane])
        s.unroll(fronts)
        s.vectorize(lane)
    s.vectorize(along, width)
