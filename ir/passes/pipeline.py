"""The passes from a scheduled module to the program that a back end emits, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.passes.gpu.barriers import place_barriers
from cinnpy.ir.passes.gpu.check_gpu import check_gpu
from cinnpy.ir.passes.gpu.distribute_fragments import distribute_fragments
from cinnpy.ir.passes.gpu.map_threads import map_threads
from cinnpy.ir.passes.gpu.pipelining import double_buffer, pipeline_copies
from cinnpy.ir.passes.gpu.reuse_shared import reuse_shared
from cinnpy.ir.passes.loops.hoist_checks import hoist_checks
from cinnpy.ir.passes.loops.merge_guards import merge_guards, unswitch_guards
from cinnpy.ir.passes.loops.partition_loops import partition_loops
from cinnpy.ir.passes.loops.simplify_indices import choose_divisions, simplify_for_threads, simplify_indices
from cinnpy.ir.passes.loops.split_on_where import split_on_where
from cinnpy.ir.passes.loops.tighten_loops import tighten_loops
from cinnpy.ir.passes.loops.unroll_loops import unroll_loops
from cinnpy.ir.passes.lowering.check_faults import check_faults
from cinnpy.ir.passes.lowering.expand_blocks import expand_blocks
from cinnpy.ir.passes.lowering.flatten_indices import flatten_indices
from cinnpy.ir.passes.lowering.insert_prefetches import insert_prefetches
from cinnpy.ir.passes.lowering.legalize import legalize
from cinnpy.ir.passes.lowering.mask_loads import mask_loads
from cinnpy.ir.passes.lowering.pad_vectors import pad_vectors
from cinnpy.ir.passes.lowering.place_buffers import place_buffers
from cinnpy.ir.passes.lowering.slide_windows import slide_windows
from cinnpy.ir.passes.lowering.widen_lanes import widen_lanes
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.printing.statements import program_text
from cinnpy.ir.support.dump import dump, start_clock
from cinnpy.ir.support.locks import critical_section
from cinnpy.ir.verify.structure import is_verifying, verify_module, verify_program

CPU, GPU, BOTH = ("cpu",), ("cuda",), ("cpu", "cuda")

PASSES: list[tuple[Callable[[Program], Program], tuple[str, ...]]] = [
    (map_threads, GPU),
    (distribute_fragments, GPU),
    (check_faults, BOTH),
    (widen_lanes, BOTH),
    (hoist_checks, CPU),
    (simplify_for_threads, GPU),
    (double_buffer, GPU),
    (pipeline_copies, GPU),
    (reuse_shared, GPU),
    (place_barriers, GPU),
    (unswitch_guards, GPU),
    (mask_loads, BOTH),
    (flatten_indices, BOTH),
    (simplify_indices, BOTH),
    (tighten_loops, CPU),
    (simplify_indices, CPU),
    (split_on_where, BOTH),
    (partition_loops, BOTH),
    (merge_guards, BOTH),
    (unroll_loops, CPU),
    (simplify_indices, BOTH),
    (choose_divisions, BOTH),
    (legalize, BOTH),
]


def lower_to_program(module: Module) -> Program:
    start_clock()
    if is_verifying():
        verify_module(module)
    plan = StoragePlan(module if module.target.is_gpu else pad_vectors(module))
    if module.target.is_gpu:
        check_gpu(plan)
    program = _after("expand_blocks", expand_blocks(plan), allocated=False)
    for planned in (slide_windows, insert_prefetches, place_buffers):
        program = _after(planned.__name__, planned(program, plan), allocated=planned is place_buffers)
    for run, targets in PASSES:
        if module.target.kind in targets:
            program = _after(run.__name__, run(program))
    if is_verifying():
        with critical_section():
            from cinnpy.ir.verify.memory import verify_memory

        verify_program(program, "the last pass", final=True)
        verify_memory(program)
    return program


def check_fragments(module: Module, block: str) -> None:
    """Raises the error that `build` would for the tiles in "warp" memory in one block's kernel."""
    plan = StoragePlan(module)
    check_gpu(plan, [block])
    program = place_buffers(expand_blocks(plan), plan)
    own = tuple(nest for nest in program.nests if nest.name == plan.kernel_of[block].name)
    distribute_fragments(map_threads(replace(program, nests=own)))


def _after(name: str, program: Program, allocated: bool = True) -> Program:
    dump(program.signature.name, name, partial(program_text, program))
    if allocated and is_verifying():
        verify_program(program, name)
    return program
