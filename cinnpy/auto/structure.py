"""Analyses of one block for the rules: its access pattern, and whether it is a contraction."""

from __future__ import annotations

from dataclasses import dataclass

from cinnpy.auto.context import IRREGULAR, ScheduleContext
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import Const, Expr, IndexOp, Load, NonNegative, Select, Var, index
from cinnpy.ir.expr.walk import free_vars, loads, postorder
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule.primitives.matmuls import factors

_MIN_PERIOD = 4
_MAX_CASES = 8
_MIN_REUSE = 2  # with fewer rows or columns, a contraction is memory-bound like any other reduction


def reads(block: Block) -> list[Load]:
    return loads(block.values)


def is_pointwise(block: Block) -> bool:
    """Whether every load has either the indices of the block's store or constant indices."""
    return all(not load.free or load.indices == block.indices for load in reads(block))


def largest_read(ctx: ScheduleContext, block: Block) -> Load | None:
    """The load that touches the most elements."""

    def touched(load: Load) -> tuple[int, int]:
        moving = ctx.count(axis.extent for axis in ctx.in_one_step(block.axes) if axis.var in load.free)
        return moving, ctx.count(load.buffer.shape)

    return max(reads(block), key=touched, default=None)


def contiguous_axis(ctx: ScheduleContext, block: Block, load: Load | None) -> Axis | None:
    """The axis along which `load` has the smallest stride. Ties go to the longest axis."""
    moving = [
        axis for axis in ctx.in_one_step(block.axes) if load and axis.var in load.free and ctx.size(axis.extent) > 1
    ]
    return min(moving, key=lambda axis: (load and ctx.stride(load, axis.var), -ctx.size(axis.extent)), default=None)


def transposed_axis(ctx: ScheduleContext, block: Block) -> Axis | None:
    """Detects a transposed load, one with a large stride along the last axis. Returns its unit-stride axis."""
    moving = [axis for axis in ctx.in_one_step(block.axes) if ctx.size(axis.extent) > 1]
    for load in reads(block) if len(moving) > 1 else ():
        if 4 < ctx.stride(load, moving[-1].var) < IRREGULAR:
            along = contiguous_axis(ctx, block, load)
            if along and ctx.stride(load, along.var) == 1 and ctx.size(along.extent) >= 4:
                return along
    return None


@dataclass(frozen=True)
class Contraction:
    """A matmul-like sum of `left * right`, in which each element of either operand is reused for many results."""

    left: Expr
    right: Expr
    rows: tuple[Axis, ...]  # the spatial axes that only `left` depends on
    columns: tuple[Axis, ...]
    # As in a grouped convolution, the other side may depend on such an axis through `axis // period` alone.
    periods: tuple[tuple[Axis, int], ...] = ()

    def transposed(self) -> Contraction:
        return Contraction(self.right, self.left, self.columns, self.rows, self.periods)


def main_load(side: Expr, along: Var | None = None) -> Load | None:
    """The load that has the most axes, as opposed to a scale or a zero point. With `along`, it must have that one."""
    found = [load for load in reversed(loads([side])) if along is None or along in load.free]
    return max(found, key=lambda load: len(load.free), default=None)


def panel_width(load: Load, var: Var) -> int:
    """The width of the panels along `var`, if the tensor is stored in such, or else 0."""
    match load.indices[-1:]:
        case (IndexOp("mod", (dividend, Const(width))),) if dividend is var:
            return int(width)
    return 0


def transformed_along(block: Block) -> tuple[Axis, int] | None:
    """The axis and the size of a small transform, such as Winograd's, that is written out case by case.

    Each case combines several elements of one tensor. The axis chooses the case, or its remainder by that size does.
    """
    value, tests = block.values[0] if block.is_elementwise else None, []
    while isinstance(value, Select) and isinstance(value.condition, NonNegative) and not value.condition.has_load:
        if len(loads([value.then])) < 2:
            return None
        tests.append(value.condition)
        value = value.otherwise
    atoms, size = {x for test in tests for x in index.terms(test.value)[0]}, len(tests) + 1
    if len(atoms) != 1 or size > _MAX_CASES or len(block.reads) > 1:
        return None
    found = [x for x in block.axes if x.var % size in atoms or (x.var in atoms and x.extent is Const(size))]
    return (found[0], size) if found else None


def as_contraction(ctx: ScheduleContext, block: Block) -> Contraction | None:
    if (product := factors(block)) is None:
        return None
    (left, right), is_gpu = product, ctx.s.module.target.is_gpu
    pinned = free_vars(axis.extent for axis in block.axes) & {axis.var for axis in block.axes}
    pinned -= ctx.stepped
    if pinned and is_gpu:
        return None
    spatial = [x for x in block.axes_of("spatial") if ctx.size(x.extent) > 1]
    spatial = [x for x in spatial if x.var not in pinned | ctx.stepped]
    sides: list[list[Axis]] = [[], []]
    periods: dict[Axis, int] = {}
    for axis in spatial:
        for side, own, other in zip(sides, (left, right), (right, left), strict=True):
            period = period_of(other, axis.var) if not is_gpu and axis.var in own.free & other.free else 0
            if axis.var in own.free - other.free or (period >= _MIN_PERIOD > period_of(own, axis.var)):
                side.append(axis)
                periods |= {axis: period} if period else {}
    if min(ctx.count(axis.extent for axis in side) for side in sides) < _MIN_REUSE:
        return None
    return Contraction(left, right, tuple(sides[0]), tuple(sides[1]), tuple(periods.items()))


def period_of(value: Expr, var: Var) -> int:
    """The `period` if `value` depends on `var` only through `var // period`, or else 0."""
    users = [node for node in postorder([value], lambda node: var not in node.free) if var in node.operands]
    match users:
        case [IndexOp("floordiv", (_, Const(period)))]:
            return int(period)
    return 0


def is_as_lowered(ctx: ScheduleContext, site: Site) -> bool:
    """Whether it has one serial loop for each axis. Only the blocks of a cycle share any."""
    block, loops = site.block, site.loops
    if len(loops) != len(block.axes) or any(loop.kind != "serial" for loop in loops):
        return False
    if block.bindings != tuple(x.at(loop.var, x.extent) for x, loop in zip(block.axes, loops, strict=True)):
        return False
    return not ctx.tree.own_depth(site) or any(
        ctx.tree.is_carried(x.block.buffer) or ctx.tree.is_mutable(x.block.buffer)
        for x in reversed(ctx.tree.sites_under(loops[:1]))
    )
