"""Calls a kernel's core, the code from `emit_core`: natively if no argument needs a copy, and else via Python."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from cinnpy.backends.kernel import Kernel, bind_items, flatten_items, naming_item
from cinnpy.backends.llvm.entry.code import CallPlan
from cinnpy.backends.llvm.entry.loading import get_entry, items_address
from cinnpy.backends.llvm.entry.tables import FormTable, Place
from cinnpy.backends.llvm.runtime import loader, pool
from cinnpy.backends.runtime.arrays import Array, tidied
from cinnpy.backends.runtime.binding import Binding, bind, is_required
from cinnpy.backends.runtime.staging import Aliases, Staged, stage, stage_all
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.nodes.program import Failure
from cinnpy.ir.nodes.signature import Signature
from cinnpy.ir.nodes.stmt import ExternFunction

# Duplicated from codegen/core.py, so that a build from the cache does not have to import the code generator.
MAIN_SYMBOL, CHECK_SYMBOL = "cinnpy_main", "cinnpy_check"


@dataclass(frozen=True)
class Compiled:
    """A core's object code, and what its callers need to know of the program that it came from."""

    object_code: bytes
    failures: tuple[Failure, ...]
    may_alias: Aliases
    externs: tuple[ExternFunction, ...]


class Caller:
    """Owns a loaded core. It holds no reference to the kernel, so dropping the kernel frees the code at once."""

    def __init__(self, signature: Signature, compiled: Compiled) -> None:
        self._signature = signature
        self._compiled = compiled
        self._entry = get_entry()
        self._entry.register_torch()
        self._library = loader.load(compiled.object_code)
        externs = [ctypes.cast(extern.pointer, ctypes.c_void_p).value or 0 for extern in compiled.externs]
        host = ctypes.addressof(self._entry.host)
        forms = (signature.params, [param for param in signature.params if is_required(param)])
        self._tables = {len(form): FormTable(signature, form, compiled.may_alias, externs, host) for form in forms}
        self._plan = CallPlan(
            *[ctypes.addressof(self._tables[len(form)].form) for form in forms],
            core=self._library.address(MAIN_SYMBOL),
            check=self._library.address(CHECK_SYMBOL),
            runtime=pool.runtime_address(),
            fallback=id(self),
        )
        self._check = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self._plan.check)
        self._core = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(self._plan.core)

    def attach(self, kernel: Kernel) -> None:
        """Routes calls of `kernel` to the native entry. `kernel` must keep this object alive."""
        self._entry.attach(kernel, self._plan)

    @property
    def core_address(self) -> int:
        return int(self._plan.core)

    @property
    def may_alias(self) -> Aliases:
        return self._compiled.may_alias

    def use_runtime(self, address: int) -> None:
        self._plan.runtime = address

    def __call__(self, kernel: Kernel, status: int) -> Callable[..., Any]:
        """`CallPlan.fallback`: returns the function that finishes a call which the native entry could not."""
        return partial(self._fail, status) if status else partial(self._retry, kernel)

    def _retry(self, kernel: Kernel, /, *args: object, **keywords: object) -> Any:
        tidy = self._tidied(args)
        return self.call(*args, **keywords) if tidy is None else kernel(*tidy, **keywords)

    def _tidied(self, args: Sequence[object]) -> list[object] | None:
        """The arguments, with each input in a form that the native entry is likelier to accept.

        None if none changed.
        """
        tidy = list(args)
        if len(args) in self._tables:
            for position, buffer in self._tables[len(args)].inputs:
                tidy[position] = tidied(args[position], needs_dense=buffer.strides is None)
        return tidy if any(map(operator.is_not, tidy, args)) else None

    def call(self, /, *args: object, **keywords: object) -> Any:
        if keywords:
            raise ArgumentError(f"{self._signature.name} takes its arguments by position, not as {min(keywords)}=.")
        self._entry.register_torch()
        binding = self._checked(bind(self._signature, args))
        staged, frame = (
            stage(binding, self._compiled.may_alias, may_compile=True),
            self._tables[len(args)].template.copy(),
        )
        _fill(frame, staged)
        if status := self._core(frame.ctypes.data, self._plan.runtime):
            raise self._error(status, binding)
        return staged.finish()

    def _fail(self, status: int, *args: object) -> NoReturn:
        raise self._error(status, bind(self._signature, args))

    def _checked(self, binding: Binding) -> Binding:
        """Checks the requirements that the passes added, before anything is allocated for the call."""
        if status := self._check(binding.pack_scalars()):
            raise self._error(status, binding)
        return binding

    def _error(self, status: int, binding: Binding) -> Exception:
        if status < 0:
            return binding.failure(f"{self._signature.name} could not allocate its temporary buffers.", MemoryError)
        failure = self._compiled.failures[status - 1]
        return binding.failure(failure.message, failure.error)

    def map(self, args: Sequence[object]) -> list[Any]:
        flat, width = tuple(flatten_items(self._signature, args)), len(args)
        table, count = self._tables[width], len(flat) // width
        plan, form = ctypes.addressof(self._plan), ctypes.addressof(table.form)
        frames, results = np.empty((count, table.template.size), np.int64), list[Any]([None] * count)
        statuses, address = frames[:, table.status], frames.ctypes.data

        def bind_item(item: int) -> Binding:
            return bind(self._signature, flat[item * width : (item + 1) * width])

        self._entry.register_torch()
        staged = None
        if table.form.count == width:
            self._entry.prepare_all(plan, form, items_address(flat), address, results)
            if len(unbound := statuses.nonzero()[0]):
                flat = self._tidy_items(flat, width, unbound.tolist())
                self._entry.prepare_all(plan, form, items_address(flat), address, results)
            staged = self._stage_unbound(table, frames, bind_item)
        if staged is None:
            staged = self._stage_together(args)
        for item, call in staged.items():
            frames[item] = table.template
            _fill(frames[item], call)
        if count:
            self._entry.run_all(plan, form, address, count)
        for item in statuses.nonzero()[0].tolist():
            with naming_item(item):
                raise self._error(int(statuses[item]), bind_item(item))
        for item, call in staged.items():
            results[item] = call.finish()
        return results

    def _tidy_items(self, flat: tuple[object, ...], width: int, items: list[int]) -> tuple[object, ...]:
        tidy = list(flat)
        for item in items:
            own = slice(item * width, (item + 1) * width)
            tidy[own] = self._tidied(flat[own]) or flat[own]
        return tuple(tidy)

    def _stage_unbound(
        self, table: FormTable, frames: Array, bind_item: Callable[[int], Binding]
    ) -> dict[int, Staged] | None:
        """Stages the items that the entry left unbound. None if an output may overlap another item's arrays."""
        bindings = {}
        for item in frames[:, table.status].nonzero()[0].tolist():
            with naming_item(item):
                bindings[item] = self._checked(bind_item(item))
            for buffer, view in bindings[item].views.items():
                frames[item, table.places[buffer] + Place.LOW], frames[item, table.places[buffer] + Place.HIGH] = (
                    view.span
                )
        written = [table.places[buffer] for buffer in table.passed if buffer in self._signature.outputs]
        if written and _items_overlap(frames, written, [table.places[buffer] for buffer in table.passed]):
            return None
        return {item: stage(binding, self._compiled.may_alias, may_compile=True) for item, binding in bindings.items()}

    def _stage_together(self, args: Sequence[object]) -> dict[int, Staged]:
        bindings = bind_items(self._signature, args)
        for item, binding in enumerate(bindings):
            with naming_item(item):
                self._checked(binding)
        return dict(enumerate(stage_all(bindings, self._compiled.may_alias, may_compile=True)))


def _fill(frame: Array, staged: Staged) -> None:
    slots = [*np.frombuffer(staged.binding.pack_scalars(), np.int64), *[x.ctypes.data for x in staged.arrays.values()]]
    frame[: len(slots)] = slots


def _items_overlap(frames: Array, written: list[int], passed: list[int]) -> bool:
    """Whether an output's address range overlaps that of another output, or of any array of another item."""

    def spans(places: list[int]) -> tuple[Array, Array, Array]:
        low, high = (frames[:, [place + end for place in places]].ravel() for end in (Place.LOW, Place.HIGH))
        (nonempty,) = (low < high).nonzero()
        return low[nonempty], high[nonempty], nonempty // len(places)

    starts, ends, owners = spans(written)
    order = starts.argsort()
    starts, ends, owners = starts[order], ends[order], owners[order]
    if (ends[:-1] > starts[1:]).any():
        return True
    inputs = [place for place in passed if place not in written]
    if not inputs or not starts.size:
        return False
    low, high, items = spans(inputs)
    first, stop = ends.searchsorted(low, "right"), starts.searchsorted(high, "left")
    overlaps = first < stop
    return bool(((stop - first > 1) | (owners[first * overlaps] != items))[overlaps].any())
