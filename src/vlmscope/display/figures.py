"""The style, the fonts and the axes that all figures share."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "font.size": 9,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 3.5,
    "text.parse_math": False,
}


@contextmanager
def canvas(ax: Any, grid: tuple[int, int], size: tuple[float, float], **options: Any) -> Iterator[list[Any]]:
    """Open axes in the studies' common style, as a context.

    Args:
        ax: The axes to draw on, or None for those of a new figure.
        grid: The rows and columns of panels.
        size: Of a new figure, in inches.
        **options: For `Figure.subplots`.

    Yields:
        The axes, row by row.
    """
    # The first figure turns a notebook's display on, which the end of the context would undo.
    figure = plt.figure(figsize=size, layout="constrained") if ax is None else None
    with plt.rc_context(STYLE | {"font.family": [*plt.rcParams["font.family"], *_cjk_fonts()]}):
        axes = list(np.ravel(figure.subplots(*grid, **options) if figure else ax))
        panels = math.prod(grid)
        if len(axes) != panels:
            raise ValueError(f"This plot has {panels} panels, so ax must be {panels} axes.")
        yield axes


@cache
def _cjk_fonts() -> dict[str, Any]:
    """Return the system's fonts for Chinese, Japanese and Korean, which matplotlib's own lacks, by their names."""
    fonts: dict[str, Any] = {}
    missing = set("中图あ한")
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: (abs(_weight(entry) - 400), entry.name)):
        if not missing or entry.name.startswith("Last Resort") or not Path(entry.fname).is_file():
            continue
        font = font_manager.get_font(entry.fname)
        drawn = {letter for letter in missing if font.get_char_index(ord(letter))}
        if drawn:
            fonts[entry.name] = font
            missing = missing - drawn
            # It may have one weight, and a search for another would log a complaint on every plot.
            font_manager.fontManager.ttflist.append(replace(entry, weight=700))
    return fonts


def _weight(entry: Any) -> int:
    return font_manager.weight_dict.get(entry.weight, entry.weight)


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=170)
    plt.close(figure)
    return buffer.getvalue()


def as_jpeg(figure: Figure) -> bytes:
    """Save a figure of a photograph, which would be many times as large without loss."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="jpeg", dpi=170, bbox_inches="tight", pil_kwargs={"quality": 88})
    plt.close(figure)
    return buffer.getvalue()


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def thumbnail_uri(image: Image.Image, side: int) -> str:
    """Return a picture for a page, shrunk to at most so many pixels on each side."""
    shrunk = image.copy()
    buffer = io.BytesIO()
    shrunk.thumbnail((side, side))
    shrunk.save(buffer, "jpeg", quality=88)
    return data_uri("jpeg", buffer.getvalue())


def printable(token: str) -> str:
    """Make a text's spaces visible, and write code points for the scripts that the plots' fonts lack."""
    fonts = _cjk_fonts().values()
    drawn = (c.isprintable() and (ord(c) < 0x530 or any(font.get_char_index(ord(c)) for font in fonts)) for c in token)
    return "".join(c if shown else ascii(c)[1:-1] for c, shown in zip(token, drawn, strict=True)).replace(" ", "␣")


def time_label(start: float, end: float) -> str:
    """Name the time of a frame, or those of the first and the last of several."""
    first, last = (f"{round(time, 2):g}" for time in (start, end))
    return f"{first} s" if first == last else f"{first} to {last} s"
