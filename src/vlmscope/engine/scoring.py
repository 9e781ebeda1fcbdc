"""Score answers of several tokens. Each row runs again with the answers' starts after its prompt, which they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy.special import logsumexp

from vlmscope import ops, tokens
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.reads import CompiledRead
from vlmscope.engine.output.arrays import Fields
from vlmscope.graph import Graph, Read
from vlmscope.graph.sweep import choices
from vlmscope.ops.forms import Forms
from vlmscope.ops.rows import ByRow

Ids = tuple[int, ...]
Chances = Callable[[Ids], Float[np.ndarray, " point"]]
"""The log-probability that one row's reply begins with those tokens."""


def scored_fields(
    experiment: Experiment, rows: list[int], run: Callable[[Experiment], dict[str, xr.DataArray]]
) -> Fields:
    """The values of the reads that have such answers, for some rows."""
    every = {id(action.steps): action.steps[0]["forms"] for read in experiment.scored for action in read.actions}
    row_forms = [
        {form for forms in every.values() for answer in _of_row(forms, row) for form in answer} for row in rows
    ]
    replies = [_fewest_through({form[:-1] for form in forms}) for forms in row_forms]
    vocabularies = [sorted({token for form in forms for token in form}) for forms in row_forms]

    owners = [number for number, of_row in enumerate(replies) for _ in of_row]
    repeated = [experiment.feed.rows[rows[owner]] for owner in owners]
    wanted = ops.LogProbs(ByRow.of("the answers", [tuple(vocabularies[owner]) for owner in owners], repeated))
    graph, name = experiment.graph, experiment.scored[0].name
    reads = graph.needed_by(graph.edits) | {name: Read("logits", tokens.last | tokens.generated, wanted)}
    try:
        again = experiment.continued(
            Graph(*graph.edits, **reads), repeated, [ids for of_row in replies for ids in of_row]
        )
        steps = run(again)[name].values.astype(float)
    except ValueError as error:
        error.add_note(
            "This run has an answer's tokens after each prompt. An edit spares them with & ~tokens.generated."
        )
        raise
    # The sweeps that only the reads use are not in that run.
    names = [sweep.name for sweep in again.sweeps]
    at = tuple(np.array([choice[name] for choice, _ in choices(experiment.sweeps)]) for name in names)

    def chances(number: int) -> Chances:
        def of_form(form: Ids) -> Float[np.ndarray, " point"]:
            reply = next(n for n, ids in enumerate(replies[number]) if ids[: len(form) - 1] == form[:-1])
            columns = np.searchsorted(vocabularies[number], form)
            total = steps[owners.index(number) + reply][..., np.arange(len(form)), columns].sum(-1)
            return np.broadcast_to(total[at], len(experiment.points))

        return of_form

    by_row = [chances(number) for number in range(len(rows))]
    return {read.name: {"value": _values(read, rows, by_row)} for read in experiment.scored}


def _values(read: CompiledRead, rows: list[int], by_row: list[Chances]) -> xr.Variable:
    points: dict[int, list[int]] = {}
    for number, (action,) in enumerate(read.by_point):
        points.setdefault(id(action.steps), []).append(number)
    every = [(numbers, read.by_point[numbers[0]][0].steps[0]["forms"]) for numbers in points.values()]
    most = max(len(_of_row(forms, row)) for _, forms in every for row in rows)
    values = np.full((len(rows), len(read.by_point), most), np.nan)
    for place, (row, chances) in enumerate(zip(rows, by_row, strict=True)):
        for numbers, forms in every:
            log_probs = _log_probs(_of_row(forms, row), chances)[numbers]
            values[place, numbers, : log_probs.shape[1]] = log_probs

    sizes = {"sample": len(rows)} | read.front(1)
    if read.actions[0].steps[0]["gives"]:
        return xr.Variable((*sizes, "feature"), values.reshape(*sizes.values(), -1).astype(np.float32))
    return xr.Variable(tuple(sizes), (values[..., 0] - values[..., 1]).reshape(*sizes.values()).astype(np.float32))


def _log_probs(forms: Forms, chances: Chances) -> Float[np.ndarray, "point answer"]:
    """What goes on to be a longer answer, as "1" may to "10", is not the shorter one."""
    shares = {form: chances(form) for answer in forms for form in answer}
    taken = {form: np.zeros_like(share) for form, share in shares.items()}
    for form, share in shares.items():
        if shorter := next((form[:end] for end in range(len(form) - 1, 0, -1) if form[:end] in shares), None):
            taken[shorter] += np.exp(share - shares[shorter])
    left = {form: share + np.log1p(-taken[form].clip(max=1 - 1e-12)) for form, share in shares.items()}
    return np.stack([logsumexp([left[form] for form in answer], axis=0) for answer in forms], axis=-1)


def _fewest_through(starts: set[Ids]) -> list[Ids]:
    """The sequences that are not the start of another."""
    ordered = sorted(starts)
    return [
        ids for ids, after in zip(ordered, [*ordered[1:], None], strict=True) if not after or after[: len(ids)] != ids
    ]


def _of_row(forms: Any, row: int) -> Forms:
    return forms.at(row) if isinstance(forms, ByRow) else forms
