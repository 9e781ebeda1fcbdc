"""Work that takes backward passes. Every contender freezes the weights, and goes back no further than it must."""

from contextlib import ExitStack
from typing import Any

import torch

import vlmscope as vs
from harness import EXPERT, LEAN, OURS, QUESTION, SMOLVLM, Contenders, ours, processed, unit
from vlmscope import ops, tokens
from workloads import encoded, logits, plain_model

BACKWARD = "a forward and backward pass"
YES, NO, EPOCHS = 9230, 2838, 5
ANSWER = vs.Read("logits", tokens.last, ops.LogitDiff(YES, NO))


def attribution(towers: tuple[str, ...]) -> Contenders:
    """Gradient times activation, for every head and every neuron."""
    model, hf, data = (
        ours(SMOLVLM),
        plain_model().requires_grad_(False),
        vs.scenes.pedestrians(1).assign(prompt=QUESTION),
    )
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


def alignment(on_last: bool) -> Contenders:
    """Epochs of distributed alignment search. All that does not change between fits is at hand for both."""
    model, hf = ours(SMOLVLM), plain_model().requires_grad_(False)
    data = vs.scenes.pedestrians(6).assign(prompt=QUESTION, split=["train"] * 8 + ["val"] * 4)
    swapped, start, block = (
        [row ^ 1 for row in range(len(data))],
        unit(4 * 576).view(4, -1),
        hf.model.text_model.layers[14],
    )
    edit = vs.Edit("llm.14", tokens.last if on_last else tokens.visual, ops.Patch(data[swapped], vs.Learn(start)))

    text, features = encoded(hf, model.processor, list(data.cells("image")), QUESTION)
    where, features, kept = (
        slice(-1, None) if on_last else text["input_ids"][0] == hf.config.image_token_id,
        features.view(12, 64, -1),
        [],
    )
    with block.register_forward_hook(lambda *call: kept.append(call[2][swapped][:, where])):
        logits(hf, text, features.flatten(0, 1))

    def loss(rows: slice, basis: torch.Tensor) -> torch.Tensor:
        def patch(module: Any, args: Any, hidden: torch.Tensor) -> torch.Tensor:
            axes, hidden = torch.linalg.qr(basis.T).Q, hidden.clone()
            hidden[:, where] += (kept[0][rows] - hidden[:, where]) @ axes @ axes.T
            return hidden

        with block.register_forward_hook(patch):
            output = logits(hf, {name: value[rows] for name, value in text.items()}, features[rows].flatten(0, 1))
        return (output[:, YES] - output[:, NO]).mean()

    def hooked() -> Any:
        basis, history = start.clone().requires_grad_(), []
        optimiser = torch.optim.Adam([basis], 0.05 * float(start.square().mean().sqrt()), eps=1e-12)
        for _ in range(EPOCHS):
            with torch.enable_grad():
                (trained := loss(slice(8), basis)).backward()
            optimiser.step()
            optimiser.zero_grad()
            history.append([trained.item(), loss(slice(8, None), basis).item()])
        return history

    def declared() -> Any:
        return model.fit(vs.Graph(edit), data, ANSWER, epochs=EPOCHS, progress=False).training

    return {OURS: declared, EXPERT: hooked}
