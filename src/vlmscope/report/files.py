"""What every page has in common: its template's frame, and a JSON file of its numbers beside it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from vlmscope.fit.stats import Estimate


def rendered(template: str, summary: dict[str, Any], numbers: str, **contents: Any) -> str:
    """Return a page, which names the file `numbers` as the one that has its summary."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("vlmscope.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    versions = json.loads(summary["versions"])
    page = templates.get_template(f"{template}.html.j2")
    return page.render(summary=summary, versions=versions, numbers=numbers, **contents)


def write_beside(
    folder: Path, page_name: str, page: str, numbers_name: str, summary: dict[str, Any], say: Callable[[str], None]
) -> Path:
    """Write a page and its numbers. Earlier ones that differ are moved out of the way, and not lost."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = json.dumps(summary, indent=1, allow_nan=False).encode()
    earlier = [file for file in (folder / numbers_name, folder / page_name) if file.exists()]
    if earlier and earlier[0].read_bytes() != numbers:
        kept = next(path for number in count(1) if not (path := folder / "earlier" / str(number)).exists())
        kept.mkdir(parents=True)
        for file in earlier:
            file.rename(kept / file.name)
        say(f"Moved the report of another study to {kept}")
    (folder / numbers_name).write_bytes(numbers)
    (folder / page_name).write_text(page, encoding="utf-8")
    return folder / page_name


def plain(value: Any) -> Any:
    """Strict JSON, in which an undefined number is null."""
    match value:
        case Estimate():
            return plain(value._asdict())
        case np.ndarray() | np.generic():
            return plain(value.tolist())
        case dict():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case float():
            return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)
