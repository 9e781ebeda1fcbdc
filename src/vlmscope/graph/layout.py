"""The token table of one sample in one part of the model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float, Int, Shaped

from vlmscope.data import Samples
from vlmscope.graph.token_text import token_texts

PER_TOKEN = ("kind", "image", "tile", "window", "box", "frame", "last_frame", "row", "column")


@dataclass(frozen=True)
class Layout:
    """One entry per real token, in the model's order. Padding has no entry, so nothing can select it."""

    kind: Shaped[np.ndarray, " token"]
    """visual, cls, register, newline, filler, marker, text, response, generated or pooled."""
    image: Int[np.ndarray, " token"]
    """Which of the sample's pictures it belongs to, or -1. A clip's frames are pictures too."""
    tile: Int[np.ndarray, " token"]
    """Which tile of that image, or -1."""
    window: Int[np.ndarray, " token"]
    """In the vision tower, which of the image's attention matrices it is in."""
    box: Float[np.ndarray, "token 4"]
    """x0, y0, x1, y1 as fractions of the original picture, or NaN."""
    frame: Int[np.ndarray, " token"]
    last_frame: Int[np.ndarray, " token"]
    """The first and the last of the clip's frames that it covers, or -1. In most models they are the same."""
    row: Int[np.ndarray, " token"]
    column: Int[np.ndarray, " token"]
    """Where it sits in the batch's activation: `hidden[row, column]`."""
    sizes: tuple[tuple[int, int], ...] = ()
    """Each image's width and height."""
    times: tuple[float, ...] = ()
    """Each frame's, in seconds, or NaN if the user ran the processor."""
    unplaced: str | None = None
    """Why visual tokens have no box, if they have none."""
    ids: Int[np.ndarray, " token"] | None = None
    """The token ids, as far as they are known. Only the LLM has them."""
    tokenizer: Any = None
    source: tuple[Samples, int] | None = None
    """The data and the row that this sample is."""
    number: int = 0
    """Its row of the data, or of a processor's output."""
    preamble: str = ""
    """The text that the chat template puts before a question, such as a default system prompt."""
    following: tuple[int, ...] = ()
    """The ids of the generated tokens that come after the table's end, if they are known."""
    query_frame: int | None = None
    """While keys are picked for the queries of one frame, that frame."""

    def __len__(self) -> int:
        return len(self.kind)

    def extended(self, steps: int) -> Layout:
        """Return the table with `steps` more generated tokens. They take their ids from `following`, while it lasts."""
        tail = {
            "kind": np.full(steps, "generated"),
            "image": np.full(steps, -1),
            "tile": np.full(steps, -1),
            "window": np.full(steps, -1),
            "box": np.full((steps, 4), np.nan),
            "frame": np.full(steps, -1),
            "last_frame": np.full(steps, -1),
            "row": np.full(steps, self.row[-1]),
            "column": self.column[-1] + 1 + np.arange(steps),
        }
        joined: dict[str, Any] = {name: np.concatenate([getattr(self, name), tail[name]]) for name in PER_TOKEN}
        if self.following and self.ids is not None:
            joined["ids"] = np.concatenate([self.ids, np.array(self.following[:steps], int)])
        return replace(self, following=self.following[steps:], **joined)

    def of_picture(self, number: int) -> Bool[np.ndarray, " token"]:
        """Return the tokens that cover one of the sample's pictures, alone or together with a neighbouring frame."""
        return (self.image >= 0) & (self.image <= number) & (number <= self.image + self.last_frame - self.frame)

    def table(self) -> pd.DataFrame:
        """Return the token table, with boxes in pixels."""
        # The extra last row is where image -1 points.
        scale = np.array([(*size, *size) for size in [*self.sizes, (np.nan, np.nan)]])[self.image]
        boxes = dict(zip(["x0", "y0", "x1", "y1"], (self.box * scale).T, strict=True))
        ids = np.full(len(self), -1) if self.ids is None else self.ids
        places = {"position": np.arange(len(self)), "kind": self.kind, "image": self.image, "tile": self.tile}
        seconds = np.array([*self.times, np.nan])
        moments = {"frame": self.frame, "t0": seconds[self.frame], "t1": seconds[self.last_frame]}
        texts = {"token_id": ids, "token_text": token_texts(ids, self.tokenizer, places["position"])}
        return pd.DataFrame(places | boxes | moments | texts)


def along_tokens(read: xr.DataArray) -> xr.DataArray | None:
    """Return the position of each value's token or key, if a read has one value for each."""
    for name, dim in [("position", "token"), ("key_position", "feature")]:
        if name in read.coords and dim in read[name].dims and set(read.dims) <= {"sample", "tile", dim}:
            return read[name]
    return None
