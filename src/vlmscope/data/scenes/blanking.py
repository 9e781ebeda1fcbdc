"""The simplest counterfactual of a picture: a grey one."""

from __future__ import annotations

from functools import cache

from PIL import ExifTags, Image

from vlmscope.data.images import image_size, orientation
from vlmscope.data.samples import Samples


def blanked(data: Samples) -> Samples:
    """Replace every picture with a grey one, as the counterfactual that shows nothing.

    Args:
        data: The samples.

    Returns:
        A copy whose pictures have the same sizes and EXIF rotations, so that their tokens line up and masks still fit.
    """

    @cache
    def grey(size: tuple[int, int], tag: int) -> Image.Image:
        image = Image.new("RGB", size[::-1] if tag > 4 else size, "grey")
        image.getexif()[ExifTags.Base.Orientation] = tag
        return image

    rows = map(data.pictures, range(len(data)))
    return data.assign(
        image=[[grey(image_size(picture), orientation(picture)) for picture in pictures] for pictures in rows]
    )
