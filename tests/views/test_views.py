"""Highlighted IR, history, graphs and pictures."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.views import blur, mapped

import cinnpy as cn
from cinnpy import ops

HOSTILE = '<script>alert("$x^$")</script>&'
SVG = "{http://www.w3.org/2000/svg}"


def parsed(markup):
    return ElementTree.fromstring(f"<div>{markup.replace('<details open>', '<details>')}</div>")


def grids(picture):
    """The text form, read back."""
    parts = [part.splitlines() for part in repr(picture).split("\n\n")]
    return {title: np.array([row.replace(".", "-1").split() for row in rows], int) for title, *rows in parts}


def tiled_blur(**options):
    s = blur(**options)
    rows, columns, _, lanes = s.tile(*s.get_loops("by"), 4, 4)
    s.compute_at(s.get_all_blocks()[0], columns)
    s.parallel(rows)
    s.vectorize(lanes)
    return s


def test_html_holds_exactly_the_printed_ir_with_kinds_and_memories_marked():
    s = tiled_blur()
    for shown in (s, s.module, s.module.functions[0]):
        root = parsed(shown._repr_html_())
        assert "".join(root.itertext()) == repr(shown)
        marked = {x.text: x.get("style") for x in root.iter("span") if "background" in x.get("style")}
        assert set(marked) == {"parallel", "vectorized", '"local"'}
        assert len(set(marked.values())) == 3


def test_no_view_lets_a_name_become_markup():
    s = tiled_blur(name=HOSTILE)
    views = [s, s.history(), s.explain(), cn.build(s).profile(np.ones((66, 66), np.float32))]
    X = cn.placeholder((cn.Var(HOSTILE),), name=HOSTILE)
    drawings = [s.graph(), cn.TensorGroup(cn.compute(X.shape, lambda i: X[i], name=HOSTILE))]
    for markup in [view._repr_html_() for view in views] + [drawing._repr_svg_() for drawing in drawings]:
        assert "script" in markup
        assert not any(element.tag.endswith("script") for element in parsed(markup).iter())
    assert s.picture(h=4, w=4)._repr_png_().startswith(b"\x89PNG")


def test_history_has_the_module_on_either_side_of_each_step():
    s, texts = blur(), []
    assert repr(s.history()) == "No steps."
    texts.append(repr(s))
    outer, inner = s.split(s.get_loops("by")[0], [-1, 4])
    texts.append(repr(s))
    with pytest.raises(cn.ScheduleError):
        s.vectorize(outer)
    s.parallel(outer)
    texts.append(repr(s))
    history = s.history()
    assert [repr(history[0].before), *[repr(change.after) for change in history]] == texts
    assert "\n".join(change.code for change in history) == str(s.trace)
    changed = [line.split() for line in repr(history[-1]).splitlines() if line[0] in "+-"]
    assert [(words[0], words[4].split("(")[0]) for words in changed] == [("-", "range"), ("+", "parallel")]
    assert repr(history[1:]) == repr(history[1])
    s.unroll(inner)  # looking has not disturbed the handles
    assert len(s.history()) == 3


def test_history_follows_a_tile_that_a_later_bind_widens(tmp_path, monkeypatch):
    s = mapped((256,), lambda X, i: X[i] + 1, "cuda")
    block, thread = s.split(s.get_loops("Y")[0], [-1, 32])
    s.compute_at(s.cache_read("Y", "X", "shared"), thread)
    s.bind(block, "blockIdx.x")
    s.bind(thread, "threadIdx.x")
    monkeypatch.setenv("CINNPY_DUMP_IR", str(tmp_path))
    assert repr(s.history()[-1].after) == repr(s)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("target", "word"), [("cpu", "nest"), ("cuda", "kernel")])
def test_the_graph_shows_what_fusion_does_to_the_boundaries(target, word):
    s = blur(target)
    assert [line for line in repr(s.graph()).splitlines() if word in line] == [f"{word} 0:", f"{word} 1:"]
    s.compute_at("bx", s.get_loops("by")[0])
    assert [line.split(":")[0] for line in repr(s.graph()).splitlines()] == ["X", f"{word} 0", "  bx", "  by"]


def test_a_group_draws_every_tensor_and_edge_inside_the_image_with_no_overlap():
    q, k, v = (cn.placeholder((2, 16, 4), name=name) for name in "qkv")
    extra = cn.compute((4,), lambda i: q[0, 0, i], name="extra")
    result = ops.attention(q, k, v)
    group = cn.TensorGroup([result, extra])
    group.ctrl_depend(extra, result)
    assert "extra: float32[4] <- q, attention (control)  # output" in repr(group)
    root = ElementTree.fromstring(group._repr_svg_())
    assert len(root.findall(f"{SVG}path")) == group.graph.number_of_edges()
    assert {tensor.name for tensor in group.graph} <= {text.text for text in root.iter(f"{SVG}text")}
    nodes = [x for x in root.iter(f"{SVG}rect") if x.get("stroke-dasharray") is None]
    boxes = [[float(node.get(key)) for key in ("x", "y", "width", "height")] for node in nodes]
    left, top, width, height = map(float, root.get("viewBox").split())
    assert len(boxes) == len(group.graph)
    for position, (x, y, w, h) in enumerate(boxes):
        assert left <= x <= left + width - w
        assert top <= y <= top + height - h
        assert all(x + w <= a or a + c <= x or y + h <= b or b + d <= y for a, b, c, d in boxes[:position])


def test_a_picture_has_the_order_the_task_and_the_recomputation():
    found = grids(tiled_blur().picture(h=8, w=8))
    i, j = np.indices((8, 8))
    assert_array_equal(found["by: order"], (i // 4 * 2 + j // 4) * 40 + 24 + i % 4 * 4 + j % 4)
    assert_array_equal(found["by: parallel iteration"], i // 4)
    assert_array_equal(found["bx: times computed"][:, 0], [1, 1, 1, 1, 2, 2, 1, 1, 1, 1])
    assert repr(tiled_blur().picture(np.ones((10, 10), np.float32))) == repr(tiled_blur().picture(h=8, w=8))


def test_a_picture_leaves_out_what_a_sliding_window_keeps():
    s = blur()
    strip, row = s.split(s.get_loops("by")[0], [-1, 4])
    s.compute_at("bx", row)
    assert_array_equal(grids(s.picture(h=8, w=2))["bx: times computed"][:, 0], [1, 2, 3, 3, 3, 3, 3, 3, 2, 1])
    s.store_at("bx", strip)
    assert_array_equal(grids(s.picture(h=8, w=2))["bx: times computed"][:, 0], [1, 1, 1, 1, 2, 2, 1, 1, 1, 1])


def test_the_interpreter_says_where_an_index_from_data_was_out_of_range():
    table, ids = cn.placeholder((5, 3), name="table"), cn.placeholder((2,), "int64", name="ids")
    module = cn.lower("f", [table, ids, cn.compute((2, 3), lambda i, j: table[ids[i], j], name="Y")])
    with pytest.raises(cn.ArgumentError, match="in block Y, at i = 1, j = 0"):
        cn.interpret(module)(np.ones((5, 3), np.float32), np.array([4, 5]))


def test_a_picture_has_the_gpu_s_blocks_and_threads():
    s = mapped((10,), lambda X, i: X[i] + 1, "cuda")
    block, thread = s.split(s.get_loops("Y")[0], [-1, 4])
    s.bind(block, "blockIdx.x")
    s.bind(thread, "threadIdx.x")
    tile = s.cache_read("Y", "X", "shared")
    s.compute_at(tile, thread)
    s.bind(s.get_loops(tile)[-1], "threadIdx.x")
    found = grids(s.picture())
    assert not any("times" in title for title in found)
    for name in ("X_shared", "Y"):
        assert_array_equal(found[f"{name}: GPU block"][0], np.arange(10) // 4)
        assert_array_equal(found[f"{name}: thread"][0], np.arange(10) % 4)


@pytest.mark.parametrize(("shape", "axis"), [((3, 4), 1), ((5,), 0), ((2, 3, 4, 2), 1), ((0, 3), 1), ((40, 2, 1), 1)])
def test_a_reduction_of_any_rank_is_pictured_once_for_each_element(shape, axis, tmp_path):
    X = cn.placeholder(shape)
    picture = cn.Schedule(cn.lower("f", [X, ops.sum(X, axis)])).picture()
    if count := np.zeros(shape).sum(axis).size:
        (order,) = grids(picture).values()
        assert_array_equal(order.ravel(), np.arange(count))
    picture.save(tmp_path / "picture.svg")
    assert ElementTree.parse(tmp_path / "picture.svg").getroot().tag == f"{SVG}svg"


@pytest.mark.parametrize(
    ("args", "sizes", "message"),
    [
        ((), {"h": 4}, r"picture\(w=8\)"),
        ((), {"h": 4, "n": 4}, "no size called n. It has h, w"),
        ((), {"h": 4, "w": 2.5}, "whole number"),
        ((), {"h": 10**6, "w": 10**6}, "too large"),
        ((np.ones((4, 4), np.float32),), {"h": 2}, "not both"),
        ((np.ones(4, np.float32),), {}, "X"),
    ],
)
def test_a_picture_refuses_what_it_cannot_draw(args, sizes, message):
    with pytest.raises(cn.ArgumentError, match=message):
        blur().picture(*args, **sizes)


def test_without_matplotlib_there_is_text_and_a_hint(monkeypatch, tmp_path):
    with pytest.raises(cn.CinnError, match="cannot be saved"):
        blur().picture(h=2, w=2).save(tmp_path / "missing" / "a.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    picture = blur().picture(h=2, w=2)
    assert "by: order" in repr(picture)
    with pytest.raises(cn.CinnError, match=r"\.\[viz\]"):
        picture.save(tmp_path / "a.png")


def test_importing_cinnpy_loads_no_view():
    code = "import sys, cinnpy; print([x for x in sys.modules if x.startswith(('matplotlib', 'cinnpy.views.'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
