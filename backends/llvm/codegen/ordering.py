"""The order in which an expression's nodes are computed, and which of them can be skipped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cinnpy.ir.expr import Expr, Op, Select
from cinnpy.ir.expr.operators import OPERATORS

Needs = Callable[[Expr], Sequence[Expr]]

# Deeper sides are computed with the one around them, which bounds the recursion of whoever emits them.
_MAX_DEPTH = 24


@dataclass(eq=False)
class Region:
    """Nodes that run together, operands first.

    `sides[select, 1]` holds what only the `then` of one of them needs, and `sides[select, 2]` what only its `otherwise`
    does, where that includes a call of the C library and so is worth a branch.
    """

    parent: Region | None = None
    depth: int = 0
    calls: bool = False
    nodes: list[Expr] = field(default_factory=list)
    sides: dict[tuple[Expr, int], Region] = field(default_factory=dict)


def is_libm_call(node: Expr) -> bool:
    return isinstance(node, Op) and OPERATORS[node.name].libm is not None


def plan(root: Expr, needs: Needs, is_known: Callable[[Expr], bool]) -> Region:
    """What is left to compute of `root`."""
    needed: dict[Expr, Sequence[Expr]] = {}
    order: list[Expr] = []
    stack = [(root, False)]
    while stack:
        node, entered = stack.pop()
        if entered:
            order.append(node)
        elif node not in needed and not is_known(node):
            needed[node] = needs(node)
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(needed[node])]
    return _divide(order, needed) if any(map(is_libm_call, order)) else Region(nodes=order)


def _divide(order: list[Expr], needed: dict[Expr, Sequence[Expr]]) -> Region:
    calling: set[Expr] = set()
    for node in order:
        if is_libm_call(node) or not calling.isdisjoint(needed[node]):
            calling.add(node)
    top = Region(calls=True)
    homes = {order[-1]: top}
    sides: dict[tuple[Expr, int], Region] = {}
    for node in reversed(order):
        home = homes[node]
        for position, operand in enumerate(needed[node]):
            user = home
            if isinstance(node, Select) and position and operand in calling and home.depth < _MAX_DEPTH:
                user = sides[node, position] = Region(home, home.depth + 1)
            homes[operand] = _around(homes.get(operand, user), user)
        region: Region | None = home if is_libm_call(node) else None
        while region is not None and not region.calls:
            region.calls, region = True, region.parent
    for node in order:
        home = homes[node]
        while not home.calls and home.parent is not None:
            home = home.parent
        home.nodes.append(node)
    for key, side in sides.items():
        if side.calls and side.parent is not None:
            side.parent.sides[key] = side
    return top


def _around(a: Region, b: Region) -> Region:
    """The innermost region that holds both."""
    while a is not b:
        if a.depth < b.depth:
            a, b = b, a
        assert a.parent is not None
        a = a.parent
    return a
