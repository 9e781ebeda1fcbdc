"""Selectors by where in the picture a token lies."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float

from vlmscope.data.columns import format_column
from vlmscope.data.maps import coverage, inside
from vlmscope.data.outlines import as_numbers, count_of_polygons, drawn
from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Called, Picked, Selector
from vlmscope.tokens.box_formats import FORMATS, PIXELS, corners_of, only_format
from vlmscope.values import Column, Placeholder, brief, is_missing, unquoted, walk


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

    `box(cell, format=, scale=)` takes one argument instead, usually a `vs.Column` of four numbers or of lists of such.
    The format is "xyxy", "xywh" (COCO's) or "cxcywh" (YOLO's). It may be left out if the reader has recorded it, or if
    only one fits all the column's boxes. They are in pixels, or in fractions if within 0 and 1. `scale=1000` is for
    thousandths of the picture. `corners=True` is `format="xyxy"`.

    With a clip, one box holds in every frame, and a list is a track: a box, a list of boxes or None for each frame.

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
        is_cell = len(args) == 1 and kwargs.keys() <= {"corners", "format", "scale"}
        return Boxes(*args, **kwargs) if is_cell else super().__new__(cls)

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
    format: Any = None
    scale: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, Placeholder) and self.format not in (None, *FORMATS):
            raise ValueError(f"A box's format is one of {', '.join(FORMATS)}, not {self.format!r}.")
        if self.corners is True and self.format not in (None, "xyxy"):
            raise ValueError("corners=True is format='xyxy'. Give only one of them.")
        is_number = isinstance(self.scale, int | float) and self.scale > 0
        if not (is_number or isinstance(self.scale, Placeholder) or self.scale in (None, PIXELS)):
            raise ValueError(f"A box's scale is a number, such as 1000, or {PIXELS!r}, and not {self.scale!r}.")
        if not any(isinstance(part, Placeholder) for part in walk(self.boxes)):
            self._set(boxes=_entries(self.boxes))

    @property
    def _by_row(self) -> bool:
        # Several boxes may be a track, which follows each row's own order of frames.
        return super()._by_row or not isinstance(self.boxes, tuple) or len(self.boxes) > 1

    def _field_values(self) -> dict[str, Any]:
        # Stores know a selector by its fields, and those that are left out here came later.
        later = {name for name in ("format", "scale") if getattr(self, name) is None}
        return {name: value for name, value in super()._field_values().items() if name not in later}

    def for_data(self, data: Any) -> Selector:
        """Settle what the numbers mean, by the whole column."""
        if not isinstance(self.boxes, Column) or any(isinstance(one, Column) for one in (self.format, self.scale)):
            return self
        settled = vars(data).setdefault("_settled_boxes", {})
        if self not in settled:
            settled[self] = self._resolve_format(data)
        return settled[self]

    def _resolve_format(self, data: Any) -> _SettledBoxes:
        name = data._name_of(self.boxes.name)
        format = "xyxy" if self.corners else self.format
        if format is None and format_column(name) in data:
            recorded = set(data.cells(format_column(name))) - {None}
            if len(recorded) > 1 or not recorded <= set(FORMATS):
                raise ValueError(f"the column {format_column(name)!r} must hold one of {FORMATS}, and has {recorded}.")
            # A reader that knows the format knows the scale too, and its data set may have a few boxes that stick out.
            return _SettledBoxes(self.boxes, recorded.pop() if recorded else "xywh", self.scale)
        rows = [
            (box, np.max(sizes, 0))
            for cell, sizes in zip(data.cells(name), data.image_sizes(), strict=True)
            if sizes and not is_missing(cell)
            for box in _as_boxes(cell)
        ]
        boxes, sizes = (np.array([row[part] for row in rows]).reshape(-1, width) for part, width in enumerate((4, 2)))
        return _SettledBoxes(self.boxes, only_format(boxes, sizes, format, self.scale) if rows else "xyxy", self.scale)

    def pick(self, layout: Layout) -> Picked:
        boxes = _as_boxes(self.boxes)
        format = "xyxy" if self.corners else self.format
        sizes = np.tile(np.max(_sizes_for(self, boxes, self.scale, layout) or [(1, 1)], 0), (len(boxes), 1))
        format = only_format(boxes, sizes, format, self.scale) if len(boxes) else "xyxy"
        return _SettledBoxes(self.boxes, format, self.scale).pick(layout)

    def __repr__(self) -> str:
        options = {"corners": self.corners, "format": self.format, "scale": self.scale}
        return f"tokens.box({brief(self.boxes)}{''.join(f', {key}={one!r}' for key, one in options.items() if one)})"


class _SettledBoxes(Selector):
    boxes: Any
    format: str
    scale: Any

    def pick(self, layout: Layout) -> Picked:
        picked = np.zeros(len(layout), dtype=bool)
        every_box = _as_boxes(self.boxes)
        if not len(every_box):
            return picked
        sizes = _sizes_for(self, every_box, self.scale, layout)
        by_picture = [every_box] * len(sizes)
        if layout.times and layout.source:
            data, row = layout.source
            by_picture = list(map(_as_boxes, data._for_each_picture(row, _entries(self.boxes), "boxes")))
        for number, (size, boxes) in enumerate(zip(sizes, by_picture, strict=True)):
            for given, corners in zip(boxes, corners_of(boxes, np.array([size]), self.format, self.scale), strict=True):
                if (corners[2:] <= corners[:2]).any():
                    raise ValueError(f"the box {given.tolist()} has no area.")
                picked |= _within(self, layout, corners) & (layout.of_picture(number) | (layout.source is None))
        return picked

    def __repr__(self) -> str:
        return f"tokens.box({brief(self.boxes)}, format={self.format!r})"


def _entries(cell: Any) -> tuple[Any, ...]:
    """Return a cell as plain tuples, with an entry for each box or, in a track, for each frame."""
    cell = unquoted(cell)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if not isinstance(cell, list | tuple) or not any(isinstance(entry, list | tuple | np.ndarray) for entry in cell):
        is_absent = isinstance(cell, list | tuple) and all(entry is None for entry in cell)
        return tuple(() for _ in cell) if is_absent else (_four_numbers(cell),)
    entries = [() if entry is None else _entries(entry) for entry in cell]
    return tuple(entry[0] if len(entry) == 1 else entry for entry in entries)


def _four_numbers(cell: Any) -> tuple[float, ...]:
    if isinstance(cell, list | tuple) and len(cell) == 4 and all(number != number for number in cell):
        return ()  # An array's way to say that the object is not in a frame.
    numbers = as_numbers(cell, "A box is four numbers")
    if numbers.shape != (4,):
        raise ValueError(f"A box is four numbers, not {brief(cell)}.")
    return tuple(numbers.tolist())


def _as_boxes(cell: Any) -> Float[np.ndarray, "box 4"]:
    """Return all of a cell's boxes, whichever frames they are in."""
    numbers = [number for number in walk(_entries(cell)) if not isinstance(number, tuple)]
    return np.array(numbers, float).reshape(-1, 4)


