"""Random NumPy functions, as text. A statement is kept if NumPy runs it and the values stay small whole numbers."""

import random
import re
import textwrap
import warnings
from collections import Counter
from functools import partial

import numpy as np

_TYPES = ["float64"] * 5 + ["float32"] * 3 + ["int64", "int64", "int32", "uint8", "int8", "bool"]
_LIMIT = 2000  # so that sums are exact in any order, even in float32
_TRIES = 40

# `A` is an array or a view of one, `E` any expression, `S` a scalar, `X` an axis, `K` a small integer, `M` a mask.
_EXPRESSIONS = """
(E + E); (E + E); (E - E); (E * E); (E + S); (S * E); (-E); abs(E); (E % 7); (E // 2); (E ** 2); (E & E); (~M); (M | M)
(E > E); np.maximum(E, E); np.minimum(E, S); np.where(M, E, E); np.where(M, E, S); np.clip(E, -2, 3); np.sign(E)
E.astype(T); E.copy(); A.T; A.ravel(); A.flatten(); A.reshape(-1, 1); A.reshape(A.shape[::-1]); np.asarray(A)
np.ascontiguousarray(A); np.flip(A, X); np.swapaxes(A, 0, X); np.expand_dims(A, X); np.squeeze(A); np.diagonal(A, K)
E.sum(X); E.sum(); E.max(X); E.min(X, keepdims=True); E.argmax(X); M.any(X); M.sum(); np.cumsum(E, X)
np.sum(E, X, where=M); (A @ A); (A @ A); np.dot(A, A); np.outer(A, A); np.tensordot(A, A, 1)
np.einsum("...i,...i", A, A); np.trace(A); np.roll(E, K, X); np.roll(E, K); np.diff(E, axis=X); np.pad(E, 1)
np.pad(A, (0, 2), "edge"); np.tile(A, 2); np.repeat(A, 2, X); np.concatenate([E, E], X); np.stack([A, A], X)
np.vstack([A, E]); np.triu(E, K); np.sort(E, X); np.add.outer(A, A); np.argsort(E, X, kind="stable")
np.maximum.accumulate(E); np.count_nonzero(E); np.take(A, I, X); A[I]; A[..., I]; A[I, I]; np.zeros_like(A)
np.ones(A.shape, T); np.full(A.shape, S); np.arange(len(A)); np.eye(len(A)); np.array([1, S, 3]); TABLE; V[V > S].sum()
(V[V > 1] * 2).sum(); V[V < S].size; np.searchsorted(np.sort(A.ravel()), E); np.convolve(A, A, "same")
"""
_SCALARS = """
2; 3; -1; 1.0; 2.0; True; s; s; np.float32(2); np.int8(3); P; P; P; float(max(P, 1)); int(P); float(P); len(A); (P + S)
"""
_STATEMENTS = """
N = E; N = E; N = A; N = A; V = E; A[...] = E; A[...] = E; A[...] = S; W += E; W -= A; W *= S; W += S; W[:] = W[::-1]
W = A; V[V > S] = S; V[V > 0] += S; V[np.where(V > S)] -= 1; A[index[index > 0]] = S; np.add.at(W, index[index < 1], S)
V[V < 1] = V[V < 1] * 2; A[I] = E; A[I] += S; A[..., I] = S; P = S; P += S; P = P + P; np.add(E, E, out=W)
np.add(A, S, out=W, where=M); np.add.at(W, I, S); np.maximum.at(W, I, S); np.copyto(W, E); W.fill(S); W.sort()
V, V = V, V; V = V + E; V += E; c = c + P; c += 1; np.subtract.at(W, I, S); N = np.zeros(A.shape); V = V * 2; V = A
c = max(c + 0 * V.sum(), V.sum()); c = P; helper(W, E); N = before_and_after(W, K); c = c + before_and_after(V, K).sum()
V[...] = before_and_after(V, K); V[Z] = before_and_after(V, K).max(); V[1:-1] = (V[2:] + V[:-2]) % 5
V[1:] = (V[1:] - A[:-1]) % 7; V[:, 1:] = np.maximum(V[:, :-1], A[:, 1:]) - 1; V = (np.roll(V, K, X) + A) % 5
V[Z] = (V[Z] + A[Z]) % 7; V[Z, Z] = (V[Z, Z] * P) % 5; V[Z] -= A[Z]; V[Z] += P * S; P = (P + P * P) % 9
V[...] = (V + A @ A) % 3; V[Z] = A[Z].sum() % 4; V[Z] = V[Z]; V[Z, Z] = V[Z, Z]
N = (TABLE * 2).max(X, keepdims=True) + 1
"""
_INEXACT = """
np.sin(E); np.exp(E / 9); np.sqrt(abs(E)); (E / 3); E.mean(X); E.std(); np.var(E, X, ddof=1); np.linalg.norm(E)
np.median(E, X); np.percentile(E, 30, X); np.hypot(E, S); np.cov(E); np.tanh(E) * S; np.average(E, X)
np.round(E / 3, 1); (E ** 0.5)
"""
PRELUDE = """
TABLE = np.arange(20.0).reshape(4, 5) % 7

def helper(a, b):
    t = np.zeros(a.shape, a.dtype)
    t += b
    a[...] = t

def before_and_after(a, key):
    old = a * 2
    a[key] += a[key]
    return (old * a) % 5

"""


