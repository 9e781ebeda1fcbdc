"""Does the model use a direction? Project it out by degrees, and watch what the answer loses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from scipy import stats

import vlmscope as vs
from vlmscope import ops
from vlmscope.fit.columns import groups_for
from vlmscope.fit.significance import FIRST_CONTROLS, matched_halves
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.directions import MEANS, PROBE, TOKENS, WHERE, WHOLE, Concept, Following
from vlmscope.studies.toolkit.answers import answer_read
from vlmscope.studies.toolkit.nuisances import Nuisances, Within, find_nuisances, strata_of
from vlmscope.studies.toolkit.sites import at_site, blocks_after

Doses = Mapping[str, Sequence[float]]
"""For each of a concept's directions. 0 and 1 are always added."""
Rows = Int[np.ndarray, " row"]
Run = Callable[[Rows, list[ops.Op]], Mapping[str, Float[np.ndarray, "row edit"]]]
"""Makes each of some edits to some samples, and returns the outcomes by name. The last one is tested."""

DOSES = (0.0, 0.25, 0.5, 0.75, 1.0)
ERRORS = 8
NEGLIGIBLE_SHARE = 0.1
_ROUNDING = 1e-4
"""A smaller separation, in logits, may follow the batches rather than the classes."""
_COLUMNS = ["outcome", "removed", "dose", "value", "low", "high"]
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
    controls: int = ERRORS,
    seed: int = 0,
    within: Within = None,
) -> DoseResponse:
    """Directional ablation: remove a concept's direction by degrees, and measure what the answer loses.

    Each visual token becomes `h - dose * ((h - center) . u) u`, for the probe's direction and for the difference of the
    class means (Elazar et al., 2021; Arditi et al., 2024). The latter is tested. The null is that the true difference
    does nothing, and that the loss comes from the error of its estimate, so the controls are such errors. A loss beyond
    them shows that the answer depends on this direction at this site. No loss does not show that the concept is unused.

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
        controls: How many errors of the estimate are drawn. Where there are enough samples, each runs on half of them.
        seed: For whatever is drawn at random: splits, controls and intervals.
        within: One or several columns to hold fixed. By default, those that were held for `acts`, or else those that
            predict the label. With False none is held.

    Returns:
        The loss at each dose, with its interval and p-value.
    """
    data = model.sample_frames(data)
    labels = acts[label].values
    prompts = acts["prompt"].values if "prompt" in acts.coords else None
    members = groups_for(acts, groups, labels)
    twins = acts["twin"].values if "twin" in acts.coords else None

    def design_with(strata: Any) -> tk.Design:
        return tk.Design(labels, members, prompts, seed=seed, within=strata, twins=twins)

    data = tk.held_out(data, probes, label)
    columns = {str(name): cells.values for name, cells in acts.coords.items() if cells.dims == ("sample",)}
    if within in (None, True) and "within" in columns:
        nuisances = Nuisances(tuple(acts.attrs.get("held", "within").split(", ")))
        held = {"within": columns["within"]}
    else:
        nuisances = find_nuisances(columns, label, within, design_with, groups)
        nuisances.require_separable()
        held = {name: columns[name] for name in nuisances.held}
    # One set of bins serves the training samples and the tested ones.
    both = {name: np.concatenate([cells, _of_the_samples(data, name, columns)]) for name, cells in held.items()}
    strata = strata_of(both, len(labels))
    data = data.assign(within=strata and strata[len(labels) :])

    train = np.array(probes.split) == "train"
    training = design_with(strata and strata[: len(labels)])[train]
    concept = Concept.of(at_site(acts, site)[train], training, probes, site)

    design = tk.design_of(data, label, groups, seed)
    model = tk.without_thinking(model, data) if answer else model
    fitted = Fitted(probes, acts, labels, groups)
    found = ablate(model, data, design, concept, fitted, answer, {MEANS: doses, PROBE: doses}, controls)
    return replace(found, nuisances=nuisances)


