"""Definitions: what each call of the language means, and the errors that beginners meet."""

import ctypes
import math

import numpy as np
import pytest
from support.checks import (
    PLACES,
    check,
    lowered,
    matrices,
    numbers,
    raises,
    refused,
    schedule,
    spread,
    target_of,
    vectors,
)

import cinnpy as cn
from cinnpy.ir.expr import Select
from cinnpy.ir.expr.walk import loads, postorder
from cinnpy.ir.nodes.stmt import For, If, Store

m, n = cn.Var("m"), cn.Var("n")
V, M = cn.placeholder((n,), name="V"), cn.placeholder((m, n), name="M")


def test_sizes_are_read_off_extents_that_are_linear_in_them():
    A = cn.placeholder((2 * n + 1,), name="A")
    B = cn.compute((n,), lambda i: A[2 * i] - A[2 * i + 2], name="B")
    kernel = check(schedule(A, B), lambda a: a[:-1:2] - a[2::2], *vectors(1, 3, 11))
    with raises(cn.ArgumentError, "A"):
        kernel(numbers(4))


def test_scalar_arguments_and_sizes_as_values():
    alpha, count = cn.Var("alpha", np.float32), cn.Var("count")
    B = cn.compute((count, n), lambda i, j: V[j] * alpha + i * n, name="B")
    s = schedule(V, alpha, count, B)
    check(s, lambda v, a, c: v * a + np.arange(c)[:, None] * len(v), (numbers(5), 0.5, 3), (numbers(2), -1.0, 0))


def test_a_scalar_tensor_is_read_with_no_indices():
    S, r = cn.placeholder((), name="S"), cn.reduce_axis(n)
    total = cn.compute((), lambda: cn.reduce_sum(V[r], r) * S[()])
    check(schedule(V, S, total), lambda v, s: v.sum() * s, (numbers(7), numbers()), (numbers(0), numbers()))


