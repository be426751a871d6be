"""The views of tuples, reducers, scans, cycles, skewed loops, folded buffers and host loops."""

import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from support.checks import numbers, schedule

import cinnpy as cn
from cinnpy import cli

m, n, T = cn.Var("m"), cn.Var("n"), cn.Var("T")
X = cn.placeholder((m, n), "int32", name="X")
affine = cn.reducer(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (1, 0), commutative=False, name="affine")


def down(lag=1):
    return cn.recurrence((m, n), "int32", lambda Y, i, j: cn.where(i >= lag, Y[i - lag, j], 0) + X[i, j], name="Y")


def leftwards():
    return cn.recurrence((m, n), "int32", lambda Y, i, j: cn.where(j < n - 1, Y[i, j + 1], 0) + X[i, j], 1, "Y")


def table(slant=0):
    def cell(Y, i, j):
        above = cn.where((i > 0) & (j + slant < n), Y[i - 1, j + slant], 0)
        return cn.maximum(above, cn.where(j > 0, Y[i, j - 1], 0)) + X[i, j]

    return cn.recurrence((m, n), "int32", cell, name="Y")


def solved():
    def element(Y, i, j):
        r = cn.reduce_axis(i, name="r")
        return X[i, j] - cn.reduce_sum(X[r, j] * Y[r, j], r, dtype="int32")

    return cn.recurrence((m, n), "int32", element, name="Y")


def stepped(count=3):
    def step(t, u):
        return cn.compute((m, n), lambda i, j: u[cn.maximum(i - 1, 0), j] - u[i, cn.minimum(j + 1, n - 1)] + u[i, j])

    return cn.iterate(step, X, count, name="Y")


def folded_in_order():
    r, c = cn.reduce_axis(m, name="r"), cn.reduce_axis(n, name="c")
    return cn.compute((), lambda: affine((X[r, c] | 1, X[r, c]), [r, c]), name="Y")[1]


