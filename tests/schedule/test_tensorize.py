"""`tensorize`, `cn.Instruction` and the library. `make test-arm` runs these for the instructions of AArch64."""

import itertools
import pickle
import random

import numpy as np
import pytest
from support.checks import check, lowered, numbers, raises, refused, schedule
from support.instructions import plain_dots, portable
from support.paths import DATA

import cinnpy as cn
from cinnpy import instructions, vetting
from cinnpy.backends.interpreter import Interpreter
from cinnpy.instructions.definitions import dots
from cinnpy.ir.nodes.stmt import Issue
from cinnpy.ir.passes.pipeline import lower_to_program

m, n, k = cn.Var("m"), cn.Var("n"), cn.Var("k")
LIBRARY = {name: getattr(instructions, name) for name, x in vetting.library().items() if not (x.cuda or x.is_on_tiles)}
HERE = {name: x for name, x in LIBRARY.items() if not vetting.missing_features(x._intrinsic, cn.Target("cpu"))}
PAIRS = """%x = fmul <2 x float> %a, %b
    %y = fadd <2 x float> %x, %acc
    ret <2 x float> %y"""


def product(left, right, total, sizes=(m, k, n), term=lambda a, b: a * b, target="cpu"):
    A, B = cn.placeholder(sizes[:2], left, "A"), cn.placeholder(sizes[1:], right, "B")
    r = cn.reduce_axis(sizes[1], "r")
    C = cn.compute(sizes[::2], lambda i, j: cn.reduce_sum(term(A[i, r], B[r, j]), r, dtype=total), "C")
    return schedule(A, B, C, target=cn.Target(target))


def tiled(s, instruction, block="C"):
    """Makes the innermost loops those of the instruction, and returns the first of them."""
    *rows, columns, depth = instruction._intrinsic.extents
    loops = s.get_loops(block)[-len(rows) - 2 :]
    outer, inner = zip(
        *[s.split(*x) for x in zip(loops, ([-1, x] for x in (*rows, columns, depth)), strict=True)], strict=True
    )
    s.reorder([*outer, *inner])
    return inner[0]


def tensorized(instruction, sizes=(m, k, n), target="cpu"):
    """A matmul in the instruction's types, and the ranges of its operands."""
    a, b = instruction._intrinsic.operands

    def term(*pair):
        return np.multiply(
            *[
                (cn.clamp(x, *y.limits) if y.limits else x).astype(instruction.definition.dtype)
                for x, y in zip(pair, (a, b), strict=True)
            ]
        )

    s = product(a.value.dtype.name, b.value.dtype.name, instruction.definition.dtype, sizes, term, target)
    s.tensorize(tiled(s, instruction), instruction)
    return s


def operands(instruction, sizes):
    """A third of the integers are at the ends of their ranges."""
    rng = np.random.default_rng(sizes)
    for x, shape in zip(instruction._intrinsic.operands, (sizes[:2], sizes[1:]), strict=True):
        limits = x.limits if x.limits and x.value.dtype.bits < 32 else (-9, 9)
        values = np.where(rng.random(shape) < 0.3, rng.choice(limits, shape), rng.integers(*limits, shape))
        yield values.astype(x.value.dtype.numpy)


def exact(dtype):
    return lambda a, b: (a.astype(np.int64) @ b.astype(np.int64)).astype(dtype)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("name", [*HERE, "float_square", "long_square", "byte_quads"])
def test_a_matmul_of_any_size_is_exact(name, is_symbolic):
    instruction, draw = (HERE | portable())[name], random.Random(name)
    *_, lanes, depth = instruction._intrinsic.extents
    sizes = [(3, 2 * depth + draw.randrange(1, depth), lanes + draw.randrange(1, lanes))]
    sizes += [(2, depth, lanes), (1, 1, 1), (2, 0, 3), (0, 5, 2)] * is_symbolic
    s = tensorized(instruction, (m, k, n) if is_symbolic else sizes[0])
    calls, reference = [tuple(operands(instruction, x)) for x in sizes], exact(instruction.definition.dtype)
    check(s, reference, *calls)
    assert lowered(s, Issue) and f'"{name}")' in str(s) and "padded with zeros" in str(s.explain())
    assert np.array_equal(Interpreter(s.module, lower_to_program(s.module))(*calls[0]), reference(*calls[0]))


