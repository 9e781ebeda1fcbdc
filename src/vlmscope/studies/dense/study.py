"""The whole protocol for a per-pixel property: probe, ablate, erase and patch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from vlmscope.data import Samples
from vlmscope.model import Model
from vlmscope.studies import duration
from vlmscope.studies.common import part_of
from vlmscope.studies.dense.ablation import DenseAblation, dense_ablation
from vlmscope.studies.dense.erasing import Erasure, erasure
from vlmscope.studies.dense.outcome import editable_sites
from vlmscope.studies.dense.profile import DenseProfile, dense_profile
from vlmscope.studies.dense.retaining import Retention, retention
from vlmscope.studies.finding import Finding, Study
from vlmscope.studies.patching import NothingToPatchError

PROMPT = "Describe this picture."
_ARMS = 13
"""Of an ablation at one site: five doses, and four controls at two."""


def dense_study(
    model: Model,
    data: Samples,
    target: str,
    reduce: str | None = None,
    invalid: Any = None,
    *,
    causal_samples: int = 8,
    seed: int = 0,
    say: Callable[[str], None] = lambda _: None,
    store: str | Path | None = None,
) -> DenseStudy:
    """Probe and patch every site, and ablate every site of an encoder or the best of each part of a VLM.

    The interventions run on `causal_samples` test pictures, or pairs of them. Other arguments are as in
    `dense_profile`. With a `store`, a study that was cut short resumes.
    """
    speaks = model.can_generate
    if speaks:
        data = data.assign(prompt=[data.text("prompt", row) or PROMPT for row in range(len(data))], response=None)
    say(_duration(model, data, causal_samples))

    say(f"Probing every token at every site of {len(data)} pictures, and of a copy of the model with random weights")
    profile = dense_profile(model, data, target, reduce, invalid, store=store, seed=seed)
    say(f"Erasing at {profile.best()}")
    erased = erasure(profile)
    if profile.probes.task == "multiclass":
        reason = "A probe for several classes has no one direction to follow. Give one class's mask for this."
        return DenseStudy(profile, erased, None, None, {"ablation": reason, "retention": reason})

    resumable = replace(profile, model=model.storing(store)) if store else profile
    sites = editable_sites(profile, None)
    if speaks:
        by_part = pd.Series(sites).groupby(list(map(part_of, sites)), sort=False)
        sites = [profile.best(list(own)) for _, own in by_part]
    say(f"Removing the probe's direction at {len(sites)} sites")
    ablation = dense_ablation(resumable, sites, samples=causal_samples)
    say("Patching it at every site")
    try:
        return DenseStudy(profile, erased, ablation, retention(resumable, pairs=causal_samples), {})
    except NothingToPatchError as reason:
        return DenseStudy(profile, erased, ablation, None, {"retention": str(reason)})


def _duration(model: Model, data: Samples, count: int) -> str:
    """An edit reruns half of its tower on average."""
    vision, llm = len(model.sites("vision.*")), len(model.sites("llm.*")) if model.can_generate else 0
    ablations = _ARMS * (1 if llm else vision) / 2
    return (
        duration.estimate(
            model,
            data,
            encodings=2 * len(data) + count * (ablations + vision + 5),
            passes=2 * len(data) + count * (2.5 * _ARMS + 2 * vision + llm + 5),
        )
        + " Fitting the probes comes on top."
    )


@dataclass(frozen=True, repr=False)
class DenseStudy(Study):
    profile: DenseProfile
    erasure: Erasure
    ablation: DenseAblation | None
    retention: Retention | None
    skipped: dict[str, str]
    """Why a finding is absent."""

    @property
    def findings(self) -> dict[str, Finding]:
        found = {name: getattr(self, name) for name in ("profile", "ablation", "erasure", "retention")}
        return {name: finding for name, finding in found.items() if finding}

    def summary(self) -> dict[str, Any]:
        profile = self.profile
        facts = {"study": "dense", "target": profile.target, "seed": profile.seed, "skipped": self.skipped}
        return self.summarised(profile.acts["vision"], profile.data, facts)

    def __repr__(self) -> str:
        return "\n\n".join(finding.sentence for finding in self.findings.values())
