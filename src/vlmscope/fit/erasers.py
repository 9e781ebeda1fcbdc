"""Erasers: low-rank edits after which no linear probe can read a concept."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from vlmscope.fit.rows import Rows
from vlmscope.fit.stats import LEVEL
from vlmscope.fit.training import DEFAULT_PENALTY
from vlmscope.ops import Erase
from vlmscope.ops.kernels import component, orthonormal
from vlmscope.storage import Saveable

METHODS = ("leace", "iterated", "mean")


class Eraser(Saveable):
    """A fitted concept eraser, `h - (h - bias) proj_right^T proj_left^T`. `vs.fit_eraser` makes one.

    Call it on a tensor `[..., d]`, or give it to `ops.Erase`. It is refused on another model.

    Attributes:
        proj_left: `[d, rank]`.
        proj_right: `[rank, d]`.
        bias: The training mean, `[d]`.
        method: How it was fitted.
        site: Where it was fitted.
    """

    proj_left: Float[Tensor, "d rank"]
    proj_right: Float[Tensor, "rank d"]
    bias: Float[Tensor, " d"]
    method: str
    model: str | None
    site: str
    fingerprint: str | None

    atomic: ClassVar[bool] = True

    @property
    def rank(self) -> int:
        """How many dimensions it removes."""
        return len(self.proj_right)

    def __call__(self, hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        return Erase(self)(hidden)

    def __repr__(self) -> str:
        return f"Eraser({self.method}, rank {self.rank}, at {self.site})"


def fit_eraser(
    acts: Any,
    target: Any,
    split: Any = None,
    groups: Any = None,
    *,
    method: str = "leace",
    task: str | None = None,
    seed: int = 0,
) -> Eraser:
    """Fit a concept eraser: a low-rank edit after which no linear probe can read the target.

    No eraser stops a nonlinear reader, such as the next block.

    Args:
        acts: A read of one site, `[sample, feature]`, or with `token` for a dense target.
        target: The name of one of the data's columns, or an array `[sample]`. With `[sample, token]`, as from
            `model.token_labels`, every labelled token is a row, while splits and intervals still go by sample.
        split: A column or array of train, val and test; by default the data's `split`. With none, or with False, a
            stratified one is made. The eraser is fitted on the training samples.
        groups: A column or array whose rows stay on one side of the split and are resampled together, as twins and
            copies of a picture always are. "sample" makes every row its own group.
        method: "leace" makes the least change that leaves no covariance with the target (LEACE; Belrose et al., 2023).
            "mean" projects out that covariance, which for two classes is the difference of their means. "iterated" is
            iterative nullspace projection (INLP; Ravfogel et al., 2020), which projects out one ridge probe after
            another until the next is at chance on the validation samples.
        task: "classification" or "regression", where the target does not say.
        seed: For the split.

    Returns:
        The eraser, for `ops.Erase`.
    """
    if method not in METHODS:
        raise ValueError(f"method is one of {', '.join(METHODS)}, not {method!r}.")
    rows = Rows(acts, target, split, groups, task, seed, validate=method == "iterated")
    if len(rows.sites) > 1:
        raise ValueError(f"An eraser is fitted at one site. Pick it, as in acts.sel(site={rows.sites[0]!r}).")
    features = rows.features(rows.sites[0])
    columns = rows.truth[:, None] if rows.kind == "regression" else np.eye(len(rows.classes))[rows.truth][:, 1:]
    # Standardised, so that no tolerance depends on the target's unit.
    z = torch.from_numpy((columns - columns[rows.train].mean(0)) / columns[rows.train].std(0))
    x = torch.from_numpy(features[rows.train]).double()
    known = z[rows.train]
    center = x.mean(0)
    x -= center

    if method == "leace":
        with warnings.catch_warnings(category=FutureWarning, action="ignore"):  # Of its own use of torch.jit.
            from concept_erasure import LeaceEraser
        fitted = LeaceEraser.fit(x, known, constrain_cov_trace=False, svd_tol=1e-8)
        used = fitted.proj_right.any(-1)
        left = fitted.proj_left[:, used]
        right = fitted.proj_right[used]
    else:
        unseen = torch.from_numpy(features[rows.val]).double()
        right = orthonormal(known.T @ x) if method == "mean" else _iterated(x, known, unseen, z[rows.val], rows)
        left = right.T
    attributes = rows.acts.attrs
    origin = attributes.get("model"), rows.sites[0], attributes.get("fingerprint")
    return Eraser(left.float(), right.float(), center.float(), method, *origin)


def _iterated(
    x: Float[Tensor, "row d"],
    z: Float[Tensor, "row k"],
    val_x: Float[Tensor, "held d"],
    val_z: Float[Tensor, "held k"],
    rows: Rows,
) -> Float[Tensor, "rank d"]:
    """Ridge probes need only the covariances, so a round costs one solve however many rows there are."""
    covariance = x.T @ x
    cross = x.T @ z
    member, groups = pd.factorize(rows.units[rows.val])
    if len(groups) < 2:
        raise ValueError("Iterated projection needs at least two validation groups to tell when to stop.")
    val_x = val_x - val_x.mean(0)
    val_z = val_z - val_z.mean(0)
    threshold = stats.t.ppf(LEVEL, len(groups) - 1)

    def erased(vectors: Float[Tensor, "n d"]) -> Float[Tensor, "n d"]:
        return vectors - component(vectors, basis)

    basis = x.new_empty(0, x.shape[1])
    while len(basis) < x.shape[1]:
        ridge = DEFAULT_PENALTY / len(x) * covariance.diagonal() + 1e-12 * covariance.trace()
        probes = erased(torch.linalg.solve(covariance + ridge.diag(), cross).T)
        # Each group's share of the covariance of prediction and target, whose mean is 0 at chance.
        shares = np.bincount(member, ((val_x @ probes.T) * val_z).sum(-1).numpy())
        if not shares.mean() > threshold * stats.sem(shares):
            break
        basis = torch.linalg.qr(torch.cat([basis, orthonormal(probes)]).T).Q.T
        covariance = erased(erased(covariance).T)
        cross = erased(cross.T).T
    return basis
