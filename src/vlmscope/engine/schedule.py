"""Deal the samples into batches, and decide what each batch computes and what it takes over from earlier ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from vlmscope.anatomy import Feed
from vlmscope.engine.experiment import Experiment
from vlmscope.engine.lanes import UNEDITED, Outline, Stage

_CARRIED_BYTES = 2**30
"""How much may wait in the host's memory for a batch later than the next."""

Subjects = dict[str, dict[int, str]]
"""For each key, the subject of each sample's value."""


@dataclass(frozen=True)
class Task:
    """A stage, for some samples of a batch."""

    feed: Feed
    stage: Stage
    samples: list[int]


@dataclass(frozen=True)
class Sharing:
    """After a task, every sample gets the values of its subject."""

    subjects: Subjects
    fresh: list[int]
    """The samples whose values were just computed."""


@dataclass
class Lot:
    """One batch's work."""

    rows: list[int]
    work: list[Task | Sharing] = field(default_factory=list)
    forget: list[str] = field(default_factory=list)
    """The subjects that are not kept for later batches."""

    @property
    def outlines(self) -> list[Outline]:
        return [outline for task in self.work if isinstance(task, Task) for outline in task.stage.outlines]


def _batches(experiment: Experiment, rows: list[int], size: int) -> list[list[int]]:
    feeds = experiment.feeds
    if not experiment.splits:
        return [list(range(len(feeds[-1])))] if rows else []
    # Some processors refuse rows with different numbers of images, and in Mllama they would affect each other.
    alike: dict[tuple[int, ...], list[int]] = {}
    for row in experiment.by_picture(rows) if experiment.shortcuts.shares else rows:
        alike.setdefault(tuple(feed.image_count(row) for feed in feeds), []).append(row)
    return [group[start : start + size] for group in alike.values() for start in range(0, len(group), size)]


class Schedule:
    """`tokens` is the budget of one pass."""

    def __init__(self, experiment: Experiment, rows: list[int], size: int, tokens: int) -> None:
        self.experiment, self.size, self.tokens = experiment, size, tokens
        self.batches = _batches(experiment, rows, size)
        self._held: dict[str, set[str]] = {}
        """The keys that the interpreter will hold for each subject."""

    def __iter__(self) -> Iterator[Lot]:
        experiment, stages = self.experiment, cache(self._stages)
        uses: dict[str, deque[int]] = {}
        for number, rows in enumerate(self.batches):
            for name in self._names(rows):
                uses.setdefault(name, deque()).append(number)

        carried: dict[str, int] = {}
        for number, rows in enumerate(self.batches):
            lot, everyone = Lot(rows), list(range(len(rows)))
            for source, feed in enumerate(experiment.feeds):
                subjects = [experiment.survey.subjects[row][source] for row in rows]
                planned = stages(source, bool(subjects[0].pictures), len(rows))
                if feed is experiment.feed:
                    self._add(lot, source, planned, everyone)
                else:
                    keys = [read.key for read in experiment.donors[source][1]]
                    shared = {key: {sample: subjects[sample].whole for sample in everyone} for key in keys}
                    fresh = self._fresh(shared, everyone)
                    self._add(lot, source, planned, fresh)
                    self._share(lot, shared, fresh)

            for name in self._names(rows):
                uses[name].popleft()
                carried.pop(name, None)
                size = len(self._held.get(name, ())) * experiment.largest_activation
                needed = uses[name] and not experiment.anatomy.hosting  # A server keeps nothing between jobs.
                if needed and (uses[name][0] == number + 1 or sum(carried.values()) + size <= _CARRIED_BYTES):
                    carried |= {name: size} if size else {}
                elif self._held.pop(name, None):
                    lot.forget.append(name)
            yield lot

    def _stages(self, source: int, has_image: bool, rows: int) -> list[Stage]:
        experiment, tokens = self.experiment, self.tokens / rows
        if source < len(experiment.donors):
            return experiment.planner.stages([experiment.donors[source][1]], has_image, tokens)
        return experiment.planner.stages(experiment.points, has_image, tokens, experiment.generation)

    def _add(self, lot: Lot, source: int, stages: list[Stage], samples: list[int]) -> None:
        feed = self.experiment.feeds[source]
        subjects = {sample: self.experiment.survey.subjects[lot.rows[sample]][source] for sample in samples}
        for stage in stages:
            shared: Subjects = {}
            if stage.images_only or not feed.anatomy.family.llm:
                for key in stage.keys:
                    shared[key] = {n: own.pictures if key == UNEDITED else own.vision for n, own in subjects.items()}
            if fresh := self._fresh(shared, samples):
                lot.work.append(Task(feed, stage, fresh))
            self._share(lot, shared, fresh)

    def _fresh(self, shared: Subjects, samples: list[int]) -> list[int]:
        """The first sample of each subject that is not held yet."""
        if not shared or not self.experiment.shortcuts.shares:
            return samples
        fresh, coming = [], set[tuple[str, str]]()
        for sample in samples:
            lacking = {(key, own[sample]) for key, own in shared.items() if key not in self._held.get(own[sample], ())}
            if lacking - coming:
                fresh.append(sample)
                coming |= lacking
        return fresh

    def _share(self, lot: Lot, shared: Subjects, fresh: list[int]) -> None:
        if shared and self.experiment.shortcuts.shares:
            lot.work.append(Sharing(shared, fresh))
            for key, subjects in shared.items():
                for subject in subjects.values():
                    self._held.setdefault(subject, set()).add(key)

    def _names(self, rows: list[int]) -> list[str]:
        subjects = (subject for row in rows for subject in self.experiment.survey.subjects[row])
        return list(dict.fromkeys(name for subject in subjects for name in vars(subject).values()))
