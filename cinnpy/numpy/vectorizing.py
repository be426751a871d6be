"""Turns a loop into whole-array statements, where its dependences allow that: loop distribution, then vectorization.

The counter becomes the first axis of each statement, or an axis of a reduction. The scheduler then sees a matmul, a
convolution or a stencil where the user wrote its loops.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Buffer, Expr, Load, Op, index
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.operators import apply, cast, select
from cinnpy.ir.expr.paths import holds
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import load_rewriter, loads
from cinnpy.ir.nodes.block import Axis
from cinnpy.numpy.dependences import may_meet, reads_what_it_writes
from cinnpy.numpy.program import Loop, Operator, Stage, Statement, Update, defined, inside

_REDUCTIONS = {"add": "sum", "subtract": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_ON_BOOLS = {"bitwise_or": "any", "bitwise_and": "all"}
_MAX_EXPANDED = 1 << 22  # elements, of a temporary that is larger than any array that the loop uses
_MAX_STATEMENTS = 64


def vectorized(body: Sequence[Statement], around: tuple[Axis, ...] = ()) -> tuple[Statement, ...]:
    """Replaces each innermost loop that can be. The caller fuses the result, and tries the loops round those."""
    found: list[Statement] = []
    for each in body:
        if not isinstance(each, Loop):
            found.append(each)
        elif any(isinstance(x, Loop) for x in each.body):
            found.append(replace(each, body=vectorized(each.body, (*around, each.axis))))
        else:
            found += _distributed(each, around) or [each]
    return tuple(found)


def _distributed(loop: Loop, around: tuple[Axis, ...]) -> list[Statement] | None:
    if len(loop.body) > _MAX_STATEMENTS or any(isinstance(x, Operator) for x in loop.body):
        return None
    counter = loop.axis
    private = {x: replace(x, shape=(counter.extent, *x.shape)) for x in defined(loop.body)}
    at_step = load_rewriter(lambda x: Load(private[x.buffer], (counter.var, *x.indices)) if x.buffer in private else x)
    lifted: list[Stage | Update] = []
    for each in [x.rewritten(at_step) for x in loop.body if isinstance(x, Stage | Update)]:
        each = replace(each, axes=(counter, *each.axes))
        lifted.append(
            replace(each, buffer=private[each.buffer])
            if isinstance(each, Stage)
            else replace(each, place=_as_load(at_step(each.place)))
        )
    if _is_too_large([x for x in lifted if isinstance(x, Stage)], loop, around):
        return None
    for position, later in enumerate(lifted):
        if any(_would_reverse(earlier, later, private, around) for earlier in lifted[:position]):
            return None
    parts = [[each] if isinstance(each, Stage) else _as_whole(each, around) for each in lifted]
    found = [statement for part in parts for statement in part or ()]
    # An update is run over the most steps that there could be, which may be far more than there are.
    is_sparse = counter.extent.has_load and any(
        isinstance(x, Update) and x.axes and x.axes[0].var is counter.var for x in found
    )
    return None if None in parts or is_sparse else found


def _as_load(value: Expr) -> Load:
    assert isinstance(value, Load)
    return value


def _is_too_large(stages: Sequence[Stage], loop: Loop, around: tuple[Axis, ...]) -> bool:
    def size(axes: Sequence[Axis]) -> float:
        ranges = inside(Ranges(), [*around, *axes])
        return math.prod(ranges.interval(axis.extent)[1] for axis in axes)

    used = {x.buffer for each in loop.body for x in (*each.loads, *([each.place] if isinstance(each, Update) else []))}
    largest = max((index.as_int(x.size) or 0 for x in used - set(defined(loop.body))), default=0)
    return any(size(stage.axes) > max(largest, _MAX_EXPANDED) for stage in stages)


def _in_a_later_step(ours: Sequence[Expr], theirs: Sequence[Expr]) -> Expr:
    return index.less(theirs[0], ours[0])


def _accesses(statement: Stage | Update, buffer: Buffer) -> list[Load]:
    written = [statement.place] if isinstance(statement, Update) else []
    return [x for x in dict.fromkeys([*written, *statement.loads]) if x.buffer is buffer]


def _would_reverse(
    earlier: Stage | Update, later: Stage | Update, private: dict[Buffer, Buffer], around: Sequence[Axis]
) -> bool:
    """Whether the later statement, in one step, touches what the earlier one does in a later step."""
    pairs = [(earlier.place, x) for x in _accesses(later, earlier.buffer)] if isinstance(earlier, Update) else []
    pairs += [(x, later.place) for x in _accesses(earlier, later.buffer)] if isinstance(later, Update) else []
    outer = [pair for pair in dict.fromkeys(pairs) if pair[0].buffer not in private.values()]
    return any(may_meet((earlier, a), (later, b), _in_a_later_step, around) for a, b in outer)


def _as_whole(update: Update, around: tuple[Axis, ...]) -> list[Statement] | None:
    """The update of all the steps at once. None if a step needs the result of an earlier one."""
    counter, write = update.axes[0], (update, update.place)
    repeats = may_meet(write, write, _in_a_later_step, around)
    if repeats and (reduced := _as_reduction(update)) is not None:
        return reduced
    reads = [x for x in update.loads if x.buffer is update.buffer]
    if any(may_meet((update, x), write, _in_a_later_step, around) for x in reads):
        return None
    if repeats:
        update = replace(update, axes=(replace(counter, kind="reduce" if update.adds else "ordered"), *update.axes[1:]))
    if not reads_what_it_writes(update, around):
        return [update]
    if any(x.buffer is update.buffer for x in loads([*update.guard, *update.place.indices])) or any(
        x.kind != "spatial" for x in update.axes[1:]
    ):
        return None
    # A step reads what a later one overwrites.
    old = _stage(f"{update.buffer.name}_new", update, update.value)
    return [old, replace(update, value=old.place)]


def _stage(name: str, update: Update, value: Expr, over: int = 0, kind: str = "sum") -> Stage:
    axes = tuple(Axis(x.var, x.extent) for x in update.axes[over:])
    terms = tuple(Axis(x.var, x.extent, "reduce") for x in update.axes[:over])
    return Stage(Buffer(name, tuple(x.extent for x in axes), value.dtype), axes, value, update.guard, terms, kind)


def _as_reduction(update: Update) -> list[Statement] | None:
    """`x[place] += term` in every step, as one sum, or as a scatter that adds if the place changes."""
    counter, old = update.axes[0], update.place
    match update.value:
        case term if update.adds:
            name = "add"
        case Op(name, (a, b)) if a is old or (b is old and name != "subtract"):
            term = b if a is old else a
        case _:
            return None
    kind = (_ON_BOOLS if old.dtype is BOOL else _REDUCTIONS).get(name)
    others = [term, *update.guard, *old.indices, *[axis.extent for axis in update.axes]]
    if kind is None or old.dtype.is_half or any(x.buffer is old.buffer for x in loads(others)):
        return None
    own = update.axes[1:]
    if any(counter.var in x.free for x in (*old.indices, *[axis.extent for axis in own])) or any(
        x.kind != "spatial" for x in own
    ):
        if kind != "sum":
            return None
        axes = tuple(
            replace(x, kind="spatial" if x.kind == "spatial" and _is_own_index(x, update) else "reduce")
            for x in update.axes
        )
        return [replace(update, axes=axes, value=apply("negative", term) if name == "subtract" else term, adds=True)]
    # Conditions that the counter has no part in stay with the update. They are all evaluated in their order.
    outer = tuple(itertools.takewhile(lambda test: counter.var not in test.free, update.guard))
    identity = cast(Reducer(kind, old.dtype).identity[0], old.dtype)
    total = _stage(
        f"{old.buffer.name}_{kind}",
        replace(update, guard=outer),
        select(holds(update.guard[len(outer) :]), term, identity),
        1,
        kind,
    )
    return [total, Update(old, own, apply(name, old, total.place), outer)]


def _is_own_index(axis: Axis, update: Update) -> bool:
    """Whether different points of the axis write different elements, whatever the other axes are."""
    others = {x.var for x in update.axes} - {axis.var}
    return any(
        axis.var in index.terms(at)[0] and others.isdisjoint(at.free) and len(index.terms(at)[0]) == 1
        for at in update.place.indices
        if not at.has_load
    )
