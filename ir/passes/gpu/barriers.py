"""Inserts a barrier between accesses by different threads of a GPU block to one element, if either is a write.

Inner bodies are handled first, and a barrier goes as late as possible, so that one often covers several hazards. The
pass runs after `reuse_shared`, so that distinct buffers do not alias, and before `flatten_indices`, since `i * n + j`
is not affine.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import ONE, Expr, NonNegative, Var
from cinnpy.ir.expr.operators import conjuncts, negate
from cinnpy.ir.expr.walk import loads, plain
from cinnpy.ir.nodes.program import Nest, Program
from cinnpy.ir.nodes.stmt import (
    BLOCK_AXES,
    GPU_VARS,
    THREAD_AXES,
    Barrier,
    Body,
    For,
    If,
    Stmt,
    Store,
    ThreadReduce,
    buffers_written,
)
from cinnpy.ir.passes.gpu.hazards import Access, conflict


def place_barriers(program: Program) -> Program:
    steps = [nest.host_loop[0] for nest in program.nests if nest.host_loop]
    fixed = frozenset([*program.signature.scalars, *steps, *[GPU_VARS[axis] for axis in BLOCK_AXES]])
    nests = [
        replace(nest, body=_BarrierPlacer(nest).insert_barriers(nest.body, _Scope(fixed))[0]) for nest in program.nests
    ]
    return replace(program, nests=tuple(nests))


@dataclass(frozen=True)
class _Scope:
    fixed: frozenset[Var]  # variables that are uniform across threads and invariant in the body
    facts: tuple[Expr, ...] = ()
    divergence: str | None = None  # names the enclosing divergent loop or guard, if there is one


@dataclass(frozen=True)
class _Summary:
    """The accesses that may run before the first barrier and after the last, and whether every path has a barrier."""

    leading: tuple[Access, ...] = ()
    trailing: tuple[Access, ...] = ()
    has_barrier: bool = False

    def then(self, later: _Summary) -> _Summary:
        return _Summary(
            self.leading if self.has_barrier else _union(self.leading, later.leading),
            later.trailing if later.has_barrier else _union(self.trailing, later.trailing),
            self.has_barrier or later.has_barrier,
        )

    def otherwise(self, other: _Summary) -> _Summary:
        both_have_barrier = self.has_barrier and other.has_barrier
        return _Summary(_union(self.leading, other.leading), _union(self.trailing, other.trailing), both_have_barrier)


_BARRIER = _Summary(has_barrier=True)


def _union(a: tuple[Access, ...], b: tuple[Access, ...]) -> tuple[Access, ...]:
    return tuple(dict.fromkeys(a + b))


def _facts(condition: Expr) -> tuple[Expr, ...]:
    return tuple(plain(part.value) for part in conjuncts(condition) if isinstance(part, NonNegative))


class _BarrierPlacer:
    def __init__(self, nest: Nest) -> None:
        self._threads = {GPU_VARS[axis]: n for axis, n in nest.launch if axis in THREAD_AXES and n is not ONE}
        self._watched = {buffer for buffer in buffers_written(nest.body) if buffer.memory != "local"}

    def insert_barriers(self, body: Body, scope: _Scope, loop: Var | None = None) -> tuple[Body, _Summary]:
        """Inserts the barriers that `body` needs. If it is the body of `loop`, that includes loop-carried hazards."""
        steps: list[tuple[Stmt, _Summary]] = []
        whole = _Summary()
        for stmt in body:
            stmt, summary = self._statement(stmt, scope)
            if self._needs_barrier(whole.trailing, summary.leading, scope):
                steps.append((Barrier(), _BARRIER))
                whole = whole.then(_BARRIER)
            steps.append((stmt, summary))
            whole = whole.then(summary)
        if loop is not None:
            for position, (_, summary) in enumerate(steps):
                if self._needs_barrier(whole.trailing, summary.leading, scope, loop):
                    steps.insert(position, (Barrier(), _BARRIER))
                    break
                if summary.has_barrier:
                    break
            whole = _Summary()
            for _, summary in steps:
                whole = whole.then(summary)
        return tuple(stmt for stmt, _ in steps), whole

    def _needs_barrier(
        self, earlier: Iterable[Access], later: tuple[Access, ...], scope: _Scope, across: Var | None = None
    ) -> bool:
        fixed = scope.fixed - {across}
        for first in earlier:
            if any(conflict(first, second, self._threads, fixed, across) for second in later):
                _refuse_if_divergent(scope, f"The threads of a block exchange {first.place.buffer.name}")
                return True
        return False

    def _statement(self, stmt: Stmt, scope: _Scope) -> tuple[Stmt, _Summary]:
        accesses = self._accesses(stmt, scope)
        own = _Summary(accesses, accesses)
        match stmt:
            case Barrier():
                _refuse_if_divergent(scope, "The threads of a block fill a pipeline's tiles")
                return stmt, _BARRIER
            case ThreadReduce():
                _refuse_if_divergent(scope, f"The threads of a block combine {stmt.cells[0].buffer.name}")
            case For(var, stop, body):
                bounds = (plain(var - stmt.start), plain(stop - 1 - var))
                inner = self._enter(scope, stmt, bounds, f"the loop {var.name}")
                body, summary = self.insert_barriers(body, replace(inner, fixed=scope.fixed | {var}), var)
                if not Ranges().proves(stmt.extent - 1):
                    summary = summary.otherwise(_Summary())
                return self._after_header(replace(stmt, body=body), own, summary, scope)
            case If(condition, then, otherwise):
                then, taken = self.insert_barriers(then, self._enter(scope, stmt, _facts(condition), "a guard"))
                otherwise, other = self.insert_barriers(
                    otherwise, self._enter(scope, stmt, _facts(negate(condition)), "a guard")
                )
                return self._after_header(If(condition, then, otherwise), own, taken.otherwise(other), scope)
        if stmt.bodies:
            body, summary = self.insert_barriers(stmt.bodies[0], scope)
            return stmt.with_bodies(lambda _: body), summary
        return stmt, own

    def _after_header(self, stmt: Stmt, header: _Summary, inside: _Summary, scope: _Scope) -> tuple[Stmt, _Summary]:
        """A loop's bounds and an If's condition are read before the body runs, which may overwrite them."""
        if self._needs_barrier(header.trailing, inside.leading, scope):
            name = header.trailing[0].place.buffer.name
            raise ScheduleError(
                f"{name} decides how often a loop runs, and is overwritten inside that loop by other threads. "
                "Compute it in a nest of its own, or give it storage of its own."
            )
        return stmt, header.then(inside)

    def _enter(self, scope: _Scope, stmt: Stmt, facts: tuple[Expr, ...], what: str) -> _Scope:
        by_thread = any(not expr.free.isdisjoint(self._threads) for expr in stmt.exprs)
        by_register = bool(self._threads) and any(load.buffer.memory == "local" for load in loads(stmt.exprs))
        divergence = scope.divergence or (what if by_thread or by_register else None)
        return _Scope(scope.fixed, scope.facts + facts, divergence)

    def _accesses(self, stmt: Stmt, scope: _Scope) -> tuple[Access, ...]:
        read = (*stmt.place.operands, stmt.value) if isinstance(stmt, Store) else stmt.exprs
        found = [Access(load, "read", scope.facts) for load in loads(read)]
        if isinstance(stmt, Store):
            found.append(Access(stmt.place, "atomic" if stmt.atomic else "write", scope.facts))
        return tuple(access for access in found if access.place.buffer in self._watched)


def _refuse_if_divergent(scope: _Scope, need: str) -> None:
    if scope.divergence is not None:
        raise ScheduleError(
            f"{need} inside {scope.divergence}, so must wait for each other there, but they do not all run it equally "
            "often. Move that stage out with compute_at, keep it in local memory, or bind the rows of differing length "
            "to blockIdx and not to threadIdx."
        )
