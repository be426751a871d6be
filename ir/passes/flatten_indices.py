"""Gives each access one index, counted in elements."""

from __future__ import annotations

from cinnpy.ir.accesses import flat_position
from cinnpy.ir.expr import Load
from cinnpy.ir.program import Program
from cinnpy.ir.ranges import Ranges
from cinnpy.ir.simplify import recombined
from cinnpy.ir.stmt import map_exprs
from cinnpy.ir.walk import load_rewriter


def flatten_indices(program: Program) -> Program:
    flatten = load_rewriter(_flat)
    return program.with_bodies(lambda body, _: map_exprs(body, flatten))


def _flat(load: Load) -> Load:
    return Load(load.buffer, (recombined(flat_position(load), Ranges()),), load.mask)
