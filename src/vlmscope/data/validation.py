"""Find every fault in a table's pictures and masks at once, before a model runs."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from vlmscope.data.images import image_size, inspected, orientation
from vlmscope.data.maps import is_map, lies_as_stored, listed, map_path, open_map
from vlmscope.views import progress_bar

_MOST_LISTED = 50
_ROWS_AT_ONCE = 256
T = TypeVar("T")


def for_each_row(rows: int, work: Callable[[int], T], what: str, progress: bool = True) -> list[T]:
    def attempt(row: int) -> Any:
        try:
            return work(row)
        except (OSError, ValueError) as error:
            return error

    results = []
    with ThreadPoolExecutor(1 if rows < 16 else None) as pool, progress_bar("Reading", rows, progress) as bar:
        for start in range(0, rows, _ROWS_AT_ONCE):  # So that Ctrl-C need not wait for them all.
            for result in pool.map(attempt, range(start, min(start + _ROWS_AT_ONCE, rows))):
                results.append(result)
                bar.update()
    faults = [(row, error) for row, error in enumerate(results) if isinstance(error, Exception)]
    if faults:
        lines = [f"  sample {row}: {error}" for row, error in faults[:_MOST_LISTED]]
        others = [str(row) for row, _ in faults[_MOST_LISTED:]]
        if others:
            lines.append(f"  and samples {textwrap.shorten(', '.join(others), 2000, placeholder=' ...')}")
        kind = FileNotFoundError if isinstance(faults[0][1], FileNotFoundError) else ValueError
        raise kind("\n".join([f"{what} are missing or unreadable in {len(faults)} of {rows} samples:", *lines]))
    return results


def sizes_of(pictures: list[Any]) -> tuple[tuple[int, int], ...]:
    """A file is also decoded, since one that is cut short has a sound header."""
    return tuple(inspected(one)[1] if isinstance(one, str | Path | bytes) else image_size(one) for one in pictures)


def check_maps(data: Any, name: str) -> None:
    def look(row: int) -> None:
        for path in (map_path(one, data.root) for one in listed(cells[row]) if isinstance(one, str | Path)):
            if not path.is_file():
                raise FileNotFoundError(f"{path} does not exist.")

    cells = data.cells(name)
    for_each_row(len(data), look, f"The files in column {name!r}")
    refuse_unclear_rotation(data, name, data.image_sizes())


def refuse_unclear_rotation(data: Any, name: str, sizes: list[Any]) -> None:
    """Refuse maps that may ignore their photographs' rotation.

    Only a sideways, oblong photograph shows whether its map does, and then other maps may too.
    """
    cells = data.cells(name)
    rows = [row for row in range(len(data)) if sizes[row] and is_map(cells[row]) and not data.clip(row)]
    tags = {row: orientation(data.pictures(row)[0]) for row in rows}
    telling = [row for row in rows if tags[row] > 4 and len(set(sizes[row][0])) > 1]
    unclear = sorted({row for row in rows if tags[row] > 1} - set(telling))
    for row in telling if unclear else ():
        try:
            array = open_map(listed(cells[row])[0], data.root)
        except (OSError, ValueError):
            continue  # That is for whoever uses the column to report.
        if lies_as_stored(array, sizes[row][0], data.pictures(row)[0]):
            raise ValueError(
                f"In column {name!r}, the map of sample {row} ignores its photograph's EXIF rotation. That of sample "
                f"{unclear[0]} may too, and its shape cannot tell. Save the maps upright."
            )
