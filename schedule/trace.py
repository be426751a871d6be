"""The record of a schedule's steps: printed as Python, stored as JSON, and replayed on another schedule."""

from __future__ import annotations

import inspect
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Var
from cinnpy.ir.expr.printer import Names
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.index_map import IndexMap
from cinnpy.schedule.refusal import Refusal, suggestion

FORMAT, VERSION = "cinnpy.trace", 1
PRIMITIVES: dict[str, inspect.Signature] = {}  # filled by the `primitive` decorator


class Replayable(Protocol):
    """What a trace needs of a schedule: these methods, and one for each primitive."""

    def copy(self) -> Self: ...

    def get_loops(self, block: str) -> list[Loop]: ...


@dataclass(frozen=True)
class LoopRef:
    """Loop number `position` of `block`, at the time of the step. `identity` is shared by all mentions of one loop."""

    block: str
    position: int
    name: str = field(compare=False)
    identity: Var = field(compare=False)


@dataclass(frozen=True)
class Step:
    name: str
    arguments: dict[str, Any]
    loops_made: tuple[LoopRef, ...] = field(default=(), compare=False)
    returns_one: bool = field(default=False, compare=False)


class Trace:
    """The steps of a schedule. `str(trace)` is Python that repeats them on a schedule called `s`."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self._steps = tuple(steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self._steps == other._steps

    def __hash__(self) -> int:
        return hash(tuple(step.name for step in self._steps))

    def __reduce__(self) -> tuple[Any, ...]:
        return Trace.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        names, known = Names(), set[Var]()
        names.fresh("s")

        def text(value: object) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            if isinstance(value, LoopRef):
                return names.of(value.identity)
            return (
                json.dumps(value, ensure_ascii=False) if isinstance(value, str) and value.isprintable() else repr(value)
            )

        for step in self._steps:
            for ref in _loop_refs(step.arguments.values()):
                if ref.identity not in known:
                    known.add(ref.identity)
                    yield f"{text(ref)} = s.get_loops({text(ref.block)})[{ref.position}]"
            order = list(PRIMITIVES[step.name].parameters)
            given = [(key, text(step.arguments[key])) for key in order if key in step.arguments]
            passed = [value if order[k] == key else f"{key}={value}" for k, (key, value) in enumerate(given)]
            known.update(ref.identity for ref in step.loops_made)
            made = ", ".join(map(text, step.loops_made)) + "," * (len(step.loops_made) == 1 and not step.returns_one)
            yield f"{made}{' = ' if made else ''}s.{step.name}({', '.join(passed)})"

    def apply(self, schedule: Replayable) -> None:
        """Repeats the steps on `schedule`. If one is refused, none is kept."""
        if not hasattr(schedule, "_history"):
            raise ScheduleError(f"A trace is applied to a Schedule, not to {type(schedule).__name__}.")
        trial = schedule.copy()
        for number, step in enumerate(self._steps, 1):
            try:
                getattr(trial, step.name)(**{key: _resolved(x, trial) for key, x in step.arguments.items()})
            except ScheduleError as error:
                raise ScheduleError(f"Step {number} of the trace does not fit this module. {error}") from None
        vars(schedule).update(vars(trial))

    def to_json(self) -> str:
        """The trace as text, which every later version will read."""
        numbers: dict[Var, int] = {}

        def encoded(value: object) -> object:
            if isinstance(value, LoopRef):
                named = {"name": value.name, "id": numbers.setdefault(value.identity, len(numbers))}
                return {"block": value.block, "position": value.position, **named} if value.block else named
            if isinstance(value, list | tuple):
                return [encoded(each) for each in value]
            return value.text if isinstance(value, IndexMap) else value

        steps = []
        for step in self._steps:
            entry: dict[str, object] = {"step": step.name, "args": {k: encoded(x) for k, x in step.arguments.items()}}
            if step.loops_made:
                entry["gives"] = encoded(step.loops_made[0] if step.returns_one else step.loops_made)
            steps.append(f"\n  {json.dumps(entry)}")
        return f'{{"format": "{FORMAT}", "version": {VERSION}, "steps": [{",".join(steps)}\n]}}'

    @staticmethod
    def from_json(text: str | bytes) -> Trace:
        """Reads what `to_json` wrote. No code is run."""
        if not isinstance(text, str | bytes | bytearray) or (isinstance(text, str) and text.endswith(".json")):
            raise ScheduleError(
                f"from_json takes the text of a trace, as in Path(name).read_bytes(), not {text!r:.80}."
            )
        try:
            data = json.loads(
                text.removeprefix("\ufeff") if isinstance(text, str) else text,
                object_pairs_hook=_object,
                parse_float=_number,
            )
        except (ValueError, RecursionError) as error:
            raise ScheduleError(f"The trace is damaged: it is not JSON ({error}).") from None
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ScheduleError(f'This is not a trace: it lacks "format": "{FORMAT}".')
        version, steps = data.get("version"), data.get("steps")
        if type(version) is int and version > VERSION:
            raise ScheduleError(f"The trace has version {version}, and this cinnpy reads up to {VERSION}. Upgrade it.")
        if type(version) is not int or version < 1 or not isinstance(steps, list):
            raise ScheduleError('The trace is damaged: it needs a "version" and a list of "steps".')
        decoder = _Decoder()
        decoded = []
        for number, entry in enumerate(steps, 1):
            try:
                decoded.append(decoder.step(entry))
            except Refusal as refusal:
                cause = f"{refusal.problem}. {refusal.advice}".strip()
                raise ScheduleError(f"The trace is damaged at step {number}: {cause}") from None
        return Trace(decoded)


def _number(text: str) -> int | float:
    """Reads 8.0 as 8, since some JSON tools write every number with a decimal point."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ScheduleError(f"The trace is damaged: an object has {json.dumps(key[:80])} twice.")
    return dict(pairs)


