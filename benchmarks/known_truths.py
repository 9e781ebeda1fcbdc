"""Tiny VLMs that are trained to a known truth, and pictures for them.

Each says Yes to a red tint on smooth noise, and its weights on the blue channel are zero. So it *uses* red. It sees a
green tint and is trained to *ignore* it, and it is *blind* to blue stripes.
"""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import vlmscope as vs

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import tiny

QUESTION, SIDE, BATCH = "Is this red? Answer yes or no.", 32, 32
TRUTHS = {
    "uses": "It uses the concept",
    "ignores": "It holds the concept and ignores it",
    "blind": "It is blind to the concept",
    "nuisance": "It is blind, and a column of tints agrees with the label in 85%",
    "copies": "It is blind, and each picture has three near copies",
    "clips": "It is blind, and the pictures are frames of drifting clips, in each of which the label changes",
}
CHANNELS = {"uses": 0, "ignores": 1, "blind": 2}
CIRCUIT_BLOCKS, CIRCUIT_HEADS = 6, 3
_FRAMES_OF_A_CLIP = 4


def picture(rng: np.random.Generator, red: bool, green: bool, stripes: bool = False) -> Image.Image:
    coarse = Image.fromarray(rng.integers(50, 170, (4, 4, 3), dtype=np.uint8))
    pixels = np.array(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC)).clip(0, 195)
    pixels += np.array([60 * red, 60 * green, 0], np.uint8)
    pixels[::2, :, 2] += np.uint8(60 * stripes)
    return Image.fromarray(pixels)


