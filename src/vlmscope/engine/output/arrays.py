"""Gather what the interpreter read into labelled arrays."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np
import xarray as xr

from vlmscope.anatomy import Anatomy
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.reads import CompiledRead
from vlmscope.engine.plan.planner import TEXT, pseudo_read
from vlmscope.engine.plan.schedule import Batch
from vlmscope.engine.runtime.job import Reading, Values
from vlmscope.graph import Sweep
from vlmscope.graph.layout import token_texts
from vlmscope.graph.sweep import Unedited
from vlmscope.values import walk

Fields = dict[str, dict[str, xr.Variable]]
"""For each read, its `value` and those of the other `FIELDS` that it has."""
FIELDS = ("value", "index", "position", "key_position", "token_id")
_VERSIONS = {name: metadata.version(name) for name in ("vlmscope", "nnsight", "transformers", "torch")}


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


def labelled(experiment: Experiment, fields: Fields) -> dict[str, xr.DataArray]:
    """From all samples' fields. The values are not touched, so those of a store stay on disk."""
    arrays = {read.name: _array(read, fields[read.name], experiment.anatomy) for read in experiment.reads}
    if experiment.generation:
        arrays["text"] = swept(fields["text"]["value"].astype(object), experiment.sweeps).rename("text")
    columns, attributes = experiment.feed.coordinates(), provenance(experiment)
    numbered = {name: array.assign_coords(sample=experiment.feed.rows) for name, array in arrays.items()}
    return {name: with_columns(array, columns).assign_attrs(attributes) for name, array in numbered.items()}


def provenance(experiment: Experiment) -> dict[str, str]:
    """All text, so that any file format can hold it."""
    anatomy = experiment.anatomy
    images = getattr(anatomy.processor, "image_processor", anatomy.processor)
    settings = "" if images is None else f"{type(images).__name__} {json.dumps(images.to_dict(), default=str)}"
    server = {f"server's {name}": v for name, v in anatomy.hosting.versions.items()} if anatomy.hosting else {}
    attributes = {
        "model": anatomy.name,
        "revision": anatomy.revision or "unknown",
        "fingerprint": experiment.fingerprint or "",
        "dtype": str(anatomy.model.dtype).removeprefix("torch."),
        "processor": settings,
        "versions": json.dumps(_VERSIONS | server),
        "graph": repr(experiment.declared),
    }
    extras = {
        "model_edits": anatomy.edits.edits and repr(anatomy.edits),
        "chat_template_kwargs": anatomy.chat_options and json.dumps(anatomy.chat_options),
        "left_out": experiment.left_out and json.dumps(experiment.left_out),
    }
    attributes |= {name: text for name, text in extras.items() if isinstance(text, str)}
    if generation := experiment.generation:
        attributes["generation"] = json.dumps(generation.settings(), default=lambda value: type(value).__name__)
    return attributes


def _read_fields(read: CompiledRead, values: Values, samples: int) -> dict[str, xr.Variable]:
    # For each reading, columns of which piece goes to which sample, point and site.
    readings: dict[int, tuple[Reading, list[np.ndarray]]] = {}
    sites = {name: number * read.plural for number, name in enumerate(read.sites)}
    for number, point in enumerate(read.by_point):
        for action in point:
            for part in values[action.key]:
                places = np.empty((4, len(part["pieces"])), int)
                places[0], places[1], places[2], places[3] = (
                    part["pieces"],
                    part["samples"],
                    number,
                    sites[action.site.name],
                )
                readings.setdefault(id(part["source"]), (part["source"], []))[1].append(places)
    routes = [(reading, np.hstack(places)) for reading, places in readings.values()]

    axes, *others = dict.fromkeys(tuple(reading["axes"]) for reading, _ in routes)
    read.check_names(axes)
    for other in others:
        raise ValueError(clashing_axes(read.name, axes, other))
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
            said = generated[sample, point] if isinstance(point, int) else []
            ids[sample, point] = np.array([*prompt, *said, -1])[by_point[sample, point]]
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


def _array(read: CompiledRead, fields: dict[str, xr.Variable], anatomy: Anatomy) -> xr.DataArray:
    array = swept(fields["value"], read.sweeps)
    if "index" in fields:
        array.coords["index"] = fields["index"]
        if read.sites == ["logits"] and anatomy.classes:
            array.coords["word"] = (array.dims, np.array([*anatomy.classes, ""])[array["index"].values])
        elif read.sites == ["logits"] and anatomy.tokenizer is not None:
            array.coords["word"] = (array.dims, token_texts(array["index"].values, anatomy.tokenizer))
    for name in ("position", "key_position", "token_id"):
        if (field := fields.get(name)) is not None and (field >= 0).any(field.dims[1:]).all():
            array.coords[name] = _collapsed(field, field.dims[1:-1])
    if "token_id" in array.coords and anatomy.tokenizer is not None:
        array.coords["token_text"] = (array["token_id"].dims, token_texts(array["token_id"].values, anatomy.tokenizer))
    if read.sites == ["logits"] and anatomy.classes and not any(action.steps for action in read.actions):
        array.coords["feature"] = list(anatomy.classes)
    return array.assign_coords(_labels(read, array)).rename(read.name)


