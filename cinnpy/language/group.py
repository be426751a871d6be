"""The dependence graph of the tensors that a set of outputs is computed from."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

from cinnpy.ir.analysis.aliasing import homes, reads_only_its_own_element, slots_by_liveness
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Buffer
from cinnpy.ir.nodes.lowered import TempBuffer
from cinnpy.ir.support.locks import critical_section
from cinnpy.language.tensor import Tensor

if TYPE_CHECKING:
    import networkx as nx

    from cinnpy.ir.printing.diagram import Diagram


class TensorGroup:
    """The tensors that `outputs` are computed from, and the order in which that may be done.

    `graph` is a networkx DiGraph of tensors. An edge runs from a tensor to one that must come after it, and its "kind"
    is "data", "control" or "storage".
    """

    def __init__(self, outputs: Tensor | Iterable[Tensor]) -> None:
        with critical_section():
            import networkx as nx

        given = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, Tensor) else [outputs]
        self.outputs = tuple(dict.fromkeys(_checked(tensor) for tensor in given))
        self.graph: nx.DiGraph[Tensor] = nx.DiGraph()
        self._orderings: list[tuple[Tensor, Tensor]] = []
        self._shared: list[tuple[Tensor, Tensor]] = []
        _add_tensors(self.graph, self.outputs)

    def topo_order(self) -> list[Tensor]:
        """The tensors in topological order. Ties go in the order in which the outputs first need them."""
        return _sorted(self.graph)

    def ctrl_depend(self, tensor: Tensor, after: Tensor) -> None:
        """Makes `tensor` wait until `after` is finished, though it does not read it."""
        if not self._member(tensor).blocks:
            raise DefinitionError(f"{tensor.name} is a placeholder, so it is there before anything is computed.")
        self._update([*self._orderings, (_checked(after), tensor.owner)], self._shared)

    def share_buffer(self, a: Tensor, b: Tensor) -> None:
        """Stores the later of two tensors over the earlier. Refused if a value that is still needed would be lost."""
        first, second = self._member(a).buffer, self._member(b).buffer
        if first.dtype is not second.dtype or first.shape != second.shape:
            raise DefinitionError(f"{a!r} and {b!r} cannot share a buffer: they differ in type or shape.")
        if first.strides or second.strides:
            raise DefinitionError(f"{a.name} and {b.name} cannot share a buffer: a strided view cannot be written to.")
        for cyclic in [x for x in (a, b) if len(x.nesting) > 1]:
            raise DefinitionError(f"{cyclic.name} cannot share a buffer: it is computed in turns with other stages.")
        if a is not b:
            self._update(self._orderings, [*self._shared, (a, b)])

    def allocate_buffers(self) -> dict[Tensor, TempBuffer]:
        """The buffer of each tensor. Temporaries whose live ranges do not overlap share a buffer."""
        order = self.topo_order()
        step = {tensor: position for position, tensor in enumerate(order)}
        home = homes((old.buffer, new.buffer) for old, new in _overwrites(self.graph, self._shared))
        tenants: dict[Buffer, list[Tensor]] = {}
        for tensor in order:
            tenants.setdefault(home.get(tensor.buffer, tensor.buffer), []).append(tensor)
        slots, lives = [], []
        for buffer, tensors in tenants.items():
            if tensors[0].blocks and tensors[-1] not in self.outputs:
                last = max(step[user] for tensor in tensors for user in (tensor, *_readers(self.graph, tensor)))
                lives.append((buffer, step[tensors[0].owner], last))
            else:
                slots.append([buffer])
        found: dict[Tensor, TempBuffer] = {}
        for slot in slots + slots_by_liveness(lives):
            tensors = [tensor for buffer in slot for tensor in tenants[buffer]]
            found |= dict.fromkeys(tensors, TempBuffer.holding([tensor.buffer for tensor in tensors]))
        return {tensor: found[tensor] for tensor in order}

    def __repr__(self) -> str:
        return repr(self._diagram())

    def _repr_svg_(self) -> str:
        return self._diagram()._repr_svg_()

    def _diagram(self) -> Diagram:
        """Until a schedule fuses them, each block or cycle is a kernel, or on the CPU a loop nest, of its own."""
        with critical_section():
            from cinnpy.ir.printing.diagram import Cluster, Diagram, Node

        order = self.topo_order()
        clusters = [Cluster("", [Node(tensor.buffer, "input")]) for tensor in order if not tensor.blocks]
        results: dict[Tensor, list[Tensor]] = {}
        for tensor in [each for each in order if each.blocks]:
            results.setdefault(tensor.owner, []).append(tensor)
        for number, tensors in enumerate(results.values()):
            nodes = [Node(x.buffer, "output" if x in set(self.outputs) else "temporary") for x in tensors]
            clusters.append(Cluster(f"kernel/nest {number}", nodes))
        # In the graph, the first result of a block or a cycle stands for the others.
        edges = [
            (source.buffer, each.buffer, edge["kind"])
            for source, target, edge in self.graph.edges(data=True)
            if source is not target.owner
            for each in results.get(target, [target])
        ]
        for owner, tensors in results.items():
            read = {buffer for block in owner.blocks for buffer in block.reads} if owner.nesting else set()
            edges += [(x.buffer, y.buffer, "carried") for x in tensors if x.buffer in read for y in tensors]
        return Diagram(clusters, edges)

    def _member(self, tensor: Tensor) -> Tensor:
        if _checked(tensor) not in self.graph:
            raise DefinitionError(f"{tensor.name} is not in this group: none of its outputs is computed from it.")
        return tensor

    def _update(self, orderings: list[tuple[Tensor, Tensor]], shared: list[tuple[Tensor, Tensor]]) -> None:
        graph = _constrained_graph(self.outputs, orderings, shared)
        self.graph.clear()
        self.graph.update(graph)
        self._orderings, self._shared = orderings, shared


def constraints_of(group: TensorGroup) -> tuple[list[tuple[Tensor, Tensor]], list[tuple[Tensor, Tensor]]]:
    """The (first, second) pairs of `ctrl_depend`, and the (old, new) pairs in which `new` overwrites `old`."""
    return group._orderings, _overwrites(group.graph, group._shared)


def with_outputs(group: TensorGroup, outputs: Iterable[Tensor]) -> TensorGroup:
    """A group with different outputs and the same constraints."""
    other = TensorGroup(outputs)
    other._update(group._orderings, group._shared)
    return other


def _constrained_graph(
    outputs: tuple[Tensor, ...], orderings: list[tuple[Tensor, Tensor]], shared: list[tuple[Tensor, Tensor]]
) -> nx.DiGraph[Tensor]:
    import networkx as nx

    graph: nx.DiGraph[Tensor] = nx.DiGraph()
    _add_tensors(graph, [*outputs, *[tensor for pair in orderings + shared for tensor in pair]])
    graph.add_edges_from([pair for pair in orderings if not graph.has_edge(*pair)], kind="control")
    _sorted(graph)
    for old, new in _overwrites(graph, shared):
        lost = f"{new.name} cannot be stored over {old.name}"
        if old in outputs or not new.blocks:
            raise DefinitionError(f"{lost}: both are {'outputs' if new.blocks else 'inputs'} of the group.")
        if old.owner is new.owner:
            raise DefinitionError(f"{lost}: the two are computed together.")
        reads_old = [block for block in new.blocks if old.buffer in block.reads]
        if any(x is not new.blocks[0] or not reads_only_its_own_element(x, old.buffer) for x in reads_old):
            raise DefinitionError(f"{lost}: it reads elements of {old.name} that it would already have overwritten.")
        writer = new.owner  # each part of a tuple is written when the first is
        for earlier in [x for x in (old, *_readers(graph, old)) if x is not writer]:
            if nx.has_path(graph, writer, earlier):
                raise DefinitionError(f"{lost}: {earlier.name} still needs {old.name} after {new.name} is computed.")
            if not graph.has_edge(earlier, writer):
                graph.add_edge(earlier, writer, kind="storage")
    return graph


def _checked(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise DefinitionError(f"A tensor group holds tensors, not {tensor!r}.")
    return tensor


def _add_tensors(graph: nx.DiGraph[Tensor], roots: Iterable[Tensor]) -> None:
    """Adds each tensor after its inputs, so that the nodes are in the order in which the roots first need them."""
    stack = list(roots)[::-1]
    while stack:
        tensor = stack.pop()
        if tensor in graph:
            continue
        inputs = tensor.inputs
        if waiting := [each for each in reversed(inputs) if each not in graph]:
            stack += [tensor, *waiting]
        else:
            graph.add_node(tensor)
            graph.add_edges_from([(each, tensor) for each in inputs], kind="data")


def _readers(graph: nx.DiGraph[Tensor], tensor: Tensor) -> list[Tensor]:
    return [later for later, edge in graph[tensor].items() if edge.get("kind") == "data"]


def _sorted(graph: nx.DiGraph[Tensor]) -> list[Tensor]:
    import networkx as nx

    rank = {tensor: (bool(tensor.blocks), position) for position, tensor in enumerate(graph)}
    try:
        return list(nx.lexicographical_topological_sort(graph, key=rank.__getitem__))
    except nx.NetworkXUnfeasible:
        cycle = [edge[0].name for edge in nx.find_cycle(graph)]
        raise DefinitionError(f"These tensors would wait for each other: {' -> '.join([*cycle, cycle[0]])}.") from None


def _overwrites(graph: nx.DiGraph[Tensor], shared: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    import networkx as nx

    if not shared:
        return []
    step = {tensor: position for position, tensor in enumerate(_sorted(graph))}
    classes = nx.connected_components(nx.Graph(shared))
    return [pair for tensors in classes for pair in pairwise(sorted(tensors, key=lambda x: (step[x.owner], step[x])))]
