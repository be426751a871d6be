"""Splits the terms of a reduction or a scan among threads."""

from __future__ import annotations

import math
from dataclasses import replace

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext, ceil_div, handles
from cinnpy.auto.cpu.blocks import candidates, schedule_in_tile
from cinnpy.auto.cpu.candidates import RUNS, even_span
from cinnpy.auto.cpu.describing import LoopNest, describe
from cinnpy.auto.structure import as_contraction, largest_read
from cinnpy.cost import model
from cinnpy.cost.nests import Dim
from cinnpy.cost.processor import Processor
from cinnpy.ir.expr import Const, Var
from cinnpy.ir.nodes.block import Axis, Block

# One block cascades a sum of floats in two levels. Past this many terms, chunks make a third, for accuracy.
_MAX_CASCADED, _CASCADED_CHUNK = 1 << 16, 1 << 12
_INTERLEAVED = 64  # partial sums
_MIN_TERMS = 64
_CONTRACTION_TASK = 32 * 32  # results
_CHUNKS_PER_THREAD = 4
_ORDERED_CHUNKS = 32  # enough to fill the lanes of two threads
_MAX_PRIVATIZED = 1 << 14  # in elements: the largest scatter target of which each thread gets copies


def split_long_reduction(ctx: ScheduleContext, processor: Processor, name: str) -> None:
    """Gives each chunk of terms a partial result, with rfactor, if that is faster or needed for accuracy."""
    block = ctx.block(name)
    terms, results = ctx.count(axis.extent for axis in block.axes_of("reduce")), ctx.results(block)
    is_unknown = results == 1 and any(ctx.is_unknown(axis.extent) for axis in block.axes_of("reduce"))
    if (terms < _MIN_TERMS and not is_unknown) or any(axis.extent.has_load for axis in block.axes):
        return
    if block.updates_in_place:
        if results <= _MAX_PRIVATIZED and terms >= _MAX_CASCADED:
            first = next(each for each in ctx.loops(name, 0) if each.axis.kind == "reduce")
            ctx.s.rfactor(ctx.s.split(first.loop, [2 * processor.threads, -1])[0])
        return
    if block.reducer is not None and not block.reducer.commutes:
        if results < _ORDERED_CHUNKS and (terms >= _MAX_CASCADED or is_unknown):
            first = next(each for each in ctx.loops(name) if each.axis.kind == "reduce")
            ctx.s.rfactor(ctx.s.split(first.loop, [-1, max(_ordered_chunk(terms) * first.size // terms, 1)])[0])
        return
    is_sum = block.reducer is not None and block.reducer.is_sum and block.reducer.dtype.is_float
    is_needed = is_unknown or (is_sum and terms > _MAX_CASCADED and not as_contraction(ctx, block))
    if not is_needed and (
        terms * results < _MAX_CASCADED or _tasks(ctx, block) >= _CHUNKS_PER_THREAD * processor.threads
    ):
        return
    described = describe(ctx, name, 0, processor)
    whole = described.coalesced()
    nest = whole.nest
    if any(dim.is_ragged for dim in nest.dims) or not nest.of_kind("reduce"):
        return
    count = _CHUNKS_PER_THREAD * processor.threads
    count = ceil_div(terms, _CASCADED_CHUNK) if is_needed else count
    order = [d for d in nest.large_accesses()[0].order[::-1] if nest.dims[d].kind == "reduce"] or nest.of_kind("reduce")
    d = next((d for d in order if nest.dims[d].size >= count), max(order, key=lambda d: nest.dims[d].size))
    size = nest.dims[d].size
    span = even_span(size, ceil_div(size, count), 1) if size * _CASCADED_CHUNK > terms * count or count > 1 else size
    span = span if nest.dims[d].is_fixed else max(_CASCADED_CHUNK * size // terms, 1)
    if not is_needed and not _is_faster(ctx, processor, described, whole.loops[d], span):
        return
    loops = whole.loops[d]
    if len(loops) > 1:
        ctx.reorder(handles([*[x for (x,) in described.loops if x not in loops], *loops]))
    loop = ctx.fused(loops).loop
    ctx.s.rfactor(ctx.s.split(loop, [-1, span])[0] if span > 1 else loop)
    if is_sum and is_unknown:  # there may be far more chunks than the cost model assumes
        (chunks,) = (each.loop for each in ctx.loops(name, 0) if each.axis.kind == "reduce")
        ctx.s.rfactor(ctx.s.split(chunks, [-1, _INTERLEAVED])[1])


def _ordered_chunk(terms: int) -> int:
    """Chunks are the lanes of a vector. An odd number of cache lines apart, they do not evict each other."""
    return min(max(terms // (16 * _ORDERED_CHUNKS), 4), 64) // 2 * 32 + 16


def split_long_scan(ctx: ScheduleContext, processor: Processor, name: str, done: list[str]) -> None:
    """With too few rows for the lanes and the threads, scans chunks of a row side by side."""
    s, block = ctx.s, ctx.block(name)
    along = next((x for x in ctx.loops(name) if x.axis.kind == "ordered" and block.stores_each_step), None)
    if along is None or along.size < _MAX_CASCADED or ctx.results(block) // along.size >= processor.lanes(4) // 2:
        raise Inapplicable("it is no long scan")
    if not ctx.choices.pick(f"{name}.chunks", True, [False]):
        raise Inapplicable("the tuner prefers one pass")
    chunks, steps = s.split(along.loop, [-1, _ordered_chunk(along.size)])
    others = handles(x for x in ctx.loops(name) if x.axis != along.axis)
    ctx.reorder([*others, chunks, steps])
    partial = s.rfactor(chunks).name
    groups, _ = s.split(chunks, [-1, processor.lanes(4)])
    s.compute_at(partial, groups)
    s.parallel(groups)
    done += [partial, name]
    for each in done:
        schedule_in_tile(ctx, processor, each, ctx.depth_of(groups), 0)


def _tasks(ctx: ScheduleContext, block: Block) -> float:
    """About how many efficient tasks the results alone make."""
    results, load = ctx.results(block), largest_read(ctx, block)
    if as_contraction(ctx, block) or load is None:
        return results / _CONTRACTION_TASK
    strides = {axis: ctx.stride(load, axis.var) for axis in ctx.in_one_step(block.axes) if ctx.size(axis.extent) > 1}
    outermost = max((strides.get(axis, 0) for axis in block.axes_of("reduce")), default=0)
    inside = ctx.count(axis.extent for axis in block.stored_axes if 0 < strides.get(axis, 0) < outermost)
    return results / inside * ceil_div(inside * load.dtype.itemsize, RUNS[1])


def _is_faster(
    ctx: ScheduleContext, processor: Processor, described: LoopNest, loops: tuple[AxisLoop, ...], span: int
) -> bool:
    cycles = candidates(ctx, processor, described, has_tasks=True)[0][0]
    # The same nest with the outermost of those loops cut, and a spatial loop over the chunks.
    nest, d = described.nest, described.loops.index(loops[:1])
    count = ceil_div(math.prod(each.size for each in loops), span)
    size, results = ceil_div(loops[0].size, count), ctx.results(ctx.block(described.name))
    accesses = tuple(
        x._replace(strides=(*x.strides, results if x.writes else x.strides[d] * size)) for x in nest.accesses
    )
    chunks = replace(loops[0], axis=Axis(Var("chunk"), Const(count)), size=count, is_fixed=True)
    split = nest.resized({d: size})._replace(accesses=accesses)
    split = split._replace(dims=(*split.dims, Dim(count)))
    cut = [(replace(x, size=size) if k == d else x,) for k, (x,) in enumerate(described.loops)]
    partial = candidates(ctx, processor, LoopNest(described.name, split, (*cut, (chunks,))), has_tasks=True)[0][0]
    combining = 4 * count * results * nest.itemsize * nest.accumulators / processor.vector_bytes + model.TASK_CYCLES / 4
    return ctx.choices.pick(f"{described.name}.chunks", partial + combining < 0.95 * cycles, [True, False])
