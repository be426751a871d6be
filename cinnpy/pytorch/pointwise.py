"""ATen's elementwise operators, with PyTorch's promotion and casts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch

import cinnpy as cn
from cinnpy.ir.expr.dtypes import DType
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value
from cinnpy.pytorch.metadata import Result, Unsupported, dtype_name

Lowering = Callable[..., Any]  # takes the `Result`, then the operator's own arguments


def at(value: Any, point: tuple[Value, ...]) -> Any:
    """The element of `value` at `point`, with broadcasting. A value that is not a tensor is returned unchanged."""
    if not isinstance(value, Tensor):
        return value
    own = zip(value.shape, point[len(point) - value.ndim :], strict=True)
    return value[tuple(0 if isinstance(extent, int) and extent == 1 else index for extent, index in own)]


def mapped(out: Result, function: Callable[..., Any], *operands: Any) -> Tensor:
    return compute_one(out.shape, lambda *point: cn.cast(function(*[at(x, point) for x in operands]), out.dtype), "map")


def wide(dtype: str) -> str:
    return "float32" if DType[dtype].is_half else dtype


def _has_one_element(x: Tensor) -> bool:
    return all(isinstance(extent, int) and extent == 1 for extent in x.shape)


def widened(x: Tensor) -> Tensor:
    return x.astype(wide(x.dtype))


def convert(value: Any, dtype: str, is_on_gpu: bool) -> Any:
    """Casts an element or a Python number as PyTorch does. Every conversion inside an operator goes through this."""
    target = DType[dtype]
    if isinstance(value, complex):
        raise Unsupported("a number is complex")
    if not isinstance(value, Value):
        value = cn.const(value, "float64" if isinstance(value, float) else "int64" if value < 2**63 else "uint64")
    if value.dtype == dtype:
        return value
    if target.is_half:  # PyTorch rounds twice, through float32
        return cn.cast(cn.cast(value, "float32"), dtype)
    if is_on_gpu or not (target.is_integer and DType[value.dtype].is_float):
        return cn.cast(value, dtype)
    if target is DType.uint64:
        raise Unsupported("PyTorch leaves a cast from a float to uint64 to the C++ compiler")
    # On x86, an out-of-range float converts to the minimum int32 or int64, which then wraps to the target type.
    through = DType.int32 if target.kind == "i" and target.bits <= 32 else DType.int64
    value = cn.cast(value, wide(value.dtype))
    return cn.cast(cn.where(abs(value) < -float(through.limits[0]), cn.cast(value, through), through.limits[0]), dtype)


def as_result(out: Result, x: Tensor) -> Tensor:
    """`x` in the type of the result."""
    return x if x.dtype == out.dtype else converted(replace(out, shape=x.shape), x)


def promoted(function: Callable[..., Any], unrounded: Collection[int] = ()) -> Lowering:
    """An operator that converts its operands to the type of its result, and computes a half type in float32.

    A scalar at a position in `unrounded` skips the rounding to a half type. On a GPU, every Python number skips it.
    """

    def lowering(out: Result, *operands: Any, **keywords: Any) -> Tensor:
        work = wide(out.dtype)

        def typed(position: int, value: Any) -> Any:
            if value is None or isinstance(value, str):
                return value
            given = operands[position]
            is_number = not isinstance(given, Tensor)
            is_scalar = is_number or _has_one_element(given)
            is_exact = is_number if out.is_on_gpu else is_scalar and position in unrounded
            return cn.cast(convert(value, work if is_exact else out.dtype, out.is_on_gpu), work)

        return mapped(out, lambda *values: function(*starmap(typed, enumerate(values)), **keywords), *operands)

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
        return mapped(out, lambda x, y: function(*[convert(each, common, out.is_on_gpu) for each in (x, y)]), a, b)

    return lowering


def scaled(value: Any, alpha: Any) -> Any:
    return value if not isinstance(alpha, Value) and alpha == 1 else value * cn.cast(alpha, value.dtype)


def added(sign: Callable[[Any, Any], Any]) -> Lowering:
    def lowering(out: Result, a: Any, b: Any, alpha: Any = 1) -> Any:
        if not isinstance(alpha, Value) and alpha == 1:
            return promoted(sign)(out, a, b)
        return promoted(lambda x, y, factor: sign(x, y * factor))(out, a, b, alpha)

    return lowering


def dividing(function: Callable[[Any, Any], Any], unrounded: Collection[int] = ()) -> Lowering:
    def lowering(out: Result, a: Any, b: Any) -> Any:
        if not DType[out.dtype].is_float and not (isinstance(b, int) and b % 256):
            raise Unsupported("PyTorch raises an error where an integer is divided by zero")
        return promoted(function, unrounded)(out, a, b)

    return lowering


def divide(out: Result, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    functions: dict[str | None, Any] = {None: operator.truediv, "floor": cn.floor_divide, "trunc": cn.trunc_divide}
    if DType[out.dtype].is_half and isinstance(b, Tensor) and not _has_one_element(b):
        # Unless the divisor is a scalar, each step is rounded to the half type.
        functions["trunc"] = lambda x, y: cn.trunc(cn.cast(x / y, out.dtype))
        functions["floor"] = lambda x, y: _floor_divide_in_steps(cn.cast(x, out.dtype), cn.cast(y, out.dtype))
    return dividing(functions[rounding_mode], unrounded=[1])(out, a, b)


def _floor_divide_in_steps(x: Any, y: Any) -> Any:
    """Python's algorithm for `//` on floats."""
    rest = cn.fmod(x, y)
    quotient = (x - rest) / y
    quotient = cn.where((rest != 0) & ((y < 0) != (rest < 0)), quotient - 1, quotient)
    whole = cn.where(quotient - cn.floor(quotient) > 0.5, cn.floor(quotient) + 1, cn.floor(quotient))
    return cn.where(y == 0, x / y, cn.where(quotient == 0, cn.trunc(x / y) * 0, whole))


def power(out: Result, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor | Value):
        return promoted(cn.power)(out, base, exponent)
    if exponent == -0.5:
        return promoted(cn.rsqrt)(out, base)
    if DType[out.dtype].is_half:
        exponent = float(DType[out.dtype].numpy.type(exponent))
    return promoted(lambda x: cn.power(x, exponent))(out, base)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Any:
    """PyTorch's clamp, which unlike `cn.clamp` propagates a NaN bound."""
    x = x if min is None else cn.maximum(x, min)
    return x if max is None else cn.minimum(x, max)


def converted(out: Result, x: Any, *_: Any, **__: Any) -> Tensor:
    """A tensor or a number, broadcast to the result and in its type."""
    return mapped(out, lambda value: convert(value, out.dtype, out.is_on_gpu), x)


def chosen(out: Result, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return mapped(out, cn.where, condition, as_result(out, a), as_result(out, b))


def arange(out: Result, start: Any, end: Any, step: Any = 1, **_: Any) -> Tensor:
    if any(isinstance(x, Value) and DType[x.dtype].is_float for x in (start, step)):
        raise Unsupported("its start or step is a symbolic float")
    if out.dtype == "int64":  # the one type for which PyTorch truncates its arguments, rather than each element
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    work = "float64" if any(isinstance(x, float) for x in (start, step)) else "int64"
    return compute_one(
        out.shape, lambda i: convert(cn.cast(i, work) * step + start, out.dtype, out.is_on_gpu), "arange"
    )
