"""What a run feeds its model: each sample's prompt, and then the tokens that are given to follow it.

A sample is one *sequence*, unless it has answers of several tokens. Then it is several, of which the last is its
*main* one. That has all the sample's own tokens, and the reads are taken from it. The runs of a job number their
sequences alike, and a run that has no need of the others has only the main ones.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from vlmscope.anatomy import Encoded, Feed
from vlmscope.engine.compile.answers import AnswerTree, Tail, answer_tree
from vlmscope.engine.compile.picking import Known, Picker
from vlmscope.engine.compile.selection import Piece, Positions, Selection

_REMEMBERED_TREES = 256


class Row(NamedTuple):
    """One sequence."""

    place: int
    """Of its sample, among the feed's rows."""
    tails: tuple[Tail, ...]
    """Of all its sample's sequences in this run."""
    number: int
    """Which of those it is."""


class Sequences:
    """With `decodes`, the tokens after the prompt are not given, and `generate` will choose them."""

    def __init__(self, feed: Feed, recipient: Feed, known: Known, decodes: bool) -> None:
        self.feed = feed
        self.anatomy = feed.anatomy
        self.decodes = decodes
        self.rows: dict[int, Row] = {}
        self._recipient = recipient
        self._known = known
        self._trees: dict[Any, AnswerTree] = {}

    def sample_picker(self, place: int) -> Picker:
        return Picker(self.feed, place, self._known, self._recipient)

    def pickers(self, rows: list[int]) -> list[SequencePicker]:
        samples = {place: self.sample_picker(place) for place in dict.fromkeys(self.places(rows))}
        return [SequencePicker(self, samples[self.rows[row].place], self.rows[row]) for row in rows]

    def places(self, rows: list[int]) -> list[int]:
        return [self.rows[row].place for row in rows]

    def main_of(self, row: int) -> int:
        _, tails, number = self.rows[row]
        return row + len(tails) - 1 - number

    def inputs(self, pickers: list[SequencePicker], with_pixels: bool) -> tuple[dict[str, Any], Encoded | None]:
        """Return the sequences as a left-padded batch. If that has pixels, also where the pictures' tokens lie."""
        places = [picker.sample.place for picker in pickers]
        encoded = self.feed.encode(places) if with_pixels else None
        inputs = encoded.inputs if encoded else self.feed.encode_text(places)
        dropped = [picker.dropped for picker in pickers]
        added = [picker.tail.added for picker in pickers]
        if any(dropped) or any(added):
            inputs = self.feed.continued(inputs, dropped, added)
        return inputs, encoded

    def tree(self, picker: Picker, selection: Selection, tails: tuple[Tail, ...]) -> AnswerTree:
        """Return the tree of a sample's answers, which is shared by samples with one prompt and the same answers."""
        is_own = selection.by_row or picker.reply is not None
        key = (selection, tails, picker.place if is_own else self.feed.prompt_key(picker.place))
        if key not in self._trees:
            if len(self._trees) >= _REMEMBERED_TREES:
                self._trees.clear()
            self._trees[key] = answer_tree(picker, selection, tails)
        return self._trees[key]


class SequencePicker:
    """Where a sample's selections lie in one of its sequences."""

    def __init__(self, sequences: Sequences, sample: Picker, row: Row) -> None:
        self.sample = sample
        self.number = row.number
        self.tail = row.tails[row.number]
        self.is_main = row.number == len(row.tails) - 1
        self.dropped = 0 if self.tail.kept is None else max(sample.response_length - self.tail.kept, 0)
        """How many tokens of the response it lacks."""
        self._sequences = sequences
        self._tails = row.tails
        self._pieces: dict[Selection, list[Piece]] = {}

    @cached_property
    def given_length(self) -> int:
        """How many tokens it has before any generated ones."""
        return len(self.sample.prompt.layouts["llm"]) - self.dropped

    @cached_property
    def length(self) -> int:
        return self.given_length + len(self.tail.added)

    @cached_property
    def marked_ids(self) -> Int[np.ndarray, " token"]:
        """Its token ids, with generated ones negative, since an edit may tell them from the same ones in a response."""
        given = np.asarray(self.sample.prompt.layouts["llm"].ids)[: self.given_length]
        return np.concatenate([given, -1 - np.array(self.tail.added, int)])

    def pieces(self, selection: Selection) -> list[Piece]:
        if selection not in self._pieces:
            self._pieces[selection] = self._new_pieces(selection)
        return self._pieces[selection]

    def tokens(self, selection: Selection) -> Positions:
        return np.sort(np.concatenate([np.arange(0), *(piece.tokens for piece in self.pieces(selection))]))

    def tree(self, selection: Selection) -> AnswerTree:
        trees = self.sample.trees
        if selection not in trees:
            trees[selection] = self._sequences.tree(self.sample, selection, self._tails)
        return trees[selection]

    def _new_pieces(self, selection: Selection) -> list[Piece]:
        own = self.sample.pieces(selection)
        if selection.space != "llm" or self._sequences.decodes:
            return own
        if selection.role == "step":
            return self._step_by_step(selection)
        if selection.role == "answer" and own:
            tree = self.tree(selection)
            positions = tree.node_positions[tree.node_sequences == self.number]
            return [Piece(0, position[None], None) for position in positions]
        if self.is_main:
            return own
        if selection.role == "gradient":
            return _filled([_before(piece, self._shared_length) for piece in own])
        return []

    @cached_property
    def _shared_length(self) -> int:
        """How many of its first tokens are the sample's own."""
        if self.dropped or self.sample.reply is None:
            return self.given_length
        agreements = [ours == own for ours, own in zip(self.tail.added, self.sample.reply[:-1], strict=False)]
        return self.given_length + [*agreements, False].index(False)

    def _step_by_step(self, selection: Selection) -> list[Piece]:
        # The queries of a clip are all in the prompt.
        if selection.is_relative or not (self.dropped or self.tail.added or self.sample.steps):
            return self.sample.pieces(selection)
        picks = self.sample.step_picks(selection)
        tokens = self._placed(picks.tokens) if picks else np.arange(0)
        if selection.waits and selection.values and self._shared_length < self.length:
            # Values were read at the sample's own generated tokens, and say nothing of an answer's in their place.
            unread = self._placed(self.sample.picks_without_values(selection))
            tokens = np.concatenate([tokens[tokens < self._shared_length], unread[unread >= self._shared_length]])
        keys = None
        if selection.keys is not None:
            keys = self._placed(picks.keys) if picks and picks.keys is not None else np.arange(0)
        pieces = [_before(Piece(0, tokens, keys), self.given_length)]
        for position in tokens[tokens >= self.given_length]:
            step = int(position) + 1 - self.given_length
            pieces.append(_before(Piece(0, position[None], keys, step), position + 1))
        return _filled(pieces)

    def _placed(self, positions: Positions) -> Positions:
        """Turn positions in the sample's token table into those in this sequence, less any that it lacks."""
        generated = positions[positions >= self.given_length + self.dropped] - self.dropped
        return np.concatenate([positions[positions < self.given_length], generated[generated < self.length]])


def _before(piece: Piece, end: int) -> Piece:
    keys = None if piece.keys is None else piece.keys[piece.keys < end]
    return piece._replace(tokens=piece.tokens[piece.tokens < end], keys=keys)


def _filled(pieces: list[Piece]) -> list[Piece]:
    return [piece for piece in pieces if len(piece.tokens) and (piece.keys is None or len(piece.keys))]
