"""What the automatic schedules of drawn work compile to on a GPU. It needs no GPU, and it measures no time.

Registers, spills and the instruction mix come from NVRTC and nvdisasm. Coalescing and bank conflicts come from the
addresses of the first warp of a block in the middle of the grid.
"""

import argparse
import itertools
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import files
from pathlib import Path

from gpu_work import drawn_modules

import cinnpy as cn
from cinnpy.backends.cuda.codegen.expressions import swizzle_of
from cinnpy.backends.cuda.codegen.vectors import AsyncCopy, Vectorizer, VectorMove
from cinnpy.ir.expr.evaluate import evaluate, evaluate_node
from cinnpy.ir.expr.walk import loads, postorder
from cinnpy.ir.nodes.stmt import BLOCK_AXES, GPU_VARS, THREAD_AXES, For, If, Store, buffers_used

_CLASSES = {
    "tensor": "HMMA IMMA",
    "float": "FFMA FMUL FADD DFMA DMUL DADD FMNMX MUFU F2FP F2F HADD2",
    "global": "LDG STG LDGSTS RED REDG ATOMG",
    "shared": "LDS STS LDSM",
    "local": "LDL STL",
}
_CLASS_OF = {opcode: name for name, opcodes in _CLASSES.items() for opcode in opcodes.split()}
_SECTOR, _BANKS, _WARP = 32, 32, 32
COALESCED = 0.4  # of the bytes that are moved. A stride of 2 can use only half, and less where rows are not aligned


@dataclass
class KernelReport:
    name: str
    registers: int
    spilled: int  # bytes, with any stack
    shared: int
    mix: Counter
    used: float  # of the bytes of global memory that the main loop moves
    turns: float  # that its accesses to shared memory take, over the least that they could
    widest: int  # the bytes of its widest access to global memory

    def __str__(self):
        mix = " ".join(f"{name} {self.mix[name]}" for name in [*_CLASSES, "other"] if self.mix[name])
        return (
            f"{self.registers:4} registers {self.spilled:4} B spilled {self.shared / 1024:5.1f} KB shared "
            f"{self.used:4.0%} coalesced {self.widest:2} B wide {self.turns:4.1f}x bank turns   {mix}"
        )


