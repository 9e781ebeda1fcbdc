"""Recognise a prompt that already holds a chat template, which must not get a second one."""

from __future__ import annotations

import copy
import re
from typing import Any

from transformers import ProcessorMixin

from vlmscope.anatomy.inputs import thinking
from vlmscope.data.chats import IMAGE

_QUESTION = "QUESTION-0f3a"
# What opens or closes a turn in the templates of the common families.
_TURN_MARKS = re.compile(
    r"<\|(im_start|im_end|start_header_id|eot_id|begin_of_text|user|assistant|vision_start)\|>|\[/?INST\]"
    r"|<(start_of_turn|end_of_turn|end_of_utterance)>|\A\s*(<s>|<bos>)"
    r"|(?is:\b(user|human)\s*:.*\bassistant\s*:)"
)
_EARLIER_OPTIONS = re.compile(r"(\{% set \w+ = .* %\}\n)*")
_ANY_TEMPLATE = re.compile(r"<\S|\[/?INST\]|(?i:assistant|response|answer)\s*:")
"""A prompt with none of these is bare, and needs no closer look."""


def with_options(processor: ProcessorMixin, options: dict[str, Any]) -> Any:
    """Return a copy whose chat template sets those variables itself, so that they hold wherever it is applied."""
    if not options:
        return processor
    template = getattr(processor, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    for name, value in options.items():
        # A model that always thinks has no such variable, and the option then only allows reads inside its thought.
        allows_thinking = (name, value) == (thinking.OPTION, True) and thinking.can_think(processor)
        if not (allows_thinking or (name.isidentifier() and re.search(rf"\b{name}\b", template or ""))):
            raise ValueError(f"This model has no chat template that uses {name!r}, so that option would do nothing.")
        if not isinstance(value, bool | int | float | str | None):
            raise TypeError(f"The chat template's option {name} must be a number, text, True, False or None.")
    processor = copy.copy(processor)
    # Jinja drops the line break that follows a tag.
    settings = "".join(f"{{% set {name} = {value!r} %}}\n" for name, value in options.items())
    # An earlier copy has set its options in the first lines, and the new ones must overrule those.
    end_of_earlier = _EARLIER_OPTIONS.match(str(template)).end()  # type: ignore[union-attr]
    earlier = str(template)[:end_of_earlier]
    rest = str(template)[end_of_earlier:]
    kept = "".join(line for line in earlier.splitlines(keepends=True) if line.split()[2] not in options)
    processor.chat_template = f"{kept}{settings}{rest}"
    return processor


def as_templated(processor: ProcessorMixin, prompt: str, images: int, row: int) -> str | None:
    """Return the text for the processor if the prompt is in this model's own template, and None if it is bare."""
    if not _ANY_TEMPLATE.search(prompt.replace(IMAGE, "")):
        return None
    head, tail = _around_question(processor)
    bos = processor.tokenizer.bos_token or ""
    # What comes before the user's own opening may be a default system message, which a prompt need not have.
    opening = head.removeprefix(bos).strip().rpartition("\n")[2]
    if not (tail.strip() and tail.strip() in prompt and opening in prompt):
        turn = _TURN_MARKS.search(prompt)
        if turn:
            raise ValueError(
                f"The prompt of sample {row} holds a chat template ({turn[0].strip()[:60]!r}) that is not this "
                f"model's, which is {head + '...' + tail!r}. Give the bare question as the prompt, and any earlier "
                "turns as `history`; the model's own template is then applied."
            )
        return None

    mark = str(getattr(processor, "image_token", IMAGE))
    marked = prompt.count(mark if mark in prompt else IMAGE)
    if marked != images:
        raise ValueError(
            f"Sample {row} has {images} images, and its prompt, which holds the chat template, marks {marked}. "
            "Give the bare question as the prompt."
        )
    if images and mark not in prompt:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
        with_image = processor.apply_chat_template(chat, add_generation_prompt=True).partition(_QUESTION)[0]
        # What the template writes for a picture is what a picture adds to its head, whose spacing may then differ.
        spacing = head[len(head.rstrip()) :]
        prompt = prompt.replace(IMAGE, with_image.removeprefix(head.rstrip()).removeprefix(spacing))
    # A table's cell has lost the line break that ends many templates.
    if prompt.rstrip().endswith(tail.strip()):
        prompt = prompt.rstrip() + tail[len(tail.rstrip()) :]
    bare = prompt.removeprefix(bos)
    return bos + bare if head.startswith(bos) else bare


def preamble_of(processor: ProcessorMixin) -> str:
    """Return what the chat template writes before a first question: any default system prompt, and the user's role."""
    if not getattr(processor, "chat_template", None):
        return ""
    head, _ = _around_question(processor)
    return head.removeprefix(processor.tokenizer.bos_token or "").strip()


def _around_question(processor: ProcessorMixin) -> tuple[str, str]:
    """Return what the template writes before a first question, and after it."""
    chat = [{"role": "user", "content": [{"type": "text", "text": _QUESTION}]}]
    head, _, tail = processor.apply_chat_template(chat, add_generation_prompt=True).partition(_QUESTION)
    return head, tail
