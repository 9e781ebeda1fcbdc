"""Make clips of a table's `video` column, whatever form its cells have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmscope.data.cells import plain
from vlmscope.data.clips import Clip
from vlmscope.data.columns import column_key, first_of
from vlmscope.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_url
from vlmscope.data.picture_paths import is_picture, locate
from vlmscope.data.questions import Table
from vlmscope.values import is_missing, unquoted

_RATE_COLUMNS = ["fps", "frame_rate", "framerate"]


def is_video(cell: Any) -> bool:
    """Whether a cell is a video, or the name of one. A GIF may as well be a picture, so it does not count."""
    if isinstance(cell, Mapping):
        return is_video(cell.get("path"))
    if isinstance(cell, str | Path):
        return Path(str(cell).strip()[-9:]).suffix.lower() in VIDEO_SUFFIXES
    return isinstance(cell, Clip) or getattr(cell, "ndim", 0) == 4


def is_one_video(cells: Any) -> bool:
    """Whether an array or a list is the frames of one video, and not a column of videos."""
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
    for argument, column in template.columns.items():
        if (name := first_of([column_key(column.name)], table)) is None:
            raise ValueError(f"The data has no column {column.name!r}. Its columns are {list(table)}.")
        columns[argument] = table[name]
    if folder and "path" in columns:
        columns["path"] = located_videos(columns["path"], folder)

    clips: list[Clip | None] = []
    for cells in zip(*columns.values(), strict=True):
        given: dict[str, Any] = {
            name: None if is_missing(cell) else plain(cell) for name, cell in zip(columns, cells, strict=True)
        }
        if "times" in given:
            given["times"] = unquoted(given["times"])
        source = given.get("path", template.path)
        if isinstance(source, Clip):
            given |= _kept_from(source, template)
        clips.append(None if source is None else replace(template, **given))
    return clips


def located_videos(cells: Any, folder: Path) -> list[Any]:
    """A cell that names no file may be a video's name without its suffix."""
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


def _kept_from(earlier: Clip, template: Clip) -> dict[str, Any]:
    """A clip that is sampled anew keeps its source, and frames keep their rate."""
    if earlier.changes:
        raise ValueError("A clip whose frames were reordered or blanked cannot be sampled anew. Sample it first.")
    is_file = isinstance(earlier.path, str) and not Path(earlier.path).is_dir()
    return {"path": earlier.path} | ({} if is_file or template.fps is not None else {"fps": earlier.fps})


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
