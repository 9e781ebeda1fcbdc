"""Gather what the interpreter read into an array for each read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.reads import CompiledRead
from vlmscope.engine.plan.planner import TEXT, pseudo_read
from vlmscope.engine.plan.schedule import Batch
from vlmscope.engine.runtime.job import Reading, Values
from vlmscope.graph import Sweep

Fields = dict[str, dict[str, xr.Variable]]
"""For each read, its `value` and those of the other `FIELDS` that it has."""
FIELDS = ("value", "index", "position", "key_position", "token_id")


def batch_fields(experiment: Experiment, values: Values, batch: Batch) -> Fields:
    """From what the interpreter read for one batch."""
    samples, reads = len(batch.rows), [read for read in experiment.reads if not read.is_scored]
    fields = {read.name: _read_fields(read, values, samples) for read in reads}
    generated: dict[tuple[int, int], list[int]] = {}
    if generation := experiment.generation:
        texts = np.empty((samples, len(experiment.points)), dtype=object)
        for number, point in enumerate(experiment.points):
            for part in values[pseudo_read(TEXT, point).key]:
                for sample, piece in zip(part["samples"], part["pieces"], strict=True):
                    generated[sample, number] = part["source"][piece]
                    texts[sample, number] = generation.text(generated[sample, number])
        fields["text"] = {"value": by_point(texts, experiment.sweeps)}
    for read in reads:
        if "position" in fields[read.name] and all(action.in_llm for action in read.actions):
            fields[read.name]["token_id"] = _token_ids(fields[read.name]["position"], read, batch.prompts, generated)
    return fields


def _read_fields(read: CompiledRead, values: Values, samples: int) -> dict[str, xr.Variable]:
    # For each reading, columns of which piece goes to which sample, point and site.
    readings: dict[int, tuple[Reading, list[np.ndarray]]] = {}
    sites = {name: number * read.plural for number, name in enumerate(read.sites)}
    for number, point in enumerate(read.by_point):
        for action in point:
            for part in values[action.key]:
                places = np.stack(np.broadcast_arrays(part["pieces"], part["samples"], number, sites[action.site.name]))
                readings.setdefault(id(part["source"]), (part["source"], []))[1].append(places)
    routes = [(reading, np.hstack(places)) for reading, places in readings.values()]

    axes, *others = dict.fromkeys(tuple(reading["axes"]) for reading, _ in routes)
    read.check_names(axes)
    if others:
        raise ValueError(clashing_axes(read.name, axes, others[0]))
    sizes = read.front(1 + max(int(reading["tiles"][places[0]].max()) for reading, places in routes))
    front = (samples, len(read.by_point), sizes["site"] if read.plural else 1, sizes["tile"] if read.tiled else 1)
    extents = np.max([reading["shapes"][places[0]].max(0) for reading, places in routes], axis=0).tolist()

    fields = {}
    for field, inner in [("value", axes), ("index", axes), ("position", ("token",)), ("key_position", ("feature",))]:
        sources = [_unpadded(reading, field) for reading, _ in routes]
        if any(source is None for source in sources):
            continue
        shape = [extents[axes.index(axis)] for axis in inner]
        dtype = np.result_type(np.float32 if field == "value" else np.int64, sources[0])
        whole = np.full((*front, *shape), np.nan if field == "value" else -1, dtype)
        for source, (reading, (pieces, *place)) in zip(sources, routes, strict=True):
            assert source is not None
            within = tuple(slice(min(pair)) for pair in zip(source.shape[1:], shape, strict=True))
            is_all = np.array_equal(pieces, np.arange(len(source)))
            whole[(*place, reading["tiles"][pieces], *within)] = source[(slice(None) if is_all else pieces, *within)]
        fields[field] = xr.Variable(("sample", *sizes, *inner), whole.reshape(samples, *sizes.values(), *shape))
    if "index" in fields:
        fields["index"] = fields["index"].where(fields["value"].notnull(), -1)
    return fields


def _token_ids(
    positions: xr.Variable, read: CompiledRead, prompts: list[np.ndarray], generated: dict[tuple[int, int], list[int]]
) -> xr.Variable:
    by_point = positions.values.reshape(len(prompts), len(read.by_point), -1)
    ids = np.empty_like(by_point)
    for sample, prompt in enumerate(prompts):
        # The extra last entry is where position -1 points.
        for point in range(len(read.by_point)) if generated else [...]:
            new_ids = generated[sample, point] if isinstance(point, int) else []
            ids[sample, point] = np.array([*prompt, *new_ids, -1])[by_point[sample, point]]
    return xr.Variable(positions.dims, ids.reshape(positions.shape))


def _unpadded(reading: Reading, field: str) -> np.ndarray | None:
    """With NaN in place of whatever an op has made of padding."""
    if field in ("position", "key_position"):
        return reading["positions"] if field == "position" else reading["key_positions"]
    tensor = reading["value"] if field == "value" else reading["index"]
    if tensor is None:
        return None
    array = tensor.numpy()
    for axis, sizes in enumerate(reading["shapes"].T if field == "value" else (), start=1):
        if sizes.min() < array.shape[axis]:
            is_real = np.arange(array.shape[axis]) < sizes[:, None]
            array = np.where(np.expand_dims(is_real, [n for n in range(1, array.ndim) if n != axis]), array, np.nan)
    return array


def clashing_axes(name: str, first: Sequence[Any], second: Sequence[Any]) -> str:
    return (
        f"The read {name!r} gives the axes {list(first)} and also {list(second)}, which one array cannot hold. "
        "Make it two reads."
    )


def by_point(values: np.ndarray, sweeps: list[Sweep]) -> xr.Variable:
    """From `[sample, point]`."""
    shape = (len(values), *(len(sweep.values) for sweep in sweeps))
    return xr.Variable(("sample", *(sweep.name for sweep in sweeps)), values.reshape(shape))


def padded_to(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Along every axis but the first, with NaN or, for indices, -1."""
    widths = [(0, 0), *((0, wanted - size) for wanted, size in zip(shape[1:], values.shape[1:], strict=True))]
    fill = np.nan if values.dtype.kind == "f" else -1
    return np.pad(values, widths, constant_values=fill) if np.any(widths) else values
