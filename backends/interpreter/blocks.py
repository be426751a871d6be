"""Runs a scheduled module directly from its loops and blocks, without any of the passes that back ends rely on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from numpy.typing import NDArray

from cinnpy.backends.interpreter.expressions import Element, Evaluator, Known, held
from cinnpy.backends.interpreter.externs import call_extern
from cinnpy.backends.interpreter.memory import UNFINISHED, Accessor, Memory, Team, Violation, find_race
from cinnpy.ir.errors import ArgumentError, CinnError
from cinnpy.ir.expr import TRUE, Buffer, Expr, Fault, FusedIndex, Load, SkewIndex, SplitIndex, Var
from cinnpy.ir.expr.walk import free_vars, postorder
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.stmt import THREAD_AXES, Body, For

Path = tuple[For, ...]


def _blocks(body: Body, path: Path = ()) -> Iterator[tuple[Block, Path]]:
    for stmt in body:
        if isinstance(stmt, For):
            yield from _blocks(stmt.body, (*path, stmt))
        else:
            assert isinstance(stmt, Block), "a scheduled module holds only loops and blocks"
            yield stmt, path


class ModuleRun:
    """One call of a module."""

    def __init__(self, module: Module, scalars: Known, arrays: Mapping[Buffer, NDArray[Any]]) -> None:
        self.scalars = scalars
        self.loops = dict(scalars)  # and the variables of the loops that are running
        self.accessor: Accessor = {}
        self.evaluate = Evaluator(lambda buffer, element: self.memories[buffer].read(element, self.accessor), _raise)
        # Loop bounds and bindings are evaluated in a split's padding too, where what they load may not exist.
        self.locate = Evaluator(self._peek, lambda fault: held(0, fault.dtype))
        self.memories: dict[Buffer, Memory] = {
            buffer: Memory(buffer, array.shape, array, read_only=True) for buffer, array in arrays.items()
        }
        self.new_memory = Memory  # for outputs and temporaries
        self._module = module
        self._empty_loops = 0
        self._runners: dict[Block, _BlockRunner] = {}
        self._reductions: dict[For | Block, list[_Reduction]] = {}
        scopes: dict[Buffer, Path] = dict.fromkeys(module.signature.outputs, ())
        for block, path in _blocks(module.body):
            runner = self._runners[block] = _RUNNERS[block.kind](self, block, path)
            if isinstance(runner, _Reduction):
                self._reductions.setdefault(runner.path[0] if runner.path else block, []).append(runner)
            for buffer in (*block.buffers, *block.reads):
                scopes[buffer] = tuple(loop for loop in scopes.get(buffer, path) if loop in path)
        for block in self._runners:  # the parts of one reduction live as long as the longest-lived
            scopes |= dict.fromkeys(block.buffers, min((scopes[x] for x in block.buffers), key=len))
        scopes |= {buffer: () for buffer in scopes if module.storage_of(buffer).carried}
        self._allocated_in: dict[For | None, list[tuple[Buffer, Element]]] = {}
        for buffer, path in scopes.items():
            if buffer not in arrays:
                shape = self.evaluate(buffer.shape, dict(scalars))
                self._allocated_in.setdefault(path[-1] if path else None, []).append((buffer, shape))

    def run(self) -> dict[Buffer, NDArray[Any]]:
        self._body(self._module.body, None)
        return {buffer: self.memories[buffer].result() for buffer in self._module.signature.outputs}

    def _peek(self, buffer: Buffer, element: Element) -> Any:
        try:
            return self.memories[buffer].peek(element)
        except (Violation, KeyError):
            return held(0, buffer.dtype)

    def iterations(self, loop: For) -> range:
        return range(*self.locate((loop.start, loop.stop), dict(self.loops)))

    def _body(self, body: Body, owner: For | None) -> None:
        for buffer, shape in self._allocated_in.get(owner, ()):
            self.memories[buffer] = self.new_memory(buffer, shape)
        for stmt in body:
            empty_before = self._empty_loops
            if isinstance(stmt, For):
                self._loop(stmt)
            else:
                assert isinstance(stmt, Block)
                self._runners[stmt].reporting(self._runners[stmt].visit)
            for reduction in self._reductions.get(stmt, ()):
                reduction.reporting(partial(reduction.finish, self._empty_loops > empty_before))

    def _loop(self, loop: For) -> None:
        outer, iterations = self.accessor, self.iterations(loop)
        self._empty_loops += not iterations
        team = None
        if loop.kind not in ("serial", "unroll"):
            name = loop.var.name.replace("{", "{{").replace("}", "}}")
            team = Team(f"iterations {{}} and {{}} of the loop {name} ({loop.kind})", loop)
        for iteration in iterations:
            self.loops[loop.var] = iteration
            if team is not None:
                self.accessor = {**outer, team: iteration}
            self._body(loop.body, loop)
        self.accessor = outer


def _raise(fault: Fault) -> None:
    raise ArgumentError(fault.message)


class _Axes:
    """The spatial axes of a block, or its other axes, and the mapping from loop iterations to their points."""

    def __init__(self, run: ModuleRun, block: Block, spatial: bool) -> None:
        chosen = [i for i, axis in enumerate(block.axes) if (axis.kind == "spatial") == spatial]
        self._run = run
        self._axes = [block.axes[i] for i in chosen]
        self.bindings = tuple(block.bindings[i] for i in chosen)
        # The padding of a split reduction loop skips reduction points, but never the output element itself.
        inner = _iterating_nodes(tuple(block.bindings_of("reduce", "ordered")))
        variables = {node for node in inner if isinstance(node, Var)}
        # A split of another loop may be nested in such a split, so classify each split separately.
        idle = [node for node in postorder(block.idle) if isinstance(node, SplitIndex)]
        self._guarding = self.bindings + tuple(
            x for x in idle if variables.isdisjoint(_iterating_nodes((x,))) == spatial
        )
        self._splits = [node for node in postorder(self._guarding) if isinstance(node, SplitIndex)]
        self._where = TRUE if spatial else block.where

    def enter(self, known: Known) -> Element | None:
        """Binds the axes in `known` to the current iteration's point and returns it, or None to skip the iteration."""
        run, loops = self._run, dict(self._run.loops)
        point = run.locate(self._guarding, loops)[: len(self._axes)]
        for split in self._splits:
            if loops[split] >= loops[split.extent] or (loops[split] < 0 and isinstance(split, SkewIndex)):
                return None
        for axis, position in zip(self._axes, point, strict=True):
            extent = known.get(axis.extent)
            if not 0 <= position < (run.evaluate((axis.extent,), known)[0] if extent is None else extent):
                return None
            known[axis.var] = position
        return point if self._admits(known) else None

    def _admits(self, known: Known) -> bool:
        return self._where is TRUE or bool(self._run.evaluate((self._where,), known)[0])

    def count(self, known: Known, first: int = 0) -> int:
        """How many points there are, given the other axes."""
        if first == len(self._axes):
            return self._admits(dict(known))
        axis, later = self._axes[first], [self._where, *[axis.extent for axis in self._axes[first + 1 :]]]
        extent: int = self._run.evaluate((axis.extent,), dict(known))[0]
        if extent > 0 and axis.var not in free_vars(later):
            return extent * self.count(known, first + 1)
        return sum(self.count({**known, axis.var: position}, first + 1) for position in range(extent))


