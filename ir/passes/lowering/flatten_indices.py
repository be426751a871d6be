"""Flattens the indices of each access to one offset, in elements."""

from __future__ import annotations

from cinnpy.ir.analysis.accesses import flat_position
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import recombined
from cinnpy.ir.expr import Load
from cinnpy.ir.expr.walk import load_rewriter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import map_exprs


def flatten_indices(program: Program) -> Program:
    flatten = load_rewriter(_flat)
    return program.with_bodies(lambda body, _: map_exprs(body, flatten))


def _flat(load: Load) -> Load:
    return Load(load.buffer, (recombined(flat_position(load), Ranges()),), load.mask)
