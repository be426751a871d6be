"""The tensors of a scheduled module, grouped by the kernel that computes them."""

from __future__ import annotations

from cinnpy.ir.nodes.module import Module
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.printing.diagram import Cluster, Diagram, Node


def graph_of(module: Module) -> Diagram:
    plan = StoragePlan(module)
    tree, word = plan.tree, "kernel" if module.target.is_gpu else "nest"
    steps: dict[int, list[Node]] = {}
    edges = [(first, second, "control") for first, second in module.orderings]
    edges += [(old, new, "storage") for old, new in module.shares]
    for site in tree.all_sites():
        for buffer in site.block.buffers:
            edges += [(read, buffer, "data") for read in site.block.reads if read is not buffer]
            if site is tree.writers(buffer)[-1]:
                memory = plan.memory(buffer)
                role = "output" if buffer in tree.module.signature.outputs else "temporary"
                steps.setdefault(plan.step(site), []).append(Node(buffer, role, "" if memory == "global" else memory))
    inputs = {source: None for source, _, kind in edges if kind == "data" and not tree.writers(source)}
    clusters = [Cluster("", [Node(buffer, "input")]) for buffer in inputs]
    clusters += [Cluster(f"{word} {number}", nodes) for number, nodes in enumerate(steps.values())]
    drawn = {node.buffer for cluster in clusters for node in cluster.nodes}
    kinds = {(source, target): kind for source, target, kind in edges if source in drawn and target in drawn}
    return Diagram(clusters, [(*pair, kind) for pair, kind in kinds.items()])
