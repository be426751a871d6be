"""The thread pool: its size, its callers, and the life of the process around it."""

import ctypes
import ctypes.util
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.llvm import HOST, Compiled, at, buffer, counting, f32, loop, parallel_for, program, put, run_script

from cinnpy.backends.llvm.runtime import loader, pool
from cinnpy.backends.runtime import thread_count
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.expr import Var
from cinnpy.ir.expr.operators import apply
from cinnpy.ir.nodes.stmt import Check

on_linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="reads /proc")


@pytest.fixture(autouse=True)
def four_threads():
    before = thread_count.get_num_threads()
    thread_count.set_num_threads(4)
    yield
    thread_count.set_num_threads(before)


def on_every_thread(step):
    meeting = threading.Barrier(thread_count.get_num_threads(), timeout=60)
    parallel_for(meeting.parties, lambda i: (meeting.wait(), step(i)))


def test_each_iteration_runs_once_as_the_pool_grows_and_shrinks():
    run = counting()
    for size in (1, 2, 7, 3, 16):
        thread_count.set_num_threads(size)
        for count in (0, 1, 2, size, size + 1, 1000, 100_003):
            out = np.zeros(count + 1, "f")
            for _ in range(20):
                assert run(count, out) == 0
            assert (out[:-1] == 20).all()
            assert out[-1] == 0


def test_each_thread_gets_the_same_share_from_call_to_call():
    calls = [{}, {}, {}]
    for owners in calls:
        on_every_thread(lambda i, owners=owners: owners.update({i: threading.get_ident()}))
    assert calls[0] == calls[1] == calls[2]
    assert len(set(calls[0].values())) == 4


def test_the_others_take_over_the_share_of_a_stuck_thread():
    done, others_finished = [], threading.Event()

    def step(i):
        if i == 0:
            done.append(others_finished.wait(60))
        elif i == 99:  # the last of the first share
            others_finished.set()

    parallel_for(400, step)
    assert done == [True]


def test_a_parallel_loop_inside_another():
    rows, out = Var("rows"), buffer()
    inner = lambda i: loop(50, lambda j: put(out, i * 50 + j, f32(1), atomic=True), "parallel")  # noqa: E731
    run, result = Compiled(program([rows, out], loop(rows, inner, "parallel", start=2))), np.zeros((9, 50), "f")
    assert run(9, result) == 0
    assert result.tolist() == [[float(row >= 2)] * 50 for row in range(9)]
    run, result = counting(), np.zeros((4, 1000), "f")
    on_every_thread(lambda i: run(1000, result[i]))
    assert (result == 1).all()


def test_calls_and_builds_from_many_threads():
    def work(seed):
        run, out = counting(), np.zeros(500 + seed, "f")
        for turn in range(300):
            run(len(out), out)
            thread_count.set_num_threads(1 + (turn + seed) % 5)
        return set(out.tolist())

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(work, range(8))) == [{300}] * 8


def test_a_failure_in_any_share_is_reported():
    bad = Var("bad")
    run = Compiled(program([bad], loop(4000, lambda i: Check(apply("equal", i, bad), 7), "parallel")))
    assert [run(position) for position in (0, 1500, 3999, 4000)] == [7, 7, 7, 0]


def test_workers_compute_in_the_callers_floating_point_mode():
    libm, upward, modes = ctypes.CDLL(ctypes.util.find_library("m")), 0x800 if HOST.is_x86 else 0x400000, []
    one, tiny = buffer(), buffer()
    run = Compiled(program([one, tiny], put(one, 0, apply("add", at(one, 0), at(tiny, 0)))))

    def step(_):
        total = np.ones(1, "f")
        run(total, np.float32([2**-40]))
        modes.append(bool(total[0] > 1))

    on_every_thread(step)
    assert libm.fesetround(upward) == 0
    try:
        on_every_thread(step)
    finally:
        libm.fesetround(0)
    on_every_thread(step)
    assert modes == [False] * 4 + [True] * 4 + [False] * 4


def test_a_guest_of_a_library_without_openmp_uses_the_pool_with_its_own_thread_count():
    guest, meeting = pool.GuestRuntime.of(ctypes.CDLL(ctypes.util.find_library("m"))), threading.Barrier(6, timeout=60)
    guest.threads, met = 6, []
    parallel_for(6, lambda _: met.append(meeting.wait()), ctypes.addressof(guest))
    assert sorted(met) == list(range(6)) and thread_count.get_num_threads() == 4


