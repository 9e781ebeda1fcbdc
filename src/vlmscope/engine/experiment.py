"""A graph, a model and data, checked against one another and ready to run."""

from __future__ import annotations

import json
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
import xarray as xr

from vlmscope.anatomy import Anatomy, Feed, Shortcuts
from vlmscope.anatomy.observe import input_device
from vlmscope.engine.actions import Compiler, blamed_on
from vlmscope.engine.generation import Generation
from vlmscope.engine.lanes import TEXT, Planner, pseudo_read
from vlmscope.engine.results import Recording, by_point, swept, with_columns
from vlmscope.engine.sizes import bytes_per_sample, expected_sizes
from vlmscope.engine.survey import Survey, survey
from vlmscope.graph import Graph

Fields = dict[str, dict[str, xr.Variable]]
"""For each read, its `value` and perhaps its `index` and `position`."""

TOKENS_PER_PASS = {"cpu": 2_400, "accelerator": 32_000}
"""On a CPU, larger activations fall out of the cache and make a pass slower for each token."""
_RESULT_BYTES_PER_BATCH = 2**28
_MOST_SAMPLES = {"local": 64, "remote": 8}
"""A remote batch's pixels make one upload."""
_VERSIONS = {name: metadata.version(name) for name in ("vlmscope", "nnsight", "transformers", "torch")}


class Experiment:
    """Making one raises every error that can be known without running the model."""

    def __init__(
        self,
        anatomy: Anatomy,
        graph: Graph,
        data: Any,
        batch_size: int | None,
        planned: bool = True,
        generation: Generation | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"The first argument is a vs.Graph and the second the data, not {type(graph).__name__}.")
        if generation and "text" in graph.reads:
            raise ValueError("generate returns its own 'text'. Give that read another name.")
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
        self.anatomy, self.graph, self.generation = anatomy, graph, generation
        self.feed = Feed(anatomy, data)
        self.fingerprint = anatomy.fingerprint()

        compiler = Compiler(anatomy, self.fingerprint, self.feed.text_columns())
        self.points = compiler.compile(graph, apart=not planned, generating=bool(generation))
        with blamed_on("In the donors"):
            self.donors = [
                (Feed(anatomy, donors), sorted(reads.values(), key=lambda read: compiler.order[read.site.name]))
                for donors, reads in compiler.donors.values()
            ]
        self.feeds = [*(feed for feed, _ in self.donors), self.feed]
        self.survey = survey(self.points, self.feed, self.donors, generation.steps if generation else None)
        if generation:
            _require_room(anatomy, self.survey, generation)
        self.recordings = [
            Recording(name, self.points, graph.sweeps, anatomy, self.survey.tiled) for name in graph.reads
        ]
        self.sizes = {recording.name: expected_sizes(recording, self.survey) for recording in self.recordings}
        self.result_bytes = len(self.feed) * sum(map(bytes_per_sample, self.sizes.values()))
        """Of the reads whose size can be known ahead."""

        shortcuts = Shortcuts.of(anatomy) if planned else Shortcuts()
        if generation and shortcuts.features and generation.kwargs.keys() & anatomy.encoder_keywords():
            shortcuts = replace(shortcuts, features=())  # Only generate itself hands those on.
        self.shortcuts = replace(shortcuts, stacks=shortcuts.stacks and self.feed.repeats)
        self.planner = Planner(anatomy, self.shortcuts, self.survey)
        on_cpu = input_device(anatomy.model).type == "cpu" and not anatomy.hosting
        self.tokens = TOKENS_PER_PASS["cpu" if on_cpu else "accelerator"]
        self.batch_size = self._batch_size(batch_size)
        longest = max(max(tokens.values()) for tokens in self.survey.tokens)
        self.largest_activation = 4 * longest * max(s.width for s in anatomy.sites.values() if s.port != "logits")
        """In bytes, for one sample."""

    @property
    def splits(self) -> bool:
        """Whether the samples can be batched at will. A processor's output is one batch."""
        return all(feed.samples is not None for feed in self.feeds)

    @property
    def keys(self) -> set[str]:
        """Of the interpreter's values that `fields` needs."""
        texts = {pseudo_read(TEXT, actions).key for actions in self.points if self.generation}
        return texts | {action.key for recording in self.recordings for action in recording.actions}

    def by_picture(self, rows: list[int]) -> list[int]:
        """Reordered so that rows with the same images are neighbours."""
        groups: dict[Any, list[int]] = {}
        for row in rows:
            groups.setdefault(self.survey.subjects[row][-1].pictures or row, []).append(row)
        return [row for group in groups.values() for row in group]

    def fields(self, values: dict[str, Any], samples: int) -> Fields:
        """From what the interpreter found for one batch."""
        fields = {recording.name: recording.fields(values, samples) for recording in self.recordings}
        if self.generation:
            keys = [pseudo_read(TEXT, actions).key for actions in self.points]
            texts = [[self.generation.text(values[key][sample]) for key in keys] for sample in range(samples)]
            fields["text"] = {"value": by_point(np.array(texts, dtype=object), self.graph.sweeps)}
        return fields

    def arrays(self, fields: Fields) -> dict[str, xr.DataArray]:
        arrays = {recording.name: recording.array(fields[recording.name]) for recording in self.recordings}
        if self.generation:
            arrays["text"] = swept(fields["text"]["value"].astype(object), self.graph.sweeps).rename("text")
        columns, attributes = self.feed.coordinates(), self.attributes()
        return {name: with_columns(array, columns).assign_attrs(attributes) for name, array in arrays.items()}

    def attributes(self) -> dict[str, str]:
        """All text, so that any file format can hold them."""
        anatomy = self.anatomy
        images = getattr(anatomy.processor, "image_processor", anatomy.processor)
        settings = "" if images is None else f"{type(images).__name__} {json.dumps(images.to_dict(), default=str)}"
        server = {f"server's {name}": v for name, v in anatomy.hosting.versions.items()} if anatomy.hosting else {}
        attributes = {
            "model": anatomy.name,
            "revision": anatomy.revision or "unknown",
            "fingerprint": self.fingerprint or "",
            "dtype": str(anatomy.model.dtype).removeprefix("torch."),
            "processor": settings,
            "versions": json.dumps(_VERSIONS | server),
            "graph": repr(self.graph),
        }
        if self.generation:
            attributes["generation"] = json.dumps(
                self.generation.settings(), default=lambda value: type(value).__name__
            )
        return attributes

    def _batch_size(self, given: int | None) -> int:
        if self.anatomy.discovered or (self.generation and self.generation.needs_solitude):
            return 1  # Without a family, nothing says whose tokens are whose.
        by_tokens = self.tokens // max(sum(tokens.values()) for tokens in self.survey.tokens)
        by_result = _RESULT_BYTES_PER_BATCH * len(self.feed) // max(self.result_bytes, 1)
        return given or int(
            np.clip(min(by_tokens, by_result), 1, _MOST_SAMPLES["remote" if self.anatomy.hosting else "local"])
        )


def _require_room(anatomy: Anatomy, survey: Survey, generation: Generation) -> None:
    lengths = [tokens["llm"] for tokens in survey.tokens]
    if anatomy.context and (room := anatomy.context - max(lengths)) < generation.steps:
        raise ValueError(
            f"Sample {np.argmax(lengths)} has {max(lengths)} tokens, and {generation.steps + 1} new ones would run "
            f"past this model's context of {anatomy.context}. Pass max_new_tokens={room + 1} or fewer."
        )
