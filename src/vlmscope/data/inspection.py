"""Find every fault in a table's pictures and masks at once, before a model runs."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from vlmscope.data.images import fingerprint, image_size, orientation
from vlmscope.data.maps import is_map, lies_as_stored, listed, maps_in, open_map

_MOST_LISTED = 50
_MAP_WORDS = ("mask", "depth", "disparity", "segment")
T = TypeVar("T")


def for_each_row(rows: int, work: Callable[[int], T], what: str) -> list[T]:
    def attempt(row: int) -> Any:
        try:
            return work(row)
        except (OSError, ValueError) as error:
            return error

    with ThreadPoolExecutor(1 if rows < 16 else None) as pool:
        found = list(pool.map(attempt, range(rows)))
    if faults := [(row, error) for row, error in enumerate(found) if isinstance(error, Exception)]:
        lines = [f"  sample {row}: {error}" for row, error in faults[:_MOST_LISTED]]
        lines += [f"  and samples {', '.join(str(row) for row, _ in faults[_MOST_LISTED:])}"] * (
            len(faults) > len(lines)
        )
        kind = FileNotFoundError if isinstance(faults[0][1], FileNotFoundError) else ValueError
        raise kind("\n".join([f"{what} are missing or unreadable in {len(faults)} of {rows} samples:", *lines]))
    return found


def sizes_of(pictures: list[Any]) -> tuple[tuple[int, int], ...]:
    """A file is also decoded, since one that is cut short has a sound header."""
    for picture in pictures:
        if isinstance(picture, str | bytes) or hasattr(picture, "is_file"):
            fingerprint(picture)
    return tuple(map(image_size, pictures))


def check_maps(data: Any, sizes: list[Any]) -> None:
    for name, cells in data.columns.items():
        if any(word in name for word in _MAP_WORDS) and any(map(is_map, cells)):
            _check_column(data, name, sizes)


def _check_column(data: Any, name: str, sizes: list[Any]) -> None:
    def lie(row: int) -> str:
        if not (cell := listed(data.cells(name)[row])):
            return ""
        maps_in(data, name, row, sizes[row], "map")
        picture, (width, height) = data.pictures(row)[0], sizes[row][0]
        if orientation(picture) > 4 and width != height:
            return "stored" * lies_as_stored(open_map(cell[0], data.root), sizes[row][0], picture)
        return "unclear" * (orientation(picture) > 1)

    found = for_each_row(len(data), lie, f"The files in column {name!r}")
    if "stored" in found and "unclear" in found:
        raise ValueError(
            f"In column {name!r}, the map of sample {found.index('stored')} ignores its photograph's EXIF rotation. "
            f"That of sample {found.index('unclear')} may too, and its shape cannot tell. Save the maps upright."
        )
