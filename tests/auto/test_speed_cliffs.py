"""What makes code slow beside the usual shapes, checked in the generated code and not by timing it."""

import re

import numpy as np
import pytest

import cinnpy as cn
from cinnpy import ops
from cinnpy.ir.passes.pipeline import lower_to_program
from cinnpy.ir.printing.statements import program_text

HASWELL = cn.Target("cpu", "haswell")


def scheduled(fn, *shapes, dtype="float32", target=HASWELL):
    inputs = [cn.placeholder(shape, dtype) for shape in shapes]
    outputs = fn(*inputs)
    return cn.Schedule(cn.lower("f", [*inputs, *(outputs if isinstance(outputs, list) else [outputs])], target))


def instructions(s, pattern):
    return len(re.findall(rf"^\s+({pattern})\s", cn.build(s).asm, re.MULTILINE))


@pytest.mark.parametrize("seed", range(12))
def test_indices_recombine_after_any_fuse_and_split(seed):
    rng = np.random.default_rng(seed)
    shape = [cn.Var(f"n{k}") if rng.random() < 0.25 else int(rng.choice([3, 13, 24, 384])) for k in range(4)]
    s = scheduled(lambda a, b: a + b, shape, shape)
    loops = s.get_loops("add")
    first = int(rng.integers(3))
    loops[first : first + 2] = [s.fuse(loops[first : first + 2])]
    s.vectorize(s.split(s.fuse(loops), [-1, int(rng.choice([96, 256, 1000]))])[1], int(rng.choice([8, 16, 32])))
    accesses = re.findall(r"\[([^\]]*)\]", program_text(lower_to_program(s.module)).partition("\n")[2])
    assert accesses and not any(re.search(r"//|%|div|rem", each) for each in accesses)


