"""Label the gathered arrays with their coordinates and provenance."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import numpy as np
import xarray as xr
from transformers import PreTrainedTokenizerBase

from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.reads import CompiledRead
from vlmscope.engine.output.arrays import Fields, by_point
from vlmscope.engine.plan.token_columns import ragged
from vlmscope.graph import Sweep
from vlmscope.graph.sweep import Unedited
from vlmscope.graph.token_text import token_texts
from vlmscope.ops.steps import Step
from vlmscope.values import walk
from vlmscope.views import table_view

_VERSIONS = {name: metadata.version(name) for name in ("vlmscope", "nnsight", "transformers", "torch")}


class Results(dict[str, xr.DataArray]):
    """What `model.run` and `model.generate` return: a dict with each read's labelled array, by name."""

    @property
    def left_out(self) -> dict[int, str]:
        """The rows that `skip_empty` has left out, each with the reason."""
        listed = next((read.attrs.get("left_out", "{}") for read in self.values()), "{}")
        return {int(row): reason for row, reason in json.loads(listed).items()}

    def _repr_html_(self) -> str:
        sizes = [", ".join(f"{dim}: {size}" for dim, size in read.sizes.items()) for read in self.values()]
        return table_view(
            "Results",
            {"read": list(self), "dimensions": sizes},
            f"Rows left out: {list(self.left_out)}" if self.left_out else "",
        )


def labelled(experiment: Experiment, fields: Fields) -> dict[str, xr.DataArray]:
    """Make labelled arrays of all samples' fields. The values are not touched, so those of a store stay on disk."""
    arrays = {read.name: _array(read, fields[read.name], experiment) for read in experiment.reads}
    if experiment.generation:
        arrays["text"] = swept(fields["text"]["value"].astype(object), experiment.sweeps).rename("text")
    columns = experiment.feed.coordinates()
    attributes = provenance(experiment)
    numbered = {name: array.assign_coords(sample=experiment.feed.rows) for name, array in arrays.items()}
    return {name: with_columns(array, columns).assign_attrs(attributes) for name, array in numbered.items()}


def provenance(experiment: Experiment) -> dict[str, str]:
    """Describe the model and the settings, all as text, so that any file format can hold it."""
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
        "quantization": anatomy.quantisation and json.dumps(dict(anatomy.quantisation), default=str),
        "model_edits": anatomy.edits.edits and repr(anatomy.edits),
        "chat_template_kwargs": anatomy.chat_options and json.dumps(anatomy.chat_options),
        "left_out": experiment.left_out and json.dumps(experiment.left_out),
    }
    attributes |= {name: text for name, text in extras.items() if isinstance(text, str)}
    generation = experiment.generation
    if generation:
        used = generation.inherited | generation.settings()
        attributes["generation"] = json.dumps(used, default=lambda value: type(value).__name__)
    return attributes


def _array(read: CompiledRead, fields: dict[str, xr.Variable], experiment: Experiment) -> xr.DataArray:
    anatomy = experiment.anatomy
    array = swept(fields["value"], read.sweeps)
    if "index" in fields:
        array.coords["index"] = fields["index"]
        if read.sites == ["logits"] and anatomy.classes:
            array.coords["word"] = (array.dims, np.array([*anatomy.classes, ""])[array["index"].values])
        elif all(action.has_logits for action in read.actions) and anatomy.tokenizer is not None:
            array.coords["word"] = (array.dims, token_texts(array["index"].values, anatomy.tokenizer))
    for name in ("position", "key_position", "token_id"):
        field = fields.get(name)
        if field is not None and (field >= 0).any(field.dims[1:]).all():
            array.coords[name] = _collapsed(field, field.dims[1:-1])
    if "token_id" in array.coords and anatomy.tokenizer is not None:
        array.coords["token_text"] = _token_texts(array, anatomy.tokenizer)
    if read.sites == ["logits"] and anatomy.classes and not any(action.steps for action in read.actions):
        array.coords["feature"] = list(anatomy.classes)
    return array.assign_coords(_labels(read, array, experiment.scope.places)).rename(read.name)


