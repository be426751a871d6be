"""ATen's pooling and its gradients. Each lowering takes the number of pooled axes first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import cinnpy as cn
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.operators import all_of, in_range
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value
from cinnpy.ops.pooling import AdaptiveWindow, Pool
from cinnpy.ops.shapes import Definition, count, flat_index
from cinnpy.ops.windows import window_axes
from cinnpy.pytorch.metadata import Result, Unsupported
from cinnpy.pytorch.pointwise import converted

_NOT_FOUND = 1 << 62
# From an output's position: that of an element in its window, at some reduction axes, and whether there is one.
_Element = Callable[[Sequence[Value]], tuple[list[Value], Value]]


def maximum(
    rank: int,
    outs: Sequence[Result],
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Tensor]:
    pool = Pool(Definition(f"max_pool{rank}d", x), x, rank, kernel_size, stride or None, padding, dilation, ceil_mode)
    top, taps = pool.greatest(), window_axes([slide.taps for slide in pool.slides])

    def element(point: Sequence[Value]) -> tuple[list[Value], Value]:
        moves = zip(pool.slides, point[-rank:], taps, strict=True)
        at = [stop.node * each.stride - each.before + tap.node * each.dilation for each, stop, tap in moves]
        return list(map(Value, at)), Value(all_of(map(in_range, at, x.buffer.shape[-rank:])))

    return [top, _positions(x, top, taps, element)]


def _positions(x: Tensor, top: Tensor, taps: Sequence[Any], element: _Element) -> Tensor:
    """PyTorch's index in each window: that of the last NaN, or else of the first maximum."""

    def key(*point: Value) -> Value:
        at, is_inside = element(point)
        value, position = x[*point[: -len(at)], *at], flat_index(at, x.buffer.shape[-len(at) :])
        found = cn.where(value == top[point], position, _NOT_FOUND)
        found = cn.where(cn.isnan(value), -1 - position, found) if DType[x.dtype].is_float else found
        return cn.reduce_min(cn.where(is_inside, found, _NOT_FOUND), taps)

    keys = compute_one(top.shape, key, "rank")
    return compute_one(top.shape, lambda *at: cn.where(keys[at] < 0, -1 - keys[at], keys[at]), "position")


def to_maxima(rank: int, out: Result, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    def added(*point: Value) -> tuple[tuple[Any, ...], Any]:
        at = [settings[-1][point]]
        for extent in x.shape[:-rank:-1]:
            at[:1] = at[0] // extent, at[0] % extent
        return (*point[:-rank], *at), gradient[point]

    return cn.scatter_add(converted(out, 0), gradient.shape, added)


def average(
    rank: int,
    out: Result,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    pool = Pool(Definition(f"avg_pool{rank}d", x), x, rank, kernel_size, stride or None, padding, 1, ceil_mode)
    return pool.mean(count_include_pad, divisor_override)


def average_backward(
    rank: int, out: Result, gradient: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, ceil: bool, *divisor: Any
) -> Tensor:
    pool = Pool(Definition("avg_pool_gradient", x), x, rank, size, stride or None, padding, 1, ceil)
    return pool.mean_gradient(gradient, *divisor)


def _adaptive_window(rank: int, source: Sequence[Any], target: Sequence[Any]) -> AdaptiveWindow:
    if any(isinstance(extent, int) and extent == 0 for extent in (*source, *target)):
        raise Unsupported("the tensor is empty")
    op = Definition("adaptive_pool")
    return AdaptiveWindow(op.sizes(source[-rank:], "a side"), op.sizes(target[-rank:], "a side"))


def _in_window(window: AdaptiveWindow, x: Tensor, point: Sequence[Value], outside: float) -> Any:
    at, is_inside = window.element(point)
    return cn.where(is_inside, x[*point[: -len(at)], *at], cn.cast(outside, x.dtype))


def adaptive_maximum(rank: int, outs: Sequence[Result], x: Tensor, sides: Any) -> list[Tensor]:
    window, dtype = _adaptive_window(rank, x.shape, outs[0].shape), DType[x.dtype]
    least = -math.inf if dtype.is_float else dtype.limits[0]
    top = compute_one(outs[0].shape, lambda *at: cn.reduce_max(_in_window(window, x, at, least), window.taps), "top")
    return [top, _positions(x, top, window.taps, window.element)]


def _window_sums(window: AdaptiveWindow, x: Tensor, out: Result) -> Tensor:
    work = Definition("adaptive_pool").floating(x)
    return compute_one(
        out.shape, lambda *at: cn.reduce_sum(_in_window(window, x, at, 0), window.taps, dtype=work), "sum"
    )


def _per_element(window: AdaptiveWindow, x: Tensor) -> Tensor:
    work = Definition("adaptive_pool").floating(x)
    return compute_one(x.shape, lambda *at: cn.cast(x[at], work) / count(window.lengths(at), work), "share")


def adaptive_average(rank: int, out: Result, x: Tensor, sides: Any) -> Tensor:
    window = _adaptive_window(rank, x.shape, out.shape)
    return _per_element(window, _window_sums(window, x, out))


def adaptive_average_backward(rank: int, out: Result, gradient: Tensor, x: Tensor) -> Tensor:
    shares = _per_element(_adaptive_window(rank, x.shape, gradient.shape), gradient)
    return _window_sums(_adaptive_window(rank, gradient.shape, x.shape), shares, out)
