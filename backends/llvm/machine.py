"""A target processor, and the compilation of LLVM IR to machine code for it."""

from __future__ import annotations

import ctypes
import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from cinnpy.backends.llvm.processors import EXTENSIONS, HWCAPS, OPTIONAL_FEATURES, PROCESSORS, TILE_PERMIT
from cinnpy.ir.errors import BackendError
from cinnpy.ir.nodes.intrinsic import TILES
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.support.locks import critical_section, hold_across_fork
from cinnpy.ir.target import Target

# llvmlite holds this re-entrant lock during each call, including those of other users such as Numba. All our calls are
# in critical sections, because an asynchronous exception could leave the lock held or free an object twice.
LLVM_LOCK = llvm.ffi.lib._lock
hold_across_fork(LLVM_LOCK)
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


@dataclass(frozen=True)
class Machine:
    """`features` is in LLVM's form, such as "+avx2,-avx512f". Methods take IR as text or as an llvmlite module."""

    triple: str
    cpu: str
    features: str
    extensions: tuple[str, ...] = ()  # features that it has, but that only `including` lets code use

    @staticmethod
    def of(target: Target) -> Machine:
        return Machine.host() if target.arch is None else _named(target.arch)

    @staticmethod
    @cache
    @critical_section()
    def host() -> Machine:
        triple = llvm.get_process_triple().replace("arm64", "aarch64")
        if triple.partition("-")[0] not in OPTIONAL_FEATURES:
            raise BackendError(f"The CPU target needs an x86-64 or AArch64 host, not {triple}.")
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # the system does not report features, so LLVM infers them from the CPU name
            features = ""
        return Machine(triple, llvm.get_host_cpu_name(), features, _arm_extensions(triple))

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    def lacks(self, features: Iterable[str]) -> list[str]:
        always = () if self.is_x86 else ("neon",)
        has = {*self._enabled, *self.extensions, *always}
        return [x for x in features if x not in has or (x == TILES and self is Machine.host() and not _permit_tiles())]

    def including(self, features: Iterable[str]) -> Machine:
        flags = [f"+{feature}" for feature in features if feature not in self._enabled]
        return replace(self, features=",".join(filter(None, [self.features, *flags]))) if flags else self

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bits(self) -> int:
        return 512 if self.has("avx512f") else 256 if self.has("avx") else 128

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    def shuffle_lanes(self, itemsize: int) -> int:
        """The most elements that one instruction can permute freely."""
        feature = {1: "avx512vbmi", 2: "avx512bw"}.get(itemsize, "avx2")
        return (self.vector_bits if self.has(feature) else 128) // (8 * itemsize)

    @property
    def runs_on_host(self) -> bool:
        host = Machine.host()
        return self is host or (self.triple == host.triple and not host.lacks(self._enabled))

    @property
    def cache_key(self) -> list[str]:
        """Everything besides the IR that determines the machine code."""
        return [self.triple, self.cpu, self.features, llvmlite.__version__, str(llvm.llvm_version_info)]

    @critical_section()
    def optimize(self, source: object) -> str:
        with self._parsed(source, optimize=True) as module:
            return str(module)

    @critical_section()
    def object_code(self, source: object, optimize: bool = True, quick: bool = False) -> bytes:
        """A position-independent object, for `loader.load` or a linker. `quick` compiles faster, to slower code."""
        with self._parsed(source, optimize) as module:
            return bytes(_target_machine(self, quick).emit_object(module))

    @critical_section()
    def assembly(self, source: object, optimize: bool = True, verbose: bool = False) -> str:
        """With `verbose`, comments mark the loops and the spills."""
        with self._parsed(source, optimize) as module:
            return str(_target_machine(self, verbose=verbose).emit_assembly(module))

    @contextmanager
    def _parsed(self, source: object, optimize: bool) -> Iterator[Any]:
        # A context keeps every type and constant that it has seen, so each module gets its own.
        with closing(llvm.create_context()) as context, closing(llvm.parse_assembly(str(source), context)) as module:
            module.triple = self.triple
            with closing(_target_machine(self).target_data) as layout:
                module.data_layout = str(layout)
            module.verify()
            if optimize:
                self._run_passes(module)
            yield module

    def _run_passes(self, module: Any) -> None:
        with closing(llvm.create_pipeline_tuning_options(speed_level=2)) as options:
            # No auto-vectorization: only the schedule decides what is vectorized.
            options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
            # A builder cannot be used twice: a run leaves it with callbacks into that run's stack.
            with closing(llvm.create_pass_builder(_target_machine(self), options)) as builder:
                passes = builder.getModulePassManager()
                try:
                    passes.run(module, builder)
                finally:
                    # `close` finds an empty `_dispose` in another base class first, and would leak the whole pipeline.
                    llvm.newpassmanagers.NewPassManager._dispose(passes)
                    passes.detach()


@cache
def _target_machine(machine: Machine, quick: bool = False, verbose: bool = False) -> Any:
    target = llvm.Target.from_triple(machine.triple)
    made = target.create_target_machine(machine.cpu, machine.features, 0 if quick else 2, "pic", "small")
    made.set_asm_verbosity(verbose)
    return made


@cache
def _named(name: str) -> Machine:
    host = Machine.host()
    if name not in PROCESSORS:
        if name == host.cpu:
            return host
        nearest = difflib.get_close_matches(name, PROCESSORS, 1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise BackendError(f'{name!r} is not a known CPU.{hint} Use "cpu" for the host, or: {", ".join(PROCESSORS)}.')
    architecture, features = PROCESSORS[name]
    triple = host.triple if host.triple.startswith(architecture) else f"{architecture}-unknown-linux-gnu"
    flags = [f"-{feature}" for feature in OPTIONAL_FEATURES[architecture]] + [f"+{feature}" for feature in features]
    return Machine(triple, "generic" if name == "aarch64" else name, ",".join(flags), tuple(EXTENSIONS.get(name, ())))


@cache
def _permit_tiles() -> bool:
    is_refused = sys.platform != "linux" or ctypes.CDLL(None).syscall(*map(ctypes.c_long, TILE_PERMIT))
    if is_refused:
        warnings.warn("This processor has AMX, but the system does not let this process use it.", stacklevel=1)
    return not is_refused


def _arm_extensions(triple: str) -> tuple[str, ...]:
    if not triple.startswith("aarch64") or sys.platform != "linux":
        return ()
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return tuple(name for name, (entry, bit) in HWCAPS.items() if getauxval(entry) >> bit & 1)
