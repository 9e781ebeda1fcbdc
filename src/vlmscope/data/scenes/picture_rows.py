"""Gather rows whose pictures are made one by one: in memory, or as files."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlmscope.data.clips import Clip
from vlmscope.data.samples import Samples

Row = dict[str, Any]
_MOST_BYTES = 4e9


def collect(rows: Iterable[Row], size: float = 0, folder: str | Path | None = None) -> Samples:
    """`size` is about how many bytes they would take in memory."""
    if folder is None and size > _MOST_BYTES:
        raise ValueError(
            f"These pictures would take {size / 1e9:.1f} GB of memory, and the limit is {_MOST_BYTES / 1e9:.0f} GB. "
            "Pass folder= to keep them as files."
        )
    if folder is not None:
        home = Path(folder).expanduser().absolute()
        home.mkdir(parents=True, exist_ok=True)
        rows = ({name: _filed(cell, home) for name, cell in row.items()} for row in rows)
    made = list(rows)
    if not made:
        raise ValueError("There are no samples: ask for at least one.")
    return Samples(**{name: [row[name] for row in made] for name in made[0]})


def _filed(cell: Any, folder: Path) -> Any:
    """A file is named for its content, so sets can share a folder and none overwrites another."""
    if isinstance(cell, list):
        return [_filed(part, folder) for part in cell]
    if isinstance(cell, Clip):
        return replace(cell, path=_filed(list(cell.path), folder))
    buffer = io.BytesIO()
    if isinstance(cell, Image.Image):
        suffix = "png"
        cell.save(buffer, suffix, compress_level=1)
    elif isinstance(cell, np.ndarray):
        np.save(buffer, cell)
        suffix = "npy"
    else:
        return cell
    path = folder / f"{hashlib.sha256(buffer.getvalue()).hexdigest()[:16]}.{suffix}"
    if not (path.exists() and path.stat().st_size == buffer.tell()):
        path.write_bytes(buffer.getvalue())
    return str(path)
