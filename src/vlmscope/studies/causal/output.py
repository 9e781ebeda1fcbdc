"""What counts as the model's output, where there need be no answer."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax

import vlmscope as vs
from vlmscope import ops, tokens

Outputs = Float[np.ndarray, "*batch d"]
TOKENS_READ = 256
"""Of each picture, at later sites. An edit always takes all its visual tokens."""


class Output:
    """A VLM's `answer`, or else its next token's logits; an encoder's final CLS token, or else its mean token."""

    def __init__(self, model: vs.Model, data: vs.Samples, answer: ops.Op | None) -> None:
        self.answers = answer is not None
        self.speaks = model.can_generate
        if self.speaks:
            self.read = vs.Read("logits", tokens.last, answer)
            self.measure = "change in the answer" if answer else "KL divergence of the next token"
        elif answer:
            raise ValueError(f"{model.name} gives no answer to read. Leave answer= out.")
        else:
            last = [site for site in model.sites() if site != "logits"][-1]
            has_cls = "cls" in model.token_table(last, data[0])["kind"].values
            self.read = vs.Read(last, tokens.cls if has_cls else tokens.visual, ops.Mean())
            self.measure = f"cosine distance of the final {'CLS' if has_cls else 'mean'} token"

    def vectors(self, values: Float[np.ndarray, "..."], dims: int) -> Outputs:
        """Flatten the outputs after their first `dims`. Logits are centred, since a shift of them all means nothing."""
        values = values.reshape(*values.shape[:dims], -1).astype(float)
        return values - values.mean(-1, keepdims=True) if self.speaks and not self.answers else values

    def distance(self, before: Outputs, after: Outputs) -> Float[np.ndarray, "*batch"]:
        if self.answers:
            return np.linalg.norm(after - before, axis=-1)
        if self.speaks:
            p = log_softmax(before, -1)
            q = log_softmax(after, -1)
            return (np.exp(p) * (p - q)).sum(-1)
        return 1 - (before * after).sum(-1) / np.linalg.norm(before, axis=-1) / np.linalg.norm(after, axis=-1)
