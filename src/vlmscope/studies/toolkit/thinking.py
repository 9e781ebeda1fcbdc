"""A model that reasons before it answers does not give its answer as its first token."""

from __future__ import annotations

from vlmscope.data import Samples
from vlmscope.model import Model


def without_thinking(model: Model, data: Samples) -> Model:
    """Make sure that a model's first token is its answer. One that thinks first is refused.

    Args:
        model: Any model. Its thinking is off already, if its chat template allows that and you have not turned it on.
        data: Its first sample is tried.

    Returns:
        The same model.
    """
    if isinstance(data, Samples) and "response" not in data:
        model._require_answer_first(data)
    return model
