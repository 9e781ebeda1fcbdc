"""Read a manifest, a folder of images or a table in memory into columns."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pandas as pd

from vlmscope.data import tables
from vlmscope.data.chats import COLUMNS, chat_columns, is_chat, take_chats
from vlmscope.data.columns import from_records, image_column, named
from vlmscope.data.locating import embedded_map, locate
from vlmscope.data.texts import delimited_columns, json_columns

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic", ".heif", ".jfif"}
SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}


def read_columns(source: Any) -> tuple[dict[str, list[Any]], Path]:
    """The columns under their standard names, and the folder that paths in them are relative to."""
    if isinstance(source, str | Path):
        name: Any
        name = path = Path(source).expanduser().absolute()
        if path.is_dir():
            return _folder(path), path
        columns, root = _file(path), path.parent
    else:
        name, columns, root = "The table", _in_memory(source), Path.cwd()
    filled = [row for row in zip(*columns.values(), strict=True) if any(cell is not None for cell in row)]
    if not filled:
        raise ValueError(f"{name} has no rows of data.")
    columns = {key: list(cells) for key, cells in zip(columns, zip(*filled, strict=True), strict=True)}

    images = columns.pop(image_column(list(columns)) or "", None)
    if chats := take_chats(columns):
        columns = chat_columns(chats, images or [None] * len(filled)) | columns
        images = columns.pop("image")
    if images is None and "prompt" not in columns:
        raise ValueError(f"{name} has no image column. Its columns are {list(columns)}; name one of them 'image'.")
    columns = {key: list(map(embedded_map, cells)) for key, cells in columns.items()}
    return ({"image": [locate(cell, root) for cell in images]} if images else {}) | columns, root


def _file(path: Path) -> dict[str, list[Any]]:
    if not path.exists():
        raise FileNotFoundError(f"The manifest {path} does not exist.")
    if path.suffix.lower() in (".parquet", ".pq"):
        return named(tables.parquet_columns(path).items(), path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    return (
        json_columns(text, path)
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        else delimited_columns(text, path)
    )


def _in_memory(source: Any) -> dict[str, list[Any]]:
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


def _folder(root: Path) -> dict[str, list[Any]]:
    """`label/picture.jpg` or `split/label/picture.jpg`; images directly in the folder have no label."""
    found = [file.relative_to(root) for file in sorted(root.rglob("*")) if file.suffix.lower() in IMAGE_SUFFIXES]
    files = [file for file in found if not any(part.startswith((".", "__MACOSX")) for part in file.parts)]
    if not files:
        raise ValueError(f"{root} holds no images.")
    if odd := [file for file in files if len(file.parts) != len(files[0].parts)]:
        raise ValueError(f"{files[0]} and {odd[0]} lie at different depths in {root}, so their labels are unclear.")
    names = ["split"] * all(file.parts[0].lower() in SPLIT_FOLDERS for file in files) + ["label"]
    columns = {
        name: [file.parts[depth] for file in files] for depth, name in enumerate(names[: len(files[0].parts) - 1])
    }
    return {"image": [str(root / file) for file in files]} | columns
