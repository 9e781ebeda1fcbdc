"""Video files, read with PyAV: when each frame is shown, and the pixels of only those that are asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Float, Int
from PIL import Image

from vlmscope.data.images import LazyPicture, image_digest, is_url

_MOST_MISSING_SECONDS = 1.0
"""By so much a header's duration may pass the last frame, as it does where the sound goes on."""


@dataclass(frozen=True, eq=False)
class Film:
    """A file's frames in the order in which they are shown."""

    path: str
    stamps: Int[np.ndarray, " frame"] = field(repr=False)
    """Their presentation times, in the stream's own units."""
    key_stamps: Int[np.ndarray, " key"] = field(repr=False)
    """Those of the frames at which decoding can begin."""
    times: Float[np.ndarray, " frame"] = field(repr=False)
    """In seconds from the first frame."""
    duration: float
    size: tuple[int, int]
    """The upright width and height."""
    digest: str = field(repr=False)
    """Of its encoded frames, so it is equal for copies in any container."""
    is_counted: bool
    """Whether a frame can be found only by counting from the first, because the file has no true presentation times."""


@dataclass(frozen=True)
class FilmFrame(LazyPicture):
    film: Film
    number: int
    together: tuple[int, ...] = field(repr=False)
    """The frames of its clip, in order. One pass through the file decodes them all."""

    @property
    def size(self) -> tuple[int, int]:
        return self.film.size

    def open(self) -> Image.Image:
        return _decoded(self.film, self.together)[self.number]

    def digest(self) -> str:
        return _digests(self.film, self.together)[self.number]


def film_at(path: str | Path) -> Film:
    """List a file's frames without decoding them. That is done once, until the file changes."""
    if is_url(path):
        raise ValueError(f"The video {path} is a URL. Download it, and give its file.")
    if not Path(path).is_file():
        raise FileNotFoundError(f"The video {path!s:.300} does not exist.")
    status = Path(path).stat()
    return _indexed(str(Path(path).absolute()), status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_size)


@contextmanager
def _video_stream(path: str) -> Iterator[Any]:
    try:
        import av
    except ImportError:
        raise ImportError('Reading a video file needs PyAV. Install it with pip install "vlmscope[video]".') from None
    try:
        # A playlist may name other files or addresses, and only local files are to be read.
        with av.open(path, options={"protocol_whitelist": "file"}) as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ValueError(f"{path} holds no video that can be decoded.")
            yield stream
    except av.FFmpegError as error:
        raise ValueError(f"Cannot read the video {path}: {error.strerror}.") from None


@lru_cache(maxsize=2**14)
def _indexed(path: str, *_: int) -> Film:
    with _video_stream(path) as stream:
        stamps = []
        key_stamps = []
        end = 0
        digest = xxhash.xxh3_128()
        for packet in stream.container.demux(stream):
            if not packet.size:
                continue
            if packet.is_corrupt:
                raise ValueError(f"The video {path} is damaged, or was cut short.")
            if packet.pts is None:
                raise ValueError(f"The frames of {path} have no times. Convert it to MP4 or Matroska.")
            digest.update(packet)
            if packet.is_keyframe:
                key_stamps.append(packet.pts)
            # A file that was trimmed without encoding it anew keeps frames that are decoded and never shown.
            if not packet.is_discard:
                stamps.append(packet.pts)
                end = max(end, packet.pts + (packet.duration or 0))
        if not stamps:
            raise ValueError(f"The video {path} has no frames.")

        is_counted = _lacks_true_stamps(stream, stamps)
        shown = np.unique(stamps)
        unit = stream.time_base
        times = (shown - shown[0]) * unit.numerator / unit.denominator
        duration = max(float((end - shown[0]) * unit), times[-1] + np.diff(times).min(initial=times[-1] or 1))
        _require_whole(path, stream, duration)
    with _video_stream(path) as stream:
        first = next(stream.container.decode(stream), None)
        if first is None:
            raise ValueError(f"The video {path} is damaged: no frame of it can be decoded.")
        size = _upright(first).size
    return Film(path, shown, np.unique(key_stamps), times, float(duration), size, digest.hexdigest(), is_counted)


