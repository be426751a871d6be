"""Small cases of faults that the fuzzer, or a user, once found. Each runs under all of the fuzzer's checks."""

import numpy as np
import pytest

import cinnpy as cn
from fuzzing.programs import Program
from fuzzing.trial import replay


def run(definitions, steps, target="cpu", limits=None, outputs=("Y",)):
    """The steps that were refused, of a program from X to Y."""
    sizes = [{"m": 5, "n": 7}, {"m": 1, "n": 1}, {"m": 8, "n": 12}]
    text = "\n".join(line.strip() for line in definitions.split("\n"))
    trial = replay(Program(text, list(outputs), {"X": ("-9", "10"), **(limits or {})}, sizes, target), steps)
    assert trial.counts["built", target]
    return [step for step in steps if step not in trial.steps]


def test_a_reader_is_refused_inside_a_reduction_loop_of_one_iteration():
    program = """X = cn.placeholder((8, 3), "int32", "X")
    Y = cn.compute((8,), lambda i: cn.reduce_sum(X[i, (r := cn.reduce_axis(3, "r"))], [r]), "Y")"""
    steps = ["s.split(loop('Y', 1), [-1, 4])", "s.rfactor(loop('Y', 2))", "s.reverse_compute_at('Y', loop('Y_rf', 2))"]
    assert run(program, steps) == steps[-1:]


@pytest.mark.parametrize("extent", ["L[i]", "cn.minimum(i + 1, n)"])
@pytest.mark.parametrize("then", ["s.parallel(loop('Y', 0))", "s.rfactor(loop('Y', 2))", "s.unroll(loop('Y', 2))"])
def test_a_reduction_whose_extent_varies_can_be_split(extent, then):
    program = f"""X = cn.placeholder((m, n), "float32", "X")
    L = cn.placeholder((m,), "int64", "L")
    Y = cn.compute((m,), lambda i: cn.reduce_sum(X[i, (r := cn.reduce_axis({extent}, "r"))], [r]), "Y")"""
    assert not run(program, ["s.split(loop('Y', 1), [-1, 4])", then], limits={"L": ("-1", "n + 1")})


