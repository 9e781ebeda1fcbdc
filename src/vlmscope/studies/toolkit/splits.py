"""Groups, splits and pairs of samples."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped

from vlmscope.data import Samples
from vlmscope.data.clips import short_digest
from vlmscope.data.columns import column_key
from vlmscope.data.images import image_digest
from vlmscope.fit import Probes
from vlmscope.fit.design import Design
from vlmscope.fit.readability import folds_of
from vlmscope.fit.splits import TIES, plan_split, require_filled, sides_of, task_of, tied_groups
from vlmscope.model import Model

_MOST_CLASSES = 10


def held_out(data: Samples, probes: Probes, label: str) -> Samples:
    """Take the rows that binary probes were not fitted on: the test rows, or failing those the validation rows.

    A picture that the probes know is on the side that it was on for them. Any other follows the `split` column, and
    without one it is a test picture.

    Args:
        data: The samples.
        probes: The probes.
        label: The column of their two classes.

    Returns:
        Those rows.
    """
    if probes.task != "binary":
        raise ValueError(f"This study contrasts two classes, and these probes are {probes.task}.")
    sides = sides_of(data["split"]) if "split" in data else np.full(len(data), "test", dtype="U5")
    known: dict[str, set[str]] = {}
    for picture, side in zip(probes.pictures, probes.split, strict=False):
        known.setdefault(picture, set()).add(side)
    for row, picture in enumerate(data.picture_ids().tolist()):
        if picture and len(known.get(picture, ())) == 1:
            (sides[row],) = known[picture]
    for side in ("test", "val"):
        if side in sides:
            if set(data[sides == side].cells(label)) != set(probes.classes):
                raise ValueError(f"The held-out rows' {label!r} must hold both of {probes.classes}, and no other.")
            return data[sides == side]
    raise ValueError("Every row of the data is a training sample, and this study needs some that are held out.")


def linked_groups(data: Samples, label: str | None = None, groups: str | None = None) -> np.ndarray:
    """Find the rows that are not independent: those that share a `twin`, a `group`, a picture or a video.

    Args:
        data: The samples.
        label: The target's column, which ties no rows.
        groups: A further column that ties rows, or "sample" to tie none.

    Returns:
        Each row's group, `[sample]`.
    """
    if groups == "sample":
        return np.arange(len(data))
    ties = {name: data[name] for name in TIES if name in data} | data._film_ids()
    pictures = np.array([" ".join(digests) for digests in picture_digests(data)])
    return tied_groups(ties, pictures, None if groups is None else data[groups], None if label is None else data[label])


def require_pictures(data: Samples) -> None:
    bare = [row for row in range(len(data)) if not data.has_picture(row)]
    if bare:
        raise ValueError(
            f"The study needs a picture in every row, and {len(bare)} have none, first sample {bare[0]}. To leave them "
            "out, pass without_picture='drop' to Samples.read."
        )


def picture_digests(data: Samples) -> list[tuple[str, ...]]:
    """Return a key for each row, which is equal for rows whose pictures and clips have the same pixels."""
    digests = []
    for row in range(len(data)):
        clip = data.clip(row)
        of_clip = [short_digest(clip._identity())] if clip else []
        digests.append((*map(image_digest, data._stills(row)), *of_clip))
    return digests


def split_of(
    data: Samples, target: np.ndarray, groups: np.ndarray, seed: int, task: str | None = None, by: str | None = None
) -> np.ndarray:
    """Take the data's `split` column or make a stratified one, with validation samples and no group divided.

    Args:
        data: The samples.
        target: Each row's class or amount, `[sample]`.
        groups: Each row's group, as from `linked_groups`.
        seed: For a new split.
        task: "binary", "multiclass" or "regression", where the target does not say.
        by: A column, within each of whose values the split must be sound too.

    Returns:
        Each row's side: "train", "val" or "test".
    """
    given = data["split"] if "split" in data else None  # noqa: SIM401
    if by is None:
        return plan_split(target, given, groups, seed, task, validate=True)
    subsets = subsets_of(data, by)
    strata = np.array([f"{cell} at {by} {subset}" for cell, subset in zip(target, subsets, strict=True)])
    split = plan_split(strata, given, groups, seed, "multiclass", validate=True)
    for subset in pd.unique(subsets):
        labels = target[subsets == subset]
        sides = split[subsets == subset]
        if set(labels) != set(target) or len(set(sides)) < 3 or len(set(labels[sides == "test"])) < 2:
            raise ValueError(
                f"Each {by} gets probes of its own, and {by} {subset} lacks a class, or samples for validation or "
                "testing. Add samples, or divide the data by another column."
            )
    return split


def folds_in_turn(data: Samples, groups: np.ndarray, are_given: bool, seed: int) -> Int[np.ndarray, " sample"]:
    """Return folds that test every town in turn, or whatever else the data's split is seen to have been made by.

    If no column shows that, only the split's own test rows are known to be independent of the others. The groups
    show it only if the user gave them.
    """
    sides = sides_of(data["split"])
    candidates = []
    for name, cells in data.coordinates().items():
        values = pd.factorize(cells.astype(str))[0]
        is_on_one_side = pd.Series(sides).groupby(values).nunique().max() == 1
        keeps_groups = pd.Series(values).groupby(groups).nunique().max() == 1
        # Twins and names of pictures say nothing of which pictures show the same place.
        is_coarser = are_given if column_key(name) == "group" else 2 * len(set(values)) <= len(set(groups))
        if column_key(name) != "split" and is_on_one_side and keeps_groups and is_coarser and len(set(values)) > 2:
            candidates.append(values)
    if not candidates:
        return folds_of(groups, sides)
    return folds_of(min(candidates, key=np.max), seed=seed)


def subsets_of(data: Samples, by: str | None) -> Shaped[np.ndarray, " sample"]:
    """Return each row's value of the column `by`, or "all"."""
    if by is None:
        return np.full(len(data), "all")
    require_filled(data[by], by)
    return data[by] if data[by].dtype != object else data[by].astype(str)


