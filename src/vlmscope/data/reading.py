"""The steps of `Samples.read` that concern the pictures' files."""

from __future__ import annotations

import os
from itertools import islice
from pathlib import Path
from typing import Any

from vlmscope.data.maps import listed

_FOLDERS_SEARCHED = 2000


def root_of(given: str | Path | None, beside: Path) -> Path:
    """A relative folder is looked for in the working directory, and then beside the manifest."""
    if given is None:
        return beside
    for folder in (Path(given).expanduser().absolute(), beside / given):
        if folder.is_dir():
            return folder
    raise FileNotFoundError(f"The folder of pictures {given} does not exist.")


def rows_to_keep(images: list[Any], without_picture: str | None) -> list[int]:
    if without_picture not in (None, "keep", "drop"):
        raise ValueError(f"without_picture is 'keep' or 'drop', not {without_picture!r}.")
    pictured = [row for row, cell in enumerate(images) if any(one is not None for one in listed(cell))]
    if without_picture is None and len(pictured) < len(images):
        first = min(set(range(len(images))) - set(pictured))
        raise ValueError(
            f"{len(images) - len(pictured)} of the {len(images)} rows have no picture, first sample {first}. To leave "
            "them out, pass without_picture='drop'. To have the model answer them blind, pass without_picture='keep'."
        )
    return pictured if without_picture == "drop" else list(range(len(images)))


def advice_on_missing(images: tuple[Any, ...], root: Path, folder: Path) -> str:
    """Say which root would help. None can if the paths are absolute, or if other pictures were found."""
    paths = [Path(one) for cell in images for one in listed(cell) if isinstance(one, str | Path)]
    if not all(path.is_relative_to(root) for path in paths) or any(map(os.path.isfile, paths)):
        return ""
    wanted = paths[0].relative_to(root)
    for candidate, _, _ in islice(os.walk(folder), _FOLDERS_SEARCHED):
        if os.path.isfile(Path(candidate, wanted)):  # noqa: PTH113 - it takes a name of any length
            return f"\nThe pictures lie in another folder. Pass root={candidate!r}."
    return f"\nIf the pictures lie in another folder, pass the one that holds {wanted!s:.200} as root=."
