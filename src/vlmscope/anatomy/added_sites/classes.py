"""An image encoder's logits: a classifier's own, or those of CLIP and SigLIP for some texts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import transformers

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.observing.observe import evaluating, input_device
from vlmscope.anatomy.structure.site import Site


def with_texts(anatomy: Anatomy, texts: Sequence[str]) -> Anatomy:
    """Return the anatomy with `logits` that compare each picture with the texts, as those are embedded now."""
    dual = anatomy.dual_encoder
    if not hasattr(dual, "text_model"):
        raise ValueError(f"{anatomy.name} has no text encoder to compare pictures with. CLIP and SigLIP have one.")
    if anatomy.hosting:
        raise ValueError("The texts are embedded with the model's weights, so this takes a local model.")
    if isinstance(texts, str) or not len(texts) or not all(isinstance(text, str) and text.strip() for text in texts):
        raise TypeError(f"Give a list of texts, one for each class, not {texts!r}.")
    if anatomy.tokenizer is None and not dual.name_or_path:
        raise ValueError("Texts need a tokenizer. Pass the model's whole processor to vs.wrap.")
    tokenizer = anatomy.tokenizer or transformers.AutoTokenizer.from_pretrained(
        dual.name_or_path, revision=anatomy.revision, trust_remote_code=False
    )
    # SigLIP pools its last position, so it needs the padding that it was trained with.
    length = dual.config.text_config.max_position_embeddings
    ids = tokenizer(list(texts), padding="max_length", max_length=length, padding_side="right")["input_ids"]
    too_long = [text for text, row in zip(texts, ids, strict=True) if len(row) > length]
    if too_long:
        raise ValueError(f"The text {too_long[0]!r} is longer than this model's {length} tokens.")

    with evaluating(dual), torch.no_grad():
        batches = torch.tensor(ids, device=input_device(dual)).split(256)
        embedded = torch.cat([dual.get_text_features(input_ids=batch).pooler_output for batch in batches])
        head = {
            "texts": torch.nn.functional.normalize(embedded.float(), dim=-1) * dual.logit_scale.float().exp(),
            "bias": getattr(dual, "logit_bias", torch.zeros(())).float(),
        }
        if getattr(dual, "visual_projection", None) is not None:
            head["projection"] = dual.visual_projection.weight.float()
    return anatomy.with_options(
        labels=tuple(map(str, texts)),
        zero_shot={name: tensor.detach().to("cpu", copy=True) for name, tensor in head.items()},
        sites=anatomy.sites | {"logits": Site("logits", "pooled", "", "logits", len(texts))},
    )
