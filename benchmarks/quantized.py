"""Times drawn work on int8, 4-bit and bfloat16 through `cn.jit`, with no hand schedule. All sides allocate.

The peers pack their weights beforehand. Ours are packed in each call.
"""

import statistics
import time
import warnings
from collections import defaultdict
from functools import partial

import ml_dtypes
import numpy as np
import torch
from carried import Case, Draw, started
from harness import check, ms, race, random, table

import cinnpy as cn
from cinnpy import ops

_STREAMED_BYTES = 128 << 20
_SCALE, _ZERO = 0.02, 120


def _bytes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def exact_product(x, w):
    r = cn.reduce_axis(x.shape[1])
    return cn.compute((x.shape[0], w.shape[0]), lambda i, j: cn.reduce_sum(x[i, r] * w[j, r], r, dtype="int32"))


def _sizes(draw):
    return draw.extent(32, 2048), draw.extent(200, 2048), draw.extent(200, 2048)


def _in_float32(m, k, n):
    a, b = random(m, k), random(n, k)
    return lambda *_: a @ b.T


def _in_onnx_runtime(w):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    x, y = (helper.make_tensor_value_info(*each, None) for each in [("x", TensorProto.UINT8), ("y", TensorProto.INT32)])
    weight = numpy_helper.from_array(np.ascontiguousarray(w.T), "w")
    graph = helper.make_graph([helper.make_node("MatMulInteger", ["x", "w"], ["y"])], "product", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cn.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x, *_: session.run(None, {"x": x})[0]


def _in_fbgemm(name, x, w, output_scale, *geometry):
    torch.backends.quantized.engine = "fbgemm"
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated its quantized tensors
        given = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x), _SCALE, _ZERO)
        weight = torch._make_per_tensor_quantized_tensor(torch.from_numpy(w), _SCALE, 0)
    given = given.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else given
    packed = getattr(torch.ops.quantized, f"{name}_prepack")(weight, None, *geometry)
    return lambda *_: getattr(torch.ops.quantized, name)(given, packed, output_scale, _ZERO)


def _product(draw):
    m, k, n = _sizes(draw)
    x, w = _bytes(np.uint8, m, k), _bytes(np.int8, n, k)
    peers = {
        "float32": _in_float32(m, k, n),
        "FBGEMM": _in_fbgemm("linear", x, w, 1.0),
        "ONNX Runtime": _in_onnx_runtime(w),
    }
    return Case(f"{m} x {k} x {n}", exact_product, (x, w), peers, x.astype(float) @ w.T.astype(float))


def _layer(function, exact, x, w, sizes, peer):
    """`exact` is the sum of the centred integers."""
    scale = float(np.abs(exact).max()) * _SCALE**2 / 100
    given = {"input_zero_point": _ZERO, "output_scale": scale, "output_zero_point": _ZERO}
    ours = partial(function, input_scale=_SCALE, weight_scale=_SCALE, **given)
    return Case(sizes, ours, (x, w), {"FBGEMM": peer(scale)}, exact * _SCALE**2 / scale + _ZERO)


def _linear(draw):
    m, k, n = _sizes(draw)
    x, w = _bytes(np.uint8, m, k), _bytes(np.int8, n, k)
    exact = (x - float(_ZERO)) @ w.T.astype(float)
    return _layer(ops.quantized_linear, exact, x, w, f"{m} x {k} x {n}", partial(_in_fbgemm, "linear", x, w))


