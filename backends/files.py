"""Atomic file writes: a reader never sees a partly written file."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from pathlib import Path


def write_files(contents: Mapping[Path, bytes], mode: int = 0o666) -> None:
    """Writes all the contents to temporary files first, and then renames each into place."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
            draft = path.with_name(f".{os.urandom(8).hex()}.draft")
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                drafts[path] = draft
                file.write(content)
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
