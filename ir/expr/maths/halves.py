"""Conversions to and from the half types, each with a single rounding."""

from __future__ import annotations

from cinnpy.ir.expr.dtypes import FLOAT32, FLOAT64, DType
from cinnpy.ir.expr.maths.term import Term

_QUIET_NAN = 0x7FC0


def convert(x: Term, dtype: DType) -> Term | None:
    """`x` converted to `dtype`, or None for a conversion that back ends emit themselves."""
    if not (x.dtype.is_half or dtype.is_half) or {x.dtype, dtype} == {DType.float16, FLOAT32}:
        return None
    if x.dtype is DType.bfloat16:
        return (x.bitcast(DType.uint16).cast(DType.uint32) << 16).bitcast(FLOAT32).cast(dtype)
    if x.dtype is FLOAT32 and x.prefers_libm:  # the GPU has an instruction
        return None
    if x.dtype is FLOAT32:
        bits = x.bitcast(DType.uint32)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return x.differs(x).select(_QUIET_NAN, nearest).cast(DType.uint16).bitcast(dtype)
    # An integer that float32 cannot hold is infinite as a float16 however it is rounded.
    if x.dtype.bits <= 16 or (x.dtype.is_integer and dtype is DType.float16):
        return x.cast(FLOAT32).cast(dtype)
    return _odd_float32(_odd_float64(x)).cast(dtype)


def _odd_float64(x: Term) -> Term:
    """Converts with round-to-odd, whose sticky bit avoids double rounding in a later, narrower conversion."""
    if x.dtype.is_float or x.dtype.bits < 64:
        return x.cast(FLOAT64)
    sticky = (x | ((x & 0x7FF) + 0x7FF)) >> 11 << 11
    is_large = x > 1 << 53 if x.dtype.kind == "u" else (x > 1 << 53) | (x < -(1 << 53))
    return is_large.select(sticky, x).cast(FLOAT64)


def _odd_float32(x: Term) -> Term:
    nearest = x.cast(FLOAT32)
    back = nearest.cast(FLOAT64)
    towards_zero = nearest.bits - (abs(back) > abs(x)).cast(DType.int32)
    return (towards_zero | back.differs(x).cast(DType.int32)).bitcast(FLOAT32)
