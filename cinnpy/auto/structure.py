"""Analyses of one block for the rules: its access pattern, and whether it is a contraction."""

from __future__ import annotations

from dataclasses import dataclass

from cinnpy.auto.context import IRREGULAR, ScheduleContext
from cinnpy.ir.expr import Cast, Expr, Load, Op
from cinnpy.ir.expr.walk import loads, postorder
from cinnpy.ir.nodes.block import Axis, Block

_MIN_REUSE = 2  # with fewer rows or columns, a contraction is memory-bound like any other reduction


def reads(block: Block) -> list[Load]:
    return loads(block.values)


def is_pointwise(block: Block) -> bool:
    """Whether every load has either the indices of the block's store or constant indices."""
    return all(not load.free or load.indices == block.indices for load in reads(block))


def widest_element(block: Block) -> int:
    """The size in bytes of the widest type that the block computes in, which sets the lanes per vector."""
    nodes = [node for node in postorder(block.values) if isinstance(node, Load | Op | Cast) and node.has_load]
    result_dtype = block.reducer.dtype if block.reducer else block.buffer.dtype
    return max(4 if dtype.is_half else dtype.itemsize for dtype in [result_dtype, *[node.dtype for node in nodes]])


def largest_read(ctx: ScheduleContext, block: Block) -> Load | None:
    """The load that touches the most elements."""

    def touched(load: Load) -> tuple[int, int]:
        moving = ctx.count(axis.extent for axis in block.axes if axis.var in load.free)
        return moving, ctx.count(load.buffer.shape)

    return max(reads(block), key=touched, default=None)


def contiguous_axis(ctx: ScheduleContext, block: Block, load: Load | None) -> Axis | None:
    """The axis along which `load` has the smallest stride. Ties go to the longest axis."""
    moving = [axis for axis in block.axes if load and axis.var in load.free and ctx.size(axis.extent) > 1]
    return min(moving, key=lambda axis: (load and ctx.stride(load, axis.var), -ctx.size(axis.extent)), default=None)


def transposed_axis(ctx: ScheduleContext, block: Block) -> Axis | None:
    """Detects a transposed load, one with a large stride along the last axis. Returns its unit-stride axis."""
    moving = [axis for axis in block.axes if ctx.size(axis.extent) > 1]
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

    def transposed(self) -> Contraction:
        return Contraction(self.right, self.left, self.columns, self.rows)


def as_contraction(ctx: ScheduleContext, block: Block) -> Contraction | None:
    if not block.is_reduction or block.reducer is None or not block.reducer.is_sum:
        return None
    match block.values:
        case (left, right) | (Op("multiply", (left, right)),) if left.has_load and right.has_load:
            if any(not axis.extent.free.isdisjoint(x.var for x in block.axes) for axis in block.axes):
                return None
            spatial = [axis for axis in block.axes_of("spatial") if ctx.size(axis.extent) > 1]
            rows = tuple(axis for axis in spatial if axis.var in left.free - right.free)
            columns = tuple(axis for axis in spatial if axis.var in right.free - left.free)
            if min(ctx.count(axis.extent for axis in side) for side in (rows, columns)) >= _MIN_REUSE:
                return Contraction(left, right, rows, columns)
    return None
