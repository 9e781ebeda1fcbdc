"""The folder that an export goes to. Only an earlier export is ever replaced, by the list of its own files."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

FILE_LIST = "vlmscope_export.json"
FILE_LIST_VERSION = 1


def require_free(folder: Path, source: str, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a checkpoint is a folder.")
    if source and Path(source).resolve() == folder.resolve():
        raise ValueError(f"{folder} holds the model that was edited. Save to another folder.")
    if not folder.exists() or not any(folder.iterdir()):
        return
    if not (folder / FILE_LIST).is_file():
        raise FileExistsError(f"{folder} holds files that are no earlier export. Save to a new or an empty folder.")
    if not overwrite:
        raise FileExistsError(f"{folder} holds an earlier export. To replace that, pass overwrite=True.")


def move(draft: Path, folder: Path) -> None:
    """Replace the folder's earlier export, and leave its other files alone."""
    folder.mkdir(exist_ok=True)
    present = _files_in(folder)
    written = _files_in(draft) | {FILE_LIST}
    earlier = set(json.loads((folder / FILE_LIST).read_bytes())["files"]) if FILE_LIST in present else set()
    in_the_way = (present - earlier) & written
    if in_the_way:
        raise FileExistsError(f"{folder / min(in_the_way)} is not part of the earlier export, and would be replaced.")

    (draft / FILE_LIST).write_text(json.dumps({"version": FILE_LIST_VERSION, "files": sorted(written)}, indent=1))
    # Left behind, any of the earlier files might be loaded in place of a new one.
    for name in present & earlier:
        (folder / name).unlink()
    for name in written:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft / name, folder / name)


def _files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
