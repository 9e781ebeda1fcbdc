"""Read a manifest or a folder of images into columns."""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

IMAGE_COLUMNS = ["image", "images", "image_path", "image_file", "file_name", "filename", "file_path", "filepath",
                 "path", "file"]  # fmt: skip
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"}
SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}


def column_key(name: str) -> str:
    """A header's name, however it was typed."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_columns(path: Path) -> dict[str, list[Any]]:
    if path.is_dir():
        return _folder(path)
    if not path.exists():
        raise FileNotFoundError(f"The manifest {path} does not exist.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None

    columns = _json(text, path) if path.suffix.lower() in (".json", ".jsonl", ".ndjson") else _delimited(text, path)
    if not any(columns.values()):
        raise ValueError(f"{path} has no rows of data.")
    if source := _image_column(list(columns)):
        images = [_locate(cell, path.parent) for cell in columns.pop(source)]
        return {"image": images} | columns
    if "prompt" not in columns:
        raise ValueError(f"{path} has no image column. Its columns are {list(columns)}; name one of them 'image'.")
    return columns


def _image_column(names: list[str]) -> str | None:
    return next((name for name in IMAGE_COLUMNS if name in names), None)


def _locate(cell: Any, root: Path) -> Any:
    if isinstance(cell, list):
        return [_locate(item, root) for item in cell]
    return str(root / str(cell).strip().replace("\\", "/")) if cell else None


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
    rows = [dict(zip(_names(list(record), path), record.values(), strict=True)) for record in records if record]
    names = dict.fromkeys(name for row in rows for name in row)
    return _typed_columns({name: [row.get(name) for row in rows] for name in names})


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


def _names(header: list[str], path: Path) -> list[str]:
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
