"""Checks the final program's accesses: all in range, nothing read before it is written, and every output written.

It shares no reasoning with the legality checks or the passes. For given sizes it enumerates the accesses themselves.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from cinnpy.ir.errors import InvalidIRError
from cinnpy.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Load, Sum, Var
from cinnpy.ir.expr.dtypes import INT64
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.index import product
from cinnpy.ir.expr.paths import reach
from cinnpy.ir.expr.walk import postorder
from cinnpy.ir.nodes.program import Nest, Program
from cinnpy.ir.nodes.stmt import (
    BLOCK_AXES,
    GPU_VARS,
    Allocate,
    Body,
    Call,
    For,
    If,
    Issue,
    Prefetch,
    Stmt,
    Store,
    ThreadReduce,
    buffers_written,
    walk,
)
from cinnpy.ir.verify.instances import BadAccess, Indices, Instances

_BUDGET = 1 << 19  # instances of statements that are enumerated for one set of sizes
_LEAST_BUDGET = 1 << 14  # for each nest
_SAMPLES = 3
_LARGEST_SIZE = 1 << 12
_NEVER = np.iinfo(np.int64).max

# Counts this process's checks by outcome: "whole", "in part" for a run over the budget, or "no valid sizes".
reached: Counter[str] = Counter()


def verify_memory(program: Program) -> None:
    """Checks the program at a few sizes, sampled from around the constants that appear in it."""
    samples = list(_sample_scalars(program))
    reached["no valid sizes"] += not samples
    for scalars in samples:
        verify_memory_at(program, scalars)


def verify_memory_at(program: Program, scalars: Mapping[Var, Any]) -> None:
    """Checks the program at `scalars`, which must meet its requirements. Unknown strides are those of dense arrays."""
    known: dict[Expr, Any] = {var: var.dtype.numpy.type(value) for var, value in scalars.items()}
    known |= {var: np.int64(step) for var, step in _strides(program, scalars).items()}
    try:
        with np.errstate(all="ignore"):
            is_whole = _Enumeration(program, Instances(known)).run()
    except BadAccess as problem:
        setting = ", ".join(f"{var.name} = {value}" for var, value in scalars.items())
        raise InvalidIRError(f"After the last pass: {problem}{setting and f' (with {setting})'}.") from None
    reached["whole" if is_whole else "in part"] += 1


def _strides(program: Program, scalars: Mapping[Var, Any]) -> dict[Var, int]:
    strides: dict[Var, int] = {}
    for buffer in program.signature.buffers:
        variables = buffer.strides or ()
        dense = {var: evaluate(product(buffer.shape[axis + 1 :]), scalars) for axis, var in enumerate(variables)}
        strides |= {
            var: evaluate(x, {**scalars, **dense}) for var, x in zip(variables, buffer.steps or (), strict=True)
        }
    return strides


def _sample_scalars(program: Program) -> Iterator[dict[Var, int]]:
    strides = {stride for buffer in program.signature.buffers for stride in buffer.strides or ()}
    variables = [var for var in program.signature.scalars if var not in strides]
    roots = [x for nest in program.nests for stmt in walk(nest.body) if stmt.bodies for x in stmt.exprs]
    roots += [each.condition for each in program.requirements]
    constants = {
        abs(x.offset if isinstance(x, Sum) else x.value)
        for x in postorder(roots)
        if isinstance(x, Sum | Const) and x.dtype is INT64
    }
    edges = sorted({0, 1, 2, 3, 5} | {x + step for x in constants if 1 < x < _LARGEST_SIZE for step in (-1, 0, 1, 3)})
    # The first sample is large, where extents such as `c - n` are empty, and the others may have a size of 0.
    rng, seen = random.Random(len(roots)), list[dict[Var, int]]()
    for attempt in range(60):
        pool = edges[len(edges) // 2 :] if not seen and attempt < 20 else edges[: 6 + attempt * 2]
        scalars = {var: rng.choice(pool) if var.dtype is INT64 else rng.randrange(4) for var in variables}
        dense = _strides(program, scalars) | scalars
        if scalars not in seen and all(evaluate(each.condition, dense) for each in program.requirements):
            seen.append(scalars)
            yield scalars
        if len(seen) == (_SAMPLES if variables else 1):
            return


@dataclass(eq=False)
class _Storage:
    """A buffer, over all its lifetimes. `life` numbers the lifetimes, and `depth` loops enclose the allocation."""

    buffer: Buffer
    size: int
    life: Var | None = None
    depth: int = 0
    is_given: bool = False  # the caller passes it, already initialised
    origin: int = 0  # the elements before its first, in a view with negative strides


@dataclass(frozen=True)
class _Access:
    storage: _Storage
    is_write: bool
    instances: Instances
    delay: int
    cells: Indices  # lifetime * size + address
    chosen: Any = ...  # the instances that perform the access

    @property
    def times(self) -> Indices:
        return np.broadcast_to(self.instances.start[self.chosen] + self.delay, self.cells.shape)


@dataclass
class _Record:
    """The accesses seen. Buffers in `partial` are written in skipped iterations, so they are only bounds-checked."""

    accesses: list[_Access] = field(default_factory=list)
    partial: set[_Storage] = field(default_factory=set)


class _OverBudget(Exception):
    pass


class _Enumeration:
    def __init__(self, program: Program, entry: Instances) -> None:
        self._program, self._entry = program, entry
        self._storage: dict[Buffer, _Storage] = {}
        for param in program.signature.params:
            if isinstance(buffer := param.value, Buffer):
                self._allocate(buffer).is_given = param.io == "input" or param.in_place
        for slot in program.workspace:
            for buffer in slot:
                self._allocate(buffer)
        self._record = _Record()
        self._budget = 0
        self._cut_depth = 0  # the outermost this many loops run only their first and last iterations
        self._depth = 0  # the number of enclosing loops
        self._gpu_block: tuple[Var | None, int] = None, 0  # the lifetime and depth of shared memory
        self._host_loop: Var | None = None

    def _allocate(self, buffer: Buffer, life: Var | None = None, depth: int = 0) -> _Storage:
        storage = self._storage[buffer] = _Storage(buffer, max(int(self._entry(buffer.size)), 0), life, depth)
        if buffer.known_strides and storage.size:
            ends = [
                int(self._entry((x - 1) * step)) for x, step in zip(buffer.shape, buffer.known_strides, strict=True)
            ]
            storage.size, storage.origin = sum(map(abs, ends)) + 1, -sum(min(end, 0) for end in ends)
        return storage

    def run(self) -> bool:
        """Runs the checks, and returns whether every iteration was enumerated."""
        whole, clock, is_whole = _Record(), 0, True
        for phase in self._program.phases:
            clock = self._phase(phase, clock)
            whole.accesses += self._record.accesses
            whole.partial |= self._record.partial
            is_whole &= not self._cut_depth
        by_storage: dict[_Storage, list[_Access]] = {self._storage[x]: [] for x in self._program.signature.outputs}
        for access in whole.accesses:
            by_storage.setdefault(access.storage, []).append(access)
        for storage, accesses in by_storage.items():
            if storage not in whole.partial and not storage.is_given:
                _check_initialised(storage, accesses, storage.buffer in self._program.signature.outputs)
        for slot in self._program.workspace:
            _check_disjoint_live_ranges([by_storage.get(self._storage[buffer], []) for buffer in slot])
        return is_whole

    def _phase(self, nests: list[Nest], clock: int) -> int:
        body, outer = tuple(stmt for nest in nests for stmt in _launched(nest)), dict(self._storage)
        if (nest := nests[0]).host_loop:
            self._host_loop = nest.host_loop[0]
            body = (For(*nest.host_loop, body),)
        for self._cut_depth in range(_loop_depth(body) + 1):
            self._record, self._storage, self._depth, self._gpu_block = _Record(), dict(outer), 0, (None, 0)
            self._budget = max(_BUDGET // len(self._program.nests), _LEAST_BUDGET)
            try:
                return self._body(body, self._entry, clock)
            except _OverBudget:
                continue
            except BadAccess as problem:
                raise BadAccess(f"in {nest.name}, {problem}") from None
            finally:
                self._storage = outer
        self._record, self._cut_depth = _Record([], {outer[x] for x in buffers_written(body) if x in outer}), 1
        return clock

    def _spend(self, count: float) -> None:
        self._budget -= int(count)
        if self._budget < 0:
            raise _OverBudget

    def _body(self, body: Body, here: Instances, clock: int) -> int:
        """Enumerates statements that begin `clock` after each instance starts, and gives the time when they end."""
        for stmt in body if here.count else ():
            self._spend(here.count)
            self._accesses(stmt, here, clock)
            clock += 2  # a statement reads, and then writes
            match stmt:
                case For():
                    clock = self._loop(stmt, here, clock)
                case If():
                    holds = here(stmt.condition)
                    clock = self._body(stmt.then, here.where(holds), clock)
                    clock = self._body(stmt.otherwise, here.where(~holds), clock) if stmt.otherwise else clock
                case Allocate():
                    self._enter(stmt, here)
                    clock = self._body(stmt.body, here, clock)
                case _:
                    clock = self._body(sum(stmt.bodies, ()), here, clock)
        return clock

    def _enter(self, allocate: Allocate, here: Instances) -> None:
        life = here.number("life")
        for buffer in allocate.buffers:
            if buffer.memory != "shared" or not self._program.target.is_gpu:
                self._allocate(buffer, life, self._depth)
            elif buffer not in self._storage:
                self._allocate(buffer, *self._gpu_block)

    def _loop(self, loop: For, here: Instances, clock: int) -> int:
        first = here.each(here(loop.start))
        trips = np.maximum(here(loop.stop) - first, 0)
        is_cut = self._depth < self._cut_depth and trips.max() > 2
        kept = np.minimum(trips, 2) if is_cut else trips
        self._spend(kept.sum(dtype=np.float64))
        inside = np.repeat(np.arange(here.count), kept)
        rank = np.arange(len(inside)) - (np.cumsum(kept) - kept)[inside]
        inner = Instances({loop.var: first[inside] + (rank * (trips[inside] - 1) if is_cut else rank)}, here, inside)
        around = self._gpu_block
        if loop.kind in BLOCK_AXES or loop.var is self._host_loop:
            self._gpu_block = inner.number("block"), self._depth + 1
        self._depth += 1
        duration = self._body(loop.body, inner, 0)
        self._depth, self._gpu_block = self._depth - 1, around
        if is_cut:  # the skipped iterations may be the only ones that write a buffer
            written = [self._storage[x] for x in buffers_written(loop.body) if x in self._storage]
            self._record.partial.update(x for x in written if x.depth <= self._depth)
        # Lanes and threads are modelled in lockstep, so that none can rely on a later statement of another.
        period = duration if loop.kind in ("serial", "unroll") else 0
        inner.delay = clock + rank * period
        return clock + duration + period * max(int(kept.max()) - 1, 0)

    def _accesses(self, stmt: Stmt, here: Instances, clock: int) -> None:
        roots = stmt.exprs
        match stmt:
            case Store(place, value, atomic):
                roots = (value, place) if atomic else (value, *place.operands)
                self._access(place, TRUE, True, here, clock)
            case Prefetch(place):
                roots = place.operands
            case ThreadReduce():
                roots = stmt.cells
            case Call() | Issue():
                for buffer in [x for x in stmt.inputs if isinstance(x, Buffer)]:
                    self._whole(self._storage[buffer], False, here, clock)
                self._whole(self._storage[stmt.output], True, here, clock)
        for node, when in reach(roots).items():
            if isinstance(node, Load):
                self._access(node, when.condition if when.exact else None, False, here, clock)

    def _whole(self, storage: _Storage, is_write: bool, here: Instances, clock: int) -> None:
        if storage.size * here.count <= _BUDGET:
            each = np.repeat(np.arange(here.count), storage.size)
            lives = here.each(here(storage.life or ZERO))
            cells = lives[each] * storage.size + np.tile(np.arange(storage.size), here.count)
            self._record.accesses.append(_Access(storage, is_write, here, clock + is_write, cells, each))
        elif is_write:
            self._record.partial.add(storage)

    def _access(self, load: Load, is_used: Expr | None, is_write: bool, here: Instances, clock: int) -> None:
        """Both sides of a select must be in range, but only the side that `is_used` must be initialised."""
        storage, verb = self._storage[load.buffer], "writes" if is_write else "reads"
        addresses, touches = here.each(here(load.indices[0])), here(load.mask or TRUE)
        outside = ((addresses + storage.origin).view(np.uint64) >= storage.size) & touches
        if outside.any():
            element = f"{load.buffer.name}[{addresses[outside.argmax()]}]"
            raise BadAccess(f"a statement {verb} {element}, which is outside its {storage.size} elements")
        if is_write and storage.is_given and load.buffer not in self._program.signature.outputs:
            raise BadAccess(f"a statement writes the input {load.buffer.name}")
        if storage.is_given or is_used is None:
            return
        cells = addresses if storage.life is None else addresses + here(storage.life) * storage.size
        counts = touches & here(is_used)
        chosen = ... if counts.all() else np.flatnonzero(here.each(counts))
        self._record.accesses.append(_Access(storage, is_write, here, clock + is_write, cells[chosen], chosen))


def _launched(nest: Nest) -> Body:
    body = nest.body
    for axis, extent in reversed(nest.launch):
        body = (For(GPU_VARS[axis], extent, body, axis),)
    return body


def _loop_depth(body: Body) -> int:
    return max((_loop_depth(inner) + isinstance(stmt, For) for stmt in body for inner in stmt.bodies), default=0)


def _check_initialised(storage: _Storage, accesses: list[_Access], is_output: bool) -> None:
    name, none = storage.buffer.name, np.zeros(0, np.int64)
    cells = np.concatenate([none, *[x.cells for x in accesses]])
    times = np.concatenate([none, *[x.times for x in accesses]])
    is_write = np.repeat(np.array([x.is_write for x in accesses], bool), [len(x.cells) for x in accesses])
    is_sparse = cells.max(initial=0) > 4 * len(cells)
    distinct, numbers = np.unique(cells, return_inverse=True) if is_sparse else (None, cells)
    first_write = np.full(numbers.max(initial=-1) + 1, _NEVER)
    np.minimum.at(first_write, numbers[is_write], times[is_write])
    if (early := first_write[numbers] > times).any():
        raise BadAccess(f"{name}[{cells[early.argmax()] % storage.size}] is read before it is written")
    if is_output:
        written = np.flatnonzero(first_write != _NEVER) if distinct is None else distinct
        if len(written) < storage.size:
            raise BadAccess(f"the output element {name}[{np.sum(written == np.arange(len(written)))}] is never written")


def _check_disjoint_live_ranges(sharers: list[list[_Access]]) -> None:
    """The buffers of one workspace slot must not be in use at the same time."""
    spans = []
    for accesses in sharers if len(sharers) > 1 else ():
        if times := [x.times for x in accesses if len(x.cells)]:
            spans.append((min(x.min() for x in times), max(x.max() for x in times), accesses[0].storage.buffer.name))
    spans.sort()
    for (_, end, one), (start, _, other) in pairwise(spans):
        if start <= end:
            raise BadAccess(f"{one} and {other} share memory while both are in use")
