"""Effects in a model that computes in 16 bits, where a pass of another shape can move an answer more than an edit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

import vlmscope as vs
from vlmscope import ops
from vlmscope.studies import toolkit as tk
from vlmscope.tokens import Selector

Case = Sequence[vs.Edit]
"""Edits that are made together."""
Answers = Callable[..., Float[np.ndarray, "sample case"]]
"""Runs the edits that it is given."""
_JITTERS = 8


@ops.op(batched=True, across="feature")
def jitter(hidden: Float[Tensor, "*batch d"], size: float, number: int) -> Float[Tensor, "*batch d"]:
    """Scale each feature by a factor within `size` of 1. Each `number` has other factors."""
    phases = torch.arange(1, hidden.shape[-1] + 1, device=hidden.device) ** 2 * (1.0 + number)
    return hidden * (1 + size * phases.sin())


def swept(cases: Sequence[Case]) -> list[vs.Edit]:
    """Return the cases as edits with one sweep. What all cases have in common is not swept."""
    names = [field.name for field in fields(vs.Edit)]
    points = [{(n, name): getattr(edit, name) for n, edit in enumerate(case) for name in names} for case in cases]
    sweep = vs.Sweep("case", points)
    parts = {
        key: part if all(point[key] is part for point in points) else sweep[key] for key, part in points[0].items()
    }
    parts[0, "site"] = sweep[0, "site"]  # A single case needs its dimension too.
    return [vs.Edit(**{name: parts[n, name] for name in names}) for n in range(len(cases[0]))]


def against_own_baseline(answers: Answers, cases: Sequence[Case]) -> Float[np.ndarray, "sample case"]:
    """Return each case's answer, less that of an edit which changes nothing at the same site and in the same run.

    The two share everything before that site, and so its rounding.
    """
    idle: dict[Any, Case] = {}
    for case in cases:
        idle.setdefault(case[0].site, [replace(edit, op=ops.Scale(1)) for edit in case])
    values = answers(*swept([*cases, *idle.values()]))
    baselines = [len(cases) + list(idle).index(case[0].site) for case in cases]
    return values[:, : len(cases)] - values[:, baselines]


def largest_by_rounding(answers: Answers, site: str, where: Selector, spacing: float, effects: int) -> float:
    """Return a bound on what rounding adds to an effect, summed over the samples. It holds for so many `effects`.

    Activations at the site are moved by their last bit. That means nothing, and has all later steps round differently.
    """
    cases = [[vs.Edit(site, where, jitter(spacing, number))] for number in range(_JITTERS)]
    jittered = answers(*swept(cases))
    # An effect is the difference of two answers, each with its own rounding.
    deviation = np.sqrt(2 * jittered.var(axis=1, ddof=1).sum())
    quantile = stats.t.isf(tk.ALPHA / (2 * effects), df=len(jittered) * (_JITTERS - 1))
    return float(quantile * deviation)
