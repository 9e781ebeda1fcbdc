"""Find the two answers that stand for two classes, by what the model is inclined to say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float

from vlmscope import ops
from vlmscope.fit.stats import Estimate, wilson
from vlmscope.ops.forms import surface_forms

_TRUTH = {"yes": True, "y": True, "true": True, "1": True, "1.0": True}
_TRUTH |= {"no": False, "n": False, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Answer:
    classes: tuple[Any, Any]
    words: tuple[str, str]
    """What the model would say for each class."""
    readout: ops.LogitDiff
    """Positive for the second class."""
    is_inferred: bool
    """Whether the words were matched to the classes on training data, since the labels do not say which is Yes."""
    mass: float
    """The mean probability that the next token is one of the two."""
    accuracy: Estimate
    """How often the likelier of the two is right, on the test samples."""
    bias: str | None
    """The word that it prefers for every test sample, if there is one."""

    @property
    def sentence(self) -> str:
        (first, second), (no, yes) = self.classes, self.words
        meaning = f"“{yes}” is taken to mean the label {second} and “{no}” the label {first}"
        meaning += ", as fits the training data best" * self.is_inferred
        doubt = " That is so little that the model is mostly saying something else; try rewording the question."
        always = f" It prefers “{self.bias}” for every one of them." if self.bias else ""
        return (
            f"Choosing between “{yes}” and “{no}”, the model is right on {self.accuracy:.0%} of the test pictures "
            f"({meaning}).{always} The two words hold {self.mass:.0%} of its next-token probability."
            + doubt
            * (self.mass < 0.2)
        )


def truth_of(label: Any) -> bool | None:
    """Whether a label means yes or no, if it means either."""
    return _TRUTH.get(str(label).lower())


def choose_answer(
    tokenizer: Any, logits: xr.DataArray, labels: np.ndarray, split: np.ndarray, groups: np.ndarray
) -> Answer:
    """Of No and Yes, and the two classes' own names, the pair with the most probability on the training samples."""
    classes = tuple(np.unique(labels).tolist())
    truths, pairs = list(map(truth_of, classes)), dict[tuple[str, str], list[list[int]]]()
    for words in [("Yes", "No") if truths == [True, False] else ("No", "Yes"), (str(classes[0]), str(classes[1]))]:
        first, second = (_first_tokens(tokenizer, word.replace("_", " ")) for word in words)
        ids = [sorted(first - second), sorted(second - first)]
        if all(ids) and ids not in pairs.values():
            pairs[words] = ids

    train, test, positive = split == "train", split == "test", labels == classes[1]
    log_probs = [first_token_log_probs(logits, ids) for ids in pairs.values()]
    masses = [float(np.exp(values[train]).sum(-1).mean()) for values in log_probs]
    best = int(np.argmax(masses))
    (words, ids), lean = list(pairs.items())[best], np.diff(log_probs[best])[:, 0]
    is_inferred = words != tuple(map(str, classes)) and set(truths) != {False, True}
    if is_inferred and lean[train & positive].mean() < lean[train & ~positive].mean():
        words, ids, lean = (words[1], words[0]), ids[::-1], -lean
    right = float(np.mean((lean > 0)[test] == positive[test]))
    accuracy = Estimate(right, *wilson(right, len(set(groups[test]))))
    said = {words[int(second)] for second in lean[test] > 0}
    bias = said.pop() if len(said) == 1 else None
    return Answer(classes, words, ops.LogitDiff(ids[1], ids[0]), is_inferred, masses[best], accuracy, bias)


def first_token_log_probs(logits: xr.DataArray, answers: Any) -> Float[np.ndarray, "sample answer"]:
    """A few samples at a time, since a store's logits may not fit in memory."""
    chunks = (torch.tensor(logits[start : start + 256].values) for start in range(0, len(logits), 256))
    return torch.cat([*map(ops.LogProbs(answers), chunks)]).numpy()


def _first_tokens(tokenizer: Any, word: str) -> set[int]:
    firsts = {tokenizer.encode(form, add_special_tokens=False)[0] for form in surface_forms(word)}
    return {token for token in firsts if tokenizer.decode(token).strip()}
