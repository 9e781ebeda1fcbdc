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
from vlmscope.ops.forms import surface_forms
from vlmscope.studies.toolkit.answer_words import YES_AND_NO, Words

Ids = tuple[int, ...]


def answer_read(answer: ops.Op | Read | None) -> Read:
    """A read as it is, or an op as a read of the last token's logits."""
    return answer if isinstance(answer, Read) else Read("logits", tokens.last, answer)


def matched_words(model: Model, data: Samples, words: Words, logits: xr.DataArray, design: Design) -> Words:
    """No and Yes in place of two classes' own names, if the model answers so: whichever way round fits the data."""
    if len(words) > 2 or set(words.values()) == YES_AND_NO:
        return words
    log_probs = answer_log_probs(model, data, dict(enumerate(sorted(YES_AND_NO))), logits=logits).values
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
    answers = spellings(model, data, words)
    if logits is not None and all(len(form.ids) == 1 for forms in answers for form in forms):
        # A store's logits may not fit in memory.
        chunks = (torch.tensor(logits[start : start + 256].values) for start in range(0, len(logits), 256))
        values = torch.cat([*map(ops.LogProbs(answers), chunks)]).double().numpy()
        return xr.DataArray(values, {"answer": list(words)}, ("sample", "answer"))
    graph = (edits or Graph()) + Graph(answers=Read("logits", tokens.last, ops.LogProbs(answers)))
    read = model.run(graph, data)["answers"].reset_coords(drop=True).drop_vars(["sample", "feature"])
    return read.astype(float).rename(feature="answer").assign_coords(answer=list(words))


def spellings(model: Model, data: Samples, words: Words) -> list[list[ops.Tokens]]:
    """For each class, every spelling of its words, whether that is one token or several."""
    tokenizer = model.processor.tokenizer
    numbered = [(word.strip(), number) for number, spelled in enumerate(words.values()) for word in spelled]
    owners = [(form, number) for word, number in numbered for form in surface_forms(word)]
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
        for ids in {spaced[form.strip()], *([alone] if len(alone) == 1 else [])}:
            if tokenizer.unk_token_id not in ids and forms.setdefault(ids, number) != number:
                raise ValueError(f"The answer {form.strip()!r} would stand for two labels. Give answers= for each.")
    if unsaid := [spelled for number, spelled in enumerate(words.values()) if number not in forms.values()]:
        raise ValueError(f"This model's tokenizer cannot spell {unsaid[0][0]!r}. Give other words in answers=.")
    return [[ops.Tokens(ids) for ids, owner in forms.items() if owner == number] for number in range(len(words))]