def classes_of(data: Samples, label: str) -> list[Any]:
    """Return a label's classes in sorted order. A column of amounts is refused."""
    count = len(set(data[label])) if task_of(data[label], label) == "regression" else 0
    if count > _MOST_CLASSES:
        raise ValueError(f"This study tells classes apart, and {label!r} holds {count} different numbers.")
    return np.unique(data[label]).tolist()


def design_of(data: Samples, label: str, groups: Any = None, seed: int = 0, regresses: bool = False) -> Design:
    """Gather what a test of a label must respect: the data's groups, twins, questions, pictures and `within`.

    Args:
        data: The samples.
        label: The target's column.
        groups: As in `linked_groups`, or each row's group.
        seed: For the permutations.
        regresses: Whether the target is an amount.

    Returns:
        The design.
    """
    members = groups if isinstance(groups, np.ndarray) else linked_groups(data, label, groups)
    questions = [data._texts(row) for row in range(len(data))]
    within, twins = (data[name] if name in data and name != label else None for name in ("within", "twin"))
    return Design(data[label], members, questions, data.picture_ids(), regresses, seed, within, twins)


def paired(model: Model, data: Samples, sites: list[str], design: Design | None = None) -> Int[np.ndarray, "pair 2"]:
    """Pair rows that could swap activations: they have one prompt, and tokens that lie alike.

    Args:
        model: It decides the tokens.
        data: The samples.
        sites: Where the tokens must lie alike.
        design: With one of two classes, each pair has one of each, the first class first, and twins go together.

    Returns:
        Disjoint pairs of row numbers, `[pair, 2]`.
    """
    data = model.sample_frames(data)
    shapes: list[list[Any]] = [[data._texts(row), len(data.frame_times(row))] for row in range(len(data))]
    for row, stratum in enumerate(design.strata if design else ()):
        shapes[row].append(stratum)
    for table in (model.token_table(site, data) for site in sites):
        corners = table.groupby(["sample", "image"])[["x1", "y1", "x1", "y1"]].transform("max").to_numpy()
        for row, boxes in (table[["x0", "y0", "x1", "y1"]] / corners).groupby(table["sample"]):
            shapes[row].append(boxes.fillna(-1).round(3).to_numpy().tobytes())
    pairs = []
    left = list(range(len(data)))
    for groups in [design.groups, 0 * design.groups] if design else [np.zeros(len(data))]:
        waiting: dict[Any, list[int]] = {}
        for row in left:
            side = design.truth[row] if design else 0
            others = waiting.get((groups[row], 1 - side if design else 0, *shapes[row]))
            if others:
                pairs.append((others.pop(0), row) if side or not design else (row, others.pop(0)))
            else:
                waiting.setdefault((groups[row], side, *shapes[row]), []).append(row)
        left = sorted(row for rows in waiting.values() for row in rows)
    if not pairs:
        held = ", agree in what is held fixed," if "within" in data else ""
        raise ValueError(f"No two samples that could swap tokens have one prompt{held} and have pictures tiled alike.")
    return np.array(pairs)
