"""Results in a Zarr folder, which a later run resumes and several processes can fill together.

Every write replaces a whole file at once, under one lock, and a sample is marked in `finished` only after its values.
So whenever a process dies, all that is marked is whole.
"""

from __future__ import annotations

import math
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from filelock import FileLock
from zarr.codecs import BloscCodec
from zarr.storage import LocalStore

from vlmscope.engine.digests import digest
from vlmscope.engine.experiment import Experiment, Fields
from vlmscope.engine.identity import identity
from vlmscope.engine.results import clashing_axes, padded_to

FORMAT_VERSION = 1
_CHUNK_BYTES = (2**18, 2**24)
"""Small values share a chunk with other samples' up to the first, and large ones are cut down to the second."""


class Store:
    def __init__(self, experiment: Experiment, path: str | Path | None, folder: Path | None) -> None:
        if experiment.generation and not experiment.generation.is_repeatable:
            raise ValueError("Sampling into a store needs seed=, so that another process can go on with it.")
        self.experiment, self.samples, self.identity = experiment, len(experiment.feed), identity(experiment)
        named = Path(folder or "") / f"{digest(self.identity)[:16]}.zarr"
        self.path = (named if path is None else Path(path)).expanduser().resolve()
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            self._create()
        self._refuse_another()

    def shares(self) -> Generator[list[int]]:
        """This process's share first. Then each other's, once its owner is done with it or dead."""
        rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        rows = self.experiment.by_picture(list(range(self.samples)))
        parts = np.array_split(rows, processes if self.experiment.splits else 1)
        for number in np.roll(range(len(parts)), -rank):
            if self.unfinished(parts[number].tolist()):
                with self._lock(f"share-{number}"):
                    yield self.unfinished(parts[number].tolist())

    def unfinished(self, rows: list[int]) -> list[int]:
        finished = np.asarray(self._root("r")["finished"][:])
        return [row for row in rows if not finished[row]]

    def put(self, rows: list[int], fields: Fields) -> None:
        with self._writing() as root:
            reads = {name: list(own["value"].dims) for name, own in fields.items()}
            if "reads" not in root.attrs:
                root.attrs["reads"] = reads
            names = _Names(root.attrs["reads"], self.experiment)
            for read, own in fields.items():
                if reads[read] != root.attrs["reads"][read]:
                    raise ValueError(clashing_axes(read, root.attrs["reads"][read], reads[read]))
                for field, values in own.items():
                    array = self._array(root, names, read, field, values)
                    if (shape := tuple(map(max, array.shape, values.shape))) != array.shape:
                        array.resize(shape)
                    array.oindex[np.array(rows)] = padded_to(values.data, shape)
            root["finished"].oindex[np.array(rows)] = True

    def finish(self) -> dict[str, xr.DataArray]:
        root = self._root("r")
        names = _Names(root.attrs["reads"], self.experiment)
        stored = xr.open_zarr(_Guarded(self.path, read_only=True), chunks=None, consolidated=False, decode_cf=False)
        fields: Fields = {}
        for read, dims in names.dims.items():
            values = stored.variables[names.reads[read]].copy(deep=False)
            values.dims, values.attrs, values.encoding = tuple(dims), {}, {}
            fields[read] = {"value": values}
            for field in ("index", "position"):
                if (array := root.get(names.of(read, field))) is not None:
                    fields[read][field] = xr.Variable(array.attrs["dims"], array[...])
        arrays = self.experiment.arrays(fields)
        if not root.attrs["complete"]:
            with self._writing() as root:
                if not root.attrs["complete"]:
                    _label(root, names, arrays)
        return arrays

    def _create(self) -> None:
        """Beside its place and then moved there, so that of several processes one succeeds."""
        draft = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}")
        try:
            attributes = {"vlmscope": {"version": FORMAT_VERSION} | self.identity, "complete": False}
            root = zarr.create_group(draft, attributes=self.experiment.attributes() | attributes)
            shape = (self.samples,)
            root.create_array("finished", shape=shape, chunks=shape, dtype=bool, dimension_names=["sample"])
            root.create_group("parts")
            draft.rename(self.path)
        except OSError:
            if not (self.path / "zarr.json").exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _refuse_another(self) -> None:
        attributes = self._root("r").attrs if (self.path / "zarr.json").is_file() else {}
        if (made := attributes.get("vlmscope")) is None:
            raise ValueError(f"{self.path} exists and is not a vlmscope store. Choose another path.")
        if made["version"] != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {made['version']}, and this vlmscope reads version {FORMAT_VERSION}. "
                "Upgrade vlmscope."
            )
        faults = {
            "model": f"another model, dtype or processor setting ({attributes['model']}, {attributes['dtype']})",
            "graph": "another graph, or other settings of generation",
            "data": f"other data ({self._root('r')['finished'].shape[0]} samples)",
        }
        if found := [fault for part, fault in faults.items() if made[part] != self.identity[part]]:
            raise ValueError(
                f"{self.path} was made with {' and with '.join(found)}, and is left as it is. "
                "Choose another path, or delete it to start again."
            )

    def _array(self, root: Any, names: _Names, read: str, field: str, values: xr.Variable) -> Any:
        name = names.of(read, field)
        if name in root:
            return root[name]
        expected = self.experiment.sizes.get(read) or {}
        sizes = {str(dim): max(size, expected.get(str(dim), 1)) for dim, size in values.sizes.items()}
        kind, fill = {"f": (values.dtype, np.nan), "O": (str, "")}.get(values.dtype.kind, (values.dtype, -1))
        return root.create_array(
            name,
            shape=(self.samples, *values.shape[1:]),
            chunks=_chunks(sizes | {"sample": self.samples}, values.dtype.itemsize),
            dtype=kind,
            fill_value=fill,
            compressors=BloscCodec(cname="lz4"),  # Activations hardly compress, so speed matters more.
            dimension_names=[
                names.dims[read][dim] if field == "value" else f"{name}.{dim}".removeprefix("parts/") for dim in sizes
            ],
            attributes={} if field == "value" else {"dims": list(sizes)},
        )

    def _root(self, mode: Any) -> Any:
        return zarr.open_group(self.path, mode=mode, use_consolidated=False)

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.path / "finished" / f"{name}.lock")  # Zarr does not look inside an array's folder.

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        try:
            with self._lock("write"):
                yield self._root("r+")
        except OSError as error:
            done = self.samples - len(self.unfinished(list(range(self.samples))))
            raise OSError(
                error.errno,
                f"Cannot write to {self.path}: {error.strerror or error}. It keeps the {done} of {self.samples} "
                "samples that are finished. Make room or move it, and run again to resume",
            ) from error


