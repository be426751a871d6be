"""ATen's reductions, matmuls and norms, in terms of `cn.ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cinnpy as cn
from cinnpy import ops
from cinnpy.language.tensor import Tensor
from cinnpy.pytorch.metadata import Result, Unsupported
from cinnpy.pytorch.pointwise import Lowering, promoted, scaled, widened


def _axes(x: Tensor, dim: Any) -> Any:
    return None if dim is None or dim in ([], ()) or not x.ndim else dim


def reduction(function: Callable[..., Tensor], converts: bool = False) -> Lowering:
    """With `converts`, the input is first given the type of the result."""

    def lowering(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        if converts:
            return function(x.astype(out.dtype), _axes(x, dim), dtype=out.dtype, keepdims=keepdim)
        return function(x, _axes(x, dim), keepdims=keepdim)

    return lowering


def any_of(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return ops.any(x, dim if x.ndim else None, keepdims=keepdim)


def with_position(value: Callable[..., Tensor], position: Callable[..., Tensor]) -> Lowering:
    return lambda outs, x, dim, keepdim=False: [each(x, _axes(x, dim), keepdims=keepdim) for each in (value, position)]


def variance(out: Result, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    return ops.var(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def variance_and_mean(
    outs: Sequence[Result], x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> list[Tensor]:
    return [variance(outs[0], x, dim, correction, keepdim), ops.mean(x, _axes(x, dim), keepdims=keepdim)]


def cumsum(out: Result, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    # PyTorch's CPU kernel keeps a float32 running sum in float64.
    running = "float64" if out.dtype == "float32" and not out.is_on_gpu else out.dtype
    return cn.cumsum(x.astype(out.dtype), dim, dtype=running) if x.ndim else x


def addmm(out: Result, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == 0:  # which hides even a NaN
        return promoted(lambda product: scaled(product, alpha))(out, ops.matmul(a, b))
    product = ops.matmul(widened(a), widened(b))
    return promoted(lambda x, y: scaled(x, alpha) + scaled(y, beta))(out, product, bias)


def layer_norm(
    outs: Sequence[Result], x: Tensor, shape: Sequence[Any], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    axes = tuple(range(-len(shape), 0))
    if any(isinstance(extent, int) and extent == 0 for extent in shape):
        raise Unsupported("the rows are empty")
    scale = cn.rsqrt(ops.var(widened(x), axes, keepdims=True) + eps)
    return [ops.layer_norm(x, shape, weight, bias, eps), ops.mean(widened(x), axes, keepdims=True), scale]


def batch_norm(
    outs: Sequence[Result],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    scale = cn.rsqrt(widened(var) + eps) if weight is None else cn.rsqrt(widened(var) + eps) * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return [cn.compute(x.shape, lambda *point: x[point] * scale[point[1]] + shift[point[1]], "batch_norm")]
