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
from vlmscope.ops.steps import Step

Member = tuple[Action, int]
"""An action, and which of the pass's branches it belongs to."""


class Placer:
    """Where the tokens of some samples lie in the activations of a batch.

    Prompts are padded on the left to `width` tokens. The other spaces are as in `encoded`.
    """

    def __init__(
        self, pickers: list[Picker], samples: list[int], width: int, packing: Packing | None, encoded: Encoded | None
    ) -> None:
        self._pickers, self._samples, self._width, self._packing, self._encoded = (
            pickers,
            samples,
            width,
            packing,
            encoded,
        )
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
            first = min([self._width - 1, *(padding + int(picker.pieces(one)[0].tokens[0]) for one in selections)])
            if self._packing:
                first = (self._packing["slots"][row, first:] % self._packing["rows"].shape[1]).min()
            firsts.append(int(first))
        return min(firsts)

    def pieces(self, members: Sequence[Member], packed: bool) -> Pieces:
        key = (packed, *((action.selection, action.heads, branch) for action, branch in members))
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
            "positions": positions,
            "heads": None,
            "keys": None if keys is None else self._columns(selection.space, rows, keys),
            "generated": None,
            "decoding_row": rows,
        }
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
        self._referenced = {key for point in experiment.points for action in point for key in action.references}
        self._signature, self._steps = cache(signature), cache(_merged_steps)

    def operations(self, members: list[Member], placer: Placer, packed: bool) -> list[Operation]:
        """In the order of the graph's nodes, which is that of each branch's own actions."""
        groups: dict[Any, list[Member]] = {}
        for action, branch in sorted(members, key=lambda member: member[0].number):
            waits = placer.pieces([(action, 0)], packed)["generated"] is not None
            groups.setdefault((self._signature(action), waits), []).append((action, branch))
        return [self._operation(group, placer.pieces(group, packed)) for group in groups.values()]

    def _operation(self, members: list[Member], pieces: Pieces) -> Operation:
        actions = tuple(action for action, _ in members)
        first = actions[0]
        return {
            "label": first.label,
            "steps": self._steps(actions),
            "axes": first.site.axes,
            "pieces": pieces,
            "keys": None if first.is_edit else [action.key for action in actions],
            "of_logits": first.site.kind == "logits",
            "single": first.read in self._single,
            "returned": first.number >= 0,
            "referenced": any(action.key in self._referenced for action in actions),
        }


def _merged_steps(actions: tuple[Action, ...]) -> list[Step]:
    merged: list[Step] = []
    for steps in zip(*(action.steps for action in actions), strict=True):
        step: Step = steps[0].copy()
        step["args"], step["varying"], step["refs"] = {}, {}, {}
        step["largest_id"] = max(one["largest_id"] for one in steps)
        for name, first in steps[0]["args"].items():
            values = [one["args"][name] for one in steps]
            if step["batching"] != "vmap" or all(_is_same(value, first) for value in values):
                step["args"][name] = first
            elif isinstance(first, torch.Tensor):
                step["varying"][name] = torch.stack(values)
            else:
                step["varying"][name] = torch.tensor(values, dtype=torch.float64)
        for name, ref in steps[0]["refs"].items():
            step["refs"][name] = {"keys": [one["refs"][name]["keys"][0] for one in steps], "prepare": ref["prepare"]}
        merged.append(step)
    return merged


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
