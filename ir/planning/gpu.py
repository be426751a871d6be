"""How a module's nests and blocks map to GPU kernels and threads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from cinnpy.ir.analysis.accesses import row_major
from cinnpy.ir.analysis.dependences import Order
from cinnpy.ir.analysis.region import invariant_bound
from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Path, Site, Tree, sites_in
from cinnpy.ir.expr import ONE, Buffer, Expr, Var, index
from cinnpy.ir.expr.walk import free_vars
from cinnpy.ir.nodes.fragment import WARP
from cinnpy.ir.nodes.stmt import BLOCK_AXES, GPU_VARS, THREAD_AXES, Body, For, Stmt
from cinnpy.ir.support.caching import cached_property


@dataclass(frozen=True, eq=False)
class KernelPlan:
    """The loop nests of one kernel. A CPU module has a single plan, with an empty `launch`."""

    name: str
    body: Body
    tree: Tree
    host_loop: For | None = None  # the kernel is launched in each iteration of this loop

    @cached_property
    def sites(self) -> list[Site]:
        return [self.tree.sites[site.name] for site in sites_in(self.body)]

    @cached_property
    def launch(self) -> dict[str, Expr]:
        """The extent of each GPU axis in use: that of the longest loop bound to it."""
        found: dict[str, Expr] = {}
        for var in dict.fromkeys(loop.var for site in self.sites for loop in bound_loops(site.loops)):
            *around, loop = self.tree.paths[var]
            extent = invariant_bound(loop.stop, self.tree.ranges(around)) or ONE
            found[loop.kind] = index.maximum(found.get(loop.kind, extent), extent)
        for axis, extent in found.items():
            # Launch at least 1: if the loop is empty, blocks outside it must still run, and reductions be initialised.
            if not all(any(loop.kind == axis for loop in site.loops_feeding("spatial")) for site in self.final_sites):
                found[axis] = index.maximum(extent, 1)
        if around_warps := self._around_warps():
            across, down = (found.get(axis, ONE) for axis in THREAD_AXES[:2])
            if index.as_int(across * down) != WARP or any(x.kind == THREAD_AXES[1] for y in around_warps for x in y):
                found[THREAD_AXES[0]] = index.maximum(across, WARP)
        return {axis: found[axis] for axis in GPU_VARS if axis in found}

    def _around_warps(self) -> list[Path]:
        """For each block that needs to know the warps, the loops that are not a warp's to share out."""
        in_warp = [x for x in self.sites if self.tree.module.storage_of(x.block.buffer).memory == "warp"]
        warp_wide = [x.loops for x in self.sites if self.is_warp_wide(x)]
        return warp_wide + [()] * bool(in_warp) if self.tree.module.target.is_gpu else []

    def is_warp_wide(self, site: Site) -> bool:
        """Whether the block is an instruction that the threads of a warp run together."""
        hints = self.tree.module.tensorized
        return any(hint.intrinsic.cuda and self.tree.sites[site.name].is_under(hint.loop) for hint in hints)

    @cached_property
    def lanes(self) -> tuple[str, ...]:
        return lane_axes(self.launch)

    @cached_property
    def final_sites(self) -> list[Site]:
        """The blocks whose buffers outlive the kernel."""
        return [site for site in self.sites if _outlives_kernel(self.tree, site.block.buffer)]


def lane_axes(launch: Mapping[str, Expr]) -> tuple[str, ...]:
    """The thread axes that make up one warp exactly. There may be none."""
    across, down = (index.as_int(launch.get(axis, ONE)) or 0 for axis in THREAD_AXES[:2])
    axes = THREAD_AXES[:1] if across == WARP else THREAD_AXES[:2] if across * down == WARP else ()
    return tuple(axis for axis in axes if axis in launch)


def lane_of(launch: Mapping[str, Expr]) -> Expr:
    """A thread's number in its warp."""
    axes = lane_axes(launch)[::-1]
    return row_major([GPU_VARS[axis] for axis in axes], [launch[axis] for axis in axes])


