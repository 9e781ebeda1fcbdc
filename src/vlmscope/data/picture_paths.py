"""From a table's cell to the picture that it means. Only `download` touches the network."""

from __future__ import annotations

import ast
import binascii
import hashlib
import io
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
from PIL import Image

from vlmscope.data.images import IMAGE_SUFFIXES, is_url

_MOST_DOWNLOADED = 100_000_000
# A data URI, or the first bytes of a JPEG, PNG, GIF, WebP, BMP or TIFF file in base64.
_EMBEDDED = re.compile(
    r"data:image/[\w.+-]+;base64,|(?=(/9j/|iVBORw0K|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/]{40})(?![^.]{0,300}\.)"
)


def is_picture(cell: Any) -> bool:
    """Say whether a cell looks like a picture, or the name of one."""
    if isinstance(cell, Mapping):
        return cell.keys() >= {"bytes", "path"}
    if not isinstance(cell, str | Path):
        return isinstance(cell, Image.Image | bytes) or getattr(cell, "ndim", 0) == 3
    text = str(cell).strip()
    return bool(_EMBEDDED.match(text)) or ("." in text and text[text.rindex(".") :].lower() in IMAGE_SUFFIXES)


def locate_all(cells: Sequence[Any], root: Path, index: Sequence[Any] | None = None) -> list[Any]:
    """Return a column's pictures. A cell that names no file may be the `index` of a row with an embedded picture, as in
    VLMEvalKit, or a file's name without its suffix."""
    located = [locate(cell, root) for cell in cells]
    embedded = {
        _name(key): picture
        for key, picture in zip(index or (), located, strict=False)
        if isinstance(picture[0] if isinstance(picture, list) and picture else picture, bytes)
    }
    by_stem: dict[str, list[Path]] | None = None
    for row, (cell, path) in enumerate(zip(cells, located, strict=True)):
        if not isinstance(path, str) or is_url(path) or is_picture(path) or len(path) > 1000 or Path(path).is_file():
            continue
        if _name(cell) in embedded:
            located[row] = embedded[_name(cell)]
            continue
        by_stem = _by_stem(root) if by_stem is None else by_stem
        files = by_stem.get(_name(cell), [])
        if len(files) > 1:
            raise ValueError(f"The picture {cell!r} of sample {row} could be {files[0]} or {files[1]}.")
        located[row] = str(files[0]) if files else path
    return located


def locate(cell: Any, root: Path) -> Any:
    if isinstance(cell, list | tuple):
        return [locate(item, root) for item in cell]
    if isinstance(cell, Mapping) and cell.keys() >= {"bytes", "path"}:
        return cell["bytes"] or locate(cell["path"], root)
    if not isinstance(cell, str | Path | int | float):
        return cell
    text = str(cell).strip()
    if text.startswith(("['", '["')):  # A list, as pandas writes it into a cell.
        with suppress(ValueError, SyntaxError):
            return locate(ast.literal_eval(text), root)
    embedded = _EMBEDDED.match(text)
    if embedded:
        try:
            return b64decode(text[embedded.end() :] + "==")
        except binascii.Error:
            raise ValueError(f"The picture that begins {text[:40]!r} is cut short, or is not base64.") from None
    text = url2pathname(urlsplit(text).path) if text.startswith("file:///") else text
    return text if is_url(text) else str(root / text.replace("\\", "/")) if text else None


def _by_stem(root: Path) -> dict[str, list[Path]]:
    """Return a folder's pictures by name. COCO_val2014_000000000042.jpg also goes by 42."""
    exact: dict[str, list[Path]] = {}
    numbered: dict[str, list[Path]] = {}
    for file in sorted(root.iterdir()):
        if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith("."):
            exact.setdefault(_name(file.stem), []).append(file)
            padded = re.fullmatch(r"COCO_\w+_(\d{12})", file.stem)
            if padded:
                numbered.setdefault(_name(padded[1]), []).append(file)
    return numbered | exact


def _name(cell: Any) -> str:
    """Return a name that is the same for 42, 42.0 and 000042."""
    text = str(cell).strip()
    number = re.fullmatch(r"0*(\d+)(\.0)?", text)
    return number[1] if number else text


def embedded_map(cell: Any) -> Any:
    """Return a mask that a dataset stores as it stores an image."""
    if isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}:
        with suppress(OSError):  # Audio is stored that way too.
            return Image.open(io.BytesIO(cell["bytes"])) if cell["bytes"] else cell["path"]
    return cell


def download(cell: Any, folder: Path) -> Any:
    """Replace each URL by its file in `folder`, which is fetched once."""
    if isinstance(cell, list | tuple):
        return [download(item, folder) for item in cell]
    if not is_url(cell):
        return cell
    path = folder / hashlib.sha256(cell.encode()).hexdigest()[:24]
    if not path.exists():
        content = bytearray()
        try:
            with httpx.stream("GET", cell, follow_redirects=True, timeout=60) as response:
                for chunk in response.raise_for_status().iter_bytes():
                    content += chunk
                    if len(content) > _MOST_DOWNLOADED:
                        raise ValueError(f"{cell} is past the limit of {_MOST_DOWNLOADED // 10**6} MB.")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise OSError(f"Cannot download {cell}: {str(error).partition(chr(10))[0]}") from None
        folder.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(content)
        path.with_suffix(".part").replace(path)
    return str(path)
