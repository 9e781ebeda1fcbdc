"""The results that a user gives the explorer. One of another model or picture would be drawn just as well."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from vlmscope import tokens
from vlmscope.data import Samples
from vlmscope.display.maps import axes_of, refuse_too_many, swept_positions
from vlmscope.graph import Graph, Read
from vlmscope.model import Model
from vlmscope.ops.direction import is_same_model

MOST_SAMPLES = 100


def refuse_many_samples(count: int) -> None:
    if count > MOST_SAMPLES:
        raise ValueError(f"This is too large to explore: it has {count} samples, and a page holds {MOST_SAMPLES}.")


def per_token(values: Any) -> dict[str, xr.DataArray]:
    if isinstance(values, xr.DataArray):
        return {str(values.name or "value"): _with_token_dimension(values)}
    if not isinstance(values, Mapping) or not all(isinstance(read, xr.DataArray) for read in values.values()):
        raise TypeError("values is 'attention', 'attribution', or what model.run returned, or one of its arrays.")
    reads = {name: _with_token_dimension(read) for name, read in values.items()}
    drawable = {name: read for name, read in reads.items() if {"token", "key_position"} & {*read.dims, *read.coords}}
    if not drawable:
        raise ValueError(f"The explorer needs a value for each token, and none of {list(values)} has that.")
    return drawable


def _with_token_dimension(read: xr.DataArray) -> xr.DataArray:
    """An outcome under a sweep of edits at `tokens.at(i)` is a value for each of those tokens, at the edit's site."""
    if "token" in read.dims or "key_position" in read.coords or (positions := swept_positions(read)) is None:
        return read
    (dim,) = positions.dims
    read = read.drop_vars([dim, "position", "token_id", "token_text"], errors="ignore")
    read = read.drop_vars([name for name in ("site", "read_site") if name in read.coords and name not in read.dims])
    return read.assign_coords(position=positions).rename({dim: "token"})


def by_row(model: Model, data: Samples, read: xr.DataArray) -> dict[int, xr.DataArray]:
    """Return each sample's part of a read, which is refused unless it is of this model and these pictures."""
    if "sample" not in read.coords:
        raise ValueError(
            f"{read.name!r} has no sample coordinate, so its pictures are unknown. Do not reduce over that."
        )
    refuse_many_samples(read["sample"].size)
    refuse_too_many(read.size, " x ".join(f"{size} {dim}" for dim, size in read.sizes.items()))
    rows = {
        int(sample["sample"]): sample for sample in (read.transpose("sample", ...) if "sample" in read.dims else [read])
    }
    for row, of_sample in rows.items():
        axes_of(of_sample)
        _require_same_sample(of_sample, data, row)
    ours = model.run(Graph(first=Read("vision.embed", tokens.at(0))), data[min(rows)], progress=False)["first"].attrs
    origins = ((attrs.get("model"), attrs.get("fingerprint")) for attrs in (ours, read.attrs))
    if not is_same_model(*origins) or read.attrs.get("processor", ours["processor"]) != ours["processor"]:
        raise ValueError(
            f"{read.name!r} came from another model or other processor settings, so its tokens may differ."
        )
    return rows


def _require_same_sample(read: xr.DataArray, data: Samples, row: int) -> None:
    advice = "Pass the whole table that you ran, even if you show only some of its samples."
    if row >= len(data):
        raise ValueError(f"{read.name!r} has a sample {row}, and this data has no such row. {advice}")
    if not {"picture_id", "image"} & set(read.coords):
        raise ValueError(
            f"{read.name!r} no longer says which pictures it is of, as after subtracting one for other pictures. "
            "To keep the first one's coordinates, write a - b.values."
        )
    known = data[row].coordinates() | {"picture_id": data[row].picture_ids()}
    for name in ["picture_id" if "picture_id" in read.coords else "image", *{"prompt", "response"} & set(read.coords)]:
        if name not in known or str(read[name].item()) != str(known[name][0]):
            what = name if name in ("prompt", "response") else "picture"
            raise ValueError(f"Sample {row} of {read.name!r} has another {what} than row {row} of this data. {advice}")


def require_same_tokens(read: xr.DataArray, table: pd.DataFrame) -> None:
    """Check a read whose site is known only from the user's `sites=`."""
    has_ids = "token_id" in read.coords
    is_llm = table["token_id"].max() >= 0
    if has_ids > is_llm or (not has_ids and axes_of(read).cells.max() >= len(table)):
        raise ValueError(f"The tokens of {read.name!r} are not those at these sites=. Name a site that it was read at.")
