"""Turns a vectorized loop into wide loads, an unrolled loop over registers, and wide stores."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from cinnpy.ir.expr import TRUE, Buffer, Const, Expr, Load, NonNegative, Var, index
from cinnpy.ir.expr.operators import all_of, conjuncts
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
        return transform(body, self._loop)

    def _loop(self, loop: Stmt) -> Body:
        if not isinstance(loop, For) or loop.kind != "vectorize":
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
        buffer, count = memory.buffer, index.as_int(lanes.extent) or 1
        if buffer.memory == "local" or not _is_consecutive(memory.indices[0], lanes.var):
            return ()
        if buffer.memory == "global" and buffer not in self._trusted:
            return ()

        def at(place: Load, lane: int) -> Load:
            return Load(place.buffer, (substitute(place.indices[0], {lanes.var: lanes.start + lane}),))

        for width in _WIDTHS:
            step = width // buffer.dtype.itemsize
            zeros = self._alignment(at(memory, 0).indices[0], step) if step > 1 and count % step == 0 else None
            if zeros is None or (zeros and buffer.memory == "shared"):
                continue
            if buffer.memory == "global":
                widest, earlier = self.assumed.get(buffer, (0, ()))
                self.assumed[buffer] = max(width, widest), tuple(dict.fromkeys([*earlier, *zeros]))
            return tuple(VectorMove(at(registers, i), at(memory, i), width, is_store) for i in range(0, count, step))
        return ()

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
