"""Compares the back end with eager on calls drawn from PyTorch's OpInfo database: `python -m support.pytorch`."""

import argparse
import contextlib
import functools
import itertools
import logging
import math
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch._functorch.aot_autograd import aot_function
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from cinnpy.ir.expr.dtypes import DType
from cinnpy.pytorch import Report
from cinnpy.pytorch.compiling import GraphCompiler
from cinnpy.pytorch.decompositions import decompositions
from cinnpy.pytorch.table import TABLE

DTYPES = [getattr(torch, dtype.name) for dtype in DType]
SCALARS = [0, -1, 3, 300, -129, 70_000, 2**31, 0.1, -2.7, 1e5, -1e39, math.inf, math.nan, True]
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-9}
# Their results are uninitialised, have an arbitrary sign, or depend on the storage around the arguments.
UNDEFINED = ("empty", "resize", "lowrank", "as_strided")
# PyTorch rewrites these before any back end sees them, without eager's checks. docs/pytorch.md lists them.
REWRITTEN = ("shrink", "upsample", "margin_loss")


@dataclass
class Call:
    name: str
    function: object
    args: tuple
    kwargs: dict

    def __str__(self):
        def brief(x):
            values = x.flatten()[:3].tolist() if x.layout is torch.strided and x.is_cpu else ""
            return f"{x.dtype}{list(x.shape)}{values}"

        return f"{self.name}{pytree.tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))}".replace("torch.", "")

    def run(self, wrap=lambda function: function, prepare=torch.clone):
        """The tensors that the call gives. `wrap` is given the call as a function of its tensors."""
        leaves, form = pytree.tree_flatten((self.args, self.kwargs))

        def function(*tensors):
            given = iter(tensors)
            args, kwargs = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], form)
            return [x for x in pytree.tree_leaves(self.function(*args, **kwargs)) if torch.is_tensor(x)]

        torch.manual_seed(0)
        return wrap(function)(*[prepare(x.detach()) for x in leaves if torch.is_tensor(x)])


class StableTopk(TorchDispatchMode):
    """Eager leaves open which of equal elements `topk` gives, and with `sorted=False` their order. This fixes both."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is not torch.ops.aten.topk.default or not args[0].ndim:
            return result
        named = dict(zip(("self", "k", "dim", "largest"), args, strict=False)) | (kwargs or {})
        dim = named.get("dim", -1)
        ordered = args[0].sort(stable=True, dim=dim, descending=named.get("largest", True))
        return tuple(x.narrow(dim, 0, named["k"]) for x in ordered)


def ties_settled(name):
    return StableTopk() if "topk" in name else contextlib.nullcontext()


class Untraceable(Exception):
    """PyTorch's tracing failed before the back end saw the graph."""


def run_compiled(call, report):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return GraphCompiler(report).compile(graph, inputs)

    try:
        return call.run(lambda function: aot_function(function, compiler, decompositions=decompositions()))
    except Exception as error:
        if graphs:
            raise
        raise Untraceable from error


def check(call):
    """Asserts that the back end gives eager's results, or raises where eager does. Returns a word for the outcome."""
    report = Report()
    with warnings.catch_warnings(action="ignore"):
        try:
            with ties_settled(call.name):
                expected = call.run()
        except Exception as error:
            try:
                run_compiled(call, report)
            except (Untraceable, RuntimeError, type(error)):
                return "raised"
            raise AssertionError(f"{call}: only eager raises: {error}") from error
        try:
            results = run_compiled(call, report)
        except Untraceable:
            return "untraceable"
        assert not report.reruns, f"{call}: {report}"
        for position, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{call}: {ours.dtype}{ours.shape}"
            if report.groups and (wrong := _wrong(ours, theirs, call, position)).any():
                raise AssertionError(f"{call}: {ours[wrong][:4].tolist()}, not {theirs[wrong][:4].tolist()}")
    return "compiled" if report.groups else "eager"


