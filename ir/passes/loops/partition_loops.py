"""Partitions loops into a fast path without tail guards, padding tests or clamps, and edge code that keeps them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from cinnpy.ir.analysis.accesses import constant_stride
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import FALSE, TRUE, Const, Expr, IndexOp, Load, NonNegative, Select, Var, index
from cinnpy.ir.expr.operators import all_of, negate, select
from cinnpy.ir.expr.walk import Rewriter, postorder
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, Body, For, If, Issue, Stmt, descend, guarded, walk
from cinnpy.ir.passes.loops.loop_ranges import clamped, comparisons, narrowed
from cinnpy.ir.target import Target

# An innermost serial loop up to this long is treated as part of a tile: the compiler downstream will unroll it.
_SHORT_LOOP = {"cpu": 8, "cuda": 64}
_MAX_ASSUMPTIONS = 64

Loops = tuple[For, ...]  # outermost first


@dataclass
class _FastPath:
    """If all of `values` are at least 0, the replacements in `shortcuts` are valid.

    A replacement is valid only inside the loops that it is listed under: the pieces of a partitioned loop share its
    variable, and so its expression nodes, but have different ranges.
    """

    shortcuts: dict[Loops, dict[Expr, Expr]] = field(default_factory=dict)
    values: dict[Expr, None] = field(default_factory=dict)
    needs: dict[Expr, set[Expr]] = field(default_factory=dict)  # for each replaced node, which of the values
    is_deeper: bool = False  # some condition can be decided only inside one of the statements' loops

    def given(self, values: Collection[Expr]) -> _FastPath:
        """The replacements that need no other values."""
        valid = {node for node, needed in self.needs.items() if needed.issubset(values)}
        return _FastPath(
            {loops: {x: y for x, y in each.items() if x in valid} for loops, each in self.shortcuts.items()}
        )

    def of(self, body: Body, loops: Loops = ()) -> Body:
        around = [self.shortcuts.get(loops[:depth], {}) for depth in range(len(loops) + 1)]
        rewrite = Rewriter(given={node: shortcut for each in around for node, shortcut in each.items()})

        def inside(stmt: Stmt) -> Stmt:
            return stmt.with_bodies(lambda nested: self.of(nested, (*loops, stmt) if isinstance(stmt, For) else loops))

        return tuple(inside(stmt).with_exprs(rewrite) for stmt in body)


def partition_loops(program: Program) -> Program:
    return program.with_bodies(_Partitioner(program.target).body)


class _Partitioner:
    def __init__(self, target: Target) -> None:
        self._target = target

    def body(self, body: Body, ranges: Ranges) -> Body:
        fast = self._fast_path(body, ranges)
        if not fast.is_deeper and not any(map(self._is_rolled, body)):
            return _versioned(body, fast)
        return tuple(new for stmt in body for new in self._stmt(stmt, ranges))

    def _stmt(self, stmt: Stmt, ranges: Ranges) -> Body:
        if isinstance(stmt, For) and stmt.kind == "vectorize":
            return _versioned((stmt,), self._fast_path((stmt,), ranges))
        whole = self._fast_path((stmt,), ranges)
        if not whole.is_deeper:
            return _versioned((stmt,), whole)
        if isinstance(stmt, For):
            fast = self._fast_path(stmt.body, ranges.within(stmt.var, stmt.stop, stmt.start))
            if not fast.is_deeper:
                return _partitioned(stmt, fast, self._target.is_gpu)
        return (descend(stmt, ranges, self.body),)

    def _is_rolled(self, stmt: Stmt) -> bool:
        def is_long(loop: For) -> bool:
            extent = index.as_int(loop.extent)
            return loop.kind != "serial" or extent is None or extent > _SHORT_LOOP[self._target.kind]

        return _is_plain_loop(stmt) and any(map(is_long, filter(_is_plain_loop, walk((stmt,)))))

    def _fast_path(self, body: Body, ranges: Ranges) -> _FastPath:
        fast = _FastPath()
        self._collect(body, ranges, ranges, (), {}, fast)
        return fast

    def _collect(
        self, body: Body, outer: Ranges, ranges: Ranges, loops: Loops, serial: dict[Var, bool], fast: _FastPath
    ) -> None:
        """Collects the fast path of `body` in `fast`.

        `loops` are the enclosing loops inside `outer`. For those that are neither vectorized nor unrolled, `serial`
        says whether they stay rolled.
        """
        tile = [GPU_VARS[axis] for axis in THREAD_AXES if GPU_VARS[axis] in outer.bounds] + [x.var for x in loops]
        for stmt in body:
            for node, shortcut, value in _likely_replacements(stmt, ranges):
                lengths = [is_long for var, is_long in serial.items() if var in value.free]
                least = None if any(lengths) else ranges.extreme(value, tile, upper=False)
                holds = FALSE if least is None else simplify(index.non_negative(least), outer)
                if holds is FALSE:
                    fast.is_deeper |= bool(lengths)
                elif len(fast.values) < _MAX_ASSUMPTIONS:
                    fast.shortcuts.setdefault(loops, {})[node] = shortcut
                    fast.values |= (needed := dict.fromkeys(part.value for part in comparisons(holds)))
                    fast.needs.setdefault(node, set()).update(needed)
            if isinstance(stmt, For):
                inner = ranges.within(stmt.var, stmt.stop, stmt.start)
                own = {} if stmt.kind in ("vectorize", "unroll") else {stmt.var: self._is_rolled(stmt)}
                self._collect(stmt.body, outer, inner, (*loops, stmt), serial | own, fast)
            else:
                for nested in stmt.bodies:
                    self._collect(nested, outer, ranges, loops, serial, fast)


def _is_plain_loop(stmt: Stmt) -> TypeGuard[For]:
    return isinstance(stmt, For) and stmt.kind not in ("vectorize", "unroll")


def _likely_replacements(stmt: Stmt, ranges: Ranges) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Yields (node, replacement, value). The replacement is valid where `value >= 0`, which is the common case."""
    tests: list[NonNegative] = []
    if isinstance(stmt, If) and not stmt.otherwise:
        tests += comparisons(stmt.condition)
    nodes = [] if stmt.bodies else list(postorder(stmt.exprs))
    for node in nodes:
        if isinstance(node, Select):
            # Several comparisons that must all hold describe the inside of a padded region.
            sides = [comparisons(side) for side in (node.condition, negate(node.condition))]
            tests += [test for side in sides if len(side) > 1 for test in side]
    for test in tests:
        if not test.has_load:
            yield test, TRUE, test.value
            yield negate(test), FALSE, test.value
    for node in postorder(value for load in nodes if isinstance(load, Load) for value in load.indices):
        if isinstance(node, IndexOp) and node.name in ("min", "max") and not node.has_load:
            moving = [side for side in node.operands if not side.free.isdisjoint(ranges.bounds)]
            if len(moving) == 1:
                (limit,) = (side for side in node.operands if side is not moving[0])
                yield node, moving[0], limit - moving[0] if node.name == "min" else moving[0] - limit


