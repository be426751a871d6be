"""Whole programs: their memory, their failures, their size, and the processors that they are built for."""

import ctypes
import itertools
import os
import threading

import numpy as np
import pytest
from support.llvm import HOST, Compiled, assembly, at, buffer, f32, lanes, loop, program, put, run_script

from cinnpy.backends.llvm.machine import Machine
from cinnpy.backends.llvm.processors import PROCESSORS
from cinnpy.backends.llvm.runtime import loader, pool
from cinnpy.ir.errors import BackendError
from cinnpy.ir.expr import FALSE, TRUE, Cast, Op, Select, Var, index
from cinnpy.ir.expr.dtypes import FLOAT32, DType
from cinnpy.ir.expr.operators import apply, cast
from cinnpy.ir.nodes.signature import Requirement
from cinnpy.ir.nodes.stmt import Allocate, Call, Check, ExternFunction, If, IfDistinct
from cinnpy.ir.target import Target

Allocator = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
Releaser = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def real_runtime():
    fields = (ctypes.c_void_p * 5).from_address(pool.runtime_address())
    return fields, Allocator(fields[pool.ALLOCATE]), Releaser(fields[pool.RELEASE])


class WatchedRuntime:
    """Records the sizes of the live blocks at each allocation, and refuses the one numbered `failing`."""

    def __init__(self, failing=None):
        fields, allocate, release = real_runtime()
        self.live, self.history = {}, []

        def watched_allocate(size):
            self.history.append([*self.live.values(), size])
            if len(self.history) - 1 == failing:
                return None
            self.live[block := allocate(size)] = size
            return block

        self._hooks = Allocator(watched_allocate), Releaser(lambda block: (self.live.pop(block, 0), release(block))[1])
        self._fields = (ctypes.c_void_p * 5)(*fields[:2], *[ctypes.cast(x, ctypes.c_void_p) for x in self._hooks], 1)
        self.address = ctypes.addressof(self._fields)


def stepping(n, source, destination, kind="serial"):
    one = cast(f32(1), destination.dtype)
    return loop(n, lambda i: put(destination, i, apply("add", cast(at(source, i), one.dtype), one)), kind)


def test_temporaries_live_no_longer_than_needed_and_are_freed_on_every_path():
    n, fails, source, out = Var("n"), Var("fails", DType.bool), buffer(), buffer()
    a, b, c, d, private = (buffer(dtype, n) for dtype in ("int16", "int32", "float64", "int8", "float32"))
    through = Allocate((private,), (stepping(n, c, private), stepping(n, private, d), Check(fails, 2)))
    nests = stepping(n, source, a), stepping(n, a, b), stepping(n, b, c), loop(2, lambda _: through, "serial")
    run = Compiled(program([n, fails, source, out], *nests, stepping(n, d, out), workspace=((a, c), (b,), (d,))))
    data, result, runtime = np.arange(10, dtype="f"), np.zeros(10, "f"), WatchedRuntime()
    assert run(10, False, data, result, runtime=runtime.address) == 0
    assert result.tolist() == (data + 6).tolist()
    assert (runtime.history, runtime.live) == ([[80], [80, 40], [80, 10], [80, 10, 40]], {})
    for failing in (None, 0, 1, 2, 3):
        runtime = WatchedRuntime(failing)
        assert run(10, True, data, result, runtime=runtime.address) == (2 if failing is None else -1)
        assert runtime.live == {}


def test_a_worker_allocates_once_and_reports_a_refusal():
    n, out = Var("n"), buffer()
    private = buffer(size=n)
    body = lambda i: Allocate((private,), (put(private, n - 1, cast(i, FLOAT32)), put(out, i, at(private, n - 1))))  # noqa: E731
    run, result = Compiled(program([n, out], loop(100, body, "parallel"))), np.zeros(100, "f")
    runtime = WatchedRuntime()
    assert run(5, result, runtime=runtime.address) == 0
    assert (result.tolist(), runtime.history) == (list(range(100)), [[20]])
    assert run(2**58, result) == -1


def test_large_blocks_are_aligned_and_reused():
    _, allocate, release = real_runtime()
    for size in (0, 1, 65535, 65536, 5 << 20, 128 << 20, (128 << 20) + 1):
        blocks = [allocate(size) for _ in range(3)]
        assert len(set(blocks)) == 3
        for block in blocks:
            assert block % 64 == 0
            ctypes.memset(block + max(size - 1, 0), 1, min(size, 1))
            release(block)
    # More than the shelf has places for.
    for block in [allocate(65536) for _ in range(300)]:
        release(block)
    block = allocate(40 << 20)
    ctypes.memset(block, 77, 1)
    release(block)
    block = allocate(39 << 20)
    assert ctypes.string_at(block, 1) == b"M"
    release(block)


