"""Which stages are cheaper to compute where they are read than to store."""

from __future__ import annotations

from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.structure import as_contraction, reads
from cinnpy.cost.points import arithmetic_cost
from cinnpy.ir.expr import Buffer, Load
from cinnpy.ir.expr.walk import loads, substituter
from cinnpy.ir.nodes.block import Block

_STORE_COST = 3  # instructions that storing an element and loading it again are worth
_MAX_USES = 32


def inline_cheap_stages(ctx: ScheduleContext) -> None:
    """Decides from the outputs back, so that each stage knows at how many places it would really be evaluated."""
    blocks = [site.block for site in ctx.tree.all_sites()]
    # For each buffer, the distinct loads of it in each block that stays, in terms of that block's axes.
    uses: dict[Buffer, dict[tuple[Block, Load], None]] = {}
    chosen = []
    for block in reversed(blocks):
        own = loads([*block.formula.exprs, *block.extent_reads])
        readers = uses.get(block.buffer, {})
        if _may_inline(ctx, block) and _pays(ctx, block, list(readers)):
            chosen.append(block.name)
            for reader, place in readers:
                at = substituter({axis.var: x for axis, x in zip(block.axes, place.indices, strict=True)})
                for load in loads(map(at, own)):
                    uses.setdefault(load.buffer, {})[reader, load] = None
        else:
            for load in own:
                uses.setdefault(load.buffer, {})[block, load] = None
    for name in chosen:
        ctx.tried(ctx.s.compute_inline, name)


def _may_inline(ctx: ScheduleContext, block: Block) -> bool:
    return block.is_elementwise and not ctx.tree.is_output(block.buffer) and len(ctx.tree.writers(block.buffer)) == 1


def _pays(ctx: ScheduleContext, block: Block, readers: list[tuple[Block, Load]]) -> bool:
    if not readers or len(readers) > _MAX_USES:
        return False
    effort = arithmetic_cost(block) + max(len(reads(block)) - 1, 0)
    if effort == 0:
        return True  # a view, or a constant
    evaluations = 0
    for reader, place in readers:
        # Loops that lie inside every one that the load depends on do not evaluate it again.
        last = max((k for k, axis in enumerate(reader.axes) if axis.var in place.free), default=-1)
        is_hoisted = reader.is_elementwise and effort <= _STORE_COST
        evaluations += ctx.count(axis.extent for axis in reader.axes[: last + 1 if is_hoisted else None])
        if as_contraction(ctx, reader) is not None:
            return False
    repeats = evaluations / ctx.points(block)
    rule = effort * (repeats - 1) <= _STORE_COST
    return ctx.choices.pick(f"{block.name}.inline", rule, [True, False]) if 1 < repeats <= 16 else rule
