"""Counterfactuals of a clip that show its frames in another order, at the same times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd

from vlmscope.data.samples import Samples


def reversed(data: Samples) -> Samples:
    """Play every clip backwards.

    Args:
        data: The samples. Their tracks follow the frames, and their labels stay as they are.

    Returns:
        A copy whose clips have the same times, so that their tokens line up.
    """
    return with_changed_clips(data, "reversed", [None] * len(data))


def shuffled(data: Samples, seed: int = 0) -> Samples:
    """Show each clip's frames in a random order, which is never their own.

    Args:
        data: The samples. Each row gets an order of its own, except that rows with one `twin` get the same.
        seed: For the orders.

    Returns:
        A copy whose clips have the same times, so that their tokens line up.
    """
    twins = pd.factorize(data["twin"])[0].tolist() if "twin" in data else [-1] * len(data)
    seeds = [(int(seed), twin if twin >= 0 else len(data) + row) for row, twin in enumerate(twins)]
    return with_changed_clips(data, "shuffled", seeds)


def frozen(data: Samples, frame: int | None = None) -> Samples:
    """Show one frame of each clip throughout.

    Args:
        data: The samples.
        frame: Its number among the sampled frames, from 0, or from -1 back. By default the middle one.

    Returns:
        A copy whose clips have the same times, so that their tokens line up.
    """
    if frame is not None and not hasattr(frame, "__index__"):
        raise TypeError(f"A clip is frozen on one frame, given by its number, and not on {frame!r}.")
    return with_changed_clips(data, "frozen", [None if frame is None else int(frame)] * len(data))


def with_changed_clips(data: Samples, kind: str, arguments: Sequence[Any]) -> Samples:
    if not data.has_clips:
        raise ValueError(f"Only a video's frames can be {kind}, and these samples have no video.")
    clips = map(data.clip, range(len(data)))
    changed = [clip and clip._changed(kind, argument) for clip, argument in zip(clips, arguments, strict=True)]
    return data.assign(video=changed)
