"""Building, calling, mapping, caching and exporting CUDA kernels."""

import ctypes
import itertools
import json
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cuda_examples import add, gather, mirror_through_shared, random, reverse_doubled, schedule_of, spread
from numpy.testing import assert_array_equal
from support.checks import numbers
from support.cuda import DEVICES, build_on, why_no_gpu
from support.cycles import jacobi_on_the_gpu, relaxed
from support.paths import DATA, ROOT

import cinnpy as cn
from cinnpy.backends.cuda import emulator, nvrtc
from cinnpy.backends.cuda.codegen import emitter
from cinnpy.backends.cuda.launches import Launch
from cinnpy.backends.cuda.runtime import driver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC or the CUDA emulator, and so Linux")
on_each_device = pytest.mark.parametrize("device", DEVICES)


def test_the_driver_path_against_a_fake_driver():
    cases = Path(__file__).with_name("driver_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "error", cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def gpu_run(*options, **variables):
    """`pytest -m gpu`, where nothing can be imported but pytest and what CUDA kernels need."""
    absent = "llvmlite torch cupy jax scipy nbformat markdown_it matplotlib transformers xdist hypothesis"
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent.split()})); sys.exit(pytest.main())"
    command = [sys.executable, "-c", script, "-m", "gpu", "-q", "-p", "no:cacheprovider", *options]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_gpu_run_needs_no_other_package_and_passes_its_library_tests_on_the_fake_driver():
    status, output = gpu_run("--fake-driver", "-k", "test_cuda_libraries or restricted")
    assert status == 0, output
    assert "nothing ran on a GPU" in output
    assert re.findall(r"not run: \d+, (.*)", output) == ["PyTorch itself needs the real driver"]


def test_the_gpu_run_fails_unless_a_test_ran():
    status, output = gpu_run(CUDA_VISIBLE_DEVICES="")
    assert status == 1 and "the GPU tests cannot run. No NVIDIA" in output
    status, output = gpu_run("--fake-driver", Path(__file__).with_name("test_cuda_libraries.py"), "-k", "torch_compile")
    assert status != 0 and "passed: 0" in output


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine without a GPU")
def test_a_call_without_a_gpu_says_what_to_do():
    kernel = cn.build(add())
    assert ".target sm_90" in kernel.asm
    with pytest.raises(cn.BackendError, match="emulate=True"):
        kernel(random(4), random(4))


def test_a_missing_extra_or_compiler_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    for loader in (nvrtc._load, driver.api):
        loader.cache_clear()
    with pytest.raises(cn.BackendError, match=r'pip install "\.\[cuda\]"'):
        cn.build(add())
    assert_array_equal(cn.build(add(), emulate=True)(random(4), random(4)), 2 * random(4))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(cn.BackendError, match=r"needs a C\+\+ compiler"):
        cn.build(add(), emulate=True)


def test_the_emulator_says_that_it_needs_linux(monkeypatch):
    schedule = add()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(cn.BackendError, match=r"needs Linux\. interpret\(\)"):
        cn.build(schedule, emulate=True)


def test_an_architecture_can_be_named():
    assert ".target sm_80" in cn.build(add(target="sm_80")).asm
    with pytest.raises(cn.BackendError, match=r"cannot compile for sm_99.*sm_90"):
        cn.build(add(target="sm_99"))


@on_each_device
def test_calls_from_other_threads(device):
    kernel, arrays = build_on(device, mirror_through_shared(100)), [random(3, 100, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(kernel, arrays)), np.array(arrays)[..., ::-1])


@on_each_device
@pytest.mark.parametrize("length", [0, 1, 33, 1000])
def test_a_temporary_passes_between_kernels(device, length):
    assert_array_equal(build_on(device, reverse_doubled())(random(length)), 2 * random(length)[::-1])


def bound(shape, axes):
    A = cn.placeholder(shape, name="A")
    C = cn.compute(shape, lambda i, j: A[i, j] + 1, name="C")
    s = schedule_of([A, C])
    for loop, axis in zip(s.get_loops(C), axes, strict=True):
        s.bind(loop, axis)
    return s


LIMITS = [
    ((65536, 2), ("blockIdx.y", "threadIdx.x"), "65536 iterations to blockIdx.y, and the limit is 65535"),
    ((2, 2048), ("blockIdx.x", "threadIdx.x"), "2048 iterations to threadIdx.x, and the limit is 1024"),
    ((32, 64), ("threadIdx.y", "threadIdx.x"), "2048 threads in a block, and the limit is 1024"),
    ((65, 2), ("threadIdx.z", "threadIdx.x"), "the limit is 64"),
]


@on_each_device
@pytest.mark.parametrize(("shape", "axes", "message"), LIMITS)
def test_hardware_limits_are_refused_before_the_launch(device, shape, axes, message):
    with pytest.raises(cn.ScheduleError, match=message):
        cn.build(bound(shape, axes))
    kernel, out = build_on(device, bound((cn.Var("m"), cn.Var("n")), axes)), np.zeros(shape, np.float32)
    with pytest.raises(cn.ArgumentError, match=message):
        kernel(random(*shape), out)
    assert not out.any()
    assert_array_equal(kernel(random(3, 5)), random(3, 5) + 1)


