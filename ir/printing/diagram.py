"""A graph of tensors, with a box round each kernel, as SVG or as text."""

from __future__ import annotations

import html
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from cinnpy.ir.expr import Buffer
from cinnpy.ir.expr.printer import identifier

# Nodes are opaque and the rest is mid-grey, so that the image is legible on both light and dark pages.
_GREY = "#858c96"
_FILLS = {"input": "#e9ecef", "temporary": "#d0e6ff", "output": "#c9f0cf"}
_DASHES = {"data": "none", "control": "6 4", "storage": "2 3", "carried": "none"}
_CARRIED = "#e8590c"  # the colour of a back edge: a value that a later iteration reads
_CHARACTER, _HEIGHT, _GAP, _PADDING, _TITLE = 7.3, 38, 26, 10, 16
_LONGEST_LABEL = 36


@dataclass(frozen=True)
class Node:
    buffer: Buffer
    role: str  # a key of _FILLS
    note: str = ""

    @property
    def labels(self) -> list[str]:
        kind = f"{self.buffer.dtype}[{', '.join(map(repr, self.buffer.shape))}]"
        return [identifier(self.buffer.name), f"{kind} {self.note}".rstrip()]

    @property
    def width(self) -> float:
        return _CHARACTER * min(max(map(len, self.labels)), _LONGEST_LABEL) + 16


@dataclass(frozen=True, eq=False)
class Cluster:
    """The tensors of one kernel, in order. An input stands alone, with no title."""

    title: str
    nodes: Sequence[Node]


@dataclass(frozen=True, repr=False)
class Diagram:
    """Which tensors are computed from which, and by which kernel. `clusters` are in the order in which they run."""

    clusters: Sequence[Cluster]
    edges: Sequence[tuple[Buffer, Buffer, str]]  # the last is a key of _DASHES

    def __repr__(self) -> str:
        sources = defaultdict(list)
        for source, target, kind in self.edges:
            sources[target].append(identifier(source.name) + f" ({kind})" * (kind != "data"))
        lines = []
        for cluster in self.clusters:
            lines += [f"{cluster.title}:"] if cluster.title else []
            for node in cluster.nodes:
                origin = f" <- {', '.join(sources[node.buffer])}" if sources[node.buffer] else ""
                role = f"  # {node.role}" if node.role != "temporary" else ""
                lines.append(f"{'  ' * bool(cluster.title)}{': '.join(node.labels)}{origin}{role}")
        return "\n".join(lines)

    def _repr_svg_(self) -> str:
        return _Layout(self).svg()