@pytest.mark.parametrize("name", LIBRARY)
def test_each_instruction_is_in_the_assembly_for_a_processor_that_has_it(name):
    family, mnemonic, *_ = name.split("_")
    target = {"sse2": "x86-64", "avx2": "haswell", "avxvnni": "alderlake", "avx512": "znver4", "neon": "neoverse-v1"}
    processor = "skylake-avx512" if name.startswith("avx512_vpmadd") else target[family]  # or LLVM would use VNNI
    kernel = cn.build(tensorized(LIBRARY[name], (4, 64, 32), processor))
    assert f"\t{mnemonic}" in kernel.asm
    if name not in HERE:
        with raises(cn.BackendError, "has instructions that this"):
            kernel(*operands(LIBRARY[name], (4, 64, 32)))


def test_the_greatest_products_do_not_saturate():
    s = product("uint8", "int8", "int32", (1, 8, 8), target="haswell")
    with refused(s, "may be 0 to 255, but a takes 0 to 127"):
        trial = s.copy()
        trial.tensorize(tiled(trial, instructions.avx2_vpmaddubsw_u7), instructions.avx2_vpmaddubsw_u7)
    x, w = np.full((40, 64), 255, np.uint8), np.full((64, 40), -128, np.int8)
    assert (
        cn.build(cn.auto_schedule(product("uint8", "int8", "int32", (40, 64, 40)).module))(x, w) == 255 * -128 * 64
    ).all()


@pytest.mark.parametrize("total", ["int8", "int16", "uint32", "int64"])
def test_a_sum_in_another_integer_type_wraps_as_it_would_have(total):
    instruction = portable()["byte_quads"]
    s = product("uint8", "int8", total, (2, 9, 5), lambda a, b: a.astype("int32") * b)
    s.tensorize(tiled(s, instruction), instruction)
    check(s, exact(total), tuple(operands(instruction, (2, 9, 5))))


@pytest.mark.parametrize("name", ["float_pairs", "float_square"])
def test_a_triangle_keeps_out_the_infinities_beyond_its_edge(name):
    A, B = cn.placeholder((m, m), name="A"), cn.placeholder((m, n), name="B")
    C = cn.compute((m, n), lambda i, j: cn.reduce_sum(A[i, r := cn.reduce_axis(i + 1)] * B[r, j], r), "C")
    s = schedule(A, B, C)
    s.tensorize(tiled(s, portable()[name]), name)
    assert ("plain loops" in str(s.explain())) == (name == "float_square")
    a, b = numbers(7, 7, low=1), numbers(7, 5, low=1)
    b[5] = np.inf
    check(s, lambda a, b: np.array([a[i, : i + 1] @ b[: i + 1] for i in range(7)]), (a, b))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_loops_may_be_in_any_order_and_the_sum_outside_everything(order):
    s = product(*["float32"] * 3)
    tiled(s, portable()["float_square"])
    loops = s.get_loops("C")
    s.reorder([loops[2], loops[0], loops[1], *[loops[3 + x] for x in order]])
    s.tensorize(loops[3 + order[0]], "float_square")
    check(s, np.matmul, (numbers(3, 5), numbers(5, 7)), (numbers(2, 0), numbers(0, 2)))


def test_an_elementwise_instruction_and_a_horizontal_one():
    X, r = cn.placeholder((m, n), name="X"), cn.reduce_axis(n)
    Y = cn.compute((m, n), lambda i, j: X[i, j] * 2, "Y")
    s = schedule(X, cn.compute((m,), lambda i: cn.reduce_sum(Y[i, r], r), "Z"))
    s.tensorize(s.split(s.get_loops("Y")[1], [-1, 4])[1], portable()["reversed_4"])
    s.tensorize(s.split(s.get_loops("Z")[1], [-1, 3])[1], portable()["sum_of_3"])
    s.parallel(s.get_loops("Z")[0])
    check(s, lambda x: 2 * x.sum(1), (numbers(3, 7),), (numbers(2, 0),))


@pytest.mark.parametrize(
    ("types", "term", "name", "phrase"),
    [
        (["float32"] * 3, np.add, "float_pairs", "one is a sum of products, and the other is not"),
        (["float64"] * 3, np.multiply, "float_pairs", "C computes in float64, but the instruction in float32"),
        (["uint8", "int8", "int64"], np.multiply, "byte_quads", "might overflow the instruction's int32"),
        (["uint8", "uint8", "int32"], np.multiply, "byte_quads", "may be 0 to 255, but b takes -128 to 127"),
        (
            ["uint8", "int8", "int32"],
            np.subtract,
            "byte_quads",
            "stands where the instruction has `int32(a) * int32(b)`",
        ),
        (["float32"] * 3, lambda a, b: (a + b) * b, "float_square", "changes along"),
    ],
)
def test_a_mismatch_shows_both_sides_and_what_differs(types, term, name, phrase):
    s = product(*types, term=term)
    loop = tiled(s, portable()[name])
    with refused(s, phrase, "C[i", f"The instruction {name} is:", "c[i"):
        s.tensorize(loop, name)