@on_each_device
def test_shared_memory_beyond_48_kb_is_dynamic_up_to_the_limit(device):
    assert "shared_memory[" not in cn.build(mirror_through_shared(12288)).source
    kernel = build_on(device, mirror_through_shared(20000))
    assert kernel.resources["mirror_kernel"].shared_bytes == 80000
    assert_array_equal(kernel(random(2, 20000)), random(2, 20000)[:, ::-1])
    with pytest.raises(cn.ScheduleError, match="240000 bytes of shared memory"):
        cn.build(mirror_through_shared(60000))
    kernel = build_on(device, mirror_through_shared(cn.Var("n")))
    assert_array_equal(kernel(random(2, 77)), random(2, 77)[:, ::-1])
    with pytest.raises(cn.ArgumentError, match="240000 bytes of shared memory"):
        kernel(random(1, 60000))


@on_each_device
def test_map_solves_problems_of_different_sizes(device):
    n, alpha = cn.Var("n"), cn.Var("alpha", "float64")
    a, b = (cn.placeholder((n, n), "float64", name=name) for name in "ab")
    c = cn.compute((n, n), lambda i, j: a[i, j] + b[i, j], name="c")
    d = cn.compute((n, n), lambda i, j: c[i, j] + b[i, j], name="d")
    e = cn.compute((n,), lambda i: d[i, 0] + alpha, name="e")
    s = schedule_of([a, b, alpha, e])
    s.compute_inline(c)
    s.compute_inline(d)
    spread(s, e, threads=8)
    xs, ys = ([random(n, n, dtype="float64", seed=seed) for n in (32, 16, 0, 8)] for seed in (0, 1))
    kernel = build_on(device, s)
    for x, y, result in zip(xs, ys, kernel.map(xs, ys, 0.5), strict=True):
        assert_array_equal(result, (x + y + y)[:, :1].ravel() + 0.5)
    assert kernel.map([], [], 0.5) == []


@on_each_device
@pytest.mark.parametrize("axes", [("blockIdx.z", "blockIdx.y"), ("blockIdx.x", "threadIdx.x")])
def test_map_when_the_schedule_takes_the_last_grid_axis_or_blocks_differ(device, axes):
    arrays = [random(*shape) for shape in ((3, 5), (1, 9), (7, 5), (2, 0))]
    for a, result in zip(arrays, build_on(device, bound((cn.Var("m"), cn.Var("n")), axes)).map(arrays), strict=True):
        assert_array_equal(result, a + 1)


@on_each_device
def test_map_with_more_items_than_a_grid_axis_holds(device):
    arrays = [random(30000, 1, seed=seed) for seed in range(3)]
    kernel = build_on(device, bound((cn.Var("m"), 1), ("blockIdx.z", "threadIdx.x")))
    assert_array_equal(kernel.map(arrays), np.array(arrays) + 1)


@on_each_device
def test_map_gives_each_item_its_own_temporaries_and_errors(device):
    arrays = [random(n) for n in (70, 3, 200)]
    for a, result in zip(arrays, build_on(device, reverse_doubled()).map(arrays), strict=True):
        assert_array_equal(result, 2 * a[::-1])
    with pytest.raises(cn.ArgumentError, match="Item 1: "):
        build_on(device, gather()).map(arrays, np.array([0, 3], np.int32))


def test_a_warm_build_runs_no_pass_and_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CINNPY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CINNPY_CACHE", raising=False)
    a, picks = random(5), np.array([4, -5], np.int32)
    cold = cn.build(gather())
    cn.build(gather(), emulate=True)(a, picks)
    for owner, name in ((emitter, "emit"), (nvrtc, "_compile"), (subprocess, "run")):
        monkeypatch.setattr(owner, name, None)
    warm, emulated = cn.build(gather()), cn.build(gather(), emulate=True)
    assert (warm.source, warm.asm, warm.resources) == (cold.source, cold.asm, cold.resources)
    assert_array_equal(emulated(a, picks), a[picks])
    with pytest.raises(cn.ArgumentError):
        emulated(a, picks + 1)


@pytest.mark.parametrize("emulate", [False, True])
def test_kernels_pickle(emulate):
    kernel = cn.build(mirror_through_shared(40), emulate=emulate)
    copy = pickle.loads(pickle.dumps(kernel))
    assert (type(copy), copy.source) == (type(kernel), kernel.source)
    if emulate:
        assert_array_equal(copy(random(2, 40)), random(2, 40)[:, ::-1])


def test_the_source_is_dumped(monkeypatch, tmp_path):
    monkeypatch.setenv("CINNPY_DUMP_IR", str(tmp_path))
    kernel = cn.build(add())
    assert [path.read_text() for path in tmp_path.glob("*.cu")] == [kernel.source]


