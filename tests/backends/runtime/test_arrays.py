"""Arrays as users have them."""

import ctypes
import functools
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal
from support.runtime import add_kernel, add_module, natively

import cinnpy as cn
from cinnpy.backends.runtime import dlpack
from cinnpy.ir.expr.dtypes import DType


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(1, 50, shape).astype(dtype)


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def field_of_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])
    records["value"] = array
    return records["value"]


# Each makes a writable 3 x 5 array, and says whether a strided placeholder can read it in place.
FORMS = {
    "sliced": (lambda: numbers(6, 12)[::2, 1:11:2], True),
    "padded": (lambda: numbers(3, 8)[:, :5], True),
    "transposed": (lambda: numbers(5, 3).T, True),
    "reversed": (lambda: numbers(3, 5)[::-1, ::-1], True),
    "unpickled": (lambda: pickle.loads(pickle.dumps(numbers(3, 5))), True),
    "unaligned": (lambda: unaligned(numbers(3, 5)), False),
    "swapped": (lambda: numbers(3, 5).astype(">f4"), False),
    "field": (lambda: field_of_records(numbers(3, 5)), False),
    "subclass": (lambda: numbers(3, 5).view(np.recarray), False),
}


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_as_input_and_output(form, strided):
    make, is_addressable = FORMS[form]
    a, b, kernel = make(), numbers(3, 5) * 100, add_kernel(rank=2, strided=strided)
    for function in (kernel, cn.interpret(kernel.module)):
        out = make()
        assert function(a, b, out) is out
        assert_array_equal(out, a + b)
    if strided and is_addressable:
        with natively():
            assert_array_equal(kernel(a, b), a + b)


def test_an_unaligned_input_is_read_in_place():
    with natively():
        assert_array_equal(add_kernel()(unaligned(numbers(37)), numbers(37)), numbers(37) * 2)


def test_a_sliced_output_keeps_its_gaps():
    whole = np.full(9, -1, np.float32)
    add_kernel()(numbers(4), numbers(4), whole[1::2])
    assert_array_equal(whole[1::2], numbers(4) * 2)
    assert (whole[::2] == -1).all()


def test_broadcast_and_read_only_arrays_are_inputs_only():
    rows, frozen = np.broadcast_to(numbers(5), (3, 5)), numbers(3, 5)
    frozen.flags.writeable = False
    assert_array_equal(add_kernel(rank=2)(rows, frozen), rows + frozen)
    with natively():
        assert_array_equal(add_kernel(rank=2, strided=True)(rows, frozen), rows + frozen)
    with pytest.raises(cn.ArgumentError, match="C is an output, but cannot be written: it is read-only"):
        add_kernel(rank=2)(rows, rows, frozen)


@pytest.mark.parametrize(("strides", "overlaps"), [((0, 4), True), ((4, 4), True), ((20, 2), True), ((20, 12), False)])
def test_an_output_may_not_overlap_itself(strides, overlaps):
    a, out = numbers(3, 5), as_strided(np.zeros(64, np.float32), (3, 5), strides)
    if overlaps:
        with pytest.raises(cn.ArgumentError, match=r"C .* overlap each other"):
            add_kernel(rank=2)(a, a, out)
    else:
        assert_array_equal(add_kernel(rank=2)(a, a, out), a * 2)


def test_outputs_may_interleave_but_not_overlap():
    A = cn.placeholder((4,))
    outputs = [cn.compute((4,), lambda i: A[i], name="P"), cn.compute((4,), lambda i: -A[i], name="Q")]
    kernel, a, both = cn.build(cn.lower("signs", [A, *outputs])), numbers(4), np.zeros(8, np.float32)
    for p, q in ((both[:4], both[:4]), (both[:4], both[3:7]), (both[::2], both[1:5])):
        with pytest.raises(cn.ArgumentError, match="outputs P and Q overlap"):
            kernel(a, p, q)
    assert not both.any()
    kernel(a, both[::2], both[1::2])
    assert_array_equal(both.reshape(4, 2).T, [a, -a])


def test_the_stride_of_a_lone_row_does_not_matter():
    row = as_strided(numbers(77), (1, 77), (3, 4))
    with natively():
        assert_array_equal(add_kernel(rank=2)(row, row), numbers(1, 77) * 2)


def test_a_vectorized_kernel_takes_any_offset():
    s = cn.Schedule(add_module())
    s.vectorize(s.get_loops("C")[0], 8)
    kernel, x = cn.build(s), numbers(78)
    with natively():
        assert_array_equal(kernel(x[1:], x[:-1], np.empty(80, np.float32)[3:]), x[1:] + x[:-1])


def test_empty_arrays():
    n = cn.Var("n")
    A, r, empty = cn.placeholder((n, 4), name="A"), cn.reduce_axis(n), np.empty((0, 4), np.float32)

    def run(shape, fn):
        return cn.build(cn.lower("f", [A, cn.compute(shape, fn)]))(empty)

    assert run((n, 4), lambda i, j: -A[i, j]).shape == (0, 4)
    assert run((4,), lambda j: cn.reduce_sum(A[r, j], r)).tolist() == [0] * 4
    with pytest.raises(cn.ArgumentError, match="n = 0"):
        run((4,), lambda j: cn.reduce_max(A[r, j], r))


