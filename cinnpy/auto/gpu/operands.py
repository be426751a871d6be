"""How a matrix product's operands get from global memory to shared tiles, by way of a packed copy where that pays."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinnpy.auto.context import AxisLoop, ScheduleContext, handles
from cinnpy.auto.gpu.thread_mapping import THREADS, VECTOR_BYTES, Threads, distribute
from cinnpy.auto.structure import main_load
from cinnpy.ir.analysis.accesses import copied
from cinnpy.ir.arith.simplify import simplify, unfused
from cinnpy.ir.expr import Expr, Load, Var, index
from cinnpy.ir.expr.walk import loads, substitute
from cinnpy.ir.nodes.block import Axis
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.primitives.matmuls import before_widening

_SECTOR_BYTES = 32


def inline_copies(ctx: ScheduleContext, name: str) -> None:
    """A producer that only pads or widens costs nothing: a tile is padded anyway, and is best kept narrow."""
    for site in ctx.tree.producers(ctx.tree.sites[name]):
        block, tree = site.block, ctx.tree
        is_own = tree.reader_count(block.buffer) == 1 and not tree.is_output(block.buffer)
        is_copy = block.is_elementwise and copied(before_widening(block.values[0]))
        if is_own and is_copy and not tree.is_carried(block.buffer) and ctx.attempt(ctx.s.compute_inline, site.name):
            inline_copies(ctx, name)
            return


def put_channels_last(ctx: ScheduleContext, name: str, sides: Sequence[Expr], lanes: int) -> bool:
    """Repacks a convolution's operands, if it can, so that its terms are vectors of channels."""
    sources, terms = [main_load(side) for side in sides], ctx.block(name).axes_of("reduce")
    whole = [x for x in terms if (index.as_int(x.extent) or 1) % lanes == 0]
    whole = [x for x in whole if all(load and load.indices.count(x.var) == 1 for load in sources)]
    if ctx.depth or not whole:
        return False
    channels = max(whole, key=lambda x: ctx.size(x.extent))
    loops = [x for x in ctx.loops(name) if x.axis.kind == "reduce"]
    ctx.reorder(handles(sorted(loops, key=lambda x: x.axis is channels)))
    for load in {x.buffer: x for x in sources if x and ctx.stride(x, channels.var) > 1}.values():
        copy, dim = ctx.s.cache_read(name, load, "global").name, load.indices.index(channels.var)
        store_last(ctx, copy, dim)
        pack(ctx, copy, ctx.block(copy).axes[dim])
    return True


def store_last(ctx: ScheduleContext, name: str, dim: int) -> None:
    ctx.s.transform_layout(name, lambda *at: (*at[:dim], *at[dim + 1 :], at[dim]))


def source_stride(ctx: ScheduleContext, name: str, axis: Axis) -> float:
    """The usual distance between the elements that the block reads at neighbouring points of the axis."""
    block = ctx.block(name)
    source = main_load(block.values[0], axis.var)
    return abs(ctx.stride(source, axis.var)) if source and ctx.size(axis.extent) > 1 else math.inf


def pack(ctx: ScheduleContext, name: str, stored_along: Axis) -> None:
    """A kernel for a copy. Its threads follow the source, and each writes a whole sector of the destination."""
    s, lanes = ctx.s, VECTOR_BYTES // ctx.block(name).buffer.dtype.itemsize
    loops = sorted(ctx.loops(name), key=lambda x: -source_stride(ctx, name, x.axis))
    own = next(x for x in loops if x.axis is stored_along)
    chunk, *inner = s.split(own.loop, [-1, 1 if own is loops[-1] else _SECTOR_BYTES // VECTOR_BYTES, lanes])
    outer = [chunk if x is own else x.loop for x in loops]
    ctx.reorder([*outer, *inner])
    blocks, threads = s.split(s.fuse(outer) if outer[1:] else chunk, [-1, THREADS])
    s.bind(blocks, "blockIdx.x")
    s.bind(threads, "threadIdx.x")
    s.unroll(inner[0])
    s.vectorize(inner[1])


def aligned_lanes(ctx: ScheduleContext, name: str, axis: Axis) -> int:
    """How many neighbours along the axis the block can read as one vector. Symbolic rows are taken to be aligned."""
    block = ctx.block(name)
    source = main_load(block.values[0], axis.var)
    most = VECTOR_BYTES // max(x.dtype.itemsize for x in (block.buffer, source or block.buffer))
    for lanes in [1 << k for k in range(most.bit_length() - 1, 0, -1)] if source else ():
        chunk, lane = Var("chunk"), Var("lane")
        ranges = ctx.tree.ranges().within(chunk, axis.extent).within(lane, index.of(lanes))
        position = substitute(unfused(ctx.position(source or Load(block.buffer, ()))), {axis.var: chunk * lanes + lane})
        rest = simplify(position, ranges) - lane
        weights, offset = index.terms(rest)
        sized = ctx.s.module.signature.scalars
        odd = [x for x, weight in weights.items() if weight % lanes and not any(y in sized for y in index.factors(x))]
        if lane not in rest.free and not odd and offset % lanes == 0:
            return lanes
    return 1


def is_plain_copy(ctx: ScheduleContext, name: str) -> bool:
    block = ctx.block(name)
    return copied(block.values[0]) is not None and len(loads(block.values)) == 1


def fill_tile(ctx: ScheduleContext, name: str, step: Loop, along: Axis, threads: Threads, lanes: int) -> AxisLoop:
    """Has all the threads fill the block's shared tile at `step`, neighbouring threads `along` one axis."""
    ctx.s.compute_at(name, step)
    loops = sorted(ctx.loops(name, ctx.depth_of(step)), key=lambda x: x.axis.var is along.var)
    ctx.reorder(handles(loops))
    whole = ctx.fused(loops)
    distribute(ctx, whole, threads, lanes, vectorize=True)
    return whole
