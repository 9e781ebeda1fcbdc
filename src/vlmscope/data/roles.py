"""Decide which of a table's columns the model sees, and refuse one with a picture or a sound that would go unused."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vlmscope.data.cells import plain
from vlmscope.data.chats import chat_columns, take_chats
from vlmscope.data.clips import Clip
from vlmscope.data.columns import (
    IMAGE_COLUMNS,
    IMAGE_ID_COLUMNS,
    MAP_NAMES,
    VIDEO_COLUMNS,
    VIDEO_ID_COLUMNS,
    Columns,
    column_key,
    first_of,
)
from vlmscope.data.images import SOUND_SUFFIXES, VIDEO_SUFFIXES, is_url
from vlmscope.data.maps import listed
from vlmscope.data.picture_paths import embedded_map, is_picture, locate, locate_all
from vlmscope.data.questions import Table, filled, option_columns, question_column, questions, some_cells, texts_in
from vlmscope.data.video_column import filled_clips, is_one_video, is_video, located_videos, refuse_unused_window
from vlmscope.values import Column

_FURTHER_VIDEO = re.compile(r"(video|clip)_?(\d+|b)|(second|other)_(video|clip)")
_SOUND_COLUMNS = ("audio", "audios", "sound", "sounds", "speech")


class Roles(NamedTuple):
    columns: dict[str, Any]
    origins: dict[str, str]
    """For a column that was made from others, their names."""


def with_roles(table: Columns, given: dict[str, Any], folder: Path, is_root: bool) -> Roles:
    """Return the table with `image` and `prompt` columns, and with the keywords that were `given` to `Samples.read`.

    Pictures lie in `folder`, and `is_root` says whether the user named it.
    """
    table, original = dict(table), table
    media = ("image", "video")
    named = {name: given_cells(name, value, table) for name, value in given.items() if name not in media}
    origins = {name: _listing(_columns_in(value)) for name, value in given.items() if _columns_in(value)}
    kept = {name: cells for name, cells in table.items() if given.get(name, ...) is not None}
    # A video that a chat holds can be sampled only once the chat is read.
    resampling = given.get("video") if isinstance(given.get("video"), Clip) and take_chats(dict(table)) else None
    rest = {name: value for name, value in given.items() if name != "video" or not (resampling and resampling._columns)}
    videos, video_source = _take_videos(table, kept, rest, folder, is_root)
    if videos and "video" not in given:
        refuse_unused_window(kept)
    if video_source:
        origins["video"] = video_source
        kept.pop(video_source, None)
    is_by_id = is_root and not videos
    sources = [one.name for one in _columns_in(given["image"])] if "image" in given else _image_columns(kept, is_by_id)
    images = _take_images(table, sources)
    chats = take_chats(table)
    if chats:
        table = chat_columns(chats, images or [None] * len(chats), videos or [None] * len(chats)) | table
        images = table.pop("image")
        videos = _videos_of_chats(table, folder)
        if videos and resampling and resampling._columns:
            videos = filled_clips(resampling, table | {"video": videos})
        origins = dict.fromkeys(("image", "prompt", *["video"] * bool(videos)), "the messages") | origins
    has_images = any(cell is not None for cell in images or ())
    if "image" not in given:
        others = {name: cells for name, cells in kept.items() if name not in sources}
        if not has_images and not videos:
            _refuse_no_picture(others, is_root)
        origins.setdefault("image", ", ".join(sources))

    columns: dict[str, Any] = {"video": videos} if videos else {}
    if images and (has_images or not videos):
        columns["image"] = locate_all(images, folder, table.get("index"))
    if "image" in columns and "image" not in given:
        _refuse_further_pictures(others, sources, columns["image"], folder)
    elif "image" not in given and (pictured := [one for one in picture_columns(others) if not MAP_NAMES.search(one)]):
        raise ValueError(_unused_pictures(pictured[0]))
    columns |= {name: [embedded_map(plain(cell)) for cell in cells] for name, cells in table.items()}
    if "prompt" not in given and (prompts := questions({name: table[name] for name in table if name in kept or chats})):
        columns["prompt"] = prompts
        parts = [first_of(["hint"], kept), question_column(kept), *option_columns(kept)]
        origins.setdefault("prompt", "prompt" if "prompt" in original else ", ".join(filter(None, parts)))
    if given.get("video", ...) is None:
        named["video"] = None
    if given.get("image") is not None and not _columns_in(given["image"]):
        named["image"] = _below(folder, given["image"]) if is_root else given["image"]
    return Roles({name: cells for name, cells in (columns | named).items() if cells is not None}, origins)


def with_usual_names(table: Table, settled: Collection[str]) -> dict[str, Any]:
    """Name columns that were given one by one. `settled` has the user's own `image`, `video` and `prompt`."""
    columns = {
        name: given_cells(name, cells[0], table) if cells and _columns_in(cells[0]) else cells
        for name, cells in table.items()
    }
    if not {"image", "video"} & set(settled) and (name := _video_column(columns)):
        columns["video"] = columns.pop(name)
    if "image" not in settled:
        pictured = [name for name in picture_columns(columns) if name != "video"]
        # Beside a video, such a column is its track of masks.
        pictured = [name for name in pictured if "video" not in columns or not MAP_NAMES.search(name)]
        name = first_of(IMAGE_COLUMNS, pictured)
        if name:
            columns["image"] = columns.pop(name)
        elif pictured:
            raise ValueError(_unused_pictures(pictured[0]))
    if "prompt" not in settled and (prompts := questions(columns)):
        columns["prompt"] = prompts
    return columns


