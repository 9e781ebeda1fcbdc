"""Gather what the interpreter read into labelled arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from vlmscope.anatomy import Anatomy
from vlmscope.engine.actions import Action
from vlmscope.graph import Sweep
from vlmscope.graph.sites import is_plural


class Recording:
    """One read's values over all samples, sweep points and sites."""

    def __init__(
        self, name: str, points: list[list[Action]], sweeps: list[Sweep], anatomy: Anatomy, tiled: bool
    ) -> None:
        """`tiled` is whether any sample has several attention matrices in the vision tower."""
        self.name, self.sweeps, self.tokenizer = name, sweeps, anatomy.tokenizer
        self.by_point = [[action for action in actions if action.read == name] for actions in points]
        self.actions = [action for actions in self.by_point for action in actions]
        specs = list(dict.fromkeys(action.node.site for action in self.actions))
        self.sites = anatomy.expand(specs)
        if len(specs) > 1:
            self.sites.sort(key=list(anatomy.sites).index)
        self.plural = any(map(is_plural, specs))
        self.tiled = tiled and any((a.site.port, a.site.space) == ("pattern", "vision") for a in self.actions)

        if len({action.site.port if action.site.heads else None for action in self.actions}) > 1:
            raise ValueError(f"The read {name!r} mixes head, pattern and other sites. Give each its own read.")
        self._check_names([] if self.actions[0].steps else self.actions[0].site.axes)  # An op may remove axes.

    def fields(self, values: dict[str, Any], samples: int) -> dict[str, xr.Variable]:
        """One batch's `value`, and its `index` and `position` if it has them."""
        pieces = {
            (sample, point, self.sites.index(action.site.name) if self.plural else 0, tile): piece
            for point, actions in enumerate(self.by_point)
            for action in actions
            for sample, tiles in values[action.key].items()
            for tile, piece in tiles.items()
        }
        axes, *others = dict.fromkeys(tuple(piece["axes"]) for piece in pieces.values())
        self._check_names(axes)
        for other in others:
            raise ValueError(clashing_axes(self.name, axes, other))
        sizes = self.front(max(at[3] for at in pieces) + 1)
        front = (samples, len(self.by_point), sizes["site"] if self.plural else 1, sizes["tile"] if self.tiled else 1)

        fields = {}
        for field, inner, fill in [("value", axes, np.nan), ("index", axes, -1), ("position", ("token",), -1)]:
            if all(piece[field] is not None for piece in pieces.values()):
                padded = _padded({at: piece[field].numpy() for at, piece in pieces.items()}, front, fill)
                shape = (samples, *sizes.values(), *padded.shape[4:])
                fields[field] = xr.Variable(("sample", *sizes, *inner), padded.reshape(shape))
        if "index" in fields:
            fields["index"] = fields["index"].where(fields["value"].notnull(), -1)
        return fields

    def front(self, tiles: int) -> dict[str, int]:
        """The dimensions between `sample` and those that the op leaves."""
        sizes = {sweep.name: len(sweep.values) for sweep in self.sweeps}
        return sizes | ({"site": len(self.sites)} if self.plural else {}) | ({"tile": tiles} if self.tiled else {})

    def array(self, fields: dict[str, xr.Variable]) -> xr.DataArray:
        """From all samples' fields. The values are not touched, so those of a store stay on disk."""
        array = swept(fields["value"], self.sweeps)
        if "index" in fields:
            array.coords["index"] = fields["index"]
            if self.sites == ["logits"] and self.tokenizer is not None:
                ids, where = np.unique(array["index"].values, return_inverse=True)
                words = np.array([self.tokenizer.decode(token) if token >= 0 else "" for token in ids.tolist()])
                array.coords["word"] = (array.dims, words[where])
        if (position := fields.get("position")) is not None and (position >= 0).any(position.dims[1:]).all():
            array.coords["position"] = _collapsed(position, position.dims[1:-1])
        return array.assign_coords(self._labels(array)).rename(self.name)

    def _labels(self, array: xr.DataArray) -> dict[str, Any]:
        candidates: dict[str, list[tuple[Any, ...]]] = {
            "site": [tuple(self.sites)],
            "head": [action.selection.heads or tuple(range(action.site.heads or 0)) for action in self.actions],
            "feature": [_feature_labels(action) for action in self.actions],
        }
        labels: dict[str, Any] = {
            dim: list(found[0])
            for dim, found in candidates.items()
            if len(set(found)) == 1 and len(found[0]) == array.sizes.get(dim) and (dim != "site" or self.plural)
        }
        if self.plural:
            return labels
        # One site per point: a coordinate along whichever sweeps move it.
        read = by_point(np.array([[actions[0].site.name for actions in self.by_point]]), self.sweeps)[0]
        site = _collapsed(read, read.dims)
        if "site" not in array.dims:
            return labels | {"site": site}
        return (
            labels if site.dims == ("site",) and np.array_equal(site, array["site"]) else labels | {"read_site": site}
        )

    def _check_names(self, axes: Sequence[str]) -> None:
        taken = {"sample", *["site"] * self.plural, *["tile"] * self.tiled, *axes}
        if clash := [sweep.name for sweep in self.sweeps if sweep.name in taken]:
            raise ValueError(f"The read {self.name!r} has a dimension named {clash[0]!r} already. Rename the sweep.")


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
    coords = {"sample": np.arange(values.shape[0])} | {sweep.name: list(sweep.labels) for sweep in sweeps}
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


def _padded(pieces: dict[Any, np.ndarray], front: tuple[int, ...], fill: float) -> np.ndarray:
    shape = np.max([piece.shape for piece in pieces.values()], axis=0).astype(int)
    dtype = np.result_type(np.float32 if np.isnan(fill) else np.int64, next(iter(pieces.values())))
    values = np.full((*front, *shape), fill, dtype)
    for at, piece in pieces.items():
        values[(*at, *map(slice, piece.shape))] = piece
    return values


def _feature_labels(action: Action) -> tuple[Any, ...]:
    """What the last step that made the feature axis calls its entries."""
    makers = [step for step in action.steps if step["takes"] is None or "feature" in step["takes"]]
    return tuple(makers[-1]["labels"] or ()) if makers else ()
