"""Per-pixel maps, such as masks and depth, and what they say of the boxes that tokens stand for."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped
from PIL import Image

from vlmscope.data.images import Picture, orientation, upright

MAP_SUFFIXES = (".png", ".npy", ".tif", ".tiff", ".bmp", ".gif")
REDUCTIONS = ("any", "majority", "mean")
Boxes = Float[np.ndarray, "token 4"]
_MOST_CLASSES = 256
_SLIVER = 1e-9
_UPRIGHT: dict[int, Any] = {5: np.asarray, 6: np.fliplr, 7: lambda array: array[::-1, ::-1], 8: np.flipud}
"""For each sideways EXIF orientation, what follows the swap of rows and columns."""


def maps_in(data: Any, column: str, row: int, sizes: Any, what: str) -> list[Shaped[np.ndarray, "height width *band"]]:
    """Return a cell's upright map for each of its row's pictures, whose upright sizes are given."""
    cell = data.cells(column)[row]
    if data.clip(row) and cell is not None:
        track = data._for_each_picture(row, cell if getattr(cell, "ndim", 0) == 3 else listed(cell), f"{what}s")
        # The object is not in a frame that has no entry.
        maps = [
            np.zeros(size[::-1], bool) if one is None else open_map(one, data.root)
            for one, size in zip(track, sizes, strict=True)
        ]
    else:
        maps = [open_map(one, data.root) for one in listed(cell)]
    if len(maps) != len(sizes):
        raise ValueError(f"there must be one {what} per image, and there are {len(maps)} for {len(sizes)}.")
    for number, (array, size, picture) in enumerate(zip(maps, sizes, data.pictures(row), strict=False)):
        if lies_as_stored(array, size, picture):
            maps[number] = _UPRIGHT[orientation(picture)](array.swapaxes(0, 1))
        elif not _fits(array, size):
            height, width = array.shape[:2]
            raise ValueError(f"The {what} is {width} x {height}, which does not fit a {size[0]} x {size[1]} picture.")
    return maps


def lies_as_stored(array: np.ndarray, size: tuple[int, int], picture: Picture) -> bool:
    """Say whether a map's shape is that of a sideways photograph's pixels, without their EXIF rotation."""
    return not _fits(array, size) and _fits(array, size[::-1]) and orientation(picture) > 4


def _fits(array: np.ndarray, size: tuple[int, ...]) -> bool:
    return abs(array.shape[1] * size[1] - array.shape[0] * size[0]) <= max(size)


def listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith(('["', "[null")):
        with suppress(ValueError):
            return json.loads(cell)  # A text file holds a list of paths so.
    return [] if cell is None else list(cell) if isinstance(cell, list | tuple) else [cell]


def is_map(cell: Any) -> bool:
    first = next((one for one in listed(cell) if one is not None), None)
    is_file = isinstance(first, str | Path) and str(first).lower().endswith(MAP_SUFFIXES)
    return is_file or isinstance(first, Image.Image) or getattr(first, "ndim", 0) > 1


def map_path(given: str | Path, root: str | None) -> Path:
    return Path(root or ".", str(given).replace("\\", "/"))


def open_map(given: Any, root: str | None) -> Shaped[np.ndarray, "height width *band"]:
    """Return the stored numbers of an array, an image or a file of either. Only a picture in colour has bands."""
    if isinstance(given, str | Path):
        given = map_path(given, root)
        if given.suffix.lower() == ".npy":
            given = np.load(given, allow_pickle=False)
    if isinstance(given, Path | Image.Image):
        given = upright(given)
        if len(given.getbands()) > 1:
            on_black = Image.alpha_composite(Image.new("RGBA", given.size, "black"), given.convert("RGBA"))
            bands = np.asarray(on_black)[..., :3]
            return bands[..., 0] if np.all(bands == bands[..., :1]) else bands
    array = np.asarray(given)
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise ValueError(f"A mask or map must be numbers [height, width], not {array.dtype} {list(array.shape)}.")
    return array


def inside(array: Shaped[np.ndarray, "height width *band"]) -> Bool[np.ndarray, "height width"]:
    return np.any(np.atleast_3d(np.nan_to_num(array)) != 0, axis=-1)


def coverage(values: Shaped[np.ndarray, "height width"], boxes: Boxes) -> Float[np.ndarray, " token"]:
    """Return the mean over each box, counting parts of pixels, and 0 for what lies outside the picture."""

    def overlap(low: np.ndarray, high: np.ndarray, pixels: int) -> Float[np.ndarray, "token pixel"]:
        edges = np.linspace(0, 1, pixels + 1)
        return np.diff(np.clip(edges, low[:, None], high[:, None])) / (high - low)[:, None]

    x0, y0, x1, y1 = boxes.T
    bands, band = np.unique(np.stack([y0, y1]), axis=1, return_inverse=True)
    by_column = overlap(bands[0], bands[1], values.shape[0]) @ values
    return (by_column[band] * overlap(x0, x1, values.shape[1])).sum(-1)


class Reduction:
    """From a column's maps to a label for each box. Left open, it is settled by the column's name and values."""

    def __init__(self, column: str, how: str | None, invalid: Any) -> None:
        if how not in (None, *REDUCTIONS):
            raise ValueError(f"reduce is one of {', '.join(REDUCTIONS)}, not {how!r}.")
        is_depth = any(word in column.lower() for word in ("depth", "disparity"))
        self.how = how or ("mean" if is_depth else "any")
        # Depth sensors write 0 where they have no reading.
        self.invalid = np.atleast_1d(([0] if is_depth else []) if invalid is None else invalid)
        self._marks: set[float] | None = set() if how is None and not is_depth else None

    def __call__(self, array: Shaped[np.ndarray, "height width *band"], boxes: Boxes) -> Float[np.ndarray, " token"]:
        """NaN for a box with no valid pixel."""
        if array.ndim == 3 and self.how == "mean":
            raise ValueError("the map is in colour, so it holds no one number to average. Save the numbers themselves.")
        values = (array @ [65536, 256, 1] if array.ndim == 3 else array).astype(float)
        valid = np.isfinite(values) & ~np.isin(values, self.invalid.astype(float))
        values = np.where(valid, values, 0)
        area = coverage(valid, boxes)
        self._require_a_mask(values)

        if self.how == "mean":
            labels = coverage(values, boxes) / np.maximum(area, _SLIVER)
        elif self.how == "any":
            labels = (coverage(values != 0, boxes) > _SLIVER).astype(float)
        else:
            classes = np.unique(values)
            if len(classes) > _MOST_CLASSES or np.any(classes % 1):
                raise ValueError(f"a majority needs up to {_MOST_CLASSES} whole numbers as classes. Use reduce='mean'.")
            shares = np.round([coverage(valid & (values == c), boxes) for c in classes], 9)
            labels = classes[shares.argmax(0)]
        return np.where(area > _SLIVER, labels, np.nan)

    def _require_a_mask(self, values: Float[np.ndarray, "height width"]) -> None:
        if self._marks is not None:
            self._marks |= set(np.unique(values[values != 0])[:2].tolist())
            if len(self._marks) > 1:
                raise ValueError(
                    f"the maps hold {' and '.join(f'{mark:g}' for mark in sorted(self._marks)[:2])} besides 0, so they "
                    "are not plain masks. Say how to reduce them: 'any' for not zero, 'majority' for classes or 'mean' "
                    "for amounts; and name any value that stands for no label as invalid."
                )
