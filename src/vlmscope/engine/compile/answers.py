"""Lay out the sequences that score answers of several tokens.

An answer's probability is a product over its tokens, each given those before it. So the sample runs once for each
way in which an answer can begin, with those tokens after the place at which the answer is read. A token of such a
sequence is a *node*, and a token that it may choose is an *edge*. A form of an answer is a path of edges.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from vlmscope.engine.compile.picking import Picker
from vlmscope.engine.compile.selection import Selection
from vlmscope.engine.runtime.job import CERTAIN, IMPOSSIBLE
from vlmscope.ops.forms import Forms, Ids
from vlmscope.ops.rows import ByRow


class Tail(NamedTuple):
    """What follows the prompt in one sequence."""

    kept: int | None
    """How many tokens of the data's response stay, or None for all."""
    added: Ids
    """The tokens after those, which count as generated ones."""


@dataclass(frozen=True)
class AnswerTree:
    """For one sample and one read."""

    node_sequences: Int[np.ndarray, " node"]
    """Which of the sample's sequences computes each node. They are in that order, and so are the edges."""
    node_positions: Int[np.ndarray, " node"]
    edge_nodes: Int[np.ndarray, " edge"]
    edge_tokens: Int[np.ndarray, " edge"]
    paths: Int[np.ndarray, "token form step"]
    """The edges of each form, at each token that is read. They are padded with `CERTAIN`."""
    parents: Int[np.ndarray, " form"]
    """The longest other form that each begins with, as "10" does with "1", or -1."""
    beyond_parent: Int[np.ndarray, "token form step"]
    """The edges of each form after those of its parent. A form that has none is `IMPOSSIBLE` there."""


def own_tail(picker: Picker) -> Tail:
    """Return the sample's own tokens after its prompt, less the final generated one, which is never fed back."""
    return Tail(None, () if picker.reply is None else picker.reply[:-1])


def wanted_tails(picker: Picker, selection: Selection) -> set[Tail]:
    """Return the sequences that a read needs, some of which may be the start of others."""
    starts = {form[:-1] for answer in _forms_of(picker, selection) for form in answer if len(form) > 1}
    contexts = [context for context in _contexts(picker, selection).values() if context is not None]
    return {Tail(context.kept, context.added + start) for context in contexts for start in starts}


def fewest_tails(own: Tail, wanted: set[Tail]) -> tuple[Tail, ...]:
    """Return the sequences that are not the start of another. The last is the main one, which begins as `own` does."""
    ordered = sorted({own, *wanted}, key=lambda tail: (tail.kept is None, tail.kept or 0, tail.added))
    tails = [tail for tail, after in zip(ordered, [*ordered[1:], None], strict=True) if not _begins(after, tail)]
    main = next(tail for tail in tails if _begins(tail, own))
    return (*(tail for tail in tails if tail != main), main)


def answer_tree(picker: Picker, selection: Selection, tails: tuple[Tail, ...]) -> AnswerTree:
    forms_by_answer = _forms_of(picker, selection)
    forms = [form for answer in forms_by_answer for form in answer]
    contexts = _contexts(picker, selection)
    if None in contexts.values() and not all(min(map(len, answer)) == 1 for answer in forms_by_answer):
        raise ValueError(
            "an answer takes several tokens in every spelling, and inside the prompt only one can be scored. Give the "
            "id of its first token, or read it at tokens.last."
        )

    # Where several sequences have a node, the last computes it.
    sequence_of = {
        Tail(tail.kept, tail.added[:length]): number
        for number, tail in enumerate(tails)
        for length in range(1, len(tail.added) + 1)
    }

    def node(position: int, context: Tail | None, start: Ids) -> tuple[int, int]:
        if context is None or not start:
            return len(tails) - 1, position
        return sequence_of[Tail(context.kept, context.added + start)], position + len(start)

    # Inside the prompt, the prompt's own next token follows, so no longer form can.
    edge_paths = {
        (place, number): [(*node(position, context, form[:step]), token) for step, token in enumerate(form)]
        for place, (position, context) in enumerate(contexts.items())
        for number, form in enumerate(forms)
        if context is not None or len(form) == 1
    }
    edges = sorted({edge for path in edge_paths.values() for edge in path})
    edge_numbers = {edge: number for number, edge in enumerate(edges)}
    table = np.array(edges)
    nodes, edge_nodes = np.unique(table[:, :2], axis=0, return_inverse=True)

    form_numbers = {form: number for number, form in enumerate(forms)}
    parents = np.array([_parent(form, form_numbers) for form in forms])
    paths, beyond_parent = np.full((2, len(contexts), len(forms), max(map(len, forms))), CERTAIN)
    paths[..., 0] = beyond_parent[..., 0] = IMPOSSIBLE
    for (place, number), path in edge_paths.items():
        numbers = [edge_numbers[edge] for edge in path]
        paths[place, number, : len(numbers)] = numbers
        if parents[number] >= 0:
            rest = numbers[len(forms[parents[number]]) :]
            beyond_parent[place, number, : len(rest)] = rest
    return AnswerTree(nodes[:, 0], nodes[:, 1], edge_nodes.ravel(), table[:, 2], paths, parents, beyond_parent)


def _forms_of(picker: Picker, selection: Selection) -> Forms:
    forms = selection.answers
    return forms.at(picker.place) if isinstance(forms, ByRow) else forms


def _contexts(picker: Picker, selection: Selection) -> dict[int, Tail | None]:
    """Return what lies between the prompt and an answer, for each position that is read. Inside the prompt, None."""
    contexts: dict[int, Tail | None] = {}
    for position in picker.tokens(selection).tolist():
        after_prompt = position + 1 - picker.prompt_length
        if after_prompt < 0:
            contexts[position] = None
        elif after_prompt < picker.response_length:
            contexts[position] = Tail(after_prompt, ())
        else:
            contexts[position] = Tail(None, own_tail(picker).added[: after_prompt - picker.response_length])
    return contexts


def _parent(form: Ids, numbers: dict[Ids, int]) -> int:
    return next((numbers[form[:end]] for end in range(len(form) - 1, 0, -1) if form[:end] in numbers), -1)


def _begins(tail: Tail | None, start: Tail) -> bool:
    return tail is not None and tail.kept == start.kept and tail.added[: len(start.added)] == start.added
