"""The runtime against the fake driver. test_cuda_runtime.py runs this file in a process of its own."""

import ctypes
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from cuda_examples import add, gather, mirror_through_shared, random, reverse_doubled, schedule_of, spread
from gpu_libraries import StandIn
from numpy.testing import assert_array_equal
from support import fake_driver
from support.fake_driver import LEGACY

import cinnpy as cn
from cinnpy.backends.cuda.kernel import without_waiting
from cinnpy.backends.cuda.runtime import driver
from cinnpy.backends.cuda.runtime.gpu_queue import queue_for
from cinnpy.backends.runtime import dlpack
from cinnpy.backends.runtime.arrays import view_of
from cinnpy.ir.expr.dtypes import FLOAT32


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CINNPY_CACHE", "0")  # the fake has to see each source being compiled
        yield fake_driver.FakeDriver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def fake(installed):
    installed.launches.clear()
    installed.calls.clear()
    yield installed
    installed.failing.clear()
    installed.finish()
    assert not installed.contexts


@pytest.fixture(scope="module")
def adder(installed):
    return cn.build(add())


class Interfaced:
    """Another library's array. Its values arrive only when `stream` gets that far."""

    def __init__(self, fake, values, stream=None, ordinal=0, select=..., offset=0):
        self.fake, self.stream, self.ordinal = fake, stream, ordinal
        memory = fake.new_memory(values.nbytes + offset + 1, ordinal)
        self.whole = whole = np.ndarray(values.shape, values.dtype, memory, offset)
        self.array = whole[select]
        if stream is None:
            whole[...] = values
        else:
            fake.queue_of(stream).work.append(lambda: np.copyto(whole, values))

    @property
    def __cuda_array_interface__(self):
        return {**self.array.__array_interface__, "stream": self.stream}

    def read(self, stream=LEGACY):
        self.fake.queue_of(stream).run_until()
        return self.array


class Packed(Interfaced):
    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != 0
        if self.stream is not None:
            self.fake.queue_of(stream or LEGACY).work.append(self.fake.queue_of(self.stream).run_until)
        borrowed = dlpack.borrow(self.array)
        borrowed.tensor.device_type, borrowed.tensor.device_id = self.__dlpack_device__()
        return borrowed.capsule


def test_numpy_arrays_are_copied_over_and_back(fake, adder):
    a, b = random(1000), random(2000)[::-2].astype(">f4")
    before = len(fake.memory)
    assert_array_equal(adder(a, b), a + b)
    out = np.zeros(2000, np.float32)
    adder(a, a, out[::2])
    assert_array_equal(out, np.stack([a + a, 0 * a], axis=1).ravel())
    assert len(fake.memory) == before


@pytest.mark.parametrize("kind", [Interfaced, Packed])
def test_device_arrays_are_used_in_place_after_their_streams(fake, adder, kind):
    a, b = random(300), random(300, seed=1)
    ours, out = fake.new_stream(), kind(fake, 0 * a)
    inputs = [kind(fake, x, fake.new_stream()) for x in (a, b)]
    assert adder(*inputs, out, stream=ours) is out
    assert not any(fake.calls[name] for name in ("cuMemAllocFromPoolAsync", "cuStreamSynchronize", "cuCtxSynchronize"))
    assert fake.launches == [("add_kernel", (3, 1, 1, 32, 1, 1), ours)]
    assert_array_equal(out.read(ours), a + b)


def test_an_interface_s_stream_waits_for_the_kernel(fake, adder):
    a, theirs = random(50), fake.new_stream()
    out = Interfaced(fake, 0 * a, theirs)
    adder(Interfaced(fake, a), Interfaced(fake, a), out, stream=fake.new_stream())
    assert_array_equal(out.read(theirs), a + a)


def test_streams_of_each_library_are_understood(fake, adder):
    handle, x = fake.new_stream(), Packed(fake, random(8))
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    forms = [handle, protocol, SimpleNamespace(cuda_stream=handle), SimpleNamespace(ptr=handle)]
    for stream in (*forms, driver.api().CUstream(handle), 0, None):
        adder(x, x, Packed(fake, random(8)), stream=stream)
    assert [stream for *_, stream in fake.launches] == [handle] * 5 + [LEGACY] * 2
    with pytest.raises(cn.ArgumentError, match="stream must be"):
        adder(x, x, stream="fast")


def test_the_default_stream_is_the_current_one_of_the_array_s_library(fake, adder, monkeypatch):
    current = SimpleNamespace(ptr=fake.new_stream())
    cupy = SimpleNamespace(ndarray=Packed, cuda=SimpleNamespace(get_current_stream=lambda device_id: current))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    x = Packed(fake, random(8))
    assert_array_equal(adder(x, x).numpy(), 2 * x.array)
    assert fake.launches[0][2] == current.ptr


