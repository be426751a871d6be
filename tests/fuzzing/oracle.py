"""One program, lowered, with its arguments and the results that every schedule of it must give."""

import contextlib
import ctypes
import re
import types
from dataclasses import dataclass, replace

import numpy as np

import cinnpy as cn
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.verify.memory import verify_memory_at
from fuzzing import processors, reference
from fuzzing.arrays import Mismatch, Placed


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
def _copy(source, size, result):
    ctypes.memmove(result, source, size)


@dataclass
class Call:
    sizes: dict
    inputs: dict
    expected: dict
    work: int


class Oracle:
    def __init__(self, program):
        self.program = program
        self.random = np.random.default_rng(program.seed)
        self.symbols = sorted(set(re.findall(r"\b[mnk]\b", program.definitions)))
        self.in_place = {}  # for an output, the input that it is stored over
        self.dropped_because = None  # why the program's constraints were refused, if they were
        self.module = self._lowered()
        self.calls = [self._call(sizes) for sizes in program.sizes[: None if self.symbols else 1]]

    def _lowered(self):
        program = self.program
        names = {"cn": cn, "copy": _copy, **{symbol: cn.Var(symbol) for symbol in self.symbols}}
        exec(program.definitions, names)
        self._tensors = names
        determined = {str(extent) for name in program.limits for extent in names[name].shape}
        self.listed = [symbol for symbol in self.symbols if symbol not in determined]
        try:
            group = names["group"] = cn.TensorGroup([names[name] for name in program.outputs])
            exec("\n".join(program.constraints), names)
            homes = group.allocate_buffers() if program.constraints else {}
            for output in program.outputs if homes else ():
                shared = [name for name in program.limits if homes.get(names[name]) is homes[names[output]]]
                self.in_place |= dict(zip([output], shared, strict=False))
            return self._lower(group)
        except cn.DefinitionError as error:
            if not program.constraints:
                raise
            self.in_place, self.dropped_because = {}, str(error)
            return self._lower(None)

    def _lower(self, group):
        inputs = [name for name in self.program.limits if name not in self.in_place.values()]
        self.order = [*self.listed, *inputs, *self.program.outputs]
        args = [self._tensors[name] for name in self.order]
        return cn.lower("fuzzed", args, processors.target_of(self.program), group)

    def by_variable(self, **sizes):
        return {self._tensors[name]: value for name, value in sizes.items() if name in self.symbols}

    def _call(self, sizes):
        inputs = {}

        def placeholder(shape, dtype, name, strided=False):
            low, high = (eval(limit, dict(sizes)) for limit in self.program.limits[name])
            inputs[name] = array = np.array(self.random.integers(low, high, shape), reference.numpy_type(dtype))
            if reference.is_float(array.dtype) and array.size and self.random.random() < 0.04:
                array.flat[self.random.integers(array.size)] = np.nan
            return reference.Tensor(array)

        names = {"cn": types.SimpleNamespace(**vars(reference), placeholder=placeholder), "copy": None, **sizes}
        with np.errstate(all="ignore"):
            exec(self.program.definitions, names)
        work = sum(value.array.size for value in names.values() if isinstance(value, reference.Tensor))
        return Call(sizes, inputs, {name: names[name].array for name in self.program.outputs}, work)

    @cached_property
    def _unscheduled(self):
        kernel = cn.build(self.module)
        return [self.run(kernel, call, "the unscheduled kernel") for call in self.calls]

    def check_kernel(self, kernel):
        for number, call in enumerate(self.calls):
            results = self.run(kernel, call, "the kernel")
            if self.program.target == "cuda":
                self.run(lambda *args: kernel(*args, reverse=True), call, "the kernel, in reverse,")
            else:
                for name, result in results.items():
                    if reference.is_float(result.dtype) and _bits(result) != _bits(self._unscheduled[number][name]):
                        raise Mismatch(f"the bits differ from the unscheduled kernel's: {name} with {call.sizes}")
            self.run(kernel, call, "the kernel, in place,", overlap=True)
        self._check_bad_index(kernel)

    def check_map(self, kernel):
        placed = [self._placed(call) for call in self.calls * (1 if self.symbols else 2)]
        kernel.map(*map(list, zip(*[each.arguments(self.order) for each in placed], strict=True)))
        for each in placed:
            each.check_memory("map")
            each.check_results("map", self.program.approximate)

    def _check_bad_index(self, kernel):
        """A schedule may skip a bad index, if nothing needs what it reads. It must never follow one."""
        call = self.calls[self.random.integers(len(self.calls))]
        tables = [x for x, (_, high) in self.program.limits.items() if high != "10" and call.inputs[x].size]
        if not tables:
            return
        name = tables[self.random.integers(len(tables))]
        table, is_extent = call.inputs[name].copy(), self.program.limits[name][0] == "-1"
        table.flat[self.random.integers(table.size)] = 5000 if is_extent else self.random.choice([-1, 1]) * (2**31 - 9)
        placed = self._placed(replace(call, inputs=call.inputs | {name: table}))
        with contextlib.suppress(cn.ArgumentError):
            kernel(*placed.arguments(self.order))
        placed.check_memory("the kernel, given a bad index,")

    def check_interpreter(self, interpreter, who="the interpreter", every_size=False):
        by_work = sorted(self.calls, key=lambda call: call.work)
        for call in by_work if every_size else [by_work[len(by_work) // 2]]:
            self.run(interpreter, call, who)

    def check_accesses(self, program):
        """At the sizes of the calls, and at those that the check draws for itself in every build."""
        for call in self.calls if self.symbols else ():
            known = {var: call.sizes[var.name] for var in program.signature.scalars if var.name in call.sizes}
            verify_memory_at(program, known)

    def run(self, kernel, call, who, overlap=False):
        """Calls `kernel`, and checks all that it leaves. With `overlap`, one array is both an input and an output."""
        placed = self._placed(call)
        if overlap and (self.in_place or not placed.overlap(self.random)):
            return None
        kernel(*placed.arguments(self.order))
        placed.check_memory(who)
        return placed.check_results(who, self.program.approximate)

    def _placed(self, call):
        turning = 0.5 if "strided" in self.program.definitions else 0.05
        return Placed(call, self.in_place, skew=self.random.random() < 0.3, turned=self.random.random() < turning)


def _bits(array):
    return np.where(array != array, np.zeros((), array.dtype), array).tobytes()
