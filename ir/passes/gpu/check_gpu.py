"""Rejects an incomplete GPU schedule at build time. These errors cannot be attributed to any single step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from cinnpy.ir.analysis.aliasing import clobbered_reader
from cinnpy.ir.analysis.dependences import breach
from cinnpy.ir.analysis.region import invariant_bound
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Buffer, Var
from cinnpy.ir.nodes.stmt import THREAD_AXES
from cinnpy.ir.planning import gpu
from cinnpy.ir.planning.gpu import KernelPlan
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.printing.statements import excerpt


def check_gpu(plan: StoragePlan, blocks: Iterable[str] | None = None) -> None:
    """Checks every kernel, or only those of some `blocks`."""
    for kernel in plan.kernels if blocks is None else dict.fromkeys(plan.kernel_of[name] for name in blocks):
        _check_bound(plan, kernel)
        for site in kernel.sites:
            _check_loops(plan, site)
            _check_warps(plan, kernel, site)
            _check_swizzle(plan, site)
            for buffer in site.block.buffers:
                _check_visible(plan, site, buffer)
            _check_carried(plan, site)
    for old, new in plan.module.shares:
        if reader := clobbered_reader(plan.tree, old, new, plan.step):
            problem = f"{reader.name} reads {old.name} in the kernel that stores {new.name} over it"
            _refuse(plan, reader, reader.name, problem, f'Keep {reader.name} in "global" memory.')


def _refuse(plan: StoragePlan, site: Site, culprit: Var | str, problem: str, advice: str) -> NoReturn:
    shown = excerpt(plan.kernel_of[site.name].body, plan.tree.ranges(), culprit)
    raise ScheduleError(f"build: {problem}.\n\n{shown}\n\n{advice}")


def _check_bound(plan: StoragePlan, kernel: KernelPlan) -> None:
    site = kernel.final_sites[-1] if kernel.final_sites else kernel.sites[-1]
    nest = [each for each in kernel.sites if each.nest is site.nest]
    is_serial = any(plan.tree.is_carried(each.block.buffer) for each in nest)  # it may have no other order
    own = [loop for loop in site.loops if loop is not kernel.host_loop]
    if not kernel.launch and own and not is_serial and any(x.loops_feeding("spatial", "reduce") for x in nest):
        loop = own[0].var
        _refuse(
            plan,
            site,
            loop,
            f"no loop of {site.name} is bound to the GPU, so one thread would run all of it",
            f'Bind its loops, as in `outer, inner = s.split({loop.name}, [-1, 256])`, `s.bind(outer, "blockIdx.x")` '
            'and `s.bind(inner, "threadIdx.x")`, or move the block into another nest with compute_at or '
            "compute_inline.",
        )


def _check_loops(plan: StoragePlan, site: Site) -> None:
    driving, used = gpu.driving_loops(site), gpu.loops_used(site)
    for depth, loop in enumerate(site.loops):
        if loop.kind in driving:
            if invariant_bound(loop.stop, plan.tree.ranges(site.loops[:depth])) is None:
                problem = f"the extent of {loop.var.name} depends on data, so no launch can be sized for it"
                _refuse(plan, site, loop.var, problem, "Split it by a constant, and bind the inner part.")
            if loop is not driving[loop.kind] and loop.var in used:
                _refuse(
                    plan,
                    site,
                    driving[loop.kind].var,
                    f"{site.name} depends on two loops that are bound to {loop.kind}",
                    'Only a "shared" tile, which all threads have in common, can be redistributed over them.',
                )
    scope = plan.scope(site.block.buffer)
    if plan.placements.get(site.block.buffer) and plan.placements[site.block.buffer].buffer.memory != "local":
        for loop in scope:
            if loop.kind == "vectorize":
                problem = f"{site.name} is computed for each lane of {loop.var.name}, but is not in registers"
                _refuse(plan, site, loop.var, problem, "Compute it at a loop further out.")


def _check_warps(plan: StoragePlan, kernel: KernelPlan, site: Site) -> None:
    memory, is_warp_wide = plan.memory(site.block.buffer), kernel.is_warp_wide(site)
    if (is_warp_wide or memory == "warp") and not kernel.lanes:
        problem = f"{site.name} needs whole warps, but threadIdx.x has {kernel.launch[THREAD_AXES[0]]} threads"
        advice = "Give threadIdx.x 32 threads, or threadIdx.x and threadIdx.y 32 together, and the warps the next axis."
        _refuse(plan, site, site.name, problem, advice)
    for loop in site.loops if is_warp_wide else ():
        if loop.kind in kernel.lanes:
            problem = f"the threads of a warp run {site.name} together, so {loop.var.name} cannot be shared among them"
            _refuse(plan, site, loop.var, problem, 'Bind it to "threadIdx.y", which counts the warps.')
    if is_warp_wide and memory == "local":
        problem = f'each thread gets only its share of the results of {site.name}, which is in "local" memory'
        _refuse(plan, site, site.name, problem, f'Use set_buffer("{site.name}", "warp").')


def _check_swizzle(plan: StoragePlan, site: Site) -> None:
    tile = plan.placements[site.block.buffer].buffer if site.block.buffer in plan.placements else site.block.buffer
    if tile.swizzle and (tile.swizzle.bit_count() > 1 or tile.swizzle * tile.dtype.itemsize < 32):
        problem = f"{site.name} is swizzled, but its rows of {tile.shape[-1]} are no power of two of 32 bytes or more"
        _refuse(plan, site, site.name, problem, "Pad them with storage_align instead.")


def _check_carried(plan: StoragePlan, site: Site) -> None:
    for reader in plan.tree.consumers(site) if plan.tree.is_carried(site.block.buffer) else ():
        if found := breach(plan.tree, site, reader, gpu.execution_order(site, reader, plan.kernel_of)):
            problem = (
                f"{found.reader} needs {found.read}{found.setting}, which another GPU block may compute in the same "
                "launch, and blocks cannot wait for each other"
            )
            advice = "Make the loop that carries the dependence the outermost, so that each of its steps is a launch."
            _refuse(plan, reader, reader.name, problem, advice)


def _check_visible(plan: StoragePlan, site: Site, buffer: Buffer) -> None:
    found = plan.foreign_read(buffer)
    if found is None:
        return
    reader, gap = found
    memory = plan.memory(buffer)
    what = f"{buffer.name}{list(gap.example.point)}{gap.example.setting}" if gap.example else buffer.name
    if plan.kernel_of[reader.name] is not plan.kernel_of[site.name]:
        problem = f'{buffer.name} is in "{memory}" memory, but {reader.name} reads it in another kernel'
        advice = f'Use compute_at to bring them into one kernel, or set_buffer("{site.name}", "global").'
    elif plan.kernel_of[site.name].host_loop and not plan.scope(buffer) and memory != "global":
        problem = f'"{memory}" memory lasts for one launch, but {reader.name} reads {buffer.name} in a later one'
        advice = f'Use set_buffer("{site.name}", "global").'
    elif any(axis in THREAD_AXES for axis in plan.owners(buffer)):
        problem = f"{reader.name} may read {what}, which another thread computes and keeps to itself"
        advice = f'Use set_buffer("{site.name}", "shared"), or bind the loops of both blocks in the same way.'
    else:
        problem = (
            f"{reader.name} may read {what}, which another GPU block computes, and blocks cannot wait for each other"
        )
        advice = f"Leave {site.name} in a kernel of its own, or compute it at a loop inside those bound to blockIdx."
    _refuse(plan, reader, reader.name, problem, advice)
