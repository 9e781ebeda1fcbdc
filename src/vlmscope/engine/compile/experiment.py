"""A graph, a model and data, checked against one another."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import Anatomy, Feed
from vlmscope.anatomy.memory import memory_of
from vlmscope.engine.compile.actions import Point, blamed_on
from vlmscope.engine.compile.compiler import Compiler
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.compile.outcomes import require_one_number
from vlmscope.engine.compile.preflight import Donors, Preflight
from vlmscope.engine.compile.reads import CompiledRead, has_long_answers, in_words
from vlmscope.engine.compile.selection import EmptySelectionError, Picker
from vlmscope.graph import Graph
from vlmscope.ops.forms import ONE_TOKEN_ADVICE
from vlmscope.views import progress_bar

_MOST_POINTS, _QUICK_POINTS = 1_000_000, 256
_SHARE_OF_FREE_MEMORY = 0.8


class Experiment:
    """Making one raises every error that can be known without running the model.

    Without `planned`, its points share nothing. With `in_memory`, its results must fit there. Unless it is `strict`,
    an edit need not reach a read. `rows` and `replies` are as in `Feed`. `declared` is the graph as the user wrote it.
    `loss` names the read that the graph's learned arguments are trained on.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        graph: Graph,
        data: Any,
        generation: Generation | None = None,
        *,
        planned: bool = True,
        in_memory: bool = False,
        progress: bool = False,
        strict: bool = True,
        skip_empty: bool = False,
        declared: Graph | None = None,
        rows: list[int] | None = None,
        replies: list[tuple[int, ...]] | None = None,
        loss: str | None = None,
    ) -> None:
        if graph.learned and loss is None:
            raise ValueError("The graph has vs.Learn arguments, which have no value yet. Train them with model.fit.")
        if generation and "text" in graph.reads:
            raise ValueError("generate returns its own 'text'. Give that read another name.")
        self.anatomy, self.graph, self.generation, self.planned = anatomy, graph, generation, planned
        self.sweeps, self.declared, self._strict = graph.sweeps, declared or graph, strict
        if (count := math.prod(len(sweep.values) for sweep in self.sweeps)) > _MOST_POINTS:
            raise ValueError(
                f"The sweeps make {count:,} points, and the limit is {_MOST_POINTS:,}. Every combination of their "
                "values is a point, so use fewer values, or one sweep of tuples for those that move together."
            )
        self.feed = Feed(anatomy, data, progress, rows, replies)
        self.left_out = self._empty_rows(progress) if skip_empty else {}
        """Why each row that is left out is so."""
        if self.left_out:
            self.feed = Feed(anatomy, data, rows=[row for row in self.feed.rows if row not in self.left_out])
        self.fingerprint = anatomy.fingerprint()
        self._room = _SHARE_OF_FREE_MEMORY * memory_of(torch.device("cpu")).free if in_memory else math.inf
        if in_memory and count > _QUICK_POINTS:
            self.require_room(count * self._least_bytes(next(graph.points())))

        self.points, self.donors, self.preflight = self._compiled(graph, progress)
        self.preflight.check_all(progress)
        self.feeds = [*(feed for feed, _ in self.donors), self.feed]
        self.reads = [CompiledRead(name, self.points, self.sweeps, anatomy, self.preflight) for name in graph.reads]
        self.scored = [read for read in self.reads if read.is_scored]
        self.tracked = list(dict.fromkeys(action for point in self.points for action in point if action.is_tracked))
        """The actions that a backward pass has to reach."""
        self.loss = next((read.actions[0].key for read in self.reads if read.name == loss), None)
        outcomes = {self.loss, *(action.outcome for action in self.tracked)}
        for read in (read for read in self.reads if any(action.key in outcomes for action in read.actions)):
            require_one_number(read)
        self._check_scored()
        self.result_bytes = len(self.feed) * sum(read.bytes_per_sample for read in self.reads)
        """Of the reads whose size can be known ahead."""
        self.require_room(self.result_bytes)
        if generation:
            self._require_context(generation)

    @property
    def splits(self) -> bool:
        """Whether the samples can be batched at will. A processor's output is one batch."""
        return all(feed.samples is not None for feed in self.feeds)

    def continued(self, graph: Graph, rows: list[int], replies: list[tuple[int, ...]]) -> Experiment:
        """Another graph on some rows of the data, each with the start of a reply."""
        data = self.feed.data
        return Experiment(self.anatomy, graph, data, planned=self.planned, strict=False, rows=rows, replies=replies)

    def by_picture(self, rows: list[int]) -> list[int]:
        """Reordered so that rows with the same images are neighbours."""
        groups: dict[Any, list[int]] = {}
        for row in rows:
            groups.setdefault(self.preflight.samples[row][-1].pictures or row, []).append(row)
        return [row for group in groups.values() for row in group]

    def require_room(self, size: float) -> None:
        if size > self._room:
            raise ValueError(
                f"The result would take {in_words(size)}, and {in_words(self._room)} of memory can be spared. Write it "
                'to disk with store="results.zarr", or reduce it in the read, as ops.Mean() does.'
            )

    def _compiled(self, graph: Graph, progress: bool) -> tuple[list[Point], Donors, Preflight]:
        for may_generate in (not self._strict, True):
            compiler = Compiler(self.feed, self.fingerprint, bool(self.generation), may_generate=may_generate)
            points = compiler.compile(graph, apart=not self.planned)
            # Only now is it known whether answers of several tokens will stand for generated ones.
            reads = {id(action.steps): action for point in points for action in point if action.site.kind == "logits"}
            if may_generate or not any(map(has_long_answers, reads.values())):
                break
        donors = compiler.donors(partial(self._donor_feed, progress=progress))
        steps = self.generation.steps if self.generation else None
        return points, donors, Preflight(points, self.feed, donors, steps, self._strict and graph is self.graph)

    def _donor_feed(self, data: Any, progress: bool) -> Feed:
        """Donors pair with the samples by row, or one serves all."""
        total = len(self.feed.data if self.feed.samples else self.feed)
        with blamed_on("In the donors"):
            feed = Feed(self.anatomy, data, progress)
            if len(feed) not in (1, total):
                raise ValueError(
                    f"they do not line up: they pair by row, and there are {len(feed)} for {total} samples."
                )
            rows = self.feed.rows if len(feed) == total else [0] * len(self.feed)
            return feed if rows == feed.rows else Feed(self.anatomy, data, rows=rows)

    def _empty_rows(self, progress: bool) -> dict[int, str]:
        points = Compiler(self.feed, None, bool(self.generation), with_ops=False, may_generate=True).compile(
            self.graph, apart=False
        )
        labels, empty = {action.selection: action.label for point in points for action in point}, dict[int, str]()
        with progress_bar("Selecting", len(self.feed), progress) as bar:
            for row in range(len(self.feed)):
                picker = Picker(self.feed, row, self.generation.steps if self.generation else 0)
                for selection, label in labels.items():
                    with blamed_on(label):
                        try:
                            picker.pieces(selection)
                        except EmptySelectionError as error:
                            empty.setdefault(row, f"{label}: {str(error).partition(' To leave')[0]}")
                bar.update()
        if len(empty) == len(self.feed):
            raise ValueError(f"Every row would be left out. {empty[0]}")
        return empty

    def _check_scored(self) -> None:
        """An answer of several tokens has its value only after the pass."""
        scored = {action.key for read in self.scored for action in read.actions}
        if self.scored and not self.splits:
            raise ValueError(
                f"The read {self.scored[0].name!r} has an answer of several tokens, which takes further passes. "
                f"Score it on vs.Samples. {ONE_TOKEN_ADVICE}"
            )
        if self.scored and self.feed.has_responses and (self.graph.edits or self.anatomy.edits.edits):
            raise ValueError(
                "Answers of several tokens take the place of the data's response, which would change what the edits "
                "select. Score them on data.assign(response=None)."
            )
        points = [*(self.points if scored else ()), *(actions for _, actions in self.donors)]
        for action in (action for point in points for action in point):
            if scored.intersection(action.references) or (action.is_donor and has_long_answers(action)):
                raise ValueError(f"{action.label}: an answer of several tokens cannot be a Ref or a Baseline.")

    def _least_bytes(self, point: Graph) -> int:
        """What one point's results take if every row is like the first, which is known before a large grid compiles."""
        points, _, preflight = self._compiled(point, progress=False)
        preflight.check(0)
        reads = (CompiledRead(name, points, [], self.anatomy, preflight) for name in point.reads)
        return len(self.feed) * sum(read.bytes_per_sample for read in reads)

    def _require_context(self, generation: Generation) -> None:
        lengths, context = [samples[-1].shape.tokens["llm"] for samples in self.preflight.samples], self.anatomy.context
        if context and (room := context - max(lengths)) < generation.steps:
            raise ValueError(
                f"Sample {np.argmax(lengths)} has {max(lengths)} tokens, and {generation.steps + 1} new ones would run "
                f"past this model's context of {context}. Pass max_new_tokens={room + 1} or fewer."
            )
