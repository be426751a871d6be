"""The rules for sums of products of narrow types, on drawn shapes. `make test-arm` runs these too."""

import logging
import random

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
import pytest
from support.instructions import plain_dots, plain_product

import cinnpy as cn
from cinnpy import ops, vetting
from cinnpy.cost import processor

_TYPES = [
    ("uint8", "int8"),
    ("int8", "int8"),
    ("uint8", "uint8"),
    ("int8", "uint8"),
    ("int16", "int8"),
    ("bfloat16",) * 2,
]


def values(shape, dtype, rng):
    limits = (-9, 9) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.where(rng.random(shape) < 0.2, rng.choice(limits, shape), rng.integers(*limits, shape)).astype(dtype)


def drawn(seed, types=None, target="cpu", rows=(2, 5, 24, 70)):
    """A matmul in one of the ways that users write it: its schedule, arguments and exact result."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    types, form = types or draw.choice(_TYPES), draw.choice(["casts", "casts", "astype", "centred"])
    total = "float32" if "float" in types[0] else "int64" if draw.random() < 0.2 and "int16" not in types else "int32"
    sizes = {
        "b": draw.choice([1, 1, 3]),
        "m": draw.choice(rows),
        "k": draw.choice([64, draw.randint(3, 1200)]),
        "n": draw.randint(17, 90),
    }
    axes = draw.choice(["bmk", "bmk", "bkm"]), draw.choice(["nk", "kn"])
    symbols = {x: cn.Var(x) for x in "mkn" if draw.random() < 0.25}
    A, B = (
        cn.placeholder([(sizes | symbols)[x] for x in each], dtype) for each, dtype in zip(axes, types, strict=True)
    )
    offset = 100 * (form == "centred" and types[0] == "uint8")
    a, b = (A.astype(total), B.astype(total)) if form == "astype" and "float" not in total else (A, B)
    r = cn.reduce_axis((sizes | symbols)["k"])

    def element(*point):
        at = dict(zip("bmn", point, strict=True), k=r)
        x, y = (tensor[tuple(at[x] for x in each)].astype(total) for tensor, each in zip((a, b), axes, strict=True))
        return cn.reduce_sum((x - offset if offset else x) * y, r, dtype=total) + 1

    C = cn.compute([(sizes | symbols)[x] for x in "bmn"], element)
    s = cn.auto_schedule(cn.lower("f", [A, B, C], cn.Target(target)), {x: sizes[name] for name, x in symbols.items()})
    calls = []
    for actual in [sizes, sizes | {x: draw.randint(0, 5) for x in symbols}][: 1 + bool(symbols)]:
        x, y = (values([actual[x] for x in each], dtype, rng) for each, dtype in zip(axes, types, strict=True))
        exact = np.einsum(f"{axes[0]},{axes[1]}->bmn", x.astype(np.int64) - offset, y.astype(np.int64)) + 1
        calls.append(((x, y), exact.astype(total)))
    return s, calls


def assert_exact(s, calls):
    kernel = cn.build(s)
    for arguments, exact in calls:
        np.testing.assert_array_equal(kernel(*arguments), exact)


@pytest.mark.parametrize("seed", range(16))
def test_a_drawn_product_is_exact_and_no_step_is_refused(seed, caplog):
    with caplog.at_level(logging.DEBUG, "cinnpy.auto"):
        assert_exact(*drawn(seed))
    assert not caplog.text


@pytest.mark.parametrize(
    ("target", "types", "name"),
    [
        ("haswell", ("uint8", "int8"), "avx2_vpmaddwd"),
        ("alderlake", ("uint8", "int8"), "avxvnni_vpdpbusd"),
        ("skylake-avx512", ("int8", "int8"), "avx512_vpmaddwd"),
        ("cascadelake", ("int8", "uint8"), "avx512_vpdpbusd"),
        ("cascadelake", ("int8", "int8"), "avx512_vpdpwssd"),
        ("znver4", ("bfloat16",) * 2, "avx512_vdpbf16ps"),
        ("neoverse-n1", ("int8", "int8"), "neon_sdot"),
        ("neoverse-v1", ("uint8", "int8"), "neon_usmmla"),
        ("neoverse-v1", ("bfloat16",) * 2, "neon_bfmmla"),
    ],
)
def test_each_processor_gets_its_best_instruction(target, types, name):
    A, B, r = cn.placeholder((96, 256), types[0]), cn.placeholder((256, 128), types[1]), cn.reduce_axis(256)
    total = "float32" if "float" in types[0] else "int32"
    C = cn.compute((96, 128), lambda i, j: cn.reduce_sum(A[i, r] * B[r, j], r, dtype=total))
    s = cn.auto_schedule(cn.lower("f", [A, B, C], cn.Target(target)))
    assert name in str(s) and cn.build(s).asm.count(name.partition("_")[2]) >= 8


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("make", "types"),
    [
        (lambda *types: plain_dots("stand_in", 8, 4, *types), ("uint8", "int8")),
        (lambda *types: plain_dots("stand_in", 8, 2, *types, "float32"), ("bfloat16",) * 2),
        (lambda *types: plain_product("stand_in", 8, *types), ("int8", "int8")),
    ],
    ids=["vnni", "bfloat16", "mmla"],
)
def test_the_rules_for_instructions_that_this_processor_may_lack(make, types, seed, monkeypatch):
    """Each stands in for one of the same definition."""
    library = {"stand_in": make(*types)._intrinsic}
    monkeypatch.setattr(vetting, "library", lambda: library)
    monkeypatch.setattr("cinnpy.auto.cpu.low_precision.library", lambda: library)
    s, calls = drawn(100 + seed, types, rows=(24, 37))
    assert "stand_in" in str(s)
    assert_exact(s, calls)


def innermost_update(s):
    return next(line for line in str(s).splitlines() if "+=" in line and "*" in line.partition("+=")[2])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("function", "shapes"), [(ops.matmul, [(90, 300), (300, 70)]), (ops.conv2d, [(1, 32, 20, 20), (48, 32, 3, 3)])]
)
def test_with_no_instruction_halves_are_widened_outside_the_inner_loop(function, shapes, dtype):
    inputs = [cn.placeholder(shape, dtype) for shape in shapes]
    s = cn.auto_schedule(cn.lower("f", [*inputs, function(*inputs)], cn.Target("haswell")))
    assert "float32(" not in innermost_update(s)


def test_seven_bits_get_the_instruction_that_would_saturate_on_eight():
    A, B = cn.placeholder((64, 256), "uint8"), cn.placeholder((256, 64), "int8")
    s = cn.auto_schedule(cn.lower("f", [A, B, (A >> 1).astype("int32") @ B.astype("int32")], cn.Target("haswell")))
    assert "avx2_vpmaddubsw_u7" in str(s)


def test_rows_of_bytes_times_a_vector_are_read_in_place_and_prefetched():
    x, w = cn.placeholder((1, 4096), "uint8"), cn.placeholder((processor.TYPICAL_CACHES[2] // 4096, 4096), "int8")
    s = cn.auto_schedule(cn.lower("f", [x, w, ops.quantized_linear(x, w, 0.1, 0.1)], cn.Target("haswell")))
    assert "tensorize" in str(s.trace) and "prefetch" in str(s.trace) and "cache_read" not in str(s.trace)


@pytest.mark.parametrize("function", [ops.quantized_linear, ops.quantized_conv2d])
def test_requantization_is_fused(function):
    shapes = [(128, 256), (384, 256)] if function is ops.quantized_linear else [(1, 64, 40, 40), (256, 64, 1, 1)]
    x, w, scale = cn.placeholder(shapes[0], "uint8"), cn.placeholder(shapes[1], "int8"), cn.placeholder(shapes[1][:1])
    y = function(x, w, 0.1, scale, scale, input_zero_point=3, output_scale=2.0)
    s = cn.auto_schedule(cn.lower("f", [x, w, scale, y], cn.Target("haswell")))
    assert "tensorize" in str(s.trace) and s.get_loops(y)[0] == s.get_loops(f"{y.name}_sum")[0]


@pytest.mark.parametrize("rows", [1, 3, 64])
def test_quantized_weights_are_never_stored_whole_as_floats(rows):
    x, w, scale = cn.placeholder((rows, 2048)), cn.placeholder((4096, 1024), "uint8"), cn.placeholder((4096, 32))
    s = cn.auto_schedule(cn.lower("f", [x, w, scale, ops.weight_only_linear(x, w, scale, 8, group_size=64, bits=4)]))
    assert max(np.prod(x.shape) for x in s.module.functions[0].temp_buffers) <= 4096 * 2048 // 8


def test_attention_widens_its_halves_outside_its_inner_loops():
    inputs = [cn.placeholder((2, 700, 32), "bfloat16") for _ in range(3)]
    lines = str(cn.auto_schedule(cn.lower("f", [*inputs, ops.attention(*inputs)]))).splitlines()
    assert ["float32(" in line for line in lines if "+=" in line and " * where(" in line] == [False, False]
