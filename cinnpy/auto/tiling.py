"""Tiles the root of a fusion group, and moves the other members into the tile loop."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.groups import Group
from cinnpy.schedule.handles import Loop


def tile_root(ctx: ScheduleContext, root: str, sizes: Sequence[int | None]) -> Loop | None:
    """Tiles the root's spatial axes by `sizes`. Returns the fused tile loop, or None if nothing was tiled."""
    tile_loop: list[Loop] = []
    return tile_loop[0] if ctx.attempt(_tile, ctx, root, sizes, tile_loop) and tile_loop else None


def _tile(ctx: ScheduleContext, root: str, sizes: Sequence[int | None], tile_loop: list[Loop]) -> None:
    outer: list[Loop] = []
    spatial = ctx.spatial_loops(root)
    unit_loops = [each.loop for each in spatial if each.is_fixed and each.size == 1]
    for each, size in zip(spatial, sizes[ctx.depth :], strict=False):
        if size == 1 and each.loop not in unit_loops:
            outer.append(each.loop)
        elif size is not None:
            outer += ctx.split_by(each, size)[0]
    if outer:
        outer = unit_loops + outer
        ctx.reorder(outer + [loop for loop in ctx.s.get_loops(root)[ctx.depth :] if loop not in outer])
        tile_loop.append(ctx.s.fuse(outer) if len(outer) > 1 else outer[0])


def fuse_members(ctx: ScheduleContext, group: Group, loop: Loop | None) -> list[str]:
    """Moves the group's members into the tile loop. Returns the root and the members that could be moved."""
    names = [group.root]
    for member in group.members[1:] if loop else ():
        move = ctx.s.simple_compute_at if member.is_sibling else ctx.s.compute_at
        if ctx.attempt(move, member.name, loop):
            names.append(member.name)
    return names
