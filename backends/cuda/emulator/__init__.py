"""Runs emitted CUDA C on the CPU, built by the host's C++ compiler."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cinnpy.backends.cache import cached
from cinnpy.backends.cuda.codegen import names
from cinnpy.backends.cuda.launches import Launch
from cinnpy.backends.cuda.nvrtc import NEEDS_LINUX
from cinnpy.backends.runtime.arrays import Array
from cinnpy.ir.errors import BackendError

_POISON = 0xFF
_ALIGNMENT = 256  # the same as the driver's allocations
_FLAGS = ("-x", "c++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-fno-stack-protector")
# No FMA contraction, no constant folding of library calls, and as little other work as possible for the compiler.
_KERNEL_FLAGS = ("-O0", "-ffp-contract=off", "-fno-builtin", "-fno-asynchronous-unwind-tables", "-nostdlib")
# _FORTIFY_SOURCE's checked longjmp would abort on a switch between fiber stacks.
_SCHEDULER_FLAGS = ("-O1", "-U_FORTIFY_SOURCE", "-DEMULATOR_SCHEDULER")
_BASE_STACK = 1 << 17
_KERNEL = re.compile(r"__global__ void(?: __launch_bounds__\(\d+\))?\s+(\w+)\(([^)]*)\)")

# Shared memory and the scheduler's fibers are static, so launches are serialized.
_launching = threading.Lock()
os.register_at_fork(before=_launching.acquire, after_in_parent=_launching.release, after_in_child=_launching.release)


def find_compiler() -> list[str]:
    if sys.platform != "linux":  # the emulator relies on ELF's section symbols
        raise BackendError(f"emulate=True builds CUDA C for the host. {NEEDS_LINUX}")
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *options in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [path, *options]
    raise BackendError(
        "emulate=True needs a C++ compiler, and none was found. Install g++ or clang++, or name one in CXX. "
        "interpret() runs a CUDA schedule without one."
    )


class EmulatedModule:
    """`source`, ready to launch. None of its kernels has more than `local_bytes` of local arrays."""

    def __init__(self, source: str, local_bytes: int = 0) -> None:
        arities = {symbol: len(params.split(",")) if params else 0 for symbol, params in _KERNEL.findall(source)}
        words = set(re.findall(r"\w+", source))
        declarations = [
            f'extern "C" {c_type} {function}({", ".join([c_type] * arity)});'
            for name, arity in names.MATHS.items()
            for c_type, function in (("double", name), ("float", f"{name}f"))
            if function in words
        ]
        entries = [
            f'extern "C" void emulator_run_{symbol}(void** _slots) '
            f"{{ {symbol}({', '.join(f'emulator::Parameter{{_slots[{i}]}}' for i in range(arity))}); }}"
            for symbol, arity in arities.items()
        ]
        text = "\n".join([_read_source("shim.h"), *declarations, "#line 1", source, *entries])
        self._library = _library(text, _KERNEL_FLAGS)
        # At -O0 every variable has its own stack slot. A declaration takes at least 8 characters, so the length of the
        # source bounds the frame size.
        self._stack_bytes = 1 << (_BASE_STACK + local_bytes + 2 * len(source) - 1).bit_length()
        weakref.finalize(self, _ctypes.dlclose, self._library._handle).atexit = False

    def launch(self, symbol: str, extents: Sequence[int], shared: int, parameters: int, backwards: bool) -> None:
        """`parameters` is the address of an array of pointers to the values, as for the driver."""
        launch, entry = _scheduler().emulator_launch, self._library[f"emulator_run_{symbol}"]
        geometry = (ctypes.c_uint * len(extents))(*extents)
        with _launching:
            fault = launch(
                self._library.emulator_attach, entry, parameters, geometry, shared, self._stack_bytes, backwards
            )
        if fault:
            raise BackendError(f"The emulator stopped {symbol}: {fault.decode()}.")


class EmulatedQueue:
    """The emulator's counterpart of `GpuQueue`, for one call. It uses host memory, and runs launches synchronously."""

    def __init__(self, backwards: bool) -> None:
        self._backwards = backwards
        self._held: list[Array] = []

    def scratch(self, size: int) -> int:
        try:
            self._held.append(np.full(size + _ALIGNMENT, _POISON, np.uint8))
        except (ValueError, OverflowError):
            raise MemoryError(f"A temporary of {size} bytes is too large to allocate.") from None
        return -(-self._held[-1].ctypes.data // _ALIGNMENT) * _ALIGNMENT

    def upload(self, array: Array) -> int:
        self._held.append(array.copy())
        return self._held[-1].ctypes.data

    def download(self, address: int, array: Array) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def launch(self, module: EmulatedModule, launch: Launch) -> None:
        module.launch(launch.symbol, launch.extents, launch.shared, launch.parameters, self._backwards)


@functools.cache
def _read_source(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


@functools.cache
def _scheduler() -> ctypes.CDLL:
    library = _library(_read_source("shim.h") + _read_source("scheduler.cpp"), _SCHEDULER_FLAGS)
    library.emulator_launch.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    library.emulator_launch.restype = ctypes.c_char_p
    return library


def _library(text: str, flags: Sequence[str]) -> ctypes.CDLL:
    command = [*find_compiler(), *_FLAGS, *flags]
    with tempfile.TemporaryDirectory(prefix="cinnpy-") as folder:
        path = Path(folder, "emulated.so")

        def make() -> list[bytes]:
            done = subprocess.run([*command, "-", "-o", path, "-lm"], input=text.encode(), capture_output=True)
            if done.returncode:
                raise BackendError(
                    f"{command[0]} failed to build the emulator:\n{done.stderr.decode(errors='replace')}"
                )
            return [path.read_bytes()]

        host = f"{platform.machine()} {platform.libc_ver()} {os.stat(command[0]).st_mtime_ns}"
        path.write_bytes(cached(["emulator", host, *command, text], make)[0])
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise BackendError(
                f"The emulator cannot be loaded: {error}. Set TMPDIR to where programs may run."
            ) from error
