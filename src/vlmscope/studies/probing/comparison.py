"""Several models' flows, or several concepts', in one figure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes

from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing import heatmap
from vlmscope.studies.probing.concept_flow import ConceptFlow
from vlmscope.studies.probing.diagnosis import verdicts


def compare_flows(flows: Mapping[str, ConceptFlow | Mapping[str, ConceptFlow]]) -> FlowComparison:
    """Set the concept flows of several models, or of several concepts, side by side.

    A flow does not hold its model, so the models need not be in memory together. No difference between flows is tested.

    Args:
        flows: `{name: flow}` for a panel each, or `{concept: {model: flow}}` for a row of panels for each concept.

    Returns:
        One figure and table.
    """
    rows = {name: dict(given) if isinstance(given, Mapping) else {"": given} for name, given in flows.items()}
    cells = [flow for row in rows.values() for flow in row.values()]
    if not cells or not all(isinstance(flow, ConceptFlow) for flow in cells):
        raise TypeError("compare_flows takes what concept_flow returned, by name: {'small': flow, 'large': other}.")
    return FlowComparison(rows)


@dataclass(frozen=True, repr=False)
class FlowComparison(tk.Finding):
    """Several concept flows in one figure and table, from `compare_flows`."""

    flows: dict[str, dict[str, ConceptFlow]]

    title = "Flows side by side"

    @property
    def _columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.flows.values() for column in row))

    @property
    def _named(self) -> dict[str, ConceptFlow]:
        cells = ((row, column, flow) for row, by_column in self.flows.items() for column, flow in by_column.items())
        return {f"{row}, {column}" if column else row: flow for row, column, flow in cells}

    @property
    def table(self) -> pd.DataFrame:
        """Each subset's best test score, at the site chosen on validation data, and a language model's verdict."""
        rows = []
        for name, flow in self._named.items():
            judged = {entry.subset: entry.verdict for entry in verdicts(flow)} if flow.answers else {}
            for subset in flow.subsets:
                best = flow.best(subset)[["subset", "site", "value", "low", "high"]].to_dict()
                rows.append({"flow": name} | best | {"verdict": judged.get(subset, "no answer")})
        return pd.DataFrame(rows)

    @property
    def sentence(self) -> str:
        return " ".join(
            f"{row.flow}, {self._named[row.flow]._name(row.subset)}: {row.value:.2f} at {row.site}, {row.verdict}."
            for row in self.table.itertuples()
        )

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.flows), len(self._columns)

    @property
    def size(self) -> tuple[float, float]:
        tallest = max(len(flow.probes) for flow in self._named.values())
        return 2 + 7 * len(self._columns) ** 0.8, 0.4 + len(self.flows) * (1.2 + 0.18 * tallest)

    def draw(self, axes: list[Axes]) -> None:
        cells = [(row, column) for row in self.flows for column in self._columns]
        drawn = []
        for ax, (row, column) in zip(axes, cells, strict=True):
            flow = self.flows[row].get(column)
            if flow:
                heatmap.draw(ax, flow.scores, flow.changes, flow._name, 24 // len(self._columns))
                ax.set_title(f"{row}, {column}" if column else row, pad=16)
                drawn.append(ax)
            else:
                ax.set_axis_off()
        heatmap.explain(drawn)
