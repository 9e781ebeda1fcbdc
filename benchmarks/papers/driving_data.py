"""The driving paper's CARLA pictures, and real streets from CamVid, as samples."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

import vlmscope as vs

_SPLITS = {"spatial-1": ("Town15", "Town10HD"), "spatial-2": ("Town07", ())}
"""The paper's test and validation towns, where they are not Town15 and Town12."""
NEAR, ABSENT = 0.01, 0.0
"""The shares of a CamVid frame that pedestrians cover, above which one is near, and at which there is none."""


def carla(folder: Path, category: str) -> vs.Samples:
    """From the one JSON list in `folder` whose path names the category, as `Presence-1/labels.json` does."""
    pattern = re.compile(category.replace("-", "[-_ ]?") + r"(?!\d)", re.IGNORECASE)
    files = [file for file in sorted(folder.rglob("*.json")) if pattern.search(str(file.relative_to(folder)))]
    if len(files) != 1:
        raise SystemExit(f"{folder} must hold one JSON file whose path names {category}, and holds {len(files)}.")
    kind = vs.scenes.CATEGORIES[category]
    data = vs.Samples.read(files[0], prompt=kind.question).assign(instruction=kind.instruction)
    labels = {str(name).lower(): label for label, word in kind.answers.items() for name in (label, word)}
    if unknown := [cell for cell in data.cells("label") if str(cell).lower() not in labels]:
        raise SystemExit(f"{files[0]} has the label {unknown[0]!r}, and {category} has {', '.join(labels)}.")
    data = data.assign(label=[labels[str(cell).lower()] for cell in data.cells("label")])
    return data.split_by("town", *_SPLITS.get(category, ("Town15", "Town12")))


def camvid(folder: Path, most: int) -> dict[str, vs.Samples]:
    """For each drive, equally many frames with a near pedestrian and with none: up to `most` of each, evenly spaced."""
    table, drives = pd.read_csv(folder / "manifest.csv"), {}
    for drive, frames in table.groupby("drive"):
        sides = {"yes": frames[frames["pedestrian_share"] > NEAR], "no": frames[frames["pedestrian_share"] <= ABSENT]}
        if count := min(most, *map(len, sides.values())):
            rows = {label: own.iloc[np.linspace(0, len(own) - 1, count).astype(int)] for label, own in sides.items()}
            chosen = pd.concat(rows, names=["label"]).reset_index("label")
            # Neighbouring frames are near copies, so ten in a row count as one sample.
            columns = {"label": chosen["label"], "group": chosen.index // 10}
            drives[drive] = vs.Samples(image=[folder / name for name in chosen["image"]], prompt="", **columns)
    return drives
