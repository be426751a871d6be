"""A `cached_property` that takes no lock."""

import functools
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