def given_cells(name: str, value: Any, table: Table) -> Any:
    """Return the cells of the column that a `Column` names, or of a prompt's template. Any other value stands."""
    if name == "prompt" and isinstance(value, str):
        return filled(value, table)
    if isinstance(value, Clip) and value._columns:
        return filled_clips(value, table)
    if not isinstance(value, Column):
        return value
    cells = _cells_of(value.name, table)
    if name in ("prompt", "response"):
        return [str(cell) if plain(cell) is not cell else cell for cell in cells]
    return list(map(plain, cells))


def picture_columns(table: Table) -> list[str]:
    return [
        name
        for name, cells in table.items()
        if any(is_picture(one) for cell in some_cells(cells) for one in listed(cell))
    ]


def refuse_other_media(table: Table) -> None:
    """A table of frames may name the file that each came from, under any other name than `video`."""
    for name, cells in table.items():
        files = texts_in([one for cell in some_cells(cells) for one in _paths_in(cell)])
        suffixes = {Path(text[-9:]).suffix.lower() for text in files}
        is_filled = bool(some_cells(cells))
        if suffixes & SOUND_SUFFIXES or (is_filled and column_key(name) in _SOUND_COLUMNS and not texts_in(cells)):
            raise ValueError(
                f"The column {name!r} holds sound, which would go unused, since vlmscope takes no sound. "
                f"To run without it, pass {name}=None."
            )
        is_named_so = is_filled and column_key(name) in ("video", "videos")
        if name != "video" and (is_named_so or (suffixes & VIDEO_SUFFIXES and not {"image", "video"} & table.keys())):
            raise ValueError(
                f"The column {name!r} seems to hold videos, which the model would not see. To show them, pass "
                f"video=vs.Column({name!r}). To run without them, pass {name}=None."
            )
        if "video" in table and suffixes & VIDEO_SUFFIXES and _FURTHER_VIDEO.fullmatch(column_key(name)):
            raise ValueError(
                f"The column {name!r} would go unused, since a sample takes one video. To run without it, pass "
                f"{name}=None."
            )


def _video_column(table: Table) -> str | None:
    """A table of pictures may name the video that each came from, so there only `video` itself counts."""
    holding = [
        name
        for name, cells in table.items()
        if any(is_video(one) for cell in some_cells(cells) for one in listed(cell))
    ]
    name = first_of(["video", "videos"], [name for name, cells in table.items() if some_cells(cells)])
    if name:
        return name
    if first_of(IMAGE_COLUMNS, picture_columns(table)):
        return None
    # Such a column may also hold names with no suffix, or folders of frames.
    named = first_of([name for name in VIDEO_COLUMNS if name != "clip"], table)
    return named or first_of([*VIDEO_COLUMNS, *IMAGE_COLUMNS], holding)


def _take_videos(
    table: Columns, kept: Columns, given: dict[str, Any], folder: Path, is_root: bool
) -> tuple[list[Any] | None, str | None]:
    """Return each row's video, and the name of their column, which is taken out of the table."""
    wanted = given.get("video", ...)
    if wanted is None:
        return None, None
    if isinstance(wanted, Clip) and wanted._columns:
        clips = filled_clips(wanted, table, folder)
        name = column_key(wanted.path.name) if isinstance(wanted.path, Column) else None
    elif wanted is ... or isinstance(wanted, Column):
        has_pictures = picture_columns(kept) or given.get("image") is not None
        ids = first_of(VIDEO_ID_COLUMNS, kept) if is_root and not has_pictures else None
        name = (_video_column(kept) or ids) if wanted is ... else column_key(wanted.name)
        if name is None or (wanted is ... and given.get("image") is not None and name not in ("video", "videos")):
            return None, None
        clips = located_videos(_cells_of(name, table), folder)
    else:
        is_single = isinstance(wanted, str | Path | Clip) or is_one_video(wanted)
        clips = [wanted] * len(next(iter(table.values()))) if is_single else list(wanted)
        return located_videos(clips, folder) if is_root else clips, None
    if name in ("video", "videos", *IMAGE_COLUMNS):
        del table[name]
    return clips, name


