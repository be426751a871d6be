"""Integers whose order is that of a sort: NaN last, and -0.0 equal to 0.0."""

from __future__ import annotations

from cinnpy.ir.expr import operators
from cinnpy.ir.expr.dtypes import FLOAT32, FLOAT64, INT64, DType
from cinnpy.language.functions import minimum
from cinnpy.language.value import Value, cast, where

_INFINITY_BITS = {32: 0x7F80_0000, 64: 0x7FF0_0000_0000_0000}


def key_of(x: Value) -> Value:
    """An int32, or an int64 for a type of 64 bits. Equal values have one key, and so have all NaNs."""
    dtype = DType[x.dtype]
    if not dtype.is_float:
        key = cast(x, _key_type(dtype))
        return key ^ _key_type(dtype).limits[0] if _overflows_key(dtype) else key
    magnitude, is_negative = _parts(x)
    return where(is_negative, -magnitude, magnitude)


def reversible_key(x: Value, position: Value) -> Value:
    """A key that `value_of` turns back into `x`, and which puts zeros in the order of their positions.

    All NaNs share one key. Moving the other numbers outwards into the room that this leaves opens a gap in the middle,
    where a zero keeps its position and its sign. So a stable sort of floats needs no indices.
    """
    if not DType[x.dtype].is_float:
        return key_of(x)
    magnitude, is_negative = _parts(x)
    gap = room_for_zeros(DType[magnitude.dtype])
    zero = cast(position, magnitude.dtype) * 2 - gap + cast(is_negative, magnitude.dtype)
    is_zero: Value = magnitude == 0
    return where(is_zero, zero, where(is_negative, -gap - magnitude, gap + magnitude))


def value_of(key: Value, dtype: DType) -> Value:
    """The value of type `dtype` that has this `reversible_key`."""
    own = DType[key.dtype]
    if not dtype.is_float:
        return cast(key ^ own.limits[0] if _overflows_key(dtype) else key, dtype)
    gap, sign = room_for_zeros(own), own.limits[0]
    bits = where(key > gap, key - gap, where(key < -gap, (-gap - key) | sign, key << own.bits - 1))
    # The key of NaN gives a signalling one, which arithmetic on it would report.
    quiet = where(key == own.limits[1], _INFINITY_BITS[own.bits] | (gap + 2) // 2, bits)
    return cast(Value(operators.bitcast(quiet.node, FLOAT64 if own is INT64 else FLOAT32)), dtype)


def room_for_zeros(dtype: DType) -> int:
    """How many positions `reversible_key` can tell apart, for values or keys of this width."""
    key = _key_type(dtype)
    return key.limits[1] - _INFINITY_BITS[key.bits] - 1


def packed(key: Value, position: Value) -> Value:
    """An int64 that orders by an int32 key, and then by a position below 2**32."""
    return cast(key, INT64) << 32 | position


def position_in(packed_key: Value) -> Value:
    return cast(cast(packed_key, "uint32"), INT64)


def _key_type(dtype: DType) -> DType:
    return INT64 if dtype.bits == 64 else DType.int32


def _overflows_key(dtype: DType) -> bool:
    return dtype.limits[1] > _key_type(dtype).limits[1]


def _parts(x: Value) -> tuple[Value, Value]:
    """The bits of `abs(x)`, and whether its sign is set. Every NaN is positive, and just above infinity."""
    key = _key_type(DType[x.dtype])
    bits = Value(operators.bitcast(cast(x, FLOAT64 if key is INT64 else FLOAT32).node, key))
    infinity = _INFINITY_BITS[key.bits]
    return minimum(bits & key.limits[1], infinity + 1), bits <= key.limits[0] + infinity
