"""Any type of VLM in transformers as a cut-down model with random weights, and a function that makes its inputs."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models
from transformers.models.auto import image_processing_auto

VOCABULARY, MOST_PARAMETERS = 2000, 1.6e9
DEPTHS = ("num_hidden_layers", "depth", "num_layers")
CAPS = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4)
CAPS |= dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_k"], 2) | {"n_group": 1, "topk_group": 1}
CAPS |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"], 64)
CAPS |= {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY}
_NARROW = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 21, 21]}
_VISION_MARKS = {"vision_start_token_id": 990, "vision_end_token_id": 991}
SETTINGS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {196: 8}, "vision_config": {"image_size": 980, "patch_size": 70}},
    "cohere_compass": {"text_config": _NARROW | {"rope_parameters": {"full_attention": _SECTIONS}, "logit_scale": 1.0}},
    "deepseek_ocr2": {
        "text_config": _NARROW | {"mlp_layer_types": ["dense"] * 32, "num_experts_per_tok": 2},
        "vision_config": {"encoder_config": {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}},
    },
    "glm4v_moe": {"text_config": _NARROW},
    "granite4_vision": {
        "text_config": _NARROW,
        "vision_config": {"model_type": "clip_vision_model", "image_size": 128},
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [],
    },
    "hunyuan_vl": {
        "text_config": _NARROW | {"rope_parameters": _SECTIONS | {"mrope_section": [16] * 4}},
        "vision_config": {"text_hidden_size": 256},
    },
    "janus": {"text_config": _NARROW | {"model_type": "llama"}, "vision_config": {"projection_dim": 256}},
    "kosmos-2": {"text_config": {"layers": 2}},
    "kosmos-2.5": {"text_config": {"layers": 2}, "latent_query_num": 8},
    "qwen2_5_omni_thinker": _VISION_MARKS,
    "qwen3_omni_moe_thinker": _VISION_MARKS | {"text_config": _NARROW},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "vipllava": {"vision_feature_layer": [-1, -2]},
}
"""For the types whose default config does not make a working model."""


def configs_in(config: Any) -> Iterator[Any]:
    yield config
    for child in vars(config).values():
        if isinstance(child, tf.PreTrainedConfig):
            yield from configs_in(child)


def shrunk(config: Any) -> Any:
    """Fewer blocks, experts and words. Widths stay, since they are tied to one another in each model's own way."""
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    for part in configs_in(config):
        fields = vars(part)
        blocks = (
            4 if {"linear_attention", "conv"} & set(fields.get("layer_types") or ()) else 2
        )  # Enough to reach full attention.
        depth = next((fields[name] for name in DEPTHS if isinstance(fields.get(name), int)), 0)
        for name, value in list(fields.items()):
            if name in DEPTHS and isinstance(value, int):
                fields[name] = min(value, blocks)
            elif name in CAPS and isinstance(value, int):
                fields[name] = min(value, CAPS[name])
            elif isinstance(value, list | tuple) and len(value) == depth > blocks:
                fields[name] = value[:blocks]
            elif isinstance(value, list | tuple) and any(word in name for word in ("layers", "indexes", "indices")):
                fields[name] = [n for n in value if not isinstance(n, int) or n < blocks] or [1]
            elif "token" in name and name.endswith(("_id", "_index", "_ids")) and value is not None:
                fields[name] = np.where(np.less(value, 1000), value, 1000 + np.mod(value, 997)).tolist()
    # Many default configs pair a tower with an LLM of another width, or with rotary sections of another size.
    for name in ("out_hidden_size", *["hidden_size"] * hasattr(vision, "embed_dim")):
        if hasattr(vision, name):
            setattr(vision, name, text.hidden_size)
    rope = getattr(text, "rope_parameters", None) or {}
    if hasattr(config, "vision_start_token_id") or hasattr(config, "image_start_token_id"):
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        pairs = int(head * rope.get("partial_rotary_factor", 1)) // 2
        if "rope_type" in rope and "ernie" not in config.model_type:
            rope.setdefault("mrope_section", [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3])
    if hasattr(config, "mm_tokens_per_image") and hasattr(vision, "image_size"):
        config.mm_tokens_per_image = min(config.mm_tokens_per_image, (vision.image_size // vision.patch_size) ** 2)
    if hasattr(vision, "vision_output_dim") and hasattr(vision, "intermediate_layers_indices"):
        vision.vision_output_dim = vision.hidden_size * (1 + len(vision.intermediate_layers_indices))
    if hasattr(config, "scale_factor") and vision.image_size // vision.patch_size % config.scale_factor:
        config.scale_factor = 1
    if hasattr(config, "visual_indicator_token_ids"):
        config.hidden_size = text.hidden_size
    if getattr(config, "image_token_id", 0) is None:
        config.image_token_id = 999
    return config


def build(config: Any) -> Any:
    """Weights of a scale at which every part matters, with none left at the zero that some start from."""
    torch.manual_seed(0)
    with tf.initialization.no_init_weights():
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    pool = torch.randn(1_000_003)
    for weight in model.parameters():
        noise = pool.roll(int(torch.randint(len(pool), ()))).repeat(weight.numel() // len(pool) + 1)[: weight.numel()]
        noise = noise.view(weight.shape)
        weight.copy_(noise * weight[0].numel() ** -0.5 if weight.squeeze().ndim > 1 else 1 + 0.1 * noise)
    return model


def image_processor_for(model: Any) -> Any:
    """The type's own image processor, or the nearest if it has none, set to the tower's sizes."""
    config, vision = model.config, getattr(model.config, "vision_config", model.config)
    classes = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type) or {}
    accepted = inspect.signature(model.forward).parameters
    borrowed = "Qwen2VLImageProcessor" if "image_grid_thw" in accepted else "CLIPImageProcessor"
    processor = getattr(tf, classes.get("torchvision") or classes.get("pil") or borrowed)()
    edge = np.ravel(getattr(vision, "image_size", None) or 0)[0].item()
    for name in ("patch_size", "temporal_patch_size"):
        if isinstance(getattr(processor, name, None), int) and isinstance(getattr(vision, name, None), int):
            setattr(processor, name, getattr(vision, name))
    if hasattr(processor, "temporal_patch_size") and not hasattr(vision, "temporal_patch_size"):
        processor.temporal_patch_size = getattr(vision, "patch_temporal", 1)
    if config.model_type == "kosmos-2.5":
        processor.max_patches = 128
    for name in ("size", "crop_size", "max_image_size"):
        stored = getattr(processor, name, None)
        size = [] if isinstance(stored, int | None) else [key for key, value in dict(stored).items() if value]
        if edge and size and not hasattr(processor, "merge_size"):
            setattr(processor, name, type(stored)(**dict.fromkeys(size, edge)))
    if hasattr(config, "image_grid_pinpoints"):
        processor.image_grid_pinpoints = config.image_grid_pinpoints = [[edge, edge]]
    return processor


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY + 100)}, unk_token="0"))
    return tf.TokenizersBackend(tokenizer_object=words, pad_token="0")