def test_other_refusals():
    s, pairs = product(*["float32"] * 3), portable()["float_pairs"]
    loop = tiled(s, pairs)
    for given, phrase in [
        ((s.get_loops("C")[2], pairs), "reduction loops have the extents"),
        ((loop, "flaot_pairs"), "Did you mean 'float_pairs'?"),
        ((loop, 3), "expected an Instruction"),
        ((loop, portable()["reversed_4"]), "spatial loops have the extents [3]"),
        ((loop, next(x for x in LIBRARY if x not in HERE)), "which the target cpu lacks"),
    ]:
        with refused(s, phrase):
            s.tensorize(*given)
    s.tensorize(loop, pairs)
    for step in (lambda: s.split(loop, [-1, 2]), lambda: s.parallel(loop), lambda: s.prefetch("C", "B", loop, 1)):
        with refused(s, "the earlier tensorize at j_1 would no longer hold"):
            step()
    on_gpu = product(*["float32"] * 3, target="cuda")
    loop = tiled(on_gpu, pairs)
    with refused(on_gpu, "needs a CPU"):
        on_gpu.tensorize(loop, pairs)
    s = schedule(cn.recurrence((8,), "float32", lambda Y, i: cn.where(i > 0, Y[i - 1], 0.0) + 1, name="Y"))
    loop = s.split(s.get_loops("Y")[0], [-1, 4])[1]
    with refused(s, "their order matters"):
        s.tensorize(loop, "reversed_4")


@pytest.mark.parametrize(
    ("llvm", "phrase"),
    [
        (PAIRS.replace("%x, %acc", "%x, zeroinitializer"), "but its definition gives"),
        (PAIRS.replace("%b", "%c"), "LLVM refuses its text"),
        (f"call void @llvm.trap()\n{PAIRS}", "died of signal"),
    ],
    ids=["wrong", "misspelt", "crashing"],
)
def test_an_instruction_that_does_not_do_what_it_says_is_an_error(llvm, phrase):
    faulty = cn.Instruction("faulty", dots(2, 1, *["float32"] * 3), llvm=llvm)
    s = product(*["float32"] * 3)
    loop = tiled(s, faulty)
    with raises(cn.BackendError, phrase):
        s.tensorize(loop, faulty)
    assert not s.module.tensorized


@pytest.mark.skipif("avx2_vpmaddwd" not in HERE, reason="needs AVX2")
def test_saturation_is_found_and_the_rules_do_without_the_instruction(monkeypatch):
    llvm = instructions.avx2_vpmaddubsw_u7._intrinsic.llvm
    careless = cn.Instruction("careless", dots(8, 4, "uint8", "int8"), features=["avx2"], llvm=llvm)
    monkeypatch.setitem(vetting.library(), "careless", careless._intrinsic)
    for name in [x for x in vetting.library() if x.startswith(("avx512", "avxvnni", "amx"))]:
        monkeypatch.delitem(vetting.library(), name)
    with pytest.warns(UserWarning, match="careless cannot be used"):
        s = cn.auto_schedule(product("uint8", "int8", "int32", (20, 64, 32)).module)
    assert "avx2_vpmaddwd" in str(s)


A4, R4 = cn.placeholder((4,), "int32", "a"), cn.reduce_axis(4)
COPY = cn.compute((4,), lambda i: A4[i])


