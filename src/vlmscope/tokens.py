"""Which tokens an edit or a read applies to. Selectors combine with `&`, `|` and `~`, and never select padding.

Regions are fractions of the original picture, and hold the visual tokens whose centres lie in them. Positions are
absolute, so a selector means the same with and without the KV cache.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from jaxtyping import Float

from vlmscope.data.images import open_mask
from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import All, Picked, Selector
from vlmscope.values import Placeholder, brief

__all__ = [
    "Selector", "all", "at", "box", "cls", "generated", "image", "last", "left", "mask", "response", "right", "text",
    "tile", "visual", "word",
]  # fmt: skip


class Kind(Selector):
    kind: str

    def pick(self, layout: Layout) -> Picked:
        return layout.kind == self.kind

    def __repr__(self) -> str:
        return f"tokens.{self.kind}"


class Last(Selector):
    single = True

    def pick(self, layout: Layout) -> Picked:
        _require_llm(self, layout)
        return np.arange(len(layout)) == np.sum(~np.isin(layout.kind, ["response", "generated"])) - 1

    def __repr__(self) -> str:
        return "tokens.last"


all = All()
"""Every token, generated ones included."""
visual = Kind("visual")
"""The tokens that stand for pixels: no CLS, register, newline or marker."""
text = Kind("text")
"""The prompt's text, with its chat template."""
cls = Kind("cls")
"""The CLS token of each image."""
last = Last()
"""The prompt's last token, which predicts the first token of the answer."""
response = Kind("response")
"""The answer supplied in the data's `response` column."""
generated = Kind("generated")
"""The tokens that `generate` feeds back into the model, which is all but the final one."""


class _Called(Selector):
    """A selector with arguments, shown as it is typed."""

    def __repr__(self) -> str:
        return f"tokens.{type(self).__name__}({', '.join(map(brief, self.fields().values()))})"

    def _check(self, is_valid: Any, expected: str) -> None:
        values = self.fields().values()
        if not any(isinstance(value, Placeholder) for value in values) and not is_valid(*values):
            raise ValueError(f"{self} is not valid: {expected}.")


class _Indexed(_Called):
    i: Any

    def __post_init__(self) -> None:
        self._check(lambda i: hasattr(i, "__index__"), "give one whole number")


class at(_Indexed):
    """The token at position `i` of the token table. Negative positions count back from the end of the input."""

    single = True

    def pick(self, layout: Layout) -> Picked:
        return np.arange(len(layout)) == (self.i if self.i >= 0 else np.sum(layout.kind != "generated") + self.i)


class image(_Indexed):
    """The visual tokens of the sample's image `i`."""

    def pick(self, layout: Layout) -> Picked:
        if np.any(layout.image[visual.pick(layout)] < 0):
            raise ValueError(f"{self} cannot be placed: {layout.unplaced}")
        return visual.pick(layout) & (
            layout.image == (self.i if self.i >= 0 else layout.image.max(initial=-1) + 1 + self.i)
        )


class tile(_Indexed):
    """Every token of tile `i` of each image. An image that is not tiled is its own tile 0."""

    def pick(self, layout: Layout) -> Picked:
        picked = np.zeros(len(layout), dtype=bool)
        for number in np.unique(layout.image[layout.tile >= 0]):
            own = (layout.image == number) & (layout.tile >= 0)
            picked |= own & (layout.tile == (self.i if self.i >= 0 else layout.tile[own].max() + 1 + self.i))
        return picked


class _Side(_Called):
    at: Any = 0.5

    def __post_init__(self) -> None:
        self._check(lambda at: 0 <= at <= 1, "give a fraction of the picture's width, from 0 to 1")


class left(_Side):
    """The visual tokens left of `at`."""

    def pick(self, layout: Layout) -> Picked:
        return _centres(self, layout)[:, 0] < self.at


class right(_Side):
    """The visual tokens that `left(at)` leaves."""

    def pick(self, layout: Layout) -> Picked:
        return _centres(self, layout)[:, 0] >= self.at


class box(_Called):
    """The visual tokens in a rectangle, measured from the top left corner."""

    x0: Any
    y0: Any
    x1: Any
    y1: Any

    def __post_init__(self) -> None:
        self._check(
            lambda x0, y0, x1, y1: 0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1,
            "give x0, y0, x1, y1 as fractions of the picture, with 0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1",
        )

    def pick(self, layout: Layout) -> Picked:
        x, y = _centres(self, layout).T
        return (self.x0 <= x) & (x < self.x1) & (self.y0 <= y) & (y < self.y1)


