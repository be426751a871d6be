"""The `cinnpy` command."""

from __future__ import annotations

import argparse
import os
import platform
import runpy
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from cinnpy.backends import cache
from cinnpy.backends.runtime.thread_count import get_num_threads, usable_cpus
from cinnpy.ir.errors import CinnError
from cinnpy.ir.support.dump import listening, write_dump


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="cinnpy", description="Looks into the cinnpy tensor compiler.")
    parser.add_argument("--version", action="version", version=f"cinnpy {_version()}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="what cinnpy finds on this machine").set_defaults(run=_info)
    dump = commands.add_parser("dump", help="run a script, and show the IR after each step and pass with its time")
    dump.add_argument("script", type=Path)
    dump.add_argument("args", nargs="*", help="the script's own arguments; put -- before any that start with -")
    dump.add_argument("--out", type=Path, metavar="DIR", help="write numbered files there, and print only the times")
    dump.add_argument("--brief", action="store_true", help="print only the times")
    dump.set_defaults(run=_dump)
    stored = commands.add_parser("cache", help="show or clear the cache of compiled code")
    stored.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    stored.set_defaults(run=_cache)
    options = parser.parse_args(argv)
    try:
        options.run(options)
        sys.stdout.flush()
    except CinnError as error:
        raise SystemExit(f"cinnpy: {type(error).__name__}: {error}") from None
    except BrokenPipeError:  # the reader, such as head, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _version() -> str:
    try:
        return metadata.version("cinnpy")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _info(options: argparse.Namespace) -> None:
    import llvmlite.binding as llvm

    from cinnpy.backends.cuda import nvrtc
    from cinnpy.backends.llvm.machine import Machine

    host = Machine.host
    facts: dict[str, Callable[[], str]] = {
        "cinnpy": lambda: f"{_version()} on Python {platform.python_version()}",
        "CPU": lambda: (
            f"{host().cpu} ({host().triple}), {host().vector_registers} vectors of {host().vector_bits} bits"
        ),
        "features": lambda: " ".join(sorted(x[1:] for x in host().features.split(",") if x.startswith("+"))),
        "threads": lambda: f"{get_num_threads()} (usable CPUs: {usable_cpus()})",
        "LLVM": lambda: f"{'.'.join(map(str, llvm.llvm_version_info))} (llvmlite {metadata.version('llvmlite')})",
        "NVRTC": nvrtc.version,
        "GPU": _gpus,
        "cache": _cache_summary,
    }
    for label, find in facts.items():
        try:
            text = find()
        except (CinnError, metadata.PackageNotFoundError) as error:
            text = f"unavailable. {error}"
        lines = textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False)
        print(f"{label:<10}" + f"\n{'':<10}".join(lines))


def _gpus() -> str:
    from cinnpy.backends.cuda.runtime import driver

    def described(ordinal: int) -> str:
        memory = driver.call("cuDeviceTotalMem", driver.call("cuDeviceGet", ordinal))
        return f"{ordinal}: {driver.arch_of(ordinal)}, {memory / 2**30:.0f} GiB"

    version = driver.call("cuDriverGetVersion")
    found = [described(ordinal) for ordinal in range(driver.call("cuDeviceGetCount"))]
    return "; ".join([*found, f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}"])


def _cache_summary() -> str:
    sizes = [status.st_size for status in cache.entries().values()]
    amount = f"{len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {cache.SIZE_LIMIT >> 20} MiB"
    with warnings.catch_warnings(record=True, action="always") as causes:
        state = "" if cache.is_on() else " (off)"
    return " ".join([f"{_cache_folder()}: {amount}{state}", *[str(each.message) for each in causes]])


def _cache_folder() -> str:
    return os.fsencode(cache.location()).decode(errors="backslashreplace")  # a path need not be valid text


def _cache(options: argparse.Namespace) -> None:
    if options.action == "show":
        print(_cache_summary())
        return
    entries = cache.entries()
    try:
        for path in entries:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise CinnError(f"The cache could not be cleared: {error}") from None
    print(f"Removed {len(entries)} entries from {_cache_folder()}.")


def _dump(options: argparse.Namespace) -> None:
    script: Path = options.script
    if not script.is_file():
        raise CinnError(f"There is no script at {script}.")
    if options.out:
        try:
            options.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CinnError(f"--out names {options.out}, which cannot be made a folder: {error}") from None
    folder, last = options.out and options.out.absolute(), ""

    def show(module: str, label: str, make: Callable[[], str], suffix: str, seconds: float) -> None:
        nonlocal last
        start = time.perf_counter()
        text = make()
        if suffix != "py":  # emitted code is generated lazily, by make(), so that time counts too
            seconds += time.perf_counter() - start
        is_new, last = text != last, text
        print(f"#### {seconds * 1e3:8.1f} ms  {module}: {label}{'' if is_new else ' (no change)'}")
        if folder:
            write_dump(folder, module, label, text, suffix)
        elif is_new and not options.brief:
            print(text, end="\n\n")

    os.environ["CINNPY_CACHE"] = "0"  # a cache hit would skip the passes
    sys.argv = [str(script), *options.args]
    sys.path.insert(0, str(script.resolve().parent))
    with listening(show):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except CinnError:  # raised by the script, so show its traceback
            sys.excepthook(*sys.exc_info())
            raise SystemExit(1) from None
    if not last:
        print(f"{script} lowered nothing. It has to call cn.lower, and cn.build for the passes.", file=sys.stderr)
