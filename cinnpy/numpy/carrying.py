"""The Python variables that a loop carries between steps. Each gets a buffer, which a step ends by setting."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cinnpy.ir.expr import Buffer
from cinnpy.numpy.arrays import Array, number
from cinnpy.numpy.objects import is_same, is_scalar
from cinnpy.numpy.operands import element_type, is_weak, new_array, spread
from cinnpy.numpy.program import Statement, axes_of, defined, updated
from cinnpy.numpy.recording import current

_UNSET = object()
_MAX_PERIOD = 4
_Key = tuple[Any, ...]  # a variable's name, and then positions in tuples


@dataclass(frozen=True)
class Retry:
    """How tracing a loop ended, and the variables to go on with. With a `problem`, nothing was recorded."""

    variables: Mapping[str, Any]
    problem: str | None = None
    period: int = 1  # after so many steps, the variables that swap arrays have their own again


def _kind(value: Any) -> object:
    """Two values of one kind can be kept in one buffer. It is None for a value that cannot be carried."""
    if is_scalar(value):
        return element_type(type(value) if type(value) in (bool, int, float) else value.dtype), is_weak(value)
    return (value.element_type, value.extents) if isinstance(value, Array) and value.mask is None else None


def _flattened(values: Iterable[tuple[Any, Any]], key: _Key = ()) -> dict[_Key, Any]:
    found: dict[_Key, Any] = {}
    for name, value in values:
        found |= _flattened(enumerate(value), (*key, name)) if type(value) is tuple and value else {(*key, name): value}
    return found


def _rebuilt(value: Any, key: _Key, leaves: Mapping[_Key, Any]) -> Any:
    if type(value) is tuple and value:
        return tuple(_rebuilt(each, (*key, k), leaves) for k, each in enumerate(value))
    return leaves[key]


class Carried:
    def __init__(self, variables: Mapping[str, Any], since: int, may_be_empty: bool, can_peel: bool) -> None:
        """`since` is the number of statements that there were before the loop's first step, which may be peeled."""
        self._variables, self._since, self._may_be_empty = variables, since, may_be_empty
        self._can_peel = can_peel
        self._first = _flattened(variables.items())
        self._changing: set[_Key] = set()
        self._homes: dict[_Key, Array] = {}
        self._held: dict[_Key, Any] = {}  # the variables at the start of the step
        self._ends: list[dict[_Key, Any]] = []  # and at its end, for each path
        self._converted: set[_Key] = set()
        self._retry: Retry | None = None
        self.is_settled = True

    def begin(self) -> None:
        """Makes the buffers, before the loop."""
        self.is_settled, self._ends = True, []
        for key in [key for key in self._first if key in self._changing]:
            first = self._first[key]
            extents = first.extents if isinstance(first, Array) else ()
            self._homes[key] = new_array(key[0], extents, spread(first, extents), is_row_major=False)

    def current(self) -> dict[str, Any]:
        self._held = self._first | self._homes
        for key, home in self._homes.items():
            if is_scalar(self._first[key]):
                self._held[key] = number(current().snapshot(f"{key[0]}_now", home.element), is_weak(self._first[key]))
        return {name: _rebuilt(value, (name,), self._held) for name, value in self._variables.items()}

    def end(self, variables: Mapping[str, Any]) -> bool:
        """Ends one path through the step. Returns whether this trace of the body can still be the last."""
        last = _flattened(variables.items())
        changed = {
            key
            for key in last.keys() | self._held.keys()
            if not is_same(last.get(key, _UNSET), self._held.get(key, _UNSET))
        }
        for key in sorted(changed, key=repr):
            old, new = self._first.get(key, _UNSET), last.get(key, _UNSET)
            if (_kind(old) is None or _kind(old) != _kind(new)) and not self._convert(key, old, new):
                self._retry = Retry(self._variables, f"the variable {key[0]} changes its type or its shape")
        if not self._homes and (period := self._period(changed, last)):
            self._retry = Retry(self._variables, "its variables swap arrays", period)
        self.is_settled &= changed <= self._changing
        self._changing |= changed
        if self._retry or not self.is_settled:
            return False
        self._ends.append({key: last[key] for key in changed})
        # All the values are read before any is set, as the variables may have swapped.
        keys = [key for key in self._homes if key in changed]
        copies = [
            new_array(f"{key[0]}_next", x.extents, spread(last[key], x.extents))
            for key in keys
            for x in [self._homes[key]]
        ]
        for key, copy in zip(keys, copies, strict=True):
            current().update(self._homes[key].element, axes_of(copy.extents), copy.element, is_carry=True)
        return True

    def _convert(self, key: _Key, old: Any, new: Any) -> bool:
        """Gives a first value such as `total = 0` the type of the later ones, if that holds it exactly."""
        if type(old) not in (bool, int, float) or not is_scalar(new) or key in self._converted:
            return False
        if self._can_peel and isinstance(new, np.int8 | np.int16 | np.unsignedinteger):
            return False  # the first step's arithmetic would wrap round
        with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
            if float(converted := new.__class__(old)) == old and (
                type(old) is not float or isinstance(new, float | np.floating)
            ):
                self._first[key], self.is_settled = converted, False
                self._converted.add(key)
                return True
        return False

    def _period(self, changed: set[_Key], last: Mapping[_Key, Any]) -> int | None:
        """If the step only hands some arrays round among the variables, after how many steps they are back."""
        keys = [key for key in changed if isinstance(self._first.get(key), Array)]
        source = {key: next((x for x in keys if is_same(last.get(key), self._first[x])), None) for key in keys}
        lengths = []
        for key in keys:
            at, length = source[key], 1
            while at is not None and at != key and length <= len(keys):
                at, length = source[at], length + 1
            lengths += [length] * (at == key)
        return math.lcm(*lengths) if lengths and math.lcm(*lengths) <= _MAX_PERIOD else None

    def _is_own(self, key: _Key) -> bool:
        """Whether the variable is the only name for its array, which a peeled step made."""
        buffer = self._first[key].buffer
        names = sum(isinstance(x, Array) and x.buffer is buffer for x in self._first.values())
        return names == 1 and current().born.get(buffer, -1) >= self._since

    def verdict(self, body: Sequence[Statement]) -> Retry | None:
        """Why the trace cannot stand. A variable's buffer holds a copy, which shows if another name for it changes."""
        if self._retry or not self.is_settled:
            return self._retry
        trace, made, written = current(), set(defined(body)), set(updated(body, carries=False))
        homes = {home.buffer for home in self._homes.values()}
        for key, home in [(key, home) for key, home in self._homes.items() if isinstance(self._first[key], Array)]:
            ends = [
                (end[key].buffer, [x.buffer for x in end.values() if isinstance(x, Array)])
                for end in self._ends
                if key in end
            ]
            is_fresh = all(x in made and x not in trace.frozen and others.count(x) == 1 for x, others in ends)
            sources = {x for x, _ in ends} - made
            if written & {home.buffer, self._first[key].buffer, *sources} and not (is_fresh and self._is_own(key)):
                return Retry(self._variables, f"{key[0]} is bound to another array, and one of the two is changed")
            if not is_fresh or self._may_be_empty or len(ends) < len(self._ends):
                shared: list[Buffer] = [home.buffer, *(sources - homes)]
                shared += [self._first[key].buffer] * (is_fresh or bool(sources & homes and self._may_be_empty))
                trace.frozen |= dict.fromkeys(shared, f"after an earlier loop, {key[0]} may be another name for it")
        return None
