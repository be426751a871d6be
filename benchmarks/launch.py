"""The host's time for one call of a CUDA kernel, over a driver that does nothing. It needs a C++ compiler and no GPU.

A real driver adds its own time for each launch.
"""

import ctypes
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path

import gpu_kernels
import numpy as np

import cinnpy as cn
from cinnpy.backends.cuda.emulator import find_compiler
from cinnpy.backends.cuda.runtime.gpu_queue import queue_for
from cinnpy.ir.expr.dtypes import FLOAT32

_DRIVER = """
#include <cstring>
static int nothing() { return 0; }
static int zero(int* out) { return *out = 0; }
static int handle(long* out) { return *out = 1 << 30, 0; }
static int version(int* out) { return *out = 13000, 0; }
static int capability(int* out, int attribute) { return *out = attribute == 75 ? 9 : 0, 0; }
static int not_capturing(void*, int* out) { return *out = 0; }
static int allocate(long* out, long size) { static long end = 1 << 30; return *out = end, end += (size | 255) + 1, 0; }
extern "C" int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  *function = (void*)nothing;
#define IS(text, own) if (!strcmp(name, text)) *function = (void*)own;
  IS("cuDriverGetVersion", version) IS("cuDeviceGetAttribute", capability) IS("cuStreamIsCapturing", not_capturing)
  IS("cuDeviceGet", zero) IS("cuCtxGetDevice", zero) IS("cuMemAllocFromPoolAsync", allocate)
  IS("cuDevicePrimaryCtxRetain", handle) IS("cuCtxGetCurrent", handle) IS("cuDeviceTotalMem", handle)
  return 0;
}
"""


def install_driver(folder):
    path = Path(folder) / "libcuda.so.1"
    flags = ["-x", "c++", "-", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path]
    subprocess.run([*find_compiler(), *flags], input=_DRIVER.encode(), check=True)
    return ctypes.CDLL(str(path))


def main():
    with tempfile.TemporaryDirectory() as folder:
        install_driver(folder)
    with queue_for([], None) as queue:
        a, b, out = (queue.new_array((4096,), FLOAT32).owner for _ in range(3))
    kernel = cn.build(gpu_kernels.chain())
    calls = {
        "three DeviceArrays": partial(kernel, a, b, out),
        "the same, on a named stream": partial(kernel, a, b, out, stream=64),
        "the output allocated": partial(kernel, a, b),
        "a map of one problem, which is planned each time": partial(kernel.map, [a], b, [out]),
    }
    for name, call in calls.items():
        call()
        print(f"{np.median(timeit.repeat(call, number=1000, repeat=7)) * 1e3:7.1f} µs  {name}")


if __name__ == "__main__":
    main()
