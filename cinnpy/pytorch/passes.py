"""The forward and backward passes of a `custom_op`, each a function from PyTorch's tensors to new ones."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

import cinnpy as cn
from cinnpy.backends.runtime.thread_count import MAX_THREADS
from cinnpy.ir.expr import Const, Expr, IndexOp, NonNegative, Op, Select, Sum, Var
from cinnpy.ir.expr.walk import postorder
from cinnpy.jit import Jitted, Run
from cinnpy.jit.calls import Traced, context_of
from cinnpy.language.traced_call import TracedCall
from cinnpy.pytorch.kernels import Scheduler, hand_schedule
from cinnpy.pytorch.metadata import Unsupported, dtype_name, hint
from cinnpy.pytorch.openmp import guest_runtime, on_pytorchs_threads

PLAIN_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
}
_by_key: weakref.WeakValueDictionary[str, Pass] = weakref.WeakValueDictionary()


class Pass(Jitted):
    """`define` takes tensors and then floats, and returns a list of tensors."""

    def __init__(
        self, define: Callable[..., list[Any]], name: str, labels: Sequence[str], key: str, scheduler: Scheduler | None
    ) -> None:
        named: Any = functools.partial(define)  # the module and its arguments take their names from these
        unique = [
            label if labels.count(label) == 1 and label.isidentifier() else f"arg{k}" for k, label in enumerate(labels)
        ]
        named.__name__ = name
        named.__signature__ = inspect.Signature(
            [inspect.Parameter(x, inspect.Parameter.POSITIONAL_ONLY) for x in unique]
        )
        super().__init__(named)
        self._key, self._scheduler = key, scheduler

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> list[torch.Tensor]:
        """Calls the kernel, unless PyTorch is tracing or watching and so has to see an operator."""
        if PLAIN_TENSORS.issuperset(map(type, tensors)) and not (
            torch._C._len_torch_dispatch_stack() or tensors[0].is_meta
        ):
            return self.launch(tensors, numbers)
        # Compiled graphs are cached on disk by their text, so the key also says what the results are like.
        key = f"{self._key} -> {self.forms(tensors, numbers)}"
        _by_key[key] = self
        results: list[torch.Tensor] = _OPERATOR(key, list(tensors), list(numbers))
        return results

    def launch(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> list[torch.Tensor]:
        results: list[torch.Tensor] = self(*tensors, *numbers)
        return results

    def forms(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> list[tuple[list[Any], torch.dtype]]:
        """The shape and the type of each result, for tensors whose sizes may be symbolic."""
        symbols: dict[object, cn.Var] = {}
        values: dict[Var, Any] = {}

        def extent(size: Any) -> Any:
            if not isinstance(size, torch.SymInt) or size.node.expr.is_Integer:
                return int(size)
            symbol = symbols.setdefault(size.node.expr, cn.Var(f"n{len(symbols)}"))
            values[symbol.node] = size
            return symbol

        def traced(size_of: Callable[[Any], Any]) -> list[Any]:
            inputs = [cn.placeholder([*map(size_of, x.shape)], _type_of(x)) for x in tensors]
            call = TracedCall(sizes={var: hint(size) for var, size in values.items()})
            return context_of(call).run(self._function, *inputs, *numbers)  # type: ignore[no-any-return]

        try:
            results = traced(extent)
        except (cn.DefinitionError, TypeError):
            if not symbols:
                raise
            results = traced(int)  # the function needs its sizes as numbers, on which PyTorch now guards
        return [([_size(x, values) for x in each.buffer.shape], getattr(torch, each.dtype)) for each in results]

    def _tuned_kernel(self, module: Callable[[], cn.Module]) -> cn.Kernel | None:
        schedule = self._scheduler and hand_schedule(self._scheduler, module(), "The schedule of custom_op")
        return cn.build(schedule) if schedule else super()._tuned_kernel(module)

    def _runner(self, kernel: cn.Kernel, exact: Traced) -> Run:
        forms = [(x.shape, getattr(torch, x.dtype)) for x in exact.outputs]

        def on_gpu(*inputs: Any) -> Any:
            return kernel(*inputs, *[inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in forms])

        if kernel.module.target.is_gpu:
            return on_gpu
        runtime, core = guest_runtime(), on_pytorchs_threads(kernel)
        dense = [(shape, torch.empty(shape, device="meta").stride(), dtype) for shape, dtype in forms]

        def on_cpu(*inputs: Any) -> Any:
            runtime.threads = min(torch.get_num_threads(), MAX_THREADS)
            return core(*inputs, *itertools.starmap(_empty_strided_cpu, dense))

        return on_cpu


def _type_of(tensor: torch.Tensor) -> str:
    try:
        return dtype_name(tensor.dtype)
    except Unsupported as error:
        raise cn.ArgumentError(f"{error}.") from None


def _size(extent: Expr, values: dict[Var, Any]) -> Any:
    """An extent as an int or a SymInt."""
    known: dict[Expr, Any] = {}
    for node in postorder([extent]):
        operands = [known[x] for x in node.operands]
        match node:
            case Const(value):
                known[node] = value
            case Var():
                known[node] = values[node]
            case Sum():
                known[node] = sum(map(operator.mul, operands, node.coefficients), node.offset)
            case NonNegative():
                known[node] = operands[0] >= 0
            case Select():
                known[node] = operands[1] if operands[0] else operands[2]
            case IndexOp(name) | Op(name):
                known[node] = functools.reduce(_ON_SIZES[name], operands)
    return known[extent]


def _launch(key: str, tensors: list[torch.Tensor], numbers: list[float]) -> list[torch.Tensor]:
    return _pass_for(key).launch(tensors, numbers)


def _fake(key: str, tensors: list[torch.Tensor], numbers: list[float]) -> list[torch.Tensor]:
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in _pass_for(key).forms(tensors, numbers)]


def _pass_for(key: str) -> Pass:
    if (found := _by_key.get(key)) is None:
        raise cn.ArgumentError(f"This graph calls {key}, which was traced in another process. Trace it again here.")
    return found


LIBRARY = torch.library.Library("cinnpy", "FRAGMENT")  # type: ignore[no-untyped-call]
LIBRARY.define("_pass(str key, Tensor[] tensors, float[] numbers) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
LIBRARY.impl("_pass", _launch, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("cinnpy::_pass", _fake, lib=LIBRARY)
_OPERATOR = torch.ops.cinnpy._pass.default