class Encoder:
    """Makes a prompt with as many placeholders as the model makes image features of the picture."""

    def __init__(self, model: Any) -> None:
        self.model, self.images, self.counts = model, image_processor_for(model), dict[tuple[int, int], int]()
        self.accepted = inspect.signature(model.forward).parameters

    def __call__(self, image: Image.Image, prompt: str) -> dict[str, Any]:
        inputs = {
            name: value for name, value in self.images([image], return_tensors="pt").items() if name in self.accepted
        }
        inputs |= {name: torch.tensor([[5, 6]]) for name in ["qformer_input_ids"] if name in self.accepted}
        if image.size not in self.counts:
            self.counts[image.size] = self._count(inputs)
        placeholder = getattr(self.model.config, "image_token_id", None) or 999
        opening = [getattr(self.model.config, "vision_start_token_id", None) or 12]
        ids = torch.tensor(
            [[11, *opening, *[placeholder] * self.counts[image.size], *range(13, 15 + len(prompt) // 20)]]
        )
        marks = ("mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")
        inputs |= {name: (ids == placeholder).long() for name in marks if name in self.accepted}
        return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _count(self, inputs: dict[str, Any]) -> int:
        config = self.model.config
        if count := getattr(config, "latent_query_num", None) or getattr(config, "num_query_tokens", None):
            return count
        if not (encode := getattr(self.model.base_model, "get_image_features", None)):
            return 1
        wanted = inspect.signature(encode).parameters
        with torch.no_grad():
            features = encode(**{name: value for name, value in inputs.items() if name in wanted}, return_dict=True)
        parts = features.deepstack_features[0][1] if features.pooler_output is None else features.pooler_output
        return sum(part.shape[:-1].numel() for part in parts)


def cut_down(kind: str, picture: Image.Image) -> tuple[Any, Any, Encoder]:
    """The model, a tokenizer, and the function that makes its inputs. Its LLM is narrowed if it still runs so."""

    def tried(is_narrowed: bool) -> tuple[Any, Any, Encoder]:
        config = tf.AutoConfig.for_model(kind, **copy.deepcopy(SETTINGS.get(kind, {})))
        text = vars(config.get_text_config())
        if is_narrowed and (text["num_attention_heads"] > 2):
            head = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
            text |= {"hidden_size": 2 * head, "num_attention_heads": 2, "num_key_value_heads": 2}
        with torch.device("meta"):
            if tf.AutoModelForImageTextToText.from_config(shrunk(config)).num_parameters() > MOST_PARAMETERS:
                raise MemoryError("too large even when cut down")
        encode = Encoder(model := build(config))
        if not model(**encode(picture, "")).logits.isfinite().all():
            raise ValueError("the random model's logits are not finite")
        return model, tokenizer(), encode

    with suppress(Exception):
        return tried(is_narrowed=True)
    return tried(is_narrowed=False)
