"""Inlines the stages that are cheaper to recompute at each use than to store."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.structure import as_contraction, reads, transformed_along
from cinnpy.cost.instructions import stencil_cycles
from cinnpy.cost.points import arithmetic_cost
from cinnpy.ir.expr import Buffer, Load, NonNegative, Select, Var
from cinnpy.ir.expr.walk import loads, substituter
from cinnpy.ir.nodes.block import Block

# A stage is inlined if that adds at most so many instructions for each element. The first is what a store and a load
# cost. The second pays only if stencils then share their loads, as those of two derivatives' products do.
_ALLOWANCES = (3, 16)
_MAX_USES = 32
_MAX_SCALAR = 6  # instructions
_MIN_GATHER_REUSE = 64


@dataclass
class _Inlining:
    """The stages to inline, and the loads and instructions for each point of the stages that are left."""

    names: list[str] = field(default_factory=list)
    loads: Counter[Block] = field(default_factory=Counter)
    instructions: Counter[Block] = field(default_factory=Counter)
    is_close: bool = False  # a stage would be inlined with a larger allowance

    def cycles(self, ctx: ScheduleContext) -> float:
        return sum(ctx.points(x) * stencil_cycles(self.loads[x], count) for x, count in self.instructions.items())


def inline_cheap_stages(ctx: ScheduleContext) -> None:
    costs = _chain_costs(ctx)
    chosen = _inlining(ctx, costs, _ALLOWANCES[0])
    if chosen.is_close and not ctx.s.module.target.is_gpu:
        eager = _inlining(ctx, costs, _ALLOWANCES[1])
        is_eager = ctx.choices.pick("inlining.eager", eager.cycles(ctx) < chosen.cycles(ctx), [True, False])
        chosen = eager if is_eager else chosen
    for name in chosen.names:
        ctx.attempt(ctx.s.compute_inline, name)


def _chain_costs(ctx: ScheduleContext) -> dict[Buffer, int]:
    """The instructions of each stage that may be inlined, with those of the stages that only it reads, and once."""
    costs: dict[Buffer, int] = {}
    for block in (site.block for site in ctx.tree.all_sites() if _may_inline(ctx, site.block)):
        counts = Counter(load.buffer for load in reads(block))
        own = [buffer for buffer, count in counts.items() if count == ctx.tree.reader_count(buffer) == 1]
        costs[block.buffer] = _own_cost(block) + sum(costs.get(buffer, 0) for buffer in own)
    return costs


def _own_cost(block: Block) -> int:
    return arithmetic_cost(block) + max(len(reads(block)) - 1, 0)


def _inlining(ctx: ScheduleContext, costs: dict[Buffer, int], allowance: int) -> _Inlining:
    """Visits consumers before producers, so that a stage's use count includes the uses that inlining creates."""
    # For each buffer, its distinct loads in each block that is not inlined, in terms of that block's axes.
    uses: dict[Buffer, dict[tuple[Block, Load], None]] = {}
    found = _Inlining()
    for block in [site.block for site in reversed(ctx.tree.all_sites())]:
        block_loads = loads([*block.formula.exprs, *block.extent_reads])
        readers = list(uses.get(block.buffer, ()))
        added = _added_instructions(ctx, block, costs[block.buffer], readers) if block.buffer in costs else None
        is_stencil = all(reader.is_elementwise for reader, _ in readers)
        is_inlined = added is not None and added <= (allowance if is_stencil else _ALLOWANCES[0])
        if added and added <= _ALLOWANCES[-1]:
            found.is_close |= is_stencil and not is_inlined
            is_inlined = ctx.choices.pick(f"{block.name}.inline", is_inlined, [True, False])
        if is_inlined:
            found.names.append(block.name)
            cost = arithmetic_cost(block)
            for reader, use in readers:
                found.instructions[reader] += cost
                substitute = substituter({axis.var: x for axis, x in zip(block.axes, use.indices, strict=True)})
                for load in loads(map(substitute, block_loads)):
                    uses.setdefault(load.buffer, {})[reader, load] = None
            uses.pop(block.buffer)
        else:
            found.instructions[block] += arithmetic_cost(block)
            for load in block_loads:
                uses.setdefault(load.buffer, {})[block, load] = None
    found.loads.update(reader for each in uses.values() for reader, _ in each)
    return found


