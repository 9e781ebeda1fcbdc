"""Make each row's prompt: from its hint, its question and its options, or by filling columns into a template."""

from __future__ import annotations

import ast
import re
import string
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice, repeat
from typing import Any

from vlmscope.data.columns import QUESTION_COLUMNS, column_key, first_of
from vlmscope.values import is_missing

Table = Mapping[str, Sequence[Any]]
_CELLS_LOOKED_AT = 50
_ALL_OPTIONS = re.compile(r"(.*_)?(options|choices|candidates)")
_ONE_OPTION = re.compile(r"(?:(?:option|choice|candidate|opt|op|a(?=\d))_?(?P<mark>[a-z]|\d+))|(?P<letter>[a-z])")
_ASKS = re.compile(
    r"[?\uff1f\u061f](\s|$)|\uff1f|^\W*(answer|describe|explain|identify|please|provide|tell|write)\s", re.IGNORECASE
)
_FIELD = re.compile(r"\{\{([^\W\d][\w -]*)\}\}|\{([^\W\d][\w -]*)\}")
"""A column's name in braces. In double braces it stays as text, and so do all other braces."""


def some_cells(cells: Sequence[Any]) -> list[Any]:
    """Return the first few that are filled, by which a column is judged."""
    return list(islice((cell for cell in cells if cell is not None), _CELLS_LOOKED_AT))


def texts_in(cells: Sequence[Any]) -> list[str]:
    return [cell for cell in some_cells(cells) if isinstance(cell, str)]


def are_questions(cells: Sequence[Any]) -> bool:
    """Say whether most have a question mark, or begin as a request does."""
    texts = texts_in(cells)
    return 2 * sum(bool(_ASKS.search(text)) for text in texts) > len(texts)


def question_column(table: Table) -> str | None:
    """A column named `text` may as well hold captions, or the writing in the picture."""
    worded = [name for name, cells in table.items() if texts_in(cells)]
    return first_of(QUESTION_COLUMNS, [one for one in worded if column_key(one) != "text" or are_questions(table[one])])


def questions(table: Table) -> Sequence[Any] | None:
    """Return each row's prompt. A multiple-choice question comes after its hint, and then an option on each line."""
    name = question_column(table)
    _refuse_unused_questions(table, name)
    if name is None:
        return None
    options = _options(table)
    if name == "prompt":
        _refuse_unused_options(table[name], options)
        return table[name]
    hints = table.get(first_of(["hint"], table) or "", repeat(None))
    rows = zip(hints, table[name], options or repeat(None), strict=False)
    # Options alone ask nothing, so such a row has no prompt.
    return [
        None
        if is_missing(question)
        else "\n".join(str(line) for line in (hint, question, lines) if not is_missing(line))
        for hint, question, lines in rows
    ]


def is_template(prompt: str) -> bool:
    return any(name for _, name in _FIELD.findall(prompt))


def filled(template: str, table: Table) -> str | list[str]:
    """Put each row's cells in place of the columns' names in braces. `{options}` gives a line for each option."""
    columns = {name: _field(name, table) for _, name in _FIELD.findall(template) if name}

    def prompt(row: int) -> str:
        empty = [name for name, cells in columns.items() if is_missing(cells[row])]
        if empty:
            raise ValueError(f"The prompt takes the column {empty[0]!r}, which is empty in sample {row}.")
        return _FIELD.sub(lambda field: str(columns[field[2]][row]) if field[2] else f"{{{field[1]}}}", template)

    return list(map(prompt, range(min(map(len, columns.values()))))) if columns else prompt(0)


def _field(name: str, table: Table) -> Sequence[Any]:
    column = first_of([column_key(name)], table)
    if column is not None and _ALL_OPTIONS.fullmatch(column_key(name)):
        return list(map(_lettered, table[column]))
    if column is not None:
        return table[column]
    if name == "options" and (options := _options(table)):
        return options
    raise ValueError(
        f"The prompt has {{{name}}}, and the data has no such column. Its columns are {list(table)}. To keep the "
        f"braces as text, write {{{{{name}}}}}."
    )


def option_columns(table: Table) -> list[str]:
    """Return the column that lists each row's options, or those that hold one each, such as A, B and C, in order."""
    whole = [name for name in table if _ALL_OPTIONS.fullmatch(column_key(name)) and _holds_options(table[name])]
    marks = {}
    for name in table:
        match = _ONE_OPTION.fullmatch(column_key(name))
        if match:
            mark = match["mark"] or match["letter"]
            marks[int(mark) if mark.isdigit() else ord(mark) - ord("a")] = name
    first = 1 if 0 not in marks and any(name[-1].isdigit() for name in marks.values()) else 0
    apart: list[str] = []
    while first + len(apart) in marks:
        apart.append(marks[first + len(apart)])
    if len(whole) > 1:
        template = f"{{{question_column(table)}}}\n{{{whole[0]}}}"
        raise ValueError(f"The columns {whole} all seem to hold options. Choose one, as in prompt={template!r}.")
    return whole or (apart if len(apart) > 1 else [])


def _holds_options(cells: Sequence[Any]) -> bool:
    """Say whether a column holds options, which one of numbers such as `num_options` does not."""
    return any(isinstance(cell, str | list | tuple | Mapping) for cell in some_cells(cells))


def _options(table: Table) -> list[str | None] | None:
    names = option_columns(table)
    if len(names) < 2:
        return list(map(_lettered, table[names[0]])) if names else None
    return [_lettered(row) for row in zip(*(table[name] for name in names), strict=True)]


def _lettered(options: Any) -> str | None:
    if isinstance(options, str) and options.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError):
            # pandas writes a list into a cell so. numpy's has no commas, and Python would join its parts.
            options = ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", options))
    if isinstance(options, list | tuple):
        options = dict(zip(string.ascii_uppercase, options, strict=False))
    if isinstance(options, Mapping):
        given = {letter: str(text) for letter, text in options.items() if text is not None}
        has_letters = all(re.match(rf"\(?{re.escape(str(letter))}[.):] ", text) for letter, text in given.items())
        return "\n".join(text if has_letters else f"{letter}. {text}" for letter, text in given.items()) or None
    return options


def _refuse_unused_options(prompts: Sequence[Any], options: list[str | None] | None) -> None:
    for prompt, lines in islice(zip(prompts, options or (), strict=False), _CELLS_LOOKED_AT):
        if not all(re.sub(r"^[A-Z]\. ", "", line) in str(prompt) for line in str(lines or "").splitlines()):
            raise ValueError(
                "The table has options that its prompts lack, and which the model would not see. Add them with "
                "prompt='{prompt}\\n{options}', or leave them out with prompt=vs.Column('prompt')."
            )


def _refuse_unused_questions(table: Table, used: str | None) -> None:
    """Beside a column that does ask something, only one that is plainly named `question` is in doubt."""
    if used is not None and (are_questions(table[used]) or column_key(used) in ("prompt", "question")):
        doubtful = [name for name in table if column_key(name) == "question"]
    else:
        doubtful = [name for name in table if name != "response"]
    for name in doubtful:
        pairs = zip(table[name][:_CELLS_LOOKED_AT], table[used] if used else repeat(""), strict=False)
        if are_questions(table[name]) and not all(str(cell or "").strip() in str(prompt) for cell, prompt in pairs):
            raise ValueError(
                f"The column {name!r} seems to hold questions, which the model would not see. Say which it should see, "
                f'as in prompt=vs.Column({name!r}), or give a prompt of your own; prompt="" shows the picture alone.'
            )
