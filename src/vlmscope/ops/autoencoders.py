"""Ops on the latents of a sparse autoencoder (SAE), which is any object with dense `encode` and `decode`.

An edit keeps the reconstruction error: with z = encode(h) and z' the changed latents, it gives
h + decode(z') - decode(z). So whatever the SAE fails to capture stays as it was.

A transcoder encodes an MLP's input x and decodes to its output h. There z = encode(x), and the edit is made in h.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.ops.base import Chain, Op, Place, Ref, number_argument
from vlmscope.ops.rows import ByRow, for_each_row, refuse_by_row
from vlmscope.ops.sae import Autoencoder, sae_argument
from vlmscope.ops.steps import SOURCE, Step, copied_to
from vlmscope.values import unquoted, walk

Hidden = Float[Tensor, "*batch d"]
_BY_HEAD = ("head", "token", "feature")
_TO_OVERRULE = "To use it elsewhere on purpose, set sae.cfg.metadata.hook_name to that site's name."


class _WithSae(Op):
    sae: Any

    def __post_init__(self) -> None:
        self._set(sae=sae_argument(self.sae))

    def _sae_step(self, place: Place, fn: Callable[..., Any], args: dict[str, Any], **details: Any) -> list[Step]:
        refuse_by_row(self.sae, "The autoencoder")
        _require_own_hook(self.sae, place)
        joins_heads = _joins_heads(self.sae, place)
        latents = args.get("latents")
        if place.width:
            count = _count_of_latents(self.sae.sae, place.width * (place.head_count if joins_heads else 1))
            picked = latents.values if isinstance(latents, ByRow) else [latents or [0]]
            largest = max(map(max, picked))
            if largest >= count:
                raise ValueError(f"there is no latent {largest}: the autoencoder has {count}.")
        args = {"sae": self.sae.sae} | args
        if place.source:
            args["source"] = Ref(SOURCE)
        if joins_heads:
            keeps_heads = fn is not read_latents
            args |= {"of_joined": fn, "keeps_heads": keeps_heads}
            details |= {"takes": _BY_HEAD, "gives": _BY_HEAD if keeps_heads else _BY_HEAD[1:]}
            fn = on_joined_heads
        # An SAE may keep state between encode and decode, so it cannot be mapped over pieces.
        batching = "none" if isinstance(args.get("amount"), Ref) else "leading"
        return self._step(place, fn, args, batching=batching, **details)


class Latents(_WithSae):
    """The latents of a sparse autoencoder, `encode(h)`, along `feature`.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
        latents: The number of a latent, or a list of them. By default, all.
    """

    latents: Any = None

    def __post_init__(self) -> None:
        self._set(sae=sae_argument(self.sae), latents=None if self.latents is None else _latents(self.latents))

    def _steps(self, place: Place) -> list[Step]:
        labels = list(self.latents) if isinstance(self.latents, tuple) else None
        return self._sae_step(place, read_latents, {"latents": self.latents}, labels=labels)


class Reconstruct(_WithSae):
    """The reconstruction by a sparse autoencoder, `decode(encode(h))`.

    As an edit, it shows what the model loses with the autoencoder's error.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._sae_step(place, reconstruct, {})


class _OnLatents(_WithSae):
    latents: Any

    def __post_init__(self) -> None:
        amounts = {name: number_argument(getattr(self, name), name) for name in self._names[2:]}
        self._set(sae=sae_argument(self.sae), latents=_latents(self.latents), **amounts)

    def _change(self, place: Place, how: str, amount: Any) -> list[Step]:
        args = {"latents": self.latents, "how": how, "amount": amount}
        steps = self._sae_step(place, change_latents, args | {"directions": None}, amounts=["amount"])
        if self.sae.is_transcoder and not place.source:
            raise ValueError("A transcoder's edit reads one site and changes another, so it works only in a graph.")
        if place.width and isinstance(self.latents, tuple):
            width = place.width * (place.head_count if "of_joined" in steps[0]["args"] else 1)
            steps[0]["args"]["directions"] = _fixed_directions(self.sae.sae, self.latents, width)
        return steps


