"""A window that slides over the last few axes, and convolution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cinnpy.ir.expr import ZERO, Expr, index
from cinnpy.ir.expr.dtypes import FLOAT32, DType
from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value, cast
from cinnpy.ops.layout import pad
from cinnpy.ops.shapes import Definition, Extents, listed, promoted

Pair: TypeAlias = int | Sequence[int]


@dataclass(frozen=True)
class WindowAxis:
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


class Window:
    def __init__(self, op: Definition, input: Tensor, slides: Sequence[WindowAxis], fill: float | Value) -> None:
        for slide in slides:
            op.require(index.less(0, slide.taps), "the window is empty")
            op.require(index.less(0, slide.extent), f"{input.name} has no rows or no columns")
            op.require(index.non_negative(slide.room), f"the window is larger than {input.name} with its padding")
        widths = [(x.before, x.after + (x.stride - 1) * x.overhangs) for x in slides]
        if any(width is not ZERO for pair in widths for width in pair):
            pairs = [(0, 0)] * (input.ndim - len(slides)) + [(Value(before), Value(after)) for before, after in widths]
            input = pad(input, pairs, constant_values=fill)
        self.padded, self.slides = input, slides
        self.shape = tuple(slide.stops for slide in slides)
        self.taps = window_axes([slide.taps for slide in slides])

    def __getitem__(self, point: tuple[Value, ...]) -> Any:
        """The padded input's element at the reduction axes `taps`, for the output position in the last indices."""
        rank = len(self.slides)
        moves = zip(self.slides, point[-rank:], self.taps, strict=True)
        at = [Value(stop.node * x.stride + tap.node * x.dilation) for x, stop, tap in moves]
        return self.padded[*point[:-rank], *at]


def window_axes(extents: Sequence[Expr]) -> list[Any]:
    return [reduce_axis(Value(x), name) for x, name in zip(extents, ("rz", "ry", "rx")[-len(extents) :], strict=True)]


def of_images(name: str, input: Tensor) -> Definition:
    op = Definition(name, input)
    if input.ndim not in (3, 4):
        raise op.error(f"expected (batch, channels, height, width), with or without the batch, not {input.shape}")
    return op


def per_axis(op: Definition, value: object, role: str, least: int, rank: int = 2) -> list[int]:
    given = listed(value)
    if len(given) not in (1, rank):
        raise op.error(f"{role} must be an int or {'a pair' if rank == 2 else rank} of them, not {value!r}")
    return [op.integer(each, role, least) for each in given * (rank // len(given))]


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
    return convolution(of_images("conv2d", input), input, weight, bias, stride, padding, dilation, groups, 2)


def convolution(
    op: Definition,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    rank: int,
) -> Tensor:
    """Over the last `rank` axes."""
    dtype = promoted([op.tensor(x) for x in (input, weight, bias) if x is not None])
    work = FLOAT32 if dtype.is_half and bias is not None else dtype
    shape, element = correlation(op, input, weight, stride, padding, dilation, groups, work, rank=rank)
    if bias is None:
        return op.stage(shape, element)
    op.match(bias, shape[-rank - 1 : -rank], "bias")
    total = op.stage(shape, element, "sum")
    return op.stage(shape, lambda *point: cast(total[point] + bias[point[-rank - 1]], dtype))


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
    rank: int = 2,
) -> tuple[Extents, Callable[..., Value]]:
    """The shape and the function of a convolution that sums in `work`, and pads with `fill`."""
    if op.tensor(weight).ndim != rank + 2:
        raise op.error(f"weight must be (filters, channels / groups, height, width), not {weight.shape}")
    groups = op.integer(groups, "groups", 1)
    *batch, channels = input.buffer.shape[:-rank]
    filters, depth = weight.buffer.shape[:2]
    op.same(channels, depth * groups, f"{groups} groups of {depth} channels do not make the input's {channels}")
    op.same(filters % groups, ZERO, f"{filters} filters do not make {groups} equal groups")
    strides, dilations = per_axis(op, stride, "stride", 1, rank), per_axis(op, dilation, "dilation", 1, rank)
    if isinstance(padding, str) and padding != "valid" and (padding != "same" or max(strides) > 1):
        raise op.error(f'padding may be "valid", or "same" with a stride of 1, not {padding!r} with {stride}')
    margins = [0] * rank if isinstance(padding, str) else per_axis(op, padding, "padding", 0, rank)
    slides = []
    for axis in range(-rank, 0):
        taps = weight.buffer.shape[axis]
        both = (taps - 1) * dilations[axis] if padding == "same" else index.of(2 * margins[axis])
        slides.append(
            WindowAxis(input.buffer.shape[axis], taps, strides[axis], dilations[axis], both // 2, both - both // 2)
        )
    window, c = Window(op, input, slides, fill), reduce_axis(Value(depth), "rc")

    def element(*point: Value) -> Value:
        (*image, f), at = point[:-rank], point[-rank:]
        channel = c if groups == 1 else Value(f.node // (filters // groups) * depth + c.node)
        return reduce_sum(window[*image, channel, *at] * weight[f, c, *window.taps], [c, *window.taps], dtype=work)

    return (*batch, filters, *window.shape), element
