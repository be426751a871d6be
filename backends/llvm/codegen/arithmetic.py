"""Emits the primitive operators and index arithmetic, for both scalars and vectors.

No instruction here can trap or give poison, whatever its operands: a `Select` computes both sides, and inactive lanes
hold anything.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from cinnpy.backends.llvm.codegen.builder import (
    I1,
    I32,
    I64,
    Builder,
    Value,
    constant,
    shaped,
    width_of,
)
from cinnpy.ir.expr import Const, IndexOp, Op
from cinnpy.ir.expr.operators import OPERATORS

_FLOAT_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "rint"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign", "fma")
}
_INTEGER_INSTRUCTIONS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
}


def emit_op(b: Builder, node: Op, operands: Sequence[Value]) -> Value:
    row, dtype = OPERATORS[node.name], node.operands[0].dtype
    assert not dtype.is_half, f"{node.name} on {dtype} was not legalized"
    if not row.is_test:
        return _float_op(b, node, operands) if dtype.is_float else _integer_op(b, node, operands)
    if dtype.is_float:
        return (b.fcmp_unordered if node.name == "not_equal" else b.fcmp_ordered)(row.symbol, *operands)
    return (b.icmp_signed if dtype.kind == "i" else b.icmp_unsigned)(row.symbol, *operands)


def call_libm(b: Builder, node: Op, operands: Sequence[Value], mask: Value | None) -> Value:
    """Calls the C library for each active lane."""
    name = f"{OPERATORS[node.name].libm}{'f' if node.dtype.bits == 32 else ''}"
    kind, width = operands[0].type, width_of(operands[0])
    # Without `nobuiltin`, LLVM would constant-fold the call, and might get different bits than the library does.
    attributes = ["nobuiltin", "nounwind", "readnone"]
    if width is None:
        return b.external(name, kind, operands, attributes)
    copies = [b.spill(operand, role) for role, operand in enumerate(operands)]
    with b.each_lane(width, mask) as lane:
        arguments = [b.read(kind.element, copy, lane) for copy in copies]
        b.write(b.external(name, kind.element, arguments, attributes), copies[0], lane)
    return b.read(kind, copies[0])


def emit_index_op(b: Builder, node: IndexOp, operands: Sequence[Value]) -> Value:
    if node.name == "mul":
        return reduce(b.mul, operands)
    return b.intrinsic(f"s{node.name}", *operands)


def _float_op(b: Builder, node: Op, operands: Sequence[Value]) -> Value:
    if node.name in _FLOAT_INSTRUCTIONS:
        return getattr(b, _FLOAT_INSTRUCTIONS[node.name])(*operands)
    if node.name in ("minimum", "maximum"):
        return _float_min_max(b, node, *operands)
    if node.name != "multiply_add":
        return b.intrinsic(_FLOAT_INTRINSICS[node.name], *operands)
    # Not llvm.fmuladd: LLVM constant-folds that as a fused operation even for a processor without FMA.
    if b.machine.has("fma") or not b.machine.is_x86:
        return b.intrinsic("fma", *operands)
    return b.fadd(b.fmul(operands[0], operands[1]), operands[2])


def _float_min_max(b: Builder, node: Op, x: Value, y: Value) -> Value:
    """Propagates NaN and orders -0 below +0. x86's min and max instructions return operand 2 on a NaN or a tie."""
    if not b.machine.is_x86:
        return b.intrinsic(node.name, x, y)
    is_max = node.name == "maximum"
    beats = ">" if is_max else "<"
    for bound, limit, other in ((node.operands[1], y, x), (node.operands[0], x, y)):
        if isinstance(bound, Const) and not math.isnan(bound.value):
            wins_ties = bound.value == 0 and (math.copysign(1, bound.value) > 0) == is_max
            return b.select(b.fcmp_ordered(beats + "=" * wins_ties, limit, other), limit, other)
    if width_of(x) is None:
        return b.intrinsic(node.name, x, y)
    # Swapping the operands changes the result only for NaNs and signed zeros, so merge both results bitwise.
    bits = shaped(I32 if node.dtype.bits == 32 else I64, x)
    one, other = (b.bitcast(b.select(b.fcmp_ordered(beats, p, q), p, q), bits) for p, q in ((x, y), (y, x)))
    merged = b.or_(b.and_(one, other), b.sext(b.fcmp_unordered("uno", x, y), bits)) if is_max else b.or_(one, other)
    return b.bitcast(merged, x.type)


def _integer_op(b: Builder, node: Op, operands: Sequence[Value]) -> Value:
    if node.name in _INTEGER_INSTRUCTIONS:
        return getattr(b, _INTEGER_INSTRUCTIONS[node.name])(*operands)
    x, y, signed = operands[0], operands[-1], node.dtype.kind == "i"
    match node.name:
        case "negative":
            return b.sub(constant(x.type, 0), x)
        case "invert":
            return b.not_(x)
        case "abs":
            return b.intrinsic("abs", x, I1(0)) if signed else x
        case "minimum" | "maximum":
            return b.intrinsic(("s" if signed else "u") + node.name[:3], x, y)
        case "right_shift" if signed:
            return b.ashr(x, b.intrinsic("umin", y, constant(y.type, node.dtype.bits - 1)))
        case "left_shift" | "right_shift":
            shifted = b.shl(x, y) if node.name == "left_shift" else b.lshr(x, y)
            return b.select(b.compare("<", y, node.dtype.bits, signed=False), shifted, constant(x.type, 0))
    raise AssertionError(f"{node.name} on {node.dtype} is not a primitive")