class AblateLatents(_OnLatents):
    """Ablate latents of a sparse autoencoder, `z' = (1 - dose) z`, and keep its reconstruction error.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
        latents: The number of a latent, or a list of them.
        dose: How much of the edit to make, from 0 for none to 1 for all.
    """

    dose: Any = 1.0

    def _steps(self, place: Place) -> list[Step]:
        return self._change(place, "ablate", self.dose)


class ClampLatents(_OnLatents):
    """Clamp latents of a sparse autoencoder, `z' = value`, and keep its reconstruction error.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
        latents: The number of a latent, or a list of them.
        value: What each of them is set to.
    """

    value: Any

    def _steps(self, place: Place) -> list[Step]:
        return self._change(place, "clamp", self.value)


class SteerLatents(_OnLatents):
    """Steer with latents of a sparse autoencoder, `z' = z + amount`, and keep its reconstruction error.

    Args:
        sae: Any object with dense `encode` and `decode`, such as one from `vs.load_sae`.
        latents: The number of a latent, or a list of them.
        amount: What is added to each of them.
    """

    amount: Any

    def _steps(self, place: Place) -> list[Step]:
        return self._change(place, "steer", self.amount)


def transcoder_of(op: Any) -> Autoencoder | None:
    """Return the transcoder that the op uses, if it uses one."""
    using = [part for part in walk(op) if isinstance(part, _WithSae) and getattr(part.sae, "is_transcoder", False)]
    if using and using != [op.ops[0] if isinstance(op, Chain) else op]:
        raise ValueError(
            "a transcoder encodes the model's own activation, so its op must be the first, and the only one."
        )
    return using[0].sae if using else None


def read_latents(
    hidden: Hidden, sae: Any, latents: tuple[int, ...] | None, source: Hidden | None = None
) -> Float[Tensor, "*batch latent"]:
    encoded = _encoded(hidden if source is None else source, sae)
    return _shaped_like(encoded if latents is None else encoded.index_select(-1, _index(latents, encoded)), hidden)


def reconstruct(hidden: Hidden, sae: Any, source: Hidden | None = None) -> Hidden:
    source = hidden if source is None else source
    decoded = _shaped_like(sae.decode(_encoded(source, sae)), hidden)
    # SAELens adds a transcoder's skip connection outside its decoder.
    return decoded + source @ sae.W_skip.T.to(source) if hasattr(sae, "W_skip") else decoded


def change_latents(
    hidden: Hidden,
    sae: Any,
    latents: tuple[int, ...],
    how: str,
    amount: float | Float[Tensor, "..."],
    directions: Float[Tensor, "latent d"] | None,
    source: Hidden | None = None,
) -> Hidden:
    """Change some latents, and add what that does to the decoding.

    With `directions`, which an affine decoder has, nothing needs decoding, and steering needs no encoding.
    """
    source = hidden if source is None else source
    if how == "steer":
        change = amount * hidden.new_ones(*hidden.shape[:-1], len(latents))
    else:
        active = read_latents(source, sae, latents)
        change = -amount * active if how == "ablate" else amount - active
    if directions is not None:
        return hidden + change @ directions
    # Each decoding follows an encoding of its own, from which an SAE that normalises takes the scale.
    before = _shaped_like(sae.decode(_encoded(source, sae)), hidden)
    encoded = _encoded(source, sae)
    changed = encoded.index_add(-1, _index(latents, encoded), change.reshape(-1, len(latents)).to(encoded))
    return hidden + (_shaped_like(sae.decode(changed), hidden) - before)


def on_joined_heads(
    heads: Float[Tensor, "*batch head token d"], of_joined: Callable[..., Tensor], keeps_heads: bool, **args: Any
) -> Float[Tensor, "..."]:
    """Apply a function to each token's heads side by side, as an SAE of `hook_z` takes them."""
    result = of_joined(rearrange(heads, "... head token d -> ... token (head d)"), **args)
    return rearrange(result, "... token (head d) -> ... head token d", head=heads.shape[-3]) if keeps_heads else result


