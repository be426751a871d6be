"""Pads each vectorized loop to a lane count that fills whole registers, with a guard on the extra lanes.

LLVM keeps a vector of 10 or 13 lanes in scalar registers between basic blocks. This runs before storage is planned, so
that accumulators are padded too and need no mask.
"""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.expr import index
from cinnpy.ir.nodes.block import padded
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.stmt import Body, For, Stmt, transform, walk


def padded_lanes(count: int) -> int:
    return count if count <= 2 else -(-count // 4) * 4


def pad_vectors(module: Module) -> Module:
    tops = {each.loop for each in module.tensorized}
    nests = [stmt for stmt in walk(module.body if tops else ()) if isinstance(stmt, For) and stmt.var in tops]
    exact = {stmt.var for stmt in walk(nests) if isinstance(stmt, For)}  # an instruction has its own lane count

    def width(stmt: Stmt) -> int | None:
        is_vector = isinstance(stmt, For) and stmt.kind == "vectorize" and stmt.var not in exact
        count = index.as_int(stmt.stop) if isinstance(stmt, For) and is_vector else None
        return padded_lanes(count) if count and count != padded_lanes(count) else None

    def rule(stmt: Stmt) -> Body:
        count = width(stmt)
        return (padded(stmt, index.of(count)) if isinstance(stmt, For) and count else stmt,)

    return replace(module, body=transform(module.body, rule)) if any(map(width, walk(module.body))) else module
