"""Ops that read the model's answer from its logits."""

from __future__ import annotations

from typing import Any

from vlmscope.ops import kernels
from vlmscope.ops.base import Baseline, Op, Place, Ref, count_argument
from vlmscope.ops.edits import recorded
from vlmscope.ops.forms import Forms, answer_argument, first_tokens, form_numbers, forms_of, largest_id, longest
from vlmscope.ops.rows import ByRow
from vlmscope.ops.steps import TARGETS, Step
from vlmscope.values import Placeholder


class _OnLogits(Op):
    def _require_logits(self, place: Place) -> None:
        if place.site not in (None, "logits"):
            raise ValueError(
                "Answers are read at the site 'logits' or after ops.Lens(); these features are not tokens."
            )

    def _scoring_step(self, place: Place, fn: Any, of_forms: Any, answers: Any, **details: Any) -> list[Step]:
        """Make the step that scores some answers.

        `fn` takes the logits. Where an answer has several tokens, `of_forms` takes each form's log-probability.
        """
        self._require_logits(place)
        forms: Forms | ByRow = forms_of(answers, place)
        if longest(forms) > 1:
            return self._step(place, of_forms, {"answers": form_numbers(forms)}, forms=forms, **details)
        args = {"answers": first_tokens(forms)}
        return self._step(place, fn, args, forms=forms, largest_id=largest_id(forms), **details)


class LogitDiff(_OnLogits):
    """The logit difference between two answers, `log P(a) - log P(b)`, as one number for each token that is read.

    A word's probability is the sum over its spellings, in lower case and capitalised, however many tokens they take.
    Inside the prompt, where nothing can follow, only those of one token count. A word with a leading space is taken as
    it is.

    Args:
        a: A word or phrase, a token id, `ops.Tokens`, or a list of those whose probabilities add. For an image
            classifier, a class's name or number.
        b: The answer to compare with, in the same forms.

    Example:
        >>> model.run(vs.Graph(answer=vs.Read("logits", tokens.last, ops.LogitDiff("Yes", "No"))), data)["answer"].shape
        (2,)
    """

    a: Any
    b: Any

    def __post_init__(self) -> None:
        self._set(a=answer_argument(self.a), b=answer_argument(self.b))

    def _steps(self, place: Place) -> list[Step]:
        return self._scoring_step(place, kernels.logit_diff, kernels.logit_diff, (self.a, self.b), gives=[])


class LogProbs(_OnLogits):
    """The log-probability of each of some answers, along `feature`.

    Args:
        answers: A list of answers, each as in `LogitDiff`.
    """

    answers: Any

    def __post_init__(self) -> None:
        answers = answer_argument(self.answers)
        self._set(answers=answers if isinstance(answers, tuple | Placeholder) else (answers,))

    def _steps(self, place: Place) -> list[Step]:
        labels = None if isinstance(self.answers, ByRow) else list(map(_label, self.answers))
        return self._scoring_step(place, kernels.log_probs, kernels.answer_logits, self.answers, labels=labels)


class LogLikelihood(_OnLogits):
    """The log-probability of each selected token of the data's `response`, given all that comes before it.

    In `generate` it also scores `tokens.generated`, the final one included.
    """

    def _steps(self, place: Place) -> list[Step]:
        self._require_logits(place)
        return self._step(place, kernels.log_likelihood, {"ids": Ref(TARGETS)}, gives=[])


class LogSoftmax(_OnLogits):
    """Turn logits into the log-probabilities of the whole vocabulary, as before `TopK`."""

    def _steps(self, place: Place) -> list[Step]:
        self._require_logits(place)
        return self._step(place, kernels.log_softmax)


class KL(_OnLogits):
    """The Kullback-Leibler divergence `KL(unedited || edited)` of the next token at each selected position, in nats.

    Args:
        reference: The logits to compare with, or the donors or `vs.Run` that give them. By default they are those of
            the same tokens in the unedited run.
    """

    reference: Any = Baseline()

    def _steps(self, place: Place) -> list[Step]:
        self._require_logits(place)
        args = {"reference": recorded(self.reference, place)}
        return self._step(place, kernels.kl, args, gives=[], along=["reference"], per_token=["reference"])


class TopK(Op):
    """The largest values along `feature`, such as the likeliest next tokens.

    They lie along `rank`. A result names them in its `index` coordinate, and for logits in `word`.

    Args:
        k: How many.
    """

    k: Any

    def __post_init__(self) -> None:
        self._set(k=count_argument(self.k, "k"))

    def _steps(self, place: Place) -> list[Step]:
        return self._step(place, kernels.top_k, self._field_values(), gives=["rank"])


def _label(answer: Any) -> str | int:
    if isinstance(answer, ByRow):
        return answer.column or answer.source
    return answer if isinstance(answer, str | int) else str(list(answer) if isinstance(answer, tuple) else answer)
