"""The legality check, which runs at the end of every step.

Splitting, fusing and reordering loops preserve the set of iterations, and so which writes cover which reads. Coverage
is therefore proved only for the buffers of blocks that a step created or moved. Races and loop nesting are checked in
every nest that changed, and so are the dependences of carried buffers, unless the step keeps the order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinnpy.ir.analysis import coverage
from cinnpy.ir.analysis.accesses import copied
from cinnpy.ir.analysis.aliasing import clobbered_reader
from cinnpy.ir.analysis.coverage import Gap
from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Site, Tree, common_depth
from cinnpy.ir.expr import Buffer, Var, index
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, For
from cinnpy.schedule.ordering import check_order
from cinnpy.schedule.refusal import Refusal
from cinnpy.schedule.updates import check_updates

MAX_LANES = 256
MAX_UNROLLED = 1024  # copies of one block
MAX_UNROLLED_LANES = 16384


def check(tree: Tree, before: Tree, moved: Sequence[str], reorders: Var | bool = True) -> None:
    """`reorders` is whether the step may change the order of iterations, or the loop inside which alone it may."""
    try:
        changed = tree.changed
        for site in [x for x in changed if x.name not in before.sites or x.key != before.sites[x.name].key]:
            _check_races(site)
            _check_loop_nesting(site)
            _check_reduction_init(site)
        sites = [tree.sites[name] for name in moved]
        for buffer in dict.fromkeys(x for site in sites for x in (*site.block.reads, site.block.buffer)):
            _check_dataflow(tree, buffer, sites)
        affected = {x for x in changed if (x.is_under(reorders) if isinstance(reorders, Var) else reorders)}
        for site in filter(affected.__contains__, changed):
            check_order(tree, before, site, affected)
        if reorders is not False or moved:
            check_updates(tree, before)
        _check_group_constraints(tree)
        _check_early_fills(tree)
    except Refusal as refusal:
        refusal.tree = tree
        raise


def _check_loop_nesting(site: Site) -> None:
    vector: For | None = None
    for depth, loop in enumerate(site.loops):
        name = loop.var.name
        for inner in site.loops[depth:]:
            if inner.var in loop.stop.free:
                problem = f"the extent of {name} depends on {inner.var.name}, so it must stay inside that loop"
                raise Refusal(problem, f"Keep {inner.var.name} outside {name}.", loop.var)
        if vector is not None and loop.kind not in ("serial", "unroll"):
            problem = (
                f"{name} would be inside the vectorized loop {vector.var.name}, where loops are serial or unrolled"
            )
            raise Refusal(problem, "Fuse the two loops and vectorize the result, or unroll one of them.", loop.var)
        if loop.kind in ("vectorize", "unroll") and index.as_int(loop.stop) is None:
            problem = f"the extent of {name}, {loop.stop}, is not a constant"
            raise Refusal(problem, f"Split {name} by a constant first, and {loop.kind} the inner part.", loop.var)
        vector = loop if loop.kind == "vectorize" else vector
    lanes = (index.as_int(vector.stop) or 1) if vector else 1
    if vector and lanes > MAX_LANES:
        problem = f"a vector of {lanes} lanes is past the limit of {MAX_LANES}"
        raise Refusal(problem, f"Give a factor, as in vectorize({vector.var.name}, 16).", vector.var)
    unrolled = [loop for loop in site.loops if loop.kind == "unroll"]
    copies = math.prod(max(index.as_int(loop.stop) or 1, 1) for loop in unrolled)
    if copies > (limit := min(MAX_UNROLLED, MAX_UNROLLED_LANES // max(lanes, 1))):
        problem = f"{site.name} would be written out {copies} times, past the limit of {limit}"
        raise Refusal(problem, "Split the loop, and unroll only the inner part.", unrolled[-1].var)


def _check_reduction_init(site: Site) -> None:
    """Checks that a reduction can be initialised before its first reduction loop, for all the elements inside that."""
    reducing = site.loops_feeding("reduce", "ordered")
    if not site.block.has_accumulator or not reducing:
        return
    spatial = site.loops_feeding("spatial")
    for loop in site.loops[site.loops.index(reducing[0]) :]:
        if loop in reducing and loop in spatial:
            problem = f"{loop.var.name} would run over both the elements of {site.name} and its reduction"
            raise Refusal(problem, "Fuse spatial loops with spatial ones, and reduction with reduction.", loop.var)
        if loop not in reducing and not loop.stop.free.isdisjoint(each.var for each in reducing):
            problem = (
                f"the elements of {site.name} in {loop.var.name} would change from one step of its sum to the next"
            )
            raise Refusal(problem, "Place the block at a loop further out.", loop.var)


def _check_races(site: Site) -> None:
    """Rejects concurrent reduction and ordered loops. Spatial loops are safe: each iteration has its own elements."""
    block = site.block
    for loop in site.loops_feeding("ordered"):
        if loop.kind not in ("serial", "unroll"):
            why = "the last write to an element wins" if block.updates_in_place else "each step needs the one before"
            problem = f"the iterations of {loop.var.name} must run in order, since in {site.name} {why}"
            advice = "Leave the loop serial, or unroll it."
            advice = advice if block.updates_in_place else f"Split {loop.var.name} and call rfactor on its outer part."
            raise Refusal(problem, _use_instead(site, loop) or advice, loop.var)
    for loop in site.loops_feeding("reduce") if block.is_reduction else ():
        if loop.kind not in ("serial", "unroll", *THREAD_AXES):
            name, instead = loop.var.name, _use_instead(site, loop)
            part = "inner" if loop.kind == "vectorize" and block.reducer and block.reducer.commutes else "outer"
            factor = f"plit {name} and call rfactor on its {part} part."
            element = f"{block.buffer.name}[{', '.join(map(str, block.indices)) or '()'}]"
            problem = f"{name} is a reduction loop of block {site.name}, so every iteration updates the same {element}"
            raise Refusal(problem, f"{instead[:-1]}, or s{factor}" if instead else f"S{factor}", loop.var)


def _use_instead(site: Site, loop: For) -> str:
    names = " or ".join(each.var.name for each in site.loops_feeding("spatial") if each.kind == "serial")
    wording = {"parallel": "Run {} in parallel instead.", "vectorize": "Vectorize {} instead."}
    return wording.get(loop.kind, "Bind {} instead.").format(names) if names else ""


def _check_dataflow(tree: Tree, buffer: Buffer, moved: Sequence[Site]) -> None:
    writers = tree.writers(buffer)
    if not writers:
        return
    if tree.is_mutable(buffer):  # `check_updates` keeps its readers in their places
        if placed := [writer.name for writer in writers if writer in moved]:
            raise Refusal(f"{placed[0]} changes {buffer.name} in place, so it cannot be moved", culprit=placed[0])
        return
    readers = tree.consumers(writers[-1])
    if len(writers) > 1:
        _check_filled(tree, *writers)
    # A C function or a scatter in a nest of its own may write any element at any time.
    is_opaque = writers[-1].block.is_call or writers[0].nest is not writers[-1].nest
    for reader in readers:
        _check_order(tree, writers[-1], reader, is_opaque)
    for writer in writers if not is_opaque else ():
        _check_writer(tree, writer, readers, moved)


def _check_filled(tree: Tree, fill: Site, scatter: Site) -> None:
    buffer = scatter.block.buffer
    if scatter.block.is_elementwise:
        raise Refusal(f"{buffer.name} must be filled before anything is scattered into it", culprit=scatter.name)
    if fill.nest is scatter.nest:
        _check_covered(tree, fill, scatter)
    elif tree.own_depth(fill) or tree.own_depth(scatter):
        problem = f"{fill.name} and {scatter.name} must share the loops that either shares with other blocks"
        raise Refusal(problem, f"Use compute_at on {scatter.name}, which moves both.", scatter.name)


def _check_writer(tree: Tree, writer: Site, readers: Sequence[Site], moved: Sequence[Site]) -> None:
    buffer = writer.block.buffer
    depth, is_carried = len(tree.scope(buffer)), tree.is_carried(buffer)
    whole_life = Space.below(writer, depth, tree.ranges(writer.loops[:depth]))
    for reader in readers:
        if writer in moved or reader in moved:
            (_check_finished if is_carried else _check_covered)(tree, writer, reader)
    if gap := coverage.repeated(whole_life) or coverage.restarted(whole_life):
        outside = [x.name for x in readers if common_depth([writer, x]) == depth]
        reason = f"{outside[0]} reads it from outside" if outside else "share_buffer names it"
        reason = "later iterations read it" if is_carried else reason
        reason = "it is an output" if tree.is_output(buffer) else reason
        raise Refusal(
            f"{writer.name} {_would(gap)} compute {_element(writer, gap)} more than once, in storage that its "
            f"iterations share, as {reason}",
            "Choose a loop whose iterations each compute a different part.",
            writer.name,
        )
    if writer in moved and writer.block.has_known_writes and (gap := coverage.abandoned(whole_life)):
        problem = f"{writer.name} {_would(gap)} start the reduction for {_element(writer, gap)}, and not finish it"
        raise Refusal(problem, "Choose a loop further out.", writer.name)
    roles = {
        "is an output": tree.is_output(buffer),
        "is read in later iterations": is_carried,
        "is passed to a C function": any(reader.block.call for reader in readers),  # which may read any element
        # An extent is also loaded where its block has no points, once it is moved outside an empty loop.
        "gives the extent of a loop": any(
            x.buffer in writer.block.buffers for y in readers for x in y.block.extent_reads
        ),
    }
    role = next((role for role, applies in roles.items() if applies), None)
    if role and (gap := coverage.incomplete(whole_life)):
        problem = f"{writer.name} {role}, and {_would(gap)} never compute {_element(writer, gap)}"
        raise Refusal(problem, "Leave it in its own nest, or choose a loop that visits all of it.", writer.name)


def _check_order(tree: Tree, writer: Site, reader: Site, is_opaque: bool) -> None:
    buffer = writer.block.buffer
    is_carried = tree.is_carried(buffer) and writer.nest is reader.nest
    if tree.position(writer) > tree.position(reader) and not is_carried:
        problem = f"{reader.name} would read {buffer.name} before {writer.name} has computed it"
        raise Refusal(problem, f"Move {writer.name} first, or choose a loop that comes after it.", reader.name)
    sets_extent = any(load.buffer in writer.block.buffers for load in reader.block.extent_reads)
    if writer.nest is reader.nest and (is_opaque or sets_extent):
        reason = "it gives the extent of a loop" if sets_extent else "any of its iterations may write any element"
        problem = f"{writer.name} must be finished before the nest of {reader.name} starts, since {reason}"
        raise Refusal(problem, "Leave them in separate nests.", reader.name)


def _check_finished(tree: Tree, writer: Site, reader: Site) -> None:
    """A reduction or a scatter is finished only after its loops, even if they have one iteration."""
    around = writer.loops[: common_depth([writer, reader])]
    unfinished = (
        writer.loops_feeding("reduce", "ordered") if writer.block.updates_in_place else writer.loops_feeding("reduce")
    )
    if shared := [loop.var.name for loop in unfinished if loop in around]:
        problem = (
            f"{reader.name} would read {writer.block.buffer.name} inside {shared[0]}, where its reduction is unfinished"
        )
        raise Refusal(problem, f"Choose a loop outside {shared[0]}, or call rfactor on {shared[0]} first.", reader.name)


def _check_covered(tree: Tree, writer: Site, reader: Site) -> None:
    _check_finished(tree, writer, reader)
    depth = common_depth([writer, reader])
    outer = tree.ranges(writer.loops[:depth])
    gap = coverage.unwritten(Space.below(writer, depth, outer), Space.below(reader, depth, outer))
    if gap is None:
        return
    within = f" in that iteration of {writer.loops[depth - 1].var.name}" if depth else ""
    raise Refusal(
        f"{reader.name} {_would(gap)} read {_element(writer, gap)}, which {writer.name} does not compute{within}",
        f"Choose a loop further out, or place {reader.name} first and then use compute_at on {writer.name}, which "
        "computes just what its readers need.",
        reader.name,
    )


def _would(gap: Gap) -> str:
    return "would" if gap.example else "might"


def _element(writer: Site, gap: Gap) -> str:
    buffer = writer.block.buffer
    if gap.example is None:
        return f"some element of {buffer.name}"
    return f"{buffer.name}{list(gap.example.point[: len(buffer.shape)])}{gap.example.setting}"


def _check_early_fills(tree: Tree) -> None:
    for tile, storage in [
        (x, how) for x, how in tree.module.storage.items() if how.is_filled_early and tree.writers(x)
    ]:
        site, stepping = tree.writers(tile)[0], [x.var for x in tree.scope(tile) if x.kind not in GPU_VARS]
        step = "pipeline" if storage.stages else "double_buffer"
        source = copied(site.block.values[0]) if site.block.is_elementwise else None
        if storage.stages and (not source or tree.module.storage_of(source[0].buffer).memory not in (None, "global")):
            problem = f"{site.name} is no plain copy of global memory, so it cannot be filled asynchronously"
            raise Refusal(problem, "Use double_buffer, which goes through registers.", site.name)
        for producer in tree.producers(site):
            if stepping and producer.is_under(stepping[-1]):
                raise Refusal(
                    f"{site.name} reads {producer.name}, which is computed inside {stepping[-1].name}, so it cannot be "
                    "filled an iteration early",
                    f"Inline {producer.name}, compute it further out, or leave out {step}.",
                    site.name,
                )


def _check_group_constraints(tree: Tree) -> None:
    for first, second in tree.module.orderings:
        before, after = tree.writers(first)[-1], tree.writers(second)[0]
        if tree.nest_number(before) >= tree.nest_number(after):
            problem = f"{second.name} must wait until {first.name} is finished, because of ctrl_depend"
            raise Refusal(problem, "Leave them in separate nests.", after.name)
    for old, new in tree.module.shares:
        writer = tree.writers(new)[0]
        late = [x for x in tree.writers(old) if tree.nest_number(x) >= tree.nest_number(writer)]
        if user := clobbered_reader(tree, old, new, tree.nest_number) or next(iter(late), None):
            problem = f"{new.name} is stored over {old.name}, which {user.name} would still be using"
            raise Refusal(problem, f"Keep {user.name} in a nest before that of {writer.name}.", user.name)
