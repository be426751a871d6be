"""Which index arithmetic fits in 32 bits.

One polynomial in the sizes bounds every 32-bit ("narrow") index, so a launch has one number to check for overflow.
"""

from __future__ import annotations

from collections.abc import Iterable

from cinnpy.ir.arith.magnitudes import Magnitudes, Polynomial, larger
from cinnpy.ir.expr import Const, Expr, Var

INT_LIMIT = (1 << 31) - 1


class Widths:
    """Only `sizes` are assumed to be small. If there are none, a narrow index fits in 32 bits at every launch."""

    def __init__(self, sizes: Iterable[Var]) -> None:
        self.bound: Polynomial = {}  # an upper bound on every node that `is_narrow` has accepted
        self._magnitudes = Magnitudes(sizes, lambda magnitude: sum(magnitude.values()) < INT_LIMIT)

    def enter(self, var: Var, start: Expr, stop: Expr) -> None:
        """Records that `var` ranges from `start` to `stop`."""
        first, last = self._magnitudes.of(start), self._magnitudes.of(stop)
        self._magnitudes.assume(var, None if first is None or last is None else larger(first, last))

    def is_narrow(self, node: Expr) -> bool:
        magnitude = self._magnitudes.of(node)
        if magnitude is not None and not isinstance(node, Const):
            self.bound = larger(self.bound, magnitude)
        return magnitude is not None
