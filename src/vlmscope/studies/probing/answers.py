"""What does the model itself answer? By greedy decoding, and by a choice among the possible answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import tokens
from vlmscope.fit.stats import wilson
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.splits import classes_of

NEW_TOKENS = 16
Classes = Int[np.ndarray, " sample"]
"""Class numbers, with -1 for no answer."""


def model_answers(
    model: vs.Model,
    data: vs.Samples,
    label: str = "label",
    answers: Mapping[Any, Any] | None = None,
    max_new_tokens: int = NEW_TOKENS,
) -> ModelAnswers:
    """Score the model's own answers, by greedy decoding and by constrained decoding.

    The greedy answer is the one that the generated text names. The constrained one is the likeliest, with the
    probabilities of its surface forms added up.

    Args:
        model: The model to study.
        data: The samples. Each prompt is asked as it stands.
        label: The column that holds each sample's class.
        answers: For each label, the word or words that the model says for it. By default Yes and No for labels that
            mean them, a count's word and digits, or else the label itself.
        max_new_tokens: Of each text.

    Returns:
        The texts, the answers and their accuracy.
    """
    data = model.sample_frames(data)
    words = tk.words_for(classes_of(data, label), answers)
    model = tk.without_thinking(model, data.assign(response=None))
    reads = ask(model, data, vs.Graph(), max_new_tokens)
    return ModelAnswers._of(model, data, tk.design_of(data, label), words, reads)


def ask(model: vs.Model, data: vs.Samples, also: vs.Graph, max_new_tokens: int = NEW_TOKENS) -> dict[str, xr.DataArray]:
    """Return the model's `text`, the last token's `logits`, and the reads in `also`."""
    silent = [row for row in range(len(data)) if not data.text("prompt", row)]
    if silent:
        raise ValueError(f"Sample {silent[0]} has no question. Give --prompt, or a 'prompt' column.")
    graph = also + vs.Graph(logits=vs.Read("logits", tokens.last))
    return model.generate(graph, data.assign(response=None), max_new_tokens=max_new_tokens)


@dataclass(frozen=True, repr=False)
class ModelAnswers(tk.Finding):
    """What a model answers, from `model_answers`.

    Attributes:
        text: Each sample's generated text.
        log_probs: The log-probability of each class's answer, `[sample, answer]`.
        words: The words that count for each class.
    """

    words: tk.Words
    design: tk.Design
    text: list[str]
    log_probs: xr.DataArray

    title = "The model's own answers"
    grid = (1, 2)

    @classmethod
    def _of(cls, model: vs.Model, data: vs.Samples, design: tk.Design, words: tk.Words, reads: Any) -> ModelAnswers:
        log_probs = tk.answer_log_probs(model, data, words, logits=reads["logits"])
        return cls(words, design, reads["text"].values.tolist(), log_probs)

    @cached_property
    def greedy(self) -> Classes:
        """The number of the class that each text names, or -1 for none."""
        return np.array([tk.named(text, self.words) for text in self.text])

    @property
    def constrained(self) -> Classes:
        """The number of each sample's likeliest class."""
        return self.log_probs.values.argmax(-1)

    @property
    def choice(self) -> Classes:
        """The greedy answer, or the constrained one where the text names none."""
        return np.where(self.greedy < 0, self.constrained, self.greedy)

    @property
    def table(self) -> pd.DataFrame:
        """A row per sample: its label, the text, and the label that each decoding gives."""
        labels = np.array([*self.words, None], dtype=object)
        decoded = {name: labels[getattr(self, name)] for name in ("greedy", "constrained")}
        return pd.DataFrame({"label": labels[self.design.truth], "text": self.text} | decoded)

    @property
    def accuracy(self) -> dict[str, tk.Estimate]:
        """The share of right answers, by each decoding."""
        shares = {name: np.mean(getattr(self, name) == self.design.truth) for name in ("greedy", "constrained")}
        return {name: tk.Estimate(share, *wilson(share, self.design.independent)) for name, share in shares.items()}

    @property
    def sentence(self) -> str:
        silent = np.mean(self.greedy < 0)
        right = self.accuracy
        mass = np.exp(self.log_probs.values).sum(1).mean()
        meant = ", ".join(f"“{words[0]}” for {label}" for label, words in self.words.items())
        text = (
            f"The answers are taken to be {meant}, and hold {mass:.0%} of the probability. On {len(self.text)} samples "
            f"the model is right in {right['greedy']:.0%} by greedy decoding, and in {right['constrained'].value:.0%} "
            f"when it must choose. The commonest label alone is right in "
            f"{np.bincount(self.design.truth).max() / len(self.text):.0%}."
        )
        return f"{text} {silent:.0%} of the texts name no answer." if silent else text

    def draw(self, axes: list[Axes]) -> None:
        names = [words[0] for words in self.words.values()]
        for ax, name in zip(axes, ("greedy", "constrained"), strict=True):
            counts = np.zeros((len(names), len(names) + (name == "greedy")), dtype=int)
            np.add.at(counts, (self.design.truth, getattr(self, name)), 1)
            ax.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * counts.max(), aspect="auto")
            for (row, column), count in np.ndenumerate(counts):
                ax.text(column, row, str(count), ha="center", va="center")
            ax.set_xticks(range(counts.shape[1]), [*names, "no answer"][: counts.shape[1]])
            ax.set_yticks(range(len(names)), names)
            ax.set(title=f"{name.capitalize()} decoding", xlabel="the model's answer", ylabel="the correct answer")
