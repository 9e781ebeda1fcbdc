"""Turn what a run has read into the values that selectors go by."""

from __future__ import annotations

import numpy as np
import xarray as xr

from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.picking import Found
from vlmscope.engine.compile.value_runs import ValueRun
from vlmscope.tokens.by_value import TokenValues

_POSITIONS = ("position", "key_position")


def from_fields(fields: dict[str, xr.Variable]) -> xr.DataArray:
    return xr.DataArray(fields["value"]).assign_coords({name: fields[name] for name in _POSITIONS if name in fields})


def token_values(run: ValueRun, experiment: Experiment, places: list[int], read: xr.DataArray) -> Found:
    """Return the values at each of the run's points. `read` has the samples at `places`."""
    unwanted = [name for name in read.coords if name not in _POSITIONS]
    read = read.drop_vars(unwanted).assign_coords(sample=places)
    if read.sizes.get("site") == 1 and "site" not in run.pending.sweeps:
        read = read.squeeze("site")
    found = {}
    points = np.ndindex(*(len(sweep.values) for sweep in run.sweeps))
    for point, (action, *others) in zip(points, experiment.reads[0].by_point, strict=True):
        at_point = read.isel(dict(zip(run.pending.sweeps, point, strict=True)))
        at_point = at_point if others else at_point.assign_coords(site=action.site.name)
        pending = run.pending._from_fields(**run.pending._field_values() | {"point": point})
        found[pending] = TokenValues.of(at_point, run.is_ref)
    return found
