"""Plan one batch as dicts, lists, tensors and plain functions, which is what survives the trip to a server.

A job is a list of passes, between which values are shared (`share`) and at the end let go (`forget`). A pass is:

    call       the model's method, or "encode" for its image features alone
    inputs     what the processor made, and `options` the other keyword arguments
    copies     how many times the inputs are repeated, once for each lane that starts from them
    features   None, or for each copy the key of the image features that stand in for its pixels
    samples    the batch's samples that its rows are
    start      how many tokens at the start of the prompts are left to the trunk
    visits     in the model's order, each with a module's `path` and the `port` that says what happens there
    stops      whether it ends at its last visit, before the model does
    generate   None, or the settings of generation and the path of the first `vision` block

A visit to a site has `actions`. An action has the op's `steps`, a `key` if it is a read, and `pieces`: for each sample,
the `row` and `columns` of its tokens in the activation. The other visits are described in `resuming`.
"""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import Batch, Feed, Site
from vlmscope.anatomy.sites import eager_attention
from vlmscope.engine.actions import Action, Selection
from vlmscope.engine.experiment import Experiment
from vlmscope.engine.lanes import FEATURES, TEXT, Outline
from vlmscope.engine.picks import Picker
from vlmscope.engine.sandboxing import for_sandbox
from vlmscope.engine.schedule import Lot, Task

Pass = dict[str, Any]


def plan_job(experiment: Experiment, lot: Lot) -> list[Pass]:
    @cache
    def batch(feed: Feed, *samples: int) -> Batch:
        return feed.batch([lot.rows[sample] for sample in samples])

    job: list[Pass] = []
    for task in lot.work:
        if isinstance(task, Task):
            passes = _Passes(experiment, task, batch(task.feed, *task.samples), lot.rows)
            job += map(passes.plan, task.stage.outlines)
        else:
            job.append({"share": task.subjects, "fresh": task.fresh})
    return [*job, {"forget": lot.forget}]


