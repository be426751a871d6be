"""Tuning a user's own schedule function, the order of the search, and `jit`'s use of the records."""

import itertools
import json
import math
import pickle
import random
import sys
from concurrent.futures import Executor, Future

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.checks import numbers, raises

import cinnpy as cn
from cinnpy.auto import Choices
from cinnpy.scheduling import schedule_with
from cinnpy.tuning.bench import Outcome
from cinnpy.tuning.records import Record
from cinnpy.tuning.search import Search
from cinnpy.tuning.spaces import RuleSpace, UserSpace

X = numbers(64, 64)


def double(x):
    return cn.compute(x.shape, lambda i, j: x[i, j] * 2, "B")


MODULE = cn.jit(double).lower(X)


def tiled(s, choose):
    i, j = s.get_loops("B")
    s.split(i, [None, choose("rows", [0, 2, 8])])  # 0 is refused
    s.split(j, choose("columns", [(None, 4), (None, 16), (3, 3)]))  # so is the last


def factors(trace):
    return tuple(step["args"]["factors"][1] for step in json.loads(trace)["steps"])


class Scripted(Executor):
    def __init__(self):
        self.searched = []

    def submit(self, fn, problem, traces, rounds):
        self.searched += [factors(trace) for trace in traces if rounds < 5]
        (future := Future()).set_result([Outcome(0.5 if factors(x) == (8, 16) else 1.2) for x in traces])
        return future


@pytest.fixture
def tune(tmp_path):
    def run(function, executor=None, **options):
        options = {"records": tmp_path / "records", "seconds": 100, "progress": False, "jobs": 1} | options
        return cn.tune(MODULE, X, schedule=function, executor=executor or Scripted(), **options)

    return run


def test_every_choice_that_is_not_refused_is_measured_once_and_a_result_is_reused(tune):
    best = tune(tiled, first := Scripted())
    assert factors(best.trace.to_json()) == (8, 16)
    assert len(first.searched) == len(set(first.searched)) == 3  # the fourth is the baseline
    assert tune(tiled, again := Scripted()).trace == best.trace and not again.searched


def test_a_result_is_not_taken_for_that_of_another_function(tune):
    def with_columns(*options):
        def schedule(s, choose):
            for loop, factor in zip(s.get_loops("B"), (8, choose("columns", options)), strict=True):
                s.split(loop, [-1, factor])

        return schedule

    assert factors(tune(with_columns(4, 16)).trace.to_json()) == (8, 16)
    assert factors(tune(with_columns(4, 32)).trace.to_json()) == (8, 4)


def test_a_real_search_leaves_a_slow_first_choice(tmp_path):
    def schedule(s, choose):
        i, j = s.get_loops("B")
        if choose("vectors", [False, True]):
            s.vectorize(j, choose("lanes", [8, 16]))
        else:
            s.reorder(j, i)

    best = cn.tune(MODULE, X, schedule=schedule, seconds=60, records=tmp_path / "records", progress=False)
    lines = [json.loads(line) for line in (tmp_path / "records").read_text().splitlines()]
    assert {x["choices"].get("lanes", 8) for x in lines if x["choices"] and not x["failure"]} == {8, 16}
    assert_array_equal(cn.build(best)(X), X * 2)


