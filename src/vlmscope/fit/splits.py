"""Targets and train / val / test splits, and what can be wrong with them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Shaped
from scipy.cluster.hierarchy import DisjointSet

from vlmscope.data.columns import side_of

Column = Shaped[np.ndarray, " sample"]

SHARES = {"train": 0.5, "val": 0.2, "test": 0.3}
TIES = ("twin", "group")
"""The columns whose equal values keep rows on one side of a split."""
FILM = "film_id"
"""The coordinate that is equal for clips of one video. It ties rows as copies of a picture do."""
_MOST_NUMBERED_CLASSES = 10
_AMOUNTS = {"age", "amount", "count", "depth", "distance", "height", "n", "num", "size", "width", "year"}
_CLASSES = {"category", "class", "id", "label", "labels"}


def task_of(target: Column, name: str = "", task: str | None = None) -> str:
    """Binary, multiclass or regression. Text is classes and floats are amounts, unless `task` says otherwise."""
    if task not in (None, "classification", "regression"):
        raise ValueError(f"task is 'classification' or 'regression', not {task!r}.")
    require_filled(target, "target")
    distinct = pd.unique(target).tolist()
    if len(distinct) < 2:
        raise ValueError(f"The target is {distinct[0]!r} for every sample, so there is nothing to tell apart.")
    spellings: dict[str, object] = {}
    for label in distinct:
        other = spellings.setdefault(str(label).strip().casefold(), label)
        if other is not label:
            row = target.tolist().index(label)
            raise ValueError(f"The target has both {other!r} and {label!r}, in sample {row}. Spell one class one way.")
    if task == "regression":
        return task
    if len(distinct) == 2:
        return "binary"
    words = np.flatnonzero(pd.to_numeric(pd.Series(target), errors="coerce").isna())
    if 0 < len(words) <= len(target) / 10:
        raise ValueError(
            f"The target is numbers except in sample {words[0]}, which has {target.tolist()[words[0]]!r}. "
            "Correct or drop that sample."
        )
    kind = pd.Series(distinct).dtype.kind
    if task is None and kind in "iu" and len(distinct) > _MOST_NUMBERED_CLASSES:
        return _task_of_integers(len(distinct), len(target), name)
    return "regression" if task is None and kind == "f" else "multiclass"


def _task_of_integers(distinct: int, samples: int, name: str) -> str:
    """Many integers may be class ids or amounts. The column's name tells, or that few of them recur."""
    words = set(re.findall("[a-z]+", name.lower()))
    recur = 2 * distinct <= samples
    if words & _AMOUNTS or not (recur or words & _CLASSES):
        return "regression"
    if words & _CLASSES and recur:
        return "multiclass"
    raise ValueError(
        f"The target{f' {name!r}' if name else ''} holds {distinct} different whole numbers, which may be class ids or "
        "amounts. Say which with task='classification' or task='regression', or give classes as text and amounts as "
        "floats."
    )


def require_filled(column: Column, name: str) -> None:
    empty = np.flatnonzero(pd.isna(column))
    if len(empty):
        raise ValueError(f"The {name} is missing for {len(empty)} samples, first for sample {empty[0]}.")


def tied_groups(
    columns: Mapping[str, Column], pictures: Column, given: Column | None = None, target: Column | None = None
) -> Column:
    """Return the groups that a split keeps whole and an interval resamples, each numbered by its first row.

    Rows are one group if they share a value in `given`, in one of the `columns`, or in `pictures`. An empty cell ties
    nothing. Neither does a picture or a video that every row has, nor a column in `TIES` that is itself the target.
    """
    ties = [_codes(column) for name, column in columns.items() if name != FILM]
    if target is not None and np.ndim(target) == 1:
        ties = [codes for codes in ties if not np.array_equal(codes, _codes(target))]
    for ids in [pictures, *([columns[FILM]] if FILM in columns else [])]:
        copies = _codes(ids, fold=False)
        if copies.max() > 0:
            ties.append(copies)
    if given is not None:
        require_filled(given, "group")
        ties.append(_codes(given, fold=False))

    groups = DisjointSet(range(len(pictures)))
    for codes in ties:
        first: dict[int, int] = {}
        for row in np.flatnonzero(codes >= 0).tolist():
            groups.merge(row, first.setdefault(codes[row], row))
    firsts: dict[int, int] = {}
    return np.array([firsts.setdefault(groups[row], row) for row in range(len(pictures))])


def _codes(column: Column, fold: bool = True) -> Column:
    """Return a number for each value in order of appearance, and -1 for an empty cell."""

    def key(cell: Any) -> Any:
        return ((cell.strip().casefold() if fold else cell) or None) if isinstance(cell, str) else cell

    return pd.factorize(np.fromiter(map(key, column.tolist()), object, len(column)))[0]


def sides_of(split: Column) -> Column:
    """Return each row's side of the split in the standard spelling: train, val or test."""
    spelled = {cell: side_of(cell) for cell in set(split.tolist())}
    unknown = [row for row, cell in enumerate(split.tolist()) if spelled.get(cell) is None]
    if unknown:
        raise ValueError(f"A split is train, val or test, and sample {unknown[0]} has {split.tolist()[unknown[0]]!r}.")
    return np.array([spelled[cell] for cell in split.tolist()], dtype="U5")


def plan_split(
    target: Column,
    split: Column | None = None,
    groups: Column | None = None,
    seed: int = 0,
    task: str | None = None,
    validate: bool = False,
) -> Column:
    """Return the given split or a new one, once it is sure to give honest held-out scores.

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
    parts = np.array(list(SHARES))
    shares = np.array(list(SHARES.values()))
    counts = np.zeros(len(SHARES))
    dealt = np.zeros(len(strata), dtype=int)
    shuffled = strata.iloc[np.random.default_rng(seed).permutation(len(strata))]
    for turn, group in enumerate(shuffled.sort_values(kind="stable").index, start=1):
        dealt[group] = np.argmax(shares * turn - counts)
        counts[dealt[group]] += 1
    return parts[dealt[member]]


def _checked(split: Column, target: Column, groups: Column | None, task: str) -> Column:
    """Check a given split, and return it in its standard spelling."""
    split = sides_of(split)
    if groups is not None:
        sides = pd.Series(split).groupby(pd.Series(groups), sort=False).unique()
        leaking = sides[sides.map(len) > 1]
        if len(leaking):
            rows = np.flatnonzero(groups == leaking.index[0]).tolist()
            raise ValueError(
                f"Samples {rows[:10]} are one group, such as twins or copies of one picture, yet lie in both "
                f"{' and '.join(leaking.iloc[0][:2])}. That distorts held-out scores: keep each group on one side, or "
                "drop the data's split to have one made."
            )
    for part in ("train", "test"):
        if len(set(target[split == part].tolist())) < 2:
            tied = "" if groups is None or (count := len(set(groups))) > 9 else f" The samples are only {count} groups."
            raise ValueError(
                f"The {part} split needs at least two different targets, and it has "
                f"{dict(Counter(target[split == part].tolist())) or 'no samples'}.{tied} Add samples or change the "
                "split. To have one made in place of the data's own, pass split=False or drop that column."
            )
    if task != "regression" and (unseen := set(target.tolist()) - set(target[split == "train"].tolist())):
        raise ValueError(f"The class {min(unseen, key=str)!r} has no training sample. Add samples of it, or drop it.")
    return split