class _Guarded(LocalStore):
    """Zarr reads a missing chunk as NaN, which must not happen to a lazy result whose folder is gone."""

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        found = await super().get(key, *args, **kwargs)
        if found is None and not (self.root / "zarr.json").exists():
            raise FileNotFoundError(f"The store {self.root} is gone. Call .load() on a result to keep it in memory.")
        return found


class _Names:
    """All reads lie in one Zarr group, so each dimension and coordinate needs a name that is its alone."""

    def __init__(self, reads: dict[str, list[str]], experiment: Experiment) -> None:
        self._taken = {"finished", "parts", "zarr.json"}
        self.common = {dim: self.claim(dim) for dim in ("sample", *(sweep.name for sweep in experiment.graph.sweeps))}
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


def _chunks(sizes: dict[str, int], itemsize: int) -> tuple[int, ...]:
    """One site to a chunk, since that is how probes read."""
    chunk = sizes | {dim: 1 for dim in ("sample", "site") if dim in sizes}
    for dim in sizes:
        chunk[dim] = max(min(chunk[dim], chunk[dim] * _CHUNK_BYTES[1] // (itemsize * math.prod(chunk.values()))), 1)
    chunk["sample"] = max(min(sizes["sample"], _CHUNK_BYTES[0] // (itemsize * math.prod(chunk.values()))), 1)
    return tuple(chunk.values())


def _label(root: Any, names: _Names, arrays: dict[str, xr.DataArray]) -> None:
    """Write the coordinates, for plain xarray. Those along `sample` and the sweeps are the same in every read."""
    written: dict[tuple[str, str], str] = {}
    for read, array in arrays.items():
        dims, own = names.dims[read], []
        for plain, coordinate in array.coords.items():
            shared = (coordinate.dims == ("sample",) and plain not in ("index", "word")) or plain in names.common
            key = ("" if shared else read, str(plain))
            if key not in written:
                wish = str(plain) if shared or len(arrays) == 1 else f"{read}_{plain}"
                written[key] = dims.get(str(plain)) or names.claim(wish)
                _write(root, written[key], coordinate.values, [dims[str(dim)] for dim in coordinate.dims])
            own += [written[key]] * (plain not in dims)
        root[names.reads[read]].attrs.update(array.attrs | {"coordinates": " ".join([*own, "finished"])})
    root.attrs["complete"] = True
    with warnings.catch_warnings(action="ignore"):  # Zarr warns that this is not in its specification yet.
        zarr.consolidate_metadata(root.store)


def _write(root: Any, name: str, values: np.ndarray, dims: list[str]) -> None:
    is_number = values.dtype.kind in "biuf"
    kind = values.dtype if is_number else str
    array = root.create_array(name, shape=values.shape, dtype=kind, dimension_names=dims, overwrite=True)
    array[...] = values if is_number else np.vectorize(lambda cell: "" if cell is None else str(cell), [object])(values)
