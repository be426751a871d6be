"""Puts each prefetch at the top of its loop."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, For, Stmt, transform
from cinnpy.ir.planning.storage import StoragePlan


def insert_prefetches(program: Program, plan: StoragePlan) -> Program:
    def rule(stmt: Stmt) -> Body:
        if isinstance(stmt, For) and stmt.var in plan.prefetches:
            return (replace(stmt, body=plan.prefetches[stmt.var] + stmt.body),)
        return (stmt,)

    return program.with_bodies(lambda body, _: transform(body, rule)) if plan.prefetches else program