def bound_loops(loops: Iterable[For]) -> list[For]:
    return [loop for loop in loops if loop.kind in GPU_VARS]


def host_loop(tree: Tree, nest: Stmt) -> For | None:
    """The nest's outermost loop, if the host runs it: GPU blocks can wait for each other only between launches."""
    if not (isinstance(nest, For) and nest.kind == "serial" and tree.module.target.is_gpu):
        return None
    sites = list(sites_in((nest,)))
    if not any(tree.is_carried(x.block.buffer) for x in sites):
        return None
    has_grid = any(loop.kind in BLOCK_AXES for site in sites for loop in site.loops)
    accumulates = any(site.block.has_accumulator and nest in site.loops_feeding("reduce", "ordered") for site in sites)
    return nest if has_grid and not accumulates else None


def is_in_kernel(tree: Tree, scope: Path) -> bool:
    """Whether a buffer's scope has a loop that the host does not run."""
    return len(scope) > 1 or (bool(scope) and host_loop(tree, scope[0]) is None)


def _outlives_kernel(tree: Tree, buffer: Buffer) -> bool:
    return tree.module.storage_of(buffer).memory in (None, "global") and not is_in_kernel(tree, tree.scope(buffer))


def kernels_of(tree: Tree) -> list[KernelPlan]:
    """One kernel for each nest that writes global memory. Any other nest joins the first kernel that reads it.

    The statements of a host loop count as nests.
    """
    module = tree.module
    if not module.target.is_gpu:
        return [KernelPlan(module.name, module.body, tree)]
    hosts = {
        x: host for nest in module.body for host in [host_loop(tree, nest)] for x in (host.body if host else [nest])
    }
    nest_of = {site.name: nest for nest in hosts for site in sites_in((nest,))}
    leader: dict[Stmt, Stmt] = {}
    position = {nest: k for k, nest in enumerate(hosts)}
    for nest in reversed(hosts):
        sites = [tree.sites[site.name] for site in sites_in((nest,))]
        later = [nest_of[x.name] for site in sites for x in tree.consumers(site) if nest_of[x.name] in leader]
        readers = [leader[x] for x in later if hosts[x] is hosts[nest]]
        stands_alone = not readers or any(_outlives_kernel(tree, site.block.buffer) for site in sites)
        leader[nest] = nest if stands_alone else min(readers, key=position.__getitem__)
    groups: dict[Stmt, list[Stmt]] = {nest: [] for nest in hosts if leader[nest] is nest}
    for nest in hosts:
        groups[leader[nest]].append(nest)
    return [
        KernelPlan(f"{module.name}_{k}" if k else module.name, tuple(group), tree, hosts[nest])
        for k, (nest, group) in enumerate(groups.items())
    ]


def execution_order(first: Site, second: Site, kernels: Mapping[str, KernelPlan]) -> Order:
    """The order that launches and barriers can keep. Within one launch, nothing orders different GPU blocks."""
    kernel, other = kernels[first.name], kernels[second.name]
    order = Order.of(kernel.tree, first, second)
    host = order.loops[: kernel.host_loop is not None]
    if kernel is not other:  # a nest that joins a later kernel runs when that does
        return replace(order, loops=host, ties=Order.of(kernel.tree, kernel.sites[-1], other.sites[-1]).ties)
    grid = {loop: None for loop in first.loops + second.loops if loop.kind in BLOCK_AXES}
    # Along an axis that only other blocks bind, one of the two may run in every GPU block and the other in the first.
    if not grid.keys() <= set(order.loops) or {loop.kind for loop in grid} != set(grid_axes(kernel)):
        return replace(order, loops=host, ties=False)
    return replace(order, loops=(*host, *grid, *[loop for loop in order.loops[len(host) :] if loop not in grid]))


def loops_used(site: Site) -> frozenset[Var]:
    """The loop variables that the block's bindings, or the trip counts of the loops around it, depend on."""
    used = set(free_vars(site.block.bindings))
    for loop in reversed(site.loops):
        if loop.var in used or loop.kind not in GPU_VARS:
            used |= loop.stop.free
    return frozenset(used)