def test_a_repeated_call_on_the_library_s_stream_only_launches(fake, monkeypatch):
    library, kernel = StandIn("torch", fake), cn.build(add())
    monkeypatch.setitem(sys.modules, "torch", library.module)
    a, out = library.array(random(8)), library.array(random(8))
    held = Interfaced(fake, random(8))
    alive = weakref.ref(held)
    kernel(a, a, out), kernel(held, a, out)
    del held
    fake.finish()
    kernel(a, a, out)
    gc.collect()
    assert alive() is None
    with driver.Device.of(0).active():
        fake.calls.clear()
        kernel(a, a, out)
        assert fake.calls == {"cuCtxGetCurrent": 1, "cuLaunchKernel": 1}
    del kernel  # its code has yet to run
    gc.collect()
    assert_array_equal(library.numpy(out), 2 * random(8))


def test_a_repeated_call_still_refuses_what_the_first_would(fake, monkeypatch):
    library, kernel = StandIn("torch", fake), cn.build(add())
    monkeypatch.setitem(sys.modules, "torch", library.module)
    a, out, wide = map(library.array, (random(8), random(8), random(8).view("int32")))
    kernel(a, a, out)
    with library.device(1):
        elsewhere = library.array(random(8))
    for args in [(a, a, wide), (a, a, out[:4]), (a, a, elsewhere)]:
        with pytest.raises(cn.ArgumentError):
            kernel(*args)
    fake.failing["cuLaunchKernel"] = fake_driver.ILLEGAL_ADDRESS
    with pytest.raises(cn.BackendError, match=r"add_kernel, on grid \(1, 1, 1\).*ILLEGAL_ADDRESS"):
        kernel(a, a, out)
    fake.failing.clear()
    out.requires_grad, out.detach = True, lambda: out
    with pytest.raises(cn.ArgumentError, match="requires grad"):
        kernel(a, a, out)


def test_inputs_are_kept_alive_until_the_kernel_has_run(fake, adder):
    x = Interfaced(fake, random(8))
    alive, out = weakref.ref(x), adder(x, x)
    del x
    gc.collect()
    assert alive() is not None
    fake.finish()
    adder(out, out)
    assert alive() is None


def test_allocated_outputs_chain_across_streams_and_are_freed_in_order(fake, adder):
    a = random(500)
    x = Packed(fake, a)
    fake.finish()
    before = len(fake.memory)
    for _ in range(3):
        x = adder(x, x, stream=fake.new_stream())
    assert (x.shape, x.dtype, len(fake.memory)) == ((500,), np.float32, before + 1)
    assert_array_equal(np.asarray(x), 8 * a)
    del x
    assert len(fake.memory) == before


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_allocated_outputs_export_dlpack(fake, adder, max_version):
    a, theirs = random(40), fake.new_stream()
    out = adder(Packed(fake, a), a, stream=fake.new_stream())
    out = adder(out, out, stream=fake.new_stream())
    assert_array_equal(np.from_dlpack(adder(out, out), device="cpu"), 8 * a)
    out = adder(out, out, stream=fake.new_stream())
    capsule, address = out.__dlpack__(stream=theirs, max_version=max_version), out._allocation.address
    assert dlpack.capsule_address(capsule, b"dltensor_versioned" if max_version else b"dltensor")
    view = view_of("out", SimpleNamespace(__dlpack__=lambda capsule=capsule, **_: capsule))
    del out, capsule
    fake.queue_of(theirs).run_until()
    assert (view.device, view.type_name, view.address) == ((dlpack.CUDA, 0), "float32", address)
    assert_array_equal(view.as_numpy(FLOAT32), 8 * a)
    del view
    assert address not in fake.memory


def test_allocated_outputs_export_the_array_interface(fake, adder):
    a = random(40)
    x = Packed(fake, a)
    out = adder(x, x, stream=fake.new_stream())
    interface = out.__cuda_array_interface__
    fake.queue_of(interface["stream"]).run_until()
    assert_array_equal(np.asarray(SimpleNamespace(__array_interface__=interface)), a + a)


def test_bfloat16_and_empty_arrays_cross_both_protocols(fake):
    kernel = cn.build(add("bfloat16", lanes=8))
    a = random(64).astype(ml_dtypes.bfloat16)
    out = kernel(Interfaced(fake, a), a)
    assert view_of("out", out).type_name == "bfloat16"
    assert_array_equal(out.numpy(), a + a)
    fake.launches.clear()
    empty = kernel(Interfaced(fake, a[:0]), a[:0])
    assert (view_of("empty", empty).shape, empty.numpy().shape, fake.launches) == ((0,), (0,), [])


