"""Shrinks each temporary to what its scope needs, allocates it there, and shares the workspace by liveness."""

from __future__ import annotations

import math
from dataclasses import replace

from cinnpy.ir.analysis.aliasing import slots_by_liveness
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import TRUE, Buffer, Const, Var, index
from cinnpy.ir.expr.dtypes import FLOAT64
from cinnpy.ir.expr.operators import apply
from cinnpy.ir.expr.walk import load_rewriter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.signature import Requirement, float_product
from cinnpy.ir.nodes.stmt import Allocate, Body, Call, For, Stmt, buffers_used, transform, walk
from cinnpy.ir.planning.storage import StoragePlan

_MAX_ELEMENTS = 1 << 56  # more than any machine has, and few enough that a count of bytes cannot overflow


def place_buffers(program: Program, plan: StoragePlan) -> Program:
    placements = plan.placements
    place = load_rewriter(lambda load: placements[load.buffer].place(load) if load.buffer in placements else load)
    scoped: dict[Var, list[Buffer]] = {}
    for placement in plan.temporaries:
        if placement.scope:
            scoped.setdefault(placement.scope[-1].var, []).append(placement.buffer)

    def stored(buffer: Buffer) -> Buffer:
        return placements[buffer].buffer if buffer in placements else buffer

    def rule(stmt: Stmt) -> Body:
        stmt = stmt.with_exprs(place)
        if isinstance(stmt, For) and stmt.var in scoped:
            stmt = replace(stmt, body=(Allocate(tuple(scoped[stmt.var]), stmt.body),))
        elif isinstance(stmt, Call):
            inputs = tuple(stored(x) if isinstance(x, Buffer) else x for x in stmt.inputs)
            stmt = Call(stmt.function, inputs, stored(stmt.output))
        return (stmt,)

    nests = [replace(nest, body=transform(nest.body, rule)) for nest in program.nests]
    outermost = {x.buffer for x in plan.temporaries if not x.scope} | {x for slot in program.workspace for x in slot}
    steps: dict[Buffer, list[int]] = {}
    for step, nest in enumerate(nests):
        # A buffer that a host loop uses may have to last from one of its iterations to the next.
        phase = [k for k, other in enumerate(nests) if other.host_loop == nest.host_loop] if nest.host_loop else [step]
        for buffer in buffers_used(nest.body):
            if buffer in outermost:
                steps.setdefault(buffer, []).extend(phase if buffer.memory == "global" else [step])
    lives = []
    for buffer, (first, *later) in steps.items():
        if later or buffer.memory == "global":
            lives.append((buffer, first, max([first, *later])))
        else:
            nests[first] = replace(nests[first], body=(Allocate((buffer,), nests[first].body),))

    allocated = [x for nest in nests for stmt in walk(nest.body) if isinstance(stmt, Allocate) for x in stmt.buffers]
    limits = {buffer.shape: _size_limit(buffer, program) for buffer in [*steps, *allocated][::-1]}
    return replace(
        program,
        nests=tuple(nests),
        workspace=tuple(map(tuple, slots_by_liveness(lives))),
        requirements=program.requirements + tuple(each for each in limits.values() if each.condition is not TRUE),
    )


def _size_limit(buffer: Buffer, program: Program) -> Requirement:
    ranges = Ranges(program.signature.sizes)
    for size in ranges.sizes & frozenset().union(*[extent.free for extent in buffer.shape]):
        ranges = ranges.within(size, Const(index.SIZE_LIMIT))
    is_small = math.prod(max(ranges.interval(extent)[1], 1) for extent in buffer.shape) < _MAX_ELEMENTS
    fits = TRUE if is_small else apply("less", float_product(buffer.shape), Const(_MAX_ELEMENTS, FLOAT64))
    return Requirement(fits, f"the temporary {buffer.name} is too large to allocate", MemoryError)
