"""Hold a model's backward pass to finite differences, one stretch of the model at a time.

A kernel with no backward, an activation that is quantised under `no_grad` and a `detach` in a patch all give gradients
that look real. A block is tested alone, on a few tokens, so a fault is not diluted by the other blocks and can be
named. A block with a hook or a patch is tested on all its tokens. What lies around the blocks is tested with the blocks
passed over.
"""

from __future__ import annotations

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.anatomy import tolerances
from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.inputs.prompts import pixels_of
from vlmscope.anatomy.observing.abridging import BlockCall, passing_over, standing_in, tuple_length
from vlmscope.anatomy.observing.memory import OUT_OF_MEMORY
from vlmscope.anatomy.observing.observe import frozen, observe, point_of
from vlmscope.anatomy.observing.precision import in_float32
from vlmscope.anatomy.observing.user_code import is_hooked, is_hooked_or_patched, is_users_hook
from vlmscope.anatomy.structure.site import Site

Function = Callable[[Float[Tensor, "..."]], Float[Tensor, "..."]]
_STEPS = (1e-2, 1e-3, 0.2)
"""As shares of a token's size. The small one stays clear of a router's switches, and the large one of rounding."""
_RANDOM_READOUTS = 3
_ATTEMPTS = 3


@dataclass(frozen=True)
class Stretch:
    """The part of a model between two sites, and how its backward pass has fared."""

    name: str
    start: str
    end: str
    error: float
    """The relative difference between the gradient and a finite difference."""
    is_sound: bool
    """Whether that is within what the finite difference's own noise allows."""


def check_derivatives(anatomy: Anatomy, inputs: Mapping[str, Any], patched: Collection[str] = ()) -> list[Stretch]:
    """Test every stretch of the model that the output depends on. A user's code runs in the `patched` towers."""
    with torch.inference_mode(False), frozen(anatomy.model):
        inputs = {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}
        inputs |= _fewest_logits(anatomy)
        # Flash attention takes only 16 bits, and some blocks need all their tokens.
        with suppress(Exception), in_float32(anatomy.model):
            return _check(anatomy, inputs, whole=patched)
        with suppress(Exception):
            return _check(anatomy, inputs, whole=patched)
        return _check(anatomy, inputs, whole=anatomy.towers)


def compare_with_difference(function: Function, point: Float[Tensor, "... d"]) -> tuple[float, bool]:
    """Return how far the function's gradient is from a finite difference, and whether noise can explain that.

    Just beside a ReLU's kink the two differ rightly, so a failure is tried again at other points nearby.
    """
    generator = torch.Generator().manual_seed(0)
    point = point.detach()
    size = point.float().square().mean(-1, keepdim=True).sqrt()
    for _ in range(_ATTEMPTS):
        direction = torch.randn(point.shape, generator=generator).to(size) * size
        error, is_sound = _compare_along(function, point, direction, generator)
        if is_sound:
            break
        point = (point + 0.1 * direction).to(point.dtype)
    return error, is_sound


def _compare_along(
    function: Function, point: Tensor, direction: Tensor, generator: torch.Generator
) -> tuple[float, bool]:
    """Compare the gradient with a finite difference in one direction.

    For the Jacobian J, a direction u and a readout v, the gradient gives (J^T v) . u and the difference v . (J u).
    Those are equal. The noise is the disagreement of two differences, of a whole step and of half a step.
    """
    whole, half, noise = _differences(function, point, direction)
    if not whole.any():
        return 0.0, True

    random_readouts = torch.randn(_RANDOM_READOUTS, *whole.shape, generator=generator).to(whole)
    readouts = torch.cat([half[None], random_readouts])
    expected = (readouts * whole).flatten(1).sum(-1)
    actual = _along_gradients(function, point, direction, readouts)
    # A random readout's product has the size of the difference itself, and shows a missing part in proportion.
    error = float((actual - expected)[1:].square().mean().sqrt() / whole.norm())
    # The other difference is a readout that noise hardly disturbs, so it shows a gross fault even in 8 bits.
    is_informative = expected[0] > 0.3 * whole.norm() * half.norm()
    is_gross = bool(is_informative and (actual[0] / expected[0] - 1).abs() > 0.6)
    return error, error <= tolerances.GRADIENT + 4 * noise and not is_gross


def _differences(function: Function, point: Tensor, direction: Tensor) -> tuple[Tensor, Tensor, float]:
    """Return the central differences of a whole step and of half, at the step where they agree best, and their gap."""

    def central(step: float) -> Tensor:
        ahead, behind = (function((point + sign * step * direction).to(point.dtype)).float() for sign in (1, -1))
        return (ahead - behind) / (2 * step)

    tried = []
    with torch.no_grad():
        for step in _STEPS:
            whole = central(step)
            half = central(step / 2)
            noise = float((whole - half).norm() / whole.norm()) if whole.any() else math.inf
            tried.append((whole, half, noise))
            if noise < tolerances.GRADIENT / 4:
                break
    return min(tried, key=lambda attempt: attempt[2])