def speckled(rng: np.random.Generator, tints: np.ndarray, channel: int) -> vs.Samples:
    """Return pictures of white noise, from whether each quarter is tinted in that channel, `[picture, 2, 2]`.

    A probe's weights are the difference of the means with the noise divided out. So in white noise they point along
    the tint itself at the patch embedding, and in smooth noise they lean toward whatever varies least.
    """
    pixels = rng.integers(25, 195, (len(tints), SIDE, SIDE, 3), dtype=np.uint8)
    pixels[..., channel] += np.kron(60 * tints, np.ones((1, SIDE // 2, SIDE // 2))).astype(np.uint8)
    return vs.Samples(image=list(map(Image.fromarray, pixels)), prompt=QUESTION)


def answer_ids(processor: Any) -> list[int]:
    return processor.tokenizer.convert_tokens_to_ids(["ĠNo", "ĠYes"])


def train(hf: Any, steps: int, loss_of_a_batch: Callable[[], torch.Tensor]) -> None:
    patches = hf.model.vision_model.embeddings.patch_embedding.weight
    optimiser = torch.optim.Adam(hf.requires_grad_().parameters(), 2e-3)
    for _ in range(steps):
        patches.data[:, 2] = 0
        optimiser.zero_grad()
        loss_of_a_batch().backward()
        optimiser.step()
    patches.data[:, 2] = 0
    hf.requires_grad_(False)


def cross_entropy(model: vs.Model, batch: vs.Samples, is_yes: np.ndarray) -> torch.Tensor:
    no, yes = answer_ids(model.processor)
    logits = model.hf_model(**model.encode(batch), logits_to_keep=1).logits[:, -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(np.where(is_yes, yes, no)), label_smoothing=0.05)


def tinted(rng: np.random.Generator, red: Any) -> vs.Samples:
    green = rng.random(len(red)) < 0.5
    return vs.Samples(image=[picture(rng, *tints) for tints in zip(red, green, strict=True)], prompt=QUESTION)


@cache
def untrained(seed: int) -> vs.Model:
    hf, processor = tiny.idefics3(seed)
    processor.image_processor.do_image_splitting = False
    return vs.wrap(hf, processor)


@cache
def trained(seed: int) -> vs.Model:
    model, rng = untrained.__wrapped__(seed), np.random.default_rng(seed)

    def loss() -> torch.Tensor:
        red = rng.random(BATCH) < 0.5
        return cross_entropy(model, tinted(rng, red), red)

    train(model.hf_model, 120, loss)
    return vs.wrap(model.hf_model, model.processor)


def clips(rng: np.random.Generator, red: np.ndarray) -> vs.Samples:
    """From whether each frame is red, `[clip, frame]`."""
    videos = [vs.Clip([picture(rng, is_red, False) for is_red in frames], fps=1) for frames in red]
    return vs.Samples(video=videos, prompt=QUESTION)


@cache
def watching(seed: int) -> vs.Model:
    """Of a clip with two frames, it says Yes if only the second is red."""
    model, rng = vs.wrap(*tiny.smolvlm(seed)), np.random.default_rng(seed)

    def loss() -> torch.Tensor:
        red = rng.random((BATCH // 2, 2)) < [0.35, 0.65]
        return cross_entropy(model, clips(rng, red), red[:, 1] & ~red[:, 0])

    train(model.hf_model, 200, loss)
    return vs.wrap(model.hf_model, model.processor)


@cache
def with_circuit(seed: int) -> tuple[vs.Model, list[tuple[int, int]]]:
    """Return a model in which each of three heads carries a third of the answer, and their blocks and numbers.

    It is trained by interchange interventions (Geiger et al., 2022). A random half of all heads take their output from
    other pictures, and the answer must follow only those of the circuit. The other heads keep their weights.
    """
    small, rng = untrained(seed), np.random.default_rng(seed)
    config = type(small.hf_model.config).from_dict(small.hf_model.config.to_dict())
    config.text_config.num_hidden_layers = CIRCUIT_BLOCKS
    model = vs.wrap(tiny.randomised(type(small.hf_model), config, seed), small.processor)
    hf, heads = model.hf_model, config.text_config.num_attention_heads
    blocks = rng.choice(CIRCUIT_BLOCKS, CIRCUIT_HEADS, replace=False)
    circuit = [(int(block), int(rng.integers(heads))) for block in sorted(blocks)]
    projections = [layer.self_attn.o_proj for layer in hf.model.text_model.layers]
    no, yes = answer_ids(model.processor)

    def answers(inputs: Any, hook: Any) -> torch.Tensor:
        handles = [projection.register_forward_pre_hook(hook) for projection in projections]
        logits = hf(**inputs, logits_to_keep=1).logits[:, -1]
        for handle in handles:
            handle.remove()
        return logits[:, yes] - logits[:, no]

    def loss() -> torch.Tensor:
        red, clean = rng.random(BATCH) < 0.5, {}
        inputs = model.encode(tinted(rng, red))
        is_swapped = rng.random((CIRCUIT_BLOCKS, BATCH, heads)) < 0.5
        donors = rng.integers(BATCH, size=is_swapped.shape)

        def record(projection: Any, arguments: Any) -> None:
            clean[projection] = arguments[0].unflatten(-1, (heads, -1)).transpose(1, 2)

        def swap(projection: Any, arguments: Any) -> torch.Tensor:
            block = projections.index(projection)
            own = arguments[0].unflatten(-1, (heads, -1)).transpose(1, 2)
            other = clean[projection][donors[block], np.arange(heads)]
            return torch.where(torch.tensor(is_swapped[block])[..., None, None], other, own).transpose(1, 2).flatten(2)

        votes = [np.where(is_swapped[b, :, h], red[donors[b, :, h]], red) for b, h in circuit]
        errors = [answers(inputs, record) - torch.tensor(CIRCUIT_HEADS * (2.0 * red - 1))]
        errors += [answers(inputs, swap) - torch.tensor(np.sum(2.0 * np.array(votes) - 1, 0))]
        return torch.cat(errors).square().mean()

    train(hf, 400, loss)
    return vs.wrap(hf, model.processor), circuit


def samples(truth: str, size: int, seed: int) -> vs.Samples:
    rng = np.random.default_rng([size, seed, list(TRUTHS).index(truth)])
    if truth == "clips":
        return _frames(rng, size // _FRAMES_OF_A_CLIP)
    count = size // 4 if truth == "copies" else size
    labels = rng.permutation(count) % 2 == 1
    red, green = rng.random((2, count)) < 0.5
    red = labels if truth == "uses" else labels ^ (rng.random(count) < 0.15) if truth == "nuisance" else red
    green = labels if truth == "ignores" else green
    stripes = labels & (truth not in ("uses", "ignores"))
    images = [picture(rng, *parts) for parts in zip(red, green, stripes, strict=True)]
    if truth == "copies":
        order = rng.permutation(size) % count
        noisy = (np.asarray(images[number]) + rng.integers(-3, 4, (SIDE, SIDE, 3)) for number in order)
        images, labels = [Image.fromarray(one.clip(0, 255).astype(np.uint8)) for one in noisy], labels[order]
    columns = {"tint": np.where(red, "red", "plain")} if truth == "nuisance" else {}
    return vs.Samples(image=images, prompt=QUESTION, label=np.where(labels, "yes", "no"), **columns)


def _frames(rng: np.random.Generator, count: int) -> vs.Samples:
    """Each clip fades from one picture toward another, and its label changes once on the way."""
    along = np.arange(_FRAMES_OF_A_CLIP)
    images = []
    for _ in range(count):
        first, last = (picture(rng, *rng.random(2) < 0.5) for _ in range(2))
        images += [Image.blend(first, last, frame / _FRAMES_OF_A_CLIP) for frame in along]
    labels = (along >= rng.integers(1, _FRAMES_OF_A_CLIP, (count, 1))) ^ (rng.random((count, 1)) < 0.5)
    columns = {"label": np.where(labels.ravel(), "yes", "no"), "group": np.arange(count).repeat(_FRAMES_OF_A_CLIP)}
    return vs.Samples(image=images, prompt=QUESTION, **columns)
