"""The steps of `iterate` that are being traced. A stage defined inside one may use its counter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cinnpy.ir.expr import Expr
from cinnpy.ir.expr.walk import free_vars
from cinnpy.ir.nodes.block import Axis

_open: ContextVar[tuple[Axis, ...]] = ContextVar("steps", default=())


@contextmanager
def stepping(axis: Axis) -> Iterator[None]:
    token = _open.set((*_open.get(), axis))
    try:
        yield
    finally:
        _open.reset(token)


def steps_in(exprs: Iterable[Expr]) -> list[Axis]:
    """The open steps whose counters `exprs` use, outermost first.

    The others are left out: a stage that does not use one may be computed even if there are no steps.
    """
    used = free_vars(exprs) if _open.get() else ()
    return [axis for axis in _open.get() if axis.var in used]
