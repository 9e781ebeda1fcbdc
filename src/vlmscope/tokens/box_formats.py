"""What four numbers mean. Nothing is assumed: the format is given, or recorded, or the only one that fits every box."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torchvision.ops import box_convert

FORMATS = ("xyxy", "xywh", "cxcywh")
PIXELS = "pixels"
_GRID = 1000
"""Qwen-VL, InternVL and their data sets give boxes in thousandths of the picture."""
_OVERHANG = 0.01
"""The share of a picture by which a drawn box may stick out of it."""

Boxes = Float[np.ndarray, "box 4"]
Sizes = Float[np.ndarray, "box 2"]


def corners_of(boxes: Boxes, sizes: Sizes, format: str, scale: Any) -> Boxes:
    """Return x0, y0, x1, y1 as fractions of each box's picture. With no scale, a box within 0 and 1 is in fractions."""
    units = np.tile(sizes, 2) if scale in (None, PIXELS) else scale
    if scale is None:
        units = np.where(boxes.max(1, keepdims=True) <= 1, 1, units)
    return box_convert(torch.from_numpy(boxes / units), format, "xyxy").numpy()


def lie_inside(corners: Boxes) -> Bool[np.ndarray, " box"]:
    is_ordered = (corners[:, 2:] >= corners[:, :2]).all(1)
    return is_ordered & (corners.min(1) >= -_OVERHANG) & (corners.max(1) <= 1 + _OVERHANG)


def only_format(boxes: Boxes, sizes: Sizes, format: str | None, scale: Any) -> str:
    """Return the one format in which all the boxes lie in their pictures, or ask."""
    candidates = [format] if format else FORMATS
    fitting = _fitting(boxes, sizes, candidates, scale)
    if len(fitting) > 1:
        raise ValueError(f"the boxes fit several formats. Say which they are in: {_choices(fitting)}.")
    # In a large picture, numbers up to 1,000 fit as pixels whatever they are.
    could_be_grid = scale is None and len(boxes) and 1 < boxes.max() <= _GRID and sizes.min() >= _GRID
    if fitting and could_be_grid:
        raise ValueError(f"the boxes may be in pixels or in thousandths. Pass scale={PIXELS!r} or scale={_GRID}.")
    if fitting:
        return fitting[0]

    problem = f"as {format}, the boxes do not all lie" if format else "in no format do the boxes all lie"
    first = boxes[lie_inside(corners_of(boxes, sizes, candidates[0], scale)).argmin()].tolist()
    others = _fitting(boxes, sizes, FORMATS, scale)
    if others:
        advice = f" They do with {_choices(others)}."
    elif scale is None and (others := _fitting(boxes, sizes, FORMATS, _GRID)):
        advice = f" If they are in thousandths of the picture, pass scale={_GRID} and {_choices(others)}."
    else:
        advice = ""
    raise ValueError(f"{problem} in their pictures, as {first} does not.{advice}")


def _fitting(boxes: Boxes, sizes: Sizes, formats: Iterable[str], scale: Any) -> list[str]:
    return [format for format in formats if lie_inside(corners_of(boxes, sizes, format, scale)).all()]


def _choices(formats: list[str]) -> str:
    return " or ".join(f"format={format!r}" for format in formats)
