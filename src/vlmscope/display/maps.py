"""One sample's read as a stack of maps, each with a value for every token, as the explorer's page takes it."""

from __future__ import annotations

import base64
import math
import re
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from vlmscope.display.figures import time_label

MOST_VALUES = 16_000_000
"""In one explorer. They make a page of 43 MB, which a browser and a notebook still open."""


class Dimension(TypedDict):
    name: str
    labels: list[str]
    start: int


class View(TypedDict):
    """Tokens of one picture that do not overlap."""

    name: str
    images: list[int]
    """The picture, or the two frames that share these tokens."""
    time: str | None
    """Its place on the timeline, or None for a still picture."""
    cells: list[int]


class Maps(TypedDict):
    dimensions: list[Dimension]
    queries: list[int]
    """The position of the token that each map belongs to. They vary fastest. Empty if maps belong to none."""
    is_pattern: bool
    """Whether those are the queries of attention, so that a token's map has a part in choosing the next token."""
    positions: list[int]
    """Of the tokens that have values, which are a map's cells."""
    boxes: list[list[float] | None]
    views: list[View]
    values: str
    """Each map as `(value - offset) / scale` in float16 and base64. All are padded alike, so each decodes alone."""
    offsets: list[float]
    scales: list[float]


class Axes(NamedTuple):
    cells: xr.DataArray
    queries: xr.DataArray | None
    """The position of each value's token, and of the token that it belongs to."""
    others: list[Any]


def refuse_too_many(count: int, source: str) -> None:
    if count > MOST_VALUES:
        raise ValueError(
            f"This is too large to explore: {source} make {count:,} values, and a page holds {MOST_VALUES:,}. Take "
            "fewer samples, sites or tokens, or reduce a dimension first, as ops.MeanHead() and ops.Norm() do."
        )


def swept_positions(read: xr.DataArray) -> xr.DataArray | None:
    """Along the dimension that sweeps over `tokens.at(i)`, if there is one."""
    for dim in read.dims:
        matches = [re.fullmatch(r"at\((\d+)\)", str(label)) for label in read[dim].values]
        if all(matches):
            return xr.DataArray([int(match[1]) for match in matches if match], dims=[dim])
    return None


def axes_of(read: xr.DataArray) -> Axes:
    """In a pattern the keys are drawn, for each query. Otherwise the tokens are, for each `tokens.at` of a sweep."""
    if "key_position" in read.coords and "feature" in read.dims:
        cells = read["key_position"]
        queries = read["position"] if "position" in read.coords else None
    elif "position" in read.coords and "token" in read.dims:
        cells = read["position"]
        queries = None
    else:
        raise ValueError(
            f"The explorer needs a value for each token, and {read.name!r} has the dimensions {read.dims}, with no "
            "positions. Read several tokens without pooling them, and keep the result's coordinates."
        )
    queries = swept_positions(read) if queries is None else queries
    taken = {"tile", "frame", cells.dims[-1], *(() if queries is None else queries.dims[-1:])}
    return Axes(cells, queries, [dim for dim in read.dims if dim not in taken])