def _may_inline(ctx: ScheduleContext, block: Block) -> bool:
    is_stored = ctx.tree.is_output(block.buffer) or ctx.tree.is_carried(block.buffer)
    is_stored |= transformed_along(block) is not None
    return block.is_elementwise and not is_stored and len(ctx.tree.writers(block.buffer)) == 1


def _is_last_state(ctx: ScheduleContext, block: Block) -> bool:
    """Whether it is an iterate's state, or at first its initial value. That test is made outside the inner loops."""
    match block.values:
        case (Select(NonNegative() as test, Load() as carried, Load()),) if ctx.tree.is_carried(carried.buffer):
            return not test.has_load and test.free.isdisjoint(x for x in carried.indices[1:] if isinstance(x, Var))
    return False


def _is_worth_gathering(ctx: ScheduleContext, view: Block, readers: list[tuple[Block, Load]]) -> bool:
    """Whether it is a strided vector that sums run along many times, as in a matrix times every other element."""
    is_strided = any(ctx.stride(load, axis.var) > 1 for load in reads(view) for axis in view.axes[-1:])
    is_strided &= all(ctx.stride(load, axis.var) != 1 for load in reads(view) for axis in view.axes)
    return is_strided and any(
        ctx.points(reader) >= _MIN_GATHER_REUSE * ctx.points(view)
        and any(axis.var in use.indices[-1].free for axis in reader.axes_of("reduce"))
        and as_contraction(ctx, reader) is None
        for reader, use in readers
    )


def _is_part_beside_another(ctx: ScheduleContext, view: Block, readers: list[tuple[Block, Load]]) -> bool:
    """Whether it is multiplied by another part of its array, as queries are by keys. Neither could be packed alone."""
    (reader, _), base = readers[0], _base(ctx, view.buffer)
    product = as_contraction(ctx, reader) if ctx.count(view.buffer.shape) < ctx.count(base.shape) else None
    if product is None or ctx.s.module.target.is_gpu or view.buffer not in [x.buffer for x in loads([product.left])]:
        return False
    return any(x.buffer is not view.buffer and _base(ctx, x.buffer) is base for x in loads([product.right]))


def _is_scattered_by(ctx: ScheduleContext, reader: Block, use: Load) -> bool:
    """Whether it gives a scatter's indices. On the CPU that loop is scalar, and the stage alone would be vectorized."""
    is_long = reader.updates_in_place and any(ctx.size(x.extent) > _MIN_GATHER_REUSE for x in reader.axes[-1:])
    is_along = is_long and reader.axes[-1].var in use.free
    return is_along and not ctx.s.module.target.is_gpu and use in loads(reader.indices)


def _base(ctx: ScheduleContext, buffer: Buffer) -> Buffer:
    """What it is a view of, through any number of others."""
    while writers := [x.block for x in ctx.tree.writers(buffer) if _may_inline(ctx, x.block)]:
        if not isinstance(value := writers[0].values[0], Load):
            break
        buffer = value.buffer
    return buffer


def _added_instructions(
    ctx: ScheduleContext, block: Block, cost: int, readers: list[tuple[Block, Load]]
) -> float | None:
    """What inlining the stage would add for each of its elements. None if it is not to be inlined."""
    if not readers or len(readers) > _MAX_USES:
        return None
    if _own_cost(block) == 0:
        is_copied = _is_worth_gathering(ctx, block, readers) or _is_part_beside_another(ctx, block, readers)
        return None if is_copied else 0  # a view, or a constant
    if _is_last_state(ctx, block) and all(reader.is_elementwise for reader, _ in readers):
        return 0
    evaluations = 0
    for reader, use in readers:
        # A cheap value is assumed to be hoisted out of the inner loops in which it is loop-invariant.
        last = max((k for k, axis in enumerate(reader.axes) if axis.var in use.free), default=-1)
        is_hoisted = reader.is_elementwise and cost <= _ALLOWANCES[0]
        evaluations += ctx.count(axis.extent for axis in reader.axes[: last + 1 if is_hoisted else None])
        if as_contraction(ctx, reader) is not None or (cost > _MAX_SCALAR and _is_scattered_by(ctx, reader, use)):
            return None
    return cost * max(evaluations / ctx.points(block) - 1, 0)
