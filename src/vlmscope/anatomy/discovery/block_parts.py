"""Confirm the finer sites of a discovered model's blocks, whose meaning rests on how a block is wired."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from vlmscope.anatomy import tolerances
from vlmscope.anatomy.observing.observe import Point, Seen, observe, point_of
from vlmscope.anatomy.structure.site import Site


def refuted_parts(model: PreTrainedModel, sites: Mapping[str, Site], inputs: Mapping[str, Any], seen: Seen) -> set[str]:
    """Return the `mid` and `result` sites that are not what they claim. `seen` is a plain pass on the `inputs`."""
    return _unreaching_mids(model, sites, inputs, seen) | _unexplained_parts(model, sites, seen)


def _unreaching_mids(
    model: PreTrainedModel, sites: Mapping[str, Site], inputs: Mapping[str, Any], seen: Seen
) -> set[str]:
    """Return the `mid` sites at which an edit in place does not reach the block's output past its MLP."""
    blocks = {site: sites[str(site.block)] for site in sites.values() if site.kind == "mid"}
    change: dict[Point, Any] = {point_of(mid): Tensor.neg_ for mid in blocks}
    # With each MLP's and each block's output held as it was, one pass tests all the blocks apart.
    for block in blocks.values():
        for name in (block.name, f"{block.name}.mlp"):
            if name in sites:
                point = point_of(sites[name])
                change[point] = partial(_recorded, seen[point][0])
    edited = observe(model, inputs, [], change)
    return {mid.name for mid, block in blocks.items() if _is_near(edited[point_of(block)][0], seen[point_of(block)][0])}


def _unexplained_parts(model: PreTrainedModel, sites: Mapping[str, Site], seen: Seen) -> set[str]:
    """Return the sites of the blocks whose stream does not gain what the output projection gives, times its gain."""
    wrong = set()
    for block in (site for site in sites.values() if site.is_block):
        parts = {name: sites.get(f"{block.name}.{name}") for name in ("mid", "result", "attn", "attn_out", "mlp")}
        values = {name: seen[point_of(site)][0].float().flatten(0, -2) for name, site in parts.items() if site}
        before = seen[block.path, "input"][0].flatten(0, -2)
        output = seen[point_of(block)][0].flatten(0, -2)
        # A block with no `mid` may run its attention and its MLP side by side.
        after = values.get("mid", output - values.get("mlp", 0)).to(output.dtype)
        result = parts["result"]
        if result:
            if _is_near(before + _apply_gain(model, result, values["result"]), after, before):
                continue
            wrong.add(result.name)
        # The `mid` still holds if attention's output joins the stream at any scale.
        added = values.get("attn_out", values.get("attn", 0 * before))
        scale = ((after.float() - before) * added).sum() / added.square().sum()
        if parts["mid"] and not _is_near(before + scale * added, after, before):
            wrong.add(parts["mid"].name)
    return wrong


def _recorded(value: Tensor, like: Tensor) -> Tensor:
    return value.to(like.device, copy=True)


def _apply_gain(model: PreTrainedModel, site: Site, output: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    if site.gain is None:
        return output
    weight = dict(model.named_parameters()).get(site.gain.path)
    if weight is None:
        return output * torch.nan  # A norm with no weights. Nothing is near this, so the site is dropped.
    if weight.is_meta:
        return output
    weight = weight.detach().float().cpu() + site.gain.offset
    if site.gain.kind == "norm":
        return weight * output * (output.float().square().mean(-1, keepdim=True) + site.gain.eps).rsqrt()
    return output * (weight.tanh() if site.gain.kind == "gate" else weight)


def _is_near(actual: Tensor, expected: Tensor, origin: Tensor | float = 0) -> bool:
    """Say whether two tensors agree within rounding, or within a small part of their way from `origin`."""
    error = (actual.float() - expected).norm()
    rounding = 2 * torch.finfo(expected.dtype).eps * expected.float().norm()
    return bool(error <= rounding + tolerances.FLOAT32 * (expected.float() - origin).norm())
