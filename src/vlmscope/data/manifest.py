"""Read a manifest, a folder of images or a table in memory into columns."""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from vlmscope.data import tables
from vlmscope.data.chats import COLUMNS, chat_columns, is_chat
from vlmscope.data.locating import embedded_map, locate

IMAGE_COLUMNS = ["image", "images", "image_path", "image_file", "file_name", "filename", "file_path", "filepath",
                 "path", "file"]  # fmt: skip
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic", ".heif", ".jfif"}
SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}


def column_key(name: str) -> str:
    """A header's name, however it was typed."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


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

    images = columns.pop(_image_column(list(columns)) or "", None)
    chats = next((key for key in COLUMNS if any(map(is_chat, columns.get(key, ())))), None)
    if chats and "prompt" not in columns:
        columns = chat_columns(columns.pop(chats), images or [None] * len(filled)) | columns
        images = columns.pop("image")
    if images is None and "prompt" not in columns:
        raise ValueError(f"{name} has no image column. Its columns are {list(columns)}; name one of them 'image'.")
    columns = {key: list(map(embedded_map, cells)) for key, cells in columns.items()}
    return ({"image": [locate(cell, root) for cell in images]} if images else {}) | columns, root


def _file(path: Path) -> dict[str, list[Any]]:
    if not path.exists():
        raise FileNotFoundError(f"The manifest {path} does not exist.")
    if path.suffix.lower() in (".parquet", ".pq"):
        return _named(tables.parquet_columns(path).items(), path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    return _json(text, path) if path.suffix.lower() in (".json", ".jsonl", ".ndjson") else _delimited(text, path)


def _in_memory(source: Any) -> dict[str, list[Any]]:
    if isinstance(source, pd.DataFrame):
        return _named(tables.frame_columns(source), "The table")
    if hasattr(source, "with_format") and hasattr(source, "__len__") and not isinstance(source, dict):
        return _named(tables.dataset_columns(source).items(), "The dataset")
    if is_chat(source) and not source[0].keys() & {"role", "from"}:
        return _records(source, "The list")
    if isinstance(source, list | tuple):
        return {COLUMNS[0]: [source] if is_chat(source) else list(source)}
    hint = (
        f" Pick one of its splits, {list(source)}."
        if hasattr(source, "with_format") and isinstance(source, dict)
        else ""
    )
    raise TypeError(f"Samples.read takes a path, a DataFrame, a Dataset or chats, not {type(source).__name__}.{hint}")


def _named(columns: Any, source: Any) -> dict[str, list[Any]]:
    names, cells = zip(*columns, strict=True) if len(columns) else ((), ())
    return dict(zip(_names(list(names), source), cells, strict=True))


def _image_column(names: list[str]) -> str | None:
    return next((name for name in IMAGE_COLUMNS if name in names), None)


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


def _json(text: str, path: Path) -> dict[str, list[Any]]:
    lines = [text] if path.suffix.lower() == ".json" else text.split("\n")
    parsed = []
    for number, line in enumerate(lines):
        try:
            parsed += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number + error.lineno}, is not valid JSON: {error.msg}.") from None
    records = parsed[0] if len(parsed) == 1 and isinstance(parsed[0], list) else parsed
    if not all(isinstance(record, dict) for record in records):
        raise ValueError(f"{path} must hold a list of objects, one for each sample.")
    return _typed_columns(_records(records, path))


def _records(records: Any, source: Any) -> dict[str, list[Any]]:
    rows = [_named(record.items(), source) for record in records if record]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _delimited(text: str, path: Path) -> dict[str, list[Any]]:
    """The header is the row that names the image or prompt column, which also settles the separator."""
    candidates = []
    for separator in ",;\t|":
        for line, start in enumerate(text.split("\n", 50)[:50]):
            names = [
                column_key(cell) for cell in next(csv.reader([start], delimiter=separator, skipinitialspace=True), [])
            ]
            if _image_column(names) or "prompt" in names:
                candidates.append((sum(map(bool, names)) == 1, line, separator))
    if not candidates:
        first = text.strip().partition("\n")[0][:200]
        raise ValueError(f"{path} has no header that names an 'image' column. It begins: {first!r}")
    _, skipped, separator = min(candidates, key=lambda candidate: candidate[:2])

    reader = csv.reader(io.StringIO(text.split("\n", skipped)[-1]), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{path}, line {skipped + reader.line_num}: {error}. Is a quote left open?") from None
    header = _names(rows[0][1], path)
    body = []
    for line, row in rows[1:]:
        if any(row[len(header) :]):
            raise ValueError(
                f"{path}, line {line}, has {len(row)} cells under a header of {len(header)}. "
                f"Put quotes around text that contains {separator!r}."
            )
        if any(
            "\n" in cell and name not in ("prompt", "response") and separator in cell
            for cell, name in zip(row, header, strict=False)
        ):
            raise ValueError(f"{path} has a cell that runs over several rows, up to line {line}. Is a quote left open?")
        if any(row) and list(map(column_key, row)) != header:
            body.append(row + [""] * (len(header) - len(row)))
    return _typed_columns({name: [row[i] or None for row in body] for i, name in enumerate(header) if name}, separator)


def _names(header: list[str], path: Any) -> list[str]:
    names = list(map(column_key, header))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has more than one column named {repeated[0]!r}.")
    return names


def _typed_columns(columns: dict[str, list[Any]], separator: str = ",") -> dict[str, list[Any]]:
    text = {"prompt", "response", _image_column(list(columns))}
    return {name: cells if name in text else _typed(cells, separator) for name, cells in columns.items()}


def _typed(cells: list[Any], separator: str) -> list[Any]:
    """Numbers, if every filled cell is plainly one. `01`, `No` and `None` stay the text that they are."""
    if not all(isinstance(cell, str | None) for cell in cells):
        return cells
    # A spreadsheet separates with semicolons exactly where the comma is the decimal mark.
    plain = [cell.replace(",", ".") if cell and separator == ";" else cell for cell in cells]
    for pattern, convert in [(r"[+-]?(0|[1-9]\d*)", int), (r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?", float)]:
        if all(cell is None or re.fullmatch(pattern, cell) for cell in plain):
            return [cell and convert(cell) for cell in plain]
    return cells
