"""ATen's running reductions, in terms of `cn.scan`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import cinnpy as cn
from cinnpy.language.stages import checked_axis, compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value
from cinnpy.pytorch.layers import accumulator
from cinnpy.pytorch.metadata import Result
from cinnpy.pytorch.pointwise import Lowering, as_result


def running(function: Callable[..., Tensor]) -> Lowering:
    def lowering(out: Result, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
        return function(as_result(out, x), dim, accumulator(out)) if x.ndim else as_result(out, x)

    return lowering


def _log_add_exp(a: Value, b: Value) -> Value:
    top = cn.maximum(a, b)
    return cn.where(cn.isinf(top), top, top + cn.log1p(cn.exp(cn.minimum(a, b) - top)))


_reduce_log_sum_exp = cn.reducer(_log_add_exp, -math.inf, checked=False, name="logaddexp")


def logcumsumexp(x: Tensor, dim: int, dtype: str) -> Tensor:
    result: Tensor = cn.scan(_reduce_log_sum_exp, x.astype(dtype), dim, name="logcumsumexp")
    return result


def running_extreme(is_max: bool) -> Lowering:
    """`cummax` or `cummin`. The position is that of the last NaN, else of the last best element."""

    def better(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        # A negative position marks the identity.
        takes_later = ((b[0] >= a[0] if is_max else b[0] <= a[0]) | (b[0] != b[0])) & (b[1] >= 0)
        return cn.where(takes_later, b[0], a[0]), cn.where(takes_later, b[1], a[1])

    def lowering(outs: Sequence[Result], x: Tensor, dim: int) -> list[Tensor]:
        dtype, name = x.buffer.dtype, "cummax" if is_max else "cummin"
        positions = compute_one(x.shape, lambda *at: at[checked_axis(dim, x.ndim)] if at else 0, "positions")
        if not x.ndim:
            return [x, positions]
        least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
        best = cn.reducer(better, (least if is_max else greatest, -1), commutative=False, checked=False, name=name)
        return [*cn.scan(best, (x, positions), dim, name=name)]

    return lowering
