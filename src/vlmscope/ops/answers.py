"""Ops that read the model's next token from its logits."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from vlmscope.ops import kernels
from vlmscope.ops.base import Op, Place, count_argument
from vlmscope.ops.steps import Step
from vlmscope.values import Placeholder

_USUAL_FORMS = 6


class LogitDiff(Op):
    """log P(a) - log P(b) for the next token. Positive favours `a`.

    An answer is a word, a token id, or a list of them whose probabilities add. A word stands for each of its surface
    forms that is one token: with and without a leading space, in lower case and capitalised. A word written with a
    leading space stands for that one token.
    """

    a: Any
    b: Any

    def __post_init__(self) -> None:
        self._set(a=_frozen(self.a), b=_frozen(self.b))

    def steps(self, place: Place) -> list[Step]:
        ids = _token_ids([self.a, self.b], place)
        return self.step(place, kernels.logit_diff, {"answers": ids}, gives=[], largest_id=int(ids.max()))


class LogProbs(Op):
    """The log-probability of each answer as the next token, along `feature`. Answers are as in `LogitDiff`."""

    answers: Any

    def __post_init__(self) -> None:
        self._set(answers=_frozen([self.answers] if isinstance(self.answers, str | int) else self.answers))

    def steps(self, place: Place) -> list[Step]:
        labels = [answer if isinstance(answer, str | int) else str(list(answer)) for answer in self.answers]
        ids = _token_ids(self.answers, place)
        return self.step(place, kernels.log_probs, {"answers": ids}, labels=labels, largest_id=int(ids.max()))


class TopK(Op):
    """The k largest values, along `rank`. A result names them in its `index` coordinate, and for logits in `word`."""

    k: Any

    def __post_init__(self) -> None:
        self._set(k=count_argument(self.k, "k"))

    def steps(self, place: Place) -> list[Step]:
        return self.step(place, kernels.top_k, self.fields(), gives=["rank"])


def surface_forms(word: str) -> list[str]:
    if word != word.lstrip():
        return [word]
    spellings = dict.fromkeys([word, word.lower(), word[:1].upper() + word[1:]])
    return [space + spelling for spelling in spellings for space in (" ", "")]


def _frozen(answer: Any) -> Any:
    if isinstance(answer, str | Placeholder):
        return answer
    if hasattr(answer, "__index__") and not getattr(answer, "ndim", 0):
        if answer < 0:
            raise ValueError(f"A token id cannot be negative, and this is {answer}.")
        return int(answer)
    if not len(answer):
        raise ValueError("A list of answers cannot be empty.")
    return tuple(map(_frozen, answer))


def _token_ids(answers: Any, place: Place) -> Int[Tensor, "answer form"]:
    """Padded with -1, and mostly to one width, so that a sweep of answers runs as one."""
    if place.site not in (None, "logits"):
        raise ValueError("Answers are read at the site 'logits'; this site's features are not tokens.")
    for answer in answers:
        # Single letters are the answers to a multiple-choice question, whose options have columns of those names.
        if isinstance(answer, str) and len(answer) > 1 and answer.lower().replace(" ", "_") in place.text_columns:
            raise ValueError(
                f"{answer!r} is also a column of the data, and an answer is one word for all rows. To score the word "
                f"itself, write it as a list: [{answer!r}]. For each row's own answer, read LogProbs of them all."
            )
    ids = [sorted(_forms(answer, place.tokenizer)) for answer in answers]
    if shared := [token for token, count in Counter(sum(ids, [])).items() if count > 1]:  # noqa: RUF017
        raise ValueError(
            f"The answers {list(answers)} share token {shared[0]}, so they are not alternatives. "
            "To tell spellings apart, write each with a leading space or as a token id."
        )
    width = max(_USUAL_FORMS, *map(len, ids))
    return torch.tensor([forms + [-1] * (width - len(forms)) for forms in ids])


def _forms(answer: Any, tokenizer: Any) -> set[int]:
    if isinstance(answer, int):
        return {answer}
    if not isinstance(answer, str):
        return {token for form in answer for token in _forms(form, tokenizer)}
    if tokenizer is None:
        raise ValueError(f"There is no tokenizer here to look up {answer!r}. Give token ids.")
    encoded = [tokenizer.encode(form, add_special_tokens=False) for form in surface_forms(answer)]
    found = {ids[0] for ids in encoded if len(ids) == 1 and ids[0] != tokenizer.unk_token_id}
    if not found or not answer:
        raise ValueError(
            f"{answer!r} is not one token: it reads as {[tokenizer.decode(token) for token in encoded[0]]}, and one "
            "position's logits score one token. Choose another word, or give its first token if that tells it apart."
        )
    return found
