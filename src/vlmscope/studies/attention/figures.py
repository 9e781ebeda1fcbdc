"""The figures of the attention spectra."""

from __future__ import annotations

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from vlmscope.ops.mixing import ALIGNMENTS
from vlmscope.studies import toolkit as tk


def curves(ax: Axes, tables: dict[str, pd.DataFrame]) -> None:
    for (name, table), colour in zip(tables.items(), cycle(tk.PALETTE)):
        tk.band(ax, table.index, table, colour, name.removeprefix("mass "))
    ax.set_xlabel("block")
    ax.locator_params(axis="x", integer=True)


def gaps(ax: Axes, trends: dict[str, tuple[pd.DataFrame, tk.Estimate]]) -> None:
    """Draw each curve of gaps with its fitted line."""
    curves(ax, {name: table for name, (table, _) in trends.items()})
    for (table, slope), colour in zip(trends.values(), tk.PALETTE, strict=False):
        line = table["value"].mean() + slope.value * (table.index - np.mean(table.index))
        ax.plot(table.index, line, "--", color=colour, linewidth=0.8)
    ax.set(ylabel="spectral gap", ylim=(0, 1.04))


def alignment(measures: xr.Dataset, ax: Any) -> Figure:
    blocks = [site.split(".")[1] for site in measures["site"].values]
    angles = np.linspace(0, 2 * np.pi, len(blocks) + 1)
    around = [*range(len(blocks)), 0]
    with tk.canvas(ax, (1, 3), (9, 3.6), subplot_kw={"projection": "polar"}) as axes:
        if any(ax.name != "polar" for ax in axes):
            raise ValueError("This plot needs polar axes: plt.subplots(1, 3, subplot_kw={'projection': 'polar'}).")
        for ax, of_output, of_values in zip(axes, ALIGNMENTS[::2], ALIGNMENTS[1::2], strict=True):
            output = measures[of_output].values[around]
            null = measures[of_values].values[around]
            ax.plot(angles, null, "--", color=tk.CONTROL, label="values before attention (null)")
            ax.plot(angles, output, "o-", color=tk.EFFECT, label="attention output")
            step = -(-len(blocks) // 15)
            ax.set(theta_offset=np.pi / 2, theta_direction=-1, ylim=(min(0, null.min()), 1), yticks=[0, 0.5, 1])
            ax.set_xticks(angles[:-1:step], blocks[::step])
            ax.set_title(f"Cosine by {of_output.removesuffix(' of output')}", loc="center")
        tk.legend_below(axes)
    return axes[0].figure


def maps(read: xr.DataArray, ax: Any) -> Figure:
    """Draw one attention matrix for each site of `[site, token, feature]`."""
    with tk.canvas(ax, (1, len(read)), (9, 0.6 + 8 / max(len(read), 3))) as axes:
        for ax, pattern in zip(axes, read, strict=True):
            image = ax.imshow(pattern.dropna("token", how="all").dropna("feature", how="all"), norm=LogNorm(1e-4, 1))
            ax.set(title=pattern["site"].item().removesuffix(".pattern"), xticks=[], yticks=[], xlabel="key")
        axes[0].set_ylabel("query")
        axes[0].figure.colorbar(image, ax=axes, label="attention", shrink=0.8)
    return axes[0].figure
