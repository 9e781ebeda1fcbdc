"""What every ranking of a model's components offers: the largest ones, their circuit, and a plot that names them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

import vlmscope as vs
from vlmscope.graph.components import name_of as component_name
from vlmscope.graph.components import unit_keyword
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.counterfactuals import Pairs, about_rounding, beyond

_MOST_ROWS = 64
"""Of a heatmap. Neurons are too many to see."""
_BARS = 15
_MARKS = 3


def largest(table: pd.DataFrame, count: int | None, sign: int | None = None) -> pd.DataFrame:
    """Return the rows with the largest `value`, of that sign or of either."""
    if sign not in (None, 1, -1):
        raise ValueError(f"sign is 1, -1 or None for either, and not {sign!r}.")
    rows = table if sign is None else table[sign * table["value"] > 0]
    return rows.sort_values("value", key=abs, ascending=False, kind="stable")[:count]


def top_circuit(
    model: vs.Model, table: pd.DataFrame, count: int, sign: int | None, rounding: float = 0.0
) -> vs.Circuit:
    """Return the circuit of a table's largest components. One that has several rows, as for regions, has their sum."""
    summed = table.groupby(["site", "unit"], dropna=False, sort=False, as_index=False)["value"].sum()
    rows = largest(summed[summed["value"].abs() >= rounding], None, sign)
    if not 1 <= count <= len(rows):
        which = {None: "", 1: " positive", -1: " negative"}[sign]
        beyond_rounding = " beyond rounding" if rounding else ""
        raise ValueError(
            f"The ranking has {len(rows):,} components with a{which or 'n'} effect{beyond_rounding}, so it gives no "
            f"circuit of {count}."
        )
    components = rows[["site", "unit"]][:count].itertuples(index=False, name=None)
    return vs.Circuit.of(model, components, among=list(table["site"].unique()))


def names_of(rows: pd.DataFrame) -> list[str]:
    """Name each row's component, with its region if it has one."""
    names = []
    for row in rows.to_dict("records"):
        name = component_name(row["site"], None if pd.isna(row["unit"]) else int(row["unit"]))
        names.append(f"{name} in {row['tokens']}" if pd.notna(row.get("tokens")) else name)
    return names


def draw_bars(ax: Axes, names: list[str], values: Any, label: str) -> None:
    """Draw a named bar for each value, from the top down."""
    places = np.arange(len(names))
    ax.barh(places, values, color=np.where(np.asarray(values) < 0, tk.SECOND, tk.EFFECT))
    ax.axvline(0, color="black", linewidth=0.6)
    ax.set_yticks(places, names, fontsize=7.5)
    ax.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))


@dataclass(frozen=True, repr=False)
class Components(tk.Finding):
    """Each head's or neuron's effect on the answer, from `head_patching` or `path_patching`.

    Attributes:
        table: By `site` and `unit`, which is a head, a neuron or an expert: the share of the difference in the answer,
            as `value`, with its interval from five pairs on.
        rounding: The share that rounding alone can give a patch, which is 0 in float32.
    """

    table: pd.DataFrame
    tokens: Any
    pairs: Pairs
    method: str
    rounding: float

    title = "The components that carry the difference"

    def top(self, count: int | None = 10) -> pd.DataFrame:
        """List the components with the largest effects, of either sign.

        Args:
            count: How many at most, as effects within `rounding` are left out. None gives every row.

        Returns:
            Those rows of the table, in order.
        """
        return largest(self.table if count is None else self.table[self._reported().notna()], count)

    def circuit(self, k: int, sign: int | None = None) -> vs.Circuit:
        """Take the components with the largest effects as a circuit.

        Args:
            k: How many. A component's effects in several regions are added up.
            sign: 1 for only those that move the answer toward the clean one, and -1 for only the others.

        Returns:
            The circuit, among all the components that were ranked.
        """
        return top_circuit(self.pairs.model, self.table, k, sign, self._floor)

    @property
    def _floor(self) -> float:
        """The smallest effect that is reported."""
        return self.rounding

    def _reported(self) -> pd.Series:
        return beyond(self.table["value"], self._floor)

    def statements(self) -> Iterator[str]:
        top = self.top(3)
        effects = [f"{value:+.0%} at {name}" for value, name in zip(top["value"], names_of(top), strict=True)]
        listed = f"the largest are {'; '.join(effects)}" if effects else "none exceeds rounding"
        yield from self.pairs.caveats()
        yield f"{self.method}, over {self.pairs}: of {len(self.table):,} effects {listed}."
        yield from about_rounding(self.rounding)

    def draw(self, axes: list[Axes]) -> None:
        by_site = self.table.groupby("site", sort=False)
        kinds = self.table["site"].drop_duplicates().str.replace(r"\d+", "", regex=True)
        if kinds.nunique() == 1 and by_site.size().max() <= _MOST_ROWS:
            self._draw_heatmap(axes[0])
        else:
            top = self.top(_BARS)
            draw_bars(axes[0], names_of(top), top["value"], "share of the difference")
        axes[0].set_title(self.method)

    def _draw_heatmap(self, ax: Axes) -> None:
        sites = list(self.table["site"].unique())
        rows = self.table.assign(row=self.table.groupby("site").cumcount(), value=self._reported().fillna(0))
        grid = rows.pivot(index="row", columns="site", values="value")[sites]
        shown = ax.imshow(grid, cmap="RdBu", norm=CenteredNorm(), aspect="auto")
        tk.label_sites(ax, sites, 16 // self.panels)

        across = {"unit": unit_keyword(sites[0]).removesuffix("s"), "tokens": "region"}
        varying = [word for key, word in across.items() if key in self.table and self.table[key].nunique() > 1]
        ax.set_ylabel(" and ".join(varying))
        ax.locator_params(axis="y", integer=True)
        ax.figure.colorbar(shown, ax=ax, label="share of the difference", pad=0.02)

        top = rows.loc[self.top(_MARKS).index]
        mark(ax, [sites.index(site) for site in top["site"]], top["row"], names_of(top))


def mark(ax: Axes, xs: Any, ys: Any, names: list[str]) -> None:
    """Number some points, and name them under the axes. Names at the points themselves would cover one another."""
    box = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "edgecolor": "black", "linewidth": 0.5}
    for number, place in enumerate(zip(xs, ys, strict=True), start=1):
        ax.text(*place, str(number), ha="center", va="center", fontsize=6, bbox=box)
    key = "   ".join(f"({number}) {name}" for number, name in enumerate(names, start=1))
    ax.annotate(key, (0.5, 0), (0, -3), ax.xaxis.label, "offset points", ha="center", va="top", fontsize=7)
