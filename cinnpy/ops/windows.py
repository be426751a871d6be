"""Operators on a window that slides over the last two axes: convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cinnpy.ir.expr import ZERO, Expr, index
from cinnpy.ir.expr.dtypes import FLOAT32, DType
from cinnpy.language.reductions import reduce_axis, reduce_max, reduce_sum
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value, cast
from cinnpy.ops.layout import pad
from cinnpy.ops.shapes import Definition, Extents, count, listed, promoted

Pair: TypeAlias = int | Sequence[int]


@dataclass(frozen=True)
class _WindowAxis:
    """How a window of `taps` elements moves along an axis of `extent`."""

    extent: Expr
    taps: Expr
    stride: int
    dilation: int
    before: Expr
    after: Expr
    overhangs: bool = False  # whether the last window may reach past the padding

    @property
    def room(self) -> Expr:
        """How far the window can move."""
        overhang = (self.stride - 1) * self.overhangs
        return self.before + self.extent + self.after + overhang - (self.taps - 1) * self.dilation - 1

    @property
    def stops(self) -> Expr:
        """The number of window positions, which is the output's extent."""
        stops = self.room // self.stride + 1
        return index.minimum(stops, index.ceildiv(self.before + self.extent, self.stride)) if self.overhangs else stops

    def covered(self, stop: Value, with_padding: bool) -> Expr:
        """How many elements the window covers at the output position `stop`."""
        start = stop.node * self.stride - self.before
        if with_padding:
            return index.minimum(self.taps, self.extent + self.after - start) if self.overhangs else self.taps
        return index.minimum(start + self.taps, self.extent) - index.maximum(start, 0)


class _Window:
    def __init__(self, op: Definition, input: Tensor, slides: Sequence[_WindowAxis], fill: float | Value) -> None:
        for slide in slides:
            op.require(index.less(0, slide.taps), "the window is empty")
            op.require(index.less(0, slide.extent), f"{input.name} has no rows or no columns")
            op.require(index.non_negative(slide.room), f"the window is larger than {input.name} with its padding")
        widths = [(x.before, x.after + (x.stride - 1) * x.overhangs) for x in slides]
        if any(width is not ZERO for pair in widths for width in pair):
            pairs = [(0, 0)] * (input.ndim - 2) + [(Value(before), Value(after)) for before, after in widths]
            input = pad(input, pairs, constant_values=fill)
        self._padded, self.slides = input, slides
        self.shape = tuple(slide.stops for slide in slides)
        self.taps = [reduce_axis(Value(slide.taps), name) for slide, name in zip(slides, ("ry", "rx"), strict=True)]

    def __getitem__(self, point: tuple[Value, ...]) -> Any:
        """The padded input's element at the reduction axes `taps`, for the output position in the last two indices."""
        moves = zip(self.slides, point[-2:], self.taps, strict=True)
        return self._padded[*point[:-2], *[Value(at.node * x.stride + tap.node * x.dilation) for x, at, tap in moves]]


def of_images(name: str, input: Tensor) -> Definition:
    op = Definition(name, input)
    if input.ndim not in (3, 4):
        raise op.error(f"expected (batch, channels, height, width), with or without the batch, not {input.shape}")
    return op


