"""How reads and their coordinates are named and chunked in a store's Zarr group."""

from __future__ import annotations

import math
import re

import numpy as np
import xarray as xr
import zarr

from vlmscope.engine.compile.experiment import Experiment

_CHUNK_BYTES = (2**18, 2**24)
"""Small values share a chunk with other samples' up to the first, and large ones are cut down to the second."""


class Names:
    """All reads lie in one Zarr group, so each dimension and coordinate needs a name that is its alone."""

    def __init__(self, reads: dict[str, list[str]], experiment: Experiment) -> None:
        self._taken = {"finished", "parts", "zarr.json"}
        self.common = {dim: self.claim(dim) for dim in ("sample", *(sweep.name for sweep in experiment.sweeps))}
        self.reads = {read: self.claim(read) for read in reads}
        every = [dim for dims in reads.values() for dim in dims]
        self.dims = {
            read: {
                dim: self.common.get(dim) or self.claim(dim if every.count(dim) == 1 else f"{read}_{dim}")
                for dim in dims
            }
            for read, dims in reads.items()
        }

    def claim(self, wish: str) -> str:
        name = re.sub(r"^[_.]{2}|^\.$|^$|[\s/\\:*?\"<>|]", "-", wish)
        while name.casefold() in self._taken:
            name += "_"
        self._taken.add(name.casefold())
        return name

    def of(self, read: str, field: str) -> str:
        return self.reads[read] if field == "value" else f"parts/{self.reads[read]}.{field}"


def chunk_shape(sizes: dict[str, int], itemsize: int) -> tuple[int, ...]:
    """Choose a chunk's shape. It has one site, since that is how probes read."""
    chunk = sizes | {dim: 1 for dim in ("sample", "site") if dim in sizes}
    for dim in sizes:
        chunk[dim] = max(min(chunk[dim], chunk[dim] * _CHUNK_BYTES[1] // (itemsize * math.prod(chunk.values()))), 1)
    chunk["sample"] = max(min(sizes["sample"], _CHUNK_BYTES[0] // (itemsize * math.prod(chunk.values()))), 1)
    return tuple(chunk.values())


def write_coordinates(root: zarr.Group, names: Names, arrays: dict[str, xr.DataArray]) -> list[str]:
    """Write the coordinates for plain xarray, and return their names. All reads share those of samples and sweeps."""
    written: dict[tuple[str, str], str] = {}
    for read, array in arrays.items():
        dims = names.dims[read]
        listed = []
        for plain, coordinate in array.coords.items():
            shared = (coordinate.dims == ("sample",) and plain not in ("index", "word")) or plain in names.common
            key = ("" if shared else read, str(plain))
            if key not in written:
                wish = str(plain) if shared or len(arrays) == 1 else f"{read}_{plain}"
                written[key] = dims.get(str(plain)) or names.claim(wish)
                _write(root, written[key], coordinate.values, [dims[str(dim)] for dim in coordinate.dims])
            if plain not in dims:
                listed.append(written[key])
        root[names.reads[read]].attrs.update(array.attrs | {"coordinates": " ".join([*listed, "finished"])})
    return list(written.values())


def _write(root: zarr.Group, name: str, values: np.ndarray, dims: list[str]) -> None:
    is_number = values.dtype.kind in "biuf"
    kind = values.dtype if is_number else str
    array = root.create_array(name, shape=values.shape, dtype=kind, dimension_names=dims, overwrite=True)
    array[...] = values if is_number else np.vectorize(lambda cell: "" if cell is None else str(cell), [object])(values)
