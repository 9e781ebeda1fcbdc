"""Pictures as a person sees them: upright, and in 8-bit RGB."""

from __future__ import annotations

import hashlib
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageOps

register_heif_opener()


class LazyPicture(ABC):
    """A picture that is decoded only when its pixels are needed, as a video's frame is."""

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]: ...

    @abstractmethod
    def open(self) -> Image.Image: ...

    @abstractmethod
    def digest(self) -> str: ...


Picture = str | Path | bytes | Image.Image | np.ndarray | LazyPicture
_NOT_PICTURES = {"BUFR", "EPS", "FLI", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_UNDECODED = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".jxl", ".nef", ".svg"}
IMAGE_SUFFIXES = _UNDECODED | {
    suffix for suffix, kind in Image.registered_extensions().items() if kind in {*Image.OPEN, "MPO"} - _NOT_PICTURES
}
"""With those that Pillow cannot decode, so that such a file is reported and not passed over."""
VIDEO_SUFFIXES = {".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv"}
SOUND_SUFFIXES = {".aac", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav"}
_WITH_EXTRAS = {"MPO", "HEIF", "PSD"}
"""Their further frames are previews, depth or layers of the first."""


def is_url(cell: object) -> bool:
    return isinstance(cell, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", cell))


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    if isinstance(picture, Image.Image):
        yield _still(picture)
    elif isinstance(picture, LazyPicture):
        yield picture.open()
    elif isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.shape[2:] not in [(), (3,), (4,)] or picture.ndim < 2:
            raise ValueError(
                f"An image array must be uint8 [height, width, 3], not {picture.dtype} {list(picture.shape)}."
            )
        yield Image.fromarray(picture)
    elif is_url(picture):
        raise ValueError(f"The image {picture!s} is a URL. To fetch it, pass download_to=FOLDER to Samples.read.")
    elif not isinstance(picture, bytes) and not os.path.isfile(picture):  # noqa: PTH113 - it takes a name of any length
        raise FileNotFoundError(f"The image {picture!s:.300} does not exist.")
    else:
        name = "in this cell" if isinstance(picture, bytes) else str(picture)
        try:
            with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture) as image:
                yield _still(image)
        except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            is_video = Path(name).suffix.lower() in VIDEO_SUFFIXES
            cause = "it is a video. Give it as video=." if is_video else error
            raise ValueError(f"Cannot read the image {name}: {cause}") from error


def _still(image: Image.Image) -> Image.Image:
    if getattr(image, "is_animated", False) and image.format not in _WITH_EXTRAS and image.tell() == 0:
        raise ValueError(
            f"The {image.format} has {getattr(image, 'n_frames', 'several')} frames or pages, and the model would see "
            "only the first. Save the one that you mean as a picture, or give a GIF as video=."
        )
    return image


def image_size(picture: Picture) -> tuple[int, int]:
    """Return the upright (width, height), from the header alone where the format allows."""
    if isinstance(picture, LazyPicture):
        return picture.size
    with _opened(picture) as image:
        # Pillow gives a TIFF's size upright already.
        return (image.height, image.width) if _orientation(image) > 4 and image.format != "TIFF" else image.size


def orientation(picture: Picture) -> int:
    """Return the EXIF tag, which is 1 if the picture is stored upright, and above 4 if on its side."""
    if isinstance(picture, LazyPicture):
        return 1
    with _opened(picture) as image:
        return _orientation(image)


def _orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return tag if tag in range(1, 9) else 1  # type: ignore[return-value]


def fingerprint(picture: Picture) -> str:
    """Return a text that is equal for copies of a picture."""
    if isinstance(picture, LazyPicture):
        return picture.digest()
    return inspected(picture)[0] if isinstance(picture, str | Path | bytes) else image_digest(picture)


def inspected(picture: str | Path | bytes) -> tuple[str, tuple[int, int]]:
    """Return a file's digest and upright size. It fails for any that cannot be decoded, and reads each only once."""
    if isinstance(picture, bytes) or is_url(picture) or not os.path.isfile(picture):  # noqa: PTH113
        return _of_content(picture)
    status = Path(picture).stat()
    # A copy can keep a file's time of modification, but not that of its last change.
    return _of_file(
        str(Path(picture).absolute()), status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_size
    )


def picture_id(fingerprints: Iterable[str]) -> str:
    """Return a short name for one row's pictures."""
    return "+".join(name[-12:] for name in fingerprints)


@lru_cache(maxsize=2**20)
def _of_file(path: str, *_: int) -> tuple[str, tuple[int, int]]:
    return _of_content(path)


def _of_content(picture: str | Path | bytes) -> tuple[str, tuple[int, int]]:
    with _opened(picture) as image:
        size = image_size(image)
        image.draft(None, (1, 1))  # A JPEG decodes several times faster at an eighth of its size.
        image.load()
        _require_range(image)
        if image.mode.startswith("I;16"):
            _bits_of(image, None)
    return hashlib.sha256(picture if isinstance(picture, bytes) else Path(picture).read_bytes()).hexdigest(), size


def _require_range(image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise ValueError("The image has 32-bit values with no fixed range. Convert it to 8 or 16 bits.")


def upright(picture: Picture) -> Image.Image:
    with _opened(picture) as stored:
        return ImageOps.exif_transpose(stored)


def open_image(picture: Picture, bits: int | None = None) -> Image.Image:
    """Open a picture as a model is given it: upright, in 8-bit RGB, and white where it was transparent.

    Args:
        picture: Such as an entry of `Samples.pictures`.
        bits: How many of a 16-bit picture's bits are in use.

    Returns:
        The image, which may be `picture` itself.
    """
    if isinstance(picture, LazyPicture):
        return picture.open()
    if isinstance(picture, Image.Image) and _is_plain(picture):
        return picture
    with _opened(picture) as stored:
        image = ImageOps.exif_transpose(stored)
        if stored.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> (_bits_of(stored, bits) - 8)).astype(np.uint8))
    _require_range(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _bits_of(image: Image.Image, given: int | None) -> int:
    """Return how many of a 16-bit picture's bits are in use, as the user or the file says."""
    tags = getattr(image, "tag_v2", {})
    largest = int(np.asarray(image).max())
    stated = given
    if stated is None and ExifTags.Base.MaxSampleValue in tags:
        stated = int(np.max(tags[ExifTags.Base.MaxSampleValue])).bit_length()
    elif stated is None and tags.get(ExifTags.Base.BitsPerSample) == (12,):
        stated = 12
    if stated is None and 0 < largest < 2**12:
        # Cameras and scanners often put fewer bits into such a file, and say nothing of it. It would be nearly black.
        raise ValueError(
            f"It has 16 bits, and no value above {largest}. Say how many of them are in use, as in bits=12, to "
            "Samples.read."
        )
    if stated is not None and (stated < 8 or largest >= 2**stated):
        raise ValueError(f"It has the value {largest}, so it cannot be shown as one of {stated} bits.")
    return stated or 16


def in_eight_bits(cell: Any, bits: int) -> Any:
    """Replace each 16-bit picture in a cell with a PNG file's bytes, of which so many bits were in use."""
    if isinstance(cell, list | tuple):
        return [in_eight_bits(picture, bits) for picture in cell]
    if not isinstance(cell, Picture):
        return cell
    with _opened(cell) as image:
        if not image.mode.startswith("I;16"):
            return cell
    buffer = io.BytesIO()
    open_image(cell, bits).convert("L").save(buffer, "png")
    return buffer.getvalue()


def _is_plain(image: Image.Image) -> bool:
    """Say whether a picture can be used with no copy. One that is still on disk may turn out to be damaged."""
    in_memory = type(image) is Image.Image
    return in_memory and image.mode == "RGB" and not image.has_transparency_data and not image.getexif()


def noise_image(size: tuple[int, int], seed: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def image_digest(picture: Picture) -> str:
    """Hash a picture's pixels. That decodes the whole file, so it also finds one that is cut short."""
    image = open_image(picture)
    return f"{image.size} {hashlib.sha256(image.tobytes()).hexdigest()}"
