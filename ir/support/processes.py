"""Starts a Python process that serves requests."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe


def start_process(
    serve: Callable[[int], None], variables: Mapping[str, str]
) -> tuple[subprocess.Popen[bytes], Connection]:
    """The process calls `serve` with the file descriptor of its end of the connection."""
    # Not multiprocessing.Process: it would import the user's script again, and a Dask worker may not start one.
    ours, theirs = Pipe()
    code = f"from {serve.__module__} import {serve.__name__} as serve; serve({theirs.fileno()})"
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": path, **variables},
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours
