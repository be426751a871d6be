"""Runs the elementwise stages that follow a block on each of its register tiles."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cinnpy.auto.context import Inapplicable, ScheduleContext, handles
from cinnpy.auto.cpu import blocks
from cinnpy.auto.structure import transformed_along
from cinnpy.cost.processor import Processor
from cinnpy.ir.expr import Load
from cinnpy.schedule.handles import Loop


def take_in_epilogue(ctx: ScheduleContext, name: str, tile: Loop, waiting: Collection[str]) -> list[str]:
    """Returns those of the `waiting` blocks that it has moved into the loop."""
    taken, results = [name], ctx.results(ctx.block(name))
    for other in [x for x in waiting if x in ctx.tree.sites]:
        site = ctx.tree.sites[other]
        follows = any(x.name in taken for x in ctx.tree.producers(site)) and site.block.is_elementwise
        is_alike = follows and ctx.results(site.block) == results and not transformed_along(site.block)
        if is_alike and ctx.attempt(ctx.s.reverse_compute_at, other, tile):
            taken.append(other)
    return taken[1:]


def schedule_epilogue(ctx: ScheduleContext, processor: Processor, names: Sequence[str], tile: Loop, width: int) -> None:
    for name in names:
        if not ctx.attempt(_along_lanes, ctx, name, ctx.depth_of(tile), width):
            blocks.schedule_in_tile(ctx, processor, name, ctx.depth_of(tile), 0)


def _along_lanes(ctx: ScheduleContext, name: str, depth: int, width: int) -> None:
    block, loops = ctx.block(name), ctx.loops(name, depth)
    result = Load(block.buffer, block.indices)
    lanes = next((x for x in loops if ctx.stride(result, x.axis.var) == 1 and 1 < x.size <= width), None)
    if lanes is None or not lanes.is_fixed:
        raise Inapplicable("its results are transposed")
    ctx.reorder(handles([*[x for x in loops if x is not lanes], lanes]))
    ctx.s.vectorize(lanes.loop)
