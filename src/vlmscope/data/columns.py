"""Columns under their standard names, and the names that tables usually give to pictures, questions and splits."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

Columns = dict[str, list[Any]]

# In each list, the first name that a table has is the one that counts.
IMAGE_COLUMNS = [
    "image", "images", "image_path", "image_file", "file_name", "filename", "file_path", "filepath", "path", "file",
    "image_name", "image_filename", "image_paths", "imagepath", "img", "imgs", "img_path", "img_file", "img_name",
    "picture", "photo", "image_url", "img_url",
]  # fmt: skip
VIDEO_COLUMNS = ["video", "videos", "video_path", "video_file", "video_name", "video_filename", "clip", "clip_path"]
VIDEO_ID_COLUMNS = ["video_id", "videoid", "vid", "clip_id"]
IMAGE_ID_COLUMNS = ["image_id", "img_id", "imageid", "index", "id"]
"""These hold a file's name without its suffix."""
QUESTION_COLUMNS = ["prompt", "question", "query", "problem", "instruction", "text"]
MAP_NAMES = re.compile(r"mask|depth|seg|panoptic|label|annot|normal|disparity|(^|_)(maps?|gt|truth|target)($|_)")
"""Pictures in a column or a folder of such a name describe other pictures, and are not for the model."""

_SIDES = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val", "dev": "val",
    "test": "test", "testing": "test",
}  # fmt: skip


def column_key(name: str) -> str:
    """Return a header's name in one spelling, however it was typed."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def format_column(name: str) -> str:
    """Return the name of the column that says in which format the boxes of the column `name` are."""
    return f"{name}_format"


def first_of(usual: list[str], names: Collection[str]) -> str | None:
    """Return the name, as it is spelled in `names`, that comes first in `usual`."""
    spelled = {column_key(name): name for name in names}
    return next((spelled[key] for key in usual if key in spelled), None)


def side_of(name: Any) -> str | None:
    """Train, val or test for a name such as `Training`, `dev` or `val2017`, and None for any other."""
    sides = {_SIDES[word] for word in re.findall("[a-z]+", str(name).lower()) if word in _SIDES}
    return sides.pop() if len(sides) == 1 else None


def standard_names(header: list[str], source: Any) -> list[str]:
    names = list(map(column_key, header))
    repeated = [name for name in names if name and names.count(name) > 1]
    if repeated:
        raise ValueError(f"{source} has more than one column named {repeated[0]!r}.")
    return names


def named(columns: Any, source: Any) -> Columns:
    names, cells = zip(*columns, strict=True) if len(columns) else ((), ())
    return dict(zip(standard_names(list(names), source), cells, strict=True))


def from_records(records: Any, source: Any) -> Columns:
    rows = [named(record.items(), source) for record in records if record]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
