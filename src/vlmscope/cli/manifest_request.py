"""How `vlmscope study` reads a manifest: the options for its columns and its rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import vlmscope as vs
from vlmscope.data import chats
from vlmscope.data.columns import column_key
from vlmscope.data.manifest import read_table
from vlmscope.data.questions import are_questions, is_template, question_column

Say = Callable[[str], None]
_VALUES_LISTED = 12


@dataclass
class ManifestRequest:
    images: Path | None = None
    image_column: list[str] | None = None
    prompt_column: str | None = None
    names: str | None = None
    join: Path | None = None
    on: str = "id"
    where: list[str] | None = None
    drop: list[str] | None = None
    bits: int | None = None
    encoding: str | None = None
    frames: int | None = None
    window: str | None = None

    def read(self, source: str, prompt: str | None, say: Say) -> vs.Samples:
        data = self._with_questions(source, prompt, say)
        data = data.join(self.join, self.on) if self.join else data
        data = self.selected(data)
        if self.frames is not None:
            data = data.assign(video=vs.Clip(vs.Column("video"), count=self.frames))
        has_picture = np.array([data.has_picture(row) for row in range(len(data))])
        if not has_picture.any():
            raise ValueError(f"None of the {len(data)} rows has a picture.")
        if not has_picture.all():
            say(f"{np.sum(~has_picture)} of the {len(data)} rows of {source} have no picture, and are left out.")
        return data[has_picture]

    def selected(self, data: vs.Samples) -> vs.Samples:
        """Return the rows that have, in each column that --where names, one of the values given for it."""
        wanted: dict[str, set[str]] = {}
        for condition in self.where or ():
            column, _, value = (part.strip() for part in condition.partition("="))
            if not value:
                raise ValueError(f"--where takes COLUMN=VALUE, not {condition!r}.")
            wanted.setdefault(data._name_of(column), set()).add(value.casefold())
        for column, values in wanted.items():
            cells = [str(cell).strip().casefold() for cell in data.cells(column)]
            absent = values - set(cells)
            if absent:
                known = list(dict.fromkeys(map(str, data.cells(column))))[:_VALUES_LISTED]
                raise ValueError(f"No row has the {column} {min(absent)!r}. The data has {known}.")
            data = data[[cell in values for cell in cells]]
        return data

    def _with_questions(self, source: str, prompt: str | None, say: Say) -> vs.Samples:
        """Add the prompt. One that names no column is for the rows that have no question of their own."""
        names = [name.strip() for name in self.names.split(",")] if self.names else None
        options: dict[str, Any] = dict.fromkeys(map(column_key, self.drop or ()))
        options |= {"root": self.images, "names": names, "bits": self.bits, "encoding": self.encoding}
        options["without_picture"] = "keep"
        if self.image_column:
            options["image"] = [vs.Column(name) for name in self.image_column]
        if self.window:
            if self.window.count(",") != 1:
                raise ValueError(f"--window takes two columns, as in start,end, and not {self.window!r}.")
            start, end = (vs.Column(name.strip()) for name in self.window.split(","))
            options["video"] = vs.Clip(vs.Column("video"), start=start, end=end)
        if self.prompt_column:
            options["prompt"] = vs.Column(self.prompt_column)
        if not prompt:
            return vs.Samples.read(source, **options)

        wanted = [column_key(name) for name in (*(self.image_column or ()), self.prompt_column) if name]
        table = read_table(source, wanted, names, self.encoding)[0]
        column = question_column(table)
        asks = column in ("prompt", "question") or (column is not None and are_questions(table[column]))
        if is_template(prompt) or not (asks or self.prompt_column or any(name in table for name in chats.COLUMNS)):
            options["prompt"] = prompt
            return vs.Samples.read(source, **options)
        data = vs.Samples.read(source, **options)
        questions = [data.text("prompt", row) for row in range(len(data))]
        count = sum(map(bool, questions))
        if count:
            say(f"{count} of the {len(data)} rows of {source} have a question, which is asked in place of --prompt.")
        return data if all(questions) else data.assign(prompt=[text or prompt for text in questions])