def test_awkward_device_views_are_copied_on_the_device(fake, adder):
    a = random(90)
    reversed_, unaligned = Interfaced(fake, a, select=slice(None, None, -3)), Interfaced(fake, a[:30], offset=1)
    out = Packed(fake, 0 * a, select=slice(1, 61, 2))
    adder(reversed_, unaligned, out)
    assert_array_equal(out.read(), a[::-3] + a[:30])
    assert not out.whole[::2].any()
    assert not fake.calls["cuMemcpyDtoHAsync"]


def test_a_view_that_is_not_16_byte_aligned_is_not_copied(fake, adder):
    a = random(200)
    x = Packed(fake, a, select=slice(1, None))
    assert_array_equal(adder(x, x).numpy(), 2 * a[1:])
    assert [name for name, *_ in fake.launches] == ["add_kernel"]


def test_an_input_that_overlaps_the_output_is_read_first(fake, adder):
    a = random(300)
    x, out = Interfaced(fake, a, select=slice(0, 296)), Interfaced(fake, a)
    out.array = x.whole[4:]
    adder(x, x, out)
    assert_array_equal(out.read(), 2 * a[:296])


def test_temporaries_are_allocated_and_freed_on_the_stream(fake):
    a = random(100)
    x, out = Packed(fake, a), Packed(fake, a)
    before = len(fake.memory)
    cn.build(reverse_doubled())(x, out, stream=(stream := fake.new_stream()))
    assert (len(fake.launches), fake.calls["cuMemFreeAsync"], len(fake.memory)) == (2, 1, before)
    assert_array_equal(out.read(stream), 2 * a[::-1])


def test_map_is_one_launch(fake, adder):
    arrays = [random(n) for n in (300, 0, 7, 128)]
    results = adder.map([Packed(fake, a) for a in arrays], arrays)
    assert fake.launches == [("add_kernel", (3, 1, 3, 32, 1, 1), LEGACY)]
    for a, result in zip(arrays, results, strict=True):
        assert_array_equal(result.numpy(), a + a)


def test_a_failed_check_is_raised(fake):
    kernel, a = cn.build(gather()), Packed(fake, random(5))
    assert_array_equal(kernel(a, np.array([-1, 2], np.int32)).numpy(), a.array[[-1, 2]])
    with pytest.raises(cn.ArgumentError, match="A"):
        kernel(a, np.array([1, 5], np.int32))


def test_a_kernel_that_asserts_only_launches_and_fails_on_the_gpu(fake, monkeypatch):
    library, kernel = StandIn("torch", fake), without_waiting(cn.build(gather()))
    monkeypatch.setitem(sys.modules, "torch", library.module)
    a, out = library.array(random(5)), library.array(random(2))
    good, bad = (library.array(np.array([1, last], np.int32)) for last in (-1, 5))
    kernel(a, good, out)
    assert_array_equal(library.numpy(out), random(5)[[1, -1]])
    fake.calls.clear()
    kernel(a, bad, out)
    assert not any("Synchronize" in name or "Memcpy" in name for name in fake.calls)
    assert "1 of 2 calls took the short path" in repr(kernel) and "__assertfail" in kernel.asm
    with pytest.raises(cn.BackendError, match="an index from a tensor is out of range"):
        fake.finish()


def test_large_shared_memory_is_asked_for(fake):
    a = random(2, 20000)
    assert_array_equal(cn.build(mirror_through_shared(20000))(a), a[:, ::-1])
    assert fake.calls["cuFuncSetAttribute"] == 1


def test_other_threads_launch_in_the_primary_context(fake, adder):
    arrays = [random(100, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(adder, arrays, arrays)), 2 * np.array(arrays))


def test_a_second_gpu_gets_code_of_its_own(fake, adder):
    a = random(10)
    first, second = Packed(fake, a), Interfaced(fake, a, ordinal=1)
    out = adder(second, second)
    assert (adder.arch, out.__dlpack_device__()) == ("sm_90", (dlpack.CUDA, 1))
    assert_array_equal(out.numpy(), a + a)
    with pytest.raises(cn.ArgumentError, match="B is on GPU 1, but an earlier argument is on GPU 0"):
        adder(first, second)
    with pytest.raises(cn.BackendError, match="built for another GPU"):
        cn.build(add(target="sm_80"))(a, a)


@pytest.mark.parametrize(
    "change", [{"mask": object()}, {"stream": 0}, {"data": (8, False)}, {"shape": None}, {"typestr": ">f4"}]
)
def test_a_bad_interface_is_refused_by_name(fake, adder, change):
    x = Interfaced(fake, random(4))
    with pytest.raises(cn.ArgumentError, match="B cannot be read"):
        adder(x, SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | change))


