"""Masks from outlines: polygons, and COCO's run lengths."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pycocotools.mask
from jaxtyping import Float, Shaped
from PIL import Image, ImageDraw

from vlmscope.values import brief, unquoted

_EXPECTED = "An outline is a list of at least three (x, y) points, or COCO's segmentation"


def drawn(outline: Any, size: tuple[int, int]) -> Shaped[np.ndarray, "height width"]:
    """Draw the outlines as a mask, for a picture of that width and height."""
    is_json = isinstance(outline, str) and outline.lstrip().startswith("{")
    outline = json.loads(outline) if is_json else unquoted(outline)
    if isinstance(outline, Mapping):
        return _from_run_lengths(outline, size)
    canvas = Image.new("1", size)
    for points in _polygons(outline):
        pixels = points * size if points.max() <= 1 else points
        if (pixels > np.multiply(size, 1.01) + 1).any():
            raise ValueError(f"the outline reaches {pixels.max(0).tolist()}, outside a picture of {size} pixels.")
        ImageDraw.Draw(canvas).polygon(pixels.ravel().tolist(), fill=1)
    return np.asarray(canvas)


def count_of_polygons(outline: Any) -> int:
    is_run_lengths = isinstance(outline, Mapping) or (isinstance(outline, str) and outline.lstrip().startswith("{"))
    return 0 if is_run_lengths else len(_polygons(unquoted(outline)))


def as_numbers(cell: Any, expected: str) -> Float[np.ndarray, "..."]:
    try:
        numbers = np.array([list(part) if np.ndim(part) else part for part in cell], dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{expected}, not {brief(cell)[:80]}.") from None
    if isinstance(cell, str) or not np.isfinite(numbers).all():
        raise ValueError(f"{expected}, not {brief(cell)[:80]}.")
    return numbers


def _polygons(outline: Any) -> list[Float[np.ndarray, "point 2"]]:
    if not isinstance(outline, list | tuple | np.ndarray):
        raise ValueError(f"{_EXPECTED}, not {brief(outline)[:80]}.")
    is_several = len(outline) and hasattr(outline[0], "__len__") and len(outline[0]) > 2
    polygons = [as_numbers(one, _EXPECTED) for one in (outline if is_several else [outline])]
    if any(points.size % 2 or 0 < points.size < 6 for points in polygons):
        raise ValueError(f"{_EXPECTED}, not {brief(outline)[:80]}.")
    return [points.reshape(-1, 2) for points in polygons if points.size]


def _from_run_lengths(runs: Mapping[str, Any], size: tuple[int, int]) -> Shaped[np.ndarray, "height width"]:
    """COCO outlines crowds so: alternating counts of pixels outside and inside, column by column."""
    if list(runs.get("size", size[::-1])) != [size[1], size[0]]:
        raise ValueError(
            f"the run lengths are for a height and width of {runs['size']}, and the picture has {size[::-1]}."
        )
    if isinstance(runs.get("counts"), str | bytes):
        return pycocotools.mask.decode({"size": [size[1], size[0]], "counts": runs["counts"]})
    counts = as_numbers(runs.get("counts"), "Run lengths are a list of numbers, or COCO's compressed text").astype(int)
    if counts.sum() != size[0] * size[1]:
        raise ValueError(f"the run lengths add up to {counts.sum()} pixels, and the picture has {size}.")
    return (np.arange(len(counts)) % 2).repeat(counts).reshape(size).T
