"""Matches a loop nest against an instruction, and decides how the tiles at its edges are run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from cinnpy.ir.analysis.accesses import constant_stride
from cinnpy.ir.analysis.space import guards
from cinnpy.ir.analysis.tree import Path, Site, Tree
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import FALSE, Const, Expr, Load, NonNegative, SplitIndex, Var, index
from cinnpy.ir.expr.dtypes import BOOL, DType
from cinnpy.ir.expr.operators import all_of, apply, conjuncts
from cinnpy.ir.expr.walk import Rewriter, free_vars, plain, plain_rule, substituter
from cinnpy.ir.nodes.intrinsic import Intrinsic, Tensorized
from cinnpy.ir.nodes.stmt import GPU_VARS, For
from cinnpy.ir.planning.gpu import reducing_axes
from cinnpy.ir.planning.hints import UnmetHint
from cinnpy.ir.planning.matching import Mismatch, operands_for, values_for


@dataclass(frozen=True)
class Match:
    """The block's innermost loops `nest` are the instruction, whose axes are the variables `axes`.

    `operands` are in terms of the loops. Of the block's guards, `element_guards` skip whole results, and `term_guards`
    only some terms. If `whole` is None, lanes that fail a guard are padded with zeros. Otherwise the instruction runs
    only where `whole` holds, and plain loops elsewhere.
    """

    intrinsic: Intrinsic
    site: Site
    nest: Path
    axes: tuple[Var, ...]
    values: tuple[Expr, ...]  # the block's, in the instruction's type
    operands: tuple[Expr, ...]
    element_guards: tuple[Expr, ...]
    term_guards: tuple[Expr, ...]
    whole: Expr | None


def match_of(tree: Tree, hint: Tensorized) -> Match:
    """Raises UnmetHint unless the nest is an instance of the instruction."""
    if hint.loop not in tree.paths:
        raise UnmetHint(f"there is no loop {hint.loop.name}")
    path, intrinsic = tree.paths[hint.loop], hint.intrinsic
    site, *others = tree.sites_under(path)
    if others:
        problem = f"{hint.loop.name} holds {others[0].name} as well as {site.name}, and an instruction is one block"
        raise UnmetHint(problem, "Choose a loop further in.", hint.loop)
    nest = site.loops[len(path) - 1 :]
    _check_surroundings(tree, site, nest)
    intrinsic = _retyped(intrinsic, site.block.buffer.dtype)
    try:
        orders = list(_axis_orders(site, nest, intrinsic))
        ranges = tree.ranges(site.loops)
        terms = math.prod(max(ranges.interval(loop.stop)[1], 1) for loop in site.loops_feeding("reduce"))
        values = tuple(_bound(site, nest, x) for x in values_for(tree, site.block, intrinsic, terms))
        ways = [tuple(found[x.value] for x in intrinsic.operands) for found in operands_for(tree, values, intrinsic)]
        problems = {(axes, way): _misfit(tree, intrinsic, axes, way) for axes in orders for way in ways}
        if all(problems.values()):
            raise Mismatch(next(iter(problems.values())))
    except Mismatch as mismatch:
        raise UnmetHint(str(mismatch), f"The instruction {intrinsic.name} is:\n\n{intrinsic.text}", hint.loop) from None
    axes, operands = next(key for key, problem in problems.items() if not problem)
    return Match(intrinsic, site, nest, axes, values, operands, *_edges(tree, site, intrinsic, axes))


@cache
def _retyped(intrinsic: Intrinsic, dtype: DType) -> Intrinsic:
    """A warp's instruction that only copies will move any type of that size."""
    source, result = intrinsic.operands[0], intrinsic.result
    is_copy = intrinsic.values == (source.value,) and not intrinsic.reducer
    if not (intrinsic.cuda and is_copy and source.value.dtype.bits == dtype.bits and dtype is not BOOL):
        return intrinsic
    source, result = (replace(x, value=Var(x.value.name, dtype), limits=None) for x in (source, result))
    return replace(intrinsic, values=(source.value,), operands=(source,), result=result)


def _bound(site: Site, nest: Path, value: Expr) -> Expr:
    """In terms of the loops. A triangle's split has a loop of the nest in its extent, but does not change along it."""
    own = {loop.var for loop in nest}
    return Rewriter(lambda x: plain_rule(x) if isinstance(x, SplitIndex) and x.extent.free & own else x)(
        site.block.bind(value)
    )


def _check_surroundings(tree: Tree, site: Site, nest: Path) -> None:
    """An instruction runs all its points at once, and leaves no loop to put anything in."""
    top, block = nest[0].var, site.block
    for loop in site.loops:
        if loop.kind in (("parallel", *GPU_VARS) if loop in nest else ("vectorize",)):
            where = "in" if loop in nest else "round"
            raise UnmetHint(
                f"{loop.var.name} is marked {loop.kind}, and would be {where} the instruction", "", loop.var
            )
    if reducing_axes(site):
        raise UnmetHint(f"{site.name} is reduced across threads", "Call rfactor on that loop first.", top)
    if tree.is_carried(block.buffer) or tree.module.storage_of(block.buffer).window is not None:
        problem = f"{site.name} keeps its elements from one iteration to a later one, so their order matters"
        raise UnmetHint(problem, "Tensorize a stage that it reads.", top)
    used = {x.loop for x in tree.module.prefetches} | {x.loop for x in tree.module.tensorized if x.loop is not top}
    for loop in nest:
        if loop.var in used:
            raise UnmetHint(f"{loop.var.name} has a prefetch or another instruction already", "", loop.var)