def test_bad_schedule_functions_give_their_first_cause(tune):
    with pytest.raises(cn.ScheduleError, match=r"Each of the 3 candidates .* The choices were rows=0\..*a factor"):
        tune(lambda s, choose: s.split(s.get_loops("B")[0], [-1, choose("rows", [0, -2, -3])]))
    with pytest.raises(ZeroDivisionError) as caught:
        tune(lambda s, choose: s.split(s.get_loops("B")[0], [-1, 8 // choose("parts", [1, 0])]))
    assert caught.value.__notes__ == ["The choices were parts=0."]
    for function, cause in [
        (3, "must be a function"),
        (lambda s, choose: choose("rows", []), "a list of options"),
        (lambda s, choose: choose([2, 4], "rows"), "a list of options"),
        (lambda s, choose: [choose("rows", x) for x in ([2], [4])], "twice"),
        (lambda s, choose: cn.jit(double).schedule(X), "another module"),
    ]:
        with raises(cn.ArgumentError, cause):
            tune(function)


def test_options_may_be_any_objects(tune):
    def schedule(s, choose):
        for loop, factor in zip(s.get_loops("B"), choose("how", [lambda: (2, 2), lambda: (8, 16)])(), strict=True):
            s.split(loop, [-1, factor])

    assert factors(tune(schedule).trace.to_json()) == (8, 16)


@pytest.mark.parametrize("seed", range(3))
def test_the_measurements_lead_the_search_to_the_best_of_a_large_space(seed):
    """Each of five decisions scales the time, by drawn factors. There are 1024 schedules."""
    rng = random.Random(seed)
    effects = [{x: math.exp(rng.gauss(0, 0.15)) for x in (2, 3, 4, 5)} for _ in range(5)]

    def schedule(s, choose):
        for k in range(5):
            s.split(s.get_loops("B")[0], [-1, choose(f"factor {k}", effects[k])])

    search = Search(UserSpace(MODULE, schedule), seed, 1)
    for candidate in itertools.islice(iter(lambda: search.propose(math.inf), None), 32):
        ratio = math.prod(each[x] / each[2] for each, x in zip(effects, factors(candidate.trace), strict=True))
        search.learn(Record(candidate.trace, candidate.choices, "", ratio))
    assert search.best_ratio < 1.02 * math.prod(min(each.values()) / each[2] for each in effects)


def test_the_wide_space_keeps_the_rules_pick_and_its_search_starts_with_good_predictions():
    module = cn.jit(lambda a, b: cn.relu(a.T @ b)).lower(numbers(300, 200), numbers(300, 250))
    wide = Choices(is_wide=True)
    assert schedule_with(module, wide, {}).trace == cn.auto_schedule(module).trace
    key, cycles = max(wide.cycles.items(), key=lambda each: len(each[1]))
    assert len(cycles) > 100 and {"pack" in name for name in cycles} == {False, True}
    search = Search(RuleSpace(module, {}), 0, 1)
    tried = [x.choices[key] for x in [search.propose(math.inf) for _ in range(6)] if key in x.choices]
    assert tried and all(cycles[name] < np.median([*cycles.values()]) for name in tried)


def test_jit_takes_a_tuned_schedule_from_a_file_of_records(tune, tmp_path, monkeypatch):
    path, built, jit_module = tmp_path / "records", [], sys.modules["cinnpy.jit"]
    monkeypatch.setattr(jit_module, "build", lambda x: built.append(str(x)) or cn.build(x))
    function = cn.jit(records=path)(double)
    with pytest.warns(UserWarning, match="cannot be read"):
        function(X)
    best = tune(tiled)
    for each in (function, pickle.loads(pickle.dumps(function))):
        assert_array_equal(each(X), X * 2)
        assert built.pop() == str(best) and each.schedule(X).trace == best.trace
    assert_array_equal(function(X[:5]), X[:5] * 2)
    assert "1 of 2 signatures had a tuned schedule" in repr(function)
    other = tune(lambda s, choose: s.tile(*s.get_loops("B"), 2, 2))
    assert function.schedule(X).trace == other.trace
    assert tune(tiled).trace == function.schedule(X).trace == best.trace
    assert cn.jit(double).schedule(X).trace != best.trace
    monkeypatch.setenv("CINNPY_RECORDS", str(path))
    assert cn.jit(double).schedule(X).trace == best.trace
    path.write_text(path.read_text().replace('"block": "B"', '"block": "gone"'))
    with pytest.warns(UserWarning, match="now refused"):
        assert_array_equal(cn.jit(double)(X), X * 2)


@pytest.mark.parametrize("view", [np.s_[::-2, 3:], np.s_[:, ::3]])
def test_a_jit_function_tunes_the_kernel_that_reads_a_view_in_place(view, tmp_path):
    x, path = numbers(150, 200)[view].T, tmp_path / "records"
    with raises(cn.ArgumentError, "records=path"):
        cn.jit(double).tune(x)
    function = cn.jit(lambda x, scale: double(x) * scale, records=path)
    function.tune(
        x, 0.5, schedule=lambda s, choose: s.unroll(s.get_loops("B")[1], choose("by", [2, 3])), progress=False
    )
    assert '"failure": "' not in path.read_text() and len(path.read_text().splitlines()) > 1
    assert_array_equal(function(x, 1.5), x * 3)
    assert "1 of 1 signatures" in repr(function)