def _wrong(ours, theirs, call, position):
    if theirs.layout is not torch.strided or theirs.is_complex():
        ours, theirs = (torch.view_as_real(x.to_dense().cdouble().resolve_conj()).float() for x in (ours, theirs))
    if theirs.dtype not in TOLERANCES or not theirs.numel():
        return ours != theirs
    tolerance, ours, theirs = TOLERANCES[theirs.dtype], ours.double(), theirs.double()
    scale = min(float(theirs.nan_to_num(0, 0, 0).abs().max()), 100) + 0.01
    close = functools.partial(torch.isclose, ours, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    if close(theirs).all():
        return ~close(theirs)
    # Eager's own rounding errors, as in a long sum of halves, need not be ours.
    with contextlib.suppress(Exception):
        exact = call.run(prepare=lambda x: x.double() if x.is_floating_point() else x)[position].double()
        return ~(close(theirs) | ((ours - exact).abs() <= 2 * (theirs - exact).nan_to_num(0, 0, 0).abs().max()))
    return ~close(theirs)


@functools.cache
def all_opinfos():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal import common_utils
        from torch.testing._internal.common_methods_invocations import op_db

    # Each draw searches the stack for a unittest case. There is none, and the search takes longer than the test.
    common_utils.extract_test_fn = lambda: None
    return op_db


def opinfos():
    return [info for info in all_opinfos() if not any(word in info.name for word in UNDEFINED)]


def _as_call(info, sample):
    return Call(info.full_name, info.op, (sample.input, *sample.args), sample.kwargs)


def samples(info, dtype):
    """Its samples in a type, even one that eager refuses."""
    found = []
    torch.manual_seed(0)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        found.extend(_as_call(info, sample) for sample in info.sample_inputs("cpu", dtype, set_seed=False))
    return [call for call in found if not _is_known_to_differ(call, dtype)]


def _is_known_to_differ(call, dtype):
    """PyTorch rewrites these before any back end sees them. docs/pytorch.md lists them."""
    is_resized = dtype == torch.uint8 and ("interpolate" in call.name or "upsample" in call.name)
    return is_resized or call.kwargs.get("dropout_p") or call.name.endswith("multi_head_attention_forward")


def error_inputs(info):
    """Those with `out=` are about its memory, which the copies that a `Call` runs on do not share."""
    found = info.error_inputs("cpu") if info.error_inputs_func else ()
    return [_as_call(info, each.sample_input) for each in found if "out" not in each.sample_input.kwargs]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if (op in TABLE or op in decompositions()) and not op._schema.is_mutable:
            named = dict(zip([each.name for each in op._schema.arguments], args, strict=False)) | (kwargs or {})
            self.calls.append(Call(str(op), op, (), named))
        return result


def aten_calls(call):
    """The calls to our operators, and to those that are decomposed, that eager makes for `call`."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), _Recorder() as recorder:
        call.run(prepare=lambda x: x)
    left_out = (*UNDEFINED, *REWRITTEN, "_unsafe", "_backward", "detach")
    return [each for each in recorder.calls if not any(word in each.name for word in left_out)]


def mutations(call):
    """An ATen call with one argument changed: a scalar, a `dtype=`, a position, or a tensor's type, size or index."""
    for parameter in call.function._schema.arguments:
        kind, value = str(parameter.real_type), call.kwargs.get(parameter.name)
        if "number" in kind or kind in ("float", "Optional[float]"):
            others = SCALARS
        elif "ScalarType" in kind:
            others = DTYPES
        elif parameter.name in ("dim", "index", "start", "end") and isinstance(value, int):
            others = [-50, -1, 7]
        elif torch.is_tensor(value):
            others = [value.to(dtype) for dtype in (torch.int32, torch.float16, torch.float64, torch.bool)]
            # PyTorch's internal kernels trust their callers about sizes, and would write out of bounds.
            if value.ndim and not call.name.startswith(("aten._", "aten.native_")):
                others += [torch.cat([value, value], -1), value[..., 1:]]
            if value.dtype == torch.int64 and value.numel() and parameter.name in ("index", "indices", "target"):
                others += [value.flatten().index_fill(0, torch.tensor(0), x).view(value.shape) for x in (-1, 999)]
        else:
            continue
        yield from (replace(call, kwargs=call.kwargs | {parameter.name: other}) for other in others)


def drawn(info, kind, count, seed):
    """`count` calls of a kind ("samples", "errors" or "mutations"), or all of them for None."""
    rng = random.Random(f"{seed} {info.full_name} {kind}")

    def some(items, count=count):
        return items if count is None else rng.sample(items, min(count, len(items)))

    if kind == "errors":
        return some(error_inputs(info))
    dtypes = [dtype for dtype in DTYPES if dtype in info.supported_dtypes("cpu")] if count else DTYPES
    calls = [call for dtype in some(dtypes) for call in some(samples(info, dtype), count and 1)]
    if kind == "samples":
        return calls
    return some([each for call in calls for inner in aten_calls(call) for each in mutations(inner)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the OpInfos to take, by default all")
    parser.add_argument("--kinds", nargs="+", default=["errors", "samples", "mutations"])
    parser.add_argument("--count", type=int, help="how many calls of each kind to draw for each, by default all")
    parser.add_argument("--seed", type=int, default=0)
    arguments, outcomes = parser.parse_args(), Counter()
    logging.disable(logging.ERROR)  # fake tensors log each error that they raise
    infos = [info for info in opinfos() if not arguments.names or info.name in arguments.names]
    for kind, info in itertools.product(arguments.kinds, infos):
        for call in drawn(info, kind, arguments.count, arguments.seed):
            try:
                outcomes[check(call)] += 1
            except Exception as error:
                outcomes["failed"] += 1
                print(error if isinstance(error, AssertionError) else f"{call}: {error!r}", flush=True)
    print(dict(outcomes))
    sys.exit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main()
