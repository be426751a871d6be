"""Builds the user's arithmetic from the operator table, with constant folding where that is bit-exact."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from cinnpy.ir.expr import index, values
from cinnpy.ir.expr.dtypes import BOOL, DType
from cinnpy.ir.expr.nodes import FALSE, TRUE, Cast, Const, Expr, NonNegative, Number, Op, Select
from cinnpy.ir.expr.operator_table import OPERATORS as OPERATORS
from cinnpy.ir.expr.operator_table import Operator as Operator


def compute(name: str, dtype: DType, operands: Iterable[Any]) -> Any:
    """The operator's value on NumPy arrays or scalars of `dtype`."""
    row = OPERATORS[name]
    with np.errstate(all="ignore"):
        if not dtype.is_half:
            return row.reference(*operands)
        result = row.reference(*[operand.astype(np.float32) for operand in operands])
        return result if row.is_test else result.astype(dtype.numpy)


def constant(value: Number, dtype: DType) -> Const:
    """`value` converted to `dtype`, as a cast would."""
    return _from_numpy(values.convert(values.of_number(value, dtype), dtype), dtype)


def to_numpy(node: Const) -> Any:
    return node.dtype.numpy.type(node.value)


def _from_numpy(value: Any, dtype: DType) -> Const:
    return Const(float(value) if dtype.is_float else int(value), dtype)


def apply(name: str, *operands: Expr) -> Expr:
    """The operator on operands of one type, folded where that cannot change a bit of the result."""
    row, dtype = OPERATORS[name], operands[0].dtype
    if len(operands) != row.arity or dtype.kind not in row.kinds or any(x.dtype is not dtype for x in operands):
        raise TypeError(f"{name} does not take {', '.join(str(operand.dtype) for operand in operands)}")
    result = BOOL if row.is_test else dtype
    constants = [to_numpy(operand) for operand in operands if isinstance(operand, Const)]
    if row.exact and len(constants) == len(operands):
        return _from_numpy(compute(name, dtype, constants), result)
    if dtype is BOOL and (folded := _fold_logic(name, operands)) is not None:
        return folded
    return Op(name, operands, result)


def _fold_logic(name: str, operands: tuple[Expr, ...]) -> Expr | None:
    match name, operands:
        case "invert", (NonNegative(value),):
            return index.non_negative(-value - 1)
        case "invert", (Op("invert", (value,)),):
            return value
        case "bitwise_and" | "bitwise_or", (a, b):
            neutral = TRUE if name == "bitwise_and" else FALSE
            for kept, other in ((a, b), (b, a)):
                if other is neutral or other is kept or (isinstance(kept, Const) and kept is not neutral):
                    return kept if other is kept or not other.has_fault else None
    return None


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const):
        return _from_numpy(values.convert(to_numpy(value), dtype), dtype)
    return Cast(value, dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    if isinstance(value, Cast) and value.bits:
        value = value.value
    if isinstance(value, Const):
        viewed = _from_numpy(np.asarray(to_numpy(value)).view(dtype.numpy)[()], dtype)
        if viewed.value == viewed.value:  # not NaN: a Const may lose a NaN's payload
            return viewed
    return value if value.dtype is dtype else Cast(value, dtype, bits=True)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return then if then is otherwise and not condition.has_fault else Select(condition, then, otherwise)


def negate(condition: Expr) -> Expr:
    return apply("invert", condition)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _chain("bitwise_and", TRUE, conditions)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return _chain("bitwise_or", FALSE, conditions)


def _chain(name: str, result: Expr, conditions: Iterable[Expr]) -> Expr:
    for condition in dict.fromkeys(conditions):
        result = apply(name, result, condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that all hold exactly when `condition` does."""
    found: dict[Expr, None] = {}
    seen, pending = {condition}, [condition]
    while pending:
        match pending.pop():
            case Op("bitwise_and", operands):
                parts = list(operands)
            case Op("invert", (Op("bitwise_or", operands),)):
                parts = [negate(operand) for operand in operands]
            case other:
                found[other] = None
                continue
        pending += [part for part in reversed(parts) if part not in seen]
        seen.update(parts)
    return [part for part in found if part is not TRUE]


def in_range(value: Expr, extent: Expr) -> Expr:
    return all_of([index.non_negative(value), index.less(value, extent)])
