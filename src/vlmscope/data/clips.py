"""A video and which of its frames to take. From then on, a frame is a picture that has a time."""

from __future__ import annotations

import hashlib
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from vlmscope.data.films import Film, FilmFrame, film_at
from vlmscope.data.images import IMAGE_SUFFIXES, Picture, fingerprint, image_size, open_image
from vlmscope.values import Column, Value, brief

Times = Float[np.ndarray, " frame"]
Sampler = Callable[[int, float, tuple[int, int]], Int[np.ndarray, " taken"]]
"""From the number of frames, their duration and their size, to those that a model takes."""
_ROUNDING = 1e-6
"""In seconds. A time that falls so little before a frame's means that frame."""
_MOST_DECODED_BYTES = 2**33
_CLIPS_WITH_A_FRAME = 8
PACED = "paced"
"""The kind of change that gives the seconds which each frame stands for, by a checkpoint's own sampling."""
_NO_RATE = "Frames need their rate or their times: vs.Clip(frames, fps=2), or vs.Clip(frames, times=[...])."


@dataclass(frozen=True)
class Frames:
    """What a clip shows."""

    pictures: list[Picture]
    times: tuple[float, ...]
    duration: float
    """Of the whole video."""
    size: tuple[int, int]
    places: tuple[int, ...]
    """Where each picture stood among the sampled ones, before any were reordered."""
    numbers: tuple[int, ...]
    """The same among all the video's frames."""
    total: int
    """How many frames the video has."""
    gap: float
    """The seconds from one frame to the next, for a model that is told no more than that."""