class _BlockRunner:
    """What one block does each time that the loops reach it."""

    def __init__(self, run: ModuleRun, block: Block, path: Path) -> None:
        self.run = run
        self.block = block
        self.spatial = _Axes(run, block, spatial=True)
        self.others = _Axes(run, block, spatial=False)
        self.indices, self.values = (block.indices, block.values) if block.call is None else ((), ())

    def reporting(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Violation as violation:
            raise CinnError(f"Block {self.block.name} {violation}.") from None

    def visit(self) -> None:
        known = dict(self.run.scalars)
        point = self.spatial.enter(known)
        try:
            if point is not None:
                self.at(point, known)
        except ArgumentError as error:  # an index that came from data is out of range
            place = ", ".join(f"{axis.var.name} = {known[axis.var]}" for axis in self.block.axes if axis.var in known)
            cause = str(error).removesuffix(".")
            raise ArgumentError(f"{cause}. That is in block {self.block.name}{place and ', at '}{place}.") from None

    def at(self, point: Element, known: Known) -> None:
        run, block = self.run, self.block
        if (self.others.bindings or block.where is not TRUE) and self.others.enter(known) is None:
            return
        if block.condition is not None and not run.evaluate((block.condition,), known)[0]:
            return
        element, (value,) = run.evaluate(self.indices, known), run.evaluate(self.values, known)
        memory = run.memories[block.buffer]
        (memory.write if block.reducer is None else memory.add)(element, value, run.accessor)


class _Accumulation(_BlockRunner):
    """The base class of reductions and scans."""

    def __init__(self, run: ModuleRun, block: Block, path: Path) -> None:
        super().__init__(run, block, path)
        assert block.reducer is not None
        self._accumulator_vars: tuple[Expr, ...] = tuple(
            Var("held", dtype) for dtype in block.reducer.accumulator_types
        )
        self._combined = block.reducer.combine(self._accumulator_vars, self.values)
        self._final = block.reducer.final(self._accumulator_vars, tuple(buffer.dtype for buffer in block.buffers))
        self.commutes = block.reducer.commutes
        self.identity = run.evaluate(block.reducer.identity, {})

    def combine(self, accumulators: tuple[Any, ...], known: Known) -> tuple[Any, ...]:
        known.update(zip(self._accumulator_vars, accumulators, strict=True))
        return self.run.evaluate(self._combined, known)

    def final(self, accumulators: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.run.evaluate(self._final, dict(zip(self._accumulator_vars, accumulators, strict=True)))

    def store(self, element: Element, results: tuple[Any, ...], accessor: Accessor) -> None:
        for buffer, result in zip(self.block.buffers, results, strict=False):
            self.run.memories[buffer].write(element, result, accessor)

    def label(self, element: Element) -> str:
        return self.run.memories[self.block.buffer].label(element)


class _Progress:
    """One element of a reduction."""

    def __init__(self, element: Element, total: int, accumulators: tuple[Any, ...]) -> None:
        self.element = element
        self.total = total
        self.accumulators = accumulators
        self.combined: set[Element] = set()
        self.latest: Element = ()


class _Reduction(_Accumulation):
    """Checks that each point of an element is combined exactly once per run of `path[0]`, the outermost reduce loop."""

    def __init__(self, run: ModuleRun, block: Block, path: Path) -> None:
        super().__init__(run, block, path)
        self._reduced = reduced = _iterating_nodes(self.others.bindings)
        self.path = path[next((i for i, loop in enumerate(path) if loop.var in reduced), len(path)) :]
        self._across_threads = [loop for loop in self.path if loop.var in reduced and loop.kind in THREAD_AXES]
        self._progress: dict[Element, _Progress] = {}

    def _accessor(self) -> Accessor:
        if not self._across_threads:
            return self.run.accessor
        return {team: member for team, member in self.run.accessor.items() if team.source not in self._across_threads}

    def _start_element(self, point: Element, known: Known) -> _Progress:
        progress = self._progress.get(point)
        if progress is None:
            element = self.run.evaluate(self.indices, known)
            progress = self._progress[point] = _Progress(element, self.others.count(known), self.identity)
            if not progress.total:
                self.store(element, self.final(self.identity), self._accessor())
        return progress

    def at(self, point: Element, known: Known) -> None:
        progress = self._start_element(point, known)
        taken = self.others.enter(known)
        if taken is None:
            return
        if taken in progress.combined:
            raise Violation(f"combines the point {taken} into {self.label(progress.element)} twice")
        if not self.commutes and taken < progress.latest:
            raise Violation(f"combines the point {taken} into {self.label(progress.element)} after {progress.latest}")
        progress.combined.add(taken)
        progress.latest = taken
        progress.accumulators = self.combine(progress.accumulators, known)
        is_done = len(progress.combined) == progress.total
        results = self.final(progress.accumulators) if is_done else (UNFINISHED,) * len(self.block.buffers)
        self.store(progress.element, results, self._accessor())

    def finish(self, met_empty_loop: bool) -> None:
        if met_empty_loop:
            self._start_unvisited(self.path)
        for progress in self._progress.values():
            if len(progress.combined) < progress.total:
                raise Violation(
                    f"leaves {self.label(progress.element)} unfinished, "
                    f"with {len(progress.combined)} of its {progress.total} points combined"
                )
        self._progress = {}

    def _start_unvisited(self, path: Path) -> None:
        """Initialises the elements that the block never visited because a reduction loop was empty."""
        if path:
            loop = path[0]
            for iteration in (0,) if loop.var in self._reduced else self.run.iterations(loop):
                self.run.loops[loop.var] = iteration
                self._start_unvisited(path[1:])
        elif (point := self.spatial.enter(known := dict(self.run.scalars))) is not None:
            self._start_element(point, known)


def _iterating_nodes(bindings: tuple[Expr, ...]) -> set[Expr]:
    """The nodes of `bindings` that iterate over the axes, excluding those that only give a ragged extent or stride."""
    found: set[Expr] = set()
    pending = list(bindings)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.operands[: {SplitIndex: 2, SkewIndex: 2, FusedIndex: 1, Load: 0}.get(type(node))]
    return found


class _Scan(_Accumulation):
    def __init__(self, run: ModuleRun, block: Block, path: Path) -> None:
        super().__init__(run, block, path)
        self._last: dict[Element, tuple[int, tuple[Any, ...], Accessor]] = {}

    def at(self, point: Element, known: Known) -> None:
        taken, accessor = self.others.enter(known), self.run.accessor
        if taken is None:
            return
        element, accumulators = self.run.evaluate(self.indices, known), self.identity
        (axis,) = self.block.axes_of("ordered")
        step = self.run.evaluate((axis.extent,), known)[0] - 1 - taken[0] if axis.reverse else taken[0]
        if step:
            previous, accumulators, writer = self._last.get(point, (-1, (), accessor))
            if previous != step - 1:
                raise Violation(f"reaches {self.label(element)} out of order")
            if racers := find_race(writer, accessor):
                raise Violation(f"has a race on the running value of {self.label(element)} between {racers}")
        accumulators = self.combine(accumulators, known)
        self._last[point] = step, accumulators, accessor
        self.store(element, self.final(accumulators), accessor)


class _Extern(_BlockRunner):
    def at(self, point: Element, known: Known) -> None:
        run, call = self.run, self.block.call
        assert call is not None
        inputs = [run.memories[x] if isinstance(x, Buffer) else run.evaluate((x,), known)[0] for x in call.inputs]
        call_extern(call, inputs, run.memories[call.output], run.accessor)


_RUNNERS: dict[str, type[_BlockRunner]] = {
    "assign": _BlockRunner,
    "scatter": _BlockRunner,
    "reduce": _Reduction,
    "scan": _Scan,
    "extern": _Extern,
}
