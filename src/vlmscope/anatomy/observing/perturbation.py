"""The test of any token geometry: where tokens do not mix, a token changes exactly if its own pixels do."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from PIL import Image, ImageOps

REGIONS = [(0.27, 0.08, 0.45, 0.42), (0.58, 0.55, 0.95, 0.93)]
AT_THE_EDGE = (0.04, 0.25, 0.2, 0.6)
"""A centre crop drops this region. With few tokens, only that tells a cropped picture from a whole one."""


def inverted(picture: Image.Image, region: tuple[float, ...]) -> tuple[Image.Image, tuple[int, ...]]:
    """Return a copy of the picture with that region inverted, and the region in pixels."""
    box = tuple(np.round(np.multiply(region, picture.size * 2)).astype(int).tolist())
    changed = picture.copy()
    changed.paste(ImageOps.invert(picture.crop(box)), box)
    return changed, box


def misplaced(
    boxes: Float[np.ndarray, "token 4"],
    tiles: Int[np.ndarray, " token"],
    changed: Bool[np.ndarray, " token"],
    region: Float[np.ndarray, "*token 4"] | tuple[int, ...],
) -> int:
    """Count the tokens that changed and should not have, or the reverse. A token with no place has a box of NaN."""
    edges = np.broadcast_to(region, boxes.shape)
    overlap = np.minimum(boxes[:, 2:], edges[:, 2:]) - np.maximum(boxes[:, :2], edges[:, :2])
    size = pd.DataFrame(boxes[:, 2:] - boxes[:, :2]).groupby(tiles).transform("max").to_numpy()
    # Resampling blurs a change by a few of the model's pixels, which is less than a token.
    must = (overlap > np.maximum(3, size / 8)).all(1)
    may = (overlap > -0.6 * size - 2).all(1)
    return int((must & ~changed).sum() + (changed & ~may).sum())
