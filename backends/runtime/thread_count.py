"""How many threads parallel loops use."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from cinnpy.ir.errors import ArgumentError

MAX_THREADS = 1024

_count: int | None = None
_watchers: list[Callable[[int], None]] = []


def get_num_threads() -> int:
    """The most threads that a parallel loop runs on, its caller included.

    Until it is set, that is `CINNPY_NUM_THREADS`, or else the CPUs that affinity and the cgroup quota allow.
    """
    global _count
    if _count is None:
        text = os.environ.get("CINNPY_NUM_THREADS", "").strip()
        given = int(text) if text.isdecimal() and len(text) < 100 else text
        _count = _checked(given, "CINNPY_NUM_THREADS") if text else usable_cpus()
    return _count


def set_num_threads(count: int) -> None:
    """Sets the number of threads for the parallel loops that start from now on, in the whole process."""
    global _count
    _count = _checked(count, "The number of threads")
    for watcher in _watchers:
        watcher(_count)


def watch(watcher: Callable[[int], None]) -> None:
    """Tells `watcher` the number of threads, now and whenever it is set."""
    _watchers.append(watcher)
    watcher(get_num_threads())


def usable_cpus(root: Path = Path("/")) -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(visible, MAX_THREADS, *_quotas(root))


def _checked(count: object, subject: str) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= int(count) <= MAX_THREADS:
        raise ArgumentError(f"{subject} must be a whole number from 1 to {MAX_THREADS}, not {count!r}.")
    return int(count)


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quota of this process's cgroup and of each above it, in version 2's files or version 1's."""
    groups = [Path("/")]
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups += [Path(path), *Path(path).parents]
    for group in dict.fromkeys(groups):
        for mount, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            folder = root / "sys/fs/cgroup" / mount / str(group).lstrip("/")
            with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)
