"""Work that takes backward passes. Every contender freezes the weights, and goes back no further than it must."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

import vlmscope as vs
from harness import EXPERT, LEAN, OURS, QUESTION, SMOLVLM, Contenders, ours, peers, processed, unit
from vlmscope import ops, tokens
from workloads import encoded, logits, plain_model

BACKWARD, PYVENE = "a forward and backward pass", "pyvene"
PASSES = "a forward pass, and a forward and backward pass for each step"
YES, NO, EPOCHS = 9230, 2838, 5
ANSWER = vs.Read("logits", tokens.last, ops.LogitDiff(YES, NO))


def attribution(towers: tuple[str, ...]) -> Contenders:
    """Gradient times activation, for every head and every neuron."""
    model, hf = ours(SMOLVLM), plain_model().requires_grad_(False)
    data = vs.scenes.pedestrians(1).assign(prompt=QUESTION)
    totals = {"heads": ops.Sum("token", "feature"), "neurons": ops.Sum("token")}
    grads = {
        f"{tower} {part}": vs.Grad(f"{tower}.*.{part}", tokens.all, ops.TimesActivation() >> total, of="answer")
        for tower in towers
        for part, total in totals.items()
    }
    blocks = {"vision": hf.model.vision_model.encoder.layers, "llm": hf.model.text_model.layers}
    paths = {"vision": ("self_attn.out_proj", "mlp.fc2"), "llm": ("self_attn.o_proj", "mlp.down_proj")}
    modules = [[block.get_submodule(path) for block in blocks[tower]] for tower in towers for path in paths[tower]]

    def declared() -> Any:
        found = model.run(vs.Graph(answer=ANSWER, **grads), data, progress=False)
        return torch.cat([torch.tensor(found[name].values).flatten(1) for name in grads], 1)

    def backward(tapped: list[Any]) -> dict[Any, torch.Tensor]:
        seen: dict[Any, torch.Tensor] = {}
        with ExitStack() as stack, torch.enable_grad():
            for module in tapped:
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, args: seen.update({m: args[0].requires_grad_()}))
                )
            output = hf(**processed(SMOLVLM, data), **LEAN).logits[:, -1]
            gradients = torch.autograd.grad((output[:, YES] - output[:, NO]).sum(), list(seen.values()))
        return {module: gradient * hidden for (module, hidden), gradient in zip(seen.items(), gradients, strict=True)}

    def hooked() -> Any:
        products = backward([module for own in modules for module in own])
        by_unit = [torch.stack([products[module].sum(1) for module in own], 1) for own in modules]
        return torch.cat(
            [(own if n % 2 else own.unflatten(-1, (-1, 64)).sum(-1)).flatten(1) for n, own in enumerate(by_unit)], 1
        )

    return {OURS: declared, EXPERT: hooked, BACKWARD: lambda: backward(modules[0][:1]) and None}


def edges(steps: int, has_features: bool) -> Contenders:
    """All edges of the LLM, beside the bare passes that they need. Those encode each picture once, if at all."""
    model, hf = ours(SMOLVLM), plain_model().requires_grad_(False)
    data = vs.scenes.pedestrians(4).assign(prompt=QUESTION)
    clean, other = data[1::2], data[::2]
    text, features = encoded(hf, model.processor, list(other.cells("image")), QUESTION)

    def declared() -> Any:
        return vs.studies.edge_attribution(model, clean, other, ANSWER, steps=steps, verify=0).attributed

    def passes() -> None:
        if not has_features:
            encoded(hf, model.processor, list(data.cells("image")), QUESTION)
        logits(hf, text, features)
        for _ in range(steps):
            with torch.enable_grad():
                start = features.clone().requires_grad_()
                output = logits(hf, text, start)
                torch.autograd.grad((output[:, YES] - output[:, NO]).sum(), start)

    return {OURS: declared, PASSES: passes}


def alignment(on_last: bool) -> Contenders:
    """Epochs of distributed alignment search. All have the image features at hand, and the expert the donors too."""
    model, hf = ours(SMOLVLM), plain_model().requires_grad_(False)
    data = vs.scenes.pedestrians(6).assign(prompt=QUESTION, split=["train"] * 8 + ["val"] * 4)
    swapped, start = [row ^ 1 for row in range(len(data))], unit(4 * 576).view(4, -1)
    block = hf.model.text_model.layers[14]
    edit = vs.Edit("llm.14", tokens.last if on_last else tokens.visual, ops.Patch(data[swapped], vs.Learn(start)))

    text, features = encoded(hf, model.processor, list(data.cells("image")), QUESTION)
    where = slice(-1, None) if on_last else text["input_ids"][0] == hf.config.image_token_id
    features, kept = features.view(12, 64, -1), []
    with block.register_forward_hook(lambda *call: kept.append(call[2][swapped][:, where])):
        logits(hf, text, features.flatten(0, 1))

    def inputs(rows: Any) -> dict[str, Any]:
        image = BaseModelOutputWithPooling(pooler_output=[features[rows].flatten(0, 1)])
        return {name: value[rows] for name, value in text.items()} | {"mm_encoder_outputs": {"image": image}} | LEAN

    def interchanged(hidden: torch.Tensor, donor: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
        axes = torch.linalg.qr(basis.T).Q
        return hidden + (donor - hidden) @ axes @ axes.T

    def by_hook(rows: slice, basis: torch.Tensor) -> torch.Tensor:
        def patch(module: Any, args: Any, hidden: torch.Tensor) -> torch.Tensor:
            hidden = hidden.clone()
            hidden[:, where] = interchanged(hidden[:, where], kept[0][rows], basis)
            return hidden

        with block.register_forward_hook(patch):
            return hf(**inputs(rows)).logits

    def by_pyvene(rows: slice, basis: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(text["input_ids"].shape[1])[where].tolist()
        patch = partial(interchanged, basis=basis)
        return peers(SMOLVLM)["pyvene"].interchange(inputs(rows), inputs(swapped[rows]), 14, positions, patch)

    def trained(forward: Callable[[slice, torch.Tensor], torch.Tensor]) -> Any:
        basis, history = start.clone().requires_grad_(), []
        optimiser = torch.optim.Adam([basis], 0.05 * float(start.square().mean().sqrt()), eps=1e-12)

        def loss(rows: slice) -> torch.Tensor:
            output = forward(rows, basis)[:, -1]
            return (output[:, YES] - output[:, NO]).mean()

        for _ in range(EPOCHS):
            with torch.enable_grad():
                (training := loss(slice(8))).backward()
            optimiser.step()
            optimiser.zero_grad()
            history.append([training.item(), loss(slice(8, None)).item()])
        return history

    def declared() -> Any:
        return model.fit(vs.Graph(edit), data, ANSWER, epochs=EPOCHS, progress=False).training

    return {OURS: declared, EXPERT: partial(trained, by_hook), PYVENE: partial(trained, by_pyvene)}
