"""The order in which a schedule computes each tensor's elements, and the thread that computes each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cinnpy.backends.interpreter.recording import Recorder, Write
from cinnpy.backends.runtime.binding import bind, is_required
from cinnpy.cost.sizes import Estimates
from cinnpy.ir.analysis.tree import Site, sites_in
from cinnpy.ir.errors import ArgumentError
from cinnpy.ir.expr import Buffer, SkewIndex, Var
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.printer import identifier
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.stmt import BLOCK_AXES, THREAD_AXES
from cinnpy.views.figures import INK, Picture
from cinnpy.views.sizes import named_sizes

_MAX_ITERATIONS, _MAX_ELEMENTS = 300_000, 128 * 128
_MAX_NUMBERED = 16  # cells show their numbers in grids of up to this many rows and columns
_COLUMNS = 4
_ORDER, _WAVE, _TIMES = "order", "wavefront", "times computed"
# For each kind of parallel worker, the loop kinds that identify it, most significant first.
_WORKERS = {"parallel iteration": ("parallel",), "GPU block": BLOCK_AXES[::-1], "thread": THREAD_AXES[::-1]}
_QUANTITIES = (_ORDER, _WAVE, *_WORKERS, _TIMES)

# For each quantity, its value at each element of a tensor, or -1.
Grids = dict[str, Any]
Shapes = Mapping[Buffer, tuple[int, ...]]


def picture_of(module: Module, args: Sequence[Any], sizes: Mapping[str, object]) -> Picture:
    if args and sizes:
        raise ArgumentError("picture takes the kernel's arguments or sizes by name, not both.")
    scalars = bind(module.signature, args).scalars if args else _all_sizes(module, sizes)
    sites, estimates = list(sites_in(module.body)), Estimates(scalars)
    buffers = [buffer for site in sites for buffer in site.block.buffers]
    shapes = {buffer: tuple(max(evaluate(x, scalars), 0) for x in buffer.shape) for buffer in buffers}
    iterations = sum(estimates.iterations(site.loops) for site in sites)
    largest = max(map(math.prod, shapes.values()))
    if iterations > _MAX_ITERATIONS or largest > _MAX_ELEMENTS:
        raise ArgumentError(
            f"{module.name} is too large to picture, with {iterations:,.0f} iterations and a tensor of {largest:,} "
            f"elements. The limits are {_MAX_ITERATIONS:,} and {_MAX_ELEMENTS:,}: use sizes of 8 to 32."
        )
    recorder = Recorder(module)
    recorder(*(args or _zeros(module, scalars)))
    waves = {buffer: var for site in sites if (var := _wave_loop(site)) for buffer in site.block.buffers}
    grids = _grids(recorder.writes, shapes, waves)
    return Picture(partial(_draw, grids, shapes), _text(grids))


def _wave_loop(site: Site) -> Var | None:
    """The loop that steps from one wavefront to the next: a skewed loop, outside the loop that it was skewed by."""
    skews = [x for x in site.block.splits if isinstance(x, SkewIndex)]
    for loop in site.loops:
        skews = [x for x in skews if loop.var not in x.high.free]
        if any(loop.var in x.low.free for x in skews):
            return loop.var
    return None


def _all_sizes(module: Module, sizes: Mapping[str, object]) -> dict[Var, Any]:
    given = named_sizes(module, sizes, "picture")
    if missing := sorted(var.name for var in module.signature.sizes - given.keys()):
        example = ", ".join(f"{name}=8" for name in missing)
        raise ArgumentError(f"picture needs the kernel's arguments, or its sizes by name, as in picture({example}).")
    return {var: given.get(var, var.dtype.numpy.type(1).item()) for var in module.signature.scalars}


def _zeros(module: Module, scalars: Mapping[Var, Any]) -> list[Any]:
    """Zero-filled arguments of the right shapes. Zeros are also valid where the data is used as an index."""
    return [
        scalars[x] if isinstance(x, Var) else np.zeros([max(evaluate(n, scalars), 0) for n in x.shape], x.dtype.numpy)
        for x in [param.value for param in module.signature.params if is_required(param)]
    ]


def _grids(writes: Sequence[Write], shapes: Shapes, waves: Mapping[Buffer, Var]) -> dict[Buffer, Grids]:
    """The grids of each tensor, from each element's first write. All axes but the last are flattened into rows."""
    grids = {x: {name: np.full(shape, -1) for name in _QUANTITIES} for x, shape in shapes.items()}
    firsts: dict[tuple[Buffer, tuple[int, ...]], Write] = {}
    for order, write in enumerate(writes):
        own = grids[write.buffer]
        own[_TIMES][write.element] = max(own[_TIMES][write.element], 0) + 1
        if firsts.setdefault((write.buffer, write.element), write) is write:
            own[_ORDER][write.element] = order
            if write.buffer in waves:
                own[_WAVE][write.element] = write.point[waves[write.buffer]]
    for name, kinds in _WORKERS.items():
        keys = {w: tuple(at for kind in kinds for x, at in w.iterations if x.kind == kind) for w in firsts.values()}
        for buffer, own in grids.items():
            used = sorted({key for write, key in keys.items() if key and write.buffer is buffer})
            numbers = {key: key[0] if len(key) == 1 else number for number, key in enumerate(used)}
            for write, key in keys.items():
                if write.buffer is buffer:
                    own[name][write.element] = numbers.get(key, -1)
    least = {_ORDER: -1, _TIMES: 2} | dict.fromkeys((_WAVE, *_WORKERS), 0)
    shown = [x for x in _QUANTITIES if any(g[x].max(initial=-1) >= least[x] for g in grids.values())]
    return {
        buffer: {name: own[name].reshape(-1, (*shapes[buffer][-1:], 1)[0]) for name in shown}
        for buffer, own in grids.items()
        if own[_ORDER].size
    }


