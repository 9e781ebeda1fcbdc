"""What all the runs of one call have in common while they are compiled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from vlmscope import tokens
from vlmscope.anatomy import Anatomy, Feed
from vlmscope.data import Samples
from vlmscope.engine.compile.actions import blamed_on
from vlmscope.engine.compile.foresight import Foresight
from vlmscope.engine.compile.picking import Horizon
from vlmscope.engine.compile.selection import Selection
from vlmscope.engine.compile.value_runs import ValueRuns
from vlmscope.graph import Graph
from vlmscope.graph.baselines import with_baselines
from vlmscope.tokens.positions import Last
from vlmscope.values import substitute


class Context:
    """Every run has a row for each row of `feed`, in the same place. `others` has the models of `Run`s, by their id."""

    def __init__(
        self, feed: Feed, horizon: Horizon, others: Mapping[int, Anatomy], shares: bool, progress: bool
    ) -> None:
        self.feed = feed
        self.horizon = horizon
        self.shares = shares
        """Whether sweep points may have keys in common."""
        self.others = others
        self.value_runs = ValueRuns()
        self.numbers = count()
        """It makes the keys of all runs differ."""
        self._progress = progress
        self._feeds = {(id(feed.anatomy), id(feed.data)): feed}
        self._foresights: dict[Feed, Foresight] = {}
        self._fingerprints: dict[Anatomy, str | None] = {}
        self._selections: dict[Any, Selection] = {}

    def prepared(self, graph: Graph, feed: Feed, layers: tuple[Graph, ...]) -> Graph:
        """Return a graph in the form that is compiled, for a model that makes the edits of `layers` before it."""
        if self.horizon.generates and self.feed.has_responses:
            graph = after_prefill(graph)
        return self.value_runs.split(with_baselines(graph), feed, layers, self.foresight(feed))

    def feed_of(self, anatomy: Anatomy, data: Samples | Mapping[str, Any]) -> Feed:
        """Return the feed of some donors, which pair with the samples by row, or of which one serves all."""
        key = (id(anatomy), id(data))
        if key not in self._feeds:
            total = len(self.feed.data if self.feed.samples else self.feed)
            with blamed_on("In the donors"):
                whole = Feed(anatomy, data, self._progress)
                if len(whole) not in (1, total):
                    raise ValueError(
                        f"they do not line up: they pair by row, and there are {len(whole)} for {total} samples."
                    )
                rows = self.feed.rows if len(whole) == total else [0] * len(self.feed)
                self._feeds[key] = whole if rows == whole.rows else Feed(anatomy, data, rows=rows)
        return self._feeds[key]

    def foresight(self, feed: Feed) -> Foresight:
        return self._foresights.setdefault(feed, Foresight(feed, self.horizon))

    def fingerprint(self, anatomy: Anatomy) -> str | None:
        if anatomy not in self._fingerprints:
            self._fingerprints[anatomy] = anatomy.fingerprint()
        return self._fingerprints[anatomy]

    def selection(self, like: Selection, **changes: Any) -> Selection:
        """Return the one selection that has these fields, so that equal ones are identical."""
        selection = replace(like, **changes) if changes else like
        key = (
            *(selection.space, selection.tokens, selection.keys, selection.windowed, selection.needs_image),
            *(selection.role, selection.predicts, selection.is_lenient, selection.has_own_columns),
            *(selection.takes_generated, selection.units, id(selection.answers), selection.requires),
        )
        return self._selections.setdefault(key, selection)


def after_prefill(graph: Graph) -> Graph:
    """Move `tokens.last` to the input's end, since in `generate` a response is part of the prompt."""
    return substitute(graph, lambda part: tokens.at(-1) if isinstance(part, Last) else part)
