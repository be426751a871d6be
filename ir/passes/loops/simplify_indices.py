"""Simplifies index arithmetic using the enclosing loop bounds and guards, and removes the code that becomes dead."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplifier
from cinnpy.ir.expr import FALSE, ONE, Buffer, Const, Expr, IndexOp
from cinnpy.ir.expr.walk import Rewriter, loads, substituter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, Check, For, If, Stmt, Store, descend, map_exprs, walk


def simplify_indices(program: Program) -> Program:
    return program.with_bodies(simplified)


def simplify_for_threads(program: Program) -> Program:
    """Prepares for the search for hazards. An array that has none keeps its indices until they are flattened."""

    def kernel(body: Body, ranges: Ranges) -> Body:
        stores = [stmt for stmt in walk(body) if isinstance(stmt, Store)]
        read = [
            x
            for stmt in walk(body)
            for x in ((*stmt.place.operands, stmt.value) if isinstance(stmt, Store) else stmt.exprs)
        ]
        uses = Counter([*[x.place.buffer for x in stores], *{load.buffer for load in loads(read)}])
        return simplified(body, ranges, {x for x, count in uses.items() if count == 1 and x.memory == "global"})

    return program.with_bodies(kernel)


def simplified(body: Body, ranges: Ranges, kept: Collection[Buffer] = ()) -> Body:
    tidy = simplifier(ranges, kept)
    return tuple(new for stmt in body for new in _pruned(stmt.with_exprs(tidy), ranges, partial(simplified, kept=kept)))


def _pruned(stmt: Stmt, ranges: Ranges, simplified: Callable[[Body, Ranges], Body]) -> Body:
    match stmt:
        case For() if stmt.extent is ONE:
            return simplified(map_exprs(stmt.body, substituter({stmt.var: stmt.start})), ranges)
        case For() if ranges.proves(-stmt.extent):
            return ()
        case If() if isinstance(stmt.condition, Const):
            return simplified(stmt.then if stmt.condition.value else stmt.otherwise, ranges)
        case Check() if stmt.failed is FALSE:
            return ()
    stmt = descend(stmt, ranges, simplified)
    return (stmt,) if not stmt.bodies or any(stmt.bodies) else ()


def choose_divisions(program: Program) -> Program:
    """Strength reduction: uses truncating division and remainder where they give the same result as flooring."""

    def rewritten(body: Body, ranges: Ranges) -> Body:
        def rule(node: Expr) -> Expr:
            match node:
                case IndexOp("floordiv" | "mod" as name, (a, b)) if ranges.proves(a) and ranges.proves(b - 1):
                    return IndexOp("rem" if name == "mod" else "div", (a, b))
            return node

        rewrite = Rewriter(rule)
        return tuple(descend(stmt, ranges, rewritten).with_exprs(rewrite) for stmt in body)

    return program.with_bodies(rewritten)
