"""The flat offset of a buffer access, and its stride with respect to a variable."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from cinnpy.ir.expr import TRUE, ZERO, Const, Expr, Load, Select, Var, index
from cinnpy.ir.expr.operators import all_of, negate


def row_major(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    position: Expr = ZERO
    for value, extent in zip(indices, shape, strict=True):
        position = position * extent + value
    return position


def flat_position(load: Load) -> Expr:
    """The offset of the element from the start of its buffer, in elements."""
    strides = load.buffer.steps
    if strides:
        return sum((value * stride for value, stride in zip(load.indices, strides, strict=True)), ZERO)
    return row_major(load.indices, load.buffer.shape)


def stride(value: Expr, var: Var) -> Expr | None:
    """The coefficient of `var`, if `value` is linear in it. It may depend on other variables."""
    parts = []
    for atom, weight in index.terms(value)[0].items():
        if var in atom.free:
            factors = index.factors(atom)
            if [factor for factor in factors if var in factor.free] != [var]:
                return None
            parts.append((index.product(factor for factor in factors if factor is not var), weight))
    return index.combine(parts)


def constant_stride(value: Expr, var: Var) -> int | None:
    step = stride(value, var)
    return None if step is None else index.as_int(step)


def copied(value: Expr) -> tuple[Load, Expr] | None:
    """The load and the condition, if `value` is that element where the condition holds and zero bits elsewhere."""
    conditions = []
    while isinstance(value, Select):
        zero = Const(0, value.dtype)
        if zero not in (value.then, value.otherwise):
            return None
        conditions.append(value.condition if value.otherwise is zero else negate(value.condition))
        value = value.then if value.otherwise is zero else value.otherwise
    if not isinstance(value, Load):
        return None
    return value, all_of([*conditions, value.mask or TRUE])


def windows(offsets: Iterable[int], length: int) -> list[int]:
    """The starts of the fewest contiguous loads of `length` elements that cover `offsets`."""
    starts: list[int] = []
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + length:
            starts.append(offset)
    return starts


def transposed_side(columns: int, itemsize: int) -> int:
    """How many of a tile's adjacent columns are transposed together: a power of two, of at most 128 bits."""
    return min(1 << columns.bit_length() - 1, 16 // itemsize)
