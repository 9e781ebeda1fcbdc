"""Twins from photographs: each beside its mirror image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from vlmscope.data.clips import Clip
from vlmscope.data.columns import column_key, format_column
from vlmscope.data.images import Picture, open_image
from vlmscope.data.maps import is_map, listed, map_path
from vlmscope.data.samples import Samples
from vlmscope.data.scenes.picture_rows import Row, collect
from vlmscope.values import unquoted

_PLACES = re.compile("box|segmentation|polygon|outline|track")
_SIDES = {"left": "right", "Left": "Right", "LEFT": "RIGHT"}


def mirrored(
    data: Samples, label: str = "label", swap: Mapping[Any, Any] | None = None, *, folder: str | Path | None = None
) -> Samples:
    """Give each photograph or clip a counterfactual twin: its mirror image, with the label swapped.

    Writing and the side that traffic keeps to are mirrored too, and a probe may read those.

    Args:
        data: The samples. Their masks and maps are flipped with them. A mirror image has no boxes or outlines.
        label: The column to swap. A `response` is swapped too.
        swap: The pairs of labels that a mirror exchanges, by default left and right.
        folder: Where to keep the copies as files.

    Returns:
        Each row followed by its twin, with the columns `twin` and `mirrored`.
    """
    pairs = dict(_SIDES if swap is None else swap)
    pairs |= {after: before for before, after in pairs.items()}
    swapped = {name: data.cells(name) for name in [data._name_of(label), *{"response"} & set(data.columns)]}
    sizes = data.image_sizes()
    for name, cells in swapped.items():
        unknown = [cell for cell in cells if cell not in pairs]
        if unknown:
            raise ValueError(f"What does a mirror make of the {name.lower()} {unknown[0]!r}? Say so with swap=.")
    if () in sizes:
        raise ValueError(f"Sample {sizes.index(())} has no picture to mirror.")
    maps = [
        name
        for name, cells in data.columns.items()
        if name not in ("image", "video") and any(_is_map(c, data) for c in cells)
    ]

    def flipped() -> Iterator[Row]:
        for row in range(len(data)):
            cells = {"image": list(map(_mirrored, data._stills(row)))} if "image" in data else {}
            cells |= {
                name: [*map(_flipped, data._maps(name, row, sizes[row]))]
                for name in maps
                if data.cells(name)[row] is not None
            }
            video = {"video": _mirrored_clip(data.clip(row))} if data.has_clips else {}
            yield (
                dict.fromkeys(maps)
                | video
                | {name: pictures[0] if len(pictures) == 1 else pictures for name, pictures in cells.items()}
            )

    copies = collect(flipped(), 4 * sum(width * height for row_sizes in sizes for width, height in row_sizes), folder)
    changed = copies.columns | {name: [pairs[cell] for cell in cells] for name, cells in swapped.items()}
    # Which of their numbers are left and right depends on a format that only a selector is told.
    places = [name for name in data.columns if _PLACES.search(column_key(name)) and name not in changed]
    changed |= {
        name: [None] * len(data)
        for name in places
        if isinstance(unquoted(_first(data.cells(name))), list | tuple | np.ndarray | Mapping)
    }
    formats = [format_column(name) for name in places if name in changed and format_column(name) in data.columns]
    changed |= {name: data.cells(name) for name in formats}
    both = data[np.arange(len(data)).repeat(2)].assign(
        **{
            name: [cell for pair in zip(data.cells(name), cells, strict=True) for cell in pair]
            for name, cells in changed.items()
        }
    )
    twin = data._name_of("twin") if "twin" in data else "twin"
    given = both.columns.get(twin, np.arange(len(both)) // 2)
    twins = [f"row {n // 2}" if pd.isna(cell) else cell for n, cell in enumerate(given)]
    return both.assign(**{twin: twins}, mirrored=[False, True] * len(data))


def _first(cells: Any) -> Any:
    return next((cell for cell in cells if cell is not None), None)


def _mirrored(picture: Picture) -> Image.Image:
    return ImageOps.mirror(open_image(picture))


def _mirrored_clip(clip: Clip | None) -> Clip | None:
    if clip is None:
        return None
    frames = clip._frames
    return Clip(list(map(_mirrored, frames.pictures)), times=frames.times, end=frames.duration)


def _is_map(cell: Any, data: Samples) -> bool:
    """A column may also just name a file, such as a picture's source."""
    return is_map(cell) and (
        not isinstance(first := listed(cell)[0], str | Path) or map_path(first, data.root).exists()
    )


def _flipped(upright: np.ndarray) -> Any:
    array = upright[:, ::-1].copy()
    return Image.fromarray(array) if array.ndim == 3 else array
