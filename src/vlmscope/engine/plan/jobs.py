"""Turn a batch's plan into a job: process its pictures, and list what each pass does at each site and block."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch

from vlmscope.anatomy import Site
from vlmscope.anatomy.observing.user_code import is_hooked
from vlmscope.anatomy.structure.unembedding import language_head, scale_and_cap
from vlmscope.engine.compile.draws import Draw
from vlmscope.engine.compile.dropped import blocks_after
from vlmscope.engine.plan.planner import FEATURES, TEXT, UNEDITED, Branch, PassPlan
from vlmscope.engine.plan.sandbox import for_sandbox
from vlmscope.engine.plan.schedule import Batch, Task, new_trunk
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.plan.token_columns import Member, Placer
from vlmscope.engine.runtime.job import (
    ENCODERS,
    Beams,
    BlockVisit,
    Decoding,
    DropVisit,
    FeaturesVisit,
    Head,
    Job,
    Loop,
    Pass,
    SiteVisit,
    Tap,
    Trunk,
    Unembedding,
    Visit,
)
from vlmscope.engine.runtime.lanes import has_work

ATTENTION_CHUNK = 2**24
"""Of probabilities in float32. The steps that make them hold a few such at once."""
Placed = list[tuple[float, Visit]]
"""Visits, each with its place in the model's order."""


def build_job(strategy: Strategy, batch: Batch) -> Job:
    job: Job = []
    for entry in batch.work:
        job += _Passes(strategy, entry, batch.rows).build() if isinstance(entry, Task) else [entry]
    return job


