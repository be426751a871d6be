"""Flattens the indices of each access to one offset, in elements.

It runs before an array's indices are simplified, so the two halves of a fused loop's index are still recognisable, and
recombine however that loop was split.
"""

from __future__ import annotations

from cinnpy.ir.analysis.accesses import flat_position
from cinnpy.ir.arith.simplify import unfusing_rule
from cinnpy.ir.expr import Expr, Load
from cinnpy.ir.expr.walk import Rewriter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import map_exprs


def flatten_indices(program: Program) -> Program:
    flatten = Rewriter(_flat)
    return program.with_bodies(lambda body, _: map_exprs(body, flatten))


def _flat(node: Expr) -> Expr:
    if isinstance(node, Load):
        return Load(node.buffer, (unfusing_rule(flat_position(node)),), node.mask)
    return unfusing_rule(node)
