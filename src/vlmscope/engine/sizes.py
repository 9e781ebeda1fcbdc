"""How large a read's result will be, found by trying its op on zeros."""

from __future__ import annotations

import math

import torch

from vlmscope.engine.actions import Action
from vlmscope.engine.results import Recording
from vlmscope.engine.survey import Survey
from vlmscope.ops.steps import apply_steps


def expected_sizes(recording: Recording, survey: Survey) -> dict[str, int] | None:
    """Of every dimension but `sample`. None if that depends on a Ref or on a user's code."""
    tried: dict[object, dict[str, int] | None] = {}
    tiles = 1
    for action in recording.actions:
        most_tiles, tokens, keys = survey.extents[action.selection]
        heads = len(action.selection.heads or range(action.site.heads or 0))
        shape, tiles = (*[heads] * bool(heads), tokens, keys or action.site.width), max(tiles, most_tiles)
        if (id(action.node), shape) not in tried:
            tried[id(action.node), shape] = _tried(action, shape)
    found = [sizes for sizes in tried.values() if sizes is not None]
    if len(found) < len(tried):
        return None
    return recording.front(tiles) | {axis: max(sizes.get(axis, 1) for sizes in found) for axis in found[0]}


def bytes_per_sample(sizes: dict[str, int] | None) -> int:
    return 0 if sizes is None else 4 * math.prod(sizes.values())


def in_words(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 4)
    return f"{size / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}"


def _tried(action: Action, shape: tuple[int, ...]) -> dict[str, int] | None:
    is_users = any(step["custom"] for step in action.steps)
    if is_users or not all(shape) or any(step["refs"] for step in action.steps):
        return None
    try:
        result = apply_steps(action.steps, torch.zeros(()).expand(shape), action.site.axes)
    except (ValueError, RuntimeError):
        return None  # The run will say what is wrong, and in which sample.
    sizes = dict(zip(result["axes"], result["value"].shape, strict=True))
    return {axis: size for axis, size in sizes.items() if axis != "token" or not action.single}
