"""Fully unrolls the loops that are marked "unroll"."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.expr import index
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, For, If, Stmt, map_exprs, transform, walk

_MAX_BRANCHES = 128  # LLVM's time grows with their square


def unroll_loops(program: Program) -> Program:
    return program.with_bodies(lambda body, _: transform(body, _unrolled))


def _unrolled(loop: Stmt) -> Body:
    """The guarded tail of a long unrolled loop stays a loop: each of its copies would be a branch."""
    if not (isinstance(loop, For) and loop.kind == "unroll"):
        return (loop,)
    values = [loop.start + step for step in range(index.as_int(loop.extent) or 0)]
    fixed = {x.var for x in walk((loop,)) if isinstance(x, For) and x.kind != "serial"}
    tests = [x.condition.free for x in walk(loop.body) if isinstance(x, If) and loop.var in x.condition.free]
    if len(values) * sum(not free <= fixed for free in tests) > _MAX_BRANCHES:
        return (replace(loop, kind="serial"),)
    return tuple(stmt for value in values for stmt in map_exprs(loop.body, substituter({loop.var: value})))
