"""Arguments that differ from row to row, or from site to site."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr
from jaxtyping import Int

from vlmscope.values import Placeholder


class ByRow(Placeholder):
    """What a `Column`, or an array with a `sample` dimension, becomes once its graph meets the data."""

    source: str
    """Where the values come from, for error messages."""
    values: tuple[Any, ...]
    """The distinct ones."""
    index: np.ndarray
    """Which of them each row has."""
    rows: Sequence[int]
    """The number that each row has in the user's data."""
    column: str | None = None

    atomic: ClassVar[bool] = True

    @classmethod
    def of(cls, source: str, cells: Sequence[Any], rows: Sequence[int], column: str | None = None) -> ByRow:
        numbers: dict[Any, int] = {}
        index = np.array([numbers.setdefault(_identity(cell), len(numbers)) for cell in cells])
        return cls(source, tuple(cells[row] for row in np.unique(index, return_index=True)[1]), index, rows, column)

    @classmethod
    def together(cls, parts: Sequence[Any]) -> ByRow:
        """Make each row's tuple of the parts, of which some are the same for all rows."""
        varying = [part for part in parts if isinstance(part, ByRow)]
        _, firsts, index = np.unique([part.index for part in varying], return_index=True, return_inverse=True, axis=1)
        values = tuple(tuple(part.at(row) if isinstance(part, ByRow) else part for part in parts) for row in firsts)
        return cls(" and ".join(part.source for part in varying), values, index.ravel(), varying[0].rows)

    @property
    def ndim(self) -> int:
        return max(getattr(getattr(value, "vector", value), "ndim", 0) for value in self.values)

    def at(self, row: int) -> Any:
        return self.values[self.index[row]]

    def map(self, convert: Callable[..., Any], *args: Hashable) -> ByRow:
        """Convert each distinct value, once for all sites and sweep points. An error names the row."""
        known = vars(self).setdefault("_mapped", {})
        if (convert, args) not in known:
            values = []
            for number, value in enumerate(self.values):
                try:
                    values.append(convert(value, *args))
                except (ValueError, TypeError) as error:
                    raise ValueError(f"{self.where(number)}: {error}") from None
            known[convert, args] = ByRow(self.source, tuple(values), self.index, self.rows, self.column)
        return known[convert, args]

    def where(self, number: int) -> str:
        return f"in row {self.rows[int(np.argmax(self.index == number))]} of {self.source}"

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return self.source


class Aligned(Placeholder):
    """A labelled array whose samples, sites, heads or neurons are matched with those that its op is applied to."""

    array: xr.DataArray
    sites: tuple[str, ...]
    rows: tuple[int, ...]
    """Its `sample` coordinate, if it has one."""
    units: xr.DataArray | None
    """The number of each head or neuron, if its coordinates say."""

    atomic: ClassVar[bool] = True

    def at(self, site: str, chosen: tuple[int, ...], count: int, rows: Sequence[int], total: int) -> Any:
        """Return the values for the `chosen` of a site's `count` heads or neurons, in some `rows` of `total`."""
        array = self.array
        units = self.units
        if self.sites:
            if site not in self.sites:
                raise ValueError(f"its array has nothing for this site, only for {self.sites[0]} to {self.sites[-1]}.")
            place = {"site": self.sites.index(site)}
            array = array.isel(place)
            units = None if units is None else units.isel(place, missing_dims="ignore")
        if units is not None and chosen:
            numbers = units.values.tolist()
            absent = [unit for unit in chosen if unit not in numbers]
            if absent:
                raise ValueError(
                    f"its array has nothing for head or neuron {absent[0]}. To go by position, pass .values."
                )
            # All of them stay in the model's order, from which any argument is narrowed.
            # An argument that has all the units is taken to have them in the model's order.
            wanted = sorted(chosen) if len(chosen) == count else chosen
            array = array.isel({units.dims[0]: [numbers.index(unit) for unit in wanted]})
        if "sample" not in array.dims:
            return array if array.ndim else array.item()
        places = places_of_rows(self.rows, array.sizes["sample"], total)
        absent = [row for row in rows if places[row] < 0]
        if absent:
            raise ValueError(
                f"its array has {array.sizes['sample']} samples for {total} rows, and nothing for row {absent[0]}."
            )
        array = array.transpose("sample", ...)
        if array.dims[1:] in ((), ("feature",)):
            cells = array.values.tolist() if array.ndim == 1 else list(array.values)
        else:
            cells = [cell.dropna("token", how="all") if "token" in cell.dims else cell for cell in array]
        return ByRow.of("its array", [cells[places[row]] for row in rows], rows)

    def __repr__(self) -> str:
        return f"array[{', '.join(f'{dim}: {size}' for dim, size in self.array.sizes.items())}]"


def aligned(value: object) -> Any:
    """Wrap a labelled array that must be matched to samples, sites or units. A lone sample or site serves all."""
    if not isinstance(value, xr.DataArray):
        return value
    alone = [dim for dim in ("sample", "site") if value.sizes.get(dim) == 1]
    value = value.squeeze([dim for dim in alone if dim == "site" or "left_out" not in value.attrs])
    names = [
        name for name in ("head_number", "neuron_number", "expert_number", "head", "feature") if name in value.coords
    ]
    units = next((value[name] for name in names if value[name].ndim and value[name].dtype.kind == "i"), None)
    if units is None and not {"sample", "site"} & set(value.dims):
        return value
    if "site" in value.dims and "site" not in value.coords:
        raise ValueError("The array has a 'site' dimension with no coordinate, which would name each entry's site.")
    sites = tuple(map(str, value["site"].values)) if "site" in value.dims else ()
    bare = [None if part is None else xr.DataArray(part.values.copy(), dims=part.dims) for part in (value, units)]
    assert bare[0] is not None
    return Aligned(bare[0], sites, row_labels(value), bare[1])


def row_labels(array: xr.DataArray) -> tuple[int, ...]:
    if "sample" not in array.indexes or array["sample"].dtype.kind != "i":
        return ()
    if (np.diff(array["sample"]) <= 0).any():
        raise ValueError(
            "The array's samples are out of order, so it is unclear which row each is for. To go by their numbers, use "
            ".sortby('sample'); to go by position, as for donors, .drop_vars('sample')."
        )
    return tuple(array["sample"].values.tolist())


def places_of_rows(labels: tuple[int, ...], size: int, total: int) -> Int[np.ndarray, " row"]:
    """Return where an array has each row of the data, or -1. One with fewer rows goes by its labels."""
    places = np.arange(total) if size == total else np.full(total, -1)
    if size < total and max(labels, default=total) < total:
        places[list(labels)] = np.arange(size)
    return places


def for_each_row(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Make the check of one argument apply to each row's value, and wait with it for any other placeholder."""

    @wraps(convert)
    def checked(value: object, *args: Any) -> Any:
        value = aligned(value)
        if isinstance(value, ByRow):
            return value.map(convert, *args)
        return value if isinstance(value, Placeholder) else convert(value, *args)

    return checked


def refuse_by_row(value: object, name: str) -> None:
    if isinstance(value, ByRow):
        raise ValueError(f"{name} must be the same for all rows, so it cannot come from {value.source}.")


def _identity(cell: object) -> Any:
    if isinstance(cell, torch.Tensor):
        cell = cell.detach().cpu().double().numpy()
    if isinstance(cell, np.ndarray):
        return cell.shape, cell.dtype, cell.tobytes()
    if isinstance(cell, list | tuple):
        return type(cell), *map(_identity, cell)
    return (type(cell), cell) if isinstance(cell, str | int | float) else id(cell)
