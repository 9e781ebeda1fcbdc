"""Selectors by a token's kind and its place in the sequence."""

from __future__ import annotations

from typing import Any

import numpy as np

from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Called, Picked, Selector, as_selector


class Kind(Selector):
    kind: str

    def pick(self, layout: Layout) -> Picked:
        return layout.kind == self.kind

    def __repr__(self) -> str:
        return f"tokens.{self.kind}"


class Last(Selector):
    _single = True

    def pick(self, layout: Layout) -> Picked:
        if layout.kind.tolist() != ["pooled"]:
            require_llm(self, layout)
        return np.arange(len(layout)) == np.sum(~np.isin(layout.kind, ["response", "generated"])) - 1

    def __repr__(self) -> str:
        return "tokens.last"


visual = Kind("visual")


class _Indexed(Called):
    i: Any

    def __post_init__(self) -> None:
        self._check(lambda i: hasattr(i, "__index__"), "give one whole number")


class at(_Indexed):
    """Select the token at one position.

    Args:
        i: Its position in the token table. Negative positions count back from the end of the input.
    """

    _single = True

    def pick(self, layout: Layout) -> Picked:
        return np.arange(len(layout)) == (self.i if self.i >= 0 else np.sum(layout.kind != "generated") + self.i)


class image(_Indexed):
    """Select the visual tokens of one of a sample's images.

    Args:
        i: The image's number, from 0. A clip's frames do not count.
    """

    def pick(self, layout: Layout) -> Picked:
        if np.any(layout.image[visual.pick(layout)] < 0):
            raise ValueError(f"{self} cannot be placed: {layout.unplaced}")
        stills = np.unique(layout.image[(layout.image >= 0) & (layout.frame < 0)])
        return visual.pick(layout) & np.isin(layout.image, stills[self.i :][:1] if self.i >= -len(stills) else [])


class tile(_Indexed):
    """Select every token of one tile of each image.

    Args:
        i: The tile's number, from 0. An image that is not tiled is its own tile 0.
    """

    def pick(self, layout: Layout) -> Picked:
        picked = np.zeros(len(layout), dtype=bool)
        for number in np.unique(layout.image[layout.tile >= 0]):
            in_image = (layout.image == number) & (layout.tile >= 0)
            picked |= in_image & (layout.tile == (self.i if self.i >= 0 else layout.tile[in_image].max() + 1 + self.i))
        return picked


class after(Called):
    """Select every token that follows another selection, as the question follows `tokens.visual`.

    Args:
        other: The selector whose last token they follow.
    """

    other: Any

    def __post_init__(self) -> None:
        self._set(other=as_selector(self.other))

    def pick(self, layout: Layout) -> Picked:
        return np.arange(len(layout)) > max(np.flatnonzero(self.other.pick(layout)), default=len(layout))


class first(Called):
    """Select the first token of another selection, as `tokens.first(tokens.answer)` does.

    Args:
        other: That selector.
    """

    other: Any

    _single = True

    def __post_init__(self) -> None:
        self._set(other=as_selector(self.other))

    def pick(self, layout: Layout) -> Picked:
        picked = self.other.pick(layout)
        return picked & (np.cumsum(picked) == 1)


class predicting(Called):
    """Select the token before each of another selection's, whose logits choose it.

    Args:
        other: The selector of the tokens that are predicted, such as `tokens.word("dog")`.
    """

    other: Any

    def __post_init__(self) -> None:
        self._set(other=as_selector(self.other))

    @property
    def _single(self) -> bool:
        return isinstance(self.other, Selector) and self.other._single

    def pick(self, layout: Layout) -> Picked:
        require_llm(self, layout)
        # The last token predicts one that is not in the table.
        return self.other.pick(layout.extended(1))[1:]


def require_llm(selector: Selector, layout: Layout) -> None:
    if layout.ids is None:
        raise ValueError(f"{selector} is part of the prompt, which only llm sites see. Use tokens.visual here.")
