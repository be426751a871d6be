"""CINNPY_DUMP_IR: one numbered file for each schedule step and pass, then the emitted code."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cinnpy.ir.errors import CinnError
from cinnpy.ir.support import settings

# Takes a module's name, the label of a step or pass, its text, its suffix, and the seconds that it took.
Listener = Callable[[str, str, Callable[[], str], str, float], None]

_next_number: dict[Path, int] = {}
_listeners: list[Listener] = []
_started = 0.0


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Meanwhile, dumps go to `listener` and not to files."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def start_clock() -> None:
    """Marks the start of the work that the next dump will show. Each dump marks the start of the next."""
    global _started
    _started = time.perf_counter()


def is_dumping() -> bool:
    return bool(os.environ.get("CINNPY_DUMP_IR"))


def dump(module_name: str, label: str, text: Callable[[], str], suffix: str = "py") -> None:
    """Writes `text()` if dumps are on."""
    if _listeners:
        _listeners[-1](module_name, label, text, suffix, time.perf_counter() - _started)
        start_clock()
    elif folder := settings.folder("CINNPY_DUMP_IR"):
        write_dump(folder.absolute(), module_name, label, text(), suffix)


def write_dump(folder: Path, module_name: str, label: str, text: str, suffix: str) -> None:
    """Numbers go on from the folder's last, so that nothing in it is overwritten."""
    name = re.sub(r"\W", "_", f"{module_name[:60]}_{label}", flags=re.ASCII)
    content = text.rstrip("\n") + "\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if folder not in _next_number:
            taken = [int(found[0]) for path in folder.iterdir() if (found := re.match(r"\d+(?=_)", path.name))]
            _next_number[folder] = max(taken, default=-1) + 1
        for number in itertools.count(_next_number[folder]):
            path = folder / f"{number:04}_{name}.{suffix}"
            if not path.exists():
                _next_number[folder] = number + 1
                path.write_text(content, encoding="utf-8")
                return
    except OSError as error:
        raise CinnError(f"CINNPY_DUMP_IR names {folder}, which cannot be written to: {error}") from error
