"""Tuning records, stored as JSON Lines. Every later version of cinnpy must be able to read format version 1.

Each line is appended with a single write, so processes can share a file, and a torn write damages only that line.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import warnings
import weakref
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cinnpy.backends import cache
from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.cost.processor import features_of
from cinnpy.ir import serialize
from cinnpy.ir.errors import ArgumentError, CinnError, ScheduleError
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support import settings
from cinnpy.schedule import Trace
from cinnpy.scheduling import Schedule

FORMAT, VERSION = "cinnpy.tuning", 1
_VALUE_START = re.compile(r"[^\s\[\],]")  # skips a list's brackets and commas, so a truncated list can be read
watchers: set[weakref.WeakMethod[Callable[[], None]]] = set()  # called when a search in this process ends


@dataclass(frozen=True)
class Record:
    """One measured schedule. Only the final result of a search has a `budget`: the search's time limit in seconds."""

    trace: str
    choices: Mapping[str, Any]
    rule: str  # the digest of the baseline trace that it was timed against
    ratio: float  # its time divided by the baseline's, or infinity if it failed
    failure: str | None = None
    budget: float | None = None

    def replayed(self, module: Module) -> Schedule | None:
        """None if a step is now refused."""
        schedule = Schedule(module)
        try:
            Trace.from_json(self.trace).apply(schedule)
        except ScheduleError:
            return None
        return schedule


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def key_of(module: Module, sizes: Sequence[int]) -> dict[str, Any]:
    """`sizes` are the values of the module's symbolic sizes, in the order of its signature."""
    return {
        "name": module.name,
        "program": digest(serialize.fingerprint(module)),
        "sizes": list(sizes),
        "processor": features_of(module.target)[0],
        "threads": get_num_threads(),
    }


def tuned(module: Module, path: str | os.PathLike[str]) -> Schedule | None:
    """The result of the last search in the file for this module, which has constant sizes, on this machine."""
    results = [x for x in Records(key_of(module, ()), path, creates=False).read() if x.budget is not None]
    schedule = results[-1].replayed(module) if results else None
    if results and schedule is None:
        warnings.warn(f"The schedule of {module.name} in {path} is now refused, so the rules make one.", stacklevel=1)
    return schedule


def announce_result() -> None:
    for reference in list(watchers):
        if (watcher := reference()) is None:
            watchers.discard(reference)
        else:
            watcher()


def canonical(trace: str) -> str:
    """A trace's JSON in normalised form, so that it compares equal after being stored and read back."""
    return json.dumps(json.loads(trace))


class Records:
    """The records for one `key`, kept in the user's file or, by default, in a file per key in the cache folder."""

    def __init__(self, key: Mapping[str, Any], path: str | os.PathLike[str] | None, creates: bool = True) -> None:
        """With `creates`, the file is made if it is missing."""
        if not isinstance(path, str | os.PathLike | None):
            raise ArgumentError(f"records must be the path of a file, not {path!r}.")
        self._key = dict(key)
        self._path: Path | None = None
        self._why_read_only: str | None = None
        if path is None and not settings.switch("CINNPY_CACHE", default=True):
            return
        try:
            self._path = _default_path(key) if path is None else Path(path).expanduser()
            if creates:
                self._path.parent.mkdir(0o700 if path is None else 0o777, parents=True, exist_ok=True)
                self._path.open("ab").close()
        except (OSError, RuntimeError, ValueError, CinnError) as error:
            if os.path.isfile(self._path or ""):  # it can still be read
                return
            problem = f"The tuning records cannot be kept in {path or 'the cache folder'}: {error}"
            if path is not None:
                raise ArgumentError(problem) from None
            warnings.warn(problem, stacklevel=3)
            self._path = None

    def read(self) -> list[Record]:
        """Reads the records, and warns of any that are unreadable. If the file is not JSON Lines, `add` is disabled."""
        try:
            content = self._path.read_bytes() if self._path else b""
        except OSError as error:
            warnings.warn(f"The tuning records in {self._path} cannot be read: {error.strerror}.", stacklevel=3)
            self._path = None
            return []
        values, unit = _parse_lines(content), "line"
        if values is None:
            values, unit = _parse_document(content), "item"
            self._why_read_only = "it is not UTF-8 text with one record on each line"
        records = {number: _parse_record(value) for number, value in values.items()}
        if bad := [str(number) for number, record in records.items() if record is None]:
            places = f"{unit}{'s' * (len(bad) > 1)} {', '.join(bad[:5])}{', ...' * (len(bad) > 5)}"
            warnings.warn(
                f"Skipping {places} of {self._path}: damaged, not tuning records, or from a later cinnpy.", stacklevel=3
            )
        return [record for number, record in records.items() if record and values[number]["key"] == self._key]

    def add(self, record: Record) -> None:
        if self._path is None:
            return
        if self._why_read_only:
            self._stop_adding(self._why_read_only)
            return
        fields = vars(record) | {"trace": json.loads(record.trace), "ratio": None if record.failure else record.ratio}
        line = json.dumps({"format": FORMAT, "version": VERSION, "key": self._key, **fields}).encode() + b"\n"
        try:
            with self._path.open("a+b", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write(b"\n" * is_torn + line)
        except OSError as error:
            self._stop_adding(error.strerror)

    def _stop_adding(self, cause: str | None) -> None:
        warnings.warn(f"Tuning goes on, but cannot add to {self._path}: {cause}.", stacklevel=3)
        self._path = None


def _parse_lines(content: bytes) -> dict[int, Any] | None:
    """Parses JSON Lines by line number, with None for an invalid line. Returns None if the file is not JSON Lines."""
    lines = {k: x for k, line in enumerate(content.splitlines(), 1) if (x := line.removeprefix(BOM_UTF8).strip())}
    values: dict[int, Any] = dict.fromkeys(lines)
    for number, line in lines.items():
        with contextlib.suppress(ValueError, RecursionError):
            values[number] = json.loads(line.decode())
    start = json.dumps({"format": FORMAT})[:-1].encode()
    is_only_torn = all(len(line) > 1 and start.startswith(line[: len(start)]) for line in lines.values())
    is_list = content.removeprefix(BOM_UTF8).lstrip().startswith(b"[")
    return values if is_only_torn or (not is_list and any(map(_parse_record, values.values()))) else None


def _parse_document(content: bytes) -> dict[int, Any]:
    """Parses a file that was re-saved as UTF-16, indented, or as a list. A final None marks a damaged remainder."""
    text = content.decode(json.detect_encoding(content), errors="replace")
    decoder, values, end = json.JSONDecoder(), list[Any](), 0
    while found := _VALUE_START.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            values.append(None)
            break
        values.append(value)
    return dict(enumerate(values, 1))


def _parse_record(value: Any) -> Record | None:
    """The record in a JSON value, or None if it is damaged or from a later format version."""
    match value:
        case {
            "version": 1,
            "key": dict(),
            "trace": dict(trace),
            "choices": dict(choices),
            "rule": str(rule),
            "ratio": int() | float() | None as ratio,
            "failure": str() | None as failure,
            "budget": int() | float() | None as budget,
        } if value.get("format") == FORMAT and (ratio is None or ratio > 0):
            return Record(json.dumps(trace), choices, rule, ratio or math.inf, failure, budget)
    return None


def _default_path(key: Mapping[str, Any]) -> Path:
    return cache.location() / "tuning" / f"{digest(json.dumps(key))}.jsonl"