class Clip(Value):
    """A video, and which of its frames the model sees. It goes in the `video` column of `Samples`.

    Times are seconds from the video's first frame, and each takes the frame that is on the screen then. With none of
    `times`, `fps` and `count`, a file gets the checkpoint's own sampling.

    Args:
        path: A video file or a GIF. Or its frames: a folder, a list of pictures or a uint8 array `[frame, height,
            width, 3]`.
        times: When to take frames. For frames with no `fps`, the time of each.
        fps: How many frames to take in a second. For frames, their own rate.
        count: How many frames to take, evenly spaced from `start` on.
        start: Where `fps` and `count` begin.
        end: Where they stop. No frame is taken at that time itself.
        changes: What the counterfactuals of `vs.scenes` do to the frames, once those are chosen. They fill this in.

    Example:
        >>> clip = vs.Clip(list(data["image"]), fps=2)
        >>> vs.Samples(video=clip, prompt="What happens?").frame_times(0)
        (0.0, 0.5)
    """

    path: Any
    times: Any = None
    fps: Any = None
    count: Any = None
    start: Any = None
    end: Any = None
    changes: tuple[tuple[str, Any], ...] = ()

    atomic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self._columns:
            return  # Each row's clip is checked when it is made.
        self._set(path=_as_source(self.path), times=None if self.times is None else _as_times(self.times))
        for name in ("fps", "count", "start", "end"):
            value = getattr(self, name)
            is_number = isinstance(value, numbers.Real) and math.isfinite(value)
            if value is not None and not (is_number and (value > 0 or (name, value) == ("start", 0))):
                raise ValueError(f"A clip's {name} must be a positive number, not {value!r}.")
        if self.count is not None and self.count % 1:
            raise ValueError(f"A clip's count must be a whole number, not {self.count!r}.")
        choices = [self.times, self.count, self.fps if self._is_file else None]
        if sum(choice is not None for choice in choices) > 1:
            raise ValueError("Choose a clip's frames in one way: by times, by fps or by count.")
        if self.end is not None and self.end <= (self.start or 0):
            raise ValueError(f"A clip's end must come after its start, and {self.end} does not.")
        if not self._is_file and self.fps is None and self.times is None:
            raise ValueError(_NO_RATE)

    @property
    def _columns(self) -> dict[str, Column]:
        return {name: value for name, value in self._field_values().items() if isinstance(value, Column)}

    @property
    def _is_settled(self) -> bool:
        """Whether its frames are known without a model."""
        return any(choice is not None for choice in (self.times, self.fps, self.count))

    def _settled(self, sampler: Sampler) -> Clip:
        """Return a clip with the times that a model's own sampling takes, unless it has chosen its frames itself."""
        if self._is_settled:
            return self
        film = film_at(self.path)
        start, end = self._window(film.duration)
        within = film.times[(film.times >= start - _ROUNDING) & (film.times < end - _ROUNDING)]
        if not len(within):
            raise ValueError(f"No frame of {self.name} begins between {start:g} and {end:g} s.")
        taken = sampler(len(within), end - start, film.size)
        times = np.unique(within[taken]).tolist()
        return replace(self, times=times, changes=((PACED, (end - start) / len(times)), *self.changes))

    def _changed(self, kind: str, argument: Any = None) -> Clip:
        return replace(self, changes=(*self.changes, (kind, argument)))

    @property
    def name(self) -> str:
        """The file's path, or a description of a list of frames."""
        return str(self.path) if isinstance(self.path, str) else f"the clip of {len(self.path)} frames"

    @property
    def size(self) -> tuple[int, int]:
        """A frame's width and height in pixels."""
        return film_at(self.path).size if self._is_file else image_size(self._stills[0])

    @property
    def _frames(self) -> Frames:
        """No frame of a file is decoded for this."""
        if not self._is_settled:
            raise ValueError(
                f"Which frames of {self.name} are taken depends on the model. Choose them with vs.Clip(path, count=8), "
                "or take the model's own with model.sample_frames(data)."
            )
        source = film_at(self.path) if self._is_file else None
        # The file may have been replaced since the last call.
        known = vars(self).get("_frames")
        if known is None or known[0] is not source:
            known = vars(self)["_frames"] = source, self._take_frames(source)
        return known[1]

    def _identity(self) -> list[Any]:
        """Return what is equal for clips that show the same."""
        if self._is_settled:
            frames = self._frames
            return [list(map(fingerprint, frames.pictures)), frames.times, frames.duration, frames.numbers, frames.gap]
        film = film_at(self.path)
        return [film.digest, film.times.tobytes(), film.size, self.start, self.end, self.changes]

    def _sources(self, name_of: Callable[[Picture], str]) -> set[str]:
        """Return names of which clips of one video share some, whichever frames they take and in whatever order."""
        if self._is_file:
            return {film_at(self.path).digest}
        if isinstance(self.path, str):
            return {str(Path(self.path).resolve())}
        # Frames that were not taken are never opened, so a list is known by those that were.
        taken = replace(self, changes=())._frames.numbers if self.changes else self._frames.numbers
        return {name_of(self._stills[number]) for number in taken}

    def _saved_fields(self) -> dict[str, Any]:
        if isinstance(self.path, np.ndarray):
            return self._field_values()
        if isinstance(self.path, str):
            return self._field_values() | {"path": portable(self.path)}
        return self._field_values() | {"path": tuple(map(portable, self.path))}

    def __repr__(self) -> str:
        source = brief(self.path) if isinstance(self.path, str | Column) else f"{len(self.path)} frames"
        options = {
            name: value for name, value in self._field_values().items() if name != "path" and value not in (None, ())
        }
        return f"Clip({', '.join([source, *(f'{name}={brief(value)}' for name, value in options.items())])})"

    @cached_property
    def _is_file(self) -> bool:
        """A path that does not exist counts as a file, which is then reported as missing."""
        return isinstance(self.path, str) and not Path(self.path).is_dir()

    @cached_property
    def _stills(self) -> list[Picture]:
        return _frames_in(Path(self.path)) if isinstance(self.path, str) else list(self.path)

    def _take_frames(self, film: Film | None) -> Frames:
        shown, duration = (film.times, film.duration) if film else self._times_of_stills()
        times = self._times_to_take(shown, duration)
        numbers = (np.searchsorted(shown, times + _ROUNDING, side="right") - 1).tolist()
        pictures: list[Picture]
        if film:
            together = tuple(sorted(set(numbers)))
            pictures = [FilmFrame(film, number, together) for number in numbers]
        else:
            pictures = [self._stills[number] for number in numbers]

        size = self.size
        places = np.arange(len(times))
        is_blank = np.zeros(len(times), bool)
        gap = float(np.diff(times).mean()) if len(times) > 1 else duration
        for kind, argument in self.changes:
            if kind == PACED:
                gap = argument
            elif kind == "blanked":
                is_blank[slice(None) if argument is None else _checked(argument, len(times))] = True
            else:
                order = _order(kind, argument, len(times))
                places = places[order]
                is_blank = is_blank[order]
        pictures = [_grey(size) if blank else pictures[place] for place, blank in zip(places, is_blank, strict=True)]
        moved = tuple(numbers[place] for place in places)
        return Frames(pictures, tuple(times.tolist()), duration, size, tuple(places.tolist()), moved, len(shown), gap)

    def _times_of_stills(self) -> tuple[Times, float]:
        count = len(self._stills)
        if self.fps is not None:
            return np.arange(count) / self.fps, count / self.fps
        if len(self.times) != count:
            raise ValueError(
                f"There are {len(self.times)} times for {count} frames. To pick some, also give their fps."
            )
        last_gap = self.times[-1] - self.times[-2] if count > 1 else 1
        return np.array(self.times), self.end or self.times[-1] + last_gap

    def _window(self, duration: float) -> tuple[float, float]:
        start, end = self.start or 0, duration if self.end is None else self.end
        # Annotations round the end of a video up.
        if start >= duration or end > math.ceil(duration):
            late = start if start >= duration else end
            raise ValueError(f"{late:g} s is past the end of {self.name}, which lasts {duration:g} s.")
        return start, min(end, duration)

    def _times_to_take(self, shown: Times, duration: float) -> Times:
        start, end = self._window(duration)
        if self.times is not None:
            if self.times[-1] > duration + _ROUNDING:
                raise ValueError(f"{self.times[-1]:g} s is past the end of {self.name}, which lasts {duration:g} s.")
            if self.times[0] < start - _ROUNDING or self.times[-1] > end + _ROUNDING:
                raise ValueError(f"The times of {self.name} do not all lie between its start and its end.")
            return np.array(self.times)
        if self.count is None and not self._is_file:
            within = shown[(shown >= start - _ROUNDING) & (shown < end - _ROUNDING)]
            return within if len(within) else np.array([start])

        count = math.ceil((end - start) * self.fps - _ROUNDING) if self.count is None else int(self.count)
        available = np.sum((shown > start + _ROUNDING) & (shown < end - _ROUNDING)) + 1
        # A rate that is the video's own may round to one frame more than it has.
        if count > available + (self.count is None):
            raise ValueError(f"{self.name} has {available} frames from {start:g} to {end:g} s, and not {count}.")
        gap = 1 / self.fps if self.count is None else (end - start) / count
        return (start + gap * np.arange(max(count, 1))).round(9)


