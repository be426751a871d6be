"""The order in which an expression's nodes are computed, and which of them can be skipped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cinnpy.ir.expr import Expr, Load, Op, Select
from cinnpy.ir.expr.operators import OPERATORS

Needs = Callable[[Expr], Sequence[Expr]]

# Select arms nested deeper than this are computed with the enclosing arm, to bound the emitter's recursion.
_MAX_DEPTH = 24
_FEW_LOADS = 12  # fit in the registers, in any order


@dataclass(eq=False)
class Region:
    """Nodes that are computed under the same condition, in topological order.

    `sides[select, 1]` holds the nodes that only the `then` arm of a `Select` needs, and `sides[select, 2]` those that
    only its `otherwise` arm needs. An arm gets a region only if it calls libm, which makes it worth a branch.
    """

    parent: Region | None = None
    depth: int = 0
    calls: bool = False
    nodes: list[Expr] = field(default_factory=list)
    sides: dict[tuple[Expr, int], Region] = field(default_factory=dict)


def is_libm_call(node: Expr) -> bool:
    return isinstance(node, Op) and OPERATORS[node.name].libm is not None


def plan(root: Expr, needs: Needs, is_known: Callable[[Expr], bool]) -> Region:
    """Orders the nodes of `root` that have not been computed yet."""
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
    if sum(isinstance(node, Load) for node in order) > _FEW_LOADS:
        order = _with_short_lives(order, needed)
    return _split_into_regions(order, needed) if any(map(is_libm_call, order)) else Region(nodes=order)


def _with_short_lives(order: list[Expr], needed: dict[Expr, Sequence[Expr]]) -> list[Expr]:
    """Computes each node as soon as all but its plain loads are known, so that loaded values leave their registers.

    Depth first, three sums over one window would keep the whole window live, and LLVM keeps to the order that it gets.
    """
    users = defaultdict(list)
    for node in order:
        for operand in needed[node]:
            users[operand].append(node)
    done: dict[Expr, None] = {}
    for first in order:
        stack = [first]
        while stack:
            node = stack.pop()
            missing = [x for x in needed[node] if x in needed and x not in done]
            if node not in done and not any(needed[x] for x in missing):
                for each in (*missing, node):
                    done[each] = None
                    stack += users[each][::-1] if each.has_load else ()
    return list(done)


def _split_into_regions(order: list[Expr], needed: dict[Expr, Sequence[Expr]]) -> Region:
    calling: set[Expr] = set()
    for node in order:
        if is_libm_call(node) or not calling.isdisjoint(needed[node]):
            calling.add(node)
    top = Region(calls=True)
    regions = {order[-1]: top}
    sides: dict[tuple[Expr, int], Region] = {}
    for node in reversed(order):
        owner = regions[node]
        for position, operand in enumerate(needed[node]):
            user = owner
            if isinstance(node, Select) and position and operand in calling and owner.depth < _MAX_DEPTH:
                user = sides[node, position] = Region(owner, owner.depth + 1)
            regions[operand] = _common_ancestor(regions.get(operand, user), user)
        region: Region | None = owner if is_libm_call(node) else None
        while region is not None and not region.calls:
            region.calls, region = True, region.parent
    for node in order:
        owner = regions[node]
        while not owner.calls and owner.parent is not None:
            owner = owner.parent
        owner.nodes.append(node)
    for key, side in sides.items():
        if side.calls and side.parent is not None:
            side.parent.sides[key] = side
    return top


def _common_ancestor(a: Region, b: Region) -> Region:
    """The innermost region that holds both."""
    while a is not b:
        if a.depth < b.depth:
            a, b = b, a
        assert a.parent is not None
        a = a.parent
    return a
