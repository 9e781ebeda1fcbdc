"""Activations and a target as the rows that a probe sees: one for each sample, or one for each labelled token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy.stats import rankdata

from vlmscope.fit.columns import as_array, column_of, groups_for, split_for
from vlmscope.fit.splits import Column, plan_split, task_of
from vlmscope.fit.stats import Bootstrap

Features = Float[np.ndarray, "row d"]
TOKEN_DRAWS = 250
"""Of a bootstrap over tokens, where each draw has a weight for tens of thousands of them."""


class Rows:
    def __init__(
        self, acts: Any, target: Any, split: Any, groups: Any, task: str | None, seed: int, validate: bool = False
    ) -> None:
        name = target if isinstance(target, str) else str(getattr(target, "name", None) or "")
        target = target if isinstance(target, str | xr.DataArray) else as_array(target)
        self.dense = np.ndim(target) == 2
        self.seed = seed
        self.acts = acts = _by_site(acts, self.dense)
        self.sites: list[str] = acts["site"].values.tolist()
        split = split_for(acts, split)
        if self.dense:
            implied = {"mean": "regression", "any": "classification", "majority": "classification"}
            task = task or implied.get(getattr(target, "attrs", {}).get("reduce", ""))
            labels = aligned(target, acts)
            groups = groups_for(acts, groups, None)
            self.labelled = ~np.isnan(labels)
            owner = np.nonzero(self.labelled)[0]
            target = labels[self.labelled]
            target = target if task == "regression" or np.any(target % 1) else target.astype(int)
            self.kind = task_of(target, name, task)
            self.sides = plan_split(by_amount(labels), split, groups, seed, "regression", validate)
            plan_split(target, self.sides[owner], task=self.kind)
        else:
            target = column_of(acts, target)
            owner = np.arange(len(target))
            self.kind = task_of(target, name, task)
            groups = groups_for(acts, groups, None if self.kind == "regression" else target)
            self.sides = plan_split(target, split, groups, seed, self.kind, validate)
        self.split = self.sides[owner]
        self.units = groups[owner]
        regresses = self.kind == "regression"
        self.classes: Any
        self.truth: Column
        self.classes, self.truth = ((), target.astype(float)) if regresses else np.unique(target, return_inverse=True)
        self.train = self.split == "train"
        self.val = self.split == "val"

    def bootstraps(self) -> dict[str, Bootstrap]:
        draws = TOKEN_DRAWS if self.dense else 1000
        parts = (part for part in ("test", "val") if part in self.split)
        return {part: Bootstrap(self.units[self.split == part], self.seed, draws) for part in parts}

    def features(self, site: str) -> Features:
        """Return a copy, without the padding that a narrower site gets when it is read beside a wider one."""
        values = self.acts.sel(site=site).values
        # Tokens are many, and float32 halves their memory and the solver's time.
        values = values[self.labelled].astype(np.float32, copy=False) if self.dense else values.astype(float)
        values = values[:, : len(np.trim_zeros(~np.isnan(values).all(0), "b")) or 1]
        bad = np.flatnonzero(~np.isfinite(values).all(1))
        if len(bad):
            sample = np.nonzero(self.labelled)[0][bad[0]] if self.dense else bad[0]
            raise ValueError(f"The activations at {site} hold NaN or infinity, first in sample {sample}.")
        return values

    def standardised(self, site: str) -> tuple[Features, Float[np.ndarray, " d"], Float[np.ndarray, " d"]]:
        """Return the features, standardised by the training rows' mean and deviation."""
        x = self.features(site)
        center = x[self.train].mean(0, dtype=float)
        x -= center.astype(x.dtype)
        sigma = np.sqrt(np.square(x[self.train]).mean(0, dtype=float))
        # A feature that varies only by float32 rounding would get a huge weight in activation space.
        sigma[sigma <= 1e-6 * np.abs(center)] = np.inf
        x /= sigma.astype(x.dtype)
        return x, center, sigma


def by_amount(labels: Float[np.ndarray, "sample token"]) -> Float[np.ndarray, " sample"]:
    """Return the samples' ranks by their mean label, which is what a split of them is stratified by."""
    return rankdata(np.nansum(labels, 1) / np.maximum((~np.isnan(labels)).sum(1), 1), "ordinal").astype(float)


def aligned(labels: Any, read: xr.DataArray) -> Float[np.ndarray, "sample token"]:
    """Return each token's label, matched by position where both have one, and NaN where there is none."""
    shape = (read.sizes["sample"], read.sizes["token"])
    if not (isinstance(labels, xr.DataArray) and "position" in labels.coords and "position" in read.coords):
        if np.shape(labels) != shape:
            raise ValueError(
                f"The activations have {list(shape)} samples and tokens, and the labels {list(np.shape(labels))}."
            )
        return np.asarray(labels, dtype=float)

    known = labels.attrs.get("sites", "").split()
    if known and (others := [site for site in np.ravel(read.coords.get("site", [])) if site not in known]):
        raise ValueError(
            f"The labels are for the tokens of {known[0]}, and {others[0]} has other tokens. Read and label the vision "
            "tower, the projector and the LLM each on its own."
        )
    if not np.array_equal(labels["sample"], read["sample"]) or set(read["position"].dims) != {"sample", "token"}:
        raise ValueError("The labels and the activations must have the same samples, and one set of tokens for each.")
    given, wanted = (array["position"].transpose("sample", "token").values for array in (labels, read))
    # Padding has position -1, which is the extra last column.
    table = np.full((shape[0], max(given.max(), wanted.max()) + 2), np.nan)
    np.put_along_axis(table, given, np.where(given < 0, np.nan, labels.transpose("sample", "token").values), 1)
    return np.take_along_axis(table, wanted, 1)


def _by_site(acts: Any, dense: bool) -> xr.DataArray:
    inner = ["token", "feature"] if dense else ["feature"]
    if not isinstance(acts, xr.DataArray):
        if isinstance(acts, Mapping):
            raise TypeError(f"fit_probes takes one read, such as result[{next(iter(acts), 'name')!r}].")
        values = as_array(acts)
        acts = xr.DataArray(values, dims=[*["sample", "site"][: values.ndim - len(inner)], *inner])
    if "read_site" in acts.coords:
        if "site" in acts.dims:
            raise ValueError("This `site` dimension is a sweep, not the site that was read. Pick one with .sel().")
        acts = acts.assign_coords(site=acts["read_site"].variable)
    if "site" in acts.coords and acts["site"].ndim == 1:
        acts = acts.swap_dims({acts["site"].dims[0]: "site"})
    acts = acts.squeeze([dim for dim in acts.dims if dim not in ("sample", "site", *inner) and acts.sizes[dim] == 1])
    if set(acts.dims) - {"site"} != {"sample", *inner}:
        remedy = (
            "Read the tokens with no op" if dense else "Pool tokens with ops.Mean() or label each with token_labels"
        )
        raise ValueError(
            f"A probe needs one vector per {'token' if dense else 'sample'} and site, and these activations have the "
            f"dimensions {acts.dims}. {remedy}, and pick one value of any other dimension with .sel()."
        )
    if "site" not in acts.dims:
        acts = acts.expand_dims("site")
    return acts.assign_coords(site=list(map(str, acts["site"].values))).transpose("sample", "site", *inner)
