"""Checks the three facts that make a loop tree correct. A failed check gives a counterexample where it can.

1. Once: in each lifetime of its buffer, a block runs each point, and initialises each reduction, at most once.
2. Complete: a block runs all of its points if its buffer is an output or is passed to a C function.
3. Covered: what a block reads has been fully computed in the same iteration of the loops it shares with the writer.

A carried buffer is always complete, and `dependences` takes the place of the third.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cinnpy.ir.analysis.space import Space, guards
from cinnpy.ir.arith.isl import Example, Model, Points
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import ONE, TRUE, Expr, FusedIndex, SkewIndex, SplitIndex, Var, index
from cinnpy.ir.expr.operators import in_range
from cinnpy.ir.expr.walk import free_vars, postorder, stepping_vars, substituter


@dataclass(frozen=True)
class Gap:
    """A failed proof. `example` is None if the index arithmetic could not be analysed exactly."""

    example: Example | None = None
    unfinished: bool = False  # the element is written, but its reduction is incomplete


def repeated(space: Space) -> Gap | None:
    """A point that the block runs twice."""
    return _collision(space, space.block.bindings, space.guards)


def restarted(space: Space) -> Gap | None:
    """An element whose reduction is initialised twice. That loses the first result, even if no update follows."""
    if not space.block.is_reduction:
        return None
    starts = _init_space(space)
    return Gap() if starts is None else _collision(starts, _stored_bindings(space), starts.conditions)


def _init_space(space: Space) -> Space | None:
    """The iterations that initialise an element of a reduction: those of the result that meet its `conditions`."""
    reducing = stepping_vars(space.block.bindings_of("reduce")).intersection(space.free)
    loops = {var: extent for var, extent in space.free.items() if var not in reducing}
    exists = (*guards(space.block, element_only=True), *space.conditions)
    if not free_vars([*loops.values(), *_stored_bindings(space), *exists]).isdisjoint(reducing):
        return None
    return Space(space.block, loops, space.outer, exists)


def _collision(space: Space, coordinates: Sequence[Expr], conditions: Sequence[Expr]) -> Gap | None:
    """Two different iterations that have the same `coordinates`."""
    moving = {var for var, extent in space.free.items() if extent is not ONE}
    if moving <= _determined(space, coordinates):
        return None
    model = Model(space.outer)
    points = model.points(space.ranges, space.free, [*space.free, *coordinates], conditions)
    example = model.collision(points, len(space.free))
    return None if example is None else Gap(example if points.exact else None)


def _determined(space: Space, coordinates: Sequence[Expr]) -> set[Var]:
    """The free variables whose values follow from those of `coordinates`."""
    known, unknown = set(coordinates), set(space.free)
    progress = None
    while progress != (progress := (len(known), len(unknown))):
        for value in list(known):
            match [atom for atom in index.terms(value)[0] if not atom.free.isdisjoint(unknown)]:
                case [Var() as var]:
                    unknown.remove(var)
                case [SkewIndex() as skew]:
                    known |= {skew.low} if skew.high in known or skew.high.free.isdisjoint(unknown) else set()
                case [SplitIndex() as split] if split.stride.free.isdisjoint(unknown):
                    known |= {split.high, split.low}
                case [FusedIndex() as fused] if fused.stride.free.isdisjoint(unknown):
                    known.add(fused)
                    pair = [x for x in known if isinstance(x, FusedIndex) and x.operands[:2] == fused.operands[:2]]
                    if len({x.is_high for x in pair}) == 2:
                        known.add(fused.whole)
    return set(space.free) - unknown


def incomplete(space: Space) -> Gap | None:
    """An element of the block's buffer that is not fully computed, or a point of a scatter that is not run."""
    if _runs_everything(space):
        return None
    space = _as_reduction(space)
    axes = space.block.stored_axes
    loops = {Var(axis.var.name): axis.extent for axis in axes}
    return _missing(space, Space(space.block, loops, space.outer), tuple(loops), [])


def abandoned(space: Space) -> Gap | None:
    """An element whose reduction the block starts, and does not finish."""
    if all(space.spans_whole(k) for k, axis in enumerate(space.block.axes) if axis.kind == "reduce"):
        return None
    return _missing(space, space, _stored_bindings(space), [*guards(space.block, element_only=True), *space.conditions])


def unwritten(writer: Space, reader: Space) -> Gap | None:
    """An element that `reader` reads but `writer` does not fully compute in the same iteration of the fixed loops."""
    if _runs_everything(writer):
        return None
    block, writer = writer.block, _as_reduction(writer)
    for element, condition in reader.reads(block.buffers):
        indices = [element[block.indices.index(axis.var)] for axis in writer.block.stored_axes]
        if not _same_indices(writer, reader, indices) and (
            gap := _missing(writer, reader, indices, [*reader.guards, condition])
        ):
            return gap
    return None


def _as_reduction(space: Space) -> Space:
    """A scatter as a reduction: each point of its spatial axes owns a part of the buffer, which the others finish."""
    if not space.block.updates_in_place:
        return space
    axes = tuple(axis if axis.kind == "spatial" else replace(axis, kind="reduce") for axis in space.block.axes)
    return replace(space, block=replace(space.block, axes=axes))


def _runs_everything(space: Space) -> bool:
    block = space.block
    others = [extent for var, extent in space.free.items() if var not in block.bindings]
    return (
        all(space.spans_whole(position) for position in range(len(block.axes)))
        and all(extent is ONE for extent in others)
        and not block.splits
        and not space.conditions
    )