def _axis_orders(site: Site, nest: Path, intrinsic: Intrinsic) -> Iterator[tuple[Var, ...]]:
    """The ways to take the nest's loops as the instruction's axes."""
    spatial, reducing = site.loops_feeding("spatial"), site.loops_feeding("reduce", "ordered")
    for loop in nest:
        if (loop in spatial) == (loop in reducing):
            raise Mismatch(f"{loop.var.name} must run over either the elements of {site.name} or its terms")
    sides: list[list[tuple[For, ...]]] = []
    wanted = intrinsic.extents[: intrinsic.rank], intrinsic.extents[intrinsic.rank :]
    for kind, loops, extents in zip(("spatial", "reduction"), (spatial, reducing), wanted, strict=True):
        own = [loop for loop in nest if loop in loops]
        orders = itertools.permutations(own) if len(own) == len(extents) else ()
        sides.append([x for x in orders if tuple(index.as_int(loop.stop) for loop in x) == extents])
        if not sides[-1]:
            raise Mismatch(
                f"the nest's {kind} loops have the extents {[x.stop for x in own]}, but the instruction's {[*extents]}"
            )
    return (tuple(loop.var for loop in (*first, *second)) for first, second in itertools.product(*sides))


def _misfit(tree: Tree, intrinsic: Intrinsic, axes: Sequence[Var], operands: Sequence[Expr]) -> str:
    for register, value in zip(intrinsic.operands, operands, strict=True):
        for var in [var for k, var in enumerate(axes) if var in value.free and k not in register.axes]:
            return f"`{plain(value)}` changes along {var.name}, but the operand {register.value.name} does not"
        if register.memory == "shared" and not _runs_along(tree, value, axes[register.axes[-1]]):
            return (
                f'the operand {register.value.name} must be an element of a tile in "shared" memory whose rows run '
                f"along {axes[register.axes[-1]].name}, and it is `{plain(value)}`"
            )
    return ""


def _runs_along(tree: Tree, value: Expr, var: Var) -> bool:
    if not isinstance(value, Load) or (storage := tree.module.storage_of(value.buffer)).memory != "shared":
        return False
    indices, layout = value.indices, storage.layout
    if layout:
        indices = tuple(map(substituter(dict(zip(layout.axes, indices, strict=True))), layout.indices))
    return bool(indices) and var in indices[-1].free and var not in free_vars(indices[:-1])


def _edges(
    tree: Tree, site: Site, intrinsic: Intrinsic, axes: Sequence[Var]
) -> tuple[tuple[Expr, ...], tuple[Expr, ...], Expr | None]:
    ranges = tree.ranges(site.loops)
    of_elements, every = (
        [x for guard in guards(site.block, only) for x in conjuncts(simplify(plain(guard), ranges))]
        for only in (True, False)
    )
    of_terms = [x for x in every if x not in of_elements]
    inside = [x for x in every if not x.free.isdisjoint(axes)]
    # With guards that fail only further along an axis, some lane is active exactly if the first is.
    slopes = [constant_stride(x.value, var) if isinstance(x, NonNegative) else None for x in inside for var in axes]
    cut = {k for k, var in enumerate(axes) for x in of_terms if var in x.free}
    is_paddable = all(slope is not None and slope <= 0 for slope in slopes) and (not cut or _pads(intrinsic, cut))
    is_paddable &= all(x.memory != "shared" for x in intrinsic.operands)  # the instruction reads that itself
    if is_paddable and all(not x.limits or x.limits[0] <= 0 <= x.limits[1] for x in intrinsic.operands):
        return tuple(of_elements), tuple(of_terms), None
    least = [ranges.extreme(x.value, axes, upper=False) if isinstance(x, NonNegative) else None for x in inside]
    whole = all_of(
        [FALSE if x is None else index.non_negative(x) for x in least] + [x for x in every if x not in inside]
    )
    if simplify(whole, ranges) is FALSE:
        problem = f"no tile of {site.name} can be shown to be whole, and its edges cannot be padded"
        raise UnmetHint(problem, "Make the instruction's loops the inner parts of plain splits.", site.name)
    return tuple(of_elements), tuple(of_terms), whole


def _pads(intrinsic: Intrinsic, cut: set[int]) -> bool:
    """Whether terms along the axes `cut` can be dropped by zeroing the operands. One left over might be infinite."""
    zeros = substituter({x.value: Const(0, x.value.dtype) for x in intrinsic.operands})
    values = [*map(zeros, intrinsic.values)]
    term = apply("multiply", *values) if values[1:] else values[0]
    is_identity = intrinsic.reducer is not None and intrinsic.reducer.identity == (term,)
    return is_identity and all(cut.issubset(x.axes) for x in intrinsic.operands)
