"""Decide which of a table's columns the model sees, and refuse a table whose picture or question would go unused."""

from __future__ import annotations

import re
import string
from collections.abc import Collection, Mapping, Sequence
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from vlmscope.data.chats import chat_columns, take_chats
from vlmscope.data.columns import IMAGE_COLUMNS, IMAGE_ID_COLUMNS, QUESTION_COLUMNS, Columns, column_key, first_of
from vlmscope.data.images import VIDEO_SUFFIXES
from vlmscope.data.maps import listed
from vlmscope.data.picture_paths import embedded_map, is_picture, locate_all
from vlmscope.values import Column

Table = Mapping[str, Sequence[Any]]
_ROWS_LOOKED_AT = 50
_FURTHER_PICTURE = re.compile(r"(image|img|picture|photo)_?\d+")
_OPTIONS = ["options", "choices"]


def with_roles(table: Columns, given: dict[str, Any], folder: Path, is_root: bool) -> dict[str, Any]:
    """The table with `image` and `prompt` columns, and the keywords that were `given` to `Samples.read`.

    Pictures lie in `folder`, and `is_root` says whether the user named it.
    """
    table, given = dict(table), dict(given)
    named = {name: cells_of(value, table) for name, value in given.items() if name != "image"}
    images = _take_images(table, given, is_root)
    if chats := take_chats(table):
        table = chat_columns(chats, images or [None] * len(chats)) | table
        images = table.pop("image")
    elif images is None and "image" not in given:
        _refuse_no_picture(table, has_prompt="prompt" in table or "prompt" in given, is_root=is_root)

    columns: dict[str, Any] = {"image": locate_all(images, folder, table.get("index"))} if images else {}
    columns |= {name: list(map(embedded_map, cells)) for name, cells in table.items()}
    if "prompt" not in given and (prompts := questions(table)):
        columns["prompt"] = prompts
    if given.get("image") is not None and not _columns_in(given["image"]):
        named["image"] = _below(folder, given["image"]) if is_root else given["image"]
    return {name: cells for name, cells in (columns | named).items() if cells is not None}


def with_usual_names(table: Table, settled: Collection[str]) -> dict[str, Any]:
    """For columns that were given one by one. `settled` has `image` and `prompt` if the user gave those."""
    columns = {
        name: cells_of(cells[0], table) if cells and _columns_in(cells[0]) else cells for name, cells in table.items()
    }
    if "image" not in settled:
        if name := first_of(IMAGE_COLUMNS, picture_columns(columns)):
            columns["image"] = columns.pop(name)
        elif pictured := picture_columns(columns):
            raise ValueError(_unused_pictures(pictured[:1]))
    if "prompt" not in settled and (prompts := questions(columns)):
        columns["prompt"] = prompts
    return columns


def cells_of(value: Any, table: Table) -> Any:
    """The column that a `Column` names. Any other value stands for itself."""
    if not isinstance(value, Column):
        return value
    if (name := first_of([column_key(value.name)], table)) is None:
        raise ValueError(f"The data has no column {value.name!r}. Its columns are {list(table)}.")
    return table[name]


def question_column(table: Table) -> str | None:
    return first_of(QUESTION_COLUMNS, [name for name, cells in table.items() if _texts(cells)])


def questions(table: Table) -> Sequence[Any] | None:
    """Each row's prompt. A multiple-choice question comes after its hint and before its options, a line for each."""
    name = question_column(table)
    _refuse_unused_questions(table, name)
    if name is None:
        return None
    if name == "prompt":
        return table[name]
    hint, choices = first_of(["hint"], table), first_of(_OPTIONS, table)
    letters = _option_columns(table)

    def prompt(row: int) -> str | None:
        options = table[choices][row] if choices else {letter: table[key][row] for letter, key in letters.items()}
        if isinstance(options, list | tuple):
            options = dict(zip(string.ascii_uppercase, options, strict=False))
        if isinstance(options, Mapping):
            options = "\n".join(f"{letter}. {text}" for letter, text in options.items() if text is not None)
        lines = [table[hint][row] if hint else None, table[name][row], options]
        return "\n".join(str(line) for line in lines if line) or None

    return list(map(prompt, range(len(table[name]))))


