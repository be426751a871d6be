"""The tuner's search, workers and records. Where a test needs to know which schedule is faster, it makes times up."""

import importlib
import itertools
import json
import os
import shutil
import signal
import warnings
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.checks import numbers, raises
from support.paths import DATA

import cinnpy as cn
from cinnpy.ir import serialize
from cinnpy.tuning import bench, records, spaces
from cinnpy.tuning.bench import Outcome, Problem
from cinnpy.tuning.worker import Worker

X = numbers(64, 64)


def doubling(n=64):
    A = cn.placeholder((n, 64), name="A")
    return cn.lower("double", [A, cn.compute((n, 64), lambda i, j: A[i, j] * 2, name="B")])


def toy_rules(module, choices, sizes, rows=2):
    """Tiles of rows x columns, where there are columns to choose only if there are 8 rows."""
    s = cn.Schedule(module)
    i, j = s.get_loops("B")
    rows = choices.pick("rows", rows, [4, 8, 16, 0])  # 0 is refused
    choices.pick("idle", False, [True])
    s.split(i, [-1, rows])
    s.split(j, [-1, choices.pick("columns", 2, [4, 32]) if rows == 8 else 2])
    return s


def tile_of(trace):
    return tuple(step["args"]["factors"][1] for step in json.loads(trace)["steps"])


class Scripted(Executor):
    """Answers with `ratio(tile, is_final)` in place of measuring."""

    def __init__(self, ratio=lambda tile, final: {(8, 2): 0.9, (8, 32): 0.5}.get(tile, 1.5)):
        self.ratio, self.searched, self.final = ratio, [], []

    def submit(self, fn, problem, traces, rounds):
        final, future = rounds > 5, Future()
        ratios = [self.ratio(tile_of(trace), final) for trace in traces]
        (self.final if final else self.searched).extend(map(tile_of, traces))
        future.set_result([Outcome(failure=x) if isinstance(x, str) else Outcome(x) for x in ratios])
        return future


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


@pytest.fixture
def tuned(monkeypatch, path):
    """Tunes `doubling` under the toy rules, and gives the tile that it chose."""
    monkeypatch.setattr(spaces, "schedule_with", toy_rules)

    def tune(executor, module=None, x=X, **options):
        options = {"seconds": 100, "records": path, "jobs": 1, "progress": False} | options
        schedule = cn.tune(module or doubling(), x, executor=executor, **options)
        assert_array_equal(cn.interpret(schedule)(x), x * 2)
        return tile_of(schedule.trace.to_json())

    return tune


def test_it_follows_dependent_choices_and_measures_each_schedule_once(tuned):
    assert tuned(executor := Scripted()) == (8, 32)
    assert sorted(executor.searched) == [(4, 2), (8, 2), (8, 4), (8, 32), (16, 2)]


def test_a_lucky_measurement_does_not_displace_the_rule(tuned):
    assert tuned(executor := Scripted(lambda tile, final: 1.01 if final else 0.5)) == (2, 2)
    assert executor.final


def test_a_failure_costs_only_its_candidate(tuned, path):
    assert tuned(Scripted(lambda tile, final: 0.8 if tile == (16, 2) else "it crashed")) == (16, 2)
    assert "it crashed" in path.read_text()


def test_a_result_is_reused_until_there_is_more_time(tuned):
    tuned(Scripted())
    assert tuned(again := Scripted(), seconds=50) == (8, 32)
    assert not again.searched and not again.final
    assert tuned(longer := Scripted(), seconds=200) == (8, 32)
    assert not longer.searched and longer.final


def test_records_are_kept_in_the_cache_folder_unless_it_is_off(tuned, monkeypatch, tmp_path):
    monkeypatch.setenv("CINNPY_CACHE_DIR", str(tmp_path))
    for setting, is_measured in (("1", True), ("1", False), ("0", True)):
        monkeypatch.setenv("CINNPY_CACHE", setting)
        tuned(executor := Scripted(), records=None)
        assert bool(executor.searched) == is_measured


def test_records_are_keyed_on_program_sizes_and_threads(tuned):
    threads, symbolic = cn.get_num_threads(), doubling(cn.Var("n"))
    try:
        for module, x, count in ((None, X, 1), (None, X, 2), (symbolic, X, 2), (symbolic, X[:9], 2)):
            cn.set_num_threads(count)
            tuned(executor := Scripted(), module, x)
            assert executor.searched
    finally:
        cn.set_num_threads(threads)


