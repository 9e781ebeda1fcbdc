"""Ops on the latents of a sparse autoencoder (SAE), which is any object with dense `encode` and `decode`.

An edit keeps the reconstruction error: with z = encode(h) and z' the changed latents, it gives
h + decode(z') - decode(z). So whatever the SAE fails to capture stays as it was.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.ops.base import Op, Place, Ref, number_argument
from vlmscope.ops.rows import ByRow, for_each_row, refuse_by_row
from vlmscope.ops.sae import sae_argument
from vlmscope.ops.steps import Step
from vlmscope.values import unquoted

Hidden = Float[Tensor, "*batch d"]


class _WithSae(Op):
    sae: Any

    def __post_init__(self) -> None:
        self._set(sae=sae_argument(self.sae))

    def sae_step(self, place: Place, fn: Callable[..., Any], args: dict[str, Any], **details: Any) -> list[Step]:
        refuse_by_row(self.sae, "The autoencoder")
        latents = args.get("latents")
        if place.width:
            count = _count_of_latents(self.sae.sae, place.width)
            picked = latents.values if isinstance(latents, ByRow) else [latents or [0]]
            if (largest := max(map(max, picked))) >= count:
                raise ValueError(f"there is no latent {largest}: the autoencoder has {count}.")
        # An SAE may keep state between encode and decode, so it cannot be mapped over pieces.
        batching = "none" if isinstance(args.get("amount"), Ref) else "leading"
        return self.step(place, fn, {"sae": self.sae.sae} | args, batching=batching, **details)


class Latents(_WithSae):
    """The latents of a sparse autoencoder, `encode(h)`, along `feature`.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
        latents: The number of a latent, or a list of them. By default, all.
    """

    latents: Any = None

    def __post_init__(self) -> None:
        self._set(sae=sae_argument(self.sae), latents=None if self.latents is None else _latents(self.latents))

    def steps(self, place: Place) -> list[Step]:
        labels = list(self.latents) if isinstance(self.latents, tuple) else None
        return self.sae_step(place, read_latents, {"latents": self.latents}, labels=labels)


class Reconstruct(_WithSae):
    """The reconstruction by a sparse autoencoder, `decode(encode(h))`.

    As an edit, it shows what the model loses with the autoencoder's error.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
    """

    def steps(self, place: Place) -> list[Step]:
        return self.sae_step(place, reconstruct, {})


class _OnLatents(_WithSae):
    latents: Any

    def __post_init__(self) -> None:
        amounts = {name: number_argument(getattr(self, name), name) for name in self._names[2:]}
        self._set(sae=sae_argument(self.sae), latents=_latents(self.latents), **amounts)

    def change(self, place: Place, how: str, amount: Any) -> list[Step]:
        args = {"latents": self.latents, "how": how, "amount": amount}
        steps = self.sae_step(place, change_latents, args | {"directions": None}, amounts=["amount"])
        if place.width and isinstance(self.latents, tuple):
            steps[0]["args"]["directions"] = _fixed_directions(self.sae.sae, self.latents, place.width)
        return steps


class AblateLatents(_OnLatents):
    """Ablate latents of a sparse autoencoder, `z' = (1 - dose) z`, and keep its reconstruction error.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
        latents: The number of a latent, or a list of them.
        dose: How much of the edit to make, from 0 for none to 1 for all.
    """

    dose: Any = 1.0

    def steps(self, place: Place) -> list[Step]:
        return self.change(place, "ablate", self.dose)


class ClampLatents(_OnLatents):
    """Clamp latents of a sparse autoencoder, `z' = value`, and keep its reconstruction error.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
        latents: The number of a latent, or a list of them.
        value: What each of them is set to.
    """

    value: Any

    def steps(self, place: Place) -> list[Step]:
        return self.change(place, "clamp", self.value)


class SteerLatents(_OnLatents):
    """Steer with latents of a sparse autoencoder, `z' = z + amount`, and keep its reconstruction error.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
        latents: The number of a latent, or a list of them.
        amount: What is added to each of them.
    """

    amount: Any

    def steps(self, place: Place) -> list[Step]:
        return self.change(place, "steer", self.amount)


def read_latents(hidden: Hidden, sae: Any, latents: tuple[int, ...] | None) -> Float[Tensor, "*batch latent"]:
    encoded = _encoded(hidden, sae)
    return _shaped_like(encoded if latents is None else encoded.index_select(-1, _index(latents, encoded)), hidden)


def reconstruct(hidden: Hidden, sae: Any) -> Hidden:
    return _shaped_like(sae.decode(_encoded(hidden, sae)), hidden)


def change_latents(
    hidden: Hidden,
    sae: Any,
    latents: tuple[int, ...],
    how: str,
    amount: float | Float[Tensor, "..."],
    directions: Float[Tensor, "latent d"] | None,
) -> Hidden:
    """With `directions`, which an affine decoder has, nothing needs decoding, and steering needs no encoding."""
    if how == "steer":
        change = amount * hidden.new_ones(*hidden.shape[:-1], len(latents))
    else:
        active = read_latents(hidden, sae, latents)
        change = -amount * active if how == "ablate" else amount - active
    if directions is not None:
        return hidden + change @ directions
    # Each decoding follows an encoding of its own, from which an SAE that normalises takes the scale.
    before, encoded = reconstruct(hidden, sae), _encoded(hidden, sae)
    changed = encoded.index_add(-1, _index(latents, encoded), change.reshape(-1, len(latents)).to(encoded))
    return hidden + (_shaped_like(sae.decode(changed), hidden) - before)


def _encoded(hidden: Hidden, sae: Any) -> Float[Tensor, "token latent"]:
    """On the SAE's own device and in its own dtype."""
    weights = [*sae.parameters(), *sae.buffers()] if isinstance(sae, torch.nn.Module) else vars(sae).values()
    like = next((one for one in weights if isinstance(one, Tensor) and one.is_floating_point()), hidden)
    encoded = sae.encode(hidden.reshape(-1, hidden.shape[-1]).to(like))
    if not isinstance(encoded, Tensor) or encoded.is_sparse:
        raise TypeError(f"The autoencoder's encode must return one dense tensor, not {type(encoded).__name__}.")
    return encoded


