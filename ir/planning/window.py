"""Sliding windows: which elements of a temporary an earlier iteration has left in its storage.

The module still computes the whole tile in every iteration. Storage folding makes it safe to skip an element: its slot
in the circular buffer never changes, and no two elements that one iteration of the outermost sliding loop computes
share a slot. So any element of this tile that was computed in that iteration, or the one before it, is still there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Path, Site, Tree
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import FALSE, ONE, ZERO, Buffer, Const, Expr, NonNegative, Var, index
from cinnpy.ir.expr.operators import all_of, conjuncts, in_range, negate, select
from cinnpy.ir.expr.walk import free_vars, plain, substitute, substituter
from cinnpy.ir.nodes.stmt import For
from cinnpy.ir.planning.hints import UnmetHint


@dataclass(frozen=True, eq=False)
class Window:
    """The buffer is allocated in the innermost loop of `scope`, and slides along the `sliding` loops inside that."""

    scope: Path
    sliding: Path
    axes: tuple[Var, ...]
    kept: tuple[Expr, ...]  # where one of these holds, the element `axes` has been computed already

    def is_new(self, element: Sequence[Expr], ranges: Ranges) -> Expr:
        at = substituter(dict(zip(self.axes, map(plain, element), strict=True)))
        outer = {loop.var for loop in self.scope + self.sliding} | ranges.sizes
        return all_of(_negated(simplify(at(kept), ranges), outer, ranges) for kept in self.kept)


def _negated(kept: Expr, outer: set[Var], ranges: Ranges) -> Expr:
    """The negation of `kept`, if possible as one comparison, which later becomes the bound of a loop."""
    warm = all_of(part for part in conjuncts(kept) if part.free <= outer)
    match [part for part in conjuncts(kept) if not part.free <= outer]:
        case [NonNegative(value)] if math.isfinite(most := ranges.interval(value)[1]):
            return index.less(value + select(warm, Const(int(most) + 1), ZERO), int(most) + 1)
    return negate(kept)


def window_of(tree: Tree, buffer: Buffer, holder: Var) -> Window:
    """The window of a temporary that is stored at the loop `holder`. Raises UnmetHint if it cannot be."""
    site, loops = tree.writers(buffer)[-1], tree.scope(buffer)
    depth = next((depth for depth, loop in enumerate(loops, 1) if loop.var is holder), len(loops))
    if depth == len(loops):
        where = f"at {loops[-1].var.name}" if loops else "outside the loops of its consumers"
        raise UnmetHint(
            f"{site.name} is computed {where}, and its storage, at {holder.name}, must be further out than that",
            "Split a loop of the consumer, compute_at the inner part, and store_at the outer one.",
            site.name,
        )
    for loop in loops[depth:]:
        if loop.kind not in ("serial", "unroll"):
            raise UnmetHint(
                f"{site.name} cannot slide along {loop.var.name}, whose iterations run at the same time",
                f"Store it at {loop.var.name} or further in, or leave that loop serial.",
                loop.var,
            )
    for other in tree.sites_under(loops[:depth]):
        if tree.is_mutable(other.block.buffer):
            problem = f"what {site.name} keeps may go stale, as {other.name} changes an array in place"
            raise UnmetHint(problem, "Use compute_at alone.", site.name)
    tile = _Tile(site, Space.below(site, len(loops), tree.ranges(loops)))
    kept = [tile.computed_before(loops[position:]) for position in range(depth, len(loops))]
    return Window(loops[:depth], loops[depth:], tile.axes, tuple(each for each in kept if each is not FALSE))


class _Tile:
    """The box of elements that a block computes in one iteration of the loops that it shares with its consumers."""

    def __init__(self, site: Site, space: Space) -> None:
        block = space.block
        self._space = space
        self._element = [plain(block.bind(value)) for value in block.indices]
        self.axes = tuple(Var("ax") for _ in self._element)
        # The value of each of the block's own loop variables when it computes the element `axes`.
        self._loops: dict[Var, Expr] = {var: ZERO for var, extent in space.free.items() if extent is ONE}
        self._limits: list[Expr] = []
        is_box = block.is_elementwise or block.is_reduction
        for axis, value in zip(self.axes, map(substituter(dict(self._loops)), self._element), strict=True):
            match [var for var in space.free if var in value.free]:
                case []:
                    self._limits.append(in_range(axis - value, ONE))
                case [var] if var not in self._loops and var not in (value - var).free:
                    self._loops[var] = axis - (value - var)
                    self._limits.append(in_range(var, space.free[var]))
                case _:
                    is_box = False
        reducing = set(space.free) - set(self._loops)
        self._limits += [guard for guard in map(plain, space.guards) if reducing.isdisjoint(guard.free)]
        is_box &= reducing <= free_vars(block.bindings_of("reduce"))
        if not is_box or any(limit.has_load or not reducing.isdisjoint(limit.free) for limit in self._limits):
            raise UnmetHint(
                f"what {site.name} computes in one iteration is not a box of separate elements, so it cannot slide",
                "A window needs an elementwise stage or a reduction, with one loop of stride 1 for each axis.",
                site.name,
            )

    def computed_before(self, loops: Sequence[For]) -> Expr:
        """Whether the element, one of this tile's, was computed in the previous iteration of the first of `loops`."""
        first, *inner = loops
        earlier: dict[Var, Expr] = {first.var: first.var - 1}
        for loop in inner:
            if loop.stop.has_load or not loop.stop.free.isdisjoint(earlier):
                return FALSE
            if any({first.var, loop.var} <= value.free for value in self._element):
                earlier[loop.var] = loop.stop - 1  # two parts of one split: the previous tile is the inner loop's last
        now = conjuncts(self._contains_element({}))
        then = all_of(
            [index.less(0, first.var), *[x for x in conjuncts(self._contains_element(earlier)) if x not in now]]
        )
        at_element = substitute(then, dict(zip(self.axes, self._element, strict=True)))
        ranges = self._space.ranges.assuming(all_of(map(plain, self._space.guards)))
        if simplify(at_element, ranges) is FALSE:
            return FALSE
        return simplify(then, self._space.outer.assuming(all_of(x for x in now if x.free.isdisjoint(self.axes))))

    def _contains_element(self, iteration: Mapping[Var, Expr]) -> Expr:
        return substitute(substitute(plain(all_of(self._limits)), self._loops), iteration)
