"""Data as one model takes it: batches of inputs, each with its samples' token tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import prompts
from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.family import Processed
from vlmscope.anatomy.tables import build_layouts
from vlmscope.data import Samples
from vlmscope.graph.layout import Layout

_REMEMBERED = 256


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    layouts: list[dict[str, Layout]]
    """For each sample, its token table in each space."""


class Feed:
    """`Samples`, which can be batched in any way, or a processor's output, which is one batch."""

    def __init__(self, anatomy: Anatomy, data: Any) -> None:
        self.anatomy = anatomy
        self.samples = data if isinstance(data, Samples) else None
        self._seen: dict[Any, dict[str, Layout]] = {}
        needed = "input_ids" if anatomy.family.llm else "pixel_values"
        if self.samples is not None:
            if anatomy.processor is None:
                raise ValueError("Samples need a processor. Pass processor= to vs.wrap, or run on processed inputs.")
            self._sizes = self.samples.image_sizes()
        elif isinstance(data, Mapping) and isinstance(data.get(needed), torch.Tensor):
            self._whole = self._tabled(prompts.pad_left(data), None, [0] * len(data[needed]))
        else:
            raise TypeError(
                f"Data is vs.Samples, or what a processor returned with return_tensors='pt' (it needs {needed}), "
                f"not {type(data).__name__}."
            )

    def __len__(self) -> int:
        return len(self._whole.layouts if self.samples is None else self.samples)

    def coordinates(self) -> dict[str, np.ndarray]:
        return {} if self.samples is None else self.samples.coordinates()

    def batch(self, rows: list[int]) -> Batch:
        if self.samples is None:
            return self._whole
        if self.anatomy.family.llm:
            inputs, responses = prompts.encode_chats(self.anatomy.processor, self.samples, rows)
        else:
            inputs, responses = prompts.encode_images(self.anatomy.processor, self.samples, rows), []
        batch = self._tabled(inputs, [self._sizes[row] for row in rows], responses)
        return Batch(inputs, [self._of_row(found, row) for found, row in zip(batch.layouts, rows, strict=True)])

    def layouts(self, row: int) -> dict[str, Layout]:
        """One sample's tables. They depend on its text and its images' sizes alone, so most need no processing."""
        if self.samples is None:
            return self._whole.layouts[row]
        key = (self._sizes[row], self.samples.text("prompt", row), self.samples.text("response", row))
        if key not in self._seen:
            if len(self._seen) == _REMEMBERED:
                del self._seen[next(iter(self._seen))]
            self._seen[key] = self.batch([row]).layouts[0]
            limit = getattr(self.anatomy.model.config.get_text_config(), "max_position_embeddings", None)
            if limit and (length := len(self._seen[key].get("llm", ()))) > limit:
                raise ValueError(f"Sample {row} makes {length} tokens, past this model's context of {limit}.")
        return self._of_row(self._seen[key], row)

    def _of_row(self, layouts: dict[str, Layout], row: int) -> dict[str, Layout]:
        assert self.samples is not None
        return {space: replace(layout, source=(self.samples, row)) for space, layout in layouts.items()}

    def _tabled(self, inputs: dict[str, Any], sizes: Any, responses: list[int]) -> Batch:
        processed = Processed(inputs, self.anatomy.model.config, self.anatomy.processor, sizes)
        return Batch(inputs, build_layouts(self.anatomy.family, processed, responses))
