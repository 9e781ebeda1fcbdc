"""Make clips of a table's `video` column, whatever form its cells have."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlmscope.data.cells import plain
from vlmscope.data.clips import PACED, Clip
from vlmscope.data.columns import column_key, first_of
from vlmscope.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_url
from vlmscope.data.picture_paths import is_picture, locate
from vlmscope.data.questions import Table
from vlmscope.values import is_missing, unquoted

_RATE_COLUMNS = ["fps", "frame_rate", "framerate"]


def is_video(cell: Any) -> bool:
    """Say whether a cell is a video, or the name of one. A GIF may as well be a picture, so it does not count."""
    if isinstance(cell, Mapping):
        return is_video(cell.get("path"))
    if isinstance(cell, str | Path):
        return Path(str(cell).strip()[-9:]).suffix.lower() in VIDEO_SUFFIXES
    return isinstance(cell, Clip) or getattr(cell, "ndim", 0) == 4


def is_one_video(cells: Any) -> bool:
    """Say whether an array or a list is the frames of one video, and not a column of videos."""
    if getattr(cells, "ndim", 1) > 1:
        return cells.ndim <= 4
    return isinstance(cells, list | tuple) and bool(cells) and all(map(_is_still, cells))


def clips_of(table: Table) -> tuple[Clip | None, ...]:
    """Frames that are no `Clip` yet take their rate from the table's `fps`. A file knows its own."""
    clips = []
    rate_column = first_of(_RATE_COLUMNS, table)
    for row, cell in enumerate(table["video"]):
        try:
            clips.append(_as_clip(cell, table[rate_column][row] if rate_column else None))
        except (ValueError, TypeError) as error:
            raise type(error)(f"In the video of sample {row}: {error}") from None
    return tuple(clips)


def filled_clips(template: Clip, table: Table, folder: Path | None = None) -> list[Clip | None]:
    """Return a clip for each row, with each `Column` among its arguments replaced by the row's cell."""
    columns = {}
    for argument, column in template._columns.items():
        name = first_of([column_key(column.name)], table)
        if name is None:
            raise ValueError(f"The data has no column {column.name!r}. Its columns are {list(table)}.")
        columns[argument] = table[name]
    if folder and "path" in columns:
        columns["path"] = located_videos(columns["path"], folder)

    clips: list[Clip | None] = []
    rate_column = first_of(_RATE_COLUMNS, table)
    for row, cells in enumerate(zip(*columns.values(), strict=True)):
        wanted = template._field_values()
        wanted |= {name: None if is_missing(cell) else plain(cell) for name, cell in zip(columns, cells, strict=True)}
        wanted["times"] = unquoted(wanted["times"])
        source = wanted["path"]
        is_file = isinstance(source, str | Path) and not Path(source).is_dir()
        if rate_column and not (source is None or is_file or isinstance(source, Clip) or "fps" in columns):
            source = _as_clip(source, table[rate_column][row])
        if isinstance(source, Clip):
            clips.append(_sampled_anew(source, wanted))
        else:
            clips.append(None if source is None else Clip(**wanted))
    return clips


def located_videos(cells: Any, folder: Path) -> list[Any]:
    """Find each row's video. A cell that names no file may be a video's name without its suffix."""
    located = []
    for cell in cells:
        if isinstance(cell, Mapping) and cell.get("bytes"):
            raise ValueError("The table holds its videos' bytes. Save them as files, and give their paths.")
        path = locate(cell["path"] if isinstance(cell, Mapping) else plain(cell), folder)
        if isinstance(path, str) and not is_url(path) and not Path(path).exists():
            names = (f"{path}{suffix}" for kind in sorted(VIDEO_SUFFIXES | {".gif"}) for suffix in (kind, kind.upper()))
            files = [Path(name) for name in names if Path(name).is_file()]
            if any(not file.samefile(files[0]) for file in files):
                raise ValueError(f"The video {cell!r} could be {files[0]} or {files[-1]}.")
            path = str(files[0]) if files else path
        located.append(path)
    return located


def _sampled_anew(earlier: Clip, wanted: dict[str, Any]) -> Clip:
    """Return another choice of a clip's frames, from the same source and by default the same stretch of it."""
    if any(kind != PACED for kind, _ in earlier.changes):
        raise ValueError("A clip whose frames were reordered or blanked cannot be sampled anew. Sample it first.")
    window = {name: getattr(earlier, name) for name in ("start", "end") if wanted[name] is None}
    wanted = wanted | window | {"path": earlier.path}
    if isinstance(earlier.path, str) and not Path(earlier.path).is_dir():
        return Clip(**wanted)
    if earlier.fps is None:
        raise ValueError("Frames that have times and no rate cannot be sampled anew. Give only those that you want.")
    if wanted["fps"] is not None:
        # The `fps` of frames is their own rate, so another is given as times.
        end = wanted["end"] or earlier._frames.duration
        wanted["times"] = np.arange(wanted["start"] or 0, end - 1e-6, 1 / wanted["fps"])
    return Clip(**wanted | {"fps": earlier.fps})


def refuse_unused_window(table: Table) -> None:
    """Such columns may say which part of a video a question is about, or may be its answer."""
    start, end = (first_of([name, f"{name}_time", f"video_{name}"], table) for name in ("start", "end"))
    if start and end:
        raise ValueError(
            f"The columns {start!r} and {end!r} may mark a part of each video. To show only that, pass video=vs.Clip("
            f"vs.Column('video'), start=vs.Column({start!r}), end=vs.Column({end!r})). To show all of it, pass "
            f"{start}=None."
        )


def _is_still(cell: Any) -> bool:
    is_gif = isinstance(cell, str | Path) and str(cell).lower().endswith(".gif")
    return is_picture(cell) and not is_gif


def _as_clip(cell: Any, rate: Any) -> Clip | None:
    if isinstance(cell, list | tuple) and not is_one_video(cell):
        if len(cell) > 1:
            raise ValueError("a sample takes one video, and this has several.")
        return _as_clip(cell[0], rate) if cell else None
    if isinstance(cell, Clip) or is_missing(cell):
        return cell if isinstance(cell, Clip) else None
    if isinstance(cell, str | Path) and not Path(cell).is_dir():
        if Path(cell).suffix.lower() in IMAGE_SUFFIXES - {".gif"}:
            raise ValueError(f"{cell} is a picture. Give it as image=, or a list of frames as vs.Clip(frames, fps=2).")
        return Clip(cell)
    return Clip(cell, fps=None if is_missing(rate) else plain(rate))
