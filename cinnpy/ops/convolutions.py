"""The adjoints of `conv2d`: the transposed convolution, which is its input's gradient, and its weight's gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cinnpy.ir.expr import ONE, ZERO, Expr, index
from cinnpy.ir.expr.dtypes import FLOAT32
from cinnpy.ir.expr.operators import all_of, in_range
from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.tensor import Shape, Tensor
from cinnpy.language.value import Value, cast, where
from cinnpy.ops.layout import pad
from cinnpy.ops.shapes import Definition, promoted
from cinnpy.ops.windows import Pair, of_images, per_axis, window_axes


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution, in which input `y` and tap `k` go to `y * stride + k * dilation - padding`.

    Taps that are `period` apart reach the same outputs. Each such phase is an ordinary convolution with those taps, and
    the result interleaves the phases. So no work is done on the zeros that a stride would insert.
    """

    taps: Expr
    side: Expr  # of the result
    stride: int
    dilation: int
    padding: int

    @property
    def _common(self) -> int:
        return math.gcd(self.stride, self.dilation)

    @property
    def period(self) -> int:
        return self.stride // self._common

    @property
    def count(self) -> int:
        return min(self.period, index.as_int(self.taps) or self.period)

    @property
    def spacing(self) -> int:
        """How far apart the inputs of a phase's neighbouring taps are."""
        return self.dilation // self._common

    @property
    def first(self) -> int:
        """The input, maybe in the padding, that the first stop of each phase reads with its first tap."""
        return -(((self.count - 1) * self.dilation - self.padding) // self.stride)

    @property
    def stops(self) -> Expr:
        return index.maximum((self.side - 1 + self.padding) // self.stride - self.first + 1, 0)

    @property
    def reach(self) -> Expr:
        return (index.ceildiv(self.taps, self.period) - 1) * self.spacing

    def taps_of(self, phase: Expr) -> Expr:
        known = index.as_int(self.taps)
        is_even = known is not None and (known % self.period == 0 or known < self.period)
        return index.ceildiv(self.taps - (ZERO if is_even else phase), self.period)

    def source(self, at: Expr) -> tuple[Expr, Expr, Expr]:
        """The phase and the stop that make the output `at`, and whether there are any."""
        shifted = at + self.padding
        phase = shifted // self._common * pow(self.spacing, -1, self.period) % self.period
        exists = all_of([index.less(shifted % self._common, 1), index.less(phase, self.count)])
        stop = shifted // self.stride if self.dilation == 1 else (shifted - phase * self.dilation) // self.stride
        return phase, stop - self.first, exists


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """The adjoint of `conv2d`, of (batch, channels, height, width) with (channels, filters / groups, height, width)."""
    op = of_images("conv_transpose2d", input)
    if op.tensor(weight).ndim != 4:
        raise op.error(f"weight must be (channels, filters / groups, height, width), not {weight.shape}")
    strides, dilations = per_axis(op, stride, "stride", 1), per_axis(op, dilation, "dilation", 1)
    paddings, extras = per_axis(op, padding, "padding", 0), per_axis(op, output_padding, "output_padding", 0)
    if any(extra >= max(pair) for extra, *pair in zip(extras, strides, dilations, strict=True)):
        raise op.error(f"output_padding must be less than the stride or the dilation, not {output_padding}")
    sides = [
        (extent - 1) * step - 2 * margin + (taps - 1) * gap + extra + 1
        for extent, taps, step, margin, gap, extra in zip(
            input.buffer.shape[-2:], weight.buffer.shape[2:], strides, paddings, dilations, extras, strict=True
        )
    ]
    for side in sides:
        op.require(index.less(0, side), "the padding leaves no rows or no columns")
    return spread(op, input, weight, bias, sides, strides, paddings, dilations, op.integer(groups, "groups", 1))


def spread(
    op: Definition,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sides: Sequence[Expr],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """A transposed convolution whose result has these `sides`."""
    rank = len(sides)
    *batch, channels = input.buffer.shape[:-rank]
    depth, filters = weight.buffer.shape[0] // groups, weight.buffer.shape[1]
    op.same(channels, weight.buffer.shape[0], f"the weight is for {weight.shape[0]} channels, not {channels}")
    op.same(channels % groups, ZERO, f"{channels} channels do not make {groups} equal groups")
    for taps in weight.buffer.shape[2:]:
        op.require(index.less(0, taps), "the window is empty")
    if bias is not None:
        op.match(bias, (filters * groups,), "bias")
    axes = [_Phases(*each) for each in zip(weight.buffer.shape[2:], sides, strides, dilations, paddings, strict=True)]
    dtype = promoted([input, weight] if bias is None else [input, weight, bias])
    work = FLOAT32 if dtype.is_half and bias is not None else dtype

    def padded_element(*point: Value) -> Any:
        at = [x.node + axis.first - axis.reach for x, axis in zip(point[-rank:], axes, strict=True)]
        inside = all_of(map(in_range, at, input.buffer.shape[-rank:]))
        return where(Value(inside), input[*point[:-rank], *map(Value, at)], cast(0, input.dtype))

    padded = op.stage([*batch, channels, *[x.stops + x.reach for x in axes]], padded_element, "padded")

    def summed(image: Sequence[Value], group: Expr, f: Expr, phases: Sequence[Expr], stops: Sequence[Value]) -> Value:
        c = reduce_axis(Value(depth), "rc")
        taps = window_axes([x.taps_of(at) for x, at in zip(axes, phases, strict=True)])
        channel = Value(group * depth + c.node)
        rows = [Value(at.node + x.reach - t.node * x.spacing) for x, at, t in zip(axes, stops, taps, strict=True)]
        own = [Value(at + t.node * x.period) for x, at, t in zip(axes, phases, taps, strict=True)]
        return reduce_sum(padded[*image, channel, *rows] * weight[channel, Value(f), *own], [c, *taps], dtype=work)

    shape = (*batch, filters * groups, *sides)
    if all(step == 1 for step in strides) and (groups == 1 or filters is ONE):

        def direct(*point: Value) -> Value:
            group, f = (ZERO, point[-rank - 1].node) if groups == 1 else (point[-rank - 1].node, ZERO)
            return summed(point[: -rank - 1], group, f, [ZERO] * rank, point[-rank:])

        total = op.stage(shape, direct, "" if bias is None else "sum")
        return total if bias is None else op.stage(shape, lambda *at: cast(total[at] + bias[at[-rank - 1]], dtype))

    def phase_element(*point: Value) -> Value:
        group, *own, f = (each.node for each in point[len(batch) : -rank])
        return summed(point[: len(batch)], group, f, own, point[-rank:])

    counts = [index.of(groups), *[index.of(x.count) for x in axes]]
    phases = op.stage([*batch, *counts, filters, *[x.stops for x in axes]], phase_element, "phases")

    def element(*point: Value) -> Any:
        own, stops, exist = zip(*[x.source(at.node) for x, at in zip(axes, point[-rank:], strict=True)], strict=True)
        group, f = (
            (ZERO, point[-rank - 1].node)
            if groups == 1
            else (point[-rank - 1].node // filters, point[-rank - 1].node % filters)
        )
        value = phases[*point[: -rank - 1], *map(Value, (group, *own, f, *stops))]
        value = where(Value(all_of(exist)), value, cast(0, work))
        return cast(value if bias is None else value + bias[point[-rank - 1]], dtype)

    return op.stage(shape, element)


def weight_gradient(
    input: Tensor,
    weight_size: Shape,
    grad_output: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a convolution's weight, for a batch of images."""
    op, rank = Definition("weight_gradient", input, grad_output), input.ndim - 2
    shape = op.sizes(weight_size, "an extent")
    strides, dilations = per_axis(op, stride, "stride", 1, rank), per_axis(op, dilation, "dilation", 1, rank)
    padded = pad(input, [(0, 0), (0, 0), *[(each, each) for each in per_axis(op, padding, "padding", 0, rank)]])
    n, stops = reduce_axis(grad_output.shape[0], "rn"), window_axes(grad_output.buffer.shape[2:])

    def element(f: Value, c: Value, *taps: Value) -> Value:
        channel = c if groups == 1 else Value(f.node // (shape[0] // groups) * shape[1] + c.node)
        at = [x * step + tap * gap for x, step, tap, gap in zip(stops, strides, taps, dilations, strict=True)]
        return reduce_sum(grad_output[n, f, *stops] * padded[n, channel, *at], [n, *stops])

    return op.stage(shape, element)
