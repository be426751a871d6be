"""Vectorizes a tile of a cycle across a free axis, which its temporaries then store innermost."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cinnpy.auto.context import Inapplicable, ScheduleContext, ceil_div, handles
from cinnpy.auto.cpu.plans import store_innermost
from cinnpy.auto.cycles import FreeAxis
from cinnpy.auto.structure import as_contraction, reads
from cinnpy.cost.processor import Processor
from cinnpy.ir.analysis.accesses import stride
from cinnpy.ir.expr import Load
from cinnpy.ir.expr.dtypes import FLOAT32
from cinnpy.ir.expr.walk import plain
from cinnpy.ir.nodes.block import Block
from cinnpy.schedule.handles import Loop

CHUNK = 16  # steps whose inputs and results are transposed together
_MAX_ROWS = 8  # of a register tile
_MAX_TERMS, _MAX_PRODUCTS = 128, 1024  # a longer sum is cascaded, for accuracy


def lanes_of(processor: Processor, block: Block) -> int:
    dtype = block.buffer.dtype
    return processor.lanes(4 if dtype.is_half else dtype.itemsize)


def is_wanted_whole(ctx: ScheduleContext, block: Block, readers: Sequence[Block]) -> bool:
    """Whether the caller or `readers` use so much of the result that it is worth copying to its usual layout."""
    is_given = ctx.tree.is_output(block.buffer) or ctx.tree.is_shared_storage(block.buffer)
    return is_given or any(x.is_call for x in readers) or 4 * sum(map(ctx.points, readers)) >= ctx.results(block)


def strided_reads(ctx: ScheduleContext, block: Block, lanes: FreeAxis, names: Sequence[str]) -> list[Load]:
    """The block's loads of other tensors than those of `names` in which the lanes are not adjacent."""
    own = {buffer for name in names for buffer in ctx.block(name).buffers}
    var = lanes[block.name].var if block.name in lanes else None
    return [x for x in reads(block) if var and x.buffer not in own and ctx.stride(x, var) > 1]


