"""What the localising studies have in common."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from vlmscope import tokens
from vlmscope.data import Samples
from vlmscope.fit.stats import Bootstrap, Estimate
from vlmscope.graph import Read
from vlmscope.model import Model

QUESTION = tokens.text & tokens.after(tokens.visual) & ~tokens.last
"""The prompt between the image and its last token."""


def blanked(data: Samples) -> Samples:
    """With a grey picture of the same size in place of each."""
    sizes = data.image_sizes()
    grey = {size: Image.new("RGB", size, "grey") for size in {size for own in sizes for size in own}}
    return data.assign(image=[[grey[size] for size in own] for own in sizes])


def spaced(sites: list[str], most: int) -> list[str]:
    return [sites[n] for n in np.unique(np.linspace(0, len(sites) - 1, most).round().astype(int))]


def outcome_of(model: Model, answer: Any) -> Read:
    if not isinstance(answer, Read) and "logits" not in model.sites():
        raise ValueError("An image encoder has no logits. Give answer=vs.Read(site, tokens, op), with one number.")
    return answer if isinstance(answer, Read) else Read("logits", tokens.last, answer)


def numbers(model: Model, graph: Any, data: Samples) -> Float[np.ndarray, "sample *sweeps"]:
    read = model.run(graph, data)["answer"]
    if read.ndim > 1 + len(graph.sweeps) and read[(0,) * (1 + len(graph.sweeps))].size > 1:
        raise ValueError("The answer must be one number for each sample, as ops.LogitDiff gives.")
    return read.values.astype(float).reshape(read.shape[: 1 + len(graph.sweeps)])


def share(part: Float[np.ndarray, " sample"], whole: Float[np.ndarray, " sample"], bootstrap: Bootstrap) -> Estimate:
    """Of each sample's own difference, whichever its sign. A ratio of sums, which small differences cannot upset."""
    return bootstrap.estimate(lambda weights: weights @ (part * np.sign(whole)) / (weights @ np.abs(whole)))


def require_difference(whole: Float[np.ndarray, " sample"], scale: Float[np.ndarray, " sample"]) -> None:
    if np.all(np.abs(whole) <= 1e-4 * np.maximum(np.abs(scale), 1)):
        raise ValueError(
            "The answer is the same for the pictures and their counterparts, so there is nothing to follow."
        )
