"""What may be compared and exchanged in labelled samples, given their groups and their questions."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats

from vlmscope.fit.significance import sign_test
from vlmscope.fit.splits import Column
from vlmscope.fit.stats import FEWEST_GROUPS, LEVEL, Estimate, wilson

PERMUTATIONS = 499
_MOST_MATCHED = 10
Values = Float[np.ndarray, "sample ..."]


class Design:
    """A target, with the groups and the questions that a score and a test of it must respect.

    Samples are compared only with others that have the same question, so that a question which predicts the label
    explains nothing. Where that would leave under half of them, as when each has its own question, all are compared,
    and `is_confounded` says that only what cannot see the question may be trusted. Index it to take rows.

    Args:
        target: Each sample's class or amount.
        groups: Samples of one group are not independent.
        questions: Equal for samples with the same question.
        pictures: Equal for samples with the same pictures.
        regresses: Whether the target is an amount, which then counts by its rank.
        seed: For the permutations.
        within: A nuisance to hold fixed. Only samples with the same value are compared.
        twins: Equal for samples that differ in nothing but the target.
    """

    def __init__(
        self,
        target: Column,
        groups: Column,
        questions: Any = None,
        pictures: Any = None,
        regresses: bool = False,
        seed: int = 0,
        within: Any = None,
        twins: Any = None,
    ) -> None:
        self.classes, self.truth = np.unique(target, return_inverse=True)
        self.regresses = regresses
        self.seed = seed
        self.groups = _numbered(groups)
        self.pictures = np.arange(len(target)) if pictures is None else _numbered(pictures)
        self.strata = 0 * self.truth if questions is None else _numbered(questions)
        self.is_confounded = bool(np.mean(pd.Series(self.truth).groupby(self.strata).transform("nunique") > 1) < 0.5)
        self.strata *= not self.is_confounded
        self.has_several_questions = bool(self.strata.any())
        if within is not None:
            self.strata = _paired_up(self.strata, _numbered(within))
        self.twins = np.full(len(target), -1) if twins is None else _numbered(twins)

    def __getitem__(self, rows: Any) -> Design:
        part = copy.copy(self)
        for name in ("truth", "groups", "pictures", "strata", "twins"):
            setattr(part, name, getattr(self, name)[rows])
        vars(part).pop("weights", None)
        return part

    def __len__(self) -> int:
        return len(self.truth)

    @property
    def independent(self) -> int:
        """The number of groups."""
        return len(set(self.groups.tolist()))

    @property
    def comparable(self) -> int:
        """The number of groups that share a stratum with another class."""
        return len(set(self.groups[self.weights.any(1)].tolist()))

    @property
    def rarest(self) -> int:
        """In how many groups the rarest class occurs; for an amount, half of them."""
        counts = pd.Series(self.groups).groupby(self.truth).nunique()
        return self.independent // 2 if self.regresses else int(counts.min())

    def _columns(self, labels: Int[np.ndarray, "sample ..."]) -> Float[np.ndarray, "sample ... column"]:
        """Class numbers as numbers to regress on: one column for two classes or an amount, else one for each class.

        A class number of -1, for no answer, is none of the classes, and with two of them lies halfway.
        """
        if self.regresses:
            return labels[..., None].astype(float)
        marks = np.eye(len(self.classes) + 1)[labels][..., :-1]
        return marks if len(self.classes) > 2 else (1 + np.diff(marks)) / 2

    @cached_property
    def weights(self) -> Float[np.ndarray, "sample column"]:
        """The target as columns to regress on, less their mean for each question."""
        return self._centred(self._columns(self.truth))

    def _centred(self, values: Values) -> Values:
        flat = pd.DataFrame(np.reshape(values, (len(self), -1)), dtype=float)
        return (flat - flat.groupby(self.strata).transform("mean")).to_numpy().reshape(np.shape(values))

    def difference(self, values: Values) -> Float[np.ndarray, "..."]:
        """Take the second class's mean less the first's, among samples with the same question.

        Args:
            values: `[sample, ...]`.

        Returns:
            The difference, without the axis of samples.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.tensordot(self.weights[:, 0], values, 1) / np.square(self.weights).sum()

    def residuals(self, values: Float[np.ndarray, "sample d"]) -> Float[np.ndarray, "sample d"]:
        """Remove what the class and the question explain, as `control_directions` needs.

        Args:
            values: `[sample, d]`.

        Returns:
            What is left, of the same shape.
        """
        centred = self._centred(values)
        return centred - self.weights @ np.linalg.lstsq(self.weights, centred)[0]

    def errors(self, values: Float[np.ndarray, "sample d"], count: int) -> Float[np.ndarray, "count d"]:
        """Draw errors that the `difference` of some values might have, by a wild bootstrap over the groups.

        Args:
            values: `[sample, d]`.
            count: How many. More of them begin with the same ones.

        Returns:
            The errors, at their own length, `[count, d]`.
        """
        squares = np.square(self.weights).sum()
        terms = pd.DataFrame(self.weights * self.residuals(values) / squares).groupby(self.groups).sum().to_numpy()
        # A group's residuals are smaller than its errors, by as much as it has moved the fitted means.
        leverage = pd.Series(np.square(self.weights[:, 0]) / squares).groupby(self.groups).sum().to_numpy()
        has_effect = np.abs(pd.DataFrame(self.weights).groupby([self.groups, self.strata]).sum()[0]) > 1e-9
        lost = has_effect.groupby(level=1).any().sum() / len(terms)
        terms = terms / np.sqrt(np.maximum(1 - leverage - lost, 0.1))[:, None]
        return np.random.default_rng(self.seed).standard_normal((count, len(terms))) @ terms

    @property
    def exceptions(self) -> int:
        """In how many groups a sample has another class than most in its stratum. Those are what allows a test."""
        truth: np.ndarray = self.truth
        if self.regresses:
            middle = np.median(truth)
            truth = truth > middle if middle < truth.max() else truth >= middle
        commonest = pd.Series(truth).groupby(self.strata).transform(lambda labels: labels.mode()[0])
        return len(set(self.groups[truth != commonest].tolist()))

    def contrast(self, values: Values) -> Estimate:
        """Estimate the difference between the classes, with a cluster-robust interval.

        The degrees of freedom are Satterthwaite's, so a rare class counts as few samples.

        Args:
            values: `[sample]`. For the `columns` of answers, the result is their chance-corrected accuracy.

        Returns:
            The difference, with its interval.
        """
        centred = self._centred(np.reshape(values, self.weights.shape))
        squares = np.square(self.weights).sum(-1)
        if not squares.any():
            return Estimate(np.nan, np.nan, np.nan)
        value = float((self.weights * centred).sum() / squares.sum())
        if self.independent < FEWEST_GROUPS:
            return Estimate(value, np.nan, np.nan)
        errors = np.bincount(self.groups, (self.weights * (centred - value * self.weights)).sum(-1))
        shares = np.bincount(self.groups, squares) / squares.sum()
        degrees = max(1 / np.square(shares).sum() - 1, 1)
        half = stats.t.ppf((1 + LEVEL) / 2, degrees) * np.linalg.norm(errors) * np.sqrt(1 + 2 / degrees) / squares.sum()
        return Estimate(value, float(value - half), float(value + half))

    def accuracy(self, answers: Int[np.ndarray, " sample"]) -> Estimate:
        """Score answers by chance-corrected accuracy, with every class counting alike (Youden's J).

        Args:
            answers: Each sample's class number, or -1 for no answer.

        Returns:
            The score, with an interval in which a perfect one stays uncertain.
        """
        value, low, high = self.contrast(self._columns(answers))
        chance = 1 / len(self.classes)
        counts = np.bincount(self.truth, minlength=len(self.classes)).clip(1)
        trials = min(self.independent, len(counts) ** 2 / np.sum(1 / counts))
        bounds = (np.array(wilson(np.clip(chance + value * (1 - chance), 0, 1), trials)) - chance) / (1 - chance)
        return Estimate(value, *np.clip([np.minimum(low, bounds[0]), np.maximum(high, bounds[1])], -1, 1).tolist())

    def exceeds_zero(self, values: Values) -> float:
        """Test that the `contrast` of some paired differences is above 0, by flipping the signs of groups.

        Args:
            values: The differences, `[sample]`.

        Returns:
            The one-sided p-value.
        """
        leads = (self.weights * self._centred(np.reshape(values, self.weights.shape))).sum(-1)
        return sign_test(leads, self.groups, self.seed)

    def differs(self, values: Float[np.ndarray, " sample"]) -> float:
        """Test that two classes differ, by permuting their labels.

        Args:
            values: `[sample]`.

        Returns:
            The two-sided p-value.
        """
        sizes = np.abs(self._centred(values) @ self.permuted(4 * PERMUTATIONS + 3))
        return float(np.mean(sizes >= sizes[0] * (1 - 1e-9))) if self.independent >= FEWEST_GROUPS else 1.0

    def permuted(self, count: int = PERMUTATIONS) -> Int[np.ndarray, "sample draw"]:
        """Draw the labels as they might be if they had nothing to do with the pictures.

        Labels stay in their stratum. Those of twins are shuffled among them. Other groups trade their labels whole,
        and in the same order in all strata, in case several questions ask the same thing. A shuffle within a clip would
        not do, since its neighbouring frames are alike and so are their labels.

        Args:
            count: How many draws to make.

        Returns:
            The class numbers as they are in the first column, and a draw in each further one.
        """
        rng = np.random.default_rng(self.seed)
        by_group, by_picture = (rng.random((count, names.max() + 1)) for names in (self.groups, self.pictures))
        is_backwards = rng.random(by_group.shape) < 0.5
        drawn = np.tile(self.truth, (1 + count, 1))

        sets = self._exchangeable()
        rows = np.flatnonzero(sets >= 0)
        keys = by_picture[:, self.pictures[rows]]
        drawn[1:, rows[np.argsort(sets[rows], kind="stable")]] = self.truth[rows[np.argsort(sets[rows] + keys, axis=1)]]

        rows = np.flatnonzero(sets < 0)
        cells = _paired_up(self.strata[rows], self.groups[rows])
        rows = rows[np.argsort(cells, kind="stable")]
        cells = np.sort(cells)
        _, starts, sizes = np.unique(cells, return_index=True, return_counts=True)
        strata = self.strata[rows[starts]]
        groups = self.groups[rows[starts]]
        givers = np.empty((count, len(starts)), int)
        givers[:, np.argsort(strata, kind="stable")] = np.argsort(strata + by_group[:, groups], axis=1)
        # A run of labels is stretched to the length of the group that takes it, and is as likely to run backwards.
        along = (np.arange(len(rows)) - starts[cells] + 0.5) / sizes[cells]
        along = np.where(is_backwards[:, groups[cells]], 1 - along, along)
        taken = starts[givers[:, cells]] + (along * sizes[givers[:, cells]]).astype(int)
        drawn[1:, rows] = self.truth[rows[taken]]
        return drawn.T

    def _exchangeable(self) -> Int[np.ndarray, " sample"]:
        """Number the sets of twins, and the groups that have each of their labels once. Other rows get -1."""
        truth = pd.Series(self.truth)
        twins = _paired_up(self.strata, self.twins)
        is_twin = (self.twins >= 0) & (truth.groupby(twins).transform("nunique") > 1).to_numpy()
        cells = _paired_up(self.strata, self.groups, is_twin)
        classes, sizes = (truth.groupby(cells).transform(measure).to_numpy() for measure in ("nunique", "size"))
        # Amounts all differ in a clip too.
        is_matched = (classes == sizes) & (sizes > 1) & (sizes <= (2 if self.regresses else _MOST_MATCHED))
        return np.where(is_twin, twins, np.where(is_matched, len(self) + cells, -1))

    def _ranking(
        self, labels: Int[np.ndarray, "sample draw"], outputs: Float[np.ndarray, "sample draw column"]
    ) -> Float[np.ndarray, " draw"]:
        """Say how well outputs order the labels, from 0 by chance to 1.

        For two classes that is 2 AUC - 1, for more its mean over each against the rest, and for an amount Spearman's
        correlation.
        """
        reached, possible = np.zeros((2, labels.shape[1]))
        for stratum in np.unique(self.strata):
            members = self.strata == stratum
            wanted, given = (
                stats.rankdata(part, axis=0) for part in (self._columns(labels[members]), outputs[members])
            )
            weights = (wanted - wanted.mean(0)) / members.sum() ** 2
            reached = reached + (weights * given).sum((0, 2))
            possible = possible + (weights * wanted).sum((0, 2))
        return np.divide(reached, possible, out=np.zeros_like(reached), where=possible > 0)

    def _ranking_interval(self, score: float, inflation: float = 1) -> Estimate:
        """Return Wilson's interval for the AUC, whose variance is at most a proportion's in the rarest class."""
        low, high = wilson(np.clip((1 + score) / 2, 0, 1), self.rarest / inflation) if self.rarest else (np.nan, np.nan)
        return Estimate(score, *((2 * low - 1, 2 * high - 1) if self.independent >= FEWEST_GROUPS else (np.nan,) * 2))


def _numbered(names: Any) -> Int[np.ndarray, " sample"]:
    return pd.factorize(pd.Series(list(names), dtype=object))[0]


def _paired_up(*columns: Any) -> Int[np.ndarray, " sample"]:
    return _numbered(zip(*columns, strict=True))
