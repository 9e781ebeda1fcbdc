"""What the speed benchmarks share: the models, their inputs, and timing with every result checked equal."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers

import vlmscope as vs

SMOLVLM, VIT = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/vit-base-patch16-224"
DOSES = np.linspace(0, 1, 11).tolist()
QUESTION = "You are driving along this street. Look at the road in front of the car. Is there a pedestrian ahead?"
SCENES = vs.scenes.pedestrians(6)
OURS, PLAIN, EXPERT, RESUMED = "vlmscope", "plain hooks", "expert hooks", "nnsight, resumed by hand"
Contenders = dict[str, Callable[[], Any]]


LOADED: list[vs.Model] = []


@cache
def ours(name: str, tiled: bool = False) -> vs.Model:
    settings = {"do_image_splitting": False} if name == SMOLVLM and not tiled else {}
    LOADED.append(vs.load(name, device="cpu", processor_kwargs=settings))
    return LOADED[-1]


@cache
def peers(name: str) -> dict[str, Any]:
    from peers import PEERS  # Not in the processes whose memory is measured.

    return {label: peer(name) for label, peer in PEERS.items()}


def unit(width: int) -> torch.Tensor:
    return torch.nn.functional.normalize(torch.randn(width, generator=torch.Generator().manual_seed(0)), dim=0)


def processed(name: str, data: vs.Samples) -> dict[str, Any]:
    processor, images = ours(name).processor, list(data.cells("image"))
    if name == VIT:
        return dict(processor(images=images, return_tensors="pt"))
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": data.cells("prompt")[0]}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return dict(processor(text=[text] * len(images), images=[[image] for image in images], return_tensors="pt"))


def with_features(peer: Any, inputs: dict[str, Any], rows: int) -> Callable[[], dict[str, Any]]:
    """Inputs for so many copies of one prompt, with its image encoded once."""
    features = peer.model.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"]).pooler_output
    image = transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=list(features) * rows)
    text = {name: inputs[name].repeat(rows, 1) for name in ("input_ids", "attention_mask")}
    return lambda: text | {"mm_encoder_outputs": {"image": image}}


def is_visual(inputs: dict[str, Any]) -> torch.Tensor:
    return inputs["input_ids"][0] == ours(SMOLVLM).hf_model.config.image_token_id


LEAN = {"use_cache": False, "logits_to_keep": 1}


def timed(contenders: Contenders, rounds: int, warm: bool = False, tolerance: float = 1e-3) -> dict[str, float]:
    """Median seconds. They take turns, so that a noisy minute weighs on all. The slowest run once.

    Unless `warm`, vlmscope starts each turn with an empty cache.
    """
    expected, seconds = np.ravel(contenders[OURS]()), {label: [] for label in contenders}
    for turn, (label, work) in itertools.product(range(rounds), contenders.items()):
        if (label == PLAIN or label.startswith("eigvals")) and turn != rounds // 2:
            continue
        for model in () if warm else LOADED:
            model.cache.clear()
            model.anatomy.observations.processed_shapes.clear()
        start = time.perf_counter()
        result = work()
        seconds[label].append(time.perf_counter() - start)
        if result is not None and expected.dtype == object:
            np.testing.assert_array_equal(np.ravel(result), expected, err_msg=label)
        elif result is not None:
            np.testing.assert_allclose(np.ravel(result), expected, rtol=tolerance, atol=tolerance, err_msg=label)
    return {label: statistics.median(times) for label, times in seconds.items()}
