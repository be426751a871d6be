"""Traces: replayed, printed as Python, and stored as JSON."""

import json
import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_equal
from support.checks import blurred, check, matmul, numbers, raises, refused, schedule
from support.cycles import carried, carrying, carrying_schedule
from support.paths import DATA
from support.tensor_cores import pipelined, product

import cinnpy as cn
from cinnpy.schedule.trace import PRIMITIVES

# Written by version 1 of the format. It must load for ever, so never write it again.
STORED = (DATA / "trace_v1.json").read_text(encoding="utf-8")


def fresh(target="cpu"):
    h, w = cn.Var("h"), cn.Var("w")
    A, r = cn.placeholder((h + 2, w + 2), name="A"), cn.reduce_axis(w + 2)
    P = cn.compute(A.shape, lambda y, x: A[y, x] * 2, name="P")
    X = cn.compute((h + 2, w), lambda y, x: P[y, x] + P[y, x + 1] + P[y, x + 2], name="X")
    Y = cn.compute((h, w), lambda y, x: X[y, x] + X[y + 1, x] + X[y + 2, x], name="Y")
    Z = cn.compute((h, w), lambda y, x: -Y[y, x], name="Z")
    S = cn.compute((h + 2,), lambda y: cn.reduce_sum(A[y, r], r), name="S")
    T, U = (cn.compute(A.shape, lambda y, x: A[y, x] + 1, name=name) for name in "TU")
    return schedule(A, Z, S, T, U, target=target)


