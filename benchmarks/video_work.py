"""Work on a clip of 8 frames, with SmolVLM2-256M-Video. The expert encodes each frame once, and batches all passes."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.video_utils import VideoMetadata

import vlmscope as vs
from harness import EXPERT, LEAN, OURS, Contenders, ours
from vlmscope import ops, tokens

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FRAMES, LAYERS = 8, [2, 7, 12, 17, 22, 27]
LOGITS = vs.Read("logits", tokens.last)


@cache
def plain_model() -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)


def processed(sample: vs.Samples) -> Any:
    processor = ours(SMOLVLM2).processor
    chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": sample.cells("prompt")[0]}]}]
    return processor(
        text=[processor.apply_chat_template(chat, add_generation_prompt=True)],
        videos=[np.stack(sample.pictures(0))],
        video_metadata=[VideoMetadata(FRAMES, 1, duration=FRAMES, frames_indices=list(range(FRAMES)))],
        do_sample_frames=False,
        return_tensors="pt",
    )


def features_of(inputs: Any) -> torch.Tensor:
    """`[frame, token, width]`."""
    encoded = plain_model().model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
    return torch.cat([part.flatten(0, -2) for part in encoded.pooler_output]).unflatten(0, (FRAMES, -1))


def last_logits(ids: torch.Tensor, features: list[torch.Tensor]) -> torch.Tensor:
    """Run one prompt with each clip's features."""
    image = transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=torch.cat(features))
    return plain_model()(ids.repeat(len(features), 1), mm_encoder_outputs={"image": image}, **LEAN).logits[:, -1]


def frame_patching() -> Contenders:
    """Both sides have the clips' features from an earlier call."""
    data = vs.scenes.crossings("direction", twins=1, frames=FRAMES)
    recipient, donor = data[0], data[1]
    layer = vs.Sweep("layer", [f"llm.{number}" for number in LAYERS])
    graph = vs.Graph(vs.Edit(layer, tokens.frame(vs.Sweep("frame", range(FRAMES))), ops.Patch(donor)), x=LOGITS)
    model, inputs = ours(SMOLVLM2), processed(recipient)
    ids, own, theirs = inputs["input_ids"], features_of(inputs), features_of(processed(donor))

    def hooked() -> Any:
        blocks, kept = plain_model().model.text_model.layers, {}
        handles = [blocks[n].register_forward_hook(lambda _, args, out, n=n: kept.update({n: out})) for n in LAYERS]
        last_logits(ids, [theirs])
        for handle in handles:
            handle.remove()
        places = torch.nonzero(ids[0] == plain_model().config.image_token_id).reshape(FRAMES, -1)

        def patch(number: int, _: Any, args: Any, hidden: torch.Tensor) -> None:
            hidden[torch.arange(FRAMES)[:, None], places] = kept[number][0, places]

        logits = []
        for number in LAYERS:
            with blocks[number].register_forward_hook(partial(patch, number)):
                logits.append(last_logits(ids, [own] * FRAMES))
        return torch.cat(logits)

    def declared() -> Any:
        model.cache._forget("trunk")
        return model.run(graph, recipient, progress=False)["x"].transpose("sample", "layer", "frame", ...)

    return {OURS: declared, EXPERT: hooked}


def orders() -> Contenders:
    """Both sides start from the frames."""
    sample = vs.scenes.crossings("direction", twins=1, frames=FRAMES)[0]
    data = vs.scenes.shuffled(sample[[0] * 6].assign(twin=None))
    places = [list(clip._frames.places) for clip in data["video"]]

    def hooked() -> Any:
        inputs = processed(sample)
        features = features_of(inputs)
        return last_logits(inputs["input_ids"], [features[order] for order in places])

    return {OURS: lambda: ours(SMOLVLM2).run(vs.Graph(x=LOGITS), data, progress=False)["x"], EXPERT: hooked}
