"""The gradient of an outcome at some sites, by one plain forward and backward pass."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.anatomy import Anatomy, Feed
from vlmscope.anatomy.observe import evaluating, input_device, main_tensor
from vlmscope.engine.carrying import Carrier
from vlmscope.engine.selected import Selected
from vlmscope.graph import Read

Pair = tuple[Float[Tensor, "*batch d"], Float[Tensor, "*batch d"]]


def gradients(anatomy: Anatomy, traced: Any, names: list[str], outcome: Read, data: Any) -> dict[str, Pair]:
    if anatomy.hosting:
        raise ValueError("A server returns no gradients. Load the model locally.")
    (last,), order = anatomy.expand(outcome.site)[-1:], list(anatomy.sites)
    if wrong := [name for name in names if anatomy.sites[name].heads or order.index(name) >= order.index(last)]:
        raise ValueError(
            f"Gradients are for sites before {last} that have no axis of heads, and {wrong[0]} is not one."
        )
    if mids := [name for name in names if anatomy.sites[name].kind == "mid"]:
        raise ValueError(f"{mids[0]} has no gradient of its own here. It is that of the block's attention output.")
    selected, seen, nudges = Selected(anatomy, last, outcome.tokens, data), {}, {}

    def tap(name: str, hidden: Tensor) -> Tensor:
        if name in tapped:
            return hidden  # Some models use a module again, for something else.
        # The graph is recorded only from the first site on.
        torch.set_grad_enabled(True)
        seen[name], nudges[name] = hidden.detach().clone(), torch.zeros_like(hidden, requires_grad=True)
        tapped[name] = hidden + nudges[name]
        return tapped[name]

    def on_input(name: str, _: Any, args: Any, kwargs: Any) -> Any:
        if args:
            return (tap(name, args[0]), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: tap(name, kwargs[first])}

    def on_output(name: str, _: Any, args: Any, kwargs: Any, output: Any) -> Any:
        if isinstance(output, tuple | Tensor):
            return (tap(name, output[0]), *output[1:]) if isinstance(output, tuple) else tap(name, output)
        tapped[name] = main_tensor(output)
        return None

    tapped: dict[str, Any] = {}
    model, feed = anatomy.model, Feed(anatomy, data)
    inputs = feed.encode(list(range(len(feed)))).inputs
    with ExitStack() as stack, evaluating(model), torch.inference_mode(False), torch.no_grad():
        for site in (anatomy.sites[name] for name in [*names, last]):
            module = model.get_submodule(site.path)
            # transformers collects hidden states with hooks of its own, which must see the tap.
            is_input = site.kind in ("input", "neurons")
            register = module.register_forward_pre_hook if is_input else module.register_forward_hook
            hook = partial(on_input if is_input else on_output, site.name)
            stack.enter_context(register(hook, prepend=True, with_kwargs=True))
        if anatomy.edits.edits:
            stack.enter_context(Carrier(anatomy, traced))
        model(**{name: v.to(input_device(model)) if isinstance(v, Tensor) else v for name, v in inputs.items()})
        total = torch.stack([value.sum() for value in selected.read(tapped[last], outcome.op)]).sum()
        found = torch.autograd.grad(total, [nudges[name] for name in names], materialize_grads=True)
    return {name: (seen[name].cpu(), gradient.cpu()) for name, gradient in zip(names, found, strict=True)}
