"""Targets and train / val / test splits, and what can be wrong with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Shaped
from scipy.cluster.hierarchy import DisjointSet

Column = Shaped[np.ndarray, " sample"]

SHARES = {"train": 0.5, "val": 0.2, "test": 0.3}
_ALIASES = {"training": "train", "validation": "val", "valid": "val", "dev": "val", "testing": "test"}
_MOST_NUMBERED_CLASSES = 10


def task_of(target: Column) -> str:
    """Text, and up to ten distinct integers, are classes. Other numbers are values to regress."""
    require_filled(target, "target")
    distinct = pd.unique(target).tolist()
    if len(distinct) < 2:
        raise ValueError(f"The target is {distinct[0]!r} for every sample, so there is nothing to tell apart.")
    spellings: dict[str, object] = {}
    for label in distinct:
        if (other := spellings.setdefault(str(label).strip().casefold(), label)) is not label:
            row = target.tolist().index(label)
            raise ValueError(f"The target has both {other!r} and {label!r}, in sample {row}. Spell one class one way.")
    if len(distinct) == 2:
        return "binary"
    kind = pd.Series(distinct).dtype.kind
    words = np.flatnonzero(pd.to_numeric(pd.Series(target), errors="coerce").isna())
    if 0 < len(words) <= len(target) / 10:
        raise ValueError(
            f"The target is numbers except in sample {words[0]}, which has {target.tolist()[words[0]]!r}. "
            "Correct or drop that sample."
        )
    return "regression" if kind == "f" or (kind in "iu" and len(distinct) > _MOST_NUMBERED_CLASSES) else "multiclass"


def require_filled(column: Column, name: str) -> None:
    if len(empty := np.flatnonzero(pd.isna(column))):
        raise ValueError(f"The {name} is missing for {len(empty)} samples, first for sample {empty[0]}.")


def linked(*columns: Sequence[Any]) -> Column:
    """Rows that share a value, other than None, in any of the columns are one group, numbered by its first row."""
    groups = DisjointSet(range(len(columns[0])))
    for column in columns:
        first: dict[Any, int] = {}
        for row, cell in enumerate(column):
            groups.merge(row, row if cell is None else first.setdefault(cell, row))
    firsts: dict[int, int] = {}
    return np.array([firsts.setdefault(groups[row], row) for row in range(len(columns[0]))])


def plan_split(
    target: Column,
    split: Column | None = None,
    groups: Column | None = None,
    seed: int = 0,
    task: str | None = None,
    validate: bool = False,
) -> Column:
    """The given split or a new one, once it is sure to give honest held-out scores.

    With `validate`, a split that has no validation samples gives up some of its training samples for that.
    """
    task = task or task_of(target)
    if groups is not None:
        require_filled(groups, "group")
    split = _checked(_new_split(target, groups, seed, task) if split is None else split, target, groups, task)
    if validate and "val" not in split:
        train = np.flatnonzero(split == "train")
        spared = _new_split(target[train], None if groups is None else groups[train], seed, task) == "test"
        split[train[spared]] = "val"
        if not spared.any():
            raise ValueError("There are too few training samples to spare any for validation. Add samples.")
    return _checked(split, target, groups, task)


def _new_split(target: Column, groups: Column | None, seed: int, task: str) -> Column:
    """Half for training, a fifth for validation and the rest for testing, stratified, with each group kept whole."""
    member = pd.factorize(groups)[0] if groups is not None else np.arange(len(target))
    if task == "regression":
        means = pd.Series(target.astype(float)).groupby(member).mean()
        strata = (means.rank(method="first") - 1) // 10
    else:
        strata = pd.Series(target.astype(str)).groupby(member).agg(lambda labels: "\0".join(sorted(set(labels))))

    # Dealing to whichever part is furthest behind, stratum after stratum, keeps every stratum near the shares.
    parts, shares, counts = np.array(list(SHARES)), np.array(list(SHARES.values())), np.zeros(len(SHARES))
    dealt = np.zeros(len(strata), dtype=int)
    shuffled = strata.iloc[np.random.default_rng(seed).permutation(len(strata))]
    for turn, group in enumerate(shuffled.sort_values(kind="stable").index, start=1):
        dealt[group] = np.argmax(shares * turn - counts)
        counts[dealt[group]] += 1
    return parts[dealt[member]]


def _checked(split: Column, target: Column, groups: Column | None, task: str) -> Column:
    """In its standard spelling."""
    typed = [str(part).strip().lower() for part in split]
    split = np.array([_ALIASES.get(part, part) for part in typed])
    if len(unknown := np.flatnonzero(~np.isin(split, list(SHARES)))):
        raise ValueError(f"A split is train, val or test, and sample {unknown[0]} has {typed[unknown[0]]!r}.")
    if groups is not None:
        sides = pd.Series(split).groupby(pd.Series(groups), sort=False).unique()
        if len(leaking := sides[sides.map(len) > 1]):
            rows = np.flatnonzero(groups == leaking.index[0]).tolist()
            raise ValueError(
                f"Samples {rows[:10]} are one group, such as twins or copies of one picture, yet lie in both "
                f"{' and '.join(leaking.iloc[0][:2])}. That distorts held-out scores: keep each group on one side."
            )
    for part in ("train", "test"):
        if len(set(target[split == part].tolist())) < 2:
            raise ValueError(
                f"The {part} split needs at least two different targets, and it has "
                f"{dict(Counter(target[split == part].tolist())) or 'no samples'}. Add samples or change the split."
            )
    if task != "regression" and (unseen := set(target.tolist()) - set(target[split == "train"].tolist())):
        raise ValueError(f"The class {min(unseen, key=str)!r} has no training sample. Add samples of it, or drop it.")
    return split
