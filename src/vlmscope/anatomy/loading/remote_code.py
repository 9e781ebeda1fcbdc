"""Checkpoints that bring their own code and no processor. A function from a picture and a prompt stands in for one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vlmscope.anatomy.inputs.prompts import stacked

Encode = Callable[[Image.Image | None, str], Mapping[str, Any]]


@dataclass
class FunctionProcessor:
    """As much of a transformers processor as vlmscope uses."""

    encode: Encode
    tokenizer: Any
    chat_template = None

    def __call__(self, text: list[str], images: list[list[Image.Image]] | None, **_: Any) -> dict[str, Any]:
        rows = []
        for prompt, pictures in zip(text, images or [[]] * len(text), strict=True):
            if len(pictures) > 1:
                raise ValueError(f"The function encode takes one picture, and a sample has {len(pictures)}.")
            inputs = self.encode(pictures[0] if pictures else None, prompt)
            if not (isinstance(inputs, Mapping) and getattr(inputs.get("input_ids"), "shape", ())[:-1] == (1,)):
                raise TypeError("encode must return the model's inputs as a dict, with input_ids of shape [1, token].")
            rows.append({"attention_mask": torch.ones_like(inputs["input_ids"])} | _on_host(inputs))
        return stacked(rows, self.tokenizer.pad_token_id) if len(rows) > 1 else rows[0]

    def to_dict(self) -> dict[str, str]:
        function = self.encode.func if isinstance(self.encode, partial) else self.encode
        return {"encode": getattr(function, "__qualname__", type(self.encode).__name__)}


def _on_host(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


@dataclass(frozen=True)
class RemoteCode:
    """What vlmscope knows of one such checkpoint. Each function takes the model first."""

    paths: dict[str, str]
    encode: Callable[..., Mapping[str, Any]]
    """Of the tokenizer, a picture and a prompt."""
    generate: Callable[..., Any]
    """Of what `encode` returns and the settings of generation, which the model's own `generate` takes otherwise."""


def processor_for(model: PreTrainedModel, processor: Any, encode: Encode | None) -> Any:
    """Return a processor around the user's function or a known checkpoint's. With neither, return the given one."""
    tokenizer = processor if hasattr(processor, "convert_tokens_to_ids") else getattr(processor, "tokenizer", None)
    has_only_tokenizer = processor is not None and tokenizer is processor
    known = known_code(model)
    if encode is None and has_only_tokenizer and known:
        encode = partial(known.encode, model, tokenizer)
    if encode is not None and tokenizer is None:
        raise ValueError(
            "A function encode needs the model's tokenizer beside it: vs.wrap(model, tokenizer, encode=...)."
        )
    return processor if encode is None else FunctionProcessor(encode, tokenizer)


def known_code(model: PreTrainedModel) -> RemoteCode | None:
    return None if type(model).__module__.startswith("transformers.") else KNOWN.get(model.config.model_type)


def native_version(name: str, model_type: str) -> str:
    """Return a sentence on the checkpoint's port to transformers' own classes, if it has one."""
    if model_type != "internvl_chat":
        return ""
    port = "its -HF version, if there is one"
    if "InternVL3" in name:
        port = f"{name}-HF" if "InternVL3_5" in name else f"{name}-hf"
    return f" Load {port} instead: it needs no code, and has full support."


def _ovis_inputs(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, image: Image.Image | None, prompt: str
) -> dict[str, Any]:
    content = [*([{"type": "image", "image": image}] if image is not None else []), {"type": "text", "text": prompt}]
    ids, pixels, grids = model.preprocess_inputs([{"role": "user", "content": content}], enable_thinking=False)
    return {"input_ids": ids, "pixel_values": pixels, "grid_thws": grids}


def _ovis_generate(model: PreTrainedModel, input_ids: Any, pixel_values: Any, grid_thws: Any, **options: Any) -> Any:
    return model.llm.generate(inputs_embeds=model.merge_multimodal(input_ids, pixel_values, grid_thws), **options)


def _internvl_inputs(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, image: Image.Image | None, prompt: str
) -> dict[str, Any]:
    """Tile the picture as InternVL's model card does, which transformers has as GOT-OCR2's way."""
    config = model.config
    edge = config.force_image_size or config.vision_config.image_size
    tiler = transformers.GotOcr2ImageProcessor(
        size={"height": edge, "width": edge},
        crop_to_patches=True,
        max_patches=config.max_dynamic_patch,
        image_mean=transformers.image_utils.IMAGENET_DEFAULT_MEAN,
        image_std=transformers.image_utils.IMAGENET_DEFAULT_STD,
    )
    if image is None:
        raise ValueError("This model's own forward needs a picture in every sample.")
    pixels = tiler(image, return_tensors="pt")["pixel_values"]
    model.img_context_token_id = tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")  # Its own chat method does so.
    chat = model.conv_template.copy()
    chat.system_message = model.system_message
    chat.append_message(chat.roles[0], f"<img>{'<IMG_CONTEXT>' * model.num_image_token * len(pixels)}</img>\n{prompt}")
    chat.append_message(chat.roles[1], None)
    ids = tokenizer(chat.get_prompt(), return_tensors="pt")["input_ids"]
    return {"input_ids": ids, "pixel_values": pixels, "image_flags": torch.ones(len(pixels), 1, dtype=torch.long)}


def _internvl_generate(model: PreTrainedModel, image_flags: Any, **inputs: Any) -> Any:
    return model.generate(**inputs)


KNOWN = {
    "ovis2_5": RemoteCode(
        {"vision": "visual_tokenizer.vit.vision_model.encoder.layers", "llm": "llm.model.layers"},
        _ovis_inputs,
        _ovis_generate,
    ),
    "internvl_chat": RemoteCode(
        {"vision": "vision_model.encoder.layers", "projector": "mlp1", "llm": "language_model.model.layers"},
        _internvl_inputs,
        _internvl_generate,
    ),
}
