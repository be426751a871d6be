"""Reads the CINNPY_ environment variables."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from cinnpy.ir.errors import CinnError

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def switch(name: str, default: bool = False) -> bool:
    """A variable that turns something on or off."""
    text = os.environ.get(name, "").strip().lower()
    if text and text not in (*_ON, *_OFF):
        warnings.warn(f"{name} must be 0 or 1, not {os.environ[name]!r}. It is taken as 1.", stacklevel=1)
    return text not in _OFF if text else default


def folder(name: str) -> Path | None:
    """A variable that names a folder, with `~` expanded."""
    text = os.environ.get(name, "")
    try:
        return Path(text).expanduser() if text else None
    except RuntimeError:
        raise CinnError(f"{name} is {text!r}, but {text.partition('/')[0]} has no home folder.") from None