class _Decoder:
    def __init__(self) -> None:
        self._identities: dict[int, Var] = {}

    def step(self, entry: object) -> Step:
        match entry:
            case {"step": str(name), "args": dict(arguments), **rest}:
                if name not in PRIMITIVES:
                    raise Refusal(f"there is no primitive called {name!r}", suggestion(name, PRIMITIVES))
                try:
                    in_order = PRIMITIVES[name].bind(**arguments).arguments
                except TypeError as error:
                    raise Refusal(f"{name} cannot be called so ({error})") from None
                gives = rest.get("gives", [])
                made = tuple(self._loop(x, placed=False) for x in (gives if isinstance(gives, list) else [gives]))
                values = {key: self._argument(key, value) for key, value in in_order.items()}
                return Step(name, values, made, not isinstance(gives, list))
        raise Refusal('it needs a "step" and its "args"')

    def _argument(self, key: str, value: object) -> object:
        match key, value:
            case "loop" | "a" | "b" | "outer" | "inner", _:
                return self._loop(value, placed=True)
            case "loops", list(loops):
                return [self._loop(loop, placed=True) for loop in loops]
            case "fn", str(text):
                axes, indices = IndexMap(text).parsed()
                return IndexMap.spelling(axes, indices)
            case "block" | "tensor" | "memory" | "axis" | "instruction" | "dtype", str():
                return value
            case "factors" | "multiples", list(factors) if all(
                factor is None or type(factor) is int for factor in factors
            ):
                return value
            case _, bool():
                pass
            case _, int() | None if key not in ("loops", "fn", "block", "tensor", "memory", "factors", "instruction"):
                return value
        raise Refusal(f"{key} cannot be {str(value)[:80]}")

    def _loop(self, value: Any, placed: bool) -> LoopRef:
        match value if placed else isinstance(value, dict) and {**value, "block": "", "position": 0}:
            case {"block": str(block), "position": int(position), "name": str(name), "id": int(number)} if (
                position >= 0 and not isinstance(position, bool)
            ):
                return LoopRef(block, position, name, self._identities.setdefault(number, Var(name)))
        raise Refusal(f"{str(value)[:80]} does not name a loop")


def _loop_refs(values: Iterable[object]) -> list[LoopRef]:
    return [x for value in values for x in (value if isinstance(value, list) else [value]) if isinstance(x, LoopRef)]


def _resolved(value: object, schedule: Replayable) -> object:
    if isinstance(value, list):
        return [_resolved(each, schedule) for each in value]
    if not isinstance(value, LoopRef):
        return value
    loops = schedule.get_loops(value.block)
    if value.position >= len(loops):
        raise ScheduleError(f"It needs loop number {value.position} of {value.block}, which has {len(loops)}.")
    return loops[value.position]
