"""Sweeps: one argument with several values, which becomes a dimension of the results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr

from vlmscope.graph.selector import Selector
from vlmscope.ops import Op
from vlmscope.values import Placeholder


class Sweep(Placeholder):
    """Stands in for any op argument, op, site or selector. Used twice, it is still one dimension.

    `values` is a sequence, or a dict whose keys label the values. Numbers, text, selectors and ops label themselves,
    and anything else is numbered.
    """

    name: str
    values: tuple[Any, ...]
    labels: tuple[Any, ...]

    def __init__(self, name: str, values: Any) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A sweep begins with its name, as in Sweep('dose', [0, 1]), not with {name!r}.")
        if isinstance(values, str) or not hasattr(values, "__iter__"):
            raise TypeError(f"The sweep {name!r} needs a list of values, not {values!r}.")
        items = tuple(map(_frozen, values.values() if isinstance(values, Mapping) else values))
        if not items:
            raise ValueError(f"The sweep {name!r} has no values.")
        self._set(name=name, values=items, labels=tuple(values) if isinstance(values, Mapping) else _labels(items))

    def __repr__(self) -> str:
        return f"Sweep({self.name!r}, {list(self.labels)})"


def _frozen(value: Any) -> Any:
    """A private copy. A list stays a list, since as an index it means something else than a tuple does."""
    if isinstance(value, list):
        return list(map(_frozen, value))
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | xr.DataArray):
        if not value.ndim:
            return value.item()
        if isinstance(value, xr.DataArray):
            return xr.DataArray(value.values.copy(), dims=value.dims)
        return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()
    return value


def _labels(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if all(isinstance(value, int | float) for value in values) or all(isinstance(value, str) for value in values):
        return values
    shown = tuple(repr(value).replace("tokens.", "") for value in values if isinstance(value, Selector | Op))
    return shown if len(set(shown)) == len(values) else tuple(range(len(values)))