class _Passes:
    def __init__(self, experiment: Experiment, task: Task, batch: Batch, rows: list[int]) -> None:
        self.anatomy, self.planner, self.shortcuts = experiment.anatomy, experiment.planner, experiment.shortcuts
        self.task, self.batch, self.rows = task, batch, [rows[sample] for sample in task.samples]
        own = task.feed is experiment.feed
        self.generation = experiment.generation if own and not task.stage.images_only else None
        steps = experiment.generation.steps if experiment.generation else 0
        self.pickers = [
            Picker(layouts, row, steps) if own else Picker.of_donor(layouts, experiment.feed.samples, row)
            for layouts, row in zip(batch.layouts, self.rows, strict=True)
        ]
        self._pieces: dict[Selection, list[dict[str, Any]]] = {}

    def plan(self, outline: Outline) -> Pass:
        if not self.anatomy.sandboxed:
            return self._plan(outline)
        later = self.planner.blocks_run(outline.until, TEXT)
        later = [block for block in later if block.space == self.shortcuts.stackable]
        return for_sandbox(self._plan(outline), self.anatomy, later)

    def _plan(self, outline: Outline) -> Pass:
        lanes, features = outline.lanes, outline.lanes[0].features
        generates = outline.until is TEXT
        joins = bool(lanes[0].fork) and not (generates and features)
        start = self._start(outline)
        placed = self._at_sites(outline, joins) + self._at_blocks(outline, joins, start)
        visits = [visit for _, visit in sorted(placed, key=lambda pair: pair[0])]

        inputs = {name: value for name, value in self.batch.inputs.items() if not (features and "pixel" in name)}
        copies = lanes[:1] if joins else lanes
        plan: Pass = {"visits": visits, "inputs": inputs, "samples": self.task.samples, "start": start}
        plan |= {"copies": len(copies), "features": features and [lane.features for lane in copies]}
        plan |= {"fields": list(self.shortcuts.features), "generate": None, "stops": True}
        if self.task.stage.images_only:
            accepted = self.anatomy.encoder_keywords()
            inputs = {name: value for name, value in inputs.items() if name in accepted}
            return plan | {"call": "encode", "inputs": inputs, "options": {"return_dict": True}}
        if not (self.generation and (generates or features)):
            return plan | {"call": "__call__", "options": self._savings(visits, start)}

        # A trunk goes through generate too, which gives padded prompts other positions than a forward pass does.
        self._refuse_early_logits(visits)
        if generates:
            firsts = {"vision": self.anatomy.sites["vision.embed"].path}
            plan["generate"] = (
                self.generation.plan(self.rows) | firsts | {"keys": [lane.actions[-1].key for lane in lanes]}
            )
        return plan | {"call": "generate", "options": self.generation.kwargs}

    def _start(self, outline: Outline) -> int:
        """The first column that any lane needs."""
        if not all(lane.tail for lane in outline.lanes):
            return 0
        selections = {action.selection for lane in outline.lanes for action in lane.actions if action.site is not TEXT}
        firsts = [int(piece["columns"][0]) for selection in selections for piece in self.pieces(selection)]
        return min([*firsts, self.batch.inputs["input_ids"].shape[1] - 1])

    def _at_sites(self, outline: Outline, joins: bool) -> list[tuple[float, dict[str, Any]]]:
        order, lanes = self.planner.order, outline.lanes
        forks = [lane.fork for lane in lanes if lane.fork and joins]
        replayed = [block for block in self._skipped(outline.keeps) if block.space != self.shortcuts.stackable]
        actions: dict[Site, list[dict[str, Any]]] = {
            site: [] for site in (*forks, *outline.keeps, *replayed, outline.until)
        }
        for number, lane in enumerate(lanes):
            for action in lane.actions:
                actions.setdefault(action.site, []).append(self._action(action, number))
        actions.pop(TEXT, None)

        visits = []
        for site, own in actions.items():
            width = sum(order[fork.name] <= order[site.name] for fork in forks) if joins else len(lanes)
            visit = self._visit(site, own, max(width, 1))
            visit |= {"keep": site in outline.keeps, "replay": site in replayed, "joining": forks.count(site)}
            visits.append((order[site.name], visit | {"first": bool(forks) and site == forks[0]}))
        return visits

    def _at_blocks(self, outline: Outline, joins: bool, start: int) -> list[tuple[float, dict[str, Any]]]:
        fork, visits = outline.lanes[0].fork, []
        for block in self._skipped([fork] if fork else []):
            visits.append((block, {"port": "skip", "replay": block.space != self.shortcuts.stackable}))
        blocks = self.planner.blocks_run(fork, outline.until)
        # In 16 bits, another order of the sums would show in the results.
        if self.task.stage.images_only and not fork and self.anatomy.model.dtype == torch.float32:
            visits += [(block, {"port": "compact"}) for block in blocks[:1]]
        for block in blocks:
            if outline.prefix and block.space == "llm":
                visits.append((block, {"port": "record"}))
            elif start or (joins and len(outline.lanes) > 1):
                visits.append((block, {"port": "enter"}))
        return [
            (self.planner.blocks[block], visit | {"site": block.name, "path": block.path, "space": block.space})
            for block, visit in visits
        ]

    def _skipped(self, forks: Any) -> list[Site]:
        """The blocks of this stage that lie before any of the forks."""
        before = {block: None for fork in forks for block in self.planner.blocks_run(None, fork)}
        return [block for block in before if block.space == "llm" or self.task.stage.encodes]

    def _visit(self, site: Site, actions: list[dict[str, Any]], width: int) -> dict[str, Any]:
        """`width` is how many lanes the activation holds."""
        visit: dict[str, Any] = {"site": site.name, "path": site.path, "port": site.port, "space": site.space}
        visit |= {"heads": site.heads, "actions": actions, "columns": None}
        visit |= (
            {"rows": width * len(self.rows), "count": None}
            if site.space == "llm"
            else {"rows": 1, "count": width * self.batch.slots[site.space]}
        )
        if site is FEATURES:
            visit["counts"] = np.isin(self.batch.inputs["input_ids"], self.anatomy.placeholders).sum(-1).tolist()
        if site.is_output:
            visit["port"] = "probabilities"
        elif site.port == "pattern":
            module = self.anatomy.model.get_submodule(site.path)
            if (kind := module.config._attn_implementation) not in ("sdpa", "eager"):
                raise ValueError(
                    f"{site.name} needs attn_implementation='sdpa' or 'eager', and this model uses {kind!r}."
                )
            visit["eager"] = eager_attention(module)
        return visit

    def _action(self, action: Action, lane: int) -> dict[str, Any]:
        site = action.site
        pieces = [] if site in (FEATURES, TEXT) else self.pieces(action.selection)
        if lane and site.space == "llm":
            pieces = [piece | {"row": piece["row"] + lane * len(self.rows)} for piece in pieces]
        elif lane:
            shift = lane * self.batch.slots[site.space]
            pieces = [
                p | {name: p[name] + shift for name in ("columns", "keys") if p[name] is not None} for p in pieces
            ]
        return {
            "label": action.label,
            "key": None if action.read is None else action.key,
            "steps": action.steps,
            "axes": site.axes,
            "heads": action.selection.heads and list(action.selection.heads),
            "single": action.single,
            "pieces": pieces,
        }

    def pieces(self, selection: Selection) -> list[dict[str, Any]]:
        if selection not in self._pieces:
            pieces = self._pieces[selection] = []
            for sample, picker in zip(self.task.samples, self.pickers, strict=True):
                layout = picker.layouts[selection.site.space]
                for tile, tokens, keys in picker.pieces(selection):
                    pieces.append(
                        {"sample": sample, "tile": tile, "row": int(layout.row[tokens[0]])}
                        | {"columns": torch.from_numpy(layout.column[tokens]), "positions": torch.from_numpy(tokens)}
                        | {"keys": None if keys is None else torch.from_numpy(layout.column[keys])}
                    )
        return self._pieces[selection]

    def _refuse_early_logits(self, visits: list[dict[str, Any]]) -> None:
        if len(columns := _logit_columns(visits)) and columns[0] < self.batch.inputs["input_ids"].shape[1] - 1:
            raise ValueError(
                "generate has logits only for tokens.last and tokens.generated. For others, use model.run."
            )

    def _savings(self, visits: list[dict[str, Any]], start: int) -> dict[str, Any]:
        """What a forward pass can leave out: the KV cache, and the logits that nothing reads."""
        if "llm" not in self.anatomy.towers:
            return {}
        accepted = inspect.signature(type(self.anatomy.model).forward).parameters
        # BLIP-2 does not name the keyword, and hands it on to its language model.
        options: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted or not self.anatomy.discovered else {}
        if len(columns := _logit_columns(visits)) and "logits_to_keep" in accepted:
            visits[-1]["columns"], options["logits_to_keep"] = columns, columns - start
        return options


def _logit_columns(visits: list[dict[str, Any]]) -> torch.Tensor:
    actions = (action for visit in visits if visit["port"] == "logits" for action in visit["actions"])
    return torch.cat([torch.empty(0).long(), *(piece["columns"] for a in actions for piece in a["pieces"])]).unique()
