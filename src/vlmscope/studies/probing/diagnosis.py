"""Why does the model fail: is the concept missing from its last layer, there and not used, or asked for badly?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope.fit.readability import ceiling, decided, held_out_outputs, nearest_class
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing.answers import Classes, model_answers
from vlmscope.studies.probing.concept_flow import ConceptFlow
from vlmscope.studies.probing.logit_probe import LogitProbe, fit_logit_probe
from vlmscope.studies.toolkit.answer_words import instruction_for
from vlmscope.studies.toolkit.nuisances import Nuisances
from vlmscope.studies.toolkit.sites import PARTS, at_site, part_of

GOOD = 0.8
_READERS = {
    "model": ("the model's answer", tk.SECOND),
    "reworded": ("with the standard instruction", tk.FIFTH),
    "shifted": ("without its bias toward one answer", tk.THIRD),
    "last_token": ("probe on the token that answers", tk.EFFECT),
    "logit_probe": ("sparse probe on the logits", tk.FOURTH),
    "logit_null": ("the same, with shuffled labels", tk.CONTROL),
}


def diagnose(model: vs.Model, flow: ConceptFlow, good: float = GOOD) -> Diagnosis:
    """Tell a perceptual failure from a cognitive one, by comparing the answers with probes at the final norm.

    The terms are those of "Probing Visual Concepts in Lightweight Vision-Language Models for Automated Driving". A
    failure is one of wording if the standard instruction removes it; cognitive if a probe on the token that answers
    beats the model; and perceptual if more samples would not let a linear probe succeed there, although probes do read
    the concept elsewhere. A concept that is held nonlinearly counts as absent.

    Args:
        model: The model to study.
        flow: What `concept_flow` returned.
        good: The chance-corrected accuracy that counts as success.

    Returns:
        A verdict for each of the flow's subsets.
    """
    judged = verdicts(flow, good)
    others = {}
    sparse = None
    assert flow.answers
    prompts = flow.data.cells("prompt")
    instruction = instruction_for(flow.answers.words)
    if any(entry.verdict != "fine" for entry in judged) and not all("answer " in text.lower() for text in prompts):
        rows = flow._folds_in_turn >= 0
        others["reworded"] = np.full(len(prompts), -1)
        asked = flow.data.assign(prompt=[f"{text} {instruction}" for text in prompts])[rows]
        others["reworded"][rows] = model_answers(model, asked, flow.label, flow.answers.words, 4).choice
        judged = verdicts(flow, good, others)
    if any(entry.verdict == "cognitive" for entry in judged):
        sparse = fit_logit_probe(flow, model.processor.tokenizer)
        judged = verdicts(flow, good, others | {"logit_probe": sparse.predicted, "logit_null": sparse.null})
    return Diagnosis(judged, sparse, good, instruction, Nuisances(flow.nuisances.held))


def verdicts(flow: ConceptFlow, good: float = GOOD, others: Mapping[str, Classes] | None = None) -> list[Verdict]:
    """Diagnose each subset. `others` has the answers of further readers, by their names in `Verdict.scores`."""
    if flow.answers is None:
        raise ValueError("An image encoder gives no answer, so there is no failure to diagnose.")
    if not 0 < good <= 1:
        raise ValueError(f"good is a chance-corrected accuracy above 0 and up to 1, not {good}.")
    answers = flow.answers
    final = flow.features.sites[-1]
    judged = []
    features = {"last_token": at_site(flow.reads["last"], final)}
    features["probe"] = flow.features.at_site(flow.reads, flow.features.poolings[0], final)
    by_reader = {"model": answers.choice, "greedy": answers.greedy, "constrained": answers.constrained}
    by_reader |= others or {}
    for subset in flow.subsets:
        rows = flow.subset_of == subset
        tested = rows & (flow._folds_in_turn >= 0)
        choices = {name: classes[tested] for name, classes in by_reader.items()}
        choices["shifted"] = decided(answers.log_probs.values[tested], flow.design[tested])
        held = {name: values[rows] for name, values in features.items()}
        verdict = judge(flow.design[rows], flow._folds_in_turn[rows], held, choices, good, len(flow.subsets))
        column = flow.nuisances.inseparable
        if column:
            verdict = replace(verdict, verdict="undecided", reason=f"the label cannot be told from {column!r}")
        elif verdict.verdict == "perceptual" and not flow.profile.significant:
            verdict = replace(verdict, verdict="undecided", reason="no probe reads the concept anywhere, as with noise")
        elif verdict.verdict == "perceptual":
            verdict = replace(verdict, lost_in=_lost_in(flow.profile.table, flow._name(subset)))
        judged.append(replace(verdict, subset=subset, name=flow._name(subset)))
    return judged


def judge(
    design: tk.Design,
    folds: np.ndarray,
    features: Mapping[str, np.ndarray],
    answers: Mapping[str, Classes],
    good: float = GOOD,
    comparisons: int = 1,
) -> Verdict:
    """Diagnose one subset, from the features of the `last_token` and the whole `probe`, and each reader's answers."""
    tested = design[folds >= 0]
    by_reader = dict(answers)
    ceilings = []
    for name, values in features.items():
        outputs = held_out_outputs(values, design._columns(design.truth), folds)
        by_reader[name] = (nearest_class if len(design.classes) > 2 else decided)(outputs, tested)
        ceilings.append(_ceiling(design, folds, outputs, values.shape[1]))
    scores = {name: tested.accuracy(classes) for name, classes in by_reader.items()}
    # The formula is that of two classes. It falls short where a middle class lies between two others.
    if len(design.classes) > 2:
        ceilings += [_ceiling_of_pairs(design, folds, values) for values in features.values()]
    ceilings += [scores[name].value for name in features]
    gains = {
        name: tested._columns(classes) - tested._columns(by_reader["model"]) for name, classes in by_reader.items()
    }
    p = {name: min(comparisons * tested.exceeds_zero(gain), 1.0) for name, gain in gains.items()}
    holds = comparisons * tk.readability([("last", features["last_token"])], design, folds)["p"].item()
    gap = tested.contrast(gains["last_token"])
    model = scores["model"]
    silent = np.mean(by_reader["greedy"] < 0)

    def succeeds(name: str) -> bool:
        return name in scores and scores[name].value >= good and scores[name].low > good / 2

    verdict = "undecided"
    reason = "the intervals allow more than one verdict; twice the samples would narrow them"
    if tested.independent < FEWEST_GROUPS:
        reason = f"{tested.independent} independent test samples are too few to tell; add samples"
    elif succeeds("model"):
        verdict = "fine"
        reason = "the model answers well"
    elif succeeds("reworded") and p["reworded"] <= tk.ALPHA:
        verdict = "wording"
        reason = "the standard instruction alone removes the failure; ask with it"
    elif silent > 0.5:
        reason = f"{silent:.0%} of the model's texts name no answer; reword the question, or name its answers"
    elif design.is_confounded:
        reason = "a probe could read the label from the question; ask each question about pictures of every class"
    elif max(holds, p["last_token"]) <= tk.ALPHA and gap.value >= 1 - scores["last_token"].value:
        verdict = "cognitive"
        reason = "the token that answers holds the concept, and the answers fall short of it"
    elif max(*ceilings, model.high) < good:
        verdict = "perceptual"
        reason = "more samples would not let a linear probe read the concept in the last layer"
    elif max(holds, p["last_token"]) <= tk.ALPHA:
        reason = "the answers fall short of a probe, and the probe further short of perfect, so it may be of both kinds"
    elif succeeds("probe") and holds > tk.ALPHA:
        reason = "only the visual tokens are seen to hold the concept at the end; try attention_knockout"
    facts = len(tested), tested.independent, float(silent), max(ceilings), min(max(holds, p["last_token"]), 1.0)
    return Verdict(verdict, reason, scores, gap, *facts)


