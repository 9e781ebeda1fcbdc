"""Find the samples of a store whose values are missing or damaged, and mark them to be computed again.

Each sample has a checksum for each array: the sum of its values' bit patterns. Padding adds nothing to it, so it holds
while an array grows, and it can be added up a chunk at a time.
"""

from __future__ import annotations

import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from jaxtyping import Shaped, UInt64

from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.output.arrays import FIELDS, Fields
from vlmscope.engine.output.store_layout import Names

_CHECKSUMS = "parts/checksums"
_READ_ERRORS = (ValueError, RuntimeError, KeyError, TypeError)
"""What Zarr and its codecs raise on a damaged file."""


def record_checksums(root: Any, rows: list[int], fields: Fields) -> None:
    reads = list(root.attrs["reads"])
    checksums = np.zeros((len(rows), len(reads), len(FIELDS)), np.uint64)
    for read, arrays in fields.items():
        for field, values in arrays.items():
            checksums[:, reads.index(read), FIELDS.index(field)] = _row_checksums(values.data)
    shape = (root["finished"].shape[0], *checksums.shape[1:])
    root.require_array(_CHECKSUMS, shape=shape, dtype=np.uint64).oindex[np.array(rows)] = checksums


def files_checksum(folder: Path, names: list[str]) -> int:
    """Return one checksum of all the files of some small arrays."""
    total = 0
    for file in sorted(file for name in names for file in (folder / name).rglob("*") if file.is_file()):
        total = zlib.crc32(file.relative_to(folder).as_posix().encode() + file.read_bytes(), total)
    return total


class Audit:
    """Making one reads the whole store, and changes nothing."""

    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path = path
        samples = len(experiment.feed)
        self.broken: list[Path] = []
        """The files and folders that cannot be used."""
        # Another process may be writing, and what it has marked by now stays as it is.
        marked = self._read("finished")
        self.marked = np.zeros(samples, bool) if marked is None else marked
        root: Any = zarr.open_group(path, mode="r", use_consolidated=False)
        names = Names(root.attrs.get("reads", {}), experiment)
        self.checksums = np.zeros((samples, len(names.dims), len(FIELDS)), np.uint64)
        self._lack_chunks = np.zeros(samples, bool)
        for number, read in enumerate(names.dims):
            for place, field in enumerate(FIELDS):
                if field == "value" or (path / names.of(read, field)).exists():
                    self._add_up(names.of(read, field), self.checksums[:, number, place])

        if root.attrs["vlmscope"]["version"] == 1:
            self.whole = self.marked & ~self._lack_chunks
        else:
            recorded = self._read(_CHECKSUMS) if (path / _CHECKSUMS).exists() else None
            is_intact = np.zeros(samples, bool) if recorded is None else (recorded == self.checksums).all((1, 2))
            self.whole = self.marked & is_intact
        coordinates, checksum = root.attrs.get("coordinate_files", ([], 0))
        if root.attrs["complete"] and files_checksum(path, coordinates) != checksum:
            self.broken += [path / name for name in coordinates]

    @property
    def is_sound(self) -> bool:
        return not self.broken and np.array_equal(self.whole, self.marked)

    def repair(self, root: Any) -> None:
        """Leave only the whole samples marked, with their checksums, and remove what cannot be used."""
        root.attrs["complete"] = False
        if self.path / "finished" in self.broken:
            root.create_array("finished", data=self.whole, dimension_names=["sample"], overwrite=True)
        root["finished"][:] = self.whole
        for path in set(self.broken) - {self.path / "finished"}:
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        if self.checksums.size:
            root.require_array(_CHECKSUMS, shape=self.checksums.shape, dtype=np.uint64)[:] = self.checksums

    def _read(self, name: str) -> np.ndarray | None:
        try:
            return np.asarray(zarr.open_array(self.path / name, mode="r")[:])
        except (*_READ_ERRORS, FileNotFoundError):
            self.broken.append(self.path / name)
            return None

    def _add_up(self, name: str, totals: UInt64[np.ndarray, " sample"]) -> None:
        try:
            array = zarr.open_array(self.path / name, mode="r")
        except (*_READ_ERRORS, FileNotFoundError):
            self.broken += [self.path / name] * (self.path / name).exists()
            self._lack_chunks[:] = True
            return
        for place in np.ndindex(*array.cdata_shape):
            file = self.path / name / array.metadata.encode_chunk_key(place)
            rows = slice(place[0] * array.chunks[0], (place[0] + 1) * array.chunks[0])
            if not file.exists():
                self._lack_chunks[rows] = True
                continue
            try:
                totals[rows] += _row_checksums(np.asarray(array.blocks[place]))
            except _READ_ERRORS:
                self._lack_chunks[rows] = True
                self.broken.append(file)


def _row_checksums(values: Shaped[np.ndarray, "sample ..."]) -> UInt64[np.ndarray, " sample"]:
    rows = values.reshape(len(values), -1)
    if values.dtype.kind == "f":
        counted = ~np.isnan(rows)
        bits = np.ascontiguousarray(rows).view(f"u{values.itemsize}")
        # The count tells a zero from padding.
        return (bits * counted).sum(1, np.uint64) + counted.sum(1, np.uint64)
    if values.dtype.kind in "iu":
        return (rows + 1).astype(np.uint64).sum(1)
    return np.array([sum(zlib.crc32(text.encode()) for text in row) for row in rows.tolist()], np.uint64)