def assert_same_format(described, fixture):
    """Programs read these files, so a stored one is never to be written again. How the work is launched may change."""
    stored = json.loads((DATA / fixture).read_text())
    for key in ("format", "version", "scalars", "buffers"):
        assert described[key] == stored[key]
    fields = [[list(x), list(x["variants"][-1]), *map(list, x["variants"][-1]["kernels"])] for x in (described, stored)]
    assert fields[0] == fields[1]


@pytest.mark.parametrize(("offset", "cubin"), [(0, "add.cubin"), (1, "add.general.cubin")])
def test_exported_files_are_enough_to_launch(tmp_path, offset, cubin):
    paths = cn.build(add()).export(tmp_path / "add")
    assert sorted(paths) == sorted(tmp_path.iterdir())
    described = json.loads((tmp_path / "add.json").read_text())
    assert_same_format(described, "cuda_export_v1.json")
    a, c = random(301)[offset:][:300], np.zeros(300, np.float32)
    values = {"n": 300, "A": a.ctypes.data, "B": a.ctypes.data, "C": c.ctypes.data}
    variant = next(x for x in described["variants"] if all(eval(test, dict(values)) for test in x["assumes"]))
    assert variant["cubin"] == cubin
    assert (tmp_path / cubin).read_bytes().startswith(b"\x7fELF")
    module = emulator.EmulatedModule((tmp_path / cubin).with_suffix(".cu").read_text())
    for kernel in variant["kernels"]:
        extents = [eval(text, dict(values)) for text in kernel["grid"] + kernel["block"]]
        launch = Launch(kernel["name"], extents, 0, [values[name] for name in kernel["parameters"]])
        emulator.EmulatedQueue(backwards=False).launch(module, launch)
    assert_array_equal(c, a + a)


def test_an_exported_host_loop_is_enough_to_launch(tmp_path):
    cn.build(jacobi_on_the_gpu(inline=False)).export(tmp_path / "f")
    described = json.loads((tmp_path / "f.json").read_text())
    assert_same_format(described, "cuda_export_v2.json")

    x, out, values = numbers(5, 9), np.zeros((5, 9), np.float32), {"m": 5, "n": 9, "count": 3}
    arrays = {name: np.empty(eval(text, dict(values)), np.uint8) for name, text in described["workspace_bytes"].items()}
    values |= {name: array.ctypes.data for name, array in {**arrays, "X": x, "U": out}.items()}
    variant = described["variants"][-1]
    module = emulator.EmulatedModule((tmp_path / variant["cubin"]).with_suffix(".cu").read_text())
    for _, group in itertools.groupby(variant["kernels"], lambda kernel: kernel.get("host_loop", kernel["name"])):
        kernels = list(group)
        steps = eval(kernels[0].get("steps", "1"), dict(values))
        for step, kernel in itertools.product(range(steps), kernels):
            values["step"] = step
            extents = [eval(text, dict(values)) for text in kernel["grid"] + kernel["block"]]
            launch = Launch(kernel["name"], extents, 0, [values[name] for name in kernel["parameters"]])
            emulator.EmulatedQueue(backwards=False).launch(module, launch)
    assert_array_equal(out, relaxed(x, 3))


def emulate(body, threads=64):
    """Runs hand-written CUDA C, and returns what it left in `out`."""
    out = np.zeros(threads, np.float32)
    module = emulator.EmulatedModule(f'extern "C" __global__ void k(float* out) {{\n{body}\n}}')
    emulator.EmulatedQueue(backwards=False).launch(module, Launch("k", (2, 1, 1, threads, 1, 1), 0, [out.ctypes.data]))
    return out


def test_the_emulator_poisons_shared_and_temporary_memory():
    assert np.isnan(emulate("__shared__ float s[64]; out[threadIdx.x] = s[threadIdx.x]; s[threadIdx.x] = 1;")).all()
    queue = emulator.EmulatedQueue(backwards=False)
    assert np.isnan(np.frombuffer(ctypes.string_at(queue.scratch(64), 64), np.float32)).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (threadIdx.x < 48) __syncthreads();", "only some threads reach the barrier on line 2"),
        ("if (threadIdx.x & 1) __syncthreads();\nelse __syncthreads();", "only some threads reach the barrier"),
        ("if (threadIdx.x) __shfl_xor_sync(~0u, 1, 1);", "only some threads of a warp reach the shuffle"),
        ("__shfl_xor_sync(0xffffu, 1, 1);", "a lane that takes no part"),
        ("*aligned_as<uint4>(out + 1) = uint4();", "a 16-byte access is misaligned"),
    ],
)
def test_the_emulator_reports_what_would_fault_or_hang(body, message):
    with pytest.raises(cn.BackendError, match=message):
        emulate(body)
    assert_array_equal(emulate("out[threadIdx.x] = __shfl_xor_sync(~0u, threadIdx.x, 5);"), np.arange(64) ^ 5)


def test_a_dropped_emulated_kernel_is_unloaded():
    def mapped():
        return Path(f"/proc/{os.getpid()}/maps").read_text().count("emulated.so")

    emulate("")
    before = mapped()
    emulate("")
    assert mapped() <= before
