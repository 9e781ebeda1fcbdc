"""CSV and TSV, as spreadsheets, pandas and people write them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlmscope.data.cells import typed
from vlmscope.data.columns import Columns
from vlmscope.data.picture_paths import is_picture
from vlmscope.data.sheets import HEADER_WITHIN, best_header, header_rank, under_header

_SEPARATORS = ",;\t|"
_LONGEST_CELL = 2**31 - 1
"""A cell may hold a whole photograph."""
_LONGEST_HEADER = 100_000


def delimited_columns(text: str, path: Path, wanted: Collection[str]) -> Columns:
    """The line that looks most like a header also settles the separator."""
    top = text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]
    candidates = [(number, separator) for number in range(len(top)) for separator in _SEPARATORS]
    rows = [_loosely(top[number][:_LONGEST_HEADER], separator) for number, separator in candidates]
    ranks = [header_rank(row, wanted) for row in rows]
    # Under a header of one column, a line of data may happen to hold a separator.
    if not any(known and wide for known, wide, _ in ranks) and any(known for known, _, _ in ranks):
        ranks = [rank if rank[0] else (False, False, 0) for rank in ranks]
    skipped, separator = candidates[best_header(ranks)]

    with _any_cell_size():
        (_, header), *body = _rows(text.split("\n", skipped)[-1], separator, path, skipped) or [(0, [])]
    for line, row in body:
        if any(row[len(header) :]):
            raise ValueError(
                f"{path}, line {line}, has {len(row)} cells under a header of {len(header)}. "
                f"Put quotes around text that contains {separator!r}."
            )
        if any(_holds_rows(cell, separator) for cell in row if "\n" in cell):
            raise ValueError(f"{path} has a cell that runs over several rows, from line {line}. Is a quote left open?")
    return typed(under_header(header, (row for _, row in body), path), path, decimal_comma=separator == ";")


def _loosely(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _rows(text: str, separator: str, path: Path, skipped: int) -> list[tuple[int, list[str]]]:
    """Each row with the number of the line that it starts on."""
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and _quotes_are_text(text) else csv.QUOTE_MINIMAL
    if quoting != csv.QUOTE_NONE and '" ' in text:
        # A strict reader takes no spaces between a quoted cell and the separator.
        edge = re.escape(separator)
        text = re.sub(rf'((?:^|{edge}) *"[^"]*(?:""[^"]*)*") *(?={edge}|$)', r"\1", text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    rows, line = [], skipped + 1
    try:
        for row in reader:
            rows.append((line, [cell.strip() for cell in row]))
            line = skipped + reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"{path}, line {line}, has a quote that is left open, or that closes before its cell ends. "
            'Put the whole cell in quotes, and double those inside it: "a ""quoted"" word".'
        ) from None
    return rows


def _quotes_are_text(text: str) -> bool:
    """Plain TSV has no quoting, whereas pandas, R and Excel quote some cells of theirs as they do in CSV."""
    if '"' not in text:
        return False
    header, *rows = (line.split("\t") for line in text.split("\n") if line.strip())
    if header[0].startswith('"') or any(len(row) != len(header) for row in rows):
        return False
    opened = [cell for row in rows for cell in row if cell.startswith('"')]
    if not all(re.fullmatch(r'"[^"]*(""[^"]*)*"', cell) for cell in opened):
        return True
    return not any('""' in cell or "," in cell or is_picture(cell[1:-1]) for cell in opened)


def _holds_rows(cell: str, separator: str) -> bool:
    """Two stray quotes make one valid cell of all the rows between them."""
    return any(is_picture(part) for line in cell.split("\n")[1:] if separator in line for part in line.split(separator))


@contextmanager
def _any_cell_size() -> Iterator[None]:
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)
