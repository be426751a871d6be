"""The state of the call that `jit` is tracing, if there is one."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field

from cinnpy.ir.expr import Expr, Number, Var
from cinnpy.ir.expr.evaluate import evaluate


@dataclass
class TracedCall:
    """The NumPy scalar arguments of a call, and the values of its symbolic sizes.

    Each scalar is symbolic, but if Python asks for its value, the trace is specialised on that value.
    """

    scalars: dict[Var, Number] = field(default_factory=dict)
    specialised: set[Var] = field(default_factory=set)
    sizes: dict[Var, int] = field(default_factory=dict)


tracing: ContextVar[TracedCall | None] = ContextVar("tracing", default=None)


def scalar_arguments(node: Expr) -> dict[Var, Number]:
    """The NumPy scalar arguments that `node` is computed from, or nothing if it depends on anything else."""
    call = tracing.get()
    if call is None or node.has_load or not node.free <= call.scalars.keys():
        return {}
    return {var: call.scalars[var] for var in node.free}


def specialise(node: Expr) -> Number | None:
    """The value of `node` in this call, if it depends only on NumPy scalar arguments. Specialises the trace on them."""
    call, scalars = tracing.get(), scalar_arguments(node)
    if call is None or not scalars:
        return None
    call.specialised.update(scalars)
    value: Number = evaluate(node, scalars)
    return value


def expected(extent: Expr) -> int | None:
    """The value of an extent, if it is a constant or a size of the call that is being traced.

    An operator that picks its algorithm by this picks the same for a symbol as for a number, so shapes can share a
    kernel. What it defines must still be right, or be refused by a requirement, for any value.
    """
    call = tracing.get()
    known: dict[Var, Number] = {**call.scalars, **call.sizes} if call else {}
    return int(evaluate(extent, known)) if extent.free <= known.keys() else None
