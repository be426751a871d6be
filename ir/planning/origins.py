"""Maps the statements of a lowered program back to the blocks that they came from."""

from __future__ import annotations

from collections.abc import Iterable

from cinnpy.ir.analysis.tree import sites_in
from cinnpy.ir.expr import Buffer
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.program import Nest
from cinnpy.ir.nodes.stmt import Body, buffers_written
from cinnpy.ir.planning.storage import StoragePlan

Blocks = tuple[str, ...]  # names, in the order of the program


class Origins:
    """Matches by the names of the buffers written, so blocks of one nest whose buffers share a name match together."""

    def __init__(self, module: Module) -> None:
        self._plan = plan = StoragePlan(module)
        if module.target.is_gpu:
            self._sites = {kernel.name: kernel.sites for kernel in plan.kernels}
        else:
            self._sites = {sites[-1].name: sites for sites in [list(sites_in((nest,))) for nest in module.body]}

    def of_nest(self, nest: Nest) -> Blocks:
        return tuple(site.name for site in self._sites[nest.name])

    def of(self, nest: Nest, body: Body) -> Blocks:
        return self.of_buffers(nest, buffers_written(body))

    def of_buffers(self, nest: Nest, buffers: Iterable[Buffer]) -> Blocks:
        written, placements = {buffer.name for buffer in buffers}, self._plan.placements
        return tuple(
            site.name
            for site in self._sites[nest.name]
            if f"{site.name}_acc" in written
            or any((placements[x].buffer if x in placements else x).name in written for x in site.block.buffers)
        )
