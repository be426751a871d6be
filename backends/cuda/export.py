"""The files from which a program without Python can launch a module's kernels. docs/cuda.md describes them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cinnpy.backends.cuda.codegen.plan import KernelLaunchPlan, LaunchPlan, Variant
from cinnpy.backends.cuda.codegen.widths import INT_LIMIT
from cinnpy.backends.cuda.launches import Planner
from cinnpy.backends.cuda.nvrtc import compile_source
from cinnpy.backends.exporting import export_stem, write_export
from cinnpy.ir.expr import Buffer, Expr
from cinnpy.ir.expr.printer import ExprPrinter
from cinnpy.ir.nodes.signature import Signature

if TYPE_CHECKING:
    from pathlib import Path

VERSION = 2  # only a description with a host loop needs it, so any other is still written as version 1


def export(planner: Planner, signature: Signature, arch: str, path: str | os.PathLike[str]) -> list[Path]:
    """Writes the default variant and, if that makes any assumption, a general variant that makes none."""
    stem = export_stem(path, (".cu", ".cubin", ".json"))
    plans = {"": planner.default_plan}
    if (
        planner.default_plan.alignments
        or planner.default_plan.distinct
        or any(term for _, term in planner.default_plan.index_bound)
    ):
        slots = len(signature.scalars) + len(signature.buffers) + len(planner.default_plan.workspace)
        plans[".general"] = planner.plan(Variant(wide=True, unaligned=tuple(range(slots)), aliased=True))
    describer = _Describer(signature, planner.default_plan)
    files, variants = {}, []
    for infix, plan in plans.items():
        files[f"{infix}.cu"] = plan.source.encode()
        files[f"{infix}.cubin"] = compile_source(plan.source, arch).cubin
        variants.append({"cubin": f"{stem.name}{infix}.cubin", **describer.variant(plan)})
    document = {
        "format": "cinnpy.cuda",
        "version": 1 if all(kernel.host_loop is None for kernel in planner.default_plan.kernels) else VERSION,
        "arch": arch,
        **describer.interface(),
        "variants": variants,
    }
    files[".json"] = (json.dumps(document, indent=2) + "\n").encode()
    return write_export(stem, files)


class _Describer:
    def __init__(self, signature: Signature, plan: LaunchPlan) -> None:
        self._signature, self._plan = signature, plan
        self._printer = ExprPrinter()
        names = self._printer.names
        for builtin in ("abs", "min", "max"):
            names.fresh(builtin)
        self._slots = [*map(names.of, signature.scalars), *map(names.of, signature.buffers)]
        self._workspace = [names.fresh("workspace") for _ in plan.workspace]
        self._slots += [*self._workspace, names.fresh("status"), names.fresh("step")]

    def _texts(self, exprs: Iterable[Expr]) -> list[str]:
        return [self._printer.text(expr) for expr in exprs]

    def interface(self) -> dict[str, Any]:
        signature, plan, name = self._signature, self._plan, self._printer.names.of
        return {
            "scalars": {name(var): str(var.dtype) for var in signature.scalars},
            "buffers": {name(buffer): self._buffer(buffer) for buffer in signature.buffers},
            "workspace_bytes": dict(zip(self._workspace, self._texts(plan.workspace), strict=True)),
            "requires": self._texts(requirement.condition for requirement in plan.requirements),
            "status": {code: failure.message for code, failure in enumerate(plan.failures, 1) if plan.has_checks},
        }

    def _buffer(self, buffer: Buffer) -> dict[str, Any]:
        return {
            "io": "output" if buffer in self._signature.outputs else "input",
            "dtype": str(buffer.dtype),
            "shape": self._texts(buffer.shape),
            "strides": buffer.strides and self._texts(buffer.strides),
        }

    def variant(self, plan: LaunchPlan) -> dict[str, Any]:
        terms = [[str(weight), *[f"abs({x})" for x in self._texts(sizes)]] for weight, sizes in plan.index_bound]
        assumes = [f"{' + '.join(map(' * '.join, terms))} < {INT_LIMIT}"] if any(x[1:] for x in terms) else []
        for slot, width, zeros in plan.alignments:
            assumes += [f"{text} == 0" for text in (f"{self._slots[slot]} % {width}", *self._texts(zeros))]
        assumes += [f"{self._slots[a]} != {self._slots[b]}" for a, b in plan.distinct]
        return {"assumes": list(dict.fromkeys(assumes)), "kernels": list(map(self._kernel, plan.kernels))}

    def _kernel(self, kernel: KernelLaunchPlan) -> dict[str, Any]:
        loop = {"host_loop": kernel.host_loop, "steps": self._printer.text(kernel.steps)}
        return {
            "name": kernel.symbol,
            **({} if kernel.host_loop is None else loop),
            "parameters": [self._slots[slot] for slot in kernel.params],
            "grid": self._texts(kernel.extents[:3]),
            "block": self._texts(kernel.extents[3:]),
            "dynamic_shared_bytes": self._printer.text(kernel.dynamic_shared),
        }
