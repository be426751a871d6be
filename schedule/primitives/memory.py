"""Primitives that say where and how values are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from cinnpy.ir.analysis.tree import Tree, common_depth
from cinnpy.ir.analysis.value_ranges import holds
from cinnpy.ir.arith.isl import Model
from cinnpy.ir.expr import Buffer, Cast, Expr, Load, Memory, Select, index
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import any_of, cast, select
from cinnpy.ir.expr.walk import Rewriter, loads
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.module import Layout, Storage
from cinnpy.ir.nodes.stmt import Body, Stmt
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import Edit, branch, edited, followed_by, preceded_by, replaced_by, with_storage
from cinnpy.schedule.handles import BlockHandle, BlockLike
from cinnpy.schedule.index_map import IndexMap
from cinnpy.schedule.recording import dtype_of
from cinnpy.schedule.refusal import Refusal, suggestion, whole_number
from cinnpy.schedule.tiles import own_axes, right_after, tiles_for, whole_nest

_MAX_ALIGNMENT = 1 << 16


class MemorySteps(ScheduleBase):
    @primitive
    def cache_read(
        self, block: BlockLike, tensor: BlockLike, memory: str, dtype: object = None, read: int | None = None
    ) -> BlockHandle:
        """Makes a block read a copy of `tensor` in a `memory`, as for `set_buffer`. Returns the copying block.

        With `dtype`, the copy is stored in that type, which must hold every value exactly. The block's own conversion
        to that type then goes, so a half or an int8 is widened once, while it is packed.

        If the block reads the tensor at several indices, `read` picks one by its position, and the others stay.

        Before:

            for i in range(n):
              B[i] = A[i] * 2.0

        After `cache_read("B", A, "local")`:

            for ax0 in range(n):
              A_local[ax0] = A[ax0]
            for i in range(n):
              B[i] = A_local[i] * 2.0
        """
        tree, site, scope = self._tree, self._site(block), _memory(memory)
        source = self._state.read_by(site, tensor)
        if source not in site.block.formula.reads:
            raise Refusal(f"{site.name} does not read {source.name} element by element", culprit=site.name)
        stored = source.dtype if dtype is None else dtype_of(dtype)
        if not holds(stored, tree, Load(source, (index.of(0),) * len(source.shape))):
            raise Refusal(f"{stored} may not hold every value of {source.name}, which is {source.dtype}")
        name = self._new_name(f"{source.name}_{scope}")
        cached = Buffer(name, source.shape, stored)
        own = [load for load in loads(site.block.formula.exprs) if load.buffer is source]
        others = [] if read is None else [x for x in own if x is not own[whole_number(read, "read", 0, len(own) - 1)]]
        reader = _redirected(site.block, {source: cached}, others)
        copy = _copy_block(name, source, cached)
        shared = max((common_depth([writer, site]) for writer in tree.writers(source)), default=0)

        def bodies() -> Iterator[Body]:
            # A recurrence's own elements are copied in the loops that it shares with others, or further in.
            for depth in range(min(shared, tree.own_depth(site) or shared), shared + 1):
                tiles = tiles_for(tree, copy, site.loops[:depth], [replace(site, block=reader)], self._new_var)
                for nest in tiles if depth else [whole_nest(copy, self._new_var)]:
                    edits = [(site.block, replaced_by(reader)), (branch(site, depth), preceded_by(nest))]
                    yield edited(tree, [site.nest], edits)

        self._commit_first(bodies(), [name], storage={**self.module.storage, cached: Storage(scope)})
        return BlockHandle(name)

    @primitive
    def cache_write(self, block: BlockLike, memory: str) -> BlockHandle:
        """Makes a block compute into a temporary in a `memory`, as for `set_buffer`.

        Returns the new block that copies it to the tensor. A reduction's temporary has the type of its accumulator.
        A recurrence reads its earlier elements from the temporary too. Each part of a tuple gets a temporary and a
        copy, and `get_consumers(block)` lists the copies.

        Before:

            for i in range(n):
              B[i] = A[i] * 2.0

        After `cache_write("B", "local")`:

            for i in range(n):
              B_local[i] = A[i] * 2.0  # block B
            for i in range(n):
              B[i] = B_local[i]  # block B_store
        """
        site, scope = self._site(block), _memory(memory)
        old = site.block
        if old.is_call or len(self._tree.writers(old.buffer)) > 1:
            raise Refusal(f"{site.name} does not write one buffer element by element", culprit=site.name)
        is_carried, dtypes = self._tree.is_carried(old.buffer), [buffer.dtype for buffer in old.buffers]
        names, cached, copies = [axis.var.name for axis in old.stored_axes], dict[Buffer, Buffer](), []
        for buffer, dtype in zip(old.buffers, old.reducer.accumulator_types if old.reducer else dtypes, strict=False):
            # Blocks that will read the temporary in place of the tensor must find the tensor's type.
            dtype = buffer.dtype if is_carried else dtype
            cached[buffer] = Buffer(self._new_name(f"{buffer.name}_{scope}"), buffer.shape, dtype)
            name = self._new_name(f"{buffer.name if old.buffers[1:] else site.name}_store")
            copies.append(_copy_block(name, cached[buffer], buffer, names))
        storage = {**self.module.storage, **dict.fromkeys(cached.values(), Storage(scope, carried=is_carried))}
        blocks = {site: replace(old, buffers=tuple(cached.values()))}
        if is_carried:  # the temporary takes over the carrying: the block's own nest reads it, and the copy follows
            storage |= {buffer: replace(self.module.storage_of(buffer), carried=False) for buffer in cached}
            for user in [x for x in self._tree.consumers(site) if x.nest is site.nest]:
                blocks[user] = _redirected(blocks.get(user, user.block), cached)
            placed = [(site.nest, whole_nest(copy, self._new_var)) for copy in copies]
        else:
            placed = [right_after(self._tree, site, copy, self._new_var) for copy in copies]
        edits: list[tuple[Stmt, Edit]] = [(user.block, replaced_by(block)) for user, block in blocks.items()]
        edits.append((placed[0][0], followed_by(*[nest for _, nest in placed])))
        moved = [copy.name for copy in copies]
        self._commit(edited(self._tree, [site.nest], edits), moved, reorders=not is_carried, storage=storage)
        return BlockHandle(moved[0])

    @primitive
    def set_buffer(self, block: BlockLike, memory: str) -> None:
        """Puts a temporary in "global", "shared", "local" or "warp" memory.

        On the GPU, shared memory is common to the threads of a block, and local memory is private to a thread. A tile
        in warp memory is spread over the registers of a warp, so each element must be used by one thread alone. On the
        CPU they are all the same: a temporary's size and the loop that holds it decide where it goes.

        Before:

            for i in range(n):
              P = alloc(float32[1], "local")
              P[0] = A[i] * 2.0
              B[i] = P[0] + 1.0

        After `set_buffer("P", "global")`:

            for i in range(n):
              P = alloc(float32[1], "global")
              P[0] = A[i] * 2.0
              B[i] = P[0] + 1.0
        """
        site, scope = self._site(block), _memory(memory)
        if scope != "global" and len(self._tree.writers(site.block.buffer)) > 1:
            raise Refusal(f"{site.name} is part of a scatter, whose buffer stays in global memory")
        storage = self.module.storage_of(site.block.buffer)
        if scope != "shared" and (storage.is_filled_early or storage.swizzled):
            how = "double-buffered" if storage.double else "pipelined" if storage.stages else "swizzled"
            raise Refusal(f"{site.name} is {how}, which needs shared memory")
        if scope != "global" or not self._tree.is_output(site.block.buffer):
            self._commit(storage=with_storage(self._tree, site, memory=scope))

    @primitive
    def transform_layout(self, block: BlockLike, fn: Callable[..., Any]) -> None:
        """Stores element `(i, j, ...)` of a temporary at `fn(i, j, ...)`, which must be one-to-one.

        `fn` takes indices of the whole tensor. Loops stay as they are, and the buffer is padded to whole tiles.

        Before:

            for i in range(8):
              for j in range(32):
                P[i, j] = A[i, j] * 2.0

        After `transform_layout("P", lambda i, j: (j // 16, i, j % 16))`:

            for i in range(8):
              for j in range(32):
                P[j // 16, i, j % 16] = A[i, j] * 2.0
        """
        site = self._site(block)
        buffer = site.block.buffer
        layout = Layout(*IndexMap.of(fn, len(buffer.shape)).parsed())
        _require_one_to_one(self._tree, buffer, layout)
        if self.module.storage_of(buffer).alignments:
            raise Refusal(
                f"the strides of {buffer.name} have been aligned", "Call storage_align after transform_layout."
            )
        self._commit(storage=with_storage(self._tree, site, needs_own_layout=True, layout=layout))

    @primitive
    def storage_align(self, block: BlockLike, axis: int, factor: int, offset: int) -> None:
        """Pads a temporary so that the stride of `axis`, in elements, satisfies `stride % factor == offset`.

        A stride of 33 in place of 32 avoids bank conflicts when a column of a shared tile is accessed.

        Before:

            P = alloc(float32[8, 32], "global")

        After `storage_align("P", 0, 32, 1)`:

            P = alloc(float32[8, 33], "global")
        """
        site = self._site(block)
        storage = self.module.storage_of(site.block.buffer)
        rank = len(storage.layout.indices if storage.layout else site.block.buffer.shape)
        position = whole_number(axis, "the axis", -rank, rank - 1) % rank
        if position == rank - 1:
            raise Refusal("the last axis has a stride of 1", "Name the axis whose rows are to be padded, such as -2.")
        factor = whole_number(factor, "the factor", 1, _MAX_ALIGNMENT)
        others = tuple(each for each in storage.alignments if each[0] != position)
        alignment = position, factor, whole_number(offset, "the offset", 0, _MAX_ALIGNMENT) % factor
        self._commit(storage=with_storage(self._tree, site, needs_own_layout=True, alignments=(*others, alignment)))


def _memory(memory: object) -> Memory:
    choices: tuple[Memory, ...] = get_args(Memory)
    for choice in choices:
        if isinstance(memory, str) and memory == choice:
            return choice
    raise Refusal(f"{memory!r} is not a kind of memory", suggestion(str(memory), choices))


def _redirected(block: Block, copies: Mapping[Buffer, Buffer], left_alone: Sequence[Load] = ()) -> Block:
    exact: set[Expr] = set()  # the copies' elements, converted back to the types of the originals

    def rule(node: Expr) -> Expr:
        match node:
            case Load(buffer, indices) if buffer in copies:
                restored = cast(Load(copies[buffer], indices), node.dtype)
                exact.update([restored] if isinstance(restored, Cast) else [])
                return restored
            case Cast(Select(condition, then, otherwise)) if not node.bits and exact & {then, otherwise}:
                return select(condition, *[rule(cast(side, node.dtype)) for side in (then, otherwise)])
            case Cast(Cast(stored) as restored) if restored in exact and not node.bits:
                # An integer that is stored as a float would saturate where it should wrap.
                is_alike = node.dtype.is_float or stored.dtype.is_float == restored.dtype.is_float
                return cast(stored, node.dtype) if is_alike else node
        return node

    redirect = Rewriter(rule, keep=lambda node: not node.has_load or node in left_alone)
    return replace(block, formula=Formula.of(*map(redirect, block.formula.exprs)))


def _copy_block(name: str, source: Buffer, destination: Buffer, names: Sequence[str] = ()) -> Block:
    axes = own_axes(source.shape, names)
    point: tuple[Expr, ...] = tuple(axis.var for axis in axes)
    return Block(
        name, "assign", axes, point, (destination,), Formula.of(*point, cast(Load(source, point), destination.dtype))
    )


def _require_one_to_one(tree: Tree, buffer: Buffer, layout: Layout) -> None:
    if len(layout.axes) != len(buffer.shape):
        raise Refusal(f"{buffer.name} has {len(buffer.shape)} axes, but the function takes {len(layout.axes)}")
    ranges = tree.ranges()
    for var, extent in zip(layout.axes, buffer.shape, strict=True):
        ranges = ranges.within(var, extent)
    model = Model(tree.ranges())
    negative = any_of(index.less(value, 0) for value in layout.indices)
    if example := model.any_of(model.points(ranges, layout.axes, layout.axes, [negative])):
        raise Refusal(f"{buffer.name}{list(example.point)} would be stored at a negative index{example.setting}")
    if example := model.collision(model.points(ranges, layout.axes, [*layout.axes, *layout.indices]), len(layout.axes)):
        raise Refusal(
            f"two elements of {buffer.name} would both be stored at {list(example.point)}{example.setting}",
            "Keep every part of every index: beside j // 16 there must be j % 16.",
        )
