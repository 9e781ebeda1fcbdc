"""Deal the samples into batches, and decide what each batch computes and what it takes over from earlier work."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from vlmscope.anatomy import Feed
from vlmscope.engine.compile.preflight import Sample
from vlmscope.engine.plan.budget import PIXELS_AT_ONCE, Budget
from vlmscope.engine.plan.packing import opening_of, pack
from vlmscope.engine.plan.planner import UNEDITED, Held, PassPlan, Stage, Tree
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.runtime.job import Drop, Memo, Packing, Share, Trunk

_CARRIED_BYTES = 2**30
"""How much may wait for a batch later than the next."""
_PASSES_PER_BATCH = 8
"""A batch's pictures, and its prompts before they are packed, are at most so many passes' worth of tokens."""


@dataclass(frozen=True)
class Task:
    """A stage, for some samples of a batch."""

    feed: Feed
    stage: Stage
    samples: list[int]
    rows: float
    """How many samples' worth of tokens those are, once they are packed."""
    tokens: int
    """Of its samples in the tower that takes most."""
    trees: list[Tree]
    packing: Packing | None
    trunk: Trunk
    """The unedited one, with what the cache has of it."""
    trunk_key: str | None

    @property
    def passes(self) -> list[PassPlan]:
        return [plan for tree in self.trees for plan in tree.passes]


@dataclass
class Batch:
    rows: list[int]
    work: list[Task | Share | Drop] = field(default_factory=list)
    prompts: list[np.ndarray] = field(default_factory=list)
    """Each row's token ids, where results name their tokens."""
    forget: list[str] = field(default_factory=list)
    """The sample keys that are not kept for later batches."""

    @property
    def tasks(self) -> list[Task]:
        return [task for task in self.work if isinstance(task, Task)]


def new_trunk() -> Trunk:
    return {"checkpoints": {}, "outputs": {}, "keys": {}}


