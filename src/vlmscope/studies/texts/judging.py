"""Does an edit change what the model writes? Judge the texts of the same samples with it and without it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Shaped
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope.studies import toolkit as tk

Judge = Callable[[str, Mapping[str, Any]], Any]
Counts = Float[np.ndarray, "2 sample *point"]
"""What each sample adds to a measure's numerator, and to its denominator."""
_LENGTH = "words"


def judge_texts(
    model: vs.Model,
    data: vs.Samples,
    graph: vs.Graph,
    judge: Judge,
    control: vs.Graph | None = None,
    seed: int = 0,
    **generate_kwargs: Any,
) -> JudgedTexts:
    """Compare the texts that a model writes under a sweep with its unedited ones, and with those of a control.

    Every sample writes under every edit with the same random numbers, so the intervals are of paired differences. The
    texts' length is always measured too, since a shorter text has fewer faults of most kinds. The result is as good as
    the judge: read some of the texts.

    Args:
        model: The model to study.
        data: The samples. Rows that share a picture, a `twin` or a `group` count as one.
        graph: The edits, with at most one sweep.
        judge: A function of a text and its row's cells by column, such as `chair(...)`. It returns a number, or a
            pair `(count, total)` for a share that is pooled over samples, or a dict of those. The first is tested.
        control: Edits with the same sweep that should not have the effect, such as steering in a random direction. The
            edit must then differ both from the unedited model and from these, in the same direction.
        seed: For sampling and the intervals.
        **generate_kwargs: For `model.generate`. With `num_return_sequences`, a sample's texts are pooled.

    Returns:
        Each measure at each point, with its change from the unedited model and its lead over the control.

    Example:
        >>> push = ops.Add(torch.ones(576), scale=vs.Sweep("scale", [1, 2]))
        >>> steer = vs.Graph(vs.Edit("llm.20", tokens.last | tokens.generated, push))
        >>> judged = vs.studies.judge_texts(model, data, steer, lambda text, row: "Yes" in text, max_new_tokens=2)
        >>> judged.texts["edited"].dims
        ('sample', 'scale')
    """
    if not graph.edits:
        raise ValueError("The graph has no edits, so its texts would be the unedited ones.")
    graph = _edits_of(graph)
    control = None if control is None else _edits_of(control)
    if len(graph.sweeps) > 1:
        raise ValueError("Texts are compared along one sweep. To move several arguments, sweep tuples of them.")
    if control is not None and _points_of(control) != _points_of(graph):
        raise ValueError("The control must have the graph's sweep, so that each point is compared with its own.")

    graphs = {"unedited": vs.Graph(), "edited": graph} | ({} if control is None else {"control": control})
    texts = {}
    counts = {}
    for arm, edits in graphs.items():
        # The unedited texts come first, so a judge that fails does so before the long runs.
        texts[arm] = model.generate(edits, data, seed=seed, **generate_kwargs)["text"]
        if len(texts[arm]) != len(data):
            raise ValueError(
                "Every sample must write under every edit. Take the rows that were left out from the data."
            )
        counts[arm] = _judged(texts[arm], data, judge, [sweep.name for sweep in edits.sweeps])
        if list(counts[arm]) != list(counts["unedited"]):
            raise ValueError("The judge must give the same measures for every text.")

    name, labels = _points_of(graph)
    groups = tk.linked_groups(data)
    table = _table(counts, pd.Index(labels, name=name), tk.Bootstrap(groups, seed))
    tested = next(iter(counts["edited"]))
    references = [counts[arm][tested] for arm in counts if arm != "edited"]
    p, point = paired_test(counts["edited"][tested], references, groups, seed)
    return JudgedTexts(p, table, texts, tested, labels[point])


