"""The compilation target of a module."""

from __future__ import annotations

import platform
import re
from dataclasses import dataclass

from cinnpy.ir.errors import DefinitionError

_OLDEST_GPU = 80


@dataclass(frozen=True, init=False)
class Target:
    """A kind of processor, and optionally its architecture. The default architecture is this machine's.

    `Target("cpu")` is the host, and `Target("cuda")` its GPU. `Target("cpu", "skylake-avx512")` and
    `Target("cuda", "sm_80")` name one by LLVM's or NVIDIA's name, and may be shortened to `Target("sm_80")`.
    """

    kind: str
    arch: str | None

    def __init__(self, kind: str, arch: str | None = None) -> None:
        if not isinstance(kind, str) or not isinstance(arch, str | None):
            raise DefinitionError(
                f'A target is named by strings, as in Target("cuda", "sm_80"), not {kind!r}, {arch!r}.'
            )
        if kind == "x86":
            if platform.machine().lower() not in ("x86_64", "amd64"):
                raise DefinitionError(f'The target "x86" needs an x86 host, not {platform.machine()}. Use "cpu".')
            kind = "cpu"
        if kind not in ("cpu", "cuda"):
            if arch is not None:
                raise DefinitionError(f'{kind!r} is not a kind of target. Use "cpu" or "cuda".')
            kind, arch = "cuda" if kind.startswith("sm_") else "cpu", kind
        if kind == "cuda" and arch is not None:
            number = re.fullmatch(r"sm_(\d+)[af]?", arch)
            if number is None or int(number[1]) < _OLDEST_GPU:
                raise DefinitionError(f'{arch!r} is not a supported GPU. Name one from "sm_{_OLDEST_GPU}" on.')
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "arch", arch)

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    def __str__(self) -> str:
        return self.arch or self.kind