def _shaped_like(flat: Float[Tensor, "token n"], hidden: Hidden) -> Float[Tensor, "*batch n"]:
    return flat.to(hidden).reshape(*hidden.shape[:-1], -1)


def _index(latents: tuple[int, ...], encoded: Tensor) -> Int[Tensor, " latent"]:
    return torch.tensor(latents).to(encoded.device, non_blocking=True)


def _trial(width: int) -> Float[Tensor, "4 d"]:
    noise = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    return noise * torch.tensor([[1.0], [10], [100], [1000]])


@torch.no_grad()
def _count_of_latents(sae: Any, width: int) -> int:
    """Once the SAE is seen to take this site's tokens, and each by itself."""
    try:
        together, alone = (read_latents(tokens, sae, None) for tokens in (_trial(width), _trial(width)[:1]))
    except RuntimeError as error:
        raise ValueError(f"the autoencoder cannot take activations of width {width}: {error}") from None
    if (together[:1] - alone).norm() > 0.05 * alone.norm():
        raise ValueError(
            "the autoencoder's latents for a token depend on chance or on the other tokens, as in BatchTopK's "
            "training. Use its form for inference, and call .eval()."
        )
    return together.shape[-1]


@torch.no_grad()
def _fixed_directions(sae: Any, latents: tuple[int, ...], width: int) -> Float[Tensor, "latent d"] | None:
    """What a unit of each latent adds to the activation, if that is the same for any activation and amount."""
    # The first row stays zero, for the decoder's bias. A large value keeps the difference clear of rounding.
    encoded = torch.zeros_like(_encoded(torch.zeros(1 + len(latents), width), sae))
    encoded[1:].scatter_(-1, _index(latents, encoded)[:, None], 1024.0)
    decoded = sae.decode(encoded).float().cpu()
    directions = (decoded[1:] - decoded[0]) / 1024
    trial, amounts = _trial(width), torch.tensor([[-300.0], [30], [100], [1000]])
    exact = change_latents(trial, sae, latents, "steer", amounts, None) - trial
    error = (exact - amounts * directions.sum(0)).norm(dim=-1)
    return directions if (error <= 1e-4 * exact.norm(dim=-1)).all() else None


@for_each_row
def _latents(given: Any) -> tuple[int, ...]:
    numbers = np.atleast_1d(unquoted(given))
    if numbers.dtype.kind not in "iu" or numbers.ndim > 1 or (numbers < 0).any() or len(set(numbers)) < len(numbers):
        raise ValueError(f"Latents are given as different whole numbers from 0, not {given!r}.")
    return tuple(numbers.tolist())
