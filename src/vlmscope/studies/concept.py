"""Does a model see a concept, use it, carry it and steer by it, and why does it fail? The studies, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.significance import CONTROLS, FIRST_CONTROLS
from vlmscope.fit.splits import plan_split, task_of
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.attention.gaps import spectral_gaps
from vlmscope.studies.causal import ablation, patching, steering
from vlmscope.studies.causal.directions import MEANS, PROBE, TOKENS, Concept, Following, choose_concept
from vlmscope.studies.finding import run_sections
from vlmscope.studies.probing.concept_flow import ConceptFlow, concept_flow
from vlmscope.studies.probing.diagnosis import diagnose
from vlmscope.studies.probing.token_probes import explore_probes
from vlmscope.studies.toolkit.answers import spellings
from vlmscope.studies.toolkit.duration import MOST_FOR_SPECTRA, duration
from vlmscope.studies.toolkit.nuisances import Nuisances, Within, holding_fixed
from vlmscope.studies.toolkit.sites import at_site, part_of, pattern_sites, spaced
from vlmscope.studies.toolkit.splits import require_pictures
from vlmscope.studies.verdicts import verdicts_of

MOST_TESTED = 128
PAIRS = 6
"""How many test pairs are patched."""
SHOWN = 4
"""How many test samples are steered."""
_EXPLORED = 2
"""How many are in the explorer. Each takes another pass of the vision tower."""
_SPECTRA = 1
"""How many have their attention spectra taken."""
STRENGTHS = (-2, -1, 1, 2)
_CANDIDATES = {"visual": 4, "last": 3}


def concept_study(
    model: vs.Model,
    data: vs.Samples,
    label: str = "label",
    causal_samples: int = MOST_TESTED,
    seed: int = 0,
    say: Callable[[str], None] = lambda _: None,
    store: str | Path | None = None,
    by: str | None = None,
    within: Within = None,
    **flow_options: Any,
) -> ConceptStudy:
    """Ask whether a model sees a concept, uses it, carries it and can be steered by it, and why it fails.

    This is `vlmscope study`: linear probes at every site, then directional ablation, activation patching and steering
    at a site that is chosen on validation data. A verdict that is not significant does not show absence. A section that
    fails is listed in `skipped` with its error, and the others go on.

    Args:
        model: The model to study.
        data: The samples. Their `split`, `twin` and `group` columns are followed.
        label: The column of the concept. Of more than two classes, the interventions contrast the two most common; of
            numbers, those above and below the median.
        causal_samples: The most test samples to intervene on. Half as many choose the site.
        seed: For whatever is drawn at random: splits, controls and intervals.
        say: It is told how long the study will take, and of each step.
        store: A folder that keeps every run, so that a study which was cut short resumes.
        by: A column for each of whose values there are probes and a diagnosis.
        within: One or several columns to hold fixed, such as a colour that goes with the label. By default, those that
            predict the label. With False none is held, and near copies are not looked for.
        **flow_options: For `concept_flow`.

    Returns:
        The findings and their verdicts, for `vlmscope.report.write_report`.
    """
    data = model.sample_frames(data)
    if model.can_generate and not all(data.text("prompt", row) for row in range(len(data))):
        raise ValueError("The study needs a question for every picture. Give --prompt, or a 'prompt' column.")
    regresses = task_of(data[label], label) == "regression"
    is_split = "split" in data
    given = data
    data = prepare(data, label, seed, by)
    # The label has been copied under its usual name, so the search for nuisances is of the data as it was given.
    held, nuisances = holding_fixed(given, label, within, data["group"], regresses, by)
    data = data.assign(within=held.columns.get("within"))
    model = tk.without_thinking(model, data)
    say(_duration(model, data, causal_samples))
    model = model if store is None else model.storing(store)
    say(f"Probing every site on {len(data)} samples")
    # Near copies may yet change the groups, and then a split that was made here is made anew.
    unsplit = data if is_split else data.assign(split=None)
    held_columns = ["within"] if "within" in data else []
    fixed: Within = False if within is False else held_columns
    flow = concept_flow(
        model, unsplit, "contrast" if regresses else "label", by, seed=seed, within=fixed, **flow_options
    )
    flow = replace(flow, nuisances=replace(nuisances, regrouped=flow.nuisances.regrouped), has_groups="group" in given)
    data = flow.data
    amounts = tk.design_of(data, "label", flow.design.groups, seed, regresses=True) if regresses else None
    profile = flow._profile_for(amounts) if amounts else flow.profile

    steps = _Interventions(model, flow, causal_samples)
    sections: dict[str, tuple[str, Callable[[], Any]]] = {
        "dose": ("Choosing a site, and removing the concept's direction there", steps.dose),
        "patching": ("Patching it between the classes", steps.patching),
    }
    if model.can_generate:
        sections["steering"] = "Steering along it", steps.steering
        sections["diagnosis"] = "Comparing the answers with the last layer", partial(diagnose, model, flow)
    if nuisances.inseparable:
        # Their tests would be of that column as much as of the concept.
        sections = {name: section for name, section in sections.items() if name == "diagnosis"}
    if pattern_sites(model):
        sections["spectra"] = "Taking attention spectra", partial(_spectra, model, steps.shown[:_SPECTRA])
    sections["explorer"] = "Mapping the probes and the attention over some pictures", steps.explorer
    findings = {"profile": profile} | ({"answers": flow.answers} if flow.answers else {})
    contrast = tuple(steps.design.classes.tolist())
    return ConceptStudy(*run_sections(findings, sections, say), data, steps.shown, label, seed, contrast, flow)


def prepare(data: vs.Samples, label: str, seed: int = 0, by: str | None = None) -> vs.Samples:
    """Add the columns `label`, `group`, `split` and `contrast`. It needs no model, so faults in the data show early."""
    target = data[label]
    require_pictures(data)
    groups = tk.linked_groups(data, label)
    kind = task_of(target, label)
    split = tk.split_of(data, target, groups, seed, kind, by=None if kind == "regression" else by)
    if kind == "regression":
        known = target[split == "train"]
        high = target > np.median(known) if np.median(known) < known.max() else target >= known.max()
        contrast = np.where(high, "high", "low").astype(object)
        split = tk.split_of(data.assign(split=split), contrast, groups, seed, by=by)
    else:
        common = pd.Series(target).value_counts().index[:2]
        contrast = np.array([cell if cell in common else None for cell in target.tolist()], dtype=object)
    kept = pd.notna(contrast)
    plan_split(contrast[kept], split[kept], groups[kept], seed, validate=True)
    return data.assign(label=target, group=groups, split=split, contrast=contrast, response=None)


class _Interventions:
    """On the two contrasted classes. Directions come from the training rows, and the site from the validation rows."""

    def __init__(self, model: vs.Model, flow: ConceptFlow, most: int) -> None:
        self.model = model
        self.flow = flow
        self.rows = np.flatnonzero(pd.notna(flow.data["contrast"]))
        self.data = flow.data[self.rows]
        self.fitted: dict[str, vs.Probes] = {}
        self.design = tk.design_of(self.data, "contrast", self.data["group"], flow.seed)
        self.validated = self._balanced("val", most // 2)
        self.tested = self._balanced("test", most)
        self.shown = self.data[self._balanced("test", SHOWN)]

    def dose(self) -> ablation.DoseResponse:
        concept = self._chosen
        tested = (self.data[self.tested], self.design[self.tested])
        acts = self._acts[concept.where]
        fitted = ablation.Fitted(self._probes(concept.where), acts, self.data["contrast"])
        # Each dose reruns the test samples, so only the direction that is tested gets one between the ends.
        doses: ablation.Doses = {MEANS: [0.5], PROBE: []}
        found = ablation.ablate(self.model, *tested, concept, fitted, self._answer, doses, ablation.ERRORS)
        return replace(found, nuisances=Nuisances(self.flow.nuisances.held))

    def patching(self) -> patching.Retention:
        concept = self._chosen
        tested = (self.data[self.tested], self.design[self.tested])
        patcher = patching.Patcher.between_classes(self.model, *tested, concept.site, TOKENS[concept.where], PAIRS)
        return patcher.pooled(self._probes(concept.where), self._direction, concept.residuals)

    def steering(self) -> steering.Steering:
        concept = self._chosen
        step = {concept.where: replace(self._direction, vector=concept.difference)}
        errors = concept.errors(CONTROLS)
        steerer = steering.Steerer(concept.site, step, lambda _, number: errors[number], "errors of its estimate")
        return steerer.test(self.model, self.shown, self._answer, STRENGTHS, CONTROLS, steering.NEW_TOKENS)

    def explorer(self) -> vs.Explorer:
        probes = self._probes("visual")
        patterns = pattern_sites(self.model, "llm")
        sites = [site for _, part in groupby(probes.sites, part_of) for site in spaced(list(part), 7)]
        reads = {}
        if patterns and part_of(sites[-1]) == "llm":
            reads["attention of the last token"] = vs.Read(patterns, tokens.last, ops.MeanHead(), keys=tokens.visual)
        return explore_probes(self.model, self.data[self._balanced("test", _EXPLORED)], probes, sites, **reads)

    @property
    def _direction(self) -> vs.Direction:
        return self._chosen.directions[MEANS]

    @cached_property
    def _answer(self) -> Any:
        if self.flow.answers is None:
            return None
        forms = dict(zip(self.flow.classes, spellings(self.model, self.flow.answers.words), strict=True))
        return ops.LogitDiff(*(forms[label] for label in self.design.classes[::-1]))

    @cached_property
    def _chosen(self) -> Concept:
        """The concept at the site where it is tested."""
        features = self.flow.features
        blocks = self.model.sites("llm.*" if self.flow.answers else "vision.*", used=True)
        if self.flow.answers is None:
            scores = self._probes("visual").validation.query("metric == 'kappa'").set_index("site")["value"]
            return self._concept(scores[blocks[:-1]].fillna(0).idxmax(), "visual")
        # An edit in the vision tower would cost a pass of the tower for every control.
        entrance = "llm.embed" if "llm.0" in features.visual else "projector"
        early = ([] if "deepstack.0" in self.model.sites() else [entrance]) + blocks[: len(blocks) // 2]
        probed = self._acts["visual"]["site"].values
        sites = {"visual": [site for site in early if site in probed], "last": blocks[len(blocks) // 2 : -1]}
        candidates = [
            self._concept(site, where)
            for where in (["visual"] if self.design.is_confounded else ["visual", "last"])
            for site in spaced([s for s in sites[where] if self._varies(s, where)], _CANDIDATES[where])
        ]
        if not candidates:
            raise ValueError("The activations are the same for both classes, so there is no direction to remove.")
        lean = np.diff(self.flow.answers.log_probs.sel(answer=list(self.design.classes)).values[self.rows])[:, 0]
        follows = Following.of(self.design, lean)
        validated = self.data[self.validated], self.design[self.validated]
        return replace(choose_concept(self.model, *validated, candidates, self._answer, follows.sign), follows=follows)

    @cached_property
    def _acts(self) -> dict[str, xr.DataArray]:
        """The flow's pooled activations, with those that enter the LLM, where an edit needs no new encoding."""
        acts = {where: self.flow.reads[where][self.rows] for where in TOKENS if where in self.flow.reads}
        if "llm.0" in self.flow.features.visual:
            graph = vs.Graph(entering=vs.Read("llm.embed", tokens.visual, ops.Mean()))
            entering = self.model.run(graph, self.data)["entering"].values
            sites = acts["visual"]["site"].values.tolist()
            place = sites.index("llm.0")
            acts["visual"] = acts["visual"].reindex(site=[*sites[:place], "llm.embed", *sites[place:]])
            acts["visual"].values[:, place, : entering.shape[1]] = entering
        return acts

    def _varies(self, site: str, where: str) -> bool:
        """Say whether a site's tokens have a direction, which those that the picture has not reached lack."""
        return bool(self._probes(where).affine(site)[0].any())

    def _concept(self, site: str, where: str) -> Concept:
        train = self.data["split"] == "train"
        acts = at_site(self._acts[where], site)[train]
        return Concept.of(acts, self.design[train], self._probes(where), site, where)

    def _probes(self, where: str) -> vs.Probes:
        if where not in self.fitted:
            self.fitted[where] = vs.fit_probes(self._acts[where], self.data["contrast"], shuffles=0)
        return self.fitted[where]

    def _balanced(self, side: str, count: int) -> np.ndarray:
        """Up to half of `count` rows of each class. Both follow one order of the groups, so twins come along."""
        design = self.design
        order = np.argsort(np.random.default_rng(design.seed).permutation(len(design))[design.groups], kind="stable")
        order = order[self.data["split"][order] == side]
        return np.sort(np.concatenate([order[design.truth[order] == c][: max(count // 2, 1)] for c in (0, 1)]))


def _spectra(model: vs.Model, data: vs.Samples) -> tk.Finding:
    side = model.token_table("vision.0", data).groupby(["sample", "image", "tile"]).size().max()
    if side > MOST_FOR_SPECTRA:
        raise ValueError(f"A picture's attention matrix would take {4e-9 * side**2:.1f} GB. Use smaller pictures.")
    return spectral_gaps(model, data)


def _duration(model: vs.Model, data: vs.Samples, most: int) -> str:
    """Say how long the study takes if every control runs. An edit reruns most of the LLM, or half of an encoder."""
    validated = min(np.sum(data["split"] == "val"), most // 2)
    tested = min(np.sum(data["split"] == "test"), most)
    # Too few samples allow no test, so that only the first controls run.
    controls = CONTROLS if tested >= FEWEST_GROUPS else FIRST_CONTROLS
    shown = min(SHOWN, tested)
    # Five arms run on every test sample, and each control on half of them if that leaves enough of each class.
    share_of_control = 1 / 2 if tested >= 4 * FEWEST_GROUPS else 1
    edits = tested * (5 + share_of_control * (FIRST_CONTROLS + ablation.ERRORS))
    edits += min(PAIRS, tested // 2) * (5 + 2 * controls)
    if not model.can_generate:
        return duration(model, data, len(data) + edits / 2, 0, spectra=_SPECTRA)
    passes = 2 * len(data) + 0.8 * (edits + 8 * validated + shown * (1 + len(STRENGTHS) + controls))
    return duration(model, data, len(set(data.picture_ids())) + _EXPLORED + _SPECTRA, passes, 3 * len(data), _SPECTRA)


@dataclass(frozen=True, repr=False)
class ConceptStudy(tk.Study):
    """All findings about one concept, from `concept_study`.

    Its sections are the attributes `profile`, `answers`, `dose`, `patching`, `steering`, `diagnosis` and `spectra`.

    Attributes:
        data: The samples, with their `split` and `group`.
        shown: The samples that were steered.
        contrast: The two classes of the interventions.
        flow: The probes at every site, for further studies.
    """

    data: vs.Samples
    shown: vs.Samples
    label: str
    seed: int
    contrast: tuple[Any, ...]
    flow: ConceptFlow

    sections = ("profile", "answers", "dose", "patching", "steering", "diagnosis", "spectra")

    @property
    def verdicts(self) -> dict[str, dict[str, Any]]:
        """For `readable`, `used`, `carried` and `steerable`: the `verdict`, its `reason`, `p`, and the `next` step."""
        return verdicts_of(self.findings, self.skipped, self.flow)

    def summary(self) -> dict[str, Any]:
        """Return the verdicts, and each finding's sentence and numbers."""
        site = self.dose.site if self.dose else None
        facts = {
            "nuisances": vars(self.flow.nuisances),
            "label": self.label,
            "seed": self.seed,
            "site": site,
            "contrast": self.contrast,
        }
        return self._summarised(self.flow.reads["visual"], self.data, facts | self.verdicts | {"skipped": self.skipped})

    def __repr__(self) -> str:
        lines = [f"{name.capitalize()}? {entry['verdict']}. {entry['reason']}" for name, entry in self.verdicts.items()]
        return "\n\n".join([*lines, *([self.diagnosis.sentence] if self.diagnosis else [])])
