"""Expands operators into the primitives and libm calls that back ends emit."""

from __future__ import annotations

from dataclasses import dataclass

from cinnpy.ir.expr import operators
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, DType
from cinnpy.ir.expr.maths import halves
from cinnpy.ir.expr.maths.term import Term
from cinnpy.ir.expr.nodes import Expr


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
            expanded = row.expand(*operands)
            if expanded is not None:
                return expanded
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
