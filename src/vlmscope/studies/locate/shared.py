"""What the localising studies have in common."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import ExifTags, Image

from vlmscope import tokens
from vlmscope.data import Samples
from vlmscope.data.chats import IMAGE
from vlmscope.data.images import image_size, orientation
from vlmscope.fit.stats import Bootstrap, Estimate
from vlmscope.graph import Read
from vlmscope.model import Model

QUESTION = tokens.text & tokens.after(tokens.visual) & ~tokens.last
"""The prompt between the image and its last token."""


def require_question(data: Samples) -> None:
    for row in range(len(data)):
        if not data.text("prompt", row).rpartition(IMAGE)[2].strip():
            raise ValueError(f"In sample {row} no question follows the image. Name the groups of tokens yourself.")


def blanked(data: Samples) -> Samples:
    """With a grey picture in place of each, of the same size and EXIF rotation, so that masks still fit."""

    @cache
    def grey(size: tuple[int, int], tag: int) -> Image.Image:
        image = Image.new("RGB", size[::-1] if tag > 4 else size, "grey")
        image.getexif()[ExifTags.Base.Orientation] = tag
        return image

    rows = map(data.pictures, range(len(data)))
    return data.assign(image=[[grey(image_size(picture), orientation(picture)) for picture in own] for own in rows])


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