def _require_own_hook(autoencoder: Autoencoder, place: Place) -> None:
    """Refuse a site that the autoencoder was not trained at, where it would give latents that look real."""
    hook = autoencoder.setting("hook_name")
    if hook is None or place.sites_of_hook is None:
        return
    sites = place.sites_of_hook(hook)
    if not sites:
        raise ValueError(f"the autoencoder was trained at {hook!r}, which no site of this model holds. {_TO_OVERRULE}")
    if (place.source or place.site) not in sites:
        raise ValueError(f"the autoencoder was trained at {hook!r}, which is the site {sites[0]}. {_TO_OVERRULE}")
    if autoencoder.head is not None and place.heads != (autoencoder.head,):
        raise ValueError(f"the autoencoder was trained on one head. Pass heads={autoencoder.head}.")


def _joins_heads(autoencoder: Autoencoder, place: Place) -> bool:
    """Say whether the autoencoder takes all heads side by side, and not each one alone."""
    if place.head_count < 2 or not place.width:
        return False
    try:
        with torch.no_grad():
            _encoded(_trial(place.head_count * place.width), autoencoder.sae)
    except RuntimeError:
        return False
    if place.heads != tuple(range(place.head_count)):
        raise ValueError("the autoencoder takes all heads side by side. Leave out heads=.")
    return True


def _encoded(hidden: Hidden, sae: Any) -> Float[Tensor, "token latent"]:
    """Encode tokens on the SAE's own device and in its own dtype."""
    weights = [*sae.parameters(), *sae.buffers()] if isinstance(sae, torch.nn.Module) else vars(sae).values()
    like = next((one for one in weights if isinstance(one, Tensor) and one.is_floating_point()), hidden)
    tokens = hidden.reshape(-1, hidden.shape[-1]).to(like)
    # In this mode SAELens joins the last two axes itself.
    encoded = sae.encode(tokens[:, None] if getattr(sae, "hook_z_reshaping_mode", False) else tokens)
    if not isinstance(encoded, Tensor) or encoded.is_sparse:
        raise TypeError(f"The autoencoder's encode must return one dense tensor, not {type(encoded).__name__}.")
    return encoded


def _shaped_like(flat: Float[Tensor, "token n"], hidden: Hidden) -> Float[Tensor, "*batch n"]:
    return flat.to(hidden).reshape(*hidden.shape[:-1], -1)


def _index(latents: tuple[int, ...], encoded: Tensor) -> Int[Tensor, " latent"]:
    return copied_to(torch.tensor(latents), encoded.device)


def _trial(width: int) -> Float[Tensor, "4 d"]:
    noise = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    return noise * torch.tensor([[1.0], [10], [100], [1000]])


@torch.no_grad()
def _count_of_latents(sae: Any, width: int) -> int:
    """Count the SAE's latents, once it is seen to take this site's tokens, and each by itself."""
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
    """Return what a unit of each latent adds to the activation, if that is the same for any activation and amount."""
    # The first row stays zero, for the decoder's bias. A large value keeps the difference clear of rounding.
    encoded = torch.zeros_like(_encoded(torch.zeros(1 + len(latents), width), sae))
    encoded[1:].scatter_(-1, _index(latents, encoded)[:, None], 1024.0)
    decoded = sae.decode(encoded).float().cpu().flatten(1)
    directions = (decoded[1:] - decoded[0]) / 1024
    trial = _trial(width)
    amounts = torch.tensor([[-300.0], [30], [100], [1000]])
    exact = change_latents(trial, sae, latents, "steer", amounts, None) - trial
    error = (exact - amounts * directions.sum(0)).norm(dim=-1)
    return directions if (error <= 1e-4 * exact.norm(dim=-1)).all() else None


@for_each_row
def _latents(given: Any) -> tuple[int, ...]:
    numbers = np.atleast_1d(unquoted(given))
    if numbers.dtype.kind not in "iu" or numbers.ndim > 1 or (numbers < 0).any() or len(set(numbers)) < len(numbers):
        raise ValueError(f"Latents are given as different whole numbers from 0, not {given!r}.")
    return tuple(numbers.tolist())
