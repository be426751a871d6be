"""Keeps the automatic schedule of a trace in the disk cache, so that a later process need not lower it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from cinnpy.auto import Choices
from cinnpy.backends import cache
from cinnpy.cost.processor import features_of, host_caches, scheduled_threads
from cinnpy.ir import serialize
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.target import Target
from cinnpy.jit.calls import Call, Traced
from cinnpy.language.tensor import Tensor
from cinnpy.scheduling import schedule_with


def machine_key(target: Target) -> str:
    """All that the rules ask of the machine."""
    return f"{features_of(target)} {host_caches()} {scheduled_threads()}"


def scheduled(call: Call, traced: Traced, hints: Mapping[Var, int]) -> Module:
    tensors, lower = _reachable(traced), partial(call.lower, traced)
    # The address of a C function holds only in this process.
    if not cache.is_on() or any(block.call for tensor in tensors for block in tensor.blocks):
        return schedule_with(lower(), Choices(), hints).module
    listed = [x.buffer if isinstance(x, Tensor) else x.node for x in (*traced.params.values(), *traced.outputs)]
    graph = [(x.buffer, x.owner.buffer, x.blocks, x.nesting, x.requirements) for x in tensors]
    return _cached([call.name, machine_key(Target(call.target)), (tuple(listed), tuple(graph), hints)], lower, hints)


def scheduled_module(module: Module, hints: Mapping[Var, int]) -> Module:
    return _cached([machine_key(module.target), (module, hints)], lambda: module, hints)


def _cached(key: list[Any], lower: Callable[[], Module], hints: Mapping[Var, int]) -> Module:
    made: list[Module] = []

    def make() -> list[bytes]:
        made.append(schedule_with(lower(), Choices(), hints).module)
        return [serialize.dumps(made[0]).encode() if cache.is_on() else b""]

    (text,) = cache.cached(["schedule", *key], make)
    return made[0] if made else serialize.loads(text.decode())


def _reachable(traced: Traced) -> list[Tensor]:
    """All that `lower` reads, in the order of their making, which it keeps."""
    found: set[Tensor] = set()
    pending = [*traced.outputs, *[x for x in traced.params.values() if isinstance(x, Tensor)]]
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            pending += [tensor.owner, *tensor.inputs]
    return sorted(found, key=lambda tensor: tensor.serial)
