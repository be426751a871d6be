"""Keeps the automatic schedule of a trace in the disk cache, so that a later process need not lower it."""

from __future__ import annotations

from collections.abc import Mapping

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
    tensors, made = _reachable(traced), list[Module]()

    def make() -> Module:
        made.append(schedule_with(call.lower(traced), Choices(), hints).module)
        return made[0]

    # The address of a C function holds only in this process.
    if not cache.is_on() or any(block.call for tensor in tensors for block in tensor.blocks):
        return make()
    listed = [x.buffer if isinstance(x, Tensor) else x.node for x in (*traced.params.values(), *traced.outputs)]
    graph = [(x.buffer, x.owner.buffer, x.blocks, x.nesting, x.requirements) for x in tensors]
    machine = machine_key(Target(call.target))
    program = tuple(listed), tuple(graph), hints
    (text,) = cache.cached(["schedule", call.name, machine, program], lambda: [serialize.dumps(make()).encode()])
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