def _refuse_unused_questions(table: Table, used: str | None) -> None:
    """Beside a column that does ask something, only one that is plainly named `question` is in doubt."""
    if used is not None and (are_questions(table[used]) or column_key(used) in ("prompt", "question")):
        doubtful = [name for name in table if column_key(name) == "question"]
    else:
        doubtful = [name for name in table if name != "response"]
    for name in doubtful:
        pairs = zip(table[name][:_ROWS_LOOKED_AT], table[used] if used else repeat(""), strict=False)
        if are_questions(table[name]) and not all(str(cell or "").strip() in str(prompt) for cell, prompt in pairs):
            raise ValueError(
                f"The column {name!r} seems to hold questions, which the model would not see. Say which it should see, "
                f'as in prompt=vs.Column({name!r}), or give a prompt of your own; prompt="" shows the picture alone.'
            )


def are_questions(cells: Sequence[Any]) -> bool:
    texts = _texts(cells)
    return 2 * sum(bool(re.search(r"[?\uff1f\u061f](\s|$)|\uff1f", text)) for text in texts) > len(texts)


def picture_columns(table: Table) -> list[str]:
    return [
        name
        for name, cells in table.items()
        if any(is_picture(one) for cell in cells[:_ROWS_LOOKED_AT] for one in listed(cell))
    ]


def refuse_videos(table: Table) -> None:
    """A table of frames may name the file that each came from, under any other name than `video`."""
    for name, cells in table.items():
        is_named = column_key(name) in ("video", "videos") and any(cell is not None for cell in cells)
        are_files = "image" not in table and any(
            Path(text[-9:]).suffix.lower() in VIDEO_SUFFIXES for text in _texts(cells)
        )
        if is_named or are_files:
            raise ValueError(
                f"The column {name!r} would go unused, since vlmscope takes still images only. Give a list of frames "
                f"as a row's image. If it only says where a picture came from, rename it, or pass {name}=None."
            )


def _take_images(table: Columns, given: dict[str, Any], is_root: bool) -> list[Any] | None:
    """Takes their columns out of the table, since a cell can be a whole file. Numbers that name files stay."""
    usual = first_of(IMAGE_COLUMNS, table)
    if "image" in given:
        names = [column_key(column.name) for column in _columns_in(given["image"])]
        cells = [cells_of(column, table) for column in _columns_in(given["image"])]
    else:
        if further := [name for name in picture_columns(table) if _FURTHER_PICTURE.fullmatch(name)]:
            raise ValueError(_unused_pictures([usual, *further] if usual else further))
        ids = first_of(IMAGE_ID_COLUMNS, table) if is_root and not picture_columns(table) else None
        names = [name] if (name := usual or ids) else []
        cells = [table[name] for name in names]
    for name in [name for name in picture_columns(table) if name in names and name != usual] + [usual or ""]:
        table.pop(name, None)
    if len(cells) < 2:
        return list(cells[0]) if cells else None
    return [[one for cell in row for one in listed(cell)] or None for row in zip(*cells, strict=True)]


def _refuse_no_picture(table: Columns, has_prompt: bool, is_root: bool) -> None:
    refuse_videos(table)
    if pictured := picture_columns(table):
        raise ValueError(_unused_pictures(pictured[:1]))
    if ids := first_of(IMAGE_ID_COLUMNS[:-2] if has_prompt else IMAGE_ID_COLUMNS, table):
        raise ValueError(
            f"The table has no column of pictures. If {ids!r} holds their files' names, pass their folder as root=. "
            "For text alone, pass image=None."
        )
    if is_root or not has_prompt:
        raise ValueError(
            f"The table has no column of pictures. Its columns are {list(table)}; name one with "
            "image=vs.Column(NAME), or give the pictures as image=[...]. For text alone, pass image=None."
        )


def _unused_pictures(names: list[str]) -> str:
    columns = ", ".join(f"vs.Column({name!r})" for name in names)
    return (
        f"The column {names[-1]!r} seems to hold pictures, which the model would not see. Say which it should see, "
        f"as in image={columns if len(names) == 1 else f'[{columns}]'}. For text alone, pass image=None."
    )


def _columns_in(value: Any) -> list[Column]:
    return [part for part in (value if isinstance(value, list | tuple) else [value]) if isinstance(part, Column)]


def _below(folder: Path, images: Any) -> Any:
    if isinstance(images, str | Path):
        return str(folder / images)
    is_column = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 1
    return [_below(folder, cell) for cell in images] if is_column else images


def _option_columns(table: Table) -> dict[str, str]:
    """The columns A, B, C and so on, if there are at least the first two."""
    columns = {}
    for letter in string.ascii_uppercase:
        if (name := first_of([letter.lower()], table)) is None:
            break
        columns[letter] = name
    return columns if len(columns) > 1 else {}


def _texts(cells: Sequence[Any]) -> list[str]:
    filled = islice((cell for cell in cells if cell is not None), _ROWS_LOOKED_AT)
    return [cell for cell in filled if isinstance(cell, str)]
