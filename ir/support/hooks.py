"""Dependency inversion, for the few public methods of a low layer that a higher layer implements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Hook(Generic[P, R]):
    """A function that is declared where it is called, and defined higher up. Importing cinnpy defines them all."""

    _function: Callable[P, R]

    def define(self, function: Callable[P, R]) -> Callable[P, R]:
        """A decorator."""
        self._function = function
        return function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)
