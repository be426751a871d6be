"""CUDA C to a cubin, by NVRTC. No GPU is needed."""

from __future__ import annotations

import functools
import re
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from cinnpy.backends.cache import cached
from cinnpy.ir.errors import BackendError
from cinnpy.ir.support.locks import critical_section

NEEDS_LINUX = "That needs Linux. interpret() runs a CUDA schedule on any system."
INSTALL_HINT = NEEDS_LINUX if sys.platform == "darwin" else 'In the checkout, run: pip install ".[cuda]".'
# Only fma() may fuse. Division, square roots and subnormals follow IEEE 754 by default.
_OPTIONS = ("--fmad=false", "--std=c++17", "--ptxas-options=-v")


@dataclass(frozen=True)
class Resources:
    """What one GPU kernel uses. `shared_bytes` is None where it depends on the sizes."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int | None


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    log: str

    def resources(self, symbol: str, shared_bytes: int | None) -> Resources:
        report = re.search(
            rf"Function properties for {symbol}\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) reg",
            self.log,
            re.DOTALL,
        )
        if report is None:
            raise BackendError(f"NVRTC did not report what {symbol} uses. Its log is:\n{self.log}")
        return Resources(int(report[3]), int(report[2]), int(report[1]), shared_bytes)


def compile_source(source: str, arch: str) -> Binary:
    cubin, ptx, log = cached(["nvrtc", _load()[1], arch, source], lambda: _with_few_spills(source, arch))
    return Binary(cubin, ptx.decode(), log.decode(errors="replace"))


def _with_few_spills(source: str, arch: str) -> list[bytes]:
    """The assembler spills a little to fit more blocks on a multiprocessor, unless it is told that one will do."""
    compiled = _compile(source, arch)
    if re.search(rb"\b[1-9]\d* bytes spill stores", compiled[-1]):
        return _compile(source, arch, "--ptxas-options=--minnctapersm=1")
    return compiled


def version() -> str:
    return ".".join(map(str, _load()[0].nvrtcVersion()[1:]))


@functools.cache
@critical_section()
def _load() -> tuple[Any, str]:
    """The bindings, and the compiler's version."""
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise BackendError(f"Building for CUDA needs the cuda extra. {INSTALL_HINT}") from error
    try:
        _, *version = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise BackendError(f"NVRTC, the CUDA compiler library, was not found. {INSTALL_HINT}") from error
    return nvrtc, str(version)


def _call(name: str, *args: object) -> Any:
    status, *results = getattr(_load()[0], name)(*args)
    if int(status):
        raise BackendError(f"{name} failed with {status.name}.")
    return results[0] if results else None


def _output(program: object, kind: str) -> bytes:
    output = bytearray(_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, output)
    return bytes(output)


@critical_section()
def _compile(source: str, arch: str, *more: str) -> list[bytes]:
    nvrtc = _load()[0]
    # With a driver present NVRTC keeps a cache of its own, and a hit there has no report of registers.
    options = [option.encode() for option in (f"--gpu-architecture={arch}", "--no-cache", *_OPTIONS, *more)]
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(program, "ProgramLog").rstrip(b"\0")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            known = ", ".join(f"sm_{number}" for number in _call("nvrtcGetSupportedArchs") if number >= 80)
            raise BackendError(f"This NVRTC cannot compile for {arch}. It knows {known}.")
        if int(status):
            raise BackendError(f"NVRTC failed with {status.name}:\n{log.decode(errors='replace')}")
        return [_output(program, "CUBIN"), _output(program, "PTX").rstrip(b"\0"), log]
    finally:
        _call("nvrtcDestroyProgram", program)
