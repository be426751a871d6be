"""Where each temporary lives, how large it is, and where each of its elements goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cinnpy.ir.analysis import coverage
from cinnpy.ir.analysis.accesses import row_major
from cinnpy.ir.analysis.aliasing import homes
from cinnpy.ir.analysis.region import Span, invariant_bound, span
from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Path, Site, Tree, common_depth
from cinnpy.ir.arith.simplify import rejoined, simplify
from cinnpy.ir.expr import ZERO, Buffer, Expr, Load, Memory, Var, index
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.module import Layout, Module
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, Body
from cinnpy.ir.planning import gpu
from cinnpy.ir.planning.folding import Lifetimes
from cinnpy.ir.planning.gpu import KernelPlan
from cinnpy.ir.planning.prefetch import prefetches_of
from cinnpy.ir.planning.tensorizing import match_of
from cinnpy.ir.planning.window import window_of
from cinnpy.ir.support.caching import cached_property

_MAX_AUTO_LOCAL = 256  # elements per thread: a larger temporary goes in registers only if the schedule says so
_MAX_AUTO_SHARED = 32 * 1024  # bytes


@dataclass(frozen=True, eq=False)
class Placement:
    """`buffer` is allocated in the innermost loop of `scope`, and holds the tensor's element `axes` at `indices`."""

    buffer: Buffer
    scope: Path
    axes: tuple[Var, ...]
    indices: tuple[Expr, ...]
    ring: tuple[int, int] | None = None  # the axis of the layout that is folded, and the steps that it keeps

    def place(self, load: Load) -> Load:
        at = substituter(dict(zip(self.axes, map(rejoined, load.indices), strict=True)))
        return Load(self.buffer, tuple(map(at, self.indices)), load.mask)


