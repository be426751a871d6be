"""The cost of one point of a block, that is, of one iteration of its innermost loop."""

from __future__ import annotations

from cinnpy.ir.expr import Cast, Expr, Load, Op, Select
from cinnpy.ir.expr.operators import OPERATORS
from cinnpy.ir.expr.walk import postorder
from cinnpy.ir.nodes.block import Block

# In instructions.
_FUNCTION_COST, _DIVISION_COST = 16, 4
_DIVISIONS = ("divide", "sqrt", "rsqrt", "reciprocal", "floor_divide", "remainder")


def is_function(node: Op) -> bool:
    """Whether the operator is a maths function such as exp, which needs a polynomial or a library call."""
    return not OPERATORS[node.name].exact and node.name != "multiply_add"


def node_cost(node: Expr) -> int:
    """About how many scalar instructions one node takes. Index arithmetic is taken to be free."""
    if isinstance(node, Op):
        return _DIVISION_COST if node.name in _DIVISIONS else _FUNCTION_COST if is_function(node) else 1
    return isinstance(node, Load | Select | Cast)


def _nodes(block: Block) -> list[Expr]:
    return [] if block.is_call else list(postorder(block.values))


def arithmetic_cost(block: Block) -> int:
    """Instructions per point, not counting loads and the store."""
    return sum(node_cost(node) for node in _nodes(block) if not isinstance(node, Load))


def point_cost(block: Block) -> int:
    """Instructions per point: the loads, the arithmetic, and the store or update."""
    return 1 + sum(map(node_cost, _nodes(block)))


def flops_per_point(block: Block) -> int:
    """Floating-point operations as they are written: a multiply-add is two, and a function such as exp is one."""
    operations = [x for x in _nodes(block) if isinstance(x, Op) and x.operands[0].dtype.is_float]
    count = sum(1 + (x.name in ("fma", "multiply_add")) for x in operations)
    if block.reducer is not None and block.reducer.dtype.is_float:
        count += len(block.values) if block.reducer.is_sum else 1
    return count
