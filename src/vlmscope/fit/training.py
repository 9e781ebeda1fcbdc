"""Fit and score a linear probe at every site."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from threadpoolctl import threadpool_limits

from vlmscope.data.manifest import column_key
from vlmscope.fit import metrics, stats
from vlmscope.fit.probes import Probes
from vlmscope.fit.splits import Column, plan_split, task_of

PENALTIES = (1e4, 1e3, 1e2, 1e1, 1.0, 0.1)
DEFAULT_PENALTY = 30.0
Features = Float[np.ndarray, "sample d"]


def fit_probes(
    acts: Any,
    target: Any,
    split: Any = None,
    groups: Any = None,
    *,
    task: str | None = None,
    shuffles: int = 10,
    seed: int = 0,
) -> Probes:
    """Fit an L2 logistic or ridge probe to `acts`, `[sample, site, feature]` or `[sample, feature]`, at each site.

    `target`, `split` and `groups` are names of the data's columns, or arrays. Features are standardised and probes
    fitted on `train`, the penalty is chosen on `val` if there is any, and `scores` are on `test`. With no split, a
    seeded and stratified one is made. Samples of one group stay on one side of it and are resampled together.
    `task` is "classification" or "regression", where the target's type does not say. The null is the mean score of
    `shuffles` probes fitted to shuffled training labels.
    """
    acts = _by_site(acts)
    target, split, groups = (_column(acts, given) for given in (target, split, groups))
    kind = _kind(target, task)
    split = plan_split(target, split, groups, seed, kind)
    classes, truth = ((), target.astype(float)) if kind == "regression" else np.unique(target, return_inverse=True)

    rng, train = np.random.default_rng(seed), split == "train"
    shuffled = [rng.permutation(truth[train]) for _ in range(shuffles)]
    units = np.arange(len(truth)) if groups is None else groups
    held_out = {part: stats.Bootstrap(units[split == part], seed) for part in ("test", "val") if part in split}
    fits = {}
    results: dict[str, list[tuple[Any, ...]]] = {"test": [], "val": []}

    # Many small fits run far slower on a thread pool than on one thread.
    with threadpool_limits(1):
        for site in acts["site"].values.tolist():
            raw = _features(acts.sel(site=site), site)
            center, sigma = raw[train].mean(0), raw[train].std(0)
            # A feature that varies only by float32 rounding would get a huge weight in activation space.
            sigma[sigma <= 1e-6 * np.abs(center)] = np.inf
            x = (raw - center) / sigma

            penalty = _choose_penalty(kind, x, truth, split)
            weight, bias = _parameters(_fit(kind, x[train], truth[train], penalty))
            nulls = [_parameters(_fit(kind, x[train], labels, penalty)) for labels in shuffled]
            for part, bootstrap in held_out.items():
                rows = split == part
                outputs = [x[rows] @ w.T + b for w, b in [(weight, bias), *nulls]]
                results[part] += [(site, *row) for row in _score(kind, truth[rows], outputs, bootstrap)]
            arrays = {"weight": weight / sigma, "bias": bias - (weight / sigma) @ center, "center": center}
            fits[site] = {name: torch.tensor(array).float() for name, array in arrays.items()} | {"penalty": penalty}

    return Probes(
        task=kind,
        classes=tuple(np.asarray(classes).tolist()),
        fits=fits,
        results={part: tuple(rows) for part, rows in results.items()},
        split=tuple(split.tolist()),
        model=acts.attrs.get("model"),
        fingerprint=acts.attrs.get("fingerprint"),
    )


def _by_site(acts: Any) -> xr.DataArray:
    if not isinstance(acts, xr.DataArray):
        if isinstance(acts, dict):
            raise TypeError(f"fit_probes takes one read, such as result[{next(iter(acts), 'name')!r}].")
        acts = xr.DataArray(np.asarray(acts), dims=[*["sample", "site"][: np.ndim(acts) - 1], "feature"])
    if "read_site" in acts.coords:
        if "site" in acts.dims:
            raise ValueError("This `site` dimension is a sweep, not the site that was read. Pick one with .sel().")
        acts = acts.assign_coords(site=acts["read_site"].variable)
    if "site" in acts.coords and acts["site"].ndim == 1:
        acts = acts.swap_dims({acts["site"].dims[0]: "site"})
    acts = acts.squeeze([dim for dim in acts.dims if dim not in ("sample", "site", "feature") and acts.sizes[dim] == 1])
    if set(acts.dims) - {"site"} != {"sample", "feature"}:
        raise ValueError(
            f"A probe needs one vector per sample and site, and these activations have the dimensions {acts.dims}. "
            "Pool tokens with ops.Mean(), and pick one value of any other dimension with .sel()."
        )
    if "site" not in acts.dims:
        acts = acts.expand_dims("site")
    return acts.assign_coords(site=list(map(str, acts["site"].values))).transpose("sample", "site", "feature")


def _column(acts: xr.DataArray, given: Any) -> Any:
    if isinstance(given, str):
        names = [str(name) for name, coord in acts.coords.items() if coord.dims == ("sample",)]
        matching = [name for name in [given, *names] if name in names and column_key(name) == column_key(given)]
        if not matching:
            raise ValueError(f"The activations carry no column {given!r}. They have {names}.")
        given = acts[matching[0]]
    if given is not None and np.shape(given) != (acts.sizes["sample"],):
        raise ValueError(f"There are {acts.sizes['sample']} samples, and a column has shape {list(np.shape(given))}.")
    if given is None:
        return None
    # Text from a store is of variable length, which pandas and scikit-learn do not take.
    column = np.asarray(given)
    return np.array(column.tolist()) if column.dtype.kind == "T" else column


def _kind(target: Column, task: str | None) -> str:
    found = task_of(target)
    if task not in (None, "classification", "regression"):
        raise ValueError(f"task is 'classification' or 'regression', not {task!r}.")
    if task == "classification":
        return "binary" if found == "binary" else "multiclass"
    return task or found


def _features(acts: xr.DataArray, site: str) -> Features:
    """Without the padding that a narrower site gets when it is read beside a wider one."""
    values = acts.values.astype(float)
    values = values[:, : len(np.trim_zeros(~np.isnan(values).all(0), "b")) or 1]
    if len(bad := np.flatnonzero(~np.isfinite(values).all(1))):
        raise ValueError(f"The activations at {site} hold NaN or infinity, first in sample {bad[0]}.")
    return values


def _fit(kind: str, x: Features, y: Column, penalty: float) -> Any:
    solver = Ridge(alpha=penalty) if kind == "regression" else LogisticRegression(C=1 / penalty, max_iter=2000)
    return solver.fit(x, y)


def _parameters(solver: Any) -> tuple[Float[np.ndarray, "*classes d"], Float[np.ndarray, "*classes"]]:
    weight, bias = solver.coef_, np.asarray(solver.intercept_)
    return (weight[0], bias[0]) if weight.ndim == 2 and len(weight) == 1 else (weight, bias)


def _choose_penalty(kind: str, x: Features, y: Column, split: Column) -> float:
    train, val = split == "train", split == "val"

    def loss(penalty: float) -> float:
        solver = _fit(kind, x[train], y[train], penalty)
        if kind == "regression":
            return mean_squared_error(y[val], solver.predict(x[val]))
        return log_loss(y[val], solver.predict_proba(x[val]), labels=solver.classes_)

    return min(PENALTIES, key=loss) if val.any() else DEFAULT_PENALTY


def _score(
    kind: str, truth: Column, outputs: list[metrics.Output], bootstrap: stats.Bootstrap
) -> list[tuple[str, float, float, float, float]]:
    """A row per metric. The first of `outputs` is the probe's, and the rest are the nulls'."""
    rows, whole = [], bootstrap.weights[:1]
    for metric in metrics.METRICS[kind]:
        value, low, high = bootstrap.estimate(partial(metric, truth, outputs[0]))
        with np.errstate(divide="ignore", invalid="ignore"):
            null = np.mean([metric(truth, output, whole) for output in outputs[1:]] or np.nan)
            if metric in (metrics.accuracy, metrics.kappa):
                # The bootstrap is too narrow near a perfect score, so the interval also covers Wilson's.
                chance = metrics.chance_agreement(truth, outputs[0], whole)[0] if metric is metrics.kappa else 0
                bounds = np.array(stats.wilson(metrics.accuracy(truth, outputs[0], whole)[0], bootstrap.groups))
                lowest, highest = np.clip((bounds - chance) / (1 - chance), -1, 1).tolist()
                low, high = min(lowest, low), max(highest, high)
            elif metric is metrics.ap:
                lowest, highest = stats.wilson(value, min(int(truth.sum()), bootstrap.groups))
                low, high = min(lowest, low), max(highest, high)
        rows.append((metric.__name__, value, low, high, float(null)))
    return rows