class StoragePlan:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.tree = Tree(module)
        self.kernels = gpu.kernels_of(self.tree)
        self.kernel_of = {site.name: kernel for kernel in self.kernels for site in kernel.sites}
        self._homes = homes(module.shares)
        self._memories: dict[Buffer, Memory] = {}
        self.windows = {
            buffer: window_of(self.tree, buffer, storage.window)
            for buffer, storage in module.storage.items()
            if storage.window is not None and self.tree.writers(buffer)
        }
        self.prefetches: dict[Var, Body] = {}  # the prefetches at the top of each loop
        for hint in module.prefetches:
            loop, fetches = prefetches_of(self.tree, hint)
            self.prefetches[loop] = self.prefetches.get(loop, ()) + fetches
        self.matches = {hint.loop: match_of(self.tree, hint) for hint in module.tensorized}
        self._lifetimes = {
            buffer: Lifetimes(self.tree, buffer, self.kernel_of)
            for buffer, storage in module.storage.items()
            if storage.carried and self.tree.writers(buffer) and not self.tree.is_output(buffer)
        }
        self.placements: dict[Buffer, Placement] = {}
        for site in reversed(self.tree.all_sites()):  # a choice of memory depends on how the readers are run
            given = (*module.signature.outputs, *self._homes)
            if own := [x for x in site.block.buffers if x not in self.placements and x not in given]:
                self.placements |= self._choose_memory(own)
        for buffer, home in self._homes.items():
            whole = tuple(Var("ax") for _ in buffer.shape)
            self.placements[buffer] = self.placements.get(home) or Placement(home, (), whole, whole)

    @cached_property
    def temporaries(self) -> list[Placement]:
        """The placements of the temporaries, in the order in which they are computed."""
        return [each for buffer, each in reversed(self.placements.items()) if buffer not in self._homes]

    def step(self, site: Site) -> int:
        """The index of the block's kernel or host loop (GPU), or nest (CPU). Each finishes before the next starts."""
        if self.module.target.is_gpu:
            own = self.kernel_of[site.name]
            return next(k for k, x in enumerate(self.kernels) if (x.host_loop or x) is (own.host_loop or own))
        return self.tree.nest_number(site)

    def scope(self, buffer: Buffer) -> Path:
        """The loops each of whose iterations has its own copy of the buffer."""
        return self._lifetimes[buffer].scope if buffer in self._lifetimes else self.tree.scope(buffer)

    def memory(self, buffer: Buffer) -> Memory:
        return self._memories.get(buffer, "global")

    def owners(self, buffer: Buffer) -> tuple[str, ...]:
        """The GPU axes along which there are separate copies of the buffer."""
        writer, scope = self.tree.writers(buffer)[0], self.scope(buffer)
        kernel = self.kernel_of[writer.name]
        if self.memory(buffer) == "local":
            return tuple(kernel.launch)
        if self.memory(buffer) == "global" and not gpu.is_in_kernel(self.tree, scope):
            return ()
        if self.memory(buffer) == "warp":  # its lanes share the elements out, or else each has them all
            own = [x.kind for x in writer.loops_feeding("spatial") if x not in scope]
            sharing = [axis for axis in kernel.lanes if axis in own or kernel.is_warp_wide(writer)]
            return tuple(axis for axis in kernel.launch if axis not in sharing)
        used = gpu.loops_used(writer)
        return (*gpu.grid_axes(kernel), *[x.kind for x in scope if x.kind in THREAD_AXES and x.var in used])

    def foreign_read(self, buffer: Buffer) -> tuple[Site, coverage.Gap] | None:
        """A reader that needs an element from another thread's, or another GPU block's, copy of the buffer."""
        writers = self.tree.writers(buffer)
        kernel, owners = self.kernel_of[writers[0].name], self.owners(buffer)
        fixed = owners or gpu.grid_axes(kernel)
        for reader in self.tree.readers(buffer) + writers[1:]:
            if self.kernel_of[reader.name] is not kernel:
                if owners or self.memory(buffer) != "global":
                    return reader, coverage.Gap()
                continue
            if self.tree.is_carried(buffer):  # the order of its accesses is checked apart
                if (owners or self.memory(buffer) != "global") and not self._is_private(
                    buffer, owners, [writers[0], reader]
                ):
                    return reader, coverage.Gap()
                continue
            for writer in [x for x in writers if x is not reader and self.kernel_of[x.name] is kernel]:
                depth = common_depth([writer, reader])
                written = gpu.thread_space(writer, depth, fixed, owners, kernel, finished=True)
                read = gpu.thread_space(reader, depth, fixed, self.owners(reader.block.buffer), kernel, finished=False)
                if gap := coverage.unwritten(written, read):
                    return reader, gap
        return None

    def _is_private(self, buffer: Buffer, owners: Sequence[str], users: Sequence[Site]) -> bool:
        """Whether a carried buffer's scope holds every loop of its users that is bound to one of `owners`."""
        scope = self.scope(buffer)
        # Along a thread axis that the writer, which comes first, does not bind, every thread computes all of it.
        owners = [x for x in owners if x not in THREAD_AXES or any(loop.kind == x for loop in users[0].loops)]
        is_local = self.kernel_of[users[0].name].host_loop is None or gpu.is_in_kernel(self.tree, scope)
        return is_local and not any(loop.kind in owners for site in users for loop in site.loops[len(scope) :])

    def _choose_memory(self, buffers: Sequence[Buffer]) -> dict[Buffer, Placement]:
        """Chooses one memory space for all of a block's buffers, since it decides which threads run the block."""

        def placed(memory: Memory) -> dict[Buffer, Placement]:
            return {buffer: self._place(buffer, memory) for buffer in buffers}

        asked, scope = self.module.storage_of(buffers[0]).memory, self.scope(buffers[0])
        is_private = gpu.is_in_kernel(self.tree, scope)
        if asked == "warp" and not self.module.target.is_gpu:
            asked = "local"
        if asked or not is_private or not self.module.target.is_gpu:
            return placed(asked or ("local" if is_private else "global"))
        widest = max(buffer.dtype.itemsize for buffer in buffers)
        limits: dict[Memory, int] = {"local": _MAX_AUTO_LOCAL, "shared": _MAX_AUTO_SHARED // widest}
        writer = self.tree.writers(buffers[0])[-1]
        # There are no atomics on registers, and a thread gets only its share of a warp's results.
        if writer.block.updates_in_place or self.kernel_of[writer.name].is_warp_wide(writer):
            del limits["local"]
        for memory, limit in limits.items():
            placements = placed(memory)
            sizes = [index.as_int(each.buffer.size) for each in placements.values()]
            if all(size is not None and size <= limit for size in sizes) and not any(map(self.foreign_read, buffers)):
                return placements
        return placed("global")

    def _place(self, buffer: Buffer, memory: Memory) -> Placement:
        self._memories[buffer] = memory
        storage, scope = self.module.storage_of(buffer), self.scope(buffer)
        writer = self.tree.writers(buffer)[0]
        kernel = self.kernel_of[writer.name]
        owners = self.owners(buffer) if self.module.target.is_gpu else ()
        axes = tuple(Var("ax") for _ in buffer.shape)
        layout = storage.layout or Layout(axes, axes)
        whole = self._whole_shape(buffer, layout)
        window = self.windows.get(buffer)
        if window:
            scope = window.scope
        if scope or owners:
            space = self._footprint(writer, len(scope) + bool(window), owners, kernel)
            at = substituter(dict(zip(layout.axes, map(space.block.bind, space.block.indices), strict=True)))
            spans = [_invariant_span(at(x), space, extent) for x, extent in zip(layout.indices, whole, strict=True)]
        else:
            spans = [Span(ZERO, ((1, extent),)) for extent in whole]
        shape = [each.size for each in spans]
        indices = [each.offset_of(value) for each, value in zip(spans, layout.indices, strict=True)]
        for axis, each in enumerate(spans):
            if window and window.sliding[0].var in each.base.free:
                shape[axis] = _ring_size(each)
                indices[axis] = layout.indices[axis] % shape[axis]
        ring = self._lifetimes[buffer].ring(layout, shape) if buffer in self._lifetimes else None
        if ring is not None:
            axis, size = ring
            shape[axis], indices[axis] = index.of(size), layout.indices[axis] % size
        for axis, factor, offset in sorted(storage.alignments, reverse=True):
            _align(shape, indices, axis, factor, offset)
        if memory == "local" and self.module.target.is_gpu and index.as_int(index.product(shape)) is None:
            memory = "global"  # registers cannot be sized at run time, so each thread gets a slice of the workspace
        if memory != "local":
            for owner in owners:
                if memory == "global" or owner in (kernel.lanes if memory == "warp" else THREAD_AXES):
                    shape.insert(0, kernel.launch[owner])
                    indices.insert(0, GPU_VARS[owner])
        placed = Buffer(
            buffer.name,
            tuple(shape),
            buffer.dtype,
            memory=memory,
            double=storage.double,
            folded=bool(ring),
            stages=storage.stages,
            swizzle=(index.as_int(shape[-1]) or -1) if storage.swizzled and shape else 0,
        )
        in_workspace = self.module.target.is_gpu and memory == "global"
        is_outermost = in_workspace or not gpu.is_in_kernel(self.tree, scope)
        return Placement(placed, () if is_outermost else scope, layout.axes, tuple(indices), ring)

    def _footprint(self, writer: Site, depth: int, owners: Sequence[str], kernel: KernelPlan) -> Space:
        if self.module.target.is_gpu:
            return gpu.thread_space(writer, depth, owners, owners, kernel, finished=True)
        return Space.below(writer, depth, self.tree.ranges(writer.loops[:depth]))

    def _whole_shape(self, buffer: Buffer, layout: Layout) -> list[Expr]:
        if layout.indices == layout.axes:
            return list(buffer.shape)
        ranges = self.tree.ranges()
        for var, extent in zip(layout.axes, buffer.shape, strict=True):
            ranges = ranges.within(var, extent)
        lasts = [ranges.extreme(value, layout.axes, upper=True) for value in layout.indices]
        assert None not in lasts, "transform_layout accepts only bounded layouts"
        return [simplify(index.maximum(last + 1, 0), self.tree.ranges()) for last in lasts if last is not None]


def _invariant_span(value: Expr, space: Space, extent: Expr) -> Span:
    """The span of `value`, with a size that depends on no loop."""
    whole = Span(ZERO, ((1, extent),))
    # A reduction writes its initial value even where its own loops are empty.
    found = span([(value, space.about(value))], extent) or whole
    steps = []
    for stride, count in found.steps:
        bound = invariant_bound(count, space.outer)
        if bound is None or (len(found.steps) == 1 and space.outer.proves(bound - extent)):
            return whole
        steps.append((stride, simplify(index.maximum(bound, 0), space.outer.outside())))
    return Span(found.base, tuple(steps))


def _ring_size(moving: Span) -> Expr:
    """The size of a circular buffer for the span.

    A constant size is rounded up to a power of two, to avoid a division.
    """
    size = index.combine([(count - 1, stride) for stride, count in moving.steps], 1)
    known = index.as_int(size)
    return index.maximum(size, 1) if known is None else index.of(1 << max(known - 1, 0).bit_length())


def _align(shape: list[Expr], indices: list[Expr], axis: int, factor: int, offset: int) -> None:
    """Merges the dimensions after `axis` into one, padded so that the axis's `stride % factor == offset`."""
    position = row_major(indices[axis + 1 :], shape[axis + 1 :])
    stride = index.product(shape[axis + 1 :])
    shape[axis + 1 :] = [stride + (offset - stride) % factor]
    indices[axis + 1 :] = [position]
