"""File what a pass has read, find it again for a Ref or a donor, and share it between equal samples."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.engine.runtime.indexing import collect
from vlmscope.engine.runtime.job import Memo, Part, Pieces, Reading, Share, State, Values

Located = list[tuple[Reading, int]]
"""For each piece, the reading that holds its value, and which of that reading's pieces it is."""


def file(values: Values, keys: list[str], source: Any, members: np.ndarray, samples: np.ndarray) -> None:
    """File a source's pieces under their members' keys. The pieces are in the order of their members."""
    bounds = np.searchsorted(members, np.arange(len(keys) + 1))
    for member in np.flatnonzero(np.diff(bounds)):
        pieces = np.arange(bounds[member], bounds[member + 1])
        values.setdefault(keys[member], []).append({"source": source, "pieces": pieces, "samples": samples[pieces]})


def by_sample(parts: list[Part]) -> dict[int, list[tuple[Any, int]]]:
    """Return each sample's sources and pieces."""
    entries: dict[int, list[tuple[Any, int]]] = {}
    for part in parts:
        for sample, piece in zip(part["samples"].tolist(), part["pieces"].tolist(), strict=True):
            entries.setdefault(sample, []).append((part["source"], piece))
    return entries


def note(keys: list[str], reading: Reading, pieces: Pieces, state: State) -> None:
    """Keep what was read at a generated token. It belongs to a lane, since each of a sample's has its own text."""
    columns = [pieces["member"], _lanes_of(pieces, state), pieces["step"]]
    for piece, (member, lane, step) in enumerate(np.stack(columns, 1).tolist()):
        state["history"].setdefault(lane, {})[keys[member], step] = reading, piece


def _lanes_of(pieces: Pieces, state: State) -> Int[np.ndarray, " piece"]:
    return pieces["row"] if state["lanes"] is None else state["lanes"][pieces["row"]]


def locate(keys: list[str], pieces: Pieces, state: State) -> Located:
    """Find the same sequence's value of an earlier read, or else that of its sample's main sequence.

    Between two vision patterns that is the same tile's. It is the same step's if the read takes that step, and
    otherwise the prompt's.
    """
    tables: dict[str, dict[int, list[tuple[Reading, int]]]] = {}
    steps_of: dict[tuple[str, int], dict[int, dict[int, tuple[Reading, int]]]] = {}
    located = []
    lanes = _lanes_of(pieces, state) if state["history"] and pieces["step"].any() else pieces["row"]
    columns = [pieces["member"], pieces["sample"], pieces["main"], pieces["tile"], pieces["step"], lanes]
    for member, sample, main, tile, step, lane in np.stack(columns, 1).tolist():
        key = keys[member]
        decoded = state["history"].get(lane, {}).get((key, step))
        if decoded:
            located.append(decoded)
            continue
        if key not in tables:
            tables[key] = by_sample(state["values"].get(key, []))
        if (key, sample) not in steps_of:
            steps_of[key, sample] = _by_step(tables[key].get(sample) or tables[key].get(main, []))
        tiles = steps_of[key, sample].get(step) or steps_of[key, sample].get(0)
        read = key.rpartition("#")[0]
        if not tiles:
            where = f"generated token {step}" if step else "the prompt"
            raise ValueError(f"The read {read} has no value at {where}, where it is needed. Give it that token too.")
        if len(tiles) > 1 and (pieces["keys"] is None or tile not in tiles):
            raise ValueError(f"The read {read} has one value per tile, so a Ref to it is ambiguous. Select one tile.")
        located.append(tiles[tile] if len(tiles) > 1 else next(iter(tiles.values())))
    return located


def _by_step(entries: list[tuple[Reading, int]]) -> dict[int, dict[int, tuple[Reading, int]]]:
    """Sort one sequence's values by step, and then by tile."""
    steps: dict[int, dict[int, tuple[Reading, int]]] = {}
    for reading, piece in entries:
        steps.setdefault(int(reading["steps"][piece]), {})[int(reading["tiles"][piece])] = reading, piece
    return steps


def shapes_of(located: Located) -> Int[np.ndarray, "piece axis"]:
    shapes = [reading["shapes"][piece] for reading, piece in located]
    if len(set(map(len, shapes))) > 1:
        raise ValueError("A Ref's read has more axes for some samples than for others.")
    return np.array(shapes)


def recall(located: Located, device: torch.device, state: State) -> Float[Tensor, "piece ..."]:
    """Return the located values on the device, padded with zeros to the largest of them."""
    readings = {id(reading): reading for reading, _ in located}
    numbers = {name: number for number, name in enumerate(readings)}
    shape = shapes_of(located).max(0).tolist()
    sources = [_resized(reading["on_device"], shape) for reading in readings.values()]
    which = np.array([numbers[id(reading)] for reading, _ in located])
    return collect(sources, which, np.array([piece for _, piece in located]), device, state)


def _resized(value: Any, shape: list[int]) -> Float[Tensor, "piece ..."]:
    if list(value.shape[1:]) == shape:
        return value
    ends = [wanted - size for wanted, size in zip(shape, value.shape[1:], strict=True)]
    return torch.nn.functional.pad(value, [side for end in reversed(ends) for side in (0, end)])


def share(step: Share, values: Values, memo: Memo) -> None:
    """Remember the values of the samples that were computed, and give those to the samples that equal them."""
    for sample_key, cached in step["cached"].items():
        memo.setdefault(sample_key, {}).update(cached)
    fresh = set(step["fresh"])
    for key, sample_keys in step["sample_keys"].items():
        computed = by_sample(values.setdefault(key, []))
        for sample, sample_key in sample_keys.items():
            if sample in fresh:
                memo.setdefault(sample_key, {})[key] = computed.get(sample, [])
        taken = {sample: memo[name][key] for sample, name in sample_keys.items() if sample not in fresh}
        for sample, frames in step["clips"].items():
            # A frame has its own vectors, and then those that end a clip.
            taken[sample] = [*(memo[name][key][0] for name in frames), memo[frames[-1]][key][1]]
        for sample, entries in taken.items():
            values[key] += [
                {"source": source, "pieces": np.array([piece]), "samples": np.array([sample])}
                for source, piece in entries
            ]
