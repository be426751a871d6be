"""Records the statements of a trace.

A branch on data is traced by running the function, or the loop's body, again for its other side. What comes before the
branch is replayed from a log, so that it is recorded only once.
"""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path as FilePath
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Buffer, Const, Expr, Load
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.index import SIZE_LIMIT
from cinnpy.ir.expr.operators import conjuncts, negate
from cinnpy.ir.expr.paths import Path
from cinnpy.ir.expr.walk import load_rewriter, loads, substitute
from cinnpy.ir.nodes.block import Axis
from cinnpy.numpy.bytecode import assigned_names
from cinnpy.numpy.joining import Side, joined
from cinnpy.numpy.program import AXES, Stage, Statement, Update, axes_of, inside

MAX_PATHS = 64
MAX_STATEMENTS = 4000
_OURS = tuple(f"{FilePath(file).parent}/" for file in (FilePath(__file__).parent, np.__file__))
_OURS += (f"{FilePath(np.__file__).parents[1]}/scipy/",)  # an error is reported where the user called it
_T = TypeVar("_T")

Site = tuple[Any, int]  # a `for` statement: its code object, and its offset in that
recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


class Unroll(BaseException):
    """Starts the trace again, with one loop left to Python. The user's `except Exception` must not catch it."""

    def __init__(self, site: Site, reason: str) -> None:
        self.site, self.reason = site, reason


def _users_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def users_line(error: BaseException | None = None) -> str:
    """The line that is running, or the one that raised the error."""
    if error is not None:
        *_, last = (x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_OURS))
        return f"{last.filename}, line {last.lineno}"
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if (frame := _users_frame()) else ""


def users_name() -> str | None:
    """The variable that the running operation's result is assigned to."""
    frame = _users_frame()
    is_traced = frame is not None and type(frame.f_globals) is not dict  # and not the function's caller
    return assigned_names(frame.f_code).get(frame.f_lasti) if frame and is_traced else None


class Refused(DefinitionError):
    """It names the user's line already."""


def refusal(problem: str, advice: str, line: str = "") -> DefinitionError:
    error = Refused(f"{line or users_line()}: {problem.removesuffix('.')}.\n\n{advice}")
    if (trace := recorder.get()) is not None:
        trace.refused = error
    return error


def current() -> Recorder:
    if (found := recorder.get()) is None:
        raise refusal("this array belongs to a trace that has ended", "Return it from the function, and use that.")
    return found


@dataclass(eq=False)
class Scope:
    """The function's body, or one loop's."""

    ranges: Ranges
    guard: Path = ()
    site: Site | None = None
    outer: Scope | None = None
    counters: frozenset[Expr] = frozenset()  # those of this loop and the loops round it
    longest: int = SIZE_LIMIT
    body: list[Statement] = field(default_factory=list)
    route: tuple[Side, ...] = ()
    routes: list[tuple[Side, ...]] = field(default_factory=list)  # that of each statement
    log: list[Any] = field(default_factory=list)
    cursor: int = 0
    forks: list[int] = field(default_factory=list)  # where in the log a branch has a side still to trace
    shared: dict[object, Load] = field(default_factory=dict)
    created: set[Buffer] = field(default_factory=set)

    def statements(self) -> tuple[Statement, ...]:
        return tuple(joined(self.body, self.routes))


