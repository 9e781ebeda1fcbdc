"""The picture of a concept's flow: chance-corrected accuracy by site and subset."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.plots import mark_parts
from vlmscope.studies.toolkit.sites import part_of

POOLINGS = {"average": "average", "sides": "left/right"}


def draw(ax: Axes, scores: pd.DataFrame, changes: pd.DataFrame, name: Callable[[Any], str], ticks: int = 24) -> None:
    sites = list(dict.fromkeys(scores["site"]))
    by_row = scores.groupby(["subset", "pooling"], sort=False)
    keys = [key for key, _ in by_row]
    several = scores["pooling"].nunique() > 1
    values, lows, nulls = (np.array([rows[column] for _, rows in by_row]) for column in ("value", "low", "null"))
    ax.imshow(np.vstack([values, nulls.mean(0)]), cmap="viridis", vmin=0, vmax=1, aspect="auto")
    names = [name(subset) + (f", {POOLINGS[pooling]}" if several else "") for subset, pooling in keys]
    ax.set_yticks(range(len(keys) + 1), [*names, "shuffled labels"])

    ax.plot(*np.nonzero(~(lows > 0))[::-1], ".", color="#BBBBBB", markersize=2.5, label="interval includes chance")
    for marker, label, is_marked in [("^", "rises", changes["value"] > 0), ("v", "falls", changes["value"] < 0)]:
        x = [sites.index(site) for site in changes["end"][is_marked]]
        y = [keys.index(key) for key in zip(changes["subset"][is_marked], changes["pooling"][is_marked], strict=True)]
        ax.plot(x, y, marker, color="white", markeredgecolor="black", markersize=6, label=f"end of a {label[:-1]}")
    for column, (before, after) in enumerate(pairwise(map(part_of, sites))):
        if before != after:
            ax.axvline(column + 0.5, color="white", linewidth=1.2)
    for row, (before, after) in enumerate(pairwise([*(pooling for _, pooling in keys), ""])):
        if before != after:
            ax.axhline(row + 0.5, color="white", linewidth=1.2)
    mark_parts(ax, sites, ticks)
    ax.set(xlim=(-0.5, len(sites) - 0.5), ylim=(len(keys) + 0.5, -0.5))


def explain(axes: list[Axes]) -> None:
    axes[0].figure.colorbar(axes[0].images[0], ax=axes, label="chance-corrected accuracy", pad=0.01, aspect=25)
    tk.legend_below(axes)
