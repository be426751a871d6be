"""Expressions as CUDA C that has no undefined behaviour, so that it means what the operator table says."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cinnpy.backends.cuda.codegen.names import CNames
from cinnpy.backends.cuda.codegen.prelude import C_TYPES
from cinnpy.backends.cuda.codegen.widths import INT_LIMIT, Widths
from cinnpy.ir.expr import ONE, Buffer, Cast, Const, Expr, IndexOp, Load, NonNegative, Op, Select, Sum, Var, index
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, INT64, DType
from cinnpy.ir.expr.operators import OPERATORS, to_numpy
from cinnpy.ir.expr.walk import Rewriter, postorder

_ATOM, _UNARY, _PRODUCT, _SUM, _BITS, _COMPARISON, _AND, _OR, _CHOICE = range(9)
_LEVELS = {
    **dict.fromkeys(["*", "/", "%"], _PRODUCT),
    **dict.fromkeys(["+", "-"], _SUM),
    **dict.fromkeys(["<<", ">>", "&", "|", "^"], _BITS),
    **dict.fromkeys(["<", "<=", "==", "!="], _COMPARISON),
    "&&": _AND,
    "||": _OR,
}
_LOGIC = {"bitwise_and": "&&", "minimum": "&&", "bitwise_or": "||", "maximum": "||", "bitwise_xor": "!="}
_FLOAT_FUNCTIONS = {"abs": "fabs", "round": "rint", "multiply_add": "fma"}
_INTEGER_FUNCTIONS = {
    "abs": "magnitude",
    "minimum": "least",
    "maximum": "greatest",
    "trunc_quotient": "quotient",
    "trunc_remainder": "residue",
    "left_shift": "shift_left",
    "right_shift": "shift_right",
}
_INDEX_FUNCTIONS = {"min": "least", "max": "greatest", "floordiv": "floor_div", "mod": "floor_mod"}
_HALF_CONVERSIONS = {
    (DType.float16, FLOAT32): "half_to_float",
    (FLOAT32, DType.float16): "float_to_half",
    (FLOAT32, DType.bfloat16): "float_to_bfloat",
}
_CHUNK, _BANKS, _SWIZZLED_ROWS = 16, 128, 8  # bytes, bytes, and the rows after which the pattern repeats
# A longer expression is assigned to a temporary, which also keeps the C compiler's recursion shallow.
_MAX_INLINE_LENGTH = 100


class Code(NamedTuple):
    text: str
    level: int = _ATOM  # its precedence: a higher level binds more loosely

    def within(self, level: int) -> str:
        return self.text if self.level <= level else f"({self.text})"

    def as_operand(self) -> str:
        """The text, parenthesized if necessary to be an operand of a comparison."""
        return self.within(_SUM)


class ExpressionWriter:
    """Writes expressions as C. Common and long subexpressions become temporaries, defined through `emit`."""

    def __init__(self, names: CNames, widths: Widths, emit: Callable[[str], None]) -> None:
        self.labels: dict[Var | Buffer, str] = {}
        self._names = names
        self._widths = widths
        self._emit = emit
        self.unrolled: set[Var] = set()  # the variables that will be constants
        self._prepared = Rewriter(lambda node: _split_for_swizzle(_as_comparison(node, self.unrolled)))

    def type_of(self, node: Expr) -> str:
        return "int" if self._widths.is_narrow(node) else C_TYPES[node.dtype]

    def texts(self, *roots: Expr) -> list[str]:
        return [code.text for code in self.codes(roots)]

    def codes(self, roots: Sequence[Expr]) -> list[Code]:
        roots = [self._prepared(root) for root in roots]
        nodes = list(postorder(roots))
        uses = Counter([*roots, *[operand for node in nodes for operand in node.operands]])
        done: dict[Expr, Code] = {}
        for node in nodes:
            code = self._code(node, [done[operand] for operand in node.operands])
            is_long = len(code.text) > _MAX_INLINE_LENGTH and node not in roots
            if node.operands and (uses[node] > 1 or is_long) and not code.text.isidentifier():
                name = self._names.fresh("t")
                self._emit(f"const {self.type_of(node)} {name} = {code.text};")
                code = Code(name)
            done[node] = code
        return [done[root] for root in roots]

    def place(self, place: Load, *others: Expr) -> list[str]:
        """The element as an lvalue, and then the texts of `others`."""
        indices = _split_for_swizzle(Load(place.buffer, place.indices)).operands
        codes = self.codes([*indices, *others])
        return [self._element(place.buffer, codes).text, *[code.text for code in codes[len(indices) :]]]

    def _element(self, buffer: Buffer, indices: Sequence[Code]) -> Code:
        position = indices[0]
        if buffer.swizzle:
            swizzled = _call("swizzle<{}, {}>".format(*swizzle_of(buffer)), indices[1])
            position = swizzled if position.text == "0" else _binary(position, "+", swizzled)
        return Code(self.labels[buffer] if is_scalar(buffer) else f"{self.labels[buffer]}[{position.text}]")

    def _code(self, node: Expr, operands: list[Code]) -> Code:
        match node:
            case Var():
                return Code(self.labels[node])
            case Const():
                return _literal(node)
            case Load(buffer):
                value = self._element(buffer, operands)
                value = _binary(value, "!=", Code("0")) if buffer.dtype is BOOL else value
                return value if node.mask is None else _choice(operands[-1], value, _literal(Const(0, buffer.dtype)))
            case Select():
                return _choice(*operands)
            case Sum() | IndexOp():
                c_type = self.type_of(node)
                if c_type != "int":
                    operands = list(map(self._widened, node.operands, operands))
                return _sum(node, operands) if isinstance(node, Sum) else _index_op(node, operands, c_type)
            case Cast(value):
                return _converted(node, self._widened(value, operands[0]) if node.bits else operands[0])
            case Op(name) if OPERATORS[name].is_test:
                return _binary(operands[0], OPERATORS[name].symbol or "", operands[1])
            case Op(name) if node.dtype is BOOL:
                return _unary("!", operands[0]) if name == "invert" else _binary(operands[0], _LOGIC[name], operands[1])
            case Op() if node.dtype.is_float:
                return _float_op(node, operands)
            case Op():
                return _integer_op(node, list(map(self._widened, node.operands, operands)))
        raise TypeError(f"{type(node).__name__} should have been lowered")

    def _widened(self, node: Expr, code: Code) -> Code:
        if not self._widths.is_narrow(node):
            return code
        return Code(f"{code.text}ll", code.level) if isinstance(node, Const) else _cast("i64", code)


def is_scalar(buffer: Buffer) -> bool:
    return buffer.memory == "local" and buffer.size is ONE


def swizzle_of(buffer: Buffer) -> tuple[int, int]:
    """The `shift` and `mask` with which the element at `x` is stored at `x ^ (x >> shift & mask)`."""
    chunk, row = _CHUNK // buffer.dtype.itemsize, buffer.swizzle * buffer.dtype.itemsize
    return (max(row, _BANKS) // _CHUNK).bit_length() - 1, (min(row, _BANKS) // _CHUNK - 1) * chunk


def _split_for_swizzle(node: Expr) -> Expr:
    """Whole periods of the pattern become an index of their own, so that they can be an instruction's offset."""
    if not (isinstance(node, Load) and node.buffer.swizzle and len(node.indices) == 1):
        return node
    period = _SWIZZLED_ROWS * node.buffer.swizzle
    periods, rest = index.divide_terms(node.indices[0], period)
    return Load(node.buffer, (periods * period, rest), node.mask)


