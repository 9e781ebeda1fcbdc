"""A compiled graph with all that it needs to run: its samples, what follows their prompts, and its tokens' values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from vlmscope.anatomy import Feed
from vlmscope.anatomy.observing.memory import memory_of
from vlmscope.engine.compile.actions import Point
from vlmscope.engine.compile.compiled import Compiled
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.compile.picking import Found, Horizon, Known
from vlmscope.engine.compile.preflight import Encoders, Preflight
from vlmscope.engine.compile.reads import CompiledRead, in_words, require_one_number
from vlmscope.engine.compile.refusals import refuse_wrong_values
from vlmscope.graph import Graph
from vlmscope.ops.forms import Ids, longest

_SHARE_OF_FREE_MEMORY = 0.8


@dataclass(frozen=True)
class Scope:
    """What of a compiled graph runs, and on what."""

    places: list[int]
    """Of its samples, among the compiled feed's rows."""
    reads: tuple[str, ...]
    """Those that are returned. With none, only the edits are made."""
    fixed: Mapping[str, int] = field(default_factory=dict)
    """The sweeps that are held at one of their values."""
    generation: Generation | None = None
    """If the tokens after the prompt are decoded."""
    replies: Mapping[int, Ids] = field(default_factory=dict)
    """If they are given, by place. While a run decodes, these are a guess, which its donors are fed."""
    found: Found = field(default_factory=dict)
    left_out: Mapping[int, str] = field(default_factory=dict)
    """Why each row of the data that is left out is so."""
    is_strict: bool = False
    """Whether every edit must reach a read."""
    loss: str | None = None
    """The read that the graph's learned arguments are trained on."""
    on_device: bool = False
    """Whether the reads stay on the model's device."""


class Experiment:
    """A compiled graph on its samples. Making one raises every error that can be known without running the model.

    `declared` is the graph as the user wrote it. One that is `part_of` another gives some of that one's results.
    """

    def __init__(
        self,
        compiled: Compiled,
        scope: Scope,
        declared: Graph,
        encoders: Encoders,
        progress: bool = False,
        part_of: Experiment | None = None,
    ) -> None:
        self.compiled = compiled
        self.scope = scope
        self.declared = declared
        self.anatomy = compiled.anatomy
        self.generation = scope.generation
        self.left_out = dict(scope.left_out)
        self.fingerprint = compiled.context.fingerprint(self.anatomy)
        self.sweeps = [sweep for sweep in compiled.sweeps if sweep.name not in scope.fixed]
        self.point_numbers = compiled.point_numbers(scope.fixed)
        """Of its points, among the compiled graph's."""
        self.points: list[Point] = [compiled.points[number] for number in self.point_numbers]
        self.donors = compiled.donors
        if scope.fixed or not scope.reads:
            self._keep_what_is_needed()
        self._encoders = encoders

        order = {name: position for position, name in enumerate(self.anatomy.sites)}
        for action in dict.fromkeys(action for point in self.points for action in point):
            refuse_wrong_values(action, scope.found, order)
        self.known = Known(horizon_of(compiled, scope.is_strict), scope.replies, scope.found)
        decodes = self.generation is not None
        self.preflight = Preflight(self.points, compiled.feed, self.donors, self.known, decodes, scope.is_strict)
        self.preflight.check_all(scope.places, encoders, progress)
        self.runs = self.preflight.runs
        self.tracked = [action for run in self.runs for action in run.actions if action.is_tracked]
        """The actions that a backward pass has to reach."""

        if part_of is not None:
            self.reads: list[CompiledRead] = [read for read in part_of.reads if read.name in scope.reads]
        else:
            self.reads = [
                CompiledRead(name, self.points, self.sweeps, compiled, self.preflight) for name in scope.reads
            ]
        self.loss = next((read.actions[0].key for read in self.reads if read.name == scope.loss), None)
        outcomes = {self.loss, *(action.outcome for action in self.tracked)}
        for read in self.reads:
            if any(action.key in outcomes for action in read.actions):
                require_one_number(read)
        self.result_bytes = len(self) * sum(read.bytes_per_sample for read in self.reads)
        """Of the reads whose size can be known ahead."""
        if self.generation:
            self._require_context(self.generation)

    def __len__(self) -> int:
        return len(self.scope.places)

    @cached_property
    def feed(self) -> Feed:
        """Its samples, as its results are labelled with them."""
        whole = self.compiled.feed
        if len(self) == len(whole):
            return whole
        return Feed(self.anatomy, whole.data, rows=[whole.rows[place] for place in self.scope.places])

    @property
    def splits(self) -> bool:
        """Whether the samples can be batched at will. A processor's output is one batch."""
        return all(run.feed.samples is not None for run in self.runs)

    def varied(self, **changes: object) -> Experiment:
        """Return the same graph in another scope, with results of its own."""
        scope = replace(self.scope, is_strict=False, **changes)  # type: ignore[arg-type]
        return Experiment(self.compiled, scope, self.declared, self._encoders)

    def part(self, **changes: object) -> Experiment:
        """Return the same graph in a narrower scope, which gives some of this one's results."""
        scope = replace(self.scope, is_strict=False, **changes)  # type: ignore[arg-type]
        return Experiment(self.compiled, scope, self.declared, self._encoders, part_of=self)

    def by_picture(self, samples: list[int]) -> list[int]:
        """Reorder samples so that those with the same images are neighbours."""
        groups: dict[object, list[int]] = {}
        for sample in samples:
            keys = self.runs[-1].samples[self.preflight.rows[sample][-1]]
            groups.setdefault(keys.pictures or sample, []).append(sample)
        return [sample for group in groups.values() for sample in group]

    def _keep_what_is_needed(self) -> None:
        wanted = [one for point in self.points for one in point if one.is_edit or one.read in self.scope.reads]
        needed = self.compiled.needed_for(wanted)
        self.points = [[action for action in point if action in needed] for point in self.points]
        donors = (replace(donor, actions=[one for one in donor.actions if one in needed]) for donor in self.donors)
        self.donors = [donor for donor in donors if donor.actions]

    def _require_context(self, generation: Generation) -> None:
        lengths = [keys.shape.tokens["llm"] for keys in self.runs[-1].samples.values()]
        context = self.anatomy.context
        if not context:
            return
        room = context - max(lengths)
        if room < generation.steps:
            raise ValueError(
                f"Sample {np.argmax(lengths)} has {max(lengths)} tokens, and {generation.steps + 1} new ones would run "
                f"past this model's context of {context}. Pass max_new_tokens={room + 1} or fewer."
            )


def horizon_of(compiled: Compiled, is_strict: bool) -> Horizon:
    """Return how far a run goes past the prompt. In `run`, an answer's tokens stand for generated ones."""
    selections = {action.selection for action in compiled.actions if action.selection.role == "answer"}
    answer_steps = max((longest(selection.answers) - 1 for selection in selections), default=0)
    return replace(compiled.context.horizon, answer_steps=answer_steps, is_lenient=bool(answer_steps) or not is_strict)


def spare_memory() -> float:
    return _SHARE_OF_FREE_MEMORY * memory_of(torch.device("cpu")).free


def require_room(size: float, room: float) -> None:
    if size > room:
        raise ValueError(
            f"The result would take {in_words(size)}, and {in_words(room)} of memory can be spared. Write it to disk "
            'with store="results.zarr", or reduce it in the read, as ops.Mean() does.'
        )
