"""CPU rules that vectorize a non-reduction block within one tile."""

from __future__ import annotations

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext, handles
from cinnpy.auto.structure import is_pointwise, reads, transposed_axis, widest_element
from cinnpy.cost.points import arithmetic_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.nodes.block import Block

TRANSPOSE_ROWS = 64
_HEAVY = 12  # instructions per element; from 4 times this, one vector per iteration keeps the processor busy


def flatten(ctx: ScheduleContext, name: str) -> None:
    """Fuses all the loops of a dense elementwise block into one. Raises Inapplicable for any other block."""
    block = ctx.block(name)
    is_dense = is_pointwise(block) and all(x.buffer.shape == block.buffer.shape for x in reads(block) if x.free)
    if not block.is_elementwise or not block.axes or not is_dense or any(x.strides for x in block.reads):
        raise Inapplicable(f"{name} is not dense")
    ctx.fused(ctx.loops(name, 0))


def schedule(ctx: ScheduleContext, processor: Processor, name: str, depth: int) -> None:
    block = ctx.block(name)
    loops = [each for each in ctx.loops(name, depth) if each.size > 1 or not each.is_fixed]
    spatial = [each for each in loops if each.axis.kind == "spatial"]
    if not spatial or (not block.is_elementwise and spatial[-1].axis.var is not block.indices[-1]):
        return
    lanes = processor.lanes(widest_element(block))
    across = transposed_axis(ctx, block) if block.is_elementwise else None
    rows = next((each for each in spatial[:-1] if each.axis == across), None)
    if rows is not None:
        last = spatial[-1]
        if (
            spatial[-2] is not rows
            and last.is_fixed
            and last.size % 8
            and _rows_are_adjacent(ctx, block, any_stride=True)
        ):
            loops[-2:] = [last := ctx.fused(spatial[-2:])]
        transpose(ctx, loops, rows, last, min(lanes, 8))
        return
    last = spatial[-1]
    while (
        block.is_elementwise
        and len(spatial) > 1
        and last.is_fixed
        and last.size < lanes
        and _rows_are_adjacent(ctx, block)
    ):
        last = ctx.fused([spatial[-2], last])
        spatial[-2:] = loops[-2:] = [last]
    vectors = ctx.choices.pick(f"{name}.vectors", 2 if arithmetic_cost(block) < 4 * _HEAVY else 1, [1, 2, 4])
    outer, inner = ctx.split_by(last, vector_width(last, lanes, vectors))
    ctx.reorder([*handles(each for each in loops if each is not last), *outer, inner])
    ctx.s.vectorize(inner)


def vector_width(loop: AxisLoop, lanes: int, vectors: int) -> int:
    """The vectorization factor: up to `vectors` registers wide, but narrower if the tail would waste many lanes."""
    while vectors > 1 and loop.size % (lanes * vectors) and loop.size < 8 * lanes * vectors:
        vectors //= 2
    return lanes * vectors


def _rows_are_adjacent(ctx: ScheduleContext, block: Block, any_stride: bool = False) -> bool:
    """Whether every load steps evenly across the last two axes, so that they can be fused into one.

    The step must be 0 or 1 element, unless `any_stride`.
    """
    row, column = block.axes[-2:]
    length = ctx.size(column.extent)
    steps = [(ctx.stride(load, row.var), ctx.stride(load, column.var)) for load in reads(block)]
    return all(down == length * across and (any_stride or across <= 1) for down, across in steps)


def transpose(ctx: ScheduleContext, loops: list[AxisLoop], rows: AxisLoop, columns: AxisLoop, side: int) -> None:
    """Makes square tiles, which the back end transposes in registers. A column of tiles reads whole cache lines."""
    (rows_outer, rows_inner), (columns_outer, columns_inner) = ctx.split_by(rows, side), ctx.split_by(columns, side)
    others = handles(each for each in loops if each not in (rows, columns))
    ctx.reorder([*others, *columns_outer, *rows_outer, rows_inner, columns_inner])
    ctx.s.unroll(rows_inner)
    ctx.s.vectorize(columns_inner)