def test_locals_of_any_size_fit_a_small_stack():
    out, small, large = buffer(), buffer(size=4), buffer(size=16 << 20)
    middling = [buffer(size=6000) for _ in range(20)]

    def through(local, position, i):
        stores = put(local, position, f32(1)), put(out, i, apply("add", at(out, i), at(local, position)))
        return Allocate((local,), (If(index.less(-1, i), stores),))

    inner = loop(1000, lambda i: loop(1000, lambda j: through(small, j % 4, i)))
    outer = loop(1000, lambda i: [through(large, i * 16000, i), *[through(x, i, i) for x in middling]], "parallel")
    run, result = Compiled(program([out], inner, outer)), np.zeros(1000, "f")
    threading.stack_size(256 << 10)
    try:
        (thread := threading.Thread(target=run, args=[result])).start()
    finally:
        threading.stack_size(0)
    thread.join()
    assert (result == 1021).all()


def test_requirements_come_before_any_write():
    n, out = Var("n"), buffer()
    requirements = Requirement(index.less(0, n), ""), Requirement(index.less(n, 9), "")
    run, result = Compiled(program([n, out], put(out, 0, f32(1)), requirements=requirements)), np.zeros(1, "f")
    assert [(run(size, result), result[0]) for size in (0, 9, 5)] == [(1, 0), (2, 0), (0, 1)]


def test_the_first_failure_is_the_one_reported():
    assert Compiled(program([], Allocate((), (Check(FALSE, 1), Check(TRUE, 2), Check(TRUE, 3))), Check(TRUE, 4)))() == 2


def test_a_copy_is_skipped_only_for_the_same_memory():
    source, out = buffer(), buffer()
    run = Compiled(program([source, out], IfDistinct(source, out, (stepping(2, source, out, "parallel"),))))
    first, second = np.ones((2, 2), "f")
    run(first, first)
    run(first, second)
    assert (first.tolist(), second.tolist()) == ([1, 1], [2, 2])


def test_an_extern_gets_scalars_by_value_and_its_writes_are_seen():
    kind = ctypes.CFUNCTYPE(None, ctypes.c_int8, ctypes.c_double, *[ctypes.POINTER(ctypes.c_float)] * 2)
    function = ExternFunction("a b*/", kind(lambda small, real, x, y: y.__setitem__(0, small * real + x[0])))
    small, real, source, out = Var("int", DType.int8), Var("größe", DType.float64), buffer(), buffer()
    body = put(out, 1, at(out, 0)), Call(function, (small, real, source), out), put(out, 2, at(out, 0))
    run, result = (
        Compiled(program([small, real, source, out], Allocate((), body), externs=(function,))),
        np.ones(3, "f"),
    )
    run(-3, 0.5, np.float32([10]), result)
    assert result.tolist() == [8.5, 1, 8.5]


def test_a_deep_expression_of_diamonds_and_library_calls():
    source, out = buffer(), buffer()

    def body(i):
        x = at(source, i)
        for level in range(1700):
            x = apply("subtract", apply("add", x, f32(1)), apply("multiply", x, f32(0)))
            if level % 40 == 0:
                x = Select(apply("less", x, f32(0)), Op("lgamma", (x,), FLOAT32), x)
        return put(out, i, x)

    result = np.zeros(4, "f")
    Compiled(program([source, out], lanes(4, body)))(np.arange(4, dtype="f"), result)
    assert result.tolist() == [1700, 1701, 1702, 1703]


def test_a_long_chain_of_nests():
    n, source, out = Var("n"), buffer(), buffer()
    chain = [source, *[buffer(size=n) for _ in range(299)], out]
    nests = [stepping(n, a, b) for a, b in itertools.pairwise(chain)]
    run = Compiled(program([n, source, out], *nests, workspace=(tuple(chain[1:-1:2]), tuple(chain[2:-1:2]))))
    result = np.zeros(3, "f")
    run(3, np.arange(3, dtype="f"), result)
    assert result.tolist() == [300, 301, 302]


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads /proc")
def test_memory_levels_off_as_kernels_are_built_and_dropped():
    script = """
        from pathlib import Path
        out, result = buffer(), np.zeros(1, "f")
        def resident_after(numbers):
            for number in numbers:
                Compiled(program([out], put(out, 0, f32(number))))(result)
                assert result[0] == number
            return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        warm = resident_after(range(100))
        print((resident_after(range(100, 350)) - warm) // 250)
    """
    assert int(run_script(script)) < 4000  # bytes for each kernel, of which llvmlite's pass builder keeps 1500


