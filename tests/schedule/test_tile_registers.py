"""AMX. A host without it compiles every schedule, and runs one in the interpreter."""

import functools
import random
import re

import numpy as np
import pytest
from support.checks import raises

import cinnpy as cn
from cinnpy import instructions, ops
from cinnpy.backends.interpreter import Interpreter
from cinnpy.backends.llvm import machine
from cinnpy.instructions.definitions import dots
from cinnpy.ir.passes.pipeline import lower_to_program

NAMES = [name for name in instructions.__all__ if name.startswith("amx")]
IS_HERE = not machine.Machine.host().lacks(["amx-tile"])
TARGET = cn.Target("cpu" if IS_HERE else "sapphirerapids")


def product(name, sizes, is_transposed=False):
    instruction, (m, k, n) = getattr(instructions, name), sizes
    left, right = (x.value.dtype.name for x in instruction._intrinsic.operands)
    A, B = cn.placeholder((m, k), left, "A"), cn.placeholder((n, k) if is_transposed else (k, n), right, "B")
    r, total = cn.reduce_axis(k, "r"), instruction.definition.dtype

    def element(i, j):
        b = B[j, r] if is_transposed else B[r, j]
        return cn.reduce_sum(A[i, r].astype(total) * b.astype(total), r, dtype=total)

    return cn.lower("f", [A, B, cn.compute((m, n), element, "C")], TARGET)


def drawn(shape, dtype, rng):
    low, high = (-9, 9) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def assert_exact(run, module, sizes, is_transposed=False):
    (m, k, n), rng = sizes, np.random.default_rng(sizes)
    shapes = (m, k), (n, k) if is_transposed else (k, n)
    a, b = (drawn(shape, x.dtype.name, rng) for shape, x in zip(shapes, module.signature.buffers, strict=False))
    np.testing.assert_array_equal(run(a, b), a.astype(float) @ (b.T if is_transposed else b).astype(float))


def by_hand(name, module, draw):
    """Tiles of tiles in any order, with each operand packed or not."""
    s, group = cn.Schedule(module), getattr(instructions, name)._intrinsic.extents[-1]
    i, j, r = s.get_loops("C")
    (*rows, row), (*columns, column) = (s.split(x, [-1, draw.choice([1, 2, 2, 3]), 16]) for x in (i, j))
    *terms, quads, term = s.split(r, [-1, draw.choice([1, 1, 2]), 16, group])
    outer, middle = map(list, zip(rows, columns, terms, strict=True))
    for loops in [outer, middle][draw.random() < 0.5 :]:
        draw.shuffle(loops)
    s.reorder([*outer, *middle, row, column, quads, term])
    for loop in middle:
        if draw.random() < 0.7:
            s.unroll(loop)
    if outer[0] != terms[0] and draw.random() < 0.5:
        s.parallel(outer[0])
    if draw.random() < 0.7:
        s.transform_layout(s.cache_read("C", "B", "global"), lambda r, j: (j // 16, r // group, j % 16, r % group))
    s.tensorize(row, name)
    return s


@pytest.mark.parametrize("seed", range(15))
def test_a_drawn_schedule_by_hand_is_exact(seed):
    draw, name = random.Random(seed), NAMES[seed % len(NAMES)]
    sizes = [draw.choice([96, 128, draw.randint(1, 150)]) * x for x in (1, 3, 1)]
    shape = [cn.Var(x) if draw.random() < 0.2 else size for x, size in zip("mkn", sizes, strict=True)]
    kernel = cn.build(s := by_hand(name, product(name, shape), draw))
    assert f"\t{name.partition('_')[2]}" in kernel.asm
    for actual in [sizes, [x if isinstance(x, int) else draw.randint(0, 20) for x in shape]] * IS_HERE:
        assert_exact(kernel, s.module, actual)


def test_the_lowered_program_is_exact_at_the_edges():
    s = by_hand("amx_tdpbf16ps", product("amx_tdpbf16ps", sizes := (5, 23, 18)), random.Random(1))
    assert_exact(Interpreter(s.module, lower_to_program(s.module)), s.module, sizes)


@pytest.mark.parametrize("seed", range(10))
def test_the_rules_use_tiles(seed):
    draw, name = random.Random(seed), NAMES[seed % len(NAMES)]
    sizes, is_transposed = [draw.randint(48, 200), draw.randint(320, 4000), draw.randint(48, 200)], draw.random() < 0.5
    kernel = cn.build(s := cn.auto_schedule(product(name, sizes, is_transposed)))
    assert '"amx_' in str(s)
    if IS_HERE:
        assert_exact(kernel, s.module, sizes, is_transposed)


@pytest.mark.parametrize("name", ["amx_tdpbusd", "amx_tdpbf16ps"])
def test_results_stay_in_registers_and_each_operand_is_loaded_once(name):
    asm = cn.build(cn.auto_schedule(product(name, (256, 1280, 256)))).asm
    (loop,) = [x for x in re.split(r"\n\.LBB|\n\tj", asm) if "\ttdp" in x]
    assert [loop.count(x) for x in ("\ttdp", "\ttileloadd", "\ttilestored", "zmm")] == [4, 4, 0, 0]


def test_a_thin_product_is_left_to_vectors():
    x, w = cn.placeholder((2, 512), "uint8"), cn.placeholder((512, 512), "int8")
    assert "vpdpbusd" in str(cn.auto_schedule(cn.lower("f", [x, w, ops.quantized_linear(x, w, 0.1, 0.1)], TARGET)))


@pytest.mark.skipif(not IS_HERE, reason="needs AMX")
def test_a_system_that_does_not_lend_the_registers_lacks_them(monkeypatch):
    s = cn.auto_schedule(module := product("amx_tdpbusd", (64, 512, 64)))
    monkeypatch.setattr(machine, "TILE_PERMIT", (*machine.TILE_PERMIT[:2], 1000))  # a feature that Linux refuses
    monkeypatch.setattr(machine, "_permit_tiles", functools.cache(machine._permit_tiles.__wrapped__))
    with pytest.warns(UserWarning, match="does not let this process use it"):
        assert "vpdpbusd" in str(cn.auto_schedule(module))
    with raises(cn.BackendError, "needs amx-tile"):
        cn.build(s)


def test_each_register_must_be_a_whole_tile():
    with raises(cn.DefinitionError, "a must be 16 rows of 64 bytes"):
        cn.Instruction("bad", dots(16, 4, "uint8", "int8"), features=["amx-tile"], llvm="ret")


def test_explain_measures_a_schedule_against_the_instruction_that_it_uses():
    report = str(cn.auto_schedule(product("amx_tdpbf16ps", (100, 300, 200))).explain())
    assert 5 <= int(re.search(r"reach (\d+)%", report)[1]) < 90
