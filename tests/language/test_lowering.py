"""`lower`: functions, their arguments and their temporaries."""

import numpy as np
import pytest
from support.checks import check, numbers, raises, schedule, spread, vectors
from support.cuda import DEVICES

import cinnpy as cn

n, alpha = cn.Var("n"), cn.Var("alpha", "float32")
A = cn.placeholder((n,), name="A")
P = cn.compute((n,), lambda i: A[i] * A[i], name="P")
B = cn.compute((n,), lambda i: P[i] * alpha + A[i], name="B")
NARROW = cn.placeholder((cn.Var("k", "int32"),))


def described(function):
    return " ".join(arg.name + "!" * (arg.io == "output") for arg in function.args)


def test_the_cpu_gets_one_function_with_scalars_first():
    module = cn.lower("scale", [B, A, alpha])
    (function,) = module.functions
    assert isinstance(module, cn.Module) and isinstance(function, cn.LoweredFunc)
    assert (function.name, described(function), len(function.body)) == ("scale", "alpha n B! A", 2)
    assert [(x.name, x.dtype, str(x.shape)) for x in function.temp_buffers] == [("P", "float32", "(n,)")]
    check(module, lambda a, x: a * a * x + a, (numbers(5), 2.0))


def test_a_listed_intermediate_is_an_output():
    module = cn.lower("f", [A, alpha, P, B])
    assert described(module.functions[0]) == "alpha n A P! B!" and not module.functions[0].temp_buffers
    check(module, lambda a, x: (a * a, a * a * x + a), (numbers(5), 2.0))


def test_temporaries_are_reused_by_liveness_whatever_their_types():
    last = A
    for dtype in ("float64", "int32", "int16", "int64", "float32"):
        last = cn.compute((n,), lambda i: cn.cast(last[n - 1 - i], dtype) + 1)  # noqa: B023
    module = cn.lower("f", [A, last])
    assert [len(x.tensors) for x in module.functions[0].temp_buffers] == [2, 2]
    check(module, lambda a: a[::-1] + 5, *vectors(0, 33))


@pytest.mark.parametrize("device", DEVICES)
def test_the_gpu_gets_a_function_for_each_nest_that_writes_global_memory(device):
    s = schedule(A, alpha, B, target="cuda")
    assert [(x.name, described(x)) for x in s.module.functions] == [("f", "n A P!"), ("f_1", "alpha n A B! P")]
    inlined = s.copy()
    inlined.compute_inline(P)
    spread(s, B)
    s.compute_at(P, s.get_loops(B)[-1])
    for merged in (s, inlined):
        assert [(x.name, described(x)) for x in merged.module.functions] == [("f", "alpha n A B!")]
    check(s, lambda a, x: a * a * x + a, (numbers(19), 2.0), place=device)


def test_a_size_that_only_an_output_has_must_be_listed():
    ramp = cn.compute((n,), lambda i: i * 2)
    with raises(cn.DefinitionError, "uses n, which no input's shape determines"):
        cn.lower("f", [ramp])
    check(cn.lower("f", [n, ramp]), lambda size: np.arange(size) * 2, (0,), (4,))


def test_an_unused_placeholder_stays_an_argument():
    unused = cn.placeholder((3,), name="unused")
    check(cn.lower("f", [unused, A, P]), lambda _, a: a * a, (numbers(3), numbers(4)))


@pytest.mark.parametrize(
    ("args", "options", "reason"),
    [
        ([alpha, B], {}, "needs the placeholder A"),
        ([A, B], {}, "uses alpha"),
        ([A, cn.compute((cn.Var("n"),), lambda i: A[i])], {}, "not the other Var of that name"),
        ([NARROW, cn.compute(NARROW.shape, lambda i: NARROW[i])], {}, "Only an int64 Var"),
        ([A], {}, "no output"),
        ([A, A, P], {}, "A is listed 2 times"),
        ([A, n + 1, P], {}, "a tensor or a Var"),
        (P, {}, "must be a list"),
        ([A, P], {"target": "gpu"}, '"cuda"'),
        ([A, P], {"target": np.zeros(2)}, '"cuda"'),
        ([A, P], {"group": [P]}, "TensorGroup"),
    ],
)
def test_a_bad_call_names_the_cause(args, options, reason):
    with raises(cn.DefinitionError, reason):
        cn.lower("f", args, **options)


def test_a_target_may_name_an_architecture():
    assert cn.lower("f", [A, P], cn.Target("sm_80")).target == cn.Target("cuda", "sm_80")
    assert cn.lower("f", [A, P]).target == cn.Target("cpu")


def test_a_size_taken_from_a_shape_is_the_var_itself():
    n = cn.Var("n")
    A = cn.placeholder((n,), name="A")
    B = cn.compute(A.shape, lambda i: A[i] * 2, name="B")
    module = cn.lower("doubled", [A.shape[0], A, B])
    assert [arg.name for arg in module.functions[0].args] == ["n", "A", "B"]
    assert cn.auto_schedule(module, {B.shape[0]: 3}).trace == cn.auto_schedule(module, {n: 3}).trace
    with pytest.raises(cn.DefinitionError, match="n is listed 2 times"):
        cn.lower("doubled", [n, A.shape[0], A, B])