def as_pair(op: Definition, value: object, role: str, least: int) -> list[int]:
    given = listed(value)
    if len(given) not in (1, 2):
        raise op.error(f"{role} must be an int or a pair of them, not {value!r}")
    return [op.integer(each, role, least) for each in (given[0], given[-1])]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates (batch, channels, height, width) with (filters, channels / groups, height, width).

    `padding` may also be "valid" or, with a stride of 1, "same".
    """
    op = of_images("conv2d", input)
    dtype = promoted([op.tensor(x) for x in (input, weight, bias) if x is not None])
    work = FLOAT32 if dtype.is_half and bias is not None else dtype
    shape, element = correlation(op, input, weight, stride, padding, dilation, groups, work)
    if bias is None:
        return op.stage(shape, element)
    op.match(bias, shape[-3:-2], "bias")
    total = op.stage(shape, element, "sum")
    return op.stage(shape, lambda *point: cast(total[point] + bias[point[-3]], dtype))


def correlation(
    op: Definition,
    input: Tensor,
    weight: Tensor,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    work: DType,
    fill: float | Value = 0,
) -> tuple[Extents, Callable[..., Value]]:
    """The shape and the function of a convolution that sums in `work`, and pads with `fill`."""
    if op.tensor(weight).ndim != 4:
        raise op.error(f"weight must be (filters, channels / groups, height, width), not {weight.shape}")
    groups = op.integer(groups, "groups", 1)
    *batch, channels, _, _ = input.buffer.shape
    filters, depth, _, _ = weight.buffer.shape
    op.same(channels, depth * groups, f"{groups} groups of {depth} channels do not make the input's {channels}")
    op.same(filters % groups, ZERO, f"{filters} filters do not make {groups} equal groups")
    strides, dilations = as_pair(op, stride, "stride", 1), as_pair(op, dilation, "dilation", 1)
    if isinstance(padding, str) and padding != "valid" and (padding != "same" or strides != [1, 1]):
        raise op.error(f'padding may be "valid", or "same" with a stride of 1, not {padding!r} with {stride}')
    margins = [0, 0] if isinstance(padding, str) else as_pair(op, padding, "padding", 0)
    slides = []
    for axis in (-2, -1):
        taps = weight.buffer.shape[axis]
        both = (taps - 1) * dilations[axis] if padding == "same" else index.of(2 * margins[axis])
        slides.append(
            _WindowAxis(input.buffer.shape[axis], taps, strides[axis], dilations[axis], both // 2, both - both // 2)
        )
    window, c = _Window(op, input, slides, fill), reduce_axis(Value(depth), "rc")

    def element(*point: Value) -> Value:
        *image, f, y, x = point
        channel = c if groups == 1 else Value(f.node // (filters // groups) * depth + c.node)
        return reduce_sum(window[*image, channel, y, x] * weight[f, c, *window.taps], [c, *window.taps], dtype=work)

    return (*batch, filters, *window.shape), element


def _pool_slides(
    op: Definition,
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None,
    padding: Pair,
    dilation: Pair,
    ceil_mode: bool,
) -> list[_WindowAxis]:
    taps = as_pair(op, kernel_size, "kernel_size", 1)
    strides = taps if stride is None else as_pair(op, stride, "stride", 1)
    margins, dilations = as_pair(op, padding, "padding", 0), as_pair(op, dilation, "dilation", 1)
    if any(2 * margin > size for margin, size in zip(margins, taps, strict=True)):
        raise op.error(f"padding may be at most half of kernel_size, not {padding} of {kernel_size}")
    return [
        _WindowAxis(extent, index.of(size), step, gap, index.of(margin), index.of(margin), bool(ceil_mode))
        for extent, size, step, gap, margin in zip(
            input.buffer.shape[-2:], taps, strides, dilations, margins, strict=True
        )
    ]


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window. `stride` defaults to `kernel_size`, and padding counts as the type's least value."""
    op, dtype = of_images("max_pool2d", input), input.buffer.dtype
    slides = _pool_slides(op, input, kernel_size, stride, padding, dilation, ceil_mode)
    window = _Window(op, input, slides, -math.inf if dtype.is_float else dtype.limits[0])
    return op.stage((*input.buffer.shape[:-2], *window.shape), lambda *point: reduce_max(window[point], window.taps))


def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. `stride` defaults to `kernel_size`."""
    op = of_images("avg_pool2d", input)
    work = op.floating(input)
    if divisor_override is not None and op.integer(divisor_override, "divisor_override") == 0:
        raise op.error("divisor_override cannot be 0")
    window = _Window(op, input, _pool_slides(op, input, kernel_size, stride, padding, 1, ceil_mode), 0)
    shape = (*input.buffer.shape[:-2], *window.shape)
    total = op.stage(shape, lambda *point: reduce_sum(window[point], window.taps, dtype=work), "sum")

    def element(*point: Value) -> Any:
        sides = [slide.covered(at, count_include_pad) for slide, at in zip(window.slides, point[-2:], strict=True)]
        return cast(total[point] / (divisor_override or count(sides, work)), input.dtype)

    return op.stage(shape, element)
