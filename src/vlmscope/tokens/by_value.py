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

_OTHER_DATA = "the values at {} were read on other data: they do not fit these rows' tokens."


class SampleValues(Value):
    """A number for some of one sample's tokens, from a read at `site`."""

    values: Float[np.ndarray, " token"]
    positions: Int[np.ndarray, " token"]
    site: str

    atomic: ClassVar[bool] = True

    def spread(self, layout: Layout) -> Float[np.ndarray, " token"]:
        """Lay the values out over the sample's token table, with NaN where nothing was read."""
        # The final generated token has a likelihood, and no place in the table.
        spread = np.full(len(layout) + len(layout.following), np.nan)
        if self.positions.max(initial=-1) >= len(spread):
            raise ValueError(_OTHER_DATA.format(self.site))
        spread[self.positions] = self.values
        return spread[: len(layout)]

    def carried(self, source: Layout, target: Layout) -> SampleValues:
        """Carry the values from one tower's tokens to another's, through their boxes.

        A token gets the mean value of those that overlap it in its own image and tile, weighted by the shared area.
        """
        for layout in (source, target):
            if layout.unplaced:
                raise ValueError(f"the values at {self.site} reach other tokens by their boxes, and {layout.unplaced}")
        values = self.spread(source)
        has_value = ~np.isnan(values) & (source.kind == "visual")
        is_visual = target.kind == "visual"
        carried = np.full(len(target), np.nan)
        for image, tile in np.unique(np.stack([target.image, target.tile])[:, is_visual], axis=1).T:
            takers = is_visual & (target.image == image) & (target.tile == tile)
            givers = has_value & (source.image == image)
            # A thumbnail covers the same pixels as the tiles do, and is another input of the tower.
            if tile >= 0 and tile in source.tile[source.image == image]:
                givers &= source.tile == tile
            areas = _shared_areas(target.box[takers], source.box[givers])
            totals = areas.sum(1)
            carried[takers] = areas @ values[givers] / np.where(totals > 0, totals, np.nan)
        positions = np.flatnonzero(~np.isnan(carried))
        return SampleValues(carried[positions], positions, self.site)

    def __repr__(self) -> str:
        return f"values at {self.site}"


def _shared_areas(a: Float[np.ndarray, "a 4"], b: Float[np.ndarray, "b 4"]) -> Float[np.ndarray, "a b"]:
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    # Boxes that only touch may overlap by a rounding error.
    return np.where(sides > 1e-9, sides, 0).prod(-1)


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
        positions = along_tokens(read)
        site = read.coords.get("read_site", read.coords.get("site"))
        if positions is None or site is None or site.ndim:
            raise ValueError(
                f"Tokens are chosen by one number for each, at one site, and this read has the dimensions {read.dims}. "
                "Reduce it, as ops.Norm() does, and keep its coordinates."
            )
        read, positions = xr.broadcast(read.transpose("sample", ...), positions)
        values, places = (np.array(array.values).reshape(len(read), -1) for array in (read, positions))
        return cls(values, places, str(site.item()), row_labels(read), is_ref)

    def of_row(self, row: int, total: int) -> SampleValues:
        """Return the values of one of the data's `total` rows, which are none if the read has left that row out."""
        places_by_total = vars(self).setdefault("_places", {})
        if total not in places_by_total:
            places_by_total[total] = places_of_rows(self.rows, len(self.values), total)
        places = places_by_total[total]
        if places.max() < 0:
            raise ValueError(_OTHER_DATA.format(self.site))
        place = places[row]
        is_real = (self.positions[place] >= 0) & (place >= 0)
        return SampleValues(self.values[place][is_real], self.positions[place][is_real], self.site)

    def __repr__(self) -> str:
        return f"values at {self.site}"


class ByValue(Called):
    values: Any

    _by_row = True

    def __post_init__(self) -> None:
        if isinstance(self.values, xr.DataArray):
            self._set(values=TokenValues.of(self.values))
        elif isinstance(self.values, Column) or not isinstance(self.values, TokenValues | SampleValues | Placeholder):
            raise TypeError(f"{self} needs a read's values: vs.Ref(name), vs.Baseline(name) or an earlier result.")


class top(ByValue):
    """Select the tokens with the largest values, among those that a read took.

    Args:
        values: `vs.Ref` or `vs.Baseline` of a read that gives one number for each token or key, or such a result.
            A read in the other tower gives each visual token the mean over its box.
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
