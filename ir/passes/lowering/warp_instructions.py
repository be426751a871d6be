"""Lowers a nest that a warp runs as one instruction. Each thread stages only its own share of each register.

    for e in vectorized(2): b[e] = B[j_0 * 8 + lane // 4, r_0 * 8 + lane % 4 * 2 + e]

So the block becomes an ordinary one over the thread's own results, and the later passes see plain loads and stores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from cinnpy.ir.analysis.accesses import row_major
from cinnpy.ir.expr import Buffer, Expr, Load, Var, index
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.fragment import point_of
from cinnpy.ir.nodes.intrinsic import Register, Staged
from cinnpy.ir.nodes.stmt import Body, For, Stmt, guarded, map_exprs
from cinnpy.ir.passes.lowering.instructions import LoweredInstruction
from cinnpy.ir.planning.tensorizing import Match


class LoweredWarpInstruction(LoweredInstruction):
    """`own` is the match as one thread sees it: its spatial loops are replaced by those over the thread's results."""

    def __init__(self, match: Match, lane: Expr) -> None:
        self._lane = lane
        self._shares: dict[Buffer, tuple[list[For], dict[Var, Expr]]] = {}
        super().__init__(match)
        loops, point = self._shares[self._result.buffer]
        spatial = {var: point[var] for var in match.axes[: match.intrinsic.rank]}
        nest, at = (*loops, *[x for x in match.nest if x.var not in spatial]), substituter(spatial)
        site = match.site
        site = replace(site, block=site.block.with_exprs(at), loops=site.loops[: -len(match.nest)] + nest)
        self.own = replace(match, site=site, nest=nest, values=tuple(map(at, match.values)))

    def _staged(self, register: Register, varying: frozenset[Var]) -> Staged:
        of_lane, of_slot = register.digits
        point, loops = point_of(of_lane, self._lane, len(self._match.axes)), list[For]()
        for axis, step, extent in of_slot:
            kind = "vectorize" if step == 1 and not loops else "unroll"
            loops.insert(0, For(Var(self._match.axes[axis].name), index.of(extent), (), kind))
            point[axis] += loops[0].var * step
        buffer = Buffer(register.value.name, (index.of(register.slots),), register.value.dtype, memory="local")
        self._shares[buffer] = loops, dict(zip(self._match.axes, point, strict=True))
        return Staged(buffer, register.axes)

    def _over(self, staged: Staged, guards: Sequence[Expr], store: Callable[[Load], Stmt]) -> Stmt:
        loops, point = self._shares[staged.buffer]
        cell = Load(staged.buffer, (row_major([x.var for x in loops], [x.stop for x in loops]),))
        body: Body = map_exprs(guarded(self._condition(staged, guards), (store(cell),)), substituter(point))
        for loop in reversed(loops):
            body = (replace(loop, body=body),)
        return body[0]