def _along_gradients(function: Function, point: Tensor, direction: Tensor, readouts: Tensor) -> Float[Tensor, " n"]:
    """Return (J^T v) . u for each readout v. That is 0 where autograd has no way back."""
    products = readouts.new_zeros(len(readouts))
    with torch.enable_grad():
        leaf = point.clone().requires_grad_()
        output = function(leaf.clone())
        if not output.requires_grad:
            return products
        for number, readout in enumerate(readouts):
            try:
                (gradient,) = torch.autograd.grad(output, leaf, readout, retain_graph=True, materialize_grads=True)
            except RuntimeError as error:
                if OUT_OF_MEMORY.search(str(error)):
                    raise
                break  # An operator says that it has no backward.
            products[number] = (gradient.float() * direction).sum().to(products.device)
    return products


def _check(anatomy: Anatomy, inputs: dict[str, Any], whole: Collection[str]) -> list[Stretch]:
    """Test each block and what lies around them. The blocks of the `whole` towers keep all their tokens."""
    model = anatomy.model
    blocks = anatomy.blocks
    site_before = {later.name: earlier.name for earlier, later in pairwise(blocks) if earlier.space == later.space}
    stretches: list[Stretch] = []
    tuple_lengths: dict[str, int] = {}

    def check_block(call: BlockCall) -> Any:
        block = call.block
        brief = call.without_cache()
        module = model.get_submodule(block.path)
        if is_hooked(module):
            brief = replace(brief, forward=partial(_with_hooks, module, call.forward))
        if not (block.space in whole or any(map(is_hooked_or_patched, module.modules()))):
            brief = brief.shortened()

        def update(hidden: Tensor) -> Tensor:
            # The residual connection would hide a fault in the smaller part that the block adds.
            output = brief(hidden.clone())
            tuple_lengths[block.path] = tuple_length(output)
            changed = output[0] if isinstance(output, tuple) else output
            return changed.float() - hidden.float().to(changed.device)

        verdict = compare_with_difference(update, brief.hidden)
        if not block.unused:
            start = site_before.get(block.name, f"{block.space}.embed")
            stretches.append(Stretch(block.name, start, block.name, *verdict))
        return call.passed_over(tuple_lengths[block.path])

    with standing_in(model, blocks, check_block):
        observe(model, inputs, [])
    with passing_over(model, blocks, tuple_lengths):
        return [*stretches, *_around_blocks(anatomy, inputs)]


def _with_hooks(module: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a module with that forward and with the user's hooks."""
    # transformers collects each block's output with a hook, and counts on getting it once.
    hooks = OrderedDict((key, hook) for key, hook in module._forward_hooks.items() if is_users_hook(hook))
    with mock.patch.dict(vars(module), forward=forward, _forward_hooks=hooks):
        return module(*args, **kwargs)


def _around_blocks(anatomy: Anatomy, inputs: dict[str, Any]) -> list[Stretch]:
    """Test the patch embedding, the projector and the head. The blocks are being passed over."""
    model = anatomy.model
    sites = anatomy.sites
    entries = [sites[f"{tower}.embed"] for tower in anatomy.towers]
    output = [site for site in sites.values() if not (site.kind == "logits" and anatomy.options.zero_shot)][-1]

    def activation(site: Site, given: Mapping[str, Any], change: Any = None) -> Tensor:
        point = point_of(site)
        return observe(model, given, [point], change, until=point, differentiable=torch.is_grad_enabled())[point][0]

    stretches = []
    pixels = pixels_of(inputs)
    if pixels:
        name = next(iter(pixels))
        values = pixels[name].float()
        verdict = compare_with_difference(lambda given: activation(entries[0], inputs | {name: given}), values)
        stretches.append(Stretch("the patch embedding", "pixels", "vision.embed", *verdict))
    for start, end in pairwise([*entries, output]):

        def from_start(hidden: Tensor, start: Site = start, end: Site = end) -> Tensor:
            # The first block is passed over, so its output is its input.
            return activation(end, inputs, {(start.path, "output"): lambda like: hidden.to(like, copy=True)})

        verdict = compare_with_difference(from_start, activation(start, inputs))
        name = f"what lies around the blocks from {start.name} to {end.name}"
        stretches.append(Stretch(name, start.name, end.name, *verdict))
    return stretches


def _fewest_logits(anatomy: Anatomy) -> dict[str, Any]:
    accepted = inspect.signature(type(anatomy.model).forward).parameters
    return {"logits_to_keep": [-1]} if "logits_to_keep" in accepted else {}
