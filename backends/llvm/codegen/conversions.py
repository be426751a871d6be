"""Casts between element types, on scalars and vectors alike."""

from __future__ import annotations

from cinnpy.backends.llvm.codegen.builder import (
    F16,
    F32,
    I16,
    I32,
    I64,
    Builder,
    Type,
    Value,
    constant,
    mangled,
    memory_type,
    register_type,
    shaped,
    width_of,
)
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, DType

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def to_memory(b: Builder, value: Value, dtype: DType) -> Value:
    return b.resize(value, memory_type(dtype)) if dtype is BOOL else value


def from_memory(b: Builder, value: Value, dtype: DType) -> Value:
    return b.compare("!=", value, 0) if dtype is BOOL else value


def reinterpret(b: Builder, value: Value, source: DType, dtype: DType) -> Value:
    return from_memory(b, b.bitcast(to_memory(b, value, source), shaped(memory_type(dtype), value)), dtype)


def convert(b: Builder, value: Value, source: DType, dtype: DType) -> Value:
    kind = shaped(register_type(dtype), value)
    if source.is_half or dtype.is_half:
        assert FLOAT32 in (source, dtype), f"the cast of {source} to {dtype} was not legalized"
        return _widen_half(b, value, source) if source.is_half else _narrow_to_half(b, value, dtype)
    if not source.is_float:
        if dtype.is_float:
            return _integer_to_float(b, value, source, kind)
        return b.compare("!=", value, 0) if dtype is BOOL else b.resize(value, register_type(dtype), source.kind == "i")
    if dtype.is_float:
        return b.fpext(value, kind) if dtype.bits > source.bits else b.fptrunc(value, kind)
    if dtype is BOOL:
        return b.fcmp_unordered("!=", value, constant(value.type, 0))
    if b.machine.is_x86:
        return _saturate(b, value, dtype)
    name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{mangled(kind)}.{mangled(value.type)}"
    return b.external(name, kind, [value])


def _integer_to_float(b: Builder, value: Value, source: DType, kind: Type) -> Value:
    to_float = b.sitofp if source.kind == "i" else b.uitofp
    if source.bits < 64 or width_of(value) is None or not b.machine.is_x86 or b.machine.has("avx512dq"):
        return to_float(value, kind)
    # Before AVX-512 only 32-bit integers are converted a vector at a time. Most of the wider ones are small indices.
    low = -(1 << 31) if source.kind == "i" else 0
    small = b.compare("<", b.sub(value, constant(value.type, low)), (1 << 31) - low, signed=False)
    return b.choose(b.all(small), lambda: b.sitofp(b.resize(value, I32), kind), lambda: to_float(value, kind), True)


def _saturate(b: Builder, value: Value, dtype: DType) -> Value:
    """A saturating float-to-integer cast. LLVM scalarizes its own on x86."""
    low, high = dtype.limits
    wide = shaped(I64 if dtype.bits == 64 else I32, value)
    clamped = b.select(b.compare(">", value, low), value, constant(value.type, low))  # also for a NaN
    if dtype.bits < 32:
        whole = b.fptosi(b.select(b.compare("<", clamped, high), clamped, constant(value.type, high)), wide)
    else:
        # `high` may not be representable in this float type, but `high + 1` is.
        inside = b.fptosi(clamped, wide) if low else b.fptoui(clamped, wide)
        whole = b.select(b.compare(">=", value, high + 1), constant(wide, high), inside)
    if low:
        whole = b.select(b.fcmp_ordered("ord", value, value), whole, constant(wide, 0))
    return b.resize(whole, register_type(dtype))


def _has_float16_conversion(b: Builder) -> bool:
    return b.machine.has("f16c") or not b.machine.is_x86


def _widen_half(b: Builder, value: Value, source: DType) -> Value:
    real, bits = shaped(F32, value), b.resize(value, I32)
    word = bits.type
    if source is DType.bfloat16:
        return b.bitcast(b.shl(bits, constant(word, 16)), real)
    if _has_float16_conversion(b):
        # The fence keeps LLVM from moving later operations back to float16, which it does by converting twice.
        return b.intrinsic("arithmetic.fence", b.fpext(b.bitcast(value, shaped(F16, value)), real))
    magnitude = b.and_(bits, constant(word, 0x7FFF))
    rebias = b.select(b.compare("<", magnitude, 0x7C00), constant(word, _REBIAS), constant(word, 2 * _REBIAS))
    normal = b.add(b.shl(magnitude, constant(word, 13)), rebias)
    subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, real), constant(real, 2.0**-24)), word)
    sign = b.shl(b.xor(bits, magnitude), constant(word, 16))
    return b.bitcast(b.or_(b.select(b.compare("<", magnitude, 0x400), subnormal, normal), sign), real)


def _narrow_to_half(b: Builder, value: Value, dtype: DType) -> Value:
    if dtype is DType.float16 and _has_float16_conversion(b):
        return b.bitcast(b.fptrunc(value, shaped(F16, value)), shaped(I16, value))
    word = shaped(I32, value)
    bits, is_nan = b.bitcast(value, word), b.fcmp_unordered("uno", value, value)
    if dtype is DType.bfloat16:
        return b.resize(b.select(is_nan, constant(word, 0x7FC0), _round_off(b, bits, 16)), I16)
    magnitude = b.and_(bits, constant(word, 0x7FFFFFFF))
    normal = b.intrinsic("umin", _round_off(b, b.sub(magnitude, constant(word, _REBIAS)), 13), constant(word, 0x7C00))
    # The ULP of 0.5 in float32 equals that of a subnormal float16, so the addition does the rounding.
    shifted = b.bitcast(b.fadd(b.bitcast(magnitude, value.type), constant(value.type, 0.5)), word)
    subnormal = b.sub(shifted, constant(word, 0x3F000000))
    result = b.select(b.compare("<", magnitude, _REBIAS + (1 << 23)), subnormal, normal)
    sign = b.lshr(b.xor(bits, magnitude), constant(word, 16))
    return b.resize(b.or_(b.select(is_nan, constant(word, 0x7E00), result), sign), I16)


def _round_off(b: Builder, bits: Value, count: int) -> Value:
    """Drops the low `count` bits, rounding to even."""
    shift = constant(bits.type, count)
    odd = b.and_(b.lshr(bits, shift), constant(bits.type, 1))
    return b.lshr(b.add(b.add(bits, odd), constant(bits.type, (1 << count - 1) - 1)), shift)