def _as_comparison(node: Expr, unrolled: set[Var]) -> Expr:
    """Turns `n - i - 1 >= 0` into `i < n`."""
    if not isinstance(node, NonNegative):
        return node
    coefficients, offset = index.terms(node.value)
    known = index.from_terms({atom: -weight for atom, weight in coefficients.items() if atom.free <= unrolled})
    if known.free and not node.free <= unrolled:  # the copies then compare one register with constants
        return Op("less", (known, node.value + known + 1), BOOL)
    small = index.from_terms({atom: -weight for atom, weight in coefficients.items() if weight < 0})
    large = index.from_terms({atom: weight for atom, weight in coefficients.items() if weight > 0})
    if isinstance(large, Const):
        return Op("less", (small, Const(offset + 1)), BOOL)
    if offset < 0:
        return Op("less", (small + (-offset - 1), large), BOOL)
    return Op("less_equal", (small, large + offset), BOOL)


def _unary(symbol: str, operand: Code) -> Code:
    return Code(symbol + operand.within(_ATOM), _UNARY)


def _cast(c_type: str, operand: Code) -> Code:
    return Code(f"({c_type}){operand.within(_UNARY)}", _UNARY)


def _call(function: str, *operands: Code) -> Code:
    return Code(f"{function}({', '.join(operand.text for operand in operands)})")


