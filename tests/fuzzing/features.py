"""What a case exercises, so that a report shows whether the rarer constructs and schedules really occur."""

import re

from cinnpy.ir.analysis.tree import Tree, sites_in
from cinnpy.ir.expr import SkewIndex
from cinnpy.ir.nodes.stmt import buffers_used, walk
from cinnpy.ir.planning.tensorizing import match_of

CONSTRUCTS = {
    "tuples": r"\) = cn\.compute",
    "commutative reducers": r"cn\.reducer.*True, name",
    "ordered reducers": r"cn\.reducer.*False, name",
    "scans": r"cn\.scan",
    "recurrences": r"cn\.recurrence",
    "reductions in recurrences": r"\(Y, .*\n.*reduce_axis",
    "iterates": r"cn\.iterate",
    "tuple states": r"\) = cn\.iterate",
    "cycles in steps": r"    .* = cn\.(iterate|recurrence)",
}


def drawn(program):
    return {name for name, pattern in CONSTRUCTS.items() if re.search(pattern, program.definitions)}


def reached(oracle, module, program):
    large = _of_large_tensors(module, program) if oracle.program.is_large else ()
    matches = [match_of(Tree(module), each) for each in module.tensorized]
    edges = [
        "instructions beside plain loops"
        if x.whole
        else "padded instructions"
        if x.term_guards or x.element_guards
        else "whole instructions"
        for x in matches
    ]
    return {*large, *edges, *_of_carried_state(oracle.module, Tree(module), program)}


def _of_large_tensors(module, program):
    """The paths that only large tensors take under the rules."""
    for site in sites_in(module.body):
        kinds = [loop.kind for loop in site.loops]
        reducing = [site.loops.index(loop) for loop in site.loops_feeding("reduce")]
        if module.storage_of(site.block.buffer).layout and "vectorize" in kinds:
            yield "packed operands"
        if len(reducing) > 1 and "vectorize" in kinds and reducing[-1] - reducing[0] >= len(reducing):
            yield "blocked reductions"
    if any(getattr(stmt, "kind", None) == "parallel" for nest in program.nests for stmt in walk(nest.body)):
        yield "threads"


def _of_carried_state(unscheduled, tree, program):
    for site in tree.all_sites():
        block, is_carried = site.block, tree.is_carried(site.block.buffer)
        is_concurrent = any(loop.kind not in ("serial", "unroll") for loop in site.loops)
        for skew in [x for x in block.splits if isinstance(x, SkewIndex) and is_carried]:
            slanted, outer = ([k for k, x in enumerate(site.loops) if x.var in y.free] for y in (skew.low, skew.high))
            if slanted and outer and slanted[0] < outer[-1] < slanted[-1]:
                yield "skewed tiles"
            elif slanted and outer and slanted[0] < outer[0] and is_concurrent:
                yield "wavefronts"
        found = {
            "concurrent cycles": is_carried and is_concurrent,
            "lagging stencils": is_carried and not unscheduled.storage_of(block.buffer).carried,
            "placed scatters": block.updates_in_place and len(tree.scope(block.buffer)) > is_carried,
            "factored scans": block.stores_each_step and site.name.endswith("_carry"),
            "factored ordered reducers": block.is_reduction and not block.reducer.commutes and "_rf" in site.name,
            "tiled triangles": _is_tiled_triangle(site),
        }
        yield from (name for name, holds in found.items() if holds)
    if any(buffer.folded for nest in program.nests for buffer in buffers_used(nest.body)):
        yield "folded storage"
    if any(nest.host_loop for nest in program.nests):
        yield "host loops"


def _is_tiled_triangle(site):
    """Whether a reduction loop is outside a loop that the reduction's extent depends on."""
    block, reducing = site.block, site.loops_feeding("reduce")
    inner = {x.var for x in site.loops[site.loops.index(reducing[0]) :] if x not in reducing} if reducing else set()
    return any(block.bind(axis.extent).free & inner for axis in block.axes_of("reduce"))
