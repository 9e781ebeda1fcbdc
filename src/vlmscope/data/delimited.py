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
from vlmscope.data.sheets import HEADER_WITHIN, best_header, header_rank, require_width, under_header

_SEPARATORS = ",;\t|"
_LONGEST_CELL = 2**31 - 1
"""A cell may hold a whole photograph."""
_LONGEST_HEADER = 100_000


def delimited_columns(text: str, path: Path, wanted: Collection[str], names: list[str] | None) -> Columns:
    """Read a table, whose likeliest header also settles the separator. With `names`, the file has no header."""
    top = [line[:_LONGEST_HEADER] for line in text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]]
    skipped, separator = _first_row(top) if names else _header(top, wanted)
    with _any_cell_size():
        body = _rows(text.split("\n", skipped)[-1], separator, path, skipped) or [(0, [])]
    if names:
        require_width(names, len(body[0][1]), path)
    header = names or body.pop(0)[1]
    for line, row in body:
        if any(row[len(header) :]):
            raise ValueError(
                f"{path}, line {line}, has {len(row)} cells under a header of {len(header)}. "
                f"Put quotes around text that contains {separator!r}."
            )
        if any(_holds_rows(cell, separator) for cell in row if "\n" in cell):
            raise ValueError(f"{path} has a cell that runs over several rows, from line {line}. Is a quote left open?")
    decimal_comma = {";": True, ",": False}.get(separator)
    return typed(under_header(header, (row for _, row in body), path), path, decimal_comma)


def _header(top: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """Return the number of the header's line, and the separator. A header comes before the first row with a picture."""
    first, separator = _first_row(top)
    has_picture = any(map(is_picture, _loosely(top[first], separator)))
    if has_picture and not any(line.strip(_SEPARATORS + " ") for line in top[:first]):
        return first, separator
    lines = range(first if has_picture else len(top))
    candidates = [(number, separator) for number in lines for separator in _SEPARATORS]
    ranks = [header_rank(_loosely(top[number], separator), wanted) for number, separator in candidates]
    # Under a header of one column, a line of data may happen to hold a separator.
    if not any(known and wide for known, wide, _ in ranks) and any(known for known, _, _ in ranks):
        ranks = [rank if rank[0] else (False, False, 0) for rank in ranks]
    return candidates[best_header(ranks)]


def _first_row(top: list[str]) -> tuple[int, str]:
    """Return the first line that names a picture, or else the very first, with the separator that splits it best."""

    def rank(line: str, separator: str) -> tuple[bool, bool, int]:
        row = _loosely(line, separator)
        has_picture = any(map(is_picture, row))
        return has_picture, len(row) > 1 and separator == "\t", len(row)

    first = next((n for n, line in enumerate(top) if any(rank(line, one)[0] for one in _SEPARATORS)), 0)
    return first, max(_SEPARATORS, key=lambda separator: rank(top[first], separator))


def _loosely(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _rows(text: str, separator: str, path: Path, skipped: int) -> list[tuple[int, list[str]]]:
    """Return each row with the number of the line that it starts on."""
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and _quotes_are_text(text) else csv.QUOTE_MINIMAL
    if quoting != csv.QUOTE_NONE and '" ' in text:
        # A strict reader takes no spaces between a quoted cell and the separator.
        edge = re.escape(separator)
        text = re.sub(rf'((?:^|{edge}) *"[^"]*(?:""[^"]*)*") *(?={edge}|$)', r"\1", text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    rows = []
    line = skipped + 1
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