def _ceiling(design: tk.Design, folds: np.ndarray, outputs: np.ndarray, width: int) -> float:
    """Return the most that a probe on so many features could score, from its held-out outputs."""
    tested = design[folds >= 0]
    score = tested._ranking_interval(tested._ranking(tested.truth[:, None], outputs[:, None])[0])
    return ceiling(score, width, design[folds != 0])


def _ceiling_of_pairs(design: tk.Design, folds: np.ndarray, features: np.ndarray) -> float:
    """Bound any probe's score. None tells a class from all others better than from the one that is most like it."""
    count = len(design.classes)
    right = np.ones((count, count))
    for first, second in combinations(range(count), 2):
        rows = np.isin(design.truth, [first, second])
        pair = tk.Design(design.truth[rows], design.groups[rows], within=design.strata[rows])
        tested = pair[folds[rows] >= 0]
        if len(set(tested.truth)) < 2 or not np.any(folds[rows] != folds[rows].max()):
            continue
        outputs = held_out_outputs(features[rows], pair._columns(pair.truth), folds[rows])
        best = _ceiling(pair, folds[rows], outputs, features.shape[1])
        right[first, second] = right[second, first] = (1 + best) / 2
    # Two classes share their errors as a probe likes, so those of a pair are certain only for one of them.
    accuracy = 1 - (1 - np.nan_to_num(right, nan=1).min(1)).mean() / 2
    return float((accuracy - 1 / count) / (1 - 1 / count))