def _sizes_for(selector: Selector, boxes: Float[np.ndarray, "box 4"], scale: Any, layout: Layout) -> Any:
    """Only boxes in pixels need the pictures' sizes, which a processor's output lacks."""
    is_in_pixels = scale == PIXELS or (scale is None and boxes.max(initial=0) > 1)
    return _sizes(selector, layout) if is_in_pixels or layout.source else [(1, 1)]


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
        if layout.times and count_of_polygons(self.outline) > 1:
            raise ValueError("several polygons in a clip could be a track, which they cannot make. Use tokens.mask.")
        outlines = {size: drawn(self.outline, size) for size in set(_sizes(self, layout))}
        covered = _covered(self, layout, [outlines[size] for size in layout.sizes])
        picked = (covered > 1e-9) & (covered >= self.cover - 1e-9)
        for number in np.unique(layout.frame) if not picked.any() else ():
            in_frame = np.where(layout.frame == number, covered, 0)
            picked[in_frame.argmax()] |= in_frame.max() > 1e-9
        return picked


class mask(Called):
    """Select the visual tokens that a segmentation mask covers.

    Args:
        column: The column of masks. A cell is an array, an image, or the path of a PNG or `.npy` file, in the picture's
            proportions; a row with several images has a list of them. Whatever is not zero is inside. A clip has one
            for all its frames, or a track with one or None for each.
        cover: The least share of a token's box that must be covered. With 0, any part will do.
    """

    column: Any
    cover: Any = 0.5

    _by_row = True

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
        covered = _covered(self, layout, data._maps(self.column, row, layout.sizes, "mask"))
        return (covered > 1e-9) & (covered >= self.cover - 1e-9)


def _centres(selector: Selector, layout: Layout) -> Float[np.ndarray, "token 2"]:
    """NaN for tokens that are not visual. Rounded, so that a centre on a region's edge falls on one known side."""
    if layout.unplaced:
        raise ValueError(f"{selector} cannot be placed: {layout.unplaced}")
    return np.round((layout.box[:, :2] + layout.box[:, 2:]) / 2, 12)


def _within(selector: Selector, layout: Layout, corners: Float[np.ndarray, "4"]) -> Picked:
    """Say which tokens lie in a rectangle, which for each grows about its middle to at least that token's size."""
    centres = _centres(selector, layout)
    middle = (corners[:2] + corners[2:]) / 2
    reach = (layout.box[:, 2:] - layout.box[:, :2]) / 2
    low, high = np.minimum(corners[:2], middle - reach), np.maximum(corners[2:], middle + reach)
    return ((low.round(12) <= centres) & (centres < high.round(12))).all(-1)


def _sizes(selector: Selector, layout: Layout) -> tuple[tuple[int, int], ...]:
    if layout.source is None:
        raise ValueError(f"{selector} needs the picture's size, which a processor's output lacks. Use vs.Samples.")
    return layout.sizes


def _covered(selector: Selector, layout: Layout, masks: list[np.ndarray]) -> Float[np.ndarray, " token"]:
    placed = ~np.isnan(_centres(selector, layout)[:, 0])
    covered = np.zeros(len(layout))
    for number, array in enumerate(masks):
        in_image = placed & layout.of_picture(number)
        covered[in_image] = np.maximum(covered[in_image], coverage(inside(array), layout.box[in_image]))
    return covered
