"""Work out on the host where the selected tokens and the by-row arguments of a batch's samples lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Int

from vlmscope.anatomy import Encoded
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.selection import Picker, Selection
from vlmscope.engine.runtime.job import Packing, Pieces
from vlmscope.ops.rows import ByRow
from vlmscope.ops.steps import RowValues

Member = tuple[Action, int]
"""An action, and which of the pass's branches it belongs to."""


class Placer:
    """Where the tokens of some samples lie in the activations of a batch.

    `rows` has each sample's row of the feed. Prompts are padded on the left to `width` tokens.
    The other spaces are as in `encoded`.
    """

    def __init__(
        self,
        pickers: list[Picker],
        rows: dict[int, int],
        width: int,
        packing: Packing | None,
        encoded: Encoded | None,
    ) -> None:
        self._pickers, self._samples, self._rows = pickers, list(rows), list(rows.values())
        self._width, self._packing, self._encoded = width, packing, encoded
        self._by_row: dict[tuple[ByRow, bool], RowValues] = {}
        self._placed: dict[Any, Pieces] = {}

    def shape(self, space: str, packed: bool) -> tuple[int, int]:
        """The rows and columns that one branch takes."""
        if space != "llm":
            assert self._encoded is not None
            return 1, self._encoded.slots[space]
        if packed and self._packing:
            return cast(tuple[int, int], self._packing["rows"].shape)
        return len(self._samples), self._width

    def patches(self) -> Int[np.ndarray, " patch"]:
        assert self._encoded is not None
        return self._encoded.patches

    def first_column(self, selections: set[Selection]) -> int:
        """The first that a pass must compute, so that it has the selected tokens and all that follow them."""
        firsts = []
        for row, picker in enumerate(self._pickers):
            padding = self._width - len(picker.prompt.layouts["llm"])
            starts = (piece.tokens[0] for one in selections for piece in picker.pieces(one)[:1])
            first = min([self._width - 1, *(padding + int(start) for start in starts)])
            if self._packing:
                first = (self._packing["slots"][row, first:] % self._packing["rows"].shape[1]).min()
            firsts.append(int(first))
        return min(firsts)

    def is_empty(self, selection: Selection) -> bool:
        may_be = selection.optional or selection.standing or selection.stepwise
        return may_be and not any(picker.pieces(selection) for picker in self._pickers)

    def row_values(self, argument: ByRow, stacks: bool) -> RowValues:
        """With `stacks`, samples whose values have one shape are a group, and otherwise those with one value."""
        if (argument, stacks) not in self._by_row:
            groups: dict[Any, list[int]] = {}
            for sample, row in zip(self._samples, self._rows, strict=True):
                value = argument.at(row)
                form = (getattr(value, "shape", ()), getattr(value, "dtype", None)) if stacks else argument.index[row]
                groups.setdefault(form, []).append(sample)
            numbers, places = np.zeros((2, max(self._samples) + 1), int)
            row_of, values = dict(zip(self._samples, self._rows, strict=True)), []
            for number, samples in enumerate(groups.values()):
                numbers[samples], places[samples] = number, range(len(samples))
                cells = [argument.at(row_of[sample]) for sample in samples]
                values.append(stacked(cells) if stacks else cells[0])
            self._by_row[argument, stacks] = {"groups": numbers, "values": values, "places": places if stacks else None}
        return self._by_row[argument, stacks]

    def pieces(self, members: Sequence[Member], packed: bool) -> Pieces:
        key = (packed, *((action.selection, action.heads, action.neurons, branch) for action, branch in members))
        if key not in self._placed:
            self._placed[key] = self._of_members(members, packed)
        return self._placed[key]

    def _of_members(self, members: Sequence[Member], packed: bool) -> Pieces:
        parts: list[Any] = [self._of_selection(action.selection, packed) for action, _ in members]
        sizes = [len(part["row"]) for part in parts]
        fields = {name: _joined([part[name] for part in parts]) for name in parts[0]}
        pieces = cast(Pieces, fields | {"member": np.repeat(np.arange(len(parts)), sizes)})
        first, branch = members[0][0], np.repeat([branch for _, branch in members], sizes)
        if first.heads:
            pieces["heads"] = np.repeat([action.heads for action, _ in members], sizes, axis=0)
        if first.neurons:
            pieces["neurons"] = np.repeat([action.neurons for action, _ in members], sizes, axis=0)
        rows, columns = self.shape(first.site.space, packed)
        if first.in_llm:
            pieces["row"] = pieces["row"] + branch * rows
            pieces["decoding_row"] = pieces["decoding_row"] + branch * len(self._samples)
        else:
            pieces["columns"] = _shifted(pieces["columns"], branch * columns)
            pieces["keys"] = None if pieces["keys"] is None else _shifted(pieces["keys"], branch * columns)
        return pieces

    def _of_selection(self, selection: Selection, packed: bool) -> Pieces:
        if (key := (selection, packed)) in self._placed:
            return self._placed[key]
        located = [(row, piece) for row, picker in enumerate(self._pickers) for piece in picker.pieces(selection)]
        rows, positions = np.array([row for row, _ in located]), _ragged([piece.tokens for _, piece in located])
        keys = None if selection.keys is None else _ragged([piece.keys for _, piece in located])
        pieces: Pieces = {
            "member": 0 * rows,
            "sample": np.array(self._samples)[rows],
            "tile": np.array([piece.tile for _, piece in located]),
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
            ids = _ragged([picker.prompt.layouts["llm"].ids for picker in self._pickers])
            pieces["targets"] = _mapped(ids[rows], pieces["positions"])
        if selection.space == "llm" and (later := pieces["columns"] >= self._width).any():
            steps = len(self._pickers[0].layouts["llm"]) - len(self._pickers[0].prompt.layouts["llm"])
            pieces["generated"] = generated = np.zeros((len(rows), steps), bool)
            generated[np.nonzero(later)[0], pieces["columns"][later] - self._width] = True
            columns = np.where(later, -1, pieces["columns"])
            pieces["columns"] = columns[:, : (columns >= 0).sum(1).max(initial=1)]
        if selection.space == "llm" and packed and self._packing:
            slots, length = self._packing["slots"], self._packing["rows"].shape[1]
            pieces["row"] = slots[rows, -1] // length
            pieces["columns"] = _mapped(slots[rows] % length, pieces["columns"])
            pieces["keys"] = None if pieces["keys"] is None else _mapped(slots[rows] % length, pieces["keys"])
        self._placed[key] = pieces
        return pieces

    def _columns(self, space: str, rows: np.ndarray, positions: np.ndarray) -> Int[np.ndarray, "piece token"]:
        if space == "llm":
            lengths = np.array([len(picker.prompt.layouts["llm"]) for picker in self._pickers])
            return _shifted(positions, self._width - lengths[rows])
        assert self._encoded is not None
        return _mapped(_ragged([layouts[space].column for layouts in self._encoded.layouts])[rows], positions)


def stacked(values: list[Any]) -> torch.Tensor:
    return torch.stack(values) if isinstance(values[0], torch.Tensor) else torch.tensor(values, dtype=torch.float64)


def _ragged(rows: Sequence[Any]) -> Int[np.ndarray, "row longest"]:
    table = np.full((len(rows), max(map(len, rows))), -1)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table


def _joined(tables: list[np.ndarray | None]) -> np.ndarray | None:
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
