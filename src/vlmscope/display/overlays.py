"""A value for each token, drawn over its picture as a figure."""

from __future__ import annotations

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from vlmscope.data import Samples
from vlmscope.data.images import Picture, open_image
from vlmscope.display.figures import canvas
from vlmscope.graph.layout import along_tokens


def overlay(
    picture: Picture,
    table: pd.DataFrame,
    values: Any,
    *,
    ax: Any = None,
    alpha: float = 0.6,
    colorbar: bool = True,
    **style: Any,
) -> Figure:
    """Draw a value for each visual token over its picture, as a matplotlib figure.

    Where a thumbnail and tiles overlap, the tiles show. For values with further dimensions, use `vs.explore`.

    Args:
        picture: A path, a PIL image or an array.
        table: That picture's rows of `model.token_table`.
        values: A read of one sample with a value for each token or each key of a pattern, which is matched by position;
            or an array with a value for each row of the table.
        ax: The axes to draw on. By default, those of a new figure.
        alpha: The colours' opacity.
        colorbar: Whether to add one.
        **style: For `imshow`, such as `cmap` or `vmax`.

    Returns:
        The figure.
    """
    image = open_image(picture)
    if isinstance(values, xr.DataArray) and {"position", "key_position"} & set(values.coords):
        values = values.squeeze([dim for dim, size in values.sizes.items() if size == 1 and dim != values.dims[-1]])
        if (positions := along_tokens(values)) is None or "sample" in values.dims:
            raise ValueError(f"overlay draws one value per token, and this read has the dimensions {values.dims}.")
        values, positions = xr.broadcast(values, positions)
        by_position = pd.Series(np.ravel(values), np.ravel(positions)).drop(-1, errors="ignore")
        values = by_position.reindex(table["position"]).to_numpy()
    if np.shape(values) != (len(table),):
        raise ValueError(f"The table has {len(table)} tokens, and the values have shape {list(np.shape(values))}.")
    drawn = table.assign(value=np.asarray(values, dtype=float)).dropna(subset=["x0", "value"])
    if drawn.empty:
        raise ValueError("None of these tokens has both a value and a place in the picture.")
    if len(drawn[["sample", "image"]].drop_duplicates()) > 1:
        raise ValueError(
            "These tokens come from several pictures. Pick one: table.query('sample == 0 and image == 0')."
        )
    if drawn["x1"].max() > image.width + 1 or drawn["y1"].max() > image.height + 1:
        raise ValueError(
            f"The tokens reach outside this {image.width} x {image.height} picture, so they are not its own."
        )

    painted = np.full((image.height, image.width), np.nan)
    area = (drawn["x1"] - drawn["x0"]) * (drawn["y1"] - drawn["y0"])
    for token in drawn.iloc[np.argsort(-area.to_numpy(), kind="stable")].itertuples():
        painted[round(token.y0) : round(token.y1), round(token.x0) : round(token.x1)] = token.value

    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.imshow(image.convert("L"), cmap="gray", vmin=0, vmax=255)
    shown = ax.imshow(painted, **{"alpha": alpha, "interpolation": "nearest"} | style)
    if colorbar:
        ax.figure.colorbar(shown, ax=ax, shrink=0.7)
    ax.set_axis_off()
    return ax.figure


def overlay_rows(
    data: Samples,
    table: pd.DataFrame,
    reads: dict[str, xr.DataArray],
    limits: tuple[float, float] | None = None,
    label: str = "",
    ax: Any = None,
) -> Figure:
    """Draw several per-token reads over several pictures, on one colour scale.

    Args:
        data: The samples. Each one's first picture heads a column.
        table: Their token table.
        reads: By its title, the read `[sample, token]` of each further row.
        limits: The ends of the colour scale. By default, the range of the first read.
        label: Of the colour bar.
        ax: As many axes as there are panels. By default, those of a new figure.

    Returns:
        The figure.
    """
    first = next(iter(reads.values()))
    low, high = limits or (float(first.min()), float(first.max()))
    scale: Any = {"vmin": low, "vmax": high, "colorbar": False, "alpha": 0.65}
    shape = (1 + len(reads), len(data))
    with canvas(ax, shape, (9, 1.9 * shape[0])) as panels:
        figure, axes = panels[0].figure, np.reshape(panels, shape)
        for row, column in enumerate(axes.T):
            picture, boxes = data.pictures(row)[0], table[(table["sample"] == row) & (table["image"] == 0)]
            for ax in column:
                ax.imshow(open_image(picture))
                ax.set_axis_off()
            for ax, (title, read) in zip(column[1:], reads.items(), strict=True):
                ax.set_title(title if row == 0 else "")
                if read[row].notnull().any():
                    overlay(picture, boxes, read[row], ax=ax, **scale)
        colours = plt.cm.ScalarMappable(plt.Normalize(low, high))
        figure.colorbar(colours, ax=axes, shrink=0.5, label=label)
    return figure
