"""Assemble a batch's token tables from its family's geometry."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Int

from vlmscope.anatomy.family import Family, Processed
from vlmscope.anatomy.geometry import ImageTokens, join
from vlmscope.graph.layout import Layout


def build_layouts(family: Family, batch: Processed, responses: list[int]) -> list[dict[str, Layout]]:
    """For each sample, its table in each space. Outside the LLM a batch is one row of all its tokens."""
    tokenizer = getattr(batch.processor, "tokenizer", None)
    offsets = dict.fromkeys(["vision", "projector"] if family.llm else ["vision"], 0)
    samples = []
    for row, images in enumerate(family.geometry(batch)):
        shared: dict[str, Any] = {
            "sizes": batch.sizes[row] if batch.sizes else tuple(image.size for image in images),
            "unplaced": next((image.unplaced for image in images if image.unplaced), None),
        }
        layouts = {}
        for space, offset in offsets.items():
            runs = [getattr(image, space) for image in images]
            run = join(runs)
            numbers = np.repeat([n if image.whole else -1 for n, image in enumerate(images)], list(map(len, runs)))
            slots = offset + np.arange(len(run))
            layouts[space] = Layout(run.kind, numbers.astype(int), run.tile, run.box, 0 * slots, slots, **shared)
            offsets[space] += len(run)
        if family.llm:
            columns = np.flatnonzero(batch.inputs["attention_mask"][row])
            ids = batch.inputs["input_ids"][row].numpy()[columns]
            table = _prompt_table(family, ids, batch.config.image_token_id, tokenizer, images)
            table["kind"][len(ids) - responses[row] :] = "response"
            rows = np.full(len(ids), row)
            layouts["llm"] = Layout(**table, row=rows, column=columns, ids=ids, tokenizer=tokenizer, **shared)
        samples.append(layouts)
    return samples


def _prompt_table(
    family: Family, ids: Int[np.ndarray, " token"], image_token: int, tokenizer: Any, images: list[ImageTokens]
) -> dict[str, Any]:
    """The images' tokens fill the placeholders in order. What else lies within an image is its markers."""
    runs = [image.projector for image in images if image.projector is not None]
    slots = np.flatnonzero(ids == image_token)
    if len(slots) != sum(map(len, runs)):
        raise ValueError(
            f"A prompt has {len(slots)} image placeholders, but its images make {sum(map(len, runs))} tokens. "
            "Check that the processor and its settings fit this model, and that nothing was truncated."
        )
    kind, number, tile = np.full(len(ids), "text", dtype="U9"), np.full(len(ids), -1), np.full(len(ids), -1)
    box = np.full((len(ids), 4), np.nan)
    opening, closing = tokenizer.convert_tokens_to_ids(family.markers) if tokenizer and family.markers else (-1, -1)
    end = 0
    for n, (image, run) in enumerate(zip(images, runs, strict=True)):
        own, slots = slots[: len(run)], slots[len(run) :]
        if image.whole:
            start = max(end + np.flatnonzero(ids[end : own[0]] == opening), default=own[0])
            end = own[-1] + 1 + (closing in ids[own[-1] + 1 : own[-1] + 2])
            kind[start:end], number[start:end] = "marker", n
        kind[own], tile[own], box[own] = run.kind, run.tile, run.box
    return {"kind": kind, "image": number, "tile": tile, "box": box}
