"""Selectors by what an earlier read found at each token."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from vlmscope.graph.layout import Layout, along_tokens
from vlmscope.graph.selector import Called, Picked
from vlmscope.ops.rows import places_of_rows, row_labels
from vlmscope.values import Column, Placeholder, Value


class TokenValues(Value):
    """A number for some of each sample's tokens, from a read at `site`."""

    values: Float[np.ndarray, "sample token"]
    positions: Int[np.ndarray, "sample token"]
    site: str
    rows: tuple[int, ...]
    """The read's `sample` coordinate."""
    is_ref: bool = False
    """Whether it stands for a read in the same run, which must then come first."""

    atomic: ClassVar[bool] = True

    @classmethod
    def of(cls, read: xr.DataArray, is_ref: bool = False) -> TokenValues:
        read = read if "sample" in read.dims else read.expand_dims("sample")
        read = read.squeeze([dim for dim, size in read.sizes.items() if size == 1 and dim in ("site", "head")])
        positions, site = along_tokens(read), read.coords.get("read_site", read.coords.get("site"))
        if positions is None or site is None or site.ndim:
            raise ValueError(
                f"Tokens are chosen by one number for each, at one site, and this read has the dimensions {read.dims}. "
                "Reduce it, as ops.Norm() does, and keep its coordinates."
            )
        read, positions = xr.broadcast(read.transpose("sample", ...), positions)
        values, places = (np.array(array.values).reshape(len(read), -1) for array in (read, positions))
        return cls(values, places, str(site.item()), row_labels(read), is_ref)

    def spread(self, layout: Layout) -> Float[np.ndarray, " token"]:
        """Over a sample's token table, with NaN where nothing was read."""
        if layout.source is None:
            raise ValueError("choosing tokens by value goes by row, and a processor's output has none. Use vs.Samples.")
        data, row = layout.source
        if len(data) not in (places := vars(self).setdefault("_places", {})):
            places[len(data)] = places_of_rows(self.rows, len(self.values), len(data))
        spread, place = np.full(len(layout), np.nan), places[len(data)][row]
        if places[len(data)].max() < 0 or (place >= 0 and self.positions[place].max() >= len(layout)):
            raise ValueError(f"the values at {self.site} were read on other data: they do not fit these rows' tokens.")
        is_real = (self.positions[place] >= 0) & (place >= 0)
        spread[self.positions[place][is_real]] = self.values[place][is_real]
        return spread

    def __repr__(self) -> str:
        return f"values at {self.site}"


class ByValue(Called):
    values: Any

    by_row = True

    def __post_init__(self) -> None:
        if isinstance(self.values, xr.DataArray):
            self._set(values=TokenValues.of(self.values))
        elif isinstance(self.values, Column) or not isinstance(self.values, TokenValues | Placeholder):
            raise TypeError(f"{self} needs a read's values: vs.Ref(name), vs.Baseline(name) or an earlier result.")


class top(ByValue):
    """Select the tokens with the largest values, among those that a read took.

    Args:
        values: `vs.Ref` or `vs.Baseline` of a read that gives one number for each token or key, or such a result.
        k: How many.
    """

    k: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(lambda _, k: hasattr(k, "__index__") and k > 0, "give a whole number of at least 1")

    def pick(self, layout: Layout) -> Picked:
        values = self.values.spread(layout)
        return np.isin(np.arange(len(layout)), np.argsort(-values, kind="stable")[: self.k]) & ~np.isnan(values)


class above(ByValue):
    """Select the tokens whose value is over a threshold, as the norms of attention sinks are.

    Args:
        values: As in `top`.
        threshold: The value to exceed.
    """

    threshold: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(lambda _, threshold: hasattr(threshold, "__float__"), "give a number as the threshold")

    def pick(self, layout: Layout) -> Picked:
        return self.values.spread(layout) > self.threshold
