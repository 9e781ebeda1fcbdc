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
    """Draw a value for each of the `cells` over the first sample."""
    if regions is None:
        raise ValueError("This is a study of groups of tokens. For a picture, pass regions=(rows, columns).")
    stretches, clip = stretches_of(model, data), data.clip(0)
    width, height = clip.size if stretches and clip else data[0].image_sizes()[0][0]
    r, c = np.divmod(np.arange(np.prod(regions)), regions[1])
    boxes = np.transpose([c, r, c + 1, r + 1]) * np.tile([width / regions[1], height / regions[0]], 2)
    table = pd.DataFrame(boxes, columns=["x0", "y0", "x1", "y1"]).assign(sample=0, image=0)
    scale: Any = {"cmap": "RdBu", "vmin": -1, "vmax": 1}
    if stretches and clip:
        times = data.frame_times(0)
        table = pd.concat(table.assign(frame=part[0], t0=times[part[0]], t1=times[part[-1]]) for part in stretches)
        figure = vs.overlay(clip, table, np.asarray(values), ax=ax, **scale)
        figure.suptitle(title, fontsize=10, fontweight="bold")
        return figure
    with tk.canvas(ax, (1, 1), (5, 4)) as (ax,):
        vs.overlay(data.pictures(0)[0], table, np.asarray(values), ax=ax, **scale)
        ax.set_title(title)
    return ax.figure
