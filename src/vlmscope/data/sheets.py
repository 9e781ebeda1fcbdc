"""Rows of text with a header somewhere near the top, as in a CSV file or a workbook."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from vlmscope.data.cells import typed
from vlmscope.data.columns import (
    IMAGE_COLUMNS,
    IMAGE_ID_COLUMNS,
    QUESTION_COLUMNS,
    Columns,
    column_key,
    standard_names,
)
from vlmscope.data.picture_paths import is_picture

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
HEADER_WITHIN = 50
"""How many rows from the top the header may be."""
MOST_CELLS = 5_000_000
_USUAL = {*IMAGE_COLUMNS, *IMAGE_ID_COLUMNS, *QUESTION_COLUMNS, "label", "answer", "response", "split", "mask"}


def header_rank(row: list[str], wanted: Collection[str]) -> tuple[bool, bool, int]:
    """Rate how much a row looks like the header: by the usual and the `wanted` names, or else by its width."""
    names = {column_key(cell) for cell in row if cell.strip()}
    if any(map(is_picture, row)):
        return False, False, 0
    known = len(names & {*_USUAL, *wanted})
    return bool(known), len(names) > 1, known or len(names)


def best_header(ranks: list[tuple[bool, bool, int]]) -> int:
    """Return the first row of the highest rank. A title such as "Images" is no header if a wider row follows."""
    is_wide = any(wide for _, wide, _ in ranks)
    return max(range(len(ranks)), key=lambda number: (ranks[number][1] == is_wide, ranks[number]))


def under_header(header: list[str], rows: Iterable[list[str]], source: Any) -> Columns:
    """Empty rows, repeats of the header and columns with no name are left out."""
    if any(map(is_picture, header)):
        guessed = [_name_for(cell, number) for number, cell in enumerate(header, 1)]
        names = [
            name if guessed.index(name) == number else f"{name}_{number + 1}" for number, name in enumerate(guessed)
        ]
        raise ValueError(f"{source} has no header. Name its columns, as in names={names}.")
    names = standard_names(header, source)
    body = [row for row in rows if any(row) and [column_key(cell[:100]) for cell in row] != names]
    return {
        name: [row[number] or None if number < len(row) else None for row in body]
        for number, name in enumerate(names)
        if name
    }


def _name_for(cell: str, number: int) -> str:
    return "image" if is_picture(cell) else "question" if "?" in cell else f"column_{number}"


def workbook_columns(path: Path, wanted: Collection[str], names: list[str] | None) -> Columns:
    """Read the one sheet that has a table of samples."""
    _refuse_wide_declarations(path)
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: _cells_of(book.get_sheet_by_name(name), path) for name in book.sheet_names}
    except CalamineError as error:
        raise ValueError(f"{path} is not a workbook that can be read: {error}") from None

    tables = {}
    for name, cells in sheets.items():
        rows = [list(map(_as_text, row)) for row in cells]
        if rows:
            rows = [names, *rows] if names else rows
            ranks = [header_rank(row, wanted) for row in rows[: 1 if names else HEADER_WITHIN]]
            header = best_header(ranks)
            tables[name] = ranks[header][0], rows[header:]
    likely = [name for name, (has_known_names, _) in tables.items() if has_known_names] or list(tables)
    if len(likely) > 1:
        raise ValueError(
            f"{path} has tables on the sheets {likely}. Save one as a file of its own, or read "
            f"pandas.read_excel(path, sheet_name={likely[0]!r}, engine='calamine') with root= for its pictures."
        )
    if not likely:
        return {}
    header_row, *body = tables[likely[0]][1]
    require_width(header_row, max(map(len, body), default=0), path)
    return typed(under_header(header_row, body, path), path)


def require_width(names: list[str], width: int, path: Path) -> None:
    if len(names) < width:
        raise ValueError(f"{path} has {width} columns, and names has {len(names)}. Give a name for each.")


def _refuse_wide_declarations(path: Path) -> None:
    """calamine makes room for every cell up to the last, so the range that a sheet declares is looked at first."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/sheet")):
            with archive.open(name) as sheet:
                last = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', sheet.read(4096))
            if last:
                columns = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(last[1])))
                _require_few_cells(int(last[2]), columns, path)


def _cells_of(sheet: Any, path: Path) -> list[list[Any]]:
    _require_few_cells(sheet.height, sheet.width, path)
    return sheet.to_python()


def _require_few_cells(rows: int, columns: int, path: Path) -> None:
    if rows * columns > MOST_CELLS:
        raise ValueError(
            f"A sheet of {path} spans {rows:,} rows and {columns:,} columns, past the limit of {MOST_CELLS:,} cells. "
            "Delete any stray cell below or beside the table, or save the table as CSV."
        )


def _as_text(cell: Any) -> str:
    """Turn a cell into text, to be typed as a CSV's is, since a workbook keeps numbers as floats or as text."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
