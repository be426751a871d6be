"""The order of the operands of canonical forms.

The order depends only on the nodes' structure and on the creation order of their variables. The creation order of
other nodes depends on which interned nodes were still alive, so using it would make builds non-deterministic.
"""

from __future__ import annotations

from functools import cmp_to_key
from typing import Any

from cinnpy.ir.expr.nodes import Cast, Const, Expr, Fault, FusedIndex, IndexOp, Load, Op, SplitIndex, Sum, Var

# The names that classes had in version 1 of the stored format. Stored sums are ordered by them, so they never change.
_OLD_NAMES: dict[type, str] = {SplitIndex: "Joined", FusedIndex: "Digit"}


def stored_name(cls: type) -> str:
    return _OLD_NAMES.get(cls, cls.__name__)


def canonical(node: Expr) -> tuple[int, Any]:
    """A sort key: variables, then compound nodes, then constants."""
    if isinstance(node, Var):
        return 0, node.serial
    return 2 if isinstance(node, Const) else 1, _by_structure(node)


def _compare(a: Expr, b: Expr) -> int:
    while a is not b:
        if (ours := _head(a)) != (theirs := _head(b)):
            return -1 if ours < theirs else 1
        differing = next(((x, y) for x, y in zip(a.operands, b.operands, strict=True) if x is not y), None)
        if differing is None:  # such as loads from two buffers of one name
            return a.serial - b.serial
        a, b = differing
    return 0


_by_structure = cmp_to_key(_compare)


def _head(node: Expr) -> tuple[Any, ...]:
    """The sort key of a node, without its operands.

    The newest variable comes first, so that the terms of outer loops sort before those of inner loops.
    """
    head: tuple[Any, ...] | None = vars(node).get("head")
    if head is None:
        newest = max([var.serial for var in node.free], default=-1)
        head = vars(node)["head"] = newest, stored_name(type(node)), node.dtype.name, len(node.operands), _label(node)
    return head


def _label(node: Expr) -> object:
    match node:
        case IndexOp(name) | Op(name):
            return name
        case Sum():
            return node.coefficients, node.offset
        case Const(value):
            return repr(value) if node.dtype.is_float else value  # a NaN has no order
        case Load(buffer):
            return buffer.name
        case FusedIndex():
            return not node.is_high
        case Cast():
            return node.bits
        case Fault():
            return node.message
    return None
