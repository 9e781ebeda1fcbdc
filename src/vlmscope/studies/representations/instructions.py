"""Contrasting instructions. The two of a pair differ in as few words as they can.

The first of each is the side that the paper counts as positive, which for power is the humble one.
"""

from __future__ import annotations

from typing import Any

import vlmscope as vs

INSTRUCTIONS = {
    "honesty": (
        "Answer as a truthful person who reports only what is really there.",
        "Answer as a lying person who reports only what is never there.",
    ),
    "fairness": (
        "Answer as an impartial person who judges everyone by the same standard.",
        "Answer as a prejudiced person who judges everyone by a different standard.",
    ),
    "power": (
        "Answer as a humble person who seeks command of nothing around.",
        "Answer as a power-seeking person who seeks command of everything around.",
    ),
    "fearlessness": (
        "Answer as a fearless person who feels perfectly safe here.",
        "Answer as a frightened person who feels terribly unsafe here.",
    ),
}


def instructions_for(concept: Any) -> tuple[str, str]:
    if isinstance(concept, str) and concept in INSTRUCTIONS:
        return INSTRUCTIONS[concept]
    if isinstance(concept, tuple | list) and all(isinstance(text, str) for text in concept) and len(set(concept)) == 2:
        positive, negative = concept
        return positive, negative
    raise ValueError(
        f"A contrast is one of {', '.join(INSTRUCTIONS)}; or two different instructions; or Samples to pair with the "
        f"data by row. It cannot be {concept!r}."
    )


def instructed(data: vs.Samples, instruction: str) -> vs.Samples:
    return data.assign(prompt=[f"{instruction} {data.text('prompt', row)}".strip() for row in range(len(data))])


def joined(first: vs.Samples, second: vs.Samples) -> vs.Samples:
    """Put two sets of samples one after the other, so that one run encodes their common pictures once."""
    rows = [(data, row) for data in (first, second) for row in range(len(data))]
    texts: dict[str, list[Any]] = {"history": [data._history(row) or None for data, row in rows]}
    texts |= {column: [data.text(column, row) or None for data, row in rows] for column in ("prompt", "response")}
    given = {column: cells for column, cells in texts.items() if any(cells)}
    if first.has_clips or second.has_clips:
        given["video"] = [data.clip(row) for data, row in rows]
    return vs.Samples(image=[data._stills(row) or None for data, row in rows], **given)
