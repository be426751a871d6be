"""Index arithmetic in canonical form: the rules that hold whatever the variables' ranges are."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce

from cinnpy.ir.expr.dtypes import BOOL, INT64
from cinnpy.ir.expr.nodes import ONE, ZERO, Const, Expr, IndexOp, NonNegative, Sum
from cinnpy.ir.expr.order import canonical

# Sizes, and scalar arguments used in indices, are checked against this on entry, so that indices cannot overflow.
SIZE_LIMIT = 1 << 40

# Analyses rebuild the same few short-lived expressions many times, and the weak intern table does not keep them.
_memoised = lru_cache(maxsize=4096, typed=True)


def of(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else Const(operator.index(value))


def as_int(value: Expr) -> int | None:
    return int(value.value) if isinstance(value, Const) else None


def terms(value: Expr | int) -> tuple[dict[Expr, int], int]:
    """The coefficient of each atom of `value`, and its constant part."""
    if not isinstance(value, Expr):
        return {}, operator.index(value)
    if isinstance(value, Sum):
        return dict(zip(value.operands, value.coefficients, strict=True)), value.offset
    if value.dtype is not INT64:
        raise TypeError(f"index arithmetic takes int64, not {value.dtype}")
    return ({}, value.value) if isinstance(value, Const) else ({value: 1}, 0)


def from_terms(coefficients: Mapping[Expr, int], offset: int = 0) -> Expr:
    atoms = sorted((atom for atom, coefficient in coefficients.items() if coefficient), key=canonical)
    if not atoms:
        return Const(offset)
    if len(atoms) == 1 and not offset and coefficients[atoms[0]] == 1:
        return atoms[0]
    return Sum(tuple(atoms), tuple([coefficients[atom] for atom in atoms]), offset)


def combine(parts: Iterable[tuple[Expr | int, int]], offset: int = 0) -> Expr:
    """`offset` plus each part times its weight."""
    total: dict[Expr, int] = {}
    for part, weight in parts:
        coefficients, constant = terms(part)
        offset += weight * constant
        for atom, coefficient in coefficients.items():
            total[atom] = total.get(atom, 0) + weight * coefficient
    return from_terms(total, offset)


@_memoised
def add(a: Expr, b: Expr | int, weight: int = 1) -> Expr:
    return combine(((a, 1), (b, weight)))


def factors(atom: Expr) -> tuple[Expr, ...]:
    return atom.operands if isinstance(atom, IndexOp) and atom.name == "mul" else (atom,)


@_memoised
def multiply(a: Expr, b: Expr | int) -> Expr:
    (left, left_offset), (right, right_offset) = terms(a), terms(b)
    parts: list[tuple[Expr | int, int]] = [(a, right_offset), (b, left_offset)]
    for x, x_weight in left.items():
        for y, y_weight in right.items():
            parts.append((IndexOp("mul", tuple(sorted(factors(x) + factors(y), key=canonical))), x_weight * y_weight))
    return combine(parts, -left_offset * right_offset)


def product(values: Iterable[Expr]) -> Expr:
    return reduce(multiply, values, of(1))


def divide_terms(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`value` as `quotient * divisor + rest`, with the terms that `divisor` divides moved to the quotient."""
    coefficients, offset = terms(value)
    whole = {atom: weight // divisor for atom, weight in coefficients.items() if weight % divisor == 0}
    rest = {atom: weight for atom, weight in coefficients.items() if atom not in whole}
    return from_terms(whole, offset // divisor), from_terms(rest, offset % divisor)


def _cancel(value: Expr, divisor: int) -> tuple[Expr, int, int]:
    """`value` as `reduced * common + left`, where `common` is the largest factor of `divisor` and every coefficient."""
    coefficients, offset = terms(value)
    common = math.gcd(divisor, *coefficients.values())
    reduced = from_terms({atom: weight // common for atom, weight in coefficients.items()}, offset // common)
    return reduced, common, offset % common


@_memoised
def floordiv(a: Expr, b: Expr | int) -> Expr:
    b = of(b)
    if a is ZERO or b is ZERO:
        return ZERO
    if not isinstance(b, Const):
        return IndexOp("floordiv", (a, b))
    if b.value < 0:
        return floordiv(-a, -b.value)
    quotient, rest = divide_terms(a, b.value)
    if isinstance(rest, Const):
        return quotient
    rest, common, _ = _cancel(rest, b.value)
    divisor = b.value // common
    match rest:
        case IndexOp("floordiv", (inner, Const(first))) if first * divisor < SIZE_LIMIT:
            return quotient + floordiv(inner, first * divisor)
    return quotient + IndexOp("floordiv", (rest, Const(divisor)))


@_memoised
def mod(a: Expr, b: Expr | int) -> Expr:
    b = of(b)
    if a is ZERO or b is ZERO:
        return ZERO
    if not isinstance(b, Const):
        return IndexOp("mod", (a, b))
    if b.value < 0:
        return -mod(-a, -b.value)
    _, rest = divide_terms(a, b.value)
    if isinstance(rest, Const):
        return rest
    rest, common, left = _cancel(rest, b.value)
    divisor = b.value // common
    match rest:
        case IndexOp("mod", (inner, Const(first))) if first % divisor == 0:
            return mod(inner, divisor) * common + left
    return IndexOp("mod", (rest, Const(divisor))) * common + left


def ceildiv(a: Expr, b: Expr | int) -> Expr:
    return floordiv(a + b - 1, b)


def tiles(extent: Expr, size: int) -> Expr:
    """`ceildiv`, but an extent that counts tiles already is divided once by both sizes, so that it stays small."""
    coefficients, offset = terms(extent)
    match [*coefficients.items()]:
        case [(IndexOp("floordiv", (inner, Const(first))), 1)] if first * size <= 1 << 31:
            return floordiv(inner + (offset + size - 1) * first, first * size)
    return ceildiv(extent, size)


def minimum(a: Expr | int, b: Expr | int) -> Expr:
    return _extreme("min", of(a), of(b))


def maximum(a: Expr | int, b: Expr | int) -> Expr:
    return _extreme("max", of(a), of(b))


@_memoised
def _extreme(name: str, a: Expr, b: Expr) -> Expr:
    gap = as_int(a - b)
    if gap is not None:
        return a if (gap <= 0) == (name == "min") else b
    for nested, other in ((a, b), (b, a)):
        if isinstance(nested, IndexOp) and nested.name == name:
            for kept, rival in (nested.operands, nested.operands[::-1]):
                if isinstance(rival - other, Const):
                    return _extreme(name, kept, _extreme(name, rival, other))
    return IndexOp(name, tuple(sorted((a, b), key=canonical)))


@_memoised
def non_negative(value: Expr) -> Expr:
    coefficients, offset = terms(value)
    if not coefficients:
        return Const(offset >= 0, BOOL)
    return NonNegative(_cancel(value, 0)[0])


def less(a: Expr | int, b: Expr | int) -> Expr:
    return non_negative(combine(((b, 1), (a, -1)), -1))


def less_equal(a: Expr | int, b: Expr | int) -> Expr:
    return non_negative(combine(((b, 1), (a, -1))))


def build(name: str, operands: tuple[Expr, ...]) -> Expr:
    """The canonical form of `IndexOp(name, operands)`."""
    if name == "mul":
        return product(operands)
    if name in ("div", "rem") and not all(isinstance(operand, Const) for operand in operands):
        return IndexOp(name, operands) if operands[1] is not ONE else operands[0] if name == "div" else ZERO
    return _BINARY[name](*operands)


_BINARY: dict[str, Callable[..., Expr]] = {
    "floordiv": floordiv,
    "div": floordiv,
    "mod": mod,
    "rem": mod,
    "min": minimum,
    "max": maximum,
}

_PYTHON_OPERATORS: dict[str, Callable[..., Expr]] = {
    "__add__": add,
    "__radd__": add,
    "__sub__": lambda a, b: add(a, b, -1),
    "__rsub__": lambda a, b: add(of(b), a, -1),
    "__neg__": lambda a: multiply(a, -1),
    "__mul__": multiply,
    "__rmul__": multiply,
    "__floordiv__": floordiv,
    "__mod__": mod,
}
for _name, _function in _PYTHON_OPERATORS.items():
    setattr(Expr, _name, _function)