def long_scan():
    flat = cn.compute((m * 4096,), lambda k: X[k // 4096, 0], name="flat")
    return cn.scan(cn.reduce_max, flat, 0, name="Y")


PROGRAMS = {
    "down": down,
    "leftwards": leftwards,
    "table": table,
    "slanted table": lambda: table(1),
    "solved": solved,
    "stepped": stepped,
    "in order": folded_in_order,
    "scan": lambda: cn.scan(affine, (X, X), 1, name="Y")[1],
    "long scan": long_scan,
}


@pytest.fixture(autouse=True)
def four_threads():
    before = cn.get_num_threads()
    cn.set_num_threads(4)
    yield
    cn.set_num_threads(before)


def last_of(Y):
    return cn.compute((), lambda: Y[m - 1, n - 1], name="last")


def grids(picture):
    parts = [part.splitlines() for part in repr(picture).split("\n\n")]
    return {title: np.array([row.split() for row in rows], int) for title, *rows in parts}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_advice_is_legal_and_finds_threads(name, target):
    s = schedule(X, PROGRAMS[name](), target=target)
    plain, sizes = s.module, {"m": 2048, "n": 2048}
    for _ in range(5):
        fixes = [x.fix for x in s.explain(**sizes) if not x.fix.startswith("#") and x.kind != "uncoalesced access"]
        if not fixes:
            break
        exec(fixes[-1], {"s": s})
    is_serial = name == "long scan" and target == "cuda"  # it would take three kernels, which is no one step
    assert is_serial or re.search(r"parallel\(|threadIdx", repr(s))
    assert len(s.history()) == len([x for x in str(s.trace).splitlines() if "get_loops" not in x])
    if target == "cpu":
        x = numbers(*(3, 1) if name == "long scan" else (131, 133), dtype="int32")
        assert np.array_equal(cn.build(s)(x), cn.build(plain)(x))
    elif not is_serial:
        cn.build(s)


@pytest.mark.parametrize(
    ("define", "loops"),
    [(down, ["i"]), (leftwards, ["j"]), (table, ["i", "j"]), (solved, ["i"]), (stepped, ["t"]), (lambda: X + 1, [])],
)
def test_explain_names_exactly_the_loops_that_cannot_be_parallel(define, loops):
    s = schedule(X, define())
    findings = s.explain(m=4, n=4)
    assert re.findall(r"Loop (\w+) carries a dependence: \w+\[.*\] needs", repr(findings)) == loops
    assert all(fact in findings._repr_html_() for fact in findings.facts)


@pytest.mark.parametrize(("lag", "steps"), [(1, "1 step"), (2, "2 steps"), (3, "4 steps"), (7, "8 steps")])
def test_explain_and_the_graph_say_how_far_a_buffer_is_folded(lag, steps):
    s, count = schedule(X, last_of(down(lag))), steps.split()[0]
    assert f"Y is folded to {steps} of its axis 0: it is stored as int32[{count}, n]." in s.explain().facts
    assert f"alloc(int32[{count}, n]" in repr(s)
    assert f"Y: int32[m, n] folded to {count} <- Y (carried), X" in repr(s.graph())


def test_explain_says_when_a_buffer_is_not_folded():
    assert "Y is stored whole, as an output." in schedule(X, down()).explain().facts
    assert "Y is not folded: it is stored as int32[m, n]." in schedule(X, down() + 1).explain().facts
    assert "Loop i1 carries the running result of the scan Y." in schedule(X, PROGRAMS["scan"]()).explain().facts


def test_a_host_loop_is_shown_with_its_kernels():
    s = schedule(X, T, stepped(T), target="cuda")
    for block in s.get_all_blocks():
        *_, i, j = s.get_loops(block)
        s.bind(i, "blockIdx.x")
        s.bind(j, "threadIdx.x")
    assert "The host runs loop t, and launches 2 kernels in each step." in s.explain().facts
    assert re.findall(r"^kernel.*", repr(s.graph()), re.MULTILINE) == ["kernels 0 to 1, for each t:", "kernel 2:"]
    assert grids(s.picture(m=2, n=3, T=2))["Y_steps: thread"].tolist() == [[0, 1, 2]] * 4


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_a_cycle_has_a_back_edge(name):
    Y = PROGRAMS[name]()
    for graph in (schedule(X, Y).graph(), cn.TensorGroup(Y)):
        count = name not in ("in order", "scan", "long scan")
        assert repr(graph).count("(carried)") == count
        paths = ElementTree.fromstring(graph._repr_svg_()).findall("{*}path")
        assert sum(path.get("stroke") != "#858c96" for path in paths) == count


def test_the_results_of_one_block_are_drawn_together():
    first, second = cn.scan(affine, (X, X), 1, name="Y")
    assert repr(cn.TensorGroup([first, second])).splitlines()[1:] == [
        "kernel/nest 0:",
        "  Y_0: int32[m, n] <- X  # output",
        "  Y_1: int32[m, n] <- X  # output",
    ]


@pytest.mark.parametrize(("tile", "factor"), [(1, 1), (1, 2), (2, 1), (3, 1)])
def test_the_picture_of_a_skewed_nest_shows_the_wavefront(tile, factor):
    s = schedule(X, table())
    i, j = s.get_loops("Y") if tile == 1 else s.tile(*s.get_loops("Y"), tile, tile)[:2]
    i, waves = s.skew(i, j, factor)
    assert list(grids(s.picture(m=5, n=7))) == ["Y: order"]  # a skew alone changes no order
    s.reorder([waves, i])
    picture, (rows, columns) = s.picture(m=5, n=7), np.indices((5, 7)) // tile
    order, wave = grids(picture).values()
    assert np.array_equal(wave, rows * factor + columns)
    assert np.all(np.diff(wave.ravel()[order.ravel().argsort()]) >= 0)


def test_a_picture_of_time_tiles_is_drawn():
    s = schedule(X, stepped())
    s.compute_inline("Y_before")
    t, i, _ = s.get_loops("Y_steps")
    tiles, rows = s.split(s.skew(t, i, 1)[1], [-1, 4])
    s.reorder([tiles, t, rows])
    picture = s.picture(m=6, n=2)
    assert grids(picture)["Y_steps: wavefront"][:, 0].tolist() == [(t + i) // 4 for t in range(3) for i in range(6)]
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_the_profile_counts_a_folded_buffer_at_its_stored_size():
    profile = cn.build(schedule(X, last_of(down()))).profile(numbers(64, 32, dtype="int32"))
    assert profile.total.bytes == 4 * (64 * 32 + 32 + 2)


def test_the_command_dumps_a_skewed_recurrence(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CINNPY_CACHE", "0")
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr("sys.path", [*sys.path])
    (script := tmp_path / "wave.py").write_text(
        "import cinnpy as cn\n"
        "Y = cn.recurrence((8, 8), 'int32', lambda Y, i, j: cn.where(i > 0, Y[i - 1, j], 1) + 1, name='Y')\n"
        "s = cn.Schedule(cn.lower('f', [Y]))\n"
        "s.skew(*s.get_loops(Y), 1)\n"
        "cn.build(s)\n"
    )
    cli.main(["dump", str(script)])
    assert "for j_skewed in range(15):" in capsys.readouterr().out
