"""Barriers, double buffering and the reuse of shared memory."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from cuda_examples import mirror_through_shared, random, schedule_of, spread
from numpy.testing import assert_array_equal
from support.cuda import DEVICES, build_on

import cinnpy as cn
from cinnpy.backends.interpreter import Interpreter
from cinnpy.ir.nodes.stmt import Barrier, transform, walk
from cinnpy.ir.passes import pipeline

on_each_device = pytest.mark.parametrize("device", DEVICES)


def check(device, s, inputs, expected):
    kernel = build_on(device, s)
    assert_array_equal(kernel(*inputs), expected)
    assert_array_equal(cn.interpret(s)(*inputs), expected)
    return kernel


def stage_in_shared(s, block, loop, threads=64):
    s.compute_at(block, loop)
    s.set_buffer(block, "shared")
    s.bind(s.split(s.get_loops(block)[-1], [-1, threads])[1], "threadIdx.x")


def row_by_row(double=False, width=64, mirrored=True):
    """One block goes through the rows, each by way of the same shared tile."""
    m = cn.Var("m")
    A = cn.placeholder((m, width), name="A")
    tile = cn.compute((m, width), lambda i, j: A[i, j] + 1, name="tile")
    C = cn.compute((m, width), lambda i, j: tile[i, width - 1 - j if mirrored else j], name="C")
    s = schedule_of([A, C])
    rows, columns = s.get_loops(C)
    s.bind(s.split(columns, [-1, 64])[1], "threadIdx.x")
    stage_in_shared(s, tile, rows)
    if double:
        s.double_buffer(tile)
    return s


def chain_of_mirrors(stages):
    tensors = [cn.placeholder((2, 64), name="A")]
    for k in range(stages + 1):
        tensors.append(cn.compute((2, 64), lambda i, j: tensors[-1][i, 63 - j] + 1, name=f"T{k}"))
    s = schedule_of([tensors[0], tensors[-1]])
    rows, columns = s.get_loops(tensors[-1])
    s.bind(rows, "blockIdx.x")
    s.bind(columns, "threadIdx.x")
    for tensor in tensors[-2:0:-1]:
        stage_in_shared(s, tensor, rows)
    return s


def barriers_in(program):
    return sum(isinstance(stmt, Barrier) for nest in program.nests for stmt in walk(nest.body))


def without_barrier(program, number):
    numbers = itertools.count()
    (nest,) = program.nests
    body = transform(nest.body, lambda stmt: () if isinstance(stmt, Barrier) and next(numbers) == number else (stmt,))
    return replace(program, nests=(replace(nest, body=body),))


@on_each_device
def test_all_64_threads_reach_the_barrier_for_48_elements(device):
    A = cn.placeholder((48,), name="A")
    Y = cn.compute((48,), lambda i: A[i] + A[cn.minimum(i + 1, 47)], name="Y")
    s = schedule_of([A, Y])
    block, _ = spread(s, Y, threads=64)
    stage_in_shared(s, s.cache_read(Y, A, "shared"), block)
    a = random(48)
    check(device, s, [a], a + np.append(a[1:], a[-1]))


@on_each_device
@pytest.mark.parametrize(("double", "width"), [(False, 64), (True, 64), (True, 100), (True, 64 * 65)])
def test_a_tile_is_not_overwritten_while_it_is_read(device, double, width):
    s = row_by_row(double, width)
    kernel = check(device, s, [random(3, width)], random(3, width)[:, ::-1] + 1)
    for rows in (0, 1, 2):
        assert_array_equal(kernel(random(rows, width)), random(rows, width)[:, ::-1] + 1)
    assert kernel.resources["f_kernel"].shared_bytes == width * 4 * (1 + double)


@on_each_device
def test_threads_that_keep_to_their_own_elements_never_wait(device):
    kernel = check(device, row_by_row(width=200, mirrored=False), [random(3, 200)], random(3, 200) + 1)
    assert "__syncthreads" not in kernel.source


@on_each_device
def test_five_shared_stages_take_the_memory_of_two(device):
    a = np.arange(128, dtype=np.float32).reshape(2, 64)
    kernel = check(device, chain_of_mirrors(5), [a], a + 6)
    assert kernel.resources["f_kernel"].shared_bytes == 2 * 64 * 4
    assert kernel.source.count("__syncthreads") == 5


@pytest.mark.parametrize(
    ("make", "rows", "count"),
    [(lambda: mirror_through_shared(64), 2, 1), (row_by_row, 3, 2), (lambda: chain_of_mirrors(3), 2, 3)],
)
def test_the_emulator_and_the_interpreter_both_catch_each_removed_barrier(monkeypatch, make, rows, count):
    s, a = make(), random(rows, 64)
    program, right = pipeline.lower_to_program(s.module), cn.interpret(s)(a)
    assert barriers_in(program) == count
    monkeypatch.setenv("CINNPY_CACHE", "0")
    for number in range(count):
        broken = without_barrier(program, number)
        with pytest.raises(cn.CinnError, match=r"race|uninitialised|never written|before"):
            Interpreter(s.module, broken)(a)
        monkeypatch.setattr(pipeline, "lower_to_program", lambda _, broken=broken: broken)
        kernel = cn.build(s, emulate=True)
        assert not all(np.array_equal(kernel(a, reverse=reverse), right) for reverse in (False, True))


@on_each_device
def test_global_memory_that_a_block_writes_and_then_reads(device):
    A = cn.placeholder((3, 64), name="A")
    B = cn.compute((3, 64), lambda i, j: A[i, j] + 1, name="B")
    C = cn.compute((3, 64), lambda i, j: B[i, 63 - j], name="C")
    s = schedule_of([A, B, C])
    rows, columns = s.get_loops(B)
    s.bind(rows, "blockIdx.x")
    s.bind(columns, "threadIdx.x")
    s.reverse_compute_at(C, rows)
    s.bind(s.get_loops(C)[-1], "threadIdx.x")
    check(device, s, [random(3, 64)], (random(3, 64) + 1, random(3, 64)[:, ::-1] + 1))


def test_reading_what_another_block_made_is_refused():
    A = cn.placeholder((128,), name="A")
    B = cn.compute((128,), lambda i: A[i] + 1, name="B")
    C = cn.compute((128,), lambda i: B[127 - i], name="C")
    s = schedule_of([A, C])
    spread(s, B)
    spread(s, C)
    with pytest.raises(cn.ScheduleError):
        s.set_buffer(B, "shared")
        cn.build(s)


def test_a_nest_with_no_binding_is_refused_with_the_fix():
    A = cn.placeholder((128,), name="A")
    with pytest.raises(cn.ScheduleError, match="bind"):
        cn.build(schedule_of([A, cn.compute((128,), lambda i: A[i] + 1, name="B")]))


def test_a_barrier_in_a_loop_that_threads_run_unequally_often_is_refused():
    A, lengths = cn.placeholder((40, 32), name="A"), cn.placeholder((32,), "int32", name="lengths")

    def column_sum(i):
        r = cn.reduce_axis(lengths[i])
        return cn.reduce_sum(A[r, 31 - i], r)

    C = cn.compute((32,), column_sum, name="C")
    s = schedule_of([A, lengths, C])
    columns, rows = s.get_loops(C)
    s.bind(columns, "threadIdx.x")
    with pytest.raises(cn.ScheduleError):
        stage_in_shared(s, s.cache_read(C, A, "shared"), rows, threads=32)
        cn.build(s)
