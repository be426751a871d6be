"""Fixes that change earlier steps. Each is Python that rewinds a schedule called `s`, and takes the steps anew."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import index
from cinnpy.ir.nodes.stmt import For
from cinnpy.schedule import Schedule
from cinnpy.schedule.trace import LoopRef, Step, Trace

Changes = Mapping[int, Sequence[Step]]  # by position in the trace, the steps that take its place
Then = Callable[[Schedule], object]

_PLACEMENTS = ("compute_at", "reverse_compute_at", "simple_compute_at")


def steps_of(s: Schedule) -> Sequence[Step]:
    return s.trace._steps


def applied(s: Schedule, fix: str) -> Schedule | None:
    """Runs the very text that would be offered, on a copy."""
    try:
        exec(fix, {"s": (trial := s.copy())})
    except ScheduleError:
        return None
    return trial


def edited(s: Schedule, changes: Changes, then: Then | None = None) -> str:
    """Empty if a new step is refused. An old one that no longer fits is left out."""
    steps = steps_of(s)
    first, trial = min(changes, default=len(steps)), s.copy()
    if changes:
        trial.rewind(first)
    for position in range(first, len(steps)):
        try:
            Trace(changes.get(position, [steps[position]])).apply(trial)
        except ScheduleError:
            if position in changes:
                return ""
    try:
        if then is not None:
            then(trial)
    except ScheduleError:
        return ""
    return "\n".join([*[f"s.rewind({first})"] * bool(changes), *str(Trace(steps_of(trial)[first:])).splitlines()])


def replaced_by(s: Schedule, other: Schedule) -> str:
    return "\n".join([*["s.rewind(0)"] * bool(steps_of(s)), *str(other.trace).splitlines()])


def resized(s: Schedule, loop: For, sizes: Callable[[int], Iterable[int]]) -> Iterator[str]:
    """For each of `sizes(extent)`, gives that extent to a loop that a step has split off."""
    extent = index.as_int(loop.stop) or 0
    for position, step in enumerate(steps_of(s)):
        for part in [k for k, x in enumerate(step.loops_made) if x.identity is loop.var]:
            for size in dict.fromkeys(x for x in sizes(extent) if x not in (0, extent)):
                if (changed := _with_factor(step, part, size)) is not None:
                    yield edited(s, {position: [changed]})


def _with_factor(step: Step, part: int, size: int) -> Step | None:
    key = {("tile", 2): "fa", ("tile", 3): "fb", ("vectorize", 1): "factor", ("unroll", 1): "factor"}.get(
        (step.name, part)
    )
    if key is not None:
        return replace(step, arguments=step.arguments | {key: size})
    factors = list(step.arguments.get("factors", ()))
    if step.name != "split" or factors[part] in (-1, None) or not {-1, None} & set(factors):
        return None
    factors[part] = size
    return replace(step, arguments=step.arguments | {"factors": factors})


def without(s: Schedule, is_dropped: Callable[[Step], bool]) -> dict[int, list[Step]]:
    return {position: [] for position, step in enumerate(steps_of(s)) if is_dropped(step)}


def unmarked(s: Schedule, loop: For) -> dict[int, list[Step]]:
    """Takes back a loop's `vectorize` or `unroll`, and the split that it made, if any."""
    return without(s, lambda step: step.name == loop.kind and any(x.identity is loop.var for x in _loops_of(step)))


def unplaced(s: Schedule, block: str) -> dict[int, list[Step]]:
    return without(s, lambda step: step.name in (*_PLACEMENTS, "store_at") and step.arguments["block"] == block)


def unshaped(s: Schedule, block: str, depth: int) -> dict[int, list[Step]]:
    """Takes back the steps on a block's own loops, which start at `depth`, and the copies that it reads and writes."""

    def is_own(step: Step) -> bool:
        loops = [x for x in _loops_of(step) if x.block]
        is_on_loops = bool(loops) and all(x.block == block and x.position >= depth for x in loops)
        return is_on_loops or (step.name.startswith("cache_") and step.arguments["block"] == block)

    return without(s, is_own)


def _loops_of(step: Step) -> list[LoopRef]:
    given = [x for value in step.arguments.values() for x in (value if isinstance(value, list) else [value])]
    return [x for x in (*given, *step.loops_made) if isinstance(x, LoopRef)]
