"""Work out on the host where the selected tokens and the by-row arguments of a batch's samples lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Int

from vlmscope.anatomy import Encoded
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.selection import Selection
from vlmscope.engine.compile.sequences import SequencePicker
from vlmscope.engine.runtime.indexing import counts, subset
from vlmscope.engine.runtime.job import Packing, Pieces
from vlmscope.ops.rows import ByRow
from vlmscope.ops.steps import RowValues

Member = tuple[Action, int]
"""An action, and which of the pass's branches it belongs to."""


class Placer:
    """Where the tokens of some sequences lie in the activations of a pass.

    `samples` has each sequence's place in the batch, and `mains` that of its sample's main sequence. The sequences are
    padded on the left to `width` tokens. The other spaces are as in `encoded`.
    """

    def __init__(
        self,
        pickers: list[SequencePicker],
        samples: list[int],
        mains: list[int],
        width: int,
        packing: Packing | None,
        encoded: Encoded | None,
    ) -> None:
        self.pickers = pickers
        self.samples = np.array(samples)
        self._mains = np.array(mains)
        self._places = [picker.sample.place for picker in pickers]
        self._width = width
        self._packing = packing
        self._encoded = encoded
        self._by_row: dict[tuple[ByRow, bool], RowValues] = {}
        self._placed: dict[Any, Pieces] = {}

    def shape(self, space: str, packed: bool) -> tuple[int, int]:
        """Return the rows and columns that one branch takes."""
        if space != "llm":
            assert self._encoded is not None
            return 1, self._encoded.slots[space]
        if packed and self._packing:
            return cast(tuple[int, int], self._packing["rows"].shape)
        return len(self.samples), self._width

    def patches(self) -> Int[np.ndarray, " patch"]:
        assert self._encoded is not None
        return self._encoded.patches

    def first_column(self, selections: set[Selection]) -> int:
        """Return the first column that a pass must compute, so that it has the selected tokens and all that follow."""
        firsts = []
        for row, picker in enumerate(self.pickers):
            padding = self._width - picker.length
            starts = (piece.tokens[0] for one in selections for piece in picker.pieces(one)[:1])
            first = min([self._width - 1, *(padding + int(start) for start in starts)])
            if self._packing:
                first = (self._packing["slots"][row, first:] % self._packing["rows"].shape[1]).min()
            firsts.append(int(first))
        return min(firsts)

    def is_empty(self, selection: Selection) -> bool:
        return not any(picker.pieces(selection) for picker in self.pickers)

    def has_generated(self, selection: Selection, packed: bool) -> bool:
        """Say whether some of a selection's tokens are still to be decoded."""
        return self._of_selection(selection, packed)["generated"] is not None

    def row_values(self, argument: ByRow, stacks: bool) -> RowValues:
        """Group the samples by an argument: by its shape if the op `stacks` its values, and otherwise by its value."""
        if (argument, stacks) not in self._by_row:
            groups: dict[Any, list[int]] = {}
            for sample, row in zip(self.samples.tolist(), self._places, strict=True):
                value = argument.at(row)
                form = (getattr(value, "shape", ()), getattr(value, "dtype", None)) if stacks else argument.index[row]
                groups.setdefault(form, []).append(sample)
            numbers, places = np.zeros((2, self.samples.max() + 1), int)
            row_of = dict(zip(self.samples.tolist(), self._places, strict=True))
            values = []
            for number, samples in enumerate(groups.values()):
                numbers[samples] = number
                places[samples] = range(len(samples))
                cells = [argument.at(row_of[sample]) for sample in samples]
                values.append(stacked(cells) if stacks else cells[0])
            self._by_row[argument, stacks] = {"groups": numbers, "values": values, "places": places if stacks else None}
        return self._by_row[argument, stacks]

    def pieces(self, members: Sequence[Member], packed: bool) -> Pieces:
        """Return where some actions' tokens lie in the activation, each in its own branch's rows."""
        first = members[0][0]
        counts_once = first.is_edit or first.outcome is not None
        key = (packed, counts_once, *((one.selection, one.heads, one.neurons, branch) for one, branch in members))
        if key not in self._placed:
            pieces = self._of_members(members, packed)
            is_shared = packed and self._packing and first.in_llm and (self.samples != self._mains).any()
            self._placed[key] = _without_repeats(pieces) if counts_once and is_shared else pieces
        return self._placed[key]

    def _of_members(self, members: Sequence[Member], packed: bool) -> Pieces:
        parts: list[Any] = [self._with_units(action, packed) for action, _ in members]
        sizes = [len(part["row"]) for part in parts]
        fields = {name: joined([part[name] for part in parts]) for name in parts[0]}
        pieces = cast(Pieces, fields | {"member": np.repeat(np.arange(len(parts)), sizes)})
        first = members[0][0]
        branch = np.repeat([branch for _, branch in members], sizes)
        rows, columns = self.shape(first.site.space, packed)
        if first.in_llm:
            pieces["row"] = pieces["row"] + branch * rows
            pieces["decoding_row"] = pieces["decoding_row"] + branch * len(self.samples)
        else:
            pieces["columns"] = _shifted(pieces["columns"], branch * columns)
            pieces["keys"] = None if pieces["keys"] is None else _shifted(pieces["keys"], branch * columns)
        return pieces

    def _with_units(self, action: Action, packed: bool) -> Pieces:
        pieces = self._of_selection(action.selection, packed)
        if not (action.heads or action.neurons):
            return pieces
        by_row = action.selection.units
        if by_row is None:
            units = np.tile(action.heads or action.neurons, (len(pieces["row"]), 1))
        else:
            units = ragged([by_row.at(self._places[row]) for row in pieces["decoding_row"]])
        return {**pieces, "heads": units} if action.heads else {**pieces, "neurons": units}

    def _of_selection(self, selection: Selection, packed: bool) -> Pieces:
        """Return where a selection's tokens lie in one branch."""
        key = (selection, packed)
        if key in self._placed:
            return self._placed[key]
        located = [(row, piece) for row, picker in enumerate(self.pickers) for piece in picker.pieces(selection)]
        rows = np.array([row for row, _ in located])
        positions = ragged([piece.tokens for _, piece in located])
        keys = None if selection.keys is None else ragged([piece.keys for _, piece in located])
        pieces: Pieces = {
            "member": 0 * rows,
            "sample": self.samples[rows],
            "main": self._mains[rows],
            "tile": np.array([piece.tile for _, piece in located]),
            "step": np.array([piece.step for _, piece in located]),
            "row": rows if selection.space == "llm" else 0 * rows,
            "columns": self._columns(selection.space, rows, positions),
            "positions": np.where(positions >= 0, positions + selection.predicts, -1),
            "targets": None,
            "heads": None,
            "neurons": None,
            "key_positions": keys,
            "keys": None if keys is None else self._columns(selection.space, rows, keys),
            "generated": None,
            "decoding_row": rows,
        }
        if selection.predicts:
            ids = ragged([picker.sample.ids for picker in self.pickers])
            pieces["targets"] = _mapped(ids[rows], pieces["positions"])
        is_later = pieces["columns"] >= self._width
        if selection.space == "llm" and is_later.any():
            # Tokens past the prompt have no column yet, and are listed by their step.
            generated = np.zeros((len(rows), self.pickers[0].sample.steps), bool)
            generated[np.nonzero(is_later)[0], pieces["columns"][is_later] - self._width] = True
            pieces["generated"] = generated
            columns = np.where(is_later, -1, pieces["columns"])
            pieces["columns"] = columns[:, : (columns >= 0).sum(1).max(initial=1)]
        if selection.space == "llm" and packed and self._packing:
            slots = self._packing["slots"]
            length = self._packing["rows"].shape[1]
            pieces["row"] = slots[rows, -1] // length
            pieces["columns"] = _mapped(slots[rows] % length, pieces["columns"])
            pieces["keys"] = None if pieces["keys"] is None else _mapped(slots[rows] % length, pieces["keys"])
        self._placed[key] = pieces
        return pieces

    def _columns(self, space: str, rows: np.ndarray, positions: np.ndarray) -> Int[np.ndarray, "piece token"]:
        if space == "llm":
            lengths = np.array([picker.length for picker in self.pickers])
            return _shifted(positions, self._width - lengths[rows])
        assert self._encoded is not None
        return _mapped(ragged([layouts[space].column for layouts in self._encoded.layouts])[rows], positions)


