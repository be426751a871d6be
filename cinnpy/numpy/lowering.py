"""Lowers a program's statements to blocks, in their order.

A large update makes a new version of its buffer, and a loop of such updates has the form that `iterate` gives, so the
scheduler can fuse and tile both. Any other update changes a mutable buffer in place.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cinnpy.ir.arith.inversion import Preimage, preimages
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import TRUE, Buffer, Const, Expr, Load, Op, Var, index
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import apply, in_range, select
from cinnpy.ir.expr.paths import Path, guarded, holds
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import Rule, load_rewriter, loads, substitute, substituter
from cinnpy.ir.nodes.block import Axis, Block, block_of, point_of
from cinnpy.language.definition import accumulator_type, contributions
from cinnpy.numpy.program import Loop, Operator, Stage, Statement, Update, axes_of, defined, inside, updated, walk
from cinnpy.numpy.recording import refusal

_MIN_STEPPED = 1 << 14  # elements: a smaller state is in the cache anyway, and updating it in place costs less code


@dataclass(frozen=True)
class _Version:
    """Where the elements of one of the program's buffers are now: the element at `axes` is `element`."""

    axes: tuple[Var, ...]
    element: Load

    def at(self, indices: Sequence[Expr]) -> Expr:
        return substitute(self.element, dict(zip(self.axes, indices, strict=True)))


