"""How many tokens a pass may hold, from the model's size and the memory that is free."""

from __future__ import annotations

import math
from dataclasses import dataclass

from vlmscope.anatomy import Anatomy
from vlmscope.anatomy.observing.memory import memory_of
from vlmscope.anatomy.observing.observe import input_device

TOKENS_PER_PASS = {"cpu": 2_400, "accelerator": 32_000}
"""More would be no faster. On a CPU, larger activations fall out of the cache and make each token slower."""
_USUAL_WIDTH = 576
"""On a CPU, a narrower model takes more tokens in proportion."""
_SERVER_SHARE = 0.15
_SERVER_BYTES = 500 * 2**20
"""By default, NDIF lets a job use this share of its model's size, and so many bytes more."""
_OF_FREE = 0.5
_BYTES_PER_LOGIT = 16
"""An op on logits holds about four copies of them, in float32."""
PIXELS_AT_ONCE = 2**30 // 10
"""A picture takes about ten bytes a pixel while it is decoded and processed, whatever it is shrunk to."""


@dataclass(frozen=True)
class Budget:
    samples: int
    """Of a batch."""
    tokens: int
    """Of a pass."""
    is_fixed: bool
    """Whether a batch has that many samples whatever their tokens, as the user has asked."""
    stretch: float = 1
    """How many times as many tokens the rows of a pass that decodes may have."""


def fastest_tokens(anatomy: Anatomy, width: int, differentiates: bool) -> int:
    if not is_on_cpu(anatomy):
        return TOKENS_PER_PASS["accelerator"]
    return TOKENS_PER_PASS["cpu"] * max(_USUAL_WIDTH // max(width, 1), 1) // (2 if differentiates else 1)


def fitting_tokens(
    anatomy: Anatomy, width: int, length: int, logits_share: float, differentiates: bool, cached: int
) -> int:
    """Return how many tokens a pass can hold in the free memory.

    `length` is the longest prompt, and `logits_share` the share of its tokens whose logits are read. `cached` is the
    bytes that the model's cache would give up.
    """
    if anatomy.hosting:
        free = _SERVER_SHARE * anatomy.model.num_parameters() * anatomy.model.dtype.itemsize + _SERVER_BYTES
    else:
        blocks = (site.path for site in anatomy.sites.values() if site.is_block)
        devices = {next(anatomy.model.get_submodule(path).parameters()).device for path in blocks}
        devices = {device for device in devices if device.type != "meta"} or {input_device(anatomy.model)}
        free = min(memory_of(device).free for device in devices) + cached
    most = max(TOKENS_PER_PASS["accelerator"], fastest_tokens(anatomy, width, differentiates))
    token_bytes = max(_token_bytes(anatomy, tower, length, differentiates) for tower in anatomy.towers)
    if logits_share:
        token_bytes += logits_share * anatomy.sites["logits"].width * _BYTES_PER_LOGIT
    fitting = _OF_FREE * free / token_bytes
    # A power of two seldom changes from call to call, and so neither do the batches and their rounding.
    return most if fitting >= most else 2 ** int(math.log2(max(fitting, 1)))


def is_on_cpu(anatomy: Anatomy) -> bool:
    return input_device(anatomy.model).type == "cpu" and not anatomy.hosting


def _token_bytes(anatomy: Anatomy, tower: str, length: int, differentiates: bool) -> float:
    """Roughly: what one block needs as it runs, and what every block leaves behind."""
    sites = anatomy.sites
    model = anatomy.model
    blocks = sum(site.is_block and site.space == tower for site in sites.values())
    width = sites[f"{tower}.0"].width or _USUAL_WIDTH
    neurons = sites.get(f"{tower}.0.neurons")
    running = 10 * width + 3 * (neurons.width if neurons else 4 * width)
    heads = sites.get(f"{tower}.0.heads")
    if heads and model.config._attn_implementation == "eager":
        running += 5 * (heads.heads or 0) * length
    # A backward pass needs all of every block's activations. Otherwise a trunk keeps its keys, values and checkpoint.
    return model.dtype.itemsize * (running + blocks * (running if differentiates else 1.5 * width))
