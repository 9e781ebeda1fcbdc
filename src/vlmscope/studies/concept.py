"""Where in a model is a concept readable, and does the model use it? The other studies, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vlmscope.data import Samples
from vlmscope.fit.splits import plan_split, task_of
from vlmscope.model import Model
from vlmscope.studies import dose, duration, steer
from vlmscope.studies.answers import Answer, choose_answer
from vlmscope.studies.common import linked_groups, split_of
from vlmscope.studies.finding import FEWEST_GROUPS, Finding, Study
from vlmscope.studies.flow import ConceptFlow, Diagnosis, concept_flow, diagnose, pushing
from vlmscope.studies.patching import NothingToPatchError, PatchDecay, patch_decay
from vlmscope.studies.profile import LayerProfile, profile_of
from vlmscope.studies.spectra import SpectralGaps, spectral_gaps

SHOWN = 4
"""How many test pictures are steered, and have their spectra taken."""


def concept_study(
    model: Model,
    data: Samples,
    label: str = "label",
    causal_samples: int = 16,
    seed: int = 0,
    say: Callable[[str], None] = lambda _: None,
    store: str | Path | None = None,
    by: str | None = None,
    **flow_options: Any,
) -> ConceptStudy:
    """Probe every site, then intervene on up to `causal_samples` test pictures at a site chosen on validation data.

    A `split` column is followed, and a `twin` or `group` column is kept on one side of the split. With more than two
    classes, the interventions contrast the two most common; with numbers, those above and below the median. With a
    `store`, every run is kept in that folder, and a study that was cut short resumes. `by` and `flow_options` are as
    in `concept_flow`.
    """
    speaks = model.can_generate
    if speaks and not all(data.text("prompt", row) for row in range(len(data))):
        raise ValueError("The study needs a question for every picture. Give --prompt, or a 'prompt' column.")
    regresses = task_of(data[label], label) == "regression"
    data = prepare(data, label, seed, by)
    rows = np.flatnonzero(pd.notna(data["contrast"]))
    pair = data[rows]
    split, groups, positive = pair["split"], pair["group"], pair["contrast"] == np.unique(pair["contrast"])[1]
    tested, shown = (pair[_balanced(positive, split, groups, count, seed)] for count in (causal_samples, SHOWN))
    say(_duration(model, data, len(tested), len(shown)))
    model = model if store is None else model.storing(store)

    say(f"Probing every site on {len(data)} pictures")
    kind = task_of(data["label"], task="regression" if regresses else "classification")
    flow = concept_flow(model, data, "contrast" if regresses else "label", by, seed=seed, **flow_options)
    profile = profile_of({"acts": flow.reads["visual"]}, data["label"], data["split"], data["group"], seed, kind)
    reads = {"acts": flow.reads["visual"][rows]}
    contrast = profile if kind == "binary" else profile_of(reads, pair["contrast"], split, groups, seed, "binary")
    answer, diagnosis, pushed = None, None, None
    if speaks:
        answer = choose_answer(model.processor.tokenizer, flow.reads["logits"][rows], pair["contrast"], split, groups)
        diagnosis = diagnose(model, flow)
    if speaks and "average" in flow.features.poolings and flow.is_readable(flow.best(flow.subsets[0])):
        say("Steering with the probe's weights")
        pushed = pushing.probe_steering(model, flow)

    # Late in the LLM the answer has already been read from the image, so an edit there would find no use.
    blocks = model.sites("llm.*" if speaks else "vision.*")
    early = ["projector", *blocks[: len(blocks) // 2]] if speaks else blocks[:-1]
    site = contrast.best([site for site in early if site in contrast.probes.sites])
    probes, readout = contrast.probes, answer.readout if answer else None

    say(f"Removing the probe's direction at {site}, on {len(tested)} test pictures")
    removal = dose.dose_response(model, tested, probes, site, reads["acts"], readout, "contrast", "group", seed=seed)
    say("Patching it between classes")
    try:
        patching: PatchDecay | str = patch_decay(model, tested, probes, site, "contrast", "group", seed)
    except NothingToPatchError as reason:
        patching = str(reason)
    steering = None
    if readout:
        say("Steering along it")
        u, acts, train = probes.direction(site).unit(), reads["acts"].sel(site=site).dropna("feature"), split == "train"
        gap = (acts[train & positive].mean("sample") - acts[train & ~positive].mean("sample")).values @ u.vector.numpy()
        steering = steer.steering(model, shown, u * float(gap), readout, seed=seed)
    say("Taking attention spectra")
    spectra = spectral_gaps(model, shown) if any(name.endswith("pattern") for name in model.sites()) else None
    causal = (removal, patching, steering, spectra)
    return ConceptStudy(data, shown, label, seed, site, profile, contrast, answer, *causal, flow, diagnosis, pushed)


def prepare(data: Samples, label: str, seed: int = 0, by: str | None = None) -> Samples:
    """With `label`, `group`, `split` and `contrast` columns. It needs no model, so faults in the data show early."""
    target = data[label]
    if bare := [row for row in range(len(data)) if not data.pictures(row)]:
        raise ValueError(f"The study needs a picture in every row, and sample {bare[0]} has none.")
    groups = linked_groups(data, label)
    kind = task_of(target, label)
    regresses = kind == "regression"
    split = split_of(data, target, groups, seed, kind, by=None if regresses else by)
    if regresses:
        known = target[split == "train"]
        high = target > np.median(known) if np.median(known) < known.max() else target >= known.max()
        contrast = np.where(high, "high", "low").astype(object)
        split = split_of(data.assign(split=split), contrast, groups, seed, by=by)
    else:
        common = pd.Series(target).value_counts().index[:2]
        contrast = np.array([cell if cell in common else None for cell in target.tolist()], dtype=object)
    kept = pd.notna(contrast)
    plan_split(contrast[kept], split[kept], groups[kept], seed, validate=True)
    return data.assign(label=target, group=groups, split=split, contrast=contrast, response=None)


def _balanced(positive: np.ndarray, split: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Up to `count` test rows, half of each class. Both halves follow one order of the groups, so twins come along."""
    member, names = pd.factorize(groups)
    order = np.argsort(np.random.default_rng(seed).permutation(len(names))[member], kind="stable")
    halves = [order[((positive == side) & (split == "test"))[order]][: max(count // 2, 1)] for side in (False, True)]
    return np.sort(np.concatenate(halves))


def _duration(model: Model, data: Samples, tested: int, shown: int) -> str:
    arms = len(dose.DOSES) + dose.CONTROLS * (len(dose.DOSES) // 2)
    strengths, grid = len(steer.STRENGTHS), len(pushing.RELATIVE)
    pushes = (pushing.PICTURES + pushing.SHOWN) * grid * (1 + pushing.CONTROLS)
    encodings = 3 * tested + 3 * shown + pushing.PICTURES + 2 * pushing.SHOWN
    return duration.estimate(
        model,
        data,
        encodings=len(data) + (encodings if model.can_generate else (arms + 3) * tested + shown),
        passes=len(data) + (arms + 2) * tested + (strengths * (1 + steer.CONTROLS) + 1) * shown + pushes,
        decoding_steps=strengths * steer.NEW_TOKENS + (grid + pushes // 8) * pushing.NEW_TOKENS + 4 * len(data),
        spectra=shown,
    )


@dataclass(frozen=True, repr=False)
class ConceptStudy(Study):
    data: Samples
    shown: Samples
    """The pictures that were steered."""
    label: str
    seed: int
    site: str
    profile: LayerProfile
    contrast: LayerProfile
    """The probes for the two classes that the interventions contrast; with binary labels, `profile` itself."""
    answer: Answer | None
    dose: dose.DoseResponse
    patching: PatchDecay | str
    """Or why it could not be done."""
    steering: steer.Steering | None
    spectra: SpectralGaps | None
    flow: ConceptFlow
    diagnosis: Diagnosis | None
    probe_steering: pushing.ProbeSteering | None
    """Only if the concept is readable."""
    related: Mapping[str, Finding] = field(default_factory=dict)
    """What other data and other models show beside this."""

    @property
    def findings(self) -> dict[str, Finding]:
        names = ("profile", "flow", "diagnosis", "dose", "patching", "steering", "probe_steering", "spectra")
        found = {name: getattr(self, name) for name in names} | {"answers": self.flow.answers, **self.related}
        return {name: finding for name, finding in found.items() if isinstance(finding, Finding)}

    @property
    def readability(self) -> tuple[str, str]:
        """A short answer to "is it readable?", and the reason."""
        if self.profile.judged_at in self.profile.readable:
            return "Yes", self.profile.sentence
        if self.flow.is_readable(best := self.flow.best()):
            found = self.flow.at(best["subset"]).sentence
            return "Yes", f"The mean visual token of all pictures does not show it, but the flow's probes do. {found}"
        return "Not shown", self.profile.sentence

    @property
    def use(self) -> tuple[str, str]:
        """A short answer to "does the model use it?", and the reason."""
        if self.answer is None:
            return (
                "Not tested",
                "An image encoder gives no answer. The patch shows what its blocks do with the concept.",
            )
        outcome = self.dose.outcomes["answer"]
        before = outcome.curve[0]
        if self.dose.groups < FEWEST_GROUPS:
            return "Undecided", f"{self.dose.groups} independent test samples are too few to tell."
        differ = f"its log-odds differ between the classes by {before:.2f}"
        if not before.excludes_zero:
            return "Not shown", f"These samples do not show that the answer follows the label: {differ}."
        follows = f"The answer {'follows' if before.value > 0 else 'runs against'} the label: {differ}."
        if self.site not in self.contrast.readable:
            return (
                "Undecided",
                f"{follows} But the probe at {self.site} does not clearly beat chance, so its direction is no test.",
            )
        share = outcome.loss.value / abs(before.value)
        removal = f"Removing the probe's direction at {self.site} takes away {share:.0%} of that"
        if outcome.is_specific:
            return "Yes", f"{follows} {removal}, more than equally large random changes do."
        return "Undecided", f"{follows} {removal}, which cannot be told from the effect of a random change."

    def summary(self) -> dict[str, Any]:
        """The verdicts, and each finding's sentence and numbers."""
        verdicts = {"readable": self.readability, "used": self.use}
        answer = self.answer and {name: value for name, value in vars(self.answer).items() if name != "readout"}
        facts = {"label": self.label, "seed": self.seed, "site": self.site, "contrast": self.contrast.probes.classes}
        facts |= {name: {"verdict": verdict, "reason": reason} for name, (verdict, reason) in verdicts.items()}
        facts |= {"answer": answer, "skipped": {"patching": self.patching} if isinstance(self.patching, str) else {}}
        return self.summarised(self.profile.reads["acts"], self.data, facts)

    def __repr__(self) -> str:
        failures = [own.sentence for own in self.diagnosis.verdicts] if self.diagnosis else []
        return "\n".join(["Readable? {}. {}\nUsed? {}. {}".format(*self.readability, *self.use), *failures])
