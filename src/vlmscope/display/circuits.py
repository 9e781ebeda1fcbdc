"""Draw a circuit's components by block, and its edges as a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from vlmscope.display.figures import canvas
from vlmscope.graph.components import block_of

_MOST_IN_A_CELL = 6
_BOX = {"boxstyle": "round,pad=0.25", "facecolor": "#DCEBF5", "edgecolor": "#0072B2", "linewidth": 0.7}


def draw_components(units: Mapping[str, Sequence[int | None]], title: str, ax: Any) -> Figure:
    """Draw a column for each block that has a component, and a row for each kind, with the units' numbers."""
    cells = {_column_and_row(site): chosen for site, chosen in units.items()}
    columns = list(dict.fromkeys(column for column, _ in cells))
    rows = list(dict.fromkeys(row for _, row in cells))
    # A row is as high as its fullest cell, with a line to spare.
    lines = {row: max(len(_lines(chosen)) for (_, own), chosen in cells.items() if own == row) + 1 for row in rows}
    tops = {row: sum(lines[earlier] for earlier in rows[:number]) for number, row in enumerate(rows)}
    height = max(sum(lines.values()), 1)

    size = (max(4.0, 1.2 + 0.48 * len(columns)), 1.3 + 0.17 * height)
    with canvas(ax, (1, 1), size) as (ax,):
        for (column, row), chosen in cells.items():
            place = (columns.index(column), tops[row] + lines[row] / 2)
            ax.text(*place, "\n".join(_lines(chosen)), ha="center", va="center", fontsize=8, bbox=_BOX)
        for top in list(tops.values())[1:]:
            ax.axhline(top, color="0.85", linewidth=0.6)
        ax.set_xticks(range(len(columns)), columns, rotation=40, ha="right", rotation_mode="anchor")
        ax.set_yticks([tops[row] + lines[row] / 2 for row in rows], rows)
        ax.set(xlim=(-0.6, len(columns) - 0.4), ylim=(height, 0), title=title)
    return ax.figure


def _column_and_row(site: str) -> tuple[str, str]:
    if block_of(site) is None or site.count(".") < 2:
        return site, "stream"
    block, _, part = site.rpartition(".")
    return block, part


def _lines(units: Sequence[int | None]) -> list[str]:
    shown = units if len(units) <= _MOST_IN_A_CELL else units[: _MOST_IN_A_CELL - 1]
    lines = ["all" if unit is None else str(unit) for unit in shown]
    return lines if shown is units else [*lines, f"+{len(units) - len(shown)}"]
