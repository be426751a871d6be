"""Aliasing and liveness: when one buffer may reuse the memory of another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.expr import Buffer
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.block import Block


def reads_only_its_own_element(block: Block, old: Buffer) -> bool:
    if not block.is_elementwise or block.buffer.shape != old.shape:
        return False
    return all(load.indices == block.indices for load in loads(block.values) if load.buffer is old)


def clobbered_reader(tree: Tree, old: Buffer, new: Buffer, step: Callable[[Site], int]) -> Site | None:
    """A block that could read `old` after `new` has overwritten it.

    Only blocks whose `step` differs are assumed to run in order.
    """
    first = tree.writers(new)[0]
    for reader in tree.readers(old):
        if reader is first and reads_only_its_own_element(first.block, old):
            continue
        if step(reader) >= step(first):
            return reader
    return None


def homes(shares: Iterable[tuple[Buffer, Buffer]]) -> dict[Buffer, Buffer]:
    """Maps each overwritten buffer to the last buffer in its chain of shares, which provides the memory."""
    successor = dict(shares)
    found = {}
    for buffer, last in successor.items():
        while last in successor:
            last = successor[last]
        found[buffer] = last
    return found


def slots_by_liveness(lives: Sequence[tuple[Buffer, int, int]]) -> list[list[Buffer]]:
    """Groups buffers into slots in which no live ranges overlap.

    A range is (buffer, first step, last step), inclusive.
    """
    slots: list[list[Buffer]] = []
    busy_until: list[int] = []
    for buffer, first, last in sorted(lives, key=lambda life: life[1]):
        free = [k for k, until in enumerate(busy_until) if until < first and slots[k][0].memory == buffer.memory]
        alike = [k for k in free if slots[k][0].size is buffer.size]
        if free:
            chosen = (alike or free)[0]
            slots[chosen].append(buffer)
            busy_until[chosen] = last
        else:
            slots.append([buffer])
            busy_until.append(last)
    return slots
