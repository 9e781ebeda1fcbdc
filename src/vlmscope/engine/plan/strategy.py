"""What holds for all of an experiment's batches: its shortcuts, its stages, its budget and its use of the cache."""

from __future__ import annotations

import inspect
import math
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import torch

from vlmscope.anatomy import Anatomy, Shortcuts, Site
from vlmscope.anatomy.observing.user_code import is_hooked_or_patched
from vlmscope.anatomy.structure.blocks import is_packed
from vlmscope.engine.compile.actions import Action, Point
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.compile.preflight import RunTables, is_read_at_steps
from vlmscope.engine.plan.budget import TOKENS_PER_PASS, Budget, fastest_tokens, fitting_tokens, is_on_cpu
from vlmscope.engine.plan.operations import Merger
from vlmscope.engine.plan.planner import TEXT, UNEDITED, Held, Planner, Stage, pseudo_read
from vlmscope.engine.plan.resources import Resources

_RESULT_BYTES_PER_BATCH = 2**28
_FEATURE_BYTES_PER_BATCH = 2**30
_TOKENS_PER_ANSWER = 2
"""A guess at the length of an answer of several tokens, for the budget alone."""
_MOST_SAMPLES = {"local": 256, "remote": 8}
"""A remote batch's pixels make one upload."""


class Kernel(NamedTuple):
    """How an attention module calls its kernel. It is noted beforehand, as a running model may name another."""

    kind: str
    is_packed: bool
    takes_stand_in: bool
    """Whether the kernel can be replaced through transformers' attention interface."""


class RunPlan:
    """How one run of a job is arranged: a donor's, or the recipient's."""

    def __init__(self, experiment: Experiment, resources: Resources, tables: RunTables, points: list[Point]) -> None:
        anatomy = tables.feed.anatomy
        self.tables = tables
        self.sequences = tables.sequences
        self.anatomy = anatomy
        self.model = resources.number_of(anatomy)
        generation = experiment.generation if tables.sequences.decodes else None
        if generation and tables is not experiment.runs[-1]:
            generation = generation.following()
        self.is_tracked = any(action.is_tracked for action in tables.actions)
        self.has_lens = any(action.has_lens for action in tables.actions)
        self.kernels = {site.path: _kernel_at(anatomy, site) for site in _attention_sites(anatomy, tables.actions)}
        self.has_resident_weights = generation is None or _has_resident_weights(anatomy)

        length = max(sample.shape.tokens[anatomy.towers[-1]] for sample in tables.samples.values())
        self.is_long = length + (generation.steps if generation else 0) > _short_context(anatomy)
        is_untried = anatomy.family.needs_trial and "batching" not in anatomy.options.earned
        self.is_solitary = is_untried or anatomy.mixes_rows or self.is_long
        """Whether each sequence needs a pass of its own."""
        if self.is_solitary and self.is_tracked and tables.has_all_sequences:
            raise ValueError(
                "The gradient of an answer of several tokens takes one pass over all its spellings, and the rows of "
                f"a pass affect each other in {anatomy.name}. Give each answer as one token's id, or as ops.Tokens."
            )

        possible = resources.shortcuts_of(anatomy) if experiment.compiled.context.shares else Shortcuts()
        self.shortcuts = _usable(possible, tables, generation)
        at_logits = (action.selection for action in tables.actions if action.site.kind == "logits")
        self.takes_earlier_logits = any(tables.tails.get(selection, 1) > 1 for selection in at_logits)
        self.packs = self.shortcuts.packs and experiment.splits and self._allows_packing(generation)

        self.planner = Planner(anatomy, self.shortcuts, tables.tails, length)
        self.trees = cache(self.planner.trees)
        gives_unedited = _nearly_encodes_for_recipient(tables, experiment)
        self.stages: dict[bool, list[Stage]] = {}
        """The stages of sequences with pictures, and of those with none."""
        for has_image in {bool(sample.pictures) for sample in tables.samples.values()}:
            reached = points if has_image else [[action for action in point if action.in_llm] for point in points]
            self.stages[has_image] = self.planner.stages(reached, has_image, generation, gives_unedited)
        self.width = max(site.width for site in anatomy.sites.values() if site.is_block or site.name == "projector")
        self.features_stamp: str | None = None
        """The model's part of the key of cached image features, if they are cached."""
        self.trunk_stamps: dict[Stage, str | None] = {}
        """The same for each stage's unedited trunk."""

    def _allows_packing(self, generation: Generation | None) -> bool:
        """Say whether the run's actions can do with prompts that are packed into one row."""
        actions = self.tables.actions
        if any(action.is_drop for action in actions):
            return False
        if generation is None:
            return True
        # In generation the model's own KV cache takes over, whose keys are not where a packed pass has them.
        has_keys = any(one.in_llm and (one.site.has_keys or one.site.kind in ("k", "v")) for one in actions)
        # Nor are any logits but those of the prompts' last tokens.
        return generation.plain_cache and not has_keys and not self.takes_earlier_logits

    def trunk_bytes(self, stage: Stage) -> int:
        """Return what the cache would hold of the stage's unedited trunk, for all samples."""
        anatomy = self.anatomy
        samples = self.tables.samples.values()
        tokens = {space: sum(sample.shape.tokens[space] for sample in samples) for space in anatomy.towers}
        config = anatomy.model.config.get_text_config()
        groups = getattr(config, "num_key_value_heads", None)
        kv_share = groups / config.num_attention_heads if groups else 1

        values = 0.0
        for tree in self.trees(stage, 0, Held()):
            if not tree.cached:
                continue
            trunk = tree.passes[0]
            values += sum(site.width * tokens[site.space] for site in trunk.keeps)
            for block in self.planner.blocks_run(None, trunk.until):
                is_replayed = block.space != self.shortcuts.stackable and (stage.from_pixels or block.space == "llm")
                if is_replayed:
                    values += block.width * tokens[block.space]
                if trunk.records and block.space == "llm":
                    values += 2 * kv_share * block.width * tokens["llm"]
        return int(values * anatomy.model.dtype.itemsize)


