"""Evaluate selections on one sample's token tables, and refuse what would silently do nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from vlmscope.anatomy import Feed
from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Selector

Positions = Int[np.ndarray, " picked"]


@dataclass(frozen=True, eq=False)
class Selection:
    """Some tokens, at any of the sites that have the same token table. The compiler makes each only once."""

    space: str
    tokens: Selector
    keys: Selector | None
    windowed: bool
    needs_image: bool

    @cached_property
    def by_row(self) -> bool:
        return self.tokens.by_row or (self.keys is not None and self.keys.by_row)


class Piece(NamedTuple):
    """What an op is applied to: a sample's tokens, or at a vision pattern those of one tile or window."""

    tile: int
    tokens: Positions
    keys: Positions | None


class Picker:
    """`steps` is how many generated tokens can be fed back.

    A donor reads the columns of its recipient in `columns_of`, so that a mask means one region in both.
    """

    def __init__(self, feed: Feed, row: int, steps: int = 0, columns_of: Feed | None = None) -> None:
        self.row, self.prompt, self._steps = row, feed.prompt(row), steps
        self._samples = (feed if columns_of is None else columns_of).samples
        self._by_row: dict[Selection, list[Piece]] = {}

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        source = None if self._samples is None else (self._samples, self.row)
        layouts = {space: replace(layout, source=source) for space, layout in self.prompt.layouts.items()}
        return layouts | ({"llm": layouts["llm"].extended(self._steps)} if self._steps else {})

    def pieces(self, selection: Selection) -> list[Piece]:
        known = self._by_row if selection.by_row else self.prompt.picked
        if selection not in known:
            known[selection] = self._pieces(selection)
        return known[selection]

    def tokens(self, selection: Selection) -> Positions:
        return np.sort(np.concatenate([piece.tokens for piece in self.pieces(selection)]))

    def positions(self, space: str, selector: Selector) -> Positions:
        layout = self.layouts[space]
        try:
            picked = np.flatnonzero(selector.pick(layout))
        except ValueError as error:
            raise ValueError(f"in sample {self.row}, {error}") from None
        if not len(picked):
            raise ValueError(f"{selector} selects no token in sample {self.row}. {_why_empty(layout, selector)}")
        return picked

    def check_donor(self, donor: Picker, selection: Selection) -> None:
        ours, theirs = self.layouts[selection.space], donor.layouts[selection.space]
        for selector in (part for part in (selection.tokens, selection.keys) if part is not None):
            here, there = self.positions(selection.space, selector), np.flatnonzero(selector.pick(theirs))
            if "generated" in ours.kind[here]:
                raise ValueError(f"donors generate nothing to patch from. Select {selector} & ~tokens.generated.")
            if len(here) != len(there):
                fault = f"{len(here)} tokens in it and {len(there)} in its donor"
            elif np.any(ours.kind[here] != theirs.kind[there]):
                fault = "different kinds of token in it and in its donor"
            elif not np.allclose(ours.box[here], theirs.box[there], atol=0.02, equal_nan=True):
                fault = "different parts of the picture in it and in its donor"
            else:
                continue
            raise ValueError(
                f"the donors do not line up. For sample {self.row}, {selector} selects {fault}. Pair images of the "
                "same shape and prompts of the same length, or select only tokens that both have."
            )

    def _pieces(self, selection: Selection) -> list[Piece]:
        layout = self.layouts[selection.space]
        if selection.needs_image and not layout.sizes:
            raise ValueError(f"the model skips that block for sample {self.row}, which has no image.")
        tokens = self.positions(selection.space, selection.tokens)
        keys = None if selection.keys is None else self.positions(selection.space, selection.keys)
        if keys is None or selection.space == "llm":
            return [Piece(0, tokens, keys)]
        if np.any(layout.image < 0):
            raise ValueError(f"sample {self.row}'s images cannot be told apart, and their attention must not be mixed.")
        matrix = np.unique(np.stack([layout.image, layout.window * selection.windowed]), axis=1, return_inverse=True)[1]
        if not (shared := np.intersect1d(matrix[tokens], matrix[keys]).tolist()):
            raise ValueError(f"the queries and keys of sample {self.row} lie in different tiles, which never meet.")
        return [Piece(tile, tokens[matrix[tokens] == tile], keys[matrix[keys] == tile]) for tile in shared]


def _why_empty(layout: Layout, selector: Selector) -> str:
    if "generated" in repr(selector) and "generated" not in layout.kind:
        return "Generated tokens exist only at llm sites, in model.generate with max_new_tokens above 1."
    if "response" in repr(selector) and "response" not in layout.kind:
        return "Responses come from the data's 'response' column, and exist only at llm sites."
    if not layout.sizes and (layout.ids is None or "word" not in repr(selector)):
        return "That sample has no image: leave it out, or select its text at an llm site."
    if layout.unplaced and "visual" not in layout.kind:
        return layout.unplaced
    kinds = ", ".join(f"{n} {kind}" for kind, n in zip(*np.unique(layout.kind, return_counts=True), strict=True))
    return f"Its tokens there are {kinds}; model.token_table(site, data) lists them."
