"""Evaluate selections on one sample's token tables, and refuse what would silently do nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from vlmscope.anatomy import Feed
from vlmscope.data import Samples
from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Selector
from vlmscope.tokens import generated, last, matched, response, word
from vlmscope.tokens.by_value import TokenValues
from vlmscope.values import Column, Placeholder, is_missing, substitute, walk

Positions = Int[np.ndarray, " picked"]
_IMAGINED_STEPS = 2
"""So many generated tokens show whether a selector takes any."""


@dataclass(frozen=True, eq=False)
class Selection:
    """Some tokens, at any of the sites that have the same token table. The compiler makes each only once."""

    space: str
    tokens: Selector
    keys: Selector | None
    windowed: bool
    needs_image: bool
    predicts: bool = False
    """Whether each selected token stands for the one before it, whose logits predict it."""
    stepwise: bool = False
    """Whether each token of a supplied reply is a piece of its own, as a generated one is for an edit."""
    optional: bool = False
    """Whether it may be empty if it would pick generated tokens, and there are none."""
    standing: bool = False
    """Whether it is an edited model's. That may be empty for want of an image, and goes by a donor's own columns."""

    @cached_property
    def token_values(self) -> list[TokenValues]:
        return [part for part in walk([self.tokens, self.keys]) if isinstance(part, TokenValues)]

    @cached_property
    def by_row(self) -> bool:
        return self.tokens.by_row or (self.keys is not None and self.keys.by_row)


class EmptySelectionError(ValueError):
    """A sample has none of the tokens."""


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
        self.row, self.prompt, self._steps, self._has_reply = feed.rows[row], feed.prompt(row), steps, feed.has_replies
        self._source, self._own_source = (feed if columns_of is None else columns_of).source(row), feed.source(row)
        self._number = (feed if columns_of is None else columns_of).rows[row]
        self._preamble = feed.preamble
        self._as_itself = None if columns_of in (None, feed) else partial(Picker, feed, row, steps)
        self._by_row: dict[Selection, list[Piece]] = {}

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        layouts = {
            space: replace(layout, source=self._source, number=self._number, preamble=self._preamble)
            for space, layout in self.prompt.layouts.items()
        }
        if self._has_reply:
            kinds = layouts["llm"].kind
            layouts["llm"] = replace(layouts["llm"], kind=np.where(kinds == "response", "generated", kinds))
        return layouts | ({"llm": layouts["llm"].extended(self._steps)} if self._steps else {})

    def pieces(self, selection: Selection) -> list[Piece]:
        known = self._by_row if selection.by_row else self.prompt.picked
        if selection not in known:
            known[selection] = self._pieces(selection)
        return known[selection]

    def tokens(self, selection: Selection) -> Positions:
        return np.sort(np.concatenate([np.arange(0), *(piece.tokens for piece in self.pieces(selection))]))

    def positions(self, space: str, selector: Selector) -> Positions:
        layout = self.layouts[space]
        if not len(picked := self._picked(layout, selector)):
            raise EmptySelectionError(
                f"{selector} selects no token in sample {self.row}. {_why_empty(layout, selector)} To leave such rows "
                "out, pass skip_empty=True."
            )
        return picked

    def takes_generated(self, selection: Selection) -> bool:
        """Whether the selection picks a generated token, or would if there were some."""
        if selection.space != "llm":
            return False
        layout = self._with_generated_tokens
        picks = [self._picked(layout, part) for part in (selection.tokens, selection.keys) if part is not None]
        return all(map(len, picks)) and any("generated" in layout.kind[picked] for picked in picks)

    def predicts_reply(self, selection: Selection) -> bool:
        """Whether the selection picks the prompt's last token or a later one, whose logits choose the reply."""
        if selection.space != "llm":
            return True
        layout = self._with_generated_tokens
        (prompt_end,) = self._picked(layout, last)
        return bool(np.any(self._picked(layout, selection.tokens) >= prompt_end))

    @cached_property
    def _with_generated_tokens(self) -> Layout:
        layout = self.layouts["llm"]
        return layout if "generated" in layout.kind else layout.extended(_IMAGINED_STEPS)

    def check_donor(self, donor: Picker, selection: Selection) -> None:
        ours, theirs = self.layouts[selection.space], donor.layouts[selection.space]
        for selector in (part for part in (selection.tokens, selection.keys) if part is not None):
            here, there = self.positions(selection.space, selector), donor._picked(theirs, selector)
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

    def _picked(self, layout: Layout, selector: Selector) -> Positions:
        try:
            resolved = substitute(selector, self._cell) if selector.has_columns else selector
            if any(isinstance(part, Placeholder) for part in walk(resolved)):
                raise ValueError(f"{selector} has an argument that has no value here.")
            return np.flatnonzero(resolved.pick(layout))
        except (ValueError, TypeError) as error:
            if isinstance(error, TypeError) and not selector.has_columns:
                raise
            kind = EmptySelectionError if isinstance(error, EmptySelectionError) else ValueError
            raise kind(
                f"in sample {self.row}, " + (f"for {selector}: " if selector.has_columns else "") + str(error)
            ) from None

    def _cell(self, part: Any, source: tuple[Samples, int] | None = None) -> Any:
        if isinstance(part, Selector) and part.follows_donor and source is None:
            return substitute(part, partial(self._cell, source=self._own_source)) if self._own_source else part
        if isinstance(part, Selector) and self._source:
            return part.for_data(self._source[0])
        if not isinstance(part, Column):
            return part
        if (source := source if source and part.name in source[0] else self._source) is None:
            raise ValueError("a processor's output has no columns. Use vs.Samples.")
        if is_missing(cell := source[0].cells(part.name)[source[1]]):
            raise EmptySelectionError(
                f"the column {part.name!r} is empty. To leave such rows out, pass skip_empty=True."
            )
        return cell

    def _pieces(self, selection: Selection) -> list[Piece]:
        if selection.standing and self._as_itself:
            return self._as_itself().pieces(selection)
        try:
            return self._required_pieces(selection)
        except EmptySelectionError:
            layout = self.layouts[selection.space]
            lacks_generated = selection.optional and "generated" not in layout.kind and self.takes_generated(selection)
            lacks_image = selection.standing and not layout.sizes and self._takes_picture(selection)
            if lacks_generated or lacks_image:
                return []
            raise

    def _takes_picture(self, selection: Selection) -> bool:
        """Whether the selection may be empty for want of a picture. A word that the prompt lacks has another cause."""
        if selection.space != "llm" or selection.needs_image:
            return True
        words = [part for part in walk([selection.tokens, selection.keys]) if isinstance(part, word)]
        return all(len(self._picked(self.layouts["llm"], one)) for one in words)

    def _required_pieces(self, selection: Selection) -> list[Piece]:
        layout = self.layouts[selection.space]
        if selection.needs_image and not layout.sizes:
            raise EmptySelectionError(f"the model skips that block for sample {self.row}, which has no image.")
        tokens = self.positions(selection.space, selection.tokens)
        keys = None if selection.keys is None else self.positions(selection.space, selection.keys)
        if selection.predicts:
            if np.any(layout.kind[tokens] != "response"):
                raise ValueError(f"LogLikelihood scores tokens of the response, and {selection.tokens} picks others.")
            return [Piece(0, tokens - 1, None)]
        if selection.stepwise:
            return _step_by_step(tokens, keys, int(np.sum(layout.kind != "generated")))
        if keys is None or selection.space == "llm":
            return [Piece(0, tokens, keys)]
        if np.any(layout.image < 0):
            raise ValueError(f"sample {self.row}'s images cannot be told apart, and their attention must not be mixed.")
        matrix = np.unique(np.stack([layout.image, layout.window * selection.windowed]), axis=1, return_inverse=True)[1]
        if not (shared := np.intersect1d(matrix[tokens], matrix[keys]).tolist()):
            raise ValueError(f"the queries and keys of sample {self.row} lie in different tiles, which never meet.")
        return [Piece(tile, tokens[matrix[tokens] == tile], keys[matrix[keys] == tile]) for tile in shared]


