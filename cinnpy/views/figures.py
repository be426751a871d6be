"""Matplotlib figures that display in a notebook without pyplot, and are legible in light and dark themes."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

from cinnpy.ir.errors import CinnError
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.support.locks import critical_section

INK = "#80878f"
_STYLE: Any = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    "font.size": 10,
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "figure.facecolor": "none",
    "axes.facecolor": "none",
    "legend.frameon": False,
}


class Picture:
    """An image in a notebook, and text in a terminal. `figure` is the matplotlib Figure."""

    def __init__(self, draw: Callable[[Any], None], text: str) -> None:
        self._draw, self._text = draw, text

    @cached_property
    def figure(self) -> Any:
        with _styled():
            with critical_section():
                from matplotlib.figure import Figure

            figure = Figure(layout="constrained")
            self._draw(figure)
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the image, in the format that the suffix names: .png, .svg or .pdf."""
        try:
            with _styled():
                self.figure.savefig(path, dpi=150)
        except (OSError, ValueError) as error:
            raise CinnError(f"The picture cannot be saved to {path}: {error}") from None

    def __repr__(self) -> str:
        return self._text

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        with _styled():
            self.figure.savefig(image, format="png", dpi=96, metadata={"Software": None})
        return image.getvalue()


def _styled() -> Any:
    try:
        with critical_section():
            import matplotlib
    except ImportError:
        raise CinnError('Pictures need matplotlib. In the checkout, run: pip install ".[viz]".') from None
    return matplotlib.rc_context(_STYLE)
