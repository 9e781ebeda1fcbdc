"""Read a file, a folder of images or a table in memory into columns."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import chardet
import pandas as pd

from vlmscope.data import tables
from vlmscope.data.chats import COLUMNS, is_chat
from vlmscope.data.columns import Columns, from_records, named
from vlmscope.data.conversions import refuse_annotations, refuse_settings
from vlmscope.data.delimited import delimited_columns
from vlmscope.data.documents import json_columns
from vlmscope.data.folders import folder_columns
from vlmscope.data.sheets import WORKBOOK_SUFFIXES, workbook_columns

_ENCODINGS = [
    "utf-8", "utf-8-sig", "utf-16", "cp874", "cp932", "cp949", "gb18030", "big5hkscs",
    *(f"cp{number}" for number in range(1250, 1259)),
]  # fmt: skip
"""Those in which Excel saves text, in one country or another."""
_FEW_LETTERS = 3


def read_table(
    source: Any, wanted: Collection[str] = (), names: list[str] | None = None, encoding: str | None = None
) -> tuple[Columns, Path | None]:
    """Return the columns under their standard names, and the source's folder if it has one.

    `wanted` is the columns that the user has named, which helps to find a header. `names` is for a file that has no
    header, or for a folder's levels.
    """
    if not isinstance(source, str | Path):
        _refuse_names(names, "A table in memory")
        columns = _in_memory(source)
        folder = None
    elif (path := Path(source).expanduser().absolute()).is_dir():
        columns = folder_columns(path, partial(_file, wanted=wanted, names=None, encoding=encoding), names)
        folder = path
    else:
        columns = _file(path, wanted, names, encoding)
        folder = path.parent
    filled = [row for row in zip(*columns.values(), strict=True) if any(cell is not None for cell in row)]
    if not filled:
        raise ValueError(f"{source if folder else 'The table'} has no rows of data.")
    return {name: list(cells) for name, cells in zip(columns, zip(*filled, strict=True), strict=True)}, folder


def _file(path: Path, wanted: Collection[str], names: list[str] | None, encoding: str | None) -> Columns:
    if not path.exists():
        raise FileNotFoundError(f"The manifest {path} does not exist.")
    refuse_annotations([path])
    refuse_settings(path)
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return workbook_columns(path, wanted, names)
    if suffix not in (".parquet", ".pq", ".json", ".jsonl", ".ndjson"):
        return delimited_columns(_text(path, encoding), path, wanted, names)
    _refuse_names(names, path)
    if suffix in (".parquet", ".pq"):
        return named(tables.parquet_columns(path).items(), path)
    return json_columns(_text(path, encoding), path, wanted)


def _refuse_names(names: list[str] | None, source: Any) -> None:
    if names:
        raise ValueError(f"{source} has names for its columns. names= is for a file with no header, or for a folder.")


def _text(path: Path, encoding: str | None) -> str:
    content = path.read_bytes()
    encoding = encoding or _encoding_of(content, path)
    try:
        return content.decode(encoding or "no encoding").replace("\r\n", "\n").replace("\r", "\n")
    except (LookupError, UnicodeDecodeError) as error:
        raise ValueError(f'{path} cannot be read as text ({error}). Save it as "CSV UTF-8".') from None


def _encoding_of(content: bytes, path: Path) -> str | None:
    options: dict[str, Any] = {"max_bytes": len(content) + 1, "include_encodings": _ENCODINGS}
    best, *others = chardet.detect_all(content, ignore_threshold=True, **options)
    letters = bytes(set(content.translate(None, bytes(range(128)))))
    if len(letters) <= _FEW_LETTERS and best["encoding"] and not best["encoding"].lower().startswith("utf"):
        # So few letters cannot tell code pages apart: the byte of an Italian è is also a Russian word.
        close = [guess["encoding"] for guess in others if guess["confidence"] >= 0.4 * best["confidence"]]
        readings = {letters.decode(name, "replace"): name for name in [*close[::-1], best["encoding"]] if name}
        if len(readings) > 1:
            choices = ", or ".join(f"encoding={name!r} for {text}" for text, name in readings.items())
            raise ValueError(f'The code page of {path} is unclear. Save it as "CSV UTF-8", or pass {choices}.')
    return best["encoding"]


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
