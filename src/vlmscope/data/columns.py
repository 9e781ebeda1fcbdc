"""Columns under their standard names."""

from __future__ import annotations

import re
from typing import Any

IMAGE_COLUMNS = ["image", "images", "image_path", "image_file", "file_name", "filename", "file_path", "filepath",
                 "path", "file"]  # fmt: skip


def column_key(name: str) -> str:
    """A header's name, however it was typed."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def image_column(names: list[str]) -> str | None:
    return next((name for name in IMAGE_COLUMNS if name in names), None)


def standard_names(header: list[str], path: Any) -> list[str]:
    names = list(map(column_key, header))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path} has more than one column named {repeated[0]!r}.")
    return names


def named(columns: Any, source: Any) -> dict[str, list[Any]]:
    names, cells = zip(*columns, strict=True) if len(columns) else ((), ())
    return dict(zip(standard_names(list(names), source), cells, strict=True))


def from_records(records: Any, source: Any) -> dict[str, list[Any]]:
    rows = [named(record.items(), source) for record in records if record]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
