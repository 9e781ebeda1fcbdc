"""Tables in text files, whose cells have no types: CSV as spreadsheets save it, JSON and JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from vlmscope.data.columns import column_key, from_records, image_column, standard_names


def json_columns(text: str, path: Path) -> dict[str, list[Any]]:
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
    return _typed_columns(from_records(records, path))


def delimited_columns(text: str, path: Path) -> dict[str, list[Any]]:
    """The header is the row that names the image or prompt column, which also settles the separator."""
    candidates = []
    for separator in ",;\t|":
        for line, start in enumerate(text.split("\n", 50)[:50]):
            names = [
                column_key(cell) for cell in next(csv.reader([start], delimiter=separator, skipinitialspace=True), [])
            ]
            if image_column(names) or "prompt" in names:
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
    header = standard_names(rows[0][1], path)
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


def _typed_columns(columns: dict[str, list[Any]], separator: str = ",") -> dict[str, list[Any]]:
    text = {"prompt", "response", image_column(list(columns))}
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
