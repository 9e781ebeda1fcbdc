"""What holds for all of an experiment's batches: its shortcuts, its stages, its budget and its use of the cache."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from vlmscope.anatomy import Shortcuts
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.model_state import ModelState
from vlmscope.engine.plan.budget import Budget, is_on_cpu, tokens_per_pass
from vlmscope.engine.plan.cache import Cache
from vlmscope.engine.plan.operations import Merger
from vlmscope.engine.plan.planner import TEXT, UNEDITED, Held, Planner, Stage, pseudo_read

_RESULT_BYTES_PER_BATCH, _FEATURE_BYTES_PER_BATCH = 2**28, 2**30
_MOST_SAMPLES = {"local": 256, "remote": 8}
"""A remote batch's pixels make one upload."""


class Strategy:
    """Making one looks at the model's state, which must not happen while the model runs."""

    def __init__(self, experiment: Experiment, batch_size: int | None, model_cache: Cache) -> None:
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
        anatomy, generation, samples = experiment.anatomy, experiment.generation, experiment.preflight.samples
        self.experiment, self.cache, self.shortcuts = experiment, model_cache, _shortcuts(experiment)
        self.planner, self.merger = Planner(experiment, self.shortcuts), Merger(experiment)
        self.trees = cache(self.planner.trees)
        self._stages = {
            (source, has_image): self._plan_stages(source, has_image)
            for source in range(len(experiment.feeds))
            for has_image in {bool(row[source].pictures) for row in samples}
        }
        # In generation the model's own KV cache takes over, whose keys are not where a packed pass has them.
        sites = {action.site for point in experiment.points for action in point if action.in_llm} if generation else ()
        has_keys = any(site.has_keys or site.kind in ("k", "v") for site in sites)
        unpacks = generation is None or (generation.plain_cache and not has_keys)
        self.packs = self.shortcuts.packs and experiment.splits and unpacks

        self._width = max(site.width for site in anatomy.sites.values() if site.name in (site.block, "projector"))
        self.largest_activation = 4 * self._width * max(max(row[-1].shape.tokens.values()) for row in samples)
        """In bytes, for one sample."""
        self.on_cpu = is_on_cpu(anatomy)
        self.budget = self._budget(batch_size)

        self.uses_cache = True
        self.features_stamp: str | None = None
        """The model's part of the key of cached image features, if they are cached."""
        self._trunk_stamps: dict[tuple[int, Stage], str | None] = {}
        if model_cache.limit and self.shortcuts.shares and experiment.splits and not anatomy.hosting:
            self._stamp(ModelState(anatomy))

    @property
    def keys(self) -> set[str]:
        """Of the interpreter's values that make the results."""
        experiment = self.experiment
        texts = {pseudo_read(TEXT, point).key for point in experiment.points if experiment.generation}
        return texts | {action.key for read in experiment.reads if not read.is_scored for action in read.actions}

    def stages(self, source: int, has_image: bool) -> list[Stage]:
        """`source` counts the donors, and then the data itself."""
        return self._stages[source, has_image]

    def trunk_stamp(self, source: int, stage: Stage) -> str | None:
        """The model's part of the key of a stage's unedited trunk, if that is cached."""
        return self._trunk_stamps.get((source, stage))

    def remember(self, budget: Budget) -> None:
        """If passes had to be made smaller, later calls begin with the size that has worked."""
        if budget.tokens < self.budget.tokens:
            self.cache.fitting_tokens[bool(self.experiment.tracked)] = budget.tokens

    def give_up_cache(self) -> bool:
        """Free its memory, and use it no more in this call. Returns whether that changes anything."""
        was_used = self.uses_cache and bool(self.cache.size or self.features_stamp or self._trunk_stamps)
        self.cache.forget("features", "trunk", "replay")
        self.uses_cache, self.features_stamp, self._trunk_stamps = False, None, {}
        return was_used

    def _plan_stages(self, source: int, has_image: bool) -> list[Stage]:
        experiment = self.experiment
        is_donor, scored = source < len(experiment.donors), {read.name for read in experiment.scored}
        points = [experiment.donors[source][1]] if is_donor else experiment.points
        if scored or not has_image:
            points = [[a for a in point if a.read not in scored and (has_image or a.in_llm)] for point in points]
        return self.planner.stages(points, has_image, None if is_donor else experiment.generation)

    def _budget(self, given: int | None) -> Budget:
        experiment, anatomy = self.experiment, self.experiment.anatomy
        length, extents = self.planner.length, experiment.preflight.extents
        actions = (action for read in experiment.reads for action in read.actions)
        logits = max((extents[one.selection][1] for one in actions if one.site.kind == "logits"), default=0)
        tokens = tokens_per_pass(
            anatomy, self._width, length, logits / length, bool(experiment.tracked), self.cache.size
        )
        tokens = min(tokens, self.cache.fitting_tokens.get(bool(experiment.tracked), tokens))
        is_solitary = experiment.generation and experiment.generation.needs_solitude
        if (anatomy.discovered and "batching" not in anatomy.earned) or anatomy.mixes_rows or is_solitary:
            return Budget(1, tokens, is_fixed=True)
        by_result = _RESULT_BYTES_PER_BATCH * len(experiment.feed) // max(experiment.result_bytes, 1)
        features = max(len(stage.points) for stages in self._stages.values() for stage in stages)
        by_features = _FEATURE_BYTES_PER_BATCH // (4 * self._width * self.planner.length * max(features, 1))
        rows = min(by_result, by_features, _MOST_SAMPLES["remote" if anatomy.hosting else "local"])
        return Budget(given or max(rows, 1), tokens, is_fixed=given is not None)

    def _stamp(self, state: ModelState) -> None:
        """A trunk is split off for the cache only if that of every sample will fit there."""
        room = self.cache.limit
        for (source, _), stages in self._stages.items():
            for stage in stages:
                if stage.images_only and UNEDITED in stage.keys:
                    self.features_stamp = state.vision
                if 0 < (size := self._trunk_bytes(source, stage)) <= room:
                    self._trunk_stamps[source, stage] = state.vision if stage.images_only else state.whole
                    room -= size

    def _trunk_bytes(self, source: int, stage: Stage) -> int:
        anatomy, size = self.experiment.anatomy, 0
        shapes = [row[source].shape for row in self.experiment.preflight.samples]
        tokens = {space: sum(shape.tokens[space] for shape in shapes) for space in anatomy.towers}
        config = anatomy.model.config.get_text_config()
        groups = getattr(config, "num_key_value_heads", None)
        grouping = groups / config.num_attention_heads if groups else 1
        for tree in (tree for tree in self.trees(stage, 0, Held()) if tree.cached):
            trunk = tree.passes[0]
            blocks = self.planner.blocks_run(None, trunk.until)
            replayed = [
                b for b in blocks if b.space != self.shortcuts.stackable and (stage.from_pixels or b.space == "llm")
            ]
            size += sum(site.width * tokens[site.space] for site in (*trunk.keeps, *replayed))
            size += sum(2 * grouping * b.width * tokens["llm"] for b in blocks if trunk.records and b.space == "llm")
        return int(size * anatomy.model.dtype.itemsize)


def _shortcuts(experiment: Experiment) -> Shortcuts:
    anatomy, generation = experiment.anatomy, experiment.generation
    shortcuts = Shortcuts.of(anatomy) if experiment.planned else Shortcuts()
    if generation and generation.reaches_model:
        # Only generate itself hands such a keyword on, so no other pass can do any of its work.
        shortcuts = replace(shortcuts, features=(), forks=(), records=False, prefix=False, packs=False)
    if any(not action.in_llm for action in experiment.tracked):
        # The backward pass goes on from the LLM into the vision tower, so both run in one call.
        shortcuts = replace(shortcuts, features=(), packs=False)
    return replace(shortcuts, stacks=shortcuts.stacks and experiment.feed.repeats)
