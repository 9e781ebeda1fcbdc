"""An edited model's edits as affine maps of each site's features. An edit that is no such map is refused here."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope import engine, tokens
from vlmscope.anatomy import Anatomy, Feed, Site
from vlmscope.engine.compile.actions import Action
from vlmscope.graph import Edit
from vlmscope.ops import Baseline, Ref, Run, kernels
from vlmscope.ops.rows import Aligned
from vlmscope.ops.steps import Step, apply_steps
from vlmscope.values import Column, walk

Rows = Float[Tensor, "row feature"]
"""Activations of one site. Where it has heads, their features lie end to end."""
_CONSTANT_ARGUMENTS = {
    kernels.add: "vector",
    kernels.displace: "toward",
    kernels.erase: "center",
    kernels.patch: "donor",
    kernels.project_out: "center",
    kernels.replace: "value",
    kernels.scale: None,
}
"""The kernels that are affine, each with the argument without which it is linear."""
_PICTURE_SIZES = ((336, 224), (960, 60), (60, 960))
"""A model that pads a picture has tokens that are not visual, though it may have none unless the picture is narrow."""
_RECORD_IT = "one with fixed values, such as ops.ProjectOut(direction), ops.Scale(0.5) or ops.Replace(means)"


def refusal(where: str, reason: str, nearest: str) -> ValueError:
    return ValueError(
        f"Weights cannot hold the edit at {where}: {reason}. The nearest edit that they can is {nearest}."
    )


@dataclass(frozen=True)
class Affine:
    """All the edits at one site together: `h -> A h + c`. The matrix is never formed, since it may be huge."""

    site: Site
    actions: list[Action]

    def __call__(self, rows: Rows) -> Rows:
        for action in self.actions:
            rows = self._applied(action, action.steps, rows)
        return rows

    @property
    def constant(self) -> Float[Tensor, " feature"]:
        return self(torch.zeros(1, self.width))[0]

    @property
    def width(self) -> int:
        return self.site.width * (self.site.heads or 1)

    def linear(self, rows: Rows) -> Rows:
        """Return `A h` for each row."""
        for action in self.actions:
            rows = self._applied(action, list(map(_without_constant, action.steps)), rows)
        return rows

    def transposed(self, rows: Rows) -> Rows:
        """Return `A^T h` for each row."""
        with torch.enable_grad():
            return torch.autograd.functional.vjp(self.linear, torch.zeros_like(rows), rows)[1].detach()

    def diagonal(self) -> Float[Tensor, " feature"] | None:
        """Return each feature's factor, if no feature is mixed with another."""
        factors = self.linear(torch.ones(1, self.width))
        trial = torch.randn(2, self.width, generator=torch.Generator().manual_seed(0))
        return factors[0] if torch.allclose(self.linear(trial), factors * trial, atol=1e-5) else None

    def _applied(self, action: Action, steps: list[Step], rows: Rows) -> Rows:
        # The site's own layout is [head, token, feature] or [token, feature].
        hidden = rows.unflatten(1, (self.site.heads, -1)).transpose(0, 1) if self.site.heads else rows
        axis, units = (0, action.heads) if self.site.heads else (1, action.neurons)
        picked = hidden.index_select(axis, torch.tensor(units)) if units else hidden
        edited = apply_steps(steps, picked[None], self.site.axes)["value"][0]
        hidden = hidden.index_copy(axis, torch.tensor(units), edited) if units else edited
        return hidden.transpose(0, 1).flatten(1) if self.site.heads else hidden


def affine_edits(feed: Feed) -> dict[str, Affine]:
    """Return the map at each site that the feed's model edits, in the model's order."""
    for edit in feed.anatomy.edits.edits:
        _require_fixed(edit)
    by_site: dict[str, Affine] = {}
    for action in engine.standing_actions(feed):
        _require_all_tokens(action, feed)
        _require_affine(action)
        by_site.setdefault(action.site.name, Affine(action.site, [])).actions.append(action)
    return by_site


def _require_fixed(edit: Edit) -> None:
    for part in walk(edit):
        is_by_row = isinstance(part, Column) or (isinstance(part, Aligned) and "sample" in part.array.dims)
        if is_by_row:
            raise refusal(str(edit.site), "it differs from sample to sample", _RECORD_IT)
        if isinstance(part, Ref | Baseline | Run):
            raise refusal(str(edit.site), "it goes by another read or run", _RECORD_IT)


def _require_all_tokens(action: Action, feed: Feed) -> None:
    site = action.site
    selector = action.node.tokens
    if selector == tokens.all:
        return
    if selector == tokens.visual and site.space != "llm" and _has_only_visual_tokens(feed.anatomy, site):
        return
    nearest = "the same on tokens.all"
    if site.space == "llm" and "projector" in feed.anatomy.sites:
        nearest += ", or for the picture's tokens alone one at the projector"
    raise refusal(site.name, f"a layer treats all its tokens alike, and this selects {selector}", nearest)


def _has_only_visual_tokens(anatomy: Anatomy, site: Site) -> bool:
    for size in _PICTURE_SIZES:
        kinds = Feed(anatomy, anatomy.example(size)).layouts(0)[site.space].table()["kind"]
        if not kinds.isin(["visual", "padding"]).all():
            return False
    return True


def _require_affine(action: Action) -> None:
    name = action.site.name
    if action.is_marker:
        raise refusal(name, "it takes tokens out of the prompt", "ops.Zero() at the projector")
    for step in action.steps:
        if step["refs"]:
            raise refusal(name, "it goes by another read or run", _RECORD_IT)
        if step["fn"] not in _CONSTANT_ARGUMENTS:
            nearest = "one by Add, Scale, Zero, Replace, ProjectOut or Erase with an eraser from vs.fit_eraser"
            raise refusal(name, f"{step['name']} is not known to be affine", nearest)
        vectors = [step["args"].get(argument) for argument in step["per_token"]]
        if any(isinstance(vector, Tensor) and vector.ndim > 1 and vector.shape[-2] > 1 for vector in vectors):
            raise refusal(name, "it has a vector of its own for each token", "the same with one vector for all")


def _without_constant(step: Step) -> Step:
    name = _CONSTANT_ARGUMENTS[step["fn"]]
    if name is None or step["args"].get(name) is None:
        return step
    return {**step, "args": step["args"] | {name: torch.zeros_like(torch.as_tensor(step["args"][name]))}}
