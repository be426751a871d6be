"""The layouts of views, for which `jit` builds kernels that read them in place."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from cinnpy.backends.runtime.arrays import View
from cinnpy.ir.expr import Expr, index

_MIN_ELEMENTS = 1 << 12  # a smaller view is copied in microseconds, which is not worth another kernel
_MAX_CONSTANT = 64  # a longer stride is too long for a shuffle, so nothing is gained by knowing it


class Stride(enum.Enum):
    TIGHT = enum.auto()  # just past the end of the next axis in memory
    ANY = enum.auto()  # passed to the kernel


@dataclass(frozen=True)
class Layout:
    """What a kernel knows of a view's strides. There are few such layouts, however many strides there are."""

    order: tuple[int, ...]  # the axes that are not broadcast, from the smallest stride to the largest
    strides: tuple[int | Stride, ...]  # in elements

    @staticmethod
    def of(view: View) -> Layout | None:
        """None for an array that is row-major, or that is copied to be so."""
        if view.is_dense or not view.is_addressable or not view.on_host or math.prod(view.shape) < _MIN_ELEMENTS:
            return None
        steps = view.element_strides
        order = sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: (abs(steps[axis]), -axis))
        strides: list[int | Stride] = [step if abs(step) <= _MAX_CONSTANT else Stride.ANY for step in steps]
        for inner, outer in pairwise(order):
            if steps[outer] == steps[inner] * view.shape[inner]:
                strides[outer] = Stride.TIGHT
        return Layout(tuple(order), tuple(strides))

    def known_strides(self, shape: Sequence[Expr], passed: Sequence[Expr]) -> tuple[Expr, ...]:
        """Each stride as an expression. `passed` are the variables that hold them."""
        known = [index.of(x) if isinstance(x, int) else var for x, var in zip(self.strides, passed, strict=True)]
        for inner, outer in pairwise(self.order):
            if self.strides[outer] is Stride.TIGHT:
                known[outer] = known[inner] * shape[inner]
        return tuple(known)