def stacked(values: list[Any]) -> torch.Tensor:
    return torch.stack(values) if isinstance(values[0], torch.Tensor) else torch.tensor(values, dtype=torch.float64)


def _without_repeats(pieces: Pieces) -> Pieces:
    """Drop the pieces that repeat another's tokens, as a sample's sequences do in a pack.

    Shared tokens must be edited once and give their gradient once. Of the pieces that begin at the same token, the
    longest has all the others' tokens.
    """
    starts = np.stack([pieces["member"], pieces["main"], pieces["row"], pieces["columns"][:, 0]], axis=1)
    # Among equally long ones the last wins, which is the main sequence's if that is among them.
    order = np.argsort(counts(pieces["columns"]), kind="stable")[::-1]
    _, firsts = np.unique(starts[order], axis=0, return_index=True)
    return subset(pieces, np.sort(order[firsts]))


def ragged(rows: Sequence[Any]) -> Int[np.ndarray, "row longest"]:
    """Stack rows of any lengths, and pad them with -1."""
    lengths = set(map(len, rows))
    if len(lengths) == 1:
        return np.array(rows, int)
    table = np.full((len(rows), max(lengths)), -1)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table


def joined(tables: list[np.ndarray | None]) -> np.ndarray | None:
    """Concatenate tables, and pad the narrower ones with -1."""
    filled = [table for table in tables if table is not None]
    if len(filled) < 2:
        return tables[0]
    if len({table.shape[1:] for table in filled}) > 1:
        width = max(table.shape[1] for table in filled)
        filled = [np.pad(table, [(0, 0), (0, width - table.shape[1])], constant_values=-1) for table in filled]
    return np.concatenate(filled)


def _shifted(indices: Int[np.ndarray, "piece n"], by: Int[np.ndarray, " piece"]) -> Int[np.ndarray, "piece n"]:
    return np.where(indices >= 0, indices + by[:, None], -1)


def _mapped(table: Int[np.ndarray, "piece size"], indices: Int[np.ndarray, "piece n"]) -> Int[np.ndarray, "piece n"]:
    return np.where(indices >= 0, np.take_along_axis(table, indices.clip(0), 1), -1)
