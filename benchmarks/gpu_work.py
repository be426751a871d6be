"""Drawn work for a GPU: the survey's, and in between the layers of models at a GPU's sizes."""

import math
import random
from dataclasses import replace

from drawn_work import Case, Operand, drawn_case, function_of

import cinnpy as cn

_HALVES = ["float16", "bfloat16"]


class _Draw(random.Random):
    """Each kind of work is a method that returns the operands, our expression and PyTorch's."""

    def size(self, low, high):
        """Log-uniform. Two in three are a multiple of 64, as those of most models are."""
        size = round(math.exp(self.uniform(math.log(low), math.log(high))))
        return size if self.random() < 1 / 3 or size < 64 else size // 64 * 64

    def dtype(self):
        return self.choice([*_HALVES, "float32"])

    def product(self, m, n, k, dtype):
        turned = self.random() < 0.5
        operands = [Operand((m, k), dtype), Operand((n, k) if turned else (k, n), dtype), Operand((n,), dtype)]
        text = f"a @ b{'.mT' * turned}"
        if self.random() < 0.5:
            return operands[:2], text, text
        return operands, f"cn.maximum({text} + c, 0)", f"({text} + c).relu()"

    def matmul(self):
        return self.product(*[self.size(1024, 6144) for _ in "mnk"], self.dtype())

    def skinny(self):
        sides = self.sample([self.size(1, 16), self.size(1024, 16384)], 2)
        return self.product(*sides, self.size(1024, 8192), self.dtype())

    def deep(self):
        return self.product(self.size(8, 256), self.size(8, 256), self.size(1 << 14, 1 << 18), self.dtype())

    def int8(self):
        m, n, k = (self.size(1024, 4096) // 8 * 8 for _ in "mnk")
        operands = [Operand((m, k), "int8"), Operand((n, k), "int8")]
        return operands, 'a.astype("int32") @ b.mT.astype("int32")', "torch._int_mm(a, b.mT)"

    def convolution(self):
        side, taps, dtype = self.choice([7, 14, 14, 28, 56, self.size(5, 60)]), self.choice([1, 3, 3]), self.dtype()
        channels, filters = (self.choice([64, 128, 256, 512, self.size(16, 300)]) for _ in "cf")
        operands = [
            Operand((self.size(8, 64), channels, side, side), dtype),
            Operand((filters, channels, taps, taps), dtype),
        ]
        call = f"conv2d(a, b, stride={self.choice([1, 1, 2])}, padding={taps // 2})"
        return operands, f"ops.{call}", f"F.{call}"

    def attention(self):
        shape = self.size(1, 4), self.choice([8, 12, 32]), self.size(256, 8192), self.choice([64, 64, 80, 128, 128])
        call = f"(a, b, c, is_causal={self.random() < 0.5})"
        return [Operand(shape, self.dtype())] * 3, f"ops.attention{call}", f"F.scaled_dot_product_attention{call}"

    def norm(self):
        width, dtype = self.choice([self.size(2, 1 << 17), self.size(256, 8192), 50257]), self.dtype()
        a, row = Operand(((1 << 26) // width, width), dtype), Operand((width,), dtype)
        operands, call = self.choice(
            [
                ([a], "softmax(a, -1)"),
                ([a], "log_softmax(a, -1)"),
                ([a, row, row], f"layer_norm(a, ({width},), b, c)"),
                ([a, row], f"rms_norm(a, ({width},), b)"),
            ]
        )
        return operands, f"ops.{call}", f"F.{call}"

    def stream(self):
        a = Operand((self.size(4096, 16384), self.size(4096, 8192)), self.dtype())
        return self.choice(
            [
                ([a, a], "a * b + 1", "a * b + 1"),
                ([a], "a * cn.sigmoid(a)", "F.silu(a)"),
                ([a], "a.mT", "a.mT.contiguous()"),
                *[([a], f"a.sum({axis})", f"a.sum({axis})") for axis in ("0", "1", "")],
            ]
        )


KINDS = ("matmul", "skinny", "deep", "int8", "convolution", "attention", "norm", "stream")


def drawn_layer(seed, number):
    kind = KINDS[number % len(KINDS)]
    operands, ours, in_torch = getattr(_Draw(f"{seed} {number}"), kind)()
    return Case(kind, operands, ours, None, in_torch)


def module_of(case, target):
    tensors = [cn.placeholder(x.shape, x.dtype, name=f"x{k}") for k, x in enumerate(case.operands)]
    return cn.lower(case.kind, [*tensors, function_of(case.ours)(*tensors)], target)


def drawn_modules(seed, count, target, only=()):
    """The number, description and module of each case. Even ones are the survey's, dense and eight times the size."""
    for number in range(count):
        case = drawn_layer(seed, number // 2) if number % 2 else drawn_case(seed, number // 2, scale=8)
        case = replace(case, operands=[replace(x, layout="dense") for x in case.operands])
        if not only or {str(number), case.kind} & set(only):
            yield number, case, module_of(case, target)
