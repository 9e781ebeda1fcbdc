"""Does the model use a direction? Project it out by degrees, and watch what the answer loses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import ops
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.directions import MEANS, PROBE, TOKENS, WHERE, WHOLE, Concept, Run

Outcomes = Float[np.ndarray, " sample"]

DOSES = (0.0, 0.25, 0.5, 0.75, 1.0)
_ROUNDING = 1e-4
"""A smaller separation, in logits, may follow the batches rather than the classes."""
_COLOURS = {MEANS: tk.EFFECT, PROBE: tk.THIRD, WHOLE: "black"}


def dose_response(
    model: vs.Model,
    data: vs.Samples,
    probes: vs.Probes,
    site: str,
    acts: xr.DataArray,
    answer: ops.Op | None = None,
    label: str = "label",
    groups: str | None = None,
    doses: Sequence[float] = DOSES,
    controls: int = 2 * tk.CONTROLS + 1,
    seed: int = 0,
) -> DoseResponse:
    """Directional ablation: remove a concept's direction by degrees, and measure what the answer loses.

    Each visual token becomes `h - dose * ((h - center) . u) u`, for the probe's direction and for the difference of the
    class means (Elazar et al., 2021; Arditi et al., 2024). Whichever loses more is tested against controls that move
    each token just as far. A loss beyond them shows that the answer depends on this direction at this site. No loss
    does not show that the concept is unused.

    Args:
        model: The model to study.
        data: Only its held-out rows run: those that the probes were not fitted on, and that a `split` marks test.
        probes: Binary probes on the mean visual token.
        site: Where the direction is removed.
        acts: What the `probes` were fitted on, `[sample, site, feature]`.
        answer: An op on the last token's logits, such as `ops.LogitDiff`. With none, the last probe is the outcome.
        label: The column that holds each sample's class.
        groups: A further column whose rows are not independent, as in `vs.fit_probes`.
        doses: From 0, unedited, to 1, fully removed.
        controls: The most random directions. The smallest p-value is 2 / (controls + 1).
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        The loss at each dose, with its interval and p-value.
    """
    data = model.sample_frames(data)
    data, train = tk.held_out(data, probes, label), np.array(probes.split) == "train"
    labels, prompts = acts[label].values, acts["prompt"].values if "prompt" in acts.coords else None
    training = tk.Design(labels, np.arange(len(train)), prompts)[train]
    concept = Concept.of(tk.at_site(acts, site)[train], training, probes, site)
    design, model = tk.design_of(data, label, groups, seed), tk.without_thinking(model, data) if answer else model
    return ablate(model, data, design, concept, Fitted(probes, acts, labels, groups), answer, doses, controls)


class Fitted(NamedTuple):
    """Probes, with what they were fitted on."""

    probes: vs.Probes
    acts: xr.DataArray
    labels: np.ndarray
    groups: str | None = None


def ablate(
    model: vs.Model,
    data: vs.Samples,
    design: tk.Design,
    concept: Concept,
    fitted: Fitted,
    answer: ops.Op | None,
    doses: Sequence[float],
    controls: int,
) -> DoseResponse:
    doses, later = checked_doses(doses), [s for s in tk.blocks_after(model, concept.site) if s in fitted.probes.sites]
    pooled = ops.Mean() >> ops.Score(fitted.probes)
    reads = {f"probe at {later[-1]}": vs.Read(later[-1], TOKENS[concept.where], pooled)} if later else {}
    reads |= {"answer": tk.answer_read(answer)} if answer else {}
    if not reads:
        raise ValueError(f"Nothing after {concept.site} could show a loss. Give an answer, or probes at later blocks.")

    arms = {(name, dose): op for dose in doses for name, op in concept.removals(dose).items() if dose or name == MEANS}
    arms[WHOLE, 1.0] = ops.Replace(concept.center)
    edit = vs.Edit(concept.site, TOKENS[concept.where], vs.Sweep("arm", list(arms.values())))
    result = model.run(vs.Graph(edit, **reads), data)
    rows = [
        (outcome, *arm, *design.contrast(values))
        for outcome, read in result.items()
        for arm, values in zip([(PROBE, 0.0), *arms], read.values[:, [0, *range(len(arms))]].T, strict=True)
    ]
    rows += [row for dose in doses for row in _probe_scores(fitted, concept, dose)]
    table = pd.DataFrame(rows, columns=["outcome", "removed", "dose", "value", "low", "high"])

    outcome = list(reads)[-1]
    values = dict(zip(arms, result[outcome].values.T.astype(float), strict=True))
    removed = {name: values[name, dose] for name, dose in arms if dose == 1}
    run = concept.runner(model, data, reads[outcome])
    judged = judge_removal(design, concept, values[MEANS, 0.0], removed, run, controls)
    return replace(judged, table=table, outcome=outcome)


def judge_removal(
    design: tk.Design, concept: Concept, before: Outcomes, removed: Mapping[str, Outcomes], run: Run, controls: int
) -> DoseResponse:
    """The outcome must follow the label, the loss must hold over samples, and it must outrank the controls' losses."""
    follows_p, sign = concept.follows or (design.differs(before), np.sign(design.difference(before)))
    follows_p = follows_p if abs(design.difference(before)) > _ROUNDING else 1.0
    losses = {name: sign * (before - after) for name, after in removed.items()}
    comparisons = 1 if concept.chosen else len(concept.directions)
    direction = concept.chosen or max(concept.directions, key=lambda name: float(design.difference(losses[name])))
    loss, separation = design.contrast(losses[direction]), design.contrast(sign * before)
    holds = max(follows_p, min(comparisons * design.exceeds_zero(losses[direction]), 1))

    def lost_by(numbers: range) -> Float[np.ndarray, " control"]:
        u, drawn = concept.directions[direction], concept.controls(numbers, design.seed)
        # The controls have a baseline in their own run, as the direction has. In 16 bits each run rounds differently.
        outcomes = run([ops.ProjectOut(u, 0), *(ops.Displace(u, r, concept.center) for r in drawn)])
        return sign * design.difference(outcomes[:, :1] - outcomes[:, 1:])

    outranks, random = tk.rank_test(loss.value, lost_by, controls, comparisons, is_settled=holds > tk.ALPHA)
    total = separation.value if separation.value > 0 else np.nan
    share, whole_share = (float(design.difference(losses[name]) / total) for name in (direction, WHOLE))
    return DoseResponse(
        max(holds, outranks), concept.site, concept.where, direction, loss, separation, share, whole_share,
        float(sign), tuple(random.tolist()), follows_p, len(design), design.independent, concept.candidates,
    )  # fmt: skip


