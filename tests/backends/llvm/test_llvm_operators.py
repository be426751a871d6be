"""Every primitive and cast on edge values, as scalars and vectors, against NumPy."""

import ctypes
import itertools

import numpy as np
import pytest
from support.llvm import HOST, RUNNABLE, Compiled, at, buffer, f32, lanes, loop, program, put

from cinnpy.backends.llvm.codegen.core import MAIN_SYMBOL, emit_core
from cinnpy.backends.llvm.runtime import loader
from cinnpy.ir.expr import Cast, Const, IndexOp, Op, Select, index, operators, values
from cinnpy.ir.expr.dtypes import FLOAT32, INT64, DType
from cinnpy.ir.expr.evaluate import index_value
from cinnpy.ir.expr.operators import OPERATORS, apply
from cinnpy.ir.nodes.stmt import Allocate

TYPES = [dtype for dtype in DType if not dtype.is_half]
PRIMITIVES = [row for row in OPERATORS.values() if row.expand is None and row.libm is None]
machines = pytest.mark.parametrize("machine", RUNNABLE, ids=lambda machine: machine.cpu)


def edge_values(dtype):
    if dtype.is_float:
        limits = np.finfo(dtype.numpy)
        powers = np.array([2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)], dtype.numpy)
        sizes = [0, 0.5, 1, 1.5, 2.5, np.inf, np.nan, limits.max, limits.smallest_subnormal]
        sizes += [*powers, *np.nextafter(powers, 0)]
        return np.array(sizes + [-size for size in sizes], dtype.numpy)
    low, high = dtype.limits
    wanted = {low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, high // 2 + 1, high - 1, high}
    wanted |= {sign * 2**31 + step for sign in (1, -1) for step in (-1, 0)}
    return np.array(sorted(value for value in wanted if low <= value <= high), dtype.numpy)


def mapped(machine, inputs, formulas):
    """Each formula of the inputs' elements, computed by scalar code and by vector code."""
    count, width = len(inputs[0]), 4
    tiles = -(-count // width)
    sources = [buffer(array.dtype) for array in inputs]
    outputs = [buffer(formula(*[at(source, 0) for source in sources]).dtype) for formula in formulas]

    def body(i, row):
        operands = [at(source, i) for source in sources]
        return [put(out, i + row * tiles * width, f(*operands)) for out, f in zip(outputs, formulas, strict=True)]

    scalar = loop(count, lambda i: body(i, 0))
    vector = loop(tiles, lambda tile: lanes(width, lambda lane: body(tile * width + lane, 1)))
    results = [np.zeros((2, tiles * width), out.dtype.numpy) for out in outputs]
    padded = [np.resize(array, tiles * width) for array in inputs]
    assert Compiled(program(sources + outputs, scalar, vector), machine)(*padded, *results) == 0
    return [result[:, :count] for result in results]


def assert_same_bits(results, expected, label):
    bits = f"u{expected.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (results.view(bits) != expected.view(bits)) & ~((results != results) & (expected != expected))
    assert not wrong.any(), f"{label}: {results[wrong][:5]} at {np.argwhere(wrong)[:5].tolist()}"


@machines
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_primitives(machine, dtype):
    x, y = np.array(list(itertools.product(edge_values(dtype), repeat=2)), dtype.numpy).T
    rows = [row for row in PRIMITIVES if dtype.kind in row.kinds and row.arity < 3]
    results = mapped(machine, [x, y], [lambda *xs, row=row: apply(row.name, *xs[: row.arity]) for row in rows])
    for row, result in zip(rows, results, strict=True):
        assert_same_bits(result, operators.compute(row.name, dtype, [x, y][: row.arity]), row.name)


@pytest.mark.parametrize("dtype", [DType.float32, DType.int8, DType.int64, DType.uint32], ids=str)
def test_primitives_with_a_constant_operand(dtype):
    x = edge_values(dtype)
    names = (
        ["minimum", "maximum"] if dtype.is_float else ["trunc_quotient", "trunc_remainder", "right_shift", "left_shift"]
    )
    numbers = [0.0, -0.0, 1.5, np.nan] if dtype.is_float else {0, 3, 64, *dtype.limits, max(-1, dtype.limits[0])}
    cases = list(itertools.product(names, numbers, (1, -1)))
    formulas = [lambda x, case=case: apply(case[0], *(x, Const(case[1], dtype))[:: case[2]]) for case in cases]
    for (name, number, order), result in zip(cases, mapped(HOST, [x], formulas), strict=True):
        expected = operators.compute(name, dtype, (x, np.full_like(x, number))[::order])
        assert_same_bits(result, expected, (name, number, order))


@machines
def test_only_fma_and_multiply_add_fuse(machine):
    x, z = np.float32([1 + 2**-12]), np.float32([-1 - 2**-11])
    formulas = [
        lambda x, z: apply("fma", x, x, z),
        lambda x, z: apply("multiply_add", x, x, z),
        lambda x, z: apply("add", apply("multiply", x, x), z),
    ]
    fuses = machine.has("fma") or not machine.is_x86
    assert [set(result.ravel()) for result in mapped(machine, [x, z], formulas)] == [{2**-24}, {2**-24 * fuses}, {0}]


@machines
@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts(machine, source):
    x, targets = edge_values(source), [dtype for dtype in TYPES if dtype is not source]
    results = mapped(machine, [x], [lambda x, dtype=dtype: Cast(x, dtype) for dtype in targets])
    for dtype, result in zip(targets, results, strict=True):
        assert_same_bits(result, values.convert(x, dtype), dtype)


@machines
@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16], ids=str)
def test_every_half_and_every_tie_between_two(machine, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32([65520, 3.4e38, 1e-45]))
        probes = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        expected = probes.astype(dtype.numpy)
    assert_same_bits(*mapped(machine, [halves], [lambda x: Cast(x, FLOAT32)]), wide, "widening")
    assert_same_bits(*mapped(machine, [probes], [lambda x: Cast(x, dtype)]), expected, "narrowing")