def test_loops_run_when_no_thread_can_be_started():
    refuse = ctypes.CFUNCTYPE(ctypes.c_int32)(lambda: 11)
    accept = ctypes.CFUNCTYPE(ctypes.c_int32)(lambda: 0)
    stubs = {"pthread_create": refuse, "pthread_atfork": accept}
    code = HOST.object_code(pool.runtime_ir(HOST, standalone=False), optimize=False)
    library = loader.load(code, {name: ctypes.cast(stub, ctypes.c_void_p).value for name, stub in stubs.items()})
    runtime, out = library.address(pool.RUNTIME_SYMBOL), np.zeros(100, "f")
    ctypes.c_int32.from_address(runtime + 8 * pool.THREADS).value = 4
    assert counting()(100, out, runtime=runtime) == 0
    assert (out == 1).all()


@on_linux
def test_threads_start_on_first_need_then_sleep_and_let_the_process_end():
    script = """
        import time
        from pathlib import Path
        def tasks():
            return [x.read_text().rpartition(")")[2].split()[0] for x in Path("/proc/self/task").glob("*/stat")]
        others = len(tasks()) - 1  # qemu has a thread of its own
        run, out = counting(), np.zeros(100, "f")
        run(1, out)
        print(len(tasks()) - others)
        run(100, out)
        while tasks().count("S") < 2 + others:
            time.sleep(0.01)
        print(len(tasks()) - others)
        run(100, out)
    """
    assert run_script(script, CINNPY_NUM_THREADS="3").split() == ["1", "3"]


@on_linux
def test_fork_while_other_threads_run_and_build():
    script = """
        import threading
        run, stop = counting(), threading.Event()
        def check():
            out = np.zeros(50_000, "f")
            return run(len(out), out) == 0 and (out == 1).all()
        def repeat(action):
            while not stop.is_set():
                action()
        busy = [threading.Thread(target=repeat, args=[action]) for action in (check, counting)]
        check()
        for thread in busy:
            thread.start()
        for _ in range(8):
            if (child := os.fork()) == 0:
                run = counting()
                os._exit(0 if check() and len(os.listdir("/proc/self/task")) == 3 else 1)
            print(os.waitpid(child, 0)[1], end=" ")
        stop.set()
        print(check())
    """
    assert run_script(script, CINNPY_NUM_THREADS="3") == "0 " * 8 + "True"


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
@pytest.mark.parametrize("setting", ["", "3", "many"])
def test_the_pool_sizes_itself_without_python(tmp_path, setting):
    (tmp_path / "pool.o").write_bytes(HOST.object_code(pool.runtime_ir(HOST)))
    (tmp_path / "main.c").write_text("""
        extern struct { int (*run)(void *, void *, void *, long), (*claim)(long *); void *heap[2]; int threads; }
            cinnpy_runtime;
        static int task(long *total, long *cursor) {
            do __sync_fetch_and_add(total, cursor[1] - cursor[0]); while (cinnpy_runtime.claim(cursor));
            return 0;
        }
        int main(void) {
            long total = 0;
            cinnpy_runtime.run(&cinnpy_runtime, task, &total, 12345);
            return total == 12345 ? cinnpy_runtime.threads % 256 : 0;
        }
    """)
    subprocess.run(["cc", "main.c", "pool.o", "-lpthread", "-o", "main"], cwd=tmp_path, check=True)
    used = subprocess.run([tmp_path / "main"], env={"CINNPY_NUM_THREADS": setting}, timeout=60).returncode
    assert used == 3 if setting == "3" else thread_count.usable_cpus() <= used <= os.cpu_count()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 48),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n", "a/b/cpu.max": "max 100000\n"}, 48),
        ({"a/cpu.max": "150000 100000\n", "a/b/cpu.max": "900000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 48),
        ({"cpu/old/cpu.cfs_quota_us": "5000\n", "cpu/old/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_the_default_size_follows_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": "3:cpu,cpuacct:/old\n0::/a/b\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count.usable_cpus(tmp_path) == expected


@pytest.mark.parametrize("count", [0, -1, 1025, 2.0, True, "2", None])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(ArgumentError, match="whole number from 1 to 1024"):
        thread_count.set_num_threads(count)
    assert thread_count.get_num_threads() == 4


def test_a_bad_number_in_the_environment_is_named(monkeypatch):
    monkeypatch.setattr(thread_count, "_count", None)
    monkeypatch.setenv("CINNPY_NUM_THREADS", "all")
    with pytest.raises(ArgumentError, match=r"CINNPY_NUM_THREADS .* 'all'"):
        thread_count.get_num_threads()
