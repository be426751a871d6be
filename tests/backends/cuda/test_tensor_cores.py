"""A warp's instructions, fragments, swizzles and pipelines, scheduled by hand."""

import pickle
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from support.checks import check, numbers, raises, refused, schedule
from support.cuda import DEVICES, build_on
from support.paths import DATA
from support.tensor_cores import OPERANDS, depth_of, multiplied, operands, pipelined, product, straight

import cinnpy as cn
from cinnpy import vetting
from cinnpy.backends.cuda.emulator import EmulatedModule
from cinnpy.backends.interpreter import Interpreter
from cinnpy.ir.expr import index
from cinnpy.ir.nodes.intrinsic import Tensorized
from cinnpy.ir.nodes.stmt import GPU_VARS, AwaitCopies, Barrier, If, Issue, transform
from cinnpy.ir.passes.pipeline import lower_to_program

SYMBOLS = cn.Var("m"), cn.Var("n"), cn.Var("k")
WARP_WIDE = [name for name, x in vetting.library().items() if x.cuda]


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("how", [straight, pipelined])
@pytest.mark.parametrize("mma", OPERANDS)
def test_a_product_is_exact_at_any_size(mma, how, place):
    rng = random.Random(f"{mma} {how.__name__}")
    sizes = [(rng.randint(1, 70), rng.randint(1, 70), rng.choice([1, 16]) * rng.randint(1, 15)) for _ in range(4)]
    stages = {"stages": rng.randint(2, 5)} if how is pipelined else {}
    calls = [operands(mma, *each) for each in (*sizes, (3, 5, 0), (0, 5, 16))]
    kernel = check(how(product(mma, *SYMBOLS), mma, **stages), multiplied, *calls, place=place, interpret=False)
    assert "mma.sync.aligned" in kernel.asm and ("cp.async.cg" in kernel.asm) == (how is pipelined)
    assert not any(x.stack_bytes for x in kernel.resources.values())
    check(how(product(mma, *sizes[0]), mma), multiplied, calls[0], place=place, interpret=False)


@pytest.mark.parametrize("how", [straight, pipelined])
def test_the_interpreter_runs_warps(how):
    check(how(product("mma_f16", 19, 13, 72), "mma_f16"), multiplied, operands("mma_f16", 19, 13, 72))


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("name", WARP_WIDE)
def test_each_instruction_agrees_with_its_definition(name, place, monkeypatch):
    """On a GPU this is the check on first use. The emulator shows that its trial is sound."""
    hardware = vetting._Hardware("sm_90", [], True, ())
    monkeypatch.setattr(vetting, "_hardware", lambda *_: hardware)
    monkeypatch.setattr(vetting, "_built", lambda trial: build_on(place, trial))
    assert not vetting.difference(vetting._trial(vetting.library()[name], cn.Target("cuda")))


def test_edges_that_are_not_padded_run_as_plain_copies():
    s = product("mma_f16", 27, 21, 40)
    (down, i), (across, j), (step, r) = (
        s.split(x, [-1, n]) for x, n in zip(s.get_loops("C"), (16, 8, 16), strict=True)
    )
    s.reorder([down, across, step, i, j, r])
    s.bind(down, "blockIdx.x")
    tile = s.cache_read("C", "A", "shared")
    fragment = s.cache_read("C", tile, "warp")
    s.compute_at(fragment, step)
    s.compute_at(tile, down)
    s.bind(s.split(s.fuse(s.get_loops(tile)[-2:]), [-1, 32])[1], "threadIdx.x")
    s.tensorize(s.get_loops(fragment)[-2], "ldmatrix_a")
    s.tensorize(i, "mma_f16")
    check(s, multiplied, operands("mma_f16", 27, 21, 40))


def test_a_schedule_survives_a_trace_and_a_pickle():
    s, again = pipelined(product("mma_bf16", *SYMBOLS), "mma_bf16"), product("mma_bf16", *SYMBOLS)
    cn.Trace.from_json(s.trace.to_json()).apply(again)
    assert str(again) == str(s) == str(pickle.loads(pickle.dumps(s.module)))
    assert 'alloc(float32[32, 16], "warp")' in str(s) and "stages=3, swizzled=True" in str(s)


