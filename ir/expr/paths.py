"""Path conditions: under which `Select` conditions each load of an expression is evaluated."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.nodes import TRUE, Const, Expr, Select
from cinnpy.ir.expr.operators import all_of, any_of, negate, select
from cinnpy.ir.expr.order import canonical
from cinnpy.ir.expr.walk import postorder

_MAX_PATHS = 8
Path = tuple[Expr, ...]  # conditions. One that loads data or may fail is evaluated only where those before it hold


@dataclass(frozen=True)
class Reach:
    """When a node is evaluated: only if all the conditions of some path hold and, if `exact`, whenever they do."""

    paths: tuple[frozenset[Expr], ...]
    exact: bool = True

    @property
    def always(self) -> bool:
        return self.exact and not self.paths[0]

    @property
    def conditions(self) -> list[Expr]:
        return [all_of(sorted(path, key=canonical)) for path in self.paths]

    @property
    def condition(self) -> Expr:
        return any_of(self.conditions)

    def under(self, condition: Expr) -> Reach:
        return Reach(tuple(path | {condition} for path in self.paths), self.exact)

    def joined(self, other: Reach) -> Reach:
        if self is other or self.always or other.always:
            return other if other.always else self
        every = list(dict.fromkeys(self.paths + other.paths))
        paths = tuple(path for path in every if not any(shorter < path for shorter in every))
        if len(paths) > _MAX_PATHS:
            return Reach((frozenset.intersection(*paths),), exact=False)
        return Reach(paths, self.exact and other.exact)


ALWAYS = Reach((frozenset(),))


def reach(roots: Iterable[Expr]) -> dict[Expr, Reach]:
    """The path condition of each node that is, or contains, a load."""
    found = {root: ALWAYS for root in roots if root.has_load}
    for node in reversed(list(postorder(found, lambda node: not node.has_load))):
        here = found[node]
        for position, operand in enumerate(node.operands):
            if operand.has_load:
                new = here
                if isinstance(node, Select) and position:
                    new = here.under(node.condition if position == 1 else negate(node.condition))
                found[operand] = found[operand].joined(new) if operand in found else new
    return found


def _is_harmless(value: Expr) -> bool:
    return not (value.has_load or value.has_fault)


def guarded(path: Sequence[Expr], value: Expr) -> Expr:
    """`value` where the path holds, else zero."""
    zero = Const(0, value.dtype)
    for test in reversed([all_of(filter(_is_harmless, path)), *itertools.filterfalse(_is_harmless, path)]):
        value = all_of([test, value]) if value.dtype is BOOL and _is_harmless(value) else select(test, value, zero)
    return value


def holds(path: Sequence[Expr]) -> Expr:
    return guarded(path, TRUE)
