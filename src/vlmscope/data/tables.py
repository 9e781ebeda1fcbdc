"""Tables that keep their own types: Parquet files, DataFrames and Hugging Face datasets."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from vlmscope.data.columns import IMAGE_COLUMNS, Columns, first_of


def parquet_columns(path: Path) -> Columns:
    try:
        table = parquet.read_table(path)
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from None
    notes = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    columns = {name: cells for name, cells in table.to_pydict().items() if not name.startswith("__index_level")}
    return _decoded(columns, notes.get("info", {}).get("features", {}))


def frame_columns(frame: pd.DataFrame) -> list[tuple[str, list[Any]]]:
    frame = frame.reset_index() if any(frame.index.names) else frame
    filled = ((str(name), column.astype(object).where(column.notna(), None)) for name, column in frame.items())
    return [(name, list(map(_with_lists, column))) for name, column in filled]


def _with_lists(cell: Any) -> Any:
    """pandas reads a Parquet file's lists as arrays of objects."""
    if isinstance(cell, dict):
        return {key: _with_lists(part) for key, part in cell.items()}
    return list(map(_with_lists, cell)) if isinstance(cell, np.ndarray) and cell.dtype.kind in "OU" else cell


def dataset_columns(dataset: Any) -> Columns:
    """Read a dataset's Arrow table, since decoding an image would fetch one that is a URL."""
    if dataset.format["type"] == "custom":
        raise ValueError("The dataset has a transform, which is not applied here. Apply it with .map first.")
    return _decoded(dataset.with_format("arrow")[:].to_pydict(), dataset.features.to_dict())


def _decoded(columns: Columns, features: dict[str, Any]) -> Columns:
    """Class numbers become their names. If no column is named for the pictures, a lone one of images is taken."""
    kinds = {
        name: feature.get("_type")
        for name, feature in features.items()
        if isinstance(feature, dict) and name in columns
    }
    for name in [name for name, kind in kinds.items() if kind == "ClassLabel"]:
        columns[name] = [None if n is None or n < 0 else features[name]["names"][n] for n in columns[name]]
    pictured = [name for name, kind in kinds.items() if kind == "Image"]
    if len(pictured) == 1 and not first_of(IMAGE_COLUMNS, columns):
        columns["image"] = columns.pop(pictured[0])
    return columns
