"""Each form of vector access and control flow, on arrays that lie against forbidden pages."""

import numpy as np
import pytest
from support.llvm import HOST, RUNNABLE, Compiled, assembly, at, buffer, f32, fenced, lanes, loop, program, put

from cinnpy.ir.expr import ZERO, Const, IndexOp, Var, index
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, INT64
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.operators import apply, cast, in_range
from cinnpy.ir.nodes.stmt import Allocate, Check, If, Prefetch

SHAPES = [("float32", 8), ("uint8", 32), ("float64", 3), ("int16", 13), ("float32", 1), ("int32", 12)]
machines = pytest.mark.parametrize("machine", RUNNABLE, ids=lambda machine: machine.cpu)

# From the element's number, their count and another size, to a position.
PATTERNS = {
    "same": lambda i, n, m: i,
    "reversed": lambda i, n, m: n - 1 - i,
    "every second": lambda i, n, m: 2 * i,
    "every third, backwards": lambda i, n, m: 3 * (n - 1 - i),
    "far apart": lambda i, n, m: 37 * i,
    "symbolic stride": lambda i, n, m: i * m,
    "repeated": lambda i, n, m: i // 2,
    "clamped": lambda i, n, m: index.minimum(index.maximum(i - 2, 0), m),
    "fused rows": lambda i, n, m: i // m * (m + 1) + i % m,
    "fused, unsigned": lambda i, n, m: IndexOp("div", (i, m)) * (m + 2) + IndexOp("rem", (i, m)),
    "wrapped": lambda i, n, m: (i - 3) % 11,
    "square": lambda i, n, m: i * i,
    "constant": lambda i, n, m: ZERO,
}


