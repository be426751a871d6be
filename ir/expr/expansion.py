"""Expands operators into the primitives and libm calls that back ends emit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from cinnpy.ir.expr import operators
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, INT32, DType
from cinnpy.ir.expr.maths import halves
from cinnpy.ir.expr.maths.term import Term
from cinnpy.ir.expr.nodes import Cast, Expr, Op, Select, Var
from cinnpy.ir.expr.walk import postorder

_DIVISIONS = frozenset({"divide", "sqrt", "trunc_quotient", "trunc_remainder"})
_LIBM_CALL = 160  # a guess: one call for each lane, for an operator that has no expansion


@dataclass(frozen=True, eq=False)
class ExpandedTerm(Term):
    """A `Term` whose operations are expanded into primitives as they are built."""

    def _wrap(self, node: Expr) -> Term:
        return ExpandedTerm(node, self.prefers_libm)

    def like(self, value: Term | float) -> Term:
        return value if isinstance(value, Term) else self._wrap(operators.constant(value, self.dtype))

    def apply(self, name: str, *others: Term | float) -> Term:
        row, operands = operators.OPERATORS[name], [self, *map(self.like, others)]
        if self.dtype.is_half:
            first, *rest = [operand.cast(FLOAT32) for operand in operands]
            return first.apply(name, *rest).cast(BOOL if row.is_test else self.dtype)
        if row.expand is not None and not (self.prefers_libm and row.libm and self.dtype.is_float):
            return row.expand(*operands)
        return self.unexpanded(name, *operands[1:])

    def unexpanded(self, name: str, *others: Term) -> Term:
        return self._wrap(operators.apply(name, self.node, *[other.node for other in others]))

    def cast(self, dtype: DType) -> Term:
        converted = None if self.is_constant or dtype is self.dtype else halves.convert(self, dtype)
        return converted or self._wrap(operators.cast(self.node, dtype))

    def bitcast(self, dtype: DType) -> Term:
        return self._wrap(operators.bitcast(self.node, dtype))

    def select(self, then: Term | float, otherwise: Term | float) -> Term:
        typed = then if isinstance(then, Term) else otherwise
        assert isinstance(typed, Term), "one side must give the type"
        return self._wrap(operators.select(self.node, typed.like(then).node, typed.like(otherwise).node))


@cache
def instruction_count(name: str, dtype: DType) -> int:
    """Roughly how many CPU instructions the operator takes on operands of `dtype`, whether scalars or vectors.

    Counts the primitives of its expansion, except for select arms that call libm, which are rarely taken branches.
    A division or a square root counts as 8, or as 10 in 64 bits.
    """
    row = operators.OPERATORS[name]
    dtype = dtype if dtype.kind in row.kinds else FLOAT32 if row.kinds == "f" else INT32
    first, *rest = [ExpandedTerm(Var(f"x{k}", dtype)) for k in range(row.arity)]
    nodes = list(postorder([first.apply(name, *rest).node]))
    calling: set[Expr] = set()
    for node in nodes:
        if _is_libm_call(node) or not calling.isdisjoint(node.operands):
            calling.add(node)
    common = {nodes[-1]}
    for node in reversed(nodes):
        if node in common:
            rare = calling.intersection(node.operands[1:]) if isinstance(node, Select) else set()
            common |= set(node.operands) - rare
    return sum(map(_weight, common))


def _is_libm_call(node: Expr) -> bool:
    return isinstance(node, Op) and operators.OPERATORS[node.name].libm is not None


def _weight(node: Expr) -> int:
    if isinstance(node, Op) and node.name in _DIVISIONS:
        return 10 if node.dtype.bits == 64 else 8
    if not node.operands or (isinstance(node, Cast) and node.bits):
        return 0
    return _LIBM_CALL if _is_libm_call(node) else 1
