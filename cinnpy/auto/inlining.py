"""Inlines the stages that are cheaper to recompute at each use than to store."""

from __future__ import annotations

from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.structure import as_contraction, reads
from cinnpy.cost.points import arithmetic_cost
from cinnpy.ir.expr import Buffer, Load
from cinnpy.ir.expr.walk import loads, substituter
from cinnpy.ir.nodes.block import Block

_STORE_COST = 3  # the cost, in instructions, of storing an element and loading it again
_MAX_USES = 32


def inline_cheap_stages(ctx: ScheduleContext) -> None:
    """Visits consumers before producers, so that a stage's use count includes the uses that inlining creates."""
    blocks = [site.block for site in ctx.tree.all_sites()]
    # For each buffer, its distinct loads in each block that is not inlined, in terms of that block's axes.
    uses: dict[Buffer, dict[tuple[Block, Load], None]] = {}
    chosen = []
    for block in reversed(blocks):
        block_loads = loads([*block.formula.exprs, *block.extent_reads])
        readers = uses.get(block.buffer, {})
        if _may_inline(ctx, block) and _is_profitable(ctx, block, list(readers)):
            chosen.append(block.name)
            for reader, use in readers:
                substitute = substituter({axis.var: x for axis, x in zip(block.axes, use.indices, strict=True)})
                for load in loads(map(substitute, block_loads)):
                    uses.setdefault(load.buffer, {})[reader, load] = None
        else:
            for load in block_loads:
                uses.setdefault(load.buffer, {})[block, load] = None
    for name in chosen:
        ctx.attempt(ctx.s.compute_inline, name)


def _may_inline(ctx: ScheduleContext, block: Block) -> bool:
    return block.is_elementwise and not ctx.tree.is_output(block.buffer) and len(ctx.tree.writers(block.buffer)) == 1


def _is_profitable(ctx: ScheduleContext, block: Block, readers: list[tuple[Block, Load]]) -> bool:
    if not readers or len(readers) > _MAX_USES:
        return False
    cost = arithmetic_cost(block) + max(len(reads(block)) - 1, 0)
    if cost == 0:
        return True  # a view, or a constant
    evaluations = 0
    for reader, use in readers:
        # A cheap value is assumed to be hoisted out of the inner loops in which it is loop-invariant.
        last = max((k for k, axis in enumerate(reader.axes) if axis.var in use.free), default=-1)
        is_hoisted = reader.is_elementwise and cost <= _STORE_COST
        evaluations += ctx.count(axis.extent for axis in reader.axes[: last + 1 if is_hoisted else None])
        if as_contraction(ctx, reader) is not None:
            return False
    repeats = evaluations / ctx.points(block)
    default = cost * (repeats - 1) <= _STORE_COST
    return ctx.choices.pick(f"{block.name}.inline", default, [True, False]) if 1 < repeats <= 16 else default