def test_index_divisions_floor_and_never_trap():
    pairs = list(itertools.product([-(2**40), -8, -7, -1, 0, 1, 7, 8, 2**40], [-3, -1, 0, 1, 3, 8]))
    cases = list(itertools.product(["floordiv", "mod"], [None, 8, 7, -3]))
    formulas = [
        lambda x, y, case=case: IndexOp(case[0], (x, y if case[1] is None else Const(case[1]))) for case in cases
    ]
    # These may be computed, though not used, where what is known of their operands does not hold.
    formulas += [lambda x, y, name=name: IndexOp(name, (x, y)) for name in ("div", "rem")]
    for (name, divisor), result in zip(cases, mapped(HOST, list(np.array(pairs).T), formulas), strict=False):
        assert result.tolist() == [[index_value(name, [x, divisor or y]) for x, y in pairs]] * 2


def test_an_overflow_in_an_unchosen_index_does_no_harm():
    x = np.array([2**62, -(2**63), 5, 2**63 - 1])
    formula = lambda x: Select(apply("equal", x, Const(5)), index.maximum(x * 8 + 1, 0), Const(-1, INT64))  # noqa: E731
    assert mapped(HOST, [x], [formula])[0].tolist() == [[-1, -1, 41, -1]] * 2


def test_the_c_library_is_called_only_for_the_lanes_that_need_it():
    source, out = buffer(), buffer()

    def body(i):
        x, call = at(source, i), lambda x: Op("lgamma", (x,), FLOAT32)
        slow = Select(apply("less", x, f32(100)), apply("negative", call(x)), call(f32(1)))
        return Allocate((), (put(out, i, Select(apply("less", x, f32(10)), x, slow)),))

    nests = loop(2, lambda tile: lanes(4, lambda lane: body(tile * 4 + lane))), loop(10, body, start=8)
    asked = []
    spy = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(lambda x: asked.append(x) or x + 0.5)
    run = Compiled(program([source, out], *nests))
    code = HOST.object_code(emit_core(run.program, HOST))
    library = loader.load(code, {"lgammaf": ctypes.cast(spy, ctypes.c_void_p).value})
    run.main = type(run.main)(library.address(MAIN_SYMBOL))
    result = np.zeros(10, "f")
    run(np.float32([1, 2, 3, 4, 5, 20, 7, 30, 8, 40]), result)
    assert result.tolist() == [1, 2, 3, 4, 5, -20.5, 7, -30.5, 8, -40.5]
    assert [x for x in asked if x != 1] == [20, 30, 40]
