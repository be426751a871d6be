"""Each finding appears where it should, its fix runs and removes it, and good schedules have none."""

import re
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.paths import ROOT
from support.views import blur, mapped

import cinnpy as cn
from cinnpy import demo, ops
from cinnpy.cost.processor import Processor
from cinnpy.cost.sizes import Estimates
from cinnpy.views import checks_code
from cinnpy.views.prediction import Prediction
from cinnpy.views.survey import Survey

GPU_KERNELS = runpy.run_path(str(ROOT / "benchmarks" / "gpu_kernels.py"))


@pytest.fixture(autouse=True)
def four_threads():
    before = cn.get_num_threads()
    cn.set_num_threads(4)
    yield
    cn.set_num_threads(before)


def found(s, kind, **sizes):
    return [finding for finding in s.explain(**sizes) if finding.kind == kind]


def seen_in_code(s):
    """The kinds of fault in the compiled loops, whether or not a fix would pay."""
    predicted = Prediction(Survey(s, Estimates({})))
    return {x.kind for site in predicted.costs for check in checks_code.CHECKS for x in check(predicted, site)}


def mend(s, kind, block, loop):
    (finding,) = found(s, kind)
    assert (finding.block, finding.loop) == (block, loop) and (finding.gain or s.module.target.is_gpu)
    exec(finding.fix, {"s": s})
    assert not found(s, kind)


def follow_advice(s):
    for _ in range(8):
        if findings := s.explain():
            exec(findings[0].fix, {"s": s})
    assert not s.explain()
    return cn.build(s)


def test_following_the_advice_leaves_a_matmul_with_no_findings():
    s = demo.matmul()
    findings = s.explain()
    places = {(x.kind, x.block, x.loop) for x in findings}
    assert places == {("strided access", "C", "r"), ("not vectorized", "C", "j"), ("single-threaded", "C", "i")}
    assert findings.automatic > findings[0].gain > findings[-1].gain > 1
    assert re.search(r"reach (under 1|\d)% of the machine's limit, which arithmetic sets", repr(findings))
    a, b = np.random.default_rng(0).random((2, 37, 37), np.float32)
    assert_allclose(follow_advice(s)(a, b), a @ b, rtol=1e-5)


@pytest.mark.parametrize(("shape", "axis"), [((1 << 22,), 0), ((2048, 2048), 1), ((2048, 2048), 0)])
def test_following_the_advice_mends_a_sum(shape, axis):
    X, x = cn.placeholder(shape), np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)
    s = cn.Schedule(cn.lower("f", [X, ops.sum(X, axis)]))
    assert s.explain()
    assert_allclose(follow_advice(s)(x), x.sum(axis))


def test_advice_respects_a_ragged_reduction():
    X, x = cn.placeholder((4096,)), np.ones(4096, np.float32)
    Y = cn.compute((4096,), lambda i: cn.reduce_sum(X[(r := cn.reduce_axis(i + 1))], r), name="Y")
    assert_allclose(follow_advice(cn.Schedule(cn.lower("prefix", [X, Y])))(x), x.cumsum())


def test_small_work_and_one_thread_are_left_alone():
    assert repr(demo.matmul().explain(m=8, n=8, k=8)) == "Nothing stands out."
    assert "Sizes were taken as k = 1024." in repr(demo.matmul().explain(m=0, n=8))
    cn.set_num_threads(1)
    assert not found(demo.matmul(), "single-threaded")
    with pytest.raises(cn.ArgumentError, match="no size called q"):
        demo.matmul().explain(q=1)


def test_strided_vector_accesses():
    s = mapped((1024, 1024), lambda X, i, j: X[i, j] + 1)
    s.reorder(s.get_loops("Y")[::-1])
    s.vectorize(s.get_loops("Y")[-1], 8)
    for kind in ("strided vector load", "strided vector store"):
        (finding,) = found(s, kind)
        assert "1024 elements apart" in finding.problem
        assert finding.fix.startswith("s.rewind(1)") and "s.vectorize(j, " in finding.fix


def test_a_strided_operand_that_is_reused_is_packed():
    A, B, r = cn.placeholder((256, 256), name="A"), cn.placeholder((256, 256), name="B"), cn.reduce_axis(256)
    C = cn.compute((256, 256), lambda i, j: cn.reduce_sum(A[i, r] * B[j, r], r), name="C")
    s = cn.Schedule(cn.lower("f", [A, B, C]))
    _, j, r = s.get_loops(C)
    s.reorder([r, j])
    s.vectorize(j, 8)
    mend(s, "strided vector load", "C", "j_1")