class Strategy:
    """The plan of all an experiment's runs. It looks at the model's state, so it is made while the model is at rest."""

    def __init__(self, experiment: Experiment, resources: Resources) -> None:
        self.experiment = experiment
        self.resources = resources
        self.cache = resources.cache
        self.merger = Merger(experiment)
        all_points = [*([donor.actions] for donor in experiment.donors), experiment.points]
        self.runs = [
            RunPlan(experiment, resources, tables, points)
            for tables, points in zip(experiment.runs, all_points, strict=True)
        ]
        self.recipient = self.runs[-1]
        longest = max(max(sample.shape.tokens.values()) for sample in self.recipient.tables.samples.values())
        self.largest_activation = 4 * self.recipient.width * longest
        """In bytes, for one sequence."""
        self.on_cpu = is_on_cpu(experiment.anatomy)
        self.budget = self._budget()
        self.uses_cache = True
        if self.cache.limit and experiment.splits and not experiment.anatomy.hosting:
            self._choose_what_to_cache()

    @cached_property
    def keys(self) -> set[str]:
        """The keys of the interpreter's values that make the results."""
        experiment = self.experiment
        texts = {pseudo_read(TEXT, point).key for point in experiment.points if experiment.generation}
        return texts | {action.key for read in experiment.reads for action in read.actions}

    @cached_property
    def joins_streams(self) -> bool:
        """Whether every read of a donor that follows the text comes no later in the model than the ops that use it."""
        if any(run.is_long for run in self.runs):
            return False
        by_key = self.experiment.compiled.by_key
        for run in self.runs:
            order = run.planner.order
            for action in run.tables.actions:
                sources = [by_key[key] for key in action.references if key in by_key and is_read_at_steps(by_key[key])]
                if any(order.get(source.site.name, 0) > order[action.site.name] for source in sources):
                    return False
        return True

    def remember(self, budget: Budget) -> None:
        """Note a budget that had to shrink, so that later calls begin with the size that has worked."""
        if budget.tokens < self.budget.tokens:
            self.cache.fitting_tokens[bool(self.experiment.tracked)] = budget.tokens

    def give_up_cache(self) -> bool:
        """Free the cache's memory, and use it no more in this call. Return whether that changes anything."""
        has_stamps = any(run.features_stamp or run.trunk_stamps for run in self.runs)
        was_used = self.uses_cache and bool(self.cache.size or has_stamps)
        self.cache._forget("features", "trunk", "replay")
        self.uses_cache = False
        for run in self.runs:
            run.features_stamp = None
            run.trunk_stamps = {}
        return was_used

    def _budget(self) -> Budget:
        """Choose how many samples a batch and how many tokens a pass may hold."""
        experiment = self.experiment
        generation = experiment.generation
        differentiates = bool(experiment.tracked)
        runs = {run.model: run for run in self.runs}.values()
        logits_share = self._logits_share()
        fitting = min(
            fitting_tokens(run.anatomy, run.width, run.planner.length, logits_share, differentiates, self.cache.size)
            for run in runs
        )
        fitting = min(fitting, self.cache.fitting_tokens.get(differentiates, fitting))
        fastest = min(fastest_tokens(run.anatomy, run.width, differentiates) for run in runs)
        tokens = min(fitting, fastest)

        # A step of decoding has one token for each row, so there only the memory of the KV caches limits a pass.
        streams = sum(run.sequences.decodes for run in self.runs)
        lanes = streams * generation.beams if generation else 1
        stretch = min(fitting, max(tokens, TOKENS_PER_PASS["accelerator"])) / (tokens * lanes)
        if any(run.is_solitary for run in self.runs) or (generation and generation.needs_solitude):
            return Budget(1, tokens, is_fixed=True, stretch=stretch)
        given = self.resources.batch_size
        return Budget(given or self._samples_per_batch(), tokens, given is not None, stretch)

    def _samples_per_batch(self) -> int:
        """Return as many samples as keep a batch's results and its image features within their bounds."""
        experiment = self.experiment
        by_results = _RESULT_BYTES_PER_BATCH * len(experiment) // max(experiment.result_bytes, 1)
        points = max(len(stage.points) for run in self.runs for stages in run.stages.values() for stage in stages)
        feature_bytes = 4 * self.recipient.width * self.recipient.planner.length * max(points, 1)
        by_features = _FEATURE_BYTES_PER_BATCH // feature_bytes
        most = _MOST_SAMPLES["remote" if experiment.anatomy.hosting else "local"]
        return max(min(by_results, by_features, most), 1)

    def _logits_share(self) -> float:
        """Return roughly what share of a pass's tokens have their logits read."""
        extents = self.experiment.preflight.extents
        share = 0.0
        for run in self.runs:
            selections = {action.selection for action in run.tables.actions if action.has_logits}
            most = max((extents[one].tokens for one in selections if one in extents), default=0)
            # Once they are packed, a sample's further sequences are little but the tokens of its answers.
            further_sequences = len(run.tables.samples) / len(self.experiment) - 1
            of_answers = _TOKENS_PER_ANSWER * further_sequences
            share = max(share, min((most + of_answers) / (run.planner.length + of_answers), 1))
        return share

    def _choose_what_to_cache(self) -> None:
        """Stamp what is cached with the model's state. A trunk is cached only if that of every sample will fit."""
        room = self.cache.limit
        for run in (run for run in self.runs if run.shortcuts.shares):
            state = self.resources.state_of(run.anatomy)
            for stage in (stage for stages in run.stages.values() for stage in stages):
                if stage.images_only and UNEDITED in stage.keys:
                    run.features_stamp = state.vision
                size = run.trunk_bytes(stage)
                if 0 < size <= room:
                    run.trunk_stamps[stage] = state.vision if stage.images_only else state.whole
                    room -= size


