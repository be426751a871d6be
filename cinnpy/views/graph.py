"""The tensors of a scheduled module, grouped by the kernel that computes them."""

from __future__ import annotations

from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.expr import Buffer
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.printing.diagram import Cluster, Diagram, Node


def graph_of(module: Module) -> Diagram:
    plan = StoragePlan(module)
    tree = plan.tree
    steps: dict[str, list[Node]] = {}
    edges = [(first, second, "control") for first, second in module.orderings]
    edges += [(old, new, "storage") for old, new in module.shares]
    for site in sorted(tree.all_sites(), key=plan.step):
        for buffer in site.block.buffers:
            edges += [(read, buffer, kind) for read in site.block.reads if (kind := _kind(tree, site, read, buffer))]
            if site is tree.writers(buffer)[-1]:
                role = "output" if buffer in tree.module.signature.outputs else "temporary"
                steps.setdefault(_title(plan, site), []).append(Node(buffer, role, _note(plan, buffer)))
    inputs = {source: None for source, _, kind in edges if kind == "data" and not tree.writers(source)}
    clusters = [Cluster("", [Node(buffer, "input")]) for buffer in inputs]
    clusters += [Cluster(title, nodes) for title, nodes in steps.items()]
    drawn = {node.buffer for cluster in clusters for node in cluster.nodes}
    kinds = {(source, target): kind for source, target, kind in edges if source in drawn and target in drawn}
    return Diagram(clusters, [(*pair, kind) for pair, kind in kinds.items()])


def _kind(tree: Tree, reader: Site, read: Buffer, written: Buffer) -> str | None:
    """A read that comes before its write in the text is of an earlier iteration's value."""
    if tree.is_carried(read) and tree.position(tree.writers(read)[-1]) >= tree.position(reader):
        return "carried"
    return None if read is written else "data"


def _title(plan: StoragePlan, site: Site) -> str:
    if not plan.module.target.is_gpu:
        return f"nest {plan.step(site)}"
    own = plan.kernel_of[site.name]
    if own.host_loop is None:
        return f"kernel {plan.kernels.index(own)}"
    first, *others = [k for k, kernel in enumerate(plan.kernels) if kernel.host_loop is own.host_loop]
    kernels = f"kernels {first} to {others[-1]}" if others else f"kernel {first}"
    return f"{kernels}, for each {identifier(own.host_loop.var.name)}"


def _note(plan: StoragePlan, buffer: Buffer) -> str:
    memory, placement = plan.memory(buffer), plan.placements.get(buffer)
    notes = [memory] * (memory != "global")
    return ", ".join([*notes, f"folded to {placement.ring[1]}"] if placement and placement.ring else notes)
