"""`skew`, which slants a loop so that a recurrence can be tiled, or run as a wavefront."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cinnpy.ir.expr import ONE, SkewIndex, index
from cinnpy.ir.nodes.block import with_split
from cinnpy.ir.nodes.stmt import For
from cinnpy.schedule.base import primitive
from cinnpy.schedule.editing import edited, replaced_by
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.primitives.loops import LoopSteps
from cinnpy.schedule.recording import loops_among
from cinnpy.schedule.refusal import Refusal, shown, whole_number

_MAX_FACTOR = 1 << 16
_SUGGESTED_FACTORS = (1, 2, 3, 4)

_Split = tuple[Sequence[int | None], int]  # the factors, and the position of one part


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
            # Other checks assume that each iteration of a loop that feeds only spatial axes has its own elements.
            if {high, old} & set(site.loops_feeding("reduce", "ordered")):
                what = "accumulator" if site.block.has_accumulator else "series of updates to an element"
                problem = f"the {what} of {site.name} runs along one of these loops"
                raise Refusal(problem, "Skew the loops over its elements.", site.name)
        if not factor:
            return [outer, inner]
        var, last = self._new_var(f"{inner.name}_skewed"), high.stop - 1
        skewed = SkewIndex(high.var if factor > 0 else last - high.var, var, index.of(-abs(factor)), old.stop)
        new = replace(old, var=var, stop=old.stop + last * abs(factor), body=with_split(old.body, old.var, skewed))
        self._commit(edited(tree, path[:1], [(old, replaced_by(new))]), reorders=False)
        return [outer, Loop(var)]

    def _remedy(self, method: Callable[..., Any], arguments: dict[str, Any]) -> str | None:
        """Tries each skew of the step's loops on a copy, so that the advice is known to work."""
        named = [loop for loop in loops_among(arguments.values()) if loop.var in self._tree.paths]
        if not named or method.__name__.endswith("compute_at"):
            return None
        if len(named) == 1:
            steps = self._wavefront(named[0], method, arguments)
            slant = f"Make a wavefront: {steps}." if steps else self._wavefront_for_split(named[0], method, arguments)
            return "\n".join(filter(None, [self._other_loop(named[0], method, arguments), slant]))
        pairs = list(itertools.combinations(sorted(named, key=lambda loop: len(self._path(loop))), 2))[:6]
        for factor, (a, b) in itertools.product(_SUGGESTED_FACTORS, pairs):
            with suppress(Refusal):
                trial = self.copy()
                _, skewed = trial._apply(SkewSteps.skew, {"outer": a, "inner": b, "factor": factor})
                trial._apply(method, {key: _swapped(x, b, skewed) for key, x in arguments.items()})
                return f"Skew the loops first: {_skew_text(a, b, factor)}."
        return None

    def _other_loop(self, loop: Loop, method: Callable[..., Any], arguments: dict[str, Any]) -> str | None:
        """A loop of the same block that takes the step as it is."""
        site = self._tree.sites_under(self._path(loop))[-1]
        others = [x for x in site.loops if x.kind == "serial" and x.var is not loop.var and x.stop is not ONE]
        for other in reversed(others) if method.__name__ == "vectorize" else others:
            with suppress(Refusal):
                call = self.copy()._tried(method, arguments, Loop(other.var))
                return f"The iterations of {other.var.name} are independent, which allows {call}."
        return None

    def _tried(self, method: Callable[..., Any], arguments: dict[str, Any], loop: Loop) -> str:
        """Takes a step on `loop` in place of the loop that it names, and returns the call's text."""
        changed = {key: loop if isinstance(x, Loop) else x for key, x in arguments.items()}
        self._apply(method, changed)
        return f"`s.{method.__name__}({', '.join(map(shown, changed.values()))})`"

    def _wavefront_for_split(self, part: Loop, method: Callable[..., Any], arguments: dict[str, Any]) -> str | None:
        """A part of a split loop may have no neighbour to make a wavefront with, where the whole loop had one."""
        for count, call in enumerate(self._history):
            parts = [x.identity for x in call.step.loops_made]
            if call.step.name == "split" and part.var in parts:
                whole, split = call.arguments["loop"], (call.arguments["factors"], parts.index(part.var))
                with suppress(Refusal):
                    if steps := self._rewound(count)._wavefront(whole, method, arguments, split):
                        return f"Make a wavefront in place of the split of {whole.name}: {steps}."
        return None

    def _wavefront(
        self, loop: Loop, method: Callable[..., Any], arguments: dict[str, Any], split: _Split | None = None
    ) -> str | None:
        """The steps that skew `loop` and a neighbour, so that the outer of the two, or a part of it, takes `method`."""
        path = self._path(loop)
        chain = [Loop(x.var) for x in (*path[-2:], *path[-1].body[:1]) if isinstance(x, For)]
        for factor, (a, b) in itertools.product(_SUGGESTED_FACTORS, itertools.pairwise(chain)):
            with suppress(Refusal):
                trial, target = self.copy(), a
                _, skewed = trial._apply(SkewSteps.skew, {"outer": a, "inner": b, "factor": factor})
                trial._apply(SkewSteps.reorder, {"loops": [skewed, a]})
                steps = [_skew_text(a, b, factor), f"`s.reorder([{b.name}, {a.name}])`"]
                if split:
                    parts = trial._apply(SkewSteps.split, {"loop": a, "factors": split[0]})
                    steps.append(f"`{shown(parts)[1:-1]} = s.split({a.name}, {shown(split[0])})`")
                    target = parts[split[1]]
                return f"{', '.join(steps)}, and then {trial._tried(method, arguments, target)}"
        return None


def _skew_text(a: Loop, b: Loop, factor: int) -> str:
    return f"`{a.name}, {b.name} = s.skew({a.name}, {b.name}, {factor})`"


def _swapped(argument: object, old: Loop, new: Loop) -> object:
    if isinstance(argument, list):
        return [_swapped(each, old, new) for each in argument]
    return new if argument == old else argument