class Recorder:
    def __init__(self, unrolled: dict[Site, str]) -> None:
        self.unrolled = unrolled  # with the reason for each
        self.scope = Scope(Ranges())
        self.constants: dict[Buffer, Any] = {}
        self.frozen: dict[Buffer, str] = {}  # with the reason why each cannot be written to
        self.captured: set[Buffer] = set()  # they were frozen when they were made
        self.known: dict[Buffer, Callable[[], Any]] = {}  # how to get the values that depend on no argument
        self.sources: dict[tuple[object, ...], Buffer] = {}  # the constants, by their contents
        self.warnings: dict[str, None] = {}
        self.count = 0  # of statements
        self.born: dict[Buffer, int] = {}  # the count when each was made
        self.unrolling = ""  # a sentence on the loop that Python is running, for an error that this may cause
        self.refused: DefinitionError | None = None  # it stands even if the user's code catches it
        self.watched: dict[int, tuple[Any, object, str]] = {}  # outside objects, with their contents and a line
        self._origins: dict[Buffer, tuple[Expr, int]] = {}
        self._fork_line = ""
        self._clock = 0  # counts the updates
        self._changed: Counter[Buffer] = Counter()

    def logged(self, make: Callable[[], _T]) -> _T:
        """`make()`, or on a replay what it gave the first time."""
        scope = self.scope
        if scope.cursor == len(scope.log):
            scope.log.append(make())
        scope.cursor += 1
        return scope.log[scope.cursor - 1]  # type: ignore[no-any-return]

    def logged_passes(self, passes: Generator[Any, None, _T]) -> Generator[Any, None, _T]:
        """The same for a whole loop, whose body a replay does not run."""
        scope = self.scope
        result = (yield from passes) if scope.cursor == len(scope.log) else None
        return self.logged(lambda: result)  # type: ignore[return-value]

    @contextmanager
    def detached(self) -> Iterator[list[Statement]]:
        """Collects statements for the caller to place or to drop. They stay out of the log."""
        outer = self.scope
        self.scope = replace(outer, body=[], routes=[], log=[], cursor=0, shared={}, created=set())
        try:
            yield self.scope.body
        finally:
            self.scope = outer

    def append(self, statement: Statement) -> None:
        self.count += 1
        if len(self.scope.body) >= MAX_STATEMENTS:
            raise refusal(
                f"the function does more than {MAX_STATEMENTS} operations that are not in a compiled loop",
                "Write a long `while` loop, or one over a list, as a `for` over a range." + self.unrolling,
            )
        self.scope.body.append(statement)
        self.scope.routes.append(self.scope.route)

    def stage(
        self,
        name: str,
        shape: Sequence[Expr],
        value: Expr,
        over: Sequence[Axis] = (),
        kind: str = "sum",
        dtype: DType | None = None,
    ) -> Buffer:
        def make() -> Buffer:
            buffer = Buffer(users_name() or name, tuple(shape), dtype or value.dtype)
            self.born[buffer] = self.count
            self.append(Stage(buffer, axes_of(shape), value, self.scope.guard, tuple(over), kind))
            self.scope.created.add(buffer)
            if not over:
                self._origins[buffer] = value, self._clock
            return buffer

        return self.logged(make)

    def snapshot(self, name: str, value: Expr, is_forced: bool = False) -> Expr:
        """A scalar's value as it is now. Equal ones are the same node, so that equal slices have equal shapes."""
        if not (value.has_load or value.has_fault or is_forced):
            return value
        key = self.logged(lambda: (value, self.scope.guard, *[self._changed[x.buffer] for x in loads([value])]))
        if (known := self.logged(lambda: self.scope.shared.get(key))) is None:
            known = self.scope.shared[key] = Load(self.stage(name, (), value), ())
        return known

    def fingerprints(self, element: Expr) -> frozenset[object]:
        """Two arrays share one only if their elements are equal, as those of two evaluations of `x > 0` are."""

        def expanded(value: Expr) -> Expr:
            def rule(load: Load) -> Expr:
                origin, born = self._origins.get(load.buffer, (None, 0))
                if origin is None or any(self._changed[x.buffer] > born for x in (load, *loads([origin]))):
                    return load
                return substitute(expanded(origin), dict(zip(AXES, load.indices, strict=False)))

            return load_rewriter(rule)(value)

        def make() -> frozenset[object]:
            forms = element, expanded(element)
            return frozenset((x, self.scope, *[self._changed[load.buffer] for load in loads([x])]) for x in forms)

        return self.logged(make)

    def update(
        self,
        place: Load,
        axes: Sequence[Axis],
        value: Expr,
        guard: Path = (),
        adds: bool = False,
        is_carry: bool = False,
    ) -> None:
        def make() -> None:
            if place.buffer in self.frozen and not is_carry:
                raise refusal(f"this array cannot be changed: {self.frozen[place.buffer]}", "Change a .copy() of it.")
            self.append(Update(place, tuple(axes), value, (*self.scope.guard, *guard), adds, is_carry))
            self.note_changes([place.buffer])

        self.logged(make)

    def note_changes(self, buffers: Iterable[Buffer]) -> None:
        self._clock += 1
        for buffer in buffers:
            self._changed[buffer] = self._clock
            self.known.pop(buffer, None)

    def enter(self, site: Site, axis: Axis) -> Scope:
        """Opens a loop's body. An array from outside may have been changed by a later statement of an earlier step."""
        outer = self.scope
        self.scope = Scope(inside(outer.ranges, [axis]), outer.guard, site, outer, outer.counters | {axis.var})
        self._origins = {}
        return self.scope

    def values_of(self, buffer: Buffer) -> Callable[[], Any] | None:
        is_settled = self.scope.outer is None or buffer in self.scope.created or buffer in self.captured
        return self.logged(lambda: self.known.get(buffer) if is_settled else None)

    def branch(self, test: Expr) -> bool:
        """Takes one side of a test that only the kernel can decide. `paths` comes back for the other."""
        scope = self.scope
        test = simplify(test, scope.ranges)
        if isinstance(test, Const) or test in scope.guard or negate(test) in scope.guard:
            return bool(test.value) if isinstance(test, Const) else test in scope.guard
        if scope.cursor == len(scope.log):
            scope.forks.append(scope.cursor)
            self._fork_line = users_line()
            if len(scope.forks) > MAX_PATHS:
                raise self._too_many_paths()
        is_taken = self.logged(lambda: True)
        known = test if is_taken else negate(test)
        added = (known,) if known.has_load else tuple(conjuncts(known))
        scope.route += (Side(test, is_taken, len(scope.guard), len(added)),)
        scope.guard, scope.ranges = scope.guard + added, scope.ranges.assuming(known)
        return is_taken

    def paths(self) -> Iterator[None]:
        """Yields once for each way through the current scope, which the caller then runs."""
        scope, guard, ranges = self.scope, self.scope.guard, self.scope.ranges
        for _ in range(MAX_PATHS):
            yield
            if self.refused is not None:
                raise self.refused
            if self.scope is not scope:
                raise refusal(
                    "an exception left a compiled loop, and was caught", "Move the `try` out of the function."
                )
            scope.guard, scope.ranges, scope.route, scope.cursor = guard, ranges, (), 0
            if not scope.forks:
                return
            scope.log[scope.forks.pop() :] = [False]
        raise self._too_many_paths()

    def need_value(self, what: str, advice: str, node: Expr | None = None) -> DefinitionError:
        """Python needs what only the kernel knows. If a loop's steps might tell, that loop is left to Python."""
        scope: Scope | None = self.scope
        while scope is not None and scope.site is not None and scope.outer is not None:
            if node is None or node.has_load or not node.free.isdisjoint(scope.counters - scope.outer.counters):
                raise Unroll(scope.site, f"{users_line()}: {what}")
            scope = scope.outer
        return refusal(what, advice)

    def _too_many_paths(self) -> DefinitionError:
        return refusal(
            f"an `if`, a `while` or a `break` depends on data, and there are over {MAX_PATHS} ways through the code",
            "Use np.where for an `if`. For a `while` or a `break`, run a `for` over the most steps that could be "
            f"needed, and put its body under `if not done:`.{self.unrolling}",
            self._fork_line,
        )