def _nearly_encodes_for_recipient(tables: RunTables, experiment: Experiment) -> bool:
    """Say whether a donor runs the whole unedited vision tower on the pictures that the recipient needs unedited."""
    recipient = experiment.runs[-1]
    edited = {action.site.name for action in tables.actions if action.is_edit and not action.in_llm}
    is_donor_on_same_data = tables is not recipient and tables.feed is recipient.feed
    return is_donor_on_same_data and edited == {"projector"} and all(action.in_llm for action in recipient.actions)


def _short_context(anatomy: Anatomy) -> float:
    """Return the length beyond which LongRoPE turns every row of a pass by other frequencies."""
    rope = getattr(anatomy.model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def _has_resident_weights(anatomy: Anatomy) -> bool:
    """Say whether the weights stay as they are. Offloaded ones are made anew, and quantised ones may be repacked."""
    are_plain = all(type(weight) is torch.nn.Parameter and not weight.is_meta for weight in anatomy.model.parameters())
    return are_plain and not anatomy.quantisation


def _attention_sites(anatomy: Anatomy, actions: list[Action]) -> set[Site]:
    sites = {action.site for action in actions if action.site.in_kernel}
    if any(action.is_drop for action in actions):
        sites |= {site for site in anatomy.sites.values() if site.in_kernel and site.space == "llm"}
    return sites


def _kernel_at(anatomy: Anatomy, site: Site) -> Kernel:
    attention = anatomy.model.get_submodule(site.path)
    kind = attention.config._attn_implementation
    # The interface does not hand over a module's eager function, and modules go by the name of a flash kernel.
    has_interface = kind == "sdpa" and not anatomy.sandboxed and not anatomy.is_bridged
    # A user's code may go by the kernel's name too, and so may any forward that spells it.
    constants = inspect.unwrap(type(attention).forward).__code__.co_consts
    may_branch = is_hooked_or_patched(attention) or kind in constants
    return Kernel(kind, is_packed(attention), has_interface and not may_branch)


def _usable(shortcuts: Shortcuts, tables: RunTables, generation: Generation | None) -> Shortcuts:
    """Return those of a model's shortcuts that this run can take."""
    if generation and generation.reaches_model:
        # Only generate itself hands such a keyword on, so no other pass can do any of its work.
        shortcuts = replace(shortcuts, features=(), forks=(), records=False, prefix=False, packs=False)
    # A backward pass goes on from the LLM into the vision tower, and pictures and a clip meet only in the whole model.
    if any(action.is_tracked and not action.in_llm for action in tables.actions) or tables.feed.calls_tower_twice:
        shortcuts = replace(shortcuts, features=(), packs=False)
    return replace(shortcuts, stacks=shortcuts.stacks and tables.feed.repeats)
