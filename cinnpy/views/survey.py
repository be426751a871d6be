"""The analysis of a module that the checks of `explain` share, and the target-independent checks."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cinnpy.cost.points import node_cost, point_cost
from cinnpy.cost.sizes import Estimates
from cinnpy.ir.analysis.accesses import flat_position
from cinnpy.ir.analysis.space import guards
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import Buffer, Expr, Load, Var
from cinnpy.ir.expr.operators import all_of
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.expr.walk import loads, postorder
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, For
from cinnpy.ir.planning import gpu
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.schedule import Schedule
from cinnpy.views import edits

# Work is counted in scalar operations. A block is reported only if it has this much, and this share of the total.
_MIN_WORK, _MIN_SHARE = 1 << 16, 0.05
_MIN_RECOMPUTE_RATIO = 1.9


@dataclass(frozen=True, repr=False)
class Finding:
    """`problem` says why `block` will be slow at `loop`, and `fix` is Python that mends a schedule called `s`.

    `gain` is how many times as fast that is predicted to make the kernel. There is no prediction for a GPU.
    """

    kind: str
    block: str
    loop: str
    problem: str
    fix: str
    gain: float | None = None

    @property
    def place(self) -> str:
        return f"block {identifier(self.block)}, loop {identifier(self.loop)}"

    @property
    def _summary(self) -> str:
        return self.problem + (f" The fix should make the kernel {self.gain:.1f} times as fast." if self.gain else "")

    def __repr__(self) -> str:
        problem = textwrap.fill(self._summary, 100, initial_indent="  ", subsequent_indent="  ")
        return f"{self.kind}: {self.place}\n{problem}\n{textwrap.indent(self.fix, '    ')}"


@dataclass(frozen=True)
class Access:
    """A block's read or write of `tensor`, at element `position` of the buffer that stores it."""

    tensor: Buffer
    stored: Buffer
    position: Expr
    writes: bool

    @property
    def phrase(self) -> str:
        return f"{'writes' if self.writes else 'reads'} {identifier(self.tensor.name)}"


class Survey:
    def __init__(self, schedule: Schedule, estimates: Estimates) -> None:
        self.schedule, self.estimates = schedule, estimates
        self.initial, self.module = schedule._state.initial, schedule.module
        self.plan = StoragePlan(self.module)
        self.tree = self.plan.tree
        self.runs = {site: self._runs(site) for site in self.tree.all_sites() if site.loops and not site.block.call}
        self.work = {site: runs * point_cost(site.block) for site, runs in self.runs.items()}
        self.total = sum(self.work.values())

    def _runs(self, site: Site) -> float:
        """How many iterations get past the block's guards."""
        loops = site.loops
        if self.module.target.is_gpu:
            owners, driving = self.plan.owners(site.block.buffer), gpu.driving_loops(site)
            site, used = gpu.without_borrowed_guards(site, owners), gpu.loops_used(site)
            own = [x for x in driving.values() if x.var in used or x.kind in owners]
            loops = tuple(x for x in loops if x.kind not in GPU_VARS or x in own)
        condition = all_of(guard for guard in guards(site.block) if not guard.has_load)
        return sum(weight for at, weight in self.estimates.samples(loops) if self.estimates.value(condition, at))

    def matters(self, work: float, share: float = _MIN_SHARE) -> bool:
        return work >= max(_MIN_WORK, share * self.total)

    def extent(self, loop: For) -> int:
        return self.estimates.extent(loop.stop, self.estimates.scalars)

    def accesses(self, site: Site) -> list[Access]:
        """The block's accesses with statically known addresses: not data-dependent ones, nor those of strided views."""
        block, found = site.block, []
        written = [Load(buffer, block.indices) for buffer in block.buffers]
        for load in (*written, *loads(block.values)):
            bound = Load(load.buffer, tuple(map(block.bind, load.indices)))
            placed = self.plan.placements[load.buffer].place(bound) if load.buffer in self.plan.placements else bound
            if not any(x.has_load for x in placed.indices) and load.buffer.strides is None:
                found.append(Access(load.buffer, placed.buffer, flat_position(placed), load in written))
        return found

    def position(self, access: Access, point: Mapping[Var, Any]) -> int:
        at = self.estimates.scalars.copy()
        at.update(point)
        return int(self.estimates.value(access.position, at))

    def stride(self, access: Access, loop: For) -> int:
        """In elements."""
        return self.estimates.stride(access.position, loop.var)


