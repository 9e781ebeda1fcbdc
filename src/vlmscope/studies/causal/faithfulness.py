"""Is a circuit enough for a difference in the answer, and is it needed? Each is tested against random circuits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.significance import CONTROLS
from vlmscope.graph.components import for_kind, kind_of
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.counterfactuals import Pairs
from vlmscope.studies.causal.ranking import Components
from vlmscope.tokens import Selector


def circuit_faithfulness(
    ranking: Components,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    sizes: Sequence[int] | None = None,
    controls: int = CONTROLS,
    seed: int = 0,
) -> Faithfulness:
    """Test whether the top-ranked components form a faithful circuit, against random circuits (Wang et al., 2022).

    Each clean sample runs with every ranked component outside the circuit taken from its counterfactual. Faithfulness
    is the share of the difference in the answer that is left. Some components carry more than others of any difference,
    so the answers must first differ across the pairs as they did for the ranking, which takes five of them. It does not
    show that the circuit is minimal.

    Args:
        ranking: From `head_patching` or `attribution`. The circuits are the components with the largest effects, of
            either sign.
        clean: Other samples than those that made the ranking, on which it is bound to look good.
        counterfactual: One for each of them.
        sizes: The circuits' numbers of components. By default 4, 16, 64 and so on. Their mean is what is tested.
        controls: The most random circuits of each size. The smallest p-value is 1 / (controls + 1).
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        Faithfulness by size, beside that of random circuits.
    """
    total = ranking.circuit(1).total
    default_sizes = [4**power for power in range(1, total.bit_length()) if 4**power < total] or [1]
    sizes = sorted(set(default_sizes if sizes is None else sizes))
    circuits = [ranking.circuit(size) for size in sizes]

    pairs = Pairs(ranking.pairs.model, clean, counterfactual, ranking.pairs.outcome, seed)
    differs_p = pairs.p_by_sign[1 if ranking.pairs.difference.sum() > 0 else -1]
    table, random, p = _against_random(pairs, circuits, ranking.tokens, "faithfulness", controls, seed, differs_p)
    is_held_out = set(pairs.clean.picture_ids()).isdisjoint(ranking.pairs.clean.picture_ids())
    return Faithfulness(p, table.set_axis(pd.Index(sizes, name="size")), random, total, is_held_out, pairs, differs_p)


def evaluate_circuit(
    model: vs.Model,
    circuit: vs.Circuit,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    answer: vs.ops.Op | vs.Read,
    tokens: Selector = tokens.all,
    controls: int = CONTROLS,
    seed: int = 0,
) -> CircuitEvaluation:
    """Test whether a circuit is enough for a difference in the answer, and whether it is needed (Wang et al., 2022).

    The clean samples run with some components taken from their counterfactuals. *Faithfulness* is the share of the
    difference that is left when those are the circuit's complement, and *necessity* is the share that is lost when they
    are the circuit. Each is compared with random circuits that have as many components of each kind in each tower.
    Some components carry more than others of any difference, so the answers must first differ the same way across the
    pairs, which takes six of them. Neither shows that the circuit is minimal.

    Args:
        model: The model to study.
        circuit: From `ranking.circuit(k)` or `vs.Circuit.of`.
        clean: Other samples than those that the circuit was found on, on which it is bound to look good.
        counterfactual: For each of them, a sample without the property whose tokens line up.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        tokens: The tokens at which components are patched, as in `Circuit.edit`.
        controls: The most random circuits. The smallest p-value is 1 / (controls + 1).
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        The two shares, each beside those of the random circuits.
    """
    if not isinstance(circuit, vs.Circuit):
        raise TypeError(
            f"The second argument is a vs.Circuit, as from ranking.circuit(k), not {type(circuit).__name__}."
        )
    # This refuses a circuit of another model.
    circuit = circuit | vs.Circuit.of(model, [], among=list(circuit.sizes))
    if not 0 < len(circuit) < circuit.total:
        raise ValueError(f"The circuit has {len(circuit)} of {circuit.total} components, so no random one differs.")

    pairs = Pairs(model, clean, counterfactual, answer, seed)
    rows = []
    random = {}
    for measure in ("faithfulness", "necessity"):
        table, shares, p = _against_random(pairs, [circuit], tokens, measure, controls, seed, pairs.differs_p)
        rows.append(table.assign(measure=measure, p=p))
        random[measure] = shares[:, 0]
    table = pd.concat(rows).set_index("measure")
    return CircuitEvaluation(table["p"].max(), table, random, circuit, pairs)


def _against_random(
    pairs: Pairs, circuits: list[vs.Circuit], where: Selector, measure: str, controls: int, seed: int, differs_p: float
) -> tuple[pd.DataFrame, Float[np.ndarray, "control circuit"], float]:
    """Return the circuits' shares, those of their controls, and the p-value that the first are larger on average."""

    def shares(candidates: list[vs.Circuit]) -> pd.DataFrame:
        patched = [~circuit for circuit in candidates] if measure == "faithfulness" else candidates
        answers = pairs.answers(*_patches(patched, where, pairs.counterfactual), data=pairs.clean)
        if measure == "faithfulness":
            return pairs.shares(answers - pairs.low[:, None])
        return pairs.shares(pairs.high[:, None] - answers)

    random: list[np.ndarray] = []

    def run_controls(numbers: range) -> Float[np.ndarray, " control"]:
        drawn = [circuit.random([seed, number]) for number in numbers for circuit in circuits]
        values = shares(drawn)["value"].to_numpy().reshape(len(numbers), len(circuits))
        random.extend(values)
        return values.mean(1)

    table = shares(circuits)
    p, _ = tk.rank_test(table["value"].mean(), run_controls, controls, is_settled=differs_p > tk.ALPHA)
    return table.assign(random=np.mean(random, axis=0)), np.array(random), max(p, differs_p)