@pytest.mark.parametrize("size", [4096, 100_001])
def test_large_outputs_start_on_a_cache_line(size):
    a = numbers(size)
    for out in (add_kernel()(a, a), add_kernel()(a[::-1], a[::-1])[::-1]):
        assert min(out.ctypes.data, out[::-1].ctypes.data) % 64 == 0 and out.flags.writeable
        assert_array_equal(out, a * 2)


@functools.cache
def mixing_kernel(strided):
    """Reads A at the output's own position, and B elsewhere."""
    n = cn.Var("n")
    A, B = (cn.placeholder((n, n), strided=strided) for _ in range(2))
    return cn.build(cn.lower("mix", [A, B, cn.compute((n, n), lambda i, j: A[i, j] * 100 + B[n - 1 - j, i])]))


@pytest.mark.parametrize("strided", [False, True])
def test_overlapping_arguments_act_as_if_inputs_were_read_first(strided):
    rng, kernel = np.random.default_rng(1), mixing_kernel(strided)
    steps = [(3, 1)] * 4 + [(1, 3), (-3, -1), (-3, 1), (6, 2)]
    for _ in range(1500):
        memory = rng.permutation(64).astype(np.float32)
        layouts = [(rng.choice([10, 10, 10, 11, 18, 19, 40]), steps[rng.integers(len(steps))]) for _ in range(3)]
        expected = memory.copy()
        (a, b, out), (old_a, old_b, expected_out) = (
            [as_strided(base[start:], (3, 3), np.multiply(step, 4)) for start, step in layouts]
            for base in (memory, expected)
        )
        expected_out[...] = old_a * 100 + old_b[::-1].T
        kernel(a, b, out)
        assert_array_equal(memory, expected, str(layouts))


def adam_module():
    n, rate = cn.Var("n"), cn.Var("rate", "float32")
    P, M, V, G = (cn.placeholder((n,), name=name) for name in "PMVG")
    mean = cn.compute((n,), lambda i: 0.9 * M[i] + 0.1 * G[i], name="mean")
    square = cn.compute((n,), lambda i: 0.99 * V[i] + 0.01 * G[i] * G[i], name="square")
    stepped = cn.compute((n,), lambda i: P[i] - rate * mean[i] / (cn.sqrt(square[i]) + 1e-8), name="stepped")
    group = cn.TensorGroup([stepped, mean, square])
    for old, new in ((P, stepped), (M, mean), (V, square)):
        group.share_buffer(old, new)
    return (
        cn.lower("adam", [P, M, V, G, rate, stepped, mean, square]),
        cn.lower("adam", [G, rate, stepped, mean, square], group=group),
    )


def test_an_adam_step_in_place_copies_nothing():
    aliased, shared = map(cn.build, adam_module())
    p, m, v, g = numbers(4, 37, dtype=np.float64)
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    expected = [p - 0.5 * m / (np.sqrt(v) + 1e-8), m, v]
    first, second, sliced = numbers(4, 37), numbers(4, 37), np.asfortranarray(numbers(4, 37))
    with natively():
        aliased(*first, 0.5, *first[:3])
        shared(second[3], 0.5, *second[:3])
    shared(sliced[3], 0.5, *sliced[:3])
    for state in (first, second, sliced):
        assert_allclose(state[:3], expected, rtol=1e-5, atol=1e-5)
    with pytest.raises(cn.ArgumentError, match="takes 5"):
        shared(first[3], 0.5)


def test_a_write_into_a_kv_cache_copies_nothing():
    length, count = cn.Var("length"), cn.Var("count")
    K, new, where = cn.placeholder((length, 8)), cn.placeholder((count, 8)), cn.placeholder((count,), "int64")
    updated = cn.scatter(K, (count, 8), lambda t, d: ((where[t], d), new[t, d]))
    kernel = cn.build(cn.lower("append", [K, new, where, updated]))
    cache, rows, positions = numbers(20, 8), -numbers(2, 8), np.array([7, -1])
    expected = cache.copy()
    expected[positions] = rows
    with natively():
        assert_array_equal(kernel(cache, rows, positions), expected)
        assert kernel(cache, rows, positions, cache) is cache
    assert_array_equal(cache, expected)


def test_more_than_two_to_the_31_elements():
    rows, columns = cn.Var("rows"), cn.Var("columns")
    X = cn.placeholder((columns,), "int8")
    s = cn.Schedule(cn.lower("repeat", [X, rows, cn.compute((rows, columns), lambda r, c: X[c], name="Y")]))
    outer, inner = s.get_loops("Y")
    s.parallel(outer)
    s.vectorize(inner, 32)
    x = numbers(4194304, dtype=np.int8)
    with natively():
        y = cn.build(s)(x, 522)
    assert y.shape == (522, 4194304)
    for row in (0, 511, 512, 521):
        assert_array_equal(y[row], x)


