"""Turns a vectorized loop into wide loads, an unrolled loop over registers, and wide stores."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cinnpy.ir.analysis.accesses import copied
from cinnpy.ir.expr import ONE, TRUE, ZERO, Buffer, Const, Expr, Load, NonNegative, Var, index
from cinnpy.ir.expr.operators import all_of, conjuncts, select
from cinnpy.ir.expr.walk import Rewriter, loads, substitute
from cinnpy.ir.nodes.stmt import Allocate, Barrier, Body, For, If, Stmt, Store, ThreadReduce, guarded, transform, walk

_WIDTHS = (16, 8, 4)  # bytes


@dataclass(frozen=True, eq=False)
class VectorMove(Stmt):
    """Moves `width` bytes between consecutive `registers` and `memory`, which is aligned to `width`."""

    registers: Load
    memory: Load
    width: int
    is_store: bool

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.registers, self.memory


@dataclass(frozen=True, eq=False)
class AsyncCopy(Stmt):
    """Starts to fill `width` aligned bytes at `shared`, with `count` elements from `source` and then zeros."""

    shared: Load
    source: Load
    width: int
    count: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.shared, self.source, self.count


class Vectorizer:
    """Vectorizes loops. It may assume that the global buffers in `trusted` are aligned.

    `assumed` records what a launch must then check: for each buffer, its alignment in bytes, and expressions of sizes
    that must be 0.
    """

    def __init__(self, scalars: Collection[Var], trusted: Collection[Buffer]) -> None:
        self.assumed: dict[Buffer, tuple[int, tuple[Expr, ...]]] = {}
        self._scalars = frozenset(scalars)
        self._trusted = trusted

    def __call__(self, body: Body) -> Body:
        return transform(transform(body, self._loop), _single_copy)

    def _loop(self, loop: Stmt) -> Body:
        if not isinstance(loop, For) or not (loop.kind == "vectorize" or _only_accumulates(loop)):
            return (loop,)
        lanes = replace(loop, kind="unroll")
        if any(isinstance(stmt, Barrier | ThreadReduce | Allocate) for stmt in walk(loop.body)):
            return (lanes,)
        return self._distribute(loop.body, lanes) or (lanes,)

    def _distribute(self, body: Body, lanes: For) -> Body | None:
        """Distributes the lane loop over `body`, or None if that gives no wide access. The lanes are independent."""
        parts = [self._statement(stmt, lanes) for stmt in body]
        if not any(parts):
            return None
        return tuple(new for stmt, part in zip(body, parts, strict=True) for new in part or _lane_loop(lanes, stmt))

    def _statement(self, stmt: Stmt, lanes: For) -> Body | None:
        if isinstance(stmt, Store):
            return None if stmt.atomic else self._store(stmt, lanes)
        if not stmt.bodies:
            return None
        if all(lanes.var not in expr.free for expr in stmt.exprs):
            distributed = {body: self._distribute(body, lanes) for body in stmt.bodies}
            if any(distributed.values()):
                return (stmt.with_bodies(lambda body: distributed[body] or _lane_loop(lanes, *body)),)
        elif isinstance(stmt, If) and (whole := _in_every_lane(stmt.condition, lanes)) is not None:
            wide = self._distribute(stmt.then, lanes)
            return wide and guarded(whole, wide, _lane_loop(lanes, stmt))
        return None

    def _store(self, store: Store, lanes: For) -> Body | None:
        if store.asynchronous and (copies := self._async_copies(store, lanes)):
            return copies
        place, value = store.place, store.value
        if isinstance(value, Load) and value.mask is None:
            for registers, memory in ((place, value), (value, place)):
                is_direct = registers.buffer.memory == "local" and _is_consecutive(registers.indices[0], lanes.var)
                if is_direct and (moves := self._moves(registers, memory, lanes, memory is place)):
                    return moves
        before: Body = ()
        staged: dict[Expr, Expr] = {}
        stages: list[Buffer] = []
        for load in loads([*place.operands, value]):
            cell = _registers_for(load, lanes)
            whole = TRUE if load.mask is None else _in_every_lane(load.mask, lanes)
            if whole is not None and (moves := self._moves(cell, load, lanes, is_store=False)):
                before += guarded(whole, moves, _lane_loop(lanes, Store(cell, load)))
                staged[load] = cell
                stages.append(cell.buffer)
        rewrite = Rewriter(given=staged, keep=lambda node: not node.has_load)
        cell = _registers_for(place, lanes)
        if after := self._moves(cell, place, lanes, is_store=True):
            stages.append(cell.buffer)
        else:
            cell = Load(place.buffer, tuple(map(rewrite, place.indices)))
        compute = _lane_loop(lanes, Store(cell, rewrite(value)))
        return (Allocate(tuple(stages), before + compute + after),) if stages else None

    def _moves(self, registers: Load, memory: Load, lanes: For, is_store: bool) -> Body:
        """The widest moves that cover all lanes, or none."""
        width = self._width(memory, lanes)
        starts = _starts(memory, lanes, width)
        return tuple(VectorMove(_at(registers, lanes, i), _at(memory, lanes, i), width, is_store) for i in starts)

    def _async_copies(self, store: Store, lanes: For) -> Body:
        source, condition = copied(store.value) or (store.place, TRUE)
        if source.buffer.memory != "global" or _leading_lanes(condition, lanes, 0, 1) is None:
            return ()
        width = self._width(source, lanes, self._width(store.place, lanes))
        step = width // source.dtype.itemsize
        return tuple(
            AsyncCopy(_at(store.place, lanes, i), _at(source, lanes, i), width, count)
            for i in _starts(source, lanes, width)
            if (count := _leading_lanes(condition, lanes, i, step))
        )

    def _width(self, memory: Load, lanes: For, limit: int = _WIDTHS[0]) -> int:
        """The bytes of the widest aligned accesses that cover all lanes, or 0."""
        buffer, count = memory.buffer, index.as_int(lanes.extent) or 1
        if buffer.memory == "local" or not _is_consecutive(memory.indices[0], lanes.var):
            return 0
        if buffer.memory == "global" and buffer not in self._trusted:
            return 0
        for width in [x for x in _WIDTHS if x <= limit]:
            step, first = width // buffer.dtype.itemsize, _at(memory, lanes, 0).indices[0]
            zeros = self._alignment(first, step) if step > 1 and count % step == 0 else None
            if zeros is None or (zeros and buffer.memory == "shared"):
                continue
            if buffer.memory == "global":
                widest, earlier = self.assumed.get(buffer, (0, ()))
                self.assumed[buffer] = max(width, widest), tuple(dict.fromkeys([*earlier, *zeros]))
            return width
        return 0

    def _alignment(self, position: Expr, step: int) -> list[Expr] | None:
        """Expressions of sizes which, if all 0, make `position` a multiple of `step`."""
        coefficients, offset = index.terms(position)
        zeros: list[Expr] = []
        for atom, weight in coefficients.items():
            sizes = [factor for factor in index.factors(atom) if factor.free <= self._scalars and not factor.has_load]
            if weight % step:
                if not sizes:
                    return None
                zeros.append(index.product(sizes) * weight % step)
        return None if offset % step else zeros


def _only_accumulates(loop: For) -> bool:
    """Whether it is an unrolled update of one register. Its loads from memory can then go first, as vectors."""
    *guards, last = walk(loop.body) if loop.kind == "unroll" and loop.body else [loop]
    is_fixed = isinstance(last, Store) and last.place.buffer.memory == "local" and loop.var not in last.place.free
    return is_fixed and all(isinstance(x, If) and not x.condition.has_load for x in guards)


def _at(place: Load, lanes: For, lane: int) -> Load:
    return Load(place.buffer, (substitute(place.indices[0], {lanes.var: lanes.start + lane}),))


def _starts(memory: Load, lanes: For, width: int) -> Sequence[int]:
    return range(0, index.as_int(lanes.extent) or 1, width // memory.dtype.itemsize) if width else ()


def _single_copy(stmt: Stmt) -> Body:
    """An asynchronous store that is in no vector. One of under 4 bytes stays, and lands at once."""
    found = copied(stmt.value) if isinstance(stmt, Store) and stmt.asynchronous else None
    if not (isinstance(stmt, Store) and found and found[0].buffer.memory == "global" and found[0].dtype.bits >= 32):
        return (stmt,)
    return (AsyncCopy(stmt.place, found[0], found[0].dtype.itemsize, select(found[1], ONE, ZERO)),)


def _leading_lanes(condition: Expr, lanes: For, first: int, limit: int) -> Expr | None:
    """In how many of `limit` lanes from `first` the condition holds. None unless those come before all the others."""
    count, uniform = index.of(limit), list[Expr]()
    for part in conjuncts(condition):
        if lanes.var not in part.free:
            uniform.append(part)
        elif isinstance(part, NonNegative) and lanes.var not in (part.value + lanes.var).free:
            ends = [substitute(part, {lanes.var: lanes.start + first + k}) for k in (0, limit - 1)]
            left = substitute(part.value, {lanes.var: lanes.start + first}) + 1
            uniform += ends[:1]
            count = count if ends[0] is ends[1] else index.minimum(count, left)
        else:
            return None
    return select(all_of(uniform), count, ZERO)


def _lane_loop(lanes: For, *body: Stmt) -> Body:
    return (replace(lanes, body=body),) if body else ()


def _registers_for(place: Load, lanes: For) -> Load:
    stage = Buffer(f"{place.buffer.name}_lanes", (lanes.extent,), place.dtype, memory="local")
    return Load(stage, (lanes.var - lanes.start,))


def _is_consecutive(position: Expr, lane: Var) -> bool:
    return lane not in (position - lane).free


def _in_every_lane(condition: Expr, lanes: For) -> Expr | None:
    """A test that `condition` holds in all lanes, or None if the first and last lanes do not decide that."""
    tests: list[Expr] = []
    for part in conjuncts(condition):
        if lanes.var not in part.free:
            tests.append(part)
            continue
        if not isinstance(part, NonNegative):
            return None
        slope = index.terms(part.value)[0].get(lanes.var, 0)
        if lanes.var in (part.value - lanes.var * slope).free:
            return None
        tests.append(substitute(part, {lanes.var: lanes.start if slope > 0 else lanes.stop - Const(1)}))
    return all_of(tests)