def _binary(left: Code, symbol: str, right: Code) -> Code:
    level = _LEVELS[symbol]
    # Always parenthesize bitwise operators: their precedence is obscure, and in C some rank below comparisons.
    loosest = {_BITS: (_UNARY, _UNARY), _COMPARISON: (_SUM, _SUM), _OR: (_COMPARISON, _COMPARISON)}
    left_level, right_level = loosest.get(level, (level, level - 1))
    return Code(f"{left.within(left_level)} {symbol} {right.within(right_level)}", level)


def _choice(condition: Code, then: Code, otherwise: Code) -> Code:
    return Code(f"{condition.within(_OR)} ? {then.within(_OR)} : {otherwise.within(_OR)}", _CHOICE)


def _literal(node: Const) -> Code:
    dtype, value = node.dtype, node.value
    if dtype is BOOL:
        return Code(str(value).lower())
    if dtype.is_half or (dtype.is_float and not math.isfinite(value)):
        bits = int(np.asarray(to_numpy(node)).view(f"u{dtype.itemsize}"))
        suffix = {16: "", 32: "u", 64: "ull"}[dtype.bits]
        written = Code(f"{bits:#x}{suffix} /* {value} */")
        return _cast(C_TYPES[dtype], written) if dtype.is_half else _call(f"bit_cast<{C_TYPES[dtype]}>", written)
    if dtype.is_float:
        text = f"{np.float32(value)!s}f" if dtype is FLOAT32 else repr(value)
    elif dtype.bits >= 32 and value < 0 and value == dtype.limits[0]:
        return Code(f"({value + 1} - 1)")  # the positive literal would have a wider type, or fit no type
    elif dtype.kind == "u" and dtype.bits >= 32:
        text = f"{value:{'#x' if value > 0xFFF else ''}}{'u' if dtype.bits == 32 else 'ull'}"
    else:
        text = f"{value}{'ll' * (dtype is INT64 and abs(value) >= INT_LIMIT)}"
    return Code(text, _UNARY if text.startswith("-") else _ATOM)


def _sum(node: Sum, operands: list[Code]) -> Code:
    terms = sorted(zip(operands, node.coefficients, strict=True), key=lambda term: (term[1] < 0, -abs(term[1])))
    parts = [(code if abs(n) == 1 else _binary(code, "*", Code(str(abs(n)))), n < 0) for code, n in terms]
    if node.offset:
        parts.insert(0 if terms[0][1] < 0 < node.offset else len(parts), (Code(str(abs(node.offset))), node.offset < 0))
    total, is_negative = parts[0]
    total = _unary("-", total) if is_negative else total
    for part, is_negative in parts[1:]:
        total = _binary(total, "-" if is_negative else "+", part)
    return total


