"""Blocks: the unit that a schedule moves, and the only statement inside the loops of a scheduled module."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from cinnpy.ir.expr import TRUE, ZERO, Buffer, Expr, Load, SplitIndex, Var
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import Rule, free_vars, loads, postorder, stepping_vars, substituter
from cinnpy.ir.nodes.stmt import Body, Call, For, Stmt, transform
from cinnpy.ir.support.caching import cached_property

AxisKind = Literal["spatial", "reduce", "ordered"]
BlockKind = Literal["assign", "reduce", "scan", "scatter", "extern"]


@dataclass(frozen=True)
class _Traits:
    """The properties of one kind of block. `Block` documents each."""

    description: str
    is_elementwise: bool = False
    has_accumulator: bool = False
    stores_each_step: bool = False
    updates_in_place: bool = False
    has_known_writes: bool = True


_TRAITS: dict[BlockKind, _Traits] = {
    "assign": _Traits("elementwise", is_elementwise=True),
    "reduce": _Traits("a reduction", has_accumulator=True),
    "scan": _Traits("a scan", has_accumulator=True, stores_each_step=True),
    "scatter": _Traits("a scatter", updates_in_place=True, has_known_writes=False),
    "extern": _Traits("a call of a C function", has_known_writes=False),
}


@dataclass(frozen=True)
class Axis:
    """One of a block's own iteration variables, over `0 <= var < extent`.

    Different points of a spatial axis write different elements. Those of a reduce axis update the same elements in any
    order if the reducer commutes, and those of an ordered axis in order. Only the extent of a reduce axis may depend
    on earlier axes or on loaded values, or be negative. New loops over a `reverse` axis run from its end.
    """

    var: Var
    extent: Expr
    kind: AxisKind = "spatial"
    reverse: bool = False

    def at(self, step: Expr, extent: Expr) -> Expr:
        """The position after `step` steps along a part of the axis that is `extent` long."""
        return extent - 1 - step if self.reverse else step


@dataclass(frozen=True, eq=False)
class Block(Stmt):
    """One stage of the program, at one point of its axes.

    The point is `bindings`, in terms of the loops around the block. The iteration is skipped if one of `splits`
    reaches its extent, or if the point is outside the axes' extents or `where`. What it does depends on `kind`:

    - assign: `buffers[0][indices] = values[0]`.
    - reduce: `values` are combined by `reducer` over the reduce axes, and `reducer.final` goes to `buffers[indices]`.
      An empty reduction stores the result for the identity.
    - scan: the same over its ordered axis, but the running result is stored at every point.
    - scatter: where `condition` holds, `buffers[0][indices]` is set to `values[0]`, or with a `reducer` increased by
      it. An earlier block has filled the buffer.
    - extern: `call` is made. The block has no axes.

    Other code asks for the properties below, and does not test `kind`.
    """

    name: str
    kind: BlockKind
    axes: tuple[Axis, ...]
    bindings: tuple[Expr, ...]
    buffers: tuple[Buffer, ...]
    formula: Formula  # the indices, then the values, then a scatter's condition, in terms of the axes
    reducer: Reducer | None = None
    call: Call | None = None
    where: Expr = TRUE  # a predicate on the axes: after rfactor, excludes points that the original lacked
    idle: tuple[Expr, ...] = ()  # splits of enclosing loops that the bindings do not use, kept for their guards

    @property
    def description(self) -> str:
        """The kind as a phrase, for messages such as "C is a reduction"."""
        return _TRAITS[self.kind].description

    @property
    def is_elementwise(self) -> bool:
        """Whether each point computes one element, with no accumulator."""
        return _TRAITS[self.kind].is_elementwise

    @property
    def has_accumulator(self) -> bool:
        """Whether a value is carried from point to point, and so needs initialising."""
        return _TRAITS[self.kind].has_accumulator

    @property
    def stores_each_step(self) -> bool:
        """Whether the accumulator is stored at every point, and not only at the end."""
        return _TRAITS[self.kind].stores_each_step

    @property
    def is_reduction(self) -> bool:
        """Whether an element is finished only after all the points of its reduce axes."""
        return self.has_accumulator and not self.stores_each_step

    @property
    def updates_in_place(self) -> bool:
        """Whether it changes, at computed indices and under a `condition`, a buffer that another block has filled."""
        return _TRAITS[self.kind].updates_in_place

    @property
    def has_known_writes(self) -> bool:
        """Whether the axes alone determine which element each point writes."""
        return _TRAITS[self.kind].has_known_writes

    @property
    def is_call(self) -> bool:
        return self.call is not None

    @property
    def reads_itself(self) -> bool:
        return self.buffer in self.reads

    @cached_property
    def recurrent_axes(self) -> list[Axis]:
        """The axes along which an element depends on other elements of the block's own buffer."""
        own = [load for load in loads(self.formula.exprs) if load.buffer is self.buffer] if self.reads_itself else []
        if self.updates_in_place:  # its axes are not those of its buffer
            return list(self.stored_axes) if own else []
        return [x for k, x in enumerate(self.stored_axes) if any(load.indices[k] is not x.var for load in own)]

    def axes_of(self, *kinds: AxisKind) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind in kinds]

    @property
    def stored_axes(self) -> list[Axis]:
        """The axes that select an element: all but the reduce axes."""
        return self.axes_of("spatial", "ordered")

    @property
    def buffer(self) -> Buffer:
        return self.buffers[0]

    @property
    def indices(self) -> tuple[Expr, ...]:
        exprs = self.formula.exprs if self.updates_in_place else self.formula.written
        return exprs[: len(self.buffer.shape)]

    @property
    def values(self) -> tuple[Expr, ...]:
        return self.formula.exprs[len(self.buffer.shape) : -1 if self.updates_in_place else None]

    @property
    def condition(self) -> Expr | None:
        return self.formula.exprs[-1] if self.updates_in_place else None

    @cached_property
    def extent_reads(self) -> tuple[Load, ...]:
        """The loads in the extents of ragged axes, and in `where`."""
        return tuple(loads([*[axis.extent for axis in self.axes], self.where]))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        passed = [x for x in self.call.inputs if isinstance(x, Buffer)] if self.call else []
        return tuple(dict.fromkeys([*self.formula.reads, *[load.buffer for load in self.extent_reads], *passed]))

    @cached_property
    def bind(self) -> Rule:
        """Rewrites an expression of the axes in terms of the loop variables."""
        return substituter({axis.var: binding for axis, binding in zip(self.axes, self.bindings, strict=True)})

    @cached_property
    def splits(self) -> tuple[SplitIndex, ...]:
        return tuple(node for node in postorder(self.exprs) if isinstance(node, SplitIndex))

    @cached_property
    def stepping(self) -> dict[AxisKind, frozenset[Var]]:
        """The loop variables that step through the axes of each kind."""
        return {kind: stepping_vars(self.bindings_of(kind)) for kind in ("spatial", "reduce", "ordered")}

    def bindings_of(self, *kinds: AxisKind) -> list[Expr]:
        return [binding for axis, binding in zip(self.axes, self.bindings, strict=True) if axis.kind in kinds]

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.bindings + self.idle

    def with_exprs(self, rule: Rule) -> Self:
        return replace(self, bindings=tuple(map(rule, self.bindings)), idle=tuple(map(rule, self.idle)))


