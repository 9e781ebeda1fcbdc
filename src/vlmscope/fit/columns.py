"""The data's columns as a read carries them, and the one rule by which every fitter follows them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import xarray as xr

from vlmscope.data.columns import column_key, first_of
from vlmscope.fit.splits import FILM, TIES, Column, tied_groups


def as_array(values: Any) -> np.ndarray:
    """Convert to an array, also from a tensor on a device, with a gradient, or of a dtype that NumPy lacks."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = torch.stack(list(values))
    if isinstance(values, torch.Tensor):
        is_narrow = values.is_floating_point() and values.element_size() < 4
        return (values.float() if is_narrow else values).numpy(force=True)
    return np.asarray(values)


def column_of(acts: xr.DataArray, given: Any) -> Column:
    """Return the column of that name, or the values themselves."""
    if isinstance(given, str):
        name = _name(acts, given)
        if name is None:
            raise ValueError(f"The activations carry no column {given!r}. They have {_names(acts)}.")
        given = acts[name]
    column = as_array(given)
    if column.shape != (acts.sizes["sample"],):
        raise ValueError(f"There are {acts.sizes['sample']} samples, and a column has shape {list(column.shape)}.")
    # Text from a store is of variable length, which pandas and scikit-learn do not take.
    return np.array(column.tolist()) if column.dtype.kind == "T" else column


def split_for(acts: xr.DataArray, given: Any) -> Column | None:
    """Return the given split, or else the data's own. None if one is to be made, as False asks."""
    if given is False or (given is None and _name(acts, "split") is None):
        return None
    return column_of(acts, "split" if given is None else given)


def groups_for(acts: xr.DataArray, given: Any, target: Column | None) -> Column:
    """Return the given groups, joined with the data's own. Only "sample" makes every row its own group."""
    if isinstance(given, str) and given == "sample":
        return np.arange(acts.sizes["sample"])
    ties = {name: column_of(acts, name) for name in (*TIES, FILM) if _name(acts, name)}
    return tied_groups(ties, pictures_of(acts), None if given is None else column_of(acts, given), target)


def pictures_of(acts: xr.DataArray) -> Column:
    """Return each sample's `picture_id`, which is empty where it is not known."""
    return column_of(acts, "picture_id") if _name(acts, "picture_id") else np.full(acts.sizes["sample"], "")


def _names(acts: xr.DataArray) -> list[str]:
    return [str(name) for name, coordinate in acts.coords.items() if coordinate.dims == ("sample",)]


def _name(acts: xr.DataArray, wanted: str) -> str | None:
    """Return a column's name in a result, which ends in an underscore if a sweep has taken it."""
    names = _names(acts)
    return wanted if wanted in names else first_of([column_key(wanted), f"{column_key(wanted)}_"], names)
