"""From a table's cell to the picture that it means. Only `download` touches the network."""

from __future__ import annotations

import hashlib
import io
import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
from PIL import Image

from vlmscope.data.images import is_url

_MOST_DOWNLOADED = 100_000_000


def locate(cell: Any, root: Path) -> Any:
    if isinstance(cell, list | tuple):
        return [locate(item, root) for item in cell]
    if isinstance(cell, Mapping) and cell.keys() >= {"bytes", "path"}:
        return cell["bytes"] or locate(cell["path"], root)
    if not isinstance(cell, str | Path | int | float):
        return cell
    text = str(cell).strip()
    if embedded := re.match(r"data:image/[\w.+-]+;base64,", text):
        return b64decode(text[embedded.end() :])
    text = url2pathname(urlsplit(text).path) if text.startswith("file:///") else text
    return text if is_url(text) else str(root / text.replace("\\", "/")) if text else None


def embedded_map(cell: Any) -> Any:
    """A mask that a dataset stores as it stores an image."""
    if isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}:
        with suppress(OSError):  # Audio is stored that way too.
            return Image.open(io.BytesIO(cell["bytes"])) if cell["bytes"] else cell["path"]
    return cell


def download(cell: Any, folder: Path) -> Any:
    """With each URL replaced by its file in `folder`, which is fetched once."""
    if isinstance(cell, list | tuple):
        return [download(item, folder) for item in cell]
    if not is_url(cell):
        return cell
    if not (path := folder / hashlib.sha256(cell.encode()).hexdigest()[:24]).exists():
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
