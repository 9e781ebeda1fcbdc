"""Reading vectors, as in representation engineering."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import xarray as xr

from vlmscope.fit.columns import as_array, split_for
from vlmscope.fit.splits import sides_of
from vlmscope.ops import Direction


def reading_vector(positive: Any, negative: Any, method: str = "pca", split: Any = None) -> Direction:
    """Fit a reading vector to contrasting activations, as in representation engineering (Zou et al., 2023).

    The differences are not centred, since the concept is what they have in common. Any contrast gives a vector, so test
    it on other pairs, as `studies.reading_vectors` does.

    Args:
        positive: Activations `[pair, d]`, or a read of one site. With a `token` dimension, each token is a pair.
        negative: Their counterparts, of the same shape.
        method: "pca" for the first principal axis of the differences, or "mean" for their mean.
        split: As in `fit_probes`. Where there is one, only the pairs marked train are used.

    Returns:
        A unit direction `[d]`, along which most positives lie higher.
    """
    if method not in ("pca", "mean"):
        raise ValueError(f"method is 'pca' or 'mean', not {method!r}.")
    positive, negative = (side if isinstance(side, xr.DataArray) else as_array(side) for side in (positive, negative))
    if np.shape(positive) != np.shape(negative) or np.ndim(positive) < 2:
        raise ValueError(
            f"The activations must be paired, [pair, d], and their shapes are {list(np.shape(positive))} and "
            f"{list(np.shape(negative))}."
        )
    positive = _labelled(positive)
    negative = _labelled(negative)
    train = _training_pairs(positive, split) & _training_pairs(negative, split)
    if not train.any():
        raise ValueError("No pair is marked train. To fit on these pairs all the same, pass split=False.")
    first, second = _rows(positive, train), _rows(negative, train)
    padding = first.isnan().all(-1) & second.isnan().all(-1)
    differences = (first - second)[~padding]
    if not differences.isfinite().all():
        raise ValueError(
            "The activations hold NaN or infinity, or a pair's two sides have different numbers of tokens."
        )

    mean = differences.mean(0)
    vector = mean if method == "mean" else torch.linalg.eigh(differences.T @ differences).eigenvectors[:, -1]
    lean = vector @ mean
    if not lean.abs() > 1e-9 * vector.norm() * differences.norm():
        raise ValueError("The positives and the negatives do not differ on average, so no direction tells them apart.")
    if method == "pca":
        # By the majority, since one token with a massive activation can outweigh all the others in a mean.
        lean = (differences @ vector).sign().sum() or lean
    known = positive.attrs
    site = positive["site"].item() if "site" in positive.coords else None
    return Direction((lean.sign() * vector).float(), known.get("model"), site, known.get("fingerprint")).unit()


def _labelled(acts: Any) -> xr.DataArray:
    if isinstance(acts, xr.DataArray):
        return acts if "sample" in acts.dims else acts.expand_dims("sample")
    return xr.DataArray(acts.reshape(len(acts), -1, acts.shape[-1]), dims=["sample", "token", "feature"])


def _training_pairs(acts: xr.DataArray, given: Any) -> np.ndarray:
    split = split_for(acts, given)
    return np.ones(acts.sizes["sample"], dtype=bool) if split is None else sides_of(split) == "train"


def _rows(acts: xr.DataArray, samples: np.ndarray) -> torch.Tensor:
    others = [dim for dim, size in acts.sizes.items() if size > 1 and dim not in ("sample", "token", "feature")]
    if others:
        raise ValueError(f"A reading vector is fitted at one site and sweep point. Pick one {others[0]} with .sel().")
    return torch.tensor(acts.isel(sample=samples).transpose(..., "feature").values).double().flatten(0, -2)
