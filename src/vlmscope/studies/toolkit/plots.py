"""Curves, ticks and legends in the studies' common style."""

from __future__ import annotations

from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from vlmscope.studies.toolkit.sites import PARTS, part_of

# Okabe and Ito's palette, which stays distinct under colour blindness.
EFFECT, SECOND, THIRD, FOURTH, FIFTH = PALETTE = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"
CONTROL = "#8C8C8C"


def band(ax: Axes, x: Any, estimates: Any, colour: str, label: str) -> None:
    """Draw a curve with its interval.

    Args:
        ax: The axes.
        x: The curve's places, `[point]`.
        estimates: The value, low and high of each, `[point, 3]`, or a table with columns of those names.
        colour: Such as `EFFECT`.
        label: For the legend.
    """
    estimates = estimates[["value", "low", "high"]] if "value" in getattr(estimates, "columns", ()) else estimates
    value, low, high = np.asarray(estimates, dtype=float).T
    ax.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    ax.plot(x, value, "o-", color=colour, label=label)


def control_lines(ax: Axes, x: Any, curves: Any, kind: str = "directions") -> None:
    """Draw a thin grey line for each control.

    Args:
        ax: The axes.
        x: The curves' places, `[point]`.
        curves: Their values, `[control, point]`.
        kind: What the legend calls them, after "random".
    """
    lines = ax.plot(x, np.transpose(curves), color=CONTROL, linewidth=0.8, alpha=0.7)
    lines[0].set_label(f"{len(lines)} random {kind}")


def label_sites(ax: Axes, sites: list[str], most: int = 16, role: str = "", axis: str = "x") -> None:
    """Label an axis with sites, thinned to fit. Those of one tower go by their blocks' numbers.

    Args:
        ax: The axes.
        sites: The site at 0, at 1 and so on.
        most: The most ticks.
        role: The start of the axis's title, such as "read at".
        axis: "x" or "y".
    """
    shown = range(0, len(sites), -(-len(sites) // most))
    parts = set(map(part_of, sites))
    names = [sites[n] for n in shown]
    style = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    is_one_tower = len(parts) == 1 and "projector" not in parts
    if is_one_tower:
        is_one_kind = len({tuple(site.split(".")[2:]) for site in sites}) == 1
        names = [name.split(".", 1 + is_one_kind)[1].replace("embed", "emb.") for name in names]
        role = f"{role} {'LLM' if 'llm' in parts else 'vision'} block".strip()
    ticked = getattr(ax, f"{axis}axis")
    ticked.set_ticks(shown, names, **{} if is_one_tower or axis == "y" else style)
    ticked.set_label_text(role)


def legend_below(axes: list[Axes], columns: int = 5) -> None:
    """Put one legend under a whole figure, with each label once.

    Args:
        axes: Those whose labels it lists.
        columns: The most entries in a row.
    """
    handles = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    # Only that layout makes room outside the axes.
    inside = not axes[0].figure.get_figure(root=True).get_constrained_layout()
    place: Any = "lower center" if inside else "outside lower center"
    axes[0].figure.legend(handles.values(), handles.keys(), loc=place, ncols=columns)


def mark_parts(ax: Axes, sites: list[str], most: int) -> None:
    """Set ticks for the sites of a whole model, and name its parts if it has several."""
    parts = {part: list(span) for part, span in groupby(range(len(sites)), key=lambda n: part_of(sites[n]))}
    named = parts if len(parts) > 1 else {}
    for part, span in named.items():
        middle = (span[0] + span[-1]) / 2
        ax.text(middle, 1.01, PARTS[part], transform=ax.get_xaxis_transform(), ha="center", weight="bold")
        if part == "projector":
            ax.axvspan(span[0] - 0.5, span[-1] + 0.5, color=CONTROL, alpha=0.15, linewidth=0, zorder=-1)
    label_sites(ax, sites, most)
    ax.set_xlim(-0.7, len(sites) - 0.3)
