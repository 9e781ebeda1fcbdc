"""TransformerLens's names for the sites. Knowing them needs no TransformerLens."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Mapping

from torch import nn
from transformers import PreTrainedModel

from vlmscope.anatomy.family import Family
from vlmscope.anatomy.structure.blocks import unwrapped
from vlmscope.anatomy.structure.site import Site

_PARTS = {
    "": ["hook_out", "hook_resid_post"],
    "attn": ["attn.hook_out", "hook_attn_out"],
    "mlp": ["mlp.hook_out", "hook_mlp_out"],
    "heads": ["attn.o.hook_in", "attn.hook_z"],
    "pattern": ["attn.hook_pattern"],
    "scores": ["attn.hook_attn_scores"],
    "result": ["attn.hook_result"],
    "v": ["attn.v.hook_out", "attn.hook_v"],
    "mid": ["ln2.hook_in", "hook_resid_mid"],
    "mlp_in": ["mlp.hook_in"],
    "neurons": ["mlp.out.hook_in", "mlp.hook_post"],
    "attn_out": ["ln1_post.hook_out", "hook_attn_out"],
    "mlp_out": ["ln2_post.hook_out", "hook_mlp_out"],
}
_NORMS_AFTER = ("post_feedforward_layernorm", "post_mlp_layernorm", "layer_scale1", "lambda_1")


def hook_names(model: PreTrainedModel, family: Family, sites: Mapping[str, Site]) -> dict[str, list[str]]:
    """Return for each site the hooks that hold exactly its activation. A bridge registers the first of them."""
    packed = family.vision is not None and family.vision.blocks == ("blocks",)
    stacks = {"llm": "blocks", "vision": f"vision_encoder.{'blocks' if packed else 'encoder_layers'}"}
    names = {"llm.norm": ["ln_final.hook_out"], "vision.norm": ["vision_encoder.post_layernorm.hook_out"]}
    names |= {"projector": ["vision_projector.hook_out"]}
    names |= {f"deepstack.{n}": [f"vision_encoder.deepstack_mergers.{n}.hook_out"] for n in range(len(family.routes))}
    if family.llm is None:
        stacks["vision"] = "blocks"
        names["vision.norm"] = names["llm.norm"]

    for name, site in sites.items():
        match = re.fullmatch(r"(vision|llm)\.(\d+)\.?(\w*)", name)
        if not match or site.gain:
            continue
        tower = match[1]
        number = int(match[2])
        part = match[3]
        hooks = _PARTS.get(part, [])
        if part in ("q", "k"):
            hooks = _before_scores(model.get_submodule(site.path), part, tower)
        if not hooks:
            continue

        # Where a norm or a scale follows a sub-block, the short names stand for what comes after that.
        module = unwrapped(model.get_submodule(sites[f"{tower}.{number}"].path))
        if part in ("attn", "mlp") and any(hasattr(module, norm) for norm in _NORMS_AFTER):
            hooks = hooks[:1]
        block = f"{stacks[tower]}.{number}"
        names[name] = [f"{block}.{hook}" for hook in hooks]

        # A block's input is the site before it, unless deepstack adds the image in between.
        is_joined = tower == "llm" and 0 < number <= len(family.routes)
        if not part and not is_joined:
            before = f"{tower}.{number - 1 if number else 'embed'}"
            names.setdefault(before, []).extend([f"{block}.hook_in", f"{block}.hook_resid_pre"])
    return {name: names[name] for name in sites if name in names}


def _before_scores(attention: nn.Module, part: str, tower: str) -> list[str]:
    """Return the hooks of the queries or keys as they enter the kernel.

    `hook_q` and `hook_k` come before any rotation, norm or scale, and so serve only where there is none.
    """
    if "position_embeddings" in inspect.signature(type(attention).forward).parameters:
        return [f"attn.hook_rot_{part}"]
    is_plain = tower == "vision" and not hasattr(attention, "q_norm")
    return [f"attn.{part}.hook_out", f"attn.hook_{part}"] if is_plain else []


def sites_of_hook(hook: str, names: Mapping[str, list[str]], sites: Collection[str]) -> list[str]:
    """Return the sites that an autoencoder's `hook_name` can mean. `names` is from `hook_names`.

    It may have been trained on the LLM or on the vision tower as a model of its own, so the name does not say which.
    """
    if hook in sites:
        return [hook]
    if hook == "hook_embed":
        hook = "blocks.0.hook_resid_pre"
    # SAELens also names a module of the transformers model, for its output.
    match = re.fullmatch(r"(?:\w+\.)*(?:layers?|h)\.(\d+)(\.mlp|\.self_attn)?", hook)
    if match:
        part = (match[2] or "").replace("self_", "")
        towers = ["vision"] if "vis" in hook else ["llm", "vision"]
        candidates = [f"{tower}.{match[1]}{part}" for tower in towers]
        return [name for name in candidates if name in sites]
    wanted = {hook, f"vision_encoder.{hook}", f"vision_encoder.{hook.replace('blocks.', 'encoder_layers.')}"}
    return [site for site, hooks in reversed(list(names.items())) if wanted.intersection(hooks)]
