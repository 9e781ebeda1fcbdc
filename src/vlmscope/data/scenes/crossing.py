"""Drawn clips of a street that a pedestrian crosses, as twins."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vlmscope.data.clips import Clip
from vlmscope.data.samples import Samples
from vlmscope.data.scenes import actors
from vlmscope.data.scenes.canvas import SIZE, Canvas
from vlmscope.data.scenes.picture_rows import Row, collect
from vlmscope.data.scenes.street import TOWNS, WEATHER, street

_QUESTIONS = {
    "presence": "Does a pedestrian cross the road?",
    "direction": "Does the pedestrian move to the left or to the right?",
}
_REACH = 0.38
"""How far from the centre the pedestrian gets, as a share of the picture's width. All of the figure is then in view."""


def crossings(
    concept: str = "presence",
    twins: int = 20,
    frames: int = 8,
    seed: int = 0,
    *,
    maps: bool = False,
    folder: str | Path | None = None,
) -> Samples:
    """Draw clips in which a pedestrian crosses a street 5 to 9 m ahead, each beside its twin, at one frame a second.

    Args:
        concept: With "presence", the pedestrian is there for half of the frames, and the twin's street stays empty.
            With "direction", the figure faces the camera and the twin is the same clip backwards, so only the order of
            the frames tells the two apart.
        twins: How many streets.
        frames: In each clip.
        seed: For the streets.
        maps: Whether to add the pedestrian's `mask` in each frame.
        folder: Where to keep the frames as files, which a set of over 4 GB needs.

    Returns:
        Samples with `label` (no or yes; left or right), `twin`, `distance` and a bare question. The pedestrian is in
        the frames from `first` to `last`.
    """
    if concept not in _QUESTIONS:
        raise ValueError(f"The concept is 'presence' or 'direction', not {concept!r}.")
    if not hasattr(frames, "__index__") or frames < 2:
        raise ValueError(f"A crossing takes a whole number of at least 2 frames, not {frames!r}.")

    def rows() -> Iterator[Row]:
        for twin, rng in enumerate(np.random.default_rng(seed).spawn(twins)):
            empty, _ = street(rng, TOWNS["town-01"], WEATHER["clear"])
            distance = round(rng.uniform(5, 9), 1)
            count = frames if concept == "direction" else -(-frames // 2)
            first = int(rng.integers(frames - count + 1))
            nobody = [(empty.picture(), np.zeros((SIZE, SIZE), bool))] * frames
            crossing = [*nobody[:first], *_crossing(concept, empty, distance, count, rng), *nobody[first + count :]]
            by_label = {"no": nobody, "yes": crossing}
            if concept == "direction":
                by_label = {"left": crossing[::-1], "right": crossing}

            shared = {"twin": twin, "distance": distance, "first": first, "last": first + count - 1}
            for label, shown in by_label.items():
                pictures, masks = map(list, zip(*shown, strict=True))
                row = {"video": Clip(pictures, fps=1), "prompt": _QUESTIONS[concept], "label": label}
                yield row | shared | ({"mask": masks} if maps else {})

    return collect(rows(), twins * frames * SIZE**2 * (4 + maps), folder)


def _crossing(concept: str, empty: Canvas, distance: float, count: int, rng: np.random.Generator) -> Iterator[Any]:
    """Yield each frame's picture and mask."""
    actor = actors.walker if concept == "presence" else actors.pedestrian
    facing = int(rng.choice([-1, 1])) if concept == "presence" else 1
    for offset in np.linspace(-_REACH, _REACH, count) if count > 1 else [0]:
        canvas = empty.copy()
        # The same random numbers draw the same person.
        actor(actors.Pen(canvas, facing * offset * distance, distance, facing), copy.deepcopy(rng))
        yield canvas.picture(), canvas.painted_since(empty)