def paired_test(
    edited: Counts, references: list[Counts], groups: Shaped[np.ndarray, " sample"], seed: int
) -> tuple[float, int]:
    """Test that at some point a share lies above all its references, or below them all.

    Returns the p-value, corrected by Bonferroni, and that point. Beating a control alone would not do, since the
    control may merely be harmful.
    """
    leads = np.stack([_leads(edited, reference) for reference in references])
    by_point = []
    for at_point in leads.transpose(2, 0, 1):
        one_sided = [max(tk.sign_test(sign * lead, groups, seed) for lead in at_point) for sign in (1, -1)]
        by_point.append(2 * min(one_sided))
    # A point at which the judge sees no difference at all, such as a dose of 0, could never have been chosen.
    comparisons = max(int(leads.any(1).all(0).sum()), 1)
    best = min(range(len(by_point)), key=lambda point: (by_point[point], -abs(leads[0, :, point].sum())))
    return min(comparisons * by_point[best], 1.0), best


def _leads(edited: Counts, reference: Counts) -> Float[np.ndarray, "sample point"]:
    """Return how much further above the pooled share each sample's counts lie with the edit.

    If the edit makes no difference, a sample's two texts can be swapped. That leaves the pooled share as it is, and
    flips the sign of this lead.
    """
    count, total = (edited + reference).sum(1)
    pooled = np.divide(count, total, out=np.zeros_like(count), where=total > 0)
    return (edited[0] - pooled * edited[1]) - (reference[0] - pooled * reference[1])


def _edits_of(graph: vs.Graph) -> vs.Graph:
    return vs.Graph(*graph.edits, **graph._needed_by(graph.edits))


def _points_of(graph: vs.Graph) -> tuple[str, list[Any]]:
    return next(((sweep.name, list(sweep.labels)) for sweep in graph.sweeps), ("point", ["edited"]))


def _judged(texts: xr.DataArray, data: vs.Samples, judge: Judge, sweeps: list[str]) -> dict[str, Counts]:
    """Return each measure's counts, `[2, sample, point]`."""
    points = texts.sizes[sweeps[0]] if sweeps else 1
    by_point = texts.transpose("sample", *sweeps, ...).values.reshape(len(data), points, -1)
    columns = {name: data.cells(name) for name in data.columns}
    counts: dict[str, Counts] = {}
    for (sample, point, _), text in np.ndenumerate(by_point):
        verdict = judge(text, {name: cells[sample] for name, cells in columns.items()})
        measures = dict(verdict) if isinstance(verdict, Mapping) else {"score": verdict}
        measures.setdefault(_LENGTH, len(text.split()))
        if counts and measures.keys() != counts.keys():
            raise ValueError("The judge must give the same measures for every text.")
        for name, value in measures.items():
            counts.setdefault(name, np.zeros((2, len(data), points)))[:, sample, point] += _as_counts(value, sample)
    return counts


def _as_counts(value: object, sample: int) -> Float[np.ndarray, " 2"]:
    pair = np.array(value if isinstance(value, tuple) else (value, 1))
    if pair.shape != (2,) or pair.dtype.kind not in "biuf" or not np.isfinite(pair).all() or pair[1] < 0:
        raise ValueError(
            f"For sample {sample} the judge gave {value!r}. A measure is a finite number or a pair (count, total), "
            "and (0, 0) for a text that does not count."
        )
    return pair.astype(float)


def _table(counts: dict[str, dict[str, Counts]], points: pd.Index, bootstrap: tk.Bootstrap) -> pd.DataFrame:
    def difference(first: Counts, second: Counts) -> tk.Estimate:
        return bootstrap.estimate(lambda weights: _share(first, weights) - _share(second, weights))

    rows: dict[tuple[str, str, Any], tk.Estimate] = {}
    for measure, unedited in counts["unedited"].items():
        for number, point in enumerate(points):
            edited = counts["edited"][measure][..., number]
            estimates = {
                "unedited": bootstrap.ratio(*unedited[..., 0]),
                "edited": bootstrap.ratio(*edited),
                "change": difference(edited, unedited[..., 0]),
            }
            if "control" in counts:
                control = counts["control"][measure][..., number]
                estimates["control"] = bootstrap.ratio(*control)
                estimates["control's change"] = difference(control, unedited[..., 0])
                estimates["lead"] = difference(edited, control)
            rows |= {(measure, quantity, point): estimate for quantity, estimate in estimates.items()}
    index = pd.MultiIndex.from_tuples(rows, names=["measure", "quantity", points.name])
    return pd.DataFrame(rows.values(), index)