def checked_doses(given: Sequence[float]) -> list[float]:
    doses = sorted({0.0, 1.0, *given})
    if doses[0] < 0 or doses[-1] > 1:
        raise ValueError(f"Doses run from 0, unedited, to 1, fully removed, and these are {doses}.")
    return doses


def _probe_scores(fitted: Fitted, concept: Concept, dose: float) -> Iterator[Any]:
    """The same probe's test score, and a new one's. The edit is affine, so it can follow the pooling."""
    probes, acts, labels, groups = fitted
    acts, split = acts.sel(site=concept.site).dropna("feature"), np.array(probes.split)
    for name, edit in concept.removals(dose).items():
        edited = edit(torch.tensor(acts.values))
        scores = vs.fit_probes(acts.copy(data=edited.numpy()), labels, split, groups, shuffles=0).scores
        yield "refitted probe", name, dose, *tk.Estimate.of(scores.set_index("metric").loc["kappa"])
    # At a full dose the output is a constant, and rounding keeps its float noise from deciding the class.
    says, test = ops.Score(probes, concept.site)(edited).round(decimals=3).numpy(), split == "test"
    truth = (labels == probes.classes[1])[test].astype(int)
    yield "same probe", PROBE, dose, tk.metrics.kappa(truth, says[test], np.ones((1, len(truth))))[0], np.nan, np.nan


