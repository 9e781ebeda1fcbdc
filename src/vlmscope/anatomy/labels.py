"""A column of per-pixel maps as one label for each visual token."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from vlmscope.anatomy.feed import Feed
from vlmscope.data import Samples
from vlmscope.data.maps import Reduction
from vlmscope.graph.layout import Layout


def token_labels(feed: Feed, space: str, column: str, reduce: str | None, invalid: Any) -> xr.DataArray:
    if (data := feed.samples) is None:
        raise ValueError("Labels come from a column, and a processor's output has none. Use vs.Samples.")
    reduction, rows = Reduction(column, reduce, invalid), []
    for row in range(len(data.cells(column))):
        try:
            rows.append(_labels(feed.layouts(row)[space], data, column, row, reduction))
        except (ValueError, FileNotFoundError) as error:
            raise type(error)(f"In column {column!r} of sample {row}: {error}") from None

    shape = (len(rows), max(len(positions) for positions, _ in rows))
    values, position = np.full(shape, np.nan), np.full(shape, -1)
    for row, (positions, labels) in enumerate(rows):
        position[row, : len(labels)], values[row, : len(labels)] = positions, labels
    if np.isnan(values).all():
        raise ValueError(f"No visual token has a valid pixel of {column!r}.")
    sites = [name for name, site in feed.anatomy.sites.items() if site.space == space]
    coords = {"sample": np.arange(len(rows)), "position": (("sample", "token"), position)}
    attributes = {"reduce": reduction.how, "sites": " ".join(sites)}
    return xr.DataArray(values, dims=("sample", "token"), coords=coords, name=column, attrs=attributes)


def _labels(
    layout: Layout, data: Samples, column: str, row: int, reduction: Reduction
) -> tuple[np.ndarray, np.ndarray]:
    if layout.unplaced:
        raise ValueError(f"the tokens cannot be placed: {layout.unplaced}")
    positions = np.flatnonzero(layout.kind == "visual")
    labels = np.full(len(positions), np.nan)
    for number, array in enumerate(data.maps(column, row, layout.sizes)):
        in_image = layout.image[positions] == number
        labels[in_image] = reduction(array, layout.box[positions[in_image]])
    return positions, labels
