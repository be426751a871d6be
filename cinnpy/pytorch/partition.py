"""Partitions a graph into fusion groups, which become kernels, and operators that fall back to eager PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from cinnpy.ir.errors import DefinitionError
from cinnpy.pytorch.decompositions import decompositions, why_not_compiled
from cinnpy.pytorch.metadata import Unsupported
from cinnpy.pytorch.report import Fallback
from cinnpy.pytorch.table import ATTENTION, CONTRACTIONS, COPY_STORAGE, TABLE, VIEWS
from cinnpy.pytorch.translation import Subgraph, Translation, is_number, value_of

OPTIONAL_COPY = "cinnpy_optional_copy"  # in the `meta` of a clone whose source kernels can read just as well
_MAX_OPERATORS = 40
aten = torch.ops.aten


@dataclass(eq=False)
class Segment:
    """One step of the compiled graph: a fusion group, or if not `is_fused`, an operator that runs in eager."""

    position: int
    is_fused: bool
    nodes: list[fx.Node] = field(default_factory=list)


class Partition:
    """A graph's segments. Views belong to none: a view is duplicated into each group that reads it.

    The group then reads the view's base tensor directly. `contractions` says whether matmuls, convolutions and
    attention are compiled. By default they are on the CPU alone, since on a GPU ours are not known to be as fast.
    The `folded` nodes are computed beforehand, and are like inputs.
    """

    def __init__(
        self, graph: fx.Graph, known_symbols: Set[Any], contractions: bool | None, folded: Set[fx.Node]
    ) -> None:
        self.segments: list[Segment] = []
        self.fallbacks: list[Fallback] = []
        self._known_symbols, self._contractions = known_symbols, contractions
        self._views: set[fx.Node] = set()
        self._segment_of: dict[fx.Node, Segment] = {}
        self._latest: dict[fx.Node, int] = {}  # the position of the last segment that each node depends on
        self._reasons: dict[str, str | None] = {}
        self._barrier = -1  # the position just after the last in-place operator: nodes cannot join earlier segments
        self.reads_storage = any("aten.as_strided" in str(node.target) for node in graph.nodes)
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        given = set(folded)
        for node in reversed(graph.nodes) if folded else ():
            given.update([node] if node.users and given.issuperset(node.users) else [])
        for node in graph.nodes:
            self._latest[node] = max((self._latest[x] for x in node.all_input_nodes if not is_number(x)), default=-1)
            if node in given:
                self._latest[node] = -1
            elif node.op == "call_function" and not _is_size_arithmetic(node):
                self._place(node)

    def _place(self, node: fx.Node) -> None:
        if node.target is operator.getitem and isinstance(source := node.args[0], fx.Node):
            if source in self._views:
                self._views.add(node)
            else:
                self._join(node, self._segment_of[source] if source in self._segment_of else self._new_segment(False))
            return
        reason = self._fallback_reason(node)
        if reason is None and (node.target in VIEWS or self._is_needless_copy(node)):
            self._views.add(node)
        elif reason is None:
            self._join(node, self._group_for(node))
        else:
            self._join(node, self._new_segment(is_fused=False))
            if _moves_data(node) and not writes_input(node):
                self.fallbacks.append(Fallback(str(node.target), reason))
            if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                self._barrier = len(self.segments)

    def _is_needless_copy(self, node: fx.Node) -> bool:
        """Attention reads its operands through any view, such as one that repeats the heads of a cache."""
        if node.target is not aten.clone.default or self._contractions is False or _device(node).type != "cpu":
            return False
        readers, pending = [], list(node.users)
        while pending:
            if (user := pending.pop()).target in VIEWS or user.target is operator.getitem:
                pending += user.users
            else:
                readers.append(user.target)
        return all(target in (TABLE if OPTIONAL_COPY in node.meta else ATTENTION) for target in readers)

    def _group_for(self, node: fx.Node) -> Segment:
        latest = self._latest[node]
        if (
            latest < 0
            and self.segments
            and self.segments[-1].is_fused
            and not self._starts_with_contraction(self.segments[-1])
        ):
            latest = len(self.segments) - 1
        segment = self.segments[latest] if latest >= max(self._barrier, 0) and node.target not in CONTRACTIONS else None
        if (
            segment
            and segment.is_fused
            and len(segment.nodes) < _MAX_OPERATORS
            and _device(segment.nodes[0]) == _device(node)
        ):
            return segment
        return self._new_segment(is_fused=True)

    def _starts_with_contraction(self, segment: Segment) -> bool:
        return segment.nodes[0].target in CONTRACTIONS

    def _new_segment(self, is_fused: bool) -> Segment:
        self.segments.append(Segment(len(self.segments), is_fused))
        return self.segments[-1]

    def _join(self, node: fx.Node, segment: Segment) -> None:
        segment.nodes.append(node)
        self._segment_of[node], self._latest[node] = segment, segment.position

    def _fallback_reason(self, node: fx.Node) -> str | None:
        if node.target in CONTRACTIONS and not self._contractions:
            if self._contractions is False:
                return 'options["contractions"] is False'
            if _device(node).type == "cuda":
                return 'on a GPU it is left to PyTorch unless options["contractions"] is True'
        is_ours = node.target in TABLE
        if (is_ours and node.target not in VIEWS) or node.target in decompositions():
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            if reason := why_not_compiled(node.target, args, kwargs):
                return reason
        if not is_ours:
            return "cinnpy has no such operator"
        if self.reads_storage and node.target in COPY_STORAGE:
            return "as_strided may read the storage around its result"
        if len({x.device for each in (node, *node.all_input_nodes) for x in _tensors(each)[:1]}) > 1:
            return "its tensors are on different devices"
        parts = [] if isinstance(value_of(node), torch.Tensor) else list(node.users)
        alone = Subgraph([node, *parts], [] if node.target in VIEWS else parts or [node])
        if (key := alone.key) not in self._reasons:
            try:
                needed = Translation(alone).symbols.variables.keys() - self._known_symbols
                unknown = {symbol for expr in needed for symbol in expr.free_symbols} - self._known_symbols
                self._reasons[key] = f"no input gives the size {unknown.pop()}" if unknown else None
            except (Unsupported, DefinitionError) as error:
                self._reasons[key] = str(error).partition("\n")[0].removesuffix(".")
        return self._reasons[key]

    def subgraph(self, segment: Segment) -> Subgraph:
        nodes, pending = set(segment.nodes), list(segment.nodes)
        while pending:
            views = [x for x in pending.pop().all_input_nodes if x in self._views and x not in nodes]
            nodes.update(views)
            pending += views
        outputs = [
            node for node in segment.nodes if isinstance(value_of(node), torch.Tensor) and self._escapes(node, segment)
        ]
        return Subgraph(sorted(nodes, key=self._order.__getitem__), outputs)

    def _escapes(self, node: fx.Node, segment: Segment) -> bool:
        return any(self.segment_of(reader) is not segment for reader in self.readers(node))

    def segment_of(self, node: fx.Node) -> Segment | None:
        return self._segment_of.get(node)

    def readers(self, node: fx.Node) -> Iterator[fx.Node]:
        """The nodes that read it, directly or through views."""
        pending = list(node.users)
        while pending:
            if (user := pending.pop()) in self._views:
                pending += user.users
            else:
                yield user

    def is_private(self, node: fx.Node) -> bool:
        """Whether only kernels see it."""
        return all((segment := self.segment_of(x)) and segment.is_fused for x in (node, *self.readers(node)))


def writes_input(node: fx.Node) -> bool:
    """Whether it is one of the copies, at a graph's end, that stand for the mutations of its inputs."""
    return node.target is aten.copy_.default and node.all_input_nodes[0].op == "placeholder"


def _is_size_arithmetic(node: fx.Node) -> bool:
    """It needs no segment, which would part the kernels around it: it is computed when something asks for it."""
    return (
        is_number(node)
        and bool(node.users)
        and all(is_number(x) or x.op == "placeholder" for x in node.all_input_nodes)
        and (not isinstance(node.target, torch._ops.OpOverload) or "aten.sym_" in str(node.target))
    )


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    value = value_of(node)
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, torch.Tensor)]


def _device(node: fx.Node) -> torch.device:
    return _tensors(node)[0].device


def _moves_data(node: fx.Node) -> bool:
    """Whether running the node in eager costs real work, unlike size arithmetic, a view or an allocation."""
    is_free = getattr(node.target, "is_view", False) or "aten.empty" in str(node.target)
    return bool(_tensors(node)) and not is_free
