"""How much work a module does at given sizes, worked out from its IR."""

from __future__ import annotations

import math
import numbers
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cinnpy.ir.block import Block
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.evaluate import evaluate
from cinnpy.ir.expr import Buffer, Expr, Op, Var
from cinnpy.ir.module import Module
from cinnpy.ir.operators import OPERATORS, constant
from cinnpy.ir.stmt import For
from cinnpy.ir.walk import load_rewriter, plain, postorder

_SAMPLES = 96
_RAGGED_EXTENT = 32  # stands for an extent that depends on data


def named_sizes(module: Module, sizes: Mapping[str, object], caller: str) -> dict[Var, int]:
    known = [var for var in module.signature.scalars if var.dtype.is_integer]
    found: dict[Var, int] = {}
    for name, size in sizes.items():
        if name not in [var.name for var in known]:
            names = ", ".join(sorted(var.name for var in module.signature.sizes)) or "none"
            raise ArgumentError(f"{caller}: {module.name} has no size called {name}. It has {names}.")
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 0:
            raise ArgumentError(f"{caller}: {name} must be a whole number of at least 0, not {size!r}.")
        found |= {var: int(size) for var in known if var.name == name}
    return found


class Estimates:
    def __init__(self, scalars: Mapping[Var, Any]) -> None:
        self.scalars: dict[Var, Any] = defaultdict(int, scalars)
        self._without_data = load_rewriter(lambda load: constant(0, load.dtype))
        self._plain: dict[Expr, Expr] = {}

    def value(self, expr: Expr, point: Mapping[Var, Any] | None = None) -> Any:
        """With 0 for whatever is loaded."""
        if expr not in self._plain:
            self._plain[expr] = plain(self._without_data(expr))
        return evaluate(self._plain[expr], self.scalars if point is None else point)

    def extent(self, expr: Expr, point: Mapping[Var, Any] | None = None) -> int:
        return _RAGGED_EXTENT if expr.has_load else max(int(self.value(expr, point)), 0)

    def samples(self, loops: Sequence[For]) -> Iterator[tuple[dict[Var, Any], float]]:
        """Some iterations of nested loops, each with how many it stands for. They are the same every time."""
        generator = random.Random(0)
        for _ in range(_SAMPLES):
            point, weight = defaultdict(int, self.scalars), 1.0
            for loop in loops:
                extent = self.extent(loop.stop, point)
                point[loop.var], weight = generator.randrange(max(extent, 1)), weight * extent
            yield point, weight / _SAMPLES

    def iterations(self, loops: Sequence[For]) -> float:
        return sum(weight for _, weight in self.samples(loops))

    def points(self, block: Block) -> float:
        """How many the block's definition has. An extent that depends on an axis is taken at the middle of that."""
        low, high, count = defaultdict(int, self.scalars), defaultdict(int, self.scalars), 1.0
        for axis in block.axes:
            extent = (self.extent(axis.extent, low) + self.extent(axis.extent, high)) / 2
            low[axis.var], high[axis.var], count = max(int(extent) - 1, 0) // 2, int(extent) // 2, count * extent
        return count

    def elements(self, buffer: Buffer) -> int:
        return math.prod(map(self.extent, buffer.shape))


def is_function(node: Op) -> bool:
    """Whether it is one such as exp, which takes a polynomial or a library call."""
    return not OPERATORS[node.name].exact and node.name != "multiply_add"


def flops_per_point(block: Block) -> int:
    """Floating-point operations as they are written: a multiply-add is two, and a function such as exp is one."""
    operations = [x for x in postorder(block.values if block.call is None else ()) if isinstance(x, Op)]
    count = sum(1 + (x.name in ("fma", "multiply_add")) for x in operations if x.operands[0].dtype.is_float)
    if block.reducer is not None and block.reducer.dtype.is_float:
        count += len(block.values) if block.reducer.is_sum else 1
    return count
