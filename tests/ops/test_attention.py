"""Attention over blocks of keys, against PyTorch's in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.checks import temporaries
from support.ops import assert_same, module_for, normal

import cinnpy as cn
from cinnpy import ops
from cinnpy.ops import attention_forward

torch = pytest.importorskip("torch")


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"KEY_BLOCK": 4, "FEW_KEYS": -1, "FEW_QUERIES": -1}.items():
        monkeypatch.setattr(attention_forward, name, value)


def theirs(*arrays, **options):
    tensors = [torch.tensor(x if x.dtype == bool else x.astype(float)) for x in arrays]
    return torch.nn.functional.scaled_dot_product_attention(*tensors, **options).numpy().astype(arrays[0].dtype)


def drawn(queries, keys, mask, dtype, heads):
    """Scores are far apart, so the maximum keeps rising. A mask hides all keys from some queries, and the first block
    from others."""
    arrays = [normal(2, 4, queries, 3) * 4, normal(2, heads, keys, 3, seed=1), normal(heads, keys, 5, seed=2)]
    seen = (normal(4, queries, keys) > -0.5) & (np.arange(keys) >= np.resize([0, 4, keys], queries)[:, None])
    masks = {None: [], "bool": [seen], "float": [np.where(seen, normal(queries, keys), -np.inf).astype(dtype)]}
    return [x.astype(dtype) for x in arrays] + masks[mask]


LENGTHS = [(9, 14), (14, 9), (5, 8), (2, 3), (1, 1), (3, 0), (0, 6)]


@pytest.mark.parametrize(
    ("mask", "dtype", "heads", "options"),
    [
        (None, "float32", 4, {}),
        (None, "float64", 2, {"is_causal": True, "enable_gqa": True}),
        ("bool", "float16", 1, {"scale": 0.25}),
        ("float", "float32", 4, {}),
    ],
)
def test_blocks_of_keys_give_pytorchs_result(small_blocks, mask, dtype, heads, options):
    def module(arrays, symbolic):
        return module_for(lambda *x: ops.attention(*x, **options), arrays, symbolic)

    general = cn.build(module(drawn(*LENGTHS[0], mask, dtype, heads), True))
    for lengths in LENGTHS:
        arrays = drawn(*lengths, mask, dtype, heads)
        expected = theirs(*arrays, **options)
        assert_same(general(*arrays), expected)
        assert_same(cn.interpret(module(arrays, False))(*arrays), expected)


def test_blocks_of_keys_drop_the_same_weights(small_blocks):
    def function(q, identity):
        return [ops.attention(q, q, identity, None, 0.5, seed=3), ops.dropout(ops.attention(q, q, identity), seed=3)]

    arrays = normal(2, 10, 4), np.eye(10, dtype="f")
    assert_allclose(*cn.build(module_for(function, arrays, False))(*arrays), rtol=1e-5)


@pytest.mark.parametrize("is_causal", [False, True])
def test_long_attention_under_jit(is_causal):
    arrays = [normal(2, length, 8, seed=k) for k, length in enumerate((150, 700, 700))]
    assert_same(cn.jit(ops.attention)(*arrays, is_causal=is_causal), theirs(*arrays, is_causal=is_causal))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_memory_does_not_grow_with_the_square_of_the_length(target):
    length = 1 << 15
    x = [cn.placeholder((length, 16)) for _ in range(3)]
    module = cn.lower("f", [*x, *attention_forward.Attention(*x, is_causal=True).results()], target)
    assert max(map(np.prod, temporaries(module).values())) <= length * attention_forward.KEY_BLOCK
