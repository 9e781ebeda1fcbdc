"""Pictures as a person sees them: upright, and in 8-bit RGB."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

Picture = str | Path | Image.Image | np.ndarray


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    if isinstance(picture, Image.Image):
        yield picture
    elif isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.shape[2:] not in [(), (3,), (4,)] or picture.ndim < 2:
            raise ValueError(
                f"An image array must be uint8 [height, width, 3], not {picture.dtype} {list(picture.shape)}."
            )
        yield Image.fromarray(picture)
    elif not Path(picture).is_file():
        raise FileNotFoundError(f"The image {picture} does not exist.")
    else:
        try:
            with Image.open(picture) as image:
                yield image
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"Cannot read the image {picture}: {error}") from error


def image_size(picture: Picture) -> tuple[int, int]:
    """The upright (width, height), from the header alone where the format allows."""
    with _opened(picture) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def upright(picture: Picture) -> Image.Image:
    with _opened(picture) as stored:
        return ImageOps.exif_transpose(stored)


def open_image(picture: Picture) -> Image.Image:
    """Transparent parts become white, and 16-bit values are scaled to 8 bits. The result may be `picture` itself."""
    if isinstance(picture, Image.Image) and _is_plain(picture):
        return picture
    image = upright(picture)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError(f"The image {picture} has 32-bit values with no fixed range. Convert it to 8 or 16 bits.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _is_plain(image: Image.Image) -> bool:
    """Whether it can be used as it is, with no copy. One that is still on disk may turn out to be damaged."""
    in_memory = type(image) is Image.Image
    return in_memory and image.mode == "RGB" and not image.has_transparency_data and not image.getexif()


def noise_image(size: tuple[int, int], seed: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def image_digest(picture: Picture) -> str:
    """Equal for identical pictures. It decodes the whole file, so it also finds one that is cut short."""
    image = open_image(picture)
    return f"{image.size} {hashlib.sha256(image.tobytes()).hexdigest()}"
