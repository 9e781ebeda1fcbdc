"""Selectors by where in the picture a token lies."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float

from vlmscope.data.maps import coverage, inside
from vlmscope.data.outlines import as_numbers, drawn
from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Called, Picked, Selector
from vlmscope.values import Column, Placeholder, brief, unquoted, walk

_OVERHANG = 0.01
"""The share of a picture by which a drawn box may stick out of it."""


class _Side(Called):
    at: Any = 0.5

    def __post_init__(self) -> None:
        self._check(lambda at: 0 <= at <= 1, "give a fraction of the picture's width, from 0 to 1")


class left(_Side):
    """Select the visual tokens whose centres lie in the left part of the picture.

    Args:
        at: Where that part ends, as a fraction of the picture's width.
    """

    def pick(self, layout: Layout) -> Picked:
        return _centres(self, layout)[:, 0] < self.at


class right(_Side):
    """Select the visual tokens whose centres lie in the right part of the picture, which are those that `left` leaves.

    Args:
        at: Where that part begins, as a fraction of the picture's width.
    """

    def pick(self, layout: Layout) -> Picked:
        return _centres(self, layout)[:, 0] >= self.at


class box(Called):
    """Select the visual tokens whose centres lie in a bounding box.

    A box that is smaller than a token takes the token that it lies in.

    `box(cell)` takes one argument instead, usually a `vs.Column`: the four fractions, COCO's `[x, y, width, height]` in
    pixels, or a list of either. With `corners=True`, pixels are `[x0, y0, x1, y1]` too.

    Args:
        x0: The left edge, as a fraction of the picture's width.
        y0: The top edge, as a fraction of its height.
        x1: The right edge.
        y1: The bottom edge.
    """

    x0: Any
    y0: Any
    x1: Any
    y1: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return Boxes(*args, **kwargs) if len(args) == 1 and kwargs.keys() <= {"corners"} else super().__new__(cls)

    def __post_init__(self) -> None:
        self._check(
            lambda x0, y0, x1, y1: 0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1,
            "give x0, y0, x1, y1 as fractions of the picture, with 0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1",
        )

    def pick(self, layout: Layout) -> Picked:
        return _within(self, layout, np.array([self.x0, self.y0, self.x1, self.y1]))


class Boxes(Called):
    boxes: Any
    corners: Any = False

    def __post_init__(self) -> None:
        if not any(isinstance(part, Placeholder) for part in walk(self.boxes)):
            boxes = as_numbers(unquoted(self.boxes), "A box is four numbers")
            if boxes.size and (boxes.ndim not in (1, 2) or boxes.shape[-1] != 4):
                raise ValueError(f"A box is four numbers, not {brief(self.boxes)}.")
            self._set(boxes=tuple(map(tuple, boxes.reshape(-1, 4).tolist())))

    def pick(self, layout: Layout) -> Picked:
        picked = np.zeros(len(layout), dtype=bool)
        for given in map(np.array, self.boxes):
            if given.max() <= 1:
                picked |= box(*given.tolist()).pick(layout)
                continue
            pixels = given if self.corners else np.concatenate([given[:2], given[:2] + given[2:]])
            if (pixels[2:] == pixels[:2]).any():
                raise ValueError(f"the box {given.tolist()} has no area.")
            fractions = [pixels / (*size, *size) for size in _sizes(self, layout)]
            if (pixels[2:] < pixels[:2]).any() or (fractions and not any(map(_lies_inside, fractions))):
                form = "x0, y0, x1, y1" if self.corners else "x, y, width, height"
                raise ValueError(
                    f"as [{form}], the box {given.tolist()} does not lie in a picture of {layout.sizes[0]} pixels. "
                    f"If the boxes are in the other form, pass corners={not self.corners}."
                )
            for number, corners in enumerate(fractions):
                picked |= _within(self, layout, corners) & (layout.image == number)
        return picked

    def __repr__(self) -> str:
        return f"tokens.box({brief(self.boxes)}{', corners=True' if self.corners else ''})"


class polygon(Called):
    """Select the visual tokens that an object's outline covers, or if there are none, the one most covered.

    Args:
        outline: Usually a `vs.Column`. It is COCO's `segmentation`, or a list of (x, y) points, in pixels or fractions.
        cover: The least share of a token's box that must be covered.
    """

    outline: Any
    cover: Any = 0.5

    def __post_init__(self) -> None:
        self._check(lambda _, cover: 0 <= cover <= 1, "give a cover from 0 to 1")

    def pick(self, layout: Layout) -> Picked:
        covered = _covered(self, layout, [drawn(self.outline, size) for size in _sizes(self, layout)])
        picked = (covered > 1e-9) & (covered >= self.cover - 1e-9)
        return picked if picked.any() else (np.arange(len(layout)) == covered.argmax()) & (covered > 1e-9)


class mask(Called):
    """Select the visual tokens that a segmentation mask covers.

    Args:
        column: The column of masks. A cell is an array, an image, or the path of a PNG or `.npy` file, in the picture's
            proportions; a row with several images has a list of them. Whatever is not zero is inside.
        cover: The least share of a token's box that must be covered. With 0, any part will do.
    """

    column: Any
    cover: Any = 0.5

    by_row = True

    def __post_init__(self) -> None:
        self._set(column=self.column.name if isinstance(self.column, Column) else self.column)
        self._check(
            lambda column, cover: isinstance(column, str) and 0 <= cover <= 1,
            "give a column's name, and a cover from 0 to 1",
        )

    def pick(self, layout: Layout) -> Picked:
        if layout.source is None:
            raise ValueError(f"{self} reads a column, and a processor's output has none. Use vs.Samples.")
        data, row = layout.source
        covered = _covered(self, layout, data.maps(self.column, row, layout.sizes, "mask"))
        return (covered > 1e-9) & (covered >= self.cover - 1e-9)


def _centres(selector: Selector, layout: Layout) -> Float[np.ndarray, "token 2"]:
    """NaN for tokens that are not visual. Rounded, so that a centre on a region's edge falls on one known side."""
    if layout.unplaced:
        raise ValueError(f"{selector} cannot be placed: {layout.unplaced}")
    return np.round((layout.box[:, :2] + layout.box[:, 2:]) / 2, 12)


def _within(selector: Selector, layout: Layout, corners: Float[np.ndarray, "4"]) -> Picked:
    """For each token, the rectangle grows about its middle to at least that token's size."""
    centres, middle = _centres(selector, layout), (corners[:2] + corners[2:]) / 2
    reach = (layout.box[:, 2:] - layout.box[:, :2]) / 2
    low, high = np.minimum(corners[:2], middle - reach), np.maximum(corners[2:], middle + reach)
    return ((low.round(12) <= centres) & (centres < high.round(12))).all(-1)


def _lies_inside(corners: Float[np.ndarray, "4"]) -> bool:
    return bool(corners.min() >= -_OVERHANG and corners.max() <= 1 + _OVERHANG)


def _sizes(selector: Selector, layout: Layout) -> tuple[tuple[int, int], ...]:
    if layout.source is None:
        raise ValueError(f"{selector} needs the picture's size, which a processor's output lacks. Use vs.Samples.")
    return layout.sizes


def _covered(selector: Selector, layout: Layout, masks: list[np.ndarray]) -> Float[np.ndarray, " token"]:
    placed, covered = ~np.isnan(_centres(selector, layout)[:, 0]), np.zeros(len(layout))
    for number, array in enumerate(masks):
        in_image = placed & (layout.image == number)
        covered[in_image] = coverage(inside(array), layout.box[in_image])
    return covered