class Schedule:
    def __init__(self, strategy: Strategy, rows: list[int], budget: Budget) -> None:
        self.strategy, self.experiment, self.budget = strategy, strategy.experiment, budget
        self._samples = self.experiment.preflight.samples
        self.batches = self._dealt(rows)
        self._memo: dict[str, set[str]] = {}
        """For each sample key, the keys of the values that the interpreter will hold."""

    def __iter__(self) -> Iterator[Batch]:
        uses: dict[str, deque[int]] = {}
        for number, rows in enumerate(self.batches):
            for key in self._sample_keys(rows):
                uses.setdefault(key, deque()).append(number)

        carried: dict[str, int] = {}
        for number, rows in enumerate(self.batches):
            batch = self._batch(rows)
            for key in self._sample_keys(rows):
                uses[key].popleft()
                carried.pop(key, None)
                size = len(self._memo.get(key, ())) * self.strategy.largest_activation
                needed = uses[key] and not self.experiment.anatomy.hosting  # A server keeps nothing between jobs.
                if needed and (uses[key][0] == number + 1 or sum(carried.values()) + size <= _CARRIED_BYTES):
                    carried |= {key: size} if size else {}
                elif self._memo.pop(key, None):
                    batch.forget.append(key)
            yield batch

    def remember(self, batch: Batch, memo: Memo) -> None:
        """Put what a batch has just computed into the model's cache."""
        cache = self.strategy.cache
        for entry in batch.work:
            if isinstance(entry, Task):
                if entry.trunk_key and any(plan.keeps or plan.records for plan in entry.passes):
                    cache.put("trunk", entry.trunk_key, entry.trunk)
            elif (
                entry["kind"] == "share"
                and UNEDITED in entry["sample_keys"]
                and (stamp := self.strategy.features_stamp)
            ):
                for pictures in (entry["sample_keys"][UNEDITED][sample] for sample in entry["fresh"]):
                    cache.put("features", stamp + pictures, {UNEDITED: memo[pictures][UNEDITED]})

    def _dealt(self, rows: list[int]) -> list[list[int]]:
        experiment = self.experiment
        if not experiment.splits:
            return [list(range(len(experiment.feed)))] if rows else []
        # Some processors refuse rows with different numbers of images, and in Mllama they would affect each other.
        alike: dict[tuple[int, ...], list[int]] = {}
        for row in experiment.by_picture(rows) if self.strategy.shortcuts.shares else rows:
            alike.setdefault(tuple(feed.image_count(row) for feed in experiment.feeds), []).append(row)

        batches: list[list[int]] = []
        for group in alike.values():
            batch, load = list[int](), np.zeros(())
            for row in group:
                load = load + self._load(row, batch[-1] if batch else None)
                if batch and (len(batch) == self.budget.rows or load.max() > self.budget.tokens):
                    batches.append(batch)
                    batch, load = [], self._load(row, None)
                batch.append(row)
            batches.append(batch)
        return batches

    def _load(self, row: int, previous: int | None) -> np.ndarray:
        """What a row adds to a batch, in each of the ways in which the budget of tokens limits that."""
        if self.budget.is_fixed:
            return np.zeros(())
        loads: list[float] = []
        for source, sample in enumerate(self._samples[row]):
            tokens, before = sample.shape.tokens, None if previous is None else self._samples[previous][source]
            if not self.strategy.shortcuts.features:
                pixels = self.experiment.feeds[source].pixel_count(row)
                loads += [sum(tokens.values()), self.budget.tokens * pixels / PIXELS_AT_ONCE]
                continue
            is_repeat = before is not None and before.vision == sample.vision
            packs = before is not None and self.strategy.packs and (opening := opening_of(sample)) is not None
            shared = sample.shape.opening_length if before and packs and opening == opening_of(before) else 0
            pictures = 0 if is_repeat else tokens["vision"]
            loads += [tokens["llm"] - shared, tokens["llm"] / _PASSES_PER_BATCH, pictures / _PASSES_PER_BATCH]
        return np.array(loads)

    def _batch(self, rows: list[int]) -> Batch:
        batch, everyone = Batch(rows), list(range(len(rows)))
        if self.experiment.anatomy.family.llm and not all(read.single for read in self.experiment.reads):
            batch.prompts = [np.asarray(self.experiment.feed.prompt(row).layouts["llm"].ids) for row in rows]
        for source, (_, reads) in enumerate(self.experiment.donors):
            keys = {sample: self._samples[row][source].whole for sample, row in enumerate(rows)}
            sample_keys = {read.key: keys for read in reads if read.is_donor}
            fresh = self._fresh(sample_keys, everyone)
            self._add_stages(batch, source, fresh)
            self._share(batch, sample_keys, fresh, {})
            if self.strategy.shortcuts.features:
                batch.work.append({"kind": "drop", "keys": [UNEDITED]})
        self._add_stages(batch, len(self.experiment.donors), everyone)
        return batch

    def _add_stages(self, batch: Batch, source: int, chosen: list[int]) -> None:
        samples = {number: self._samples[batch.rows[number]][source] for number in chosen}
        for stage in self.strategy.stages(source, bool(samples[chosen[0]].pictures)) if chosen else ():
            sample_keys: dict[str, dict[int, str]] = {}
            if stage.images_only or not self.experiment.anatomy.family.llm:
                by_pictures = {number: sample.pictures for number, sample in samples.items()}
                by_vision = {number: sample.vision for number, sample in samples.items()}
                sample_keys = {key: by_pictures if key == UNEDITED else by_vision for key in stage.keys}
            cached = self._cached_features(source, sample_keys.get(UNEDITED, {}))
            fresh = self._fresh(sample_keys, chosen)
            size = len(fresh)
            if fresh and stage.images_only and self.experiment.splits and not self.budget.is_fixed:
                most_tokens = max(samples[number].shape.tokens["vision"] for number in fresh)
                most_pixels = max(self.experiment.feeds[source].pixel_count(batch.rows[number]) for number in fresh)
                size = min(self.budget.tokens // most_tokens, PIXELS_AT_ONCE // most_pixels)
            for start in range(0, len(fresh), max(size, 1)):
                numbers = fresh[start : start + max(size, 1)]
                batch.work.append(self._task(batch, source, stage, numbers, [samples[number] for number in numbers]))
            self._share(batch, sample_keys, fresh, cached)

    def _task(self, batch: Batch, source: int, stage: Stage, numbers: list[int], samples: list[Sample]) -> Task:
        strategy, feed, packing = self.strategy, self.experiment.feeds[source], None
        rows: float = len(numbers)
        openings = [opening for sample in samples if (opening := opening_of(sample))]
        if strategy.packs and not stage.from_pixels and len(set(openings)) < len(openings):
            prompts = [np.asarray(feed.prompt(batch.rows[number]).layouts["llm"].ids) for number in numbers]
            if packing := pack(samples, prompts):
                rows = packing["rows"].size / packing["slots"].shape[1]

        trunk, key, held = new_trunk(), None, None
        if stamp := strategy.trunk_stamp(source, stage):
            inputs = [(one.pictures, "" if stage.images_only else one.shape.prompt) for one in samples]
            text = repr([stamp, stage.images_only, stage.generation is not None, inputs])
            key = hashlib.sha256(text.encode() + (packing["slots"].tobytes() if packing else b"")).hexdigest()
            saved = strategy.cache.get("trunk", key) or trunk
            trunk = {
                "checkpoints": {**saved["checkpoints"]},
                "outputs": {**saved["outputs"]},
                "keys": {**saved["keys"]},
            }
            held = Held(frozenset(trunk["checkpoints"]), len(trunk["keys"]))
        towers = ["vision"] if stage.images_only else self.experiment.anatomy.towers[0 if stage.from_pixels else -1 :]
        tokens = max(sum(sample.shape.tokens[tower] for sample in samples) for tower in towers)
        trees = strategy.trees(stage, self.budget.tokens / rows, held)
        return Task(feed, stage, numbers, rows, tokens, trees, packing, trunk, key)

    def _cached_features(self, source: int, pictures: dict[int, str]) -> Memo:
        cached: Memo = {}
        if pictures and self.experiment.feeds[source].samples and (stamp := self.strategy.features_stamp):
            for key in dict.fromkeys(pictures.values()):
                if UNEDITED not in self._memo.get(key, ()) and (
                    values := self.strategy.cache.get("features", stamp + key)
                ):
                    cached[key] = values
                    self._memo.setdefault(key, set()).add(UNEDITED)
        return cached

    def _fresh(self, sample_keys: dict[str, dict[int, str]], samples: list[int]) -> list[int]:
        """The first sample of each sample key whose values are not held yet."""
        if not sample_keys or not self.strategy.shortcuts.shares:
            return samples
        fresh, coming = [], set[tuple[str, str]]()
        for sample in samples:
            wanted = ((key, keys[sample]) for key, keys in sample_keys.items())
            if lacking := {pair for pair in wanted if pair[0] not in self._memo.get(pair[1], ())} - coming:
                fresh.append(sample)
                coming |= lacking
        return fresh

    def _share(self, batch: Batch, sample_keys: dict[str, dict[int, str]], fresh: list[int], cached: Memo) -> None:
        if sample_keys and self.strategy.shortcuts.shares:
            batch.work.append({"kind": "share", "sample_keys": sample_keys, "fresh": fresh, "cached": cached})
            for key, keys in sample_keys.items():
                for sample_key in keys.values():
                    self._memo.setdefault(sample_key, set()).add(key)

    def _sample_keys(self, rows: list[int]) -> list[str]:
        samples = (sample for row in rows for sample in self._samples[row])
        return list(dict.fromkeys(key for sample in samples for key in (sample.pictures, sample.vision, sample.whole)))