def test_a_stored_trace_and_module_still_give_the_right_results():
    """These files are never to be written again."""
    s = product("mma_f16", *SYMBOLS)
    cn.Trace.from_json((DATA / "trace_v1_tensor_cores.json").read_bytes()).apply(s)
    for program in (s, pickle.loads((DATA / "module_v1_tensor_cores.pickle").read_bytes())):
        check(program, multiplied, operands("mma_f16", 33, 20, 104), interpret=False)


def edited(module, rule):
    program = lower_to_program(module)
    return Interpreter(module, program.with_bodies(lambda body, _: transform(body, rule)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: () if isinstance(x, AwaitCopies) else (x,), "asynchronous copy has not been awaited"),
        (lambda x: (AwaitCopies(2),) if isinstance(x, AwaitCopies) else (x,), "asynchronous copy has not been awaited"),
        (lambda x: () if isinstance(x, Barrier) else (x,), "has not been awaited|has a race|is uninitialised"),
        (
            lambda x: (
                (If(index.less(GPU_VARS["threadIdx.x"], 16), (x,), (replace(x),)),) if isinstance(x, Issue) else (x,)
            ),
            "makes ldmatrix_a divergent",
        ),
    ],
)
def test_the_interpreter_notices_a_missing_wait_or_barrier_and_a_divergent_warp(rule, message):
    module = pipelined(product("mma_f16", 16, 16, 128), "mma_f16").module
    with pytest.raises(cn.CinnError, match=message):
        edited(module, rule)(*operands("mma_f16", 16, 16, 128))


def emulated_with(old, new):
    kernel = cn.build(pipelined(product("mma_f16", 32, 32, 160), "mma_f16"), emulate=True)
    assert re.search(old, kernel.source)
    kernel._built[kernel.source] = EmulatedModule(re.sub(old, new, kernel.source))
    return kernel(*operands("mma_f16", 32, 32, 160))


@pytest.mark.parametrize(("old", "new"), [("await_copies<1>", "await_copies<2>"), (r"  commit_copies\(\);", "")])
def test_in_the_emulator_a_copy_that_is_not_awaited_reads_as_poison(old, new):
    assert np.isnan(emulated_with(old, new)).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"  mma_f16\(", "  if (tx) mma_f16(", "only some threads of a warp reach the instruction"),
        (r"= &C_left\[", "= &C_left[1 + ", "16-byte access is misaligned"),
        (r", &A\[", ", &A[1 + ", "16-byte access is misaligned"),
    ],
)
def test_the_emulator_stops_at_a_divergent_warp_and_a_misaligned_address(old, new, message):
    with raises(cn.BackendError, message):
        emulated_with(old, new)


def test_a_tile_whose_elements_change_threads_is_refused():
    with raises(cn.ScheduleError, 'C_product is in "warp" memory, but C_product['):
        cn.build(pipelined(product("mma_f16", 32, 32, 64), "mma_f16", run=4))


def test_threads_that_do_not_make_whole_warps_are_refused():
    with raises(cn.ScheduleError, "the threads of a warp run C together, so j_0_1 cannot be shared"):
        cn.build(straight(product("mma_f16", 32, 32, 64), "mma_f16", warps="threadIdx.x"))
    s = straight(product("mma_f16", 32, 32, 64), "mma_f16")
    s.compute_at(tile := s.cache_read("C", "A", "shared"), s.get_loops("C")[0])
    s.bind(s.get_loops(tile)[-1], "threadIdx.x")
    with raises(cn.ScheduleError, "C needs whole warps, but threadIdx.x has 64 threads"):
        cn.build(s)


def test_results_in_one_threads_memory_are_refused():
    s = pipelined(product("mma_f16", 32, 32, 64), "mma_f16")
    s.set_buffer("C_product", "local")
    with raises(cn.ScheduleError, 'Use set_buffer("C_product", "warp")'):
        cn.build(s)


def test_ldmatrix_needs_aligned_rows_in_shared_memory():
    s = pipelined(product("mma_f16", 32, 32, 64), "mma_f16", swizzled=False)
    with refused(s, 'a tile in "shared" memory whose rows run along'):
        s.transform_layout("C_right", lambda j, r: (r, j, 0))
    s.storage_align("C_left", 0, 8, 2)
    with raises(cn.ScheduleError, "ldmatrix_a reads 16 adjacent bytes of shared memory for each thread"):
        cn.build(s)
    s.swizzle("C_left")
    with raises(cn.ScheduleError, "its rows of 34 are no power of two"):
        cn.build(s)


