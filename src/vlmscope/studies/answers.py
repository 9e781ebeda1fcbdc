"""Find the two answers that stand for two classes, by what the model is inclined to say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool

from vlmscope import ops, tokens
from vlmscope.fit.stats import Estimate, wilson
from vlmscope.graph import Graph, Read
from vlmscope.ops.answers import surface_forms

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


class Candidates:
    """No and Yes, and the classes' own names where their first tokens differ."""

    def __init__(self, tokenizer: Any, classes: tuple[Any, Any]) -> None:
        self.classes = classes
        truths = [_TRUTH.get(str(label).lower()) for label in classes]
        self.knows_yes = set(truths) == {False, True}
        self.pairs: dict[tuple[str, str], list[list[int]]] = {}
        for words in [("Yes", "No") if truths == [True, False] else ("No", "Yes"), (str(classes[0]), str(classes[1]))]:
            first, second = (_first_tokens(tokenizer, word.replace("_", " ")) for word in words)
            ids = [sorted(first - second), sorted(second - first)]
            if all(ids) and ids not in self.pairs.values():
                self.pairs[words] = ids

    def graph(self) -> Graph:
        reads = (Read("logits", tokens.last, ops.LogProbs(ids)) for ids in self.pairs.values())
        return Graph(**{f"answers {number}": read for number, read in enumerate(reads)})

    def choose(
        self,
        reads: dict[str, xr.DataArray],
        positive: Bool[np.ndarray, " sample"],
        split: np.ndarray,
        groups: np.ndarray,
    ) -> Answer:
        """The pair with the most probability on the training samples."""
        train, test = split == "train", split == "test"
        log_probs = [reads[f"answers {number}"].values for number in range(len(self.pairs))]
        masses = [float(np.exp(values[train]).sum(-1).mean()) for values in log_probs]
        best = int(np.argmax(masses))
        (words, ids), lean = list(self.pairs.items())[best], np.diff(log_probs[best])[:, 0]
        is_inferred = words != tuple(map(str, self.classes)) and not self.knows_yes
        if is_inferred and lean[train & positive].mean() < lean[train & ~positive].mean():
            words, ids, lean = (words[1], words[0]), ids[::-1], -lean
        right = float(np.mean((lean > 0)[test] == positive[test]))
        accuracy = Estimate(right, *wilson(right, len(set(groups[test]))))
        said = {words[int(second)] for second in lean[test] > 0}
        bias = said.pop() if len(said) == 1 else None
        return Answer(self.classes, words, ops.LogitDiff(ids[1], ids[0]), is_inferred, masses[best], accuracy, bias)


def _first_tokens(tokenizer: Any, word: str) -> set[int]:
    firsts = {tokenizer.encode(form, add_special_tokens=False)[0] for form in surface_forms(word)}
    return {token for token in firsts if tokenizer.decode(token).strip()}
