"""The main kinds of work on any device, with a random-weight Qwen2.5-VL-3B against an expert's hooks.

The expert encodes each picture once, and batches up to `ROWS` rows to a pass.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

import random_models
import vlmscope as vs
from harness import DOSES, EXPERT, LEAN, LOADED, OURS, QUESTION, SCENES, Contenders, unit
from vlmscope import ops, tokens
from workloads import THINGS, templated

ROWS, NEW_TOKENS, WORDS = 64, 16, torch.arange(300, 364)
"""The logits of those `WORDS` stand for the answer."""
ANSWER = vs.Read("logits", tokens.last, ops.LogProbs(WORDS.tolist()))


class Bench:
    """With `reduced`, the model is an eighth as wide, with 12 blocks in each tower."""

    def __init__(self, device: str, dtype: torch.dtype, reduced: bool) -> None:
        self.hf, self.processor = random_models.qwen(12 if reduced else None, dtype, device, 8 if reduced else 1)
        LOADED.append(model := vs.wrap(copy.deepcopy(self.hf.requires_grad_(False)), self.processor))
        self.model, self.device, self.blocks = model, device, self.hf.model.language_model.layers
        self.images = [image.resize((448, 448)) for image in SCENES.cells("image")]
        self.u = unit(self.hf.config.text_config.hidden_size)
        self.layers = np.linspace(1, len(self.blocks) - 2, 5).round().astype(int).tolist()

    def data(self, *numbers: int) -> vs.Samples:
        return vs.Samples(image=[self.images[number] for number in numbers], prompt=QUESTION)

    def run(self, data: vs.Samples, *edits: vs.Edit, read: vs.Read = ANSWER) -> Any:
        return self.model.run(vs.Graph(*edits, x=read), data, progress=False)["x"]

    def encoded(self, data: vs.Samples) -> dict[str, Any]:
        """With the pictures' features in place of their pixels."""
        text, images = templated(self.processor, list(data.cells("prompt"))), list(data.cells("image"))
        inputs = self.processor(text=text, images=images, return_tensors="pt").to(self.device)
        features = self.hf.model.get_image_features(inputs.pop("pixel_values"), inputs["image_grid_thw"])
        return dict(inputs, features=list(features.pooler_output))

    def call(self, inputs: dict[str, Any], copies: int, hooks: dict[Any, Callable[..., Any]], **options: Any) -> Any:
        """Hooks on blocks see their outputs, and any other its module's input. With options, it generates."""
        image = transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=inputs["features"] * copies)
        repeated = {name: value.repeat(copies, 1) for name, value in inputs.items() if name != "features"}
        with ExitStack() as stack:
            for module, hook in hooks.items():
                if module in self.blocks:
                    stack.enter_context(module.register_forward_hook(lambda m, args, out, hook=hook: hook(out)))
                else:
                    stack.enter_context(module.register_forward_pre_hook(lambda m, args, hook=hook: hook(args[0])))
            if options:
                return self.hf.generate(**repeated, mm_encoder_outputs={"image": image}, **options)
            logits = self.hf(**repeated, mm_encoder_outputs={"image": image}, **LEAN).logits[:, -1]
        return logits.float().log_softmax(-1)[:, WORDS.to(self.device)]

    def visual(self, inputs: dict[str, Any]) -> slice:
        first, *_, last = (inputs["input_ids"][0] == self.hf.config.image_token_id).nonzero()[:, 0].tolist()
        return slice(first, last + 1)

    def project(self, where: slice, doses: list[float], hidden: torch.Tensor) -> None:
        u, taken = self.u.to(self.device), hidden[:, where].float()
        hidden[:, where] = taken - torch.tensor(doses, device=self.device)[:, None, None] * (taken @ u)[..., None] * u

    def recording(self) -> Contenders:
        data = self.data(*range(8))

        def hooked() -> Any:
            where, means = self.visual(inputs := self.encoded(data)), []
            self.call(inputs, 1, dict.fromkeys(self.blocks, lambda h: means.append(h[:, where].float().mean(1))))
            return torch.stack(means, 1).cpu()

        return {OURS: partial(self.run, data, read=vs.Read("llm.*", tokens.visual, ops.Mean())), EXPERT: hooked}

    def dose_sweep(self, on_last: bool) -> Contenders:
        sites, op = (
            vs.Sweep("layer", [f"llm.{n}" for n in self.layers]),
            ops.ProjectOut(self.u, vs.Sweep("dose", DOSES)),
        )

        def hooked() -> Any:
            inputs = self.encoded(self.data(1))
            hook = partial(self.project, slice(-1, None) if on_last else self.visual(inputs), DOSES)
            return torch.cat([self.call(inputs, len(DOSES), {self.blocks[n]: hook}) for n in self.layers]).cpu()

        edit = vs.Edit(sites, tokens.last if on_last else tokens.visual, op)
        return {OURS: partial(self.run, self.data(1), edit), EXPERT: hooked}

    def next_call(self) -> Contenders:
        data, layer = self.data(*range(8)), self.layers[3]
        hook = partial(self.project, self.visual(inputs := self.encoded(data)), [0.7])
        self.run(data, vs.Edit(f"llm.{layer}", tokens.visual, ops.ProjectOut(self.u, 0.3)))
        edit = vs.Edit(f"llm.{layer}", tokens.visual, ops.ProjectOut(self.u, 0.7))
        return {
            OURS: partial(self.run, data, edit),
            EXPERT: lambda: self.call(inputs, 1, {self.blocks[layer]: hook}).cpu(),
        }

    def questions(self) -> Contenders:
        data = vs.Samples(image=self.images[1], prompt=[f"Is there a {thing} in the image?" for thing in THINGS])

        def hooked() -> Any:
            first, tokenizer = self.encoded(data[0]), self.processor.tokenizer
            opening = tokenizer.decode(first["input_ids"][0]).partition(data.cells("prompt")[0])[0]
            texts = templated(self.processor, list(data.cells("prompt")))
            texts = [opening + text.partition("<|vision_end|>")[2] for text in texts]
            inputs = dict(tokenizer(texts, return_tensors="pt", padding=True, padding_side="left").to(self.device))
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.hf.config.image_token_id).long()
            inputs["image_grid_thw"] = first["image_grid_thw"].repeat(len(data), 1)
            return self.call(inputs | {"features": first["features"] * len(data)}, 1, {}).cpu()

        return {OURS: partial(self.run, data), EXPERT: hooked}

    def heads(self) -> Contenders:
        count, outputs = self.hf.config.text_config.num_attention_heads, [b.self_attn.o_proj for b in self.blocks]
        layers, own = vs.Sweep("layer", self.model.sites("llm.*.heads")), torch.arange(count, device=self.device)

        def patch(donor: torch.Tensor, first: int, hidden: torch.Tensor) -> None:
            hidden[:, -1].unflatten(-1, (count, -1))[first + own, own] = donor.view(count, -1)

        def hooked() -> Any:
            theirs, inputs, found = [], self.encoded(self.data(0)), []
            self.call(self.encoded(self.data(1)), 1, dict.fromkeys(outputs, lambda h: theirs.append(h[0, -1])))
            for some in np.array_split(range(len(outputs)), -(-len(outputs) * count // ROWS)):
                hooks = {outputs[n]: partial(patch, theirs[n], count * place) for place, n in enumerate(some)}
                found.append(self.call(inputs, count * len(some), hooks))
            return torch.cat(found).cpu()

        edit = vs.Edit(layers, tokens.last, ops.Patch(self.data(1)), heads=vs.Sweep("head", range(count)))
        return {OURS: partial(self.run, self.data(0), edit), EXPERT: hooked}

    def steering(self) -> Contenders:
        """Random weights leave many logits nearly level, so in 16 bits the texts are not compared."""
        strengths, layer = torch.linspace(-3, 4, 8), self.layers[2]
        options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
        edit = vs.Edit(f"llm.{layer}", tokens.last | tokens.generated, ops.Add(self.u, vs.Sweep("by", strengths)))
        pushes = torch.outer(strengths, self.u).to(self.device)

        def steer(hidden: torch.Tensor) -> None:
            hidden[:, -1] += pushes

        def hooked() -> Any:
            ids = self.call(
                self.encoded(self.data(1)), 8, {self.blocks[layer]: steer}, repetition_penalty=1.0, **options
            )
            texts = self.processor.batch_decode(ids[:, -NEW_TOKENS:], skip_special_tokens=True)
            return [text.strip() for text in texts] if self.hf.dtype == torch.float32 else None

        graph = vs.Graph(edit)
        return {
            OURS: lambda: self.model.generate(graph, self.data(1), progress=False, **options)["text"],
            EXPERT: hooked,
        }