def _stored_bindings(space: Space) -> list[Expr]:
    """The bindings of the axes that select an element: all but the reduce axes."""
    return space.block.bindings_of("spatial", "ordered")


def _same_indices(writer: Space, reader: Space, indices: Sequence[Expr]) -> bool:
    """Whether the reader's indices equal the writer's, up to a renaming of the free variables."""
    block = writer.block
    if not all(writer.spans_whole(k) for k, axis in enumerate(block.axes) if axis.kind != "spatial"):
        return False
    pairs: dict[Var, Expr] = {}
    for written, read in zip(_stored_bindings(writer), indices, strict=True):
        ours, theirs = _free_in_order(written, writer), _free_in_order(read, reader)
        if len(ours) != len(theirs):
            return False
        pairs.update(zip(ours, theirs, strict=True))
    reducing = set(block.bindings_of("reduce"))
    if any(var not in pairs and var not in reducing and extent is not ONE for var, extent in writer.free.items()):
        return False
    renamed = writer.renamed(pairs)
    return (
        tuple(_stored_bindings(renamed)) == tuple(indices)
        and all(reader.free[theirs] is renamed.free[ours] for ours, theirs in pairs.items() if isinstance(theirs, Var))
        and set(renamed.block.splits) <= set(reader.block.splits)
        and set(renamed.conditions) <= set(reader.conditions)
    )


def _free_in_order(value: Expr, space: Space) -> list[Var]:
    return [node for node in postorder([value]) if isinstance(node, Var) and node in space.free]


def _missing(writer: Space, reader: Space, indices: Sequence[Expr], conditions: Sequence[Expr]) -> Gap | None:
    """An element at the reader's `indices`, where `conditions` hold, that the writer does not fully compute."""
    block = writer.block
    stored = block.stored_axes
    inside = [in_range(value, axis.extent) for value, axis in zip(indices, stored, strict=True)]
    # A reduce axis bound to one whole loop needs no proof. For a ragged axis, no proof would be possible.
    whole = {k for k, axis in enumerate(block.axes) if axis.kind == "reduce" and writer.spans_whole(k)}
    if any(axis.kind == "reduce" and k not in whole for k, axis in enumerate(block.axes)):
        whole = set()
    dropped = {block.bindings[k] for k in whole}
    loops = {var: extent for var, extent in writer.free.items() if var not in dropped}
    written = Space(block, loops, writer.outer)
    limits = [guard for guard in writer.guards if dropped.isdisjoint(guard.free)]
    partial = [k for k, axis in enumerate(block.axes) if axis.kind != "spatial" and k not in whole]

    point: dict[Var, Expr] = {axis.var: value for axis, value in zip(stored, indices, strict=True)}
    wanted_loops = dict(reader.free)
    extra: list[Var] = []
    for k in partial:
        axis, var = block.axes[k], Var(block.axes[k].var.name)
        wanted_loops[var] = substituter(point)(axis.extent)
        extra.append(var)
        point.setdefault(axis.var, var)
    needed = [*conditions, *inside, TRUE if whole else substituter(point)(block.where)]
    wanted = Space(block, wanted_loops, reader.outer)

    model = Model(writer.outer)
    # An element of a scan needs the whole ordered axis, so that axis's coordinate is a fresh variable over it.
    earlier = {axis.var: var for axis, var in zip([block.axes[k] for k in partial], extra, strict=True)}
    coordinates = [earlier.get(axis.var, point.get(axis.var)) for k, axis in enumerate(block.axes) if k not in whole]
    have = _points(model, written, [binding for k, binding in enumerate(block.bindings) if k not in whole], limits)
    want = _points(model, wanted, [value for value in coordinates if value is not None], needed)
    if not have.exact:
        return Gap()
    example = model.outside(want, have)
    if example is None:
        is_never_empty = block.where is TRUE and all(reader.ranges.proves(wanted_loops[var] - 1) for var in extra)
        if not block.is_reduction or whole or is_never_empty:
            return None
    read = _points(model, reader, indices, [*conditions, *inside])
    if example is None:
        return _uninitialised(model, writer, read)
    absent = model.outside(read, _points(model, written, _stored_bindings(writer), limits))
    return Gap(absent or example if want.exact else None, unfinished=absent is None)


def _uninitialised(model: Model, writer: Space, read: Points) -> Gap | None:
    """An element that is read but never initialised. An empty reduction must still be initialised."""
    if (starts := _init_space(writer)) is None:
        return Gap()
    started = _points(model, starts, _stored_bindings(writer), starts.conditions)
    if not started.exact:
        return Gap()
    absent = model.outside(read, started)
    return None if absent is None else Gap(absent if read.exact else None)


def _points(model: Model, space: Space, coordinates: Sequence[Expr], conditions: Sequence[Expr]) -> Points:
    def normalise(value: Expr) -> Expr:
        # Simplify, so that a non-affine term has the same form in the writer's set and in the reader's.
        return simplify(value, space.outer) if _has_split_or_fuse(value) else value

    return model.points(space.ranges, space.free, [*map(normalise, coordinates)], [*map(normalise, conditions)])


def _has_split_or_fuse(value: Expr) -> bool:
    return any(isinstance(node, SplitIndex | FusedIndex) for node in postorder([value]))