def _token_texts(array: xr.DataArray, tokenizer: PreTrainedTokenizerBase) -> xr.Variable:
    ids = array["token_id"].variable
    if "position" not in array.coords or not set(array["position"].dims) <= set(ids.dims):
        return xr.Variable(ids.dims, token_texts(ids.values, tokenizer))
    positions = array["position"].variable.set_dims(dict(ids.sizes))
    return xr.Variable(ids.dims, token_texts(ids.values, tokenizer, positions.values))


def _labels(read: CompiledRead, array: xr.DataArray, places: list[int]) -> dict[str, Any]:
    is_by_row = any(action.selection.units is not None for action in read.actions)
    candidates: dict[str, set[tuple[Any, ...]]] = {
        "site": {tuple(read.sites)} if read.plural else set(),
        "head": {action.heads for action in read.actions},
        "feature": set(map(_feature_labels, read.actions)),
    }
    if is_by_row:
        del candidates["feature" if read.actions[0].neurons and _keeps_features(read.actions[0]) else "head"]
    labels: dict[str, Any] = {}
    for dim, options in candidates.items():
        if len(options) == 1:
            (names,) = options
            if len(names) == array.sizes.get(dim):
                labels[dim] = list(names)
    labels |= _unit_numbers(read, array, places if is_by_row else None)
    if read.plural:
        return labels
    # One site per point: a coordinate along whichever sweeps move it.
    site_names = by_point(np.array([[point[0].site.name for point in read.by_point]]), read.sweeps)[0]
    site = _collapsed(site_names, site_names.dims)
    if "site" not in array.dims:
        return labels | {"site": site}
    return labels if site.dims == ("site",) and np.array_equal(site, array["site"]) else labels | {"read_site": site}


def _unit_numbers(read: CompiledRead, array: xr.DataArray, places: list[int] | None) -> dict[str, xr.Variable]:
    """Say which head or neuron each entry is, where that differs between sites, sweep points or the rows `places`."""
    has_neurons = any(action.neurons for action in read.actions)
    dim, name = ("feature", "neuron_number") if has_neurons else ("head", "head_number")
    if read.actions[0].site.unit == "experts":
        name = "expert_number"

    def units_of(action: Action) -> tuple[tuple[Any, ...], ...]:
        by_row = action.selection.units
        if by_row is not None and places and (not has_neurons or _keeps_features(action)):
            return tuple(by_row.at(place) for place in places)
        return (_feature_labels(action) if has_neurons else action.heads,)

    units = {action: units_of(action) for action in read.actions}
    longest = max(len(of_row) for by_row in units.values() for of_row in by_row)
    if (places is None and len(set(units.values())) < 2) or longest != array.sizes.get(dim):
        return {}
    rows = max(map(len, units.values()))
    numbers = np.full((rows, len(read.by_point), len(read.sites) if read.plural else 1, longest), -1)
    for number, point in enumerate(read.by_point):
        for action in point:
            table = ragged(units[action])
            numbers[:, number, read.sites.index(action.site.name) * read.plural, : table.shape[1]] = table
    sizes = {"sample": rows} | {dim: size for dim, size in read.front(1).items() if dim != read.piece_dim}
    labelled = xr.Variable((*sizes, dim), numbers.reshape(*sizes.values(), -1))
    return {name: _collapsed(labelled, list(sizes))}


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
    """Add the data's columns as coordinates. One whose name is taken, such as `site`, gets a trailing underscore."""
    taken = {*array.dims, *array.coords}
    names = {name: f"{name}_" if name in taken else name for name in columns}
    return array.assign_coords({names[name]: ("sample", cells) for name, cells in columns.items()})


def _collapsed(values: xr.Variable, dims: Sequence[Any]) -> xr.Variable:
    """Drop those of `dims` along which the values are constant."""
    return values.isel({dim: 0 for dim in dims if (values == values.isel({dim: 0})).all()})


def _feature_labels(action: Action) -> tuple[Any, ...]:
    """Return the names that the last step which made the feature axis gives its entries."""
    makers = _feature_makers(action)
    return tuple(makers[-1]["labels"] or ()) if makers else action.neurons


def _keeps_features(action: Action) -> bool:
    return not _feature_makers(action)


def _feature_makers(action: Action) -> list[Step]:
    return [step for step in action.steps if step["takes"] is None or "feature" in step["takes"]]
