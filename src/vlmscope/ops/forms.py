"""The sequences of tokens that an answer stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from vlmscope.ops.base import Place, Spell
from vlmscope.ops.rows import ByRow, aligned, for_each_row
from vlmscope.values import Placeholder, Value, substitute, walk

Ids = tuple[int, ...]
Forms = list[list[Ids]]
"""For each answer, the sequences of token ids that say it."""
_USUAL_FORMS = 6
ONE_TOKEN_ADVICE = 'To score one token alone, give its id, or its text with a leading space, as in " cat".'


class Tokens(Value):
    """An answer that is exactly one sequence of tokens.

    Args:
        ids: Their ids.
    """

    ids: tuple[int, ...]

    def __post_init__(self) -> None:
        self._set(ids=tuple(map(int, self.ids)))
        if min(self.ids, default=-1) < 0:
            raise ValueError(f"Tokens needs at least one id, and none that is negative, not {list(self.ids)}.")


def answer_argument(answer: Any) -> Any:
    answer = aligned(answer)
    if isinstance(answer, ByRow):
        return answer.map(_as_text if answer.column else answer_argument)
    if isinstance(answer, str | Tokens | Placeholder):
        return answer
    answer = answer.item() if getattr(answer, "ndim", None) == 0 else answer
    if isinstance(answer, int):
        if answer < 0:
            raise ValueError(f"A token id cannot be negative, and this is {answer}.")
        return int(answer)
    if not isinstance(answer, str) and not len(answer):
        raise ValueError("A list of answers cannot be empty.")
    return answer if isinstance(answer, str) else tuple(map(answer_argument, answer))


def spellings(word: str, tokenizer: Any, spell: Spell | None) -> set[Ids]:
    """Return every sequence of tokens by which a reply may begin with the word.

    Those are its spellings as a reply spaces them, however many tokens they take, and any other that is one token.
    A word with a leading space is taken as it is.
    """
    encode = partial(tokenizer.encode, add_special_tokens=False)
    if word != word.lstrip():
        candidates = {tuple(encode(word))}
    else:
        candidates = set()
        for text in _letter_cases(word, encode):
            either_spacing = {tuple(encode(text)), tuple(encode(f" {text}"))}
            as_reply = spell(text) if spell else None
            if as_reply is None:
                # Nothing says whether this model's replies begin with a space.
                candidates |= either_spacing
            else:
                candidates.add(as_reply)
                candidates |= {ids for ids in either_spacing if len(ids) == 1}
    return {ids for ids in candidates if ids and tokenizer.unk_token_id not in ids}


def _letter_cases(word: str, encode: Callable[[str], list[int]]) -> set[str]:
    capitalised = word[:1].upper() + word[1:]
    titled = " ".join(part[:1].upper() + part[1:] for part in word.split(" "))
    cases = {word, word.lower(), capitalised, titled}
    # A vocabulary that has " TV" and no " Tv" shows that the word is written in capitals.
    if len(encode(f" {word.upper()}")) < len(encode(f" {capitalised}")):
        cases.add(word.upper())
    return cases


def forms_of(answers: Any, place: Place) -> Forms | ByRow:
    if isinstance(answers, ByRow):
        return answers.map(lambda cell: _all_forms(cell if isinstance(cell, tuple) else (cell,), place))
    for answer in answers:
        # Single letters are the answers to a multiple-choice question, whose options have columns of those names.
        if isinstance(answer, str) and len(answer) > 1 and answer.lower().replace(" ", "_") in place.text_columns:
            raise ValueError(
                f"{answer!r} is also a column of the data. For each row's own answer, write vs.Column({answer!r}). To "
                f"score the word itself, write it as a list: [{answer!r}]."
            )
    varying = [part for part in walk(answers) if isinstance(part, ByRow)]
    if not varying:
        return _all_forms(answers, place)

    def of_row(cells: tuple[Any, ...]) -> Forms:
        return _all_forms(substitute(answers, partial(_cell, dict(zip(varying, cells, strict=True)))), place)

    return ByRow.together(varying).map(of_row)


def of_each_row(forms: Forms | ByRow) -> Sequence[Forms]:
    """Return the distinct sets of forms that the rows have."""
    return forms.values if isinstance(forms, ByRow) else [forms]


def longest(forms: Forms | ByRow) -> int:
    """Count the tokens of the longest form."""
    return max(len(form) for answers in of_each_row(forms) for answer in answers for form in answer)


def largest_id(forms: Forms | ByRow) -> int:
    return max(max(form) for answers in of_each_row(forms) for answer in answers for form in answer)


@for_each_row
def first_tokens(forms: Forms) -> Int[Tensor, "answer form"]:
    return _table([[form[0] for form in answer] for answer in forms])


@for_each_row
def form_numbers(forms: Forms) -> Int[Tensor, "answer form"]:
    """Number the forms through all the answers."""
    numbers = count()
    return _table([[next(numbers) for _ in answer] for answer in forms])


def _table(rows: list[list[int]]) -> Int[Tensor, "answer form"]:
    """Padded with -1, and mostly to one width, so that a sweep of answers runs as one."""
    width = max(_USUAL_FORMS, *map(len, rows))
    return torch.tensor([row + [-1] * (width - len(row)) for row in rows])


def _cell(cells: dict[ByRow, Any], part: object) -> Any:
    return cells[part] if isinstance(part, ByRow) else part


def _as_text(cell: object) -> Any:
    """Read a column's answer as text, since a number there is a count or a label, and not a token id."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple) and cell:
        return tuple(map(_as_text, cell))
    if isinstance(cell, bool) or not isinstance(cell, str | int | float | Tokens):
        raise TypeError(f'An answer is a word, such as "Yes", or a list of words, not {cell!r}.')
    return cell if isinstance(cell, str | Tokens) else str(cell).removesuffix(".0")


