"""What does the model itself answer? By greedy decoding, and by a choice among the possible answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Shaped
from matplotlib.axes import Axes

from vlmscope import tokens
from vlmscope.data import Samples
from vlmscope.fit.stats import Bootstrap
from vlmscope.graph import Graph, Read
from vlmscope.model import Model
from vlmscope.studies.common import classes_of, linked_groups
from vlmscope.studies.finding import Finding
from vlmscope.studies.flow.scores import Classes, accuracy
from vlmscope.studies.flow.wording import Words, answer_log_probs, named, words_for

NEW_TOKENS = 16


def model_answers(
    model: Model,
    data: Samples,
    label: str = "label",
    answers: Mapping[Any, Any] | None = None,
    max_new_tokens: int = NEW_TOKENS,
) -> ModelAnswers:
    """Ask each sample's prompt as it stands. `answers` gives each label's word or words, if not the label itself.

    The greedy answer is the one that the generated text names. The constrained one is the likeliest, with the
    probabilities of its surface forms added up.
    """
    words = words_for(classes_of(data, label), answers)
    reads = ask(model, data, Graph(), max_new_tokens)
    return ModelAnswers.of(model, data, label, linked_groups(data, label), words, reads)


def ask(model: Model, data: Samples, also: Graph, max_new_tokens: int = NEW_TOKENS) -> dict[str, xr.DataArray]:
    """The `text`, the last token's `logits`, and the reads in `also`."""
    if silent := [row for row in range(len(data)) if not data.text("prompt", row)]:
        raise ValueError(f"Sample {silent[0]} has no question. Give --prompt, or a 'prompt' column.")
    graph = also + Graph(logits=Read("logits", tokens.last))
    return model.generate(graph, data.assign(response=None), max_new_tokens=max_new_tokens)


@dataclass(frozen=True, repr=False)
class ModelAnswers(Finding):
    words: Words
    truth: Classes
    groups: Shaped[np.ndarray, " sample"]
    text: list[str]
    log_probs: xr.DataArray
    """`[sample, answer]`"""

    title = "The model's own answers"

    @classmethod
    def of(
        cls, model: Model, data: Samples, label: str, groups: np.ndarray, words: Words, reads: Mapping[str, Any]
    ) -> ModelAnswers:
        truth = np.array([list(words).index(cell) for cell in data.cells(label)])
        log_probs = answer_log_probs(model, data, words, logits=reads["logits"])
        return cls(words, truth, groups, reads["text"].values.tolist(), log_probs)

    @cached_property
    def greedy(self) -> Classes:
        return np.array([named(text, self.words) for text in self.text])

    @property
    def constrained(self) -> Classes:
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
        return pd.DataFrame({"label": labels[self.truth], "text": self.text} | decoded)

    @property
    def accuracy(self) -> dict[str, Any]:
        bootstrap = Bootstrap(self.groups)
        return {name: accuracy(self.truth, getattr(self, name), bootstrap) for name in ("greedy", "constrained")}

    @property
    def sentence(self) -> str:
        silent, right = np.mean(self.greedy < 0), self.accuracy
        return (
            f"On {len(self.truth)} pictures the model is right in {right['greedy']:.0%} by greedy decoding, and in "
            f"{right['constrained']:.0%} when it must choose. Always giving the commonest answer would be right in "
            f"{np.bincount(self.truth).max() / len(self.truth):.0%}."
        ) + f" {silent:.0%} of its texts name no answer." * bool(silent)

    def summary(self) -> dict[str, Any]:
        table = self.table.astype(object).where(self.table.notna(), None)
        return {"words": self.words, "accuracy": self.accuracy, "answers": table.to_dict("records")}

    @property
    def panels(self) -> int:
        return 2

    def draw(self, axes: list[Axes]) -> None:
        names = [own[0] for own in self.words.values()]
        for ax, name in zip(axes, ("greedy", "constrained"), strict=True):
            counts = np.zeros((len(names), len(names) + (name == "greedy")), dtype=int)
            np.add.at(counts, (self.truth, getattr(self, name)), 1)
            ax.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * counts.max(), aspect="auto")
            for (row, column), count in np.ndenumerate(counts):
                ax.text(column, row, str(count), ha="center", va="center")
            ax.set_xticks(range(counts.shape[1]), [*names, "no answer"][: counts.shape[1]])
            ax.set_yticks(range(len(names)), names)
            ax.set(title=f"{name.capitalize()} decoding", xlabel="the model's answer", ylabel="the correct answer")
