"""Replacements for parts of the standard library that are not safe against `fork` or Ctrl-C."""

import functools
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """Python 3.11's holds a lock while it computes, which a child forked meanwhile would wait on for ever.

    Threads that race may each compute the value, and all get the one that was stored first.
    """

    if not TYPE_CHECKING:  # which keeps the overloads of the base class

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


class _Entry(weakref.ref[Any]):
    __slots__ = ("key",)
    key: Hashable


class WeakTable:
    """A `WeakValueDictionary` that runs no Python code when a value dies: a KeyboardInterrupt there would be lost.

    Writers must hold a lock.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._dead: list[Any] = []

    def get(self, key: Hashable) -> Any:
        entry = self._entries.get(key)
        return None if entry is None else entry()

    def __setitem__(self, key: Hashable, value: object) -> None:
        while self._dead:
            dead: _Entry = self._dead.pop()
            if self.get(dead.key) is None:  # or else the key has a new value by now
                self._entries.pop(dead.key, None)
        entry = _Entry(value, self._dead.append)
        entry.key = key
        self._entries[key] = entry


class WeakSet:
    """A `weakref.WeakSet` that, like `WeakTable`, runs no Python code when a member dies."""

    def __init__(self) -> None:
        self._members: set[weakref.ref[Any]] = set()

    def add(self, member: object) -> None:
        self._members.add(weakref.ref(member, self._members.discard))

    def __contains__(self, member: object) -> bool:
        return weakref.ref(member) in self._members
