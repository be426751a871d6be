"""The disk cache."""

import ctypes
import os
import re
import stat
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.runtime import add_kernel, add_module, gather_module, matmul_schedule, natively, output_of, start_python

import cinnpy as cn
from cinnpy.backends import cache
from cinnpy.backends.llvm.machine import Machine
from cinnpy.ir.passes import pipeline

ONES = np.ones(4, np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    add_kernel()  # loads what all kernels share, so that only they make entries here
    monkeypatch.setenv("CINNPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CINNPY_CACHE", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compiles():
    with mock.patch.object(pipeline, "lower_to_program", wraps=pipeline.lower_to_program) as spy:
        yield spy


def entries(folder):
    return sorted(folder.rglob("*.entry"))


def adds():
    return cn.build(add_module())(ONES, ONES).tolist() == [2] * 4


def test_a_warm_build_runs_no_pass(compiles):
    cold, warm = cn.build(matmul_schedule()), cn.build(matmul_schedule())
    a, b = np.random.default_rng(0).random((2, 37, 37), np.float32)
    assert_allclose(warm(a, b), a.astype(float) @ b, rtol=1e-5)
    assert compiles.call_count == 1
    assert warm.source == cold.source


def test_a_warm_kernel_keeps_its_errors_and_aliases(compiles):
    for _ in range(2):
        gather, add, x = cn.build(gather_module()), cn.build(add_module()), ONES.copy()
        with pytest.raises(cn.ArgumentError, match=r"X.*n = 4"):
            gather(ONES, np.array([4]))
        with natively():
            assert add(x, x, x).tolist() == [2] * 4
    assert compiles.call_count == 2


def test_a_warm_kernel_calls_its_own_externs(compiles):
    def kernel(*values):
        prototype = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
        P, Q = (cn.extern((1,), "int64", [], prototype(lambda out, x=x: out.__setitem__(0, x))) for x in values)
        return cn.build(cn.lower("digits", [cn.compute((), lambda: Q[0] * 10 + P[0])]))

    assert (kernel(1, 2)(), kernel(3, 4)(), compiles.call_count) == (21, 43, 1)


def test_programs_that_differ_a_little_do_not_share_an_entry():
    def kernel(fn):
        A, B = (cn.placeholder((1,), name="same") for _ in range(2))
        return cn.build(cn.lower("f", [A, B, cn.compute((1,), lambda i: fn(A[i], B[i]))]))

    for fn in (lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a * 0.0, lambda a, b: a * -0.0):
        assert kernel(fn)(ONES[:1], ONES[:1] * 2).tobytes() == fn(ONES[:1], ONES[:1] * 2).tobytes()


def test_the_key_covers_the_schedule_the_cpu_and_the_compiler(folder):
    s = cn.Schedule(add_module())
    cn.build(s)
    s.parallel(s.get_loops("C")[0])
    cn.build(s)
    host = Machine.host()
    with mock.patch.object(Machine, "of", return_value=Machine(host.triple, host.cpu, "")):
        cn.build(s)
    with mock.patch.object(cache, "_compiler_digest", return_value=b"edited"):
        cn.build(s)
    assert len(entries(folder)) == 4


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-9] + b"\xff" + data[-8:]]
)
def test_a_damaged_entry_is_replaced(folder, compiles, damage):
    assert adds()
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert adds() and adds() and compiles.call_count == 2


def test_an_entry_under_another_key_is_not_used(folder):
    cn.build(add_module("int32"))
    (other,) = entries(folder)
    assert adds()
    (entry,) = set(entries(folder)) - {other}
    entry.write_bytes(other.read_bytes())
    assert adds()


def test_a_folder_that_cannot_be_written_or_made(folder, monkeypatch):
    refusing = mock.patch.object(os, "open", side_effect=PermissionError)  # root ignores a folder's mode
    with refusing, pytest.warns(UserWarning, match="not cached: .* cannot be written to"):
        assert adds()
    assert not entries(folder)
    (folder / "file").touch()
    for setting in (str(folder / "file"), "~nouser/x", str(folder / ("x" * 300))):
        monkeypatch.setenv("CINNPY_CACHE_DIR", setting)
        with pytest.warns(UserWarning, match=f"not cached: .*{re.escape(setting)}"):
            assert adds()


def test_entries_are_private(folder, compiles):
    assert adds()
    (entry,) = entries(folder)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry, *entry.parents[:2])] == [0o600, 0o700, 0o700]
    entry.chmod(0o666)
    assert adds() and compiles.call_count == 2
    entry.parents[1].chmod(0o777)
    with pytest.warns(UserWarning, match="another user"):
        assert adds() and compiles.call_count == 3


@pytest.mark.parametrize("variable", ["CINNPY_CACHE", "CINNPY_DUMP_IR"])
def test_turning_the_cache_off(folder, monkeypatch, compiles, tmp_path, variable):
    monkeypatch.setenv(variable, "0" if variable == "CINNPY_CACHE" else str(tmp_path / "dump"))
    assert adds() and adds() and compiles.call_count == 2 and not folder.exists()


def test_the_least_recently_used_entries_are_evicted(folder, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 64_000)
    cache.cached(["favourite"], lambda: [b"kept"])
    (favourite,) = entries(folder)
    for number in range(200):
        assert cache.cached([str(number)], lambda: [bytes(1000), b""]) == [bytes(1000), b""]
        for entry in set(entries(folder)) - {favourite}:
            os.utime(entry, (0, 0))
        assert cache.cached(["favourite"], lambda: [b"lost"]) == [b"kept"]
    assert 20_000 < sum(entry.stat().st_size for entry in entries(folder)) <= 64_000


def test_processes_that_write_one_entry_at_once(folder, compiles):
    code = """
import numpy as np, cinnpy as cn, support.runtime
a = np.ones((3, 3), np.float32)
print(cn.build(support.runtime.matmul_schedule())(a, a).sum())
"""
    processes = [start_python(code, PYTHONHASHSEED=seed) for seed in "12"]
    assert [output_of(process) for process in processes] == ["27.0"] * 2
    a = np.ones((3, 3), np.float32)
    assert cn.build(matmul_schedule())(a, a).sum() == 27 and compiles.call_count == 0
    assert not list(folder.rglob("*.draft"))


def test_a_process_whose_source_changed_after_import_uses_no_cache(folder, monkeypatch):
    monkeypatch.setattr(cache, "IMPORTED_AT", -1)
    monkeypatch.setattr(cache, "_compiler_digest", cache._compiler_digest.__wrapped__)
    assert adds() and not entries(folder)


def test_a_dump_ends_with_the_emitted_code_even_when_it_is_cached(monkeypatch, tmp_path):
    kernel = cn.build(add_module())
    monkeypatch.setenv("CINNPY_DUMP_IR", str(tmp_path / "dump"))
    cn.build(kernel.module)
    *_, source, assembly = sorted((tmp_path / "dump").iterdir())
    assert (source.suffix, assembly.suffix) == (".ll", ".s")
    assert assembly.read_text().strip() == kernel.asm.strip()
