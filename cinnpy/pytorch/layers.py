"""ATen's reductions, matmuls and norms, in terms of `cn.ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cinnpy as cn
from cinnpy import ops
from cinnpy.ir.expr.dtypes import DType
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value
from cinnpy.ops.reductions import Rows
from cinnpy.pytorch.metadata import Result, Unsupported
from cinnpy.pytorch.pointwise import Lowering, as_result, mapped, scaled, wide, widened


def _axes(x: Tensor, dim: Any) -> Any:
    return None if dim is None or dim in ([], ()) or not x.ndim else dim


def reduction(function: Callable[..., Tensor], converts: bool = False) -> Lowering:
    """With `converts`, the input is first cast to the result's type."""

    def lowering(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        if converts:
            return function(as_result(out, x), _axes(x, dim), dtype=out.dtype, keepdims=keepdim)
        return function(x, _axes(x, dim), keepdims=keepdim)

    return lowering


def any_of(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return ops.any(x, dim if x.ndim else None, keepdims=keepdim)


def with_position(value: Callable[..., Tensor], position: Callable[..., Tensor]) -> Lowering:
    return lambda outs, x, dim, keepdim=False: [each(x, _axes(x, dim), keepdims=keepdim) for each in (value, position)]


def mean(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    # Unlike a sum, it does not round its input to a half type first.
    return ops.mean(as_result(replace(out, dtype=wide(out.dtype)), x), _axes(x, dim), out.dtype, keepdims=keepdim)


def accumulator(out: Result) -> str:
    """PyTorch's CPU kernels keep the running sums and the moments of a float32 in float64."""
    return "float64" if out.dtype == "float32" and not out.is_on_gpu else out.dtype


def _moments_type(out: Result, rows: Rows) -> str:
    """The moments of a long float32 row are summed in float64 anyway, and in one pass."""
    return out.dtype if rows.is_long else accumulator(out)


def spread(function: Callable[..., Tensor]) -> Lowering:
    def lowering(out: Result, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
        if any(isinstance(extent, int) and extent == 0 for extent in x.shape):
            raise Unsupported("the tensor is empty")
        ddof, dtype = 1 if correction is None else correction, _moments_type(out, Rows("var", x, _axes(x, dim)))
        return function(x, _axes(x, dim), dtype, ddof=ddof, keepdims=keepdim)

    return lowering


def with_mean(first: Lowering) -> Lowering:
    def lowering(
        outs: Sequence[Result], x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
    ) -> list[Tensor]:
        rows = Rows("var", x, _axes(x, dim), keepdim)
        centre, _ = rows.moments(x, DType[wide(_moments_type(outs[0], rows))])
        return [first(outs[0], x, dim, correction, keepdim), centre]

    return lowering


def logsumexp(out: Result, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    return ops.logsumexp(as_result(out, x), _axes(x, dim), keepdims=keepdim)


def addmm(out: Result, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    product = ops.matmul(widened(a), widened(b))
    if not isinstance(beta, Value) and beta == 0:  # with beta = 0 the bias is ignored, even a NaN
        return mapped(out, lambda x: scaled(x, alpha), product)
    return mapped(out, lambda x, y: scaled(x, alpha) + scaled(y, beta), product, widened(bias))


def layer_norm(
    outs: Sequence[Result], x: Tensor, shape: Sequence[Any], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    axes = tuple(range(-len(shape), 0))
    if any(isinstance(extent, int) and extent == 0 for extent in shape):
        raise Unsupported("the rows are empty")
    scale = cn.rsqrt(ops.var(widened(x), axes, keepdims=True) + eps)
    centre, _ = Rows("var", x, axes, keepdims=True).moments(x, DType[wide(x.dtype)])
    return [ops.layer_norm(x, shape, weight, bias, eps), centre, scale]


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
