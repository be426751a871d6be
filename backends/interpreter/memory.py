"""Storage that checks every access for out-of-range indices, uninitialised reads and data races."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cinnpy.backends.interpreter.expressions import Element, operation
from cinnpy.ir.errors import CinnError
from cinnpy.ir.expr import Buffer
from cinnpy.ir.expr.dtypes import INT64


@dataclass(eq=False)
class Team:
    """A set of concurrent members: one run of a parallel loop, or a GPU block between two barriers."""

    members: str  # a format string that names two members, such as "iterations {} and {} of the loop i"
    source: object = None


# Identifies who makes an access, by its member in each enclosing team. Two accesses can race if they come from
# different members of one team.
Accessor = dict[Team, object]

UNFINISHED = object()  # in place of the value of a reduction that has points still to come
IN_FLIGHT = object()  # in place of a value that is being copied asynchronously


class Violation(Exception):
    """A failed check, as a verb phrase. The code that runs the statement adds its name and raises a CinnError."""


def find_race(earlier: Accessor, later: Accessor) -> str | None:
    """A description of the two members that race, or None if the accesses are ordered."""
    for team, member in earlier.items():
        if later.get(team, member) != member:
            return team.members.format(member, later[team])
    return None


class Memory:
    """The elements of one buffer. `initial` is the caller's array, which is never written."""

    def __init__(
        self, buffer: Buffer, shape: Element, initial: NDArray[Any] | None = None, read_only: bool = False
    ) -> None:
        self.buffer = buffer
        self.shape = shape
        self._initial = initial
        self._read_only = read_only
        self._cells: dict[Element, Any] = {}
        # For each kind of access and each element: its accessors since the last write, including that write.
        self._accesses: dict[str, dict[Element, list[Accessor]]] = {"writes": {}, "reads": {}, "adds to": {}}

    def label(self, element: Element) -> str:
        return f"{self.buffer.name}[{', '.join(map(str, element)) or '()'}]"

    def peek(self, element: Element, verb: str = "reads") -> Any:
        """The element's value, with no record of the access."""
        value = self._cells.get(element)
        if value is None:
            self._check_range(element, verb)
            if self._initial is None:
                raise Violation(f"{verb} {self.label(element)}, which is uninitialised")
            value = self._initial[element]
            value = self._cells[element] = int(value) if self.buffer.dtype is INT64 else value
        elif value is UNFINISHED:
            raise Violation(f"{verb} {self.label(element)}, an unfinished reduction")
        elif value is IN_FLIGHT:
            raise Violation(f"{verb} {self.label(element)}, whose asynchronous copy has not been awaited")
        return value

    def read(self, element: Element, accessor: Accessor) -> Any:
        if accessor and not self._read_only:
            self._record_access(element, accessor, "reads", ("writes", "adds to"))
        return self.peek(element)

    def write(self, element: Element, value: Any, accessor: Accessor) -> None:
        if element not in self._cells:
            self._check_range(element, "writes")
        elif self._cells[element] is IN_FLIGHT:
            self.peek(element, "writes")
        if self._read_only:
            raise Violation(f"writes {self.label(element)}, which is an input")
        if accessor:
            self._record_access(element, accessor, "writes", ("writes", "reads", "adds to"))
            # Whatever races with an earlier access races with this one too.
            for accesses in self._accesses.values():
                accesses.pop(element, None)
            self._accesses["writes"][element] = [accessor]
        self._cells[element] = value

    def land(self, element: Element, value: Any, accessor: Accessor) -> None:
        """Ends an asynchronous copy. Other threads see it only after a barrier from now."""
        del self._cells[element]
        self.write(element, value, accessor)

    def add(self, element: Element, value: Any, accessor: Accessor) -> None:
        """An atomic addition, which races with anything but another."""
        self._record_access(element, accessor, "adds to", ("writes", "reads"))
        self._cells[element] = operation("add", self.buffer.dtype)(self.peek(element, "adds to"), value)

    def elements(self) -> list[Element]:
        return list(itertools.product(*map(range, self.shape)))

    def as_array(self, cells: list[Any]) -> NDArray[Any]:
        return np.array(cells, self.buffer.dtype.numpy).reshape(self.shape)

    def result(self) -> NDArray[Any]:
        """The whole of an output."""
        if self._initial is None and len(self._cells) < math.prod(self.shape):
            missing = next(element for element in self.elements() if element not in self._cells)
            raise CinnError(f"The output element {self.label(missing)} is never written.")
        return self.as_array([self.peek(element) for element in self.elements()])

    def _check_range(self, element: Element, verb: str) -> None:
        for position, extent in zip(element, self.shape, strict=True):
            if not 0 <= position < extent:
                raise Violation(f"{verb} {self.label(element)}, which is out of range for the shape {self.shape}")

    def _record_access(self, element: Element, accessor: Accessor, verb: str, conflicts: tuple[str, ...]) -> None:
        for earlier_verb in conflicts:
            for earlier in self._accesses[earlier_verb].get(element, ()):
                if earlier is not accessor and (racers := find_race(earlier, accessor)):
                    raise Violation(
                        f"has a race on {self.label(element)} between {racers}: "
                        f"the first {earlier_verb} it and the second {verb} it"
                    )
        same_kind = self._accesses[verb].setdefault(element, [accessor])
        if same_kind[-1] is not accessor:
            same_kind.append(accessor)