def film_ids(clips: Sequence[Clip | None], name_of: Callable[[Picture], str]) -> list[str]:
    """Return a name for each clip's video. Clips of frames have one if they share a frame, or cut up one array."""
    names = {row: clip._sources(name_of) for row, clip in enumerate(clips) if clip}
    distinct = {frozenset(own) for own in names.values()}
    counts = Counter(name for own in distinct for name in own)
    films = DisjointSet(names)
    first: dict[Any, int] = {}
    for row, own in names.items():
        # A frame that many clips have, such as a black one or a title, says nothing of where they are from.
        telling = [name for name in own if counts[name] <= max(len(distinct) / 4, _CLIPS_WITH_A_FRAME)]
        source: Any = clips[row].path  # type: ignore[union-attr]
        for key in [*telling, frozenset(own), *([id(source)] if isinstance(source, np.ndarray) else [])]:
            films.merge(row, first.setdefault(key, row))
    ids = {root: short_digest(sorted(names[min(films.subset(root))])) for root in set(map(films.__getitem__, names))}
    return [ids[films[row]] if row in names else "" for row in range(len(clips))]


def require_readable(clip: Clip | None) -> None:
    """Decode the frames, which shows any damage. Of a clip that waits for a model, only list them."""
    if clip is None:
        return
    if not clip._is_settled:
        clip._window(film_at(clip.path).duration)
        return
    frames = clip._frames
    size = 3 * math.prod(frames.size) * len(frames.times)
    if size > _MOST_DECODED_BYTES:
        raise ValueError(
            f"The {len(frames.times):,} frames of {clip.name} take {size / 2**30:.0f} GiB, past the limit of "
            f"{_MOST_DECODED_BYTES // 2**30} GiB. Take fewer, as vs.Clip(path, count=8) does."
        )
    for picture in frames.pictures:
        if isinstance(picture, FilmFrame | str | Path | bytes):
            fingerprint(picture)
        if image_size(picture) != frames.size:
            raise ValueError(f"The frames of {clip.name} differ in size: {frames.size} and {image_size(picture)}.")