def _lost_in(table: pd.DataFrame, subset: str) -> str:
    """Name the part that passes on the least of what it is given. The picture itself counts as a perfect score."""
    rows = table[table["subset"] == subset]
    scores = rows["value"].where(rows["p"] <= tk.ALPHA, 0).groupby(rows["site"], sort=False).max()
    # A probe that fails at one site says little if a later one succeeds.
    passed = scores[::-1].cummax()[::-1].groupby(part_of, sort=False).last()
    return PARTS[(passed.shift(fill_value=1) - passed).idxmax()]


@dataclass(frozen=True)
class Verdict:
    """For one subset. Each reader's score is also an attribute."""

    verdict: str
    reason: str
    scores: dict[str, tk.Estimate]
    """Of the `model`, by `greedy` and `constrained` decoding, `shifted` and `reworded`; of probes on the `last_token`
    and on it with the visual tokens (`probe`); and of the `logit_probe`, with its `logit_null`."""
    gap: tk.Estimate
    """`last_token` less `model`."""
    samples: int
    groups: int
    unanswered: float
    ceiling: float
    """The most that a linear probe at the final norm could score with any number of samples."""
    p: float
    """That the token that answers holds more of the concept than the answers show."""
    subset: Any = None
    name: str = ""
    lost_in: str | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in (*_READERS, "probe", "greedy", "constrained"):
            raise AttributeError(name)
        return self.scores.get(name)


@dataclass(frozen=True, repr=False)
class Diagnosis(tk.Finding):
    """Why a model fails on a concept, if it does, from `diagnose`.

    Attributes:
        verdicts: For each subset: its `verdict`, the `reason`, and each reader's `scores` with their intervals.
        logit_probe: If any failure is cognitive, a sparse probe on the logits, whose `tokens` are those that it keeps.
    """

    verdicts: list[Verdict]
    logit_probe: LogitProbe | None
    good: float
    instruction: str
    nuisances: Nuisances

    title = "Why the model fails, if it does"

    @property
    def table(self) -> pd.DataFrame:
        """A row per subset, with the gap's interval. `verdicts` has all the intervals."""
        rows = [
            {name: value for name, value in vars(entry).items() if name not in ("scores", "name")}
            | {name: score.value for name, score in entry.scores.items()}
            | dict(zip(["gap", "gap_low", "gap_high"], entry.gap, strict=True))
            for entry in self.verdicts
        ]
        return pd.DataFrame(rows).set_index("subset")

    def statements(self) -> Iterator[str]:
        for entry in self.verdicts:
            yield (
                f"{entry.name.capitalize()}: {entry.verdict}, since {entry.reason}. The model scores "
                f"{entry.model:.2f}, without its bias toward one answer {entry.shifted.value:.2f}, and a probe on "
                f"its last token {entry.last_token:.2f}."
            )
            if entry.reworded:
                yield f"With “{self.instruction}” the model scores {entry.reworded:.2f}."
            if entry.lost_in:
                yield f"No probe could pass {entry.ceiling:.2f}, and most is lost in the {entry.lost_in}."
            if entry.logit_probe:
                sparse = entry.logit_probe.value
                null = entry.logit_null.value
                yield f"A sparse probe on the logits scores {sparse:.2f}, and {null:.2f} with shuffled labels."
        yield from self.nuisances.statements()

    @property
    def panels(self) -> int:
        return 1 + bool(self.logit_probe)

    def draw(self, axes: list[Axes]) -> None:
        ax = axes[0]
        x = np.arange(len(self.verdicts))
        readers = {name: style for name, style in _READERS.items() if name in self.verdicts[0].scores}
        for offset, (name, (label, colour)) in enumerate(readers.items()):
            value, low, high = np.array([entry.scores[name] for entry in self.verdicts]).T
            place = x + 0.12 * (offset - (len(readers) - 1) / 2)
            ax.errorbar(place, value, np.abs([value - low, high - value]), fmt="o", ms=5, color=colour, label=label)
        ax.axhline(0, color="black", linewidth=0.6)
        ax.axhline(self.good, color=tk.CONTROL, linewidth=0.8, linestyle="--", label="counts as success")
        ax.set_xticks(x, [f"{entry.name}\n{entry.verdict}" for entry in self.verdicts])
        ax.set(xlim=(-0.5, len(x) - 0.5), ylabel="score: 0 chance, 1 perfect")
        tk.legend_below([ax], columns=4)
        if self.logit_probe:
            self.logit_probe.draw(axes[1])