class Lowering:
    def __init__(self, inputs: Mapping[Buffer, Buffer]) -> None:
        self.blocks: list[Block] = []
        self.nesting: list[int] = []
        self.mutable: set[Buffer] = set()
        self._versions: dict[Buffer, _Version] = {}
        self._stages: dict[Buffer, Stage] = {}
        self._steps: tuple[Axis, ...] = ()  # the open loops, each as long as it can be
        self._guard: Path = ()  # and the conditions that keep them to their real lengths
        self._shared = 0  # how many of them hold the last block
        self._is_in_place = False
        for own, given in inputs.items():
            self._bind(own, given)

    def buffer_of(self, own: Buffer) -> Buffer:
        return self._versions[own].element.buffer

    def _bind(self, own: Buffer, buffer: Buffer, leading: Sequence[Expr] = ()) -> None:
        point = tuple(Var("ax") for _ in own.shape)
        self._versions[own] = _Version(point, Load(buffer, (*leading, *point)))

    def _current(self) -> Rule:
        return load_rewriter(lambda x: self._versions[x.buffer].at(x.indices) if x.buffer in self._versions else x)

    def _emit(self, block: Block, shared: int = 0) -> None:
        self.blocks.append(block)
        self.nesting.append(self._shared + shared)
        self._shared = len(self._steps)

    def _assign(self, name: str, axes: Sequence[Axis], value: Expr, into: Buffer | None = None) -> Buffer:
        """An elementwise block, inside the open loops."""
        own = {axis.var: Var(axis.var.name) for axis in axes}
        every = [*self._steps, *[Axis(own[axis.var], axis.extent) for axis in axes]]
        buffer = into or Buffer(name, tuple(axis.extent for axis in every), value.dtype)
        self._emit(block_of([buffer], "assign", every, [*point_of(every), substitute(value, own)]))
        return buffer

    def copy(self, own: Buffer) -> Buffer:
        """Makes a copy of a buffer its current version."""
        made = self._stages.get(own) or Stage(own, axes_of(own.shape), TRUE)
        self._stage(replace(made, value=made.place, over=()), is_centred=False)
        return self.buffer_of(own)

    def run(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Stage() if statement.buffer in self._versions:  # it was allocated outside the loop
                    self._restart(statement)
                case Stage():
                    self._stage(statement)
                case Operator():
                    self._operator(statement)
                case Update():
                    self._update(statement)
                case Loop():
                    self._loop(statement)

    def _known(self, axes: Sequence[Axis] = ()) -> Ranges:
        return inside(Ranges(), [*self._steps, *axes])

    def _boxed(self, axes: Sequence[Axis]) -> tuple[list[Axis], Path]:
        """Axes of constant extents, and the conditions that keep their points to those of the given ones."""
        found, tests = list[Axis](), list[Expr]()
        for axis in axes:
            longest = inside(self._known(found), (), (*self._guard, *tests)).interval(axis.extent)[1]
            found.append(replace(axis, extent=index.of(int(max(min(longest, index.SIZE_LIMIT), 0)))))
            tests += [index.less(axis.var, axis.extent)] * (not isinstance(axis.extent, Const))
        return found, tuple(tests)

    def _is_safe(self, value: Expr, known: Ranges) -> bool:
        """Whether it can be evaluated at any point of the box."""
        pairs = [pair for load in loads([value]) for pair in zip(load.indices, load.buffer.shape, strict=True)]
        return not value.has_fault and all(simplify(in_range(*pair), known) is TRUE for pair in dict.fromkeys(pairs))

    def _masked(self, value: Expr, guard: Path, known: Ranges) -> Expr:
        if not guard or self._is_safe(value, known):
            return value
        if isinstance(value, Op) and value.name == "multiply":  # the factors stay apart, so a sum is a contraction
            return apply("multiply", *[self._masked(x, guard, known) for x in value.operands])
        return guarded(guard, value)

    def _stage(self, given: Stage, is_centred: bool = True) -> None:
        stage, place = _centred(given, self._known()) if is_centred else (given, list(point_of(given.axes)))
        self._stages[given.buffer] = given
        stage = stage.rewritten(self._current())
        axes, tests = self._boxed(stage.axes)
        guard, known = (*self._guard, *stage.guard, *tests), self._known(axes)
        guard = tuple(test for test in guard if simplify(test, known) is not TRUE)
        over = []
        for axis in stage.over:
            over.append(Axis(axis.var, simplify(self._masked(axis.extent, guard, known), known), "reduce"))
            known = known.within(axis.var, over[-1].extent)
        value = self._masked(stage.value, guard, known)
        if over:
            renamed = substituter({axis.var: Var(axis.var.name) for axis in (*axes, *over)})
            every = [*self._steps, *[replace(x, var=renamed(x.var), extent=renamed(x.extent)) for x in (*axes, *over)]]  # type: ignore[arg-type]
            stored, reducer = every[: -len(over)], Reducer(stage.kind, accumulator_type(value.dtype))
            buffer = Buffer(stage.buffer.name, tuple(axis.extent for axis in stored), stage.buffer.dtype)
            terms = contributions(reducer, [renamed(value)], every)
            self._emit(block_of([buffer], "reduce", every, [*point_of(stored), *terms], reducer))
        else:
            buffer = self._assign(stage.buffer.name, axes, value)
        point = tuple(axis.var for axis in given.axes)
        self._versions[stage.buffer] = _Version(point, Load(buffer, (*point_of(self._steps), *place)))

    def _restart(self, stage: Stage) -> None:
        """Gives a mutable buffer, which a loop's body makes anew in each step, its first value."""
        if stage.over:
            self._stage(first := replace(stage, buffer=replace(stage.buffer)))
            stage = replace(stage, value=first.place, over=())
        self._update(Update(stage.place, stage.axes, stage.value, stage.guard))

    def _operator(self, operator: Operator) -> None:
        steps, current = point_of(self._steps), self._current()
        extents = tuple(axis.extent for axis in self._steps)
        for own in operator.buffers:
            self._bind(own, replace(own, shape=(*extents, *own.shape), tensor=None), steps)
        for block, shared in zip(operator.rewritten(current).blocks, operator.nesting, strict=True):
            axes, buffers = (*self._steps, *block.axes), tuple(map(self.buffer_of, block.buffers))
            formula = Formula.of(*steps, *block.formula.exprs)
            self._emit(replace(block, axes=axes, bindings=point_of(axes), buffers=buffers, formula=formula), shared)

    def _update(self, update: Update, into: Buffer | None = None) -> None:
        is_mutable = self.buffer_of(update.buffer) in self.mutable
        is_stepped = bool(self._steps) and not self._is_in_place
        made = self._stages.get(update.buffer)
        if made and not (is_mutable or is_stepped or update.adds) and _rewrites_all(update, made):
            self._stage(replace(made, value=update.value, over=()))
            return
        part = None if self._is_in_place or is_mutable else self._inverse(update)
        if part is not None and (is_stepped or _share(update) >= 0.5):
            axes, current = _target_axes(update), self._current()
            old = self._versions[update.buffer].at(point_of(axes))
            new = simplify(current(substitute(update.value, part.values)), self._known(axes))
            value = select(holds([*map(current, part.conditions)]), new, old)
            self._bind(update.buffer, self._assign(update.buffer.name, axes, value, into), point_of(self._steps))
            return
        if not is_mutable:
            self.mutable.add(self.copy(update.buffer))
        place, update = self._current()(update.place), update.rewritten(self._current())
        assert isinstance(place, Load)
        axes, tests = self._boxed(update.axes)
        condition = simplify(holds([*self._guard, *_in_order(update.guard, tests)]), self._known(axes))
        # The steps, and then the other axes whose order matters, come first: a schedule keeps those loops as they are.
        last = max((k + 1 for k, axis in enumerate(axes) if axis.kind == "ordered"), default=0)
        own = {axis.var: Var(axis.var.name) for axis in axes}
        every = [replace(x, kind="ordered") for x in self._steps]
        every += [replace(x, var=own[x.var], kind="ordered" if k < last else x.kind) for k, x in enumerate(axes)]
        exprs = map(substituter(own), [*place.indices, update.value, condition])
        block = block_of(
            [place.buffer], "scatter", every, [*exprs], Reducer("sum", place.dtype) if update.adds else None
        )
        self._emit(replace(block, name=f"{place.buffer.name}_update"))

    def _inverse(self, update: Update) -> Preimage | None:
        """The point that writes each element, if that is one point, and an affine function of the element."""
        is_plain = all(axis.kind == "spatial" for axis in update.axes) and not update.adds
        if not is_plain or not all(isinstance(extent, Const) for extent in update.buffer.shape):
            return None
        axes, loops = _target_axes(update), {axis.var: axis.extent for axis in update.axes}
        parts = preimages(loops, update.place.indices, point_of(axes), self._known(axes), update.guard)
        return parts[0] if parts is not None and len(parts) == 1 and not parts[0].free else None

    def _loop(self, loop: Loop) -> None:
        if not self._steps and self._is_time_stepping(loop):
            self._iterate(loop)
            return
        if not self._steps:
            self._make_mutable(loop)
        extent = self._current()(loop.axis.extent)
        (axis,), tests = self._boxed([replace(loop.axis, extent=extent)])
        axis = replace(axis, extent=index.minimum(axis.extent, loop.longest))
        if axis.extent is Const(index.SIZE_LIMIT):
            raise refusal(
                "the number of this loop's steps depends on data, and each step depends on the one before",
                "Bound the number, as in range(start, min(stop, start + 100)), or use a slice in place of the loop.",
                loop.line,
            )
        outer = self._steps, self._guard, self._is_in_place
        guard = (*map(self._current(), loop.guard), *tests) if extent.has_load else tests
        self._steps, self._guard, self._is_in_place = (*self._steps, axis), (*self._guard, *guard), True
        self.run(loop.body)
        self._steps, self._guard, self._is_in_place = outer
        self._shared = min(self._shared, len(self._steps))

    def _make_mutable(self, loop: Loop) -> None:
        made, ranges = set(defined(loop.body)), Ranges()
        for inner in [x for x in walk([loop]) if isinstance(x, Loop)]:
            ranges = ranges.within(inner.axis.var, inner.axis.extent)
        stages = {x.buffer: x for x in walk(loop.body) if isinstance(x, Stage)}
        for own in updated(loop.body):
            if own in made:
                known = inside(ranges, stages[own].axes)
                axes = axes_of(index.of(int(max(known.interval(x.extent)[1], 0))) for x in stages[own].axes)
                self._bind(own, self._assign(own.name, axes, Const(0, own.dtype)))
            elif self.buffer_of(own) not in self.mutable:
                self.copy(own)
            self.mutable.add(self.buffer_of(own))

    def _is_time_stepping(self, loop: Loop) -> bool:
        """Whether every step rewrites most of each array that it changes, and so loses nothing by making a new one."""
        updates = [x for x in loop.body if isinstance(x, Update)]
        sizes = {x.buffer: index.as_int(x.buffer.size) or 0 for x in updates}
        if any(isinstance(x, Loop) for x in loop.body) or not isinstance(loop.axis.extent, Const):
            return False
        rewritten = {x.buffer for x in updates if _share(x) >= 0.5}
        work = sum(sizes[x] for x in rewritten)
        if work < _MIN_STEPPED or sum(size for x, size in sizes.items() if x not in rewritten) > work / 8:
            return False
        self._steps = (loop.axis,)
        is_affine = all(self._inverse(x) is not None for x in updates)
        self._steps = ()
        return is_affine

    def _iterate(self, loop: Loop) -> None:
        time, made = loop.axis, set(defined(loop.body))
        states = [x for x in updated(loop.body) if x not in made]
        histories = {x: Buffer(f"{x.name}_steps", (time.extent, *x.shape), x.dtype) for x in states}
        last = {x.buffer: x for x in loop.body if isinstance(x, Update)}
        self._steps = (time,)
        for own, history in histories.items():
            axes = axes_of(own.shape)
            earlier, first = Load(history, (time.var - 1, *point_of(axes))), self._versions[own].at(point_of(axes))
            self._bind(
                own,
                self._assign(f"{own.name}_before", axes, select(index.less(0, time.var), earlier, first)),
                [time.var],
            )
        for statement in loop.body:
            if isinstance(statement, Update):
                self._update(
                    statement, histories.get(statement.buffer) if last[statement.buffer] is statement else None
                )
            else:
                self.run([statement])
        self._steps, self._shared = (), 0
        for own, history in histories.items():
            self._bind(own, history, [time.extent - 1])
            self.copy(own)


def _rewrites_all(update: Update, stage: Stage) -> bool:
    return update.axes == stage.axes and update.place is stage.place and update.guard == stage.guard


def _in_order(guard: Path, tests: Path) -> Path:
    """A guard's conditions may use a ragged axis, and its extent may be safe only under the guard's other ones."""
    used = frozenset().union(*[test.free for test in tests])
    is_unsafe = [test.has_fault or (test.has_load and not used.isdisjoint(test.free)) for test in guard]
    split = [*is_unsafe, True].index(True)
    return (*guard[:split], *tests, *guard[split:])


def _target_axes(update: Update) -> list[Axis]:
    return [Axis(var, extent) for var, extent in zip(_TARGET, update.buffer.shape, strict=False)]


_TARGET = tuple(Var(f"i{k}") for k in range(64))


def _share(update: Update) -> float:
    """About what share of its buffer it writes."""
    ranges = inside(Ranges(), update.axes)
    points = math.prod(sum(ranges.interval(axis.extent)) / 2 for axis in update.axes)
    return points / max(index.as_int(update.buffer.size) or math.inf, 1) if math.isfinite(points) else 0


def _centred(stage: Stage, known: Ranges) -> tuple[Stage, list[Expr]]:
    """Shifts each ragged axis so that it indexes what it reads directly, as `j` in `range(i, n)` does.

    Its box can then be computed with no masks, and a triangular product is a matmul. Also gives the new indices.
    """
    place: list[Expr] = list(point_of(stage.axes))
    for k, axis in enumerate(stage.axes):
        used = {
            at - axis.var
            for load in loads([stage.value])
            for at in load.indices
            if axis.var in at.free and not at.has_load
        }
        ranges = inside(known, stage.axes[:k])
        if isinstance(axis.extent, Const) or len(used) != 1 or axis.var in (offset := used.pop()).free:
            continue
        low = ranges.interval(offset)[0]
        if offset.free and offset.free <= ranges.bounds.keys() and math.isfinite(low):
            shift = offset - int(low)
            stage = stage.rewritten(substituter({axis.var: axis.var - shift}))
            axes = (
                *stage.axes[:k],
                replace(axis, extent=simplify(stage.axes[k].extent + shift, ranges)),
                *stage.axes[k + 1 :],
            )
            stage = replace(stage, axes=axes, guard=(*stage.guard, index.less_equal(shift, axis.var)))
            place[k] = axis.var + substitute(shift, dict(zip([x.var for x in stage.axes], place, strict=True)))
    return stage, place