def accumulating(rows, columns, vector):
    """The register tile of a matrix product."""
    depth, a, b, out, tile = Var("depth"), buffer(), buffer(), buffer(), buffer(size=rows * columns)

    def each(make):
        starts = [(row, start) for row in range(rows) for start in range(0, columns, vector)]
        return [lanes(vector, lambda k, at=at: make(at[0], at[1] + k, at[0] * columns + at[1] + k)) for at in starts]

    def step(r):
        product = lambda i, j, cell: (at(a, i * depth + r), at(b, r * columns + j), at(tile, cell))  # noqa: E731
        return each(lambda i, j, cell: put(tile, cell, apply("multiply_add", *product(i, j, cell))))

    clear = each(lambda i, j, cell: put(tile, cell, f32(0)))
    copy = loop(
        index.minimum(depth, rows),  # as many rows as an edge tile might have
        lambda i: [
            lanes(vector, lambda k, j=j: put(out, i * columns + j + k, at(tile, i * columns + j + k)))
            for j in range(0, columns, vector)
        ],
    )
    return program([depth, a, b, out], Allocate((tile,), (*clear, loop(depth, step), copy)))


@pytest.mark.parametrize(("rows", "columns", "vector"), [(6, 16, 16), (4, 24, 8), (4, 24, 24)])
def test_an_accumulator_tile_stays_in_registers(rows, columns, vector):
    lowered = accumulating(rows, columns, vector)
    a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype("f") for shape in ((rows, 11), (11, columns)))
    result = np.zeros((rows, columns), "f")
    Compiled(lowered)(11, a, b, result)
    assert result.tolist() == (a @ b).tolist()
    text = assembly(lowered, "znver3")
    assert text.count("vfmadd") == 12
    assert "(%rsp)" not in text


@pytest.mark.parametrize(
    ("cpu", "bits", "registers", "expected"),
    [
        ("skylake-avx512", 512, 32, "zmm"),
        ("haswell", 256, 16, "vmaskmovps"),
        ("x86-64", 128, 16, "addps"),
        ("neoverse-v1", 128, 32, "fadd"),
    ],
)
def test_cross_compiling(cpu, bits, registers, expected):
    machine = Machine.of(Target(cpu))
    assert (machine.vector_bits, machine.vector_registers) == (bits, registers)
    n, halves, source, out = Var("n"), buffer("float16"), buffer(), buffer("uint8")

    def body(i):
        total = apply("maximum", apply("add", Cast(at(halves, 3 * i), FLOAT32), at(source, i)), at(source, n - i))
        return If(index.less(i, n), (put(out, i, cast(total, DType.uint8)),))

    nest = loop(n, lambda tile: lanes(16, lambda lane: body(tile * 16 + lane)), "parallel")
    text = assembly(program([n, halves, source, out], nest), cpu)
    assert expected in text
    assert "__extendhfsf2" not in text
    assert "pthread_create" in machine.assembly(pool.runtime_ir(machine))


def test_llvm_knows_every_listed_processor(capfd):
    for name in PROCESSORS:
        assert Machine.of(Target(name)).object_code("define void @f() { ret void }", optimize=False)
    assert capfd.readouterr().err == ""


def test_which_processors_the_host_can_run():
    own, foreign = ("x86-64", "aarch64") if HOST.is_x86 else ("aarch64", "x86-64")
    assert [Machine.of(Target(name)).runs_on_host for name in ("cpu", own, foreign)] == [True, True, False]
    assert Machine.of(Target("znver4")).runs_on_host == HOST.has("avx512vbmi2")


def test_an_unknown_processor_is_refused():
    with pytest.raises(BackendError, match="Did you mean 'haswell'"):
        Machine.of(Target("haswel"))


def test_a_missing_symbol_is_an_error_and_not_a_crash():
    code = HOST.object_code("declare void @absent() define void @f() { call void @absent() ret void }")
    with pytest.raises(BackendError, match="could not be loaded"):
        loader.load(code).address("f")
