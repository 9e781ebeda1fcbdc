"""Tables in JSON: records, JSON Lines, what pandas writes, and the annotation files of COCO, VQA and What'sUp."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vlmscope.data.cells import typed
from vlmscope.data.chats import is_chat
from vlmscope.data.columns import IMAGE_COLUMNS, QUESTION_COLUMNS, Columns, first_of, format_column, from_records

Record = dict[str, Any]
MOST_LEVELS = 50
_NOT_SPACE = re.compile(r"\S")


def json_columns(text: str, path: Path, wanted: Collection[str]) -> Columns:
    values = _values(text, path)
    is_document = len(values) == 1 and (isinstance(values[0], list) or path.suffix.lower() == ".json")
    records = _records(values[0], path, wanted) if is_document else values
    if not all(isinstance(record, dict) for record in records):
        raise ValueError(f"{path} must hold a list of objects, one for each sample.")
    return typed(from_records(records, path), path)


def _values(text: str, path: Path) -> list[Any]:
    """Parse one document, or one for each line, whatever the file's suffix says."""
    decoder = json.JSONDecoder()
    values = []
    end = 0
    while start := _NOT_SPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise _too_deep(path) from None
        values.append(value)
    level: list[Any] = [values]
    for _ in range(MOST_LEVELS + 1):
        parts = (part for one in level for part in (one.values() if type(one) is dict else one))
        level = [part for part in parts if type(part) in (dict, list)]
    if level:
        raise _too_deep(path)
    return values


def _too_deep(path: Path) -> ValueError:
    return ValueError(f"{path} has lists or objects within one another past the limit of {MOST_LEVELS} levels.")


def _records(document: Any, path: Path, wanted: Collection[str]) -> list[Any]:
    if isinstance(document, list):
        if document and all(map(_is_caption_row, document)):
            return [{"image_id": number, "caption_options": captions} for number, *captions in document]
        return document
    if not isinstance(document, dict) or not document:
        return [document]
    if "annotations" in document and is_chat(document.get("images")):
        return _coco(document, path)
    if document.keys() >= {"columns", "data"}:
        return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]

    has_columns = first_of([*IMAGE_COLUMNS, *QUESTION_COLUMNS, *wanted], document) is not None
    parts = list(document.values())
    if all(isinstance(part, dict) for part in parts):
        if has_columns or all(key.isdigit() for key in parts[0]):
            rows = dict.fromkeys(row for cells in parts for row in cells)
            return [{name: cells.get(row) for name, cells in document.items()} for row in rows]
        return [{"key": key} | record for key, record in document.items()]
    lists = [name for name, part in document.items() if is_chat(part) and not part[0].keys() & {"role", "from"}]
    if len(lists) > 1:
        raise ValueError(f"{path} holds several lists of objects, {lists}. Read one with json.load, and pass that.")
    if lists and not has_columns:
        return document[lists[0]]
    if all(isinstance(part, list) and len(part) == len(parts[0]) and not is_chat(part) for part in parts):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    return [document]


def _is_caption_row(row: Any) -> bool:
    """What'sUp writes a picture's number, its right caption and a wrong one."""
    if not isinstance(row, list) or len(row) < 3:
        return False
    return str(row[0]).isdigit() and all(isinstance(caption, str) for caption in row[1:])


def _coco(document: Record, path: Path) -> list[Record]:
    """Return a row for each annotation, and one for each picture that has none."""
    categories = {category["id"]: category for category in document.get("categories", ())}
    annotations: dict[Any, list[Record]] = {image["id"]: [] for image in document["images"]}
    for annotation in (one for entry in document["annotations"] for one in _objects_of(entry)):
        if annotation.get("image_id") not in annotations:
            raise ValueError(f"In {path}, the annotation {annotation.get('id')} is of a picture that is not listed.")
        category = categories.get(annotation.get("category_id"), {})
        names = {"category": category.get("name"), "supercategory": category.get("supercategory")}
        names[format_column("bbox")] = "xywh" if "bbox" in annotation else None
        annotations[annotation["image_id"]].append(annotation | {key: name for key, name in names.items() if name})
    return [
        {key: cell for key, cell in image.items() if key != "id"} | {"image_id": image["id"]} | annotation
        for image in document["images"]
        for annotation in annotations[image["id"]] or [{}]
    ]


def _objects_of(annotation: Record) -> list[Record]:
    """A panoptic annotation has all of a picture's objects, and its `file_name` is that of their mask."""
    if "segments_info" not in annotation:
        return [annotation]
    shared = {"image_id": annotation.get("image_id"), "panoptic_file": annotation.get("file_name")}
    return [shared | segment for segment in annotation["segments_info"]]
