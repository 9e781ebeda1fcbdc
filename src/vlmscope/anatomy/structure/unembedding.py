"""How a model makes logits of its last block's output."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from vlmscope.anatomy import tolerances
from vlmscope.anatomy.structure.site import Site


def scale_and_cap(model: PreTrainedModel) -> tuple[float, float | None]:
    """Return what the configuration says of `cap * tanh(scale * head(h) / cap)`."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return scale, getattr(config, "final_logit_softcapping", None)


def language_head(model: PreTrainedModel, logits: Site) -> Any:
    return model.get_submodule(logits.path).get_output_embeddings()


def gives_logits(
    model: PreTrainedModel, sites: dict[str, Site], hidden: Float[Tensor, "... d"], logits: Float[Tensor, "... vocab"]
) -> bool:
    """Say whether the final norm, the head, the scale and the cap are all that the model does to `hidden`."""
    head = language_head(model, sites["logits"])
    if head is None or "llm.norm" not in sites or hidden.shape[:-1] != logits.shape[:-1]:
        return False
    norm = model.get_submodule(sites["llm.norm"].path)
    device = next((weight.device for weight in norm.parameters() if not weight.is_meta), hidden.device)
    scale, cap = scale_and_cap(model)
    try:
        with torch.no_grad():
            made = scale * head(norm(hidden[:, -1].to(device))).float().cpu()
    except RuntimeError:
        return False  # The head takes another width, so something lies in between.
    made = cap * (made / cap).tanh() if cap else made
    expected = logits[:, -1].float()
    return made.shape == expected.shape and bool((made - expected).norm() <= tolerances.LENS * expected.norm())
