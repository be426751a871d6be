"""What tuning has found, as a file with one JSON object on each line. Every later version must read version 1.

A line is added by one write to the end, so processes can share a file, and one that is cut short loses only itself.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.locks import critical_section

FORMAT, VERSION = "cinnpy.tuning", 1


@dataclass(frozen=True)
class Record:
    """One measured schedule. The one that ends a search is its result, and has the `budget` that the search had."""

    trace: str
    choices: Mapping[str, Any]
    rule: str  # the digest of the trace that it was timed beside
    ratio: float  # its time over that one's: infinite if it failed
    failure: str | None = None
    budget: float | None = None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def canonical(trace: str) -> str:
    """The JSON of a trace, spelled as it is once it has been stored and read."""
    return json.dumps(json.loads(trace))


class Records:
    """The records with one `key`, in the user's file or else in one of their own in the cache folder."""

    def __init__(self, key: Mapping[str, Any], path: str | os.PathLike[str] | None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise ArgumentError(f"records must be the path of a file, not {path!r}.")
        self._key = dict(key)
        self._path = _default_path(key) if path is None else Path(path).expanduser()
        try:
            if self._path is not None:
                self._path.parent.mkdir(0o700 if path is None else 0o777, parents=True, exist_ok=True)
                self._path.open("ab").close()
        except OSError as error:
            if path is not None and not os.path.isfile(self._path or ""):
                raise ArgumentError(f"The tuning records cannot be kept in {path}: {error.strerror}.") from None

    def read(self) -> list[Record]:
        lines: list[bytes] = []
        with contextlib.suppress(OSError):
            lines = self._path.read_bytes().splitlines() if self._path else []
        return [record for line in lines if (record := self._parsed(line)) is not None]

    def add(self, record: Record) -> None:
        if self._path is None:
            return
        fields = vars(record) | {"trace": json.loads(record.trace), "ratio": None if record.failure else record.ratio}
        line = json.dumps({"format": FORMAT, "version": VERSION, "key": self._key, **fields}).encode() + b"\n"
        try:
            with self._path.open("a+b", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write(b"\n" * is_torn + line)
        except OSError as error:
            warnings.warn(f"Tuning goes on, but cannot add to {self._path}: {error.strerror}.", stacklevel=2)
            self._path = None

    def _parsed(self, line: bytes) -> Record | None:
        """None for a line that is damaged, of another key, or of a later version."""
        try:
            data = json.loads(line)
        except (ValueError, RecursionError):
            return None
        match data:
            case {
                "version": 1,
                "trace": dict(trace),
                "choices": dict(choices),
                "rule": str(rule),
                "ratio": int() | float() | None as ratio,
                "failure": str() | None as failure,
                "budget": int() | float() | None as budget,
            } if data.get("format") == FORMAT and data.get("key") == self._key and (ratio is None or ratio > 0):
                return Record(json.dumps(trace), choices, rule, ratio or math.inf, failure, budget)
        return None


def _default_path(key: Mapping[str, Any]) -> Path | None:
    if os.environ.get("CINNPY_CACHE") == "0":
        return None
    with critical_section():
        import platformdirs

    root = os.environ.get("CINNPY_CACHE_DIR") or platformdirs.user_cache_dir("cinnpy")
    return Path(root).expanduser() / "tuning" / f"{digest(json.dumps(key))}.jsonl"
