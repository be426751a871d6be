"""The checks that `explain` makes of a CPU schedule's loops. A check yields a finding for each fix worth trying."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import takewhile

from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Var
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.stmt import For
from cinnpy.schedule.handles import Loop
from cinnpy.views import edits, remedies
from cinnpy.views.carried import dependence_on
from cinnpy.views.survey import Access, Finding, Survey, finding, handle, in_order_loops, quoted, tried

_LINE_BYTES = 64
_MAX_SHUFFLE_STRIDE = 4  # the largest stride that is compiled to whole-vector loads and shuffles
_CACHED_BYTES = 32 << 10
_MIN_PARALLEL_WORK = 1 << 22
_MIN_FORK_WORK = 1 << 16  # for each start of a parallel loop
_MIN_LANES, _LANES = 4, 16


def _varying_loops(survey: Survey, site: Site) -> list[For]:
    """The loops with more than one iteration that the block's bindings depend on."""
    used = frozenset[Var]().union(*[x.free for x in site.block.bindings])
    return [loop for loop in site.loops if loop.var in used and survey.extent(loop) > 1]


def _best_innermost(survey: Survey, site: Site) -> For | None:
    """The best loop to put innermost: the one with the fewest strided accesses. A spatial loop wins a tie."""
    accesses, reducing = survey.accesses(site), site.loops_feeding("reduce", "ordered")
    own, ordered = site.loops[survey.tree.own_depth(site) :], in_order_loops(site)
    loops = [
        x for x in _varying_loops(survey, site) if x in own and x not in ordered and survey.extent(x) >= _MIN_LANES
    ]
    # An inner loop's bound uses the others.
    loops = [x for x in loops if not any(x.var in inner.stop.free for inner in own)]
    loops = [x for x in loops if x.kind != "parallel" and not dependence_on(survey.tree, x, len(site.loops))]

    def badness(loop: For) -> tuple[int, bool]:
        return sum(survey.stride(access, loop) > _MAX_SHUFFLE_STRIDE for access in accesses), loop in reducing

    return min(reversed(loops), key=badness, default=None)


def _to_innermost(site: Site, loop: For) -> list[str]:
    first = site.loops.index(loop)
    order = ", ".join(f"loops[{k}]" for k in [*range(first + 1, len(site.loops)), first])
    return [f"loops = s.get_loops({quoted(site.name)})", f"s.reorder([{order}])"] if loop is not site.loops[-1] else []


def strided(survey: Survey, site: Site) -> Iterator[Finding]:
    moving = _varying_loops(survey, site)
    if not moving or not survey.matters(survey.work[site]):
        return
    vector = next((loop for loop in moving if loop.kind == "vectorize"), None)
    loop = vector or moving[-1]
    is_tile = vector is not None and any(x.kind == "unroll" for x in moving)
    accesses = [x for x in survey.accesses(site) if survey.stride(x, loop) > _MAX_SHUFFLE_STRIDE]
    for access in {(x.tensor, x.writes): x for x in accesses}.values():
        stride, name = survey.stride(access, loop), identifier(loop.var.name)
        if access.writes and site.block.is_reduction and vector is not None:
            continue  # the sums stay in registers, and are stored once
        if is_tile and not access.writes and any(x.kind == "unroll" and survey.stride(access, x) == 1 for x in moving):
            continue  # read by rows and transposed in registers
        if vector is not None:
            kind = f"strided vector {'store' if access.writes else 'load'}"
            problem = f"It {access.phrase} with lanes {stride} elements apart, so one lane at a time."
        elif stride * access.stored.dtype.itemsize >= _LINE_BYTES and _exceeds_cache(survey, access, loop):
            kind = "strided access"
            problem = f"It {access.phrase} {stride} elements apart in {name}, so each iteration needs a new cache line."
        else:
            continue
        yield from (finding(kind, site, loop, problem, fix) for fix in _stride_fixes(survey, site, access, loop))


def _exceeds_cache(survey: Survey, access: Access, loop: For) -> bool:
    size = survey.estimates.elements(access.stored) * access.stored.dtype.itemsize
    return size > _CACHED_BYTES and survey.extent(loop) > 32


def _stride_fixes(survey: Survey, site: Site, access: Access, loop: For) -> Iterator[str]:
    s, best = survey.schedule, _best_innermost(survey, site)
    if best is not None and loop.kind != "vectorize":
        yield "\n".join(_to_innermost(site, best))
    elif best is not None:
        yield edits.edited(s, edits.unmarked(s, loop), lambda new: _vectorize(Survey(new, survey.estimates), site.name))
    is_reused = survey.runs[site] > 4 * survey.estimates.elements(access.tensor)
    if is_reused and not access.writes and len(access.tensor.shape) == 2:
        copy = f'copy = s.cache_read({quoted(site.name)}, {quoted(access.tensor.name)}, "global")'
        yield f"{copy}\ns.transform_layout(copy, lambda a, b: (b, a))"
    yield ""


