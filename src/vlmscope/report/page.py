"""A study as a self-contained page, with its numbers beside it as JSON."""

from __future__ import annotations

import base64
import io
import json
import math
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image, ImageOps

from vlmscope.data import Samples
from vlmscope.data.images import open_image
from vlmscope.display.figures import as_png
from vlmscope.fit.stats import Estimate
from vlmscope.studies import ConceptStudy, DenseStudy, toolkit

SUMMARY_VERSION = 3
_THUMBNAIL_SIDE = 240


def write_report(study: ConceptStudy | DenseStudy, folder: str | Path, say: Callable[[str], None] = print) -> Path:
    """Write a study as a self-contained `report.html`, with its numbers in `summary.json`.

    Args:
        study: What `concept_study` or `dense_study` returned.
        folder: Where to write. The files of a different study there are first moved to `earlier/N`.
        say: It is told of such a move.

    Returns:
        The report's path.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    summary = plain({"version": SUMMARY_VERSION} | study.summary())
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("vlmscope.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    name, contents = ("dense", _dense(study)) if isinstance(study, DenseStudy) else ("concept", _concept(study))
    page = templates.get_template(f"{name}.html.j2").render(
        study=study,
        summary=summary,
        versions=json.loads(summary["versions"]),
        split=Counter(row["split"] for row in summary["samples"]),
        plots={name: _uri("png", finding.png()) for name, finding in study.findings.items()},
        **contents,
    )
    numbers = json.dumps(summary, indent=1, allow_nan=False).encode()
    earlier = [file for file in (folder / "summary.json", folder / "report.html") if file.exists()]
    if earlier and earlier[0].read_bytes() != numbers:
        kept = next(path for number in count(1) if not (path := folder / "earlier" / str(number)).exists())
        kept.mkdir(parents=True)
        for file in earlier:
            file.rename(kept / file.name)
        say(f"Moved the report of another study to {kept}")
    (folder / "summary.json").write_bytes(numbers)
    (folder / "report.html").write_text(page, encoding="utf-8")
    return folder / "report.html"


def _concept(study: ConceptStudy) -> dict[str, Any]:
    data, contrast = study.data, study.data["contrast"]
    return {
        "prompts": list(dict.fromkeys(data.cells("prompt"))) if study.answers else [],
        "is_controlled": bool(study.flow.nuisances.held) or toolkit.has_twins(study.flow.design),
        "examples": {label: _thumbnails(data[contrast == label][:6]) for label in study.contrast},
        "steered": list(zip(_thumbnails(study.shown), study.shown.cells("label"), strict=True)),
    }


def _dense(study: DenseStudy) -> dict[str, Any]:
    return {"predictions": _uri("png", as_png(study.profile.plot_predictions()))}


def _thumbnails(data: Samples) -> list[str]:
    uris = []
    for row in range(len(data)):
        image, buffer = _cover(data, row), io.BytesIO()
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(buffer, "jpeg", quality=85)
        uris.append(_uri("jpeg", buffer.getvalue()))
    return uris


def _cover(data: Samples, row: int) -> Image.Image:
    """Return a copy of a row's first picture, or four frames of its clip in reading order."""
    clip = data.clip(row)
    if clip is None:
        return open_image(data.pictures(row)[0]).copy()
    frames, side = clip.frames.pictures, _THUMBNAIL_SIDE // 2
    sheet = Image.new("RGB", (2 * side, 2 * side), "white")
    for place, number in enumerate(np.unique(np.linspace(0, len(frames) - 1, 4).round().astype(int))):
        fitted = ImageOps.pad(open_image(frames[number]), (side - 2, side - 2), color="white")
        sheet.paste(fitted, (place % 2 * side + 1, place // 2 * side + 1))
    return sheet


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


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
