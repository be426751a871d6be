"""The CPU's rules for reductions that are bound by memory."""

from __future__ import annotations

import math

from cinnpy.auto.context import AxisLoop, ScheduleContext, ceil_div, handles
from cinnpy.auto.cpu import elementwise
from cinnpy.auto.structure import as_contraction, contiguous_axis, heaviest_read, reads, widest_element
from cinnpy.cost.points import arithmetic_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule.handles import Loop

# A floating-point sum's error grows with the additions in a row, so long ones are done in tiers of this many.
_TIER = 16
_CHUNK = 1 << 13  # elements that are summed to one partial result, where there are many more
_ROWS_AT_ONCE = 8  # streams that the hardware prefetcher follows well
ROWS_TOGETHER = 4  # that share each load of a common vector, and keep more of memory in flight
_SHORT = 64
_UNROLLED = 16
_PRIVATE_COPY = 1 << 14  # the largest buffer of which each thread scatters into its own copy


def cut_long_reduction(ctx: ScheduleContext, processor: Processor, name: str) -> None:
    """Gives a reduction a spatial axis of chunks, if it has too few results for the threads or too many terms."""
    block, loops = ctx.block(name), ctx.loops(name, 0)
    reducing = [each for each in loops if each.axis.kind == "reduce"]
    terms, results = math.prod(each.size for each in reducing), ctx.count(block.buffer.shape)
    if not reducing or any(x.axis.extent.has_load for x in reducing) or as_contraction(ctx, block):
        return
    if block.updates_in_place:
        if results <= _PRIVATE_COPY and terms >= 8 * _CHUNK and processor.threads > 1:
            ctx.s.rfactor(ctx.s.split(reducing[0].loop, [2 * processor.threads, -1])[0])
        return
    along = contiguous_axis(ctx, block, heaviest_read(ctx, block))
    is_row = along is None or along.kind == "reduce"
    tiles = results if is_row else ceil_div(results, 1024)
    is_starved = tiles < 2 * processor.threads and terms * results >= 8 * _CHUNK and terms >= 256
    is_open_ended = not block.axes_of("spatial") and any(ctx.is_unknown(x.axis.extent) for x in reducing)
    if is_starved or is_open_ended or (_rounds(block) and terms > 8 * _CHUNK):
        if is_row and len(reducing) > 1 and _is_one_run(ctx, block, reducing):
            reducing = [ctx.fused(reducing)]
        first = max(reducing, key=lambda each: each.size >= 16)
        inside = math.prod(each.size for each in reducing if each is not first) * (1 if is_row else min(results, 128))
        chunks, _ = ctx.s.split(first.loop, [-1, max(_CHUNK // inside, 1)])
        ctx.s.rfactor(chunks, -1 if is_row else 0)


def _rounds(block: Block) -> bool:
    return block.reducer is not None and block.reducer.is_sum and block.reducer.dtype.is_float


def _is_one_run(ctx: ScheduleContext, block: Block, loops: list[AxisLoop]) -> bool:
    """Whether the loops together step through the main input one element at a time."""
    load, step = heaviest_read(ctx, block), 1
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
    along = contiguous_axis(ctx, block, heaviest_read(ctx, block))
    run = next((each for each in reducing if each.axis == along), reducing[-1] if reducing and not along else None)
    if run is not None and len(reducing) > 1 and run is reducing[-1] and _is_one_run(ctx, block, reducing):
        ctx.arrange(handles(spatial + reducing))
        reducing = [run := ctx.fused(reducing)]
    columns = next((each for each in spatial if each.axis == along), None)
    columns = columns or next((each for each in reversed(spatial) if each.size >= 4), None)
    if run is not None and (run.size >= 2 * lanes or not run.is_fixed):
        _along_rows(ctx, name, spatial, reducing, run, lanes)
    elif columns is not None and reducing:
        _down_columns(ctx, name, [x for x in spatial if x is not columns], reducing, columns, lanes)
    else:
        _unroll_if_short(ctx, reducing)


def shares_an_operand(block: Block, row: Axis) -> bool:
    """Whether all rows are reduced against one vector, as in a matrix-vector product."""
    over = {axis.var for axis in block.axes_of("reduce")}
    is_rectangle = all(row.var not in axis.extent.free for axis in block.axes)
    return is_rectangle and any(row.var not in x.free and not over.isdisjoint(x.free) for x in reads(block))


def _along_rows(
    ctx: ScheduleContext, name: str, spatial: list[AxisLoop], reducing: list[AxisLoop], run: AxisLoop, lanes: int
) -> None:
    """Each lane of a few vectors reduces its own share of the row, and the lanes are combined at the end."""
    s, block = ctx.s, ctx.block(name)
    assert block.reducer is not None
    most = 1 if block.reducer.is_arg else 2 if arithmetic_cost(block) > 8 else 4
    together: list[Loop] = []
    if spatial and spatial[-1].size >= ROWS_TOGETHER and shares_an_operand(block, spatial[-1].axis):
        outer, inner = ctx.cut(spatial[-1], ROWS_TOGETHER)
        rows, together, most = [*handles(spatial[:-1]), *outer], [inner], min(most, 2)
    else:
        rows = handles(spatial)
    vectors = ctx.choices.pick(f"{name}.vectors", most, [1, 2, 4, 8])
    width = elementwise.vector_width(run, lanes, vectors)
    others = handles(each for each in reducing if each is not run)
    is_long = _rounds(block) and not others and (run.size > 4 * _TIER * width or not run.is_fixed)
    is_long &= not run.axis.extent.has_load
    *steps, lane = s.split(run.loop, [-1, _TIER, width] if is_long else [-1, width])
    inside = [*others, *steps, *together, lane]
    ctx.arrange([*rows, *inside])
    for each in together:
        s.unroll(each)
    around = s.get_loops(name)[: -len(inside)]
    row = around[-1] if around else None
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


def _down_columns(
    ctx: ScheduleContext,
    name: str,
    spatial: list[AxisLoop],
    reducing: list[AxisLoop],
    columns: AxisLoop,
    lanes: int,
) -> None:
    """Each lane has a result of its own. Rows are taken a few at a time, so that memory is read in order."""
    s, block = ctx.s, ctx.block(name)
    vectors = ctx.choices.pick(f"{name}.vectors", 1 if block.reducer and block.reducer.is_arg else 4, [1, 2, 4, 8])
    outer, lane = ctx.cut(columns, elementwise.vector_width(columns, lanes, vectors))
    terms = math.prod(each.size for each in reducing)
    first = reducing[0]
    is_dependent = any(not each.axis.extent.free.isdisjoint(x.var for x in block.axes) for each in reducing)
    if is_dependent or (terms <= _SHORT and all(each.is_fixed for each in reducing)):
        ctx.arrange([*handles(spatial), *outer, *handles(reducing), lane])
        s.vectorize(lane)
        _unroll_if_short(ctx, reducing)
        return
    rows = ctx.choices.scaled(f"{name}.rows", _ROWS_AT_ONCE if outer else 2 * _TIER)
    groups, inner = s.split(first.loop, [-1, max(rows * first.size // terms, 1)])
    ctx.arrange([*handles(spatial), groups, *outer, inner, *handles(reducing[1:]), lane])
    s.vectorize(lane)
    s.rfactor(groups)
    s.reverse_compute_at(name, (outer or [groups])[0])
    s.vectorize(s.get_loops(name)[-1])


def _unroll_if_short(ctx: ScheduleContext, reducing: list[AxisLoop]) -> None:
    copies = 1
    for each in reversed(reducing):
        copies *= each.size
        if not each.is_fixed or copies > _UNROLLED:
            return
        ctx.s.unroll(each.loop)
