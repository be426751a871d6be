"""Hoists the checks of loaded indices out of loops, by loop versioning.

    for r in range(count):                        if 0 <= start[i] and start[i] + count <= n:
      check(0 <= start[i] + r < n)        ->        for r in range(count): ... A[start[i] + r]
      ... A[start[i] + r]                         else: the loop as it was

In the fast version the index is affine, so its vector accesses are contiguous.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import TRUE, ZERO, Buffer, Cast, Expr, FusedIndex, IndexOp, Op, Select, SplitIndex, Sum, Var, index
from cinnpy.ir.expr.dtypes import UINT64
from cinnpy.ir.expr.operators import all_of, apply, cast
from cinnpy.ir.expr.walk import Rewriter, loads, plain, postorder
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, Check, For, Stmt, descend, guarded, map_exprs, walk


def hoist_checks(program: Program) -> Program:
    if len(program.failures) == len(program.requirements):
        return program
    inputs = frozenset(program.signature.buffers) - set(program.signature.outputs)
    return program.with_bodies(partial(_body, inputs))


def _body(inputs: frozenset[Buffer], body: Body, ranges: Ranges) -> Body:
    return tuple(new for stmt in body for new in _versioned(inputs, stmt, ranges))


def _versioned(inputs: frozenset[Buffer], stmt: Stmt, ranges: Ranges) -> Body:
    if isinstance(stmt, For) and stmt.kind == "vectorize":
        return (stmt,)
    conditions: list[Expr] = []
    shortcuts: dict[Expr, Expr] = {}
    if isinstance(stmt, For):
        inner = [loop.var for loop in walk((stmt,)) if isinstance(loop, For)]
        for test, within in _tests((stmt,), ranges):
            if (found := _hoisted(test, within, inner, inputs)) is not None:
                conditions.append(found[0])
                shortcuts |= found[1]
    (fast,) = map_exprs((stmt,), Rewriter(given=shortcuts)) if shortcuts else (stmt,)
    return guarded(all_of(conditions), (descend(fast, ranges, partial(_body, inputs)),), (stmt,))


def _tests(body: Body, ranges: Ranges) -> Iterator[tuple[Op, Ranges]]:
    """The bounds tests of the checks in `body`, each with the ranges of the loops around it."""
    for stmt in body:
        for node in postorder(stmt.exprs) if isinstance(stmt, Check) else ():
            if isinstance(node, Op) and node.name == "less" and node.operands[0].dtype is UINT64:
                yield node, ranges
        for nested in stmt.bodies:
            yield from _tests(nested, ranges.within(stmt.var, plain(stmt.stop)) if isinstance(stmt, For) else ranges)


def _hoisted(
    test: Op, ranges: Ranges, inner: list[Var], inputs: frozenset[Buffer]
) -> tuple[Expr, dict[Expr, Expr]] | None:
    """A condition under which `test` holds throughout the `inner` loops, and what can then be simplified."""

    def is_invariant(value: Expr) -> bool:
        return value.free.isdisjoint(inner) and all(load.buffer in inputs for load in loads([value]))

    if is_invariant(test):
        return test, {test: TRUE}
    match test.operands[0]:
        # The bounds checker's form of an index that counts from the end if it is negative.
        case Cast(Select(condition, Op("add", (value, extent)), Op("add", (a, b))) as wrapped):
            is_wrap = condition is apply("less", value, ZERO) and value is wrapped.otherwise
            limit = cast(extent, UINT64)
            for base, offset in ((a, b), (b, a)) if is_wrap and limit is test.operands[1] else ():
                if _is_index(offset, ranges) and is_invariant(base) and is_invariant(extent):
                    low, high = (ranges.extreme(plain(offset), inner, upper) for upper in (False, True))
                    if low is not None and high is not None and is_invariant(low) and is_invariant(high):
                        # With the base in range, the sums cannot overflow.
                        fits = apply("less_equal", cast(base, UINT64), limit), index.non_negative(extent)
                        ends = index.non_negative(base + low), index.less(base + high, extent)
                        return all_of([*fits, *ends]), {test: TRUE, wrapped: base + offset}
    return None


def _is_index(offset: Expr, ranges: Ranges) -> bool:
    """Whether the offset is index arithmetic on loop variables and sizes, and so far from overflowing."""
    is_small = offset.free <= ranges.bounds.keys() | ranges.sizes
    return is_small and isinstance(offset, Var | Sum | IndexOp | SplitIndex | FusedIndex)
