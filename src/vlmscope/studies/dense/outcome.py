"""What the dense interventions share: which pictures they run on, and what counts as the model's output."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax

from vlmscope import ops, tokens
from vlmscope.graph import Read
from vlmscope.studies.common import part_of
from vlmscope.studies.dense.profile import DenseProfile

Outputs = Float[np.ndarray, "*batch d"]
TOKENS_READ = 256
"""Of each picture, at later sites. An edit always takes all its visual tokens."""


class Output:
    """A VLM's `answer`, or else its next token's logits; an encoder's final CLS token, or else its mean token."""

    def __init__(self, profile: DenseProfile, answer: ops.Op | None) -> None:
        model, self.answers = profile.model, answer is not None
        self.speaks = model.can_generate
        if self.speaks:
            self.read = Read("logits", tokens.last, answer)
            self.measure = "change in the answer" if answer else "KL divergence of the next token"
        elif answer:
            raise ValueError(f"{model.name} gives no answer to read. Leave answer= out.")
        else:
            last = [site for site in model.sites() if site != "logits"][-1]
            has_cls = "cls" in model.token_table(last, profile.data[0])["kind"].values
            self.read = Read(last, tokens.cls if has_cls else tokens.visual, ops.Mean())
            self.measure = f"cosine distance of the final {'CLS' if has_cls else 'mean'} token"

    def vectors(self, values: Float[np.ndarray, "..."], dims: int) -> Outputs:
        """With one axis after the first `dims`. Logits are centred, since a shift of them all means nothing."""
        values = values.reshape(*values.shape[:dims], -1).astype(float)
        return values - values.mean(-1, keepdims=True) if self.speaks and not self.answers else values

    def distance(self, before: Outputs, after: Outputs) -> Float[np.ndarray, "*batch"]:
        if self.answers:
            return np.linalg.norm(after - before, axis=-1)
        if self.speaks:
            p, q = log_softmax(before, -1), log_softmax(after, -1)
            return (np.exp(p) * (p - q)).sum(-1)
        return 1 - (before * after).sum(-1) / np.linalg.norm(before, axis=-1) / np.linalg.norm(after, axis=-1)


def editable_sites(profile: DenseProfile, sites: list[str] | str | None) -> list[str]:
    """By default, every probed site that the model uses and that has a probe after it."""
    if profile.probes.task == "multiclass":
        raise ValueError("This study follows one direction, and a probe for several classes has several. Use a mask.")
    possible = [site for site in profile.probes.sites[:-1] if profile.model.sites(site, used=True)]
    if sites is None:
        return possible
    if others := [site for site in profile.model.sites(sites) if site not in possible]:
        raise ValueError(f"{others[0]} is not a probed site with a probe after it. Choose from {', '.join(possible)}.")
    return [site for site in possible if site in profile.model.sites(sites)]


def sites_by_part(profile: DenseProfile) -> dict[str, list[str]]:
    return {part: [site for site in profile.probes.sites if part_of(site) == part] for part in profile.acts}


def independent_tests(profile: DenseProfile) -> Int[np.ndarray, " sample"]:
    """One test sample of each group, in a seeded order. Those with one label throughout come last."""
    rows = np.random.default_rng(profile.seed).permutation(np.flatnonzero(profile.data["split"] == "test"))
    labels = profile.labels["vision"][rows]
    rows = rows[
        np.argsort(
            (labels.max("token") <= labels.min("token")).values | labels.isnull().all("token").values, kind="stable"
        )
    ]
    return rows[np.sort(np.unique(profile.data["group"][rows], return_index=True)[1])]
