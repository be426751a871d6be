"""Converts the user's wrapping integer arithmetic to index arithmetic, wherever it provably cannot overflow."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from cinnpy.ir.arith.magnitudes import Magnitudes, Polynomial, whole_terms
from cinnpy.ir.expr import ZERO, Cast, Const, Expr, IndexOp, Load, Op, Select, Sum, Var, index, operators
from cinnpy.ir.expr.dtypes import FLOAT64, INT64
from cinnpy.ir.expr.walk import Rewriter, loads, ordered, postorder, rebuild
from cinnpy.ir.nodes.signature import Requirement, float_product

_INDEX_LIMIT = 1 << 62
_MAX_TERMS = 32

ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "abs": lambda a: index.maximum(a, -a),
    "floor_divide": index.floordiv,
    "remainder": index.mod,
    "minimum": index.minimum,
    "maximum": index.maximum,
    "clamp_max": index.minimum,
    "clamp_min": index.maximum,
}
COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "less": index.less,
    "less_equal": index.less_equal,
    "equal": lambda a, b: operators.all_of([index.less_equal(a, b), index.less_equal(b, a)]),
    "not_equal": lambda a, b: operators.any_of([index.less(a, b), index.less(b, a)]),
}


def _without_bit_operations(node: Expr) -> Expr:
    match node:
        case Op("left_shift" | "right_shift" as name, (value, Const(count))) if 0 <= count < 40:
            return Op("multiply" if name == "left_shift" else "floor_divide", (value, Const(1 << count)), INT64)
        case Op("bitwise_and", (value, Const(mask))) if 0 <= mask < index.SIZE_LIMIT and not mask & (mask + 1):
            return Op("remainder", (value, Const(mask + 1)), INT64)
    return node


class Indexer:
    """Converts the extents, indices and index comparisons of one stage.

    Each converted node has a magnitude: a polynomial in the sizes that bounds it. A linear bound cannot overflow,
    because sizes are limited. A non-linear one is checked on kernel entry.
    """

    def __init__(self, sizes: Iterable[Var] = ()) -> None:
        self.requirements: dict[Requirement, None] = {}
        self._signed: set[Var] = set()  # scalar arguments, which unlike sizes may be negative
        integers = [size for size in sizes if size.dtype is INT64]
        self._magnitudes = Magnitudes(integers, _is_safe_if_linear)
        self._converted: dict[Expr, Expr] = {size: size for size in integers}

    def add_axis(self, var: Var, extent: Expr) -> None:
        self._converted[var] = var
        self._magnitudes.assume(var, self._magnitudes.of(extent) or {(): index.SIZE_LIMIT})

    def index(self, value: Expr) -> Expr:
        """`value` as index arithmetic, or unchanged if the two cannot be proved equal."""
        if value.has_load:
            return value
        for node in postorder([value], lambda node: node in self._converted):
            if node.dtype is INT64:
                self._convert(node)
        return self._converted.get(value, value)

    def body(self, roots: list[Expr]) -> list[Expr]:
        """Converts the indices of loads, and the comparisons whose variables are axes, sizes or used in an index."""
        for load in loads(roots):
            for value in load.indices:
                self.index(value)
        done: dict[Expr, Expr] = {}
        for node in postorder(roots):
            operands = tuple(done[operand] for operand in node.operands)
            if isinstance(node, Load):
                operands = tuple(
                    self._converted.get(old, new) for old, new in zip(node.operands, operands, strict=True)
                )
            comparison = self._comparison(node)
            done[node] = rebuild(node, operands) if comparison is None else comparison
        return [done[root] for root in roots]

    def _comparison(self, node: Expr) -> Expr | None:
        if not (isinstance(node, Op) and node.name in COMPARISONS and node.operands[0].dtype is INT64):
            return None
        if node.has_load or not all(var in self._converted or var.dtype is not INT64 for var in node.free):
            return None
        a, b = map(self.index, node.operands)
        return COMPARISONS[node.name](a, b) if all(x in self._converted for x in node.operands) else None

    def _convert(self, original: Expr) -> None:
        node = _without_bit_operations(original)
        for operand in node.operands:
            if isinstance(operand, Const) and operand.dtype is INT64:
                self._record(operand, operand)
        operands = node.operands[1:] if isinstance(node, Select) else node.operands
        known = [self._converted[x] for x in operands if x in self._converted]
        match node:
            case Var():
                inside = operators.all_of(
                    operators.apply("less", *pair)
                    for pair in ((Const(-index.SIZE_LIMIT), node), (node, Const(index.SIZE_LIMIT)))
                )
                message = f"{node.name} is used in an index, so its magnitude must be under 2**40"
                self.requirements[Requirement(inside, message)] = None
                self._signed.add(node)
                self._magnitudes.assume(node, {(node,): 1})
                self._record(node, node)
            case Cast(source) if not source.dtype.is_float and source.dtype.bits <= 32:
                self._magnitudes.assume(node, {(): 1 << source.dtype.bits})
                self._record(node, node)
            case _ if len(known) < len(operands):
                pass
            case Op(name) if name in ARITHMETIC:
                self._record(original, ARITHMETIC[name](*known))
            case Const() | IndexOp() | Sum():
                self._record(node, node)
            case Select(condition):
                test = Rewriter(lambda part: self._comparison(part) or part)(condition)
                self._record(node, operators.select(test, *known))

    def _record(self, node: Expr, converted: Expr) -> None:
        magnitude = self._magnitudes.of(converted)
        if magnitude is None:
            return
        if products := [(weight, term) for weight, term in whole_terms(magnitude) if len(term) > 1]:
            names = ", ".join(var.name for var in ordered({var for _, term in products for var in term}))
            message = f"a product of {names} is too large for an index"
            self.requirements[Requirement(self._is_small(products), message)] = None
        self._converted[node] = self._converted[converted] = converted

    def _is_small(self, products: list[tuple[int, tuple[Var, ...]]]) -> Expr:
        """The condition that a sum of products is far from overflowing, computed in float64 so that it cannot wrap."""
        total: Expr = operators.cast(ZERO, FLOAT64)
        for weight, term in products:
            factors = [IndexOp("max", (var, -var)) if var in self._signed else var for var in term]
            total = operators.apply("add", total, float_product([Const(weight), *factors]))
        return operators.apply("less", total, Const(float(_INDEX_LIMIT), FLOAT64))


def _is_safe_if_linear(magnitude: Polynomial) -> bool:
    greatest = sum(weight * (index.SIZE_LIMIT if term else 1) for term, weight in magnitude.items())
    return len(magnitude) <= _MAX_TERMS and greatest < _INDEX_LIMIT