class LaneMajor:
    """Stores a tile's temporaries with the lanes innermost. Its inputs and results are transposed on their way."""

    def __init__(self, ctx: ScheduleContext, lanes: FreeAxis, tile: Loop, inside: dict[str, Loop]) -> None:
        self._ctx, self._lanes, self._tile, self._inside = ctx, lanes, tile, inside
        self._names = list(inside)
        self._chunks: dict[Loop, Loop] = {}

    def carry_out(self) -> dict[str, Loop]:
        """Returns, for each block and each copy that was made, the loop inside which it is still to be scheduled."""
        ctx = self._ctx
        for name in [name for name in self._names if name in self._lanes]:
            block, axis = ctx.block(name), self._lanes[name]
            for load in {x.buffer: x for x in strided_reads(ctx, block, self._lanes, self._names)}.values():
                self._try(self._stage_input, name, load)
            for load in reads(ctx.block(name)) if as_contraction(ctx, block) else ():
                if load.dtype.is_half:
                    self._try(self._widen, name, load)
            if block.updates_in_place or axis == block.stored_axes[-1]:
                continue
            readers = ctx.tree.consumers(ctx.tree.sites[name])
            outside = [x.block for x in readers if not x.is_under(self._tile.var)]
            if not is_wanted_whole(ctx, block, outside):
                ctx.attempt(store_innermost, ctx, name, [axis])
            elif len(outside) == len(readers) or ctx.tree.is_carried(block.buffer):
                self._try(self._stage_result, name)
        return self._inside

    def _try(self, steps: Callable[..., None], *args: object) -> None:
        before = dict(self._inside), dict(self._chunks)
        if not self._ctx.attempt(steps, *args):
            self._inside, self._chunks = before

    def _chunk(self, name: str) -> Loop:
        """The loop over chunks of the block's steps, or that over the tiles if it has none."""
        step = self._inside[name]
        if step != self._tile and step not in self._chunks:
            outer, inner = self._ctx.s.split(step, [-1, CHUNK])
            self._inside = {key: inner if x == step else x for key, x in self._inside.items()}
            self._chunks[inner], step = outer, inner
        return self._chunks.get(step, step)

    def _stage_input(self, name: str, load: Load) -> None:
        ctx, var = self._ctx, self._lanes[name].var
        dims = [k for k, value in enumerate(load.indices) if var in value.free]
        if len(dims) > 1 or load.indices[dims[0]].has_load or var in (load.indices[dims[0]] - var).free:
            raise Inapplicable("the lanes do not follow one axis of the input")
        site = ctx.tree.sites[name]
        around = site.loops[ctx.depth_of(self._tile) : ctx.depth_of(self._inside[name])]
        position = site.block.bind(ctx.position(load))
        moving = [x for x in around if x.var in position.free and stride(plain(position), x.var) is not None]
        # What some steps read again is transposed once for the whole tile.
        is_step_input = bool(moving) and moving[0] is around[0] and moving[-1] is around[-1]
        loop = self._chunk(name) if is_step_input else self._tile
        is_widened = load.dtype.is_half and as_contraction(ctx, site.block) is not None
        copy = ctx.copy_of(name, load, "local", FLOAT32 if is_widened else load.dtype)
        ctx.s.compute_at(copy, loop)
        store_innermost(ctx, copy, [ctx.block(copy).axes[dims[0]]])
        self._inside[copy] = loop

    def _widen(self, name: str, load: Load) -> None:
        """Converts a contraction's operand once for each step, or for all of them if it is the same in each."""
        site, step = self._ctx.tree.sites[name], self._inside[name]
        loop = step if step.var in site.block.bind(load).free else self._tile
        copy = self._ctx.s.cache_read(name, load, "local", "float32").name
        self._ctx.s.compute_at(copy, loop)
        along = zip(self._ctx.block(copy).axes, load.indices, strict=True)
        store_innermost(self._ctx, copy, [axis for axis, value in along if value is self._lanes[name].var])
        self._inside[copy] = loop

    def _stage_result(self, name: str) -> None:
        ctx, loop = self._ctx, self._chunk(name)
        copy = ctx.s.cache_write(name, "local").name
        ctx.s.reverse_compute_at(copy, loop)
        store_innermost(ctx, name, [self._lanes[name]])
        ctx.in_tile.add(ctx.block(name).buffer)
        self._inside[copy] = loop


def across_lanes(ctx: ScheduleContext, processor: Processor, name: str, lanes: FreeAxis, depth: int) -> None:
    """The tile's lanes are one wide vector. A contraction needs no packing then: its operand is packed already."""
    block, loops = ctx.block(name), ctx.loops(name, depth)
    lane = next((x for x in loops if x.axis == lanes.get(name) and x.is_fixed), None)
    spatial, terms = ([x for x in loops if x is not lane and (x.axis.kind == "spatial") == k] for k in (True, False))
    is_contraction = as_contraction(ctx, block) is not None
    count = math.prod(x.size if x.is_fixed else math.inf for x in terms)
    is_sum = block.reducer is not None and block.reducer.is_sum and block.reducer.dtype.is_float
    if lane is None or block.updates_in_place or (is_sum and count > (_MAX_PRODUCTS if is_contraction else _MAX_TERMS)):
        raise Inapplicable("the block needs a plan of its own")
    # A wide tile reuses a contraction's operand from the cache, but only a few of its vectors fit in the registers.
    width = lanes_of(processor, block)
    vectors = min(ceil_div(lane.size, width), processor.registers // 8)
    strips, vector = ctx.split_by(lane, vectors * width)
    if is_contraction and spatial:
        most = min((processor.registers - vectors - 1) // vectors, _MAX_ROWS)
        tiles, row = ctx.split_by(spatial[-1], ctx.choices.pick(f"{name}.rows", most, range(2, most)))
        ctx.reorder([*handles(spatial[:-1]), *strips, *tiles, *handles(terms), row, vector])
        ctx.s.unroll(row)
    else:
        ctx.reorder([*handles(spatial), *strips, *handles(terms), vector])
    ctx.s.vectorize(vector)
