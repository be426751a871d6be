"""Tells whether weights have changed, without reading all of them.

In-place operators advance a tensor's version counter, but fused optimizers and writes through `.data` do not. So
optimizer steps are counted too, and a sample of elements is compared.
"""

from __future__ import annotations

import ctypes
import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from cinnpy.backends.runtime.arrays import Array
from cinnpy.ir.support.locks import critical_section
from cinnpy.pytorch.openmp import guest_runtime

_VERSION = operator.attrgetter("_version")
_Sample = ctypes.c_uint64 * 3  # as in fingerprint.ll
_watchers: Any = WeakIdKeyDictionary()  # the snapshots of each storage


class Snapshot:
    def __init__(
        self, weights: Sequence[torch.Tensor], most: int | None, on_free: Callable[[], object] = tuple
    ) -> None:
        """`most` limits each weight's sample. `on_free` is called if a weight's memory is freed while this lives."""
        _watch_optimizers()
        self._is_stale, self._versions = False, _versions(weights)
        freed = self._freed = list[object]()

        def note_free(storage: object) -> None:
            freed.append(storage)
            on_free()

        self._storages = [weakref.ref(x.untyped_storage(), note_free) for x in weights]
        by_size = defaultdict[int, list[Array]](list)
        for x in weights:
            _watchers.setdefault(x.untyped_storage(), weakref.WeakSet()).add(self)
            if x.numel():
                offsets = _diagonal(x.shape, x.stride(), most)
                by_size[x.element_size()].append(x.data_ptr() + offsets * x.element_size())
        self._samples = [_fingerprinter(np.concatenate(addresses), size) for size, addresses in by_size.items()]
        self._seen = [sample() for sample in self._samples]

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        """`weights` must be at the addresses of those that it was taken of."""
        if self._is_stale or self._freed:
            return False
        return _versions(weights) == self._versions and [sample() for sample in self._samples] == self._seen


def _versions(weights: Sequence[torch.Tensor]) -> list[object]:
    try:
        return list(map(_VERSION, weights))
    except RuntimeError:  # an inference tensor has no counter, so it never matches unless its sample is all of it
        return [
            x._version if not x.is_inference() else x.numel() <= max(x.shape, default=1) or object() for x in weights
        ]


def _fingerprinter(addresses: Array, size: int) -> Callable[[], int]:
    with critical_section():
        from cinnpy.backends.llvm.runtime.pool import native_function

    function, runtime = native_function("fingerprint"), ctypes.addressof(guest_runtime())

    def fingerprint() -> int:
        sample = _Sample(addresses.ctypes.data, 256**size - 1, 0)
        return function(ctypes.addressof(sample), len(addresses), runtime)

    return fingerprint


@cache
def _diagonal(shape: tuple[int, ...], strides: tuple[int, ...], most: int | None) -> Array:
    """The offsets of a sample that hits every index of every axis: for a matrix, each row and each column.

    Along the shorter axes it moves slowly, so that neighbours share their cache lines where they can.
    """
    steps = np.arange(min(max(shape, default=1), most or math.inf))
    return sum(
        (steps * extent // len(steps) * stride for extent, stride in zip(shape, strides, strict=True)), 0 * steps
    )


@cache
def _watch_optimizers() -> None:
    def stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():  # a compiled step advances the versions
            return
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            for snapshot in list(_watchers.get(weight.untyped_storage(), ())) if torch._C._has_storage(weight) else ():
                snapshot._is_stale = True

    register_optimizer_step_post_hook(stepped)