def test_every_return_code_is_checked(fake):
    kernel, a = cn.build(reverse_doubled()), random(10)
    kernel(a)
    fake.calls.clear()
    kernel(a)
    for name in sorted(set(fake.calls) - {"cuEventDestroy", "cuCtxPopCurrent"}):
        fake.failing = {name: fake_driver.INVALID_VALUE}
        with pytest.raises(cn.BackendError, match=f"{name} failed with CUDA_ERROR_INVALID_VALUE"):
            kernel(a)
        fake.failing = {}
        assert_array_equal(kernel(a), 2 * a[::-1])


def test_running_out_of_memory_is_a_memory_error(fake):
    n = cn.Var("n")
    C = cn.compute((n,), lambda i: cn.cast(i, "float32"), name="C")
    s = schedule_of([n, C])
    spread(s, C)
    with pytest.raises(MemoryError, match="GPU is out of memory"):
        cn.build(s)(1 << 28)


def test_debug_sync_names_the_kernel_that_failed(fake, adder, monkeypatch):
    monkeypatch.setenv("CINNPY_DEBUG_SYNC", "1")
    x = Packed(fake, random(8))
    fake.failing["cuStreamSynchronize"] = fake_driver.ILLEGAL_ADDRESS
    with pytest.raises(cn.BackendError, match=r"add_kernel, on grid \(1, 1, 1\).*ILLEGAL_ADDRESS"):
        adder(x, x)


def test_a_dropped_kernel_is_unloaded(fake, adder):
    a = random(4)
    adder(a, a)
    gc.collect()
    before = len(fake.modules)
    kernel = cn.build(add(lanes=2))
    kernel(a, a)
    assert len(fake.modules) == before + 1
    del kernel
    gc.collect()
    assert len(fake.modules) == before


def test_benchmark_reads_the_device_s_clock(fake, adder):
    assert adder.benchmark(random(4), random(4)) == pytest.approx(0.002)


def test_no_gpu_and_an_old_driver_are_explained(fake, adder, monkeypatch):
    driver.api.cache_clear()
    fake.failing["cuInit"] = fake_driver.NO_DEVICE
    assert cn.build(add()).arch == "sm_90"
    with pytest.raises(cn.BackendError, match=r"No NVIDIA GPU is visible.*emulate=True"):
        adder(random(4), random(4))
    fake.failing.clear()
    monkeypatch.setattr(fake, "version", 12040)
    with pytest.raises(cn.BackendError, match=r"supports CUDA 12\.4.*Upgrade"):
        adder(random(4), random(4))


def test_an_array_outlives_its_readers_on_every_stream(fake, adder):
    a, slow = random(20), fake.new_stream()
    shared, copy = adder(Packed(fake, a), a), np.zeros_like(a)
    # One call starts first and ends last, as in another thread, and the other is the one that is still reading.
    with queue_for([shared], fake.new_stream()) as first:
        address = first.view("shared", shared).address
        with queue_for([shared], slow) as second:
            second.view("shared", shared)
            fake.queue_of(slow).work.append(lambda: ctypes.memmove(copy.ctypes.data, address, a.nbytes))
    del shared, first, second
    assert address not in fake.memory
    assert_array_equal(copy, a + a)


def test_profile_times_each_kernel_by_events(fake, monkeypatch):
    from cinnpy.cost import limits

    for name, small in {"_GPU_BLOCKS": 1, "_GPU_THREADS": 2, "_GPU_STEPS": 16, "_MAX_BYTES": 64}.items():
        monkeypatch.setattr(limits, name, small)
    X = cn.placeholder((8,), name="X")
    T = cn.compute((8,), lambda i: X[i] + 1, name="T")
    Y = cn.compute((8,), lambda i: T[7 - i] * T[i] + 2, name="Y")
    x, y = random(8), np.zeros(8, np.float32)
    s = cn.Schedule(cn.lower("two", [X, Y], "cuda"))
    for block in (T, Y):
        s.bind(s.get_loops(block)[0], "threadIdx.x")
    profile = cn.build(s).profile(x, y)
    np.testing.assert_allclose(y, (x + 1) * (x[::-1] + 1) + 2, rtol=1e-6)
    launch = pytest.approx(0.002)  # what the fake's clock gives each
    assert [(x.name, x.seconds, x.flops, x.bytes) for x in profile.stages] == [
        ("T", launch, 8, 64),
        ("Y", launch, 16, 64),
    ]
    assert (2 * 2 * 10 * 16 / profile.peak_flops, 64 / profile.bandwidth) == (launch, launch)


def test_info_lists_the_gpus(fake, capsys):
    from cinnpy.cli import main

    main(["info"])
    assert "0: sm_90, 1 GiB; 1: sm_80, 1 GiB" in capsys.readouterr().out
