"""Where results go as they come: into memory, or into a store."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Protocol

import numpy as np
import xarray as xr

from vlmscope.engine.compile.experiment import Experiment, require_room, spare_memory
from vlmscope.engine.output.arrays import Fields, Recompute, clashing_axes, padded_to
from vlmscope.engine.output.results import labelled


class Sink(Protocol):
    def shares(self) -> Generator[list[int]]:
        """Yield parts of the samples, each of which this process may work on until it asks for the next."""

    def unfinished(self, rows: list[int]) -> list[int]: ...

    def put(self, rows: list[int], fields: Fields) -> None: ...

    def finish(self) -> dict[str, xr.DataArray]: ...


def sink_for(experiment: Experiment, store: str | Path | None, folder: Path | None, recompute: Recompute) -> Sink:
    """Return where the results go: to memory, to `store`, or to a store in `folder` named for the experiment."""
    if store is None and folder is None:
        return Memory(experiment)
    from vlmscope.engine.output.store import Store  # Zarr takes a while to import.

    return Store(experiment, store, folder, recompute)


class Memory:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.samples = len(experiment)
        self._batches: list[tuple[list[int], Fields]] = []
        self._room = spare_memory()

    def shares(self) -> Generator[list[int]]:
        yield list(range(self.samples))

    def unfinished(self, rows: list[int]) -> list[int]:
        finished = {row for batch_rows, _ in self._batches for row in batch_rows}
        return [row for row in rows if row not in finished]

    def put(self, rows: list[int], fields: Fields) -> None:
        first_fields = self._batches[0][1] if self._batches else {}
        for name, first in first_fields.items():
            if first["value"].dims != fields[name]["value"].dims:
                raise ValueError(clashing_axes(name, first["value"].dims, fields[name]["value"].dims))
        # What a user's op returns is known only now.
        size = sum(part.nbytes for arrays in fields.values() for part in arrays.values())
        require_room(size * self.samples / len(rows), self._room)
        self._batches.append((rows, fields))

    def finish(self) -> dict[str, xr.DataArray]:
        if len(self._batches) == 1 and self._batches[0][0] == list(range(self.samples)):
            return labelled(self.experiment, self._batches[0][1])
        whole: Fields = {name: {} for name in self._batches[0][1]}
        for name, first in self._batches[0][1].items():
            for field in first:
                parts = [fields[name][field] for _, fields in self._batches if field in fields[name]]
                if len(parts) == len(self._batches):
                    shape = np.max([part.shape for part in parts], axis=0)[1:]
                    whole[name][field] = xr.Variable(
                        first[field].dims, np.empty((self.samples, *shape), first[field].dtype)
                    )
        # Pages are taken up only as they are written, so letting go of each batch keeps the peak low.
        while self._batches:
            rows, fields = self._batches.pop()
            for name, arrays in whole.items():
                for field, array in arrays.items():
                    array.data[rows] = padded_to(fields[name][field].data, array.shape)
        return labelled(self.experiment, whole)