def test_a_shape_may_be_an_expression_of_sizes():
    flat = cn.compute((m * n,), lambda f: M[f // n, f % n])
    half = cn.compute(((n + 1) // 2,), lambda i: V[2 * i])
    check(schedule(M, flat), np.ravel, *matrices((3, 5), (0, 4), (4, 0)))
    check(schedule(V, half), lambda v: v[::2], *vectors(0, 1, 6, 7))


def test_a_reduction_inside_an_expression_is_a_stage_over_the_indices_that_it_uses():
    r = cn.reduce_axis(n)
    B = cn.compute((m, n), lambda i, j: M[i, j] - cn.reduce_max(M[i, r], r, name="top"), name="B")
    s = schedule(M, B)
    assert [block.name for block in s.get_all_blocks()] == ["top", "B"]
    assert [loop.name for loop in s.get_loops("top")] == ["i", "r"]
    check(s, lambda a: a - a.max(1, keepdims=True), (numbers(3, 5, high=0),))


def test_reductions_nest_and_take_a_list_of_axes():
    p, q = cn.reduce_axis(m), cn.reduce_axis(n)
    nested = cn.compute((), lambda: cn.reduce_min(cn.reduce_sum(M[p, q], q), p))
    product = cn.compute((), lambda: cn.reduce_prod(cn.where(M[p, q] > 0, 2.0, -1.0), [p, q]))
    where = cn.compute((), lambda: cn.reduce_argmax(M[p, q], [q, p]))

    def reference(a):
        return a.sum(1).min(), np.where(a > 0, 2.0, -1.0).prod(), a.T.argmax()

    check(schedule(M, nested, product, where), reference, *matrices((4, 6), (1, 1)))


def test_an_extent_may_depend_on_an_index_and_a_negative_one_is_empty():
    def before(i):
        r = cn.reduce_axis(i - 1)
        return cn.reduce_sum(V[r], r)

    check(schedule(V, cn.compute((n,), before)), lambda v: [v[: max(i - 1, 0)].sum() for i in range(6)], *vectors(6))


def test_an_empty_row_of_a_ragged_maximum_gives_the_identity():
    lengths = cn.placeholder((m,), "int32")

    def over_prefixes(reduce):
        return cn.compute((m,), lambda i: reduce(V[r := cn.reduce_axis(lengths[i])], r))

    s = schedule(V, lengths, over_prefixes(cn.reduce_max), over_prefixes(cn.reduce_argmax))
    check(s, lambda *_: ([-np.inf, -3, -1], [-1, 0, 1]), (np.float32([-3, -1, -2]), np.int32([0, 1, 3])))


def test_a_where_guards_the_loads_of_a_reduction():
    r = cn.reduce_axis(3)
    B = cn.compute((n,), lambda i: cn.where(i + 2 < n, cn.reduce_sum(V[i + r], r), -1.0))

    def reference(v):
        return [v[i : i + 3].sum() if i + 2 < len(v) else -1 for i in range(len(v))]

    check(schedule(V, B), reference, *vectors(1, 2, 7))


def concatenation(target="cpu"):
    W = cn.placeholder((m,), name="W")
    C = cn.compute((n + m + n,), lambda i: cn.where(i < n, V[i], cn.where(i < n + m, W[i - n], -V[i - n - m])), "C")
    return schedule(V, W, C, target=target)


def branches_in(body):
    stores = [stmt for stmt in body if isinstance(stmt, Store)]
    values = [node for node in postorder(x.value for x in stores) if isinstance(node, Select)]
    masks = [load for load in loads(x.value for x in stores) if load.mask is not None]
    return values + masks + [stmt for stmt in body if isinstance(stmt, If)]


PIECES = [(numbers(a), numbers(b, seed=1)) for a, b in [(0, 0), (0, 3), (3, 0), (9, 20)]]


@pytest.mark.parametrize("step", [None, "parallel"])
def test_a_concatenation_becomes_separate_loops_with_no_test_inside(step):
    s = concatenation()
    if step:
        s.parallel(*s.get_loops("C"))
    assert [branches_in(loop.body) for loop in lowered(s, For)] == [[], [], []]
    check(s, lambda v, w: np.concatenate([v, w, -v]), *PIECES)


def test_a_vectorized_concatenation_has_a_loop_with_no_test_for_each_piece():
    s = concatenation()
    s.vectorize(*s.get_loops("C"), 8)
    assert sum(loop.kind == "vectorize" and not branches_in(loop.body) for loop in lowered(s, For)) >= 3
    check(s, lambda v, w: np.concatenate([v, w, -v]), *PIECES)


@pytest.mark.parametrize("place", PLACES)
def test_cumsum(place):
    counts = cn.placeholder((m, n), "int8", name="counts")
    down, along = cn.cumsum(M, 0, name="down"), cn.cumsum(counts, -1, name="along")
    assert along.dtype == "int64"
    s = schedule(M, counts, down, along, target=target_of(place))
    s.reorder(s.get_loops(down)[::-1])
    spread(s, down, along)
    calls = [(numbers(*x), numbers(*x, dtype="int8", low=100, high=127)) for x in [(5, 11), (0, 3), (3, 0)]]
    check(s, lambda a, c: (a.cumsum(0), c.cumsum(1, np.int64)), *calls, place=place)


def test_a_scan_is_one_pass_and_keeps_its_order():
    s = schedule(M, cn.cumsum(M, 0, name="S"))
    i, j = s.get_loops("S")
    with refused(s, "must run in order"):
        s.parallel(i)
    outer, inner = s.split(i, [-1, 3])
    with refused(s, "depends on the order"):
        s.reorder([inner, outer])
    s.vectorize(j, 4)
    check(s, lambda a: a.cumsum(0), *matrices((7, 6), (1, 1)))


ROWS, BINS = cn.placeholder((m,), "int32", name="rows"), cn.placeholder((n,), "int32", name="bins")
COUNTS = [(numbers(5, dtype="int32"), numbers(size, dtype="int32", low=-5, high=5)) for size in (0, 1, 203)]


def histogram(target="cpu"):
    return schedule(BINS, ROWS, cn.scatter_add(BINS, (m,), lambda i: ((ROWS[i],), 1), name="H"), target=target)


def counted(bins, rows):
    return bins + np.bincount(rows % len(bins), minlength=len(bins))


@pytest.mark.parametrize("how", ["serial", "parallel", "vectorize", "rfactor"])
def test_scatter_add_is_atomic_only_where_it_is_concurrent(how):
    s = histogram()
    outer, inner = s.split(*s.get_loops("H"), [4, -1] if how == "rfactor" else [-1, 8])
    if how == "rfactor":
        s.rfactor(outer)
    if how == "vectorize":
        s.vectorize(inner)
    elif how != "serial":
        s.parallel(outer)
    assert any(store.atomic for store in lowered(s, Store)) == (how in ("parallel", "vectorize"))
    kernel = check(s, counted, *COUNTS)
    with raises(cn.ArgumentError, "H writes H at an index that is out of range"):
        kernel(COUNTS[0][0], np.array([0, 5], np.int32))


def test_columns_of_a_scatter_add_run_in_parallel_without_atomics():
    base = cn.placeholder((4, n), name="base")
    s = schedule(base, ROWS, M, cn.scatter_add(base, (m, n), lambda i, j: ((ROWS[i], j), M[i, j]), name="S"))
    s.parallel(s.get_loops("S")[1])
    assert not any(store.atomic for store in lowered(s, Store))

    def reference(base, rows, values):
        np.add.at(result := base.copy(), rows, values)
        return result

    check(s, reference, (numbers(4, 5), numbers(9, dtype="int32", low=0, high=4), numbers(9, 5)))


@pytest.mark.parametrize("place", PLACES)
def test_the_last_duplicate_of_a_scatter_wins(place):
    base = cn.placeholder((4, n), name="base")
    S = cn.scatter(base, (m, n), lambda i, j: ((ROWS[i], j), M[i, j]), name="S")
    s = schedule(base, ROWS, M, S, target=target_of(place))
    i, j = s.get_loops(S)
    with refused(s, "the last write to an element wins"):
        s.parallel(i) if place == "cpu" else s.bind(i, "threadIdx.x")
    s.reorder([j, i])
    spread(s, "S_base", S)

    def reference(base, rows, values):
        result = base.copy()
        for row, value in zip(rows, values, strict=True):
            result[row] = value
        return result

    check(s, reference, (numbers(4, 11), np.array([2, 0, -2, 0], np.int32), numbers(4, 11, seed=1)), place=place)


FLOATS = ctypes.POINTER(ctypes.c_float)


@ctypes.CFUNCTYPE(None, FLOATS, ctypes.c_int64, FLOATS)
def sort(source, length, result):
    for position, value in enumerate(sorted(source[:length])):
        result[position] = value


def test_an_extern_stage_calls_a_c_function_between_others():
    P = cn.compute((n,), lambda i: V[i] * 2, name="P")
    E = cn.extern((n,), "float32", [P, n], sort, name="E")
    s = schedule(V, cn.compute((n,), lambda i: E[i] + i, name="B"))
    with refused(s, "must be stored"):
        s.compute_inline(P)
    with refused(s, "a call of a C function"):
        s.compute_at(E, *s.get_loops("B"))
    s.vectorize(*s.get_loops(P), 4)
    check(s, lambda v: np.sort(v * 2) + np.arange(len(v)), *vectors(0, 9))
    with raises(cn.DefinitionError, "only the CPU"):
        cn.lower("f", [V, E], target="cuda")
    with raises(cn.DefinitionError, "takes 3 arguments, but would be given 2"):
        cn.extern((n,), "float32", [P], sort)


def test_python_s_round_and_divmod():
    x = np.array([0.5, 2.5, -1.5, 7.25], np.float32)
    Y = cn.compute((n,), lambda i: round(V[i]) + 10 * divmod(round(i) - 1, 2)[0] + 100 * divmod(V[i], 2)[1])
    expected = x.round() + 10 * (np.arange(-1, 3) // 2) + 100 * (x % 2)
    assert cn.interpret(cn.lower("builtins", [V, Y]))(x).tolist() == expected.tolist()


LOOSE = cn.reduce_axis(n, name="r")


@pytest.mark.parametrize(
    ("fn", "lesson"),
    [
        (lambda i: V[i] if V[i] > 0 else 0.0, "cn.where"),
        (lambda i: max(V[i], 0.0), "cn.maximum"),
        (lambda i: cn.where(0 <= i < n, V[i], 0.0), "(0 <= i) & (i < n)"),
        (lambda i: math.exp(V[i]), "cn.exp"),
        (lambda i: np.exp(V[i]), "cn.exp"),
        (lambda i: round(V[i], 2), "only to a whole number"),
        (lambda i: sum(V[k] for k in range(n)), "cn.reduce_axis"),
        (lambda i: [1.0, 2.0][i], "placeholder"),
        (lambda i: V[i] + np.ones(3), "placeholder"),
        (lambda i: M[i], "M has 2 axes, but was given 1 index"),
        (lambda i: V[i, i], "as in V[i]"),
        (lambda i: V[i / 2], "Divide with //"),
        (lambda i: V[1.0], "must be an integer"),
        (lambda i: V[LOOSE], "reduction axis outside its reduction"),
        (lambda i: cn.reduce_sum(V[LOOSE], LOOSE) + LOOSE, "reduction axis outside its reduction"),
        (lambda i: cn.reduce_sum(V[i], i), "cn.reduce_axis"),
        (lambda i: cn.reduce_sum(V[LOOSE], [LOOSE, LOOSE]), "twice"),
        (lambda i: V + 1, "Index it"),
        (lambda i: V, "Index it"),
        (lambda i: None, "Is a `return` missing?"),
        (lambda i, j: V[i], "one index for each axis, which is 1"),
        (lambda i: cn.cast(V[i], "float128"), "float128"),
        (lambda i: cn.const(300, "int8"), "cn.cast"),
        (V, "needs a function"),
    ],
)
def test_a_mistake_gets_an_error_that_teaches(fn, lesson):
    with raises(cn.DefinitionError, lesson):
        cn.compute((n,), fn)


@pytest.mark.parametrize(
    ("shape", "lesson"), [((-1,), "negative"), ((2.5,), "integer"), ((V[0].astype("int64"),), "Vars only")]
)
def test_a_bad_shape_is_refused(shape, lesson):
    with raises(cn.DefinitionError, lesson):
        cn.placeholder(shape)


NAMES = ["int", "asm", "threadIdx", "expf", "größe", "a b*/", "{0}", "s", 'x"\n', "twin", "twin"]


@pytest.mark.parametrize("place", PLACES)
def test_any_text_is_a_name(place):
    size = cn.Var("for")
    tensors = [cn.placeholder((size,), name="twin")]
    for name in NAMES:
        last, r = tensors[-1], cn.reduce_axis(2, name=name)
        tensors.append(cn.compute((size,), lambda int: cn.reduce_sum(last[int] + r, r), name=name))  # noqa: B023
    s, again = (cn.Schedule(cn.lower("a b*/", [tensors[0], tensors[-1]], target_of(place))) for _ in range(2))
    assert len({s.get_block(tensor) for tensor in tensors[1:]}) == len(NAMES)
    for tensor in tensors[1:]:
        s.split(s.get_loops(tensor)[-1], [-1, 2])
    spread(s, *tensors[1:])
    compile(str(s), "printed", "exec")
    exec(str(cn.Trace.from_json(s.trace.to_json())), {"s": again})
    assert str(again) == str(s)
    check(s, lambda a: (a + 1) * 2 ** len(NAMES) - 1, *vectors(9), place=place)
