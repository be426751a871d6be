"""What `explain` says of loops that carry state: the dependences, the folded buffers and the loops on the host."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cinnpy.ir.analysis.dependences import Breach, Order, breach
from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.expr import Buffer
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.nodes.stmt import For
from cinnpy.ir.planning.storage import StoragePlan


def dependence_on(tree: Tree, loop: For, depth: int | None = None) -> Breach | None:
    """A read that keeps the iterations of `loop` from running at once: where it is, or after a move to `depth`."""
    sites = tree.sites_under(tree.paths[loop.var])
    for writer in [site for site in sites if tree.is_carried(site.block.buffer)]:
        for reader in [site for site in tree.consumers(writer) if site in sites]:
            order = Order.of(tree, writer, reader)
            loops = list(order.loops)
            if depth is not None:
                loops.insert(depth, loops.pop(loops.index(loop)))
            moved = replace(order, loops=tuple(loops), concurrent=order.concurrent | {loop})
            if found := breach(tree, writer, reader, moved):
                return found
    return None


def facts(plan: StoragePlan) -> Iterator[str]:
    tree = plan.tree
    for loop in dict.fromkeys(loop for site in tree.all_sites() for loop in site.loops):
        name = identifier(loop.var.name)
        if loop.kind in ("serial", "unroll") and (found := dependence_on(tree, loop)):
            verbs = ("carries", "needs") if found.is_certain else ("may carry", "may need")
            yield f"Loop {name} {verbs[0]} a dependence: {found.reader} {verbs[1]} {found.read}."
        for site in tree.sites_under(tree.paths[loop.var]):
            if site.block.stores_each_step and loop in site.loops_feeding("ordered"):
                yield f"Loop {name} carries the running result of the scan {identifier(site.name)}."
        if count := sum(kernel.host_loop is loop for kernel in plan.kernels):
            yield f"The host runs loop {name}, and launches {_counted(count, 'kernel')} in each step."
    for site in tree.all_sites():
        for buffer in [x for x in site.block.buffers if tree.is_carried(x)]:
            yield _storage(plan, buffer)


def _storage(plan: StoragePlan, buffer: Buffer) -> str:
    name, placement = identifier(buffer.name), plan.placements.get(buffer)
    if placement is None or plan.tree.is_output(buffer):
        return f"{name} is stored whole, as {'an' if placement is None else 'it is computed with an'} output."
    stored = f"{buffer.dtype}[{', '.join(map(repr, placement.buffer.shape))}]"
    scope = plan.scope(buffer)
    stored += f" for each iteration of {identifier(scope[-1].var.name)}" if scope else ""
    if placement.ring is None:
        return f"{name} is not folded: it is stored as {stored}."
    axis, steps = placement.ring
    return f"{name} is folded to {_counted(steps, 'step')} of its axis {axis}: it is stored as {stored}."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
