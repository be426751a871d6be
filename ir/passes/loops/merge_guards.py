"""Hoists loop-invariant guards out of loops, and merges guards with the same condition."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from cinnpy.ir.expr.operators import all_of, conjuncts
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, Body, For, If, Stmt, guarded, walk

_THREADS = frozenset(GPU_VARS[axis] for axis in THREAD_AXES)
_MAX_SEPARATE = 2  # as a tile's fetch and its store, which are apart on purpose


def merge_guards(program: Program) -> Program:
    return program.with_bodies(lambda body, _: _merged(body))


def unswitch_guards(program: Program) -> Program:
    """Makes one branch of the guards that several stages share, if all the threads of a block agree on them.

    Otherwise a tile that one guarded stage leaves for the next would hold its registers all round the loop.
    """
    return program.with_bodies(lambda body, _: _unswitched(body))


def _unswitched(body: Body) -> Body:
    body = tuple(stmt.with_bodies(_unswitched) for stmt in body)
    uniform = [
        x for x in body if isinstance(x, If) and not x.condition.has_load and _THREADS.isdisjoint(x.condition.free)
    ]
    conditions = Counter(x.condition for x in uniform if any(isinstance(stmt, For) for stmt in walk(x.then)))
    for condition, count in conditions.most_common(1):
        guards = [x for x in uniform if x.condition is condition]
        if count > _MAX_SEPARATE:
            first = body.index(guards[0])
            sides = [tuple(y for x in body[first:] for y in (x.bodies[k] if x in guards else (x,))) for k in (0, 1)]
            return (*body[:first], If(condition, *sides))
    return body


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
