"""A column of per-pixel maps as one label for each visual token."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from vlmscope.anatomy.feeding.feed import Feed
from vlmscope.data import Samples
from vlmscope.data.maps import Reduction
from vlmscope.graph.layout import Layout


def token_labels(feed: Feed, space: str, column: str, reduce: str | None, invalid: Any) -> xr.DataArray:
    data = feed.samples
    if data is None:
        raise ValueError("Labels come from a column, and a processor's output has none. Use vs.Samples.")
    reduction = Reduction(column, reduce, invalid)
    rows = []
    for row in range(len(data.cells(column))):
        try:
            rows.append(_labels(feed.layouts(row)[space], data, column, row, reduction))
        except (ValueError, FileNotFoundError) as error:
            raise type(error)(f"In column {column!r} of sample {row}: {error}") from None

    shape = (len(rows), max(len(positions) for positions, _ in rows))
    values = np.full(shape, np.nan)
    position = np.full(shape, -1)
    for row, (positions, labels) in enumerate(rows):
        position[row, : len(labels)] = positions
        values[row, : len(labels)] = labels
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
    maps = data._maps(column, row, layout.sizes)
    for number in np.unique(layout.image[positions]):
        in_image = layout.image[positions] == number
        boxes = layout.box[positions[in_image]]
        first = positions[in_image][0]
        count = 1 + layout.last_frame[first] - layout.frame[first]
        labels[in_image] = reduction(_interleaved(maps[number : number + count]), boxes)
    return positions, labels


def _interleaved(maps: list[np.ndarray]) -> np.ndarray:
    """Return one map in which each pixel is a row of the maps' own. A box covers the same share of each."""
    if len(maps) == 1:
        return maps[0]
    if len({one.shape for one in maps}) > 1:
        raise ValueError("the maps of two frames that share their tokens differ in size.")
    stacked = np.stack(maps, axis=2)
    return stacked.reshape(len(stacked), -1, *stacked.shape[3:])
