"""Turn samples into what the model takes, through its own chat template and processor."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import ProcessorMixin

from vlmscope.anatomy.inputs.clips import as_videos, frames_per_token
from vlmscope.anatomy.inputs.templates import as_templated
from vlmscope.anatomy.inputs.thinking import RECENT_CHARACTERS, open_thought
from vlmscope.data import Samples
from vlmscope.data.chats import IMAGE, VIDEO
from vlmscope.ops import Tokens


def encode_images(processor: ProcessorMixin, rows: list[int], images: list[list[Image.Image]]) -> dict[str, Any]:
    """Process one picture for each row, for a plain encoder, which ignores any prompt."""
    for row, pictures in zip(rows, images, strict=True):
        if len(pictures) != 1:
            raise ValueError(f"An image encoder takes one image per sample, and sample {row} has {len(pictures)}.")
    return dict(processor(images=[of_row[0] for of_row in images], return_tensors="pt"))


def encode_chats(
    processor: ProcessorMixin,
    data: Samples,
    rows: list[int],
    images: list[list[Image.Image]],
    placeholder: str | None = None,
    response_type: int = 0,
) -> tuple[dict[str, Any], list[int]]:
    """Return the left-padded inputs, and how many tokens at the end of each row are its response."""
    keys = [(data._texts(row), len(data._stills(row)), data.clip(row) is None) for row in rows]
    templated: dict[Any, tuple[str, list[int]]] = {}
    for row, key in zip(rows, keys, strict=True):
        if key not in templated:
            templated[key] = _text(processor, data, row, placeholder)
    texts, responses = zip(*(templated[key] for key in keys), strict=True)
    bos = processor.tokenizer.bos_token
    inputs = processor(
        text=list(texts),
        **_pictures_and_clips(processor, data, rows, images),
        return_tensors="pt",
        padding=True,
        padding_side="left",
        add_special_tokens=not (bos and texts[0].startswith(bos)),
    )
    if any(responses):
        inputs = _with_responses(dict(inputs), responses, processor.tokenizer.pad_token_id, response_type)
    return pad_left(inputs), list(map(len, responses))


def _pictures_and_clips(
    processor: ProcessorMixin, data: Samples, rows: list[int], images: list[list[Image.Image]]
) -> dict[str, Any]:
    stills = []
    clips = []
    frames = []
    for row, pictures in zip(rows, images, strict=True):
        span = data._frame_span(row)
        stills.append([*pictures[: span.start], *pictures[span.stop :]])
        clip = data.clip(row)
        if clip:
            clips.append(clip._frames)
            frames.append(pictures[span])
    videos = as_videos(clips, frames, frames_per_token(processor)) if clips else {}
    return {"images": stills if any(stills) else None} | videos


def pad_left(given: Mapping[str, Any]) -> dict[str, Any]:
    """Move all padding to the left, where generation needs it."""
    inputs = {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    if "input_ids" not in inputs:
        return inputs
    inputs.pop("labels", None)
    mask = inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    rows = torch.arange(len(mask))[:, None]
    order = mask.long().argsort(dim=1, stable=True)
    moved = {name: inputs[name][rows, order] for name in _per_token(inputs)}
    if "position_ids" in inputs:
        # Positions may have an axis for time, height and width in front, and one row for all.
        positions = inputs["position_ids"]
        moved["position_ids"] = positions.expand(*positions.shape[:-2], *mask.shape)[..., rows, order]
    return inputs | moved


def continued(
    inputs: dict[str, Any], dropped: list[int], added: list[tuple[int, ...]], pad: int, response_type: int
) -> dict[str, Any]:
    """Drop some tokens from the end of each row of a left-padded batch, and add others."""
    width = inputs["input_ids"].shape[1]
    is_kept = torch.arange(width) < width - torch.tensor(dropped)[:, None]
    cut = {"input_ids": inputs["input_ids"].where(is_kept, pad), "attention_mask": inputs["attention_mask"] * is_kept}
    inputs = pad_left(_with_responses(inputs | cut, added, pad, response_type))
    longest = int(inputs["attention_mask"].sum(1).max())
    return inputs | {name: inputs[name][:, -longest:].contiguous() for name in _per_token(inputs)}


def stacked(rows: list[dict[str, Any]], pad: int) -> dict[str, Any]:
    """Join batches of one into a left-padded batch. What is not per token is joined along its first axis."""
    per_token = _per_token(rows[0])
    inputs: dict[str, Any] = {}
    width = max(row["input_ids"].shape[1] for row in rows)
    for name, first in rows[0].items():
        if name in per_token:
            padded = np.full((len(rows), width), pad if name == "input_ids" else 0, first.numpy().dtype)
            for place, row in zip(padded, rows, strict=True):
                place[width - row[name].shape[1] :] = row[name].numpy()
            inputs[name] = torch.from_numpy(padded)
        elif isinstance(first, torch.Tensor):
            inputs[name] = torch.cat([row[name] for row in rows])
        else:
            inputs[name] = [item for row in rows for item in row[name]]
    return inputs


def pixels_of(inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    return {
        name: value
        for name, value in tensors.items()
        if value.is_floating_point() and value.ndim > 1 and "mask" not in name
    }


def without_text(inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the inputs that the pictures alone decide."""
    of_text = _per_token(inputs) if "input_ids" in inputs else []
    return {name: value for name, value in inputs.items() if name not in of_text}


