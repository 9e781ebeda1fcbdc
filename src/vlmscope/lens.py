"""TransformerLens interop: a graph's edits as its hooks, and a graph's reads as its cache.

Both are for the samples as one left-padded batch, `model.encode(data)`. `model` may be a wrapped bridge or not.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from vlmscope import tokens
from vlmscope.anatomy import Encoded, Feed, Site
from vlmscope.graph import Graph, Read
from vlmscope.model import Model

__all__ = ["activation_cache", "fwd_hooks"]


def fwd_hooks(model: Model, graph: Graph, data: Any) -> list[tuple[str, Callable[..., Any]]]:
    """Export a graph's edits as TransformerLens hooks, for `bridge.run_with_hooks`.

    Args:
        model: A wrapped bridge, or the plain model.
        graph: It has no sweeps. Its reads are left out, unless a `Ref` needs them.
        data: The samples that the bridge will run, as `model.encode(data)`.

    Returns:
        Pairs of a hook's name and its function.
    """
    _library()
    hooks: list[tuple[str, Callable[..., Any]]] = []
    for site, apply in model._hooks(graph, data):
        if site.kind == "pattern" and not site.is_output:
            known = "as here" if model.bridge is not None else "and only vs.wrap(bridge) can tell where that is"
            raise ValueError(
                f"{site.name} cannot be a hook: TransformerLens discards edits of a pattern where the model's own "
                f"attention runs, {known}."
            )
        hooks.append((_names(model, site.name)[0], partial(_hook, apply)))
    return hooks


def activation_cache(model: Model, graph: Graph, data: Any) -> Any:
    """Run a graph, and return its reads as a TransformerLens `ActivationCache`.

    Args:
        model: A wrapped bridge, or the plain model.
        graph: It has no sweeps, and each read is of whole activations, as `Read("llm.*")` is.
        data: The samples, which are laid out as `model.encode(data)`.

    Returns:
        The cache, in TransformerLens's layout, such as `[batch, position, d]`. Padding is NaN.
    """
    cache = _library().ActivationCache
    if graph.sweeps:
        raise ValueError(f"A cache holds one run, and this sweeps {graph.sweeps[0].name!r}. Loop over graph.points().")
    reduced = [name for name, read in graph.reads.items() if read != Read(read.site, tokens.all)]
    if reduced:
        raise ValueError(f"A cache holds whole activations, and the read {reduced[0]!r} has an op or a selection.")
    names = {site: _names(model, site) for read in graph.reads.values() for site in model.sites(read.site)}
    if not names:
        raise ValueError("The graph has no reads to put in a cache.")
    feed = Feed(model.anatomy, data)
    batch = feed.encode(list(range(len(feed))))
    by_hook: dict[str, Tensor] = {}
    for site, read in model.run(Graph(*graph.edits, **{site: Read(site) for site in names}), data).items():
        by_hook |= dict.fromkeys(names[site], _laid_out(read, model.anatomy.sites[site], batch))
    return cache(by_hook, model.bridge)


def _hook(apply: Callable[[Tensor], Any], tensor: Float[Tensor, "..."], hook: Any) -> Float[Tensor, "..."] | None:
    return apply(tensor)


def _laid_out(read: xr.DataArray, site: Site, batch: Encoded) -> Float[Tensor, "..."]:
    values = torch.from_numpy(read.values)
    layouts = [of_sample[site.space] for of_sample in batch.layouts]
    if site.kind == "pattern" and site.space == "vision":
        matrices = values.flatten(0, -4)
        return matrices[~matrices.flatten(1).isnan().all(1)]
    if site.kind == "pattern":
        width = batch.inputs["input_ids"].shape[1]
        squares = [matrix[:, : len(layout), : len(layout)] for matrix, layout in zip(values, layouts, strict=True)]
        return torch.stack([pad(square, (width - square.shape[1], 0) * 2, value=torch.nan) for square in squares])

    values = values.movedim(1, 2) if site.heads else values
    shape = batch.inputs["input_ids"].shape if site.space == "llm" else (1, batch.slots[site.space])
    whole = torch.full((*shape, *values.shape[2:]), torch.nan)
    for vectors, layout in zip(values, layouts, strict=True):
        whole[layout.row, layout.column] = vectors[: len(layout)]
    if site.space == "llm":
        return whole
    # A tower that takes patches packs them in one row. Any other has a row for each tile.
    pixels = batch.inputs["pixel_values"]
    tiles = sum(
        len({*zip(of_sample["vision"].image, of_sample["vision"].tile, strict=True)}) for of_sample in batch.layouts
    )
    return (
        whole[0] if pixels.ndim == 2 or site.space == "cls" or shape[1] % tiles else whole[0].unflatten(0, (tiles, -1))
    )


def _names(model: Model, site: str) -> list[str]:
    names = model.anatomy.hook_names.get(site)
    if not names or (model.bridge is not None and names[0] not in model.bridge.hook_dict):
        raise ValueError(f"TransformerLens has no hook at this model's {site}.")
    return names


def _library() -> Any:
    try:
        import transformer_lens
    except ModuleNotFoundError:
        raise ModuleNotFoundError('This needs TransformerLens: pip install "transformer-lens>=4.5,<5"') from None
    return transformer_lens