def _vectorize(survey: Survey, name: str) -> None:
    """Vectorizes the block's best loop, in the survey's own schedule."""
    s, site = survey.schedule, survey.tree.sites[name]
    best = _best_innermost(survey, site)
    if best is None:
        raise ScheduleError("No loop can be vectorized.")
    loop = Loop(best.var)
    if best is not site.loops[-1]:
        s.reorder([*s.get_loops(name)[site.loops.index(best) + 1 :], loop])
    if best in site.loops_feeding("reduce"):  # each lane needs a partial result
        partial = s.rfactor(s.split(loop, [-1, _LANES])[1], len(site.block.buffer.shape))
        s.vectorize(s.get_loops(partial)[-1])
    else:
        s.vectorize(loop, _LANES)


def unvectorized(survey: Survey, site: Site) -> Iterator[Finding]:
    if site.block.updates_in_place or any(loop.kind == "vectorize" for loop in site.loops):
        return
    best = _best_innermost(survey, site) if survey.matters(survey.work[site], share=0.1) else None
    if best is None or any(x.has_load for load in loads(site.block.values) for x in load.indices):
        return
    fix = tried(survey, lambda s: _vectorize(Survey(s, survey.estimates), site.name))
    problem = f"It does about {survey.work[site]:.2g} operations one element at a time: only a step vectorizes a loop."
    yield finding("not vectorized", site, best, problem, *fix)


def single_threaded(survey: Survey, site: Site) -> Iterator[Finding]:
    serial_sites = [x for x in survey.work if x.nest is site.nest and not _is_parallel(survey, x)]
    work, threads = sum(survey.work[x] for x in serial_sites), get_num_threads()
    if threads < 2 or work < _MIN_PARALLEL_WORK or not survey.matters(work, share=0.1):
        return
    if site is not max(serial_sites, key=survey.work.__getitem__) or site.block.updates_in_place:
        return
    bound, outer = site.loops_feeding("reduce"), list(takewhile(lambda x: x.kind != "vectorize", site.loops))
    in_order = [x for other_site in serial_sites for x in other_site.loops_feeding("ordered")]
    in_order += [x for other_site in serial_sites if other_site is not site for x in other_site.loops_feeding("reduce")]
    moving = [x for x in _varying_loops(survey, site) if x.kind == "serial" and x in outer and x not in in_order]
    problem = f"Its nest does about {work:.2g} operations on one thread of the {threads} that there are."
    for loop, fix in _threading_fixes(survey, site, sorted(moving, key=bound.__contains__), threads):
        yield finding("single-threaded", site, loop, problem, *fix)


def _threading_fixes(survey: Survey, site: Site, loops: list[For], threads: int) -> Iterator[tuple[For, list[str]]]:
    """Ways to use threads, best first. One that is not legal has no steps."""
    carrying = [x for x in site.loops if x.kind == "serial" and dependence_on(survey.tree, x)]
    for loop in [x for x in loops if x not in carrying]:
        depth = site.loops.index(loop)
        # Inside a loop that carries a dependence, the threads would have to meet at each of its steps.
        forks = math.prod(map(survey.extent, site.loops[:depth])) if set(carrying) & set(site.loops[:depth]) else 1
        if forks > 1 and loop not in site.loops_feeding("reduce"):
            yield loop, tried(survey, remedies.strips, site.name, depth, 4 * threads)
        if survey.work[site] < _MIN_FORK_WORK * forks:
            continue
        if loop in site.loops_feeding("reduce"):
            split = f"pieces, piece = s.split({handle(site, loop)}, [{4 * threads}, -1])  # each needs a partial result"
            yield loop, [split, f"s.parallel(s.get_loops(s.rfactor(pieces))[{depth}])"]
        else:
            yield loop, [f"s.parallel({handle(site, loop)})"]
    for loop in site.loops_feeding("ordered")[:1]:
        yield loop, tried(survey, remedies.chunked_scan, site.name, site.loops.index(loop))
    for loop in carrying[:1]:
        for factor in remedies.SKEWS:
            yield loop, tried(survey, remedies.wavefront_of_tiles, site.name, site.loops.index(loop), factor)


def _is_parallel(survey: Survey, site: Site) -> bool:
    return any(loop.kind == "parallel" and survey.extent(loop) > 1 for loop in site.loops)