def _convolution(draw):
    side, channels, filters, taps = (
        draw.extent(14, 56),
        draw.extent(32, 256),
        draw.extent(32, 256),
        draw.choice(1, 3, 3),
    )
    x, w = _bytes(np.uint8, 1, channels, side, side), _bytes(np.int8, filters, channels, taps, taps)
    exact = torch.conv2d(
        torch.from_numpy(x - float(_ZERO)), torch.from_numpy(w.astype(float)), padding=taps // 2
    ).numpy()
    sizes, geometry = (
        f"{channels} to {filters} of {side} x {side}, {taps} x {taps}",
        ([1, 1], [taps // 2] * 2, [1, 1], 1),
    )
    ours = partial(ops.quantized_conv2d, padding=taps // 2)
    return _layer(ours, exact, x, w, sizes, lambda scale: _in_fbgemm("conv2d", x, w, scale, *geometry))


def _bfloat16(draw):
    m, k, n = _sizes(draw)
    a, b = (random(*shape).astype(ml_dtypes.bfloat16) for shape in [(m, k), (n, k)])
    peers, exact = {"float32": _in_float32(m, k, n)}, a.astype(float) @ b.T.astype(float)
    return Case(f"{m} x {k} x {n}", lambda a, b: a @ b.T, (a, b), peers, exact)


def _weights_times_vector(bits, draw):
    """Its peer is the faster of two kernels that only read as many bytes."""
    k = draw.extent(8, 64) * 128
    n, size = draw.extent(_STREAMED_BYTES * 8 // bits // k), 128 if bits == 4 else None
    x, w = random(1, k), _bytes(np.uint8 if size else np.int8, n, k * bits // 8)
    scale = random(n, k // size) if size else random(n)
    whole = np.stack([w[:64] & 15, w[:64] >> 4], -1).reshape(-1, k // size, size) - 8.0 if size else w[:64, None]
    exact = x @ (whole * scale[:64].reshape(len(whole), -1, 1)).reshape(-1, k).T
    floats, total = np.ones((w.nbytes + scale.nbytes) // 4, np.float32), cn.jit(ops.sum)
    rows = floats[: floats.size // 1024 * 1024].reshape(-1, 1024)
    peers = {"reading": lambda *_: total(floats), "reading by rows": lambda *_: rows @ floats[:1024]}
    ours = partial(ops.weight_only_linear, zero_point=8 * bool(size), group_size=size, bits=bits)
    return Case(f"{k} to {n}", ours, (x, w, scale), peers, exact)


# With the error that is allowed, as a share of the largest value.
KINDS = {
    "int8_product": (_product, 0),
    "int8_linear": (_linear, 0.51 / _ZERO),
    "int8_convolution": (_convolution, 0.51 / _ZERO),
    "bfloat16": (_bfloat16, 2**-8),
    "weights_8": (partial(_weights_times_vector, 8), 1e-5),
    "weights_4": (partial(_weights_times_vector, 4), 1e-5),
}
_RIVALS = {"FBGEMM": "int8", "ONNX Runtime": "int8", "reading by rows": "reading"}  # only the best of each counts


def quantized(kinds=tuple(KINDS), seed=0, count=5, rounds=3, tiny=False):
    row = table(f"Low precision, seed {seed}", "Work", "Sizes", "cinnpy, ms", "Ratios", "First call, ms")
    ratios = defaultdict(list)
    for kind, number in [(kind, number) for kind in kinds for number in range(count)]:
        make, tolerance = KINDS[kind]
        case = make(Draw(f"{kind} {seed} {number}", tiny))
        ours, start = partial(cn.jit(case.ours), *case.arguments), time.perf_counter()
        result, first_call = ours(), time.perf_counter() - start
        check(
            f"{kind} of {case.sizes}", result[tuple(map(slice, case.exact.shape))].astype(float), case.exact, tolerance
        )
        times = race({"cinnpy": ours} | {name: partial(x, *case.arguments) for name, x in case.peers.items()}, rounds)
        seconds = times.pop("cinnpy")
        for rival in dict.fromkeys(_RIVALS.get(name, name) for name in times):
            ratios[kind, rival].append(
                min(x for name, x in times.items() if _RIVALS.get(name, name) == rival) / seconds
            )
        row(
            kind,
            case.sizes,
            ms(seconds),
            ", ".join(f"{name} {x / seconds:.2f}" for name, x in times.items()),
            ms(first_call),
        )
    row = table("By kind", "Work", "Best peer in", "Count", "Geometric mean", "Worst")
    for (kind, rival), each in ratios.items():
        row(kind, rival, len(each), f"{statistics.geometric_mean(each):.2f}", f"{min(each):.2f}")


def main():
    options = started(__doc__, [*KINDS], count=5)
    quantized(options.only, options.seed, options.count, options.rounds, options.tiny)


if __name__ == "__main__":
    main()
