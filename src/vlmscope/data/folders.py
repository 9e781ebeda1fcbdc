"""A folder of pictures, whose subfolders name the splits and labels, or whose metadata files describe them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vlmscope.data.columns import IMAGE_COLUMNS, Columns, column_key, first_of, from_records, side_of, standard_names
from vlmscope.data.conversions import refuse_annotations
from vlmscope.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from vlmscope.data.maps import is_map, listed, map_path
from vlmscope.data.picture_paths import locate

_METADATA = {"metadata.csv", "metadata.jsonl", "metadata.json", "metadata.tsv", "metadata.parquet"}
_KINDS_OF_FILE = re.compile(r"(jpeg)?images|imgs|rgb|masks|labels|annotations|depths?|segmentations?(class|object)?")


def folder_columns(root: Path, read_file: Callable[[Path], Columns], names: list[str] | None) -> Columns:
    """`names` has one for each level of folders, if the user has said what those are."""
    files = list(_files(root, ()))
    if not names:
        refuse_annotations(files)
    pictures = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES]
    if not pictures:
        raise ValueError(f"{root} holds no images or videos.")
    tables = [file for file in files if file.name.lower() in _METADATA]
    if not tables:
        videos = [file for file in pictures if file.suffix.lower() in VIDEO_SUFFIXES]
        stills = [file for file in pictures if videos and file.suffix.lower() not in {*VIDEO_SUFFIXES, ".gif"}]
        if stills:
            raise ValueError(
                f"{root} holds both videos and pictures, such as {videos[0]} and {stills[0]}. Keep them apart."
            )
        return {"video" if videos else "image": list(map(str, pictures))} | _from_paths(
            pictures, root, names, labelled=True
        )

    columns = from_records([row for table in tables for row in _described(table, read_file(table))], root)
    mentioned = {one for cells in columns.values() for cell in cells for one in listed(cell) if isinstance(one, str)}
    missed = [file for file in pictures if str(file) not in mentioned]
    if missed:
        raise ValueError(
            f"{missed[0]} and {len(missed) - 1} other pictures have no row in {tables[0].name}. Add their rows, or to "
            "leave them out, read that file instead of the folder."
        )
    firsts = [Path(listed(cell)[0]) for cell in columns["image"] if cell]
    if len(firsts) < len(columns["image"]) or not all(file.is_relative_to(root) for file in firsts):
        return columns
    return _from_paths(firsts, root, names, labelled="label" not in columns) | columns


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """List the files in order, through symbolic links but not around a loop of them, and without hidden ones."""
    real = folder.resolve()
    if real not in above:
        for entry in sorted(folder.iterdir()):
            if not entry.name.startswith((".", "__MACOSX")):
                yield from _files(entry, (*above, real)) if entry.is_dir() else [entry]


def _described(table: Path, columns: Columns) -> list[dict[str, Any]]:
    """Return a metadata file's rows, with the paths in them, which start at its own folder, made absolute."""
    name = first_of(IMAGE_COLUMNS, columns)
    if name is None:
        raise ValueError(f"{table} has no 'file_name' column. Its columns are {list(columns)}.")
    columns["image"] = [locate(cell, table.parent) for cell in columns.pop(name)]

    def absolute(cell: Any) -> Any:
        is_file = isinstance(cell, str) and is_map(cell) and map_path(cell, str(table.parent)).exists()
        return str(map_path(cell, str(table.parent))) if is_file else cell

    return [dict(zip(columns, map(absolute, row), strict=True)) for row in zip(*columns.values(), strict=True)]


def _from_paths(pictures: list[Path], root: Path, names: list[str] | None, labelled: bool) -> Columns:
    """Take the `split` from a level that is named for splits, and the `label` from the only other that varies."""
    folders = [file.relative_to(root).parts[:-1] for file in pictures]
    odd = [file for file, parents in zip(pictures, folders, strict=True) if len(parents) != len(folders[0])]
    if odd and (labelled or names):
        raise ValueError(f"{pictures[0]} and {odd[0]} lie at different depths in {root}, so their labels are unclear.")
    levels = [list(level) for level in zip(*folders, strict=False)]
    if names:
        if len(names) != len(levels):
            raise ValueError(f"{root} has {len(levels)} levels of folders, and names has {len(names)}.")
        return dict(zip(standard_names(names, root), levels, strict=True))

    split = next((level for level in levels if _names_splits(level)), None)
    varying = [level for level in levels if level is not split and len(set(level)) > 1] if labelled else []
    doubt = _doubt_about_classes(varying)
    if doubt:
        guessed = [f"level_{number}" for number in range(1, len(levels) + 1)]
        guessed = ["split" if level is split else name for name, level in zip(guessed, levels, strict=True)]
        guessed[max(number for number, level in enumerate(levels) if level is varying[-1])] = "label"
        raise ValueError(
            f"The folders in {root} are not plainly classes, since {doubt}. Read a manifest or one of the folders, or "
            f"say what each level of folders is, as in names={guessed}."
        )
    return ({"split": split} if split else {}) | ({"label": varying[0]} if varying else {})


def _doubt_about_classes(varying: list[list[str]]) -> str | None:
    if len(varying) > 1:
        return f"they vary at several levels, as in {'/'.join(level[0] for level in varying)}"
    names = sorted(set(varying[0])) if varying else []
    if len(set(map(side_of, names)) - {None}) > 1:
        return f"{next(name for name in names if not side_of(name))!r} stands beside folders that are named for splits"
    kinds = [name for name in names if _KINDS_OF_FILE.fullmatch(column_key(name))]
    if kinds:
        return f"{kinds[0]!r} is a kind of file"
    return None


def _names_splits(level: list[str]) -> bool:
    """`bus` and `train` are classes, as are `goods train` and `steam train`."""
    sides = [side_of(name) for name in set(level)]
    return None not in sides and (len(set(sides)) > 1 or len(sides) == 1)