def _index_op(node: IndexOp, operands: list[Code], c_type: str) -> Code:
    match node:
        case IndexOp("mul"):
            product = operands[0]
            for factor in operands[1:]:
                product = _binary(product, "*", factor)
            return product
        case IndexOp("floordiv" | "div", (_, Const(divisor))) if divisor > 0 and divisor.bit_count() == 1:
            return _binary(operands[0], ">>", Code(str(divisor.bit_length() - 1)))
        case IndexOp("mod" | "rem", (_, Const(divisor))) if divisor > 0 and divisor.bit_count() == 1:
            return _binary(operands[0], "&", Code(str(divisor - 1)))
        case IndexOp("div" | "rem" as name, (_, divisor)) if isinstance(divisor, Const):
            return _binary(operands[0], "/" if name == "div" else "%", operands[1])
        case IndexOp("div" | "rem" as name):
            # Unsigned division is cheaper.
            dividend, by = (_cast("u32" if c_type == "int" else "u64", operand) for operand in operands)
            return _cast(c_type, _binary(dividend, "/" if name == "div" else "%", by))
    return _call(f"{_INDEX_FUNCTIONS[node.name]}<{c_type}>", *operands)


def _converted(node: Cast, operand: Code) -> Code:
    source, dtype, c_type = node.value.dtype, node.dtype, C_TYPES[node.dtype]
    if dtype is BOOL:
        return _binary(operand, "!=", Code("0"))
    if node.bits:
        is_arithmetic = any(side.is_float and not side.is_half for side in (source, dtype))
        return _call(f"bit_cast<{c_type}>", operand) if is_arithmetic else _cast(c_type, operand)
    if source.is_half or dtype.is_half:
        return _call(_HALF_CONVERSIONS[source, dtype], operand)  # the others are expanded
    if source.is_float and dtype.is_integer:
        return _call(f"saturate<{c_type}>", operand, *[_literal(Const(limit, dtype)) for limit in dtype.limits])
    return _cast(c_type, operand)


def _float_op(node: Op, operands: list[Code]) -> Code:
    row = OPERATORS[node.name]
    if row.symbol in ("+", "-", "*", "/"):
        return _unary("-", operands[0]) if row.arity == 1 else _binary(operands[0], row.symbol, operands[1])
    function = row.libm or _FLOAT_FUNCTIONS.get(node.name, node.name)
    return _call(function + "f" * (node.dtype is FLOAT32), *operands)


def _integer_op(node: Op, operands: list[Code]) -> Code:
    name, dtype, c_type = node.name, node.dtype, C_TYPES[node.dtype]
    unsigned, symbol = "u64" if dtype.bits == 64 else "u32", OPERATORS[name].symbol or ""

    def narrowed(code: Code) -> Code:
        return _cast(c_type, code) if dtype.bits < 32 else code

    def wrapping(first: Code, second: Code) -> Code:
        """Computes in an unsigned type: signed overflow is undefined, and narrow types are promoted to signed int."""
        if c_type == unsigned:
            return _binary(first, symbol, second)
        return _cast(c_type, _binary(_cast(unsigned, first), symbol, second))

    match name, node.operands[-1]:
        case "add" | "subtract" | "multiply", _:
            return wrapping(*operands)
        case "negative", _:
            return wrapping(Code("0"), operands[0])
        case "bitwise_and" | "bitwise_or" | "bitwise_xor", _:
            return _binary(operands[0], symbol, operands[1])
        case "invert", _:
            return narrowed(_unary("~", operands[0]))
        case "abs", _ if dtype.kind == "u":
            return operands[0]
        case "left_shift", Const(count) if 0 <= count < dtype.bits:
            return wrapping(operands[0], Code(str(count)))
        case "right_shift", Const(count) if 0 <= count < dtype.bits:
            return _binary(operands[0], ">>", Code(str(count)))
        case "trunc_quotient" | "trunc_remainder", Const(divisor) if divisor > 0:
            return _binary(operands[0], "/" if name == "trunc_quotient" else "%", operands[1])
    return _call(f"{_INTEGER_FUNCTIONS[name]}<{c_type}>", *operands)
