"""Turn samples into what the model takes, through its own chat template and processor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from vlmscope.data import Samples
from vlmscope.data.images import open_image

IMAGE = "<image>"


def encode_images(processor: Any, data: Samples, rows: list[int]) -> dict[str, Any]:
    """For a plain encoder, which ignores any prompt."""
    for row in rows:
        if (count := len(data.pictures(row))) != 1:
            raise ValueError(f"An image encoder takes one image per sample, and sample {row} has {count}.")
    return dict(processor(images=[open_image(data.pictures(row)[0]) for row in rows], return_tensors="pt"))


def encode_chats(processor: Any, data: Samples, rows: list[int]) -> tuple[dict[str, Any], list[int]]:
    """The left-padded inputs, and how many tokens at the end of each row are its response."""
    texts, lengths = zip(*(_text(processor, data, row) for row in rows), strict=True)
    images = [[open_image(picture) for picture in data.pictures(row)] for row in rows]
    bos = processor.tokenizer.bos_token
    inputs = processor(
        text=list(texts),
        images=images if any(images) else None,
        return_tensors="pt",
        padding=True,
        padding_side="left",
        add_special_tokens=not (bos and texts[0].startswith(bos)),
    )
    return dict(inputs), list(lengths)


def pad_left(given: Mapping[str, Any]) -> dict[str, Any]:
    """A user's own batch with its padding moved to the left, where generation needs it."""
    inputs = {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    if "input_ids" not in inputs:
        return inputs
    inputs.pop("labels", None)
    mask = inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    order = mask.long().argsort(dim=1, stable=True)
    per_token = [name for name in inputs if name.endswith("_ids") or name == "attention_mask"]
    return inputs | {name: inputs[name].gather(-1, order.expand_as(inputs[name])) for name in per_token}


def _text(processor: Any, data: Samples, row: int) -> tuple[str, int]:
    prompt, response, count = data.text("prompt", row), data.text("response", row), len(data.pictures(row))
    if not prompt and not count:
        raise ValueError(f"Sample {row} has neither an image nor a prompt.")
    parts = (prompt if IMAGE in prompt else IMAGE * count + prompt).split(IMAGE)
    if len(parts) - 1 != count:
        raise ValueError(f"Sample {row} has {count} images, and its prompt says {IMAGE} {len(parts) - 1} times.")
    content: list[dict[str, str]] = []
    for number, part in enumerate(parts):
        content += [{"type": "image"}] * bool(number) + [{"type": "text", "text": part}] * bool(part)

    chat = [{"role": "user", "content": content}]
    if processor.chat_template:
        asked = processor.apply_chat_template(chat, add_generation_prompt=True)
    else:
        asked = str(processor.image_token).join(parts)
    if not response:
        return asked, 0

    # The response is spaced as the template would space it, which decides its first token.
    answered = asked + response
    if processor.chat_template:
        reply = {"role": "assistant", "content": [{"type": "text", "text": response}]}
        answered = processor.apply_chat_template([*chat, reply], continue_final_message=True)
    before, after = (processor.tokenizer.encode(text, add_special_tokens=False) for text in (asked, answered))
    if after[: len(before)] != before:
        raise ValueError(
            f"In sample {row} the response changes how the end of the prompt is tokenised, so the two have no "
            "boundary. Start the response with a space or another character."
        )
    return answered, len(after) - len(before)
