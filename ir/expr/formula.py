"""A block's expressions, with lazy inlining: producers are substituted only when `exprs` is read.

Inlining a chain one stage at a time would otherwise rebuild the growing expression at every step.
"""

from __future__ import annotations

from dataclasses import dataclass

from cinnpy.ir.expr.nodes import Buffer, Expr, Load, Var
from cinnpy.ir.expr.walk import loads, rebuild, substitute
from cinnpy.ir.support.caching import cached_property


@dataclass(frozen=True, eq=False)
class Inlined:
    """The last expression of `formula` is the value of `buffer[axes]`. `earlier` was inlined before it."""

    buffer: Buffer
    axes: tuple[Var, ...]
    formula: Formula
    earlier: Inlined | None


@dataclass(frozen=True, eq=False)
class Formula:
    written: tuple[Expr, ...]
    reads: tuple[Buffer, ...]
    inlined: Inlined | None = None

    @staticmethod
    def of(*exprs: Expr) -> Formula:
        return Formula(exprs, tuple(dict.fromkeys(load.buffer for load in loads(exprs))))

    def inline(self, buffer: Buffer, axes: tuple[Var, ...], producer: Formula) -> Formula:
        reads = dict.fromkeys(self.reads + producer.reads)
        del reads[buffer]
        return Formula(self.written, tuple(reads), Inlined(buffer, axes, producer, self.inlined))

    @cached_property
    def exprs(self) -> tuple[Expr, ...]:
        if self.inlined is None:
            return self.written
        definitions = self._definitions()
        done: dict[Expr, Expr] = {}
        stands_for: dict[Expr, Expr] = {}
        stack = list(self.written)
        while stack:
            node = stack.pop()
            if node in done:
                continue
            if not node.has_load:
                done[node] = node
            elif node in stands_for:
                done[node] = done[stands_for[node]]
            elif waiting := [operand for operand in node.operands if operand not in done]:
                stack += [node, *waiting]
            elif isinstance(node, Load) and node.buffer in definitions:
                definition = definitions[node.buffer]
                point = dict(zip(definition.axes, [done[x] for x in node.indices], strict=True))
                stands_for[node] = substitute(definition.formula.written[-1], point)
                stack += [node, stands_for[node]]
            else:
                done[node] = rebuild(node, tuple([done[operand] for operand in node.operands]))
        return tuple(done[expr] for expr in self.written)

    def _definitions(self) -> dict[Buffer, Inlined]:
        definitions: dict[Buffer, Inlined] = {}
        seen: set[Inlined | None] = {None}
        pending = [self.inlined]
        while pending:
            link = pending.pop()
            if link is not None and link not in seen:
                seen.add(link)
                definitions[link.buffer] = link
                pending += [link.earlier, link.formula.inlined]
        return definitions
