"""ATen's elementwise operators, with PyTorch's promotion and casts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import cinnpy as cn
from cinnpy.ir.dtypes import DType
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value, as_node
from cinnpy.pytorch.metadata import Result, Unsupported, dtype_name

Lowering = Callable[..., Any]  # takes the `Result`, then the operator's own arguments


def at(value: Any, point: tuple[Value, ...]) -> Any:
    """The element of a tensor that is broadcast to `point`. Anything else is the same everywhere."""
    if not isinstance(value, Tensor):
        return value
    own = zip(value.shape, point[len(point) - value.ndim :], strict=True)
    return value[tuple(0 if isinstance(extent, int) and extent == 1 else index for extent, index in own)]


def mapped(out: Result, function: Callable[..., Any], *operands: Any) -> Tensor:
    return cn.compute(out.shape, lambda *point: cn.cast(function(*[at(x, point) for x in operands]), out.dtype), "map")


def _wide(dtype: str) -> str:
    return "float32" if DType[dtype].is_half else dtype


def widened(x: Tensor) -> Tensor:
    return x.astype(_wide(x.dtype))


def promoted(function: Callable[..., Any]) -> Lowering:
    """An operator that computes in the type of its result, or in float32 for a half type."""

    def lowering(out: Result, *operands: Any, **keywords: Any) -> Tensor:
        def element(*values: Any) -> Any:
            typed = [x if x is None or isinstance(x, str) else cn.cast(x, _wide(out.dtype)) for x in values]
            return function(*typed, **keywords)

        return mapped(out, element, *operands)

    return lowering


def as_given(function: Callable[..., Any]) -> Lowering:
    return lambda out, *operands: mapped(out, function, *operands)


def compared(function: Callable[[Any, Any], Any]) -> Lowering:
    def stand_in(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty((1,) * min(value.ndim, 1), dtype=getattr(torch, value.dtype), device="meta")
        return (0.0 if DType[value.dtype].is_float else 0) if isinstance(value, Value) else value

    def lowering(out: Result, a: Any, b: Any) -> Tensor:
        common = dtype_name(torch.result_type(stand_in(a), stand_in(b)))
        return mapped(out, lambda x, y: function(cn.cast(x, common), cn.cast(y, common)), a, b)

    return lowering


def scaled(value: Any, alpha: Any) -> Any:
    return value if not isinstance(alpha, Value) and alpha == 1 else value * cn.cast(alpha, value.dtype)


def dividing(function: Callable[[Any, Any], Any]) -> Lowering:
    def lowering(out: Result, a: Any, b: Any) -> Any:
        if not DType[out.dtype].is_float and not (isinstance(b, int) and b % 256):
            raise Unsupported("PyTorch raises an error where an integer is divided by zero")
        return promoted(function)(out, a, b)

    return lowering


def divide(out: Result, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    def truncated(x: Value, y: Value) -> Any:
        # A quotient is rounded to a half type before it is truncated.
        return cn.trunc(cn.cast(x / y, out.dtype)) if DType[out.dtype].is_half else cn.trunc_divide(x, y)

    function = {None: lambda x, y: x / y, "floor": cn.floor_divide, "trunc": truncated}[rounding_mode]
    return dividing(function)(out, a, b)


def power(out: Result, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor | Value):
        return promoted(cn.power)(out, base, exponent)
    if exponent == -0.5:
        return promoted(cn.rsqrt)(out, base)
    return promoted(lambda x: cn.power(x, exponent))(out, base)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Any:
    """Unlike ours, PyTorch's passes a NaN bound on."""
    x = x if min is None else cn.maximum(x, min)
    return x if max is None else cn.minimum(x, max)


def converted(out: Result, x: Any, *_: Any, **__: Any) -> Tensor:
    """A copy in the result's type. On x86, a float that no integer holds becomes the least one, and then wraps."""

    def element(value: Any) -> Any:
        target = DType[out.dtype]
        if out.is_on_gpu or not (target.is_integer and as_node(value).dtype.is_float):
            return value
        through = DType.int32 if target.kind == "i" and target.bits <= 32 else DType.int64
        if target is DType.uint64:
            raise Unsupported("PyTorch leaves a cast from a float to uint64 to the C++ compiler")
        value = cn.cast(value, _wide(value.dtype))
        return cn.where(abs(value) < -float(through.limits[0]), cn.cast(value, through), through.limits[0])

    return mapped(out, element, x)


def filled(out: Result, value: Any) -> Tensor:
    return mapped(out, lambda: value)


def arange(out: Result, start: Any, end: Any, step: Any = 1, **_: Any) -> Tensor:
    if any(isinstance(x, Value) and DType[x.dtype].is_float for x in (start, step)):
        raise Unsupported("its start or step is a symbolic float")
    if out.dtype == "int64":  # the one type for which PyTorch truncates its arguments, rather than each element
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    wide = "float64" if any(isinstance(x, float) for x in (start, step)) else "int64"
    return cn.compute(out.shape, lambda i: cn.cast(cn.cast(i, wide) * step + start, out.dtype), "arange")