class _Layout:
    """Lays clusters out in rows, each below its inputs. An edge that crosses a row gets its own lane in that row."""

    def __init__(self, diagram: Diagram) -> None:
        self._diagram = diagram
        self._home = {node.buffer: cluster for cluster in diagram.clusters for node in cluster.nodes}
        self._cyclic = {self._home[source] for source, _, kind in diagram.edges if kind == "carried"}
        self._row = self._rows()
        self._centres: dict[Buffer, tuple[float, float]] = {}  # of each node's top side
        self._lanes: dict[tuple[Buffer, int], tuple[float, float, float]] = {}  # x, top and bottom
        self._boxes: list[str] = []
        self._half_width, self._bottom = 0.0, 4.0
        for row in range(max(self._row.values(), default=-1) + 1):
            self._place(row)

    def _rows(self) -> dict[Cluster, int]:
        before, after = defaultdict(set), defaultdict(set)
        for source, target, _ in self._diagram.edges:
            if self._home[source] is not self._home[target]:
                before[self._home[target]].add(self._home[source])
                after[self._home[source]].add(self._home[target])
        rows: dict[Cluster, int] = {}
        for cluster in self._diagram.clusters:
            rows[cluster] = max((rows.get(each, -1) + 1 for each in before[cluster]), default=0)
        for cluster in reversed(self._diagram.clusters):  # each sinks to just above its first user
            rows[cluster] = min((rows[each] - 1 for each in after[cluster]), default=rows[cluster])
        return rows

    def _size(self, cluster: Cluster) -> tuple[float, float]:
        width, height = _node_width(cluster), len(cluster.nodes) * (_HEIGHT + _GAP) - _GAP
        if not cluster.title:
            return width, height
        margin = _GAP if len(cluster.nodes) > 1 or cluster in self._cyclic else _PADDING
        return max(width + 2 * margin, 2 * _CHARACTER * len(cluster.title) + _PADDING), height + _TITLE + 2 * _PADDING

    def _x_above(self, source: Buffer, row: int) -> float:
        return (self._lanes.get((source, row - 1)) or self._centres[source])[0]

    def _place(self, row: int) -> None:
        pulls: dict[Cluster | Buffer, list[float]] = {x: [] for x in self._diagram.clusters if self._row[x] == row}
        for source, target, _ in self._diagram.edges:
            if self._row[self._home[source]] < row <= self._row[self._home[target]]:
                item = self._home[target] if self._row[self._home[target]] == row else source
                pulls.setdefault(item, []).append(self._x_above(source, row))
        items = sorted(pulls, key=lambda item: statistics.fmean(pulls[item] or [0]))
        sizes = [self._size(item) if isinstance(item, Cluster) else (0, 0) for item in items]
        left = -(sum(width + _GAP for width, _ in sizes) - _GAP) / 2
        top, bottom = self._bottom, self._bottom + max((height for _, height in sizes), default=0)
        self._half_width, self._bottom = max(self._half_width, -left), bottom + 1.5 * _GAP
        for item, (width, height) in zip(items, sizes, strict=True):
            if isinstance(item, Cluster):
                self._place_cluster(item, left, bottom - height if not item.title else top, width, height)
            else:
                self._lanes[item, row] = left, top, bottom
            left += width + _GAP

    def _place_cluster(self, cluster: Cluster, left: float, top: float, width: float, height: float) -> None:
        if cluster.title:
            self._boxes += [
                _rectangle(left, top, width, height, 'fill="#888" fill-opacity=".12" stroke-dasharray="4 3"'),
                _text(left + 6, top + height - 7, cluster.title, f'fill="{_GREY}" font-size="11"'),
            ]
            top += _PADDING
        for position, node in enumerate(cluster.nodes):
            self._centres[node.buffer] = left + width / 2, top + position * (_HEIGHT + _GAP)

    def _path(self, source: Buffer, target: Buffer) -> str:
        (x, y), (to_x, to_y) = self._centres[source], self._centres[target]
        first, last = self._home[source], self._home[target]
        if first is last and to_y - y > _HEIGHT + _GAP + 1:
            return self._round_the_side(source, target)
        stops = [(x, y + _HEIGHT)]
        if first is not last and first.title:  # straight down past the title, and round any nodes below it
            if source is not first.nodes[-1].buffer:
                stops.append((x + self._size(first)[0] / 2 - 4, y + _HEIGHT + _GAP))
            stops.append((stops[-1][0], self._centres[first.nodes[-1].buffer][1] + _HEIGHT + _PADDING + _TITLE))
        for row in range(self._row[first] + 1, self._row[last]):
            lane, top, bottom = self._lanes[source, row]
            stops += [(lane, top), (lane, bottom)]
        if first is not last and target is not last.nodes[0].buffer:
            side = to_x + self._size(last)[0] / 2 - 12
            stops += [(side, self._centres[last.nodes[0].buffer][1]), (side, to_y - _GAP)]
        stops.append((to_x + max(min((stops[-1][0] - to_x) / 4, 24), -24), to_y - 1))
        curves = [
            f"C{a:.0f} {(b + d) / 2:.0f} {c:.0f} {(b + d) / 2:.0f} {c:.0f} {d:.0f}"
            for (a, b), (c, d) in pairwise(stops)
        ]
        return f"M{x:.0f} {y + _HEIGHT:.0f}{''.join(curves)}"

    def _round_the_side(self, source: Buffer, target: Buffer) -> str:
        cluster = self._home[source]
        (x, y), (_, to_y) = self._centres[source], self._centres[target]
        edge, y, to_y = x - _node_width(cluster) / 2, y + _HEIGHT / 2, to_y + _HEIGHT / 2
        return f"M{edge:.0f} {y:.0f}C{edge - _GAP:.0f} {y:.0f} {edge - _GAP:.0f} {to_y:.0f} {edge - 1:.0f} {to_y:.0f}"

    def _back(self, source: Buffer, target: Buffer) -> str:
        """Up the right side of a cluster, to the same node or an earlier one."""
        (x, y), (_, to_y) = self._centres[source], self._centres[target]
        edge, y, to_y = x + _node_width(self._home[source]) / 2, y + 0.75 * _HEIGHT, to_y + 0.25 * _HEIGHT
        return f"M{edge:.0f} {y:.0f}C{edge + _GAP:.0f} {y:.0f} {edge + _GAP:.0f} {to_y:.0f} {edge + 1:.0f} {to_y:.0f}"

    def svg(self) -> str:
        parts = list(self._boxes)
        for source, target, kind in self._diagram.edges:
            colour, path = (_CARRIED, self._back) if kind == "carried" else (_GREY, self._path)
            style = f'fill="none" stroke="{colour}" stroke-width="1.4" stroke-dasharray="{_DASHES[kind]}"'
            parts.append(f'<path d="{path(source, target)}" {style} marker-end="url(#cinnpy-arrow)"/>')
        for cluster in self._diagram.clusters:
            width = _node_width(cluster)
            for node in cluster.nodes:
                (x, y), (name, kind) = self._centres[node.buffer], node.labels
                parts += [
                    _rectangle(x - width / 2, y, width, _HEIGHT, f'fill="{_FILLS[node.role]}"'),
                    _text(x, y + 16, name, 'text-anchor="middle" fill="#111" font-weight="bold"'),
                    _text(x, y + 31, kind, 'text-anchor="middle" fill="#444"'),
                ]
        width, height = 2 * self._half_width + 8, max(self._bottom - _GAP, 0)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="{-width / 2:.0f} 0 {width:.0f} {height:.0f}" font-family="monospace" font-size="12">'
            '<marker id="cinnpy-arrow" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6" '
            f'orient="auto"><path d="M0 0L8 4L0 8z" fill="{_GREY}"/></marker>{"".join(parts)}</svg>'
        )


def _node_width(cluster: Cluster) -> float:
    return max(node.width for node in cluster.nodes)


def _rectangle(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" rx="6" stroke="{_GREY}" {style}/>'


def _text(x: float, y: float, text: str, style: str) -> str:
    shown = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(shown)}</text>'
