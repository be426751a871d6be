"""A lowered module: loop nests around blocks, and how their buffers are stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from cinnpy.ir.expr import Buffer, Expr, Memory, Var
from cinnpy.ir.nodes.intrinsic import Tensorized
from cinnpy.ir.nodes.lowered import LoweredFunc
from cinnpy.ir.nodes.signature import Signature
from cinnpy.ir.nodes.stmt import Body
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.support.display import code_html
from cinnpy.ir.support.hooks import Hook
from cinnpy.ir.target import Target

functions_of: Hook[[Module], list[LoweredFunc]] = Hook()  # defined in ir/printing/functions.py


@dataclass(frozen=True)
class Layout:
    """The element at `axes` is stored at `indices`."""

    axes: tuple[Var, ...]
    indices: tuple[Expr, ...]


@dataclass(frozen=True)
class Storage:
    """How a buffer is stored. None of them changes a value."""

    memory: Memory | None = None  # None leaves it to the compiler
    layout: Layout | None = None
    alignments: tuple[tuple[int, int, int], ...] = ()  # (axis, factor, offset): that axis's stride % factor == offset
    double: bool = False
    window: Var | None = None  # the loop in which a sliding window's buffer is allocated
    # Its elements are read in later iterations than they are written, so loops around it are checked by dependences.
    carried: bool = False
    stages: int = 0  # of a pipeline of asynchronous copies
    swizzled: bool = False
    mutable: bool = False  # after the block that fills it, any number of scatters update it, in turns with its readers

    @property
    def is_filled_early(self) -> bool:
        return self.double or self.stages > 0


@dataclass(frozen=True)
class PrefetchHint:
    """At the top of `loop`, fetch what the block named `block` reads of `buffer` `distance` iterations later.

    With a `spread`, the fetches are dealt out over the iterations of that many of the block's loops inside `loop`.
    """

    block: str
    buffer: Buffer
    loop: Var
    distance: int
    spread: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """The lowered form of a tensor group. `functions` lists its kernels, and printing it shows their IR.

    Running every loop serially, whatever its kind, computes the program. A temporary is private to one iteration of
    the innermost loop that encloses all the blocks that use it, unless it is `carried`.
    """

    signature: Signature
    target: Target
    body: Body
    storage: Mapping[Buffer, Storage] = field(default_factory=dict)
    # (first, second): the second buffer is not written until the first is finished.
    orderings: tuple[tuple[Buffer, Buffer], ...] = ()
    # (old, new): the two are separate tensors here, and the last pass stores the new one over the old one. Where the
    # old one is a placeholder, the array passed for the in-place output holds its values.
    shares: tuple[tuple[Buffer, Buffer], ...] = ()
    prefetches: tuple[PrefetchHint, ...] = ()
    tensorized: tuple[Tensorized, ...] = ()

    @property
    def name(self) -> str:
        return self.signature.name

    @cached_property
    def functions(self) -> list[LoweredFunc]:
        return functions_of(self)

    @property
    def features(self) -> tuple[str, ...]:
        """The processor features that its instructions need."""
        return tuple(dict.fromkeys(x for each in self.tensorized for x in each.intrinsic.features))

    def storage_of(self, buffer: Buffer) -> Storage:
        return self.storage.get(buffer, _UNSPECIFIED)

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.functions))

    def __copy__(self) -> Module:
        return self

    def __deepcopy__(self, memo: object) -> Module:
        return self

    def _repr_html_(self) -> str:
        return code_html(self)


_UNSPECIFIED = Storage()
