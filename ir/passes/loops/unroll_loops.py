"""Fully unrolls the loops that are marked "unroll"."""

from __future__ import annotations

from cinnpy.ir.expr import index
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, For, Stmt, map_exprs, transform


def unroll_loops(program: Program) -> Program:
    return program.with_bodies(lambda body, _: transform(body, _unrolled))


def _unrolled(loop: Stmt) -> Body:
    if not (isinstance(loop, For) and loop.kind == "unroll"):
        return (loop,)
    values = [loop.start + step for step in range(index.as_int(loop.extent) or 0)]
    return tuple(stmt for value in values for stmt in map_exprs(loop.body, substituter({loop.var: value})))
