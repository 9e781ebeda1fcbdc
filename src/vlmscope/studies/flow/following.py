"""Where does a concept become readable, and where is it lost? A probe at every site, for each subset of the data."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int, Shaped
from matplotlib.axes import Axes

from vlmscope.data import Samples
from vlmscope.fit import Probes, fit_probes
from vlmscope.fit.metrics import predicted_class
from vlmscope.fit.stats import Bootstrap
from vlmscope.fit.training import check_solver
from vlmscope.model import Model
from vlmscope.ops import Direction
from vlmscope.studies.answers import choose_answer
from vlmscope.studies.common import classes_of, linked_groups, part_of, split_of, steadied, subsets_of
from vlmscope.studies.finding import FEWEST_GROUPS, Finding
from vlmscope.studies.flow import heatmap
from vlmscope.studies.flow.features import Features
from vlmscope.studies.flow.replies import ModelAnswers, ask
from vlmscope.studies.flow.scores import Classes, gain
from vlmscope.studies.flow.wording import words_for

SHUFFLES = 2
_COST_PER_SITE = 0.01
"""In kappa. Of two equally large changes, it picks the one over fewer sites."""


def concept_flow(
    model: Model,
    data: Samples,
    label: str = "label",
    by: str | None = None,
    pooling: str | Sequence[str] | None = None,
    at: float = 0.5,
    solver: str = "l2",
    answers: Mapping[Any, Any] | None = None,
    seed: int = 0,
) -> ConceptFlow:
    """Probe every vision block, the projector, every LLM block and the final norm, apart for each value of `by`.

    `pooling` is "average" over the visual tokens, or "sides": the means left and right of `at`, joined. By default it
    is both, where the model's tokens have places. In the LLM the last token is joined on. `solver` is as in
    `fit_probes`, and `answers` as in `model_answers`, which shares the one pass. A `split` column is followed, and
    twins stay on one side. A readable concept need not be one that the model uses.
    """
    check_solver(solver)
    classes, groups, subsets = classes_of(data, label), linked_groups(data, label), subsets_of(data, by)
    words, split = words_for(classes, answers), split_of(data, data[label], groups, seed, "multiclass", by)
    if bare := [row for row in range(len(data)) if not data.pictures(row)]:
        raise ValueError(f"The study needs a picture in every row, and sample {bare[0]} has none.")
    data, features = data.assign(split=split, response=None), Features.of(model, data, pooling, at)

    def fitted(reads: Mapping[str, xr.DataArray], subset: Any, pooling: str, site: str) -> Probes:
        rows = np.flatnonzero(subsets == subset)
        given = features.joined(reads, pooling, site, rows), data[label][rows], split[rows], groups[rows]
        return fit_probes(*given, task="classification", solver=solver, shuffles=SHUFFLES, seed=seed)

    speaks = model.can_generate
    reads = ask(model, data, features.graph()) if speaks else model.run(features.graph(), data)
    for part in features.graph().reads:
        reads[part].load()
    probes = {
        (subset, pooling): reduce(operator.or_, (fitted(reads, subset, pooling, site) for site in features.sites))
        for pooling in features.poolings
        for subset in sorted(set(subsets.tolist()))
    }

    # Labels such as dark and bright may answer a question of yes or no.
    if speaks and answers is None and len(classes) == 2:
        found = choose_answer(model.processor.tokenizer, reads["logits"], data[label], split, groups)
        asked_for = all(own[0].lower() in data.text("prompt", 0).lower() for own in words.values())
        if found.is_inferred and found.mass > 0.5 and not asked_for:
            words = words_for(classes, dict(zip(classes, found.words, strict=True)))
    replies = ModelAnswers.of(model, data, label, groups, words, reads) if speaks else None
    used = model.sites(features.sites, used=True)
    return ConceptFlow(data, label, by, subsets, groups, features, used, reads, probes, replies, seed)


@dataclass(frozen=True, repr=False)
class ConceptFlow(Finding):
    data: Samples
    """With its `split`."""
    label: str
    by: str | None
    subset_of: Shaped[np.ndarray, " sample"]
    groups: Shaped[np.ndarray, " sample"]
    features: Features
    used: list[str]
    """The sites that the model's output depends on."""
    reads: dict[str, xr.DataArray]
    probes: dict[tuple[Any, str], Probes]
    """For each subset and pooling. Their features are joined, so take a direction from `direction` here."""
    answers: ModelAnswers | None
    seed: int

    title = "The concept's flow through the model"

    @property
    def subsets(self) -> list[Any]:
        """The values of `by`, in order. Whatever takes a flow's directions takes those of the first."""
        return list(dict.fromkeys(subset for subset, _ in self.probes))

    @property
    def classes(self) -> tuple[Any, ...]:
        return next(iter(self.probes.values())).classes

    @property
    def truth(self) -> Classes:
        return np.unique(self.data[self.label], return_inverse=True)[1]

    def at(self, subset: Any) -> ConceptFlow:
        """The flow of one subset alone."""
        if subset not in self.subsets:
            raise ValueError(f"There is no subset {subset!r}. They are {self.subsets}.")
        return replace(self, probes={key: probes for key, probes in self.probes.items() if key[0] == subset})

    def name(self, subset: Any) -> str:
        return f"{self.by} {subset}" if self.by else "all pictures"

    def rows(self, subset: Any, *parts: str) -> Int[np.ndarray, " row"]:
        return np.flatnonzero((self.subset_of == subset) & np.isin(self.data["split"], parts))

    def bootstrap(self, subset: Any) -> Bootstrap:
        return Bootstrap(self.groups[self.rows(subset, "test")], self.seed)

    def said(self, subset: Any, pooling: str, site: str) -> Classes:
        """What a probe makes of its test samples."""
        probes, rows = self.probes[subset, pooling], self.rows(subset, "test")
        return predicted_class(self.features.output(probes, self.reads, pooling, site, rows))

    def direction(self, site: str, part: str = "visual", toward: Any = None, against: Any = None) -> Direction:
        """The weights on one `part` of the features: "visual" or "last", or "left" or "right" of the pooling by sides.

        By default it points from the first class to the second, and for counts from one to two.
        """
        pooling = "sides" if part in ("left", "right") else "average"
        if pooling not in self.features.poolings:
            raise ValueError(f"The part {part!r} belongs to pooling={pooling!r}, which this flow was not run with.")
        probes = self.probes[self.subsets[0], pooling]
        if toward is None and against is None:
            if len(self.classes) > 2 and not {1, 2} <= set(self.classes):
                raise ValueError(f"Name two of the classes {list(self.classes)} as toward= and against=.")
            against, toward = self.classes if len(self.classes) == 2 else (1, 2)
        whole, parts = probes.direction(site, toward, against), self.features.parts(pooling, site)
        if part not in parts:
            raise ValueError(f"The probe at {site} reads {' and '.join(parts)}, not {part!r}.")
        return Direction(whole.vector.chunk(len(parts))[parts.index(part)], whole.model, site, whole.fingerprint)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Chance-corrected test accuracy: `subset, pooling, site, value, low, high, null`, and that on `validation`."""
        tables = []
        for (subset, pooling), probes in self.probes.items():
            test, val = (
                t.query("metric == 'kappa'").drop(columns="metric") for t in (probes.scores, probes.validation)
            )
            tables.append(test.assign(subset=subset, pooling=pooling, validation=val["value"].fillna(0).to_numpy()))
        return pd.concat(tables).set_index(["subset", "pooling"]).reset_index()

    def best(self, subset: Any = None, sites: Sequence[str] | None = None) -> pd.Series:
        """The row of `scores` with the best validation score; of equals, that with the best neighbours."""
        table = self.scores[self.scores["site"].isin(sites or self.used)]
        table = table if subset is None else table[table["subset"] == subset]
        return table.loc[table.groupby(["subset", "pooling"])["validation"].transform(steadied).idxmax()]

    def is_readable(self, score: pd.Series) -> bool:
        return bool(score["low"] > 0) and self.bootstrap(score["subset"]).groups >= FEWEST_GROUPS

    @cached_property
    def changes(self) -> pd.DataFrame:
        """Each part's largest rise and largest fall on validation data, if the test data bears it out."""
        found = []
        for (subset, pooling), table in self.scores.groupby(["subset", "pooling"], sort=False):
            table = table[table["site"].isin(self.used)]
            sites, values = table["site"].tolist(), table["validation"].to_numpy()
            truth, bootstrap = self.truth[self.rows(subset, "test")], self.bootstrap(subset)
            for part in dict.fromkeys(map(part_of, sites)):
                own = [n for n, site in enumerate(sites) if part_of(site) == part]
                spans = [(a, b) for b in own for a in range(max(own[0] - 1, 0), b)]
                for sign in (1, -1) if spans and bootstrap.groups >= FEWEST_GROUPS else ():
                    sizes = [sign * (values[b] - values[a]) - _COST_PER_SITE * (b - a) for a, b in spans]
                    start, end = (sites[n] for n in spans[np.argmax(sizes)])
                    change = gain(truth, self.said(subset, pooling, start), self.said(subset, pooling, end), bootstrap)
                    if max(sizes) > 0 and change.excludes_zero and sign * change.value > 0:
                        found.append((subset, pooling, start, end, *change))
        return pd.DataFrame(found, columns=["subset", "pooling", "start", "end", "value", "low", "high"])

    @property
    def sentence(self) -> str:
        sentences = []
        for subset in self.subsets:
            best, where = self.best(subset), self.name(subset).capitalize()
            if not self.is_readable(best):
                sentences.append(f"{where}: these samples do not show that the concept is readable.")
                continue
            own = self.changes[(self.changes["subset"] == subset) & (self.changes["pooling"] == best["pooling"])]
            moves = "".join(
                f"; it {'rises' if row.value > 0 else 'falls'} by {abs(row.value):.2f} from {row.start} to {row.end}"
                for row in own.itertuples()
            )
            sentences.append(
                f"{where}: at {best['site']} with {heatmap.POOLINGS[best['pooling']]} pooling, the best on validation "
                f"data, chance-corrected accuracy is {best['value']:.2f} (95% interval {best['low']:.2f} to "
                f"{best['high']:.2f}){moves}."
            )
        return " ".join(sentences)

    def summary(self) -> dict[str, Any]:
        tables = {name: getattr(self, name).to_dict("records") for name in ("scores", "changes")}
        return {"by": self.by, "classes": self.classes, "at": self.features.at} | tables

    def draw(self, axes: list[Axes]) -> None:
        heatmap.draw(axes[0], self.scores, self.changes, self.name)
        heatmap.explain(axes)
