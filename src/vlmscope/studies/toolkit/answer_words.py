"""Answers as words: which stand for a label, and which one a text names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

from num2words import num2words

Words = dict[Any, tuple[str, ...]]
"""For each label, in sorted order, the answers that stand for it."""
YES_AND_NO = {("No",), ("Yes",)}
_TRUTH = dict.fromkeys(["yes", "y", "true", "1", "1.0"], "Yes") | dict.fromkeys(["no", "n", "false", "0", "0.0"], "No")
_ANY_NUMBER = r"|\d+|" + "|".join(num2words(number) for number in range(21))
_LEADS = re.compile(r"\W*(answer\W*|there (is|are) )?")
_UNSURE = re.compile(r" (way|idea|information|indication|clear)\b")
_DENIAL = re.compile(
    r"[^.,;]*?\b((does|do)(n't| not) (\w+ to )?(depict|show|contain|include|feature|have)|there (is|are)(n't| not)"
    r"|(shows|depicts|contains|has) no)\b(?! (any |enough |sufficient |a )?(way|idea|information|indication|clear))"
)


def words_for(classes: Sequence[Any], given: Mapping[Any, Any] | None) -> Words:
    """Decide which words stand for each label.

    Args:
        classes: The labels, in sorted order.
        given: A word or several for each. With None, they are Yes and No for labels that mean them, a count's word and
            digits, or else the label itself.

    Returns:
        For each label, its words.
    """
    if given is not None:
        missing = [label for label in classes if not given.get(label)]
        if missing:
            raise ValueError(f"answers needs a word for each label, and has none for {missing[0]!r}.")
        return {label: (given[label],) if isinstance(given[label], str) else tuple(given[label]) for label in classes}
    meant: Words = {label: (truth_of(label),) for label in classes}
    if len(classes) == 2 and set(meant.values()) == YES_AND_NO:
        return meant

    def spellings(text: str) -> tuple[str, ...]:
        if not re.fullmatch(r"0|[1-9]\d*", text):
            return (text.replace("_", " "),)
        return (num2words(int(text)).capitalize(), text, *(["None", "No"] if text == "0" else []))

    texts = {label: str(label).removesuffix(".0") if isinstance(label, float) else str(label) for label in classes}
    return {label: spellings(text) for label, text in texts.items()}


def truth_of(label: object) -> str:
    """Return "Yes" or "No" for a label that may mean one of them, and else nothing."""
    return _TRUTH.get(str(label).lower(), "")


def named(text: str, words: Words) -> int:
    """Read a generated text's answer: the only class that it names, or else the one that it begins with.

    A text that names none, and opens by denying something, as "The image does not depict a person" does, is a No.

    Args:
        text: The text.
        words: As from `words_for`.

    Returns:
        The class's number, or -1 for none.
    """
    owner = {word.strip().lower(): number for number, spelled in enumerate(words.values()) for word in spelled}
    counts = any(map(str.isdigit, owner))
    text = text.lower().replace("no one", "no people")
    known = "|".join(map(re.escape, sorted(owner, key=len, reverse=True))) + (_ANY_NUMBER if counts else "")
    matches = list(re.finditer(rf"(?<![^\W_])(?<!\w-)({known})(?![^\W_]|-(?!hand)\w)", text))
    # A text that lists the possible answers, as in "[Yes, No]", has not chosen one.
    gaps = (text[a.end() : b.start()] for a, b in pairwise(matches) if owner.get(a[0]) != owner.get(b[0]))
    if any(re.fullmatch(r"\W*(or\W*)?", gap) for gap in islice(gaps, 1)):
        return -1
    # "No" is an everyday word, so it is an answer only where a sentence leads with it, and any number outranks it.
    plain = [match for match in matches if match[0] not in ("no", "none")]
    leading = [match for match in matches if match not in plain and _LEADS.fullmatch(text[: match.start()])]
    leading = [match for match in leading if not _UNSURE.match(text[match.end() :])]
    matches = plain if counts and plain else [*leading, *plain]
    if not matches and "no" in owner and _DENIAL.match(text):
        return owner["no"]
    classes = {owner.get(match[0], -1) for match in matches}
    if len(classes) < 2:
        return min(classes, default=-1)
    return -1 if re.search(r"\w", text[: matches[0].start()]) else owner.get(matches[0][0], -1)


def instruction_for(words: Words) -> str:
    """Return the standard instruction that benchmarks put after a question."""
    return "Answer yes or no." if set(words.values()) == YES_AND_NO else "Answer with a single word."
