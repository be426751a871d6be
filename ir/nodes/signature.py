"""How a module is called: its arguments, how sizes are inferred from their shapes, and its preconditions."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Literal

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.expr import Buffer, Const, Expr, Var
from cinnpy.ir.expr.dtypes import FLOAT64
from cinnpy.ir.expr.operators import apply, cast
from cinnpy.ir.support.caching import cached_property


@dataclass(frozen=True)
class Argument:
    """A scalar or a buffer that a function is given. An output that is `in_place` is read too, so must be passed."""

    value: Var | Buffer
    io: Literal["input", "output"] = "input"
    in_place: bool = False

    @property
    def name(self) -> str:
        return self.value.name

    def __repr__(self) -> str:
        return f"Argument({self.name!r}, {self.io!r})"


@dataclass(frozen=True)
class SizeRule:
    """Axis `axis` of the array given for `buffer` has `scale * var + offset` elements, which determines `var`.

    `offset` uses only listed scalars and the sizes of earlier rules.
    """

    var: Var
    buffer: Buffer
    axis: int
    scale: int
    offset: Expr


@dataclass(frozen=True)
class Requirement:
    """`condition`, on sizes and scalar arguments, must hold before anything is written."""

    condition: Expr
    message: str
    error: type[Exception] = ArgumentError


@dataclass(frozen=True, eq=False)
class Signature:
    name: str
    params: tuple[Argument, ...]  # in calling order
    size_rules: tuple[SizeRule, ...]
    requirements: tuple[Requirement, ...]
    sizes: frozenset[Var]  # the scalars that appear in shapes, whether arguments or inferred: none is negative

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(param.value for param in self.params if isinstance(param.value, Buffer))

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(param.value for param in self.params if isinstance(param.value, Buffer) and param.io == "output")

    @cached_property
    def scalars(self) -> tuple[Var, ...]:
        """Every scalar that the code may use: scalar arguments, sizes inferred from shapes, then strides."""
        listed = [param.value for param in self.params if isinstance(param.value, Var)]
        strides = [stride for buffer in self.buffers for stride in buffer.strides or ()]
        return (*listed, *[rule.var for rule in self.size_rules], *strides)

    def entry_ranges(self) -> Ranges:
        """The ranges outside all loops. A module's steps and passes share one object, and so its cached proofs."""
        return _entry_ranges(self, threading.get_ident())


@lru_cache(maxsize=4)
def _entry_ranges(signature: Signature, thread: int) -> Ranges:
    return Ranges(signature.sizes)


def float_product(factors: Iterable[Expr]) -> Expr:
    """A product of sizes in float64, for a requirement that it will not overflow as an integer."""
    wide = [cast(factor, FLOAT64) for factor in factors]
    return reduce(partial(apply, "multiply"), wide) if wide else Const(1.0, FLOAT64)
