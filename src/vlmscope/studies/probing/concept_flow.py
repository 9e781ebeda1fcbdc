"""Where does a concept become readable, and where is it lost? A probe at every site, for each subset of the data."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int, Shaped
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope.fit.training import check_solver
from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing import heatmap
from vlmscope.studies.probing.answers import ModelAnswers, ask
from vlmscope.studies.probing.features import Features
from vlmscope.studies.probing.profile import LayerProfile, near_copies, profile_of
from vlmscope.studies.toolkit.answers import matched_words
from vlmscope.studies.toolkit.near_copies import regrouped
from vlmscope.studies.toolkit.nuisances import Nuisances, Within, holding_fixed
from vlmscope.studies.toolkit.sites import part_of
from vlmscope.studies.toolkit.splits import classes_of, folds_in_turn, require_pictures, subsets_of

SHUFFLES = 2
_COST_PER_SITE = 0.01
"""In kappa. Of two equally large changes, it picks the one over fewer sites."""


def concept_flow(
    model: vs.Model,
    data: vs.Samples,
    label: str = "label",
    by: str | None = None,
    pooling: str | Sequence[str] | None = None,
    at: float = 0.5,
    solver: str = "l2",
    answers: Mapping[Any, Any] | None = None,
    seed: int = 0,
    within: Within = None,
) -> ConceptFlow:
    """Follow a concept through a model, with a linear probe at every block, the projector and the final norm.

    This is the method of "Probing Visual Concepts in Lightweight Vision-Language Models for Automated Driving". In the
    LLM the last token is joined to the pooled visual tokens. A readable concept need not be one that the model uses.

    Args:
        model: The model to study.
        data: The samples. Their `split`, `twin` and `group` columns are followed.
        label: The column that holds each sample's class.
        by: A column, such as "distance", for each of whose values there are separate probes.
        pooling: "average" over the visual tokens, or "sides" for the means left and right of `at`, joined. By default
            it is both, where the model's tokens have places.
        at: Where left ends, as a fraction of the picture's width.
        solver: As in `vs.fit_probes`.
        answers: For each label, the word or words that the model says for it. By default Yes and No for labels that
            mean them, a count's word and digits, or else the label itself.
        seed: For whatever is drawn at random: splits, controls and intervals.
        within: One or several columns to hold fixed, such as a colour that goes with the label. By default, those that
            predict the label. With False none is held, and near copies are not looked for.

    Returns:
        The probes' scores and directions, and the model's own answers from the same pass.
    """
    data = model.sample_frames(data)
    check_solver(solver)
    classes = classes_of(data, label)
    groups = tk.linked_groups(data, label)
    subsets = subsets_of(data, by)
    words = tk.words_for(classes, answers)
    split = tk.split_of(data, data[label], groups, seed, "multiclass", by)
    require_pictures(data)
    data, nuisances = holding_fixed(data, label, within, groups, ignored=by)
    given = data.assign(response=None)
    has_groups = "group" in data
    features = Features.of(model, data, pooling, at)
    data = given.assign(split=split)
    design = tk.design_of(data, label, groups, seed)

    model = tk.without_thinking(model, data)
    reads = ask(model, data, features.graph()) if model.can_generate else model.run(features.graph(), data)
    for part in features.graph().reads:
        reads[part].load()
    visual = [reads[part] for part in features.graph().reads if part != "last"]
    joined = design.groups if within is False else near_copies(visual, design)
    count = design.independent - len(set(joined))
    if count:
        given = regrouped(given, joined)
        nuisances = replace(nuisances, regrouped=count)
        split = tk.split_of(given, given[label], joined, seed, "multiclass", by)
        groups = joined
        data = given.assign(split=split)
        design = tk.design_of(given, label, joined, seed)
        reads = {
            name: read.assign_coords(group=("sample", joined), split=("sample", split)) for name, read in reads.items()
        }
    folds = tk.folds_of(groups, split if "split" in given else None, seed)
    replies = None
    train = split == "train"
    if model.can_generate:
        if answers is None:  # Labels such as dark and bright may answer a question of yes or no.
            words = matched_words(model, data, words, reads["logits"], design, train)
        replies = ModelAnswers._of(model, data, design, words, reads)
    used = model.sites(features.sites, used=True)
    names = sorted(set(subsets.tolist()))
    return ConceptFlow(
        data,
        label,
        by,
        subsets,
        design,
        folds,
        features,
        used,
        reads,
        replies,
        names,
        solver,
        seed,
        nuisances,
        has_groups,
    )


@dataclass(frozen=True, repr=False)
class ConceptFlow(tk.Finding):
    """Where a concept is readable in a model, from `concept_flow`.

    Attributes:
        data: The samples, with their `split`.
        answers: The model's own answers, or None for an image encoder.
        subsets: The values of `by`, in order. Whatever takes a flow's directions takes those of the first.
        used: The sites that the model's output depends on.
    """

    data: vs.Samples
    label: str
    by: str | None
    subset_of: Shaped[np.ndarray, " sample"]
    design: tk.Design
    folds: Int[np.ndarray, " sample"]
    features: Features
    used: list[str]
    reads: dict[str, xr.DataArray]
    answers: ModelAnswers | None
    subsets: list[Any]
    solver: str
    seed: int
    nuisances: Nuisances
    has_groups: bool

    title = "The concept's flow through the model"

    @cached_property
    def probes(self) -> dict[tuple[Any, str], vs.Probes]:
        """For each subset and pooling. Their features are joined, so take a direction from `direction` here."""

        return {
            (subset, pooling): reduce(
                operator.or_, (self._fitted(subset, pooling, site) for site in self.features.sites)
            )
            for pooling in self.features.poolings
            for subset in self.subsets
        }

    def _fitted(self, subset: Hashable, pooling: str, site: str, labels: Any = None, **options: Any) -> vs.Probes:
        rows = np.flatnonzero(self.subset_of == subset)
        labels = self.data[self.label] if labels is None else labels
        columns = (column[rows] for column in (labels, self.data["split"], self.design.groups))
        options = {"task": "classification", "solver": self.solver, "shuffles": SHUFFLES, "seed": self.seed, **options}
        return vs.fit_probes(self.features.joined(self.reads, pooling, site, rows), *columns, **options)

    def _shuffled_at(self, site: str, number: int) -> ConceptFlow:
        """Return a flow whose only probe is fitted there in the same way, to labels that are shuffled by that seed."""
        subset = self.subsets[0]
        rows = self._rows(subset, "train")
        part = self.design[rows]
        part.seed = [self.seed, number]  # type: ignore[assignment]
        # A probe needs every class, which a trade of whole groups may lose.
        draws = [draw for draw in part.permuted().T if set(draw) == set(part.truth)]
        # A shuffle that agrees with the labels by chance would hand its probe a part of the concept.
        agreements = [np.square(part.weights.T @ part._columns(draw)).sum().round(6) for draw in draws]
        labels = self.data[self.label].copy()
        labels[rows] = part.classes[draws[np.argmin(agreements)]]

        penalty = self.probes[subset, "average"].fits[site]["penalty"]
        probes = self._fitted(subset, "average", site, labels, shuffles=0, penalty=penalty)
        other = replace(self)
        vars(other)["probes"] = {(subset, "average"): probes}
        return other

    @cached_property
    def profile(self) -> LayerProfile:
        """The test of whether the concept is readable."""
        return self._profile_for(self.design)

    @cached_property
    def _folds_in_turn(self) -> Int[np.ndarray, " sample"]:
        """Folds that test as many samples as the split allows."""
        is_split = bool((self.folds < 0).any())
        return folds_in_turn(self.data, self.design.groups, self.has_groups, self.seed) if is_split else self.folds

    def _profile_for(self, design: tk.Design) -> LayerProfile:
        curves = {
            (self._name(subset), pooling): partial(self.features.at_site, self.reads, pooling)
            for subset in self.subsets
            for pooling in self.features.poolings
        }
        return profile_of(
            curves, self.used, design, self.folds, np.array(list(map(self._name, self.subset_of))), self.nuisances
        )

    @property
    def classes(self) -> tuple[Any, ...]:
        """The label's classes, in the order of their numbers."""
        return tuple(self.design.classes.tolist())

    @property
    def table(self) -> pd.DataFrame:
        return self.scores

    def at(self, subset: Hashable) -> ConceptFlow:
        """Narrow the flow to one subset.

        Args:
            subset: A value of the column `by`.

        Returns:
            The flow of that subset alone.
        """
        if subset not in self.subsets:
            raise ValueError(f"There is no subset {subset!r}. They are {self.subsets}.")
        alone = replace(self, subsets=[subset])
        vars(alone)["probes"] = {key: probes for key, probes in self.probes.items() if key[0] == subset}
        return alone

    def _name(self, subset: Hashable) -> str:
        return f"{self.by} {subset}" if self.by else "all pictures"

    def _rows(self, subset: Hashable, *parts: str) -> Int[np.ndarray, " row"]:
        return np.flatnonzero((self.subset_of == subset) & np.isin(self.data["split"], parts))

    def _predicted(self, subset: Hashable, pooling: str, site: str) -> Int[np.ndarray, " sample"]:
        """Return the classes that a probe gives its test samples."""
        probes = self.probes[subset, pooling]
        rows = self._rows(subset, "test")
        return tk.metrics.predicted_class(self.features.output(probes, self.reads, pooling, site, rows))

    def direction(
        self, site: str, part: str = "visual", toward: Hashable | None = None, against: Hashable | None = None
    ) -> vs.Direction:
        """Get a probe's weights on one part of its features.

        Args:
            site: The probe's site.
            part: "visual" or "last"; or of the pooling by sides, "left" or "right".
            toward: A class to point toward. By default the second, and for counts two.
            against: A class to point away from. By default the first, and for counts one.

        Returns:
            A direction `[d]`.
        """
        pooling = "sides" if part in ("left", "right") else "average"
        if pooling not in self.features.poolings:
            raise ValueError(f"The part {part!r} belongs to pooling={pooling!r}, which this flow was not run with.")
        probes = self.probes[self.subsets[0], pooling]
        if toward is None and against is None:
            if len(self.classes) > 2 and not {1, 2} <= set(self.classes):
                raise ValueError(f"Name two of the classes {list(self.classes)} as toward= and against=.")
            against, toward = self.classes if len(self.classes) == 2 else (1, 2)
        whole = probes.direction(site, toward, against)
        parts = self.features.parts(pooling, site)
        if part not in parts:
            raise ValueError(f"The probe at {site} reads {' and '.join(parts)}, not {part!r}.")
        return vs.Direction(whole.vector.chunk(len(parts))[parts.index(part)], whole.model, site, whole.fingerprint)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Chance-corrected test accuracy: `subset, pooling, site, value, low, high, null`, and that on `validation`."""
        tables = []
        for (subset, pooling), probes in self.probes.items():
            test, val = (table.query("metric == 'kappa'") for table in (probes.scores, probes.validation))
            tables.append(test.assign(subset=subset, pooling=pooling, validation=val["value"].fillna(0).to_numpy()))
        return pd.concat(tables).drop(columns="metric").set_index(["subset", "pooling"]).reset_index()

    def best(self, subset: Hashable | None = None, sites: Sequence[str] | None = None) -> pd.Series:
        """Find the site with the best validation score; of equals, that with the best neighbours.

        Args:
            subset: A value of the column `by`. By default, any.
            sites: Those to choose among. By default, all that the output depends on.

        Returns:
            Its row of `scores`.
        """
        table = self.scores[self.scores["site"].isin(sites or self.used)]
        table = table if subset is None else table[table["subset"] == subset]
        # Few samples make many ties, and the first of them lies at the very edge of where a concept is readable.
        around = table.groupby(["subset", "pooling"])["validation"].rolling(5, center=True, min_periods=1).mean()
        return table.loc[(table["validation"] + 1e-6 * around.droplevel([0, 1])).round(12).idxmax()]

    @cached_property
    def changes(self) -> pd.DataFrame:
        """Each part's largest rise and fall on validation data, if the test data bears it out.

        The tests have Bonferroni's correction for their number.
        """
        moves = []
        for (subset, pooling), table in self.scores[self.scores["site"].isin(self.used)].groupby(["subset", "pooling"]):
            sites = table["site"].tolist()
            values = table["validation"].to_numpy()
            test = self.design[self._rows(subset, "test")]
            for part, sign in product(dict.fromkeys(map(part_of, sites)), (1, -1)):
                members = [n for n, site in enumerate(sites) if part_of(site) == part]
                spans = [(a, b) for b in members for a in range(max(members[0] - 1, 0), b)]
                sizes = [sign * (values[b] - values[a]) - _COST_PER_SITE * (b - a) for a, b in spans]
                if max(sizes, default=0) > 0:
                    start, end = (sites[n] for n in spans[np.argmax(sizes)])
                    gain = np.subtract(
                        *(test._columns(self._predicted(subset, pooling, site)) for site in (end, start))
                    )
                    moves.append((subset, pooling, start, end, *test.contrast(gain), test.exceeds_zero(sign * gain)))
        table = pd.DataFrame(moves, columns=["subset", "pooling", "start", "end", "value", "low", "high", "p"])
        return table.assign(p=table["p"] * len(table)).query("p <= @tk.ALPHA")

    @property
    def sentence(self) -> str:
        moves = [
            f"In {self._name(row.subset)}, with {heatmap.POOLINGS[row.pooling]} pooling, accuracy "
            f"{'rises' if row.value > 0 else 'falls'} by {abs(row.value):.2f} from {row.start} to {row.end}."
            for row in self.changes.itertuples()
        ]
        return " ".join([self.profile.sentence, *moves])

    def draw(self, axes: list[Axes]) -> None:
        heatmap.draw(axes[0], self.scores, self.changes, self._name)
        heatmap.explain(axes)