@ops.op
def patch_units(hidden: Float[Tensor, "*head token d"], donor: Float[Tensor, "..."], doses: Any) -> Tensor:
    """Patch each head, or else each feature, by its own dose."""
    has_heads = hidden.ndim == 3
    return torch.lerp(hidden, donor.view_as(hidden), doses[:, None, None] if has_heads else doses)


def _patches(circuits: list[vs.Circuit], where: Selector, donors: vs.Samples) -> list[vs.Edit]:
    """Return edits that patch each of the circuits in turn, as one sweep.

    Every circuit is a mask over the same sites, which a sweep of `Circuit.edit`'s graphs could not be.
    """
    alike: dict[tuple[str, int | None], list[str]] = {}
    for site, size in circuits[0].sizes.items():
        alike.setdefault((kind_of(site), size), []).append(site)
    masks = vs.Sweep("circuit", [tuple(_mask(circuit, sites) for sites in alike.values()) for circuit in circuits])
    return [
        vs.Edit(sites, for_kind(where, kind, "tokens"), patch_units(vs.Run(donors), mask))
        for ((kind, _), sites), mask in zip(alike.items(), masks, strict=True)
    ]


def _mask(circuit: vs.Circuit, sites: list[str]) -> xr.DataArray:
    size = circuit.sizes[sites[0]]
    mask = np.zeros((len(sites), size or 1), np.float32)
    for row, site in enumerate(sites):
        mask[row, [unit or 0 for unit in circuit.units.get(site, ())]] = 1
    return xr.DataArray(mask, {"site": sites}, ("site", "unit"))


@dataclass(frozen=True, repr=False)
class Faithfulness(tk.Test):
    """How much of the answer the top circuits keep, from `circuit_faithfulness`.

    Attributes:
        table: By `size`: the top circuit's faithfulness with its interval, and the mean of the `random` circuits.
        random: The random circuits' faithfulness, `[control, size]`.
        components: How many were ranked.
        is_held_out: Whether the pictures are others than those that made the ranking.
        differs_p: The p-value that the pairs' answers differ in the same direction as those of the ranking.
    """

    table: pd.DataFrame
    random: Float[np.ndarray, "control size"]
    components: int
    is_held_out: bool
    pairs: Pairs
    differs_p: float

    title = "The faithfulness of the top circuits"

    def statements(self) -> Iterator[str]:
        yield from self.pairs.caveats()
        kept = (f"{r.Index} keep {r.value:.0%}, and random ones {r.random:.0%}" for r in self.table.itertuples())
        yield f"Of {self.components:,} components, the top {'; '.join(kept)}."
        if self.differs_p <= tk.ALPHA:
            yield f"The ranking {self.judged('beats chance', 'is not shown to beat chance')}."
        else:
            yield "The ranking is tested only on five or more pairs whose answers differ the same way as its own."
        if not self.is_held_out:
            yield "These pictures also made the ranking, which flatters it."

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        sizes = self.table.index
        tk.control_lines(ax, sizes, self.random, "circuits")
        tk.band(ax, sizes, self.table, tk.EFFECT, "top circuit")
        ax.set(xscale="log", xlabel="components in the circuit", ylabel="share of the difference that is kept")
        ax.set_xticks(sizes, sizes)
        ax.minorticks_off()
        tk.legend_below(axes)


@dataclass(frozen=True, repr=False)
class CircuitEvaluation(tk.Test):
    """Whether a circuit is enough and whether it is needed, from `evaluate_circuit`. Its own `p` is for both claims.

    Attributes:
        table: For `faithfulness` and `necessity`: the circuit's share with its interval, the mean of the `random`
            circuits, and the `p` that it exceeds theirs.
        random: For each of the two, the random circuits' shares.
    """

    table: pd.DataFrame
    random: dict[str, Float[np.ndarray, " control"]]
    circuit: vs.Circuit
    pairs: Pairs

    title = "Is the circuit enough, and is it needed?"
    size = (7, 2.2)

    def statements(self) -> Iterator[str]:
        yield from self.pairs.caveats()
        is_tested = self.pairs.differs_p <= tk.ALPHA
        openings = {
            "faithfulness": f"Over {self.pairs}, these {len(self.circuit):,} of {self.circuit.total:,} components keep",
            "necessity": "Patching them alone removes",
        }
        for measure, row in self.table.iterrows():
            verdict = "more than" if row["p"] <= tk.ALPHA else "not shown to be more than"
            test = f", which is {verdict} chance (p = {row['p']:.2g})" if is_tested else ""
            share = f"{tk.Estimate.of(row):.0%} of the difference"
            yield f"{openings[str(measure)]} {share}, against {row['random']:.0%} for random circuits{test}."
        if not is_tested:
            yield "A test takes six or more pairs whose answers differ the same way."

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        for place, (measure, row) in enumerate(self.table.iterrows()):
            random = self.random[str(measure)]
            ax.plot(random, np.full(len(random), place + 0.15), "|", ms=9, color=tk.CONTROL, label="random circuits")
            ax.hlines(place - 0.1, row["low"], row["high"], color=tk.EFFECT)
            ax.plot(row["value"], place - 0.1, "o", ms=6, color=tk.EFFECT, label="the circuit")
        for end in (0, 1):
            ax.axvline(end, color="black", linewidth=0.5)
        ax.set_yticks([0, 1], ["kept by it alone\n(faithfulness)", "lost without it\n(necessity)"])
        ax.set(xlabel="share of the difference", ylim=(1.5, -0.5))
        tk.legend_below(axes)
