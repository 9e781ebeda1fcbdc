"""Which heads carry a difference? Patch each one, each path into a later head, or all but a circuit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.counterfactuals import OWN, Pairs, about_rounding, beyond


@ops.op
def keep(
    hidden: Float[Tensor, "head token d"], other: Float[Tensor, "head ... d"], kept: Float[Tensor, " head"]
) -> Tensor:
    return torch.lerp(other.view_as(hidden), hidden, kept[:, None, None])


def head_patching(
    model: vs.Model,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    answer: Any,
    sites: Any = "llm.*.heads",
    tokens: Any = tokens.all,
    seed: int = 0,
) -> Components:
    """Activation patching of every attention head, one at a time (Wang et al., 2022).

    Each counterfactual runs with one head's output from its clean partner. The head's recovery is
    `(patched - counterfactual) / (clean - counterfactual)`, and shows that it is enough to bring back that share of the
    difference. Heads that act only together, or that make up for one another, do not show.

    Args:
        model: The model to study.
        clean: The samples that have the property.
        counterfactual: For each of them, a sample without it whose tokens line up, such as a twin or
            `vs.scenes.blanked(clean)`.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        sites: The `heads` sites to patch.
        tokens: The tokens at which a head is patched. `tokens.last` is by far the quickest.
        seed: For the intervals.

    Returns:
        Each head's recovery, with a heatmap by head and layer.

    Example:
        >>> answer = ops.LogitDiff("Yes", "No")
        >>> heads = vs.studies.head_patching(model, data[1], data[0], answer, "llm.27:.heads", tokens.last)
        >>> list(heads.top(3))
        ['site', 'unit', 'value', 'low', 'high']
    """
    pairs = Pairs(model, clean, counterfactual, answer, seed)
    heads = _heads(pairs, sites, tokens)
    patch = ops.Patch(clean)
    cases = [[vs.Edit(site, tokens, patch, heads=head)] for site, head in heads.itertuples(index=False)]
    table = heads.join(pairs.shares(pairs.effects(cases)))
    return Components(table, tokens, pairs, "Patching each head", pairs.rounding(cases))


def path_patching(
    model: vs.Model,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    answer: Any,
    receiver: str,
    head: int,
    senders: Any = None,
    tokens: Any = tokens.all,
    seed: int = 0,
) -> Components:
    """Path patching: patch only the path from each earlier head into one later head (Wang et al., 2022).

    First the sender is taken from the clean run, all other heads are held as they are in the counterfactual, and what
    reaches the receiver is recorded. So the path runs through the residual stream and the MLPs, and through no other
    head. Then the counterfactual runs with that alone. Heads that share the receiver's keys and values are held too.
    Paths that matter only together do not show, and neither do those that end at the later tokens of an answer.

    Args:
        model: The model to study.
        clean: The samples that have the property.
        counterfactual: For each of them, a sample without it whose tokens line up, such as a twin or
            `vs.scenes.blanked(clean)`.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        receiver: A site such as "llm.20.v", which ends in q, k or v.
        head: The receiving head, numbered as at `llm.20.heads`.
        senders: Their `heads` sites, by default those of all earlier blocks.
        tokens: The tokens at which a sender is patched.
        seed: For the intervals.

    Returns:
        Each sender's share of the difference in the answer.
    """
    block, _, into = model.sites(receiver)[0].rpartition(".")
    if into not in ("q", "k", "v") or not tk.block_of(block):
        raise ValueError(f"The receiver is a site that ends in q, k or v, after the first block, and not {receiver}.")
    earlier = model.sites(f"{tk.part_of(block)}.:{tk.block_of(block)}.heads")
    if late := [site for site in model.sites(senders or earlier) if site not in earlier]:
        raise ValueError(f"A sender is a heads site in a block before {block}, and {late[0]} is not.")
    pairs = Pairs(model, clean, counterfactual, answer, seed)
    heads, count = _heads(pairs, senders or earlier, tokens), len(_heads(pairs, f"{block}.heads", tokens))
    if head not in range(count):
        raise ValueError(f"{block} has the heads 0 to {count - 1}, and no head {head}.")
    site, sender = vs.Sweep("sender", list(heads.itertuples(index=False, name=None)))
    group = head * len(_heads(pairs, receiver, tokens)) // count
    frozen = vs.Edit(earlier, vs.tokens.all, ops.Replace(vs.Baseline()))
    sent, read = vs.Edit(site, tokens, ops.Patch(clean), heads=sender), vs.Read(receiver, heads=group)
    arriving = pairs.model.run(vs.Graph(frozen, sent, arriving=read), counterfactual)["arriving"]

    by_sender = [ops.Replace(arriving.isel(sender=n, drop=True)) for n in range(len(heads))]
    cases = [[vs.Edit(receiver, OWN, op, heads=group)] for op in by_sender]
    others = [other for other in range(count) if other != head]
    held = [vs.Edit(f"{block}.heads", vs.tokens.all, ops.Replace(vs.Baseline()), heads=others)] if others else []
    table = heads.join(pairs.shares(pairs.effects(cases, *held)))
    return Components(table, tokens, pairs, f"Paths into {receiver}, head {head}", pairs.rounding(cases))


def circuit_faithfulness(
    ranking: Components,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    sizes: Sequence[int] | None = None,
    controls: int = tk.CONTROLS,
    seed: int = 0,
) -> Faithfulness:
    """Test whether the top-ranked heads form a faithful circuit, against random circuits (Wang et al., 2022).

    Each clean sample runs with every head outside the circuit taken from its counterfactual. Faithfulness is the share
    of the difference in the answer that is left. Some heads carry more than others of any difference, so the answers
    must first differ across the pairs as they did for the ranking, which takes five of them. It does not show that the
    circuit is minimal.

    Args:
        ranking: Of heads, from `head_patching` or `attribution`. The circuits are those with the largest effects, of
            either sign.
        clean: Other samples than those that made the ranking, on which it is bound to look good.
        counterfactual: One for each of them.
        sizes: The circuits' numbers of heads, by default 4, 16, 64 and so on. The mean over them is what is tested.
        controls: The most random orders of the heads. The smallest p-value is 1 / (controls + 1).
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        Faithfulness by size, beside that of random circuits.
    """
    heads = ranking.top(None)[["site", "unit"]]
    if not heads["site"].str.endswith(".heads").all() or heads.duplicated().any():
        raise ValueError("A circuit is made of heads. Rank sites that end in .heads, without regions.")
    sizes = sorted(set(sizes or 4 ** np.arange(1, np.log(len(heads)) / np.log(4)).astype(int))) or [1]
    pairs = Pairs(ranking.pairs.model, clean, counterfactual, ranking.pairs.outcome, seed)
    sites = list(heads["site"].unique())
    other = vs.Run(counterfactual)

    def faithfulness(orders: Any) -> pd.DataFrame:
        ranks = (heads.assign(rank=order).pivot(index="site", columns="unit", values="rank") for order in orders)
        kept = (1.0 * (rank.loc[sites].to_numpy() < size) for rank in ranks for size in sizes)
        masks = [xr.DataArray(mask, {"site": sites}, ("site", "head")) for mask in kept]
        return pairs.recovered(vs.Edit(sites, ranking.tokens, keep(other, vs.Sweep("circuit", masks))), data=clean)

    def mean_of(numbers: range) -> np.ndarray:
        orders = [np.random.default_rng([seed, number]).permutation(len(heads)) for number in numbers]
        random.extend(faithfulness(orders)["value"].to_numpy().reshape(len(orders), -1))
        return np.mean(random[numbers.start :], axis=1)

    table, random = faithfulness([np.arange(len(heads))]).set_axis(pd.Index(sizes, name="size")), list[np.ndarray]()
    differs_p = pairs.p_by_sign[1 if ranking.pairs.difference.sum() > 0 else -1]
    p, _ = tk.rank_test(table["value"].mean(), mean_of, controls, is_settled=differs_p > tk.ALPHA)
    is_new = set(pairs.clean.picture_ids()).isdisjoint(ranking.pairs.clean.picture_ids())
    table = table.assign(random=np.mean(random, axis=0))
    return Faithfulness(max(p, differs_p), table, np.array(random), len(heads), is_new, pairs, differs_p)


def _unit(site: str) -> str:
    return "neuron" if site.endswith("neurons") else "head"


def _heads(pairs: Pairs, sites: Any, where: Any) -> pd.DataFrame:
    read = vs.Read(pairs.model.sites(sites), where, ops.Sum("token", "feature"))
    sums = pairs.model.run(vs.Graph(heads=read), pairs.clean[0])["heads"]
    if "head" not in sums.dims:
        raise ValueError(f"{sites} has no heads. Use sites such as 'llm.*.heads'.")
    return pd.DataFrame(product(sums["site"].values.tolist(), range(sums.sizes["head"])), columns=["site", "unit"])


@dataclass(frozen=True, repr=False)
class Components(tk.Finding):
    """Each head's or neuron's effect on the answer, from `head_patching` or `path_patching`.

    Attributes:
        table: By `site` and `unit`, which is a head or neuron: the share of the difference in the answer, as `value`,
            with its interval from five pairs on.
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
        rows = self.table if count is None else self.table[self._reported().notna()]
        return rows.sort_values("value", key=abs, ascending=False, kind="stable")[:count]

    def _reported(self) -> pd.Series:
        return beyond(self.table["value"], self.rounding)

    def statements(self) -> Iterator[str]:
        effects = []
        for row in self.top(3).to_dict("records"):
            unit = f" {_unit(row['site'])} {row['unit']}" if pd.notna(row["unit"]) else ""
            region = f" in {row['tokens']}" if pd.notna(row.get("tokens")) else ""
            effects.append(f"{row['value']:+.0%} at {row['site']}{unit}{region}")
        largest = f"the largest are {'; '.join(effects)}" if effects else "none exceeds rounding"
        yield from self.pairs.caveats()
        yield f"{self.method}, over {self.pairs}: of {len(self.table):,} effects {largest}."
        yield from about_rounding(self.rounding)

    def draw(self, axes: list[Axes]) -> None:
        ax, across = axes[0], [key for key in ("unit", "tokens") if key in self.table and self.table[key].nunique() > 1]
        rows = self.table.assign(row=self.table.groupby("site").cumcount(), value=self._reported().fillna(0))
        grid = rows.pivot(index="row", columns="site", values="value")[rows["site"].unique()]
        if len(grid) > 64:  # Too many to see, so each site shows its largest.
            grid = grid.apply(lambda column: column.sort_values(key=abs, ascending=False).to_numpy())[:32]
            across = ["rank"]
        shown = ax.imshow(grid, cmap="RdBu", norm=CenteredNorm(), aspect="auto")
        units = " or ".join(sorted(set(map(_unit, grid.columns))))
        tk.label_sites(ax, list(grid.columns), 16 // self.panels)
        ax.set(title=self.method, ylabel=" and ".join(across).replace("unit", units).replace("tokens", "region"))
        ax.locator_params(axis="y", integer=True)
        ax.figure.colorbar(shown, ax=ax, label="share of the difference", pad=0.02)


@dataclass(frozen=True, repr=False)
class Faithfulness(tk.Test):
    """How much of the answer the top circuits keep, from `circuit_faithfulness`.

    Attributes:
        table: By `size`: the top circuit's faithfulness with its interval, and the mean of the `random` circuits.
        random: The random circuits' faithfulness, `[control, size]`.
        is_held_out: Whether the pictures are others than those that made the ranking.
        differs_p: The p-value that the pairs' answers differ in the same direction as those of the ranking.
    """

    table: pd.DataFrame
    random: Float[np.ndarray, "control size"]
    heads: int
    is_held_out: bool
    pairs: Pairs
    differs_p: float

    title = "The faithfulness of the top circuits"

    def statements(self) -> Iterator[str]:
        yield from self.pairs.caveats()
        kept = (f"{r.Index} keep {r.value:.0%}, and random ones {r.random:.0%}" for r in self.table.itertuples())
        yield f"Of {self.heads} heads, the top {'; '.join(kept)}."
        if self.differs_p <= tk.ALPHA:
            yield f"The ranking {self.judged('beats chance', 'is not shown to beat chance')}."
        else:
            yield "The ranking is tested only on five or more pairs whose answers differ the same way as its own."
        if not self.is_held_out:
            yield "These pictures also made the ranking, which flatters it."

    def draw(self, axes: list[Axes]) -> None:
        (ax,), sizes = axes, self.table.index
        tk.control_lines(ax, sizes, self.random, "circuits")
        tk.band(ax, sizes, self.table, tk.EFFECT, "top circuit")
        ax.set(xscale="log", xlabel="heads in the circuit", ylabel="share of the difference that is kept")
        ax.set_xticks(sizes, sizes)
        ax.minorticks_off()
        tk.legend_below(axes)
