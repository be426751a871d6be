"""Runs the CPU benchmarks and prints Markdown tables: `python benchmarks/run.py [section ...]`."""

import argparse
import importlib
import os
import platform
import sys

SECTIONS = {
    "matmul": "by_hand",
    "blur": "by_hand",
    "harris": "stencils",
    "calls": "overheads",
    "pool": "overheads",
    "many": "overheads",
    "compiles": "overheads",
    "growth": "overheads",
    "functions": "vector_maths",
    "suite": "suite",
    "shapes": "suite",
    "first_results": "suite",
    "mixed": "mixed",
    "carried": "carried",
    "steps": "carried",
}
# Without these, the page faults of each new output are what gets measured.
_SET = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
_UNSET = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"}


def benchmark_environment():
    return {name: value for name, value in os.environ.items() if name not in _UNSET} | _SET


def restart_for_benchmarks():
    """Runs this script again in the benchmarks' environment, which `malloc` and OpenBLAS read as they load."""
    environment = benchmark_environment()
    if environment != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.argv], environment)


def describe_machine():
    import numpy  # noqa: F401 (loads the BLAS that is asked about)
    from threadpoolctl import threadpool_info

    import cinnpy as cn
    from cinnpy.backends.llvm.machine import Machine

    blas = [f"{x['internal_api']} {x['version']} ({x.get('architecture')})" for x in threadpool_info()]
    print(
        f"{Machine.host().cpu}, {cn.get_num_threads()} threads, Python {platform.python_version()}, {', '.join(blas)}"
    )
    print("A ratio is the peer's time over ours: above 1, cinnpy is faster.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    chosen = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    restart_for_benchmarks()
    describe_machine()
    for section in chosen:
        getattr(importlib.import_module(SECTIONS[section]), section)()


if __name__ == "__main__":
    main()
