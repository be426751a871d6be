"""The symbolic sizes that a user gives to a view by name."""

from __future__ import annotations

import numbers
from collections.abc import Mapping

from cinnpy.cost.sizes import TYPICAL_SIZE, Estimates
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.module import Module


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


def estimates_for(module: Module, sizes: Mapping[str, object], caller: str) -> tuple[Estimates, dict[Var, int]]:
    """Also gives the sizes that were not named, with the values that are taken for them."""
    signature, given = module.signature, named_sizes(module, sizes, caller)
    assumed = {var: TYPICAL_SIZE for var in signature.scalars if var in signature.sizes - given.keys()}
    return Estimates(assumed | given), assumed
