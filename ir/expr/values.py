"""Reference values on NumPy arrays and scalars, where the rule is not simply NumPy's."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from cinnpy.ir.expr.dtypes import DType


def where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)[()]


def each(function: Callable[..., float]) -> Callable[..., Any]:
    """Applies a function of Python floats elementwise to float64 arrays and scalars."""
    ufunc = np.vectorize(function, otypes=[np.float64])
    return lambda *operands: ufunc(*operands)[()] if operands[0].ndim else np.float64(function(*map(float, operands)))


def through_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*[x.astype(np.float64) for x in operands]).astype(operands[0].dtype)


def maximum(a: Any, b: Any) -> Any:
    if a.dtype.kind != "f":
        return np.maximum(a, b)
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))[()]


def minimum(a: Any, b: Any) -> Any:
    if a.dtype.kind != "f":
        return np.minimum(a, b)
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))[()]


def trunc_remainder(a: Any, b: Any) -> Any:
    return np.fmod(a, b)


def trunc_quotient(a: Any, b: Any) -> Any:
    return np.floor_divide(a - np.fmod(a, b), b)


def trunc_divide(a: Any, b: Any) -> Any:
    return np.trunc(a / b) if a.dtype.kind == "f" else trunc_quotient(a, b)


def power(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        # float_power has none of power's short cuts for a scalar exponent, such as sqrt(-inf) for -inf ** 0.5.
        return np.float_power(a, b).astype(a.dtype)
    whole = np.power(a, where(b < 0, b & 1, b))
    return where((b < 0) & (np.abs(a) != 1), 0, whole)


def sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return where(x < 0, small, 1) / (1 + small)


def lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def fma(a: Any, b: Any, c: Any) -> Any:
    if a.dtype == np.float64:
        return _fma_float64(a, b, c)
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + addend
    share = total - product
    return _to_odd(total, (product - (total - share)) + (addend - share)).astype(np.float32)


@each
def _fma_float64(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _to_odd(nearest: Any, error: Any) -> Any:
    """Rounds `nearest + error` to odd, which avoids double rounding in a later conversion to a narrower type."""
    is_even = np.asarray(nearest).view(f"i{nearest.itemsize}") & 1 == 0
    other = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    return where(is_even & (np.abs(error) > 0), other, nearest)


def _to_bfloat16(value: Any) -> Any:
    """Converts with a single rounding. ml_dtypes goes through float32, and so rounds twice."""
    wide = value.astype(np.float64)
    if value.dtype.kind in "iu" and value.itemsize == 8:
        high, low = (value >> 32 << 32).astype(np.float64), (value & 0xFFFFFFFF).astype(np.float64)
        wide = _to_odd(wide, high - wide + low)
    narrow = wide.astype(np.float32)
    return _to_odd(narrow, wide - narrow).astype(DType.bfloat16.numpy)


def of_number(value: float, dtype: DType) -> Any:
    """A Python number as a NumPy scalar, ready for `convert` to `dtype`."""
    if not isinstance(value, int) or -(1 << 63) <= value < 1 << 64:
        return np.asarray(value)[()]
    if dtype.is_integer:
        return np.uint64(value % (1 << 64))
    return np.float64(value if value.bit_length() < 1024 else math.inf if value > 0 else -math.inf)


def convert(value: Any, dtype: DType) -> Any:
    """`value` cast to `dtype`: floats saturate into integers with NaN giving 0, and integers wrap."""
    is_float = value.dtype.kind not in "biu"
    with np.errstate(all="ignore"):
        if dtype is DType.bfloat16:
            return _to_bfloat16(value)
        if not (is_float and dtype.is_integer):
            return value.astype(dtype.numpy)
        low, high = dtype.limits
        wide = value.astype(np.float64)
        inside = np.where((wide > low) & (wide < float(high + 1)), wide, 0).astype(dtype.numpy)
        result = np.where(wide >= float(high + 1), dtype.numpy.type(high), inside)
        return np.where(wide <= low, dtype.numpy.type(low), result)[()]
