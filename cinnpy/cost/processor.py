"""The processor as the cost model sees it."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.ir.support.locks import critical_section
from cinnpy.ir.target import Target

TYPICAL_CACHES = (32 << 10, 512 << 10, 16 << 20)
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


@dataclass(frozen=True)
class Processor:
    vector_bytes: int
    registers: int
    threads: int
    caches: tuple[int, int, int]  # the bytes of data in the first, second and last level
    byte_shuffle: int  # the most bytes that one instruction can permute freely

    @staticmethod
    def of(target: Target) -> Processor:
        with critical_section():
            from cinnpy.backends.llvm.machine import Machine

        machine = Machine.of(target)
        caches = host_caches() if machine is Machine.host() else TYPICAL_CACHES
        threads = scheduled_threads()
        return Processor(machine.vector_bits // 8, machine.vector_registers, threads, caches, machine.shuffle_lanes(1))

    def lanes(self, element_bytes: int) -> int:
        return self.vector_bytes // element_bytes

    @property
    def panel_vectors(self) -> int:
        """The most vectors across a stored panel that leave registers for a tile of six rows."""
        return self.registers // 8


def scheduled_threads() -> int:
    """A kernel may be run with more threads than there were when it was scheduled."""
    return max(get_num_threads(), 2)


def features_of(target: Target) -> list[str]:
    """The name of the processor or the GPU, and then whatever else decides the instructions that it has."""
    if target.is_gpu:
        with critical_section():
            from cinnpy.backends.cuda.runtime import driver

        return [target.arch or driver.arch_of(driver.current_ordinal())]
    with critical_section():
        from cinnpy.backends.llvm.machine import Machine

    machine = Machine.of(target)
    return [machine.cpu, *machine.cache_key, *machine.extensions]


@cache
def host_caches() -> tuple[int, int, int]:
    try:
        levels = [level for level in _CACHES.glob("index*") if (level / "type").read_text().strip() != "Instruction"]
        first, second, *others = sorted(int((x / "size").read_text().strip().removesuffix("K")) << 10 for x in levels)
    except (OSError, ValueError):
        logging.getLogger("cinnpy.auto").info("The system does not report its cache sizes, so typical ones are used.")
        return TYPICAL_CACHES
    return first, second, max([second, *others])
