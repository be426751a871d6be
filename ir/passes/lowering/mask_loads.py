"""Masks each load that is in range only under a `where`, so that both sides of every select are safe to evaluate."""

from __future__ import annotations

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplifier
from cinnpy.ir.expr import TRUE, Expr, Load
from cinnpy.ir.expr.operators import all_of, in_range
from cinnpy.ir.expr.paths import reach
from cinnpy.ir.expr.walk import Rewriter, loads
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, Check, Prefetch, Stmt, Store, ThreadReduce, descend

_MAX_PATH_LENGTH = 4


def mask_loads(program: Program) -> Program:
    return program.with_bodies(_with_simple_control).with_bodies(_body)


def _with_simple_control(body: Body, ranges: Ranges) -> Body:
    """Simplified bounds and guards give the facts that the proofs need. Accesses keep their fused indices."""
    tidy = simplifier(ranges)
    return tuple(descend(stmt.with_exprs(tidy), ranges, _with_simple_control) if stmt.bodies else stmt for stmt in body)


def _body(body: Body, ranges: Ranges) -> Body:
    return tuple(descend(_masked(stmt, ranges), ranges, _body) for stmt in body)


def _masked(stmt: Stmt, ranges: Ranges) -> Stmt:
    # Loop bounds and guards are evaluated even in iterations that are then skipped.
    is_guarded = isinstance(stmt, Store | Check | ThreadReduce)
    reaches = reach(stmt.exprs)
    tidy = simplifier(ranges)
    done: dict[Expr, Expr] = {}
    rewrite = Rewriter(lambda node: done.get(node, node), keep=lambda node: not node.has_load)
    for load in loads(stmt.exprs):
        when = reaches[load]
        if (is_guarded and when.always) or (isinstance(stmt, Prefetch) and load is stmt.place):
            continue
        plain = Load(load.buffer, tuple(map(rewrite, load.indices)))
        mask = tidy(all_of(map(in_range, plain.indices, load.buffer.shape)))
        if mask is TRUE:
            continue
        if is_guarded and when.exact and len(when.paths) == 1 and len(when.paths[0]) <= _MAX_PATH_LENGTH:
            mask = rewrite(when.condition)  # computed anyway, and folds away together with the `where`
        done[plain] = Load(load.buffer, plain.indices, mask)
    return stmt.with_exprs(rewrite) if done else stmt
