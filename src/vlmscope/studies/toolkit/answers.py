"""How likely is the model to give each class's answer?"""

from __future__ import annotations

import numpy as np
import torch
import xarray as xr

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit.design import Design
from vlmscope.graph import Graph, Read
from vlmscope.model import Model
from vlmscope.ops import forms
from vlmscope.studies.toolkit.answer_words import YES_AND_NO, Words


def answer_read(answer: ops.Op | Read | None) -> Read:
    """Return a read as it is, and an op as a read of the last token's logits."""
    return answer if isinstance(answer, Read) else Read("logits", tokens.last, answer)


def matched_words(
    model: Model, data: Samples, words: Words, logits: xr.DataArray, design: Design, rows: np.ndarray
) -> Words:
    """Replace two classes' names by No and Yes if the model answers so, whichever way round fits those rows."""
    if len(words) > 2 or set(words.values()) == YES_AND_NO:
        return words
    log_probs = answer_log_probs(model, data, dict(enumerate(sorted(YES_AND_NO))), logits=logits).values[rows]
    data = data[rows]
    design = design[rows]
    is_asked_for = all(spelled[0].lower() in data.text("prompt", 0).lower() for spelled in words.values())
    if is_asked_for or np.exp(log_probs).sum(-1).mean() < 0.5:
        return words
    return dict(zip(words, sorted(YES_AND_NO, reverse=bool(design.difference(np.diff(log_probs))[0] < 0)), strict=True))


def answer_log_probs(
    model: Model, data: Samples, words: Words, edits: Graph | None = None, logits: xr.DataArray | None = None
) -> xr.DataArray:
    """Score each class's answer: the log-probability that the reply begins with its words, in any surface form.

    Args:
        model: A vision-language model.
        data: The samples.
        words: As from `words_for`.
        edits: A graph of edits to run with.
        logits: The last token's logits, `[sample, vocabulary]`, if you have them. Where every form is one token, the
            model then does not run.

    Returns:
        The log-probabilities, `[sample, *sweeps, answer]`.
    """
    answers = spellings(model, words)
    if logits is not None and all(len(form.ids) == 1 for answer in answers for form in answer):
        # A store's logits may not fit in memory.
        chunks = (torch.tensor(logits[start : start + 256].values) for start in range(0, len(logits), 256))
        values = torch.cat([*map(ops.LogProbs(answers), chunks)]).double().numpy()
        return xr.DataArray(values, {"answer": list(words)}, ("sample", "answer"))
    graph = (edits or Graph()) + Graph(answers=Read("logits", tokens.last, ops.LogProbs(answers)))
    read = model.run(graph, data)["answers"].reset_coords(drop=True).drop_vars(["sample", "feature"])
    return read.astype(float).rename(feature="answer").assign_coords(answer=list(words))


def spellings(model: Model, words: Words) -> list[list[ops.Tokens]]:
    """Return for each class every spelling of its words, whether that is one token or several."""
    by_class: list[list[ops.Tokens]] = []
    taken: set[forms.Ids] = set()
    for synonyms in words.values():
        of_class: set[forms.Ids] = set()
        for word in synonyms:
            of_word = forms.spellings(word.strip(), model.processor.tokenizer, model.anatomy.spell)
            if of_word & taken:
                raise ValueError(f"The answer {word.strip()!r} would stand for two labels. Give answers= for each.")
            of_class |= of_word
        if not of_class:
            raise ValueError(f"This model's tokenizer cannot spell {synonyms[0]!r}. Give other words in answers=.")
        taken |= of_class
        by_class.append([ops.Tokens(ids) for ids in sorted(of_class)])
    return by_class