def _step_by_step(tokens: Positions, keys: Positions | None, prompt: int) -> list[Piece]:
    groups = [(tokens[tokens < prompt], prompt), *((token[None], token + 1) for token in tokens[tokens >= prompt])]
    pieces = [Piece(0, group, None if keys is None else keys[keys < end]) for group, end in groups]
    return [piece for piece in pieces if len(piece.tokens) and (piece.keys is None or len(piece.keys))]


def _why_empty(layout: Layout, selector: Selector) -> str:
    parts = [part for part in walk(selector) if isinstance(part, Selector)]
    has_word = any(isinstance(part, word) for part in parts)
    if generated in parts and "generated" not in layout.kind and not has_word:
        return "Generated tokens exist only at llm sites, in model.generate with max_new_tokens above 1."
    if response in parts and "response" not in layout.kind:
        return "Responses come from the data's 'response' column, and exist only at llm sites."
    if not layout.sizes and (layout.ids is None or not has_word):
        return "That sample has no image: leave it out, or select its text at an llm site."
    if layout.unplaced and "visual" not in layout.kind:
        return layout.unplaced
    if any(isinstance(part, matched) for part in parts):
        return "Either its selection is empty, or too few tokens lie apart from that."
    kinds = ", ".join(f"{n} {kind}" for kind, n in zip(*np.unique(layout.kind, return_counts=True), strict=True))
    return f"Its tokens there are {kinds}; model.token_table(site, data) lists them."
