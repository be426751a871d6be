"""Moves each `Fault` out of its expression, into a `Check` before the statement."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.expr import FALSE, TRUE, Const, Expr, Fault, Select
from cinnpy.ir.expr.operators import any_of, negate, select
from cinnpy.ir.expr.walk import Rewriter, postorder
from cinnpy.ir.nodes.program import Failure, Program
from cinnpy.ir.nodes.stmt import Body, Check, Stmt, transform


def check_faults(program: Program) -> Program:
    failures = [Failure(each.message, each.error) for each in program.requirements]
    codes: dict[str, int] = {}
    without_faults = Rewriter(_drop_fault, keep=lambda node: not node.has_fault)

    def rule(stmt: Stmt) -> Body:
        checks = []
        for message, reached in _reached(stmt.exprs).items():
            if message not in codes:
                failures.append(Failure(message, ArgumentError))
                codes[message] = len(failures)
            checks.append(Check(without_faults(reached), codes[message]))
        return (*checks, stmt.with_exprs(without_faults)) if checks else (stmt,)

    return replace(program.with_bodies(lambda body, _: transform(body, rule)), failures=tuple(failures))


def _drop_fault(node: Expr) -> Expr:
    if isinstance(node, Select):
        return _choose(*node.operands)
    return Const(0, node.dtype) if isinstance(node, Fault) else node


def _choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if {then, otherwise} == {TRUE, FALSE}:
        return condition if then is TRUE else negate(condition)
    return then if then is otherwise else select(condition, then, otherwise)


def _reached(roots: tuple[Expr, ...]) -> dict[str, Expr]:
    """For each fault's message, the condition under which evaluating `roots` reaches that fault."""
    found: dict[Expr, dict[str, Expr]] = {}

    def merged(parts: list[dict[str, Expr]]) -> dict[str, Expr]:
        return {message: any_of(part.get(message, FALSE) for part in parts) for part in parts for message in part}

    for node in postorder(roots, lambda node: not node.has_fault):
        parts = [found.get(operand, {}) for operand in node.operands]
        if isinstance(node, Select):
            test, then, otherwise = parts
            sides = {x: _choose(node.condition, then.get(x, FALSE), otherwise.get(x, FALSE)) for x in then | otherwise}
            parts = [test, sides]
        found[node] = {node.message: TRUE} if isinstance(node, Fault) else merged(parts)
    return merged([found.get(root, {}) for root in roots])
