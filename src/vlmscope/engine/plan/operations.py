"""Merge the actions of a pass at one site into operations, each of which runs once for all its samples and branches."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from vlmscope.engine.compile.actions import Action, signature
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.plan.answer_edges import answers_of
from vlmscope.engine.plan.token_columns import Member, Placer, stacked
from vlmscope.engine.runtime.job import Operation
from vlmscope.ops.rows import ByRow
from vlmscope.ops.steps import Step

_HOLDS: dict[str, Any] = {"logits": "logits", "scores": "scores", "router": "scores"}


class Merger:
    """What it works out from the actions alone serves every batch."""

    def __init__(self, experiment: Experiment) -> None:
        self._single = experiment.compiled.single_reads
        self._returned = set(experiment.scope.reads)
        self._referenced = {key for run in experiment.runs for key in run.keys.references}
        if experiment.scope.on_device:
            self._referenced |= {action.key for read in experiment.reads for action in read.actions}
            self._returned = set()
            self._single = set()
        self._made_before: set[Action] = set()
        if experiment.scope.replies and not experiment.generation:
            edits = [action for point in experiment.points for action in point if action.is_edit]
            self._made_before = experiment.compiled.needed_for(edits)
        self._signature = cache(signature)
        self._steps = cache(_merged_steps)

    def operations(
        self, members: list[Member], placer: Placer, packed: bool, outcomes: list[list[str]]
    ) -> list[Operation]:
        """Merge a site's actions into operations, in the order of the graph's nodes.

        `outcomes` has, for each branch, the key of the read that each backward pass starts from.
        """
        groups: dict[Any, list[Member]] = {}
        for action, branch in sorted(members, key=lambda member: (member[0].turn, member[0].number)):
            if placer.is_empty(action.selection):
                continue
            waits = placer.has_generated(action.selection, packed)
            key = action.outcome or action.key
            backward = outcomes[branch].index(key) if key in outcomes[branch] else None
            groups.setdefault((self._signature(action), waits, backward), []).append((action, branch))
        return [self._operation(group, placer, packed, backward) for (*_, backward), group in groups.items()]

    def _operation(self, members: list[Member], placer: Placer, packed: bool, backward: int | None) -> Operation:
        actions = tuple(action for action, _ in members)
        first = actions[0]
        return {
            "label": first.label,
            "steps": [_with_rows(step, placer) for step in self._steps(actions)],
            "axes": first.site.axes,
            "pieces": placer.pieces(members, packed),
            "is_edit": first.is_edit,
            "result_keys": [] if first.is_edit else [action.key for action in actions],
            "answers": answers_of(members, placer) if first.selection.role == "answer" else None,
            "is_stepwise": first.selection.role == "step",
            "must_repeat": first in self._made_before and any(step["custom"] for step in first.steps),
            "holds": _HOLDS.get(first.site.kind, "activations"),
            "single": first.squeezed or first.read in self._single,
            "returned": first.read in self._returned and not (first.is_donor or first.standing),
            "referenced": any(action.key in self._referenced for action in actions),
            "backward": backward,
            "source": first.source.name if first.source else None,
            "is_gradient": first.outcome is not None,
            "is_idle": first.site.unused is not None,
        }


def _merged_steps(actions: tuple[Action, ...]) -> list[Step]:
    merged: list[Step] = []
    for steps in zip(*(action.steps for action in actions), strict=True):
        step: Step = steps[0].copy()
        step["args"] = {}
        step["varying"] = {}
        step["refs"] = {}
        step["forms"] = None
        step["largest_id"] = max(one["largest_id"] for one in steps)
        for name, first in steps[0]["args"].items():
            values = [one["args"][name] for one in steps]
            if step["batching"] != "vmap" or all(_is_same(value, first) for value in values):
                step["args"][name] = first
            else:
                step["varying"][name] = stacked(values)
        for name, ref in steps[0]["refs"].items():
            step["refs"][name] = {"keys": [one["refs"][name]["keys"][0] for one in steps], "prepare": ref["prepare"]}
        merged.append(step)
    return merged


def _with_rows(step: Step, placer: Placer) -> Step:
    by_row = {}
    for name, value in step["args"].items():
        if isinstance(value, ByRow):
            are_numbers = name in step["amounts"] or all(isinstance(one, torch.Tensor) for one in value.values[:1])
            by_row[name] = placer.row_values(value, stacks=step["batching"] == "vmap" and are_numbers)
    return (
        {**step, "args": {n: v for n, v in step["args"].items() if n not in by_row}, "by_row": by_row}
        if by_row
        else step
    )


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (np.array_equal(a.detach().numpy(), b.detach().numpy()) if isinstance(a, torch.Tensor) else a == b)
