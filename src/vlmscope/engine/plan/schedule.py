"""Deal the samples into batches, and decide what each batch computes and what it takes over from earlier work."""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from vlmscope.engine.compile.sharing import Sample
from vlmscope.engine.plan.budget import PIXELS_AT_ONCE, Budget
from vlmscope.engine.plan.packing import opening_of, pack
from vlmscope.engine.plan.planner import UNEDITED, Held, PassPlan, Stage, Tree
from vlmscope.engine.plan.strategy import RunPlan, Strategy
from vlmscope.engine.runtime.job import Memo, Packing, Release, Share, Trunk

_CARRIED_BYTES = 2**30
"""How much may wait for a batch later than the next."""
_PASSES_PER_BATCH = 8
"""A batch's pictures, and its prompts before they are packed, are at most so many passes' worth of tokens."""
Load = Callable[[int, int | None], np.ndarray]
"""From an item and the one before it in its group, to what the item adds to each of the group's loads."""


@dataclass(frozen=True)
class Task:
    """A stage of one run, for some sequences of a batch."""

    run: RunPlan
    stage: Stage
    samples: list[int]
    """Their places in the batch."""
    rows: float
    """How many sequences' worth of tokens those are, once they are packed."""
    tokens: int
    """Of its sequences in the tower that takes most."""
    trees: list[Tree]
    packing: Packing | None
    trunk: Trunk
    """The unedited one, with what the cache has of it."""
    trunk_key: str | None
    frames: dict[int, int] | None = None
    """If it encodes only some frames of its one sample's clip: by the number that each has in the job, which it is."""

    @property
    def passes(self) -> list[PassPlan]:
        return [plan for tree in self.trees for plan in tree.passes]


@dataclass
class Batch:
    samples: list[int]
    rows: list[int]
    """The numbers of their sequences."""
    mains: list[int]
    """The place of each sample's main sequence among those."""
    work: list[Task | Share | Release] = field(default_factory=list)
    features: list[tuple[RunPlan, Share]] = field(default_factory=list)
    """The shares of unedited image features, each with the run that makes them."""
    forget: list[str] = field(default_factory=list)
    """The sample keys that are not kept for later batches."""

    @property
    def tasks(self) -> list[Task]:
        return [task for task in self.work if isinstance(task, Task)]


def new_trunk() -> Trunk:
    return {"checkpoints": {}, "outputs": {}, "kv_cache": {}}


