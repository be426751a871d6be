"""The model of the processor that the auto-scheduler's CPU rules use."""

from __future__ import annotations

from dataclasses import dataclass

from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.ir.support.locks import critical_section
from cinnpy.ir.target import Target

# A tile's budget in each cache level, in bytes: about half the cache size of current processors.
LEVEL_1, LEVEL_2 = 16 << 10, 256 << 10


@dataclass(frozen=True)
class Processor:
    vector_bytes: int
    registers: int
    threads: int

    @staticmethod
    def of(target: Target) -> Processor:
        with critical_section():
            from cinnpy.backends.llvm.machine import Machine

        machine = Machine.of(target)
        return Processor(machine.vector_bits // 8, machine.vector_registers, get_num_threads())

    def lanes(self, element_bytes: int) -> int:
        return self.vector_bytes // element_bytes
