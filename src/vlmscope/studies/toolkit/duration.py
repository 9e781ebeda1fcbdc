"""Estimate how long a study will take, from a few blocks timed on this machine."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.graph import Graph, Read
from vlmscope.model import Model

MOST_FOR_SPECTRA = 2**14
"""The tokens of the largest attention matrix that a study holds unasked, which takes 1 GB."""
_TIMED_BLOCKS = {"vision": 3, "llm": 15}
_TIMED_SIDE = 1024
_TIMED_RANK = 8


def duration(
    model: Model, data: Samples, encodings: float, passes: float, decoding_steps: int = 0, spectra: int = 0
) -> str:
    """Say how long it takes to encode so many pictures, run so many prompts and steps, and take so many spectra."""
    data = model.sample_frames(data)
    some = data[:: max(len(data) // 8, 1)]
    vision = model.token_table("vision.0", some)
    counts = vision.groupby("sample").size()
    seconds = encodings * _tower_seconds(model, "vision", some[0]) * counts.mean() / counts[0]

    tiles = vision.groupby(["sample", "image", "tile"]).size()
    if spectra:
        side = min(tiles.max(), _TIMED_SIDE)
        # Real scores have a low rank. Independent ones would crowd the eigenvalues, and take twenty times as long.
        queries, keys = torch.randn(2, side, _TIMED_RANK, generator=torch.Generator().manual_seed(0))
        matrix = (queries @ keys.T / _TIMED_RANK**0.5).softmax(-1)
        each = _seconds(lambda: ops.SpectralGap()(matrix)) * (min(tiles.max(), MOST_FOR_SPECTRA) / side) ** 2
        seconds += spectra * len(model.sites("vision.*")) * each
    if "llm.0" in model.sites():
        # Text of the same length costs the LLM the same, and needs no wait for the vision tower.
        length = len(model.token_table("llm.0", some)) // len(some)
        image = (
            None if model.processor.chat_template and length > 64 else some.pictures(0)[: 1 if some.clip(0) else None]
        )
        text = Samples(image=[image], prompt=[" a" * max(length - 10, 1) if image is None else some.text("prompt", 0)])
        # A decoding step is bound by reading the weights, and costs about as much as a few dozen tokens.
        seconds += (passes + decoding_steps * min(30 / length, 1)) * _tower_seconds(model, "llm", text)

    minutes = seconds / 60
    time_text = f"about {minutes / 60:.1f} hours" if minutes > 100 else f"about {max(round(minutes), 1)} min"
    advice = ""
    most = tiles.groupby(["sample", "image"]).size().max()
    if most > 1:
        advice = f" Each picture is cut into up to {most} tiles."
        if getattr(model.processor.image_processor, "do_image_splitting", False):
            advice += " With --processor do_image_splitting=false it would be one, and several times faster."
    return f"This will take {time_text}.{advice}"


def _tower_seconds(model: Model, tower: str, sample: Samples) -> float:
    blocks = model.sites(f"{tower}.*")
    timed = blocks[: _TIMED_BLOCKS[tower]]

    def until(site: str) -> float:
        graph = Graph(timed=Read(site, tokens.at(0)))
        return min(_seconds(lambda: model.run(graph, sample, planner=False, progress=False)) for _ in range(2))

    start = until(f"{tower}.embed")
    return start / 2 + float(np.maximum(until(timed[-1]) - start, 0)) * len(blocks) / len(timed)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
