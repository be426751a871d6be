"""Compiles a `for` statement once, through its iterator.

The iterator yields a symbolic counter, and each time the body comes back it compares the frame's variables with what
they were. It may yield again: for the other side of a branch, or with stand-ins for the variables that it carries.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any

import numpy as np

from cinnpy.ir.expr import Expr, Var, index
from cinnpy.ir.nodes.block import Axis
from cinnpy.numpy import arrays
from cinnpy.numpy.arrays import Array, number
from cinnpy.numpy.bytecode import ForStatement, for_statement, set_variables
from cinnpy.numpy.carrying import Carried, Retry
from cinnpy.numpy.indexing import bounded, count_of, step_of
from cinnpy.numpy.objects import contents
from cinnpy.numpy.operands import dense, position
from cinnpy.numpy.program import Loop, updated
from cinnpy.numpy.recording import Unroll, current, users_line

_QUIET_STEPS = 16
_MAX_PEELED = 3


class Steps:
    """A sequence whose item number `k` is `item(k)`, where `k` may be a loop's counter."""

    def __init__(self, count: Expr, item: Callable[[Expr], Any]) -> None:
        self.count, self.item = count, item

    def __iter__(self) -> Iterator[Any]:
        return self.iterator(sys._getframe(1))

    def iterator(self, frame: FrameType) -> Iterator[Any]:
        statement, site = for_statement(frame.f_code, frame.f_lasti), (frame.f_code, frame.f_lasti)
        if statement is None:
            return self._in_python("it is not iterated by a `for` statement of its own")
        reason = "it has a `break`, a `return` or a `yield`" if statement.leaves_early else current().unrolled.get(site)
        return self._in_python(reason) if reason else _CompiledLoop(self, frame, statement).run()

    def _in_python(self, reason: str) -> Iterator[Any]:
        trace, line = current(), users_line()
        if (count := index.as_int(self.count)) is None:
            problem = f"the number of this loop's steps varies, and it cannot be compiled as a loop because {reason}"
            raise trace.need_value(problem, "Keep what it changes in arrays of one shape and type.", self.count)
        outer, first = trace.unrolling, trace.count
        for k in range(count):
            if k == _QUIET_STEPS and trace.count - first >= k:
                trace.warnings[f"{line}: each of this loop's {count} steps is compiled, because {reason}."] = None
            trace.unrolling = f" Each step of the loop at {line} is compiled, because {reason}."
            yield self.item(index.of(k))
        trace.unrolling = outer

    def __len__(self) -> int:
        return int(number(self.count, is_weak=True))

    def __reversed__(self) -> Steps:
        return Steps(self.count, lambda k: self.item(self.count - 1 - k))

    def __next__(self) -> Any:
        """`enumerate` and `zip` are iterators in Python."""
        if self.count is index.of(0) or not len(self):
            raise StopIteration
        first, item = self.item(index.of(0)), self.item
        self.count, self.item = self.count - 1, lambda k: item(k + 1)
        return first


class Range(Steps):
    def __init__(self, *bounds: Any) -> None:
        self._bounds = bounds
        first, stop, *steps = (0, *bounds) if len(bounds) == 1 else bounds
        (given,) = steps or [1]
        (step, sign), start = step_of(given), bounded(position(first))
        super().__init__(count_of(start, bounded(position(stop)), step, sign), lambda k: number(start + k * step, True))

    def __getitem__(self, key: Any) -> Any:
        found = range(*self._bounds)[key]
        return Range(found.start, found.stop, found.step) if isinstance(found, range) else found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.arange(self.start, self.stop, self.step, dtype=dtype)

    def __contains__(self, value: Any) -> bool:
        return value in range(*self._bounds)

    def __getattr__(self, name: str) -> Any:
        return getattr(range(*self._bounds), name)

    def __eq__(self, other: object) -> bool:
        return range(*self._bounds) == (range(*other._bounds) if isinstance(other, Range) else other)

    __next__ = None  # type: ignore[assignment]


