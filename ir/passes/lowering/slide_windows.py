"""Skips the elements of a sliding window that an earlier iteration has computed. `place_buffers` folds its storage."""

from __future__ import annotations

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, Stmt, Store, descend, guarded
from cinnpy.ir.planning.storage import StoragePlan


def slide_windows(program: Program, plan: StoragePlan) -> Program:
    def rewritten(body: Body, ranges: Ranges) -> Body:
        return tuple(new for stmt in body for new in only_if_new(descend(stmt, ranges, rewritten), ranges))

    def only_if_new(stmt: Stmt, ranges: Ranges) -> Body:
        if isinstance(stmt, Store) and (window := plan.windows.get(stmt.place.buffer)):
            return guarded(window.is_new(stmt.place.indices, ranges), (stmt,))
        return (stmt,)

    return program.with_bodies(rewritten) if plan.windows else program
