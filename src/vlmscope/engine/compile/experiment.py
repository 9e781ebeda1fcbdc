"""A graph, a model and data, checked against one another."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import psutil

from vlmscope.anatomy import Anatomy, Feed
from vlmscope.engine.compile.actions import Compiler, Point, blamed_on
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.compile.preflight import Donors, Preflight
from vlmscope.engine.compile.reads import CompiledRead, in_words
from vlmscope.graph import Graph

_MOST_POINTS, _QUICK_POINTS = 1_000_000, 256
_SHARE_OF_FREE_MEMORY = 0.8


class Experiment:
    """Making one raises every error that can be known without running the model.

    Without `planned`, its points share nothing. With `in_memory`, its results must fit there.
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
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"The first argument is a vs.Graph and the second the data, not {type(graph).__name__}.")
        if generation and "text" in graph.reads:
            raise ValueError("generate returns its own 'text'. Give that read another name.")
        self.anatomy, self.graph, self.generation, self.planned = anatomy, graph, generation, planned
        self.sweeps = graph.sweeps
        if (count := math.prod(len(sweep.values) for sweep in self.sweeps)) > _MOST_POINTS:
            raise ValueError(
                f"The sweeps make {count:,} points, and the limit is {_MOST_POINTS:,}. Every combination of their "
                "values is a point, so use fewer values, or one sweep in the places that move together."
            )
        self.feed = Feed(anatomy, data, progress)
        self.fingerprint = anatomy.fingerprint()
        self._room = _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available if in_memory else math.inf
        if in_memory and count > _QUICK_POINTS:
            self.require_room(count * self._least_bytes(next(graph.points())))

        self.points, self.donors, self.preflight = self._compiled(graph, progress)
        self.preflight.check_all(progress)
        self.feeds = [*(feed for feed, _ in self.donors), self.feed]
        self.reads = [CompiledRead(name, self.points, self.sweeps, anatomy, self.preflight) for name in graph.reads]
        self.result_bytes = len(self.feed) * sum(read.bytes_per_sample for read in self.reads)
        """Of the reads whose size can be known ahead."""
        self.require_room(self.result_bytes)
        if generation:
            self._require_context(generation)

    @property
    def splits(self) -> bool:
        """Whether the samples can be batched at will. A processor's output is one batch."""
        return all(feed.samples is not None for feed in self.feeds)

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
        compiler = Compiler(self.anatomy, self.fingerprint, self.feed.text_columns())
        points = compiler.compile(graph, apart=not self.planned, generating=bool(self.generation))
        with blamed_on("In the donors"):
            donors = [
                (Feed(self.anatomy, data, progress), sorted(reads.values(), key=lambda a: compiler.order[a.site.name]))
                for data, reads in compiler.donors.values()
            ]
        return points, donors, Preflight(points, self.feed, donors, self.generation.steps if self.generation else None)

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