def test_a_search_goes_on_after_an_interrupt_and_damage(tuned, path):
    def interrupted(tile, final):
        if tile == (8, 32):
            raise KeyboardInterrupt
        return 0.9 if tile == (8, 2) else 1.5

    with pytest.raises(KeyboardInterrupt):
        tuned(first := Scripted(interrupted))
    whole = path.read_bytes()
    line = whole.splitlines(keepends=True)[0]
    later = line.replace(b'"version": 1', b'"version": 2', 1).replace(b'"budget": null', b'"budget": 999')
    path.write_bytes(b"\xff\xfe\n[]\n" + whole + later + line[:99])
    for executor in (second := Scripted(), third := Scripted()):
        with pytest.warns(UserWarning, match=r"Skipping lines 1, 2, \d+, \d+ of .*records.jsonl"):
            assert tuned(executor) == (8, 32)
    assert first.searched and set(first.searched).isdisjoint(second.searched) and not third.final


LAYOUTS = {
    "lines": lambda values: "".join(json.dumps(value) + "\n" for value in values),
    "spaced lines": lambda values: "\n\n".join(json.dumps(value, sort_keys=True) for value in values),
    "indented": lambda values: "\n".join(json.dumps(value, indent=2) for value in values),
    "list": json.dumps,
    "indented list": lambda values: json.dumps(values, indent="\t"),
    "list of lines": lambda values: "[\n" + ",\n".join(map(json.dumps, values)) + "\n]",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_records_that_were_saved_again_are_read_and_never_corrupted(tuned, path, layout):
    tuned(Scripted())
    values = [json.loads(line) for line in path.read_text().splitlines()]
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    for encoding, newline in itertools.product(encodings, ["\n", "\r\n", "\r"]):
        path.write_bytes(saved := LAYOUTS[layout](values).replace("\n", newline).encode(encoding))
        store = records.Records(values[0]["key"], path)
        with warnings.catch_warnings(action="error"):
            found = store.read()
            assert len(found) == len(values)
            if layout in ("lines", "spaced lines") and encoding.startswith("utf-8"):
                store.add(found[0])
                assert len(store.read()) == len(values) + 1
                continue
        with pytest.warns(UserWarning, match="cannot add to .*records.jsonl"):
            store.add(found[0])
        assert path.read_bytes() == saved
    with warnings.catch_warnings(action="error"):
        assert tuned(executor := Scripted()) == (8, 32) and not executor.searched


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_that_was_cut_short_loses_only_its_last_record(path, layout, encoding):
    values = [json.loads(line) for line in (DATA / "tuning_v1.jsonl").read_text().splitlines()]
    for cut in range(15, 200, 23):
        path.write_bytes(LAYOUTS[layout](values).encode(encoding)[:-cut])
        with pytest.warns(UserWarning, match=r"Skipping (line|item) \d+ of .*records.jsonl"):
            assert len(records.Records(values[0]["key"], path).read()) == len(values) - 1


@pytest.mark.parametrize("content", [b"import cinnpy\n", b'{"a": 1}\n', bytes(range(256)), b"{" * 10_000, b"{\n"])
def test_a_file_of_something_else_is_named_and_left_alone(tuned, path, content):
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="records.jsonl") as seen:
        assert tuned(Scripted(), seed=np.int64(1), seconds=np.float32(100), progress=True) == (8, 32)
    assert len(seen) == 2 and path.read_bytes() == content


def test_records_with_nowhere_to_go(tuned, monkeypatch):
    for path in ("~nouser/x", "a\0b", os.devnull + "/x"):
        with raises(cn.ArgumentError, "cannot be kept"):
            tuned(Scripted(), records=path)
    monkeypatch.setenv("CINNPY_CACHE_DIR", "~nouser/x")
    with pytest.warns(UserWarning, match="cannot be kept in the cache folder: CINNPY_CACHE_DIR"):
        assert tuned(Scripted(), records=None) == (8, 32)


def test_a_result_that_no_longer_applies_is_searched_for_again(tuned, path):
    tuned(Scripted())
    *earlier, result = path.read_text().splitlines()
    path.write_text("\n".join([*earlier, result.replace('"block": "B"', '"block": "gone"')]))
    assert tuned(Scripted()) == (8, 32)


@pytest.mark.parametrize(("ratio", "tile"), [(0.5, (8, 32)), (1.5, (3, 3))])
def test_an_old_result_has_to_beat_new_rules(tuned, monkeypatch, ratio, tile):
    def new_rules(module, choices, sizes):
        s = cn.Schedule(module)
        for loop in s.get_loops("B"):
            s.split(loop, [-1, 3])
        return s

    tuned(Scripted())
    monkeypatch.setattr(spaces, "schedule_with", new_rules)
    assert tuned(Scripted(lambda tile, final: ratio)) == tile


def test_version_1_records_are_read(tuned, path, monkeypatch):
    shutil.copy(DATA / "tuning_v1.jsonl", path)
    key = json.loads(path.read_text().splitlines()[0])["key"]
    assert [record.budget for record in records.Records(key, path).read()][-2:] == [None, 100]
    monkeypatch.setattr(importlib.import_module("cinnpy.tuning.tuner"), "_key", lambda *_: key)
    assert tuned(executor := Scripted()) == (8, 32) and not executor.searched