def test_private_copies_of_a_scatter_keep_a_negative_zero():
    base = cn.placeholder((3,), name="base")
    total = cn.scatter_add(base, (4,), lambda i: ((i // 4,), 1.0), "total")
    s = cn.Schedule(cn.lower("f", [base, total]))
    s.rfactor(s.split(s.get_loops(total)[0], [2, 2])[0])
    result = cn.build(s)(np.full(3, -0.0, np.float32))
    assert result.tobytes() == np.array([4, -0.0, -0.0], np.float32).tobytes()


def test_a_tile_that_is_filled_from_its_own_loop_cannot_be_double_buffered():
    x = cn.placeholder((32,), name="X")
    p = cn.compute((32,), lambda i: x[i] + 1, "P")
    y = cn.compute((32,), lambda i: p[i] * 2, "Y")
    s = cn.Schedule(cn.lower("f", [x, y], "cuda"))
    outer, _ = s.split(s.get_loops(y)[0], [-1, 8])
    tile = s.cache_read(y, p, "shared")
    s.compute_at(tile, outer)
    s.compute_at(p, outer)
    with pytest.raises(cn.ScheduleError, match="cannot be filled an iteration early"):
        s.double_buffer(tile)


def test_a_consumer_can_follow_tiles_that_straddle_rows_of_symbolic_length():
    program = """X = cn.placeholder((m, n), "float32", "X")
    P = cn.compute((m, n), lambda i, j: X[i, j] * 2, "P")
    Y = cn.compute((m, n), lambda i, j: P[i, j] + 1, "Y")"""
    steps = ["s.split(s.fuse(s.get_loops('P')), [-1, 8])", "s.reverse_compute_at('Y', loop('P', 0))"]
    assert not run(program, [*steps, "s.parallel(loop('P', 0))"])


def test_threads_cannot_share_out_a_tile_in_a_loop_that_they_run_unequally_often():
    x = cn.placeholder((4,), name="X")
    y = cn.compute((4,), lambda i: cn.reduce_sum(x[i + (r := cn.reduce_axis(2 - i))] * x[i], r), "Y")
    s = cn.Schedule(cn.lower("f", [x, y], "cuda"))
    _, thread, _ = s.split(s.get_loops(y)[0], [-1, 4, 4])
    s.bind(thread, "threadIdx.x")
    tile = s.cache_read(y, x, "shared")
    s.compute_at(tile, s.get_loops(y)[-1])
    assert cn.interpret(s)(np.array([1, 2, 3, 4], np.float32)).tolist() == [3, 4, 0, 0]
    s.bind(s.get_loops(tile)[-1], "threadIdx.x")
    with pytest.raises(cn.ScheduleError, match="depends on two loops"):
        cn.build(s)


def test_a_tile_in_a_ragged_loop_is_no_larger_than_its_tensor():
    x, lengths = cn.placeholder((cn.Var("n"),), name="X"), cn.placeholder((2,), "int64")
    p = cn.compute(x.shape, lambda i: x[i] * 2, "P")
    y = cn.compute((2,), lambda i: cn.reduce_sum(p[r := cn.reduce_axis(lengths[i])] * p[0], r), "Y")
    s = cn.Schedule(cn.lower("f", [x, lengths, y]))
    s.compute_at(p, s.get_loops(y)[1])
    assert cn.build(s)(np.array([1, 2, 3], np.float32), np.array([3, 1])).tolist() == [24, 4]


def test_no_reduction_is_started_and_left_unfinished():
    x = cn.placeholder((4,), name="X")
    p = cn.compute((4,), lambda i: x[i] * 2, "P")
    total = cn.compute((4,), lambda i: cn.reduce_sum(p[r := cn.reduce_axis(i + 1)], r), "S")
    s = cn.Schedule(cn.lower("f", [x, cn.compute((4,), lambda i: total[i] + 1, "Y")]))
    row = s.get_loops(total)[0]
    s.compute_at(p, row)
    s.reverse_compute_at("Y", row)
    with pytest.raises(cn.ScheduleError, match="and not finish it"):
        s.reverse_compute_at(total, row)


def test_a_tile_around_a_ragged_loop_is_no_larger_than_its_tensor():
    n, lengths = cn.Var("n"), cn.placeholder((2,), "int64")
    x = cn.placeholder((n, n), name="X")
    p = cn.compute(x.shape, lambda i, j: x[i, j] * 2, "P")
    y = cn.compute((2,), lambda i: cn.reduce_sum(p[(r := cn.reduce_axis(lengths[i])) // n, r % n], r), "Y")
    s = cn.Schedule(cn.lower("f", [x, lengths, y]))
    s.compute_at(p, s.split(s.get_loops(y)[0], [-1, 2])[0])
    assert cn.build(s)(np.ones((3, 3), np.float32), np.array([9, 4])).tolist() == [18, 8]


def test_a_fast_path_stays_in_its_own_piece_of_a_cut_loop():
    x = cn.placeholder((3,), name="X")

    def padded(k):
        return cn.where((k >= 0) & (k < 3), x[k], 0)

    y = cn.compute((5, 2), lambda i, j: cn.where(j < 1, padded(i + j), padded(i + j - 1)), "Y")
    s = cn.Schedule(cn.lower("f", [x, y]))
    s.vectorize(s.get_loops(y)[1])
    assert cn.build(s)(np.arange(1, 9, dtype=np.float32)[:3]).tolist() == [[1, 1], [2, 2], [3, 3], [0, 0], [0, 0]]


def test_an_element_of_a_reduction_that_has_no_points_is_still_initialised():
    x = cn.placeholder((4,), name="X")
    p = cn.compute((4,), lambda i: x[i] * 2, "P")
    total = cn.compute((4,), lambda i: cn.reduce_sum(p[r := cn.reduce_axis(i + 1)], r), "S")
    s = cn.Schedule(cn.lower("f", [x, total]))
    s.split(s.get_loops(total)[0], [-1, 8])
    partial = s.rfactor(s.get_loops(total)[2])  # eight partial sums for each row, of which the last four are empty
    with pytest.raises(cn.ScheduleError, match=r"read S_rf\[[4-7], .*which S_rf does not compute"):
        s.reverse_compute_at(partial, s.get_loops(p)[0])


def test_an_empty_reduction_in_the_split_loops_of_its_producer_is_initialised():
    x = cn.placeholder((cn.Var("n"),), name="X")
    total = cn.compute((), lambda: cn.reduce_sum(x[r := cn.reduce_axis(x.shape[0])], r), "S")
    s = cn.Schedule(cn.lower("f", [x, total]))
    inner = s.split(s.get_loops(total)[0], [-1, 2, 4])[2]
    s.compute_at(s.cache_read(total, x, "local"), inner)
    s.split(s.get_loops(total)[1], [2, 4, -1])
    s.cache_write(total, "local")
    s.reverse_compute_at(total, inner)
    for run_it in (cn.build(s), cn.interpret(s)):
        assert [run_it(np.ones(n, np.float32)) for n in (0, 11)] == [0, 11]


def test_a_refused_step_has_no_bearing_on_the_next():
    program = """X = cn.placeholder((n, 2), "int32", "X")
    P = cn.compute((n, 2), lambda i, j: X[i, j] + 1, "P")
    Q = cn.compute((n - 1,), lambda i: cn.reduce_sum(P[i + (r := cn.reduce_axis(2, "r")), 0], [r]), "Q")
    Y = cn.compute(((n - 1) // 2,), lambda i: Q[2 * i] + Q[2 * i + 1], "Y")"""
    steps = ["s.simple_compute_at('Q', loop('Y', 0))", "s.compute_at('Q', loop('Y', 0))"]
    assert run(program, steps) == steps[:1]


@pytest.mark.parametrize("place", ["s.simple_compute_at('Q', loop('P', 0))", "s.reverse_compute_at('Q', loop('P', 0))"])
def test_a_c_function_gets_all_of_a_temporary(place):
    program = """X = cn.placeholder((n,), "int32", "X")
    P = cn.compute((n,), lambda i: X[i] + 1, "P")
    Q = cn.compute((n + 2,), lambda i: cn.where(i < n, P[i], cn.const(1, "int32")), "Q")
    Y = cn.extern((n + 2,), "int32", [Q, 4 * (n + 2)], copy, "Y")"""
    steps = [place, "s.split(loop('P', 0), [-1, 4])"]
    assert place in run(program, steps)


@pytest.mark.parametrize("kind", ["sum", "argmax"])
def test_a_reduction_is_not_started_again_in_an_iteration_that_has_none_of_its_points(kind):
    program = f"""X = cn.placeholder((2,), "float32", "X")
    P = cn.compute((2,), lambda i: X[i] + 20, "P")
    Z = cn.compute((2,), lambda i: P[i % 2], "Z")
    R = cn.compute((), lambda: cn.reduce_{kind}(P[(r := cn.reduce_axis(2, "r"))], [r]), "R")
    Y = cn.compute((2,), lambda i: Z[i] + cn.cast(R[()], "float32"), "Y")"""
    steps = ["s.split(loop('Z', 0), [2, 2])", "s.simple_compute_at('R', loop('Z', 1))"]
    steps += ["s.compute_at('P', loop('Z', 1))", "s.reverse_compute_at('R', loop('Z', 1))"]
    assert steps[-1] in run(program, steps)


def test_a_split_inside_a_split_that_a_reduction_only_borrows():
    program = """X = cn.placeholder((2, 3), "float32", "X")
    P = cn.compute((2, 3), lambda i, j: X[i, j] + 1, "P")
    r, q = cn.reduce_axis(2, "r"), cn.reduce_axis(3, "q")
    Y = cn.compute((), lambda: cn.reduce_sum(P[r, q], [r, q]), "Y")"""
    steps = ["s.split(loop('Y', 0), [1, 2, -1])", "s.compute_at('P', loop('Y', 3))"]
    steps += ["s.reverse_compute_at('Y', loop('Y', 3))", "s.split(loop('Y', 0), [-1, 4])"]
    assert not run(program, steps)
    assert not run(program, [*steps, "s.fuse([loop('Y', 1), loop('Y', 2)])"])


def test_a_reduction_in_another_block_s_empty_loop_is_never_started():
    program = """X = cn.placeholder((1, 0), "float32", "X")
    P = cn.cumsum(X, 0, "P")
    R = cn.compute((), lambda: cn.reduce_sum((r := cn.reduce_axis(1, "r")) + 0.5, [r]), "R")
    Y = cn.compute((1, 0), lambda i, j: P[i, j] * cn.cast(R[()], "float32"), "Y")"""
    assert not run(program, ["s.simple_compute_at('R', loop('P', 1))"])


def test_an_output_with_no_points_is_not_initialised_by_many_iterations():
    program = """X = cn.placeholder((2,), "float32", "X")
    Y = cn.compute((2,), lambda i: cn.reduce_sum(X[(r := cn.reduce_axis(-i, "r"))], [r]), "Y")
    Z = cn.compute((6,), lambda i: Y[i % 2], "Z")"""
    steps = ["s.compute_at('Y', loop('Z', 0))", "s.parallel(loop('Z', 0))"]
    assert run(program, steps, outputs=["Y", "Z"]) == steps[:1]


def test_the_two_partial_results_of_an_argmax_share_one_kind_of_gpu_memory():
    program = """X = cn.placeholder((n,), "int32", "X")
    Y = cn.compute((9,), lambda i: cn.reduce_argmax(X[(r := cn.reduce_axis(n, "r"))], [r]), "Y")"""
    steps = ["s.split(loop('Y', 1), [-1, 8])", "s.rfactor(loop('Y', 2), 1)", "s.split(loop('Y', 0), [-1, 2, 2])"]
    steps += ["s.cache_read('Y', 'Y_rf_value', 'shared')", "s.compute_at('Y_rf_value_shared', loop('Y', 1))"]
    steps += ["s.compute_at('Y_rf', loop('Y', 1))", "s.bind(loop('Y', 1), 'threadIdx.z')"]
    assert not run(program, [*steps, "s.bind(loop('Y_rf_value_shared', 3), 'threadIdx.z')"], "cuda")


@pytest.mark.parametrize("then", [["s.vectorize(loop('Y', 0), 4)"], ["s.split(loop('Y', 0), [-1, 3])"]])
def test_a_loaded_extent_is_not_read_in_the_padding_of_a_split(then):
    program = """X = cn.placeholder((n,), "int32", "X")
    r = lambda i: [cn.reduce_axis(cn.cast(X[i], "int64"), "a"), cn.reduce_axis(n - i, "b")]
    P = cn.compute((n,), lambda i: cn.reduce_sum(X[(over := r(i))[1]], over), "P")
    Y = cn.compute((n,), lambda i: P[i] + 1, "Y")"""
    assert not run(program, ["s.simple_compute_at('P', loop('Y', 0))", *then])


def test_a_tensor_of_extents_is_computed_whole():
    program = """X = cn.placeholder((n,), "int32", "X")
    Z = cn.compute((6,), lambda i: cn.cast(i, "int32"), "Z")
    L = cn.compute((n,), lambda i: cn.cast(X[i], "int64"), "L")
    r = lambda i: [cn.reduce_axis(5 - i, "a"), cn.reduce_axis(L[i], "b")]
    Y = cn.compute((n,), lambda i: cn.reduce_sum(X[i] + (over := r(i))[0], over), "Y")"""
    steps = ["s.simple_compute_at('L', loop('Z', 0))", "s.reorder([loop('Y', 2), loop('Y', 1)])"]
    assert run(program, steps, outputs=["Y", "Z"]) == steps[:1]


def test_a_load_that_a_select_folds_to_is_rewritten_once():
    program = """X = cn.placeholder((8, 1), "int32", "X")
    Y = cn.compute((8, 1, 0), lambda i, j, p: X[i, j], "Y")
    arms = lambda i, j, p: (Y[i, cn.maximum(j - 1, 0), p], Y[i, cn.minimum(j + 3, 0), p])
    Z = cn.compute((8, 1, 0), lambda i, j, p: cn.where(X[i, j] < 3, *arms(i, j, p)), "Z")"""
    assert not run(program, [], outputs=["Z"])


def test_the_verifier_allows_for_a_buffer_that_only_skipped_threads_write():
    program = """X = cn.placeholder((15, m), "int32", "X")
    W = cn.compute((3, 15, m), lambda t, r, j: cn.cast(X[r, j], "float64"), "W")
    at = lambda r, i: cn.cast(cn.where((i >= 0) & (i < m), X[r, i], 0), "float64")
    term = lambda i, j, r, t: cn.reduce_sum(at(r, i + t - 1) * W[t, r, j], [r, t])
    Y = cn.compute((m, m), lambda i, j: term(i, j, cn.reduce_axis(15, "r"), cn.reduce_axis(3, "t")), "Y")"""
    assert not run(program, ["s = cn.auto_schedule(s.module, sizes(m=5000))"], "cuda", outputs=["Y", "W"])


@pytest.mark.parametrize("kind", ["scatter", "scatter_add"])
def test_the_colliding_axis_of_a_scatter_is_not_skewed(kind):
    program = f"""X = cn.placeholder((m, n), "int32", "X")
    Y = cn.{kind}(X, (m, n), lambda i, j: ((i // 2, j), X[i, j]), "Y")"""
    steps = ["s.skew(loop('Y', 0), loop('Y', 1), -1)", "s.reorder([loop('Y', 1), loop('Y', 0)])"]
    assert run(program, [*steps, "s.vectorize(loop('Y', 0), 4)"]) == steps[:1]


def test_a_part_of_a_tuple_overwrites_a_buffer_only_after_its_readers():
    x = cn.placeholder((4,), "int32", "X")
    old = cn.compute((4,), lambda i: x[i] + 1, "P")
    pair = cn.reducer(lambda a, b: (a[0] + b[0], a[1] ^ b[1]), (0, 0))
    total, bits = cn.scan(pair, (x, x), 0, name="S")
    reader = cn.compute((4,), lambda i: old[i] * 2, "R")
    first = cn.compute((4,), lambda i: total[i] * 2, "F")
    outputs = [cn.compute((4,), lambda i: old[i], "O"), first, reader, bits]
    group = cn.TensorGroup(outputs)
    group.share_buffer(old, bits)
    results = cn.build(cn.lower("f", [x, *outputs], group=group))(np.arange(4, dtype=np.int32))
    assert [each.tolist() for each in results] == [[1, 2, 3, 4], [0, 2, 6, 12], [2, 4, 6, 8], [0, 1, 3, 0]]
    with pytest.raises(cn.DefinitionError, match="computed together"):
        cn.TensorGroup([first, bits]).share_buffer(total, bits)
    history = cn.iterate(lambda t, u: u + 1, x, 2, history=True)
    copy = cn.compute((2, 4), lambda t, i: history[t, i])
    with pytest.raises(cn.DefinitionError, match="in turns with other stages"):
        cn.TensorGroup([copy]).share_buffer(history, copy)


def test_any_part_of_a_tuple_that_gives_extents_is_computed_whole():
    program = """X = cn.placeholder((n,), "int32", "X")
    Z = cn.compute((6,), lambda i: cn.cast(i, "int32"), "Z")
    pair, q = cn.reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0), True, name="F"), cn.reduce_axis(1, "q")
    _, L = cn.compute((n,), lambda i: pair((X[i + q], cn.cast(X[i + q], "int64")), [q]), "L")
    r = lambda i: [cn.reduce_axis(5 - i, "a"), cn.reduce_axis(L[i], "b")]
    Y = cn.compute((n,), lambda i: cn.reduce_sum(X[i] + (over := r(i))[0], over), "Y")"""
    steps = ["s.simple_compute_at('L', loop('Z', 0))", "s.reorder([loop('Y', 2), loop('Y', 1)])"]
    assert run(program, steps, outputs=["Y", "Z"]) == steps[:1]


def test_a_recurrence_that_shares_its_outer_loop_can_cache_its_own_elements():
    program = """X = cn.placeholder((m, n), "int32", "X")
    P = cn.compute((m, n), lambda i, j: X[i, j] + 1, "P")
    Y = cn.recurrence((m, n), "int32", lambda Y, i, j: cn.where(j > 0, Y[i, j - 1], 0) + P[i, j], [], "Y")"""
    assert not run(program, ["s.compute_at('P', loop('Y', 0))", "s.cache_read('Y', 'Y', 'local')"])


def test_a_tile_in_every_gpu_block_cannot_read_a_recurrence_that_the_first_block_runs():
    x = cn.placeholder((4, 8), "int32", "X")
    y = cn.recurrence((4, 8), "int32", lambda y, i, j: cn.where(i > 0, y[i - 1, j], 0) + x[i, j], name="Y")
    z = cn.compute((4, 8), lambda i, j: y[i, j] * 2, "Z")
    s = cn.Schedule(cn.lower("f", [x, y, z], "cuda"))
    s.reverse_compute_at(z, s.get_loops(y)[0])
    s.cache_read(z, y, "shared")
    s.split(s.get_loops(y)[0], [-1, 2])
    s.bind(s.get_loops(z)[-1], "blockIdx.x")
    with pytest.raises(cn.ScheduleError, match="blocks cannot wait for each other"):
        cn.build(s, emulate=True)


def test_a_state_in_shared_memory_does_not_last_from_launch_to_launch():
    x, start = cn.placeholder((4,), "int32", "X"), cn.placeholder((), "int32")

    def step(t, state):
        count, total = state
        return cn.compute((), lambda: count[()] + 1), cn.compute((4,), lambda i: total[i] + x[i])

    count, total = cn.iterate(step, (start, x), 3, history=True, name="S")
    doubled = cn.compute((3,), lambda t: count[t] * 2, "D")
    s = cn.Schedule(cn.lower("f", [x, start, doubled, total], "cuda"))
    s.reverse_compute_at(doubled, s.get_loops(count)[0])
    s.compute_inline("S_0_before")
    s.compute_inline("S_1_before")
    s.set_buffer(count, "shared")
    s.bind(s.get_loops(total)[1], "blockIdx.x")
    with pytest.raises(cn.ScheduleError, match="lasts for one launch"):
        cn.build(s, emulate=True)


def test_a_scatter_is_filled_even_where_no_reader_needs_it():
    program = """X = cn.placeholder((4, n), "int32", "X")
    P = cn.compute((4, n), lambda i, j: X[i, j] + 1, "P")
    S = cn.scatter_add(P, (m, n), lambda i, j: ((X[0, j] // 100, j), X[1, j]), "S")
    Y = cn.compute((6, n), lambda i, j: cn.where((i >= 1) & (i <= 4), S[i - 1, j], 2), "Y")"""
    assert not run(program, ["s.compute_at('S', loop('Y', 0))"])


def test_the_verifier_gives_each_launch_in_a_host_loop_its_own_shared_memory():
    program = """X = cn.placeholder((3, 4), "int32", "X")
    flip = lambda t, v: cn.compute((3, 4), lambda i, j: v[2 - i, j] + 1, "F")
    Y = cn.iterate(lambda t, u: cn.iterate(flip, u, 2, False, "V"), X, 2, False, "Y")"""
    steps = ["s.bind(loop('Y_before', 1), 'blockIdx.x')", "s.bind(loop('V_before', 2), 'threadIdx.x')"]
    assert not run(program, [*steps, "s.bind(loop('Y', 0), 'blockIdx.x')"], "cuda")


def test_llvm_does_not_abort_on_a_bfloat16_operand_that_is_built_from_scalars():
    m, r = cn.Var("m"), cn.reduce_axis(3)
    X, W = cn.placeholder((m,), "bfloat16"), cn.placeholder((3,), "bfloat16")
    padded = lambda i: cn.where((i >= 1) & (i <= m), X[i - 1], cn.const(1, "bfloat16"))  # noqa: E731
    Y = cn.compute((m,), lambda i: cn.reduce_sum(cn.cast(padded(i + r), "float32") * cn.cast(W[r], "float32"), r), "Y")
    s = cn.Schedule(cn.lower("f", [X, W, Y], cn.Target("znver5")))
    *_, lanes, pair = s.tile(*s.get_loops(Y), 16, 2)
    s.reorder([pair, lanes])
    s.tensorize(pair, "avx512_vdpbf16ps")
    assert "vdpbf16ps" in cn.build(s).asm
