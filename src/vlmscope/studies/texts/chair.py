"""CHAIR: how often a caption names an object that is not in its picture."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd


def chair(
    words: Mapping[str, Iterable[str]] | Iterable[str], column: str = "objects"
) -> Callable[[str, Mapping[str, Any]], dict[str, Any]]:
    """Make a judge of object hallucination for `judge_texts`, from your own word lists (Rohrbach et al., 2018).

    Words are matched whole, in any letter case, the longest phrase first, and with a plural in -s, -es or -ies. An
    object that the lists lack counts for nothing, and a denial such as "no dog" counts as a mention.

    Args:
        words: For each object, the other words that name it, such as `{"person": ["man", "woman", "people"]}`. Or just
            the objects.
        column: The data's column of the objects that are in each picture, as a list or with commas between them.

    Returns:
        The judge. Its `CHAIR_i` is the share of mentions that are of absent objects, `CHAIR_s` the share of texts with
        such a mention, and `recall` the share of the present objects that are mentioned.

    Example:
        >>> judge = vs.studies.chair({"dog": ["puppy"], "hot dog": [], "cat": []})
        >>> judge("Two puppies and a cat eat a hot dog.", {"objects": "dog, hot dog"})
        {'CHAIR_i': (1, 3), 'CHAIR_s': True, 'recall': (2, 2)}
    """
    objects = _objects_by_phrase(words)
    phrases = (r"[\s-]+".join(map(re.escape, phrase.split())) for phrase in sorted(objects, key=len, reverse=True))
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(phrases)})(?!\w)")

    def judge(text: str, row: Mapping[str, Any]) -> dict[str, Any]:
        if column not in row:
            raise ValueError(f"The data has no column {column!r} of the objects in each picture. It has {list(row)}.")
        names = _listed(row[column])
        unknown = [name for name in names if name not in objects]
        if unknown:
            raise ValueError(f"The column {column!r} names {unknown[0]!r}, which is in none of the word lists.")
        present = {objects[name] for name in names}
        mentions = [objects[_plain(phrase)] for phrase in pattern.findall(text.casefold())]
        absent = [mention for mention in mentions if mention not in present]
        recall = len(present.intersection(mentions)), len(present)
        return {"CHAIR_i": (len(absent), len(mentions)), "CHAIR_s": bool(absent), "recall": recall}

    return judge


def _objects_by_phrase(words: Mapping[str, Iterable[str]] | Iterable[str]) -> dict[str, str]:
    lists = words if isinstance(words, Mapping) else dict.fromkeys(_listed(words), ())
    written: dict[str, str] = {}
    for name, others in lists.items():
        for phrase in (_plain(name), *_listed(others)):
            if written.setdefault(phrase, name) != name:
                raise ValueError(f"{phrase!r} is listed for both {written[phrase]!r} and {name!r}.")
    if not written or "" in written:
        raise ValueError("CHAIR needs the names of some objects, and none of them may be empty.")
    # A word as it is listed comes before another's plural, as "glasses" does before that of "glass".
    return {plural: name for phrase, name in written.items() for plural in _plurals(phrase)} | written


def _plurals(phrase: str) -> list[str]:
    if re.search(r"[^aeiou]y$", phrase):
        return [f"{phrase[:-1]}ies"]
    if phrase.endswith("o"):
        return [f"{phrase}s", f"{phrase}es"]
    return [f"{phrase}es" if phrase.endswith(("s", "x", "z", "ch", "sh")) else f"{phrase}s"]


def _listed(names: Any) -> list[str]:
    """Read the objects in a cell. An empty one is a picture with none of them."""
    if pd.api.types.is_scalar(names) and pd.isna(names):
        return []
    if isinstance(names, Mapping):
        raise ValueError(f"Give the objects as a list of the names of those that are present, and not as {names}.")
    parts = re.split("[,;]", names) if isinstance(names, str) else names
    return [_plain(part) for part in parts if part.strip()]


def _plain(phrase: str) -> str:
    return " ".join(phrase.casefold().replace("-", " ").split())
