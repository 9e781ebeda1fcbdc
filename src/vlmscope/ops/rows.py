"""Arguments that differ from row to row, or from site to site."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr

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
        """Each row's tuple of the parts, of which some are the same for all rows."""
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
        """It is worked out once for all sites and sweep points, and an error names the row."""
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
    """A labelled array whose `sample` dimension goes by row, and whose `site` dimension by the site's name."""

    array: xr.DataArray
    sites: tuple[str, ...]

    atomic: ClassVar[bool] = True

    def at(self, site: str, rows: Sequence[int], total: int) -> Any:
        """For some `rows` of data that has `total` of them."""
        array = self.array
        if self.sites:
            if site not in self.sites:
                raise ValueError(f"its array has nothing for this site, only for {self.sites[0]} to {self.sites[-1]}.")
            array = array.isel(site=self.sites.index(site))
        if "sample" not in array.dims:
            return array if array.ndim else array.item()
        if array.sizes["sample"] != total:
            raise ValueError(f"its array lines up by row, and has {array.sizes['sample']} samples for {total} rows.")
        array = array.transpose("sample", ...)
        if array.dims[1:] in ((), ("feature",)):
            cells = array.values.tolist() if array.ndim == 1 else list(array.values)
        else:
            cells = [cell.dropna("token", how="all") if "token" in cell.dims else cell for cell in array]
        return ByRow.of("its array", [cells[row] for row in rows], rows)

    def __repr__(self) -> str:
        return f"array[{', '.join(f'{dim}: {size}' for dim, size in self.array.sizes.items())}]"


def aligned(value: Any) -> Any:
    """An `Aligned` for a labelled array of several samples or sites. One sample or site serves all."""
    if not isinstance(value, xr.DataArray) or not {"sample", "site"} & set(value.dims):
        return value
    value = value.squeeze([dim for dim in ("sample", "site") if value.sizes.get(dim) == 1])
    if not {"sample", "site"} & set(value.dims):
        return value
    if "site" in value.dims and "site" not in value.coords:
        raise ValueError("The array has a 'site' dimension with no coordinate, which would name each entry's site.")
    sites = tuple(map(str, value["site"].values)) if "site" in value.dims else ()
    return Aligned(xr.DataArray(value.values.copy(), dims=value.dims), sites)


def for_each_row(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Make the check of one argument apply to each row's value, and wait with it for any other placeholder."""

    @wraps(convert)
    def checked(value: Any, *args: Any) -> Any:
        if isinstance(value := aligned(value), ByRow):
            return value.map(convert, *args)
        return value if isinstance(value, Placeholder) else convert(value, *args)

    return checked


def refuse_by_row(value: Any, name: str) -> None:
    if isinstance(value, ByRow):
        raise ValueError(f"{name} must be the same for all rows, so it cannot come from {value.source}.")


def _identity(cell: Any) -> Any:
    if isinstance(cell, torch.Tensor):
        cell = cell.detach().cpu().double().numpy()
    if isinstance(cell, np.ndarray):
        return cell.shape, cell.dtype, cell.tobytes()
    if isinstance(cell, list | tuple):
        return type(cell), *map(_identity, cell)
    return (type(cell), cell) if isinstance(cell, str | int | float) else id(cell)
