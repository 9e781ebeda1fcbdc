"""Maps that say where in the picture some words of a reply come from. `score_maps` says how far to trust each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy.special import roots_sh_legendre
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.display.default_maps import answered
from vlmscope.studies import toolkit as tk
from vlmscope.studies.explaining.reply import Reply, Target, summed
from vlmscope.views import counted

Maps = Float[np.ndarray, "target visual"]
_PREDICTING = tokens.predicting(tokens.response)
_ANY_PICTURE = "Write a general description of the image."
_STEPS = 5


def saliency_map(
    model: vs.Model,
    data: vs.Samples,
    method: str = "integrated_gradients",
    words: tokens.Selector = tokens.response,
    **generate_kwargs: Any,
) -> xr.DataArray:
    """Give each visual token a value for how much it has to do with some words of the reply.

    A map is a guess until it is tested, as by `score_maps`. The methods are `attention`, `relative_attention` (Zhang et
    al., 2025), `attention_gradient` (Chefer et al., 2021), `gradient_activation`, `integrated_gradients` from a grey
    picture, `lens` and `occlusion`. Several that are joined by `*` give the product of their positive parts.

    Args:
        model: A vision-language model.
        data: The samples. With no `response`, the model replies.
        method: One of those, or a product. The default scored best on photographs.
        words: A selector among the reply's tokens, such as `tokens.word("cat")`.
        **generate_kwargs: For the reply, as in `Model.generate`.

    Returns:
        The values, `[sample, token]`, which `vs.overlay` and `vs.explore` can draw.
    """
    factors_of(method)
    data = answered(model, model.sample_frames(data), **generate_kwargs)
    like = model.run(vs.Graph(map=vs.Read("llm.embed", tokens.visual, ops.Norm())), data)["map"]
    values = np.full(like.shape, np.nan)
    for row in counted("Mapping", range(len(data))):
        reply = Reply(model, data[row])
        values[row, : len(reply.visual)] = Mapper(reply, [reply.target_of(words)])(method)[0]
    return like.copy(data=values).rename(method)


def factors_of(method: str) -> list[str]:
    factors = [name.strip() for name in method.split("*")]
    unknown = [name for name in factors if name not in METHODS]
    if unknown:
        raise ValueError(f"There is no map {unknown[0]!r}. There are {', '.join(METHODS)}, and their products by '*'.")
    return factors


class Mapper:
    """It makes any map for some targets, and computes a factor that several have in common only once."""

    def __init__(self, reply: Reply, targets: Sequence[Target]) -> None:
        reply.require_places()
        self._reply = reply
        self._targets = targets
        self._made: dict[str, Maps] = {}

    def __call__(self, method: str) -> Maps:
        factors = factors_of(method)
        for name in factors:
            if name not in self._made:
                self._made[name] = METHODS[name](self._reply, self._targets)
        if len(factors) == 1:
            return self._made[factors[0]]
        return np.prod([self._made[name].clip(0) for name in factors], axis=0)


def _patterns(model: vs.Model) -> list[str]:
    sites = [site for site in model.sites() if site.startswith("llm") and site.endswith(".pattern")]
    if not sites:
        raise ValueError("This model's attention cannot be read, so use the map 'occlusion'.")
    return sites


def _mean_attention(reply: Reply, queries: tokens.Selector, data: vs.Samples) -> Float[np.ndarray, "*query visual"]:
    read = vs.Read(_patterns(reply.model), queries, ops.MeanHead(), keys=tokens.visual)
    return reply.run(vs.Graph(attention=read), data)["attention"].mean("site").values


def attention(reply: Reply, targets: Sequence[Target]) -> Maps:
    """Return the mean attention of all heads, from the tokens that predict each target."""
    by_token = _mean_attention(reply, _PREDICTING, reply.sample)
    return np.array([by_token[target].mean(0) for target in targets])


def relative_attention(reply: Reply, targets: Sequence[Target]) -> Maps:
    """Divide by the attention under a general question, which takes out the tokens that draw it whatever is asked."""
    general = _mean_attention(reply, tokens.last, reply.sample.assign(prompt=_ANY_PICTURE, response=None))
    return attention(reply, targets) / general.clip(1e-12)


@ops.op(across="feature")
def positive_part(values: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    return values.clamp(min=0)


def attention_gradient(reply: Reply, targets: Sequence[Target]) -> Maps:
    op = ops.TimesActivation() >> positive_part() >> ops.MeanHead()
    gradient = vs.Grad(_patterns(reply.model), _PREDICTING, op, of="said", keys=tokens.visual)
    read = reply.run(vs.Graph(said=reply.outcome(targets), map=gradient))["map"]
    return read.mean("site").sum("token").values


def gradient_activation(reply: Reply, targets: Sequence[Target]) -> Maps:
    gradient = vs.Grad(reply.entries, tokens.visual, ops.TimesActivation() >> ops.Sum("feature"), of="said")
    return reply.run(vs.Graph(said=reply.outcome(targets), map=gradient))["map"].sum("site").values


def integrated_gradients(reply: Reply, targets: Sequence[Target]) -> Maps:
    doses, weights = roots_sh_legendre(_STEPS)
    path = vs.Edit(reply.entries, tokens.visual, ops.Patch(reply.grey, dose=vs.Sweep("dose", doses.tolist())))
    gradient = vs.Grad(reply.entries, tokens.visual, ops.Attribution(reply.grey) >> ops.Sum("feature"), of="said")
    read = reply.run(vs.Graph(path, said=reply.outcome(targets), map=gradient))["map"]
    # At each dose the attribution is for the rest of the way to grey.
    return -(read * xr.DataArray(weights / (1 - doses), dims="dose")).sum(["dose", "site"]).values


def lens(reply: Reply, targets: Sequence[Target]) -> Maps:
    """Return the highest probability of each target's first token at each visual token, over the later blocks."""
    blocks = reply.model.sites("llm.*")
    firsts = [next(number for number in target if _says_something(reply, number, target)) for target in targets]
    ids, places = np.unique(reply.tokens["token_id"].to_numpy()[firsts], return_inverse=True)
    graph = tk.lens_reads(reply.model, blocks[len(blocks) // 2 :], tokens.visual, map=ops.LogProbs(ids.tolist()))
    return np.exp(reply.run(graph)["map"].max("block").values.reshape(len(reply.visual), -1).T[places])


def _says_something(reply: Reply, number: int, target: Target) -> bool:
    return bool(reply.tokens["token_text"].iloc[number].strip()) or number == target[-1]


def occlusion(reply: Reply, targets: Sequence[Target]) -> Maps:
    """Return for each visual token the mean cost of removing the regions that hold it."""
    masks = reply.regions.masks
    return summed(reply.region_costs, targets) @ masks / masks.sum(0).clip(1)


METHODS: dict[str, Callable[[Reply, Sequence[Target]], Maps]] = {
    method.__name__: method
    for method in (
        attention,
        relative_attention,
        attention_gradient,
        gradient_activation,
        integrated_gradients,
        lens,
        occlusion,
    )
}
