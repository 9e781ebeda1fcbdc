"""Tables that keep their own types: Parquet files, DataFrames and Hugging Face datasets."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

Columns = dict[str, list[Any]]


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
    return [(str(name), column.astype(object).where(column.notna(), None).tolist()) for name, column in frame.items()]


def dataset_columns(dataset: Any) -> Columns:
    """From its Arrow table, since decoding an image would fetch one that is a URL."""
    return _decoded(dataset.with_format("arrow")[:].to_pydict(), dataset.features.to_dict())


def _decoded(columns: Columns, features: dict[str, Any]) -> Columns:
    """Class numbers become their names, and the one column of images gets the usual name."""
    kinds = {name: own.get("_type") for name, own in features.items() if isinstance(own, dict) and name in columns}
    for name in [name for name, kind in kinds.items() if kind == "ClassLabel"]:
        columns[name] = [None if n is None or n < 0 else features[name]["names"][n] for n in columns[name]]
    pictured = [name for name, kind in kinds.items() if kind == "Image"]
    return {
        "image" if pictured == [name] and "image" not in columns else name: cells for name, cells in columns.items()
    }
