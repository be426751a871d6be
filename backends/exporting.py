"""Where `kernel.export` puts its files, on every target."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from cinnpy.backends.files import write_files
from cinnpy.ir.errors import ArgumentError


def export_stem(path: str | os.PathLike[str], suffixes: Collection[str]) -> Path:
    """The files' path without a suffix. `path` may be that stem, or the path of one of the files."""
    stem = Path(path)
    if stem.is_dir():
        raise ArgumentError(f"{stem} is a folder. Give the files' common name, such as {stem / 'kernel'}.")
    return stem.with_suffix("") if stem.suffix in suffixes else stem


def write_export(stem: Path, by_suffix: Mapping[str, bytes]) -> list[Path]:
    files = {stem.with_name(stem.name + suffix): content for suffix, content in by_suffix.items()}
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        write_files(files)
    except OSError as error:
        raise ArgumentError(f"The kernel cannot be exported to {stem}: {error.strerror}.") from error
    return list(files)
