"""Every row of the ATen table on PyTorch's own OpInfo samples. CINNPY_OPINFO_SAMPLES=1000 takes them all."""

import functools
import os
import random

import pytest
import torch
from support.pytorch import all_opinfos, ties_settled
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from cinnpy.pytorch import Report
from cinnpy.pytorch.compiling import GraphCompiler
from cinnpy.pytorch.decompositions import decompositions
from cinnpy.pytorch.table import TABLE

SAMPLES = int(os.environ.get("CINNPY_OPINFO_SAMPLES", "1"))
POOLS = {
    "max_pool": "max_pool{}d_with_indices",
    "avg_pool": "avg_pool{}d",
    "adaptive_max_pool": "adaptive_max_pool{}d",
    "adaptive_avg_pool": "_adaptive_avg_pool{}d",
}
# The OpInfo whose samples reach an operator, where it has another name. With a prime, it is their gradients that do.
OPINFOS = {
    "_log_softmax": "log_softmax",
    "_native_batch_norm_legit_no_training": "native_batch_norm",
    "_scaled_dot_product_flash_attention_for_cpu": "nn.functional.scaled_dot_product_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "nn.functional.scaled_dot_product_attention'",
    "_softmax": "softmax",
    "_to_copy": "int",
    "_unsafe_index": "_unsafe_masked_index",
    "_unsafe_index_put": "_unsafe_masked_index_put_accumulate",
    "_unsafe_view": "view",
    "alias": "positive",
    "convert_element_type": "double",
    "convolution": " ".join(f"nn.functional.conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    "convolution_backward": " ".join(
        f"nn.functional.conv{x}{rank}d'" for x in ("", "_transpose") for rank in (1, 2, 3)
    ),
    "copy": "add",
    "detach": "positive",
    "fma": "addcmul",
    "index": "__getitem__",
    "lift_fresh_copy": "positive",
    **{
        f"{row.format(rank)}{suffix}": f"nn.functional.{name}{rank}d{prime}"
        for name, row in POOLS.items()
        for rank in (2, 3)
        for suffix, prime in (("", ""), ("_backward", "'"))
    },
    "sigmoid_backward": "sigmoid'",
    "tanh_backward": "tanh'",
}
# These have no CPU samples. test_pytorch_models.py and test_pytorch_frozen.py have their tests.
ELSEWHERE = [f"_scaled_dot_product_{kind}_attention" for kind in ("efficient", "cudnn", "flash")]
ELSEWHERE += ["quantized_linear", "winograd_convolution"]


def packet_of(row):
    return row.__name__.partition(".")[0]


CASES = [
    pytest.param(row, name.rstrip("'"), name.endswith("'"), id=f"{row.__name__}-{name}")
    for row in TABLE
    if packet_of(row) not in ELSEWHERE
    for name in OPINFOS.get(packet_of(row), packet_of(row)).split()
]


def samples_of(name, backward):
    torch.manual_seed(0)
    found = []
    for info in (each for each in all_opinfos() if each.name in (name, f"nn.functional.{name}")):
        dtypes = [x for x in (torch.float32, torch.int64, torch.bool) if x in info.supported_dtypes("cpu")]
        for dtype in dtypes[:1] if backward else dtypes[: 2 if SAMPLES == 1 else None]:
            found += [(info, x) for x in info.sample_inputs("cpu", dtype) if not x.kwargs.get("dropout_p")]
    random.Random(name).shuffle(found)
    return found


def called_directly(row, first, *rest, **keywords):
    """For the overloads that PyTorch's functions never choose on these samples."""
    if packet_of(row) == "convert_element_type":
        return row(first, torch.float64)
    if packet_of(row) == "_native_batch_norm_legit_no_training":
        return row(first, *rest[:4], *rest[5:])[0]
    kinds = [str(argument.type) for argument in row._schema.arguments]
    operands = [
        2 if "number" in kind and torch.is_tensor(x) else x for x, kind in zip((first, *rest), kinds, strict=False)
    ]
    return row(*operands, **keywords)


def as_function(operator, sample, backward):
    leaves, form = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def function(*tensors):
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], form)
        results = pytree.tree_leaves(operator(*args, **kwargs))
        wanted = [x for x in tensors if x.requires_grad]
        if not backward:
            return results
        weights = torch.arange(results[0].numel()).reshape(results[0].shape).cos()
        return list(torch.autograd.grad((results[0] * weights).sum(), wanted))

    tensors = [x.detach() for x in leaves if torch.is_tensor(x)]
    return function, [x.requires_grad_(backward and k < 3) for k, x in enumerate(tensors)]


def graphs_with(row, name, backward):
    """For each sample that reaches `row`: the graph, its inputs, eager's results, and a description."""
    for info, sample in samples_of(name, backward):
        for is_direct in (False,) if backward else (False, True):
            function, tensors = as_function(
                functools.partial(called_directly, row) if is_direct else info.op, sample, backward
            )
            pure = function if is_direct or backward else torch.func.functionalize(function)
            rules = {} if is_direct else decompositions()
            try:
                with ties_settled(name):
                    expected = function(*[x.detach().clone().requires_grad_(x.requires_grad) for x in tensors])
                graph = make_fx(pure, rules, "fake", _allow_non_fake_inputs=True, pre_dispatch=is_direct)(*tensors)
            except (RuntimeError, TypeError, IndexError):  # PyTorch itself cannot run or trace it
                continue
            graph.graph.eliminate_dead_code()
            if graph.graph.find_nodes(op="call_function", target=row) and any(x.numel() for x in expected):
                yield graph, tensors, expected, sample.summary()
                break


def with_outputs_copied(graph):
    """A view is compiled only as part of a kernel that reads it."""
    output = graph.graph.output_node()
    with graph.graph.inserting_before(output):
        copies = [graph.graph.call_function(torch.ops.aten.clone.default, (x,)) for x in output.args[0]]
    for copy, original in zip(copies, output.args[0], strict=True):
        copy.meta["val"] = original.meta["val"].clone()
    output.args = (copies,)
    return graph


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("row", "name", "backward"), CASES)
def test_matches_eager(row, name, backward):
    compiled = 0
    for graph, tensors, expected, summary in graphs_with(row, name, backward):
        report = Report()
        with torch.no_grad():
            results = GraphCompiler(report).compile(with_outputs_copied(graph), tensors)(list(tensors))
        scale = max(float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0 for x in expected)
        tolerance = {"rtol": 1e-4, "atol": 1e-5 * max(scale if backward or "conv" in name else 0, 10)}
        torch.testing.assert_close(
            results, expected, equal_nan=True, **tolerance, msg=functools.partial("{}\n{}".format, summary)
        )
        assert not report.reruns
        compiled += not report.fallbacks
        if compiled >= SAMPLES:
            break
    assert compiled, f"no sample reached {row} without a fallback"
