"""What the tuner searches: the decisions of the rules, or those of a user's function."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cinnpy.auto import Choices
from cinnpy.ir.errors import ArgumentError, CinnError, ScheduleError
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.module import Module
from cinnpy.scheduling import Schedule, schedule_with

Choose = Callable[[str, Iterable[Any]], Any]
ScheduleFunction = Callable[[Schedule, Choose], object]


class RuleSpace:
    refusal: type[Exception] = CinnError  # what discards one candidate

    def __init__(self, module: Module, sizes: Mapping[Var, int]) -> None:
        self._module, self._sizes = module, sizes

    def schedule(self, choices: Choices) -> Schedule:
        return schedule_with(self._module, choices, self._sizes)

    def identity(self, offered: Mapping[str, object]) -> str:
        """What tells this space from another with the same baseline."""
        return ""


class UserSpace:
    refusal: type[Exception] = ScheduleError

    def __init__(self, module: Module, function: ScheduleFunction) -> None:
        if not callable(function):
            raise ArgumentError(f"schedule must be a function of (s, choose), not {type(function).__name__}.")
        self._module, self._function = module, function

    def schedule(self, choices: Choices) -> Schedule:
        made: dict[str, Any] = {}

        def choose(name: str, options: Iterable[Any]) -> Any:
            listed = list(options) if isinstance(options, Iterable) and not isinstance(options, str) else []
            if not isinstance(name, str) or not listed:
                raise ArgumentError(f"choose takes a name and a list of options, not {name!r} and {options!r}.")
            labels = _labels(listed)
            if set(choices.offered.get(name, labels)) != set(labels):
                raise ArgumentError(f"choose was called twice for {name!r}, with other options. Give each a name.")
            made[name] = listed[labels.index(choices.pick(name, labels[0], labels))]
            return made[name]

        s = Schedule(self._module)
        try:
            returned = self._function(s, choose)
        except Exception as error:
            error.add_note(
                f"The choices were {', '.join(f'{k}={x!r}' for k, x in made.items()) or 'still to be made'}."
            )
            raise
        if isinstance(returned, Schedule) and returned._state.initial.module is not self._module:
            raise ArgumentError("The schedule function returned a schedule of another module. Apply the steps to s.")
        return returned if isinstance(returned, Schedule) else s

    def identity(self, offered: Mapping[str, object]) -> str:
        source = ""
        with contextlib.suppress(OSError, TypeError):  # its options and its baseline still tell most functions apart
            source = inspect.getsource(self._function)
        return f"{source} {offered}"


Space = RuleSpace | UserSpace


def _labels(options: list[Any]) -> list[Any]:
    """The options as a record holds them. They must differ from each other, and be the same in every process."""
    labels = [x if type(x) in (int, str) else repr(x) for x in options]
    is_stable = len(set(labels)) == len(set(map(id, options))) and not any(" at 0x" in str(x) for x in labels)
    return labels if is_stable else [f"option {k}" for k in range(len(options))]
