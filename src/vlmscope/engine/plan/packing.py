"""Lay out prompts that have a common start so that each distinct prefix is one token: a trie, as a row."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from vlmscope.engine.compile.sharing import Sample
from vlmscope.engine.runtime.job import Packing

Ids = Int[np.ndarray, " token"]
_LEAST_SAVING = 0.2
_ROOM = 1024
"""A pack grows by at most so many tokens or its first prompt's length, since attention within it is quadratic."""


def opening_of(sample: Sample) -> tuple[str, str] | None:
    """Return a key that is equal for samples whose tokens through their last image have the same activations."""
    return None if sample.shape.opening is None else (sample.vision, sample.shape.opening)


def pack(samples: list[Sample], mains: list[int], prompts: list[Ids]) -> Packing | None:
    """Return None if it would not save enough. `mains` is equal for the sequences of one sample."""
    packs = _tries(samples, mains, prompts)
    width = max(map(len, prompts))
    sizes = [1 + max(int(nodes.max()) for nodes in trie.values()) for trie in packs]
    length = max(sizes)
    if len(packs) * length > (1 - _LEAST_SAVING) * len(prompts) * width:
        return None

    slots = np.zeros((len(prompts), width), int)
    # A pack's padding is a copy of one of its tokens, which no other attends to.
    rows = np.repeat([[next(iter(trie))] for trie in packs], length, 1)
    columns = np.full((len(packs), length), width - 1)
    for number, (trie, size) in enumerate(zip(packs, sizes, strict=True)):
        # The tokens nearest to a prompt's end come last, so that a branch which needs only those runs a short tail.
        distance = np.full(size, width)
        for nodes in trie.values():
            distance[nodes] = np.minimum(distance[nodes], np.arange(len(nodes))[::-1])
        column_of = length - size + np.argsort(np.argsort(-distance, kind="stable"))
        for row, nodes in trie.items():
            slots[row, -len(nodes) :] = number * length + column_of[nodes]
            rows[number, column_of[nodes]] = row
            columns[number, column_of[nodes]] = np.arange(width - len(nodes), width)
    return {"slots": slots, "rows": rows, "columns": columns, "padding": width - np.array(list(map(len, prompts)))}


def _tries(samples: list[Sample], mains: list[int], prompts: list[Ids]) -> list[dict[int, Ids]]:
    """Group the rows into packs, and return for each pack the node of each token of each of its rows."""
    groups: dict[object, list[int]] = {}
    first_of: dict[int, list[int]] = {}
    for row, (sample, main) in enumerate(zip(samples, mains, strict=True)):
        groups.setdefault(opening_of(sample) or main, []).append(row)
        first_of.setdefault(main, prompts[row].tolist())

    packs: list[dict[int, Ids]] = []
    for group in groups.values():
        previous = None
        size = 0
        room = 0
        for row in sorted(group, key=lambda row: (first_of[mains[row]], mains[row], prompts[row].tolist())):
            length = len(prompts[row])
            common = 0
            if previous is not None:
                # One sample's sequences have the same edits, whatever those are.
                is_same_sample = mains[row] == mains[previous]
                limits = [
                    len(prompts[one]) if is_same_sample else samples[one].shape.shareable for one in (row, previous)
                ]
                common = min(limits)
                common = min([common, *np.flatnonzero(prompts[row][:common] != prompts[previous][:common])[:1]])
            if (
                previous is None
                or 2 * common < min(length, len(prompts[previous])) // 2
                or size + length - common > room
            ):
                packs.append({row: np.arange(length)})
                size = length
                room = length + max(length, _ROOM)
            else:
                packs[-1][row] = np.concatenate([packs[-1][previous][:common], size + np.arange(length - common)])
                size += length - common
            previous = row
    return packs
