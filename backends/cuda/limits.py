"""The hardware's launch limits, from the technical specifications in NVIDIA's programming guide."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from cinnpy.ir.nodes.stmt import THREAD_AXES

DEFAULT_ARCH = "sm_90"
MAX_THREADS_PER_BLOCK = 1024
MAX_STATIC_SHARED = 48 << 10
MAX_LOCAL = 512 << 10
EXTENTS = {
    "blockIdx.x": (1 << 31) - 1,
    "blockIdx.y": 65535,
    "blockIdx.z": 65535,
    "threadIdx.x": 1024,
    "threadIdx.y": 1024,
    "threadIdx.z": 64,
}
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_MIN_SHARED_KIB = 99  # sm_86, sm_89 and sm_120; also assumed for any unlisted architecture


def _generation(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def max_shared(arch: str) -> int:
    return _SHARED_KIB.get(_generation(arch), _MIN_SHARED_KIB) << 10


def lacks(arch: str, features: Iterable[str]) -> list[str]:
    """The architectures among `features` whose instructions `arch` cannot run. One such as sm_90a has no successor."""
    return [x for x in features if (x != arch if x[-1].isalpha() else _generation(x) > _generation(arch))]


def excess(name: str, extents: Mapping[str, int], shared: int, local: int, arch: str) -> str | None:
    """An error message with advice if the kernel `name` exceeds a limit, or else None."""
    for axis, extent in extents.items():
        if extent > EXTENTS[axis]:
            other = "another axis" if axis == "blockIdx.x" else "blockIdx.x"
            return (
                f"{name} binds {extent} iterations to {axis}, and the limit is {EXTENTS[axis]}. "
                f"Split that loop, and bind its larger part to {other} or leave it serial."
            )
    threads = math.prod(extents.get(axis, 1) for axis in THREAD_AXES)
    if threads > MAX_THREADS_PER_BLOCK:
        return (
            f"{name} has {threads} threads in a block, and the limit is {MAX_THREADS_PER_BLOCK}. "
            "Bind shorter loops to threadIdx."
        )
    if shared > max_shared(arch):
        return (
            f"{name} needs {shared} bytes of shared memory in a block, and the limit on {arch} is {max_shared(arch)}. "
            "Use smaller tiles, or compute_at the shared stages at an inner loop."
        )
    if local > MAX_LOCAL:
        return (
            f"{name} needs {local} bytes of local memory in a thread, and the limit is {MAX_LOCAL}. "
            "compute_at the local stages at an inner loop, or keep them in global memory."
        )
    return None
