"""A graph, a model and data, checked against one another and ready to run."""

from __future__ import annotations

import json
import warnings
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
import xarray as xr
from tqdm import TqdmWarning

from vlmscope.anatomy import Anatomy, Feed
from vlmscope.anatomy.observe import input_device
from vlmscope.engine import interpreter
from vlmscope.engine.actions import Action, Compiler, blamed_on
from vlmscope.engine.generation import Generation
from vlmscope.engine.picks import Picker
from vlmscope.engine.plan import Pass, plan_passes
from vlmscope.engine.results import Recording, labelled, with_columns
from vlmscope.engine.survey import survey
from vlmscope.graph import Graph

with warnings.catch_warnings(category=TqdmWarning, action="ignore"):  # A notebook without widgets gets a text bar.
    from tqdm.auto import tqdm

_TOKENS_PER_BATCH = {"cpu": 6_000, "accelerator": 32_000}


class Experiment:
    """Making one raises every error that can be known without running the model."""

    def __init__(
        self, anatomy: Anatomy, graph: Graph, data: Any, batch_size: int | None, generation: Generation | None = None
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"The first argument is a vs.Graph and the second the data, not {type(graph).__name__}.")
        if generation and "text" in graph.reads:
            raise ValueError("generate returns its own 'text'. Give that read another name.")
        self.anatomy, self.graph, self.generation = anatomy, graph, generation
        self.feed = Feed(anatomy, data)
        self.fingerprint = anatomy.fingerprint()

        compiler = Compiler(anatomy, self.fingerprint)
        self.points = _with_uniform_token_axes([compiler.compile(point) for point in graph.points()])
        self.recordings = [Recording(name, self.points, graph.sweeps, anatomy) for name in graph.reads]
        with blamed_on("In the donors"):
            self.donors = [
                (Feed(anatomy, donors), sorted(reads.values(), key=lambda read: compiler.order[read.site.name]))
                for donors, reads in compiler.donors.values()
            ]
        steps = generation.steps if generation else None
        self.survey = survey(self.points, self.feed, self.donors, steps)
        self.batches = self._batches(batch_size)

    def run(self, traced: Any, progress: bool) -> dict[str, xr.DataArray]:
        if not self.recordings and not self.generation:
            return {}
        texts = np.empty((len(self.feed), len(self.points)), dtype=object)
        with tqdm(total=texts.size, unit="pass", disable=not progress, delay=1, leave=False, smoothing=0) as bar:
            for rows in self.batches:
                for point, outcome in enumerate(interpreter.run_job(traced, self.job(rows))):
                    for recording in self.recordings:
                        recording.add(point, rows, outcome["values"])
                    if self.generation:
                        texts[rows, point] = [self.generation.text(ids) for ids in outcome["ids"]]
                    bar.update(len(rows))

        arrays = {read.name: read.array(len(self.feed), self.survey.tiled) for read in self.recordings}
        if self.generation:
            arrays["text"] = labelled(texts, self.graph.sweeps).rename("text")
        columns, attributes = self.feed.coordinates(), self._attributes()
        return {name: with_columns(array, columns).assign_attrs(attributes) for name, array in arrays.items()}

    def job(self, rows: list[int]) -> list[Pass]:
        """Everything that runs for one batch: its donors, then each sweep point."""
        batch, steps = self.feed.batch(rows), self.generation.steps if self.generation else 0
        pickers = [Picker(layouts, row, steps) for layouts, row in zip(batch.layouts, rows, strict=True)]
        passes = []
        for feed, reads in self.donors:
            donors = feed.batch(rows)
            theirs = [picker.donor(layouts) for picker, layouts in zip(pickers, donors.layouts, strict=True)]
            passes += plan_passes(self.anatomy, [reads], donors, theirs, keep=True)
        generate = self.generation.plan(rows) if self.generation else None
        return passes + plan_passes(self.anatomy, self.points, batch, pickers, generate)

    def _batches(self, size: int | None) -> list[list[int]]:
        rows = list(range(len(self.feed)))
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"batch_size must be a whole number of at least 1, not {size!r}.")
        feeds = [self.feed, *(feed for feed, _ in self.donors)]
        if any(feed.samples is None for feed in feeds):
            return [rows]
        if self.anatomy.discovered or (self.generation and self.generation.needs_solitude):
            # Without a family, nothing says whose tokens are whose.
            size = 1
        elif size is None:
            budget = _TOKENS_PER_BATCH["cpu" if input_device(self.anatomy.model).type == "cpu" else "accelerator"]
            size = int(np.clip(budget // max(sum(tokens.values()) for tokens in self.survey.tokens), 1, 64))
        # Some processors refuse rows with different numbers of images, and in Mllama they would affect each other.
        alike: dict[tuple[int, ...], list[int]] = {}
        for row in rows:
            alike.setdefault(tuple(feed.image_count(row) for feed in feeds), []).append(row)
        return [group[start : start + size] for group in alike.values() for start in range(0, len(group), size)]

    def _attributes(self) -> dict[str, str]:
        """All text, so that any file format can hold them."""
        anatomy = self.anatomy
        images = getattr(anatomy.processor, "image_processor", anatomy.processor)
        settings = "" if images is None else f"{type(images).__name__} {json.dumps(images.to_dict(), default=str)}"
        attributes = {
            "model": anatomy.name,
            "revision": anatomy.revision or "unknown",
            "fingerprint": self.fingerprint or "",
            "dtype": str(anatomy.model.dtype).removeprefix("torch."),
            "processor": settings,
            "versions": json.dumps({p: metadata.version(p) for p in ("vlmscope", "nnsight", "transformers", "torch")}),
            "graph": repr(self.graph),
        }
        if self.generation:
            attributes["generation"] = json.dumps(
                self.generation.settings(), default=lambda value: type(value).__name__
            )
        return attributes


def _with_uniform_token_axes(points: list[list[Action]]) -> list[list[Action]]:
    """A read drops its token axis only if it takes a single token at every point."""
    several = {action.read for actions in points for action in actions if not action.selection.tokens.single}
    return [[replace(action, single=action.read not in several) for action in actions] for actions in points]
