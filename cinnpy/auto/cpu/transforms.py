"""The rule for a small transform that is written out case by case, or for two that make a separable one.

Unrolled, the choices between the cases are gone, and a patch goes through both transforms in registers.
"""

from __future__ import annotations

from collections.abc import Collection

from cinnpy.auto.context import Inapplicable, ScheduleContext, handles
from cinnpy.auto.cpu import blocks
from cinnpy.auto.cpu.epilogues import schedule_epilogue, take_in_epilogue
from cinnpy.auto.structure import reads, transformed_along
from cinnpy.cost.points import point_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.analysis.tree import Site
from cinnpy.schedule.handles import Loop


def ends_transform(ctx: ScheduleContext, name: str) -> bool:
    site = ctx.tree.sites[name]
    return bool(transformed_along(site.block)) and not any(
        _first_half(ctx, x) is site for x in ctx.tree.consumers(site)
    )


def _first_half(ctx: ScheduleContext, site: Site) -> Site | None:
    found = [x for x in ctx.tree.producers(site) if transformed_along(x.block) and len(ctx.tree.consumers(x)) == 1]
    return found[0] if found and transformed_along(site.block) else None


def in_registers(
    ctx: ScheduleContext, processor: Processor, name: str, waiting: Collection[str], done: list[str]
) -> None:
    """Adds the block to `done`, with the transform before it and the epilogue."""
    s, block, first = ctx.s, ctx.block(name), _first_half(ctx, ctx.tree.sites[name])
    sizes = dict(filter(None, [transformed_along(block)]))
    if first is not None and (along := transformed_along(first.block)):
        at = reads(block)[0].indices[first.block.axes.index(along[0])]
        sizes |= {x: along[1] for x in block.axes if at in (x.var, x.var % along[1])}
    *loops, last = ctx.loops(name)
    width = processor.lanes(block.buffer.dtype.itemsize)
    if last.axis in sizes or last.size < width:
        raise Inapplicable("no other axis fills a vector")
    outer, cases = list[Loop](), list[Loop]()
    for each in loops:
        if each.axis in sizes:
            patches, inner = ctx.split_by(each, sizes[each.axis])
            outer, cases = outer + patches, [*cases, inner]
        else:
            outer.append(each.loop)
    strips, lanes = s.split(last.loop, [-1, width])
    ctx.reorder([*outer, strips, *cases, lanes])
    if first is not None:
        s.compute_at(first.name, strips)
        *own, vector = ctx.loops(first.name, ctx.depth_of(strips))
        _unroll(ctx, handles(own), vector.loop)
    epilogue = take_in_epilogue(ctx, name, strips, waiting)
    _unroll(ctx, cases, lanes)
    schedule_epilogue(ctx, processor, epilogue, strips, width)
    serial, count = 2 * ctx.points(block) * point_cost(block) / width, ctx.points(block) // last.size
    if outer:
        blocks.as_tasks(ctx, outer, blocks.wants_threads(ctx, processor, name, serial, (count, count)))
    done += [name, *epilogue, *([first.name] if first else [])]


def _unroll(ctx: ScheduleContext, cases: list[Loop], lanes: Loop) -> None:
    ctx.s.vectorize(lanes)
    for each in cases:
        ctx.s.unroll(each)
