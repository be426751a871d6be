"""CPU rules for memory-bound reductions."""

from __future__ import annotations

import math

from cinnpy.auto.context import AxisLoop, ScheduleContext, ceil_div, handles
from cinnpy.auto.cpu import elementwise
from cinnpy.auto.structure import as_contraction, contiguous_axis, largest_read, reads, widest_element
from cinnpy.cost.points import arithmetic_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule.handles import Loop

# Rounding error grows with the length of a chain of additions, so long sums are cascaded in groups of this many.
_CASCADE = 16
_CHUNK = 1 << 13  # terms per partial result, when a long reduction is split into chunks
_ROWS_AT_ONCE = 8  # streams that the hardware prefetcher follows well
ROWS_TOGETHER = 4  # rows reduced together, to share loads of a common vector and keep more loads in flight
_SHORT_REDUCTION = 64
_MAX_UNROLLED = 16
_MAX_PRIVATIZED = 1 << 14  # in elements: the largest scatter target that is privatized, with copies for each thread


def split_long_reduction(ctx: ScheduleContext, processor: Processor, name: str) -> None:
    """Splits a reduction into chunks with rfactor if it has too few results for the threads, or too many terms."""
    block, loops = ctx.block(name), ctx.loops(name, 0)
    reducing = [each for each in loops if each.axis.kind == "reduce"]
    terms, results = math.prod(each.size for each in reducing), ctx.count(block.buffer.shape)
    if not reducing or any(x.axis.extent.has_load for x in reducing) or as_contraction(ctx, block):
        return
    if block.updates_in_place:
        if results <= _MAX_PRIVATIZED and terms >= 8 * _CHUNK and processor.threads > 1:
            ctx.s.rfactor(ctx.s.split(reducing[0].loop, [2 * processor.threads, -1])[0])
        return
    along = contiguous_axis(ctx, block, largest_read(ctx, block))
    is_row = along is None or along.kind == "reduce"
    tiles = results if is_row else ceil_div(results, 1024)
    lacks_parallelism = tiles < 2 * processor.threads and terms * results >= 8 * _CHUNK and terms >= 256
    has_unknown_length = not block.axes_of("spatial") and any(ctx.is_unknown(x.axis.extent) for x in reducing)
    if lacks_parallelism or has_unknown_length or (_is_float_sum(block) and terms > 8 * _CHUNK):
        if is_row and len(reducing) > 1 and _is_contiguous(ctx, block, reducing):
            reducing = [ctx.fused(reducing)]
        first = max(reducing, key=lambda each: each.size >= 16)
        inside = math.prod(each.size for each in reducing if each is not first) * (1 if is_row else min(results, 128))
        chunks, _ = ctx.s.split(first.loop, [-1, max(_CHUNK // inside, 1)])
        ctx.s.rfactor(chunks, -1 if is_row else 0)


def _is_float_sum(block: Block) -> bool:
    return block.reducer is not None and block.reducer.is_sum and block.reducer.dtype.is_float


def _is_contiguous(ctx: ScheduleContext, block: Block, loops: list[AxisLoop]) -> bool:
    """Whether the loops, once fused, would read the main input with unit stride."""
    load, step = largest_read(ctx, block), 1
    for each in reversed(loops):
        if load is None or (each.size > 1 and ctx.stride(load, each.axis.var) != step) or load.buffer.strides:
            return False
        step *= each.size
    variables = {each.axis.var for each in loops}
    return all(each.axis.extent.free.isdisjoint(variables) and not each.axis.extent.has_load for each in loops)


def schedule(ctx: ScheduleContext, processor: Processor, name: str, depth: int) -> None:
    block, loops = ctx.block(name), ctx.loops(name, depth)
    spatial = [each for each in loops if each.axis.kind == "spatial"]
    reducing = [each for each in loops if each.axis.kind == "reduce"]
    lanes = processor.lanes(widest_element(block))
    along = contiguous_axis(ctx, block, largest_read(ctx, block))
    vector_loop = next(
        (each for each in reducing if each.axis == along), reducing[-1] if reducing and not along else None
    )
    if (
        vector_loop is not None
        and len(reducing) > 1
        and vector_loop is reducing[-1]
        and _is_contiguous(ctx, block, reducing)
    ):
        ctx.reorder(handles(spatial + reducing))
        reducing = [vector_loop := ctx.fused(reducing)]
    columns = next((each for each in spatial if each.axis == along), None)
    columns = columns or next((each for each in reversed(spatial) if each.size >= 4), None)
    if vector_loop is not None and (vector_loop.size >= 2 * lanes or not vector_loop.is_fixed):
        _reduce_rows(ctx, name, spatial, reducing, vector_loop, lanes)
    elif columns is not None and reducing:
        _reduce_columns(ctx, name, [x for x in spatial if x is not columns], reducing, columns, lanes)
    else:
        _unroll_if_short(ctx, reducing)


def shares_an_operand(block: Block, row: Axis) -> bool:
    """Whether all rows are reduced against one vector, as in a matrix-vector product."""
    reduce_vars = {axis.var for axis in block.axes_of("reduce")}
    is_rectangle = all(row.var not in axis.extent.free for axis in block.axes)
    return is_rectangle and any(row.var not in x.free and not reduce_vars.isdisjoint(x.free) for x in reads(block))


def _reduce_rows(
    ctx: ScheduleContext,
    name: str,
    spatial: list[AxisLoop],
    reducing: list[AxisLoop],
    vector_loop: AxisLoop,
    lanes: int,
) -> None:
    """Vectorizes along the reduction axis: each lane keeps a partial result, and the lanes are combined at the end."""
    s, block = ctx.s, ctx.block(name)
    assert block.reducer is not None
    default_vectors = 1 if block.reducer.is_arg else 2 if arithmetic_cost(block) > 8 else 4
    together: list[Loop] = []
    if spatial and spatial[-1].size >= ROWS_TOGETHER and shares_an_operand(block, spatial[-1].axis):
        outer, inner = ctx.split_by(spatial[-1], ROWS_TOGETHER)
        rows, together, default_vectors = [*handles(spatial[:-1]), *outer], [inner], min(default_vectors, 2)
    else:
        rows = handles(spatial)
    vectors = ctx.choices.pick(f"{name}.vectors", default_vectors, [1, 2, 4, 8])
    width = elementwise.vector_width(vector_loop, lanes, vectors)
    others = handles(each for each in reducing if each is not vector_loop)
    is_long = (
        _is_float_sum(block) and not others and (vector_loop.size > 4 * _CASCADE * width or not vector_loop.is_fixed)
    )
    is_long &= not vector_loop.axis.extent.has_load
    *steps, lane = s.split(vector_loop.loop, [-1, _CASCADE, width] if is_long else [-1, width])
    inside = [*others, *steps, *together, lane]
    ctx.reorder([*rows, *inside])
    for each in together:
        s.unroll(each)
    enclosing = s.get_loops(name)[: -len(inside)]
    row = enclosing[-1] if enclosing else None
    partial = s.rfactor(lane, -1)
    s.vectorize(lane)
    if row is not None:
        s.reverse_compute_at(name, row)
    if is_long:
        s.rfactor(steps[0])
        s.reverse_compute_at(partial, steps[0])
        s.vectorize(s.get_loops(partial)[-1])
    if width > lanes:
        registers, lane = s.split(s.get_loops(name)[-1], [-1, lanes])
        s.rfactor(lane, -1)
        s.unroll(registers)
        s.vectorize(lane)
        if row is not None:
            s.reverse_compute_at(name, row)
    s.unroll(s.get_loops(name)[-1])


def _reduce_columns(
    ctx: ScheduleContext,
    name: str,
    spatial: list[AxisLoop],
    reducing: list[AxisLoop],
    columns: AxisLoop,
    lanes: int,
) -> None:
    """Vectorizes along a spatial axis, one result per lane. Takes a few rows at a time, to read memory in order."""
    s, block = ctx.s, ctx.block(name)
    vectors = ctx.choices.pick(f"{name}.vectors", 1 if block.reducer and block.reducer.is_arg else 4, [1, 2, 4, 8])
    outer, lane = ctx.split_by(columns, elementwise.vector_width(columns, lanes, vectors))
    terms = math.prod(each.size for each in reducing)
    first = reducing[0]
    is_dependent = any(not each.axis.extent.free.isdisjoint(x.var for x in block.axes) for each in reducing)
    if is_dependent or (terms <= _SHORT_REDUCTION and all(each.is_fixed for each in reducing)):
        ctx.reorder([*handles(spatial), *outer, *handles(reducing), lane])
        s.vectorize(lane)
        _unroll_if_short(ctx, reducing)
        return
    rows = ctx.choices.scaled(f"{name}.rows", _ROWS_AT_ONCE if outer else 2 * _CASCADE)
    groups, inner = s.split(first.loop, [-1, max(rows * first.size // terms, 1)])
    ctx.reorder([*handles(spatial), groups, *outer, inner, *handles(reducing[1:]), lane])
    s.vectorize(lane)
    s.rfactor(groups)
    s.reverse_compute_at(name, (outer or [groups])[0])
    s.vectorize(s.get_loops(name)[-1])


def _unroll_if_short(ctx: ScheduleContext, reducing: list[AxisLoop]) -> None:
    copies = 1
    for each in reversed(reducing):
        copies *= each.size
        if not each.is_fixed or copies > _MAX_UNROLLED:
            return
        ctx.s.unroll(each.loop)