class Schedule:
    """The batches of an experiment, each with the work that no earlier batch or call has done."""

    def __init__(self, strategy: Strategy, samples: list[int], budget: Budget) -> None:
        self.strategy = strategy
        self.experiment = strategy.experiment
        self.budget = budget
        self._rows = self.experiment.preflight.rows
        self.batches = self._split_into_batches(samples)
        rows = (row for batch in self.batches for sample in batch for row in self._rows[sample])
        counts = Counter(key for keys in self._keys_of(rows) for key in {keys.pictures, keys.vision, keys.whole})
        self._repeated = {key for key, count in counts.items() if count > 1}
        """The sample keys that several sequences have. Nothing need be remembered under any other."""
        self._memo: dict[str, set[str]] = {}
        """For each sample key, the keys of the values that the interpreter will hold."""
        self._frame_numbers = count(-1, -1)
        """In a job, a frame that is encoded alone is a sample with a number that no sequence has."""

    def __iter__(self) -> Iterator[Batch]:
        """Yield each batch, and with it the values that the interpreter can forget once it has run."""
        keys_by_batch = [self._sample_keys(samples) for samples in self.batches]
        uses: dict[str, deque[int]] = {}
        for number, keys in enumerate(keys_by_batch):
            for key in keys:
                uses.setdefault(key, deque()).append(number)

        carried: dict[str, int] = {}
        for number, samples in enumerate(self.batches):
            batch = self._batch(samples)
            for key in keys_by_batch[number]:
                uses[key].popleft()
                carried.pop(key, None)
                size = len(self._memo.get(key, ())) * self.strategy.largest_activation
                is_needed = uses[key] and not self.experiment.anatomy.hosting  # A server keeps nothing between jobs.
                if is_needed and (uses[key][0] == number + 1 or sum(carried.values()) + size <= _CARRIED_BYTES):
                    if size:
                        carried[key] = size
                elif self._memo.pop(key, None):
                    batch.forget.append(key)
            yield batch

    def remember(self, batch: Batch, memo: Memo) -> None:
        """Put what a batch has just computed into the model's cache."""
        cache = self.strategy.cache
        for run, share in batch.features:
            if not run.features_stamp:
                continue
            for pictures in (share["sample_keys"][UNEDITED][sample] for sample in share["fresh"]):
                cache._put("features", run.features_stamp + pictures, {UNEDITED: memo[pictures][UNEDITED]})
        for task in batch.tasks:
            if task.trunk_key and any(plan.keeps or plan.records for plan in task.passes):
                cache._put("trunk", task.trunk_key, task.trunk)

    def _split_into_batches(self, samples: list[int]) -> list[list[int]]:
        experiment = self.experiment
        runs = self.strategy.runs
        if not experiment.splits:
            return [list(range(len(experiment)))] if samples else []
        # Some processors refuse rows with different numbers of images, and in Mllama they would affect each other.
        alike: dict[object, list[int]] = {}
        if self.strategy.recipient.shortcuts.shares:
            samples = experiment.by_picture(samples)
        for sample in samples:
            place = experiment.scope.places[sample]
            alike.setdefault(tuple(run.tables.feed.picture_counts(place) for run in runs), []).append(sample)
        if self.budget.is_fixed:
            return [part for group in alike.values() for part in _chunks(group, self.budget.samples)]
        return [batch for group in alike.values() for batch in self._filled(group, self._load, self.budget.samples)]

    def _filled(self, items: list[int], load_of: Load, most: int) -> list[list[int]]:
        """Split the items into groups of at most `most`, whose loads fit the budget of tokens where one item's does."""
        groups: list[list[int]] = [[]]
        load = np.zeros(())
        for item in items:
            group = groups[-1]
            load = load + load_of(item, group[-1] if group else None)
            if group and (len(group) == most or load.max() > self.budget.tokens):
                groups.append([])
                load = load_of(item, None)
            groups[-1].append(item)
        return groups

    def _load(self, sample: int, previous: int | None) -> np.ndarray:
        """Return what a sample adds to a batch, in each of the ways in which the budget of tokens limits that."""
        loads = []
        for run in self.strategy.runs:
            rows = [row for row in self._rows[sample] if row in run.tables.samples]
            earlier = [None if previous is None else self._rows[previous][-1], *rows[:-1]]
            loads.append(np.sum([self._row_load(run, *pair) for pair in zip(rows, earlier, strict=True)], axis=0))
        return np.concatenate(loads)

    def _row_load(self, run: RunPlan, row: int, previous: int | None) -> np.ndarray:
        """Return what a sequence adds to a batch's loads, given that it shares what it can with the one before."""
        sample = run.tables.samples[row]
        tokens = sample.shape.tokens
        if not run.shortcuts.features and sample.pictures:
            pixels = run.tables.feed.pixel_count(run.sequences.rows[row].place)
            return np.array([sum(tokens.values()), self.budget.tokens * pixels / PIXELS_AT_ONCE, 0])
        shared = 0
        pictures = tokens["vision"]
        if previous is not None:
            before = run.tables.samples[previous]
            pictures = 0 if before.vision == sample.vision else pictures
            if run.packs and run.sequences.main_of(previous) == run.sequences.main_of(row):
                shared = min(sample.shape.given_length, before.shape.given_length)
            elif run.packs and opening_of(sample) is not None and opening_of(sample) == opening_of(before):
                shared = sample.shape.opening_length
        return np.array([tokens["llm"] - shared, tokens["llm"] / _PASSES_PER_BATCH, pictures / _PASSES_PER_BATCH])

    def _batch(self, samples: list[int]) -> Batch:
        """List a batch's work: the donors' runs, and then the recipient's."""
        rows = [row for sample in samples for row in self._rows[sample]]
        ends = np.cumsum([len(self._rows[sample]) for sample in samples])
        batch = Batch(samples, rows, mains=(ends - 1).tolist())
        for run in self.strategy.runs:
            present = [number for number, row in enumerate(rows) if row in run.tables.samples]
            if run is self.strategy.recipient:
                self._add_stages(batch, run, present)
                continue
            keys = self._worth_sharing({number: run.tables.samples[rows[number]].whole for number in present})
            # All the rows of a processor's output run anyway, and each row that follows a text needs its cache.
            keys = {} if run.tables.feed.samples is None or run.sequences.decodes else keys
            sample_keys = {read.key: keys for read in run.tables.actions if read.is_donor}
            fresh = self._fresh(run, sample_keys, present)
            self._add_stages(batch, run, fresh)
            self._share(batch, run, sample_keys, fresh, {})
            if run.shortcuts.features:
                batch.work.append({"kind": "release", "keys": [UNEDITED]})
        return batch

    def _add_stages(self, batch: Batch, run: RunPlan, chosen: list[int]) -> None:
        """Add a run's tasks for those of the `chosen` sequences whose values are not held, and share out the rest."""
        if not chosen:
            return
        samples = {number: run.tables.samples[batch.rows[number]] for number in chosen}
        # All of a batch's samples have equally many pictures and frames.
        first = samples[chosen[0]]
        for stage in run.stages[bool(first.pictures)]:
            if stage.images_only and stage.keys == [UNEDITED] and first.frames:
                self._add_frames(batch, run, stage, samples)
                continue
            sample_keys: dict[str, dict[int, str]] = {}
            if stage.images_only or not run.anatomy.family.llm:
                by_pictures = {number: sample.pictures for number, sample in samples.items()}
                by_vision = self._worth_sharing({number: sample.vision for number, sample in samples.items()})
                sample_keys = {key: by_pictures if key == UNEDITED else by_vision for key in stage.keys}
            cached = self._cached_features(run, sample_keys.get(UNEDITED, {}))
            fresh = self._fresh(run, sample_keys, chosen)
            tasks = self._split_into_tasks(batch, run, stage, fresh) if fresh else []
            batch.work += [self._task(batch, run, stage, numbers) for numbers in tasks]
            self._share(batch, run, sample_keys, fresh, cached)

    def _add_frames(self, batch: Batch, run: RunPlan, stage: Stage, samples: dict[int, Sample]) -> None:
        """Encode only those frames that no other clip has had, and put each clip together from its frames."""
        every_key = [key for sample in samples.values() for key in sample.frames]
        cached = self._cached_features(run, dict(enumerate(every_key)))
        fresh: dict[int, str] = {}
        for number, sample in samples.items():
            lacking = {key: place for place, key in enumerate(sample.frames) if UNEDITED not in self._memo.get(key, ())}
            tokens = sample.shape.tokens["vision"] // len(sample.frames)
            for places in _chunks(list(lacking.values()), max(self.budget.tokens // tokens, 1)):
                frames = {next(self._frame_numbers): place for place in places}
                task = self._task(batch, run, stage, [number])
                batch.work.append(replace(task, frames=frames, tokens=tokens * len(frames)))
                fresh |= {slot: sample.frames[place] for slot, place in frames.items()}
            for key in lacking:
                self._memo.setdefault(key, set()).add(UNEDITED)
        clips = {number: sample.frames for number, sample in samples.items()}
        share: Share = {
            "kind": "share",
            "sample_keys": {UNEDITED: fresh},
            "fresh": list(fresh),
            "cached": cached,
            "clips": clips,
        }
        batch.work.append(share)
        batch.features.append((run, share))

    def _split_into_tasks(self, batch: Batch, run: RunPlan, stage: Stage, numbers: list[int]) -> list[list[int]]:
        """Split a stage's sequences into groups that each fit one pass. `numbers` index `batch.rows`."""
        if run.tables.feed.samples is None:
            # A processor's output cannot be split.
            return _whole_batches(batch, run, numbers, together=run.is_tracked and not stage.images_only)
        rows = [batch.rows[number] for number in numbers]
        if stage.images_only and self.experiment.splits and not self.budget.is_fixed:
            most_tokens = max(run.tables.samples[row].shape.tokens["vision"] for row in rows)
            most_pixels = max(map(run.tables.feed.pixel_count, run.sequences.places(rows)))
            return _chunks(numbers, max(min(self.budget.tokens // most_tokens, PIXELS_AT_ONCE // most_pixels), 1))
        # A backward pass needs all of a sample's sequences at once.
        if stage.images_only or not run.tables.has_all_sequences or run.is_tracked:
            return [numbers]

        def load_of(number: int, previous: int | None) -> np.ndarray:
            return self._row_load(run, batch.rows[number], None if previous is None else batch.rows[previous])

        return self._filled(numbers, load_of, 1 if run.is_solitary else len(numbers))

    def _task(self, batch: Batch, run: RunPlan, stage: Stage, numbers: list[int]) -> Task:
        """Plan a stage's passes for some sequences, on top of whatever the cache has of their trunk."""
        rows = [batch.rows[number] for number in numbers]
        samples = [run.tables.samples[row] for row in rows]
        packing = self._packing(run, rows, samples) if run.packs and not stage.from_pixels else None
        packed_rows = packing["rows"].size / packing["slots"].shape[1] if packing else len(numbers)

        trunk = new_trunk()
        key = None
        held = None
        stamp = run.trunk_stamps.get(stage)
        if stamp:
            inputs = [(one.pictures, "" if stage.images_only else one.shape.prompt) for one in samples]
            text = repr([stamp, stage.images_only, stage.generation is not None, inputs])
            key = hashlib.sha256(text.encode() + (packing["slots"].tobytes() if packing else b"")).hexdigest()
            saved = self.strategy.cache._get("trunk", key) or trunk
            trunk = {
                "checkpoints": {**saved["checkpoints"]},
                "outputs": {**saved["outputs"]},
                "kv_cache": {**saved["kv_cache"]},
            }
            held = Held(frozenset(trunk["checkpoints"]), len(trunk["kv_cache"]))
        towers = ["vision"] if stage.images_only else run.anatomy.towers[0 if stage.from_pixels else -1 :]
        tokens = max(sum(sample.shape.tokens[tower] for sample in samples) for tower in towers)
        # Decoding goes on from each prompt apart, however they were packed.
        room = self.budget.stretch / len(numbers) if stage.generation else 1 / packed_rows
        trees = run.trees(stage, self.budget.tokens * room, held)
        return Task(run, stage, numbers, packed_rows, tokens, trees, packing, trunk, key)

    def _packing(self, run: RunPlan, rows: list[int], samples: list[Sample]) -> Packing | None:
        mains = list(map(run.sequences.main_of, rows))
        groups = {opening_of(sample) or main for sample, main in zip(samples, mains, strict=True)}
        if len(groups) == len(rows):
            return None
        return pack(samples, mains, [picker.marked_ids for picker in run.sequences.pickers(rows)])

    def _cached_features(self, run: RunPlan, pictures: dict[int, str]) -> Memo:
        """Fetch from the model's cache the features of those pictures that the interpreter does not hold yet."""
        cached: Memo = {}
        if not (run.tables.feed.samples and run.features_stamp):
            return cached
        for key in dict.fromkeys(pictures.values()):
            if UNEDITED in self._memo.get(key, ()):
                continue
            values = self.strategy.cache._get("features", run.features_stamp + key)
            if values:
                cached[key] = values
                self._memo.setdefault(key, set()).add(UNEDITED)
        return cached

    def _worth_sharing(self, sample_keys: dict[int, str]) -> dict[int, str]:
        """Keep the sequences whose inputs another has too, in any batch. No other's result would be used again."""
        return {number: key for number, key in sample_keys.items() if key in self._repeated}

    def _fresh(self, run: RunPlan, sample_keys: dict[str, dict[int, str]], samples: list[int]) -> list[int]:
        """Return the sequences that must run: the first of each sample key whose values are not held yet."""
        if not (run.shortcuts.shares and sample_keys and all(sample_keys.values())):
            return samples
        fresh = []
        coming: set[tuple[str, str]] = set()
        for sample in samples:
            wanted = [(key, keys[sample]) for key, keys in sample_keys.items() if sample in keys]
            lacking = {(key, sample_key) for key, sample_key in wanted if key not in self._memo.get(sample_key, ())}
            lacking -= coming
            if lacking or len(wanted) < len(sample_keys):
                fresh.append(sample)
                coming |= lacking
        return fresh

    def _share(
        self, batch: Batch, run: RunPlan, sample_keys: dict[str, dict[int, str]], fresh: list[int], cached: Memo
    ) -> None:
        """Have the interpreter remember the `fresh` sequences' values, and give them to those that are equal."""
        sample_keys = {key: keys for key, keys in sample_keys.items() if keys}
        if not (sample_keys and run.shortcuts.shares):
            return
        share: Share = {"kind": "share", "sample_keys": sample_keys, "fresh": fresh, "cached": cached, "clips": {}}
        batch.work.append(share)
        if UNEDITED in sample_keys:
            batch.features.append((run, share))
        for key, keys in sample_keys.items():
            for sample_key in keys.values():
                self._memo.setdefault(sample_key, set()).add(key)

    def _sample_keys(self, samples: list[int]) -> list[str]:
        keys = self._keys_of(row for sample in samples for row in self._rows[sample])
        return list(dict.fromkeys(key for one in keys for key in (one.pictures, one.vision, one.whole, *one.frames)))

    def _keys_of(self, rows: Iterable[int]) -> Iterator[Sample]:
        return (run.tables.samples[row] for row in rows for run in self.strategy.runs if row in run.tables.samples)


def _whole_batches(batch: Batch, run: RunPlan, numbers: list[int], together: bool) -> list[list[int]]:
    """Group a processor's output, which runs as a whole: every sample's first sequence, then the second, and so on."""
    before_main = {run.sequences.main_of(batch.rows[number]) - batch.rows[number] for number in numbers}
    wholes = [[main - distance for main in batch.mains] for distance in sorted(before_main, reverse=True)]
    return [[number for whole in wholes for number in whole]] if together else wholes


def _chunks(items: list[int], size: int) -> list[list[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
