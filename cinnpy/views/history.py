"""Each step of a schedule, with what it changed in the printed IR."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.display import MUTED, code_box, highlighted, span
from cinnpy.ir.support.dump import listening
from cinnpy.schedule.base import ScheduleBase

_CONTEXT_LINES, _SHORT_DIFF = 3, 12
_ROW = "display:block;width:max-content;min-width:100%"
_TINTS = {"+": "#2fb34430", "-": "#f0445230"}


@dataclass(frozen=True, repr=False)
class Change:
    """One step: `code` is its lines of the trace, and `before` and `after` are the modules on either side of it."""

    number: int
    code: str
    before: Module
    after: Module

    def _diff(self) -> Iterator[tuple[str, str]]:
        """The diff, as (marker, line) pairs. A long diff ignores changes of indentation."""
        old, new = repr(self.before).splitlines(), repr(self.after).splitlines()
        key = str.strip if len(set(old) ^ set(new)) > _SHORT_DIFF else str.rstrip
        matcher = difflib.SequenceMatcher(None, [*map(key, old)], [*map(key, new)], autojunk=False)
        for position, group in enumerate(matcher.get_grouped_opcodes(_CONTEXT_LINES)):
            if position:
                yield " ", "..."
            for tag, start, stop, new_start, new_stop in group:
                yield from (("-", line) for line in old[start:stop] if tag != "equal")
                yield from ((" " if tag == "equal" else "+", line) for line in new[new_start:new_stop])

    def __repr__(self) -> str:
        lines = [f"{mark} {line}" for mark, line in self._diff()] or ["  (the printed IR is the same)"]
        return "\n".join([f"# step {self.number}", self.code, *lines])

    def _repr_html_(self) -> str:
        rows = [
            f'<span style="{_ROW};background:{_TINTS.get(mark, "none")}">{mark} {highlighted(line)}</span>'
            for mark, line in self._diff()
        ]
        title = f"{span(f'{self.number}.', MUTED)} {span(self.code.splitlines()[-1], 'font-weight:600')}"
        return (
            f'<details open><summary style="font:13px monospace;cursor:pointer">{title}</summary>'
            f"{code_box(''.join(rows) or span('The printed IR is the same.', MUTED))}</details>"
        )


class History:
    """The steps of a schedule, each with its diff. Index or slice it to see only some."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self._changes = changes

    @classmethod
    def of(cls, schedule: ScheduleBase) -> Self:
        replay = type(schedule)(schedule._state.initial.module)
        replay._variables = dict(schedule._variables)
        calls = iter(schedule._history)
        changes: list[Change] = []
        lines = []
        with listening(lambda *_: None):  # these steps have been dumped once already
            for line in str(schedule.trace).splitlines():
                lines.append(line)
                if not re.match(r"\w+ = s\.get_loops\(", line):
                    before, call = replay.module, next(calls)
                    replay._run(call.method, call.arguments)
                    changes.append(Change(len(changes) + 1, "\n".join(lines), before, replay.module))
                    lines = []
        return cls(changes)

    def __len__(self) -> int:
        return len(self._changes)

    def __iter__(self) -> Iterator[Change]:
        return iter(self._changes)

    def __getitem__(self, which: int | slice) -> Change | History:
        return History(self._changes[which]) if isinstance(which, slice) else self._changes[which]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self)) or "No steps."

    def _repr_html_(self) -> str:
        return "".join(change._repr_html_() for change in self) or "No steps."
