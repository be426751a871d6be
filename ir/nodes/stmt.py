"""Statements. A scheduled module holds only loops and blocks; the passes turn blocks into the rest.

A body is a tuple of statements, run in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import ZERO, Buffer, Const, Expr, Load, Var
from cinnpy.ir.expr.walk import Rule, loads
from cinnpy.ir.nodes.intrinsic import Intrinsic, Register, Staged

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
# In a lowered GPU kernel these stand for the variables of the bound loops.
GPU_VARS = {axis: Var(axis) for axis in BLOCK_AXES + THREAD_AXES}


@dataclass(frozen=True, eq=False)
class Stmt:
    @property
    def exprs(self) -> tuple[Expr, ...]:
        """The expressions of this statement, not of its bodies. A store's destination is given as a Load."""
        return ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        return ()

    def with_exprs(self, rule: Rule) -> Self:
        return self

    def with_bodies(self, rule: Callable[[Body], Body]) -> Self:
        return self


Body = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """Runs `body` for `start <= var < stop`. In a scheduled module `start` is 0.

    `kind` is "serial", "parallel", "vectorize", "unroll", or the GPU axis that the loop is bound to. The iterations of
    a parallel or vectorized loop are independent. Vectorized and unrolled loops have constant bounds.
    """

    var: Var
    stop: Expr
    body: Body
    kind: str = "serial"
    start: Expr = ZERO

    @property
    def extent(self) -> Expr:
        return self.stop if self.start is ZERO else self.stop - self.start

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.start, self.stop

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def with_exprs(self, rule: Rule) -> Self:
        return type(self)(self.var, rule(self.stop), self.body, self.kind, rule(self.start))

    def with_bodies(self, rule: Callable[[Body], Body]) -> Self:
        return type(self)(self.var, self.stop, rule(self.body), self.kind, self.start)


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.condition,)

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.then, self.otherwise

    def with_exprs(self, rule: Rule) -> Self:
        return replace(self, condition=rule(self.condition))

    def with_bodies(self, rule: Callable[[Body], Body]) -> Self:
        return replace(self, then=rule(self.then), otherwise=rule(self.otherwise))


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Writes `value` to `place`, or with `atomic` adds it there atomically across threads and vector lanes.

    An `asynchronous` store lands at some time before the `AwaitCopies` that covers it.
    """

    place: Load
    value: Expr
    atomic: bool = False
    asynchronous: bool = False

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.place, self.value

    def with_exprs(self, rule: Rule) -> Self:
        return type(self)(_as_place(rule(self.place)), rule(self.value), self.atomic, self.asynchronous)


@dataclass(frozen=True, eq=False)
class Allocate(Stmt):
    """Allocates uninitialised buffers for `body`. Their shapes depend on sizes only, never on a loop variable.

    After a pass duplicates code, several `Allocate`s may hold the same Buffer, but those are never nested.
    """

    buffers: tuple[Buffer, ...]
    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def with_bodies(self, rule: Callable[[Body], Body]) -> Self:
        return replace(self, body=rule(self.body))


@dataclass(frozen=True, eq=False)
class Check(Stmt):
    """If `failed` holds, records the error `program.failures[code - 1]` for the call to raise. Execution continues."""

    failed: Expr
    code: int

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.failed,)

    def with_exprs(self, rule: Rule) -> Self:
        return replace(self, failed=rule(self.failed))


@dataclass(frozen=True, eq=False)
class IfDistinct(Stmt):
    """Runs `body`, a copy of one argument into another, unless the caller passed the same memory for both."""

    source: Buffer
    destination: Buffer
    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def with_bodies(self, rule: Callable[[Body], Body]) -> Self:
        return replace(self, body=rule(self.body))


@dataclass(frozen=True, eq=False)
class ExternFunction:
    """A C function of the user's. `pointer` is its ctypes function pointer."""

    name: str
    pointer: Any


@dataclass(frozen=True, eq=False)
class Call(Stmt):
    """Calls `void function(inputs..., output)`: buffers as pointers to dense memory, and scalars by value."""

    function: ExternFunction
    inputs: tuple[Buffer | Expr, ...]
    output: Buffer

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(value for value in self.inputs if isinstance(value, Expr))

    def with_exprs(self, rule: Rule) -> Self:
        return replace(self, inputs=tuple(rule(x) if isinstance(x, Expr) else x for x in self.inputs))


