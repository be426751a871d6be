"""Runs NPBench's NumPy kernels, unchanged, under `jit(numpy=True)`, beside NumPy and Numba.

The folder is a checkout of NPBench, or has NAME.json, NAME_init.py and NAME_numpy.py side by side for each kernel.
"""

import argparse
import copy
import json
import os
import runpy
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
from harness import ms, ratio, table
from run import describe_machine, restart_for_benchmarks

import cinnpy as cn

_SECONDS, _PAUSE = 0.3, 0.12  # for each side, and between sides


def _source(folder, info, suffixes):
    names = [f"{stem}{suffix}.py" for suffix in suffixes for stem in (info["stem"], info["module_name"])]
    return runpy.run_path(str(next(path for name in names for path in folder.rglob(name))))


def _kernel(folder, info, preset):
    """The function, and its arguments."""
    values = dict(info["parameters"][preset])
    if init := info.get("init"):
        made = _source(folder, info, ["_init", ""])[init["func_name"]](*[values[x] for x in init["input_args"]])
        values |= zip(init["output_args"], made if init["output_args"][1:] else [made], strict=True)
    return _source(folder, info, ["_numpy"])[info["func_name"]], [values[x] for x in info["input_args"]]


def _in_numba(function):
    """The function and its helpers in nopython mode."""
    import numba

    names = dict(function.__globals__)
    for name, value in function.__globals__.items():
        if getattr(value, "__globals__", None) is function.__globals__:
            names[name] = numba.njit(type(value)(value.__code__, names, name, value.__defaults__))
    return names[function.__name__]


def _once(function, arguments):
    """The time of a call on fresh copies, and all that it returns or changes."""
    own = copy.deepcopy(arguments)
    start = time.perf_counter()
    result = function(*own)
    seconds = time.perf_counter() - start
    return seconds, [x for x in (*(result if isinstance(result, tuple) else [result]), *own) if x is not None]


def _median(function, arguments):
    time.sleep(_PAUSE)
    times, end = [], time.perf_counter() + _SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        times.append(_once(function, arguments)[0])
    return statistics.median(times)


def _agree(found, expected):
    """NPBench's own test: close elements, or a small relative error."""
    return len(found) == len(expected) and all(
        np.shape(a) == np.shape(b)
        and (np.allclose(a, b, 1e-5, 1e-8, equal_nan=True) or np.linalg.norm(a - b) < 1e-5 * np.linalg.norm(b))
        for a, b in zip(found, expected, strict=True)
    )


def _nudged(value):
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return np.nextafter(value, np.inf) if is_float else value


def _measure(name, function, arguments, row, with_numba):
    expected, ours = _once(function, arguments)[1], cn.jit(function, numpy=True)
    try:
        first_call, found = _once(ours, arguments)
    except cn.DefinitionError as error:
        row(name, f"refused: {str(error).partition(': ')[2].partition(chr(10))[0]}", *[""] * 6)
        return None
    if not _agree(found, expected):
        is_chaotic = not _agree(_once(function, [*map(_nudged, arguments)])[1], expected)
        row(name, "cannot be checked: one ULP changes NumPy's own result" if is_chaotic else "WRONG", *[""] * 6)
        return None
    times = [_median(x, arguments) for x in (ours, function)]
    try:
        peer = _in_numba(function) if with_numba else None
        times += [_median(peer, arguments)] if peer and _agree(_once(peer, arguments)[1], expected) else []
    except Exception:  # Numba cannot compile it
        pass
    missing = ["-"] * (3 - len(times))
    row(name, "yes", f"{first_call:.1f}", *map(ms, times), *missing, *[ratio(x, times[0]) for x in times[1:]], *missing)
    return first_call, *[x / times[0] for x in times[1:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="*", help="the names of kernels")
    parser.add_argument("--presets", nargs="+", default=["S", "M"])
    parser.add_argument("--no-numba", action="store_true")
    options = parser.parse_args()
    described = {x.stem: json.loads(x.read_text()) for x in sorted(options.folder.rglob("*.json"))}
    kernels = {
        name: x["benchmark"] | {"stem": name}
        for name, x in described.items()
        if "benchmark" in x and name in (options.only or [name])
    }
    if not kernels:
        parser.error(f"{options.folder} has no such kernels")
    restart_for_benchmarks()
    os.environ["CINNPY_CACHE"] = "0"
    warnings.filterwarnings("ignore", ".* is faster on contiguous arrays")  # Numba's
    describe_machine()
    cn.jit(lambda x: x + 1, numpy=True)(np.ones(3))  # loads the compiler
    for preset in options.presets:
        times = [f"{x}, ms" for x in ("cinnpy", "NumPy", "Numba")]
        row = table(f"Preset {preset}", "Kernel", "Ran", "First call, s", *times, "To NumPy", "To Numba")
        results = [
            _measure(name, *_kernel(options.folder, x, preset), row, not options.no_numba)
            for name, x in kernels.items()
        ]
        ran = [x for x in results if x]
        slowest = max((x[0] for x in ran), default=0)
        print(f"\n{len(ran)} of {len(results)} ran, and the slowest first call took {slowest:.1f} s.")
        for k, peer in enumerate(("NumPy", "Numba"), 1):
            if ratios := [x[k] for x in ran if len(x) > k]:
                mean = statistics.geometric_mean(ratios)
                print(f"To {peer}, on {len(ratios)}: geometric mean {mean:.2f}, worst {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
