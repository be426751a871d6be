"""Primitives that reshape loops. They preserve the set of iterations, so only a change of order can be illegal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from cinnpy.ir.analysis.tree import Path, Tree
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import Expr, SplitIndex, Var, index
from cinnpy.ir.expr.walk import plain, substituter
from cinnpy.ir.nodes.block import padded, with_split
from cinnpy.ir.nodes.stmt import GPU_VARS, Body, For, map_exprs
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import edited, replaced_by
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.refusal import Refusal, whole_number
from cinnpy.schedule.tiles import NewVar, digits

_MAX_FACTOR_PRODUCT = 1 << 31  # the limit on the product of a split's factors
_MAX_ITERATIONS = 1 << 62


class LoopSteps(ScheduleBase):
    @primitive
    def split(self, loop: Loop, factors: Sequence[int | None]) -> list[Loop]:
        """Splits a loop into one loop per factor, outermost first.

        One factor may be -1 or None, to have it inferred. The factors need not divide the extent: the tail is guarded.

        Before:

            for i in range(n):
              B[i] = A[i] * 2.0

        After `split(i, [-1, 8])`:

            for i_0 in range((n + 7) // 8):
              for i_1 in range(8):
                if i_0 * 8 + i_1 < n:
                  B[i_0 * 8 + i_1] = A[i_0 * 8 + i_1] * 2.0
        """
        body, parts = split_loop(self._tree, self._path(loop), factors, self._new_var)
        self._commit(body, reorders=False)
        return parts

    @primitive
    def tile(self, a: Loop, b: Loop, fa: int, fb: int) -> list[Loop]:
        """Splits `a` by `fa` and `b` by `fb`. The loops are nested, and returned, as both outer parts, then both inner.

        Before:

            for i in range(64):
              for j in range(64):
                B[i, j] = A[j, i]

        After `tile(i, j, 8, 16)`:

            for i_0 in range(8):
              for j_0 in range(4):
                for i_1 in range(8):
                  for j_1 in range(16):
                    B[i_0 * 8 + i_1, j_0 * 16 + j_1] = A[j_0 * 16 + j_1, i_0 * 8 + i_1]
        """
        _chain(self._tree, [self._path(a), self._path(b)])
        (a_outer, a_inner), (b_outer, b_inner) = self.split(a, [-1, fa]), self.split(b, [-1, fb])
        self.reorder([a_outer, b_outer, a_inner, b_inner])
        return [a_outer, b_outer, a_inner, b_inner]

    @primitive
    def fuse(self, loops: Sequence[Loop]) -> Loop:
        """Fuses perfectly nested loops, given outermost first, into one. `fuse(i, j)` is short for `fuse([i, j])`.

        Before:

            for i in range(m):
              for j in range(8):
                B[i, j] = A[i, j] * 2.0

        After `fuse([i, j])`:

            for i_j in range(m * 8):
              B[i_j // 8, i_j % 8] = A[i_j // 8, i_j % 8] * 2.0
        """
        paths = [self._path(loop) for loop in loops]
        chain = _chain(self._tree, paths)
        if chain != [path[-1] for path in paths]:
            order = ", ".join(loop.var.name for loop in chain)
            raise Refusal(
                f"the loops must be neighbours, given outermost first, but are nested as {order}", "Reorder them first."
            )
        if len(chain) == 1:
            return loops[0]
        kinds = {_require_unbound(loop).kind for loop in chain} - {"serial"}
        if len(kinds) > 1:
            raise Refusal(f"one loop cannot be both {' and '.join(sorted(kinds))}", "Fuse loops before marking them.")
        var = self._new_var("_".join(loop.var.name for loop in chain))
        parts, extent = _fused(self._tree, paths[0][:-1], chain, var)
        fused = For(var, extent, map_exprs(chain[-1].body, substituter(parts)), kinds.pop() if kinds else "serial")
        # Fusing a reduction loop with another kind can change which elements are initialised, so recheck coverage.
        sites = self._tree.sites_under(paths[-1])
        mixed = [x.name for x in sites if 0 < len(set(chain).intersection(x.loops_feeding("reduce"))) < len(chain)]
        reorders = any(loop.kind != fused.kind for loop in chain)
        self._commit(edited(self._tree, paths[0][:1], [(chain[0], replaced_by(fused))]), mixed, reorders=reorders)
        return Loop(var)

    @primitive
    def reorder(self, loops: Sequence[Loop]) -> None:
        """Puts loops of one nest in the order given, outermost first. Loops that are not named stay where they are.

        `reorder(j, i)` is short for `reorder([j, i])`.

        A triangular loop can move outside the loop that its extent depends on. It then runs as far as any iteration
        of that loop needs, and a guard skips the rest.

        Before:

            for i in range(m):
              for j in range(n):
                B[i, j] = A[j, i]

        After `reorder([j, i])`:

            for j in range(n):
              for i in range(m):
                B[i, j] = A[j, i]
        """
        paths = [self._path(loop) for loop in loops]
        named = [path[-1] for path in paths]
        # Only the loops that move need to be perfectly nested.
        by_depth = sorted(paths, key=len)
        _chain(self._tree, paths, needs_perfect=False)
        moving = [path for path, now in zip(paths, by_depth, strict=True) if path is not now]
        if not moving:
            return
        chain = _chain(self._tree, moving)
        wanted = iter(loop for loop in named if loop in chain)
        order = [next(wanted) if loop in named else loop for loop in chain]
        for site in self._tree.sites_under(moving[0]):
            in_order = [loop for loop in site.loops_feeding("ordered") if loop in chain]
            if in_order != [loop for loop in order if loop in in_order]:
                names = ", ".join(loop.var.name for loop in in_order)
                raise Refusal(f"the result of {site.name} depends on the order of {names}", "Keep those in that order.")
        body, ranges = chain[-1].body, _plain_ranges(self._tree, max(moving, key=len))
        for position, loop in reversed(list(enumerate(order))):
            body = (_outside(replace(loop, body=body), [x.var for x in order[position + 1 :]], ranges),)
        self._commit(edited(self._tree, paths[0][:1], [(chain[0], replaced_by(*body))]), reorders=order[0].var)


def _plain_ranges(tree: Tree, path: Path) -> Ranges:
    return tree.ranges([replace(loop, stop=plain(loop.stop)) for loop in path])


def _outside(loop: For, inner: Sequence[Var], ranges: Ranges) -> For:
    """`loop`, padded so that its extent does not depend on the loops `inner`. Unchanged if there is no bound."""
    if loop.stop.free.isdisjoint(inner) or loop.stop.has_load:
        return loop
    stop = plain(loop.stop)
    bound = ranges.about(stop).extreme(stop, inner, upper=True)
    return loop if bound is None or bound.has_load else padded(loop, bound)


def split_loop(tree: Tree, path: Path, factors: object, new_var: NewVar) -> tuple[Body, list[Loop]]:
    """The module's body with the last loop of `path` split, and the new loops."""
    old = _require_unbound(path[-1])
    extents = _split_extents(tree, path, factors)
    variables = [new_var(f"{old.var.name}_{k}") for k in range(len(extents))]
    value: Expr = variables[-1]
    for k in reversed(range(len(extents) - 1)):
        extent = index.product(extents[k:]) if k else old.stop
        value = SplitIndex(variables[k], value, index.product(extents[k + 1 :]), extent)
    body = with_split(old.body, old.var, value)
    keeps_kind = {"parallel": [0], "vectorize": [len(extents) - 1]}.get(old.kind, range(len(extents)))
    for k in reversed(range(len(extents))):
        body = (For(variables[k], extents[k], body, old.kind if k in keeps_kind else "serial"),)
    return edited(tree, path[:1], [(old, replaced_by(*body))]), [Loop(var) for var in variables]


def _require_unbound(loop: For) -> For:
    if loop.kind in GPU_VARS:
        raise Refusal(f"{loop.var.name} is bound to {loop.kind}", "Split and fuse loops before binding them.", loop.var)
    return loop


def _split_extents(tree: Tree, path: Path, factors: object) -> list[Expr]:
    loop = path[-1]
    ranges = tree.ranges(path[:-1]).about(loop.stop)
    if not isinstance(factors, Sequence) or len(factors) < 2:
        raise Refusal(f"expected a list of two or more factors, but got {factors!r}", "For instance, [-1, 8].")
    known = [
        None
        if x is None or (type(x) is int and x == -1)
        else whole_number(x, "a factor other than -1", 1, _MAX_FACTOR_PRODUCT)
        for x in factors
    ]
    product = math.prod(factor for factor in known if factor)
    if known.count(None) > 1 or product > _MAX_FACTOR_PRODUCT:
        raise Refusal("at most one factor may be -1" if product <= _MAX_FACTOR_PRODUCT else "the factors are too large")
    if None not in known and not ranges.proves(product - loop.stop):
        problem = f"the factors give {product} iterations, but {loop.var.name} has {loop.stop}"
        raise Refusal(problem, "Make one of them -1, to have it worked out.", loop.var)
    if loop.stop.has_load and None in known[1:]:
        raise Refusal(f"the extent of {loop.var.name} depends on data", "Make the first factor the -1.", loop.var)
    rest = index.tiles(loop.stop, product)
    return [index.of(factor) if factor else rest if rest.has_load else simplify(rest, ranges) for factor in known]


def _fused(tree: Tree, around: Path, chain: Sequence[For], var: Var) -> tuple[dict[Var, Expr], Expr]:
    """Each old loop variable in terms of the fused one, and the extent of the fused loop."""
    for loop in chain:
        if loop.stop.has_load or not loop.stop.free.isdisjoint(each.var for each in chain):
            problem = f"the extent of {loop.var.name} changes from one iteration to another"
            raise Refusal(problem, "Only loops that make a rectangle can be fused.", loop.var)
    ranges = tree.ranges(around).about(*[x.stop for x in chain])
    # Clamp extents at 0: two negative extents would multiply to a positive one.
    extent = index.product(x.stop if ranges.proves(x.stop) else index.maximum(x.stop, 0) for x in chain)
    if max(map(abs, [*index.terms(extent)[0].values(), index.terms(extent)[1]])) >= _MAX_ITERATIONS:
        raise Refusal("the fused loop would have too many iterations to count")
    return dict(zip([x.var for x in chain], digits(var, [x.stop for x in chain]), strict=True)), extent


def _chain(tree: Tree, paths: Sequence[Path], needs_perfect: bool = True) -> list[For]:
    """The loops from the outermost of `paths` to the innermost. With `needs_perfect`, they must be perfectly nested."""
    if not paths:
        raise Refusal("expected at least one loop")
    deepest = max(paths, key=len)
    for path in paths:
        if path[-1] not in deepest:
            raise Refusal(f"neither of {path[-1].var.name} and {deepest[-1].var.name} is inside the other")
    if len({path[-1] for path in paths}) < len(paths):
        raise Refusal("a loop is named twice")
    chain = list(deepest[min(map(len, paths)) - 1 :])
    for outer, inner in pairwise(chain) if needs_perfect else ():
        if len(outer.body) > 1:
            other = next(site for site in tree.sites_under((outer,)) if not site.is_under(inner.var))
            problem = f"{outer.var.name} holds {other.name} as well as {inner.var.name}"
            raise Refusal(problem, "Shape the loops first, and place other blocks in them afterwards.", outer.var)
    return chain
