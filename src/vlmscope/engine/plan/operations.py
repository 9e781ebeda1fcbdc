"""Merge the actions of a pass at one site into operations, each of which runs once for all its samples and branches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Int

from vlmscope.anatomy import Encoded
from vlmscope.engine.compile.actions import Action, signature
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.selection import Picker, Selection
from vlmscope.engine.runtime.job import Operation, Packing, Pieces
from vlmscope.ops.rows import ByRow
from vlmscope.ops.steps import RowValues, Step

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
        may_be = selection.optional or selection.stepwise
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
                own = [argument.at(row_of[sample]) for sample in samples]
                values.append(_stacked(own) if stacks else own[0])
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


class Merger:
    """What it works out from the actions alone serves every batch."""

    def __init__(self, experiment: Experiment) -> None:
        self._single = {read.name for read in experiment.reads if read.single}
        points = [*experiment.points, *(actions for _, actions in experiment.donors)]
        self._referenced = {key for point in points for action in point for key in action.references}
        self._signature, self._steps = cache(signature), cache(_merged_steps)

    def operations(self, members: list[Member], placer: Placer, packed: bool) -> list[Operation]:
        """In the order of the graph's nodes, which is that of each branch's own actions."""
        groups: dict[Any, list[Member]] = {}
        for action, branch in sorted(members, key=lambda member: (not member[0].is_edit, member[0].number)):
            if placer.is_empty(action.selection):
                continue
            waits = placer.pieces([(action, 0)], packed)["generated"] is not None
            groups.setdefault((self._signature(action), waits), []).append((action, branch))
        return [self._operation(group, placer, packed) for group in groups.values()]

    def _operation(self, members: list[Member], placer: Placer, packed: bool) -> Operation:
        actions = tuple(action for action, _ in members)
        first = actions[0]
        return {
            "label": first.label,
            "steps": [_with_rows(step, placer) for step in self._steps(actions)],
            "axes": first.site.axes,
            "pieces": placer.pieces(members, packed),
            "keys": None if first.is_edit else [action.key for action in actions],
            "of_logits": first.site.kind == "logits",
            "single": first.squeezed
            or first.read in self._single
            or (first.standing and first.selection.tokens.single),
            "returned": not (first.is_donor or first.standing),
            "referenced": any(action.key in self._referenced for action in actions),
        }


def _merged_steps(actions: tuple[Action, ...]) -> list[Step]:
    merged: list[Step] = []
    for steps in zip(*(action.steps for action in actions), strict=True):
        step: Step = steps[0].copy()
        step["args"], step["varying"], step["refs"], step["forms"] = {}, {}, {}, None
        step["largest_id"] = max(one["largest_id"] for one in steps)
        for name, first in steps[0]["args"].items():
            values = [one["args"][name] for one in steps]
            if step["batching"] != "vmap" or all(_is_same(value, first) for value in values):
                step["args"][name] = first
            else:
                step["varying"][name] = _stacked(values)
        for name, ref in steps[0]["refs"].items():
            step["refs"][name] = {"keys": [one["refs"][name]["keys"][0] for one in steps], "prepare": ref["prepare"]}
        merged.append(step)
    return merged


def _with_rows(step: Step, placer: Placer) -> Step:
    by_row = {}
    for name, value in step["args"].items():
        if isinstance(value, ByRow):
            are_numbers = name in step["amounts"] or all(isinstance(one, torch.Tensor) for one in value.values[:1])
            by_row[name] = placer.row_values(value, stacks=step["batching"] == "vmap" and are_numbers)
    return (
        {**step, "args": {n: v for n, v in step["args"].items() if n not in by_row}, "by_row": by_row}
        if by_row
        else step
    )


def _stacked(values: list[Any]) -> torch.Tensor:
    return torch.stack(values) if isinstance(values[0], torch.Tensor) else torch.tensor(values, dtype=torch.float64)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (np.array_equal(a.numpy(), b.numpy()) if isinstance(a, torch.Tensor) else a == b)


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
