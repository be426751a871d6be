"""Updates a graph's inputs, such as key-value caches, in place.

PyTorch traces `cache[i] = x` as a scatter into a copy, and a `copy_` of all of that back into the input.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import fx

from cinnpy.pytorch.emitting import Call
from cinnpy.pytorch.metadata import described
from cinnpy.pytorch.partition import Partition, Segment, writes_input
from cinnpy.pytorch.translation import IN_PLACE, value_of

aten = torch.ops.aten
# None of them adds, so each may be run again after it has failed halfway.
_SCATTERS = (
    aten.index_copy.default,
    aten.index_put.default,
    aten.scatter.src,
    aten.slice_scatter.default,
    aten.select_scatter.default,
)


def _updates(graph: fx.Graph) -> Iterator[tuple[fx.Node, fx.Node, fx.Node]]:
    """Each input that is replaced by a scatter into itself, with that scatter and the final copy."""
    for copy in filter(writes_input, graph.find_nodes(op="call_function", target=aten.copy_.default)):
        old, new = copy.all_input_nodes[0], copy.all_input_nodes[-1]
        if new.target is aten.copy.default and new.args[0] is old:  # the model's own `copy_`
            new = new.all_input_nodes[-1]
        adds = new.target is aten.index_put.default and any([*new.args[3:], *new.kwargs.values()])
        is_update = new.target in _SCATTERS and new.args[0] is old and not adds and not copy.users
        if is_update and value_of(old).is_cpu and described(value_of(old)) == described(value_of(new)):
            yield old, new, copy


def mark_scatters_in_place(graph: fx.Graph) -> None:
    for old, new, copy in _updates(graph):
        new.meta[IN_PLACE], copy.args = True, (old, new)
    graph.eliminate_dead_code()


def overwrite_inputs(graph: fx.Graph, partition: Partition, calls: Mapping[Segment, Call]) -> set[fx.Node]:
    """Gives each scatter its input's memory, if nothing needs the old value later. Returns the needless copies."""
    done = set()
    for old, new, copy in _updates(graph):
        segment = partition.segment_of(new)
        if segment is None or segment not in calls or old not in (arguments := calls[segment].subgraph.arguments):
            continue
        # An eager operator, or the caller, might keep a view of either.
        before, after = (
            [partition.segment_of(x) for x in partition.readers(each) if x is not copy] for each in (old, new)
        )
        if not all(x and x.is_fused for x in before + after) or any(
            x and x.position > segment.position for x in before
        ):
            continue
        if calls[segment].kernel.may_overwrite(arguments.index(old), arguments.index(new)):
            calls[segment].homes[new] = old
            done.add(copy)
    return done
