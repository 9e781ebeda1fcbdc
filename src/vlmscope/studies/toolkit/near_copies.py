"""Pictures that are nearly copies, or frames of one sequence, by the model's own features. They count as one."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats
from scipy.sparse import coo_array, csgraph
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import NearestNeighbors

from vlmscope.data import Samples
from vlmscope.fit.design import Design
from vlmscope.fit.splits import sides_of
from vlmscope.fit.stats import FEWEST_GROUPS

_NEAR = 0.25
_ALIKE = 0.2
"""A near copy lies within a quarter of the distance that takes in a fifth of all pictures."""
_NEIGHBOURS = 5
_FAR_APART = range(6, 11)
"""In a table that is merely sorted by source, rows so far apart are as alike as neighbours. In a film, less."""


def with_near_copies(features: list[Float[np.ndarray, "sample d"]], design: Design) -> Int[np.ndarray, " sample"]:
    """Return the design's groups, joined wherever several sites' features show near copies or a sequence of frames."""
    if design.independent < FEWEST_GROUPS:
        return design.groups
    # A picture with several questions is looked at once.
    firsts = pd.DataFrame({"picture": design.pictures, "group": design.groups}).drop_duplicates().index.to_numpy()
    # A strong concept would otherwise make all pictures of a class look alike.
    classes = Design(design.truth[firsts], design.groups[firsts], regresses=design.regresses)
    by_site = [_standardised(classes.residuals(values[firsts]), values) for values in features]
    finder = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(firsts) - 1)).fit(np.hstack(by_site))
    nearest = finder.kneighbors(return_distance=False)
    rows = np.broadcast_to(np.arange(len(firsts))[:, None], nearest.shape)

    # A late site may keep little more than one property, so copies must be near at every site.
    is_copy = np.ones(nearest.shape, bool)
    for values in by_site:
        usual = np.quantile(pairwise_distances(values, values[:: 1 + len(values) // 500]), _ALIKE, axis=1)
        is_copy &= np.linalg.norm(values[nearest] - values[:, None], axis=-1) < _NEAR * usual[:, None]
    groups = _linked(design.groups, firsts[rows[is_copy]], firsts[nearest[is_copy]])

    if _is_sequence(rows, nearest, groups[firsts]):
        is_close = np.abs(nearest - rows) <= _NEIGHBOURS
        groups = _linked(groups, firsts[rows[is_close]], firsts[nearest[is_close]])
    return groups


def _is_sequence(rows: np.ndarray, nearest: np.ndarray, groups: np.ndarray) -> bool:
    """Say whether the pictures on both sides of a border between groups are too often among each other's nearest."""

    def pairs(is_chosen: np.ndarray) -> int:
        return len(set(np.minimum(rows, nearest)[is_chosen].tolist()))

    lags = np.abs(nearest - rows)
    crossed = pairs((lags == 1) & (groups[nearest] != groups[rows]))
    far_apart = np.mean([pairs(lags == lag) for lag in _FAR_APART]) / len(groups)
    chance = min(max(2 * _NEIGHBOURS / (len(groups) - 1), 2 * far_apart), 1)
    return bool(stats.binom.sf(crossed - 1, np.count_nonzero(np.diff(groups)), chance) < 0.001)


def _linked(groups: Int[np.ndarray, " sample"], rows: np.ndarray, others: np.ndarray) -> Int[np.ndarray, " sample"]:
    links = coo_array((np.ones(len(rows)), (groups[rows], groups[others])), [len(groups)] * 2)
    return csgraph.connected_components(links, directed=False)[1][groups]


def _standardised(residuals: Float[np.ndarray, "sample d"], values: Float[np.ndarray, "sample d"]) -> np.ndarray:
    return residuals / np.maximum(residuals.std(0), 1e-5 * np.abs(values).max() + 1e-30)


def regrouped(data: Samples, groups: Int[np.ndarray, " sample"]) -> Samples:
    """Return the samples with those groups. One that a split divides moves to its earliest side, so no test leaks."""
    if len(set(groups.tolist())) < FEWEST_GROUPS:
        raise ValueError(
            f"By the model's own features these {len(data)} samples are near copies or frames of a sequence, and make "
            f"only {len(set(groups.tolist()))} independent groups. Add other scenes, or pass within=False to take the "
            "data's own groups on trust."
        )
    if "split" not in data:
        return data.assign(group=groups)
    sides = pd.Categorical(sides_of(data["split"]), ["train", "val", "test"], ordered=True)
    moved = pd.Series(sides).groupby(groups).transform("min")
    if 2 * np.sum(moved == "test") < np.sum(sides == "test"):
        raise ValueError(
            "By the model's own features, most test samples are near copies or neighbouring frames of others that "
            "are not for testing. Split by scene, or pass within=False to take the split on trust."
        )
    return data.assign(group=groups, split=moved.tolist())
