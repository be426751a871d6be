"""GPU bindings that come after a tile's `compute_at` but determine its size, so are applied on a replay."""

from __future__ import annotations

from dataclasses import dataclass

from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.stmt import THREAD_AXES
from cinnpy.ir.planning import gpu


@dataclass(frozen=True)
class DeferredGpuBindings:
    """Loops that a later step binds to threads, and blocks that a later step puts in shared memory."""

    threads: frozenset[Var] = frozenset()
    shared: frozenset[str] = frozenset()

    def including(self, tree: Tree) -> DeferredGpuBindings:
        """Adds each shared tile of `tree` that is still private to an iteration of a thread loop."""
        threads, shared = set(self.threads), set(self.shared)
        for buffer, storage in tree.module.storage.items():
            for site in tree.writers(buffer) if storage.memory == "shared" else ():
                used = gpu.loops_used(site)
                if own := {x.var for x in tree.scope(buffer) if x.kind in THREAD_AXES and x.var in used}:
                    threads |= own
                    shared.add(site.name)
        return DeferredGpuBindings(frozenset(threads), frozenset(shared))
