"""Which tokens an edit or a read applies to. Selectors combine with `&`, `|` and `~`, and never select padding.

Regions are fractions of the original picture, and hold the visual tokens whose centres lie in them. Positions are
absolute, so a selector means the same with and without the KV cache.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from vlmscope.data.maps import coverage, inside
from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import All, Picked, Selector, as_selector
from vlmscope.values import Placeholder, brief

__all__ = [
    "Selector", "after", "all", "at", "box", "cls", "generated", "image", "last", "left", "mask", "response", "right",
    "some", "text", "tile", "visual", "word",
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


class after(_Called):
    """Every token that follows the last one of another selection, as the question follows `visual`."""

    other: Any

    def __post_init__(self) -> None:
        self._set(other=as_selector(self.other))

    def pick(self, layout: Layout) -> Picked:
        return np.arange(len(layout)) > max(np.flatnonzero(self.other.pick(layout)), default=len(layout))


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

    by_row = True

    def __post_init__(self) -> None:
        self._check(
            lambda column, cover: isinstance(column, str) and 0 <= cover <= 1,
            "give a column's name, and a cover from 0 to 1",
        )

    def pick(self, layout: Layout) -> Picked:
        if layout.source is None:
            raise ValueError(f"{self} reads a column, and a processor's output has none. Use vs.Samples.")
        data, row = layout.source
        placed, covered = ~np.isnan(_centres(self, layout)[:, 0]), np.zeros(len(layout))
        for number, array in enumerate(data.maps(self.column, row, layout.sizes, "mask")):
            own = placed & (layout.image == number)
            covered[own] = coverage(inside(array), layout.box[own])
        return (covered > 1e-9) & (covered >= self.cover - 1e-9)


class some(_Called):
    """Up to `count` visual tokens, drawn at random for each row of the data. A tower's sites all get the same."""

    count: Any
    seed: Any = 0

    by_row = True

    def __post_init__(self) -> None:
        self._check(
            lambda count, seed: hasattr(count, "__index__") and hasattr(seed, "__index__") and count > 0 <= seed,
            "give a whole number of at least 1, and a seed",
        )

    def pick(self, layout: Layout) -> Picked:
        rng = np.random.default_rng([self.seed, layout.source[1] if layout.source else 0])
        return np.isin(np.arange(len(layout)), rng.permutation(np.flatnonzero(visual.pick(layout)))[: self.count])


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
        decode = partial(layout.tokenizer.decode, clean_up_tokenization_spaces=False)
        starts, ends = _spans(ids, decode)

        picked = np.zeros(len(layout), dtype=bool)
        letter = "[0-9A-Za-z\u00c0-\u052f]"  # Of the scripts that put spaces between words.
        for match in re.finditer(f"(?<!{letter}){re.escape(self.phrase.strip())}(?!{letter})", decode(ids)):
            picked[positions[(starts < match.end()) & (ends > match.start())]] = True
        return picked & (layout.kind != "marker")


def _spans(ids: list[int], decode: Callable[[list[int]], str]) -> tuple[np.ndarray, np.ndarray]:
    """Where each token starts and ends in the decoded text.

    A token's text depends on the one before, so each is decoded after a few others, from the start of a character.
    """
    whole, is_partial, anchor, last_clean, offset = [0], [], 0, 0, 0
    for end in range(1, len(ids) + 1):
        text = decode(ids[anchor:end])
        # A token that ends in mid-character decodes to U+FFFD, and belongs to the character that it begins.
        whole.append(offset + len(text.rstrip("\ufffd")))
        is_partial.append(text.endswith("\ufffd"))
        if not is_partial[-1]:
            if end - anchor > 8:
                anchor, offset = last_clean, whole[-1] - len(decode(ids[last_clean:end]))
            last_clean = end
    return np.array(whole[:-1]), np.add(whole[1:], is_partial)


def _require_llm(selector: Selector, layout: Layout) -> None:
    if layout.ids is None:
        raise ValueError(f"{selector} is part of the prompt, which only llm sites see. Use tokens.visual here.")


def _centres(selector: Selector, layout: Layout) -> Float[np.ndarray, "token 2"]:
    """NaN for tokens that are not visual. Rounded, so that a centre on a region's edge falls on one known side."""
    if layout.unplaced:
        raise ValueError(f"{selector} cannot be placed: {layout.unplaced}")
    return np.round((layout.box[:, :2] + layout.box[:, 2:]) / 2, 12)
