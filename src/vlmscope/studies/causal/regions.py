"""The parts of a picture or a clip that a study takes one by one: cells of a grid, in each stretch of frames."""

from __future__ import annotations

from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import vlmscope as vs
from vlmscope import tokens
from vlmscope.studies import toolkit as tk

_MOST_STRETCHES = 16
_MOST_PICTURES = 24
_PICTURES_IN_A_ROW = 4


def stretches_of(model: vs.Model, data: vs.Samples) -> list[range]:
    """Divide the clips into single frames, or into runs of them where they share tokens or are too many.

    There are none unless all clips have equally many frames, since a number would not mean the same part of each.
    """
    data = model.sample_frames(data)
    counts = {len(data.frame_times(row)) for row in range(len(data))}
    if len(counts) > 1 or counts == {0}:
        return []
    frames = model.token_table("vision.embed", data[0])["frame"]
    starts = np.unique(frames[frames >= 0]).tolist()
    step = -(-len(starts) // _MOST_STRETCHES) or 1
    return [range(*ends) for ends in pairwise([*starts[::step], *counts])]


def by_stretch(stretches: list[range]) -> dict[str, tokens.Selector]:
    names = (f"frames {part[0]}-{part[-1]}" if len(part) > 1 else f"frame {part[0]}" for part in stretches)
    return {name: tokens.frame(part) for name, part in zip(names, stretches, strict=True)}


def cells(model: vs.Model, data: vs.Samples, regions: tuple[int, int]) -> dict[str, tokens.Selector]:
    rows, columns = regions
    grid: dict[str, tokens.Selector] = {
        f"row {r}, column {c}": tokens.box(c / columns, r / rows, (c + 1) / columns, (r + 1) / rows)
        for r, c in product(range(rows), range(columns))
    }
    frames = by_stretch(stretches_of(model, data))
    if not frames or len(grid) == 1:
        return frames or grid
    return {f"{when}, {where}": frames[when] & grid[where] for when, where in product(frames, grid)}


def draw_cells(
    model: vs.Model, data: vs.Samples, regions: tuple[int, int] | None, values: Any, title: str, ax: Any
) -> Figure:
    """Draw a value for each of the `cells`. It is a mean over the samples, so it is drawn over each of them."""
    if regions is None:
        raise ValueError("This is a study of groups of tokens. For a picture, pass regions=(rows, columns).")
    values = np.asarray(values)
    # The scale spans at least the whole difference, and more where a region overshoots, so that nothing is clipped.
    limit = max(1.0, np.nanmax(np.abs(values)))
    scale: Any = {"cmap": "RdBu", "vmin": -limit, "vmax": limit}
    stretches = stretches_of(model, data)
    clip = data.clip(0)
    if stretches and clip:
        times = data.frame_times(0)
        boxes = _boxes(regions, clip.size)
        table = pd.concat(boxes.assign(frame=part[0], t0=times[part[0]], t1=times[part[-1]]) for part in stretches)
        figure = vs.overlay(clip, table, values, ax=ax, **scale)
        figure.suptitle(title + _scope(len(data), "the first clip"), fontsize=10, fontweight="bold")
        return figure

    pictures = [
        tk.open_image(picture) for row in range(min(len(data), _MOST_PICTURES)) for picture in data.pictures(row)
    ]
    count = min(len(pictures), _MOST_PICTURES if ax is None else np.size(ax))
    rows = -(-count // _PICTURES_IN_A_ROW)
    columns = -(-count // rows)
    size = (5, 4) if count == 1 else (2.4 * columns + 1, 2 * rows + 0.5)
    with tk.canvas(ax, (rows, columns) if ax is None else (1, np.size(ax)), size) as axes:
        for panel in axes:
            panel.set_axis_off()
        for panel, picture in zip(axes[:count], pictures, strict=False):
            vs.overlay(picture, _boxes(regions, picture.size), values, ax=panel, colorbar=False, **scale)
        figure = axes[0].figure
        figure.colorbar(axes[0].images[-1], ax=axes, shrink=0.7, label="share of the difference")
        is_whole = count == len(pictures) and len(data) <= _MOST_PICTURES
        heading = title + _scope(len(data), "each" if is_whole else f"the first {count}")
        if count == 1:
            axes[0].set_title(heading)
        else:
            figure.suptitle(heading, fontsize=10, fontweight="bold")
    return figure


def _scope(samples: int, drawn: str) -> str:
    return f"\nThe mean of {samples} samples, drawn over {drawn}" if samples > 1 else ""


def _boxes(regions: tuple[int, int], size: tuple[int, int]) -> pd.DataFrame:
    """Return the grid's cells in a picture of that size, as a token table."""
    rows, columns = regions
    width, height = size
    row, column = np.divmod(np.arange(rows * columns), columns)
    boxes = np.transpose([column, row, column + 1, row + 1]) * np.tile([width / columns, height / rows], 2)
    return pd.DataFrame(boxes, columns=["x0", "y0", "x1", "y1"]).assign(sample=0, image=0)
