"""The performance checks that `explain` runs for the GPU, from the addresses that the first warp accesses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import Var
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.nodes.stmt import BLOCK_AXES, GPU_VARS, THREAD_AXES, For
from cinnpy.ir.planning import gpu
from cinnpy.views import remedies
from cinnpy.views.carried import dependence_on
from cinnpy.views.survey import Access, Finding, Survey, finding, handle, in_order_loops, quoted, tried

_WARP, _BANKS, _WORD_BYTES, _SECTOR_BYTES, _VECTOR_BYTES = 32, 32, 4, 32, 16
_MIN_MULTI_BLOCK_WORK = 1 << 20
_MIN_CONFLICT_WAYS = 4
# One access can cost as much as tens of operations, so a block with few operations may still dominate the time.
_MIN_SHARE = 0.01


def unbound(survey: Survey, site: Site) -> Iterator[Finding]:
    kernel = survey.plan.kernel_of[site.name]
    kernel_sites = [x for x in kernel.sites if x in survey.work]
    work = sum(survey.work[x] for x in kernel_sites)
    if site is not max(kernel_sites, key=survey.work.__getitem__) or not survey.matters(work):
        return
    spatial = [x for x in site.loops_feeding("spatial") if x.kind == "serial" and survey.extent(x) > 1]
    carrying = [x for x in spatial if dependence_on(survey.tree, x)]
    spatial = [x for x in spatial if x not in carrying]
    reducing = [x for x in site.loops_feeding("reduce") if x.kind == "serial"]
    # GPU blocks can wait for each other only at the steps of the outermost loop.
    for_grid = [x for x in spatial if not dependence_on(survey.tree, x, min(site.loops.index(x), 1))]
    free = spatial or reducing
    has_threads, has_blocks = (any(x in kernel.launch for x in axes) for axes in (THREAD_AXES, BLOCK_AXES))
    problem = f"{'Each GPU block' if has_blocks else 'The whole kernel'} has only one thread."
    if not free and not has_threads:
        for loop in carrying[:1]:
            fixes = (tried(survey, remedies.gpu_wavefront, site.name, site.loops.index(loop), x) for x in (1, 2, 3))
            if fix := next(filter(None, fixes), []):
                yield finding("single-threaded", site, loop, problem, *fix)
    elif not has_threads and free[0] in in_order_loops(site):
        split = f"threads, run = s.split({handle(site, free[0])}, [256, -1])  # each takes a run of terms, in order"
        yield finding("single-threaded", site, free[0], problem, split, 's.bind(threads, "threadIdx.x")')
    elif not has_threads:
        loop = free[-1]
        fix = [f"outer, inner = s.split({handle(site, loop)}, [-1, 256])", 's.bind(inner, "threadIdx.x")']
        if loop in for_grid and not has_blocks:
            fix.append('s.bind(outer, "blockIdx.x")')
        yield finding("single-threaded", site, loop, problem, *fix)
    elif (free := for_grid if spatial else reducing) and not has_blocks and work >= _MIN_MULTI_BLOCK_WORK:
        problem = "The kernel is one GPU block, so it runs on one multiprocessor and leaves the rest idle."
        step = f's.bind({handle(site, free[0])}, "blockIdx.x")'
        fix = [step if spatial else f"# Split {identifier(free[0].var.name)}, rfactor its outer part, and bind that."]
        yield finding("one GPU block", site, free[0], problem, *fix)


def synchronous(survey: Survey, site: Site) -> Iterator[Finding]:
    """The hardware copies no fewer than 4 aligned bytes asynchronously."""
    if not survey.module.storage_of(site.block.buffer).stages:
        return
    vector, size = site.loops[-1], site.block.buffer.dtype.itemsize
    steps = [survey.stride(x, loop) * size for x in survey.accesses(site) for loop in site.loops if loop is not vector]
    rows = [survey.estimates.extent(x.stored.shape[-1]) * size for x in survey.accesses(site) if x.stored.shape]
    is_vector = vector.kind == "vectorize" and all(survey.stride(x, vector) == 1 for x in survey.accesses(site))
    if size < _WORD_BYTES and not (is_vector and all(x % _WORD_BYTES == 0 for x in (*steps, *rows))):
        problem = "Its copies are not of 4 or more aligned bytes, so the pipeline waits for each."
        fix = "# Vectorize it along rows that are a multiple of 16 bytes, or else use double_buffer."
        yield finding("synchronous copy", site, vector, problem, fix)


def _warp_addresses(survey: Survey, site: Site, access: Access) -> tuple[list[range], For | None]:
    """The byte range that each thread of a warp accesses, and the bound loop that varies between adjacent threads."""
    launch, driving = survey.plan.kernel_of[site.name].launch, gpu.driving_loops(site)
    extents = {axis: max(survey.estimates.extent(launch[axis]), 1) for axis in THREAD_AXES if axis in launch}
    size, lanes = access.stored.dtype.itemsize, 1
    for loop in site.loops:
        if loop.kind == "vectorize" and survey.stride(access, loop) == 1:
            lanes = min(survey.extent(loop), _VECTOR_BYTES // size)
    spans = []
    for thread in range(_WARP):
        at: dict[Var, int] = {}
        is_idle = False
        for axis, extent in extents.items():
            thread, at[GPU_VARS[axis]] = divmod(thread, extent)
            at |= {loop.var: at[GPU_VARS[axis]] for loop in site.loops if loop.kind == axis}
            is_idle |= axis in driving and at[GPU_VARS[axis]] >= survey.extent(driving[axis])
        if not thread and not is_idle:
            start = survey.position(access, at) * size
            spans.append(range(start, start + lanes * size))
    return spans, next((driving[axis] for axis, n in extents.items() if n > 1 and axis in driving), None)


def _accesses(survey: Survey, site: Site, memory: str) -> list[Access]:
    """The significant accesses to `memory`: at most one read and one write per tensor.

    A reduction's stores count once per result, not once per iteration.
    """
    found = {(x.tensor, x.writes): x for x in survey.accesses(site) if x.stored.memory == memory}.values()
    runs = survey.runs[site]
    stores = min(runs, survey.estimates.elements(site.block.buffer)) if site.block.is_reduction else runs
    return [x for x in found if survey.matters(4 * (stores if x.writes else runs), _MIN_SHARE)]


def uncoalesced(survey: Survey, site: Site) -> Iterator[Finding]:
    for access in _accesses(survey, site, "global"):
        spans, loop = _warp_addresses(survey, site, access)
        wanted = {byte for span in spans for byte in span}
        sectors = len({byte // _SECTOR_BYTES for byte in wanted})
        if loop is None or sectors <= 8 or 4 * len(wanted) >= sectors * _SECTOR_BYTES:
            continue
        along = next((x for x in reversed(site.loops) if x is not loop and survey.stride(access, x) == 1), None)
        if along is not None and (along in in_order_loops(site) or dependence_on(survey.tree, along, len(site.loops))):
            along = None
        others = [x for x in survey.accesses(site) if x.stored.memory == "global"]
        name = identifier(access.tensor.name)
        if along is not None and all(survey.stride(x, along) <= 1 for x in others):
            fix = [f'# Bind {identifier(along.var.name)} to "threadIdx.x" instead: {name} is contiguous along it.']
        else:
            step = "cache_write({}, " if access.writes else "cache_read({}, {}, "
            fix = [
                f'tile = s.{step.format(quoted(site.name), quoted(access.tensor.name))}"shared")',
                f"# Then place the copy at a block's loop, and bind threads along the last axis of {name} in it.",
            ]
        problem = (
            f"A warp {access.phrase} in {sectors} separate pieces of {_SECTOR_BYTES} bytes, and needs only "
            f"{len(wanted) / (sectors * _SECTOR_BYTES):.0%} of what is moved."
        )
        yield finding("uncoalesced access", site, loop, problem, *fix)


def bank_conflicts(survey: Survey, site: Site) -> Iterator[Finding]:
    for access in _accesses(survey, site, "shared"):
        spans, loop = _warp_addresses(survey, site, access)
        if loop is None or not spans:
            continue
        together = _BANKS * _WORD_BYTES // max(len(spans[0]), _WORD_BYTES)  # threads per transaction
        words = {byte // _WORD_BYTES for span in spans[:together] for byte in span}
        ways = max(Counter(word % _BANKS for word in words).values())
        if ways < _MIN_CONFLICT_WAYS or not survey.matters(ways * survey.runs[site]):
            continue
        writer, size = survey.tree.writers(access.tensor)[0].name, access.stored.dtype.itemsize
        layout = survey.module.storage_of(access.tensor).layout
        rank = len(layout.indices if layout else access.tensor.shape)
        row, padding = _BANKS * _WORD_BYTES // size, max(len(spans[0]), _WORD_BYTES) // size
        fix = f"s.storage_align({quoted(writer)}, {rank - 2}, {row}, {padding})"
        if rank < 2:
            fix = "# Split the loop so that neighbouring threads take neighbouring elements."
        problem = f"A warp {access.phrase} at {ways} addresses in one bank of shared memory, which take {ways} turns."
        yield finding("bank conflict", site, loop, problem, fix)
