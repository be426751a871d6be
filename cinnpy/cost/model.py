"""The cost model: the cycles that a plan would take, on one thread and on all of them."""

from __future__ import annotations

import math
from functools import lru_cache

from cinnpy.cost.caches import memory_cycles
from cinnpy.cost.instructions import core_cycles, registers_of, step_of
from cinnpy.cost.nests import Nest, Plan, RegisterTile
from cinnpy.cost.processor import Processor
from cinnpy.ir.passes.lowering.pad_vectors import padded_lanes

TASK_CYCLES = 6000  # enough work to hide the start of a task
_FORK, _TASK = 5000, 60  # cycles, to start a parallel loop and one of its iterations
_OVERLAP = 0.75  # how much of the shorter of computing and waiting for memory is hidden by the longer
# Longer code takes longer to compile. So twice the statements have to save this share of the time, and each instruction
# a smaller share and a few cycles.
_DOUBLING_SHARE, _INSTRUCTION_SHARE, _INSTRUCTION_CYCLES = 0.018, 1e-4, 1
_BLOCK_STATEMENTS = 6  # what another block, made by rfactor, is worth


@lru_cache(maxsize=4096)
def tile_cycles(nest: Nest, tile: RegisterTile, processor: Processor) -> float:
    """The cycles of a register tile under the best loops, if memory were free. It is quick, and ranks the tiles."""
    extents = tile.extents(len(nest.dims))
    trips = [math.ceil(size / extent) for size, extent in zip(nest.sizes, extents, strict=True)]
    chain = math.prod(trips[d] for d in nest.of_kind("reduce", "ordered"))
    inner = next((trips[d] for d in nest.large_accesses()[0].order if trips[d] > 1), 1)
    cycles = core_cycles(nest, tile, processor, nest.sizes, max(inner, 4), chain)
    return _with_code(cycles, nest, Plan(tile, ()), processor)


def serial_cycles(nest: Nest, plan: Plan, processor: Processor) -> float:
    """The cycles on one thread, with a charge for the size of the code."""
    return _with_code(run_cycles(nest, plan, processor), nest, plan, processor)


@lru_cache(maxsize=4096)
def run_cycles(nest: Nest, plan: Plan, processor: Processor) -> float:
    extents, trips = plan.tile.extents(len(nest.dims)), []
    for d, span in reversed(plan.loops):
        trips.append(math.ceil(span / extents[d]))
        extents[d] = span
    inside = len(plan.loops) - 1 - max(plan.passes, default=-1)
    chain = 1
    for (d, _), count in zip(plan.loops[::-1][:inside], trips, strict=False):
        if nest.dims[d].kind == "spatial" and count > 1:
            break
        chain *= count
    inner = next((count for count in trips if count > 1), 1)
    core = core_cycles(nest, plan.tile, processor, plan.task_extents(nest), inner, chain)
    if plan.passes:  # each pass loads the results, adds to them and stores them
        results = math.prod(n for d, n in plan.tile.unrolled if nest.dims[d].kind == "spatial")
        steps = math.prod(nest.sizes) / math.prod(plan.tile.extents(len(nest.dims)))
        core += steps / chain * results * registers_of(nest, plan.tile, processor) * nest.accumulators
    return overlapped(core, memory_cycles(nest, plan, processor))


def overlapped(core: float, memory: float) -> float:
    return max(core, memory) + (1 - _OVERLAP) * min(core, memory)


def _with_code(cycles: float, nest: Nest, plan: Plan, processor: Processor) -> float:
    tile, dims = plan.tile, nest.dims
    statements = math.prod(n for _, n in tile.unrolled) * padded_lanes(tile.width).bit_count()
    blocks = bool(plan.passes) + any(dims[d].kind == "reduce" for d, _ in tile.lanes)
    statements = statements * (1 + bool(plan.passes)) + blocks * _BLOCK_STATEMENTS
    # A factor that leaves a tail has the code for that too.
    tails = {
        d for d, n in tile.lanes + tile.unrolled + plan.tasks if n > 1 and (dims[d].size % n or not dims[d].is_fixed)
    }
    share = _DOUBLING_SHARE * (math.log2(statements) + len(tails))
    instructions = step_of(nest, tile, processor).instructions * (1 + len(tails))
    return (
        cycles
        + (cycles + nest.beside) * (share + instructions * _INSTRUCTION_SHARE)
        + instructions * _INSTRUCTION_CYCLES
    )


def task_count(nest: Nest, plan: Plan) -> tuple[int, float]:
    """The number of tasks, and the number of whole ones that the same work would make."""
    shares = [size / span for size, span in zip(nest.sizes, plan.task_extents(nest), strict=True)]
    return math.prod(map(math.ceil, shares)), math.prod(shares)


def parallel_cycles(serial: float, tasks: tuple[int, float], processor: Processor) -> float:
    """Until the last thread is done. With few tasks for each thread, one that starts late cannot be helped out."""
    count, whole = tasks
    longest = min(math.ceil(count / processor.threads) / whole, 1) + 0.1 / count
    return (serial + count * _TASK) * longest + _FORK


def forked_cycles(serial: float, iterations: int, forks: float, processor: Processor) -> float:
    """Of a parallel loop that is started `forks` times. The pool deals its iterations out in chunks."""
    return serial * math.ceil(iterations / processor.threads) / iterations + forks * _FORK


def on_threads(serial: float, tasks: tuple[int, float], processor: Processor) -> float:
    return min(serial + tasks[0] * _TASK, parallel_cycles(serial, tasks, processor))


def cycles(nest: Nest, plan: Plan, processor: Processor) -> float:
    return on_threads(serial_cycles(nest, plan, processor), task_count(nest, plan), processor)
