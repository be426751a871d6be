"""Joins the two sides of a branch, each of which was traced to the end of its scope.

Any interleaving of the sides is right, since only one takes effect. So two statements of one form become a single one,
which selects among their operands, and what follows a branch is compiled and run once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cache
from typing import Any

from cinnpy.ir.expr import Buffer, Cast, Expr, Load, Op, Select, Var
from cinnpy.ir.expr.operators import select
from cinnpy.ir.expr.paths import Path
from cinnpy.ir.expr.walk import Rewriter, rebuild
from cinnpy.numpy.program import Loop, Operator, Stage, Statement, Update


@dataclass(frozen=True)
class Side:
    """One side of a branch on `test`. Its statements' guards have `added` after their first `depth` conditions."""

    test: Expr
    is_taken: bool
    depth: int
    added: int


def joined(body: Sequence[Statement], routes: Sequence[tuple[Side, ...]], level: int = 0) -> list[Statement]:
    """`routes` has the sides that lead to each statement."""
    head = [each for each, route in zip(body, routes, strict=True) if len(route) == level]
    parts: dict[Side, list[int]] = {}
    for k, route in enumerate(routes):
        if len(route) > level:
            parts.setdefault(route[level], []).append(k)
    bodies = [joined([body[k] for k in own], [routes[k] for k in own], level + 1) for own in parts.values()]
    return head + (_Join(*parts).merged(*bodies) if len(parts) == 2 else [x for each in bodies for x in each])


class _Join:
    def __init__(self, taken: Side, other: Side) -> None:
        self._taken, self._other = taken, other
        self._buffers: dict[Buffer, Buffer] = {}  # the other side's, and the taken side's that stand for them
        self._counters: dict[Expr, Var] = {}
        self._rename = Rewriter(self._renamed_node)
        self._either = cache(self._selected)

    def _renamed_node(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            return Load(self._buffers.get(node.buffer, node.buffer), node.indices)
        return self._counters.get(node, node)

    def _renamed(self, statement: Statement) -> Statement:
        new = statement.rewritten(self._rename)
        if isinstance(new, Update):
            return replace(new, place=Load(self._buffers.get(new.buffer, new.buffer), new.place.indices))
        return replace(new, body=tuple(map(self._renamed, new.body))) if isinstance(new, Loop) else new

    def merged(self, ours: Sequence[Statement], theirs: Sequence[Statement]) -> list[Statement]:
        # They are matched from the end, where the code after the branch is.
        first, second = ([*map(_form, reversed(each))] for each in (ours, theirs))
        blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
        pairs = [(len(ours) - 1 - i - k, len(theirs) - 1 - j - k) for i, j, size in blocks for k in range(size)]
        found, done = list[Statement](), (0, 0)
        for i, j in [*reversed(pairs), (len(ours), len(theirs))]:
            found += [*ours[done[0] : i], *map(self._renamed, theirs[done[1] : j])]
            if i < len(ours):
                one = self._one(ours[i], theirs[j])
                found += [one] if one else [ours[i], self._renamed(theirs[j])]
            done = i + 1, j + 1
        return found

    def _one(self, a: Any, given: Any) -> Statement | None:
        """The statement that does the work of both, if there is one."""
        b: Any = given.rewritten(self._rename) if isinstance(given, Loop) else self._renamed(given)
        if isinstance(a, Operator) or (guard := _without(a.guard, self._taken)) != _without(b.guard, self._other):
            return None
        if isinstance(a, Loop):
            if a.axis.extent is not b.axis.extent:
                return None
            self._counters[b.axis.var] = a.axis.var
            body = tuple(self.merged(a.body, b.body))
            return replace(a, body=body, guard=guard, longest=max(a.longest, b.longest))
        if a.axes != b.axes or a.value.dtype is not b.value.dtype:
            return None
        if (a.over != b.over) if isinstance(a, Stage) else (a.place is not b.place):
            return None
        self._buffers[b.buffer] = a.buffer
        return replace(a, value=self._either(a.value, b.value), guard=guard)  # type: ignore[no-any-return]

    def _selected(self, a: Expr, b: Expr) -> Expr:
        """`a` on the taken side and `b` on the other. The choice goes as far in as it can, so a product stays one."""
        if a is b:
            return a
        if isinstance(a, Op | Cast | Select) and _head(a) == _head(b):
            return rebuild(a, tuple(map(self._either, a.operands, b.operands)))
        return select(self._taken.test, a, b)


def _head(node: Expr) -> object:
    fields = (getattr(node, name, None) for name in ("name", "bits", "dtype"))
    return type(node), *fields, *[x.dtype for x in node.operands]


def _without(guard: Path, side: Side) -> Path:
    return guard[: side.depth] + guard[side.depth + side.added :]


def _form(statement: Statement) -> object:
    if isinstance(statement, Stage):
        own = statement.buffer
        return own.name, own.dtype, len(own.shape), len(statement.over), statement.kind, _head(statement.value)
    if isinstance(statement, Update):
        return statement.buffer.name, len(statement.axes), statement.adds, statement.is_carry
    return statement.line if isinstance(statement, Loop) else None