def _all_forms(answers: tuple[Any, ...], place: Place) -> Forms:
    forms = [sorted(_forms(answer, place)) for answer in answers]
    shared = [form for form, uses in Counter(form for one in forms for form in one).items() if uses > 1]
    if shared:
        raise ValueError(
            f"The answers {list(answers)} share token {' '.join(map(str, shared[0]))}, so they are not alternatives. "
            "To tell spellings apart, write each with a leading space or as a token id."
        )
    if longest(forms) > 1 and not place.can_continue:
        raise ValueError(
            f"One of the answers {list(answers)} can be spelled in several tokens, which takes further passes, so only "
            f"a graph can score it. {ONE_TOKEN_ADVICE}"
        )
    return forms


def _forms(answer: Any, place: Place) -> set[Ids]:
    if isinstance(answer, int | Tokens):
        return {answer.ids if isinstance(answer, Tokens) else (answer,)}
    if not isinstance(answer, str):
        return {form for part in answer for form in _forms(part, place)}
    if place.classes:
        return {(_class_number(answer, place.classes),)}
    tokenizer = place.tokenizer
    if tokenizer is None:
        raise ValueError(f"There is no tokenizer here to look up {answer!r}. Give token ids.")
    if not answer:
        raise ValueError("An answer cannot be empty.")
    forms = spellings(answer, tokenizer, place.spell)
    if not forms:
        raise ValueError(f"This model's tokenizer cannot spell {answer!r}.")
    one_token: set[tuple[int, ...]] = {ids for ids in forms if len(ids) == 1}
    if one_token == forms or place.predicts_reply():
        return forms
    # The prompt's own next token follows here, so no longer spelling can.
    if not one_token:
        raise ValueError(
            f"{answer!r} takes several tokens in every spelling, and inside the prompt only one can be scored. Give "
            "the id of its first token, or read it at tokens.last."
        )
    return one_token


def _class_number(name: str, classes: tuple[str, ...]) -> int:
    """Find a class by its name, or by one of the names that ImageNet joins with commas."""
    wanted = name.strip().casefold()
    whole = [number for number, text in enumerate(classes) if text.casefold() == wanted]
    matching = whole or [number for number, text in enumerate(classes) if wanted in text.casefold().split(", ")]
    if len(matching) == 1:
        return matching[0]
    if matching:
        raise ValueError(f"{name!r} names several classes: { ({n: classes[n] for n in matching}) }. Give its number.")
    near = [text for text in classes if wanted in text.casefold()] or classes
    raise ValueError(f"This model has no class {name!r}. Among its classes are {list(near[:8])}.")
