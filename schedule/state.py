"""The immutable state of a schedule, and how the blocks and tensors that a user names are found in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cinnpy.ir.analysis.tree import Site, Tree
from cinnpy.ir.expr import Buffer
from cinnpy.schedule.handles import BlockHandle
from cinnpy.schedule.refusal import Refusal, shown, suggestion


@dataclass(frozen=True)
class State:
    tree: Tree
    initial: Tree  # before the first step
    step_count: int = 0
    aliases: Mapping[str, str] = field(default_factory=dict)  # maps a reverse-inlined block to its producer
    made: frozenset[str] = frozenset()  # names given to new blocks, which are never reused

    def site(self, block: object) -> Site:
        """The block that a handle, a name or a tensor stands for."""
        name = block.name if isinstance(block, BlockHandle) else block
        buffer = getattr(block, "buffer", None)
        if isinstance(buffer, Buffer):
            writers = self.initial.writers(buffer)
            if not writers:
                raise Refusal(f"no block computes {buffer.name}: it is a placeholder, or not part of this module")
            name = writers[-1].name
        if not isinstance(name, str):
            raise Refusal(f"expected a block, as its handle, name or tensor, but got {block!r}")
        while name in self.aliases:
            name = self.aliases[name]
        if name in self.tree.sites:
            return self.tree.sites[name]
        if self._has_named(name):
            raise Refusal(f"the block {name} has been inlined", "Schedule the block that it is now part of.")
        raise Refusal(f"there is no block called {name!r}", suggestion(name, self.tree.sites))

    def read_by(self, site: Site, tensor: object) -> Buffer:
        """The buffer, among those that a block reads, that `tensor` stands for."""
        labels = read_labels(site)
        buffer = labels.get(tensor) if isinstance(tensor, str) else getattr(tensor, "buffer", None)
        if buffer is None and (not isinstance(tensor, str) or tensor in self.tree.sites):
            buffer = self.site(tensor).block.buffer
        if not isinstance(buffer, Buffer) or buffer not in site.block.reads:
            raise Refusal(f"{site.name} does not read {shown(tensor)}", f"It reads {', '.join(labels) or 'nothing'}.")
        return buffer

    def with_new_name(self, wanted: str) -> tuple[State, str]:
        """Reserves a block name: `wanted`, with a numeric suffix if that is taken."""
        name, suffix = wanted, 0
        while self._has_named(name):
            suffix += 1
            name = f"{wanted}_{suffix}"
        return replace(self, made=self.made | {name}), name

    def _has_named(self, name: str) -> bool:
        return name in self.initial.sites or name in self.made


def read_labels(site: Site) -> dict[str, Buffer]:
    """A distinct name for each buffer that a block reads."""
    labels: dict[str, Buffer] = {}
    for buffer in site.block.reads:
        label = buffer.name
        while label in labels:
            label += "'"
        labels[label] = buffer
    return labels
