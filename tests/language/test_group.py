"""Tensor groups: order, control dependences and shared buffers."""

import networkx as nx
import numpy as np
import pytest
from support.checks import check, numbers, raises, refused, schedule, vectors

import cinnpy as cn

n = cn.Var("n")
A = cn.placeholder((n,), name="A")
B = cn.compute((n,), lambda i: A[i] + 1, name="B")
C = cn.compute((n,), lambda i: A[i] * 2, name="C")
D = cn.compute((n,), lambda i: B[i] * C[i], name="D")
E = cn.compute((n,), lambda i: D[n - 1 - i], name="E")
F = cn.compute((n,), lambda i: E[i] - 3, name="F")


def final(a):
    return ((a + 1) * a * 2)[::-1] - 3


def names(tensors):
    return "".join(tensor.name for tensor in tensors)


def test_the_graph_and_its_order():
    group = cn.TensorGroup([F])
    assert isinstance(group.graph, nx.DiGraph)
    assert sorted(map(names, group.graph.edges)) == ["AB", "AC", "BD", "CD", "DE", "EF"]
    assert names(group.topo_order()) == "ABCDEF"
    assert names(cn.TensorGroup([C, B]).topo_order()) == "ACB"


def test_a_control_dependence_orders_the_nests_and_binds_the_schedule():
    group = cn.TensorGroup([F])
    group.ctrl_depend(B, C)
    assert names(group.topo_order()) == "ACBDEF"
    s = schedule(A, F, group=group)
    assert names(s.get_all_blocks()) == "CBDEF"
    with refused(s, "ctrl_depend"):
        s.simple_compute_at(B, *s.get_loops(C))
    with refused(s, "ctrl_depend"):
        s.compute_inline(C)
    check(s, final, *vectors(0, 5))


def test_a_cycle_is_reported_by_name_and_not_kept():
    group = cn.TensorGroup([F])
    with raises(cn.DefinitionError, "B -> D -> E -> B"):
        group.ctrl_depend(B, E)
    with raises(cn.DefinitionError, "B -> B"):
        group.ctrl_depend(B, B)
    assert names(group.topo_order()) == "ABCDEF"


def test_temporaries_that_are_never_live_together_get_one_buffer():
    buffers = cn.TensorGroup([F]).allocate_buffers()
    assert buffers[E] is buffers[B]
    assert len({id(buffers[tensor]) for tensor in (A, B, C, D, F)}) == 5


def test_a_shared_temporary():
    group = cn.TensorGroup([F])
    group.share_buffer(B, D)
    assert group.allocate_buffers()[D].tensors == ("B", "D")
    s = schedule(A, F, group=group)
    assert len(s.module.functions[0].temp_buffers) == 2
    s.vectorize(*s.get_loops(D), 4)
    check(s, final, *vectors(0, 7))


@pytest.mark.parametrize(
    ("outputs", "pair", "reason"),
    [
        ([F], (D, E), "would already have overwritten"),
        ([F], (B, C), "D still needs B"),
        ([B, F], (B, D), "both are outputs"),
        ([F], (B, cn.compute((n,), lambda i: 0.0, name="Z")), "Z is not in this group"),
    ],
)
def test_sharing_is_refused_where_a_value_would_be_lost(outputs, pair, reason):
    group = cn.TensorGroup(outputs)
    with raises(cn.DefinitionError, reason):
        group.share_buffer(*pair)
    assert sorted(edge["kind"] for *_, edge in group.graph.edges(data=True)) == ["data"] * 6


def test_an_output_that_shares_a_placeholder_s_buffer_is_one_argument():
    group = cn.TensorGroup([B, C])
    group.share_buffer(A, B)
    assert names(group.topo_order()) == "ACB"
    s = schedule(B, C, group=group)
    assert [(arg.name, arg.io) for arg in s.module.functions[0].args] == [
        ("n", "input"),
        ("B", "output"),
        ("C", "output"),
    ]
    s.parallel(*s.get_loops(B))
    for run in (cn.build(s), cn.interpret(s)):
        a, c = numbers(9), np.zeros(9, np.float32)
        run(a, c)
        np.testing.assert_array_equal([a, c], [numbers(9) + 1, numbers(9) * 2])
    with raises(cn.DefinitionError, "List only B"):
        schedule(A, B, C, group=group)


def test_only_tensors_make_a_group():
    with raises(cn.DefinitionError, "holds tensors"):
        cn.TensorGroup([n])
    with raises(cn.DefinitionError, "placeholder"):
        cn.TensorGroup(F).ctrl_depend(A, B)
