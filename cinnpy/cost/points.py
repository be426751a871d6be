"""The cost of one point of a block, that is, of one iteration of its innermost loop."""

from __future__ import annotations

from collections import Counter

from cinnpy.ir.expr import Cast, Expr, Fault, Load, NonNegative, Op, Select
from cinnpy.ir.expr.dtypes import FLOAT32, DType
from cinnpy.ir.expr.expansion import instruction_count
from cinnpy.ir.expr.operators import OPERATORS, conjuncts
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import loads, postorder
from cinnpy.ir.nodes.block import Block

_HALF_COSTS = {DType.float16: 1, DType.bfloat16: 5}  # instructions to round a float32


def is_function(node: Op) -> bool:
    """Whether the operator is a maths function such as exp, which needs a polynomial or a library call."""
    return not OPERATORS[node.name].exact and node.name != "multiply_add"


def node_cost(node: Expr) -> int:
    """About how many scalar instructions one node takes. Index arithmetic is taken to be free."""
    rounding = _HALF_COSTS.get(node.dtype, 0)
    if isinstance(node, Op):
        dtype = node.operands[0].dtype
        return instruction_count(node.name, FLOAT32 if dtype.is_half else dtype) + rounding + dtype.is_half
    return max(rounding, 1) if isinstance(node, Cast) else isinstance(node, Load | Select)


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
        own = block.reducer.combiner
        steps = sum(isinstance(x, Op) for x in postorder(own.combined)) if own else 1
        count += len(block.values) if block.reducer.is_sum else steps
    return count


def is_index_test(condition: Expr) -> bool:
    """Whether it compares only indices, so that the passes can split a loop where it changes."""
    parts = conjuncts(condition) if not condition.has_load else []
    return bool(parts) and all(isinstance(part, NonNegative) for part in parts)


def is_piecewise(node: Select) -> bool:
    """Whether it picks one of two arrays by position, as a concatenation does."""
    is_cut = isinstance(node.condition, NonNegative) and not node.condition.has_load
    return is_cut and node.then.has_load and node.otherwise.has_load


def shares(block: Block) -> dict[Expr, float]:
    """The nodes that are computed in vectors, with the share of the points at which each is needed.

    Addresses and the checks of loaded indices are left out, but not the loads of those indices.
    """
    is_arg = block.reducer is not None and block.reducer.is_arg
    roots = [x for k, x in enumerate(block.values) if k or not is_arg or x.has_load]
    found = dict.fromkeys([*roots, *loads(block.indices)], 1.0)
    for node in reversed(list(postorder(roots))):
        share, operands = found.get(node, 0), node.operands
        if isinstance(node, Load):
            operands = tuple(loads(node.indices))
        elif isinstance(node, Select) and isinstance(node.otherwise, Fault):
            operands = (node.then,)
        elif isinstance(node, Select) and is_index_test(node.condition):
            share, operands = share / (1 + is_piecewise(node)), operands[1:]
        for operand in operands if share else ():
            found[operand] = min(found.get(operand, 0) + share, 1)
    return found


def vector_instructions(block: Block, shares: dict[Expr, float]) -> float:
    """The arithmetic of one point, with the update of its accumulator."""

    def is_free(node: Expr) -> bool:
        is_decided = isinstance(node, Select) and (isinstance(node.otherwise, Fault) or is_index_test(node.condition))
        return is_decided or isinstance(node, Load) or not node.free

    total = sum(share * node_cost(node) for node, share in shares.items() if not is_free(node))
    return total + (_update_instructions(block.reducer) if block.reducer else 0)


def widest_element(block: Block, shares: dict[Expr, float]) -> int:
    """The size in bytes of the widest type that the block computes in, which sets the lanes of a register."""
    indices = loads(index for node in shares if isinstance(node, Load) for index in node.indices)
    nodes = [node for node in shares if isinstance(node, Load | Op | Cast) and node.has_load and node not in indices]
    reducer = block.reducer
    results = [block.buffer.dtype] if not reducer else [reducer.dtype] if reducer.is_arg else reducer.accumulator_types
    is_copy = not block.reducer and all(isinstance(node, Load) for node in nodes)
    return max(4 if x.is_half and not is_copy else x.itemsize for x in [*results, *[node.dtype for node in nodes]])


def _update_instructions(reducer: Reducer) -> int:
    if reducer.combiner is not None:
        return max(sum(map(node_cost, postorder(reducer.combiner.combined))), 1)
    # A float's maximum has to propagate NaN and order the zeros.
    return 5 if reducer.needs_a_value and reducer.dtype.is_float else 1


def update_latency(reducer: Reducer) -> int:
    """The cycles from one update of an accumulator to the next."""
    each = 4 if reducer.is_arg or any(dtype.is_float for dtype in reducer.accumulator_types) else 1
    chain: dict[Expr, int] = dict.fromkeys(reducer.combiner.earlier, 0) if reducer.combiner else {}
    for node in postorder(reducer.combiner.combined if reducer.combiner else ()):
        if before := [chain[x] for x in node.operands if x in chain]:
            chain[node] = max(before) + node_cost(node)
    return each * max([1, *chain.values()])


def reused_values(shares: dict[Expr, float]) -> int:
    users = Counter(operand for node in shares if not isinstance(node, Load) for operand in set(node.operands))
    return sum(count > 1 and node.has_load and node in shares for node, count in users.items())
