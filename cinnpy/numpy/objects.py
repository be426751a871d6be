"""Notices changes to Python's objects, which happen only while a function is traced and not when its kernel runs."""

from __future__ import annotations

import sys
import types
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from cinnpy.numpy.arrays import Array, Scalar, Traced
from cinnpy.numpy.operands import is_weak
from cinnpy.numpy.recording import Recorder, current, refusal, users_line


def is_scalar(value: Any) -> bool:
    return isinstance(value, Scalar) or (
        not isinstance(value, Traced) and (is_weak(value) or isinstance(value, np.number | np.bool_))
    )


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Array) and isinstance(b, Array):
        return a.is_same_view(b)
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return a.node is b.node and a.is_weak == b.is_weak
    is_plain = type(a) is type(b) and (is_scalar(a) or type(a) is str)
    return a is b or (is_plain and repr(a) == repr(b))


def contents(roots: Iterable[Any]) -> list[object]:
    """The identities of all that is in these containers and objects."""
    found: list[object] = []
    seen, pending = set[int](), list(roots)
    while pending:
        value = pending.pop()
        if isinstance(value, Traced | types.ModuleType | type) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            found.append(zlib.crc32(value.tobytes()))
        elif items := _items(value):
            found.append([*map(_Identity, items)])
            pending += items
    return found


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | deque | bytearray):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        return list(value.__closure__ or ())
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    package = type(value).__module__.partition(".")[0]
    if package in (*sys.stdlib_module_names, "cinnpy") and not isinstance(value, types.SimpleNamespace):
        return []  # such as a logger, which keeps caches
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots]


class _Identity:
    """Keeps the object alive, so that another cannot take its address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and is_same(self.value, other.value)


def watched(value: Any, line: str = "") -> Any:
    """An object from outside the function, which must be the same when the trace ends."""
    trace = current()
    if id(value) not in trace.watched and _is_changeable(value):
        trace.watched[id(value)] = value, contents([value]), line or users_line()
    return value


def _is_changeable(value: Any) -> bool:
    return not isinstance(value, Traced) and (isinstance(value, list | dict | set | deque) or bool(_items(value)))


def check_watched(trace: Recorder) -> None:
    for value, before, line in trace.watched.values():
        if contents([value]) != before:
            raise refusal(
                f"the function changes a {type(value).__name__} from outside it, which a kernel cannot do",
                "Change arrays that are arguments, as in a[...] = b, and return the other values.",
                line,
            )
