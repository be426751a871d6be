"""Lowers a tensorized nest: vector loops stage each register's elements, and an `Issue` runs the instruction.

    for lane in vectorized(2):  a[lane] = A[i, r_0 * 2 + lane]
    for lane in vectorized(16): b[lane] = B[r_0 * 2 + lane % 2, j_0 * 8 + lane // 2]
    for lane in vectorized(8):  acc[lane] = C_acc[lane]
    acc = vpmaddwd(a, b, acc)
    for lane in vectorized(8):  C_acc[lane] = acc[lane]

The later passes treat these as any other vector loops, and the back end keeps the small buffers in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from cinnpy.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Load, Var, index
from cinnpy.ir.expr.operators import all_of, select
from cinnpy.ir.expr.walk import free_vars, substitute, substituter
from cinnpy.ir.nodes.intrinsic import TILE_ROWS, Register, Staged
from cinnpy.ir.nodes.stmt import Body, For, Issue, Stmt, Store, guarded, map_exprs
from cinnpy.ir.planning.tensorizing import Match


class LoweredInstruction:
    def __init__(self, match: Match) -> None:
        self._match = self.own = match
        self._intrinsic = match.intrinsic
        self._is_padded = match.whole is None
        # An operand is staged once for all the lanes in which it is the same, unless a guard tells them apart.
        cut = free_vars(match.term_guards if self._is_padded else ())
        pairs = zip(match.intrinsic.operands, match.operands, strict=True)
        self._operands = tuple(self._staged(register, value.free | cut) for register, value in pairs)
        self._result = self._staged(match.intrinsic.result, frozenset(match.axes))
        self.buffers = tuple(x.buffer for x in (*self._operands, self._result))

    def _staged(self, register: Register, varying: frozenset[Var]) -> Staged:
        axes = tuple(k for k in register.axes if self._match.axes[k] in varying or self._intrinsic.is_on_tiles)
        size = index.of(math.prod(self._intrinsic.extents[k] for k in axes))
        return Staged(Buffer(register.value.name, (size,), register.value.dtype, memory="local"), axes)

    def replacing(self, plain: Body, place: Load, is_private: bool) -> Body:
        """What runs in place of the nest round `plain`. A private `place` exists even where its element does not."""
        match = self._match
        every = match.element_guards + match.term_guards if self._is_padded else ()
        of_result = match.element_guards if self._is_padded and not is_private else ()
        operands = zip(self._intrinsic.operands, self._operands, match.operands, strict=True)
        # The instruction reads shared memory itself, so no barrier may come between that operand and it.
        last = sorted(operands, key=lambda operand: operand[0].memory == "shared")
        body = [x for _, staged, value in last for x in self._filled(staged, value, every)]
        body += self._filled(self._result, place, of_result) if self._intrinsic.reducer else ()
        body.append(Issue(self._intrinsic, self._operands, self._result))
        body.append(self._over(self._result, of_result, lambda cell: Store(place, cell)))
        if match.whole is None:
            return guarded(substitute(all_of(every), dict.fromkeys(match.axes, ZERO)), tuple(body))
        for loop in reversed(self.own.nest):
            plain = (replace(loop, body=plain),)
        return guarded(match.whole, tuple(body), plain)

    def _filled(self, staged: Staged, value: Expr, guards: Sequence[Expr]) -> Body:
        filling = self._over(staged, guards, lambda cell: Store(cell, value))
        if (condition := self._condition(staged, guards)) is TRUE:
            return (filling,)
        if self._intrinsic.is_on_tiles:  # one that is whole is loaded from where it is
            padded = self._over(staged, (), lambda cell: Store(cell, select(condition, value, Const(0, cell.dtype))))
            corner = {var: index.of(x - 1) for var, x in zip(self._match.axes, self._intrinsic.extents, strict=True)}
            plain = self._over(staged, (), lambda cell: Store(cell, value))
            return guarded(substitute(condition, corner), (plain,), (padded,))
        return self._over(staged, (), lambda cell: Store(cell, Const(0, cell.dtype))), filling

    def _condition(self, staged: Staged, guards: Sequence[Expr]) -> Expr:
        own = [self._match.axes[k] for k in staged.axes]
        return all_of(guard for guard in guards if not guard.free.isdisjoint(own))

    def _over(self, staged: Staged, guards: Sequence[Expr], store: Callable[[Load], Stmt]) -> Stmt:
        """A vector loop over the staged elements, or one for each row of a tile register.

        The instruction's other axes are at their first point.
        """
        row, lane, stride, has_rows = Var("row"), Var("lane"), 1, self._intrinsic.is_on_tiles
        point: dict[Var, Expr] = dict.fromkeys(self._match.axes, ZERO)
        if has_rows:
            point[self._match.axes[staged.axes[0]]] = row
        for k in reversed(in_lanes := staged.axes[has_rows:]):
            digit = lane // stride
            point[self._match.axes[k]] = digit if k == in_lanes[0] else digit % self._intrinsic.extents[k]
            stride *= self._intrinsic.extents[k]
        cell = Load(staged.buffer, (row * stride + lane if has_rows else lane,))
        body = guarded(self._condition(staged, guards), (store(cell),))
        vector = For(lane, index.of(stride), map_exprs(body, substituter(point)), "vectorize")
        return For(row, index.of(TILE_ROWS), (vector,)) if has_rows else vector
