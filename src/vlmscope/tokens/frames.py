"""Selectors by the frame of a video that a token comes from."""

from __future__ import annotations

import numbers
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool

from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Called, Picked, Selector
from vlmscope.tokens.positions import visual
from vlmscope.values import Placeholder, unquoted, walk

_ROUNDING = 1e-6


class _OfFrames(Called):
    def pick(self, layout: Layout) -> Picked:
        if np.any(layout.image[visual.pick(layout)] < 0):
            raise ValueError(f"{self} cannot be placed: {layout.unplaced}")
        if not layout.times:
            return np.zeros(len(layout), dtype=bool)
        # The extra last entry is where frame -1 points.
        is_chosen = np.append(self._frames(np.array(layout.times)), False)
        return visual.pick(layout) & (is_chosen[layout.frame] | is_chosen[layout.last_frame])

    def _frames(self, times: np.ndarray) -> Bool[np.ndarray, " frame"]:
        raise NotImplementedError


class frame(_OfFrames):
    """Select the visual tokens of some of a clip's sampled frames.

    A token that covers two frames, as Qwen's do, belongs to both. A selection that has only one of the two takes the
    whole token, and warns of that.

    Args:
        i: The frame's number, from 0, or a list of them. Negative numbers count back from the last.
    """

    i: Any

    def __post_init__(self) -> None:
        given = unquoted(self.i.tolist() if hasattr(self.i, "tolist") else self.i)
        self._set(i=tuple(given) if isinstance(given, list | range) else given)
        if not any(isinstance(part, Placeholder) for part in walk(self.i)):
            self._check(lambda i: np.asarray(i).dtype.kind == "i", "give a whole number, or a list of them")

    def _frames(self, times: np.ndarray) -> Bool[np.ndarray, " frame"]:
        wanted = np.ravel(self.i)
        return np.isin(np.arange(len(times)), np.where(wanted < 0, wanted + len(times), wanted))


class during(_OfFrames):
    """Select the visual tokens of the frames that were taken in a stretch of time.

    Args:
        start: In seconds of the video.
        end: A frame at that time itself is left out, so that adjoining stretches share none.
    """

    start: Any
    end: Any

    def __post_init__(self) -> None:
        self._check(
            lambda start, end: all(isinstance(time, numbers.Real) for time in (start, end)) and start < end,
            "give a start and a later end, in seconds",
        )

    def _frames(self, times: np.ndarray) -> Bool[np.ndarray, " frame"]:
        if np.isnan(times).any():
            raise ValueError(f"{self} needs the frames' times, which a processor's output lacks. Use vs.Samples.")
        return (times >= self.start - _ROUNDING) & (times < self.end - _ROUNDING)


class RelativeFrames(Selector):
    """Keys that depend on the frame of their query."""

    name: str

    def pick(self, layout: Layout) -> Picked:
        if layout.query_frame is None:
            raise ValueError(f"{self} goes by each query's frame, so it is for keys= at an llm's pattern or scores.")
        comparison = {"same_frame": np.equal, "earlier_frames": np.less, "other_frames": np.not_equal}[self.name]
        return visual.pick(layout) & (layout.frame >= 0) & comparison(layout.frame, layout.query_frame)

    def __repr__(self) -> str:
        return f"tokens.{self.name}"


def splits_a_token(selector: Selector, layout: Layout) -> bool:
    """Say whether the selector would pick otherwise if each token had only its first frame, or only its last."""
    if not layout.times or np.array_equal(layout.frame, layout.last_frame):
        return False
    if not any(isinstance(part, _OfFrames) for part in walk(selector)):
        return False
    as_first = replace(layout, last_frame=layout.frame)
    query_frame = layout.query_frame
    if query_frame is not None:
        query_frame = int(layout.last_frame[layout.frame == query_frame].max())
    as_last = replace(layout, frame=layout.last_frame, query_frame=query_frame)
    return not np.array_equal(selector.pick(as_first), selector.pick(as_last))