@dataclass(frozen=True, repr=False)
class DoseResponse(tk.Test):
    """What the answer loses when a concept's direction is removed, from `dose_response`.

    Attributes:
        table: By `outcome`, what was `removed`, and `dose`: the separation of the classes, or a probe's test score.
        site: Where the direction was removed.
        where: From which tokens: "visual" or "last".
        direction: The one that was tested.
        separation: The difference in the unedited outcome between the classes, in logits.
        loss: How much of that goes with the direction.
        share: The loss over the separation.
        whole_share: The share that replacing the tokens with their mean removes.
        random: The controls' losses.
        follows_p: The p-value of the unedited outcome differing between the classes.
        candidates: If the site was chosen on validation data, the losses there.
    """

    site: str
    where: str
    direction: str
    loss: tk.Estimate
    separation: tk.Estimate
    share: float
    whole_share: float
    sign: float
    random: tuple[float, ...]
    follows_p: float
    samples: int
    groups: int
    candidates: pd.DataFrame | None
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    outcome: str = "answer"

    title = "Removing the concept's direction"

    @property
    def sentence(self) -> str:
        if self.groups < tk.FEWEST_GROUPS:
            return f"With {self.groups} independent test samples, a loss in the {self.outcome} cannot be judged."
        if self.follows_p > tk.ALPHA:
            return f"The {self.outcome} is not shown to follow the label (p = {self.follows_p:.2g}), so no loss counts."
        shares = f", which is {self.share:.0%}; replacing them whole loses {self.whole_share:.0%}"
        shares = shares if self.separation.value > 0 else ""
        text = (
            f"On {self.samples} test samples the {self.outcome} separates the classes by {self.separation.value:.2f} "
            f"logits{', the wrong way round' if self.sign < 0 else ''}. Removing the {self.direction} from "
            f"{WHERE[self.where]} at {self.site} loses {self.loss:.2f}{shares}. {len(self.random)} random changes as "
            f"large lose {min(self.random):.2f} to {max(self.random):.2f}, so the loss "
            f"{self.judged('is beyond chance', 'is not shown to be beyond chance')}."
        )
        if self.where == "last":
            text += " No direction of the visual tokens did as well, and this one may be close to the answer itself."
        carried = "Part of a loss in a later probe is the edit itself, carried along the residual stream."
        return text if self.outcome == "answer" else f"{text} {carried}"

    def summary(self) -> dict[str, Any]:
        candidates = None if self.candidates is None else self.candidates.to_dict("records")
        return super().summary() | {"candidates": candidates}

    @property
    def panels(self) -> int:
        return 2 + (self.candidates is not None)

    def draw(self, axes: list[Axes]) -> None:
        *chosen, tested, refitted = axes
        for ax, outcome in [(tested, self.outcome), (refitted, "refitted probe")]:
            for name, rows in self.table[self.table["outcome"] == outcome].groupby("removed", sort=False):
                tk.band(ax, rows["dose"], rows, _COLOURS[name], name)
            ax.axhline(0, color="black", linewidth=0.6)
            ax.set_xlabel("dose")
        left = self.sign * (self.separation.value - np.array(self.random))
        tested.plot(np.full(len(left), 1.04), left, "_", color=tk.CONTROL, ms=7, label="random changes as large")
        tested.set(title=f"The {self.outcome}, on test data", ylabel="separation of the classes (logits)")
        same = self.table[self.table["outcome"] == "same probe"]
        refitted.plot(same["dose"], same["value"], "--", color=tk.SECOND, label="same probe, not refitted")
        refitted.set(title=f"A refitted probe at {self.site}", ylabel="score: 0 chance, 1 perfect")
        if (table := self.candidates) is not None:
            for name, colour in _COLOURS.items():
                chosen[0].plot(table[name], "o", color=colour)
            names = table["site"] + ", " + table["where"]
            chosen[0].set_xticks(table.index, names, rotation=40, ha="right", rotation_mode="anchor")
            chosen[0].set(title="Sites, on validation data", ylabel="separation lost (logits)")
        tk.legend_below(axes)
