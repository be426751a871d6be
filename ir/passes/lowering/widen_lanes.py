"""Privatises the temporaries inside a vectorized loop: each gains a last dimension, indexed by the lane."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.expr import Load
from cinnpy.ir.expr.walk import load_rewriter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Allocate, Body, For, Stmt, map_exprs, transform, walk


def widen_lanes(program: Program) -> Program:
    return program.with_bodies(lambda body, _: transform(body, _widen))


def _widen(loop: Stmt) -> Body:
    if not (isinstance(loop, For) and loop.kind == "vectorize"):
        return (loop,)
    private = [buffer for stmt in walk(loop.body) if isinstance(stmt, Allocate) for buffer in stmt.buffers]
    if not private:
        return (loop,)
    wide = {buffer: replace(buffer, shape=(*buffer.shape, loop.stop)) for buffer in private}
    in_lane = load_rewriter(lambda x: Load(wide[x.buffer], (*x.indices, loop.var)) if x.buffer in wide else x)
    body = transform(loop.body, lambda stmt: stmt.body if isinstance(stmt, Allocate) else (stmt,))
    return (Allocate(tuple(wide.values()), (replace(loop, body=map_exprs(body, in_lane)),)),)
