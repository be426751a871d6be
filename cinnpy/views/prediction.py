"""Predicts the cycles of any schedule for the CPU: its arithmetic from the assembly, and its misses from the loops."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from cinnpy.backends.llvm.assembly import annotated
from cinnpy.backends.llvm.kernel import machine_for
from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.cost import caches, model, nests, points
from cinnpy.cost.machine_code import CompiledLoop, compiled_loops, cycles_per_point
from cinnpy.cost.processor import Processor
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import Buffer
from cinnpy.ir.nodes.stmt import Stmt, walk
from cinnpy.ir.passes.pipeline import lower_to_program
from cinnpy.ir.planning.origins import Origins
from cinnpy.ir.support.dump import listening
from cinnpy.views.survey import Survey

_OPERATIONS = 2  # on vectors, in each cycle


@dataclass(frozen=True)
class Cost:
    """A block's cycles on one thread: issuing instructions, waiting for lines, and the least wait that it could have.

    `cycles` are those on all its threads, and `loop` is where it issues most.
    """

    core: float
    memory: float
    compulsory: float
    cycles: float
    loop: CompiledLoop | None


class Prediction:
    def __init__(self, survey: Survey) -> None:
        self.survey, module = survey, survey.module
        self.processor = Processor.of(module.target)
        with listening(lambda *_: None):
            self.program, self.blocks = annotated(lower_to_program(module), machine_for(module))
        self.loops = compiled_loops(self.program, self.blocks, survey.estimates)
        origins = Origins(module)
        self.origins: dict[Stmt | None, tuple[str, ...]] = {
            x: origins.of(nest, (x,)) for nest in self.program.nests for x in walk(nest.body) if not x.bodies
        }
        self._resident = sum(map(self.bytes, module.signature.buffers))
        parts = defaultdict[str, dict[CompiledLoop, float]](dict)
        for loop in self.loops:
            own = Counter(name for x in loop.hot for name in self.origins.get(x.source, ()))
            for name, count in own.items():
                parts[name][loop] = loop.cycles * count / own.total()
        self.costs = {site: self._cost(site, parts[site.name]) for site in survey.work}
        self.cycles = max(sum(x.cycles for x in self.costs.values()), 1)

    def bytes(self, buffer: Buffer) -> int:
        return self.survey.estimates.elements(buffer) * buffer.dtype.itemsize

    def limits(self) -> dict[str, float]:
        """The cycles that no schedule can beat: for the definitions' arithmetic, and to move each argument once."""
        estimates, processor, work = self.survey.estimates, self.processor, 0.0
        tensorized = [cycles_per_point(x.intrinsic) for x in self.survey.module.tensorized if x.intrinsic.reducer]
        for block in [site.block for site in self.survey.initial.all_sites() if not site.block.is_call]:
            shares = points.shares(block)
            lanes = processor.lanes(points.widest_element(block, shares))
            cycles = points.vector_instructions(block, shares) / lanes / _OPERATIONS
            work += estimates.points(block) * min([cycles, *(tensorized if block.is_reduction else ())])
        moved = caches.streaming_cycles(self._resident, self._resident, processor)
        return {"arithmetic": work / get_num_threads(), "memory": moved / get_num_threads()}

    def _cost(self, site: Site, parts: dict[CompiledLoop, float]) -> Cost:
        survey, core, (memory, compulsory) = self.survey, sum(parts.values()), self._memory(site)
        cycles = model.overlapped(core, memory)
        depth = next((k for k, loop in enumerate(site.loops) if loop.kind == "parallel"), None)
        if depth is not None and get_num_threads() > 1:
            *around, count = [max(survey.extent(loop), 1) for loop in site.loops[: depth + 1]]
            forks = math.prod(around) / len(survey.tree.sites_under(site.loops[: depth + 1]))
            cycles = model.forked_cycles(cycles, count, forks, self.processor) if count > 1 else cycles
        return Cost(core, memory, compulsory, cycles, max(parts, key=parts.__getitem__, default=None))

    def _memory(self, site: Site) -> tuple[float, float]:
        survey, signature = self.survey, self.survey.module.signature
        extents = [max(survey.estimates.extent(loop.stop), 1) for loop in site.loops]
        accesses: dict[object, nests.Access] = {}
        for each in survey.accesses(site):  # the loads of a stencil share their lines
            strides, size = tuple(survey.stride(each, loop) for loop in site.loops), self.bytes(each.stored)
            is_private = bool(survey.tree.scope(each.tensor))
            held = size if is_private else self._resident + size * (each.stored not in signature.buffers)
            access = nests.Access(strides, each.stored.dtype.itemsize, writes=each.writes, held=held)
            accesses.setdefault((each.stored, strides), access)
        if not accesses:
            return 0, 0
        nest = nests.Nest(tuple(map(nests.Dim, extents)), tuple(accesses.values()), 0, 4)
        cycles = caches.memory_cycles(nest, nests.Plan(nests.RegisterTile(), tuple(enumerate(extents))), self.processor)
        least = sum(
            caches.streaming_cycles(x.elements(extents) * x.itemsize, x.held, self.processor) for x in nest.accesses
        )
        is_sliding = site.block.buffer in survey.plan.windows  # its loops pass over the elements that it has kept
        share = min((survey.estimates.points(site.block) if is_sliding else survey.runs[site]) / math.prod(extents), 1)
        return cycles * share, least * share
