"""One kernel of a module, as users inspect it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from cinnpy.ir.expr import Buffer, Const, Expr, index
from cinnpy.ir.nodes.signature import Argument
from cinnpy.ir.nodes.stmt import Body
from cinnpy.ir.support.display import code_html


@dataclass(frozen=True)
class TempBuffer:
    """A function's scratch buffer. `tensors` names the tensors that are stored in it, one after another."""

    name: str
    shape: tuple[int | Expr, ...]
    dtype: str
    memory: str
    tensors: tuple[str, ...]

    @staticmethod
    def holding(buffers: list[Buffer]) -> TempBuffer:
        first = buffers[0]
        shape, dtype = first.shape, first.dtype.name
        if any(buffer.size is not first.size or buffer.dtype is not first.dtype for buffer in buffers):
            size = first.size * first.dtype.itemsize
            for buffer in buffers:
                size = index.maximum(size, buffer.size * buffer.dtype.itemsize)
            shape, dtype = (size,), "uint8"
        extents = tuple(extent.value if isinstance(extent, Const) else extent for extent in shape)
        return TempBuffer(first.name, extents, dtype, first.memory, tuple(buffer.name for buffer in buffers))


@dataclass(frozen=True, eq=False, repr=False)
class LoweredFunc:
    """One kernel. `args` holds its scalars, then its buffers, each with a `name` and an `io`."""

    name: str
    args: list[Argument]
    temp_buffers: list[TempBuffer]
    body: Body
    _text: Callable[[], str] = field(kw_only=True)

    def __repr__(self) -> str:
        return self._text()

    def _repr_html_(self) -> str:
        return code_html(self)
