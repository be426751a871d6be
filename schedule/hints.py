"""Revalidates `store_at`, `prefetch` and `tensorize` annotations after every step."""

from __future__ import annotations

from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.planning.hints import UnmetHint
from cinnpy.ir.planning.prefetch import prefetches_of
from cinnpy.ir.planning.tensorizing import match_of
from cinnpy.ir.planning.window import window_of
from cinnpy.schedule.refusal import Refusal


def check_hints(tree: Tree) -> None:
    try:
        for buffer, storage in tree.module.storage.items():
            if storage.window is not None and tree.writers(buffer):
                step, loop = "store_at", storage.window
                window_of(tree, buffer, loop)
        for hint in tree.module.prefetches:
            step, loop = "prefetch", hint.loop
            prefetches_of(tree, hint)
        for each in tree.module.tensorized:
            step, loop = "tensorize", each.loop
            match_of(tree, each)
    except UnmetHint as unmet:
        cause = unmet.problem if loop in tree.paths else f"the loop {loop.name} would be gone"
        problem = f"the earlier {step} at {loop.name} would no longer hold: {cause}"
        raise Refusal(problem, f"Shape and place the loops first, and call {step} last.", unmet.culprit) from None
