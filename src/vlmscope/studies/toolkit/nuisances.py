"""Columns that go with a label, and could be what a probe reads in its place. They are found, and held fixed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vlmscope.data import Samples
from vlmscope.data.columns import column_key
from vlmscope.fit.design import Design
from vlmscope.fit.significance import ALPHA
from vlmscope.fit.splits import require_filled
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies.toolkit.splits import design_of

Within = str | Sequence[str] | bool | None
Columns = Mapping[str, np.ndarray]
_HAVE_A_ROLE = {"image", "video", "prompt", "response", "history", "split", "twin", "group", "contrast", "within"}
_NAMES_A_ROW = r"(^|_)(id|idx|index|sample)(_|$)"
_RESTATES_THE_LABEL = r"label|answer|class|categor|target|truth|(^|_)gt(_|$)"
_IS_AN_OUTPUT = r"(^|_)(pred\w*|outputs?|scores?|logits?|probs?|probability|confidence|correct|guess|reply)(_|$)"
"""Holding a model's own answer fixed would hide that it follows the label."""
_NO_NUISANCE = re.compile("|".join([_NAMES_A_ROW, _RESTATES_THE_LABEL, _IS_AN_OUTPUT]))
_ROWS_IN_A_BIN = 10
_MOST_BINS = 10


@dataclass(frozen=True)
class Nuisances:
    held: tuple[str, ...] = ()
    """The columns that are held fixed."""
    inseparable: str | None = None
    """A column that goes with the label too closely for that, alone or with those."""
    regrouped: int = 0
    """How many groups were joined to others, as near copies."""

    def require_separable(self) -> None:
        if self.inseparable:
            raise ValueError(next(self.statements()))

    def statements(self) -> Iterator[str]:
        held = " and ".join(map(repr, self.held))
        if self.inseparable:
            start = f"Among samples with the same {held}, the" if held else "The"
            yield (
                f"{start} column {self.inseparable!r} goes with the label in nearly every sample, so the two cannot be "
                "told apart. Add samples in which they disagree. If it only restates the label, drop it or pass "
                "within=False."
            )
        elif held:
            yield f"Only samples with the same {held} are compared."
        if self.regrouped:
            yield (
                f"Joining near copies and neighbouring frames has left {self.regrouped} fewer independent "
                f"sample{'s' * (self.regrouped > 1)}; within=False takes the data's own groups on trust."
            )


def holding_fixed(
    data: Samples, label: str, within: Within, groups: Any, regresses: bool = False, ignored: Any = None
) -> tuple[Samples, Nuisances]:
    """Return the samples with a column `within`, which joins the columns that `find_nuisances` holds fixed."""
    if within in (None, True) and "within" in data:
        within = "within"
    if not isinstance(within, bool | None):
        within = [data._name_of(name) for name in ([within] if isinstance(within, str) else within)]

    def design_with(strata: Any) -> Design:
        return design_of(data.assign(within=strata), label, groups, regresses=regresses)

    columns = data.coordinates() | {name: data[name] for name in (within if isinstance(within, list) else [])}
    nuisances = find_nuisances(columns, data._name_of(label), within, design_with, ignored)
    held = () if nuisances.inseparable else nuisances.held
    return data.assign(within=strata_of({name: columns[name] for name in held}, len(data))), nuisances


def find_nuisances(
    columns: Columns, label: str, within: Within, design_with: Callable[[Any], Design], ignored: Any = None
) -> Nuisances:
    """Take the columns that are named, or else search for those that predict the label. Twins need no search."""
    if within is False:
        return Nuisances()
    plain = design_with(None)
    if isinstance(within, str):
        within = [within]
    named = [] if isinstance(within, bool | None) else list(within)
    for name in named:
        if name == label:
            raise ValueError(f"{label!r} is the label, so it cannot be held fixed.")
        if name not in columns:
            raise ValueError(f"There is no column {name!r} to hold fixed. The columns are {list(columns)}.")
        require_filled(columns[name], name)
    searches = within in (None, True) and not has_twins(plain)
    candidates = dict(_candidates(columns, [label, ignored])) if searches else {}

    held: list[str] = []
    design = plain
    # Of columns that go together, the first that is held may leave the others nothing to explain.
    while chosen := named.pop(0) if named else _best_predictor(design, candidates):
        candidates.pop(chosen, None)
        design = design_with(strata_of({name: columns[name] for name in [*held, chosen]}, len(plain)))
        # With few samples or a rare class, the column is not what leaves too few to compare.
        if design.exceptions < min(FEWEST_GROUPS, plain.exceptions):
            return Nuisances(tuple(held), inseparable=chosen)
        held.append(chosen)
    return Nuisances(tuple(held))


def strata_of(columns: Columns, samples: int) -> list[str] | None:
    """Name each row's values in some columns. Amounts are cut into as many bins as so many samples allow."""
    levels = [_levels(cells, samples) for cells in columns.values()]
    return [", ".join(cells) for cells in zip(*levels, strict=True)] or None


def has_twins(design: Design) -> bool:
    """Say whether most samples have a twin of another class."""
    differs = pd.Series(design.truth).groupby(design.twins).transform("nunique") > 1
    return bool(np.mean(differs & (design.twins >= 0)) > 0.9)


def _candidates(columns: Columns, ignored: list[Any]) -> Iterator[tuple[str, np.ndarray]]:
    left_out = _HAVE_A_ROLE | {column_key(name) for name in ignored if name}
    for name, cells in columns.items():
        is_left_out = column_key(name) in left_out or _NO_NUISANCE.search(column_key(name))
        if not (is_left_out or _names_the_rows(cells)) and len(pd.unique(cells)) > 1:
            yield name, _levels(cells, len(cells))


def _names_the_rows(cells: np.ndarray) -> bool:
    """Say whether a column holds names or serial numbers, which follow the label wherever rows are sorted by it."""
    distinct = pd.unique(cells)
    if 2 * len(distinct) <= len(cells):
        return False
    if cells.dtype.kind not in "iuf":
        return True
    numbers = distinct[np.isfinite(distinct)]
    return not np.any(numbers % 1) and np.ptp(numbers) < 1.5 * len(numbers)


def _levels(cells: np.ndarray, samples: int) -> np.ndarray:
    bins = int(np.clip(samples // _ROWS_IN_A_BIN, 2, _MOST_BINS))
    if cells.dtype.kind in "iuf" and len(pd.unique(cells)) > _MOST_BINS:
        amounts = np.where(np.isfinite(cells), cells, np.nan)
        return np.array(list(map(str, pd.qcut(amounts, bins, duplicates="drop"))))
    return np.array([str(cell).strip().casefold() for cell in cells])


def _best_predictor(design: Design, candidates: dict[str, np.ndarray]) -> str | None:
    """Return the column that explains the most of the label, if it passes a permutation test of them all (max-T)."""
    if not candidates or design.independent < FEWEST_GROUPS:
        return None
    labels = design._centred(design._columns(design.permuted()))
    scores = {}
    for name, levels in candidates.items():
        marks = pd.get_dummies(levels).to_numpy(float)
        sums = np.tensordot(marks / np.sqrt(marks.sum(0)), labels, (0, 0))
        explained = np.square(sums).sum((0, 2))
        # A column with more values explains more by chance.
        scores[name] = (explained - explained[1:].mean()) / (explained[1:].std() + 1e-9)
    best = max(scores, key=lambda name: scores[name][0])
    return best if np.mean(np.max(list(scores.values()), axis=0) >= scores[best][0] - 1e-9) <= ALPHA else None
