"""`skew`, which slants a loop so that a recurrence can be tiled, or run as a wavefront."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cinnpy.ir.expr import SkewIndex, index
from cinnpy.ir.nodes.block import with_split
from cinnpy.ir.nodes.stmt import For
from cinnpy.schedule.base import primitive
from cinnpy.schedule.editing import edited, replaced_by
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.primitives.loops import LoopSteps
from cinnpy.schedule.recording import loops_among
from cinnpy.schedule.refusal import Refusal, whole_number

_MAX_FACTOR = 1 << 16
_SUGGESTED_FACTORS = (1, 2, 3, 4)


class SkewSteps(LoopSteps):
    @primitive
    def skew(self, outer: Loop, inner: Loop, factor: int) -> list[Loop]:
        """Replaces `inner` by a loop over `inner + factor * outer`, counted from its least value. Returns both loops.

        The order of the iterations stays. What changes is which reorderings are legal: with the new loop outside
        `outer`, the iterations of `outer` form a wavefront, and tiles of the two loops are parallelograms.

        Before:
            for i in range(4):
              for j in range(8):
                B[i, j] = A[i, j] * 2.0
        After `skew(i, j, 1)`:
            for i in range(4):
              for j_skewed in range(11):
                if i <= j_skewed and j_skewed < i + 8:
                  B[i, j_skewed - i] = A[i, j_skewed - i] * 2.0
        """
        tree, around, path = self._tree, self._path(outer), self._path(inner)
        high, old = around[-1], path[-1]
        factor = whole_number(factor, "the factor", -_MAX_FACTOR, _MAX_FACTOR)
        if high not in path[:-1]:
            raise Refusal(f"{inner.name} is not inside {outer.name}", "Give the outer loop first.", inner.var)
        if old.kind != "serial":
            raise Refusal(f"{inner.name} is already marked {old.kind}", "Skew loops before marking them.", inner.var)
        for loop in (high, old):
            if loop.stop.has_load or not loop.stop.free.isdisjoint(x.var for x in path[len(around) - 1 :]):
                problem = f"the extent of {loop.var.name} changes from one iteration to another"
                raise Refusal(problem, "Only loops that make a rectangle can be skewed.", loop.var)
        for site in tree.sites_under(path):
            if site.block.has_accumulator and {high, old} & set(site.loops_feeding("reduce", "ordered")):
                problem = f"the accumulator of {site.name} runs along one of these loops"
                raise Refusal(problem, "Skew the loops over its elements.", site.name)
        if not factor:
            return [outer, inner]
        var, last = self._new_var(f"{inner.name}_skewed"), high.stop - 1
        skewed = SkewIndex(high.var if factor > 0 else last - high.var, var, index.of(-abs(factor)), old.stop)
        new = replace(old, var=var, stop=old.stop + last * abs(factor), body=with_split(old.body, old.var, skewed))
        self._commit(edited(tree, path[:1], [(old, replaced_by(new))]), keeps_order=True)
        return [outer, Loop(var)]

    def _remedy(self, method: Callable[..., Any], arguments: dict[str, Any]) -> str | None:
        """Tries each skew of the step's loops on a copy, so that the advice is known to work."""
        named = [loop for loop in loops_among(arguments.values()) if loop.var in self._tree.paths]
        if not named or method.__name__.endswith("compute_at"):
            return None
        deepest = max(map(self._path, named), key=len)
        if len(named) == 1:  # a loop that was to run concurrently becomes a wavefront, with a neighbour
            chain = [Loop(x.var) for x in (*deepest, *deepest[-1].body[:1]) if isinstance(x, For)]
            pairs = [pair for pair in itertools.pairwise(chain) if named[0] in pair][:2]
        else:
            pairs = list(itertools.combinations(sorted(named, key=lambda loop: len(self._path(loop))), 2))[:6]
        for factor, (a, b) in itertools.product(_SUGGESTED_FACTORS, pairs):
            trial, skew = self.copy(), f"{a.name}, {b.name} = s.skew({a.name}, {b.name}, {factor})"
            try:
                _, skewed = trial._apply(SkewSteps.skew, {"outer": a, "inner": b, "factor": factor})
                if len(named) > 1:
                    trial._apply(method, {key: _swapped(x, b, skewed) for key, x in arguments.items()})
                    return f"Skew the loops first: `{skew}`."
                trial._apply(SkewSteps.reorder, {"loops": [skewed, a]})
                trial._apply(method, {key: _swapped(x, named[0], a) for key, x in arguments.items()})
            except Refusal:
                continue
            return (
                f"Make a wavefront: `{skew}`, `s.reorder([{b.name}, {a.name}])`, and then {method.__name__} {a.name}."
            )
        return None


def _swapped(argument: object, old: Loop, new: Loop) -> object:
    if isinstance(argument, list):
        return [_swapped(each, old, new) for each in argument]
    return new if argument == old else argument
