"""Writes docs/primitives.md and docs/api.md from the docstrings: `make docs`."""

import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cinnpy as cn
from cinnpy import ops
from cinnpy.ir.support.caching import cached_property
from cinnpy.jit import Jitted
from cinnpy.schedule.trace import PRIMITIVES

NOTICE = "<!-- Written by tools/write_reference.py. Edit the docstrings, then run `make docs`. -->"

# By the file that defines them, so that only a new file needs an entry here.
FAMILIES = {
    "Loops": ["loops", "skewing"],
    "Execution": ["execution", "instructions"],
    "Placement": ["placement", "inlining", "windows"],
    "Memory": ["memory", "padding", "shared_tiles", "prefetching"],
    "Reductions": ["reductions", "matmuls"],
}
SECTIONS = {
    "Defining tensors": ["language.tensor", "language.value", "language.stages"],
    "Reductions": ["language.reductions"],
    "Reducers and recurrences": ["language.reducers", "language.cycles"],
    "Elementwise functions": ["language.functions", "language.random"],
    "Gradients": ["autodiff"],
    "Lowering": ["language.lowering", "language.group", "ir.target", "ir.nodes.module", "ir.nodes.lowered"],
    "Scheduling": ["scheduling", "schedule", "language.instruction"],
    "Running": ["compiler", "backends"],
    "Without a hand schedule": ["jit", "auto", "tuning"],
    "Errors": ["ir.errors"],
}
TABULATED = ("Reductions", "Elementwise functions", "Errors")


def grouped(things: dict[str, Any], groups: dict[str, list[str]], package: str) -> dict[str, dict[str, Any]]:
    result, left = {}, dict(things)
    for title, files in groups.items():
        prefixes = [f"{package}.{file}." for file in files]
        names = [name for prefix in prefixes for name, x in things.items() if f"{x.__module__}.".startswith(prefix)]
        result[title] = {name: left.pop(name) for name in names}
    if left:
        raise SystemExit(f"No section lists the file of {', '.join(f'{x.__module__}.{k}' for k, x in left.items())}.")
    return result


def call_of(name: str, function: Any) -> str:
    """The call as a user writes it, without annotations."""
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name not in ("self", "cls")]
    return f"{name}{inspect.Signature([x.replace(annotation=x.empty) for x in parameters])}"


def prose_of(thing: Any) -> str:
    return inspect.getdoc(thing) or ""


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def table(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join([f"| {heading} | |", "|---|---|", *[f"| `{cell(call)}` | {cell(text)} |" for call, text in rows]])


def members_of(cls: type) -> Iterator[tuple[str, str]]:
    for name, member in inspect.getmembers(cls):
        if name.startswith("_") or (cls is cn.Schedule and name in PRIMITIVES):
            continue
        if isinstance(member, property | cached_property):
            yield name, prose_of(member)
        elif inspect.isroutine(member) and member.__doc__:
            yield call_of(name, member), prose_of(member)


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if thing not in (cn.Tensor, cn.Module, cn.LoweredFunc, cn.Kernel, cn.Trace, Jitted):  # which users never construct
        yield f"`{call_of(f'cn.{name}', thing)}`"
    yield prose_of(thing)
    members = dict(members_of(thing)) if inspect.isclass(thing) else {}
    if described := [(member, text) for member, text in members.items() if text]:
        yield table("Member", described)
    if plain := [f"`{member}`" for member, text in members.items() if not text]:
        yield f"It also has {', '.join(plain)}."


def api() -> str:
    public = {name: getattr(cn, name) for name in sorted(cn.__all__) if callable(getattr(cn, name))}
    sections = grouped(public | {"Jitted": Jitted}, SECTIONS, "cinnpy")
    titles = [*sections, "Operators on whole tensors"]
    parts = [
        "# API",
        NOTICE,
        "Everything that `import cinnpy as cn` gives. The steps of a schedule are in [primitives.md](primitives.md).",
        " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in titles),
    ]
    for title, things in sections.items():
        parts.append(f"## {title}")
        if title in TABULATED:
            rows = [(name if inspect.isclass(x) else call_of(name, x), prose_of(x)) for name, x in things.items()]
            parts.append(table("In `cn`", rows))
        else:
            parts += [part for name, thing in things.items() for part in entry(name, thing)]
    rows = [(call_of(name, getattr(ops, name)), prose_of(getattr(ops, name))) for name in ops.__all__]
    return "\n\n".join([*parts, f"## {titles[-1]}", prose_of(ops), table("In `cn.ops`", rows)]) + "\n"


def primitives() -> str:
    families = grouped(
        {name: getattr(cn.Schedule, name) for name in PRIMITIVES}, FAMILIES, "cinnpy.schedule.primitives"
    )
    index = [f"| {title} | {', '.join(f'[{x}](#{x})' for x in steps)} |" for title, steps in families.items()]
    parts = [
        "# Schedule primitives",
        NOTICE,
        "These are the methods of a `Schedule`, here called `s`. A test makes each call and compares the IR shown.",
        re.split(r"\n\n", prose_of(cn.Schedule), maxsplit=1)[1],
        "\n".join(["| Family | Primitives |", "|---|---|", *index]),
    ]
    for title, steps in families.items():
        parts.append(f"## {title}")
        for name, step in steps.items():
            parts += [f"### {name}", f"`{call_of(f's.{name}', step)}`", prose_of(step)]
    return "\n\n".join(parts) + "\n"


PAGES = {"primitives.md": primitives, "api.md": api}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (Path(__file__).parent.parent / "docs" / page).write_text(write(), encoding="utf-8")
