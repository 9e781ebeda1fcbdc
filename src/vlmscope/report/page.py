"""A study as a self-contained page, with its numbers beside it as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vlmscope.data import Samples
from vlmscope.data.images import open_image
from vlmscope.display.figures import as_png, data_uri, thumbnail_uri
from vlmscope.report.files import plain, rendered, write_beside
from vlmscope.studies import ConceptStudy, DenseStudy
from vlmscope.studies.toolkit.nuisances import has_twins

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
    summary = plain({"version": SUMMARY_VERSION} | study.summary())
    name, contents = ("dense", _dense(study)) if isinstance(study, DenseStudy) else ("concept", _concept(study))
    page = rendered(
        name,
        summary,
        "summary.json",
        study=study,
        split=Counter(row["split"] for row in summary["samples"]),
        plots={name: data_uri("png", finding._png()) for name, finding in study.findings.items()},
        **contents,
    )
    return write_beside(Path(folder), "report.html", page, "summary.json", summary, say)


def _concept(study: ConceptStudy) -> dict[str, Any]:
    data = study.data
    contrast = study.data["contrast"]
    return {
        "prompts": list(dict.fromkeys(data.cells("prompt"))) if study.answers else [],
        "is_controlled": bool(study.flow.nuisances.held) or has_twins(study.flow.design),
        "examples": {label: _thumbnails(data[contrast == label][:6]) for label in study.contrast},
        "steered": list(zip(_thumbnails(study.shown), study.shown.cells("label"), strict=True)),
    }


def _dense(study: DenseStudy) -> dict[str, Any]:
    return {"predictions": data_uri("png", as_png(study.profile.plot_predictions()))}


def _thumbnails(data: Samples) -> list[str]:
    return [thumbnail_uri(_cover(data, row), _THUMBNAIL_SIDE) for row in range(len(data))]


def _cover(data: Samples, row: int) -> Image.Image:
    """Return a row's first picture, or four frames of its clip in reading order."""
    clip = data.clip(row)
    if clip is None:
        return open_image(data.pictures(row)[0])
    frames = clip._frames.pictures
    side = _THUMBNAIL_SIDE // 2
    sheet = Image.new("RGB", (2 * side, 2 * side), "white")
    for place, number in enumerate(np.unique(np.linspace(0, len(frames) - 1, 4).round().astype(int))):
        fitted = ImageOps.pad(open_image(frames[number]), (side - 2, side - 2), color="white")
        sheet.paste(fitted, (place % 2 * side + 1, place // 2 * side + 1))
    return sheet