def maps_of(read: xr.DataArray, table: pd.DataFrame) -> Maps:
    """`table` is the sample's token table at the read's sites."""
    axes = axes_of(read)
    values, queries, positions = _scattered(read, axes)
    dimensions: list[Dimension] = []
    for axis, dim in enumerate(axes.others):
        labels = _distinct(_labels(read, dim))
        if dim == "head" and len(labels) > 1:
            values = np.concatenate([values.mean(axis, keepdims=True), values], axis)
            labels = ["mean", *labels]
        dimensions.append({"name": str(dim), "labels": labels, "start": len(labels) // 2 if dim == "site" else 0})

    cells = table.set_index("position").reindex(positions).reset_index(drop=True)
    placed = cells.dropna(subset="x0")
    if placed.empty:
        raise ValueError(f"None of the tokens of {read.name!r} has a place in the picture.")
    flat = values.reshape(-1, len(positions))
    # Values that all lie far from zero would otherwise lose their differences to rounding.
    lowest, highest = np.fmin.reduce(flat, axis=1), np.fmax.reduce(flat, axis=1)
    offsets = np.nan_to_num(np.clip(0, lowest, highest))
    flat = flat - offsets[:, None]
    scales = np.fmax.reduce(np.abs(flat), axis=1, initial=np.finfo(np.float32).tiny)
    # Three values are eight characters of base64.
    packed = np.pad(flat / scales[:, None], [(0, 0), (0, -len(positions) % 3)]).astype("<f2")
    corners = cells[["x0", "y0", "x1", "y1"]].round(2).to_numpy()
    return {
        "dimensions": dimensions,
        "queries": queries.tolist() if axes.queries is not None else [],
        "is_pattern": axes.queries is not None and axes.queries.name == "position",
        "positions": positions.tolist(),
        "boxes": [None if np.isnan(box[0]) else box.tolist() for box in corners],
        "views": _views(placed),
        "values": base64.b64encode(packed.tobytes()).decode(),
        "offsets": offsets.tolist(),
        "scales": scales.tolist(),
    }


def _distinct(labels: list[str]) -> list[str]:
    """Make the labels distinct, since the page knows a point by its label."""
    if len(set(labels)) == len(labels):
        return labels
    return [f"{label} (point {number})" for number, label in enumerate(labels)]


def _labels(read: xr.DataArray, dim: Any) -> list[str]:
    """Label the points. Where heads or neurons differ from site to site, their numbers stand beside each site."""
    labels = [f"{label:.6g}" if isinstance(label, float) else str(label) for label in read[dim].values.tolist()]
    for unit in ("head", "neuron"):
        numbers = read.coords.get(f"{unit}_number")
        if numbers is None or not numbers.ndim:
            continue
        if dim == numbers.dims[-1] and dim in ("head", "feature"):
            return (
                list(map(str, numbers.values))
                if numbers.ndim == 1
                else [f"listed {n + 1}." for n in range(len(labels))]
            )
        if dim == numbers.dims[0]:
            listed = (units.values[units.values >= 0].tolist() for units in numbers)
            return [f"{label}, {unit}s {units}" for label, units in zip(labels, listed, strict=True)]
    return labels


def _scattered(
    read: xr.DataArray, axes: Axes
) -> tuple[Float[np.ndarray, "*others query cell"], np.ndarray, np.ndarray]:
    """Lay values out by position, which joins tiles and windows, and lines up points that select other tokens."""
    owners = xr.DataArray(0) if axes.queries is None else axes.queries
    queries, positions = (np.unique(part.values[part.values >= 0]) for part in (owners, axes.cells))
    shape = (*(read.sizes[dim] for dim in axes.others), len(queries), len(positions))
    refuse_too_many(math.prod(shape), " x ".join(map("{} {}".format, shape, [*axes.others, "query", "token"])))
    read = read.transpose(*axes.others, ...)
    scattered = np.full(shape, np.nan, np.float32)
    values = read.values
    query, cell = (part.variable.set_dims(dict(read.sizes)).values for part in (owners, axes.cells))
    for index in np.ndindex(shape[:-2]):
        is_real = (query[index] >= 0) & (cell[index] >= 0) & np.isfinite(values[index])
        places = np.searchsorted(queries, query[index][is_real]), np.searchsorted(positions, cell[index][is_real])
        scattered[index][places] = values[index][is_real]
    return scattered, queries, positions


def _views(placed: pd.DataFrame) -> list[View]:
    """Split the tokens into views. A thumbnail lies under the tiles of its picture, so it gets its own."""
    views: list[View] = []
    for image, of_image in placed.groupby("image"):
        frame, start, end = of_image[["frame", "t0", "t1"]].iloc[0]
        images = [int(image), int(image) + 1] if end > start else [int(image)]
        time = time_label(start, end) if frame >= 0 else None
        title = f"frame {frame:.0f}, {time}" if time else f"picture {images[0]}"
        areas = (of_image["x1"] - of_image["x0"]) * (of_image["y1"] - of_image["y0"])
        extent = (of_image["x1"].max() - of_image["x0"].min()) * (of_image["y1"].max() - of_image["y0"].min())
        is_thumbnail = (of_image["tile"] == of_image["tile"][areas.idxmax()]) & (areas.sum() > 1.05 * extent)
        for name, cells in {"tiles": of_image.index[~is_thumbnail], "thumbnail": of_image.index[is_thumbnail]}.items():
            label = f"{title}, {name}" if is_thumbnail.any() else title
            views += [View(name=label, images=images, time=time, cells=cells.tolist())] if len(cells) else []
    return views
