"""Visit a mixture of experts' router: its logits, or the weights that it gives the experts.

Most routers return the logits beside the weights and the indices that they have made of them, and their block throws
the logits away. So after an edit of the logits the choice is made again here, by the model's own rule. That rule is
held to what the router returned for the logits as they were.

Every tensor is flat, with one row for each token of the batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.engine.runtime.job import Operation, SiteVisit, State

ByExpert = Float[Tensor, "token expert"]
Choice = tuple[Float[Tensor, "token slot"], Int[Tensor, "token slot"]]
"""The weights of each token's experts, and which those are."""
Apply = Callable[[ByExpert], ByExpert | None]
"""Makes a visit's operations, and returns the edited values if there was an edit."""

DECISIVE_LOGIT = 50.0
"""An expert whose logit is edited to above this is always chosen, and one below its negative never."""


def visit_router(router: Any, visit: SiteVisit, apply: Apply, state: State) -> None:
    output = router.output
    rule = visit["routing"]
    place = 1 if rule == "gated input" else 0
    logits = output if rule == "own" else output[place]
    edited = apply(logits)
    if edited is None:
        return
    fault = f"The edit at {visit['site']} rules out every expert of some token. Leave it at least one."
    state["checks"].append((edited.detach().amax(-1).float().sum(), fault))
    if rule == "own":
        router.output = edited
        return

    with torch.no_grad():
        expected = _dense(*_chosen(router._module, rule, logits, logits), logits.shape[-1])
        is_own_rule = torch.isclose(expected.float(), _weights_in(output, rule).float(), rtol=0.02, atol=1e-4).all()
    fault = (
        f"{visit['site']} does not choose its experts by the rule of its class, so an edit cannot re-route it. Edit "
        "the site that ends in .experts."
    )
    state["checks"].append((torch.where(is_own_rule, 0.0, torch.nan), fault))

    weights, indices = _chosen(router._module, rule, edited, logits)
    if rule == "gated input":
        router.output = _dense(weights, indices, edited.shape[-1]), edited
    else:
        router.output = edited, weights.to(output[1].dtype), indices


def visit_experts(router: Any, visit: SiteVisit, apply: Apply) -> None:
    output = router.output
    edited = apply(_weights_in(output, visit["routing"]))
    if edited is None:
        return
    if visit["routing"] == "gated input":
        router.output = edited, output[1]
        return

    logits, _, indices = output
    # An expert that was not chosen has a gradient too, which only running it can give.
    runs_all = edited.requires_grad and any(map(_is_differentiated, visit["operations"]))
    indices = _with_added_experts(edited, indices, runs_all)
    router.output = logits, edited.gather(-1, indices), indices


def _is_differentiated(operation: Operation) -> bool:
    return operation["is_gradient"] or any(step["learned"] for step in operation["steps"])


def _with_added_experts(weights: ByExpert, indices: Int[Tensor, "token k"], runs_all: bool) -> Tensor:
    """Return the router's own experts, and after them as many others as any token now gives a weight to."""
    is_chosen = torch.zeros_like(weights, dtype=torch.bool).scatter(-1, indices, True)
    is_added = (weights != 0) & ~is_chosen
    count = weights.shape[-1] - indices.shape[-1] if runs_all else int(is_added.sum(-1).max())
    priority = is_added.float() - is_chosen.float()
    return torch.cat([indices, priority.topk(count).indices], -1)


def _weights_in(output: Any, rule: str | None) -> ByExpert:
    if rule == "gated input":
        return output[0]
    logits, weights, indices = output
    return _dense(weights, indices, logits.shape[-1])


def _dense(weights: Float[Tensor, "token slot"], indices: Int[Tensor, "token slot"], experts: int) -> ByExpert:
    return weights.new_zeros(len(weights), experts).scatter(-1, indices, weights)


def _chosen(router: Any, rule: str | None, logits: ByExpert, unedited: ByExpert) -> Choice:
    if rule == "grouped":
        return _by_groups(router, logits, unedited)
    if rule == "gated input":
        best = logits.topk(router.top_k)
        return best.values.float().sigmoid().to(logits.dtype), best.indices
    best = logits.softmax(-1, dtype=torch.float32).topk(router.top_k)
    return best.values / best.values.sum(-1, keepdim=True), best.indices


def _by_groups(router: Any, logits: ByExpert, unedited: ByExpert) -> Choice:
    """Route by GLM's rule: a bias affects the choice and not the weights, and only the best groups are open."""
    scores = logits.sigmoid()
    # A sigmoid stays within 0 and 1, so the bias alone could keep a banned expert in, or a forced one out.
    is_decided = (logits != unedited) & (logits.abs() > DECISIVE_LOGIT)
    merits = scores.detach() + router.e_score_correction_bias
    decided = torch.where(is_decided, logits.detach().sign() * DECISIVE_LOGIT, 0)

    # A ban costs a group only that expert's score, whereas a forced expert opens its group.
    by_group = rearrange(merits + decided.clamp(min=0), "token (group n) -> token group n", group=router.num_group)
    best_groups = by_group.topk(2).values.sum(-1).topk(router.topk_group, sorted=False).indices
    is_open = torch.zeros_like(by_group[..., 0], dtype=torch.bool).scatter(-1, best_groups, True)
    is_open = repeat(is_open, "token group -> token (group n)", n=by_group.shape[-1])

    indices = (merits + decided).where(is_open, -torch.inf).topk(router.top_k, sorted=False).indices
    weights = scores.gather(-1, indices)
    if router.norm_topk_prob:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * router.routed_scaling_factor, indices
