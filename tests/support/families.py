"""Every family under test, with its module paths written out by hand for the oracle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from support import tiny
from support.oracle import Paths

LLM = Paths("model.language_model.layers", "model.language_model.norm")
SIGLIP = Paths("model.vision_tower.encoder.layers", "model.vision_tower.post_layernorm", out="out_proj")
LLAVA = {"vision": SIGLIP, "projector": "model.multi_modal_projector", "llm": LLM}
IDEFICS = {
    "vision": Paths("model.vision_model.encoder.layers", "model.vision_model.post_layernorm", out="out_proj"),
    "projector": "model.connector",
    "llm": Paths("model.text_model.layers", "model.text_model.norm"),
}
DINO = {"vision": Paths("encoder.layer", "layernorm", "attention")}


def qwen(norm):
    vision = Paths("model.visual.blocks", norm and f"model.visual.merger.{norm}", "attn", "proj")
    return {"vision": vision, "projector": "model.visual.merger", "llm": LLM}


def with_tower(*paths, **options):
    return LLAVA | {"vision": Paths(*paths, **options)}


@dataclass
class Case:
    build: Callable
    paths: dict
    unused: tuple = ()
    """Vision sites that nothing depends on."""
    unplaced: tuple = ()
    """Where regions are refused."""
    several_images: bool = True


WITH_VIDEO = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava_onevision", "internvl", "gemma4"]
AFTER_TOWER = ("projector", "llm.embed")
VLMS = {
    "idefics3": Case(tiny.idefics3, IDEFICS),
    "smolvlm": Case(tiny.smolvlm, IDEFICS),
    "idefics2": Case(tiny.idefics2, IDEFICS, unplaced=AFTER_TOWER),
    "llava": Case(tiny.llava, LLAVA, unused=("vision.2", "vision.norm")),
    "llava_next": Case(tiny.llava_next, LLAVA, unused=("vision.2", "vision.norm")),
    "llava_onevision": Case(tiny.llava_onevision, LLAVA, unused=("vision.norm",)),
    "qwen2_vl": Case(tiny.qwen2_vl, qwen("ln_q")),
    "qwen2_5_vl": Case(tiny.qwen2_5_vl, qwen("ln_q")),
    "qwen3_vl": Case(tiny.qwen3_vl, qwen("norm")),
    "qwen3_5": Case(tiny.qwen3_5, qwen("norm")),
    "gemma4": Case(
        tiny.gemma4, with_tower("model.vision_tower.encoder.layers", None) | {"projector": "model.embed_vision"}
    ),
    "internvl": Case(
        tiny.internvl,
        with_tower("model.vision_tower.encoder.layer", "model.vision_tower.layernorm", "attention", "projection_layer"),
    ),
    "ovis2": Case(
        tiny.ovis2,
        with_tower(
            "model.vision_tower.transformer.encoder.layers",
            "model.vision_tower.transformer.rms_norm",
            "attention",
            "out_proj",
            "ffn",
        )
        | {"projector": "model.visual_embeddings_table"},
    ),
    "paligemma": Case(tiny.paligemma, LLAVA),
    "gemma3": Case(tiny.gemma3, LLAVA),
    "mistral3": Case(
        tiny.mistral3, with_tower("model.vision_tower.transformer.layers", None, "attention", mlp="feed_forward")
    ),
    "mllama": Case(tiny.mllama, with_tower("model.vision_model.transformer.layers", None), unplaced=("llm.embed",)),
    "blip-2": Case(
        tiny.blip2,
        {
            "vision": Paths("vision_model.encoder.layers", "vision_model.post_layernorm", out="projection"),
            "projector": "language_projection",
            "llm": Paths(
                "language_model.model.decoder.layers",
                "language_model.model.decoder.final_layer_norm",
                out="out_proj",
                mlp="fc2",
            ),
        },
        unplaced=AFTER_TOWER,
        several_images=False,
    ),
}
ENCODERS = {
    "vit": Case(tiny.vit, {"vision": Paths("layers", "layernorm", "attention")}),
    "dinov2": Case(tiny.dinov2, DINO),
    "dinov2_with_registers": Case(tiny.dinov2_with_registers, DINO),
    "clip": Case(
        tiny.clip, {"vision": Paths("vision_model.encoder.layers", "vision_model.post_layernorm", out="out_proj")}
    ),
    "siglip": Case(tiny.siglip, {"vision": Paths("encoder.layers", "post_layernorm", out="out_proj")}),
}
# Processor settings that change the geometry and nothing else.
VARIANTS = {
    "idefics2-split": Case(partial(tiny.idefics2, split=True), IDEFICS, unplaced=AFTER_TOWER),
    "llava-letterboxed": Case(partial(tiny.llava, pad=True), LLAVA),
    "llava_onevision-resampled": Case(partial(tiny.llava_onevision, budget=2), LLAVA),
    "gemma3-pan-and-scan": Case(partial(tiny.gemma3, crops=True), LLAVA),
}
DISCOVERED = {
    "qwen3_vl_moe": Case(tiny.qwen3_vl_moe, qwen(None)),
    **{name: Case(getattr(tiny, name), {"llm": LLM}) for name in ("glm4v", "lfm2_vl", "molmo2", "aya_vision")},
    "llama4": Case(tiny.llama4, {"llm": Paths("language_model.model.layers", "language_model.model.norm")}),
}
# With two of the discovered ones, these are the mixtures of experts.
WITH_EXPERTS = {name: Case(getattr(tiny, name), {"llm": LLM}) for name in ("qwen3_5_moe", "glm4v_moe", "gemma4_moe")}
MIXTURES = ["qwen3_vl_moe", "llama4", *WITH_EXPERTS]
CASES = VLMS | ENCODERS | VARIANTS | DISCOVERED | WITH_EXPERTS
