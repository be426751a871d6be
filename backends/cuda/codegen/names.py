"""C identifiers for users' labels, which may be any text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from cinnpy.backends.cuda.codegen import prelude
from cinnpy.ir.expr.operators import OPERATORS

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace
new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq"""
_BUILT_IN = """
threadIdx blockIdx blockDim gridDim warpSize uint2 uint4 float2 float4 double2 atomicAdd atomicCAS memcpy emulator
assert errno i386 linux offsetof stderr stdin stdout unix va_arg va_copy va_end va_start"""
# The C library's functions that emitted code calls, by their float64 names, and how many arguments each takes.
MATHS = {
    "fabs": 1,
    "sqrt": 1,
    "floor": 1,
    "ceil": 1,
    "trunc": 1,
    "rint": 1,
    "copysign": 2,
    "fma": 3,
    **{row.libm: row.arity for row in OPERATORS.values() if row.libm},
}
_RESERVED = frozenset([*f"{_KEYWORDS} {_BUILT_IN}".split(), *MATHS, *[f"{name}f" for name in MATHS], *prelude.DEFINED])
# The compiler predefines macros, which are too many to list but all look like these.
_MACRO_LIKE = re.compile(r"(cuda|CU|NV).*|[A-Z][A-Z0-9_]{2,}")
_MAX_LABEL_LENGTH = 48


def identifier(label: str) -> str:
    """`label` reduced to ASCII letters, digits and single underscores, starting with a letter."""
    ascii_only = unicodedata.normalize("NFKD", label).encode("ascii", "ignore").decode()
    name = "_".join(re.findall(r"[A-Za-z0-9]+", ascii_only[:_MAX_LABEL_LENGTH]))
    return name if name[:1].isalpha() else f"v{name}"


class CNames:
    """Hands out identifiers that differ from each other, and from all that the compiler or the prelude defines."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)
        self._counts: dict[str, int] = {}

    def fresh(self, label: str) -> str:
        stem = identifier(label)
        if stem in _RESERVED or _MACRO_LIKE.fullmatch(stem):
            stem = f"v_{stem}"
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Names created in this scope can be reused after it."""
        taken, counts = set(self._taken), dict(self._counts)
        yield
        self._taken, self._counts = taken, counts
