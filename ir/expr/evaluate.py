"""The value of an expression of sizes and scalar arguments, on the host."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from cinnpy.ir.expr import operators, values
from cinnpy.ir.expr.dtypes import BOOL, DType
from cinnpy.ir.expr.nodes import Cast, Const, Expr, IndexOp, NonNegative, Op, Select, Sum, Var
from cinnpy.ir.expr.walk import postorder


def evaluate(root: Expr, scalars: Mapping[Var, Any]) -> Any:
    """The value of `root`, which has no loads, as a Python number."""
    if isinstance(root, Const):
        return root.value
    if isinstance(root, Var):
        return scalars[root]
    known: dict[Expr, Any] = {}
    for node in postorder([root]):
        is_leaf = isinstance(node, Const | Var)
        known[node] = evaluate(node, scalars) if is_leaf else evaluate_node(node, [known[x] for x in node.operands])
    return known[root]


def index_value(name: str, operands: list[int]) -> int:
    """The value of an `IndexOp`."""
    match name, operands:
        case "floordiv" | "div", [a, b]:
            return a // b if b else 0
        case "mod" | "rem", [a, b]:
            return a % b if b else 0
        case "min", _:
            return min(operands)
        case "max", _:
            return max(operands)
    return math.prod(operands)


def evaluate_node(node: Expr, operands: list[Any]) -> Any:
    """The value of `node`, given those of its operands."""
    match node:
        case Sum():
            return node.offset + sum(x * weight for x, weight in zip(operands, node.coefficients, strict=True))
        case IndexOp(name):
            return index_value(name, operands)
        case NonNegative():
            return operands[0] >= 0
        case Select():
            return operands[1] if operands[0] else operands[2]
        case Op("bitwise_and" | "bitwise_or" as name) if node.dtype is BOOL:  # NumPy takes 20 times as long
            return all(operands) if name == "bitwise_and" else any(operands)
        case Op(name, (first, *_)):
            return operators.compute(name, first.dtype, [_typed(x, first.dtype) for x in operands]).item()
        case Cast(value):
            typed = _typed(operands[0], value.dtype)
            return (typed.view(node.dtype.numpy) if node.bits else values.convert(typed, node.dtype)).item()
    raise TypeError(f"{type(node).__name__} has no value on the host")


def _typed(value: Any, dtype: DType) -> Any:
    if dtype.is_integer:
        low, high = dtype.limits
        value = (value - low) % (high - low + 1) + low
    return dtype.numpy.type(value)
