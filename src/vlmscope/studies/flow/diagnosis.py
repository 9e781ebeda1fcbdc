"""Why does the model fail: is the concept missing from its last layer, or there and not used?"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vlmscope.fit import fit_probes
from vlmscope.fit.metrics import predicted_class
from vlmscope.fit.stats import Estimate
from vlmscope.model import Model
from vlmscope.studies.common import PARTS, part_of
from vlmscope.studies.finding import CONTROL, EFFECT, FEWEST_GROUPS, SECOND, THIRD, Finding, legend_below
from vlmscope.studies.flow.following import ConceptFlow
from vlmscope.studies.flow.logit_probe import LogitProbe, fit_logit_probe
from vlmscope.studies.flow.scores import Classes, gain, kappa

GOOD = 0.8


def diagnose(model: Model, flow: ConceptFlow, good: float = GOOD) -> Diagnosis:
    """Compare the probe at the final norm with the model's own answers, on each subset's test samples.

    Scores are chance-corrected, and `good` is the score that counts as success. A failure is cognitive if the probe
    beats the model, and perceptual if both fall short. A linear probe on few samples can miss what is there, so a
    perceptual failure is claimed only if the same probes do read the concept at some other site or subset.
    """
    found = verdicts(flow, good)
    if not any(own.verdict == "cognitive" for own in found):
        return Diagnosis(found, None, good)
    sparse = fit_logit_probe(flow, model.processor.tokenizer)
    found = [replace(own, logit_probe=sparse.scores[own.subset]) for own in found]
    return Diagnosis(found, sparse, good)


def verdicts(flow: ConceptFlow, good: float = GOOD) -> list[Verdict]:
    if flow.answers is None:
        raise ValueError("An image encoder gives no answer, so there is no failure to diagnose.")
    if not 0 < good <= 1:
        raise ValueError(f"good is a chance-corrected accuracy above 0 and up to 1, not {good}.")
    answers, final, found = flow.answers, flow.features.sites[-1], []
    for subset in flow.subsets:
        test, bootstrap = flow.rows(subset, "test"), flow.bootstrap(subset)
        said = {"probe": flow.said(subset, flow.features.poolings[0], final), "last_token": _last_token(flow, subset)}
        said |= {"model": answers.choice[test], "greedy": answers.greedy[test]}
        said |= {"constrained": answers.constrained[test], "shifted": _shifted(flow, subset)}
        scores = {name: kappa(flow.truth[test], own, bootstrap) for name, own in said.items()}
        probe, model = scores["probe"], scores["model"]
        gap, silent = gain(flow.truth[test], said["model"], said["probe"], bootstrap), np.mean(said["greedy"] < 0)

        # Of a model that both misses and misuses the concept, the larger share of its shortfall decides.
        verdict, lost_in, mostly_unused = "undecided", None, gap.value >= 1 - probe.value
        if bootstrap.groups < FEWEST_GROUPS:
            reason = f"{bootstrap.groups} independent test samples are too few to tell"
        elif model.value >= good and model.low > good / 2:
            verdict, reason = "fine", "the model answers well"
        elif silent > 0.5:
            reason = f"{silent:.0%} of the model's texts name no answer; reword the question, or give answers="
        elif gap.low > 0 and probe.low > 0 and mostly_unused:
            verdict, reason = "cognitive", "the last layer holds the concept, and the answers fall short of it"
        elif not (max(probe.high, model.high) < good and gap.high >= 0 and not mostly_unused):
            reason = "the intervals allow more than one verdict; more samples would narrow them"
        elif not flow.is_readable(flow.best()):
            reason = "no probe reads the concept anywhere, as with too few samples or labels that are noise"
        else:
            verdict, lost_in = "perceptual", _lost_in(flow, subset, probe.value)
            reason = f"the last layer does not hold the concept well, and most of it is lost in the {lost_in}"
            if (kept := flow.best(subset, [final]))["pooling"] != flow.features.poolings[0] and kept[
                "low"
            ] > probe.high:
                reason = (
                    "the concept reaches the last layer only in where tokens lie, and the LLM never makes it explicit"
                )
        facts: dict[str, Any] = {
            "samples": len(test),
            "groups": bootstrap.groups,
            "unanswered": float(silent),
            "gap": gap,
        }
        facts.update(scores)
        found.append(Verdict(subset, flow.name(subset), verdict, reason, lost_in, **facts))
    return found


def _last_token(flow: ConceptFlow, subset: Any) -> Classes:
    rows = flow.rows(subset, "train", "val", "test")
    acts, split = flow.reads["last"].isel(site=-1)[rows], flow.data["split"][rows]
    probes = fit_probes(acts, flow.truth[rows], split, flow.groups[rows], task="classification", shuffles=0)
    weight, bias = (part.numpy() for part in probes.affine())
    return predicted_class(acts.values[split == "test"] @ weight.T + bias)


def _shifted(flow: ConceptFlow, subset: Any) -> Classes:
    """The constrained answers, once each answer's score is centred on the other samples, with the classes balanced."""
    assert flow.answers
    scores, known = flow.answers.log_probs.values, flow.rows(subset, "train", "val")
    centre = pd.DataFrame(scores[known]).groupby(flow.truth[known]).mean().mean().to_numpy()
    return (scores[flow.rows(subset, "test")] - centre).argmax(-1)


