"""Bounds on the integers that an expression of loaded values can take, from types and from the stages that it reads."""

from __future__ import annotations

from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.expr import Cast, Const, Expr, Fault, Load, Op, Select
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.walk import postorder

Limits = tuple[int, int]  # inclusive

_MAX_STAGES = 8  # how far back through elementwise stages a value is followed


def is_within(inner: Limits, outer: Limits) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def holds(dtype: DType, tree: Tree, value: Expr) -> bool:
    """Whether converting `value` to `dtype` is certain to be exact."""
    own = value.dtype
    if own.is_float:
        return dtype is own or (dtype.is_float and dtype.bits > own.bits)
    most = 1 << {DType.bfloat16: 8, DType.float16: 11, DType.float32: 24}.get(dtype, 53)
    return is_within(limits_of(tree, value), (-most, most) if dtype.is_float else dtype.limits)


def limits_of(tree: Tree, value: Expr, stages: int = _MAX_STAGES) -> Limits:
    """`value` is an integer or a bool. Wherever an operation might wrap, the limits are those of its type."""
    known: dict[Expr, Limits] = {}
    for node in postorder([value], lambda node: node.dtype.is_float):
        found = _loaded(tree, node, stages) if isinstance(node, Load) else _computed(node, known)
        known[node] = found if found and is_within(found, node.dtype.limits) else node.dtype.limits
    return known[value]


def _loaded(tree: Tree, load: Load, stages: int) -> Limits | None:
    blocks = [site.block for site in tree.writers(load.buffer)]
    is_plain = len(blocks) == 1 and blocks[0].is_elementwise and not tree.is_carried(load.buffer)
    # The budget is shared among the tensors that a stage reads, so the work stays small however they branch.
    return (
        limits_of(tree, blocks[0].values[0], (stages - 1) // max(len(blocks[0].reads), 1))
        if is_plain and stages > 0
        else None
    )


def _computed(node: Expr, known: dict[Expr, Limits]) -> Limits | None:
    match node:
        case Const(value):
            return int(value), int(value)
        case Fault():
            return 0, 0
        case Cast(source) if not node.bits:
            return known.get(source)
        case Select(_, then, otherwise):
            return min(known[then][0], known[otherwise][0]), max(known[then][1], known[otherwise][1])
        case Op(name, (a, b)) if a in known:
            return _binary(name, known[a], known[b])
    return None


def _binary(name: str, a: Limits, b: Limits) -> Limits | None:
    match name:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "subtract":
            return a[0] - b[1], a[1] - b[0]
        case "multiply":
            corners = [x * y for x in a for y in b]
            return min(corners), max(corners)
        case "minimum" | "clamp_max":
            return min(a[0], b[0]), min(a[1], b[1])
        case "maximum" | "clamp_min":
            return max(a[0], b[0]), max(a[1], b[1])
        case "bitwise_and" if max(a[0], b[0]) >= 0:
            return 0, min(x[1] for x in (a, b) if x[0] >= 0)
        case "right_shift" if b[0] == b[1] >= 0:
            return a[0] >> b[0], a[1] >> b[0]
        case "remainder" if b[0] > 0:
            return 0, b[1] - 1
    return None
