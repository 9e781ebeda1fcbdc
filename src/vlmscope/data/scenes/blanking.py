"""The simplest counterfactual of a picture: a grey one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import ExifTags, Image

from vlmscope.data.images import image_size, orientation
from vlmscope.data.samples import Samples
from vlmscope.data.scenes.reordering import with_changed_clips


def blanked(data: Samples, frames: int | Sequence[int] | None = None) -> Samples:
    """Replace every picture and every frame with a grey one, as the counterfactual that shows nothing.

    Args:
        data: The samples.
        frames: To blank only some of each clip's sampled frames, their numbers.

    Returns:
        A copy whose pictures have the same sizes, times and EXIF rotations, so that their tokens line up and masks
        still fit.
    """
    if frames is not None:
        return with_changed_clips(data, "blanked", [tuple(np.ravel(frames).tolist())] * len(data))
    if data.has_clips:
        data = with_changed_clips(data, "blanked", [None] * len(data))
        if "image" not in data:
            return data

    @cache
    def grey(size: tuple[int, int], tag: int) -> Image.Image:
        image = Image.new("RGB", size[::-1] if tag > 4 else size, "grey")
        image.getexif()[ExifTags.Base.Orientation] = tag
        return image

    rows = map(data._stills, range(len(data)))
    return data.assign(
        image=[[grey(image_size(picture), orientation(picture)) for picture in pictures] for pictures in rows]
    )
