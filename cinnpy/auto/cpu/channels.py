"""The rule for a window that slides over each channel by itself, when channels are innermost.

That is a depthwise convolution, or pooling. A vector is all inside the image or all outside, so no padded copy is made.
"""

from __future__ import annotations

from collections.abc import Collection

from cinnpy.auto.context import ScheduleContext, balanced_tile, handles
from cinnpy.auto.cpu import blocks
from cinnpy.auto.cpu.epilogues import schedule_epilogue, take_in_epilogue
from cinnpy.auto.structure import as_contraction, largest_read, reads
from cinnpy.cost.points import arithmetic_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.expr import ONE, Const, Load, Select
from cinnpy.ir.nodes.block import Axis, Block

_MIN_CHANNELS, _MAX_TAPS = 16, 11
_PIXELS = 7  # in a register tile, where they share their loads
_CHEAP = (
    12  # instructions, with the tests of the position: padding with no more than these is computed again for each tap
)


def is_window(ctx: ScheduleContext, name: str) -> bool:
    """Whether it reduces a small window that slides along two axes or more."""
    block = ctx.block(name)
    taps = {x.var: x.extent for x in block.axes_of("reduce") if x.extent is not ONE}
    if len(taps) < 2 or not all(isinstance(x, Const) and x.value <= _MAX_TAPS for x in taps.values()):
        return False
    load = largest_read(ctx, block)
    if load is None or not block.is_reduction or len(block.buffers) > 1 or as_contraction(ctx, block):
        return False
    sliding = [x for x in load.indices if len(x.free) > len(x.free & taps.keys()) == 1]
    return len(sliding) == len(taps) and not any(x.has_load for x in load.indices)


def _channels(ctx: ScheduleContext, name: str) -> Axis | None:
    block = ctx.block(name)
    if not is_window(ctx, name) or (load := largest_read(ctx, block)) is None:
        return None
    own = Load(block.buffer, block.indices)
    found = [x for x in block.axes_of("spatial") if _dimensions(block, load, x) and ctx.size(x.extent) >= _MIN_CHANNELS]
    return next((x for x in found if all(ctx.stride(each, x.var) <= 1 for each in (own, *reads(block)))), None)


def _dimensions(block: Block, load: Load, axis: Axis) -> list[int]:
    """The dimensions that the axis walks with no window."""
    units = {x.var for x in block.axes if x.extent is ONE}
    return [k for k, x in enumerate(load.indices) if axis.var in x.free and (x - axis.var).free <= units]


def slides_over_channels(ctx: ScheduleContext, name: str) -> bool:
    return _channels(ctx, name) is not None


def by_channels(
    ctx: ScheduleContext, processor: Processor, name: str, waiting: Collection[str], done: list[str]
) -> None:
    """Adds the block to `done`, with its padding and its epilogue."""
    s, axis, image = ctx.s, _channels(ctx, name), largest_read(ctx, ctx.block(name))
    assert axis is not None and image is not None
    loops = sorted(ctx.loops(name), key=lambda x: (x.size > 1, -ctx.stride(image, x.axis.var)))
    channel = next(x for x in loops if x.axis == axis)
    *rows, pixel = (x for x in loops if x is not channel and x.axis.kind == "spatial")
    taps = [x for x in loops if x.axis.kind == "reduce"]
    padding = [x.name for x in ctx.tree.writers(image.buffer) if x.name in waiting]
    padding = [other for other in padding if _is_padding(ctx, other, _dimensions(ctx.block(name), image, axis)[0])]
    padding = [other for other in padding if ctx.attempt(s.compute_inline, other)]

    lanes = processor.lanes(max(image.dtype.itemsize, 4))
    width = lanes * (2 if processor.registers > 16 and channel.size % (2 * lanes) == 0 else 1)
    tiles, pixels = s.split(pixel.loop, [-1, balanced_tile(pixel.size, _PIXELS) if pixel.is_fixed else _PIXELS])
    strips, vector = s.split(channel.loop, [-1, width])
    ctx.reorder([*handles(rows), tiles, strips, *handles(taps), pixels, vector])
    epilogue = take_in_epilogue(ctx, name, strips, waiting)
    s.vectorize(vector)
    for each in (taps[-1].loop, pixels):
        s.unroll(each)
    schedule_epilogue(ctx, processor, epilogue, strips, width)
    serial, count = 2 * ctx.points(ctx.block(name)) / lanes, ctx.count(x.axis.extent for x in rows)
    blocks.as_tasks(ctx, handles(rows), blocks.wants_threads(ctx, processor, name, serial, (count, count)))
    done += [name, *padding, *epilogue]


def _is_padding(ctx: ScheduleContext, name: str, channels: int) -> bool:
    site = ctx.tree.sites[name]
    block, is_private = site.block, len(ctx.tree.consumers(site)) == 1 and not ctx.tree.is_output(site.block.buffer)
    is_cheap = block.is_elementwise and isinstance(block.values[0], Select) and arithmetic_cost(block) <= _CHEAP
    load = largest_read(ctx, block)  # a transpose is better made once
    return is_private and is_cheap and load is not None and ctx.stride(load, block.axes[channels].var) == 1
