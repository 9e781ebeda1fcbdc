"""Steps that several studies share."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from vlmscope.data import Samples
from vlmscope.data.images import image_digest
from vlmscope.fit import Probes
from vlmscope.fit.splits import TIES, plan_split, require_filled, sides_of, task_of, tied_groups
from vlmscope.model import Model

PARTS = {"vision": "vision tower", "projector": "projector", "llm": "LLM"}
_MOST_CLASSES = 10


def random_directions(count: int, like: Float[Tensor, " d"], seed: int) -> Float[Tensor, "count d"]:
    """Each as long as `like`."""
    noise = torch.randn(count, len(like), generator=torch.Generator().manual_seed(seed))
    return noise * like.norm() / noise.norm(dim=-1, keepdim=True)


def enough(controls: int) -> int:
    if controls < 2:
        raise ValueError(f"It takes at least 2 random directions to tell their spread, not {controls}.")
    return controls


def steadied(scores: pd.Series) -> pd.Series:
    """Validation scores in the sites' order, with ties broken by the two sites on either side.

    Few samples make many ties, and the first of them lies at the very edge of where a concept is readable.
    """
    return (scores + 1e-6 * scores.fillna(0).rolling(5, center=True, min_periods=1).mean()).round(12)


def positives(data: Samples, label: str, probes: Probes) -> Bool[np.ndarray, " sample"]:
    """Which samples are of the class that the probes point toward."""
    if probes.task != "binary":
        raise ValueError(f"This study contrasts two classes, and these probes are {probes.task}.")
    if set(data.cells(label)) != set(probes.classes):
        raise ValueError(f"The data's {label!r} must hold both of the probes' classes {probes.classes}, and no other.")
    return data[label] == probes.classes[1]


def held_out(data: Samples, probes: Probes) -> Samples:
    """The test rows, or failing those the validation rows.

    A picture that the probes know is on the side that it was on for them. Any other follows the `split` column, and
    without one it is a test picture.
    """
    sides = sides_of(data["split"]) if "split" in data else np.full(len(data), "test", dtype="U5")
    known: dict[str, set[str]] = {}
    for picture, side in zip(probes.pictures, probes.split, strict=False):
        known.setdefault(picture, set()).add(side)
    for row, picture in enumerate(data.picture_ids().tolist()):
        if picture and len(known.get(picture, ())) == 1:
            (sides[row],) = known[picture]
    for side in ("test", "val"):
        if side in sides:
            return data[sides == side]
    raise ValueError("Every row of the data is a training sample, and this study needs some that are held out.")


def blocks_after(model: Model, site: str) -> list[str]:
    """The later blocks of the residual stream that a site writes to."""
    order = model.sites()
    stream = model.sites("vision.*" if site.startswith("vision") else "llm.*")
    return [block for block in stream if order.index(block) > order.index(model.sites(site)[0])]


def linked_groups(data: Samples, label: str | None = None, groups: str | None = None) -> np.ndarray:
    """As in `fit_probes`: rows that share a `twin`, a `group`, a picture or a value of `groups` are one group."""
    if groups == "sample":
        return np.arange(len(data))
    ties = {name: data[name] for name in TIES if name in data}
    pictures = np.array([" ".join(digests) for digests in picture_digests(data)])
    return tied_groups(ties, pictures, None if groups is None else data[groups], None if label is None else data[label])


def picture_digests(data: Samples) -> list[tuple[str, ...]]:
    """Equal for rows whose pictures have the same pixels."""
    return [tuple(map(image_digest, data.pictures(row))) for row in range(len(data))]


def split_of(
    data: Samples, target: np.ndarray, groups: np.ndarray, seed: int, task: str | None = None, by: str | None = None
) -> np.ndarray:
    """The data's `split` column or a new one, with validation samples, and sound within each subset of `by`."""
    given = data["split"] if "split" in data else None  # noqa: SIM401
    if by is None:
        return plan_split(target, given, groups, seed, task, validate=True)
    subsets = subsets_of(data, by)
    strata = np.array([f"{cell} at {by} {subset}" for cell, subset in zip(target, subsets, strict=True)])
    split = plan_split(strata, given, groups, seed, "multiclass", validate=True)
    for subset in pd.unique(subsets):
        own = subsets == subset
        if set(target[own]) != set(target) or len(set(split[own])) < 3 or len(set(target[own & (split == "test")])) < 2:
            raise ValueError(
                f"Each {by} gets probes of its own, and {by} {subset} lacks a class, or samples for validation or "
                "testing. Add samples, or divide the data by another column."
            )
    return split


def subsets_of(data: Samples, by: str | None) -> Shaped[np.ndarray, " sample"]:
    if by is None:
        return np.full(len(data), "all")
    require_filled(data[by], by)
    return data[by] if data[by].dtype != object else data[by].astype(str)


def classes_of(data: Samples, label: str) -> list[Any]:
    if task_of(data[label], label) == "regression" and len(set(data[label])) > _MOST_CLASSES:
        raise ValueError(
            f"This study tells classes apart, and {label!r} holds {len(set(data[label]))} different numbers."
        )
    return np.unique(data[label]).tolist()


def visual_sites(model: Model, data: Samples) -> list[str]:
    """The embedding, the blocks, the norms and the projector, where they have visual tokens."""
    sites = [site for site in model.sites() if re.fullmatch(r"(vision|llm)\.(\d+|norm)|vision.embed|projector", site)]
    # CLIP's final norm sees only its CLS token, and an LLM with cross-attention has no visual tokens at all.
    doubtful = {"vision.norm", "llm.0"} & set(sites)
    blind = [site for site in doubtful if "visual" not in model.token_table(site, data[0])["kind"].values]
    return [site for site in sites if site not in blind and not ("llm.0" in blind and site.startswith("llm"))]


def part_of(site: str) -> str:
    return site.partition(".")[0]