class Producer:
    """Exports a NumPy array by DLPack, with `edit` applied to the tensor in the capsule."""

    def __init__(self, array, versioned=True, edit=lambda tensor: None):
        self.array, self.versioned, self.edit = array, versioned, edit

    def __dlpack__(self, **options):
        if options and not self.versioned:
            raise TypeError("unexpected keyword argument")
        capsule = self.array.__dlpack__(**options)
        layout, name = (
            (dlpack.VersionedTensor, b"dltensor_versioned") if options else (dlpack.ManagedTensor, b"dltensor")
        )
        self.edit(layout.from_address(dlpack.capsule_address(capsule, name)).tensor)
        return capsule


@pytest.mark.parametrize("versioned", [False, True])
def test_a_dlpack_byte_offset_and_missing_strides(versioned):
    def from_base(tensor):
        tensor.data, tensor.byte_offset, tensor.strides = tensor.data - 32, 32, ctypes.POINTER(ctypes.c_int64)()

    source, target = numbers(20), np.zeros(20, np.float32)
    a, out = Producer(source[8:], versioned, from_base), Producer(target[8:], versioned, from_base)
    assert add_kernel()(a, Producer(source[:7:-1], versioned), out) is out
    assert_array_equal(target, [0] * 8 + list(source[8:] + source[:7:-1]))


def test_dlpack_producers_that_do_not_fit():
    a, frozen = numbers(4), np.broadcast_to(numbers(4), (4,))
    for args, message in [
        ((Producer(a, edit=lambda tensor: setattr(tensor, "device_type", dlpack.CUDA)), a), "A is on a device"),
        ((Producer(a, edit=lambda tensor: setattr(tensor, "lanes", 4)), a), "A must have elements of type float32"),
        ((Producer(a, edit=lambda tensor: setattr(tensor, "data", None)), a), "A.* has no memory"),
        ((a, Producer(a.astype(">f4"))), "B.* cannot be read by DLPack"),
        ((a, a, Producer(frozen)), "C .* read-only"),
    ]:
        with pytest.raises(cn.ArgumentError, match=message):
            add_kernel()(*args)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_every_type_from_numpy_and_pytorch(dtype):
    torch = pytest.importorskip("torch")
    n = cn.Var("n")
    A = cn.placeholder((n,), dtype.name)
    kernel = cn.build(cn.lower("reverse", [A, cn.compute((n,), lambda i: A[n - 1 - i])]))
    values, kind = np.array([0, 1, 2, 100]), getattr(torch, dtype.name)
    array, tensor, out = values.astype(dtype.numpy), torch.from_numpy(values).to(kind), torch.zeros(4, dtype=kind)
    assert_array_equal(kernel.__call__(tensor), array[::-1], strict=True)
    with natively():
        assert_array_equal(kernel(array), array[::-1], strict=True)
        assert kernel(tensor, out) is out
    assert out.tolist() == tensor.tolist()[::-1]


def test_pytorch_views():
    torch = pytest.importorskip("torch")
    base = torch.from_numpy(numbers(6, 6))
    negated = torch.complex(base[:3, :3], base[:3, :3]).conj().imag
    views = [base[3:, 3:], base[::2, ::2].T, base[0, :3].expand(3, 3), negated, torch._neg_view(base[:3, :3].clone())]
    for view in views:
        for strided in (False, True):
            assert add_kernel(rank=2, strided=strided)(view, view).tolist() == (view * 2).tolist()
    with natively():
        assert add_kernel(rank=2, strided=True)(*views[:2]).tolist() == (views[0] + views[1]).tolist()
    assert add_kernel()(torch.empty(0), torch.empty(0)).shape == (0,)
    with pytest.raises(cn.ArgumentError, match=r"C .* negated"):
        add_kernel(rank=2)(views[0], views[0], views[-1])
    for odd in (torch.empty(4, device="meta"), torch.ones(4).to_sparse(), torch._efficientzerotensor(4)):
        with pytest.raises(cn.ArgumentError, match=r"^A"):
            add_kernel()(odd, torch.ones(4))


def test_pytorch_tensors_that_require_grad():
    torch = pytest.importorskip("torch")
    weights, kernel = torch.nn.Parameter(torch.ones(4)), add_kernel()
    assert kernel.__call__(weights, weights * 2).tolist() == [3] * 4
    with pytest.raises(cn.ArgumentError, match=r"C .* torch.no_grad"):
        kernel(weights, weights, weights)
    with torch.no_grad():
        kernel.__call__(weights, weights, weights)
        with natively():
            assert kernel(weights, weights, weights) is weights
    assert weights.tolist() == [4] * 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_are_inputs_only(dtype):
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.arange(5, dtype=dtype)
    assert add_kernel(dtype)(x, x).tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(cn.ArgumentError, match=r"C .* immutable"):
        add_kernel(dtype)(x, x, x)
