"""Fit and score a linear probe at every site."""

from __future__ import annotations

from contextlib import AbstractContextManager
from statistics import mode
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from threadpoolctl import threadpool_limits

from vlmscope.fit import adamw, metrics
from vlmscope.fit.columns import pictures_of
from vlmscope.fit.probes import Probes
from vlmscope.fit.rows import Features, Rows
from vlmscope.fit.splits import Column

PENALTIES = (1e4, 1e3, 1e2, 1e1, 1.0, 0.1)
DEFAULT_PENALTY = 30.0
_MANY_ROWS = 5_000


def fit_probes(
    acts: Any,
    target: Any,
    split: Any = None,
    groups: Any = None,
    *,
    task: str | None = None,
    solver: str = "l2",
    penalty: float | None = None,
    shuffles: int | None = None,
    seed: int = 0,
) -> Probes:
    """Fit a linear probe at every site: L2 logistic regression, or ridge regression (Alain and Bengio, 2016).

    Features are standardised and probes fitted on the training samples alone. A good score shows that the target is
    linearly readable, and not that the model uses it.

    Args:
        acts: A read, `[sample, site, feature]` or `[sample, feature]`. For dense probes it also has `token`.
        target: The name of one of the data's columns, or an array `[sample]`. With `[sample, token]`, as from
            `model.token_labels`, every labelled token is a row, while splits and intervals still go by sample.
        split: A column or array of train, val and test; by default the data's `split`. With none, or with False, a
            stratified one is made.
        groups: A column or array whose rows stay on one side of the split and are resampled together, as twins and
            copies of a picture always are. "sample" makes every row its own group.
        task: "classification" or "regression", where the target does not say.
        solver: "l2", or "adamw" for a classifier that is the mean of ten trained by gradient descent, each at the
            learning rate that validates best.
        penalty: The L2 penalty. By default it is chosen on the validation samples, and is 30 if there are none.
        shuffles: How many probes are fitted to shuffled labels, for the null. By default 10, or 1 for tokens.
        seed: For the split, the shuffles and the intervals.

    Returns:
        The probes, with their test scores and their directions.

    Example:
        >>> streets = vs.scenes.pedestrians(6)
        >>> acts = model.run(vs.Graph(x=vs.Read("vision.:2", tokens.visual, ops.Mean())), streets)["x"]
        >>> probes = vs.fit_probes(acts, "label")
        >>> probes.direction("vision.1").vector.shape
        torch.Size([768])
    """
    if penalty is not None and not penalty > 0:
        raise ValueError(f"The penalty must be above 0, not {penalty}.")
    descends = check_solver(solver) == "adamw"
    rows = Rows(acts, target, split, groups, task, seed, validate=descends)
    rng = np.random.default_rng(seed)
    if descends and (penalty is not None or rows.kind == "regression"):
        raise ValueError("The solver 'adamw' is for classes, and takes no penalty.")
    known = rows.truth[rows.train]
    held_out = rows.bootstraps()
    shuffled = [rng.permutation(known) for _ in range((1 if rows.dense else 10) if shuffles is None else shuffles)]
    fits = {}
    results: dict[str, list[tuple[Any, ...]]] = {"test": [], "val": []}

    with fitting_threads(rows):
        for site in rows.sites:
            x, center, sigma = rows.standardised(site)
            fitted, settings = _descended(rows, x, shuffled) if descends else _solved(rows, x, shuffled, penalty)
            weight, bias = fitted[0]
            outputs = [x @ w.T + b for w, b in fitted]
            for part, bootstrap in held_out.items():
                in_part = rows.split == part
                scored = metrics.scored(
                    rows.kind, rows.truth[in_part], [o[in_part] for o in outputs], bootstrap, rows.dense
                )
                results[part] += [(site, *row) for row in scored]
            arrays = {"weight": weight / sigma, "bias": bias - (weight / sigma) @ center, "center": center}
            fits[site] = {name: torch.tensor(array).float() for name, array in arrays.items()} | settings

    return Probes(
        task=rows.kind,
        classes=tuple(np.asarray(rows.classes).tolist()),
        fits=fits,
        results={part: tuple(scores) for part, scores in results.items()},
        split=tuple(rows.sides.tolist()),
        model=rows.acts.attrs.get("model"),
        fingerprint=rows.acts.attrs.get("fingerprint"),
        pictures=tuple(pictures_of(rows.acts).tolist()),
    )


