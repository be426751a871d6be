"""Runs cinnpy's kernels on PyTorch's OpenMP threads, so that two thread pools never compete for the cores."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import torch

from cinnpy.backends.kernel import Kernel
from cinnpy.backends.runtime.thread_count import MAX_THREADS
from cinnpy.ir.support.locks import critical_section

if TYPE_CHECKING:  # a model on a GPU needs no LLVM
    from cinnpy.backends.llvm.kernel import CpuKernel
    from cinnpy.backends.llvm.runtime.pool import GuestRuntime


@cache
def guest_runtime() -> GuestRuntime:
    with critical_section():
        from cinnpy.backends.llvm.runtime.pool import GuestRuntime

    # A lookup through PyTorch's own library finds the OpenMP that it is linked with, whatever others are loaded.
    return GuestRuntime.of(ctypes.CDLL(torch._C.__file__))


def on_pytorchs_threads(kernel: Kernel) -> Kernel:
    if not kernel.module.target.is_gpu:
        cast("CpuKernel", kernel)._use_runtime(guest_runtime())
    return kernel


def following_thread_count(graph: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    runtime = guest_runtime() if guest_runtime.cache_info().currsize else None  # None until a CPU kernel is built

    def run(args: list[Any]) -> Any:
        if runtime is not None:
            runtime.threads = min(torch.get_num_threads(), MAX_THREADS)
        return graph(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
