"""Answers as words: which stand for a label, which one a text names, and how likely the model is to say each."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import xarray as xr
from num2words import num2words

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.graph import Graph, Read
from vlmscope.model import Model
from vlmscope.ops.forms import surface_forms
from vlmscope.studies.answers import first_token_log_probs, truth_of

Words = dict[Any, tuple[str, ...]]
"""For each label, in sorted order, the answers that stand for it."""
Ids = tuple[int, ...]
_ANY_NUMBER = r"|\d+|" + "|".join(num2words(number) for number in range(21))
_LEADS = re.compile(r"\W*(answer\W*|there (is|are) )?")
_UNSURE = re.compile(r" (way|idea|information|indication|clear)\b")


def words_for(classes: Sequence[Any], given: Mapping[Any, Any] | None) -> Words:
    """By default Yes and No for labels that mean them, a count's word and digits, or else the label itself."""
    if given is not None:
        if missing := [label for label in classes if not given.get(label)]:
            raise ValueError(f"answers needs a word for each label, and has none for {missing[0]!r}.")
        return {label: (given[label],) if isinstance(given[label], str) else tuple(given[label]) for label in classes}
    if len(classes) == 2 and set(map(truth_of, classes)) == {False, True}:
        return {label: ("Yes" if truth_of(label) else "No",) for label in classes}

    def own(text: str) -> tuple[str, ...]:
        if not re.fullmatch(r"0|[1-9]\d*", text):
            return (text.replace("_", " "),)
        return (num2words(int(text)).capitalize(), text, *["None", "No"] * (text == "0"))

    return {label: own(str(label).removesuffix(".0") if isinstance(label, float) else str(label)) for label in classes}


def named(text: str, words: Words) -> int:
    """The number of the only class that the text names, or else of the one that it begins with; or -1."""
    owner = {word.strip().lower(): number for number, own in enumerate(words.values()) for word in own}
    counts, text = any(map(str.isdigit, owner)), text.lower().replace("no one", "no people")
    known = "|".join(map(re.escape, sorted(owner, key=len, reverse=True)))
    found = list(re.finditer(rf"(?<![^\W_])(?<!\w-)({known}{_ANY_NUMBER * counts})(?![^\W_]|-(?!hand)\w)", text))
    # A text that lists the possible answers, as in "[Yes, No]", has not chosen one.
    gaps = (text[a.end() : b.start()] for a, b in pairwise(found) if owner.get(a[0]) != owner.get(b[0]))
    if any(re.fullmatch(r"\W*(or\W*)?", gap) for gap in islice(gaps, 1)):
        return -1
    # "No" is an everyday word, so it is an answer only where a sentence leads with it, and any number outranks it.
    plain = [match for match in found if match[0] not in ("no", "none")]
    leading = [match for match in found if match not in plain and _LEADS.fullmatch(text[: match.start()])]
    leading = [match for match in leading if not _UNSURE.match(text[match.end() :])]
    found = plain if counts and plain else [*leading, *plain]
    if len(classes := {owner.get(match[0], -1) for match in found}) < 2:
        return min(classes, default=-1)
    return -1 if re.search(r"\w", text[: found[0].start()]) else owner.get(found[0][0], -1)


def answer_log_probs(
    model: Model, data: Samples, words: Words, edits: Graph | None = None, logits: xr.DataArray | None = None
) -> xr.DataArray:
    """`[sample, *sweeps, answer]`: that the reply begins with each class's words, in any surface form.

    Where every form is one token, the last token's `logits` will do, and the model does not run.
    """
    answers = _forms(model, data, words)
    if logits is not None and all(len(form.ids) == 1 for forms in answers for form in forms):
        values = first_token_log_probs(logits, answers).astype(float)
        return xr.DataArray(values, {"answer": list(words)}, ("sample", "answer"))
    graph = (edits or Graph()) + Graph(answers=Read("logits", tokens.last, ops.LogProbs(answers)))
    read = model.run(graph, data)["answers"].reset_coords(drop=True).drop_vars(["sample", "feature"])
    return read.astype(float).rename(feature="answer").assign_coords(answer=list(words))


def _forms(model: Model, data: Samples, words: Words) -> list[list[ops.Tokens]]:
    """For each class, every spelling of its words, whether that is one token or several."""
    tokenizer = model.processor.tokenizer
    owners = [(form, n) for n, own in enumerate(words.values()) for word in own for form in surface_forms(word.strip())]
    texts = list(dict.fromkeys(form.strip() for form, _ in owners))
    # The template decides how a response is spaced, and it needs no picture for that.
    probe = Samples(prompt="?", response=texts) if model.processor.chat_template else data[[0] * len(texts)]
    probe = probe.assign(response=texts)
    lengths = model.token_table("llm.0", probe).query("kind == 'response'").groupby("sample").size()
    rows = zip(texts, model.encode(probe)["input_ids"].tolist(), lengths, strict=True)
    spaced = {text: tuple(row[-length:]) for text, row, length in rows}

    forms: dict[Ids, int] = {}
    for form, number in owners:
        alone = tuple(tokenizer.encode(form, add_special_tokens=False))
        for ids in {spaced[form.strip()], *[alone] * (len(alone) == 1)}:
            if tokenizer.unk_token_id not in ids and forms.setdefault(ids, number) != number:
                raise ValueError(f"The answer {form.strip()!r} would stand for two labels. Give answers= for each.")
    if unsaid := [own for number, own in enumerate(words.values()) if number not in forms.values()]:
        raise ValueError(f"This model's tokenizer cannot spell {unsaid[0][0]!r}. Give other words in answers=.")
    return [[ops.Tokens(ids) for ids, owner in forms.items() if owner == number] for number in range(len(words))]
