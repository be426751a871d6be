"""Pickled kernels, and the stored form of a module."""

import copy
import ctypes
import json
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.checks import numbers, raises
from support.cycles import carried, carrying_schedule
from support.paths import DATA
from support.runtime import add_kernel, add_module, matmul_schedule

import cinnpy as cn
from cinnpy.ir import serialize

A, B = np.random.default_rng(0).random((2, 19, 19), np.float32)


def varied_schedule():
    """Uses every kind of block but extern, and most of what else a module can hold."""
    n, scale = cn.Var("n"), cn.Var("scale", "float32")
    X, bins = cn.placeholder((n, 4), name="X", strided=True), cn.placeholder((n,), "int32", name="bins")
    old, r = cn.placeholder((3,), name="old"), cn.reduce_axis(4, name="r")
    scaled = cn.compute((n, 4), lambda i, j: cn.where(X[i, j] > 0.5, X[i, j] * scale, -np.inf), name="scaled")
    best = cn.compute((n,), lambda i: cn.reduce_argmax(scaled[i, r], r), name="best")
    running = cn.cumsum(best, 0, name="running")
    counts = cn.scatter_add(old, (n,), lambda i: ((bins[i],), X[i // 2, 0]), name="counts")
    group = cn.TensorGroup([running, counts])
    group.share_buffer(old, counts)
    group.ctrl_depend(counts, running)
    s = cn.Schedule(cn.lower("varied", [X, bins, scale, running, counts], group=group))
    s.compute_inline("scaled")
    s.rfactor(s.split(s.get_loops("best")[1], [-1, 3])[1])
    s.fuse(s.split(s.get_loops("best")[0], [-1, 5]))
    return s


def check_varied(kernel):
    x, bins, counts = A[:4].T, np.arange(19, dtype=np.int32) % 3, np.ones(3, np.float32)
    running, _ = kernel(x, bins, -2.0, counts)
    assert_array_equal(running, np.where(x > 0.5, x * -2, -np.inf).argmax(1).cumsum())
    assert_allclose(counts, 1 + np.bincount(bins, x[np.arange(19) // 2, 0]), rtol=1e-5)


def check_matmul(kernel):
    assert_allclose(kernel(A, B), A.astype(float) @ B, rtol=1e-5)


def check_carrying(kernel):
    for got, expected in zip(kernel(numbers(7, 9), 5), carried(numbers(7, 9), 5), strict=True):
        assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("schedule", "check"),
    [(matmul_schedule, check_matmul), (varied_schedule, check_varied), (carrying_schedule, check_carrying)],
)
def test_a_round_trip_changes_nothing(schedule, check):
    kernel = cn.build(schedule())
    again = pickle.loads(pickle.dumps(kernel))
    check(again)
    assert repr(again.module) == repr(kernel.module)
    assert serialize.fingerprint(again.module) == serialize.fingerprint(kernel.module)


def test_kernels_pickled_in_version_1_still_load():
    """The file is never to be made again: it stands for the pickles that users have kept."""
    matmul, varied = pickle.loads((DATA / "kernels_v1.pickle").read_bytes())
    check_matmul(matmul)
    check_varied(varied)


def test_pickles_with_reducers_and_cycles_still_load():
    """Nor is this one ever to be made again. It holds a kernel and its module."""
    kernel, module = pickle.loads((DATA / "kernels_v1_cycles.pickle").read_bytes())
    check_carrying(kernel)
    s = cn.Schedule(module)
    with raises(cn.ScheduleError, "D[1, 0] needs D[0, 0]"):  # it is still known to be a recurrence
        s.parallel(s.get_loops("D")[0])


def test_a_module_pickles_under_a_name_that_cannot_move():
    module = varied_schedule().module
    check_varied(cn.build(pickle.loads(pickle.dumps(module))))
    assert pickle.dumps(module, 0).startswith(b"ccinnpy.ir.serialize\nloads\n")


def test_what_could_not_be_loaded_again_is_refused_when_it_is_pickled():
    size = cn.Var("n")
    tensor = cn.placeholder((size,))
    for part, advice in [(size, "module"), (tensor, "module"), (matmul_schedule(), "trace")]:
        with pytest.raises(cn.CinnError, match=f"cannot be pickled.*{advice}"):
            pickle.dumps(part)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_schedule_goes_its_own_way(copied):
    s = cn.Schedule(add_module())
    loop = s.get_loops(s.get_all_blocks()[0])[0]
    other = copied(s)
    other.split(loop, [-1, 4])
    assert (len(s.trace), len(other.trace)) == (0, 1)


def test_a_deep_copy_of_a_definition_is_the_same_definition():
    X = cn.placeholder((cn.Var("n"),))
    Y, (n,) = copy.deepcopy([cn.compute(X.shape, lambda i: X[i] + 1), X.shape])
    assert_array_equal(cn.build(cn.lower("copied", [n, X, Y]))(19, A[0]), A[0] + 1)


def test_a_pickle_holds_no_machine_code():
    stored = pickle.dumps(add_kernel())
    assert b"ELF" not in stored and b'"arch":null' in stored


def test_a_deep_expression():
    X = cn.placeholder((2,), "int64")

    def chain(i):
        value = X[i]
        for _ in range(1500):
            value = value ^ (value >> 1)
        return value

    module = cn.lower("chain", [X, cn.compute((2,), chain)])
    x = expected = np.array([12345, 99])
    for _ in range(1500):
        expected = expected ^ (expected >> 1)
    assert_array_equal(cn.interpret(serialize.loads(serialize.dumps(module)))(x), expected)


def test_a_field_that_is_missing_takes_its_default():
    document = json.loads(serialize.dumps(add_module()))
    del document["records"][-1][1]["prefetches"]
    assert_array_equal(cn.build(serialize.loads(json.dumps(document)))(A[0], B[0]), A[0] + B[0])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2.*Upgrade"),
        (lambda text: text.replace('["Target"', '["eval"'), "damaged.*eval"),
        (lambda text: text.replace('"record":0', '"record":999'), "damaged"),
    ],
)
def test_damaged_text_is_refused(edit, message):
    with pytest.raises(cn.DefinitionError, match=message):
        serialize.loads(edit(serialize.dumps(add_module())))


def test_a_kernel_with_an_extern_stage_copies_but_does_not_pickle():
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda out: None)
    kernel = cn.build(cn.lower("opaque", [cn.extern((1,), "int8", [], function, name="filled")]))
    assert copy.deepcopy(kernel) is copy.copy(kernel) is kernel
    with pytest.raises(cn.BackendError, match="cannot be pickled: its extern stage filled"):
        pickle.dumps(kernel)


def test_multiprocessing():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        result = processes.submit(cn.build(matmul_schedule()), A, B).result()
    assert_allclose(result, A.astype(float) @ B, rtol=1e-5)


def test_a_dask_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    kernel = cn.build(matmul_schedule())
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        results = client.gather([client.submit(kernel, A, B), client.submit(operator.call, kernel, B, A)])
    assert_allclose(results, [A.astype(float) @ B, B.astype(float) @ A], rtol=1e-5)
