"""Walks over nested tuples, lists and dicts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np


def children(value: Any) -> Iterator[tuple[Any, Any]] | None:
    """The (key, item) pairs of a tuple, list or dict."""
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value) if isinstance(value, tuple | list) else None


def mapped(fn: Callable[[str, Any], Any], value: Any, name: str = "") -> Any:
    """A tree map: replaces each leaf of nested tuples, lists and dicts with `fn(name, leaf)`."""
    if (pairs := children(value)) is None:
        return fn(name, value)
    items = {key: mapped(fn, item, f"{name}_{key}") for key, item in pairs}
    if isinstance(value, dict):
        return items
    return type(value)(*items.values()) if hasattr(value, "_fields") else type(value)(items.values())


def holds_only_arrays(container: Any) -> bool:
    """A sequence of hundreds of arrays is then walked with no Python call for each."""
    return not isinstance(container, dict) and set(map(type, container)) == {np.ndarray}


def leaves(value: Any) -> list[Any]:
    pairs = children(value)
    if pairs is None:
        return [value]
    if holds_only_arrays(value):
        return list(value)
    return list(itertools.chain.from_iterable([leaves(item) for _, item in pairs]))
