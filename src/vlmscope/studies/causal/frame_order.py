"""Does the answer need the order of the frames, or more than one of them? Ask again without either."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from matplotlib.axes import Axes
from scipy.special import softmax

import vlmscope as vs
from vlmscope import ops
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.answers import answer_read
from vlmscope.studies.toolkit.splits import classes_of

_SINGLE_FRAMES = {"first frame": 0, "middle frame": None, "last frame": -1}
_DRAWS = 1999
_TITLES = {"probability": "Probability of the right answer", "changed": "Answers that change"}


def frame_order(
    model: vs.Model,
    data: vs.Samples,
    label: str = "label",
    answers: Mapping[Any, Any] | None = None,
    answer: ops.Op | vs.Read | None = None,
    shuffles: int = 4,
    seed: int = 0,
) -> FrameOrder:
    """Test whether a model answers better with a clip's frames in order than shuffled, and than with one frame alone.

    Each clip is also shown shuffled, reversed, frozen on its first, middle and last frame, and grey, always at its own
    times. The tests are of the right answer's probability among the possible ones, paired by sample. A model that reads
    only the last frame also loses by shuffling, so it takes both tests to show that frames are compared. No difference
    may mean that the task needs no order, or that the model cannot use it: the accuracy tells which.

    Args:
        model: The model to study.
        data: The samples, each with a clip. Rows that share a video, a `twin` or a `group` count as one.
        label: The column that holds each sample's right answer.
        answers: For each label, the word or words that the model says for it, as in `model_answers`.
        answer: In place of labels, one number for each sample that is higher for a better answer, such as
            `ops.LogProbs([vs.Column("answer")])`.
        shuffles: How many random orders of each clip.
        seed: For the orders, the tests and the intervals.

    Returns:
        Each measure for each version of the clips, and what it loses against the original.
    """
    data = model.sample_frames(data)
    short = [row for row in range(len(data)) if len(data.frame_times(row)) < 2]
    if short:
        raise ValueError(f"An order takes a clip of at least two frames, and sample {short[0]} has none such.")
    if shuffles < 1:
        raise ValueError(f"It takes at least one shuffle, not {shuffles}.")
    data = data if answer is not None else data.assign(response=None)
    model = tk.without_thinking(model, data)

    groups = tk.linked_groups(data, label if answer is None else None)
    # The rows of a group get the same orders, since they all have the original in common.
    mixed = [vs.scenes.shuffled(data.assign(twin=groups), seed * shuffles + number) for number in range(shuffles)]
    versions = [("original", data), *(("shuffled", version) for version in mixed)]
    versions += [("reversed", vs.scenes.reversed(data))]
    versions += [(name, vs.scenes.frozen(data, frame)) for name, frame in _SINGLE_FRAMES.items()]
    versions += [("grey", data.assign(video=vs.scenes.blanked(data)["video"]))]
    # One run has all versions, so each frame is encoded once.
    clips = [version.clip(row) for row in range(len(data)) for _, version in versions]
    together = data[np.arange(len(data)).repeat(len(versions))].assign(video=clips)

    if answer is None:
        words = tk.words_for(classes_of(data, label), answers)
        log_probs = tk.answer_log_probs(model, together, words).values.reshape(len(data), len(versions), -1)
        measures = _against_labels(log_probs, np.array([list(words).index(cell) for cell in data[label]]))
    else:
        scores = model.run(vs.Graph(answer=answer_read(answer)), together)["answer"].values
        if scores.size != len(together):
            raise ValueError("The answer must be one number for each sample, as ops.LogitDiff gives.")
        measures = {"score": scores.astype(float).reshape(len(data), -1)}

    names = [name for name, _ in versions]
    by_sample = {name: pd.DataFrame(values.T).groupby(names, sort=False).mean().T for name, values in measures.items()}
    tested = next(iter(measures))
    orders = [[version.cells("video")[row]._frames.places for version in [data, *mixed]] for row in range(len(data))]
    p_order = order_test(measures[tested][:, : 1 + shuffles], orders, groups, seed)
    leads = (by_sample[tested]["original"] - by_sample[tested][name] for name in _SINGLE_FRAMES)
    p_frames = max(tk.sign_test(lead.to_numpy(), groups, seed) for lead in leads)
    bootstrap = tk.Bootstrap(groups, seed)
    return FrameOrder(p_order, _table(by_sample, bootstrap), p_frames, len(data), bootstrap.groups)


def order_test(
    scores: Float[np.ndarray, "sample order"], orders: list[list[Any]], groups: Shaped[np.ndarray, " sample"], seed: int
) -> float:
    """Return the p-value that the first order, which is the original, scores higher than a random one.

    If the order makes no difference, each of a group's distinct orders could as well have been the original. A test of
    signs against the shuffles' mean would not do, since that difference is skewed.
    """
    names = pd.unique(groups)
    if len(names) < FEWEST_GROUPS:
        return 1.0
    rng = np.random.default_rng(seed)
    drawn = np.zeros(_DRAWS)
    for name in names:
        rows = np.flatnonzero(groups == name)
        of_group = zip(*(orders[row] for row in rows), strict=True)
        distinct = dict(zip(of_group, scores[rows].sum(0), strict=True))
        drawn += rng.choice(list(distinct.values()), _DRAWS)
    # Orders that differ by rounding alone are ties.
    reached = drawn >= scores[:, 0].sum() - 1e-6 * np.abs(scores[:, 0]).sum()
    return float((1 + reached.sum()) / (1 + _DRAWS))


def _against_labels(
    log_probs: Float[np.ndarray, "sample version answer"], truth: Shaped[np.ndarray, " sample"]
) -> dict[str, Float[np.ndarray, "sample version"]]:
    chosen = log_probs.argmax(-1)
    return {
        "probability": softmax(log_probs, -1)[np.arange(len(truth)), :, truth],
        "accuracy": (chosen == truth[:, None]).astype(float),
        "changed": (chosen != chosen[:, :1]).astype(float),
    }


def _table(by_sample: dict[str, pd.DataFrame], bootstrap: tk.Bootstrap) -> pd.DataFrame:
    rows = {}
    for measure, values in by_sample.items():
        for version in values:
            rows[measure, "mean", version] = bootstrap.mean(values[version].to_numpy())
            if measure != "changed":
                rows[measure, "loss", version] = bootstrap.mean((values["original"] - values[version]).to_numpy())
    return pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["measure", "quantity", "version"]))


@dataclass(frozen=True, repr=False)
class FrameOrder(tk.Test):
    """What the answers lose without the frames' order, from `frame_order`. `p` is of the test against shuffling.

    Attributes:
        table: By `measure`, `quantity` and `version` of the clip: a `value` with its interval. The measures are the
            right answer's `probability`, the `accuracy` and the share of answers `changed`, or else the given `score`.
            The quantities are the `mean`, and the `loss` against the original.
        p_frames: Of the test that the clip beats its first, its middle and its last frame alone.
    """

    table: pd.DataFrame
    p_frames: float
    samples: int
    groups: int

    title = "The order of the frames"

    def statements(self) -> Iterator[str]:
        rows = zip(self.table.index, self.table.to_numpy(), strict=True)
        of = {key: tk.Estimate(*row) for key, row in rows}
        tested = self._measures[0]
        shown, form = ("accuracy", ".0%") if "accuracy" in self._measures else (tested, ".3g")
        means = {version: of[shown, "mean", version].value for version in self.table.index.unique("version")}
        best = max(_SINGLE_FRAMES, key=means.__getitem__)
        yield (
            f"The {shown} is {means['original']:{form}} in order, {means['shuffled']:{form}} "
            f"shuffled, {means['reversed']:{form}} reversed, {means[best]:{form}} with the {best} alone, and "
            f"{means['grey']:{form}} with grey frames."
        )
        if "changed" in self._measures:
            yield f"Shuffling changes {of['changed', 'mean', 'shuffled'].value:.0%} of the answers."
        name = "right answer's probability" if tested == "probability" else tested
        yield f"Shuffling costs the {name} {of[tested, 'loss', 'shuffled']:+.2g}."
        if self.groups < FEWEST_GROUPS:
            yield f"A test takes {FEWEST_GROUPS} independent clips, and the data has {self.groups}."
            return
        yield f"Over {self.samples} clips, the order {self.judged('helps', 'is not shown to help')}."
        verdict = "does" if self.p_frames <= tk.ALPHA else "is not shown to do"
        yield f"The whole clip {verdict} better than each of those single frames (p = {self.p_frames:.2g})."

    @property
    def _measures(self) -> list[str]:
        return list(self.table.index.unique("measure"))

    @property
    def panels(self) -> int:
        return len(self._measures)

    def draw(self, axes: list[Axes]) -> None:
        means = self.table.xs("mean", level="quantity")
        for ax, (measure, rows) in zip(axes, means.groupby("measure", sort=False), strict=True):
            places = -np.arange(len(rows))
            colours = [tk.EFFECT, *[tk.CONTROL] * (len(rows) - 1)]
            ax.axvline(rows["value"].iloc[0], color=tk.EFFECT, linewidth=0.6)
            ax.hlines(places, rows["low"], rows["high"], colors=colours)
            ax.scatter(rows["value"], places, c=colours, zorder=3)
            ax.set_yticks(places, rows.index.get_level_values("version") if ax is axes[0] else [])
            ax.set_title(_TITLES.get(str(measure), str(measure).capitalize()))
            if measure != "score":
                ax.set_xlim(-0.03, 1.03)