def _text(grids: Mapping[Buffer, Grids]) -> str:
    parts = []
    for buffer, own in grids.items():
        for name, grid in own.items():
            width = len(str(grid.max()))
            rows = [" ".join((str(x) if x >= 0 else ".").rjust(width) for x in row) for row in grid]
            parts += ["\n".join([f"{identifier(buffer.name)}: {name}", *rows])] if grid.max() >= 0 else []
    return "\n\n".join(parts) or "Nothing is computed at these sizes."


def _draw(grids: Mapping[Buffer, Grids], shapes: Shapes, figure: Any) -> None:
    if not grids:
        figure.set_size_inches(4, 0.5)
        figure.text(0.5, 0.5, _text(grids), ha="center")
        return
    names = list(next(iter(grids.values())))
    maxima = {name: max(own[name].max() for own in grids.values()) for name in names}
    # A single tensor's grids go in one row. With several tensors, each gets a column of grids.
    columns = len(names) if len(grids) == 1 else min(len(grids), _COLUMNS)
    rows = 1 if len(grids) == 1 else len(names) * math.ceil(len(grids) / columns)
    aspect_ratio = max(own[_ORDER].shape[0] / own[_ORDER].shape[1] for own in grids.values())
    width = (3.2 if rows == 1 else 2.7) if aspect_ratio > 0.25 else 9 / max(columns, 1.5)
    height = min(width * max(aspect_ratio, 0.08) * 0.9, 4.2)
    figure.set_size_inches(width * columns, rows * (height + 0.55))
    for k, (buffer, own) in enumerate(grids.items()):
        for q, name in enumerate(names):
            position = q if len(grids) == 1 else (k // columns * len(names) + q) * columns + k % columns
            axes = figure.add_subplot(rows, columns, position + 1)
            axes.set_title(f"{identifier(buffer.name)}: {name}", fontsize=10, fontweight="bold")
            cell = 72 * min(height / own[name].shape[0], 0.88 * width / own[name].shape[1])
            _draw_grid(axes, own[name], name, maxima[name], cell)
            rows_per_plane = shapes[buffer][-2] if len(shapes[buffer]) > 2 else 1
            for row in range(rows_per_plane, len(own[name]), rows_per_plane) if rows_per_plane > 1 else ():
                axes.axhline(row - 0.5, color="white", lw=1.5)


def _draw_grid(axes: Any, grid: Any, name: str, top: int, cell: float) -> None:
    """`cell` is about the side of one element, in points."""
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

    if name in (_WAVE, *_WORKERS):
        colours = colormaps["tab20"]((2 * grid + grid // 10 % 2) % 20)
    else:
        colours = colormaps["viridis" if name == _ORDER else "YlOrRd"]((grid - (name == _TIMES)) / max(top, 1))
    colours[grid < 0] = (0.5, 0.5, 0.5, 0.15)
    axes.imshow(colours, interpolation="nearest", aspect="equal" if 0.1 < len(grid) / grid.shape[1] < 10 else "auto")
    axes.set_anchor("N")
    if grid.max() < 0:
        axes.text(0.5, 0.5, "none" if name == _WAVE else "serial", ha="center", va="center", transform=axes.transAxes)
    axes.tick_params(labelsize=8, length=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))
    if max(grid.shape) <= _MAX_NUMBERED:
        size = min(9.0, 1.3 * cell / max(len(str(top)), 2))
        for (row, column), value in np.ndenumerate(grid):
            is_light = colours[row, column, :3] @ (0.3, 0.6, 0.1) > 0.5
            colour = INK if value < 0 else "black" if is_light else "white"
            axes.text(column, row, "" if value < 0 else value, ha="center", va="center", size=size, color=colour)