def test_writers_can_share_a_file(path):
    def write(number):
        store = records.Records({"writer": number}, path)
        for _ in range(30):
            store.add(records.Record('{"steps": "%s"}' % ("x" * 20_000), {}, "", 0.5))
        return len(store.read())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, range(4))) == [30] * 4


def test_a_worker_outlives_a_hang_a_crash_and_a_bad_trace():
    A, r, k = cn.placeholder((8000,), name="A"), cn.reduce_axis(8000), cn.reduce_axis(8000)
    P = cn.compute((8000,), lambda i: cn.reduce_max(A[r] + i, r), name="P")
    module = cn.lower("f", [A, cn.compute((8000,), lambda j: cn.reduce_max(P[k] + j, k), name="C")])
    rule, endless = cn.auto_schedule(module).trace.to_json(), cn.Schedule(module)
    endless.compute_at("P", endless.get_loops("C")[0])  # 8000 times the work
    worker = Worker(Problem(serialize.dumps(module), rule, (numbers(8000),), 1, timeout=1))
    try:
        assert worker.measure(endless.trace.to_json(), 1).failure == "it ran out of time"
        worker._problem = Problem(**vars(worker._problem) | {"timeout": 60})
        assert "not a trace" in worker.measure("{}", 1).failure
        os.kill(worker._running[0].pid, signal.SIGKILL)
        assert "crashed" in worker.measure(rule, 1).failure
        assert worker.measure(rule, 1).failure is None
    finally:
        worker.close()


@pytest.mark.parametrize("fault", [lambda a, b: np.multiply(a, 2.01, out=b), lambda a, b: b])
def test_a_wrong_or_unwritten_result_is_rejected(monkeypatch, fault):
    nothing = cn.Trace().to_json()
    checker = bench.Bench(Problem(serialize.dumps(doubling()), nothing, (X,), cn.get_num_threads(), None))
    assert checker.measure(nothing, 1).failure is None
    monkeypatch.setattr(bench, "build", lambda schedule: fault)
    assert "differs" in checker.measure(nothing, 1).failure


def test_results_agree_up_to_the_order_of_a_sum():
    expected = np.float32([1000, 0, np.nan, np.inf])
    assert bench.agrees(expected + np.float32(1e-3), expected)
    assert not bench.agrees(np.float32([1000, 0, 0, np.inf]), expected)
    assert not bench.agrees(np.float32([1000, 0, np.nan, 9]), expected)
    assert not bench.agrees(np.int64([10**9 + 1]), np.int64([10**9]))


def real_search(path, **options):
    module, a, b = cn.jit(lambda a, b: cn.relu(a @ b)).lower(X, X), X, X.T
    assert_array_equal(cn.build(cn.tune(module, a, b, records=path, **options))(a, b), np.maximum(a @ b, 0))
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(lines) > 1 and not any(line["failure"] for line in lines)


def test_a_real_search_shows_its_progress(path, capsys):
    real_search(path, seconds=2)
    assert "the rule's speed" in capsys.readouterr().err


def test_dask_s_executor(path):
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        real_search(path, seconds=1, executor=client.get_executor(), jobs=1, progress=False)


def test_arguments_are_left_as_they_were(monkeypatch, path):
    monkeypatch.setattr(spaces, "schedule_with", toy_rules)
    A, rate = cn.placeholder((64, 64), name="A"), cn.Var("rate", "float32")
    B = cn.compute((64, 64), lambda i, j: A[i, j] + rate, name="B")
    group, x = cn.TensorGroup(B), X.copy()
    group.share_buffer(A, B)
    cn.tune(cn.lower("step", [rate, B], group=group), 1.0, x, seconds=1, records=path, progress=False)
    assert_array_equal(x, X)
    assert len(path.read_text().splitlines()) > 1 and '"failure": "' not in path.read_text()


def test_an_error_in_the_rule_s_own_run_is_raised(monkeypatch, path):
    monkeypatch.setattr(spaces, "schedule_with", toy_rules)
    A, K = cn.placeholder((4,)), cn.placeholder((64, 64), "int64")
    module = cn.lower("f", [A, K, cn.compute((64, 64), lambda i, j: A[K[i, j]], name="B")])
    with raises(cn.ArgumentError, "out of range"):
        cn.tune(module, numbers(4), X.astype("int64"), records=path, progress=False)


def test_bad_arguments_are_refused(tmp_path):
    for options in ({"seconds": -1}, {"seconds": float("nan")}, {"timeout": 0}, {"jobs": 0}, {"executor": 2}):
        with raises(cn.ArgumentError, f"{min(options)} must be"):
            cn.tune(doubling(), X, **options)
    with raises(cn.ArgumentError, "cannot be kept"):
        cn.tune(doubling(), X, records=tmp_path)
    with raises(cn.ArgumentError, "must have shape"):
        cn.tune(doubling(), X[:3])
    with raises(cn.DefinitionError, "takes a Module"):
        cn.tune(cn.Schedule(doubling()), X)
