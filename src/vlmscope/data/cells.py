"""Tell numbers from text, in files whose cells have no types."""

from __future__ import annotations

import re
from typing import Any

from vlmscope.data.columns import IMAGE_COLUMNS, Columns, first_of

_INTEGER = re.compile(r"[+-]?(0|[1-9]\d*)")
_DECIMAL = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
"""With points between the thousands, as in 1.200 or 1.200,5."""
_COMMA_DECIMAL = re.compile(r"[+-]?[\d.]+,\d+([eE][+-]?\d+)?")


class _AsTyped:
    """A number that shows as it was typed, so that a price of 1.50 goes into a prompt as 1.50."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Whole(_AsTyped, int):
    pass


class _Decimal(_AsTyped, float):
    pass


def plain(cell: Any) -> Any:
    """Return an ordinary number for one that remembers its text."""
    return int(cell) if isinstance(cell, _Whole) else float(cell) if isinstance(cell, _Decimal) else cell


def _remembering(number: float | None, text: str) -> Any:
    if number is None:
        return None
    cell = _Whole(number) if isinstance(number, int) else _Decimal(number)
    cell.text = text
    return cell


def typed(columns: Columns, source: Any, decimal_comma: bool | None = False) -> Columns:
    """Make a column numeric if every filled cell is plainly a number. `01`, `No` and `None` stay text.

    With `decimal_comma`, the file is of a kind in which a comma may be the decimal mark. With None it may be if a cell
    shows so, as 5,5 does and 1,200 does not.
    """
    text = {"prompt", "response", first_of(IMAGE_COLUMNS, columns)}
    untyped = {
        name: [cell and _ungrouped(cell) for cell in cells]
        for name, cells in columns.items()
        if name not in text and all(isinstance(cell, str | None) for cell in cells)
    }
    numeric = (cells for cells in untyped.values() if all(map(_is_numeric, cells)))
    if decimal_comma is None:
        decimal_comma = any(_shows_comma(cell) for cells in numeric for cell in cells)
    with_points = _with_decimal_points(untyped, source) if decimal_comma else untyped
    converted = {name: numbers for name, cells in with_points.items() if (numbers := _numbers(cells))}
    return columns | {name: list(map(_remembering, numbers, columns[name])) for name, numbers in converted.items()}


def _is_numeric(cell: str | None) -> bool:
    return not cell or bool(re.fullmatch(r"[+-]?[\d.,]+([eE][+-]?\d+)?", cell))


def _shows_comma(cell: str | None) -> bool:
    return bool(cell and _COMMA_DECIMAL.fullmatch(cell) and not re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell))


def _ungrouped(cell: str) -> str:
    """Drop the separators of thousands that can be nothing else, as in 1,200.5 and 1 200."""
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}((,\d{3})+\.\d+|([\u00a0\u202f]\d{3})+([.,]\d+)?)", cell):
        return re.sub(r",(?=.*\.)|\s", "", cell)
    return cell


def _numbers(cells: list[str | None]) -> list[Any] | None:
    spellings = {cell for cell in cells if cell is not None}
    if all(map(_INTEGER.fullmatch, spellings)):
        return [cell and int(cell) for cell in cells]
    if not all(map(_DECIMAL.fullmatch, spellings)):
        return None
    # 1.1 beside 1.10 is a pair of names, such as sections of a taxonomy, which as numbers would merge.
    fractions = [float(cell) for cell in spellings if float(cell) % 1]
    return [cell and float(cell) for cell in cells] if len(set(fractions)) == len(fractions) else None


def _with_decimal_points(columns: Columns, source: Any) -> Columns:
    """`1.200` is 1200 where the comma is the decimal mark. Its own column tells that, or else the other columns."""
    numeric = {name: cells for name, cells in columns.items() if all(map(_is_numeric, cells))}
    marks = {name: {_decimal_mark(cell) for cell in cells if cell} - {None} for name, cells in numeric.items()}
    converted = {}
    for name, cells in numeric.items():
        grouped = {cell for cell in cells if cell and _GROUPED.fullmatch(cell)}
        known = marks[name] or set().union(*marks.values())
        if grouped and len(known) != 1:
            raise ValueError(
                f"In {source}, the column {name!r} has {min(grouped)}, whose point may mark decimals or thousands. "
                "Save the numbers without separators for thousands, or the file with commas between its cells."
            )
        thousands = grouped if known == {","} else set()
        converted[name] = [
            cell and (cell.replace(".", "") if cell in thousands else cell).replace(",", ".") for cell in cells
        ]
    return converted


def _decimal_mark(cell: str) -> str | None:
    if _COMMA_DECIMAL.fullmatch(cell):
        return ","
    return "." if "." in cell and _DECIMAL.fullmatch(cell) and not _GROUPED.fullmatch(cell) else None
