"""Index-set splitting: cuts a loop where a `where` on its index flips, as in a concatenation, to remove the test."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cinnpy.ir.analysis.accesses import constant_stride
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import FALSE, TRUE, Expr, NonNegative, Select, Var, index
from cinnpy.ir.expr.operators import negate
from cinnpy.ir.expr.walk import Rewriter, postorder
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, Body, For, Stmt, all_exprs, descend, guarded, map_exprs, walk
from cinnpy.ir.passes.loops.loop_ranges import threshold
from cinnpy.ir.passes.loops.simplify_indices import simplified

# Cuts may grow a nest to this many times its nodes. Those of a concatenation divide its expression, so all of them fit.
_MAX_GROWTH = 16
_MAX_CUT_NODES = 200
_MAX_STATEMENTS = 24
_TILED = ("vectorize", "unroll")
_THREADS = frozenset(GPU_VARS[axis] for axis in THREAD_AXES)


def split_on_where(program: Program) -> Program:
    return program.with_bodies(lambda body, ranges: _Splitter(_MAX_GROWTH * _size(body)).body(body, ranges))


class _Splitter:
    def __init__(self, budget: int) -> None:
        self._budget = budget

    def body(self, body: Body, ranges: Ranges) -> Body:
        return tuple(new for stmt in body for new in self._stmt(stmt, ranges))

    def _stmt(self, stmt: Stmt, ranges: Ranges, keeps_loop: bool = False) -> Body:
        is_rolled = isinstance(stmt, For) and stmt.kind in ("serial", "parallel")
        if is_rolled and self._budget > 0 and len(list(walk((stmt,)))) <= _MAX_STATEMENTS:
            assert isinstance(stmt, For)
            inner = ranges.within(stmt.var, stmt.stop, stmt.start)
            for test, least, most in _tests(stmt.body, inner, ()):
                if (
                    stmt.var in least.free
                    and (parts := self._cut(stmt, ranges, test, least, most, keeps_loop)) is not None
                ):
                    return parts
        return (descend(stmt, ranges, self.body),)

    def _cut(
        self, loop: For, ranges: Ranges, test: NonNegative, least: Expr, most: Expr, keeps_loop: bool
    ) -> Body | None:
        """`test` holds throughout an iteration if `least >= 0`, and fails throughout it if `most < 0`.

        With `keeps_loop`, the result is the same loop with branches in it.
        """
        weight = constant_stride(least, loop.var)
        is_linear = weight and weight == constant_stride(most, loop.var)
        has_loops = any(isinstance(stmt, For) for stmt in walk(loop.body))
        if not is_linear and not has_loops:
            return None
        holds, fails = _decided(loop.body, test, True), _decided(loop.body, test, False)
        size = _size(loop.body)
        self._budget -= max(_size(holds) + _size(fails) - size, 1)
        # Simplifying drops the tests that a cut decides. In a large tree it would try them all again at each level.
        tidy = simplified if size <= _MAX_CUT_NODES else lambda body, _: body
        # A few branches in each iteration cost less than working out the bounds of hundreds of loops.
        prefers_branches = has_loops and (loop.kind == "parallel" or (least is most and size > _MAX_CUT_NODES))
        if not weight or not is_linear or prefers_branches or keeps_loop:
            inner = ranges.within(loop.var, loop.stop, loop.start)
            sides = [self._stmt(replace(loop, body=tidy(side, inner)), ranges, True) for side in (holds, fails)]
            holds, fails = (same.bodies[0] for (same,) in sides)
            rest = fails if least is most else guarded(index.less(most, 0), fails, loop.body)
            return (replace(loop, body=guarded(index.non_negative(least), holds, rest)),)
        edges = [threshold(value, loop.var, weight) for value in ((most, least) if weight > 0 else (least, most))]
        starts = [index.maximum(edge, loop.start) for edge in edges]
        stops = [index.minimum(edge, loop.stop) for edge in edges]
        before, after = (fails, holds) if weight > 0 else (holds, fails)
        # Between the edges the test differs by lane, but most other tests are decided.
        mixed = simplified(loop.body, ranges.within(loop.var, edges[1], edges[0])) if edges[0] is not edges[1] else ()
        return (
            *self.body(tidy((replace(loop, stop=stops[0], body=before),), ranges), ranges),
            *([replace(loop, start=starts[0], stop=stops[1], body=mixed)] if mixed else []),
            *self.body(tidy((replace(loop, start=starts[1], body=after),), ranges), ranges),
        )


def _size(body: Body) -> int:
    return sum(1 for _ in postorder(all_exprs(body)))


def _decided(body: Body, test: NonNegative, holds: bool) -> Body:
    return map_exprs(body, Rewriter(given={test: TRUE if holds else FALSE, negate(test): FALSE if holds else TRUE}))


def _tests(body: Body, ranges: Ranges, inner: tuple[For, ...]) -> Iterator[tuple[NonNegative, Expr, Expr]]:
    """Each `where` condition that is one comparison, with its bounds over the enclosing vector and unrolled loops."""
    tile: list[Var] = [loop.var for loop in inner if loop.kind in _TILED]
    rolled = _THREADS | {loop.var for loop in inner} - set(tile)
    for stmt in body:
        if isinstance(stmt, For):
            # Do not assume that a rolled loop is non-empty: the test is replaced in the whole body, also outside it.
            within = ranges.within(stmt.var, stmt.stop, stmt.start) if stmt.kind in _TILED else ranges
            yield from _tests(stmt.body, within, (*inner, stmt))
        elif stmt.bodies:
            for nested in stmt.bodies:
                yield from _tests(nested, ranges, inner)
        else:
            for node in reversed(list(postorder(stmt.exprs))):
                test = node.condition if isinstance(node, Select) else None
                if isinstance(test, NonNegative) and not test.has_load and rolled.isdisjoint(test.free):
                    least, most = (ranges.extreme(test.value, tile, upper) for upper in (False, True))
                    if least is not None and most is not None:
                        yield test, least, most
