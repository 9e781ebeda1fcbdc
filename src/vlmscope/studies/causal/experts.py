"""Which of a mixture's experts serve the picture, which serve the text, and what does removing them cost?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import PercentFormatter
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.significance import FIRST_CONTROLS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.output import Output
from vlmscope.studies.causal.ranking import names_of, top_circuit
from vlmscope.studies.toolkit.sites import block_of
from vlmscope.studies.toolkit.splits import require_pictures

_SIGNS = {"picture": 1, "text": -1}


@ops.op
def is_chosen(weights: Float[Tensor, "*batch expert"]) -> Float[Tensor, "*batch expert"]:
    return (weights != 0).to(weights.dtype)


def expert_usage(
    model: vs.Model,
    data: vs.Samples,
    answer: ops.Op | None = None,
    counts: Sequence[int] | None = None,
    controls: int = FIRST_CONTROLS,
    seed: int = 0,
) -> ExpertUsage:
    """Count how often each expert is chosen for the picture's tokens and for the text's, and ban those that lean most.

    In each block the experts that lean most to the picture are banned, then those that lean most to the text, and then
    as many at random. The routers send their tokens to the next best. The text includes the chat template's own words.
    That an expert is chosen does not show that it is needed, which is what the cost is for.

    Args:
        model: A vision-language model whose LLM is a mixture of experts.
        data: Samples with a picture and a prompt.
        answer: An op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, whose change is the cost. By
            default the cost is the KL divergence of the next token.
        counts: How many experts of each block to ban. By default the powers of two up to a quarter of them.
        controls: How many random sets of each count.
        seed: For whatever is drawn at random: controls and intervals.

    Returns:
        Each expert's shares of the tokens, and the costs.
    """
    sites = [site for site in model.sites() if site.startswith("llm") and site.endswith(".experts")]
    if not sites:
        raise ValueError(f"{model.name} has no site llm.N.experts, so it is no mixture of experts that vlmscope knows.")
    data = model.sample_frames(data)
    require_pictures(data)
    bootstrap = tk.Bootstrap(tk.linked_groups(data), seed)

    output = Output(tk.without_thinking(model, data), data, answer)
    share = is_chosen() >> ops.Mean()
    graph = vs.Graph(picture=vs.Read(sites, tokens.visual, share), text=vs.Read(sites, tokens.text, share))
    reads = model.run(graph + vs.Graph(output=output.read), data)
    shares = {kind: reads[kind].values.reshape(len(data), len(sites), -1) for kind in _SIGNS}
    leans = shares["picture"] - shares["text"]
    experts = leans.shape[-1]

    index = pd.MultiIndex.from_product([sites, range(experts)], names=["site", "unit"])
    table = pd.DataFrame(map(bootstrap.mean, leans.reshape(len(data), -1).T), index)
    table = table.assign(**{kind: shares[kind].mean(0).ravel() for kind in _SIGNS}).reset_index()

    spare = experts - round(shares["text"][0, 0].sum())
    powers = [2**power for power in range(max(experts.bit_length() - 2, 1))]
    counts = sorted(set(counts or powers))
    if counts[0] < 1 or counts[-1] > spare or controls < 1:
        raise ValueError(f"From 1 to {spare} of a block's {experts} experts can be banned, with at least one control.")
    generator = np.random.default_rng(seed)
    priorities = [sign * leans.mean(0) for sign in _SIGNS.values()]
    priorities += [generator.random(leans.shape[1:]) for _ in range(controls)]
    ranks = np.argsort(np.argsort(-np.array(priorities), kind="stable"))

    banned = model.run(vs.Graph(_bans(sites, ranks, counts), output=output.read), data)["output"]
    before = output.vectors(reads["output"].values, 1)
    costs = output.distance(before[:, None], output.vectors(banned.values, 2)).reshape(len(data), len(ranks), -1)
    rows = {
        (kind, count): bootstrap.mean(costs[:, number, place])
        for number, kind in enumerate(_SIGNS)
        for place, count in enumerate(counts)
    }
    cost = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["serving", "count"]))
    return ExpertUsage(table, cost, costs[:, len(_SIGNS) :].mean(0), output.measure, model)


def _bans(sites: list[str], ranks: Float[np.ndarray, "order block expert"], counts: list[int]) -> vs.Edit:
    """Return one sweep that bans, for each order of the experts, the first so many of each block."""
    routers = [f"{site.rpartition('.')[0]}.router" for site in sites]
    blocks = [block_of(site) for site in sites]
    chosen = [np.argwhere(order < count).tolist() for order in ranks for count in counts]
    pairs = [[(blocks[place], expert) for place, expert in places] for places in chosen]
    sweep = vs.Sweep("banned", dict(enumerate(pairs)))
    return vs.Edit(routers, tokens.all, ops.Replace(-np.inf), experts=sweep)


@dataclass(frozen=True, repr=False)
class ExpertUsage(tk.Finding):
    """Which experts serve the picture and which the text, from `expert_usage`.

    Attributes:
        table: By `site` and `unit`: the shares of the `picture`'s and of the `text`'s tokens that go to the expert, and
            as `value` the first less the second, with its interval from five samples on.
        cost: By what the experts are `serving` and their `count` in each block: the cost of banning them, with its
            interval.
        random: The cost of banning random ones, `[control, count]`.
        measure: What the cost is.
    """

    table: pd.DataFrame
    cost: pd.DataFrame
    random: Float[np.ndarray, "control count"]
    measure: str
    model: vs.Model

    title = "The experts that serve the picture and the text"
    panels = 2

    def circuit(self, k: int, serving: str = "picture") -> vs.Circuit:
        """Take the experts that lean most to one kind of token as a circuit, from whichever blocks.

        Args:
            k: How many.
            serving: "picture" or "text".

        Returns:
            The circuit, among all experts.
        """
        if serving not in _SIGNS:
            raise ValueError(f"Experts serve 'picture' or 'text', and not {serving!r}.")
        return top_circuit(self.model, self.table, k, _SIGNS[serving])

    def statements(self) -> Iterator[str]:
        for kind, other in [("picture", "text"), ("text", "picture")]:
            row = self.table.loc[[(_SIGNS[kind] * self.table["value"]).idxmax()]]
            shares = f"{row[kind].item():.0%} of the {kind}'s tokens and {row[other].item():.0%} of the {other}'s"
            yield f"The expert that leans most to the {kind} is {names_of(row)[0]}, with {shares}."
        count = self.cost.index[-1][1]
        picture, text = (tk.Estimate.of(self.cost.loc[kind, count]) for kind in _SIGNS)
        random = self.random[:, -1]
        yield (
            f"With {count} of each block's {self.table['unit'].nunique()} experts banned, the {self.measure} is "
            f"{picture:.2g} for the picture's and {text:.2g} for the text's. For {len(random)} random sets it is "
            f"{random.min():.2g} to {random.max():.2g}."
        )

    def draw(self, axes: list[Axes]) -> None:
        usage, cost = axes
        sites = list(self.table["site"].unique())
        grid = self.table.pivot(index="unit", columns="site", values="value")[sites]
        shown = usage.imshow(grid, cmap="RdBu", norm=CenteredNorm(), aspect="auto", interpolation="nearest")
        tk.label_sites(usage, sites, 8)
        usage.set_ylabel("expert")
        usage.locator_params(axis="y", integer=True)
        label = "share of picture − share of text"  # noqa: RUF001
        usage.figure.colorbar(shown, ax=usage, label=label, pad=0.02, format=PercentFormatter(1, decimals=0))

        counts = self.cost.loc["picture"].index
        tk.control_lines(cost, counts, self.random, "sets")
        cost.plot(counts, self.random.T, ".", color=tk.CONTROL)
        for kind, colour in zip(_SIGNS, (tk.EFFECT, tk.SECOND), strict=True):
            tk.band(cost, counts, self.cost.loc[kind], colour, f"the {kind}'s experts")
        cost.set(xscale="log", xlabel="experts banned in each block", ylabel=self.measure)
        cost.set_xticks(counts, counts)
        cost.minorticks_off()
        tk.legend_below(axes)