def tiled(n, width, body):
    """Whole vectors, and then a masked one."""

    def vector(tile, guard):
        return lanes(width, lambda lane: guard(tile * width + lane))

    whole = loop(n // width, lambda tile: vector(tile, body))
    return whole, vector(n // width, lambda i: If(index.less(i, n), (body(i),)))


def counts_around(width):
    return sorted({1, max(width - 1, 1), width, width + 1, 3 * width - 1})


@pytest.mark.parametrize(
    ("machine", "dtype", "width"), [*[(HOST, *shape) for shape in SHAPES], (RUNNABLE[-1], "float32", 4)]
)
def test_gathers_and_scatters_touch_only_their_elements(machine, dtype, width):
    n, m, i = Var("n"), Var("m"), Var("i")
    source, dense, scattered = buffer(dtype), buffer(dtype), buffer(dtype)
    for name, pattern in PATTERNS.items():
        gather = tiled(n, width, lambda i, to=pattern: put(dense, i, at(source, to(i, n, m))))
        scatter = tiled(n, width, lambda i, to=pattern: put(scattered, to(i, n, m), at(dense, n - 1 - i)))
        run = Compiled(program([n, m, source, dense, scattered], *gather, *scatter), machine)
        for count in counts_around(width):
            for other, side in ((5, "start"), (2 * width + 1, "end")):
                positions = [evaluate(pattern(i, n, m), {i: k, n: count, m: other}) for k in range(count)]
                data = (np.arange(max(positions) + 1) % 251 + 1).astype(dtype)
                arrays = [fenced(x, side) for x in (data, np.zeros(count, dtype), np.zeros_like(data))]
                assert run(count, other, *arrays) == 0
                expected = np.zeros_like(data)
                for position, value in zip(positions, data[positions][::-1], strict=True):
                    expected[position] = value
                assert arrays[1].tolist() == data[positions].tolist(), (name, count)
                assert arrays[2].tolist() == expected.tolist(), (name, count)


@pytest.mark.parametrize(("dtype", "width"), [("uint8", 256), ("float32", 255), ("float64", 65), ("bool", 100)])
def test_the_widest_vectors(dtype, width):
    n, source, out = Var("n"), buffer(dtype), buffer(dtype)
    run = Compiled(program([n, source, out], *tiled(n, width, lambda i: put(out, i, at(source, n - 1 - i)))))
    for count in counts_around(width):
        data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 200, count).astype(dtype)
        result = fenced(np.zeros_like(data), "end")
        run(count, fenced(data, "start"), result)
        assert result.tolist() == data[::-1].tolist()


@machines
@pytest.mark.parametrize(("dtype", "width"), SHAPES)
def test_a_masked_load_gives_zero_and_reads_nothing(machine, dtype, width):
    n, shift, source, out, one = Var("n"), Var("shift"), buffer(dtype), buffer(dtype), buffer(dtype)

    def body(lane):
        inside = in_range(lane + shift, n)
        return [put(out, lane, at(source, lane + shift, inside)), put(one, lane, at(source, n - 1, inside))]

    run = Compiled(program([n, shift, source, out, one], lanes(width, body)), machine)
    for count in (0, 1, width, width + 2):
        for offset in (-(2**40), -width, -1, 0, 1, count, 2**40):
            for side in ("start", "end"):
                results = np.ones((2, width), dtype)
                run(count, offset, fenced(np.arange(1, count + 1).astype(dtype), side), *results)
                inside = [0 <= lane + offset < count for lane in range(width)]
                assert results[0].tolist() == [(lane + offset + 1) * ok for lane, ok in enumerate(inside)]
                assert results[1].tolist() == [count * ok for ok in inside]


@machines
def test_a_bad_loaded_index_is_skipped_and_reported(machine):
    n, table, picks, out = Var("n"), buffer(), buffer("int32"), buffer()

    def body(i):
        pick = cast(at(picks, i), INT64)
        good = in_range(pick, Const(10))
        return Allocate((), (Check(apply("invert", good), 3), put(out, i, at(table, pick, good))))

    run = Compiled(program([n, table, picks, out], *tiled(n, 8, body)), machine)
    data, chosen, result = np.arange(10, dtype="f"), np.arange(13, dtype="i") % 10, np.zeros(13, "f")
    assert run(13, fenced(data, "end"), fenced(chosen, "end"), result) == 0
    assert result.tolist() == chosen.tolist()
    for position, bad in ((2, 10), (12, -(2**31))):
        spoilt = chosen.copy()
        spoilt[position] = bad
        assert run(13, fenced(data, "end"), spoilt, result) == 3


@pytest.mark.parametrize("step", [1, 0, 3, -1])
def test_a_stride_given_at_run_time(step):
    n, stride, out = Var("n"), Var("stride"), buffer()
    view = buffer(strides=(stride,))
    run = Compiled(program([n, view, out], *tiled(n, 8, lambda i: put(out, i, at(view, i * stride)))))
    data = fenced(np.arange(abs(step) * 18 + 1, dtype="f"), "end")
    given, result = data[::step] if step else np.broadcast_to(data, 19), np.zeros(19, "f")
    run(19, step, given, result)
    assert result.tolist() == given.tolist()


@machines
def test_both_sides_of_a_test_on_data_and_any_byte_is_true(machine):
    flags, out = buffer("bool"), buffer()

    def body(i):
        inner = If(index.less(i, 4), (put(out, i, f32(1)),), (put(out, i, f32(2)),))
        return If(at(flags, i), (inner,), (put(out, i, f32(3)), put(flags, i, Const(True, BOOL))))

    run = Compiled(program([flags, out], lanes(8, body)), machine)
    for given in ([0] * 8, [2] * 8, [1, 0, 128, 0, 0, 255, 0, 4]):
        data, result = np.array(given, np.uint8), np.zeros(8, "f")
        run(data, result)
        assert result.tolist() == [(1 if lane < 4 else 2) if flag else 3 for lane, flag in enumerate(given)]
        assert data.tolist() == [flag or 1 for flag in given]


@machines
@pytest.mark.parametrize("ragged_start", [False, True])
def test_a_loop_whose_bounds_differ_by_lane(machine, ragged_start):
    n, starts, stops, data, out = Var("n"), buffer("int64"), buffer("int64"), buffer(), buffer()

    def row(i):
        total = lambda r: put(out, i, apply("add", at(out, i), at(data, r)))  # noqa: E731
        return loop(at(stops, i), total, start=at(starts, i) if ragged_start else 1)

    run = Compiled(program([n, starts, stops, data, out], *tiled(n, 4, row)), machine)
    first, last = np.array([0, 3, 9, 2, 5, 0, 7]), np.array([4, 3, -5, 10, 6, 10, 9])
    values, result = 2 ** np.arange(10, dtype="f"), np.zeros(7, "f")
    run(7, *[fenced(x, "end") for x in (first, last, values)], result)
    assert result.tolist() == [
        values[a if ragged_start else 1 : max(b, 0)].sum() for a, b in zip(first, last, strict=True)
    ]


@pytest.mark.parametrize("dtype", ["float32", "int8", "float16", "bfloat16"])
def test_atomic_lanes_all_count(dtype):
    n, bins, counts, total = Var("n"), buffer("int64"), buffer(dtype), buffer(dtype)
    one = Const(1, counts.dtype)

    def body(i):
        return Allocate((), (put(counts, at(bins, i), one, atomic=True), put(total, 0, one, atomic=True)))

    run = Compiled(program([n, bins, counts, total], *tiled(n, 8, body)))
    chosen = np.random.default_rng(0).integers(0, 3, 45)
    results = np.zeros(3, counts.dtype.numpy), np.zeros(1, counts.dtype.numpy)
    run(45, fenced(chosen, "end"), *results)
    assert [x.tolist() for x in results] == [np.bincount(chosen).tolist(), [45]]


@pytest.mark.parametrize("size", [9, 100_000])
def test_masked_stores_to_a_private_buffer_keep_its_other_elements(size):
    shift, out, private = Var("shift"), buffer(), buffer(size=size)
    fill = loop(size, lambda i: put(private, i, f32(-1)))
    masked = lanes(16, lambda k: If(in_range(k + shift, Const(size)), (put(private, k + shift, cast(k, FLOAT32)),)))
    copy = loop(size, lambda i: put(out, i, at(private, i)))
    run = Compiled(program([shift, out], Allocate((private,), (fill, masked, copy))))
    for offset in (-16, -15, -3, size - 1, size):
        result, lane = np.zeros(size, "f"), np.arange(size) - offset
        run(offset, result)
        np.testing.assert_array_equal(result, np.where((lane >= 0) & (lane < 16), lane, -1))


@pytest.mark.parametrize("read_guard", ["same", "wider", "none", "shifted"])
@pytest.mark.parametrize("write_guard", ["fixed", "changing", "ragged"])
def test_a_private_tile_keeps_every_lane_that_is_read(write_guard, read_guard):
    n, out, tile = Var("n"), buffer(), buffer(size=16)

    def update(r, k):
        store = put(tile, k, apply("add", at(tile, k), f32(1)))
        inner = {"fixed": store, "changing": If(index.less(r, k), (store,)), "ragged": loop(k % 2, lambda _: store)}
        return If(index.less(k, n), (inner[write_guard],))

    def copy(k):
        limit = {"wider": n + 2, "none": Const(8)}.get(read_guard, n)
        return If(index.less(k, limit), (put(out, k, at(tile, k + (read_guard == "shifted"))),))

    fill = loop(2, lambda row: lanes(8, lambda k: put(tile, 8 * row + k, f32(10))))
    body = fill, loop(3, lambda r: lanes(8, lambda k: update(r, k))), lanes(8, copy)
    result = np.zeros(8, "f")
    Compiled(program([n, out], Allocate((tile,), body)))(5, result)
    added = {"fixed": [3] * 5, "changing": [0, 1, 2, 3, 3], "ragged": [0, 3, 0, 3, 0]}[write_guard] + [0] * 3
    shown = {"same": added[:5], "wider": added[:7], "none": added, "shifted": added[1:6]}[read_guard]
    assert result.tolist() == [10 + x for x in shown] + [0] * (8 - len(shown))


def transposing(dtype, width, columns):
    pitch, source, out = Var("pitch"), buffer(dtype), buffer(dtype)
    stores = [lanes(width, lambda k, c=c: put(out, c * width + k, at(source, k * pitch + c))) for c in range(columns)]
    return program([pitch, source, out], Allocate((), tuple(stores)))


@pytest.mark.parametrize(
    ("dtype", "width", "columns"),
    [
        ("float32", 8, 8),
        ("float32", 16, 13),
        ("float64", 4, 4),
        ("uint8", 16, 16),
        ("int16", 16, 28),
        ("bool", 12, 4),
        ("int64", 32, 36),
    ],
)
def test_transposed_tiles(dtype, width, columns):
    data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 250, (width, columns + 3)).astype(dtype)
    result = np.zeros((columns, width), dtype)
    Compiled(transposing(dtype, width, columns))(columns + 3, fenced(data.ravel()[:-3], "end"), result)
    assert result.tolist() == data[:, :columns].T.tolist()


