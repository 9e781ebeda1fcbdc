"""Work in `generate`. The expert uses transformers' own loop, with all rows batched.

On SmolVLM both sides have the pictures' features from an earlier call, and nothing else.

On a GPU a step of decoding is bound by the host, so a nearly free model stands in for one.
"""

import inspect
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image

import vlmscope as vs
from harness import EXPERT, OURS, SCENES, SMOLVLM, Contenders, ours, unit
from text_work import CAPTION, as_features
from vlmscope import ops, tokens
from workloads import encoded, free_smolvlm, plain_model

STEPS = tokens.last | tokens.generated
TWO_STREAMS = "a batched loop with two cached streams"
FREE_TOKENS, NEW_TOKENS = 64, 48
STRENGTHS, DOSES = np.linspace(-3, 4, 8).tolist(), [0, 0.25, 0.5, 1, 2]


@cache
def free() -> tuple[vs.Model, Any, vs.Samples]:
    model, hf = free_smolvlm(blocks=28)
    return model, hf, vs.Samples(image=[image.resize((32, 32)) for image in SCENES[:8].cells("image")], prompt="Why?")


def texts_of(processor: Any, ids: torch.Tensor) -> np.ndarray:
    return np.array([text.strip() for text in processor.batch_decode(ids, skip_special_tokens=True)], object)


def free_work(kind: str) -> Contenders:
    """8 rows x 64 tokens: "steer", "record" or read "attention" at every block, or "sample"."""
    model, hf, data = free()
    blocks, vector = hf.model.text_model.layers, 0.05 * unit(8)
    options = {"max_new_tokens": FREE_TOKENS, "min_new_tokens": FREE_TOKENS, "do_sample": kind == "sample"}
    graph = {
        "steer": vs.Graph(vs.Edit("llm.*", STEPS, ops.Add(vector))),
        "record": vs.Graph(x=vs.Read("llm.*", STEPS)),
        "attention": vs.Graph(x=vs.Read("llm.*.pattern", STEPS, keys=tokens.visual)),
        "sample": vs.Graph(),
    }[kind]

    def declared() -> Any:
        results = model.generate(graph, data, progress=False, seed=0, **options)
        return results["x" if graph.reads else "text"]

    def hooked() -> Any:
        text, features = encoded(hf, model.processor, list(data.cells("image")), "Why?")
        visual, seen = (text["input_ids"][0] == hf.config.image_token_id).nonzero()[:, 0], []

        def steer(module: Any, args: Any, hidden: torch.Tensor) -> None:
            hidden[:, -1] += vector

        def record(module: Any, args: Any, hidden: torch.Tensor) -> None:
            seen.append(hidden[:, -1])

        def attention(module: Any, args: Any, output: Any) -> None:
            seen.append(output[1][:, :, -1, visual])

        hf.set_attn_implementation("eager" if kind == "attention" else "sdpa")
        with ExitStack() as stack:
            for block in blocks if kind != "sample" else ():
                module = block.self_attn if kind == "attention" else block
                hook = {"steer": steer, "record": record, "attention": attention}[kind]
                stack.enter_context(module.register_forward_hook(hook))
            ids = hf.generate(**text, **as_features(features), **options)
        if seen:
            return torch.stack(seen).unflatten(0, (FREE_TOKENS, len(blocks))).transpose(0, 2).movedim(2, -2)
        # All the rows of transformers' batch share one random stream, so its draws are others.
        return None if kind == "sample" else texts_of(model.processor, ids[:, -FREE_TOKENS:])

    return {OURS: declared, EXPERT: hooked}


def steering_sweep() -> Contenders:
    model, hf = ours(SMOLVLM), plain_model()
    data, vector = SCENES[:4].assign(prompt=CAPTION), 30 * unit(576)
    graph = vs.Graph(vs.Edit("llm.14", STEPS, ops.Add(vector, vs.Sweep("strength", STRENGTHS))))
    pushes = torch.tensor(STRENGTHS).repeat(len(data))[:, None] * vector
    inputs = _repeated(hf, model.processor, data, len(STRENGTHS))

    def steer(module: Any, args: Any, hidden: torch.Tensor) -> None:
        hidden[:, -1] += pushes

    def hooked() -> Any:
        with hf.model.text_model.layers[14].register_forward_hook(steer):
            ids = hf.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        return texts_of(model.processor, ids[:, inputs["input_ids"].shape[1] :])

    return {OURS: partial(_from_features, model, graph, data), EXPERT: hooked}


def contrastive_decoding() -> Contenders:
    """Against a noisy copy of each picture."""
    model, hf, data = ours(SMOLVLM), plain_model(), SCENES[:4].assign(prompt=CAPTION)
    noisy = data.assign(image=[_with_noise(image) for image in data.cells("image")])
    graph = vs.Graph(vs.Edit("logits", STEPS, ops.Contrast(noisy, vs.Sweep("dose", DOSES))))
    doses = torch.tensor(DOSES).repeat(len(data))[:, None]
    end, pad = hf.generation_config.eos_token_id, hf.generation_config.pad_token_id
    prompts = [_repeated(hf, model.processor, samples, len(DOSES)) for samples in (data, noisy)]
    # The keyword's name depends on the version of transformers.
    name = "cache" if "cache" in inspect.signature(hf.forward).parameters else "past_key_values"

    def looped() -> Any:
        streams = [hf(**inputs, logits_to_keep=1) for inputs in prompts]
        chosen, is_done = [], torch.zeros(len(doses), dtype=torch.bool)
        while True:
            logits, other = (stream.logits[:, -1] for stream in streams)
            is_unlikely = logits < logits.amax(-1, keepdim=True) + np.log(0.1)
            token = (logits + doses * (logits - other)).masked_fill(is_unlikely, -torch.inf).argmax(-1)
            chosen.append(token.masked_fill(is_done, pad))
            is_done |= token == end
            if is_done.all() or len(chosen) == NEW_TOKENS:
                return texts_of(model.processor, torch.stack(chosen, 1))
            streams = [hf(input_ids=chosen[-1][:, None], **{name: stream[name]}) for stream in streams]

    return {OURS: partial(_from_features, model, graph, data), TWO_STREAMS: looped}


def _from_features(model: vs.Model, graph: vs.Graph, data: vs.Samples) -> Any:
    model.cache._forget("trunk")
    return model.generate(graph, data, progress=False, max_new_tokens=NEW_TOKENS)["text"]


def _with_noise(image: Image.Image) -> Image.Image:
    noise = np.random.default_rng(0).normal(0, 100, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def _repeated(hf: Any, processor: Any, data: vs.Samples, copies: int) -> dict[str, Any]:
    text, features = encoded(hf, processor, list(data.cells("image")), CAPTION)
    features = features.unflatten(0, (len(data), -1)).repeat_interleave(copies, 0).flatten(0, 1)
    return {name: value.repeat_interleave(copies, 0) for name, value in text.items()} | as_features(features)