def _share(counts: Counts, weights: Float[np.ndarray, "draw sample"]) -> Float[np.ndarray, " draw"]:
    return (weights @ counts[0]) / (weights @ counts[1])


@dataclass(frozen=True, repr=False)
class JudgedTexts(tk.Test):
    """What a judge makes of the texts under a sweep, from `judge_texts`.

    Attributes:
        table: By `measure`, `quantity` and point: a `value` with its interval. The quantities are the measure
            `unedited`, `edited` and under the `control`, the `change` and the `control's change` from unedited, and
            the edit's `lead` over the control. The intervals are not corrected for the number of points.
        texts: The `unedited`, `edited` and `control` texts, each `[sample, *sweeps]`.
        measure: The one that is tested.
        point: The sweep's value with the smallest p.
    """

    table: pd.DataFrame
    texts: dict[str, xr.DataArray]
    measure: str
    point: Any

    title = "The texts under an edit"

    def statements(self) -> Iterator[str]:
        rows = self.table.xs(self.point, level=2)
        of = {key: tk.Estimate(*row) for key, row in zip(rows.index, rows.to_numpy(), strict=True)}
        sweep = self.table.index.names[2]
        count = len(self.texts["edited"])
        where = (
            f"At {sweep} {self.point}, where the evidence is strongest" if len(self._points) > 1 else "Under the edit"
        )
        before, after = (of[self.measure, quantity].value for quantity in ("unedited", "edited"))
        change = of[self.measure, "change"]
        if np.isnan(change.value):
            yield f"{self.measure} cannot be compared, since with the edit or without it the judge counts nothing."
            return
        yield f"{where}, {self.measure} of {count} samples goes from {before:.3g} to {after:.3g}, by {change:+.3g}."
        if "control" in self.texts:
            yield f"The control gives {of[self.measure, 'control'].value:.3g}."
        other = "both the unedited model and the control" if "control" in self.texts else "the unedited model"
        yield f"The edit {self.judged(f'differs from {other}', f'is not shown to differ from {other}')}."
        if self.measure != _LENGTH:
            length = of[_LENGTH, "unedited"].value
            yield f"The texts' length changes by {of[_LENGTH, 'change']:+.3g} from {length:.3g} words."

    @property
    def _points(self) -> pd.Index:
        return self.table.index.unique(2)

    @property
    def panels(self) -> int:
        return len(self.table.index.unique("measure"))

    def draw(self, axes: list[Axes]) -> None:
        points = self._points
        is_numeric = pd.api.types.is_numeric_dtype(points) and len(points) > 1
        for ax, (measure, rows) in zip(axes, self.table.groupby("measure", sort=False), strict=True):
            quantities = rows.index.get_level_values("quantity")
            for number, (quantity, colour) in enumerate([("change", tk.EFFECT), ("control's change", tk.CONTROL)]):
                changes = rows[quantities == quantity]
                label = "control" if number else "edit"
                if changes.empty:
                    continue
                if is_numeric:
                    order = np.argsort(points)
                    tk.band(ax, points[order], changes.iloc[order], colour, label)
                else:
                    places = np.arange(len(points)) + 0.1 * number
                    ax.vlines(places, changes["low"], changes["high"], color=colour)
                    ax.plot(places, changes["value"], "o", color=colour, label=label)
            if not is_numeric:
                ax.set_xticks(range(len(points)), list(map(str, points)))
                ax.set_xlim(-0.5, len(points) - 0.4)
            unedited = rows[quantities == "unedited"]["value"].iloc[0]
            ax.axhline(0, color="black", linewidth=0.6)
            ax.set(title=f"{measure}\n{unedited:.3g} unedited", xlabel=points.name)
        axes[0].set_ylabel("change from unedited")
        tk.legend_below(axes)