def _of_the_samples(data: vs.Samples, name: str, recorded: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return their own column, or else what was recorded with the activations of the same pictures."""
    if name in data:
        return data[name]
    known = dict(zip(recorded.get("picture_id", ()), recorded[name], strict=False))
    if not known.keys() >= set(data.picture_ids()):
        raise ValueError(f"The column {name!r} is held fixed, and these samples lack it. Add it, or pass within=False.")
    return np.array([known[picture] for picture in data.picture_ids()])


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
    doses: Doses,
    controls: int,
) -> DoseResponse:
    later = [s for s in blocks_after(model, concept.site) if s in fitted.probes.sites]
    pooled = ops.Mean() >> ops.Score(fitted.probes)
    reads = {f"probe at {later[-1]}": vs.Read(later[-1], TOKENS[concept.where], pooled)} if later else {}
    if answer:
        reads["answer"] = answer_read(answer)
    if not reads:
        raise ValueError(f"Nothing after {concept.site} could show a loss. Give an answer, or probes at later blocks.")

    def run(rows: Rows, edits: list[ops.Op]) -> dict[str, np.ndarray]:
        edit = vs.Edit(concept.site, TOKENS[concept.where], vs.Sweep("arm", edits))
        result = model.run(vs.Graph(edit, **reads), data[rows])
        return {name: result[name].values.astype(float) for name in reads}

    judged = judge_removal(design, concept, run, doses, controls)
    rows = [row for dose in checked_doses(doses[MEANS]) for row in _probe_scores(fitted, concept, dose)]
    scores = pd.DataFrame(rows, columns=_COLUMNS)
    return replace(judged, table=pd.concat([judged.table, scores], ignore_index=True))


def _run_beside_controls(
    design: tk.Design, edits: list[ops.Op], controls: list[ops.Op], run: Run
) -> tuple[dict[str, Float[np.ndarray, "sample edit"]], Float[np.ndarray, " control"]]:
    """Return every outcome under the edits, and how much of the last outcome's separation each control takes.

    The first edit is the baseline. It is in every run, because in 16 bits each run rounds differently.
    """
    turns = matched_halves(design.groups, design.strata, design.truth)
    if not all(len(rows) and _could_be_tested(design[rows]) for rows in turns):
        turns = [np.arange(len(design))]

    outcomes: dict[str, np.ndarray] = {}
    losses = np.zeros(len(controls))
    for turn, rows in enumerate(turns):
        own = slice(turn, None, len(turns))
        result = run(rows, [*edits, *controls[own]])
        for name, values in result.items():
            outcomes.setdefault(name, np.zeros((len(design), len(edits))))[rows] = values[:, : len(edits)]
        *_, tested = result.values()
        losses[own] = design[rows].difference(tested[:, :1] - tested[:, len(edits) :])
    return outcomes, losses


def _could_be_tested(design: tk.Design) -> bool:
    """Say whether each class has enough groups that can be compared with the other class."""
    can_be_compared = design.weights.any(1)
    return bool(can_be_compared.any()) and design[can_be_compared].rarest >= FEWEST_GROUPS


def judge_removal(design: tk.Design, concept: Concept, run: Run, doses: Doses, controls: int) -> DoseResponse:
    """Remove a concept's directions by degrees, and judge whether the concept is used.

    The outcome must follow the label, and the loss must hold over the samples and beyond the direction's error.
    """
    if controls < 2:
        raise ValueError(f"It takes at least two controls to measure the direction's error, not {controls}.")
    cases = sorted((dose, name) for name, given in doses.items() for dose in checked_doses(given))
    arms = {(name, dose): concept.removals(dose)[name] for dose, name in cases if dose or name == MEANS}
    arms[WHOLE, 1.0] = ops.Replace(concept.center)

    u = concept.directions[MEANS]
    length = float(concept.difference.norm())
    # The ablation moves a token by a multiple of the estimate, of which the same multiple of its error is a part.
    errors = [ops.Displace(u, e, concept.center, float(e.norm()) / length) for e in concept.errors(controls) if e.any()]
    drawn = tk.control_directions(concept.residuals, FIRST_CONTROLS, design.seed)
    stretched = [ops.Displace(u, r, concept.center) for r in drawn]
    outcomes, by_control = _run_beside_controls(design, list(arms.values()), [*stretched, *errors], run)

    # At a dose of 0 the two directions have one arm.
    columns = {(PROBE, 0.0): 0} | {arm: column for column, arm in enumerate(arms)}
    rows = [
        (name, *arm, *design.contrast(values[:, column]))
        for name, values in outcomes.items()
        for arm, column in columns.items()
    ]
    *_, outcome = outcomes
    before, removed, replaced = (outcomes[outcome][:, columns[arm]] for arm in [(MEANS, 0), (MEANS, 1), (WHOLE, 1)])

    follows = concept.follows or Following.of(design, before)
    follows_p = follows.p if abs(design.difference(before)) > _ROUNDING else 1.0
    lost = follows.sign * (before - removed)
    loss = design.contrast(lost)
    separation = design.contrast(follows.sign * before)
    random, by_error = np.split(follows.sign * by_control, [len(stretched)])

    deviation = np.sqrt(np.square(by_error).sum() / controls) + _ROUNDING
    degrees = 1 / (1 / controls + 1 / max(concept.design.independent - 2, 1))
    # The validation samples have chosen the site, perhaps for an error that is large there.
    comparisons = 1 if concept.candidates is None else len(concept.candidates)
    beyond_error = min(comparisons * float(stats.t.sf(loss.value / deviation, degrees)), 1.0)
    p = max(follows_p, design.exceeds_zero(lost), beyond_error if np.isfinite(loss.value) else 1.0)

    total = separation.value if separation.value > 0 else np.nan
    share = loss.value / total
    over_samples = design.contrast(lost - np.nan_to_num(share) * follows.sign * before)
    half = np.hypot(over_samples.high - over_samples.value, stats.t.ppf(0.975, degrees) * deviation) / total
    return DoseResponse(
        p,
        site=concept.site,
        where=concept.where,
        direction=MEANS,
        loss=loss,
        separation=separation,
        share=float(share),
        share_interval=(float(share - half), float(share + half)),
        whole_share=float(design.difference(follows.sign * (before - replaced)) / total),
        sign=follows.sign,
        random=tuple(random.tolist()),
        errors=tuple(by_error.tolist()),
        follows_p=follows_p,
        ignores_label=follows.is_negligible and follows_p > tk.ALPHA,
        samples=len(design),
        groups=design.comparable,
        candidates=concept.candidates,
        table=pd.DataFrame(rows, columns=_COLUMNS),
        outcome=outcome,
    )


def checked_doses(given: Sequence[float]) -> list[float]:
    doses = sorted({0.0, 1.0, *given})
    if doses[0] < 0 or doses[-1] > 1:
        raise ValueError(f"Doses run from 0, unedited, to 1, fully removed, and these are {doses}.")
    return doses


def _probe_scores(fitted: Fitted, concept: Concept, dose: float) -> Iterator[Any]:
    """Yield the same probe's test score, and a new one's. The edit is affine, so it can follow the pooling."""
    probes, acts, labels, groups = fitted
    acts = (acts.sel(site=concept.site) if "site" in acts.dims else acts).dropna("feature")
    split = np.array(probes.split)
    for name, edit in concept.removals(dose).items():
        edited = edit(torch.tensor(acts.values))
        scores = vs.fit_probes(acts.copy(data=edited.numpy()), labels, split, groups, shuffles=0).scores
        yield "refitted probe", name, dose, *tk.Estimate.of(scores.set_index("metric").loc["kappa"])
    # At a full dose the output is a constant, and rounding keeps its float noise from deciding the class.
    says = ops.Score(probes, concept.site)(edited).round(decimals=3).numpy()
    test = split == "test"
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
        share_interval: Its 95% interval, with the errors of the test samples and of the direction.
        whole_share: The share that replacing the tokens with their mean removes.
        errors: The losses by errors of the direction's estimate, which the test is against.
        random: The losses by random changes as large as the ablation. They show how specific the direction is.
        follows_p: The p-value of the unedited outcome differing between the classes.
        ignores_label: Whether it is shown to differ by under 0.3 deviations or 0.05 logits.
        candidates: If the site was chosen on validation data, the losses there, or NaN for those not needed.
    """

    site: str
    where: str
    direction: str
    loss: tk.Estimate
    separation: tk.Estimate
    share: float
    share_interval: tuple[float, float]
    whole_share: float
    sign: float
    random: tuple[float, ...]
    errors: tuple[float, ...]
    follows_p: float
    ignores_label: bool
    samples: int
    groups: int
    candidates: pd.DataFrame | None
    table: pd.DataFrame
    outcome: str
    nuisances: Nuisances = field(default_factory=Nuisances)

    title = "Removing the concept's direction"

    @property
    def is_negligible(self) -> bool:
        """Whether the answer follows the label, and is shown to lose under a tenth of that with the direction."""
        return bool(self.follows_p <= tk.ALPHA and self.share_interval[1] < NEGLIGIBLE_SHARE)

    def statements(self) -> Iterator[str]:
        yield from self._about_the_loss()
        yield from self.nuisances.statements()

    def _about_the_loss(self) -> Iterator[str]:
        if self.groups < FEWEST_GROUPS:
            yield f"With {self.groups} independent test samples, a loss in the {self.outcome} cannot be judged."
            return
        if self.ignores_label:
            yield f"The {self.outcome} is shown to be about the same for both classes, so it has nothing to lose."
            return
        if self.follows_p > tk.ALPHA or np.isnan(self.share):
            yield f"The {self.outcome} is not shown to follow the label (p = {self.follows_p:.2g}), so no loss counts."
            return
        yield (
            f"Removing the {self.direction} from {WHERE[self.where]} at {self.site} takes away "
            f"{tk.Estimate(self.share, *self.share_interval):.0%} of the {self.outcome}'s separation, which is "
            f"{self.separation.value:.2f} logits on {self.samples} test samples"
            f"{' and the wrong way round' if self.sign < 0 else ''}."
        )
        yield f"The loss {self.judged('exceeds', 'is not shown to exceed')} what the direction's own error could cause."
        shares = np.array(self.random) / self.separation.value
        yield (
            f"Replacing those tokens whole takes {self.whole_share:.0%}, and random changes as large as the removal "
            f"{shares.min():.0%} to {shares.max():.0%}."
        )
        if self.where == "last":
            yield "No direction of the visual tokens did as well. At the last token, this one is the answer itself."
        if self.outcome != "answer":
            yield "Part of a loss in a later probe is the edit itself, carried along the residual stream."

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
        left = self.sign * (self.separation.value - np.array(self.errors))
        tested.plot(np.full(len(left), 1.1), left, "_", color=tk.FOURTH, ms=7, label="errors of the direction")
        tested.set(title=f"The {self.outcome}, on test data", ylabel="separation of the classes (logits)")
        same = self.table[self.table["outcome"] == "same probe"]
        refitted.plot(same["dose"], same["value"], "--", color=tk.SECOND, label="same probe, not refitted")
        refitted.set(title=f"A refitted probe at {self.site}", ylabel="score: 0 chance, 1 perfect")
        if self.candidates is not None:
            table = self.candidates.dropna(subset=MEANS)
            for name in (MEANS, WHOLE):
                chosen[0].plot(table[name], "o", color=_COLOURS[name])
            names = table["site"] + ", " + table["where"]
            chosen[0].set_xticks(table.index, names, rotation=40, ha="right", rotation_mode="anchor")
            chosen[0].axhline(0, color="black", linewidth=0.6)
            chosen[0].set(title="Sites, on validation data", ylabel="separation lost (logits)")
        tk.legend_below(axes)
