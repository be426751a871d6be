"""Inlines the temporaries of a NumPy expression into the statement that uses them."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cinnpy.ir.expr import ONE, Buffer, Const, Expr, Load
from cinnpy.ir.expr.walk import load_rewriter, loads, substitute
from cinnpy.ir.nodes.block import Axis
from cinnpy.numpy.dependences import reads_what_it_writes
from cinnpy.numpy.program import Loop, Operator, Stage, Statement, Update, without_dead_code


@dataclass
class _Slot:
    """A statement in the order of the text. `loops` are the positions of the loops round it."""

    statement: Statement
    loops: tuple[int, ...]
    end: int = 0  # for a loop, the position after its body


def fused(body: Sequence[Statement], results: Collection[Buffer]) -> tuple[Statement, ...]:
    slots: list[_Slot] = []

    def flatten(statements: Sequence[Statement], loops: tuple[int, ...]) -> None:
        for statement in statements:
            slots.append(slot := _Slot(statement, loops))
            if isinstance(statement, Loop):
                flatten(statement.body, (*loops, len(slots) - 1))
            slot.end = len(slots)

    def nested(start: int, end: int) -> tuple[Statement, ...]:
        found = []
        while start < end:
            own = slots[start].statement
            found.append(replace(own, body=nested(start + 1, slots[start].end)) if isinstance(own, Loop) else own)
            start = slots[start].end
        return tuple(found)

    flatten(without_dead_code(body, results), ())
    users: dict[Buffer, dict[int, None]] = {}
    updates: dict[Buffer, list[int]] = {}
    for k, slot in enumerate(slots):
        for load in slot.statement.loads:
            users.setdefault(load.buffer, {})[k] = None
        if isinstance(slot.statement, Update):
            updates.setdefault(slot.statement.buffer, []).append(k)
    for k, slot in enumerate(slots):
        stage = slot.statement
        if isinstance(stage, Stage) and not stage.over and stage.buffer not in updates:
            is_sole = len(users.get(stage.buffer, ())) == 1 and stage.buffer not in results
            for user in users.get(stage.buffer, ()):
                if _is_worthwhile(stage, slot, slots[user], is_sole) and _is_unchanged(k, user, slots, updates):
                    _inline(stage, slots[user], [slots[x].statement for x in slots[user].loops])
    return without_dead_code(nested(0, len(slots)), results)


def _is_worthwhile(stage: Stage, own: _Slot, user: _Slot, is_sole: bool) -> bool:
    """A stage that has several users is left to the scheduler, unless its shape varies and it has no good storage."""
    reader = user.statement
    is_ragged = not all(isinstance(axis.extent, Const) for axis in stage.axes)
    if isinstance(stage.value, Load | Const) or (not stage.value.has_load and not stage.axes):
        return not (stage.value.has_fault or (isinstance(reader, Operator) and stage.guard))
    if isinstance(reader, Operator):
        return False
    if isinstance(reader, Loop):
        return not stage.value.has_fault
    if isinstance(reader, Update) and stage.axes and not is_ragged and _is_an_index(stage, reader):
        return False  # alone it is computed in vectors, and a scatter's loop is serial
    uses = [load for load in reader.loads if load.buffer is stage.buffer]
    axes = reader.axes + (reader.over if isinstance(reader, Stage) else ())
    is_once = len(uses) == 1 and all(axis.var in uses[0].free or axis.extent is ONE for axis in axes)
    return (is_sole and is_once and own.loops == user.loops) or (is_ragged and is_once)


def _is_an_index(stage: Stage, update: Update) -> bool:
    return stage.value.has_load and any(load.buffer is stage.buffer for load in loads(update.place.indices))


def _is_unchanged(first: int, user: int, slots: Sequence[_Slot], updates: dict[Buffer, list[int]]) -> bool:
    """Whether what a stage reads is still the same when its user runs, which in an inner loop is in every step."""
    inner = slots[user].loops[len(slots[first].loops) :]
    end = slots[inner[0] if inner else user].end if inner or isinstance(slots[user].statement, Loop) else user
    changes = [updates.get(load.buffer, []) for load in slots[first].statement.loads]
    return all(bisect.bisect(each, first) == bisect.bisect_left(each, end) for each in changes)


def _inline(stage: Stage, user: _Slot, loops: Sequence[Statement]) -> None:
    def value_at(load: Load) -> Expr:
        point = {axis.var: at for axis, at in zip(stage.axes, load.indices, strict=False)}
        return substitute(stage.value, point) if load.buffer is stage.buffer else load

    new = user.statement.rewritten(load_rewriter(value_at))
    around: list[Axis] = [loop.axis for loop in loops if isinstance(loop, Loop)]
    is_read = isinstance(new, Update) and any(load.buffer is new.buffer for load in stage.loads)
    if not (isinstance(new, Update) and is_read and reads_what_it_writes(new, around)):
        user.statement = new
