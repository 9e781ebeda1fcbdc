"""Watch one plain forward pass through PyTorch's own hooks. It is how a guess about a model is put to the test."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from vlmscope.anatomy.structure.site import Site
from vlmscope.ops.steps import copied_to

REPACKS = "support_avx512bf16_for_cpu"
Point = tuple[str, str]
"""A module's path, and "input" or "output"."""
Seen = dict[Point, list[Any]]


class Done(BaseException):
    """Ends a pass early. No `except Exception` in the model can catch it."""


def point_of(site: Site) -> Point:
    """Return where a hook sees a site. What lies inside attention is seen as that module's input, just before."""
    return site.path, "output" if site.kind in ("output", "result", "router", "experts", "logits") else "input"


def observe(
    model: PreTrainedModel,
    inputs: Mapping[str, Any],
    points: Iterable[Point],
    change: Mapping[Point, Callable[[Tensor], Tensor]] | None = None,
    until: Point | None = None,
    differentiable: bool = False,
) -> Seen:
    """Run the model, and return the tensor at each point on each call, or None where it gave none.

    The points are in the order of their first calls. `change` replaces an output, and may change an input in place. The
    pass ends at `until`.
    """
    seen: Seen = {}

    def note(point: Point, value: object) -> Any:
        tensor = main_tensor(value)
        seen.setdefault(point, []).append(None if tensor is None else tensor.to("cpu", copy=True))
        if point == until:
            raise Done
        if tensor is None or point not in (change or {}):
            return None
        changed = (change or {})[point](tensor)
        return (changed, *value[1:]) if isinstance(value, tuple) else changed

    def on_input(point: Point, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        note(point, args[0] if args else next(iter(kwargs.values()), None))

    def on_output(point: Point, _: Any, args: tuple[Any, ...], output: object) -> Any:
        return note(point, output)

    with ExitStack() as stack, evaluating(model), torch.set_grad_enabled(differentiable), suppress(Done):
        for point in dict.fromkeys([*points, *(change or {})]):
            module = model.get_submodule(point[0])
            if point[1] == "input":
                handle = module.register_forward_pre_hook(partial(on_input, point), with_kwargs=True)
            else:
                # transformers collects hidden states with hooks of its own, which must see the change.
                handle = module.register_forward_hook(partial(on_output, point), prepend=True)
            stack.callback(handle.remove)
        model(**on_input_device(model, inputs))
    return seen


def on_input_device(model: PreTrainedModel, inputs: Mapping[str, Any]) -> dict[str, Any]:
    device = input_device(model)
    return {name: copied_to(value, device) if isinstance(value, Tensor) else value for name, value in inputs.items()}


def main_tensor(value: object) -> Float[Tensor, "..."] | None:
    """Return the activation in a module's output, or None if it has none."""
    value = getattr(value, "logits", value)
    value = value[0] if isinstance(value, tuple) and value else value
    return value if isinstance(value, Tensor) and value.is_floating_point() else None


def input_device(model: PreTrainedModel) -> torch.device:
    """Return where the inputs go. An offloaded model's weights are on the meta device, so its hooks must say."""
    if model.device.type != "meta":
        return model.device
    named = (getattr(vars(module).get("_hf_hook"), "execution_device", None) for module in model.modules())
    return torch.device(next((device for device in named if device is not None), "cpu"))


def repacking_modules(model: torch.nn.Module) -> list[Any]:
    """Return the 4-bit layers that would rewrite their weights on first use, for a CPU kernel with no gradient."""
    return [one for one in model.modules() if getattr(one, REPACKS, False) and one.get_parameter("weight").is_cpu]


@contextmanager
def frozen(model: torch.nn.Module) -> Iterator[None]:
    """Have no weight ask for a gradient, so that autograd records nothing before the first site that does."""
    if repacking_modules(model):
        raise ValueError("bitsandbytes' kernel for this CPU has no gradients. Load the model with vs.load instead.")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad = False
        yield
    finally:
        for weight in weights:
            weight.requires_grad = True


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turn dropout off, whatever mode the model was given in."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
