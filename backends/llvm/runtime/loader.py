"""Loads object code into this process."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm

from cinnpy.backends.llvm.machine import LLVM_LOCK
from cinnpy.ir.errors import BackendError
from cinnpy.ir.support.locks import critical_section

_NAME = "kernel"

# The LLVM objects of each library. The next `load` after a library is dropped frees them. A finalizer would not do: it
# could run at any point in any thread, and would swallow a KeyboardInterrupt.
_resources: dict[weakref.ref[LoadedLibrary], list[Any]] = {}
_dropped: list[weakref.ref[LoadedLibrary]] = []


class LoadedLibrary:
    """Loaded code, which stays in memory at least as long as this object lives.

    Each library has its own JIT, because a shared JIT leaks some memory for every library that it has loaded.
    """

    def __init__(self, object_code: bytes, imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for symbol, address in imports.items():
            builder.import_symbol(symbol, address)
        # JITLink keeps the sections together, which the small code model needs.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._resources = _resources[weakref.ref(self, _dropped.append)] = [self._jit]
        self._resources.append(builder.link(self._jit, _NAME))

    @critical_section()
    def address(self, symbol: str) -> int:
        try:
            tracker = self._jit.lookup(_NAME, symbol)
        except RuntimeError as error:
            raise BackendError(f"Compiled code could not be loaded: {error}") from None
        self._resources.append(tracker)
        return int(tracker[symbol])


@critical_section()
def load(object_code: bytes, imports: Mapping[str, int] | None = None) -> LoadedLibrary:
    """Undefined symbols are resolved from `imports`, or else from the process."""
    with LLVM_LOCK:
        while _dropped:
            for resource in reversed(_resources.pop(_dropped.pop())):
                resource.close()
    try:
        return LoadedLibrary(object_code, imports or {})
    except RuntimeError as error:
        raise BackendError(f"Compiled code could not be loaded: {error}") from None
