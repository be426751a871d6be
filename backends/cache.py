"""The disk cache of compiled code. Whatever goes wrong with it, the only costs are a warning and a fresh compile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from cinnpy.backends import IMPORTED_AT
from cinnpy.backends.files import write_files
from cinnpy.ir import serialize
from cinnpy.ir.errors import CinnError
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support import settings
from cinnpy.ir.support.dump import is_dumping
from cinnpy.ir.support.locks import critical_section

FORMAT = 1
SIZE_LIMIT = 256 << 20

_MAGIC = b"cinnpy cache %d\n" % FORMAT
_DIGEST_SIZE = 32
_LENGTH_SIZE = 8
_SUFFIX = ".entry"
# Entries are spread over this many folders, each with its share of the limit, so that a write lists only a few.
_SHARDS = 16
_ABANDONED_SECONDS = 3600


def cached(key: Sequence[str | Module | tuple[object, ...]], make: Callable[[], Sequence[bytes]]) -> Sequence[bytes]:
    """The byte strings that `make` returns, read from the disk if they are cached.

    `key` must hold everything that they depend on, except cinnpy's source and the versions of Python and NumPy.
    """
    folder = _folder()
    if folder is None:
        return make()
    texts = [part if isinstance(part, str) else serialize.fingerprint(part) for part in key]
    digest = hashlib.sha256(_join([_compiler_digest(), *[text.encode() for text in texts]])).digest()
    path = folder / f"{digest[0] % _SHARDS:x}" / f"{digest.hex()}{_SUFFIX}"
    parts = _read(path, digest)
    if parts is None:
        parts = make()
        try:
            _write(path, digest, _join(parts))
        except OSError as error:
            _warn(f"{folder} cannot be written to: {error.strerror}")
    return parts


def is_on() -> bool:
    return _folder() is not None


def location() -> Path:
    if root := settings.folder("CINNPY_CACHE_DIR"):
        return root
    with critical_section():
        import platformdirs

    root = Path(platformdirs.user_cache_dir("cinnpy"))
    if not root.is_absolute():
        raise CinnError("This user has no home folder, and CINNPY_CACHE_DIR is not set.")
    return root


def entries() -> dict[Path, os.stat_result]:
    """The entries of every format, and no other file that shares their folder."""
    found = {}
    try:
        for path in location().glob(f"v[0-9]*/[0-9a-f]/*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # another process is evicting
                found[path] = path.stat()
    except OSError as error:
        raise CinnError(f"The cache (CINNPY_CACHE_DIR) cannot be read: {error}") from None
    return found


def _folder() -> Path | None:
    """The cache folder, or None if the cache is off or another user could put code there."""
    # A cache hit would skip the passes that a dump is meant to show.
    if not settings.switch("CINNPY_CACHE", default=True) or is_dumping():
        return None
    try:
        folder = location() / f"v{FORMAT}"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder if _compiler_digest() else None
        _warn(f"another user owns {folder} or can write to it")
    except (OSError, CinnError) as error:
        _warn(str(error).removesuffix("."))
    return None


def _warn(cause: str) -> None:
    advice = "Set CINNPY_CACHE_DIR to another folder, or CINNPY_CACHE=0."
    warnings.warn(f"Compiled code is not cached: {cause}. {advice}", stacklevel=1)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


@functools.cache
def _compiler_digest() -> bytes:
    """A hash of the paths, sizes and times of the compiler's files, by which Python too tells that a source changed.

    Empty if the files on disk may differ from the code that is running.
    """
    files = sorted(_source_files(os.path.dirname(os.path.dirname(__file__))))
    is_upgraded = any(IMPORTED_AT < modified <= time.time() for _, _, modified in files)  # under a running process
    if is_upgraded or not any(path.endswith(".py") for path, _, _ in files):
        return b""
    return hashlib.sha256(ascii((sys.version, sys.abiflags, np.__version__, files)).encode()).digest()


def _source_files(folder: str) -> Iterator[tuple[str, int, float]]:
    for entry in list(os.scandir(folder)) if os.path.isdir(folder) else ():
        if not entry.is_dir():
            yield entry.path, entry.stat().st_size, entry.stat().st_mtime
        elif entry.name != "__pycache__":
            yield from _source_files(entry.path)


def _join(parts: Sequence[bytes]) -> bytes:
    return b"".join(len(part).to_bytes(_LENGTH_SIZE, "little") + part for part in parts)


def _split(joined: bytes) -> list[bytes]:
    parts, end = [], 0
    while end < len(joined):
        start = end + _LENGTH_SIZE
        end = start + int.from_bytes(joined[end:start], "little")
        parts.append(joined[start:end])
    return parts


def _header(key_digest: bytes, payload: bytes) -> bytes:
    # The checksum covers the key too, so an entry is invalid under any other file name.
    return _MAGIC + hashlib.sha256(key_digest + payload).digest()


def _read(path: Path, key_digest: bytes) -> Sequence[bytes] | None:
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            header, payload = file.read(len(_MAGIC) + _DIGEST_SIZE), file.read()
    except OSError:
        return None
    if header != _header(key_digest, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction is least-recently-used
    return _split(payload)


def _write(path: Path, key_digest: bytes, payload: bytes) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    write_files({path: _header(key_digest, payload) + payload}, mode=0o600)
    files = []
    for file in path.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process is evicting too
            files.append((file.stat(), file))
    budget = SIZE_LIMIT // _SHARDS
    for status, file in sorted(files, key=lambda entry: -entry[0].st_mtime_ns):
        budget -= status.st_size
        is_stale = budget < 0 if file.suffix == _SUFFIX else time.time() - status.st_mtime > _ABANDONED_SECONDS
        if is_stale:
            file.unlink(missing_ok=True)
