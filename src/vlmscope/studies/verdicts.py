"""A concept study's findings in a word each, with the size of the effect and what to do next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.ablation import DoseResponse
from vlmscope.studies.causal.directions import WHERE
from vlmscope.studies.causal.patching import Retention
from vlmscope.studies.causal.steering import Steering
from vlmscope.studies.probing.concept_flow import ConceptFlow
from vlmscope.studies.probing.profile import LayerProfile

_MORE_SAMPLES = "Add samples: twice as many find an effect that is two thirds the size."


class Card(NamedTuple):
    verdict: str
    effect: str
    next: str | None = None
    is_tested: bool = True


def verdicts_of(findings: Mapping[str, Any], skipped: Mapping[str, str], flow: ConceptFlow) -> dict[str, Any]:
    judges: dict[str, tuple[str, Any]] = {
        "readable": ("profile", _readable),
        "used": ("dose", _used),
        "carried": ("patching", _carried),
        "steerable": ("steering", _steerable),
    }
    verdicts: dict[str, dict[str, Any]] = {}
    for question, (section, judge) in judges.items():
        finding = findings.get(section) if flow.answers or question in ("readable", "carried") else None
        if flow.nuisances.inseparable:
            card = Card("Withheld", next(flow.nuisances.statements()), is_tested=False)
        elif finding is None:
            card = Card("Not tested", skipped.get(section, "An image encoder gives no answer."), is_tested=False)
        elif (
            question == "steerable"
            and (groups := flow.design[flow.data["split"] == "train"].independent) < FEWEST_GROUPS
        ):
            card = _too_few(groups, "training samples")
        else:
            card = judge(finding)
        if flow.nuisances.held and not flow.nuisances.inseparable and finding:
            card = card._replace(effect=f"{card.effect} {next(flow.nuisances.statements())}")
        verdicts[question] = {
            "verdict": card.verdict,
            "effect": card.effect,
            "reason": finding.sentence if finding and card.is_tested else card.effect,
            "p": finding.p if finding and card.is_tested else None,
            "next": card.next,
        }
    dose = findings.get("dose")
    has_share = dose and verdicts["used"]["p"] is not None and dose.follows_p <= tk.ALPHA
    verdicts["used"]["share"] = dose.share if dose and has_share else None
    return verdicts


def _too_few(count: int, what: str) -> Card:
    effect = f"A test takes {FEWEST_GROUPS} independent {what}, and there are {count}."
    return Card("Not tested", effect, "Add samples.", is_tested=False)


def _readable(profile: LayerProfile) -> Card:
    if profile.test_groups < FEWEST_GROUPS:
        return _too_few(profile.test_groups, "test samples")
    best = profile.table.loc[profile.table["value"].idxmax()]
    effect = f"The best probe, at {best['site']}, scores {tk.Estimate.of(best):.2f}, where chance is 0."
    return Card("Yes", effect) if profile.significant else Card("Not shown", effect, _MORE_SAMPLES)


def _used(dose: DoseResponse) -> Card:
    if dose.groups < FEWEST_GROUPS:
        return _too_few(dose.groups, "test samples")
    effect = next(dose.statements())
    if dose.ignores_label:
        return Card("No", effect, is_tested=False)
    if dose.follows_p > tk.ALPHA:
        return Card("Not shown", effect, "Look at the model's answers below, and reword the question or add samples.")
    if dose.is_negligible:
        advice = "The answer follows the label in some other way. Learn a subspace with studies.alignment_search."
        return Card("Not along this direction", effect, advice)
    if not dose.significant:
        return Card("Undecided", effect, "Add samples, which makes the direction's error smaller.")
    is_answer = " So late, and at the last token, that direction is the answer itself."
    return Card("Yes", effect + is_answer * (dose.where == "last"))


def _carried(carry: Retention) -> Card:
    if carry.groups < FEWEST_GROUPS:
        return _too_few(carry.groups, "test pairs")
    effect = f"At {carry.last}, a change along the direction is {carry.gain:.2f} times the size of a random one."
    if carry.significant:
        return Card("Amplified" if carry.gain > 1 else "Suppressed", effect)
    return Card("No special treatment shown", effect, "Follow it with studies.causal_tracing.")


def _steerable(steering: Steering) -> Card:
    effect = (
        f"Adding the difference between the classes to {WHERE[steering.where]} at {steering.site} moves the answer by "
        f"{steering.slope:+.2f} logits."
    )
    if steering.significant:
        return Card("Yes, toward the other class" if steering.slope < 0 else "Yes", effect)
    if steering.is_negligible:
        return Card("No", effect)
    return Card("Not shown", effect, "Try other settings with studies.probe_steering.")