def test_a_transposed_tile_is_not_read_element_by_element():
    text = assembly(transposing("float32", 8, 8), "haswell")
    assert "vmovss" not in text
    assert "vinsertps" not in text


def test_a_prefetch_may_be_anywhere():
    source, out = buffer(), buffer()
    hints = lanes(32, lambda k: [Prefetch(at(source, k + 2**40)), Prefetch(at(source, -9)), put(out, k, f32(1))])
    result = np.zeros(32, "f")
    assert Compiled(program([source, out], hints))(fenced(result, "start"), result) == 0
    assert result.all()
    assert assembly(program([source, out], hints), "haswell").count("prefetcht0") == 3


@machines
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_lanes_at_drawn_offsets_under_a_known_mask(machine, dtype):
    rng = np.random.default_rng(0)
    source, dense, scattered = buffer(dtype), buffer(dtype), buffer(dtype)
    for _ in range(6):
        width, row = int(rng.integers(2, 70)), int(rng.integers(1, 9))
        first, stop = sorted(rng.choice(width + 1, 2, replace=False).tolist())
        along, across = rng.choice([1, 1, 2, 3, 40, -1]).item(), rng.choice([0, 1, row, row + 2, 50]).item()

        def position(k, row=row, along=along, across=across):
            return k % row * along + k // row * across

        places = [position(k) for k in range(first, stop)]

        def body(k, first=first, stop=stop, low=min(places), position=position):  # noqa: B008
            copies = put(dense, k, at(source, position(k) - low)), put(scattered, position(k) - low, at(dense, k))
            return If(in_range(k - first, Const(stop - first)), copies)

        data = (np.arange(max(places) - min(places) + 1) % 251 + 1).astype(dtype)
        run, places = (
            Compiled(program([source, dense, scattered], lanes(width, body)), machine),
            places - np.min(places),
        )
        for side in ("start", "end"):
            arrays = [fenced(x, side) for x in (data, np.zeros(width, dtype), np.zeros_like(data))]
            run(*arrays)
            assert arrays[1].tolist() == [*[0] * first, *data[places], *[0] * (width - stop)]
            assert arrays[2].tolist() == (data * np.isin(np.arange(data.size), places)).tolist()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_columns_are_stored_by_rows(dtype):
    rng = np.random.default_rng(1)
    source, out = buffer(dtype), buffer(dtype)
    for _ in range(8):
        width, columns, gap = int(rng.choice([4, 8, 12, 16, 32])), int(rng.integers(2, 20)), int(rng.choice([0, 0, 3]))
        active, pitch = int(rng.choice([width, rng.integers(1, width)])), columns + gap

        def column(c, width=width, active=active, pitch=pitch):
            return lanes(
                width, lambda k: If(index.less(k, active), (put(out, k * pitch + c, at(source, c * width + k)),))
            )

        data = rng.integers(1, 250, (columns, width)).astype(dtype)
        result = fenced(np.zeros(active * pitch - gap, dtype), "end")
        Compiled(program([source, out], Allocate((), tuple(map(column, range(columns))))))(data, result)
        assert result.tolist() == np.pad(data.T[:active], [(0, 0), (0, gap)]).ravel()[: result.size].tolist()