def short_digest(parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[-12:]


def portable(picture: Picture) -> Any:
    """Return a picture in a form that can be saved, and that means the same in another working directory."""
    return Path(picture).absolute() if isinstance(picture, str | Path) else open_image(picture)


def _as_source(given: Any) -> Any:
    if isinstance(given, str | Path):
        return str(given)
    if hasattr(given, "shape") and len(given.shape) > 1:
        array = np.asarray(given)
        if array.dtype != np.uint8 or array.ndim != 4 or array.shape[-1] != 3 or not len(array):
            raise ValueError(
                f"A video array must be uint8 [frame, height, width, 3], not {array.dtype} {list(array.shape)}."
            )
        return array
    if isinstance(given, list | tuple | np.ndarray) and len(given) and all(isinstance(one, Picture) for one in given):
        return tuple(given)
    raise TypeError(f"A clip is a file, a folder, a list of pictures or an array, not {brief(given):.80}.")


def _as_times(given: Any) -> tuple[float, ...]:
    times = np.ravel(given)
    is_valid = times.dtype.kind in "iuf" and len(times) and np.isfinite(times).all() and times[0] >= 0
    if not is_valid or np.any(np.diff(times.astype(float)) <= 0):
        raise ValueError(
            f"A clip's times are seconds from 0 on, in rising order, and not {brief(given):.80}. To reorder its "
            "frames, use vs.scenes.reversed or vs.scenes.shuffled."
        )
    return tuple(times.astype(float).tolist())


def _frames_in(folder: Path) -> list[Picture]:
    """List a folder's frames by the numbers in their names, so that 2.png comes before 10.png."""

    def by_numbers(file: Path) -> list[Any]:
        parts = re.split(r"(\d+)", file.stem.casefold())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    files = [file for file in folder.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES and file.name[0] != "."]
    if not files:
        raise ValueError(f"{folder} holds no frames.")
    if len({tuple(by_numbers(file)[::2]) for file in files}) > 1:
        raise ValueError(f"The pictures in {folder} are not numbered alike, so their order is unclear. Give a list.")
    return [str(file) for file in sorted(files, key=by_numbers)]


def _order(kind: str, argument: Any, count: int) -> Int[np.ndarray, " frame"]:
    order = np.arange(count)
    if kind == "reversed":
        return order[::-1]
    if kind == "frozen":
        return np.full(count, count // 2 if argument is None else _checked(argument, count))
    rng = np.random.default_rng(argument)
    # A shuffle that changes nothing would be no counterfactual.
    while count > 1 and np.all(order == np.arange(count)):
        order = rng.permutation(count)
    return order


def _checked(frames: Any, count: int) -> Int[np.ndarray, "..."]:
    numbers = np.asarray(frames)
    if numbers.dtype.kind != "i" or np.any((numbers < -count) | (numbers >= count)):
        raise ValueError(f"The clip has the frames 0 to {count - 1}, and no frame {brief(frames)}.")
    return numbers


@lru_cache(maxsize=16)
def _grey(size: tuple[int, int]) -> Image.Image:
    return Image.new("RGB", size, "grey")
