"""Gather what the interpreter read into an array for each read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Int

from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.reads import CompiledRead
from vlmscope.engine.plan.planner import TEXT, pseudo_read
from vlmscope.engine.plan.schedule import Batch
from vlmscope.engine.runtime.job import Reading, Values
from vlmscope.graph import Sweep
from vlmscope.ops.forms import Ids

Fields = dict[str, dict[str, xr.Variable]]
"""For each read, its `value` and those of the other `FIELDS` that it has."""
FIELDS = ("value", "index", "position", "key_position", "token_id")
Recompute = Callable[[list[int], bool], tuple[list[int], Fields]]
"""Runs the first batch of some rows, in float32 if it is told to, and returns that batch's rows and values."""


@dataclass(frozen=True)
class Output:
    """What the interpreter read for one batch of an experiment."""

    experiment: Experiment
    batch: Batch
    values: Values

    @property
    def places(self) -> list[int]:
        return [self.experiment.scope.places[sample] for sample in self.batch.samples]

    @cached_property
    def replies(self) -> dict[tuple[int, int], Ids]:
        """The generated tokens, by the sample's place and the point's number. They were decoded, or else given."""
        experiment = self.experiment
        if not experiment.generation:
            given = experiment.scope.replies
            places = self.places if given else []
            return {(place, number): given[place] for place in places for number in experiment.point_numbers}
        place_of = dict(zip(self.batch.mains, self.places, strict=True))
        replies = {}
        for number, point in zip(experiment.point_numbers, experiment.points, strict=True):
            for part in self.values[pseudo_read(TEXT, point).key]:
                for sample, piece in zip(part["samples"].tolist(), part["pieces"].tolist(), strict=True):
                    replies[place_of[sample], number] = tuple(part["source"][piece])
        return replies


def gathered(experiment: Experiment, places: list[int], outputs: Sequence[Output]) -> Fields:
    """Return the experiment's fields for some samples, from the outputs of itself or of its parts."""
    positions = {place: position for position, place in enumerate(places)}
    points = {number: position for position, number in enumerate(experiment.point_numbers)}
    fields = {read.name: _read_fields(read, outputs, positions, points) for read in experiment.reads}
    replies = {
        (positions[place], points[number]): ids for output in outputs for (place, number), ids in output.replies.items()
    }
    if experiment.generation:
        texts = np.full((len(places), len(points)), "", dtype=object)
        for at, ids in replies.items():
            texts[at] = experiment.generation.text(ids)
        fields["text"] = {"value": by_point(texts, experiment.sweeps)}
    reads = [read for read in experiment.reads if "position" in fields[read.name]]
    reads = [read for read in reads if all(action.in_llm for action in read.actions)]
    if reads:
        prompts = [np.asarray(experiment.compiled.feed.prompt(place).layouts["llm"].ids) for place in places]
        for read in reads:
            fields[read.name]["token_id"] = _token_ids(fields[read.name]["position"], read, prompts, replies)
    return fields


def routes(
    read: CompiledRead, outputs: Sequence[Output], positions: Mapping[int, int], points: Mapping[int, int]
) -> list[tuple[Reading, Int[np.ndarray, "4 piece"]]]:
    """Say for each reading which of its pieces goes to which sample, point and site."""
    by_reading: dict[int, tuple[Reading, list[Any]]] = {}
    sites = {name: number * read.plural for number, name in enumerate(read.sites)}
    for output in outputs:
        position_of = np.full(len(output.batch.rows), -1)
        position_of[output.batch.mains] = [positions[place] for place in output.places]
        for point in (points[number] for number in output.experiment.point_numbers):
            for action in read.by_point[point]:
                for part in output.values.get(action.key, ()):
                    entry = (part["pieces"], position_of[part["samples"]], point, sites[action.site.name])
                    by_reading.setdefault(id(part["source"]), (part["source"], []))[1].append(entry)

    kept = []
    for reading, entries in by_reading.values():
        pieces, samples, *others = zip(*entries, strict=True)
        sizes = list(map(len, pieces))
        table = np.stack([np.concatenate(pieces), np.concatenate(samples), *(np.repeat(one, sizes) for one in others)])
        # A read that an edit refers to is also made in the sample's other sequences, and at an answer's tokens.
        is_result = (table[1] >= 0) & (reading["steps"][table[0]] == 0)
        if is_result.any():
            kept.append((reading, table[:, is_result]))
    return kept