def options(text):
    return [x.strip() for line in text.splitlines() for x in line.split(";") if x.strip()]


class Writer:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.seed, self.sizes = seed, [rng.choice([1, 2, 2, 3, 4, 5, 5, 9, 17, 37, 150])] * 3 + [rng.choice([1, 4, 5])]
        self.specs = [
            (self._shape(), rng.choice(_TYPES), rng.choice("CCCCFS")) for _ in range(rng.choice([1, 2, 2, 3]))
        ]
        self.names = [f"a{k}" for k in range(len(self.specs))]
        self.parameters, self.lines, self.counters = [*self.names, "index", "s"], ["c = 0"], []

    def _shape(self):
        return tuple(
            self.random.choice(self.sizes) for _ in range(self.random.choice([1, 1, 2, 2, 2, 2 + (self.sizes[0] < 99)]))
        )

    def arguments(self, number=0):
        rng, arrays = np.random.default_rng([self.seed, number]), []
        for shape, dtype, layout in self.specs:
            values = rng.integers(0 if dtype in ("uint8", "bool") else -4, 5, shape).astype(dtype)
            arrays.append(np.repeat(values, 2, -1)[..., ::2] if layout == "S" else np.array(values, order=layout))
        return [*arrays, rng.integers(-min(self.sizes), min(self.sizes), self.sizes[0]), float(rng.integers(1, 4))]

    def _integer(self):
        forms = ["0", "1", "-1", "2"] + ["@", "@", "@", "@ + 1", "@ - 1", "-@", "@ // 2", "index[@]"] * bool(
            self.counters
        ) * 2
        return self.random.choice(forms).replace("@", self.random.choice(self.counters or [""]))

    def _slice(self):
        forms = [":", ":", ":", ":", "1:", ":-1", "1:-1", "::-1", "::2", "@", "@", self.random.choice([":1", "-1:"])]
        forms += [":@", "@:", "@:@", self.random.choice(["::#", "@::#", "@:@:#", "::-#", "@::-#"])] * bool(
            self.counters
        )
        parts = {"@": self._integer, "#": lambda: f"({self.random.choice(self.counters)} + 1)"}
        return "".join(parts[x]() if x in parts else x for x in self.random.choice(forms))

    def expand(self, template, depth=0):
        rng, name = self.random, self.random.choice(self.names)

        def view():
            own = name if rng.random() < 0.3 else rng.choice(self.names)
            parts = [self._slice() for _ in range(rng.choice([1, 1, 2]))]
            return own if rng.random() < 0.45 else f"{own}[{', '.join(parts)}]"

        def expression():
            return (
                view()
                if rng.random() < 0.3 + 0.3 * depth
                else self.expand(rng.choice(options(_EXPRESSIONS)), depth + 1)
            )

        symbols = {
            "A": view,
            "W": view,
            "E": expression,
            "V": lambda: rng.choice(self.names) if template.startswith("V, V") else name,
            "M": lambda: f"({expression()} > {rng.choice('012')})",
            "S": lambda: self.expand(rng.choice([*options(_SCALARS), "c", *self.counters * 3]), depth + 1),
            "P": lambda: f"{rng.choice(self.names)}[{', '.join(self._integer() for _ in range(rng.choice([1, 2])))}]",
            "I": lambda: rng.choice(["index", "index", "index[:2]", "[0, 0, -1]", "index[:, None]"]),
            "X": lambda: rng.choice(["0", "0", "1", "-1"]),
            "K": lambda: rng.choice(["1", "-1", "0", "2", *self.counters]),
            "T": lambda: f"np.{rng.choice(_TYPES)}",
            "Z": self._slice,
            "N": lambda: f"a{len(self.names)}",
        }
        return re.sub(r"(?<![\w.])[A-Z]\b", lambda match: symbols[match[0]](), template)

    def text(self, results="None"):
        body = textwrap.indent("\n".join([*self.lines, f"return {results}"]), "    ")
        return f"{PRELUDE}def program({', '.join(self.parameters)}):\n{body}\n"

    def _runs(self, results="None"):
        """Whether NumPy accepts it and reaches its last statement, and every variable stays small."""
        if self.sizes[0] > 20 and re.search(r"outer|\(-1, 1\)", self.lines[-1] + results):  # it may fill the memory
            return False
        lines, self.lines, reached = self.lines, [], Counter()
        for k, line in enumerate(lines):
            self.lines += [line] if line.endswith(":") else [line, f"{re.match(' *', line)[0]}watch(locals(), {k})"]
        try:
            with warnings.catch_warnings(action="error"):
                for number in range(2):
                    compiled(self.text(results), watch=partial(_watch, reached))(*self.arguments(number))
        except Exception:
            return False
        finally:
            self.lines = lines
        return results != "None" or len(lines) - 1 in reached

    def add_statement(self, indent=""):
        for _ in range(_TRIES):
            template = self.random.choice(options(_STATEMENTS))
            self.lines.append(indent + self.expand(template))
            if self._runs():
                self.names += [f"a{len(self.names)}"] * template.startswith("N")
                return
            self.lines.pop()

    def add_block(self, indent=""):
        """A statement, a loop or a branch."""
        rng, kind = self.random, self.random.random()
        if kind > (0.4 if len(indent) < 8 else 0.1 if len(indent) < 12 else 0):
            return self.add_statement(indent)
        size, counter, known = rng.choice(self.sizes), "ijk"[len(self.counters)], len(self.names)
        ranges = [f"{size}", f"{size}", f"1, {size}", f"{size} - 1, 0, -1", f"0, {size}, 2", "3"]
        ranges += ["abs(index[0])", "index[0], index[-1]"] * (rng.random() < 0.3)
        ranges += [x for c in self.counters for x in (c, f"{c} + 1, {size}")] * 2
        ranges += [x for c in self.counters for x in (f"{c}, {size}, {c} + 1", f"{size} - 1, 0, -{c} - 2")]
        tests = [
            "P > S",
            "P > 0 and P < 3",
            "c < 2",
            "A.sum() > 0",
            *[f"{c} {x}" for c in self.counters for x in ("> 0", "% 2", "== 2")],
        ]
        is_loop = rng.random() < (0.55 if indent else 0.65)
        for _ in range(_TRIES):
            head = (
                f"for {counter} in range({rng.choice(ranges)}):" if is_loop else f"if {self.expand(rng.choice(tests))}:"
            )
            self.lines += [indent + head, indent + "    pass"]
            if is_fine := self._runs():
                break
            del self.lines[-2:]
        if is_fine:
            self.lines.pop()
            self.counters += [counter] * is_loop
            for _ in range(rng.choice([1, 1, 2, 3])):
                self.add_block(indent + "    ")
            self.lines += [f"{indent}    pass"] * self.lines[-1].endswith(":")
            if not is_loop and rng.random() < 0.5:
                del self.names[known:]
                self.lines.append(f"{indent}else:")
                self.add_block(indent + "    ")
                self.lines += [f"{indent}    pass"] * self.lines[-1].endswith(":")
            del self.counters[len(self.counters) - is_loop :]
            if not is_loop or indent or rng.random() < 0.7:
                del self.names[known:]
        return None

    def finish(self):
        for _ in range(self.random.choice([1, 2, 2, 3, 4, 6])):
            self.add_block()
        # A number has the type of its later values even if no step of a loop sets it.
        is_carried = any(re.match(" +c ", line) for line in self.lines)
        results = [
            *self.names[len(self.specs) :],
            self.random.choice(self.names),
            "c * np.ones(())" if is_carried else "c",
        ]
        results += [self.expand(self.random.choice(options(_INEXACT))) for _ in range(self.random.choice([0, 2]))]
        return self.text(f"[{', '.join(filter(self._runs, results))}]")


def _watch(reached, variables, line):
    reached[line] += 1
    for value in variables.values():
        if not np.all(np.abs(np.asarray(value, float)) < _LIMIT) or np.size(value) > 60000 or reached.total() > 500:
            raise OverflowError


def compiled(text, **names):
    exec(compile(text, "<fuzzed>", "exec"), names := {"np": np, **names})
    return names["program"]
