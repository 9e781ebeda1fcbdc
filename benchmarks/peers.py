"""The other ways to hook a model, behind one signature, so that each piece of work is written once for them all.

`hooks` maps a tower and a block's number to a function of that block's output, in the order in which blocks run. A
function returns the new output, or None if it only looks. Each peer has its own copy of the model, since
TransformerLens rewrites it and pyvene removes its hooks.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pyvene
import torch
import transformers
from nnsight import NNsight
from transformer_lens.model_bridge import TransformerBridge

SMOLVLM, VIT = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/vit-base-patch16-224"
BLOCKS = {"vision": "model.vision_model.encoder.layers", "llm": "model.text_model.layers", "vit": "vit.layers"}
Hooks = dict[tuple[str, int], Callable[[torch.Tensor], torch.Tensor | None]]


def load(name: str) -> Any:
    auto = transformers.AutoModelForImageTextToText if name == SMOLVLM else transformers.AutoModelForImageClassification
    return auto.from_pretrained(name, dtype=torch.float32)


def changed(fn: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
    result = fn(hidden)
    return hidden if result is None else result


class TorchHooks:
    def __init__(self, name: str) -> None:
        self.model = load(name)

    def forward(self, inputs: dict[str, Any], hooks: Hooks) -> torch.Tensor:
        with self.hooked(hooks):
            return self.model(**inputs).logits

    def generate(self, inputs: dict[str, Any], hooks: Hooks) -> torch.Tensor:
        with self.hooked(hooks):
            return self.model.generate(**inputs)

    def hooked(self, hooks: Hooks) -> ExitStack:
        stack = ExitStack()
        for (tower, number), fn in hooks.items():
            block = self.model.get_submodule(f"{BLOCKS[tower]}.{number}")
            stack.enter_context(block.register_forward_hook(lambda _, args, output, fn=fn: fn(output), prepend=True))
        return stack


class RawNNsight:
    def __init__(self, name: str) -> None:
        self.model = load(name)
        self.traced = NNsight(self.model)

    def forward(self, inputs: dict[str, Any], hooks: Hooks, resume: tuple[str, int, Any] | None = None) -> torch.Tensor:
        """With `resume`, the blocks up to that one are skipped, and that tensor stands for their output."""
        tower, last, hidden = resume or ("", -1, None)
        found = []
        with self.traced.trace(**inputs):
            for number in range(last + 1):
                self.traced.get(f"{BLOCKS[tower]}.{number}").skip(hidden)
            for (tower, number), fn in hooks.items():
                block = self.traced.get(f"{BLOCKS[tower]}.{number}")
                block.output = changed(fn, block.output)
            found.append(self.traced.output.logits)
        return found[0]

    def generate(self, inputs: dict[str, Any], hooks: Hooks) -> torch.Tensor:
        (((tower, number), fn),) = hooks.items()
        block, found = self.traced.get(f"{BLOCKS[tower]}.{number}"), []
        with self.traced.trace(fn="generate") as tracer:
            with tracer.invoke(**inputs):
                for _ in tracer.iter[: inputs["max_new_tokens"]]:
                    block.output = changed(fn, block.output)
            with tracer.invoke():
                found.append(tracer.result)
        return found[0]


class Lens:
    def __init__(self, name: str) -> None:
        self.bridge = TransformerBridge.boot_transformers(name, dtype=torch.float32, device="cpu")
        self.model = self.bridge.original_model

    def forward(self, inputs: dict[str, Any], hooks: Hooks) -> torch.Tensor:
        rest = dict(inputs)
        first = rest.pop("input_ids" if "input_ids" in rest else "pixel_values")
        return self.bridge.run_with_hooks(first, fwd_hooks=self.named(hooks), **rest)

    def generate(self, inputs: dict[str, Any], hooks: Hooks) -> torch.Tensor:
        with self.bridge.hooks(fwd_hooks=self.named(hooks)):
            return self.model.generate(**inputs)

    def named(self, hooks: Hooks) -> list[tuple[str, Callable[..., Any]]]:
        names = {"vision": "vision_encoder.encoder_layers", "llm": "blocks", "vit": "blocks"}
        return [(f"{names[t]}.{n}.hook_out", lambda hidden, hook, fn=fn: fn(hidden)) for (t, n), fn in hooks.items()]


class Pyvene:
    def __init__(self, name: str) -> None:
        self.model = load(name)

    def forward(self, inputs: dict[str, Any], hooks: Hooks) -> torch.Tensor:
        return self.intervenable(hooks)(inputs)[1].logits

    def generate(self, inputs: dict[str, Any], hooks: Hooks) -> torch.Tensor:
        return self.intervenable(hooks).generate(inputs)[1]

    def interchange(
        self, base: dict[str, Any], source: dict[str, Any], block: int, positions: list[int], fn: Callable[..., Any]
    ) -> torch.Tensor:
        """pyvene's own interchange intervention, which runs the source and then the base."""
        config = {"component": f"{BLOCKS['llm']}[{block}].output", "intervention": lambda b, s: fn(b, s)}
        where = [[positions] * len(base["input_ids"])]
        intervenable = pyvene.IntervenableModel(config, model=self.model.requires_grad_(False))
        return intervenable(base, [source], {"sources->base": (where, where)})[1].logits

    def intervenable(self, hooks: Hooks) -> Any:
        config = [
            {"component": f"{BLOCKS[tower]}[{number}].output", "intervention": self.intervention(fn)}
            for (tower, number), fn in hooks.items()
        ]
        return pyvene.IntervenableModel(config, model=self.model)

    def intervention(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda base, source: changed(fn, base)


PEERS = {"expert hooks": TorchHooks, "nnsight": RawNNsight, "TransformerLens": Lens, "pyvene": Pyvene}
