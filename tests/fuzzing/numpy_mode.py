"""Runs random NumPy functions under `jit(numpy=True)` and in NumPy: `python -m fuzzing.numpy_mode`."""

import argparse
import contextlib
import copy
import faulthandler
import itertools
import random
import re
import sys
import traceback
import warnings
from collections import Counter
from unittest import mock

import numpy as np

import cinnpy as cn
from cinnpy.ir.support.containers import leaves
from cinnpy.numpy import lowering
from fuzzing import numpy_calls
from fuzzing.arrays import Mismatch
from fuzzing.numpy_programs import Writer, compiled

_SECONDS = 120  # for one program


def assert_same(ours, theirs, what):
    """Values, types and shapes. Only a sum's rounding, and the sign of a zero, may differ."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        assert_same([*ours.items()], [*theirs.items()], what)
    elif isinstance(theirs, str):
        if ours != theirs:
            raise Mismatch(f"{what} is {ours!r}, not {theirs!r}")
    elif isinstance(theirs, tuple | list):
        if type(ours) is not type(theirs) or len(ours) != len(theirs):
            raise Mismatch(f"{what} is {ours!r}, not {theirs!r}")
        for k, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{what}[{k}]")
    elif type(ours) is not type(theirs) or (np.shape(ours), np.result_type(ours)) != (
        np.shape(theirs),
        np.result_type(theirs),
    ):
        if theirs is not None or ours is not None:
            raise Mismatch(f"{what} is {ours!r}, not {theirs!r}")
    elif theirs is not None:
        tolerance = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-11}.get(np.result_type(theirs).name)
        scale = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(initial=1) if tolerance else 0
        if not (
            np.allclose(ours, theirs, tolerance, tolerance * scale, True) if tolerance else np.array_equal(ours, theirs)
        ):
            raise Mismatch(f"{what} is\n{ours!r}, not\n{theirs!r}")


def aliases(values):
    arrays = [x for x in leaves(values) if isinstance(x, np.ndarray)]
    return [np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)]


def _random_step(s, rng):
    block = rng.choice(s.get_all_blocks())
    loops, other = s.get_loops(block) or [None], s.get_loops(rng.choice(s.get_all_blocks())) or [None]
    k = rng.randrange(len(loops))
    steps = [
        *[lambda: s.compute_inline(block)] * 2,
        lambda: s.reverse_compute_inline(block),
        *[
            lambda move=x: move(block, rng.choice(other))
            for x in (s.compute_at, s.reverse_compute_at, s.simple_compute_at)
        ],
        *[lambda: s.reorder(rng.sample(loops, len(loops)))] * 2,
        lambda: s.split(loops[k], [-1, 2]),
        lambda: s.fuse(loops[k : k + 2]),
        lambda: s.skew(loops[k - 1], loops[k], 1),
        lambda: s.parallel(loops[k]),
        lambda: s.vectorize(loops[k], 4),
        lambda: s.unroll(loops[k], 2),
        lambda: s.rfactor(loops[k]),
        lambda: s.cache_read(block, rng.choice(s.get_producers(block) or [block]), "local"),
        lambda: s.cache_write(block, "local"),
        lambda: s.set_buffer(block, "local"),
        lambda: s.transform_layout(block, lambda *at: at[::-1]),
        lambda: s.storage_align(block, 0, 8, 1),
        lambda: s.store_at(block, loops[k]),
        lambda: s.prefetch(block, rng.choice(s.get_producers(block) or [block]), loops[k], 2),
        lambda: s.as_matmul(block),
    ]
    rng.choice(steps)()


def _check_schedules(function, writer, counts):
    """A hand schedule of the module gives what the automatic one does."""
    rng, given = random.Random(writer.seed), function.inputs(*writer.arguments())
    s = cn.Schedule(function.lower(*writer.arguments()))
    expected = cn.build(s)(*copy.deepcopy(given))
    for _ in range(24):
        with contextlib.suppress(cn.ScheduleError):
            _random_step(s, rng)
    counts["steps"] += len(s.trace)
    try:
        assert_same(cn.build(s)(*copy.deepcopy(given)), expected, "the scheduled kernel's result")
        if sum(np.size(x) for x in given) < 60:
            assert_same(cn.interpret(s)(*copy.deepcopy(given)), expected, "the interpreter's result")
    except Exception as error:
        error.add_note(str(s.trace))
        raise


def check(seed, counts):
    """Half of the programs are lowered as if their arrays were large."""
    with mock.patch.object(lowering, "_MIN_STEPPED", lowering._MIN_STEPPED * (seed // 2 % 2)):
        _check_program(seed, counts)


def _check_program(seed, counts):
    writer = Writer(seed)
    real = compiled(writer.finish())
    function = cn.jit(real, numpy=True)
    for number in range(2):
        ours, theirs = writer.arguments(number), writer.arguments(number)
        with warnings.catch_warnings(action="ignore"):
            expected = real(*theirs)
            try:
                found = function(*ours)
            except cn.DefinitionError as error:
                if not str(error).startswith("<fuzzed>, line"):
                    raise
                counts["refused"] += 1
                counts[re.sub(r"\d+", "_", str(error).partition(": ")[2].partition("\n")[0])[:70]] += 1
                return
        assert_same(found, expected, "the result")
        assert_same(ours, theirs, "the argument")
        shared = list(zip(aliases([found, ours]), aliases([expected, theirs]), strict=True))
        if (True, False) in shared:
            raise Mismatch("two results share memory, and NumPy's do not")
        counts["copies of views"] += (False, True) in shared  # the docs say when
    counts["compiled"] += 1
    if seed % 2:
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(cn.DefinitionError):  # it may have no module
            _check_schedules(function, writer, counts)


def check_calls(calls, given):
    """Those that NumPy accepts, in one function. If that fails, the error names the first call that fails alone."""

    def function_of(calls):
        return compiled(f"def program({numpy_calls.PARAMETERS}):\n    return [{', '.join(calls)}]")

    with warnings.catch_warnings(action="ignore"):
        accepted = {}
        for call in calls:
            with contextlib.suppress(TypeError, ValueError, OverflowError, IndexError, ZeroDivisionError):
                accepted[call] = function_of([call])(*given)[0]
        try:
            found = cn.jit(function_of(accepted), numpy=True)(*given)
            for ours, (call, theirs) in zip(found, accepted.items(), strict=True):
                assert_same(ours, theirs, call)
        except Exception as error:
            for call in accepted if len(accepted) > 1 and not isinstance(error, Mismatch) else ():
                check_calls([call], given)
            error.add_note(f"in {'; '.join(accepted)}, where a is {given[0].dtype} and b is {given[1].dtype}")
            raise
    return len(accepted)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzzing.numpy_mode", description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    options, counts = parser.parse_args(), Counter()
    for seed in range(options.seed, options.seed + options.cases):
        try:
            print(seed, end="\r", file=sys.stderr)
            faulthandler.dump_traceback_later(_SECONDS, exit=True)
            check(seed, counts)
        except Exception:
            counts["failed"] += 1
            writer = Writer(seed)
            text = writer.finish().partition("def program")[2]
            print(f"--- seed {seed}: {writer.specs}\ndef program{text}{traceback.format_exc(-2)}", flush=True)
    print(*[f"{count} {name}" for name, count in counts.most_common()], sep="\n")
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