def _hoisted_cost(survey: Survey, site: Site) -> float:
    """The cost per point, assuming that loop-invariant values are hoisted."""
    total = 1.0
    for node in postorder(map(site.block.bind, site.block.values)):
        depth = max((k for k, x in enumerate(site.loops, 1) if x.var in node.free or x.kind in GPU_VARS), default=0)
        total += node_cost(node) / max(math.prod(map(survey.extent, site.loops[depth:])), 1)
    return total


def quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def handle(site: Site, loop: For) -> str:
    """Python source that evaluates to the loop's handle."""
    return f"s.get_loops({quoted(site.name)})[{site.loops.index(loop)}]"


def tried(survey: Survey, steps: Callable[..., object], *arguments: object) -> list[str]:
    """The source of `steps(s, *arguments)`, which are run on a copy of the schedule. Empty if they are refused."""
    return edits.edited(survey.schedule, {}, lambda s: steps(s, *arguments)).splitlines()


def in_order_loops(site: Site) -> list[For]:
    """The loops whose terms the block's accumulator must take in order."""
    commutes = site.block.reducer is None or site.block.reducer.commutes
    return site.loops_feeding("ordered") if commutes else site.loops_feeding("ordered", "reduce")


def finding(kind: str, site: Site, loop: For, problem: str, *fix: str) -> Finding:
    return Finding(kind, site.name, loop.var.name, problem, "\n".join(fix))


def recomputed(survey: Survey, site: Site) -> Iterator[Finding]:
    block, scope = site.block, survey.tree.scope(site.block.buffer)
    is_copy = block.is_elementwise and isinstance(block.values[0], Load)  # a cache copy is reloaded on purpose
    if not scope or is_copy or block.buffer in survey.plan.windows or site.name not in survey.initial.sites:
        return
    times = survey.runs[site] / max(survey.estimates.points(block), 1)
    if times < _MIN_RECOMPUTE_RATIO or not survey.matters(survey.work[site] * (1 - 1 / times), share=0.25):
        return
    loop, name, used = scope[-1], identifier(site.name), gpu.loops_used(site)
    # Blame the outermost loop in which the block is invariant. If there is none, the tiles of `loop` overlap.
    invariant = next((x for x in scope if x.var not in used and survey.extent(x) > 1), None)
    own, s = quoted(site.name), survey.schedule
    if invariant is not None and invariant.kind in THREAD_AXES:
        fixes = [f's.set_buffer({own}, "shared")  # and bind its own loops to the threads']
    elif invariant is not None:
        depth = scope.index(invariant) * (invariant.kind not in GPU_VARS)
        fixes = [f"s.compute_at({own}, {handle(site, scope[depth - 1])})"] * bool(depth)
    else:
        can_slide = len(scope) > 1 and loop.kind == "serial" and not survey.module.target.is_gpu
        fixes = [f"s.store_at({own}, {handle(site, scope[-2])})  # keeps what tiles share" for _ in range(can_slide)]
        fixes += [f"s.compute_at({own}, {handle(site, each)})" for each in scope[-2::-1][:2]]
    culprit = invariant or loop
    cause = "all need the same ones" if invariant else "need tiles that overlap"
    problem = f"Each element of {name} is computed about {times:.3g} times, as the iterations of "
    for fix in [*fixes, edits.edited(s, edits.unplaced(s, site.name))]:
        yield finding("recomputed work", site, culprit, f"{problem}{identifier(culprit.var.name)} {cause}.", fix)


def repeated_by_inlining(survey: Survey, site: Site) -> Iterator[Finding]:
    """Finds work repeated by inlining, by comparing the block's cost with the total cost of its parts before."""
    if site.name not in survey.initial.sites:
        return
    parts = [survey.initial.sites[site.name]]
    for part in parts:
        parts += [x for x in survey.initial.producers(part) if x.name not in survey.tree.sites and x not in parts]
    before = sum(point_cost(x.block) * survey.estimates.points(x.block) for x in parts)
    now = _hoisted_cost(survey, site) * survey.estimates.points(site.block)
    if len(parts) > 1 and now > _MIN_RECOMPUTE_RATIO * before > 0 and survey.matters(now - before, share=0.25):
        dearest = max(parts[1:], key=lambda part: point_cost(part.block)).name
        name, s = identifier(dearest), survey.schedule
        inlining = edits.without(s, lambda step: step.name == "compute_inline" and step.arguments["block"] == dearest)
        yield finding(
            "recomputed work",
            site,
            site.loops[-1],
            f"{name} is inlined, so it is computed again for each use, which makes {now / before:.3g} times the work.",
            edits.edited(s, inlining),
        )