def _lost_in(flow: ConceptFlow, subset: Any, final: float) -> str:
    """The part that passes on the least of what it is given. The picture itself counts as a perfect score."""
    given, losses = 1.0, {}
    for part, last in {part_of(site): site for site in flow.used}.items():
        passed = final if part == "llm" else max(flow.best(subset, [last])["value"], 0)
        # A probe that fails at one site says little if a later one succeeds.
        later = flow.used[flow.used.index(last) + 1 :]
        passed = max(passed, flow.best(subset, later)["value"]) if later else passed
        losses[part], given = given - passed, passed
    return PARTS[max(losses, key=losses.__getitem__)]


@dataclass(frozen=True)
class Verdict:
    """For one subset. The scores are chance-corrected accuracies on its test samples."""

    subset: Any
    name: str
    verdict: str
    reason: str
    lost_in: str | None
    samples: int
    groups: int
    unanswered: float
    gap: Estimate
    """`probe` less `model`."""
    probe: Estimate
    last_token: Estimate
    """A probe on the last token alone, which is all that the answer is computed from."""
    model: Estimate
    """The greedy answer, or the constrained one where the text names none."""
    greedy: Estimate
    constrained: Estimate
    shifted: Estimate
    """The constrained answer with its threshold moved."""
    logit_probe: Estimate | None = None

    def closed(self, by: Estimate) -> float:
        """The share of the gap that another reader closes."""
        return (by.value - self.model.value) / self.gap.value if self.gap.value > 0 else np.nan

    @property
    def sentence(self) -> str:
        text = (
            f"{self.name.capitalize()}: {self.verdict}, since {self.reason}. The probe scores {self.probe.value:.2f} "
            f"and the model {self.model.value:.2f}, a gap of {self.gap:.2f}."
        )
        if self.verdict == "cognitive" and self.logit_probe:
            text += (
                f" Moving the answer's threshold closes {self.closed(self.shifted):.0%} of it, and a sparse probe on "
                f"the logits {self.closed(self.logit_probe):.0%}."
            )
        return text


@dataclass(frozen=True, repr=False)
class Diagnosis(Finding):
    verdicts: list[Verdict]
    logit_probe: LogitProbe | None
    """Fitted if any failure is cognitive."""
    good: float

    title = "Perceptual or cognitive failure"

    @property
    def table(self) -> pd.DataFrame:
        """A row per subset, with the gap's interval. `verdicts` has all the intervals."""
        rows = [
            {
                name: getattr(value, "value", value)
                for name, value in vars(own).items()
                if name not in ("name", "reason")
            }
            | {"gap_low": own.gap.low, "gap_high": own.gap.high, "closed_by_shift": own.closed(own.shifted)}
            for own in self.verdicts
        ]
        return pd.DataFrame(rows).set_index("subset")

    @property
    def sentence(self) -> str:
        return " ".join(own.sentence for own in self.verdicts)

    def summary(self) -> dict[str, Any]:
        probe = self.logit_probe
        sparse = probe and {"tokens": probe.tokens.to_dict("records"), "null": probe.null}
        return {"good": self.good, "verdicts": [vars(own) for own in self.verdicts], "logit_probe": sparse}

    @property
    def panels(self) -> int:
        return 1 + bool(self.logit_probe)

    def draw(self, axes: list[Axes]) -> None:
        readers = {"probe": ("probe at the final norm", EFFECT), "model": ("the model's answer", SECOND)}
        readers |= {"shifted": ("with its threshold moved", THIRD)}
        readers |= {"logit_probe": ("sparse probe on the logits", "#CC79A7")} if self.logit_probe else {}
        ax, x = axes[0], np.arange(len(self.verdicts))
        for offset, (name, (label, colour)) in enumerate(readers.items()):
            value, low, high = np.array([getattr(own, name) for own in self.verdicts]).T
            place = x + 0.14 * (offset - (len(readers) - 1) / 2)
            ax.errorbar(place, value, [value - low, high - value], fmt="o", markersize=5, color=colour, label=label)
        ax.axhline(0, color="black", linewidth=0.6)
        ax.axhline(self.good, color=CONTROL, linewidth=0.8, linestyle="--", label="counts as success")
        ax.set_xticks(x, [f"{own.name}\n{own.verdict}" for own in self.verdicts])
        ax.set(xlim=(-0.5, len(x) - 0.5), ylabel="chance-corrected accuracy")
        legend_below([ax])
        if self.logit_probe:
            self.logit_probe.draw(axes[1])
