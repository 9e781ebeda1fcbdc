"""Distributed alignment search: learn the subspace whose patching changes the answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.stats import wilson
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.directions import MEANS, PROBE, WHOLE, Concept
from vlmscope.studies.toolkit.answers import answer_read
from vlmscope.studies.toolkit.nuisances import Nuisances, Within, holding_fixed
from vlmscope.studies.toolkit.splits import classes_of

LEARNED = "learned subspace"
NOTHING = "no patch"
_CHANCE = 0.5


@ops.op(batched=True)
def squared_miss(answer: Float[Tensor, "*batch"], target: float, gap: float) -> Float[Tensor, "*batch"]:
    return ((answer - target) / gap).square()


def alignment_search(
    model: vs.Model,
    data: vs.Samples,
    answer: ops.Op | vs.Read,
    site: str,
    tokens: Any = tokens.last,
    label: str = "label",
    ranks: Sequence[int] = (1, 2, 4, 8),
    seed: int = 0,
    within: Within = None,
    **fit_options: Any,
) -> AlignmentSearch:
    """Distributed alignment search (DAS; Geiger et al., 2023): learn the subspace whose patching changes the answer.

    Samples of opposite classes swap their component in a subspace, which is trained so that each then gets the other's
    answer. The loss is the squared miss, since one that rewards overshooting would favour a subspace that reads the
    label from an unused direction. Interchange accuracy counts the donor's class, and not its answer: it is how often
    the answer lands on that class's side of the middle between the classes.

    DAS can fit almost anything, so the rank that validates best is tested on other pairs. Those are patched both ways,
    so an answer that does not follow the donor's class scores a half at most, however much the patch damages it. A
    subspace that passes can steer the answer; it may still be one that the unedited model makes little use of.

    Args:
        model: The model to study.
        data: The samples. Their `split`, `twin` and `group` columns are followed. Twins are paired.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        site: Where the subspace lies.
        tokens: The tokens that are patched.
        label: The column that holds the two classes.
        ranks: The subspaces' dimensions.
        seed: For whatever is drawn at random: splits, controls and intervals.
        within: One or several columns to hold fixed, so that only samples which agree in them are paired. By default,
            those that predict the label. With False none is held.
        **fit_options: For `model.fit`.

    Returns:
        Held-out interchange accuracy by rank, and the subspaces.
    """
    data = model.sample_frames(data)
    if len(classes_of(data, label)) != 2 or min(ranks, default=0) < 1:
        raise ValueError(f"Alignment search takes ranks of at least 1, and two classes in {label!r}.")
    data, nuisances = holding_fixed(data, label, within, None)
    nuisances.require_separable()
    design = tk.design_of(data, label, seed=seed)
    outcome = answer_read(answer)
    model = tk.without_thinking(model, data)
    split = tk.split_of(data, data[label], design.groups, seed)
    reads = model.run(vs.Graph(answer=outcome, acts=vs.Read(site, tokens, ops.Mean())), data)
    train = split == "train"
    probes = vs.fit_probes(reads["acts"], data[label], split, design.groups, shuffles=0)
    concept = Concept.of(reads["acts"].values[train], design[train], probes, probes.sites[0])
    low, high = reads["answer"][train].to_pandas().groupby(design.truth[train]).mean()
    if low == high:
        raise ValueError("The answer is the same for both classes, so there is nothing to interchange.")

    sides = [np.flatnonzero(split == side) for side in ("train", "val", "test")]
    pairs = np.vstack([rows[tk.paired(model, data[rows], [site], design[rows])] for rows in sides])
    rows = pairs.ravel()
    donors = pairs[:, ::-1].ravel()
    recipients = data[rows].assign(split=split[rows], target=reads["answer"].values[donors])
    others = data[donors]
    loss = squared_miss(vs.Column("target"), high - low)
    loss_read = replace(outcome, op=outcome.op >> loss if outcome.op else loss)

    width = len(concept.center)
    patches = {(NOTHING, 0): ops.Patch(others, dose=0), (WHOLE, width): ops.Patch(others)}
    patches |= {(name, 1): ops.Patch(others, u) for name, u in concept.directions.items()}
    subspaces = {}
    for rank in sorted(set(ranks)):
        graph = vs.Graph(vs.Edit(site, tokens, ops.Patch(others, vs.Learn(shape=(rank, width)))))
        patch = cast(ops.Patch, model.fit(graph, recipients, loss_read, seed=seed, **fit_options).edits[0].op)
        patches[LEARNED, rank] = patch
        subspaces[rank] = replace(concept.directions[PROBE], vector=torch.linalg.qr(patch.direction.T).Q.T)

    edit = vs.Edit(site, tokens, vs.Sweep("arm", list(patches.values())))
    answers = model.run(vs.Graph(edit, answer=outcome), recipients)["answer"].values
    taken = (answers - (low + high) / 2) * (high - low) > 0
    right = pd.DataFrame(taken == design.truth[donors, None], columns=pd.MultiIndex.from_tuples(patches))
    table = right.groupby(split[rows]).mean().T.rename_axis(["patched", "rank"])
    table = table.rename(columns={"test": "value", "val": "validation"})

    test = split[rows] == "test"
    groups = design.groups[pairs[:, 0]].repeat(2)[test]
    table[["low", "high"]] = [wilson(share, len(set(groups))) for share in table["value"]]
    rank = int(table["validation"][LEARNED].idxmax())
    p = tk.sign_test(right[LEARNED, rank].to_numpy()[test] - _CHANCE, groups, seed)
    return AlignmentSearch(p, table, site, rank, int(test.sum()), subspaces, concept.directions, nuisances)


@dataclass(frozen=True, repr=False)
class AlignmentSearch(tk.Test):
    """The subspaces that `alignment_search` has learned, and how well they interchange the answer.

    Attributes:
        table: By what is `patched` and its `rank`: interchange accuracy on test pairs (`value, low, high`), on
            `validation` pairs, and on the `train` pairs.
        rank: The lowest that validates best.
        subspaces: An orthonormal basis `[rank, d]` for each rank.
        directions: The probe's, and the difference of means.
    """

    table: pd.DataFrame
    site: str
    rank: int
    samples: int
    subspaces: dict[int, vs.Direction]
    directions: dict[str, vs.Direction]
    nuisances: Nuisances

    title = "Distributed alignment search"

    def statements(self) -> Iterator[str]:
        learned = tk.Estimate.of(self.table.loc[LEARNED, self.rank])
        yield (
            f"At {self.site}, patching a learned subspace of rank {self.rank} gives the answer of the donor's class in "
            f"{learned:.0%} of {self.samples} test samples, which "
            f"{self.judged('beats', 'is not shown to beat')} the half that chance gives."
        )
        others = self.table["value"].groupby("patched").first()
        yield (
            f"The probe's direction gives {others[PROBE]:.0%}, the difference of means {others[MEANS]:.0%}, the whole "
            f"activation {others[WHOLE]:.0%} and no patch {others[NOTHING]:.0%}."
        )
        yield from self.nuisances.statements()

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        ranks = list(self.subspaces)
        tk.band(ax, range(len(ranks)), self.table.loc[LEARNED], tk.EFFECT, LEARNED)
        ax.axhline(_CHANCE, color=tk.CONTROL, linewidth=0.8, label="chance")
        styles = {PROBE: (tk.THIRD, "--"), MEANS: (tk.SECOND, "-."), WHOLE: ("black", ":"), NOTHING: (tk.CONTROL, ":")}
        for name, (colour, style) in styles.items():
            ax.axhline(self.table["value"][name].item(), color=colour, linestyle=style, linewidth=1, label=name)
        ax.set_xticks(range(len(ranks)), map(str, ranks))
        ax.set(xlabel="rank", ylabel="held-out interchange accuracy", ylim=(-0.04, 1.04))
        tk.legend_below(axes, columns=3)
