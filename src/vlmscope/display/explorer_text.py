"""The text beside the explorer's picture: the prompt's tokens, and those that each sweep point has generated."""

from __future__ import annotations

from typing import Any, TypedDict

import numpy as np
import pandas as pd
import xarray as xr


class Token(TypedDict):
    position: int
    kind: str
    """As in the token table, or "picture" for a run of its tokens, or "gap" for generated ones that were not read."""
    text: str


class Reply(TypedDict):
    tokens: list[Token]
    whole: str | None
    """All that was generated, if that is known."""


class Text(TypedDict):
    given: list[Token]
    """The tokens of the input, among them those of a `response`."""
    reply_start: int
    """The position of the reply's first token. The page counts tokens from there, so that samples can share one."""
    along: list[str]
    """The dimensions along which the generated text differs."""
    replies: list[Reply]
    """One for each combination of their labels, the last varying fastest."""


def text_of(table: pd.DataFrame, read: xr.DataArray, dimensions: list[Any], generated: xr.DataArray | None) -> Text:
    """`dimensions` are those that the page has a control for, and `generated` is the run's `text` for this sample."""
    if generated is not None and not set(generated.dims) <= set(dimensions):
        generated = None
    parts = xr.Dataset()
    if "token_text" in read.coords and read["position"].max() >= len(table):
        parts = parts.assign(position=read["position"].variable, text=read["token_text"].variable)
    if generated is not None:
        parts = parts.assign(whole=generated.variable)

    along = [dimension for dimension in dimensions if dimension in parts.dims]
    points = np.ndindex(*(parts.sizes[dimension] for dimension in along))
    replies = [_reply(parts.isel(dict(zip(along, point, strict=True))), len(table)) for point in points]
    is_llm = table["token_id"].max() >= 0
    reply_start = int((table["kind"] != "response").sum()) if is_llm else 0
    return {"given": _given(table), "reply_start": reply_start, "along": list(map(str, along)), "replies": replies}


def _given(table: pd.DataFrame) -> list[Token]:
    """Return the tokens that are not drawn on the picture. Each run of the others becomes one mark."""
    # The line breaks between a picture's tiles count as the picture.
    is_blank = (table["kind"] == "text") & table["token_text"].str.isspace()
    kinds = table["kind"].mask(is_blank).bfill().fillna("text")
    is_text = kinds.isin(["text", "response", "cls", "register"])
    opens_picture = ~is_text & is_text.shift(fill_value=True) & (table["token_id"] >= 0)

    table = table[is_text | opens_picture]
    texts = table["token_text"].where(table["token_id"] >= 0, "[" + table["kind"] + "]").where(is_text, "[picture]")
    entries = table[["position"]].assign(kind=table["kind"].where(is_text, "picture"), text=texts)
    return entries.to_dict("records")


def _reply(point: xr.Dataset, first: int) -> Reply:
    """Return one sweep point's generated tokens, which begin at the position `first`."""
    tokens: list[Token] = []
    if "position" in point:
        positions, texts = (np.ravel(part) for part in xr.broadcast(point["position"], point["text"]))
        read = pd.DataFrame({"position": positions, "text": texts})[positions >= first].drop_duplicates()
        # A position has several texts under a sweep that the page has no control for, and then none is this map's.
        read = read.drop_duplicates("position", keep=False).sort_values("position")
        expected = first
        for position, text in zip(read["position"].tolist(), read["text"].tolist(), strict=True):
            if position > expected:
                tokens.append({"position": expected, "kind": "gap", "text": " … "})
            tokens.append({"position": position, "kind": "generated", "text": text})
            expected = position + 1
        # The final token is never fed back to the model, so no read of activations has it.
        tokens.append({"position": expected, "kind": "gap", "text": " … "})
    return {"tokens": tokens, "whole": str(point["whole"].item()) if "whole" in point else None}
