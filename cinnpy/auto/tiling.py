"""Gives a group one loop over its tiles, and moves its members into it."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.groups import Group
from cinnpy.schedule.handles import Loop


def tile_root(ctx: ScheduleContext, root: str, sizes: Sequence[int | None]) -> Loop | None:
    """The loop over tiles with `sizes` along the block's spatial axes, or None if there is only one."""
    made: list[Loop] = []
    return made[0] if ctx.tried(_tile, ctx, root, sizes, made) and made else None


def _tile(ctx: ScheduleContext, root: str, sizes: Sequence[int | None], made: list[Loop]) -> None:
    outer: list[Loop] = []
    spatial = ctx.spatial_loops(root)
    units = [each.loop for each in spatial if each.is_fixed and each.size == 1]
    for each, size in zip(spatial, sizes, strict=False):
        if size == 1 and each.loop not in units:
            outer.append(each.loop)
        elif size is not None:
            outer += ctx.cut(each, size)[0]
    if outer:
        outer = units + outer
        ctx.arrange(outer + [loop for loop in ctx.s.get_loops(root) if loop not in outer])
        made.append(ctx.s.fuse(outer) if len(outer) > 1 else outer[0])


def join_members(ctx: ScheduleContext, group: Group, loop: Loop | None) -> list[str]:
    """The members that are now in the loop, the root included."""
    names = [group.root]
    for member in group.members[1:] if loop else ():
        move = ctx.s.simple_compute_at if member.is_sibling else ctx.s.compute_at
        if ctx.tried(move, member.name, loop):
            names.append(member.name)
    return names