def _videos_of_chats(table: Columns, folder: Path) -> list[Any] | None:
    if "video" not in table:
        return None
    videos = located_videos(table.pop("video"), folder)
    settings = table.pop("video_settings", [None] * len(videos))
    return [Clip(video, **one) if one else video for video, one in zip(videos, settings, strict=True)]


def _paths_in(cell: Any) -> list[Any]:
    return [cell.get("path")] if isinstance(cell, Mapping) else listed(cell)


def _cells_of(name: str, table: Table) -> Any:
    found = first_of([column_key(name)], table)
    if found is None:
        raise ValueError(f"The data has no column {name!r}. Its columns are {list(table)}.")
    return table[found]


def _image_columns(table: Columns, is_root: bool) -> list[str]:
    """Return the column that has a usual name for pictures, or with a root one that names their files, if any does."""
    ids = first_of(IMAGE_ID_COLUMNS, table) if is_root and not picture_columns(table) else None
    name = first_of(IMAGE_COLUMNS, table) or ids
    return [name] if name else []


def _take_images(table: Columns, names: list[str]) -> list[Any] | None:
    """Take their columns out of the table, since a cell can be a whole file. Numbers that name files stay."""
    cells = [_cells_of(name, table) for name in names]
    taken = set(map(column_key, names)).intersection(picture_columns(table))
    for name in [*taken, first_of(IMAGE_COLUMNS, table) or ""]:
        table.pop(name, None)
    if len(cells) < 2:
        return list(cells[0]) if cells else None
    return [[one for cell in row for one in listed(cell)] or None for row in zip(*cells, strict=True)]


def _refuse_no_picture(table: Columns, is_root: bool) -> None:
    refuse_other_media(table)
    pictured = picture_columns(table)
    if pictured:
        raise ValueError(_unused_pictures(pictured[0]))
    if not is_root and (ids := first_of(IMAGE_ID_COLUMNS, table)):
        raise ValueError(
            f"The table has no column of pictures. If {ids!r} holds their files' names, pass their folder as root=. "
            "For text alone, pass image=None."
        )
    raise ValueError(
        f"The table has no column of pictures, so the model would see none. Its columns are {list(table)}. If one "
        "holds their files' names, pass image=vs.Column(NAME) and their folder as root=."
        " For text alone, pass image=None."
    )


def _refuse_further_pictures(others: Columns, sources: list[str], images: list[Any], folder: Path) -> None:
    further = [
        name
        for name in picture_columns(others)
        if not MAP_NAMES.search(name) and _has_other_picture(name, others[name], images, folder)
    ]
    if further and sources:
        columns = [f"vs.Column({name!r})" for name in (*sources, *further)]
        raise ValueError(
            f"The column {further[0]!r} seems to hold pictures, which the model would not see. To show them, pass "
            f"image=[{', '.join(columns)}]. If they are masks or the like, pass image={columns[0]}."
        )
    if further:
        raise ValueError(f"The messages do not show the pictures in {further[0]!r}. To go on, pass {further[0]}=None.")


def _has_other_picture(name: str, cells: list[Any], images: list[Any], folder: Path) -> bool:
    """A table may also say where its picture came from: its address, or the path that an embedded picture once had."""
    rows = [None if cell is None else (cell, own) for cell, own in zip(cells, images, strict=True)]
    for cell, own in some_cells(rows):
        for picture in filter(is_picture, listed(locate(cell, folder))):
            if not isinstance(picture, str):
                return True
            is_origin = name.endswith("url") if is_url(picture) else not Path(picture).is_file()
            if not is_origin and picture not in (one for one in listed(own) if isinstance(one, str)):
                return True
    return False


def _unused_pictures(name: str) -> str:
    return (
        f"The column {name!r} seems to hold pictures, which the model would not see. Say which it should see, "
        f"as in image=vs.Column({name!r}). For text alone, pass image=None."
    )


def _columns_in(value: Any) -> list[Column]:
    if isinstance(value, Clip):
        return list(value._columns.values())
    return [part for part in (value if isinstance(value, list | tuple) else [value]) if isinstance(part, Column)]


def _listing(columns: list[Column]) -> str:
    return ", ".join(column_key(column.name) for column in columns)


def _below(folder: Path, images: Any) -> Any:
    if isinstance(images, str | Path):
        return str(folder / images)
    is_column = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 1
    return [_below(folder, cell) for cell in images] if is_column else images