class _Passes:
    """The passes of one task, which is one stage of one run on some of a batch's samples."""

    def __init__(self, strategy: Strategy, task: Task, batch_rows: list[int]) -> None:
        run = task.run
        self.task = task
        self.anatomy = run.anatomy
        self.planner = run.planner
        self.shortcuts = run.shortcuts
        self.merger = strategy.merger
        self.generation = task.stage.generation
        self._strategy = strategy
        self._loss = strategy.experiment.loss

        rows = [batch_rows[sample] for sample in task.samples]
        pickers = run.sequences.pickers(rows)
        self.places = run.sequences.places(rows)
        has_features = not task.stage.from_pixels and self.shortcuts.features
        self.inputs, encoded = run.sequences.inputs(pickers, with_pixels=not has_features)
        self.width = self.inputs["input_ids"].shape[1] if self.anatomy.family.llm else 0
        # A sample's sequences are neighbours in the batch, as they are in their numbers.
        mains = [sample + run.sequences.main_of(row) - row for sample, row in zip(task.samples, rows, strict=True)]
        self.placer = Placer(pickers, task.samples, mains, self.width, task.packing, encoded)
        self._accepted = inspect.signature(type(self.anatomy.model).forward).parameters

    def build(self) -> list[Pass]:
        passes = []
        for tree in self.task.trees:
            trunk = self.task.trunk if tree.cached else new_trunk()
            for plan in tree.passes:
                built = self._pass(plan, trunk, releases=not tree.cached and plan is tree.passes[-1])
                if self.anatomy.sandboxed:
                    later = self.planner.blocks_run(plan.until, TEXT)
                    built = for_sandbox(built, self.anatomy, [b for b in later if b.space == self.shortcuts.stackable])
                passes.append(built)
        return passes

    def _pass(self, plan: PassPlan, trunk: Trunk, releases: bool) -> Pass:
        """Write one pass. With `releases` it is the last that needs the trunk."""
        branches = plan.branches
        generates = plan.until is TEXT
        start = 0
        if all(branch.tail for branch in branches):
            actions = (action for branch in branches for action in branch.actions if action.site is not TEXT)
            start = self.placer.first_column({action.selection for action in actions})
        placed = self._at_sites(plan) + self._at_blocks(plan, start)
        placed += self._after_drops(plan, start, placed)
        visits = _one_for_each_kernel([visit for _, visit in sorted(placed, key=lambda pair: pair[0])])

        # Branches that fork get their rows from the checkpoint, but `generate` needs a prompt for each.
        copies = branches[:1] if branches[0].fork and not generates else branches
        call, inputs, options = self._call(generates, self._savings(visits, start))
        return {
            "kind": "pass",
            "model": self.task.run.model,
            "call": call,
            "inputs": inputs,
            "options": options,
            "samples": list(self.task.frames or self.task.samples),
            "copies": len(copies),
            "features": [branch.features for branch in copies if branch.features],
            "feature_fields": list(self.shortcuts.features),
            "packing": self.task.packing,
            "length": self.placer.shape("llm", packed=True)[1],
            "start": start,
            "trunk": trunk,
            "records": plan.records,
            "releases": releases,
            "visits": visits,
            "stops": True,
            "returns": False,
            "needs_eager": False,
            "chunk": ATTENTION_CHUNK,
            "differentiates": any(self._outcomes(plan)),
            "learns": any(action.learns for branch in branches for action in branch.actions),
            "learned": {},
            "decoding": self._decoding(plan, visits) if generates else None,
            "unembedding": self._unembedding(),
        }

    def _call(self, generates: bool, savings: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """Return which method of the model a pass calls, with its inputs and its further keywords."""
        stage = self.task.stage
        inputs = self.inputs
        if stage.images_only:
            call = f"encode {self._modality}"
            video = self.anatomy.family.video
            if self.task.frames and video:
                inputs = video.frames(inputs, list(self.task.frames.values()))
            keywords = self.anatomy.encoder_keywords(ENCODERS[call])
            return call, {name: value for name, value in inputs.items() if name in keywords}, {"return_dict": True}

        # A trunk goes through generate too, which gives padded prompts other positions than a forward pass does.
        if self.generation and (generates or not stage.from_pixels):
            options = self.generation.options
            if self.task.run.takes_earlier_logits and "logits_to_keep" in self._accepted:
                options = options | {"logits_to_keep": 0}
            elif self._drops_tokens:
                options = options | {"logits_to_keep": [-1]}
            return self.anatomy.own_generate or "generate", inputs, options

        if self._needs_positions():
            positions = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0) + self.anatomy.family.first_position
            inputs = inputs | {"position_ids": positions}
        return "__call__", inputs, savings

    @property
    def _modality(self) -> Literal["image", "video"]:
        return "video" if "pixel_values_videos" in self.inputs else "image"

    @property
    def _drops_tokens(self) -> bool:
        """Whether the model drops tokens if told how many logits to keep, as Gemma 4 does before its last blocks."""
        return bool(getattr(self.anatomy.model.config.get_text_config(), "num_kv_shared_layers", 0))

    def _outcomes(self, plan: PassPlan) -> list[list[str]]:
        """Return for each branch the keys of the reads whose gradients it takes."""
        outcomes = []
        for branch in plan.branches:
            keys = [self._loss if action.learns else action.outcome for action in branch.actions]
            outcomes.append([key for key in dict.fromkeys(keys) if key])
        return outcomes

    def _needs_positions(self) -> bool:
        """Say whether the model must be given positions. Most would count the padding, and Qwen's and OPT do not."""
        counts_padding = "position_ids" in self._accepted and not hasattr(self.anatomy.model.base_model, "rope_deltas")
        mask = self.inputs.get("attention_mask")
        return counts_padding and mask is not None and "position_ids" not in self.inputs and not mask.all()

    def _at_sites(self, plan: PassPlan) -> Placed:
        """Visit each site that has actions, where branches join, or whose activation the trunk keeps."""
        order = self.planner.order
        branches = plan.branches
        forks = [branch.fork for branch in branches if branch.fork]
        replayed = [block for block in self._blocks_before(plan.keeps) if block.space != self.shortcuts.stackable]
        replayed = [block for block in replayed if block not in self._blocks_before(forks[:1])]
        members: dict[Site, list[Member]] = {site: [] for site in (*forks, *plan.keeps, *replayed, plan.until)}
        for number, branch in enumerate(branches):
            for action in (action for action in branch.actions if not action.is_marker):
                members.setdefault(action.site, []).append((action, number))
        members.pop(TEXT, None)
        sources = {action.source for branch in branches for action in branch.actions if action.source}
        members |= {site: [] for site in sources if site not in members}

        placed: Placed = []
        encoding = members.pop(FEATURES, None)
        if encoding:
            placed.append((order[FEATURES.name], self._features([action.key for action, _ in encoding])))
        positions = [order[fork.name] for fork in forks]
        outcomes = self._outcomes(plan)
        for site, at_site in members.items():
            present = np.searchsorted(positions, order[site.name], "right") if forks else len(branches)
            visit = self._site(site, at_site, max(int(present), 1), outcomes)
            visit["joining"] = int(present - np.searchsorted(positions, order[site.name])) if forks else 0
            visit["starts_from_checkpoint"] = forks[:1] == [site]
            visit["is_source"] = site in sources
            visit["keeps"] = site in plan.keeps
            visit["keeps_output"] = site in replayed
            placed.append((order[site.name], visit))
        return placed

    def _at_blocks(self, plan: PassPlan, start: int) -> Placed:
        """Visit each block that is skipped, or that gets other rows or tokens than the model would give it."""
        fork = plan.branches[0].fork
        packing = self.task.packing
        sites = self.anatomy.sites
        kinds: list[tuple[Site, Any]] = []
        for block in self._blocks_before([fork] if fork else []):
            kinds.append((block, "skip" if block.space == self.shortcuts.stackable else "replay"))
        blocks = self._of_stage(self.planner.blocks_run(fork, plan.until))
        # In 16 bits, another order of the sums would show in the results.
        if self.task.stage.images_only and not fork and self.anatomy.model.dtype == torch.float32:
            kinds += [(block, "compact") for block in blocks[:1]]
        joins = bool(fork) and len(plan.branches) > 1 and plan.until is not TEXT
        has_other_rows = bool(start or joins or packing)
        kinds += [(block, "enter") for block in blocks if has_other_rows or (plan.records and block.space == "llm")]

        placed: Placed = [(self.planner.blocks[block], _block_visit(block, kind)) for block, kind in kinds]
        if packing and not fork:
            placed.append((self.planner.order["llm.embed"] - 0.1, _block_visit(sites["llm.embed"], "pack")))
        if packing and plan.until is TEXT:
            placed.append((self.planner.order["llm.norm"] + 0.1, _block_visit(sites["llm.norm"], "unpack")))
        return placed

    def _after_drops(self, plan: PassPlan, start: int, others: Placed) -> Placed:
        """Visit each block that some branch's tokens do not reach."""
        rows = len(self.places)
        gone: dict[Site, np.ndarray] = {}
        for number, branch in enumerate(plan.branches):
            for drop in (one for one in branch.actions if one.is_drop and not self.placer.is_empty(one.selection)):
                pieces = self.placer.pieces([(drop, number)], packed=False)
                which, tokens = np.nonzero(pieces["columns"] >= 0)
                for block in blocks_after(drop.site, self.anatomy):
                    if block not in gone:
                        gone[block] = np.zeros((len(plan.branches) * rows, self.width), bool)
                    gone[block][pieces["row"][which], pieces["columns"][which, tokens]] = True

        # A site inside a block expects all the tokens.
        sites = [self.anatomy.sites[visit["site"]] for _, visit in others if visit["kind"] == "site"]
        entered = {site.block for site in sites if not site.is_block}
        placed: Placed = []
        for block in gone.keys() & set(self.planner.blocks_run(None, plan.until)):
            attention = self.anatomy.sites[f"{block.name}.pattern"].path
            visit: DropVisit = {
                "kind": "drop",
                "site": block.name,
                "path": block.path,
                "in_llm": True,
                "gone": gone[block],
                "is_flash": "flash" in self.task.run.kernels[attention].kind,
                "is_causal": getattr(self.anatomy.model.get_submodule(attention), "is_causal", True),
                "shortens": self.shortcuts.prefix and not (start or plan.records or block.name in entered),
            }
            placed.append((self._drop_position(block.name), visit))
        return placed

    def _drop_position(self, block: str) -> float:
        """Return a drop's place in the model's order, just after its block's arguments have been fitted to the rows."""
        return self.planner.blocks[self.anatomy.sites[block]] + 0.05

    def _blocks_before(self, forks: Iterable[Site]) -> list[Site]:
        """Return the stage's blocks that lie before the last of some sites."""
        last = max(forks, key=lambda fork: self.planner.order[fork.name], default=None)
        return self._of_stage(self.planner.blocks_run(None, last)) if last else []

    def _of_stage(self, blocks: list[Site]) -> list[Site]:
        return [block for block in blocks if block.space == "llm" or self.task.stage.from_pixels]

    def _features(self, keys: list[str]) -> FeaturesVisit:
        counts = np.isin(self.inputs["input_ids"], self.task.run.tables.feed.placeholders).sum(-1).tolist()
        if self.task.frames:
            layout = self.placer.pickers[0].sample.prompt.layouts["llm"]
            is_visual = layout.kind == "visual"
            per_frame = int(np.sum(is_visual & (layout.frame == 0)))
            after_frames = counts[0] - int(is_visual.sum())
            counts = [per_frame] * len(self.task.frames) + [after_frames]
        # A sweep in the vision tower can make more of them than a device holds.
        on_host = keys != [UNEDITED]
        return {
            "kind": "features",
            "in_llm": False,
            "keys": keys,
            "counts": counts,
            "on_host": on_host,
            "modality": self._modality,
        }

    def _site(self, site: Site, members: list[Member], branches: int, outcomes: list[list[str]]) -> SiteVisit:
        """Write the visit of a site, whose activation holds so many `branches`."""
        packed = not (self.generation and site.kind == "logits")
        rows, length = self.placer.shape(site.space, packed)
        in_llm = site.space == "llm"
        operations = self.merger.operations(members, self.placer, packed, outcomes)
        visit: SiteVisit = {
            "kind": "site",
            "site": site.name,
            "path": site.path,
            "tap": _tap_of(site),
            "in_llm": in_llm,
            "heads": site.heads,
            "rows": rows * branches if in_llm else 1,
            "length": length if in_llm else length * branches,
            "columns": None,
            "is_flash": False,
            "is_packed": False,
            "by_interface": False,
            "patches": self.placer.patches() if site.kind == "pixels" else None,
            "operations": [] if site.kind == "scores" else operations,
            "on_scores": operations if site.kind == "scores" else [],
            # transformers collects a bridged block's hidden state from the block within.
            "in_place": site.space == "vision" and site.is_block and self.anatomy.is_bridged,
            "gain": site.gain and (site.gain.kind, site.gain.path, site.gain.eps, site.gain.offset),
            "routing": site.routing,
            "head": self._plain_head() if site.kind == "logits" else None,
            "zero_shot": self.anatomy.options.zero_shot if site.kind == "logits" else {},
            "joining": 0,
            "starts_from_checkpoint": False,
            "keeps": False,
            "is_source": False,
            "keeps_output": False,
        }
        if site.in_kernel:
            kernel = self.task.run.kernels[site.path]
            visit["is_flash"] = "flash" in kernel.kind
            visit["is_packed"] = kernel.is_packed
            # A packed tower's kernel gets one window at a time, and an op on its inputs needs a whole image.
            visit["by_interface"] = kernel.takes_stand_in and (site.has_keys or not kernel.is_packed)
            if site.has_keys and kernel.kind not in ("sdpa", "eager") and not visit["is_flash"]:
                raise ValueError(
                    f"{site.name} needs sdpa, flash or eager attention, and this model uses {kernel.kind!r}."
                )
        return visit

    def _head(self) -> Head | None:
        """Say how the logits are made, or return None if the model has no layer for that."""
        anatomy = self.anatomy
        model = self.anatomy.model
        linear: Any = getattr(model, "classifier", None)
        if anatomy.family.llm:
            linear = language_head(model, anatomy.sites["logits"])
        path = next((path for path, module in model.named_modules() if module is linear), None)
        if path is None:
            return None
        scale, cap = scale_and_cap(model)
        is_plain = not anatomy.sandboxed and anatomy.is_plain_linear(linear) and not is_hooked(linear)
        return {"path": path, "scale": scale, "cap": cap, "is_plain": is_plain}

    def _plain_head(self) -> Head | None:
        """Say how the logits are made, if that is by a plain linear layer whose weights the interpreter can read."""
        head = self._head()
        return head if head and head["is_plain"] else None

    def _unembedding(self) -> Unembedding | None:
        # A pass of one run may take the steps of another on the same model.
        runs = (run for run in self._strategy.runs if run.model == self.task.run.model)
        if not any(run.has_lens for run in runs):
            return None
        head = self._head()
        norm = self.anatomy.sites.get("llm.norm")
        assert head is not None
        return {"norm": norm.path if norm else None, "head": head, "dtype": self.anatomy.model.dtype}

    def _decoding(self, plan: PassPlan, visits: list[Visit]) -> Decoding:
        generation = self.generation
        assert generation is not None
        rows = len(plan.branches) * len(self.places)
        later: list[tuple[float, SiteVisit | DropVisit]] = []
        for visit in visits:
            if visit["kind"] == "drop":
                later.append((self._drop_position(visit["site"]), visit))
            elif visit["kind"] == "site" and visit["in_llm"] and has_work(visit):
                at_step: SiteVisit = {**visit, "rows": rows, "length": self.width, "joining": 0}
                later.append((self.planner.order[visit["site"]], at_step))
        return {
            "seed": generation.seed_for(self.places[0]),
            "ends": generation.ends,
            "pad": generation.pad,
            "dtype": self.anatomy.model.dtype,
            "keys": [branch.actions[-1].key for branch in plan.branches],
            "vision": self.anatomy.sites["vision.embed"].path if "vision" in self.anatomy.towers else None,
            "visits": later,
            "loop": self._loop(plan) if generation.has_own_loop else None,
        }

    def _loop(self, plan: PassPlan) -> Loop:
        generation = self.generation
        assert generation is not None
        draws = [(place, _draw_of(branch)) for branch in plan.branches for place in self.places]
        beams: Beams | None = None
        if generation.beams > 1:
            rules: Any = generation.beam_rules
            beams = {"count": generation.beams, "ranks": [draw for _, draw in draws]} | rules
            # A sample's texts are then the best of one search.
            draws = [(place, 0) for place, _ in draws]
        mask = self.inputs.get("attention_mask")
        is_plain = self.shortcuts.records and generation.plain_cache
        return {
            "follows": generation.follows,
            "steps": generation.steps,
            "seeds": [generation.seed_for(*draw) for draw in draws] if generation.samples else [],
            "beams": beams,
            "is_plain": is_plain,
            "is_inference": is_plain and all(run.has_resident_weights for run in self._strategy.runs),
            "is_padded": mask is not None and not mask.all(),
            "drops_rows": is_plain,
            "joins": self._strategy.joins_streams,
            "hides_padding": generation.has_penalty,
            "streamer": generation.kwargs.get("streamer"),
        }

    def _savings(self, visits: list[Visit], start: int) -> dict[str, Any]:
        """Return the keywords by which a forward pass leaves out the KV cache, and the logits that nothing reads."""
        if "llm" not in self.anatomy.towers:
            return {}
        # BLIP-2 does not name the keyword, and hands it on to its language model.
        takes_keyword = "use_cache" in self._accepted or self.anatomy.family.has_usual_wiring
        options: dict[str, Any] = {"use_cache": False} if takes_keyword else {}
        columns = _logit_columns(visits if "logits_to_keep" in self._accepted and not self.generation else [])
        last = visits[-1] if len(columns) else None
        if last is not None and last["kind"] == "site":
            # A tensor would be moved to the model's first device, and the head may be on another.
            are_last = not self._drops_tokens and columns[0] == self.placer.shape("llm", packed=True)[1] - len(columns)
            last["columns"] = columns
            options["logits_to_keep"] = len(columns) if are_last else (columns - start).tolist()
        return options