@dataclass(frozen=True, eq=False)
class Issue(Stmt):
    """Runs a machine instruction on small private buffers. One that reduces reads its `result` too.

    On the GPU, all the threads of a warp reach it together.
    """

    intrinsic: Intrinsic
    operands: tuple[Staged, ...]
    result: Staged

    @property
    def registers(self) -> list[tuple[Register, Staged]]:
        """Those that it reads."""
        accumulator = [(self.intrinsic.result, self.result)] if self.intrinsic.reducer else []
        return [*zip(self.intrinsic.operands, self.operands, strict=True), *accumulator]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(staged.buffer for _, staged in self.registers)

    @property
    def output(self) -> Buffer:
        return self.result.buffer


@dataclass(frozen=True, eq=False)
class Prefetch(Stmt):
    """A hint that `place` will be read soon. It may lie outside its buffer."""

    place: Load
    is_far: bool = False  # it is not wanted in the first level of cache yet

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.place,)

    def with_exprs(self, rule: Rule) -> Self:
        return replace(self, place=_as_place(rule(self.place)))


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """All threads of a GPU block wait here for each other."""


@dataclass(frozen=True, eq=False)
class CommitCopies(Stmt):
    """Makes a group of the thread's asynchronous stores since the last one. It may be empty."""


@dataclass(frozen=True, eq=False)
class AwaitCopies(Stmt):
    """Waits until the thread's groups of asynchronous stores have landed, all but the latest `pending`."""

    pending: int


@dataclass(frozen=True, eq=False)
class ThreadReduce(Stmt):
    """An all-reduce: combines the local `cells` of the threads that differ only in `axes`, and gives each the result.

    Every thread of the GPU block runs it. `combined` is the combiner, in terms of the variables `ours` and `theirs`.
    With `in_order`, `ours` must be the result of lower threads than `theirs`.
    """

    cells: tuple[Load, ...]
    axes: tuple[str, ...]
    ours: tuple[Var, ...]
    theirs: tuple[Var, ...]
    combined: tuple[Expr, ...]
    in_order: bool = False

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.cells + self.combined

    def with_exprs(self, rule: Rule) -> Self:
        cells = tuple(_as_place(rule(cell)) for cell in self.cells)
        return replace(self, cells=cells, combined=tuple(map(rule, self.combined)))


def _as_place(node: Expr) -> Load:
    assert isinstance(node, Load), "a rule turned a written place into a value"
    return node


def guarded(condition: Expr, then: Body, otherwise: Body = ()) -> Body:
    """An `If`, folded away if the condition is constant or both branches are empty."""
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return (If(condition, then, otherwise),) if then or otherwise else ()


def descend(stmt: Stmt, ranges: Ranges, rule: Callable[[Body, Ranges], Body]) -> Stmt:
    """Rewrites the bodies of `stmt`, passing `rule` the ranges that hold inside each."""
    match stmt:
        case For():
            ranges = ranges.within(stmt.var, stmt.stop, stmt.start)
        case If():
            return If(stmt.condition, rule(stmt.then, ranges.assuming(stmt.condition)), rule(stmt.otherwise, ranges))
    return stmt.with_bodies(lambda body: rule(body, ranges))


def walk(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement in program order, each before those inside it."""
    stack = list(body)[::-1]
    while stack:
        stmt = stack.pop()
        yield stmt
        for inner in reversed(stmt.bodies):
            stack += reversed(inner)


def transform(body: Body, rule: Callable[[Stmt], Body]) -> Body:
    """Replaces each statement, innermost first, by what `rule` makes of it."""
    return tuple(new for stmt in body for new in rule(stmt.with_bodies(lambda inner: transform(inner, rule))))


def map_exprs(body: Body, rule: Rule) -> Body:
    return transform(body, lambda stmt: (stmt.with_exprs(rule),))


def all_exprs(body: Iterable[Stmt]) -> list[Expr]:
    return [expr for stmt in walk(body) for expr in stmt.exprs]


def buffers_used(body: Iterable[Stmt]) -> list[Buffer]:
    """The buffers that lowered statements read or write, without duplicates."""
    stmts = list(walk(body))
    used = [load.buffer for load in loads(expr for stmt in stmts for expr in stmt.exprs)]
    passed = [x for stmt in stmts if isinstance(stmt, Call | Issue) for x in (*stmt.inputs, stmt.output)]
    used += [x for x in passed if isinstance(x, Buffer)]
    return list(dict.fromkeys(used))


def buffers_written(body: Iterable[Stmt]) -> list[Buffer]:
    written: list[Buffer] = []
    for stmt in walk(body):
        match stmt:
            case Store():
                written.append(stmt.place.buffer)
            case Call() | Issue():
                written.append(stmt.output)
            case ThreadReduce():
                written += [cell.buffer for cell in stmt.cells]
    return list(dict.fromkeys(written))
