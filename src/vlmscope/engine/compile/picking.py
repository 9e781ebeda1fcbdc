"""Evaluate selections on one sample's token tables, and refuse what would silently do nothing."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Int

from vlmscope.anatomy import Feed
from vlmscope.data import Samples
from vlmscope.engine.compile.selection import EmptySelectionError, Pending, Piece, Positions, Selection
from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Selector
from vlmscope.ops.forms import Ids
from vlmscope.tokens import generated, last, matched, response, word
from vlmscope.tokens.by_value import SampleValues, TokenValues
from vlmscope.tokens.frames import during, frame, splits_a_token
from vlmscope.tokens.thoughts import Stage
from vlmscope.values import Column, Placeholder, is_missing, substitute, walk

IMAGINED_STEPS = 2
"""So many generated tokens show whether a selector takes any."""
Found = Mapping[Pending, TokenValues]
"""What earlier runs have read, for the rows of a feed by their place in it."""


@dataclass(frozen=True)
class Horizon:
    """How far a run may go past the prompt."""

    generates: bool = False
    steps: int = 0
    """How many generated tokens `generate` can feed back."""
    answer_steps: int = 0
    """How many more an answer can add."""
    is_lenient: bool = False
    """Whether an edit of generated tokens alone is passed over where there are none."""


@dataclass(frozen=True)
class Known:
    """What selections go by, beside the samples themselves."""

    horizon: Horizon = Horizon()
    replies: Mapping[int, Ids] = field(default_factory=dict)
    """The tokens that were generated, the final one included, for rows of the feed."""
    found: Found = field(default_factory=dict)


class Picker:
    """One sample's token tables. A donor reads the columns of its `recipient`, so that a mask means one region."""

    def __init__(self, feed: Feed, row: int, known: Known | None = None, recipient: Feed | None = None) -> None:
        self._feed = feed
        self._recipient = feed if recipient is None else recipient
        self._known = known or Known()
        self._horizon = self._known.horizon
        self._pieces: dict[Selection, list[Piece]] = {}
        self.place = row
        """Among the feed's rows."""
        self.row = feed.rows[row]
        """In the user's data."""
        self.prompt = feed.prompt(row)
        self.reply = self._known.replies.get(row)
        self.why_absent: dict[Selection, str] = {}
        """For each selection that the generated text has left empty."""
        self.trees: dict[Selection, Any] = {}
        """The trees of its answers, which all its sequences share."""

    @cached_property
    def response_length(self) -> int:
        layout = self.prompt.layouts.get("llm")
        return 0 if layout is None else int(np.sum(layout.kind == "response"))

    @property
    def prompt_length(self) -> int:
        return len(self.prompt.layouts["llm"]) - self.response_length

    @property
    def steps(self) -> int:
        """For how many generated tokens its tables have room."""
        return self._horizon.steps

    @property
    def ids(self) -> Int[np.ndarray, " token"]:
        """Those of its prompt, its response and all that it has generated."""
        return np.concatenate([np.asarray(self.prompt.layouts["llm"].ids), np.array(self.reply or (), int)])

    @cached_property
    def _given(self) -> dict[str, Layout]:
        """The tables of what the data gives, with nothing generated."""
        context: dict[str, Any] = {
            "source": self._recipient.source(self.place),
            "number": self._recipient.rows[self.place],
            "preamble": self._feed.preamble,
        }
        return {space: replace(layout, **context) for space, layout in self.prompt.layouts.items()}

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """The tables as a read sees them, with the generated tokens or with room for them."""
        if self.reply is None:
            return self._with_room(self._horizon.steps)
        written = replace(self._given["llm"], following=self.reply).extended(len(self.reply) - 1)
        return self._given | {"llm": written}

    def pieces(self, selection: Selection) -> list[Piece]:
        """Return the selection's tokens among the sample's own."""
        if selection not in self._pieces:
            is_own = selection.by_row or (self.reply is not None and (selection.role != "step" or selection.waits))
            shared = {} if is_own else self.prompt.picked
            key = (selection, self._horizon)
            if key not in shared:
                shared[key] = self._new_pieces(selection)
            self._pieces[selection] = shared[key]
        return self._pieces[selection]

    def tokens(self, selection: Selection) -> Positions:
        return np.sort(np.concatenate([np.arange(0), *(piece.tokens for piece in self.pieces(selection))]))

    def step_picks(self, selection: Selection) -> Piece | None:
        """Return a step's tokens among the sample's own and those that an answer may add."""
        if selection.has_own_columns and self._recipient is not self._feed:
            return self._as_itself.step_picks(selection)
        own = next(iter(self.pieces(selection)), None)
        horizon = self._horizon
        takes_answer = horizon.answer_steps and selection.takes_generated and not selection.is_relative
        if not (takes_answer and self._has_units(selection)):
            return own
        # The sample's own tokens are picked as without the answer, whose length must not move a random draw.
        layout = self._layout_for(selection, horizon.answer_steps)
        later = self.picked(layout, selection.tokens)
        later = later[later >= len(layout) - horizon.answer_steps]
        tokens = later if own is None else np.concatenate([own.tokens, later])
        keys = None if selection.keys is None else self.picked(layout, selection.keys)
        return Piece(0, tokens, keys) if len(tokens) else None

    def picks_without_values(self, selection: Selection) -> Positions:
        """Return a step's tokens, with room for an answer's, as if no value had been read anywhere."""
        blind = Picker(self._feed, self.place, Known(self._horizon), self._recipient)
        return blind.picked(blind._layout_for(selection, self._horizon.answer_steps), selection.tokens)

    def positions(self, space: str, selector: Selector) -> Positions:
        return self._required(self.layouts[space], selector, space)

    def picked(self, layout: Layout, selector: Selector, space: str = "llm") -> Positions:
        """Return what a selector picks in one of this sample's tables, which may be nothing."""
        try:
            resolved = substitute(selector, self._cell) if selector._has_columns else selector
            if selector._by_row:
                resolved = substitute(resolved, partial(self._values, space))
            if any(isinstance(part, Placeholder) for part in walk(resolved)):
                raise ValueError(f"{selector} has an argument that has no value here.")
            if splits_a_token(resolved, layout):
                warnings.warn(
                    f"{selector} would part two frames that share their tokens in this model, so it treats both alike. "
                    "The token table's t0 and t1 show which frames go together.",
                    stacklevel=1,
                )
            return np.flatnonzero(resolved.pick(layout))
        except (ValueError, TypeError) as error:
            if isinstance(error, TypeError) and not selector._has_columns:
                raise
            kind = EmptySelectionError if isinstance(error, EmptySelectionError) else ValueError
            subject = f"for {selector}: " if selector._has_columns else ""
            raise kind(f"in sample {self.row}, {subject}{error}") from None

    def imagined(self) -> Layout:
        """Return the LLM's table with room for some generated tokens, whether or not the run has any."""
        return self._with_room(max(self._horizon.steps, IMAGINED_STEPS))["llm"]

    def predicts_reply(self, selection: Selection) -> bool:
        """Say whether the selection picks the prompt's last token or a later one, whose logits choose the reply."""
        if selection.space != "llm" or selection.waits or any(isinstance(one, Pending) for one in selection.values):
            return True
        layout = self.imagined()
        (prompt_end,) = self.picked(layout, last)
        return bool(np.any(self.picked(layout, selection.tokens) >= prompt_end))

    def check_donor(self, donor: Picker, selection: Selection) -> None:
        """Refuse a donor in which the selection's tokens are not the same ones."""
        space = selection.space
        if not self.pieces(selection) and not (selection.role == "step" and self.step_picks(selection)):
            return
        ours = self._layout_for(selection, self._horizon.answer_steps)
        theirs = donor._layout_for(selection, self._horizon.answer_steps)
        for selector in (part for part in (selection.tokens, selection.keys) if part is not None):
            by_frame = selection.is_relative and selector is selection.keys
            frames = [piece.tile for piece in self.pieces(selection)] if by_frame else [None]
            here, there = (
                np.concatenate([picker.picked(replace(layout, query_frame=one), selector, space) for one in frames])
                for picker, layout in [(self, ours), (donor, theirs)]
            )
            if len(here) != len(there):
                fault = f"{len(here)} tokens in it and {len(there)} in its donor"
            elif np.any(ours.kind[here] != theirs.kind[there]):
                fault = "different kinds of token in it and in its donor"
            elif np.any((here - len(ours) != there - len(theirs))[ours.kind[here] == "generated"]):
                fault = "different generated tokens in it and in its donor"
            elif not np.allclose(ours.box[here], theirs.box[there], atol=0.02, equal_nan=True):
                fault = "different parts of the picture in it and in its donor"
            else:
                continue
            raise ValueError(
                f"the donors do not line up. For sample {self.row}, {selector} selects {fault}. Pair images of the "
                "same shape, and prompts and responses of the same length, or select only tokens that both have."
            )

    @cached_property
    def _as_itself(self) -> Picker:
        """The same sample with its own columns, and not its recipient's."""
        return Picker(self._feed, self.place, self._known)

    def _with_room(self, steps: int) -> dict[str, Layout]:
        return self._given | {"llm": self._given["llm"].extended(steps)} if steps else self._given

    def _layout_for(self, selection: Selection, answer_steps: int = 0) -> Layout:
        """Return the token table as a selection's role lets it see that."""
        if selection.space != "llm":
            return self._given[selection.space]
        if selection.role == "step" and selection.sees_stages and self.reply is not None:
            return replace(self._given["llm"], following=self.reply).extended(self._horizon.steps + answer_steps)
        if selection.role == "step":
            # An edit is made before the text is finished, so it never sees what was written.
            return self._with_room(self._horizon.steps + answer_steps)["llm"]
        layout = self.layouts["llm"]
        # The final token is never fed back, and yet the one before predicts it.
        return layout.extended(1) if selection.predicts and self._horizon.generates else layout

    def _has_units(self, selection: Selection) -> bool:
        return selection.units is None or bool(selection.units.at(self.place))

    def _required(self, layout: Layout, selector: Selector, space: str) -> Positions:
        picked = self.picked(layout, selector, space)
        if not len(picked):
            reason = self._why_empty(layout, selector)
            raise EmptySelectionError(
                f"{selector} selects no token in sample {self.row}. {reason} To leave such rows out, pass "
                "skip_empty=True."
            )
        return picked

    def _cell(self, part: object, source: tuple[Samples, int] | None = None) -> Any:
        """Replace a Column in a selector by this sample's cell. A selector that follows its donor takes the donor's."""
        own_source = self._feed.source(self.place)
        usual_source = self._recipient.source(self.place)
        if isinstance(part, Selector) and part.follows_donor and source is None:
            return substitute(part, partial(self._cell, source=own_source)) if own_source else part
        if isinstance(part, Selector) and usual_source:
            return part.for_data(usual_source[0])
        if not isinstance(part, Column):
            return part
        if source is None or part.name not in source[0]:
            source = usual_source
        if source is None:
            raise ValueError("a processor's output has no columns. Use vs.Samples.")
        data, row = source
        cell = data.cells(part.name)[row]
        if is_missing(cell):
            raise EmptySelectionError(
                f"the column {part.name!r} is empty. To leave such rows out, pass skip_empty=True."
            )
        return cell

    def _values(self, space: str, part: object) -> Any:
        """Replace a read's values by this sample's, for the tokens of `space`."""
        recipient = self._recipient
        if isinstance(part, TokenValues):
            total = len(recipient) if recipient.samples is None else len(recipient.data)
            values = part.of_row(recipient.rows[self.place], total)
        elif isinstance(part, Pending) and part in self._known.found:
            values = self._known.found[part].of_row(self.place, len(recipient))
        elif isinstance(part, Pending):
            return SampleValues(np.zeros(0), np.zeros(0, int), part.source)
        else:
            return part
        site = recipient.anatomy.sites.get(values.site)
        if site is None:
            raise ValueError(f"its tokens are chosen by values at {values.site}, which is no site of this run.")
        return values if site.space == space else values.carried(self.layouts[site.space], self.layouts[space])

    def _new_pieces(self, selection: Selection) -> list[Piece]:
        if selection.has_own_columns and self._recipient is not self._feed:
            return self._as_itself.pieces(selection)
        if not self._has_units(selection) or not all(map(self.pieces, selection.requires)):
            return []
        try:
            return self._required_pieces(selection)
        except EmptySelectionError as error:
            if self.reply is not None and selection.takes_generated and selection.role != "step":
                self.why_absent[selection] = str(error)
            elif not self._may_be_empty(selection):
                raise
            return []

    def _may_be_empty(self, selection: Selection) -> bool:
        """Say whether a selection that has no token in this sample is passed over, and not refused."""
        horizon = self._horizon
        if selection.is_lenient and not self._given[selection.space].sizes and self._takes_picture(selection):
            return True
        if selection.role != "step" or selection.space != "llm" or selection.is_relative:
            return False
        if selection.waits:
            return True  # No token has passed the threshold.
        if horizon.steps or not (selection.is_lenient or horizon.is_lenient):
            return False
        layout = self.imagined()
        picks = [self.picked(layout, part) for part in (selection.tokens, selection.keys) if part is not None]
        return all(map(len, picks)) and any("generated" in layout.kind[picked] for picked in picks)

    def _takes_picture(self, selection: Selection) -> bool:
        """Say whether the selection may be empty for want of a picture.

        A word that the prompt lacks has another cause.
        """
        if selection.space != "llm" or selection.needs_image:
            return True
        words = [part for part in walk([selection.tokens, selection.keys]) if isinstance(part, word)]
        return all(len(self.picked(self._given["llm"], one)) for one in words)

    def _required_pieces(self, selection: Selection) -> list[Piece]:
        """Return a selection's pieces, or raise an error that says why it has none."""
        space = selection.space
        layout = self._layout_for(selection)
        if selection.needs_image and not layout.sizes:
            raise EmptySelectionError(f"the model skips that block for sample {self.row}, which has no image.")
        tokens = self._required(layout, selection.tokens, space)
        if selection.predicts:
            if not np.isin(layout.kind[tokens], ["response", "generated"]).all():
                raise ValueError(
                    f"LogLikelihood scores tokens of the response or generated ones, and {selection.tokens} picks "
                    "others."
                )
            return [Piece(0, tokens - 1, None)]
        if selection.keys is None:
            return [Piece(0, tokens, None)]
        if space == "llm" and selection.is_relative:
            return self._by_frame(layout, selection, tokens)
        if space == "llm" and self.reply is not None and selection.role != "step":
            # As in decoding, a key exists only from the step at which it is fed.
            seen = np.arange(len(layout)) <= max(tokens[-1], len(self._given["llm"]) - 1)
            keys = self._required(layout, selection.keys, space)
            if not seen[keys[0]]:
                raise EmptySelectionError(f"in sample {self.row}, {selection.keys} all come after the queries.")
            return [Piece(0, tokens, keys[seen[keys]])]
        keys = self._required(layout, selection.keys, space)
        return [Piece(0, tokens, keys)] if space == "llm" else self._by_matrix(layout, selection, tokens, keys)

    def _by_frame(self, layout: Layout, selection: Selection, tokens: Positions) -> list[Piece]:
        """Split the queries by their frame, for each of which the keys are others."""
        assert selection.keys is not None
        if np.any(layout.frame[tokens] < 0):
            raise ValueError(
                f"{selection.keys} goes by each query's frame, and in sample {self.row} some of {selection.tokens} are "
                "in none. Select the queries of a clip, as tokens.visual does."
            )
        pieces = []
        for number in np.unique(layout.frame[tokens]).tolist():
            keys = self.picked(replace(layout, query_frame=number), selection.keys)
            # No query sees a generated token, which has no key yet.
            keys = keys[layout.kind[keys] != "generated"]
            if len(keys):
                pieces.append(Piece(number, tokens[layout.frame[tokens] == number], keys))
        if not pieces:
            raise EmptySelectionError(
                f"{selection.keys} selects no key for {selection.tokens} in sample {self.row}. To leave such rows out, "
                "pass skip_empty=True."
            )
        return pieces

    def _by_matrix(self, layout: Layout, selection: Selection, tokens: Positions, keys: Positions) -> list[Piece]:
        """Split a vision pattern's queries and keys by the attention matrix that they are in."""
        if np.any(layout.image < 0):
            raise ValueError(f"sample {self.row}'s images cannot be told apart, and their attention must not be mixed.")
        places = np.stack([layout.image, layout.window * selection.windowed])
        matrix = np.unique(places, axis=1, return_inverse=True)[1]
        shared = np.intersect1d(matrix[tokens], matrix[keys]).tolist()
        if not shared:
            raise ValueError(f"the queries and keys of sample {self.row} lie in different tiles, which never meet.")
        return [Piece(tile, tokens[matrix[tokens] == tile], keys[matrix[keys] == tile]) for tile in shared]

    def _why_empty(self, layout: Layout, selector: Selector) -> str:
        parts = [part for part in walk(selector) if isinstance(part, Selector)]
        has_word = any(isinstance(part, word) for part in parts)
        if self.reply is not None and layout.following:
            wrote = layout.tokenizer.decode(self.reply) if layout.tokenizer else list(self.reply)
            return f"The model wrote {wrote!r}, whose final token is never fed back."
        if any(isinstance(part, Stage) for part in parts):
            return "Its reply has no such part. A thought begins with a mark such as <think>, and may not have ended."
        if has_word and generated in parts and self._horizon.steps:
            return "An edit is made before a word is finished, so it finds words only in the prompt."
        if generated in parts and "generated" not in layout.kind:
            return "Generated tokens exist only at llm sites, in model.generate with max_new_tokens above 1."
        if response in parts and "response" not in layout.kind:
            return "Responses come from the data's 'response' column, and exist only at llm sites."
        if any(isinstance(part, frame | during) for part in parts):
            seconds = ", ".join(f"{time:g}" for time in layout.times)
            return f"Its frames 0 to {len(layout.times) - 1} are at {seconds} s." if seconds else "It has no video."
        if not layout.sizes and (layout.ids is None or not has_word):
            return "That sample has no image: leave it out, or select its text at an llm site."
        if layout.unplaced and "visual" not in layout.kind:
            return layout.unplaced
        if any(isinstance(part, matched) for part in parts):
            return "Either its selection is empty, or too few tokens lie apart from that."
        kinds = ", ".join(f"{n} {kind}" for kind, n in zip(*np.unique(layout.kind, return_counts=True), strict=True))
        return f"Its tokens there are {kinds}; model.token_table(site, data) lists them."