@pytest.mark.parametrize(
    ("definition", "more", "phrase"),
    [
        (A4, {}, "one tensor from cn.compute"),
        (cn.compute((4,), lambda i: COPY[i]), {}, "is computed"),
        (cn.compute((4,), lambda i: A4[i] + A4[0]), {}, "Read each operand once"),
        (cn.compute((4,), lambda i: A4[i] + i), {}, "uses i as a value"),
        (cn.compute((4,), lambda i: A4[i // 2]), {}, "each element of a must have one place"),
        (cn.compute((4,), lambda i: cn.where(i > 0, A4[i], 0)), {}, "inside a where"),
        (cn.compute((), lambda: cn.reduce_argmax(A4[R4], R4)), {}, "a sum, product, maximum or minimum"),
        (cn.compute((n,), lambda i: A4[0]), {}, "must be constants"),
        (COPY, {"layouts": {A4: lambda i: i // 2}}, "must have one place"),
        (COPY, {"layouts": {A4: lambda i, j: i}}, "must take 1 indices"),
        (COPY, {"layouts": {"a": abs}}, "whose keys are among"),
        (COPY, {"memory": {A4: "shared"}}, "must be 'register' or 'local'"),
        (COPY, {"ranges": {A4: (5, 1)}}, "two integers of its type, in order"),
        (COPY, {"features": ["avx2,+sse"]}, "features must be names"),
        (COPY, {"llvm": None}, "llvm must be"),
        (COPY, {"tolerance": 2}, "the tolerance must be"),
    ],
)
def test_a_bad_declaration(definition, more, phrase):
    with raises(cn.DefinitionError, phrase):
        cn.Instruction("bad", definition, **{"llvm": "ret"} | more)


def stored_schedule():
    s = product("uint8", "int8", "int32")
    s.cache_read("C", "B", "global", "int16")
    s.tensorize(tiled(s, portable()["byte_quads"]), "byte_quads")
    return s


def test_traces_and_pickles_keep_the_instruction():
    """The files are never to be written again."""
    s, call = stored_schedule(), tuple(operands(portable()["byte_quads"], (3, 9, 6)))
    from_json, from_python = (product("uint8", "int8", "int32") for _ in range(2))
    cn.Trace.from_json((DATA / "trace_v1_instructions.json").read_bytes()).apply(from_json)
    exec(str(s.trace), {"s": from_python})
    assert str(from_json) == str(from_python) == str(s)
    for kernel in (
        pickle.loads(x) for x in [(DATA / "kernels_v1_instructions.pickle").read_bytes(), pickle.dumps(cn.build(s))]
    ):
        assert "instruction.byte_quads" in kernel.source and np.array_equal(kernel(*call), exact("int32")(*call))
    with raises(cn.ScheduleError, "declare it first"):
        cn.Trace.from_json(s.trace.to_json().replace("byte_quads", "unheard_of")).apply(
            product("uint8", "int8", "int32")
        )


def test_the_cache_tells_two_instructions_of_one_name_apart():
    sources = [cn.build(tensorized(plain_dots("twin", lanes, 2, *["float32"] * 3))).asm for lanes in (2, 4)]
    assert sources[0] != sources[1]


def test_a_stored_kernel_is_not_loaded_on_a_processor_that_lacks_its_instruction():
    name = next(x for x in ("neon_sdot", "avx512_vpdpbusd") if x not in HERE)
    stored = pickle.dumps(cn.build(tensorized(LIBRARY[name], target="neoverse-n1" if "neon" in name else "znver4")), 0)
    as_if_made_there = stored.replace(b'"neoverse-n1"', b"null").replace(b'"znver4"', b"null")
    with raises(cn.BackendError, f"uses the instruction {name}, which needs"):
        pickle.loads(as_if_made_there)


@pytest.mark.parametrize(
    ("source", "stored"), [("int8", "float16"), ("uint8", "int16"), ("bfloat16", "float64"), ("bool", "int32")]
)
def test_a_copy_in_another_type_gives_the_same_values(source, stored):
    X = cn.placeholder((n,), source, "X")
    casts = ["uint8", "int8", "float32", "bfloat16"]
    Y = cn.compute(
        (n,),
        lambda i: sum(y.astype(x).astype("float64") for x in casts for y in (X[i], cn.where(i > 3, X[i], X[0]))),
        "Y",
    )
    s, x = schedule(X, Y), np.arange(-128, 256).astype(source)
    expected = cn.build(s)(x)
    s.cache_read(Y, X, "local", stored)
    assert f"alloc({stored}[n]" in str(s)
    check(s, lambda x: expected, (x,))


def test_a_copy_is_narrower_only_where_ranges_allow_it():
    X = cn.placeholder((n,), "uint8", "X")
    P = cn.compute((n,), lambda i: X[i].astype("int32") - 200, "P")
    s = schedule(X, cn.compute((n,), lambda i: P[i] * 3, "Y"))
    for dtype, phrase in [
        ("int8", "int8 may not hold every value of P"),
        ("uint64", "may not hold"),
        ("real", "not an element type"),
    ]:
        with refused(s, phrase):
            s.cache_read("Y", P, "local", dtype)
    s.cache_read("Y", P, "local", "int16")
    check(s, lambda x: (x - 200.0) * 3, (np.arange(256, dtype=np.uint8),))
