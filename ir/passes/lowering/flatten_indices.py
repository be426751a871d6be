"""Flattens the indices of each access to one offset, in elements.

On the CPU it runs before any index is simplified, so the two halves of a fused loop's index are still recognisable, and
recombine however that loop was split.
"""

from __future__ import annotations

from cinnpy.ir.analysis.accesses import flat_position
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import recombined
from cinnpy.ir.expr import Load, SplitIndex
from cinnpy.ir.expr.walk import Rewriter, load_rewriter, plain_rule
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import map_exprs


def flatten_indices(program: Program) -> Program:
    flatten = load_rewriter(_flat)
    return program.with_bodies(lambda body, _: map_exprs(body, flatten))


def _flat(load: Load) -> Load:
    position = Rewriter(lambda node: plain_rule(node) if isinstance(node, SplitIndex) else node)(flat_position(load))
    return Load(load.buffer, (recombined(position, Ranges()),), load.mask)
