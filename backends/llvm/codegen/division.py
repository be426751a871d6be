"""Integer division. It never traps: dividing by 0 gives a quotient and a remainder of 0."""

from __future__ import annotations

from llvmlite import ir

from cinnpy.backends.llvm.codegen.builder import (
    F32,
    F64,
    I1,
    I32,
    Builder,
    Value,
    constant,
    element_of,
    shaped,
    width_of,
)
from cinnpy.ir.expr import Const, Expr, IndexOp, Op
from cinnpy.ir.expr.dtypes import DType

_QUOTIENTS = ("div", "floordiv", "trunc_quotient")
_REMAINDERS = ("rem", "mod", "trunc_remainder")


def is_division(node: Expr) -> bool:
    return isinstance(node, IndexOp | Op) and node.name in _QUOTIENTS + _REMAINDERS


def emit_division(b: Builder, node: IndexOp | Op, x: Value, y: Value, is_invariant: bool) -> Value:
    """`y` is a scalar if it is the same in all lanes. `is_invariant` says that it is the same in all iterations too."""
    divisor, signed = node.operands[1], node.dtype.kind == "i" and node.name not in ("div", "rem")
    known = divisor.value if isinstance(divisor, Const) else None
    floors = node.name in ("floordiv", "mod")
    if known is not None and known > 0 and floors:
        quotient, rest = _floor_by_constant(b, x, known)
    else:
        if known not in (None, 0, -1):
            y = b.splat(y, width_of(x))
            quotient, rest = (b.sdiv(x, y), b.srem(x, y)) if signed else (b.udiv(x, y), b.urem(x, y))
        elif width_of(y) is None and (is_invariant or width_of(x) is not None):
            is_narrow = signed and y.type.width <= 32
            quotient, rest = _by_magic_number(b, x, y) if is_narrow else _by_reciprocal(b, x, y, signed)
        else:
            quotient, rest = _directly(b, node.dtype, x, y, signed)
        if floors:
            y = b.splat(y, width_of(x))
            rounded_up = b.and_(b.compare("!=", rest, 0), b.compare("<", b.xor(rest, y), 0))
            quotient, rest = b.sub(quotient, b.zext(rounded_up, x.type)), b.select(rounded_up, b.add(rest, y), rest)
    return quotient if node.name in _QUOTIENTS else rest


def _floor_by_constant(b: Builder, x: Value, divisor: int) -> tuple[Value, Value]:
    if divisor.bit_count() == 1:
        return b.ashr(x, constant(x.type, divisor.bit_length() - 1)), b.and_(x, constant(x.type, divisor - 1))
    sign, y = b.ashr(x, constant(x.type, 63)), constant(x.type, divisor)
    quotient = b.xor(b.udiv(b.xor(x, sign), y), sign)
    return quotient, b.sub(x, b.mul(quotient, y))


def _by_magic_number(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """Granlund and Montgomery's method, which is exact as `|x|` has a bit to spare. LLVM hoists the work on `y`."""
    width, bits, wide = width_of(x), y.type.width, ir.IntType(2 * y.type.width)
    step = b.zext(b.intrinsic("umax", b.intrinsic("abs", y, I1(0)), constant(y.type, 1)), wide)
    below, is_usable = b.sub(step, constant(wide, 1)), b.sext(b.compare("!=", y, 0), y.type)
    shift = b.sub(constant(wide, 3 * bits - 1), b.intrinsic("ctlz", below, I1(0)))
    magic = b.and_(b.trunc(b.udiv(b.add(b.shl(constant(wide, 1), shift), below), step), y.type), is_usable)
    product = b.mul(*[b.resize(each, wide) for each in (b.intrinsic("abs", x, I1(0)), b.splat(magic, width))])
    size, y = b.resize(b.lshr(product, b.splat(shift, width)), y.type), b.splat(y, width)
    sign = b.ashr(b.xor(x, y), constant(x.type, bits - 1))
    quotient = b.sub(b.xor(size, sign), sign)
    return quotient, b.and_(b.sub(x, b.mul(quotient, y)), b.splat(is_usable, width))


def _by_reciprocal(b: Builder, x: Value, y: Value, signed: bool) -> tuple[Value, Value]:
    """Multiplies by `(2 ** bits - 1) // |y|`, which LLVM hoists out of loops. The high half is at most 1 too small."""
    width, bits = width_of(x), y.type.width
    size, step = (b.intrinsic("abs", each, I1(0)) if signed else each for each in (x, y))
    step = b.intrinsic("umax", step, constant(y.type, 1))
    reciprocal = b.udiv(constant(y.type, -1), step)
    # No square is 5 modulo 8, which LLVM does not know, whatever it knows of `y`. So this changes nothing, but it stops
    # LLVM from redoing the division in 128 bits, by a library call that may be missing.
    square = b.and_(b.mul(reciprocal, reciprocal), constant(y.type, 7))
    reciprocal = b.xor(reciprocal, b.zext(b.compare("==", square, 5), y.type))
    reciprocal, step = b.splat(reciprocal, width), b.splat(step, width)
    size = b.and_(size, b.splat(b.sext(b.compare("!=", y, 0), y.type), width))
    product = b.mul(*[b.resize(each, ir.IntType(2 * bits)) for each in (size, reciprocal)])
    quotient = b.resize(b.lshr(product, constant(product.type, bits)), y.type)
    rest = b.sub(size, b.mul(quotient, step))
    is_short = b.icmp_unsigned(">=", rest, step)
    quotient, rest = b.add(quotient, b.zext(is_short, x.type)), b.intrinsic("umin", rest, b.sub(rest, step))
    if not signed:
        return quotient, rest
    signs = (b.ashr(each, constant(x.type, bits - 1)) for each in (b.xor(x, b.splat(y, width)), x))
    quotient, rest = (b.sub(b.xor(each, sign), sign) for each, sign in zip((quotient, rest), signs, strict=True))
    return quotient, rest


def _directly(b: Builder, dtype: DType, x: Value, y: Value, signed: bool) -> tuple[Value, Value]:
    # Divisors 0 and -1 can trap. For both, the quotient equals x * y and the remainder is 0.
    special = b.compare("<", b.add(y, constant(y.type, int(signed))), 1 + signed, signed=False)
    safe = b.select(special, constant(y.type, 1), y)
    if width_of(x) is not None and dtype.bits <= 32:
        # There is no vector integer division, but dividing floats twice as wide gives the exact integer part.
        real = shaped(F64 if dtype.bits == 32 else F32, x)
        to_real = b.sitofp if signed else b.uitofp
        to_integer = b.fptoui if dtype is DType.uint32 else b.fptosi
        whole = to_integer(b.fdiv(to_real(x, real), to_real(safe, real)), shaped(I32, x))
        quotient = b.resize(whole, element_of(x.type))
    else:
        quotient = b.sdiv(x, safe) if signed else b.udiv(x, safe)
    rest = b.select(special, constant(x.type, 0), b.sub(x, b.mul(quotient, safe)))
    return b.select(special, b.mul(x, y), quotient), rest
