"""Results in a Zarr folder, which a later run resumes and several processes can fill together.

Every write replaces a whole file at once, under one lock, and a sample is marked in `finished` only after its values.
So whenever a process dies, all that is marked is whole.
"""

from __future__ import annotations

import json
import os
import shutil
import uuid
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from filelock import FileLock
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import LocalStore

from vlmscope.anatomy.observing.precision import rounding_of
from vlmscope.data import Samples
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.output import migration
from vlmscope.engine.output.arrays import FIELDS, Fields, Recompute, clashing_axes, padded_to
from vlmscope.engine.output.identity import identity, stored_behaviour
from vlmscope.engine.output.integrity import Audit, files_checksum, record_checksums
from vlmscope.engine.output.results import labelled, provenance
from vlmscope.engine.output.store_layout import Names, chunk_shape, write_coordinates
from vlmscope.engine.sameness.digests import Digester, digest

FORMAT_VERSION = 3
_CHECKED_SAMPLES = 8
_TIMES_NOISE = 4


class Store:
    """At `path`, or else in `folder` under a name that follows from the experiment."""

    def __init__(
        self, experiment: Experiment, path: str | Path | None, folder: Path | None, recompute: Recompute
    ) -> None:
        if experiment.generation and not experiment.generation.is_repeatable:
            raise ValueError("Sampling into a store needs seed=, so that another process can go on with it.")
        self.experiment = experiment
        self.samples = len(experiment.feed)
        self._recompute = recompute
        digester = Digester()
        self.identity = identity(experiment, digester)
        self._met_user_code = digester.met_user_code
        self._behaviour = stored_behaviour(experiment, digester.met_user_code)
        candidates = self._candidates(Path(folder or "").expanduser()) if path is None else [Path(path)]
        for candidate in candidates:
            self.path = candidate.expanduser().resolve()
            fault = self._open()
            if fault is None:
                return
        raise ValueError(
            f"{self.path} was made with {fault}, and is left as it is. "
            "Choose another path, or delete it to start again."
        )

    def shares(self) -> Generator[list[int]]:
        """Yield this process's share of the samples, and then each other's, once its owner is done with it or dead."""
        rank = int(os.environ.get("RANK", 0))
        processes = int(os.environ.get("WORLD_SIZE", 1))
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
            reads = {name: list(arrays["value"].dims) for name, arrays in fields.items()}
            if "reads" not in root.attrs:
                root.attrs["reads"] = reads
            names = Names(root.attrs["reads"], self.experiment)
            for read, by_field in fields.items():
                if reads[read] != root.attrs["reads"][read]:
                    raise ValueError(clashing_axes(read, root.attrs["reads"][read], reads[read]))
                for field, values in by_field.items():
                    array = self._array(root, names, read, field, values)
                    shape = tuple(map(max, array.shape, values.shape))
                    if shape != array.shape:
                        array.resize(shape)
                    array.oindex[np.array(rows)] = padded_to(values.data, shape)
            record_checksums(root, rows, fields)
            root["finished"].oindex[np.array(rows)] = True

    def finish(self) -> dict[str, xr.DataArray]:
        root = self._root("r")
        names = Names(root.attrs["reads"], self.experiment)
        stored = xr.open_zarr(_guarded(self.path), chunks=None, consolidated=False, decode_cf=False)
        fields: Fields = {}
        for read, dims in names.dims.items():
            values = stored.variables[names.reads[read]].copy(deep=False)
            values.dims = tuple(dims)
            values.attrs = {}
            values.encoding = {}
            fields[read] = {"value": values}
            for field in FIELDS[1:]:
                array = root.get(names.of(read, field))
                if array is not None:
                    fields[read][field] = xr.Variable(array.attrs["dims"], array[...])
        arrays = labelled(self.experiment, fields)
        if not root.attrs["complete"]:
            with self._writing() as root:
                if not root.attrs["complete"]:
                    coordinates = write_coordinates(root, names, arrays)
                    files = [coordinates, files_checksum(self.path, coordinates)]
                    root.update_attributes({"complete": True, "coordinate_files": files})
                    with warnings.catch_warnings(action="ignore"):  # This is not in Zarr's specification yet.
                        zarr.consolidate_metadata(root.store)
        return arrays

    @cached_property
    def _identity_in_version_1(self) -> dict[str, str]:
        return migration.identity_in_version_1(self.experiment)

    def _candidates(self, folder: Path) -> Iterator[Path]:
        """Yield the folder's stores that have this experiment's digests, and then new names."""
        present = {path: _attributes(path) for path in sorted(folder.glob("*.zarr"))}
        for path, attributes in present.items():
            if attributes and not self._differing(attributes):
                yield path
        name = digest(self.identity)[:16]
        paths = (folder / f"{name}{f'-{number}' if number > 1 else ''}.zarr" for number in count(1))
        yield from (path for path in paths if path not in present)

    def _differing(self, attributes: dict[str, Any]) -> list[str]:
        stamp = attributes["vlmscope"]
        if stamp["version"] >= FORMAT_VERSION:
            return [part for part in self.identity if stamp.get(part, "") != self.identity[part]]
        expected = self._identity_in_version_1 if stamp["version"] == 1 else self.identity
        return migration.differing(self.experiment, expected, attributes, self._met_user_code)

    @property
    def _stamp(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "behaviour": self._behaviour} | self.identity

    def _open(self) -> str | None:
        """Make the store, or make sure of the one that is there. Returns what differs, if it is another's."""
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            self._create()
        attributes = _attributes(self.path)
        if attributes is None:
            raise ValueError(f"{self.path} exists and is not a vlmscope store. Choose another path.")
        stamp = attributes["vlmscope"]
        if stamp["version"] > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {stamp['version']}, and this vlmscope reads up to version "
                f"{FORMAT_VERSION}. Upgrade vlmscope."
            )
        is_older = stamp["version"] < FORMAT_VERSION
        faults = {
            "model": f"another model, dtype, hook or processor setting ({attributes['model']}, {attributes['dtype']})",
            "graph": "another graph, or other settings of generation",
            "data": "other data",
            "precision": f"other settings of autocast or TF32 ({stamp.get('precision') or 'neither'})",
            "spellings": "other spellings of its answers",
            "patches": "another patch of the model's code, or other values in one",
            **migration.FAULTS,
        }
        differing = self._differing(attributes)
        if differing:
            return " and with ".join(faults[part] for part in differing)

        audit = Audit(self.path, self.experiment)
        is_same_code = self._behaviour is not None and stamp.get("behaviour") == self._behaviour
        in_doubt = not is_same_code or attributes["versions"] != provenance(self.experiment)["versions"]
        if in_doubt and audit.whole.any() and not self._reproduces(np.flatnonzero(audit.whole).tolist()):
            return "code that gives other results now (an op, a hook, a patch, something that they read, or a library)"
        if not audit.is_sound or (is_older and os.access(self.path, os.W_OK)):
            with self._writing() as root:
                Audit(self.path, self.experiment).repair(root)
                root.attrs["vlmscope"] = self._stamp
        return None

    def _reproduces(self, finished: list[int]) -> bool:
        """Say whether some samples that are computed again have the stored values, up to the model's rounding."""
        left = _varied(finished, self.experiment.feed.samples)
        while left:
            rows, fields = self._recompute(left, False)
            if not self._holds(rows, fields):
                return False
            left = [row for row in left if row not in rows]
        return True

    def _holds(self, rows: list[int], fields: Fields) -> bool:
        root = self._root("r")
        names = Names(root.attrs["reads"], self.experiment)
        noise = self._rounding_noise(rows, fields)
        for read, arrays in fields.items():
            fresh = arrays["value"].data
            stored = root[names.reads[read]].oindex[np.array(rows)]
            if fresh.ndim != stored.ndim or np.greater(fresh.shape, stored.shape).any():
                return False
            if fresh.dtype.kind != "f":
                is_same = fresh.tolist() == stored.tolist()
            else:
                scale = np.abs(stored).max(initial=0, where=np.isfinite(stored))
                tolerance = np.clip(_TIMES_NOISE * noise.get(read, np.inf), 1e-4 * scale, 5e-2 * scale)
                is_same = np.allclose(padded_to(fresh, stored.shape), stored, 0, tolerance, equal_nan=True)
            if not is_same:
                return False
        return True

    def _rounding_noise(self, rows: list[int], fields: Fields) -> dict[str, float]:
        """Return how far each read is from its value in float32, as far as that can be measured."""
        anatomy = self.experiment.anatomy
        if rounding_of(anatomy.model) <= np.finfo(np.float32).eps:
            return dict.fromkeys(fields, 0.0)
        noise = {}
        # Not every kernel computes in float32, and a text that comes out otherwise there has other tokens to read.
        with suppress(Exception):
            exact_rows, exact = self._recompute(rows, True) if not anatomy.hosting else ([], {})
            comparable = exact if exact_rows == rows else {}
            for read in comparable:
                rounded = fields[read]["value"].data
                widened = exact[read]["value"].data
                if rounded.dtype.kind == "f" and rounded.shape == widened.shape:
                    noise[read] = float(np.nanmax(np.abs(rounded - widened)))
        return noise

    def _create(self) -> None:
        """Create the store beside its place and then move it there, so that of several processes one succeeds."""
        draft = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}")
        try:
            attributes = {"vlmscope": self._stamp, "complete": False}
            root = zarr.create_group(draft, attributes=provenance(self.experiment) | attributes)
            shape = (self.samples,)
            root.create_array("finished", shape=shape, chunks=shape, dtype=bool, dimension_names=["sample"])
            root.create_group("parts")
            draft.rename(self.path)
        except OSError:
            if not (self.path / "zarr.json").exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _array(self, root: zarr.Group, names: Names, read: str, field: str, values: xr.Variable) -> Any:
        name = names.of(read, field)
        if name in root:
            return root[name]
        expected = next((compiled.sizes for compiled in self.experiment.reads if compiled.name == read), None) or {}
        sizes = {str(dim): max(size, expected.get(str(dim), 1)) for dim, size in values.sizes.items()}
        kind, fill = {"f": (values.dtype, np.nan), "O": (str, "")}.get(values.dtype.kind, (values.dtype, -1))
        return root.create_array(
            name,
            shape=(self.samples, *values.shape[1:]),
            chunks=chunk_shape(sizes | {"sample": self.samples}, values.dtype.itemsize),
            dtype=kind,
            fill_value=fill,
            compressors=[BloscCodec(cname="lz4"), Crc32cCodec()],  # Activations hardly compress, so speed matters more.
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
    """Zarr reads a missing chunk as NaN, which must not happen to a lazy result whose files have gone since."""

    present: frozenset[str] = frozenset()

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        content = await super().get(key, *args, **kwargs)
        if content is None and key in self.present:
            raise FileNotFoundError(
                f"{self.root / key} is gone. Run the same call again, and use .load() to keep a result in memory."
            )
        return content


def _guarded(path: Path) -> _Guarded:
    store = _Guarded(path, read_only=True)
    store.present = frozenset(file.relative_to(path).as_posix() for file in path.rglob("*"))
    return store


def _attributes(path: Path) -> dict[str, Any] | None:
    """Return the provenance, with the format's version and the digests under "vlmscope", if this is a store."""
    with suppress(OSError, ValueError, KeyError):
        attributes = json.loads((path / "zarr.json").read_bytes())["attributes"]
        return attributes if "vlmscope" in attributes else None
    return None


def _varied(rows: list[int], data: Samples | None) -> list[int]:
    """Choose rows to compute again: the extremes, and some from all over, as a change may affect only some kinds."""
    spread = [rows[place] for place in np.linspace(0, len(rows) - 1, _CHECKED_SAMPLES).astype(int)]
    if data is None:
        return sorted(set(spread))
    sizes = [own[0] if own else (0, 1) for own in data.image_sizes()]
    traits = np.array([[len(str(data._texts(row))), np.prod(sizes[row]), np.divide(*sizes[row])] for row in rows])
    extremes = [rows[place] for place in (*traits.argmax(0), *traits.argmin(0))]
    return sorted(list(dict.fromkeys(extremes + spread))[:_CHECKED_SAMPLES])
