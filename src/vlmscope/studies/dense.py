"""The whole protocol for a per-pixel property: probe, ablate, erase and patch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import vlmscope as vs
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.erasure import erasure
from vlmscope.studies.causal.patching import retention
from vlmscope.studies.causal.token_ablation import dense_ablation
from vlmscope.studies.finding import run_sections
from vlmscope.studies.probing.token_probes import dense_profile
from vlmscope.studies.toolkit.duration import duration
from vlmscope.studies.toolkit.sites import part_of

PROMPT = "Describe this picture."
_ARMS = 10
"""Of an ablation at one site: its doses, and the first controls."""


def dense_study(
    model: vs.Model,
    data: vs.Samples,
    target: str,
    reduce: str | None = None,
    invalid: Any = None,
    *,
    causal_samples: int = 8,
    seed: int = 0,
    say: Callable[[str], None] = lambda _: None,
    store: str | Path | None = None,
) -> DenseStudy:
    """Probe, ablate, erase and patch a per-pixel property, such as boundaries or depth.

    This is `vlmscope study` on a column of maps. It probes and patches every site, and ablates every site of an encoder
    or the best of each part of a VLM.

    Args:
        model: The model to study.
        data: The samples. Their `split`, `twin` and `group` columns are followed.
        target: The column of masks or maps.
        reduce: As in `model.token_labels`.
        invalid: Likewise.
        causal_samples: How many test pictures, or pairs of them, the interventions run on.
        seed: For whatever is drawn at random: splits, controls and intervals.
        say: It is told how long the study will take, and of each step.
        store: A folder that keeps every run, so that a study which was cut short resumes.

    Returns:
        The findings, for `vlmscope.report.write_report`.
    """
    data = model.sample_frames(data)
    speaks = model.can_generate
    if speaks:
        data = data.assign(prompt=[data.text("prompt", row) or PROMPT for row in range(len(data))], response=None)
    say(_duration(model, data, causal_samples))

    say(f"Probing every token at every site of {len(data)} pictures, and of a copy of the model with random weights")
    profile = dense_profile(model, data, target, reduce, invalid, store=store, seed=seed)
    resumable = replace(profile, model=model.storing(store)) if store else profile

    def ablation() -> tk.Finding:
        sites = profile._editable()
        best = [profile.best(list(members)) for _, members in groupby(sites, part_of)]
        return dense_ablation(resumable, best if speaks else sites, samples=causal_samples)

    sections: dict[str, Any] = {
        "ablation": ("Removing the probe's direction", ablation),
        "erasure": (f"Erasing at {profile.best()}", partial(erasure, profile)),
        "retention": ("Patching it at every site", partial(retention, resumable, pairs=causal_samples)),
        "explorer": ("Mapping the probes over some pictures", profile.explore),
    }
    return DenseStudy(*run_sections({"profile": profile}, sections, say))


def _duration(model: vs.Model, data: vs.Samples, count: int) -> str:
    """Say how long the study takes. An edit reruns half of its tower on average."""
    vision = len(model.sites("vision.*"))
    llm = len(model.sites("llm.*")) if model.can_generate else 0
    ablations = _ARMS * (1 if llm else vision) / 2
    encodings = 2 * len(data) + count * (ablations + vision + 5)
    passes = 2 * len(data) + count * (2.5 * _ARMS + 2 * vision + llm + 5)
    return f"{duration(model, data, encodings, passes)} Fitting the probes comes on top."


@dataclass(frozen=True, repr=False)
class DenseStudy(tk.Study):
    """All findings about one per-pixel property, from `dense_study`.

    Its sections are the attributes `profile`, `ablation`, `erasure` and `retention`.
    """

    sections = ("profile", "ablation", "erasure", "retention")

    def summary(self) -> dict[str, Any]:
        profile = self.profile
        facts = {"study": "dense", "target": profile.target, "seed": profile.seed, "skipped": self.skipped}
        return self._summarised(profile.acts["vision"], profile.data, facts)

    def __repr__(self) -> str:
        return "\n\n".join(finding.sentence for finding in self.findings.values())