def _tap_of(site: Site) -> Tap:
    """Say how the interpreter gets at a site's activation."""
    match site.kind:
        case "heads" | "neurons":
            return "input"
        case "scores" | "pattern":
            return "probabilities" if site.is_output else "attention"
        case "logits":
            return "logits" if site.space == "llm" else "classes"
        case kind:
            return kind


def _one_for_each_kernel(visits: list[Visit]) -> list[Visit]:
    """Merge the visits of a module's scores and its pattern, which come from the same call of the kernel."""
    merged: dict[object, Visit] = {}
    for number, visit in enumerate(visits):
        if visit["kind"] == "site" and visit["tap"] == "attention":
            scores = merged.get(visit["path"], visit)
            merged[visit["path"]] = {**visit, "on_scores": scores["on_scores"] if scores["kind"] == "site" else []}
        else:
            merged[number] = visit
    return list(merged.values())


def _draw_of(branch: Branch) -> int:
    return next((action.node.op.number for action in branch.actions if isinstance(action.node.op, Draw)), 0)


def _block_visit(site: Site, kind: Any) -> BlockVisit:
    return {"kind": kind, "site": site.name, "path": site.path, "in_llm": site.space == "llm"}


def _logit_columns(visits: list[Visit]) -> np.ndarray:
    """Return the columns whose logits some operation takes."""
    at_logits = (visit for visit in visits if visit["kind"] == "site" and visit["tap"] == "logits")
    columns = [operation["pieces"]["columns"].ravel() for visit in at_logits for operation in visit["operations"]]
    return np.setdiff1d(np.concatenate([[-1], *columns]), [-1])