def with_pixels_in(dtype: torch.dtype, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(inputs) | {name: value.to(dtype) for name, value in pixels_of(inputs).items()}


def _per_token(inputs: dict[str, Any]) -> list[str]:
    """Return the names of the inputs that have a value for each token."""
    shape = inputs["input_ids"].shape
    names = [name for name in inputs if name.endswith(("_ids", "_mask")) and "pixel" not in name]
    return [name for name in names if getattr(inputs[name], "shape", ())[:2] == shape]


def _with_responses(inputs: dict[str, Any], responses: Any, pad: int, response_type: int) -> dict[str, Any]:
    """Append each row's response. Any other per-token input says of that what it says of the prompt's last token."""
    ids = pad_sequence([torch.tensor(response, dtype=torch.long) for response in responses], True, pad)
    mask = (torch.arange(ids.shape[1]) < torch.tensor(list(map(len, responses)))[:, None]).long()
    tails = {name: inputs[name][:, -1:].repeat_interleave(ids.shape[1], 1) for name in _per_token(inputs)}
    types = {"token_type_ids": response_type, "mm_token_type_ids": 0}
    tails |= {name: kind * mask for name, kind in types.items() if name in tails}
    tails |= {"input_ids": ids, "attention_mask": mask}
    return inputs | {name: torch.cat([inputs[name], tail], dim=1) for name, tail in tails.items()}


def _text(processor: ProcessorMixin, data: Samples, row: int, placeholder: str | None) -> tuple[str, list[int]]:
    """Return a row's prompt in its template, and the token ids of its response."""
    history, prompt, _ = data._texts(row)
    count = len(data._stills(row))
    has_video = data.clip(row) is not None
    cell = data.columns["response"][row] if "response" in data.columns else None
    response = cell if isinstance(cell, Tokens) else data.text("response", row)
    if not (prompt or count or has_video):
        raise ValueError(f"Sample {row} has neither an image nor a prompt.")
    asked = as_templated(processor, prompt, count, row) if processor.chat_template else None
    if asked is not None:
        if history or has_video:
            extra = "history" if history else "video"
            raise ValueError(f"The prompt of sample {row} holds the chat template, so no {extra} can go before it.")
        return asked, _response_ids(processor, [{"role": "user", "content": _content(IMAGE * count + "?")}], response)

    turns = data._turns(row)
    if not processor.chat_template:
        if history:
            raise ValueError(f"Sample {row} has earlier turns, and this model has no chat template to lay them out.")
        mark = str(getattr(processor, "image_token", "") if placeholder is None else placeholder)
        text = turns[0][1].replace(IMAGE, mark)
        text = text.replace(VIDEO, str(processor.video_token)) if has_video else text
        return text, _response_ids(processor, [], response)
    chat = [{"role": role, "content": _content(text, has_video)} for role, text in turns]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    if has_video and str(getattr(processor, "video_token", "")) not in text:
        raise ValueError("This model's chat template has no place for a video, so the model would not see it.")
    return text, _response_ids(processor, chat, response)


def reply_ids(processor: ProcessorMixin, text: str) -> tuple[int, ...] | None:
    """Return the token ids of a reply that begins with the text, or None if no chat template shows its spacing."""
    ids = _as_reply(processor, [{"role": "user", "content": _content("?")}], text)
    return None if ids is None else tuple(ids)


def _response_ids(processor: ProcessorMixin, chat: list[dict[str, Any]], response: str | Tokens) -> list[int]:
    if isinstance(response, Tokens):
        return list(response.ids)
    return _as_reply(processor, chat, response) or _ids(processor, response)


def _as_reply(processor: ProcessorMixin, chat: list[dict[str, Any]], text: str) -> list[int] | None:
    """Tokenise a text as the template would space it in a reply, which decides its first token."""
    if not (text and processor.chat_template):
        return None
    reply = {"role": "assistant", "content": [{"type": "text", "text": text}]}
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    whole = processor.apply_chat_template([*chat, reply], continue_final_message=True)
    if open_thought(prompt[-RECENT_CHARACTERS:]):
        # The template would close the thought before the text, which is to continue it.
        return _ids(processor, text)
    before = _ids(processor, prompt)
    after = _ids(processor, whole)
    return after[len(before) :] if after[: len(before)] == before else None


def _ids(processor: ProcessorMixin, text: str) -> list[int]:
    return processor.tokenizer.encode(text, add_special_tokens=False)


def _content(text: str, has_video: bool = False) -> list[dict[str, str]]:
    """Split a turn's text at its marks of pictures and clips, into the parts that a chat template takes."""
    marks = {IMAGE: "image"} | ({VIDEO: "video"} if has_video else {})
    parts = filter(None, re.split(f"({'|'.join(marks)})", text))
    return [{"type": marks[part]} if part in marks else {"type": "text", "text": part} for part in parts]