def point_of(axes: Iterable[Axis]) -> tuple[Expr, ...]:
    return tuple(axis.var for axis in axes)


def block_of(
    buffers: Sequence[Buffer],
    kind: BlockKind,
    axes: Sequence[Axis],
    exprs: Sequence[Expr],
    reducer: Reducer | None = None,
) -> Block:
    """A block that is not yet in any loop, named after its first buffer."""
    return Block(buffers[0].name, kind, tuple(axes), point_of(axes), tuple(buffers), Formula.of(*exprs), reducer)


def with_split(body: Body, var: Var, split: Expr) -> Body:
    """Replaces a loop's variable by its split. Blocks that do not use the variable get the tail guard too."""
    rename = substituter({var: split})

    def rule(stmt: Stmt) -> Body:
        new = stmt.with_exprs(rename)
        if isinstance(new, Block) and var not in free_vars(stmt.exprs):
            new = replace(new, idle=(*new.idle, split))
        return (new,)

    return transform(body, rule)


def padded(loop: For, extent: Expr) -> For:
    """Pads a loop to `extent`. Its blocks are guarded by the old extent, so they run the same iterations as before."""
    return replace(
        loop, stop=extent, body=with_split(loop.body, loop.var, SplitIndex(ZERO, loop.var, extent, loop.stop))
    )
