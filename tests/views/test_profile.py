"""The profile's bookkeeping and its sampler. Nothing here depends on how long anything took."""

import ctypes
import re
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.views import blur, mapped

import cinnpy as cn
from cinnpy import demo, ops
from cinnpy.backends.kernel import Timing
from cinnpy.backends.llvm import sampling
from cinnpy.backends.llvm.kernel import CpuKernel
from cinnpy.cost import limits
from cinnpy.views.profile import profile_of


def fused_blur():
    s = blur()
    strip, _ = s.split(s.get_loops("by")[0], [-1, 8])
    s.compute_at("bx", strip)
    s.parallel(strip)
    return s


@pytest.fixture
def round_limits(monkeypatch):
    monkeypatch.setattr(limits, "peak_flops", lambda threads, dtype: {"float32": 1e11, "float64": 5e10}[dtype])
    monkeypatch.setattr(limits, "bandwidth", lambda footprint, on_gpu: 1e10)


def test_fused_stages_each_get_time_and_their_own_work():
    x, out = np.ones((258, 130), np.float32), np.zeros((256, 128), np.float32)
    profile = cn.build(fused_blur()).profile(x, out)
    assert_array_equal(out, 1)
    found = [(stage.name, stage.flops, stage.bytes) for stage in profile.stages]
    assert found == [("bx", 3 * 258 * 128, x.nbytes), ("by", 3 * out.size, out.nbytes)]
    assert sum(stage.seconds for stage in profile.stages) == pytest.approx(profile.seconds)
    assert f"from {profile.samples} samples" in repr(profile)
    assert profile.roofline()._repr_png_().startswith(b"\x89PNG")


def test_rates_follow_from_the_times_and_the_limits(round_limits):
    s = blur()
    h, w = s.module.signature.scalars
    timing = Timing(0.004, {("by",): 0.001, ("bx",): 0.003}, {h: 998, w: 1000}, 1000, 1.02)
    profile = profile_of(s.module, timing)
    assert [line.split() for line in repr(profile).splitlines()[1:3]] == [
        ["bx", "3.00", "ms", "75%", "1.0", "1%", "2.7", "27%"],
        ["by", "1.00", "ms", "25%", "3.0", "3%", "8.0", "80%"],
    ]
    assert "by: 0.375 flops per byte, at 80% of the memory limit" in repr(profile.roofline())


def test_work_is_counted_for_contractions_triangles_and_empty_calls(round_limits):
    a, b = np.ones((3, 5), np.float32), np.ones((5, 7), np.float32)
    kernel = cn.build(demo.matmul())
    profile = kernel.profile(a, b)
    assert (profile.total.flops, profile.total.bytes, profile.samples) == (2 * 3 * 5 * 7, 4 * (15 + 35 + 21), None)
    assert kernel.profile(a[:0], b).total.flops == 0
    X = cn.placeholder((10,), "float64")
    Y = cn.compute((10,), lambda i: cn.reduce_sum(X[(r := cn.reduce_axis(i + 1))], r))
    profile = cn.build(cn.lower("prefix", [X, Y])).profile(np.ones(10))
    assert (profile.total.flops, profile.peak_flops) == (55, 5e10)
    with pytest.raises(cn.ArgumentError, match="takes 3"):
        kernel.profile(a)


def test_a_profile_says_that_it_undercounts_functions(round_limits):
    profile = cn.build(mapped((8,), lambda X, i: cn.tanh(X[i]))).profile(np.ones(8, np.float32))
    assert profile.total.flops == 8
    assert "Functions (tanh) count as one flop" in repr(profile)


def test_stages_that_share_an_innermost_loop_are_one_row(round_limits):
    s = blur()
    s.compute_at("bx", s.get_loops("by")[1])
    s.unroll(s.get_loops("bx")[-1])
    assert [stage.name for stage in cn.build(s).profile(np.ones((66, 66), np.float32)).stages] == ["bx + by"]


@pytest.mark.parametrize("name", ["blur", "attention"])
def test_the_marked_copy_marks_every_stage_and_computes_the_same(name):
    if name == "blur":
        s, shapes = fused_blur(), [(40, 30)]
    else:
        inputs = [cn.placeholder((4, 70, 24)) for _ in range(3)]
        s, shapes = cn.auto_schedule(cn.lower(name, [*inputs, ops.attention(*inputs)])), [(4, 70, 24)] * 3
    args = [np.random.default_rng(k).random(shape, np.float32) for k, shape in enumerate(shapes)]
    kernel, marks = cn.build(s), set()

    def build(program):
        marked = CpuKernel(s.module, program)
        assert_allclose(marked(*args), kernel(*args), rtol=1e-6)
        marks.update(map(int, re.findall(r"store volatile i32 (\d+)", marked._machine.optimize(marked.source))))
        return marked

    timing = sampling.time_stages(kernel, kernel._program, args, {}, build)
    assert {block for blocks in timing.stages for block in blocks} == {block.name for block in s.get_all_blocks()}
    assert marks == set(range(len(timing.stages) + 1))


def test_the_sampler_divides_each_tick_among_the_busy_threads():
    library, table = sampling._sampler(), np.zeros((6, sampling._SLOT_WORDS), np.int64)
    word_of_thread = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(library.address("word_of_thread"))
    together = threading.Barrier(5)

    def enter(stage):
        for _ in range(2):  # the second time, it finds the same word
            ctypes.c_int32.from_address(word_of_thread(table.ctypes.data)).value = stage
            together.wait()

    threads = [threading.Thread(target=enter, args=(stage,)) for stage in (1, 2, 0, 2, 2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    ticks, stop = np.zeros(3), ctypes.c_int32(1)
    sample = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.address("sample"))
    sample(table.ctypes.data, ticks.ctypes.data, ctypes.byref(stop))
    assert_array_equal(ticks, [0, 0.25, 0.75])


def test_a_failed_call_leaves_no_sampler_running():
    kernel, before = cn.build(fused_blur()), threading.active_count()
    with pytest.raises(cn.ArgumentError):
        sampling.time_stages(
            kernel, kernel._program, [np.ones((4, 4), np.float32)], {}, lambda _: cn.build(demo.matmul())
        )
    assert threading.active_count() == before


def test_an_emulated_kernel_has_no_profile():
    kernel = cn.build(cn.auto_schedule(mapped((4,), lambda X, i: X[i] + 1, "cuda").module), emulate=True)
    with pytest.raises(cn.BackendError, match="emulated"):
        kernel.profile(np.ones(4, np.float32))