def steps_of(value: Any) -> Steps | None:
    if isinstance(value, Array) and value.ndim:
        return Steps(dense(value).extents[0], lambda k: value[number(k, is_weak=True)])
    if type(value) is range:
        return Range(value.start, value.stop, value.step)
    return value if isinstance(value, Steps) else None


@arrays.iterate_over.define
def _iterate_over(array: Array) -> Iterator[Any]:
    frame = sys._getframe(1)
    while frame.f_code is not Array.__iter__.__code__ and frame.f_back:
        frame = frame.f_back
    if (steps := steps_of(array)) is None or frame.f_back is None:
        raise TypeError("iteration over a 0-d array")
    return steps.iterator(frame.f_back)


class _CompiledLoop:
    def __init__(self, steps: Steps, frame: FrameType, statement: ForStatement) -> None:
        self._count, self._item, self._frame, self._statement = steps.count, steps.item, frame, statement
        self._site, self._line = (frame.f_code, frame.f_lasti), users_line()

    def _variables(self) -> dict[str, Any]:
        return {name: value for name, value in self._frame.f_locals.items() if name in self._statement.live}

    def run(self) -> Iterator[Any]:
        """Python runs the first steps if they differ from the others, and those that a period leaves over."""
        trace, first, period = current(), 0, 1
        since = trace.logged(lambda: trace.count)
        while (known := index.as_int(self._count - first)) is None or known > period:
            outcome = yield from trace.logged_passes(self._trace(first, period, since))
            set_variables(self._frame, outcome.variables)
            if outcome.problem is None:
                if known is None:
                    return
                first += known - known % period
                break
            if known is None or first == _MAX_PEELED or period > 1:
                raise Unroll(self._site, outcome.problem)
            if outcome.period > 1:
                period = outcome.period
            else:
                start = contents(roots := self._reachable())
                yield self._item(index.of(first))
                self._check_unchanged(roots, start)
                first += 1
        for k in range(first, index.as_int(self._count) or 0):
            yield self._item(index.of(k))

    def _trace(self, first: int, period: int, since: int) -> Generator[Any, None, Retry]:
        """Traces the body until the variables that it carries are known, and records the loop."""
        trace, before, roots = current(), self._variables(), self._reachable()
        outer, axis = trace.scope, Axis(Var(self._statement.target), (self._count - first) // period)
        carried = Carried(
            before,
            since,
            not outer.ranges.proves(axis.extent - 1),
            not (first or axis.extent.free or axis.extent.has_load),
        )
        while True:
            with trace.detached() as prologue:
                carried.begin()
            scope, start = trace.enter(self._site, axis), contents(roots)
            for _ in trace.paths():
                set_variables(self._frame, carried.current())
                for k in range(period):
                    yield self._item(axis.var * period + first + k)
                self._check_unchanged(roots, start)
                if trace.scope is scope and not carried.end(self._variables()):
                    break
            trace.scope = outer
            if (retry := carried.verdict(scope.body)) is not None:
                return retry
            if carried.is_settled:
                break
        for statement in [*prologue, Loop(axis, scope.statements(), outer.guard, self._line, scope.longest)]:
            trace.append(statement)
        trace.note_changes(updated(scope.body))
        with trace.detached() as epilogue:
            after = carried.current()
        for statement in epilogue:
            trace.append(statement)
        return Retry(after)

    def _reachable(self) -> list[Any]:
        """The Python objects that the body can reach."""
        own, statement = dict(self._frame.f_locals), self._statement
        if any(isinstance(own.get(name), Iterator) for name in statement.used & statement.live):
            raise Unroll(self._site, "its body takes items from an iterator")
        named = [dict.get(self._frame.f_globals, name) for name in statement.used if name not in own]
        return [*[own[name] for name in own if name in statement.live], *named]

    def _check_unchanged(self, roots: list[Any], start: object) -> None:
        if contents(roots) != start:
            raise Unroll(self._site, "its body changes a list, a dictionary or another object")
