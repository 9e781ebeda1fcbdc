"""A folder of pictures, whose subfolders name the splits and labels, or whose metadata files describe them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vlmscope.data.columns import IMAGE_COLUMNS, Columns, first_of, from_records, side_of
from vlmscope.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from vlmscope.data.maps import is_map, listed, map_path
from vlmscope.data.picture_paths import locate

_METADATA = {"metadata.csv", "metadata.jsonl", "metadata.json", "metadata.tsv", "metadata.parquet"}


def folder_columns(root: Path, read_file: Callable[[Path], Columns]) -> Columns:
    files = list(_files(root, ()))
    # A video is listed so that it is refused, and not passed over.
    pictures = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES]
    if not pictures:
        raise ValueError(f"{root} holds no images.")
    if not (tables := [file for file in files if file.name.lower() in _METADATA]):
        return {"image": list(map(str, pictures))} | _from_paths(pictures, root, labelled=True)

    columns = from_records([row for table in tables for row in _described(table, read_file(table))], root)
    mentioned = {one for cells in columns.values() for cell in cells for one in listed(cell) if isinstance(one, str)}
    if missed := [file for file in pictures if str(file) not in mentioned]:
        raise ValueError(
            f"{missed[0]} and {len(missed) - 1} other pictures have no row in {tables[0].name}. Add their rows, or to "
            "leave them out, read that file instead of the folder."
        )
    firsts = [Path(listed(cell)[0]) for cell in columns["image"] if cell]
    if len(firsts) < len(columns["image"]) or not all(file.is_relative_to(root) for file in firsts):
        return columns
    return _from_paths(firsts, root, labelled="label" not in columns) | columns


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """In order, through symbolic links but not around a loop of them, and without hidden files."""
    if (real := folder.resolve()) not in above:
        for entry in sorted(folder.iterdir()):
            if not entry.name.startswith((".", "__MACOSX")):
                yield from _files(entry, (*above, real)) if entry.is_dir() else [entry]


def _described(table: Path, columns: Columns) -> list[dict[str, Any]]:
    """A metadata file's rows, with the paths in them, which start at its own folder, made absolute."""
    if (name := first_of(IMAGE_COLUMNS, columns)) is None:
        raise ValueError(f"{table} has no 'file_name' column. Its columns are {list(columns)}.")
    columns["image"] = [locate(cell, table.parent) for cell in columns.pop(name)]

    def absolute(cell: Any) -> Any:
        is_file = isinstance(cell, str) and is_map(cell) and map_path(cell, str(table.parent)).exists()
        return str(map_path(cell, str(table.parent))) if is_file else cell

    return [dict(zip(columns, map(absolute, row), strict=True)) for row in zip(*columns.values(), strict=True)]


def _from_paths(pictures: list[Path], root: Path, labelled: bool) -> Columns:
    """The `split` from the level of folders that is named for splits, and the `label` from the first other level."""
    folders = [file.relative_to(root).parts[:-1] for file in pictures]
    if labelled and (
        odd := [file for file, parents in zip(pictures, folders, strict=True) if len(parents) != len(folders[0])]
    ):
        raise ValueError(f"{pictures[0]} and {odd[0]} lie at different depths in {root}, so their labels are unclear.")
    levels = [list(level) for level in zip(*folders, strict=False)]
    splits = [level for level in levels if _names_splits(level, root)][:1]
    others = [level for level in levels if level not in splits] if labelled else []
    labels = [level for level in others if len(set(level)) > 1] or others
    return ({"split": splits[0]} if splits else {}) | ({"label": labels[0]} if labels else {})


def _names_splits(level: list[str], root: Path) -> bool:
    """`bus` and `train` are classes, as are `goods train` and `steam train`."""
    sides = {name: side_of(name) for name in dict.fromkeys(level)}
    several = len(set(sides.values()) - {None}) > 1
    if several and (odd := [name for name, side in sides.items() if side is None]):
        raise ValueError(
            f"In {root}, the folder {odd[0]!r} stands beside folders that are named for splits, so it is unclear "
            "whether it is a split or a class. Move it, or rename it train, val or test."
        )
    return None not in sides.values() and (several or len(sides) == 1)
