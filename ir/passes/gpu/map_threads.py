"""Replaces bound loops by `blockIdx` and `threadIdx`, which leaves the program that one thread runs."""

from __future__ import annotations

from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import GPU_VARS, Body, For, Stmt, map_exprs, transform, walk


def map_threads(program: Program) -> Program:
    return program.with_bodies(lambda body, _: _for_one_thread(body))


def _for_one_thread(body: Body) -> Body:
    bound = {stmt.var: GPU_VARS[stmt.kind] for stmt in walk(body) if isinstance(stmt, For) and stmt.kind in GPU_VARS}

    def unwrap(stmt: Stmt) -> Body:
        return stmt.body if isinstance(stmt, For) and stmt.var in bound else (stmt,)

    return map_exprs(transform(body, unwrap), substituter(bound))
