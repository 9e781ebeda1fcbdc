"""Read a file, a folder of images or a table in memory into columns."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from bs4 import UnicodeDammit

from vlmscope.data import tables
from vlmscope.data.chats import COLUMNS, is_chat
from vlmscope.data.columns import Columns, from_records, named
from vlmscope.data.delimited import delimited_columns
from vlmscope.data.documents import json_columns
from vlmscope.data.folders import folder_columns
from vlmscope.data.sheets import WORKBOOK_SUFFIXES, workbook_columns


def read_table(source: Any, wanted: Collection[str] = ()) -> tuple[Columns, Path | None]:
    """The columns under their standard names, and the source's folder if it has one.

    `wanted` is the columns that the user has named, which helps to find a header.
    """
    if isinstance(source, str | Path):
        path = Path(source).expanduser().absolute()
        read_file = partial(_file, wanted=wanted)
        columns, folder = (folder_columns(path, read_file), path) if path.is_dir() else (read_file(path), path.parent)
    else:
        columns, folder = _in_memory(source), None
    filled = [row for row in zip(*columns.values(), strict=True) if any(cell is not None for cell in row)]
    if not filled:
        raise ValueError(f"{source if folder else 'The table'} has no rows of data.")
    return {name: list(cells) for name, cells in zip(columns, zip(*filled, strict=True), strict=True)}, folder


def _file(path: Path, wanted: Collection[str]) -> Columns:
    if not path.exists():
        raise FileNotFoundError(f"The manifest {path} does not exist.")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return named(tables.parquet_columns(path).items(), path)
    if suffix in WORKBOOK_SUFFIXES:
        return workbook_columns(path, wanted)
    reader = json_columns if suffix in (".json", ".jsonl", ".ndjson") else delimited_columns
    return reader(_text(path), path, wanted)


def _text(path: Path) -> str:
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    # Western text has its accented letters among plain ones. Whole words of them are another script, misread.
    is_misread = not str(decoded.original_encoding).startswith("utf") and re.search(r"[^\0-\x7f]{4}", text)
    if is_misread or decoded.contains_replacement_characters or "\0" in text:
        raise ValueError(f'{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as "CSV UTF-8".')
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _in_memory(source: Any) -> Columns:
    if isinstance(source, pd.DataFrame):
        return named(tables.frame_columns(source), "The table")
    if hasattr(source, "with_format") and isinstance(source, dict):
        raise TypeError(f"This is a whole dataset. Pick one of its splits, {list(source)}.")
    if hasattr(source, "with_format") and hasattr(source, "__len__"):
        return named(tables.dataset_columns(source).items(), "The dataset")
    if is_chat(source) and not source[0].keys() & {"role", "from"}:
        return from_records(source, "The list")
    if isinstance(source, list | tuple):
        return {COLUMNS[0]: [source] if is_chat(source) else list(source)}
    raise TypeError(f"Samples.read takes a path, a DataFrame, a Dataset or chats, not {type(source).__name__}.")