def test_only_a_guard_that_the_passes_leave_is_reported():
    kind = "guard in the innermost loop"
    s = mapped((1000, 1000), lambda X, i, j: X[i, j] + 1)
    outer, inner = s.split(s.get_loops("Y")[1], [-1, 7])
    assert " if " in repr(s)
    assert not {kind, "division"} & seen_in_code(s)
    s.fuse([s.get_loops("Y")[0], outer, inner])
    assert {kind, "division"} <= seen_in_code(s)


def test_a_where_on_an_index_is_mended_by_unrolling_its_period():
    kind = "guard in the innermost loop"
    s = mapped((1 << 20,), lambda X, i: cn.where(i % 3 == 0, X[i // 3], 0.0), source=((1 << 20) // 3 + 1,))
    assert found(s, kind)[0].fix.endswith("[0], 3)")
    mend(s, kind, "Y", "i")


def test_overlapping_tiles_are_mended_by_a_window():
    s = blur()
    s.compute_at("bx", s.split(s.get_loops("by")[0], [-1, 32])[1])
    assert "about 2.99 times" in found(s, "recomputed work")[0].problem
    mend(s, "recomputed work", "bx", "i_1")


def outer_product(transposed=False):
    X = cn.placeholder((1024,), name="X")
    E = cn.compute((1024,), lambda i: cn.exp(X[i]), name="E")
    Y = cn.compute((1024, 1024), lambda i, j: X[i] * E[j] if transposed else E[i] * X[j], name="Y")
    return cn.Schedule(cn.lower("f", [X, Y]))


def test_a_producer_under_a_loop_that_it_does_not_need_is_moved_out():
    s = outer_product()
    i, j = s.get_loops("Y")
    s.compute_at("E", j)
    assert not found(s, "recomputed work")  # LLVM lifts it out, so moving it would gain nothing
    s.rewind(0)
    s.reorder(j, i)
    s.compute_at("E", i)
    mend(s, "recomputed work", "E", "j")


def test_inlining_is_reported_only_if_it_repeats_work():
    s = outer_product(transposed=True)
    s.compute_inline("E")
    assert "E is inlined" in found(s, "recomputed work")[0].problem
    s = outer_product()
    s.compute_inline("E")  # LLVM lifts it out of the inner loop
    assert not found(s, "recomputed work")


FLAWS = runpy.run_path(str(ROOT / "benchmarks" / "flaws.py"))
# What is to be found of each flaw, at first or once the other findings have been followed.
KINDS = {
    "tile that spills": "spills",
    "one accumulator": "too few accumulators",
    "lanes across rows": "strided vector load",
    "unpacked operand": "unpacked operand",
    "sums in memory": "too few accumulators",
    "short vectors in a sum": "too few accumulators",
    "stages apart": "unfused producer",
    "overlapping tiles": "recomputed work",
    "dear stage inlined": "recomputed work",
    "padding in the sum": "branch in a multiply-add loop",
}


@pytest.fixture
def skylake(monkeypatch):
    """Predictions for a named processor are the same on every host."""
    monkeypatch.setattr(cn, "lower", lambda name, args, lower=cn.lower: lower(name, args, cn.Target("skylake")))


@pytest.mark.parametrize("number", range(len(FLAWS["FLAWS"])))
def test_following_the_advice_names_each_flaw_and_ends_near_the_automatic_schedule(number, skylake):
    case, kinds = FLAWS["drawn"](0, number), set()
    for _ in range(8):
        if not (findings := case.schedule.explain()):
            break
        kinds |= {x.kind for x in findings}
        exec(findings[0].fix, {"s": case.schedule})
    assert kinds and not findings and findings.automatic < 1.25
    assert KINDS.get(case.flaw) in {*kinds, None}


def test_a_tile_that_overflows_the_cache_is_made_smaller(skylake):
    X = cn.placeholder((4096, 2048), name="X")
    P = cn.compute(X.shape, lambda i, j: X[i, j] * 2, "P")
    s = cn.Schedule(cn.lower("f", [X, cn.compute(X.shape, lambda i, j: P[i, j] + P[i, 2047 - j], "Y")]))
    strips, _ = s.split(s.get_loops("Y")[0], [-1, 1024])
    s.compute_at(P, strips)
    s.parallel(strips)
    for block in "PY":
        s.vectorize(s.get_loops(block)[-1], 16)
    (finding,) = [x for x in found(s, "cache overflow") if x.block == "P"]
    assert "tile of 8192 KiB overflows the second cache level" in finding.problem
    assert re.search(r"split\(i, \[-1, (16|64|256)\]\)", finding.fix)


def test_lanes_that_are_loaded_one_by_one_are_found_in_the_assembly(skylake):
    case = FLAWS["drawn"](0, 8)
    assert "vector built lane by lane" in seen_in_code(case.schedule)
    assert "vector built lane by lane" not in seen_in_code(FLAWS["drawn"](0, 6).schedule)


@pytest.mark.parametrize("arch", ["skylake", "znver5", "neoverse-n1"])
def test_the_assembly_is_read_for_each_architecture(arch):
    """A tile of 4 x 2 vectors, and one of a single vector."""
    X, r = cn.placeholder((64, 512), name="X"), cn.reduce_axis(64)
    Y = cn.compute((64, 512), lambda i, j: cn.reduce_sum(X[i, r] * X[r, j], r), "Y")
    for rows, vectors in (4, 2), (1, 1):
        s = cn.Schedule(cn.lower("f", [X, Y], cn.Target(arch)))
        i, j, term = s.get_loops(Y)
        *_, row, lanes = s.tile(i, j, rows, vectors * Processor.of(s.module.target).lanes(4))
        s.reorder(term, row, lanes)
        s.unroll(row)
        s.vectorize(lanes)
        (cost,) = Prediction(Survey(s, Estimates({}))).costs.values()
        assert cost.loop.source.var is term.var and cost.loop.counts["multiply-add"] == rows * vectors
        assert cost.loop.iterations * rows * vectors * Processor.of(s.module.target).lanes(4) == 64 * 64 * 512
        assert (cost.loop.latency, cost.loop.counts["spill"]) == (4, 0)


def test_an_unbound_gpu_kernel():
    s = mapped((1 << 20,), lambda X, i: X[i] + 1, "cuda")
    mend(s, "single-threaded", "Y", "i")
    assert not s.explain()
    s = mapped((4096, 256), lambda X, i, j: X[i, j] + 1, "cuda")
    s.bind(s.get_loops("Y")[1], "threadIdx.x")
    mend(s, "one GPU block", "Y", "i")


def test_uncoalesced_accesses():
    s = mapped((1024, 1024), lambda X, i, j: X[j, i], "cuda")
    for loop, axis in zip(s.get_loops("Y"), ("blockIdx.x", "threadIdx.x"), strict=True):
        s.bind(loop, axis)
    (finding,) = s.explain()
    assert (finding.kind, finding.loop) == ("uncoalesced access", "j")
    assert "reads X in 32 separate pieces" in finding.problem
    assert 's.cache_read("Y", "X", "shared")' in finding.fix


def test_a_bank_conflict_is_mended_by_padding():
    s = mapped((1024, 1024), lambda X, i, j: X[j, i], "cuda")
    loops = s.tile(*s.get_loops("Y"), 32, 32)
    tile = s.cache_read("Y", "X", "shared")
    s.compute_at(tile, loops[1])
    axes = ["blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"]
    for loop, axis in zip([*loops, *s.get_loops(tile)[2:]], axes + axes[2:], strict=True):
        s.bind(loop, axis)
    assert "32 addresses in one bank" in s.explain()[0].problem
    mend(s, "bank conflict", "Y", "j_1")
    assert not s.explain()


def test_the_tuned_matmul_has_no_findings():
    s = demo.matmul()
    list(demo.steps(s))
    assert not s.explain()


@pytest.mark.parametrize(
    ("name", "args", "sizes"),
    [
        ("chain", (), {"n": 1 << 24}),
        ("total", (), {"n": 1 << 24}),
        ("softmax", (1024,), {}),
        ("layernorm", (1024,), {}),
        ("transpose", (), {}),
        ("matmul", (), {}),
    ],
)
def test_the_tuned_gpu_kernels_have_no_findings(name, args, sizes):
    assert not GPU_KERNELS[name](*args).explain(**sizes)


OPERATORS = {
    "matmul": (lambda a, b: ops.matmul(a, ops.transpose(b)), (500, 300), (700, 300)),
    "matvec": (ops.matmul, (2048, 2048), (2048,)),
    "softmax": (ops.softmax, (4096, 1000)),
    "gelu": (ops.gelu, (1 << 22,)),
    "sum": (ops.sum, (1 << 24,)),
    "transpose": (ops.transpose, (2048, 2048)),
    "conv2d": (lambda x, w: ops.conv2d(x, w, padding=1), (4, 32, 56, 56), (64, 32, 3, 3)),
    "pool": (lambda x: ops.max_pool2d(x, 2), (8, 64, 112, 112)),
    "attention": (ops.attention, *[(8, 256, 64)] * 3),
}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", OPERATORS)
def test_the_rules_schedules_have_no_findings(name, target):
    operator, *shapes = OPERATORS[name]
    inputs = [cn.placeholder(shape) for shape in shapes]
    assert not cn.auto_schedule(cn.lower(name, [*inputs, operator(*inputs)], target)).explain()
