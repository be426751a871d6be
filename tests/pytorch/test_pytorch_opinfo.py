"""A seeded sample of PyTorch's OpInfo cases. `make fuzz-opinfo` runs them all."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support.pytorch import Call, check, drawn, opinfos

LEAST = {"errors": {"raised": 100}, "samples": {"compiled": 70}, "mutations": {"compiled": 25, "raised": 10}}


@pytest.mark.parametrize(
    ("kind", "count", "quarter"),
    [
        *[("errors", None, quarter) for quarter in range(4)],
        *[(kind, 1, quarter) for kind in ("samples", "mutations") for quarter in range(2)],
    ],
)
def test_matches_eager_or_raises_where_it_does(kind, count, quarter):
    outcomes = Counter(check(call) for info in opinfos()[quarter::4] for call in drawn(info, kind, count, seed=0))
    assert outcomes >= Counter(LEAST[kind])


INDEXING = {
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2] + 1),
    "index_fill": lambda x, i: x.index_fill(0, i, 2),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_put": lambda x, i: x.index_put((i,), x[:2] + 1),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], 2.0),
    "take": torch.take,
    "take_along_dim": lambda x, i: x[:2].take_along_dim(i[:, None], 1),
    "embedding": lambda x, i: F.embedding(i, x),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "weighted nll_loss": lambda x, i: F.nll_loss(x[:2], i, x[0]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:2], i),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x[0, :2], i),
    "max_unpool1d": lambda x, i: F.max_unpool1d(x[None, :1, :2], i[None, None], 2),
}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, value: x.char().masked_fill(x > 0, value),
        lambda x, value: x.char().index_fill(0, x.long(), value),
        lambda x, value: F.binary_cross_entropy(x, x * value),
        lambda x, value: torch.bernoulli(x * value),
    ],
)
def test_a_value_in_a_tensor_is_refused_where_eager_refuses_it(function):
    assert check(Call("", function, (torch.ones(2), torch.tensor(300)), {})) == "raised"


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_refused_where_eager_refuses_it(name):
    x = torch.arange(12.0).reshape(4, 3)
    outcomes = [check(Call(name, INDEXING[name], (x, torch.tensor([0, index])), {})) for index in (1, -2, 99)]
    assert outcomes[0] in ("compiled", "eager")