def check_solver(solver: str) -> str:
    if solver not in ("l2", "adamw"):
        raise ValueError(f"solver is 'l2' or 'adamw', not {solver!r}.")
    return solver


def _solved(rows: Rows, x: Features, shuffled: list[Column], penalty: float | None) -> tuple[list[Any], dict[str, Any]]:
    """Return the weight and bias of the probe and then of each null, and how they were fitted."""
    seen = x[rows.train]
    chosen, best = _best(rows, seen, x[rows.val], penalty)
    solvers = [best, *(_fit(rows.kind, seen, labels, chosen) for labels in shuffled)]
    return list(map(_parameters, solvers)), {"penalty": chosen}


def _descended(rows: Rows, x: Features, shuffled: list[Column]) -> tuple[list[Any], dict[str, Any]]:
    weights, biases, rates = adamw.train_repeats(rows, x, rows.truth[rows.train])
    nulls = [adamw.train_repeats(rows, x, labels, (mode(rates),))[:2] for labels in shuffled]
    test = rows.split == "test"
    predicted = [metrics.predicted_class(x[test] @ w.T + b) for w, b in zip(weights, biases, strict=True)]
    repeats = {"rates": tuple(rates), "accuracies": tuple(np.mean(predicted == rows.truth[test], axis=1).tolist())}
    return [(w.mean(0), b.mean(0)) for w, b in [(weights, biases), *nulls]], {"penalty": None} | repeats


def fitting_threads(rows: Rows) -> AbstractContextManager[Any]:
    """Many small fits run far slower on a thread pool than on one thread."""
    return threadpool_limits(None if len(rows.truth) > _MANY_ROWS else 1)


def validation_loss(kind: str, solver: Any, x: Features, y: Column) -> float:
    if kind == "regression":
        return mean_squared_error(y, solver.predict(x))
    return log_loss(y, solver.predict_proba(x), labels=solver.classes_)


def _fit(kind: str, x: Features, y: Column, penalty: float) -> Any:
    if kind == "regression":
        return Ridge(alpha=penalty).fit(x, y)
    # Newton's few steps do not slow down on correlated features, and its Hessian is cheap while they are not many.
    is_tall = kind == "binary" and len(x) > _MANY_ROWS and x.shape[1] <= 2048
    return LogisticRegression(C=1 / penalty, solver="newton-cholesky" if is_tall else "lbfgs", max_iter=2000).fit(x, y)


def _parameters(solver: Any) -> tuple[Float[np.ndarray, "*classes d"], Float[np.ndarray, "*classes"]]:
    weight = solver.coef_
    bias = np.asarray(solver.intercept_)
    return (weight[0], bias[0]) if weight.ndim == 2 and len(weight) == 1 else (weight, bias)


def _best(rows: Rows, seen: Features, unseen: Features, given: float | None) -> tuple[float, Any]:
    """Return the penalty with the least validation loss, and its probe."""
    if given is not None or not len(unseen):
        return given or DEFAULT_PENALTY, _fit(rows.kind, seen, rows.truth[rows.train], given or DEFAULT_PENALTY)
    tried = []
    for penalty in PENALTIES:
        solver = _fit(rows.kind, seen, rows.truth[rows.train], penalty)
        tried.append((validation_loss(rows.kind, solver, unseen, rows.truth[rows.val]), penalty, solver))
        # On many rows the weak penalties are the slow ones, and the loss is smooth in the penalty.
        if rows.dense and len(tried) > 1 and tried[-1][0] > 0.999 * tried[-2][0]:
            break
    return min(tried, key=lambda attempt: attempt[0])[1:]