def _versioned(body: Body, fast: _FastPath) -> Body:
    """Loop versioning: runs the fast path where its conditions hold, and otherwise the original `body`."""
    if not fast.shortcuts or not any(isinstance(stmt, For) for stmt in walk(body)):
        return body
    return guarded(all_of(map(index.non_negative, fast.values)), fast.of(body), body)


def _partitioned(loop: For, fast: _FastPath, is_gpu: bool) -> Body:
    """Splits `loop` into a prologue, a steady state that takes the fast path, and an epilogue, or versions its body."""
    slopes = {value: constant_stride(value, loop.var) for value in fast.values}
    if loop.kind != "serial" or None in slopes.values():
        return (replace(loop, body=_versioned(loop.body, fast)),)
    steady = narrowed(loop, fast.values)
    start = clamped(steady.start, loop.start, loop.stop)
    always = all_of(index.non_negative(value) for value, weight in slopes.items() if weight == 0)
    stop = index.maximum(steady.stop, start)

    def parts(stop: Expr) -> Body:
        first = replace(loop, stop=start), replace(loop, start=start, stop=stop, body=fast.of(loop.body))
        return (*first[start is loop.start :], replace(loop, start=stop))

    # Masks on an instruction's terms cost several times the instruction, so edge tiles get a steady state too.
    if always is not TRUE and any(isinstance(stmt, Issue) for stmt in walk(loop.body)):
        moving = [value for value, weight in slopes.items() if weight]
        stop = index.maximum(narrowed(loop, moving).stop, start)
        *before, full, after = parts(stop)
        return (
            *before,
            *guarded(always, (full,), (replace(loop, start=start, stop=stop, body=fast.given(moving).of(loop.body)),)),
            after,
        )
    # With constant bounds, the masks of the edges' vectors are known at compile time. That is worth another version.
    has_edges = isinstance(start, Const) and isinstance(stop, Const) and (start, stop) != (loop.start, loop.stop)
    if has_edges and not is_gpu and not any(isinstance(x, For) and x.kind == "serial" for x in walk(loop.body)):
        return guarded(always, parts(stop), (loop,))
    return parts(select(always, stop, start))
