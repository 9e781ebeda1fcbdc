"""Gather what the interpreter read into labelled arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from vlmscope.anatomy import Anatomy
from vlmscope.engine.actions import Action
from vlmscope.graph import Sweep
from vlmscope.graph.sites import expand, is_plural


class Recording:
    """One read's values over all samples, sweep points and sites."""

    def __init__(self, name: str, points: list[list[Action]], sweeps: list[Sweep], anatomy: Anatomy) -> None:
        self.name, self.sweeps, self.tokenizer = name, sweeps, anatomy.tokenizer
        self.by_point = [[action for action in actions if action.read == name] for actions in points]
        self.actions = [action for actions in self.by_point for action in actions]
        specs = list(dict.fromkeys(action.node.site for action in self.actions))
        self.sites = expand(specs, list(anatomy.sites))
        if len(specs) > 1:
            self.sites.sort(key=list(anatomy.sites).index)
        self.plural = any(map(is_plural, specs))
        self.axes: list[str] | None = None
        self.pieces: dict[tuple[int, int, int, int], dict[str, Any]] = {}
        """By sample, point, site and tile."""

        if len({action.site.port if action.site.heads else None for action in self.actions}) > 1:
            raise ValueError(f"The read {name!r} mixes head, pattern and other sites. Give each its own read.")
        self._check_names(self.actions[0].site.axes)

    def add(self, point: int, rows: list[int], values: dict[str | None, dict[tuple[int, int], Any]]) -> None:
        for action in self.by_point[point]:
            site = self.sites.index(action.site.name) if self.plural else 0
            for (sample, tile), piece in values[action.key].items():
                if self.axes is None:
                    self.axes = piece["axes"]
                    self._check_names(piece["axes"])
                if piece["axes"] != self.axes:
                    raise ValueError(
                        f"The read {self.name!r} gives the axes {self.axes} and also {piece['axes']}, which one array "
                        "cannot hold. Make it two reads."
                    )
                self.pieces[rows[sample], point, site, tile] = piece

    def array(self, samples: int, tiled: bool) -> xr.DataArray:
        assert self.axes is not None
        tiled = tiled and any(
            action.site.port == "pattern" and action.site.space == "vision" for action in self.actions
        )
        front = (
            samples,
            len(self.by_point),
            len(self.sites) if self.plural else 1,
            max(at[3] for at in self.pieces) + 1,
        )

        def gathered(field: str, axes: list[str], fill: float) -> xr.DataArray | None:
            if any(piece[field] is None for piece in self.pieces.values()):
                return None
            values = _padded({at: piece[field].numpy() for at, piece in self.pieces.items()}, front, fill)
            values = values.squeeze((2,) * (not self.plural) + (3,) * (not tiled))
            return labelled(values, self.sweeps, ["site"] * self.plural + ["tile"] * tiled + axes)

        array = gathered("value", self.axes, np.nan)
        assert array is not None
        if (index := gathered("index", self.axes, -1)) is not None:
            array.coords["index"] = index.where(array.notnull(), -1).variable
            if self.sites == ["logits"] and self.tokenizer is not None:
                ids, where = np.unique(array["index"].values, return_inverse=True)
                words = np.array([self.tokenizer.decode(token) if token >= 0 else "" for token in ids.tolist()])
                array.coords["word"] = (array.dims, words[where])
        if (position := gathered("position", ["token"], -1)) is not None:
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
        read = labelled(np.array([[actions[0].site.name for actions in self.by_point]]), self.sweeps).isel(sample=0)
        site = _collapsed(read, read.dims)
        if "site" not in array.dims:
            return labels | {"site": site}
        return (
            labels if site.dims == ("site",) and np.array_equal(site, array["site"]) else labels | {"read_site": site}
        )

    def _check_names(self, axes: list[str]) -> None:
        taken = {"sample", *["site"] * self.plural, *axes}
        if self.axes is None and self.actions[0].steps:
            taken -= set(axes)  # The op may remove them.
        if clash := [sweep.name for sweep in self.sweeps if sweep.name in taken]:
            raise ValueError(f"The read {self.name!r} has a dimension named {clash[0]!r} already. Rename the sweep.")


def labelled(values: np.ndarray, sweeps: list[Sweep], inner: Sequence[str] = ()) -> xr.DataArray:
    """From `[sample, point, *inner]`."""
    coords = {"sample": list(range(len(values)))} | {sweep.name: list(sweep.labels) for sweep in sweeps}
    shape = [*map(len, coords.values()), *values.shape[2:]]
    return xr.DataArray(values.reshape(shape), dims=[*coords, *inner], coords=coords)


def with_columns(array: xr.DataArray, columns: dict[str, np.ndarray]) -> xr.DataArray:
    """A column whose name the array needs for itself, such as `site`, gets a trailing underscore."""
    taken = {*array.dims, *array.coords}
    return array.assign_coords({name + "_" * (name in taken): ("sample", cells) for name, cells in columns.items()})


def _collapsed(array: xr.DataArray, dims: Sequence[Any]) -> xr.Variable:
    """Without those of `dims` along which it is constant."""
    values = array.variable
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