def _read_fields(
    read: CompiledRead, outputs: Sequence[Output], positions: Mapping[int, int], points: Mapping[int, int]
) -> dict[str, xr.Variable]:
    samples = len(positions)
    routed = routes(read, outputs, positions, points)
    if not routed:
        return {}

    axes, *others = dict.fromkeys(tuple(reading["axes"]) for reading, _ in routed)
    read.check_names(axes)
    if others:
        raise ValueError(clashing_axes(read.name, axes, others[0]))
    sizes = read.front(1 + max(int(reading["tiles"][places[0]].max()) for reading, places in routed))
    front = (samples, len(read.by_point), sizes["site"] if read.plural else 1, sizes.get(read.piece_dim or "", 1))
    extents = np.max([reading["shapes"][places[0]].max(0) for reading, places in routed], axis=0).tolist()

    fields = {}
    for field, inner in [("value", axes), ("index", axes), ("position", ("token",)), ("key_position", ("feature",))]:
        sources = [_unpadded(reading, field) for reading, _ in routed]
        if any(source is None for source in sources):
            continue
        shape = [extents[axes.index(axis)] for axis in inner]
        dtype = np.result_type(np.float32 if field == "value" else np.int64, sources[0])
        whole = np.full((*front, *shape), np.nan if field == "value" else -1, dtype)
        for source, (reading, (pieces, *place)) in zip(sources, routed, strict=True):
            assert source is not None
            within = tuple(slice(min(pair)) for pair in zip(source.shape[1:], shape, strict=True))
            is_all = np.array_equal(pieces, np.arange(len(source)))
            whole[(*place, reading["tiles"][pieces], *within)] = source[(slice(None) if is_all else pieces, *within)]
        fields[field] = xr.Variable(("sample", *sizes, *inner), whole.reshape(samples, *sizes.values(), *shape))
    if "index" in fields:
        fields["index"] = fields["index"].where(fields["value"].notnull(), -1)
    return fields


def _token_ids(
    positions: xr.Variable, read: CompiledRead, prompts: list[np.ndarray], generated: dict[tuple[int, int], Ids]
) -> xr.Variable:
    by_point = positions.values.reshape(len(prompts), len(read.by_point), -1)
    ids = np.empty_like(by_point)
    for sample, prompt in enumerate(prompts):
        # The extra last entry is where position -1 points.
        for point in range(len(read.by_point)) if generated else [...]:
            new_ids = generated.get((sample, point), ()) if isinstance(point, int) else ()
            ids[sample, point] = np.array([*prompt, *new_ids, -1])[by_point[sample, point]]
    return xr.Variable(positions.dims, ids.reshape(positions.shape))


def _unpadded(reading: Reading, field: str) -> np.ndarray | None:
    """Return one field of a reading, with NaN in place of whatever an op has made of padding."""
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
    """Unfold the points of `[sample, point]` into one dimension for each sweep."""
    shape = (len(values), *(len(sweep.values) for sweep in sweeps))
    return xr.Variable(("sample", *(sweep.name for sweep in sweeps)), values.reshape(shape))


def padded_to(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Along every axis but the first, with NaN or, for indices, -1."""
    widths = [(0, 0), *((0, wanted - size) for wanted, size in zip(shape[1:], values.shape[1:], strict=True))]
    fill = np.nan if values.dtype.kind == "f" else -1
    return np.pad(values, widths, constant_values=fill) if np.any(widths) else values