@pytest.mark.parametrize("columns", [7, 10, 11, 13, 14, 15, 19])
def test_a_vector_of_any_length_stays_in_vector_registers(columns):
    s = scheduled(lambda a, b: a @ b, (96, 128), (128, columns))
    i, j, r = s.get_loops("matmul")
    _, rows = s.split(i, [-1, 3])
    s.reorder([r, rows, j])
    s.unroll(rows)
    s.vectorize(j)
    assert instructions(s, r"vfmadd\w+ps") and not instructions(s, r"vfmadd\w+ss")
    assert instructions(s, "vinsertps") <= 1


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_channels_are_interleaved_by_shuffles(dtype):
    s = scheduled(lambda *planes: ops.stack(planes, 1), *[(4096,)] * 3, dtype=dtype)
    s = cn.auto_schedule(s.module)
    assert not instructions(s, r"vpextrb|vpinsrb|vextractps|vinsertps|movb")


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64"])
def test_a_loop_divides_by_a_scalar_only_once(dtype):
    divisor, x = cn.Var("d", dtype), cn.placeholder((4096,), dtype)
    s = cn.Schedule(cn.lower("f", [x, divisor, cn.compute(x.shape, lambda i: x[i] // divisor, "Y")], HASWELL))
    s.vectorize(s.get_loops("Y")[0], 16)
    loop = re.search(r"^(\.LBB\w+):((?:(?!\.LBB\w+:).)*?)j\w+\s+\1$", cn.build(s).asm, re.MULTILINE | re.DOTALL)
    assert "mul" in loop[2] and "div" not in loop[2]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_division_by_a_scalar_is_exact(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    edges = [
        limits.min,
        limits.min + 1,
        limits.max - 1,
        limits.max,
        0,
        1,
        2,
        3,
        7,
        limits.max // 2,
        limits.max // 2 + 1,
    ]
    edges += [-1, -2, -7] * (limits.min < 0)
    drawn = rng.integers(limits.min, limits.max, 300, dtype, True) >> rng.integers(0, limits.bits, 300).astype(dtype)
    values, divide = np.concatenate([np.array(edges, dtype), drawn]), cn.jit(lambda x, d: (x // d, x % d))
    for divisor in values[:80]:
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(divide(values, divisor), (values // divisor, values % divisor))


def sparse_product(starts, columns, values, x):
    def row(i):
        k = cn.reduce_axis(starts[i + 1] - starts[i])
        return cn.reduce_sum(values[starts[i] + k] * x[columns[starts[i] + k]], k)

    return cn.compute((starts.shape[0] - 1,), row)


def test_the_checks_of_a_row_s_indices_are_hoisted_and_still_made():
    rng, product = np.random.default_rng(0), cn.jit(sparse_product)
    starts, columns = np.cumsum([0, *rng.integers(0, 40, 30)]), rng.integers(0, 50, 1200)
    values, x = rng.integers(-9, 9, 1200).astype("f"), rng.integers(-9, 9, 50).astype("f")
    text = program_text(lower_to_program(product.schedule(starts, columns, values, x).module))
    fast = text[: text.index("else:")]
    assert (fast.count("fail_if"), text.count("fail_if")) == (1, 4)  # only the column's check is left
    for shift in (0, -1200, -300):  # a negative index counts from the end, and takes the slow version
        places = [np.arange(a, b) + shift for a, b in zip(starts, starts[1:], strict=False)]  # noqa: RUF007
        assert product(starts + shift, columns, values, x).tolist() == [values[k] @ x[columns[k]] for k in places]
    for shift in (1201 - starts[-1], -1201, 2**63 - 1 - starts[-1]):
        with pytest.raises(cn.ArgumentError, match="out of range"):
            product(starts + shift, columns, values, x)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_code_of_a_concatenation_grows_with_its_pieces_and_no_faster(axis):
    def program(count):
        shapes = [(40 + k % 3 * (axis == 0), 50 + k % 3 * axis) for k in range(count)]
        s = cn.auto_schedule(scheduled(lambda *x: ops.concatenate(x, axis), *shapes, target="cpu").module)
        arrays = [np.full(shape, k, "f") for k, shape in enumerate(shapes)]
        np.testing.assert_array_equal(cn.build(s)(*arrays), np.concatenate(arrays, axis))
        return program_text(lower_to_program(s.module))

    few, many = program(30), program(120)
    assert "where" not in many
    assert many.count("[") <= 4.2 * few.count("[")


@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (16, 16), (5, 3)])
def test_a_transposed_convolution_multiplies_no_inserted_zeros(taps, stride):
    x, w = np.ones((1, 2, 5, 6), "f"), np.ones((2, 3, taps, taps), "f")
    w[0, 0, 0, 0] = np.inf  # times an inserted zero, it would make a NaN
    result = cn.jit(lambda x, w: ops.conv_transpose2d(x, w, stride=stride))(x, w)[0, 0]
    assert np.isinf(result[: 5 * stride : stride, : 6 * stride : stride]).all()
    assert np.isfinite(result[1::stride]).all() and np.isfinite(result[:, 1::stride]).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_reduction_over_fused_axes_moves_whole_vectors(seed):
    rng = np.random.default_rng(seed)
    shape = [int(rng.integers(40, 600)), *rng.choice([7, 8, 13, 32, 39], 3).tolist()]
    s = scheduled(lambda x: x.max() if seed % 2 else x.sum(0), shape)
    assert not instructions(cn.auto_schedule(s.module), r"vgather\w+|vinsertps|vextractps")


def test_a_few_rows_through_two_wide_layers_use_the_threads_and_prefetch(monkeypatch):
    monkeypatch.setenv("CINNPY_NUM_THREADS", "2")
    shapes = (8, 3), (3, 30000), (30000, 2000)
    s = cn.auto_schedule(scheduled(lambda x, a, b: cn.maximum(x @ a, 0) @ b, *shapes).module)
    nest = re.split(r"\n  (?=for )", str(s))[-1]
    assert "in parallel(" in nest.partition("\n")[0] and "prefetch(" in nest