def on_the_cpu():
    s = fresh()
    s.compute_inline("P")
    s.reverse_compute_inline("Z")
    strip, row = s.split(s.get_loops("Z")[0], factors=(None, 4))
    s.compute_at("X", row)
    s.store_at("X", strip)
    s.prefetch("X", "A", row, 2)
    s.set_buffer("X", "global")
    s.transform_layout("X", lambda y, x: (x // 4, y, x % 4))
    s.storage_align("X", -2, 8, 5)
    s.vectorize(s.get_loops("Z")[-1], 4)
    s.parallel(strip)
    lane = s.split(s.get_loops("S")[-1], [-1, 4])[1]
    s.rfactor(lane, axis=1)
    s.vectorize(lane)
    yo, xo, yi, xi = s.tile(*s.get_loops("T"), 2, 3)
    s.reorder([xi, yi])
    s.unroll(yi)
    tile = s.fuse([yo, xo])
    s.reverse_compute_at(s.cache_write("T", "local"), tile)
    s.compute_at(s.cache_read("T", "A", "local"), tile)
    s.simple_compute_at("U", tile)
    return s


def on_the_gpu():
    s = fresh("cuda")
    y, x = s.get_loops("T")
    outer, inner = s.split(x, [-1, 8])
    tile = s.cache_read("T", "A", "shared")
    s.compute_at(tile, outer)
    s.bind(y, "blockIdx.x")
    s.bind(inner, "threadIdx.x")
    s.double_buffer(tile)
    return s


def padded():
    s = fresh()
    s.pad("X", -1, 8)
    return s


def halves():
    return product("mma_f16", 40, 40, 40)


CASES = [
    (fresh, on_the_cpu),
    (fresh, padded),
    (lambda: fresh("cuda"), on_the_gpu),
    (carrying, carrying_schedule),
    (halves, lambda: pipelined(halves(), "mma_f16")),
]


def test_every_primitive_is_covered_here():
    schedules = [make() for _, make in CASES]
    steps = [step for s in schedules for step in json.loads(s.trace.to_json())["steps"]]
    assert {step["step"] for step in steps} == set(PRIMITIVES)


@pytest.mark.parametrize(("start", "make"), CASES)
def test_a_trace_round_trips_through_json_pickle_and_python(start, make):
    s = make()
    for trace in (s.trace, cn.Trace.from_json(s.trace.to_json()), pickle.loads(pickle.dumps(s.trace))):
        assert (trace, str(trace), trace.to_json()) == (s.trace, str(s.trace), s.trace.to_json())
    applied, executed = start(), start()
    trace.apply(applied)
    exec(str(trace), {"s": executed})
    assert str(applied) == str(executed) == str(s)
    assert applied.trace == executed.trace == s.trace


def test_a_stored_trace_of_version_1_still_gives_a_right_kernel():
    s, trace = fresh(), cn.Trace.from_json(STORED)
    trace.apply(s)
    assert trace == on_the_cpu().trace
    check(s, lambda a: (-blurred(a * 2), a.sum(1), a + 1, a + 1), (numbers(9, 11),), (numbers(2, 2),))


def test_a_stored_trace_with_skews_still_gives_the_right_results():
    """Like the other, this file is never to be written again."""
    s = carrying()
    cn.Trace.from_json((DATA / "trace_v1_cycles.json").read_bytes()).apply(s)
    assert s.trace == carrying_schedule().trace
    assert_equal(tuple(cn.interpret(s)(numbers(7, 9), 5)), carried(numbers(7, 9), 5))


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + STORED.replace("\n", "\r\n"),
        STORED.encode("utf-8-sig"),
        STORED.encode("utf-16"),
        json.dumps(json.loads(STORED), indent="\t", sort_keys=True),
        json.dumps(json.loads(STORED, parse_int=float)),
    ],
    ids=["bom-crlf", "bytes", "utf-16", "reformatted", "decimal-points"],
)
def test_a_trace_that_an_editor_saved_again_loads(saved):
    assert cn.Trace.from_json(saved).to_json() + "\n" == STORED


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (STORED[-40:], "", "not JSON"),
        (STORED, "", "not JSON"),
        (STORED, "[]", "not a trace"),
        ('"version": 1', '"version": 2', "Upgrade"),
        ('"version": 1', '"version": "1"', 'needs a "version"'),
        ('"version": 1', '"version": 1, "steps": []', '"steps" twice'),
        ('"step": "split"', '"step": "splitt"', "step 3: there is no primitive called 'splitt'. Did you mean 'split'?"),
        ('"step": "split"', '"step": "__init__"', "no primitive"),
        ('"factors"', '"factor"', "split cannot be called so"),
        ("[null, 4]", '[null, "4"]', "factors cannot be"),
        ("[null, 4]", "[null, 4.5]", "factors cannot be"),
        ('"position": 0', '"position": -1', "does not name a loop"),
        ('"position": 0', '"position": true', "does not name a loop"),
        ('"distance": 2', '"distance": false', "distance cannot be"),
        ("x // 4", "print('ran')", "not a function from indices"),
        ("x // 4", "x ** 9 ** 9 ** 9", "not a function from indices"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_trace_names_the_cause_and_runs_nothing(old, new, cause, capsys):
    assert old in STORED
    with raises(cn.ScheduleError, cause):
        cn.Trace.from_json(STORED.replace(old, new, 1))
    assert not capsys.readouterr().out


def test_a_file_name_is_not_taken_for_a_trace():
    for name in ("best.json", Path("best.json")):
        with raises(cn.ScheduleError, "read_bytes()"):
            cn.Trace.from_json(name)


def test_a_trace_that_does_not_fit_is_not_applied_in_part():
    s = fresh()
    with refused(s, "Step 3 of the trace", "loop number 7 of Y, which has 2"):
        cn.Trace.from_json(STORED.replace('"position": 0', '"position": 7', 1)).apply(s)
    s = schedule(*matmul())
    with refused(s, "Step 1 of the trace", "no block called 'P'"):
        cn.Trace.from_json(STORED).apply(s)


def test_changing_an_argument_afterwards_does_not_change_the_trace():
    s, factors = schedule(*matmul()), [-1, 4]
    s.split(s.get_loops("C")[0], factors)
    factors[1] = 9
    assert str(s.trace) == 'i = s.get_loops("C")[0]\ni_0, i_1 = s.split(i, [-1, 4])'