def _lacks_true_stamps(stream: Any, stamps: list[int]) -> bool:
    container = stream.container.format.name
    if container == "mpeg":
        return True  # It stamps only some frames, and after a seek FFmpeg may guess the others wrongly.
    # These store only the order of decoding. Where a codec reorders frames, FFmpeg may give that as their times.
    is_reordered = container in ("avi", "asf") and stream.codec_context.has_b_frames
    return bool(is_reordered and np.all(np.diff(stamps) > 0))


def _require_whole(path: str, stream: Any, duration: float) -> None:
    """Refuse a download that has broken off, which still has the header of the whole."""
    stated = float(stream.duration * stream.time_base) if stream.duration else 0.0
    if not stated and len(stream.container.streams) == 1:
        stated = (stream.container.duration or 0) / 1e6 - float((stream.start_time or 0) * stream.time_base)
    if stated > duration + _MOST_MISSING_SECONDS:
        raise ValueError(f"The video {path} was cut short: it ends after {duration:.1f} of its {stated:.1f} seconds.")


@lru_cache(maxsize=2**14)
def _digests(film: Film, numbers: tuple[int, ...]) -> dict[int, str]:
    return {number: image_digest(image) for number, image in _decoded(film, numbers).items()}


@lru_cache(maxsize=2)
def _decoded(film: Film, numbers: tuple[int, ...]) -> dict[int, Image.Image]:
    images = {}
    with _video_stream(film.path) as stream:
        # A decoder would otherwise paint over what is damaged.
        stream.codec_context.options = {"err_detect": "explode"}
        find = _by_counting if film.is_counted else _by_seeking
        for number, frame in zip(numbers, find(stream, film, numbers), strict=True):
            if frame is None or frame.is_corrupt:
                raise ValueError(f"The video {film.path} is damaged at {film.times[number]:.2f} s.")
            images[number] = _upright(frame)
            if images[number].size != film.size:
                raise ValueError(f"The frames of {film.path} change their size, by {film.times[number]:.2f} s.")
    return images


def _by_counting(stream: Any, film: Film, numbers: tuple[int, ...]) -> Iterator[Any]:
    frames = enumerate(stream.container.decode(stream))
    for number in numbers:
        yield next((frame for count, frame in frames if count == number), None)


def _by_seeking(stream: Any, film: Film, numbers: tuple[int, ...]) -> Iterator[Any]:
    """Yield each of those frames, or None for one that cannot be decoded."""
    frames: Iterator[Any] = iter(())
    reached = None
    for stamp in film.stamps[list(numbers)].tolist():
        earlier_keys = film.key_stamps[film.key_stamps <= stamp]
        is_near = reached is not None and not np.any(earlier_keys > reached)
        frame = _frame_at(frames, stamp) if is_near else None
        # Some containers seek only roughly, so each further try begins earlier.
        for start in [*earlier_keys[::-1][:2].tolist(), None] if frame is None else ():
            frames = _frames_from(stream, start, int(film.stamps[0]))
            frame = _frame_at(frames, stamp)
            if frame is not None:
                break
        yield frame
        reached = stamp


def _frames_from(stream: Any, start: int | None, first: int) -> Iterator[Any]:
    before_all = min(first, 0) - int(1 / stream.time_base)
    stream.container.seek(before_all if start is None else start, stream=stream)
    # A rough seek may end in the middle of a frame, or among some that depend on earlier ones.
    packets = dropwhile(lambda packet: not packet.is_keyframe, stream.container.demux(stream))
    return (frame for packet in packets for frame in packet.decode())


def _frame_at(frames: Iterator[Any], stamp: int) -> Any:
    frame = next((frame for frame in frames if frame.pts is not None and frame.pts >= stamp), None)
    return frame if frame is not None and frame.pts == stamp else None


def _upright(frame: Any) -> Image.Image:
    """Turn a frame as a player would, since a phone stores its sensor's rows as they are."""
    image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