class mask(_Called):
    """The visual tokens of which a column's mask covers at least `cover`; with 0, any part.

    A cell is an array, an image, or the path of a PNG or `.npy` file, in the picture's proportions; a row with
    several images has a list of them. Whatever is not zero is inside.
    """

    column: Any
    cover: Any = 0.5

    def __post_init__(self) -> None:
        self._check(
            lambda column, cover: isinstance(column, str) and 0 <= cover <= 1,
            "give a column's name, and a cover from 0 to 1",
        )

    def pick(self, layout: Layout) -> Picked:
        if layout.source is None:
            raise ValueError(f"{self} reads a column, and a processor's output has none. Use vs.Samples.")
        data, row = layout.source
        cell = data.cells(self.column)[row]
        masks = [] if cell is None else list(cell) if isinstance(cell, list | tuple) else [cell]
        if len(masks) != len(layout.sizes):
            raise ValueError(f"{self} needs one mask per image, and has {len(masks)} for {len(layout.sizes)}.")

        placed, covered = ~np.isnan(_centres(self, layout)[:, 0]), np.zeros(len(layout))
        for number, (given, size) in enumerate(zip(masks, layout.sizes, strict=True)):
            inside = open_mask(given, data.root)
            height, width = inside.shape
            if abs(width * size[1] - height * size[0]) > max(size):
                raise ValueError(f"The mask is {width} x {height}, which does not fit a {size[0]} x {size[1]} picture.")
            own = placed & (layout.image == number)
            covered[own] = _coverage(inside, layout.box[own])
        return (covered > 1e-9) & (covered >= self.cover - 1e-9)


class word(_Called):
    """The tokens of every occurrence of a whole word or phrase in the prompt and response. Case matters."""

    phrase: Any

    def __post_init__(self) -> None:
        self._check(lambda phrase: isinstance(phrase, str) and phrase.strip(), "give some text")

    def pick(self, layout: Layout) -> Picked:
        _require_llm(self, layout)
        if layout.tokenizer is None or layout.ids is None:
            raise ValueError(f"{self} needs a tokenizer. Pass processor= to vs.wrap.")
        positions = np.flatnonzero(~np.isin(layout.kind, ["visual", "generated"]))
        ids = layout.ids[positions].tolist()
        prefixes = [layout.tokenizer.decode(ids[:n], clean_up_tokenization_spaces=False) for n in range(len(ids) + 1)]
        # A token that ends in mid-character decodes to U+FFFD, and belongs to the character that it begins.
        whole = np.array([len(prefix.rstrip("\ufffd")) for prefix in prefixes])
        starts, ends = whole[:-1], whole[1:] + [prefix.endswith("\ufffd") for prefix in prefixes[1:]]

        picked = np.zeros(len(layout), dtype=bool)
        letter = "[0-9A-Za-z\u00c0-\u052f]"  # Of the scripts that put spaces between words.
        for match in re.finditer(f"(?<!{letter}){re.escape(self.phrase.strip())}(?!{letter})", prefixes[-1]):
            picked[positions[(starts < match.end()) & (ends > match.start())]] = True
        return picked & (layout.kind != "marker")


def _require_llm(selector: Selector, layout: Layout) -> None:
    if layout.ids is None:
        raise ValueError(f"{selector} is part of the prompt, which only llm sites see. Use tokens.visual here.")


def _centres(selector: Selector, layout: Layout) -> Float[np.ndarray, "token 2"]:
    """NaN for tokens that are not visual. Rounded, so that a centre on a region's edge falls on one known side."""
    if layout.unplaced:
        raise ValueError(f"{selector} cannot be placed: {layout.unplaced}")
    return np.round((layout.box[:, :2] + layout.box[:, 2:]) / 2, 12)


def _coverage(inside: np.ndarray, boxes: Float[np.ndarray, "token 4"]) -> Float[np.ndarray, " token"]:
    """The share of each box that the mask covers, counting parts of pixels."""

    def overlap(low: np.ndarray, high: np.ndarray, pixels: int) -> Float[np.ndarray, "token pixel"]:
        edges = np.linspace(0, 1, pixels + 1)
        return np.diff(np.clip(edges, low[:, None], high[:, None])) / (high - low)[:, None]

    x0, y0, x1, y1 = boxes.T
    bands, band = np.unique(np.stack([y0, y1]), axis=1, return_inverse=True)
    by_column = overlap(bands[0], bands[1], inside.shape[0]) @ inside
    return (by_column[band] * overlap(x0, x1, inside.shape[1])).sum(-1)
