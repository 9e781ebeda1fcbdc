"""The explanation of one reply as a self-contained page, with its numbers beside it as JSON."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vlmscope.data.images import open_image
from vlmscope.display.figures import as_jpeg, as_png, data_uri, thumbnail_uri
from vlmscope.report.files import plain, rendered, write_beside
from vlmscope.studies import Why
from vlmscope.studies.explaining.why import percent

WHY_VERSION = 1
_MOST_PICTURES = 8
_PICTURE_SIDE = 640
_DARKEST = 8
"""The dependence in nats at which a word's shade is full."""


def write_why(why: Why, folder: str | Path, say: Callable[[str], None] = print) -> Path:
    """Write an explanation as a self-contained `why.html`, with its numbers in `why.json`.

    Args:
        why: What `studies.why` returned.
        folder: Where to write. The files of a different explanation there are first moved to `earlier/N`.
        say: It is told of such a move.

    Returns:
        The page's path.
    """
    summary = plain({"version": WHY_VERSION} | why.summary())
    pictures = why.sample.pictures(0)
    shown = np.unique(np.linspace(0, len(pictures) - 1, _MOST_PICTURES).round().astype(int))
    page = rendered(
        "why",
        summary,
        "why.json",
        why=why,
        pictures=[thumbnail_uri(open_image(pictures[number]), _PICTURE_SIDE) for number in shown],
        words=[_word(why, number) for number in why.table.index],
    )
    return write_beside(Path(folder), "why.html", page, "why.json", summary, say)


def _word(why: Why, number: int) -> dict[str, Any]:
    row = why.table.loc[number]
    text = row["text"]
    return {
        "number": number,
        "space": text[: len(text) - len(text.lstrip())] if number else "",
        "text": text.lstrip(),
        "kind": "dependent" if number in why.dependent else "opposed" if number in why.opposed else "anyway",
        "shade": round(0.15 + 0.75 * min(row["dependence"] / _DARKEST, 1), 2),
        "dependence": row["dependence"],
        "probability": percent(row["log_prob"]),
        "grey_probability": percent(row["grey_log_prob"]),
        "sentences": why.explanation(number),
        "map": data_uri("jpeg", as_jpeg(why.plot_map(number))) if row["is_confirmed"] else None,
        "blocks": data_uri("png", as_png(why.plot_blocks(number))) if number in why.blocks.index else None,
    }