def _labels(read: CompiledRead, array: xr.DataArray) -> dict[str, Any]:
    candidates: dict[str, set[tuple[Any, ...]]] = {
        "site": {tuple(read.sites)} if read.plural else set(),
        "head": {action.heads for action in read.actions},
        "feature": set(map(_feature_labels, read.actions)),
    }
    labels: dict[str, Any] = {}
    for dim, options in candidates.items():
        if len(options) == 1 and len(only := options.pop()) == array.sizes.get(dim):
            labels[dim] = list(only)
    labels |= _unit_numbers(read, array)
    if read.plural:
        return labels
    # One site per point: a coordinate along whichever sweeps move it.
    names = by_point(np.array([[point[0].site.name for point in read.by_point]]), read.sweeps)[0]
    site = _collapsed(names, names.dims)
    if "site" not in array.dims:
        return labels | {"site": site}
    return labels if site.dims == ("site",) and np.array_equal(site, array["site"]) else labels | {"read_site": site}


def _unit_numbers(read: CompiledRead, array: xr.DataArray) -> dict[str, xr.Variable]:
    """Which head or neuron each entry is, where that differs between sites or sweep points."""
    has_neurons = any(action.neurons for action in read.actions)
    dim, name = ("feature", "neuron_number") if has_neurons else ("head", "head_number")
    units = {action: _feature_labels(action) if has_neurons else action.heads for action in read.actions}
    if len(set(units.values())) < 2 or max(map(len, units.values())) != array.sizes.get(dim):
        return {}
    numbers = np.full((len(read.by_point), len(read.sites) if read.plural else 1, array.sizes[dim]), -1)
    for number, point in enumerate(read.by_point):
        for action in point:
            numbers[number, read.sites.index(action.site.name) * read.plural, : len(units[action])] = units[action]
    sizes = {dim: size for dim, size in read.front(1).items() if dim != "tile"}
    labelled = xr.Variable((*sizes, dim), numbers.reshape(*sizes.values(), -1))
    return {name: _collapsed(labelled, list(sizes))}


def clashing_axes(name: str, first: Sequence[Any], second: Sequence[Any]) -> str:
    return (
        f"The read {name!r} gives the axes {list(first)} and also {list(second)}, which one array cannot hold. "
        "Make it two reads."
    )


def by_point(values: np.ndarray, sweeps: list[Sweep]) -> xr.Variable:
    """From `[sample, point]`."""
    shape = (len(values), *(len(sweep.values) for sweep in sweeps))
    return xr.Variable(("sample", *(sweep.name for sweep in sweeps)), values.reshape(shape))


def swept(values: xr.Variable, sweeps: list[Sweep]) -> xr.DataArray:
    coords: dict[str, Any] = {"sample": np.arange(values.shape[0])}
    for sweep in sweeps:
        is_mixed = len({isinstance(label, str) for label in sweep.labels}) > 1
        coords[sweep.name] = np.array(sweep.labels, dtype=object) if is_mixed else list(sweep.labels)
        are_plain = all(
            isinstance(part, str | int | float | tuple | list | dict | Unedited) for part in walk(sweep.values)
        )
        if are_plain and any(isinstance(value, tuple | list | dict) for value in sweep.values):
            coords[f"{sweep.name}_value"] = (sweep.name, list(map(repr, sweep.values)))
    return xr.DataArray(values).assign_coords(coords)


def with_columns(array: xr.DataArray, columns: dict[str, np.ndarray]) -> xr.DataArray:
    """A column whose name the array needs for itself, such as `site`, gets a trailing underscore."""
    taken = {*array.dims, *array.coords}
    return array.assign_coords({name + "_" * (name in taken): ("sample", cells) for name, cells in columns.items()})


def padded_to(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Along every axis but the first, with NaN or, for indices, -1."""
    widths = [(0, 0), *((0, wanted - size) for wanted, size in zip(shape[1:], values.shape[1:], strict=True))]
    fill = np.nan if values.dtype.kind == "f" else -1
    return np.pad(values, widths, constant_values=fill) if np.any(widths) else values


def _collapsed(values: xr.Variable, dims: Sequence[Any]) -> xr.Variable:
    """Without those of `dims` along which it is constant."""
    return values.isel({dim: 0 for dim in dims if (values == values.isel({dim: 0})).all()})


def _feature_labels(action: Action) -> tuple[Any, ...]:
    """What the last step that made the feature axis calls its entries."""
    makers = [step for step in action.steps if step["takes"] is None or "feature" in step["takes"]]
    return tuple(makers[-1]["labels"] or ()) if makers else action.neurons
