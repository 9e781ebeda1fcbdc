"""What `vlmscope study` does with its options."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import vlmscope as vs
from vlmscope.cli.manifest_request import ManifestRequest
from vlmscope.data import preview
from vlmscope.data.maps import is_map
from vlmscope.fit.splits import task_of
from vlmscope.fit.training import check_solver
from vlmscope.studies import ConceptFlow
from vlmscope.studies.concept import prepare
from vlmscope.studies.probing.transfer import unseen_rows
from vlmscope.studies.toolkit import Finding

_MAPS = ("mask", "depth")
_MOST_DISTANCES = 8


@dataclass
class Request:
    manifest: str | None
    model: str
    prompt: str | None
    label: str | None
    reduce: str | None
    invalid: list[float] | None
    loading: dict[str, Any]
    """The keywords of `vs.load`."""
    out: Path
    seed: int
    reading: ManifestRequest
    task: str | None
    by: str | None
    within: list[str] | None
    split_by: str | None
    test: list[str] | None
    val: list[str] | None
    mirror: bool
    per_class: int | None
    distance: list[float] | None
    answer: dict[str, str]
    causal_samples: int | None
    at: float
    solver: str
    also: list[str] | None
    compare: list[str] | None

    def run(self, say: Callable[[str], None]) -> Any:
        """Whatever is wrong with the data is found before a model is loaded."""
        data, label = self._data(self.manifest, say, main=True)
        options: dict[str, Any] = {"say": say, "store": self.out / "runs"}
        options |= {"causal_samples": self.causal_samples} if self.causal_samples else {}
        if any(map(is_map, data.cells(label))):
            if self.by or self.within or self.answer or self.also or self.compare:
                raise ValueError(
                    f"--by, --within, --answer, --also and --compare are for labels, and {label!r} holds maps."
                )
            return vs.studies.dense_study(
                self._load(self.model, say), data, label, self.reduce, self.invalid, seed=self.seed, **options
            )
        if self.reduce or self.invalid:
            raise ValueError(f"--reduce and --invalid are for a column of masks or maps, and {label!r} is not one.")

        by = self._by(data, label, self.by)
        within = False if self.within == ["none"] else list(map(data._name_of, self.within)) if self.within else None
        others = {name: self._data(name, say, main=False) for name in self.also or ()}
        shared: dict[str, Any] = {"seed": self.seed, "at": self.at, "solver": check_solver(self.solver)}
        flow_options: dict[str, Any] = shared | {"answers": self._answers(data, label)}
        for other in others.values():
            prepare(*other, self.seed)
        model = self._load(self.model, say)
        study = vs.studies.concept_study(model, data, label, by=by, within=within, **options, **flow_options)

        def flow(model: vs.Model, *given: Any, **options: Any) -> ConceptFlow:
            say(f"Following the concept through {model.name}, on {len(given[0])} pictures")
            return vs.studies.concept_flow(model.storing(self.out / "runs"), *given, **options)

        other_data = {name: flow(model, *given, self._by(*given), **shared) for name, given in others.items()}
        same = study.flow.data, study.flow.label, by
        other_models = {name: flow(self._load(name, say), *same, **flow_options) for name in self.compare or ()}
        related = _related_findings(model, study.flow, other_data, other_models) if others or self.compare else {}
        return replace(study, findings=study.findings | related)

    def _data(self, source: str | None, say: Callable[[str], None], main: bool) -> tuple[vs.Samples, str]:
        if _is_drawn(source):
            if main and replace(self.reading, where=None) != ManifestRequest():
                raise ValueError("Options such as --images and --image-column are for a manifest, and none is given.")
            given = self.distance or [10, 30][: 2 if source else 1]
            maps = self.label in _MAPS
            distances = [int(metres) if metres % 1 == 0 else metres for metres in given]
            data = vs.scenes.counterfactuals(
                source or "presence-1", self.per_class or 40, distances, self.seed, maps=maps
            )
            data = data.assign(prompt=self.prompt) if self.prompt and main else data
            data = self.reading.selected(data) if main else data
        elif (self.per_class or self.distance) and not any(map(_is_drawn, [self.manifest, *(self.also or ())])):
            raise ValueError(f"--per-class and --distance are for drawn scenes: {', '.join(vs.scenes.CATEGORIES)}.")
        else:
            data = (self.reading if main else ManifestRequest()).read(str(source), self.prompt, say)
        names = [self.label] if self.label and (main or self.label in data) else ["label", *_MAPS]
        label = next((name for name in names if name in data), names[0])
        if label not in data:
            raise ValueError(
                f"The data has no column {label!r}. Its columns are {list(data.columns)}. Name one with --label. "
                "If the labels are in a second file, add --join FILE --on COLUMN. To choose rows, add --where "
                "COLUMN=VALUE."
            )
        if not _is_drawn(source):
            say(preview.as_text(data, label))
        if any(isinstance(cell, list | dict) and not is_map(cell) for cell in data.cells(label)):
            raise ValueError(f"Some rows have a list as their {label!r}. Choose the others with --where COLUMN=VALUE.")
        if main and self.task:
            regresses = task_of(data[label], label, self.task) == "regression"
            data = data.assign(**{label: data[label].astype(float if regresses else str)})
        if main and (self.split_by or self.test or self.val):
            if not (self.split_by and self.test):
                raise ValueError("Give a column and its test values together: --split-by town --test Town15.")
            data = data.split_by(self.split_by, self.test, self.val or ())
        return vs.scenes.mirrored(data, label, folder=self.out / "runs") if main and self.mirror else data, label

    def _by(self, data: vs.Samples, label: str, by: str | None = None) -> str | None:
        """Unless a column is given, the distance, if there are a few and each has samples enough."""
        if by is None and 1 < len(set(data.coordinates().get("distance", ()))) <= _MOST_DISTANCES:
            with suppress(ValueError):
                prepare(data, label, self.seed, "distance")
                return "distance"
        prepare(data, label, self.seed, by)
        return by

    def _answers(self, data: vs.Samples, label: str) -> dict[Any, list[str]] | None:
        labels = {str(cell): cell for cell in data.cells(label)}
        if self.answer and self.answer.keys() != labels.keys():
            raise ValueError(f"Give one --answer for each of the labels {', '.join(labels)}.")
        return {labels[name]: words.split(",") for name, words in self.answer.items()} or None

    def _load(self, name: str, say: Callable[[str], None]) -> vs.Model:
        self.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.out).close()
        say(f"Loading {name}")
        model = vs.load(name, **self.loading)
        images = getattr(model.processor, "image_processor", model.processor)
        if (
            _is_drawn(self.manifest)
            and "do_image_splitting" not in self.loading.get("processor_kwargs", ())
            and hasattr(images, "do_image_splitting")
        ):
            images.do_image_splitting = False  # The scenes are drawn at one tile's size.
        return model


def _related_findings(
    model: vs.Model, flow: ConceptFlow, other_data: Mapping[str, ConceptFlow], other_models: Mapping[str, ConceptFlow]
) -> dict[str, Finding]:
    """Compare the directions' cosines, the first one's transfer to the rest, and the models."""
    subsets = {flow._name(subset): flow.at(subset) for subset in flow.subsets if len(flow.subsets) > 1 or other_data}
    findings: dict[str, Finding] = {}
    if subsets and "average" in flow.features.poolings:
        findings["cosines"] = vs.studies.concept_cosines(subsets | dict(other_data))
    for name, other in [*list(subsets.items())[1:][-1:], *other_data.items()]:
        if other.classes == flow.classes and len(set(other.design.truth[unseen_rows(flow, other)])) > 1:
            findings[f"transfer to {name}"] = vs.studies.probe_transfer(model, flow, other)
    return findings | (
        {"comparison": vs.studies.compare_flows({model.name: flow} | dict(other_models))} if other_models else {}
    )


def _is_drawn(source: str | None) -> bool:
    return source is None or (source.lower() in vs.scenes.CATEGORIES and not Path(source).exists())
