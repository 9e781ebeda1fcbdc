"""Draw a circuit's components by block, and its edges as a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from vlmscope.display.figures import canvas
from vlmscope.graph.components import block_of, name_of

_MOST_IN_A_CELL = 6
_BOX = {"boxstyle": "round,pad=0.25", "facecolor": "#DCEBF5", "edgecolor": "#0072B2", "linewidth": 0.7}
_COLOURS = ("#009E73", "#E69F00", "#0072B2", "#CC79A7", "#D55E00", "#56B4E9")
_WIDEST = 4.0
Node = tuple[str, tuple[int | None, ...]]
"""A site with one unit, or with all the heads that share some keys and values."""


class Arrow(NamedTuple):
    source: Node
    target: Node
    into: str
    """Which of a head's inputs it leads to, or nothing."""
    group: str
    value: float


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


def draw_graph(arrows: Sequence[Arrow], title: str, ax: Any) -> Figure:
    """Draw a column for each site in the model's order. An arrow's width is its size, and its colour its tokens."""
    places = _layout(arrows)
    columns = 1 + max(x for x, _ in places.values())
    largest = max(abs(arrow.value) for arrow in arrows) or 1.0
    groups = list(dict.fromkeys(arrow.group for arrow in arrows))
    colours = {group: _COLOURS[number % len(_COLOURS)] for number, group in enumerate(groups)}

    with canvas(ax, (1, 1), (max(7.0, 0.72 * columns), 4.8)) as (ax,):
        boxes = {
            node: ax.text(*place, _label(node), ha="center", va="center", fontsize=7.5, bbox=_BOX, zorder=3)
            for node, place in places.items()
        }
        drawn: dict[tuple[Node, Node], int] = {}
        for arrow in arrows:
            # Arrows between the same two nodes fan out.
            drawn[arrow.source, arrow.target] = twins = drawn.get((arrow.source, arrow.target), -1) + 1
            start, end = np.array(places[arrow.source]), np.array(places[arrow.target])
            bend = 0.14 * (1 + twins // 2) * (-1) ** twins / max(1, (end[0] - start[0]) / 4)
            width = max(_WIDEST * abs(arrow.value) / largest, 0.6)
            patch = FancyArrowPatch(
                tuple(start),
                tuple(end),
                patchA=boxes[arrow.source].get_bbox_patch(),
                patchB=boxes[arrow.target].get_bbox_patch(),
                arrowstyle="-|>",
                mutation_scale=8,
                connectionstyle=f"arc3,rad={bend}",
                color=colours[arrow.group],
                linewidth=width,
                linestyle="solid" if arrow.value > 0 else "dashed",
                alpha=0.8,
                zorder=4,
            )
            ax.add_patch(patch)
        for node, box in boxes.items():
            inputs = sorted({arrow.into for arrow in arrows if arrow.target == node and arrow.into}, key="qkv".index)
            box.set_text(_label(node) + (f"\nby {', '.join(inputs)}" if inputs else ""))

        handles = [Line2D([], [], color=colour, linewidth=2, label=group) for group, colour in colours.items()]
        handles.append(Line2D([], [], color="0.3", linewidth=_WIDEST, label=f"{largest:.0%} of the difference"))
        if any(arrow.value < 0 for arrow in arrows):
            handles.append(Line2D([], [], color="0.3", linestyle="dashed", label="against it"))
        ax.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=len(handles))
        ax.set(xlim=(-0.6, columns - 0.4), ylim=(-0.1, 1.1), title=title)
        ax.set_axis_off()
    return ax.figure


def _layout(arrows: Sequence[Arrow]) -> dict[Node, tuple[int, float]]:
    nodes = sorted({node for arrow in arrows for node in arrow[:2]}, key=lambda node: (_order(node[0]), str(node[1])))
    sites = list(dict.fromkeys(site for site, _ in nodes))
    places = {}
    for column, site in enumerate(sites):
        members = [node for node in nodes if node[0] == site]
        # Steps of the golden ratio keep neighbouring columns at different heights, so few arrows cross a node.
        offset = 0.5 if column in (0, len(sites) - 1) else (column * 0.618) % 1
        for number, node in enumerate(members):
            places[node] = column, (number + (offset if len(members) == 1 else 0.25 + offset / 2)) / len(members)
    return places


def _order(site: str) -> tuple[int, int, bool]:
    part = site.partition(".")[0]
    stage = {"vision": 0, "projector": 1, "deepstack": 1, "llm": 2}.get(part, 3)
    block = block_of(site)
    return stage, -1 if block is None else block, site.endswith(".mlp")


def _label(node: Node) -> str:
    site, units = node
    if len(units) > 1:
        return f"{site.rpartition('.')[0]}\nheads {units[0]}-{units[-1]}"
    return name_of(site, units[0]).replace(" ", "\n", 1)
