"""Each primitive's docstring shows IR before and after a call. Here that call is made, and the text compared."""

import inspect
import re
import textwrap

import numpy as np
import pytest

import cinnpy as cn
from cinnpy.schedule.trace import PRIMITIVES

EXAMPLE = re.compile(r"Before:\n\n(?P<before>.+?)\n\nAfter `(?P<call>.+?)`:\n\n(?P<after>.+)", re.DOTALL)
m, n = cn.Var("m"), cn.Var("n")


def schedule(*args, target="cpu"):
    return cn.Schedule(cn.lower("example", args, target))


def doubled(*shape, target="cpu"):
    A = cn.placeholder(shape, name="A")
    fn = (lambda i: A[i] * 2) if len(shape) == 1 else (lambda i, j: A[i, j] * 2)
    return schedule(A, cn.compute(shape, fn, name="B"), target=target)


def transposed(rows, columns):
    A = cn.placeholder((columns, rows), name="A")
    return schedule(A, cn.compute((rows, columns), lambda i, j: A[j, i], name="B"))


def two_stages(size, reach=0, split=None):
    A = cn.placeholder((size + reach,), name="A")
    P = cn.compute(A.shape, lambda i: A[i] * 2, name="P")
    s = schedule(A, cn.compute((size,), lambda i: P[i] + (P[i + reach] if reach else 1), name="B"))
    if split:
        s.split(s.get_loops(split)[0], [-1, 8])
    return s


def placed(s):
    s.compute_at("P", s.get_loops("B")[-1])
    return s


def matrix_temporary():
    A = cn.placeholder((8, 32), name="A")
    P = cn.compute(A.shape, lambda i, j: A[i, j] * 2, name="P")
    return schedule(A, cn.compute(A.shape, lambda i, j: P[i, j] + 1, name="B"))


def siblings():
    A = cn.placeholder((n,), name="A")
    return schedule(A, cn.compute((n,), lambda i: A[i] + 1, name="B"), cn.compute((n,), lambda i: A[i] * 2, name="C"))


def total():
    A, r = cn.placeholder((32,), name="A"), cn.reduce_axis(32, name="r")
    s = schedule(A, cn.compute((), lambda: cn.reduce_sum(A[r], r), name="B"))
    s.split(s.get_loops("B")[0], [-1, 8])
    return s


def shared_tile():
    s = doubled(128, target="cuda")
    step, thread = s.split(s.get_loops("B")[0], [-1, 32])
    s.bind(thread, "threadIdx.x")
    tile = s.cache_read("B", "A", "shared")
    s.compute_at(tile, step)
    s.bind(s.get_loops(tile)[-1], "threadIdx.x")
    return s


def short_sums():
    A, r = cn.placeholder((4, 2), "int16", "A"), cn.reduce_axis(2, name="r")
    C = cn.compute((4,), lambda i: cn.reduce_sum(A[i, r] * A[0, r], r, dtype="int32"), name="C")
    return schedule(A, C, target=cn.Target("x86-64"))


def gram():
    A, r = cn.placeholder((8, 3), name="A"), cn.reduce_axis(3, name="r")
    return schedule(A, cn.compute((5, 8), lambda i, j: cn.reduce_sum(A[i, r] * A[j, r], r), name="C"))


STARTS = {
    "split": lambda: doubled(n),
    "tile": lambda: transposed(64, 64),
    "fuse": lambda: doubled(m, 8),
    "reorder": lambda: transposed(m, n),
    "skew": lambda: doubled(4, 8),
    "parallel": lambda: doubled(n),
    "vectorize": lambda: doubled(64),
    "unroll": lambda: doubled(4),
    "bind": lambda: doubled(256, target="cuda"),
    "compute_at": lambda: two_stages(32, reach=2, split="B"),
    "reverse_compute_at": lambda: two_stages(32, split="P"),
    "simple_compute_at": siblings,
    "compute_inline": lambda: two_stages(n),
    "reverse_compute_inline": lambda: two_stages(32, split="P"),
    "store_at": lambda: placed(two_stages(32, reach=1, split="B")),
    "cache_read": lambda: doubled(n),
    "cache_write": lambda: doubled(n),
    "set_buffer": lambda: placed(two_stages(n)),
    "transform_layout": matrix_temporary,
    "storage_align": matrix_temporary,
    **dict.fromkeys(["double_buffer", "pipeline", "swizzle"], shared_tile),
    "pad": lambda: two_stages(30),
    "as_matmul": gram,
    "prefetch": lambda: doubled(m, 32),
    "rfactor": total,
    "tensorize": short_sums,
}


def assert_shows(s, shown):
    """The docstring leaves out the `def`, and may leave out whole statements before and after its lines."""
    printed, wanted = str(s).splitlines(), textwrap.dedent(shown).strip("\n")
    count = len(wanted.splitlines())
    excerpts = [textwrap.dedent("\n".join(printed[k : k + count])) for k in range(len(printed))]
    assert wanted in excerpts, f"The docstring has\n{wanted}\nbut the schedule is\n{s}"


@pytest.mark.parametrize("name", PRIMITIVES)
def test_the_docstring_shows_what_the_primitive_does(name):
    example = EXAMPLE.search(inspect.getdoc(getattr(cn.Schedule, name)))
    assert example and example["call"].startswith(f"{name}("), f"{name} needs a Before and an After in its docstring"
    s = STARTS[name]()
    assert_shows(s, example["before"])
    source = s.module.signature.buffers[0]
    a = np.random.default_rng(0).integers(-9, 9, [x if isinstance(x, int) else 5 for x in source.tensor.shape])
    expected = cn.interpret(s)(a.astype(source.tensor.dtype))

    # Where two loops have one name, the docstring means the first.
    loops = {loop.name: loop for block in reversed(s.get_all_blocks()) for loop in s.get_loops(block)}
    eval(f"s.{example['call']}", {"s": s, "A": source.tensor, **loops})
    assert_shows(s, example["after"])
    np.testing.assert_array_equal(cn.interpret(s)(a.astype(source.tensor.dtype)), expected)