def test_only_a_plain_copy_into_shared_memory_is_pipelined():
    X = cn.placeholder((64,), name="X")
    P = cn.compute((64,), lambda i: X[i] * 2, "P")
    s = schedule(X, cn.compute((64,), lambda i: P[i] + 1, "Y"), target="cuda")
    for step in (s.swizzle, lambda block: s.pipeline(block, 2)):
        with refused(s, "P is not a tile in a GPU's shared memory"):
            step("P")
    s.set_buffer("P", "shared")
    with refused(s, "P is no plain copy of global memory", "double_buffer"):
        s.pipeline("P", 2)
    with refused(s, "the number of stages"):
        s.pipeline("P", 1)


def test_an_instruction_is_refused_on_a_target_that_lacks_it():
    with refused(s := product("mma_f16", 16, 8, 16, target="cpu"), "mma_f16 needs a GPU"):
        s.tensorize(s.get_loops("C")[0], "mma_f16")
    with refused(s := product("mma_f16", 16, 8, 16, target=cn.Target("sm_80")), "needs sm_90", "the target sm_80"):
        s.tensorize(s.get_loops("C")[0], warp_sum("newer", features=["sm_90"]))
    s = straight(product("mma_f16", 16, 8, 16), "mma_f16")
    ((loop, intrinsic),) = [(x.loop, x.intrinsic) for x in s.module.tensorized]
    with raises(cn.ScheduleError, "which needs sm_999, but the GPU is sm_"):
        cn.build(replace(s.module, tensorized=(Tensorized(loop, replace(intrinsic, features=("sm_999",))),)))


def warp_sum(
    name,
    cuda='int total; asm volatile("redux.sync.add.s32 %0, %1, -1;" : "=r"(total) : "r"(a[0])); acc[0] += total;',
    **more,
):
    """Every thread gets the sum of what the 32 hold."""
    a, r = cn.placeholder((32,), "int32", "a"), cn.reduce_axis(32)
    c = cn.compute((32,), lambda i: cn.reduce_sum(a[r], r, dtype="int32"))
    return cn.Instruction(name, c, cuda=cuda, **more)


@pytest.mark.parametrize("place", DEVICES)
def test_a_user_declares_an_instruction_of_a_warp(place):
    X, r = cn.placeholder((100,), "int32"), cn.reduce_axis(100)
    s = schedule(X, cn.compute((32,), lambda i: cn.reduce_sum(X[r], r, dtype="int32"), "Y"), target="cuda")
    i, r = s.get_loops("Y")
    step, r = s.split(r, [-1, 32])
    s.reorder([step, i])
    with raises(cn.BackendError, "NVRTC refuses its text"):
        s.tensorize(i, warp_sum("broken", cuda="no C at all"))
    s.tensorize(i, warp_sum("redux"))
    kernel = check(s, lambda x: np.full(32, x.sum()), (numbers(100, dtype="int32"),), place=place)
    assert "redux.sync" in kernel.asm


@pytest.mark.parametrize(
    ("shape", "more", "message"),
    [
        ((48,), lambda a: {}, "must share it out among 32 threads"),
        ((64,), lambda a: {"layouts": {a: lambda i: (i + 1) % 64}}, "must share it out among 32 threads"),
        ((64,), lambda a: {"llvm": "ret"}, "not both"),
        ((64,), lambda a: {"features": ["avx2"]}, 'such as ["sm_80"]'),
        ((64,), lambda a: {"memory": {a: "local"}}, "'register' or 'shared'"),
        ((256,), lambda a: {"memory": {a: "shared"}}, "4, 8 or 16 adjacent bytes"),
    ],
)
def test_a_bad_declaration_is_refused(shape, more, message):
    a = cn.placeholder(shape, name="a")
    with raises(cn.DefinitionError, message):
        cn.Instruction("bad", cn.compute(shape, lambda i: -a[i]), cuda=";", **more(a))


def test_explain_names_the_instructions_and_a_pipeline_that_has_to_wait():
    aligned, odd = (pipelined(product("mma_f16", 1024, 1024, k), "mma_f16").explain() for k in (1024, 1023))
    assert not aligned and "C_product runs on the instruction mma_f16." in aligned.facts
    assert [x.kind for x in odd] == ["synchronous copy"] * 2


def test_float32_is_never_narrowed_unless_asked():
    assert depth_of("mma_tf32") == 8
    assert "mma" not in cn.build(cn.auto_schedule(product("mma_tf32", 256, 256, 256).module)).source
