"""Formats of annotations that vlmscope does not read, each with the code that converts it to COCO's."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

_EMBEDDED_PICTURES = """\
import base64, json, pathlib
for file in pathlib.Path({folder!r}).glob("*.json"):
    notes = json.loads(file.read_bytes())
    picture = file.with_name(pathlib.PureWindowsPath(notes.get("imagePath", "?")).name)
    if notes.get("imageData") and not picture.exists():
        picture.write_bytes(base64.b64decode(notes["imageData"]))
"""


def refuse_annotations(files: Iterable[Path]) -> None:
    """Raise an error if one of the files is an annotation of YOLO, Pascal VOC or LabelMe."""
    has_looked_into = set()
    for file in files:
        suffix = file.suffix.lower()
        if (file.parent, suffix) in has_looked_into:
            continue
        has_looked_into.add((file.parent, suffix))
        if suffix == ".txt" and "labels" in file.parts[-3:-1]:
            _refuse_yolo(file.parent)
        elif suffix == ".xml" and b"<annotation" in _start_of(file):
            pictures = file.parent.with_name("JPEGImages")
            folders = (pictures if pictures.is_dir() else file.parent), file.parent
            _refuse("Pascal VOC", "from_pascal_voc", *folders)
        elif suffix == ".json" and b'"shapes"' in (start := _start_of(file)) and b'"version"' in start:
            preparation = _EMBEDDED_PICTURES.format(folder=str(file.parent))
            _refuse("LabelMe", "from_labelme", file.parent, file.parent, preparation=preparation)


def refuse_settings(path: Path) -> None:
    """Raise an error for a YAML or XML file, whose lines would pass for the rows of a table."""
    if path.suffix.lower() in (".yaml", ".yml"):
        places = ("labels/*.txt", "labels/*/*.txt", "*/labels/*.txt")
        refuse_annotations(file for pattern in places for file in path.parent.glob(pattern))
    if path.suffix.lower() in (".yaml", ".yml", ".xml"):
        raise ValueError(f"{path} is not a table. Give a CSV, JSON or Parquet file, a workbook or a folder.")


def _refuse_yolo(labels: Path) -> None:
    place = len(labels.parts) - 1 - labels.parts[::-1].index("labels")
    pictures = Path(*labels.parts[:place], "images", *labels.parts[place + 1 :])
    above = labels.parents[: len(labels.parts) - place + 1]
    settings = [file for folder in above for file in sorted(folder.glob("*.y*ml"))]
    if pictures.is_dir():
        _refuse("YOLO", "from_yolo", pictures, labels, settings[0] if settings else Path("data.yaml"))


def _refuse(name: str, reader: str, pictures: Path, annotations: Path, *more: Path, preparation: str = "") -> None:
    arguments = ", ".join(repr(str(path)) for path in (pictures, annotations, *more))
    raise ValueError(
        f"{annotations} holds annotations in the format of {name}. Install supervision, and convert them to COCO's:\n\n"
        f"{preparation}import supervision as sv\n"
        f'sv.DetectionDataset.{reader}({arguments}).as_coco(annotations_path="coco.json")\n'
        f'data = vs.Samples.read("coco.json", root={str(pictures)!r})'
    )


def _start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(1024)