def driving_loops(site: Site) -> dict[str, For]:
    """The innermost loop bound to each GPU axis.

    If loops of one axis nest, the inner one is redistributed over the threads.
    """
    return {loop.kind: loop for loop in bound_loops(site.loops)}


def reducing_axes(site: Site) -> list[str]:
    """The thread axes across which the block reduces."""
    loops = site.loops_feeding("reduce") if site.block.is_reduction else []
    return [loop.kind for loop in loops if loop.kind in THREAD_AXES]


def thread_conditions(site: Site, owners: Collection[str], kernel: KernelPlan) -> dict[str, Expr]:
    """The predicate, per GPU axis, for a thread to run the block, whose buffer is replicated along `owners`.

    Along an unused axis, all threads run the block if each has its own copy. If they share one, only thread 0 does.
    """
    driving, used = driving_loops(site), loops_used(site)
    conditions = {}
    for axis in [x for x in kernel.launch if x not in kernel.lanes] if kernel.is_warp_wide(site) else kernel.launch:
        loop = driving.get(axis)
        if loop is not None and (loop.var in used or axis in owners):
            conditions[axis] = index.less(GPU_VARS[axis], loop.stop)
        elif axis not in owners:
            conditions[axis] = index.less(GPU_VARS[axis], 1)
    return conditions


def without_borrowed_guards(site: Site, owners: Collection[str]) -> Site:
    """Drops the tail guards of enclosing bound loops whose iterations all share the block's work."""
    driving, used = driving_loops(site), loops_used(site)
    ignored = {
        loop.var
        for loop in bound_loops(site.loops)
        if loop.var not in used and (loop.kind not in owners or driving[loop.kind] is not loop)
    }
    idle = tuple(split for split in site.block.idle if ignored.isdisjoint(split.free))
    return site if idle == site.block.idle else replace(site, block=replace(site.block, idle=idle))


def thread_space(
    site: Site, depth: int, fixed: Collection[str], owners: Collection[str], kernel: KernelPlan, finished: bool
) -> Space:
    """The block's iterations for fixed values of the GPU axes `fixed` and of the unbound loops in the first `depth`.

    `owners` are the GPU axes along which the block's buffer has separate copies. With `finished`, the space describes
    the final result, which every thread holds after a cross-thread reduction.
    """
    site = without_borrowed_guards(site, owners)
    driving, used = driving_loops(site), loops_used(site)
    spread = reducing_axes(site) if finished else []
    pinned = {loop.var: GPU_VARS[axis] for axis, loop in driving.items() if axis in fixed and axis not in spread}
    free = [
        loop
        for position, loop in enumerate(site.loops)
        if (loop.var in used and loop.var not in pinned if loop.kind in GPU_VARS else position >= depth)
    ]
    outer = kernel.tree.ranges()
    for axis in fixed:
        outer = outer.within(GPU_VARS[axis], kernel.launch[axis])
    rename = Space(site.block, {loop.var: loop.stop for loop in site.loops[:depth]}, outer).renamed(pinned)
    for loop in site.loops[:depth]:
        if loop.kind not in GPU_VARS:
            outer = outer.within(loop.var, rename.free[loop.var])
    running = thread_conditions(site, owners, kernel)
    conditions = [
        x for axis, x in running.items() if axis in fixed and axis not in spread and not _is_always_true(x, kernel)
    ]
    conditions += [index.less(GPU_VARS[axis], 1) for axis in spread if axis in fixed and axis not in owners]
    return Space.of(site.block, free, outer, conditions).renamed(pinned)


def _is_always_true(condition: Expr, kernel: KernelPlan) -> bool:
    return any(condition is index.less(GPU_VARS[axis], extent) for axis, extent in kernel.launch.items())


def grid_axes(kernel: KernelPlan) -> tuple[str, ...]:
    return tuple(axis for axis in kernel.launch if axis in BLOCK_AXES)
