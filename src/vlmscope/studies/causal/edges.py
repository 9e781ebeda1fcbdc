"""Which components feed which? Estimate every edge's effect from gradients, and verify the largest by patching."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import vlmscope as vs
from vlmscope import tokens
from vlmscope.display.circuits import Arrow, draw_graph
from vlmscope.graph.components import name_of as component_name
from vlmscope.stream import Edges
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.attribution import about_verification, to_verify
from vlmscope.studies.causal.counterfactuals import Pairs, about_rounding, agreement, draw_agreement
from vlmscope.studies.causal.ranking import draw_bars, largest, mark

_DRAWN = 20
_BARS = 12


def edge_attribution(
    model: vs.Model,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    answer: vs.ops.Op | vs.Read,
    towers: str | Sequence[str] | None = None,
    groups: Mapping[str, tokens.Selector] | None = None,
    steps: int | None = 5,
    verify: int = 20,
    seed: int = 0,
) -> EdgeAttribution:
    """Edge attribution patching with integrated gradients, or EAP-IG (Hanna et al., 2024), verified by path patching.

    An edge leads straight through the residual stream, from a tower's input, a head or an MLP to a later head's
    queries, keys or values, to a later MLP, or to the tower's output. Its estimate is `(clean - counterfactual) of the
    source . gradient at the target`, where the gradient is the mean along a straight path between the tower's two
    inputs. The largest are then patched for real, each alone, with a quarter as many others at random. An edge is
    credited while the others are part of the way to clean, so one that acts only together with others has a large
    estimate and a small patch.

    Args:
        model: A local model.
        clean: The samples that have the property.
        counterfactual: For each of them, a sample without it whose tokens line up, such as a twin or
            `vs.scenes.blanked(clean)`.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        towers: "llm", "vision" or a list of both, which meet at the projector. By default, the model's last tower.
        groups: Selectors by name, at whose tokens the LLM's edges count apart. By default those are the `picture`, the
            `last` token, and as the `question` all others. The vision tower's tokens are one group.
        steps: How many gradients are averaged. None is plain edge attribution patching (Syed et al., 2023), with the
            gradient of the counterfactual alone.
        verify: How many of the largest are patched.
        seed: For whatever is drawn at random: the other edges that are patched, and the intervals.

    Returns:
        Each edge's share of the difference in the answer, and the agreement with patching.

    Example:
        >>> edges = vs.studies.edge_attribution(model, data[1], data[0], ops.LogitDiff("Yes", "No"), steps=1, verify=0)
        >>> list(edges.top(3))[:6]
        ['source', 'source_unit', 'target', 'target_unit', 'tokens', 'value']
    """
    if steps is not None and steps < 1:
        raise ValueError(f"steps is a number of gradients, from 1 on, or None, and not {steps}.")
    present = [tower for tower in ("vision", "llm") if f"{tower}.embed" in model.sites()]
    if towers is None:
        towers = present[-1:]
    wanted = [towers] if isinstance(towers, str) else list(towers)
    if not wanted or not set(wanted) <= set(present):
        raise ValueError(f"This model's towers are {present}, and not {towers!r}.")
    by_tower = {
        tower: Edges(model, tower, _groups_in(tower, model, clean, groups), steps)
        for tower in present
        if tower in wanted
    }

    pairs = Pairs(model, clean, counterfactual, answer, seed)
    for edges in by_tower.values():
        for part in map(pairs.part, edges.parts_of(pairs.clean)):
            edges.add(part.clean, part.counterfactual, pairs.outcome, np.sign(part.difference))
    table = pd.concat([edges.table().assign(tower=tower) for tower, edges in by_tower.items()], ignore_index=True)
    table["value"] /= np.abs(pairs.difference).sum()

    exact = [pd.DataFrame(columns=["value", "low", "high"], dtype=float)]
    rounding = 0.0
    # An edge that the model's layout rules out, as from the picture's tokens to the logits, has nothing to verify.
    possible = table[table["value"] != 0]
    for tower, rows in table.loc[to_verify(possible["value"], verify, seed)].groupby("tower"):
        edges = by_tower[str(tower)]
        effects = []
        for part in map(pairs.part, edges.parts_of(pairs.clean)):
            cases = edges.patches(rows["place"].tolist(), part.clean, part.counterfactual)
            effects.append(part.effects(cases))
        exact.append(pairs.shares(np.vstack(effects)).set_axis(rows.index))
        rounding = max(rounding, pairs.rounding(cases))
    table = table.join(pd.concat(exact).rename(columns={"value": "patched"}))

    last = present[-1]
    is_complete = steps is not None and groups is None and last in by_tower and by_tower[last].has_straight_path
    from_inputs = table["source"].eq(f"{last}.embed") | table["source"].str.startswith("deepstack")
    attributed = table.loc[from_inputs, "value"].sum() if is_complete else np.nan
    # What the LLM's first block gets at the picture's tokens is the projector's output.
    if groups is None:
        table.loc[table["source"].eq("llm.embed") & table["tokens"].eq("picture"), "source"] = "projector"

    method = "Edge attribution patching" if steps is None else "EAP-IG"
    verified = min(verify, len(possible))
    return EdgeAttribution(table.drop(columns=["place", "tower"]), pairs, method, rounding, verified, attributed)


def _groups_in(tower: str, model: vs.Model, data: vs.Samples, given: Any) -> dict[str, tokens.Selector]:
    if tower == "vision":
        return {"picture": tokens.all}
    if given is not None:
        return dict(given)
    has_picture = "visual" in model.token_table("llm.embed", data[0])["kind"].values
    picture: dict[str, tokens.Selector] = {"picture": tokens.visual} if has_picture else {}
    return picture | {"question": ~tokens.visual & ~tokens.last, "last": tokens.last}


def _number(unit: Any) -> int | None:
    return None if pd.isna(unit) else int(unit)


@dataclass(frozen=True, repr=False)
class EdgeAttribution(tk.Finding):
    """Each edge's estimated effect, from `edge_attribution`.

    Attributes:
        table: By `source`, `target`, their units and the group of `tokens`: the estimated share as `value`, and for the
            verified rows the `patched` share with its interval. With grouped-query attention, the unit of keys and
            values is their group.
        rounding: The share that rounding alone can give a patch, which is 0 in float32.
        verified: How many of the largest were patched.
        attributed: The sum over the edges out of the last tower's inputs, which tends to 1 with more steps. It is NaN
            where it need not.
    """

    table: pd.DataFrame
    pairs: Pairs
    method: str
    rounding: float
    verified: int
    attributed: float

    title = "The edges that carry the difference"

    def top(self, count: int | None = 10) -> pd.DataFrame:
        """List the edges with the largest estimates, of either sign.

        Args:
            count: How many at most. None gives every row.

        Returns:
            Those rows of the table, in order.
        """
        return largest(self.table, count)

    @property
    def agreement(self) -> dict[str, float]:
        """Between the estimates and patching, over the largest estimates."""
        top = self.top(self.verified)
        return agreement(top["patched"], top["value"])

    def circuit(self, k: int, sign: int | None = None) -> vs.Circuit:
        """Take the heads and MLPs that the largest edges join as a circuit.

        Args:
            k: How many components. Edges are taken in order until they have joined so many.
            sign: 1 for only the edges that move the answer toward the clean one, and -1 for only the others.

        Returns:
            The circuit, among all heads and MLPs of the towers.
        """
        ranked = [site for site in self.table["source"].unique() if site.endswith((".heads", ".mlp", ".attn"))]
        counts = self.pairs.model.unit_counts(ranked)
        joined: dict[tuple[str, int | None], None] = {}
        for edge in largest(self.table[self.table["value"] != 0], None, sign).itertuples():
            ends = [(edge.source, _number(edge.source_unit)), *self._readers(edge.target, edge.target_unit, counts)]
            joined |= dict.fromkeys(end for end in ends if end[0] in counts)
            if len(joined) >= k:
                break
        if not 1 <= k <= len(joined):
            raise ValueError(f"The edges join {len(joined)} components, so they give no circuit of {k}.")
        return vs.Circuit.of(self.pairs.model, list(joined)[:k], among=ranked)

    def _readers(self, target: str, unit: Any, counts: Mapping[str, int | None]) -> list[tuple[str, int | None]]:
        """Return the components that a target belongs to. Keys and values may serve several heads."""
        block, _, part = target.rpartition(".")
        heads = counts.get(f"{block}.heads")
        if part not in ("q", "k", "v", "attn") or not heads:
            return [(f"{block}.attn" if part in ("q", "k", "v") else target, None)]
        groups = 1 if part == "attn" else self._groups[target]
        group = _number(unit) or 0
        return [(f"{block}.heads", head) for head in range(heads) if head * groups // heads == group]

    @cached_property
    def _groups(self) -> pd.Series:
        return self.table.groupby("target")["target_unit"].nunique()

    def _names(self, edges: pd.DataFrame) -> list[str]:
        names = []
        for edge in edges.itertuples():
            source = component_name(edge.source, _number(edge.source_unit))
            block, _, part = edge.target.rpartition(".")
            is_head = part in ("q", "k", "v")
            target = f"{block} {part} {edge.target_unit}" if is_head else component_name(edge.target, None)
            names.append(f"{source} → {target} ({edge.tokens})")
        return names

    def statements(self) -> Iterator[str]:
        top = self.top(3)
        effects = "; ".join(
            f"{value:+.0%} for {name}" for value, name in zip(top["value"], self._names(top), strict=True)
        )
        yield from self.pairs.caveats()
        yield f"{self.method}, over {self.pairs}: of {len(self.table):,} edges the largest are {effects}."
        yield from about_rounding(self.rounding)
        yield from about_verification(self.top(None), self.verified, self.rounding)
        if not np.isnan(self.attributed):
            advice = "; try more steps, since it should be 100%" if abs(self.attributed - 1) > 0.05 else ""
            yield f"The edges out of the inputs add up to {self.attributed:.0%} of the difference{advice}."

    @property
    def panels(self) -> int:
        return 1 + bool(self.verified)

    def draw(self, axes: list[Axes]) -> None:
        top = self.top(_BARS)
        draw_bars(axes[0], self._names(top), top["value"], "share of the difference")
        axes[0].set_title(self.method)
        for ax in axes[1:]:
            top = self.top(self.verified)
            draw_agreement(ax, top["patched"], top["value"])
            mark(ax, top["patched"][:1], top["value"][:1], self._names(top[:1]))

    def plot_circuit(self, count: int = _DRAWN, ax: Axes | None = None) -> Figure:
        """Draw the largest edges as a graph, from the inputs on the left to the output on the right.

        Args:
            count: How many edges.
            ax: One matplotlib axes. By default, that of a new figure.

        Returns:
            The figure.
        """
        counts = self.pairs.model.unit_counts([site for site in self.table["source"].unique() if "heads" in site])
        arrows = []
        for edge in self.top(count).itertuples():
            readers = self._readers(edge.target, edge.target_unit, counts)
            part = edge.target.rpartition(".")[2]
            source = (edge.source, (_number(edge.source_unit),))
            target = (readers[0][0], tuple(unit for _, unit in readers))
            arrows.append(Arrow(source, target, part if part in ("q", "k", "v") else "", edge.tokens, edge.value))
        return draw_graph(arrows, f"The {len(arrows)} largest edges by {self.method}", ax)
