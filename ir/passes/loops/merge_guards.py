"""Hoists loop-invariant guards out of loops, and merges adjacent guards with the same condition."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.expr.operators import all_of, conjuncts
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, For, If, Stmt, guarded


def merge_guards(program: Program) -> Program:
    return program.with_bodies(lambda body, _: _merged(body))


def _merged(body: Body) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        for new in _hoisted(stmt.with_bodies(_merged)):
            last = result[-1] if result else None
            match last, new:
                case If() as a, If() as b if a.condition is b.condition and not a.condition.has_load:
                    result[-1] = If(a.condition, a.then + b.then, a.otherwise + b.otherwise)
                case _:
                    result.append(new)
    return tuple(result)


def _hoisted(stmt: Stmt) -> Body:
    match stmt:
        case For(body=(If(otherwise=()) as guard,)):
            parts = conjuncts(guard.condition)
            invariant = [part for part in parts if stmt.var not in part.free and not part.has_load]
            inside = guarded(all_of(part for part in parts if part not in invariant), guard.then)
            return guarded(all_of(invariant), (replace(stmt, body=inside),))
    return (stmt,)