def disassembled(cubin):
    """The lines of each kernel: labels, and instructions without their addresses."""
    (tool,) = [x.locate() for x in files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        text = subprocess.run(
            [tool, "-c", "kernel.cubin"], cwd=folder, capture_output=True, text=True, check=True
        ).stdout
    _, *parts = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)
    pattern = r"^(?:\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(.*?)\s*;|(\.L\w+:))"
    return {
        name: ["".join(found) for found in re.findall(pattern, body, re.MULTILINE)]
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def main_loop(lines):
    """The opcodes of the innermost loop with the most work, or of the whole kernel if that is mostly outside loops."""
    places = {line[:-1]: k for k, line in enumerate(lines) if line.endswith(":")}
    jumps = [
        (places[to[1]], k) for k, x in enumerate(lines) if (to := re.match(r"BRA.*`\((\S+)\)", x)) and to[1] in places
    ]
    loops = [(start, end) for start, end in jumps if start < end - 1]
    inner = [x for x in loops if not any(y != x and x[0] <= y[0] and y[1] <= x[1] for y in loops)]
    opcodes = [None if line.endswith(":") else re.split(r"[ .]", line)[0] for line in lines]
    bodies = [[x for x in opcodes[start : end + 1] if x] for start, end in inner]
    bodies = [body for body in bodies if any(_CLASS_OF.get(x) in ("global", "shared") for x in body)]

    def work(body):
        return sum(8 if _CLASS_OF[x] == "tensor" else 1 for x in body if x in _CLASS_OF), -len(body)

    return max(bodies, key=work, default=[x for x in opcodes if x and x != "NOP"])


def _in_each(root, lanes):
    """The value of `root` in each lane. A node is computed once for each set of operands, as most lanes share them."""
    known = {}
    for node in postorder([root]):
        if node.operands:
            operands = list(zip(*[known[x] for x in node.operands], strict=True))
            values = {x: evaluate_node(node, list(x)) for x in set(operands)}
            known[node] = [values[x] for x in operands]
        else:
            known[node] = [lane[node] for lane in lanes] if node in lanes[0] else [node.value] * len(lanes)
    return known[root]


class _Warp:
    """Runs the addresses of one warp, through one iteration of each rolled loop."""

    def __init__(self, nest, scalars):
        launch = {axis: evaluate(extent, scalars) for axis, extent in nest.launch}
        block = {GPU_VARS[axis]: launch.get(axis, 1) // 3 for axis in BLOCK_AXES}
        threads = itertools.product(*[range(launch.get(axis, 1)) for axis in THREAD_AXES[::-1]])
        names = [GPU_VARS[axis] for axis in THREAD_AXES[::-1]]
        step = {nest.host_loop[0]: 1} if nest.host_loop else {}
        self.lanes = [
            scalars | step | block | dict(zip(names, x, strict=True)) for x in itertools.islice(threads, _WARP)
        ]
        self.requests = []  # (buffer, width, the address in each active lane, how often it runs, its rolled loop)

    def run(self, body, lanes, weight=1, loop=None):
        for stmt in body:
            if any(x.has_load for x in stmt.exprs) and stmt.bodies:  # it depends on data
                self.run(stmt.bodies[0], lanes, weight, loop) if isinstance(stmt, If) else None
            elif isinstance(stmt, For):
                self._loop(stmt, lanes, weight, loop)
            elif isinstance(stmt, If):
                for side, holds in ((stmt.then, True), (stmt.otherwise, False)):
                    if taking := [x for x in lanes if bool(evaluate(stmt.condition, x)) == holds]:
                        self.run(side, taking, weight, loop)
            elif stmt.bodies:
                self.run(stmt.bodies[0], lanes, weight, loop)
            elif isinstance(stmt, Store | VectorMove | AsyncCopy):
                for load in loads(stmt.exprs):
                    self._request(load, getattr(stmt, "width", load.dtype.itemsize), lanes, weight, loop)

    def _loop(self, stmt, lanes, weight, loop):
        if not any(x.memory != "local" for x in buffers_used(stmt.body)):
            return
        steps = range(evaluate(stmt.start, lanes[0]), evaluate(stmt.stop, lanes[0]))
        if stmt.kind != "unroll" and len(steps) > 8:  # neighbouring iterations share what the first level cache holds
            weight, loop, steps = weight * len(steps) / 8, stmt, steps[len(steps) // 2 // 8 * 8 :][:8]
        for step in steps:
            self.run(stmt.body, [x | {stmt.var: step} for x in lanes], weight, loop)

    def _request(self, load, width, lanes, weight, loop):
        if load.buffer.memory == "local" or any(x.has_load for x in load.operands):
            return
        at = [int(x) for x in _in_each(load.indices[0], lanes)]
        if load.mask is not None:
            at = list(itertools.compress(at, _in_each(load.mask, lanes)))
        if load.buffer.swizzle:
            shift, mask = swizzle_of(load.buffer)
            at = [x ^ (x >> shift & mask) for x in at]
        if at:
            self.requests.append((load.buffer, width, [x * load.dtype.itemsize for x in at], weight, loop))


def traffic(program, nest):
    """The share of the global bytes moved that are used, the turns in shared memory over the fewest, and a width."""
    warp = _Warp(nest, {})
    warp.run(Vectorizer((), set(buffers_used(nest.body)))(nest.body), warp.lanes)
    touched, turns, fewest, widest = {}, 0, 0, 0
    for buffer, width, addresses, weight, loop in warp.requests:
        if buffer.memory == "global":
            widest = max(widest, width)
            touched.setdefault((buffer, loop, weight), set()).update(x + k for x in addresses for k in range(width))
            continue
        words = {(x + k) // 4 for x in addresses for k in range(0, width, 4)}
        together = _BANKS * 4 // max(width, 4)  # wide accesses are served a part of the warp at a time
        parts = [addresses[k : k + together] for k in range(0, len(addresses), together)]
        banks = [
            Counter(w % _BANKS for w in {(x + k) // 4 for x in part for k in range(0, width, 4)}) for part in parts
        ]
        turns += weight * sum(max(each.values()) for each in banks)
        fewest += weight * max(len(parts), math.ceil(len(words) / _BANKS))
    # A value that the whole warp shares takes one sector, which is as few as there can be.
    used = sum(key[2] * max(len(each), _SECTOR) for key, each in touched.items())
    moved = sum(key[2] * _SECTOR * len({x // _SECTOR for x in each}) for key, each in touched.items())
    return used / moved if moved else 1, turns / fewest if fewest else 1, widest


def report(schedule):
    kernel = cn.build(schedule)
    program, code = kernel._planner.program, disassembled(kernel._binary.cubin)
    for nest, (name, used) in zip(program.nests, kernel.resources.items(), strict=True):
        mix = Counter(_CLASS_OF.get(opcode, "other") for opcode in main_loop(code[name]))
        spilled = max(used.spill_bytes, used.stack_bytes)
        yield KernelReport(name, used.registers, spilled, used.shared_bytes or 0, mix, *traffic(program, nest))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("only", nargs="*", help="numbers of cases, or kinds of work")
    options = parser.parse_args()
    total, faults = 0, {"spill": [], "are uncoalesced": [], "take over twice the turns in shared memory": []}
    for number, label, module in drawn_modules(options.seed, options.count, cn.Target(options.arch), options.only):
        kernels = list(report(cn.auto_schedule(module)))
        print(f"{number} {label}", *[f"    {each}" for each in kernels], sep="\n", flush=True)
        found = [(x.spilled, x.used < COALESCED, x.turns > 2) for x in kernels]
        for cases, flags in zip(faults.values(), zip(*found, strict=True), strict=False):
            cases += [number] * any(flags)
        total += 1
    print(f"\nOf {total} cases for {options.arch}:")
    for fault, cases in faults.items():
        print(f"  {len(cases)} {fault}{': ' * bool(cases)}{' '.join(map(str, cases))}")
    sys.exit(bool(faults["spill"] or faults["are uncoalesced"]))


if __name__ == "__main__":
    main()
