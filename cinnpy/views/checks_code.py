"""The checks that `explain` makes of a block's compiled hot loop, and of its predicted traffic."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from cinnpy.cost import caches
from cinnpy.cost.machine_code import CompiledLoop
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import IndexOp, NonNegative, Var
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.expr.walk import postorder
from cinnpy.ir.nodes.stmt import For, If, Stmt, all_exprs, walk
from cinnpy.schedule import Schedule
from cinnpy.views import edits
from cinnpy.views.prediction import Prediction
from cinnpy.views.survey import Finding, finding, handle, quoted, tried

_NOTABLE = 0.1  # of a loop's instructions
_LEVELS = ("first", "second", "last")


def _findings(
    kind: str, site: Site, hot: CompiledLoop | None, problem: str, *fixes: Iterable[str]
) -> Iterator[Finding]:
    """The last has no fix, and stands for a new schedule of the block."""
    loop = next((x for x in site.loops if hot and hot.source and x.var is hot.source.var), site.loops[-1])
    return (finding(kind, site, loop, problem, fix) for fix in itertools.chain(*fixes, [""]))


def _marked(site: Site, *kinds: str) -> list[For]:
    return [loop for loop in site.loops if loop.kind in kinds]


def spills(predicted: Prediction, site: Site) -> Iterator[Finding]:
    s, hot = predicted.survey.schedule, predicted.costs[site].loop
    if hot and hot.counts["spill"] > _NOTABLE * hot.counts["all"]:
        problem = (
            f"{hot.counts['spill']:.0f} of the {hot.counts['all']:.0f} instructions of its hot loop move values to and "
            f"from the stack, as they do not fit in {predicted.processor.registers} vector registers."
        )
        smaller = [edits.resized(s, x, lambda n: (n // 2, n // 4)) for x in _marked(site, "unroll", "vectorize")]
        yield from _findings("spills", site, hot, problem, *smaller)


def lane_by_lane(predicted: Prediction, site: Site) -> Iterator[Finding]:
    s, hot = predicted.survey.schedule, predicted.costs[site].loop
    if hot and hot.counts["lane move"] > _NOTABLE * hot.counts["all"] and (vectors := _marked(site, "vectorize")):
        problem = (
            f"{hot.counts['lane move']:.0f} of the {hot.counts['all']:.0f} instructions of its hot loop put single "
            "lanes into a vector, or take them out."
        )
        whole = edits.resized(s, vectors[0], lambda n: [1 << (n - 1).bit_length()])
        yield from _findings("vector built lane by lane", site, hot, problem, whole)


def _in_each_step(hot: CompiledLoop | None) -> tuple[list[Stmt], set[Var]]:
    """The statements of an innermost loop, and the variables that change in it."""
    if hot is None or hot.source is None or not hot.is_innermost:
        return [], set()
    stmts = list(walk((hot.source,)))
    return stmts[1:], {x.var for x in stmts if isinstance(x, For) and x.kind != "vectorize"}


def divisions(predicted: Prediction, site: Site) -> Iterator[Finding]:
    s, hot = predicted.survey.schedule, predicted.costs[site].loop
    stmts, moving = _in_each_step(hot)
    nodes = postorder(x for stmt in stmts for x in stmt.exprs)
    found = [x for x in nodes if isinstance(x, IndexOp) and x.name not in ("mul", "min", "max") and x.free & moving]
    if hot and found and hot.counts["scalar"] + hot.counts["vector"] + hot.counts["division"] > hot.counts["all"] / 2:
        problem = (
            f"Each step of its hot loop divides to find an index, as in {found[0]}. A fused loop often causes that."
        )
        unfused = edits.without(s, lambda step: step.name == "fuse" and step.arguments["loops"][0].block == site.name)
        yield from _findings("division", site, hot, problem, [edits.edited(s, unfused)] if unfused else [])


def branches(predicted: Prediction, site: Site) -> Iterator[Finding]:
    """It reads the program after the passes, which take most guards out of the inner loops."""
    survey, hot = predicted.survey, predicted.costs[site].loop
    stmts, moving = _in_each_step(hot)
    tests = [x for x in postorder(all_exprs(stmts)) if isinstance(x, NonNegative) and not x.has_load]
    is_sum = hot is not None and hot.counts["multiply-add"] > 0 and site.block.is_reduction
    has_branch = hot is not None and hot.counts["branch"] > 1.5 and any(isinstance(x, If) for x in stmts)
    if not (any(x.free & moving for x in tests) or (is_sum and has_branch)):
        return
    kind = "branch in a multiply-add loop" if is_sum else "guard in the innermost loop"
    problem = "Every step of its hot loop tests its indices, in a way that no loop bounds can replace."
    periods = [x.operands[1] for x in postorder(tests) if isinstance(x, IndexOp) and x.name in ("mod", "rem")]
    unrolled = [f"s.unroll({handle(site, site.loops[-1])}, {x})" for x in periods[:1] if not x.free]
    sizes = [survey.estimates.extent(axis.extent) for axis in site.block.axes]

    def dividing(n: int) -> list[int]:
        return [next(x for x in range(n, 0, -1) if size % x == 0) for size in sizes if n and size % n][:2]

    exact = [edits.resized(survey.schedule, x, dividing) for x in _marked(site, "unroll", "vectorize")]
    yield from _findings(kind, site, hot, problem, unrolled, *exact)


def accumulators(predicted: Prediction, site: Site) -> Iterator[Finding]:
    s, hot = predicted.survey.schedule, predicted.costs[site].loop
    if not (hot and site.block.is_reduction and _marked(site, "vectorize")):
        return
    counts, sums = hot.counts, hot.counts["multiply-add"] or hot.counts["float"]
    if hot.waiting > 1.3 * hot.throughput:
        problem = (
            f"A step of its hot loop could issue in {hot.throughput:.1f} cycles, but waits {hot.waiting:.0f} for the "
            f"step before. With {sums:.0f} independent update{'s' * (round(sums) != 1)}, most of the core is idle."
        )
    elif counts["multiply-add"] and counts["load"] + counts["store"] > 1.2 * sums and not counts["spill"]:
        moves = (counts["load"] + counts["store"]) / sums
        problem = (
            f"Its hot loop loads or stores {moves:.1f} values for each multiply-add, so the registers save little."
        )
    else:
        return
    larger = [edits.resized(s, x, lambda n: (4 * n, 2 * n)) for x in _marked(site, "vectorize", "unroll")[::-1]]
    yield from _findings("too few accumulators", site, hot, problem, *larger)


def overflow(predicted: Prediction, site: Site) -> Iterator[Finding]:
    survey, cost = predicted.survey, predicted.costs[site]
    if cost.memory < cost.core / 2:
        return
    for each in survey.accesses(site) if cost.memory > 2 * cost.compulsory else ():
        step, size = cost.loop and cost.loop.source, predicted.bytes(each.stored)
        stride = survey.stride(each, step) * each.stored.dtype.itemsize if step else 0
        is_reused = survey.runs[site] > 4 * survey.estimates.elements(each.tensor) and not each.writes
        if is_reused and stride > 4 * caches.LINE and size > predicted.processor.caches[0]:
            problem = (
                f"Each step of its hot loop {each.phrase} {stride} bytes further on, and the same elements are read "
                "again later. Copied into a panel first, they would be adjacent and stay in the cache."
            )
            yield from _findings(
                "unpacked operand", site, cost.loop, problem, _packings(predicted, site, each.tensor.name)
            )
            return
    size = (
        predicted.bytes(survey.plan.placements[site.block.buffer].buffer) if survey.tree.scope(site.block.buffer) else 0
    )
    if cost.memory > 2 * cost.compulsory or size > predicted.processor.caches[1]:
        level = min(max(caches.level_of(size, predicted.processor), 1), 3)
        problem = (
            f"Its tile of {size >> 10} KiB overflows the {_LEVELS[level - 1]} cache level before it is read."
            if size > predicted.processor.caches[1]
            else "What it touches between two uses of a line overflows a cache level, so lines are fetched again, "
            f"which takes {cost.memory / cost.compulsory:.1f} times as long as fetching each once."
        )
        readers = survey.tree.consumers(site) if size else []
        tiles = [x for each in (site, *readers) for x in each.loops if x.kind == "serial"]
        smaller = [
            edits.resized(survey.schedule, x, lambda n: (n // 4, n // 16, n // 64)) for x in dict.fromkeys(tiles)
        ]
        yield from _findings("cache overflow", site, None, problem, *smaller)


def _packings(predicted: Prediction, site: Site, tensor: str) -> Iterator[str]:
    vectors = [predicted.survey.extent(x) for x in _marked(site, "vectorize")]

    def pack(s: Schedule, width: int) -> None:
        copy = s.cache_read(site.name, tensor, "global")
        s.transform_layout(copy, lambda *at: (at[-1] // width, *at[:-1], at[-1] % width))
        s.vectorize(s.get_loops(copy)[-1], width)

    return ("\n".join(tried(predicted.survey, pack, width)) for width in vectors)


def unfused(predicted: Prediction, site: Site) -> Iterator[Finding]:
    survey, tree, buffer = predicted.survey, predicted.survey.tree, site.block.buffer
    readers, size = tree.consumers(site), predicted.bytes(buffer)
    if not readers or tree.scope(buffer) or tree.is_output(buffer) or tree.is_carried(buffer):
        return
    if size > predicted.processor.caches[1] and predicted.costs[site].memory > predicted.costs[site].core / 2:
        name = identifier(site.name)
        problem = f"All {size >> 10} KiB of {name} are written before any is read, so they leave the cache in between."
        loops = [x for x in readers[0].loops[:-1] if x.kind != "vectorize" and survey.extent(x) > 1][:2]

        def fuse(s: Schedule, depth: int) -> None:
            s.compute_at(site.name, s.get_loops(readers[0].name)[depth])
            for loop in _marked(site, "vectorize"):
                s.vectorize(s.get_loops(site.name)[-1], survey.extent(loop))

        placed = ("\n".join(tried(survey, fuse, readers[0].loops.index(x))) for x in loops)
        yield from _findings(
            "unfused producer", site, None, problem, [f"s.compute_inline({quoted(site.name)})"], placed
        )


CHECKS = [spills, lane_by_lane, divisions, branches, accumulators, overflow, unfused]
