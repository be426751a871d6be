"""Pooling over the last few axes, and the gradient of an average."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from cinnpy.ir.expr import Expr, index
from cinnpy.ir.expr.operators import all_of, in_range
from cinnpy.language.reductions import reduce_argmax, reduce_max, reduce_sum
from cinnpy.language.tensor import Equivalent, Tensor
from cinnpy.language.value import Value, cast, where
from cinnpy.ops.shapes import Definition, count, flat_index
from cinnpy.ops.windows import Pair, Window, WindowAxis, of_images, per_axis, window_axes


class Pool:
    """The windows over the last `rank` axes of `input`."""

    def __init__(
        self,
        op: Definition,
        input: Tensor,
        rank: int,
        kernel_size: Pair,
        stride: Pair | None,
        padding: Pair,
        dilation: Pair,
        ceil_mode: bool,
    ) -> None:
        taps = per_axis(op, kernel_size, "kernel_size", 1, rank)
        strides = taps if stride is None else per_axis(op, stride, "stride", 1, rank)
        margins, dilations = per_axis(op, padding, "padding", 0, rank), per_axis(op, dilation, "dilation", 1, rank)
        if any(2 * margin > size for margin, size in zip(margins, taps, strict=True)):
            raise op.error(f"padding may be at most half of kernel_size, not {padding} of {kernel_size}")
        self._op, self._input, self._rank = op, input, rank
        self.slides = [
            WindowAxis(extent, index.of(size), step, gap, index.of(margin), index.of(margin), bool(ceil_mode))
            for extent, size, step, gap, margin in zip(
                input.buffer.shape[-rank:], taps, strides, dilations, margins, strict=True
            )
        ]
        self._shape = (*input.buffer.shape[:-rank], *[slide.stops for slide in self.slides])

    def greatest(self) -> Tensor:
        dtype = self._input.buffer.dtype
        window = Window(self._op, self._input, self.slides, -math.inf if dtype.is_float else dtype.limits[0])
        result = self._op.stage(self._shape, lambda *point: reduce_max(window[point], window.taps))
        result.derivatives[result.buffer] = Equivalent(window.padded.buffer, partial(self._first_greatest, window))
        return result

    def _first_greatest(self, window: Window, padded: Tensor) -> Tensor:
        """As in PyTorch, the first of a window's equal elements gets the whole gradient."""
        window = copy.copy(window)
        window.padded, shape = padded, (*padded.buffer.shape[: -self._rank], *window.shape)
        first = self._op.stage(shape, lambda *point: reduce_argmax(window[point], window.taps), "position")
        tap = flat_index(window.taps, tuple(slide.taps for slide in self.slides))
        return self._op.stage(shape, lambda *at: reduce_sum(where(first[at] == tap, window[at], 0), window.taps))

    def mean(self, count_include_pad: bool, divisor_override: int | None) -> Tensor:
        op, work = self._op, self._op.floating(self._input)
        if divisor_override is not None and op.integer(divisor_override, "divisor_override") == 0:
            raise op.error("divisor_override cannot be 0")
        window = Window(op, self._input, self.slides, 0)
        total = op.stage(self._shape, lambda *point: reduce_sum(window[point], window.taps, dtype=work), "sum")

        def element(*point: Value) -> Any:
            return cast(total[point] / (divisor_override or self._count(point, count_include_pad)), self._input.dtype)

        return op.stage(self._shape, element)

    def mean_gradient(self, gradient: Tensor, count_include_pad: bool, divisor_override: int | None) -> Tensor:
        """Each element gathers its share from the windows that cover it, from the last of them backwards."""
        op, rank, work = self._op, self._rank, self._op.floating(self._input)
        steps = window_axes([index.ceildiv(slide.taps, slide.stride) for slide in self.slides])

        def share(*point: Value) -> Any:
            return cast(gradient[point], work) / (divisor_override or self._count(point, count_include_pad))

        def element(*point: Value) -> Any:
            stops, tests = [], []
            for x, at, back, extent in zip(self.slides, point[-rank:], steps, sides, strict=True):
                stop = (at.node + x.before) // x.stride - back.node
                stops.append(Value(stop))
                tests += [in_range(stop, extent), index.less(at.node + x.before - stop * x.stride, x.taps)]
            return reduce_sum(where(Value(all_of(tests)), shares[*point[:-rank], *stops], cast(0, work)), steps)

        shares, sides = op.stage(gradient.buffer.shape, share, "share"), gradient.buffer.shape[-rank:]
        return op.stage(self._input.buffer.shape, element)

    def _count(self, point: Sequence[Value], with_padding: bool) -> Value:
        sides = [x.covered(at, with_padding) for x, at in zip(self.slides, point[-self._rank :], strict=True)]
        return count(sides, self._op.floating(self._input))


class AdaptiveWindow:
    """As many windows as `sides` says, spread evenly over `extents`. They overlap by an element where need be.

    The windows that cover an element are the window of that element if the two swap their roles.
    """

    def __init__(self, extents: Sequence[Expr], sides: Sequence[Expr]) -> None:
        self._axes = list(zip(extents, sides, strict=True))
        uneven = [index.minimum(extent % side, 1) for extent, side in self._axes]
        self.taps = window_axes(
            [index.ceildiv(x, side) + more for (x, side), more in zip(self._axes, uneven, strict=True)]
        )

    def _bounds(self, point: Sequence[Value]) -> list[tuple[Expr, Expr]]:
        return [
            (at.node * extent // side, index.ceildiv((at.node + 1) * extent, side))
            for at, (extent, side) in zip(point[-len(self._axes) :], self._axes, strict=True)
        ]

    def lengths(self, point: Sequence[Value]) -> list[Expr]:
        return [end - start for start, end in self._bounds(point)]

    def element(self, point: Sequence[Value]) -> tuple[list[Value], Value]:
        """The position at the reduction axes `taps` in the window of `point`, and whether the window has it."""
        at, tests = [], []
        for (start, end), tap, (extent, _) in zip(self._bounds(point), self.taps, self._axes, strict=True):
            at.append(Value(start + tap.node))
            tests += [index.less(start + tap.node, end), in_range(start + tap.node, extent)]
        return at, Value(all_of(tests))


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window. `stride` defaults to `kernel_size`, and padding counts as the type's least value."""
    return Pool(of_images("max_pool2d", input), input, 2, kernel_size, stride, padding, dilation, ceil_mode).greatest()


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
    pool = Pool(of_images("avg_pool2d", input), input, 2, kernel_size, stride, padding, 1, ceil_mode)
    return pool.mean(count_include_pad, divisor_override)
