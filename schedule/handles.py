"""The handles by which users refer to loops and blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cinnpy.ir.expr import Buffer, Var
from cinnpy.ir.nodes.intrinsic import Intrinsic


@dataclass(frozen=True, repr=False)
class Loop:
    var: Var

    @property
    def name(self) -> str:
        return self.var.name

    def __repr__(self) -> str:
        return f"Loop({self.name!r})"


@dataclass(frozen=True, repr=False)
class BlockHandle:
    name: str

    def __repr__(self) -> str:
        return f"Block({self.name!r})"


class HasBuffer(Protocol):
    """Stands for `Tensor`, which belongs to a higher layer and so cannot be imported here."""

    buffer: Buffer


BlockLike = BlockHandle | str | HasBuffer


@runtime_checkable
class Declared(Protocol):
    """A `cn.Instruction`, which belongs to a higher layer."""

    _intrinsic: Intrinsic


InstructionLike = Declared | str
