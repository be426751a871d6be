"""Tests the fuzzer: plants one fault at a time in a copy of the compiler, and has a short campaign look for it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SOURCES = ["ir", "schedule", "backends", "cinnpy"]

# For each fault, text that occurs once in ir/ or schedule/, and what replaces it.
FAULTS = {
    # Legality
    "reduction loops may run in parallel": ('"reduce") if block.is_reduction else ():', '"reduce") if False else ():'),
    "ordered loops may run in parallel": ('for loop in site.loops_feeding("ordered"):', "for loop in ():"),
    "ordered loops may be reordered": ("if in_order != [loop for loop in order if loop in in_order]:", "if False:"),
    "an output may be left incomplete": ('"is an output": tree.is_output(buffer)', '"is an output": False'),
    "a point may run twice": ("coverage.repeated(whole_life) or coverage.restarted(whole_life)", "None"),
    "a moved reader is not checked": ("if writer in moved or reader in moved:", "if writer in moved:"),
    "a reader may precede its writer": (
        "if tree.position(writer) > tree.position(reader) and not is_carried:",
        "if False:",
    ),
    "factors may fall one short": ("ranges.proves(product - loop.stop)", "ranges.proves(product + 1 - loop.stop)"),
    "fused extents are not clamped": ("x.stop if ranges.proves(x.stop) else index.maximum(x.stop, 0)", "x.stop"),
    # Guards
    "a split's guard is off by one": (
        "index.less(value, split.extent)",
        "index.less_equal(value, split.extent)",
    ),
    "an axis has no lower guard": (
        "conditions += [index.non_negative(binding), index.less(binding, extent)]",
        "conditions += [index.less(binding, extent)]",
    ),
    "an odd vector's padding has no guard": (
        "(padded(stmt, index.of(count)) if",
        "(replace(stmt, stop=index.of(count)) if",
    ),
    "a reduction's result is stored with no guard": ("after = guarded(exists, result)", "after = result"),
    "rfactor forgets inner splits": ("& variables.keys() and x not in implied]", "& variables.keys() and False]"),
    # Passes
    "a loop is tightened too far": ("else rest // -weight + 1", "else rest // -weight"),
    "the last unrolled iteration is lost": (
        "range(index.as_int(loop.extent) or 0)",
        "range(min(index.as_int(loop.extent) or 0, 7))",
    ),
    "any floor division may truncate": ("if ranges.proves(a) and ranges.proves(b - 1):", "if ranges.proves(b - 1):"),
    "a window's ring is too small": ("1 << max(known - 1, 0).bit_length()", "1 << max(known - 2, 0).bit_length()"),
    "a workspace slot is reused too early": ("if until < first and", "if until <= first and"),
    "a fast path ignores its conditions": ("parts(select(always, stop, start))", "parts(loop.stop)"),
}
# Three faults that were once released. Each takes a rare sequence of steps, so the exhaustive mode looks for it, on the
# tiny program and to the depth that are given.
RELEASED = {
    "a split trusts the loops round it": (".about(loop.stop)\n    if not", "\n    if not", "empty", 2),
    "rfactor pads a loop with no guard": (
        "(padded(loop, extent) for",
        "(replace(loop, stop=extent) for",
        "siblings",
        3,
    ),
    "an accumulator is initialised past its end": ("index.minimum(x.stop, sizes[x.var])", "x.stop", "running", 3),
}
FAULTS |= {name: fault[:2] for name, fault in RELEASED.items()}


def place_of(text, root=ROOT):
    """The one file that holds `text`."""
    files = [path for folder in _SOURCES[:2] for path in (root / folder).rglob("*.py")]
    found = [path for path in files for _ in range(path.read_text().count(text))]
    assert len(found) == 1, f"{text!r} is in the source {len(found)} times"
    return found[0]


def hunt(fault, cases, seed):
    """How the fuzzer found the fault, if it did."""
    old, new = FAULTS[fault]
    with tempfile.TemporaryDirectory() as folder:
        for name in _SOURCES:
            shutil.copytree(ROOT / name, Path(folder, name), symlinks=True)
        path = place_of(old, Path(folder))
        path.write_text(path.read_text().replace(old, new))
        command = [sys.executable, "-m", "fuzzing", "--first", "--interpret", f"--cases={cases}", f"--seed={seed}"]
        if fault in RELEASED:
            command += ["--programs", RELEASED[fault][2], f"--exhaustive={RELEASED[fault][3]}"]
        paths = {"PYTHONPATH": os.pathsep.join([folder, str(ROOT / "tests")])}
        output = subprocess.run(command, cwd=folder, env=os.environ | paths, capture_output=True, text=True).stdout
    count, *kinds = output[output.rindex("\n", 0, output.index(" cases, ")) :].strip().splitlines()
    return f"after {count.partition(',')[0]}: {kinds[0].split(maxsplit=1)[1]}" if kinds else None


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzzing.planted", description=__doc__)
    parser.add_argument("faults", nargs="*", default=list(FAULTS))
    parser.add_argument("--cases", type=int, default=3000, help="the most for each fault")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    missed = 0
    for fault in options.faults:
        outcome = hunt(fault, options.cases, options.seed)
        missed += outcome is None
        print(f"{fault}: {f'found {outcome}' if outcome else 'MISSED'}", flush=True)
    print(f"{len(options.faults) - missed} of {len(options.faults)} found")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
