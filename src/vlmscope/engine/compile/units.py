"""Which heads or neurons a node means at each of its sites."""

from __future__ import annotations

from typing import Any

from vlmscope.anatomy import Site
from vlmscope.graph.nodes import Node
from vlmscope.values import Placeholder, walk


def sites_and_units(node: Node, sites: list[Site]) -> list[tuple[Site, Any, Any]]:
    """Each site that the node applies to, with its heads and its neurons there. Pairs leave some sites out."""
    if any(isinstance(part, Placeholder) for part in walk([node.heads, node.neurons])):
        raise ValueError("Heads and neurons can be swept, and cannot differ by row.")
    given = node.heads if node.neurons is None else node.neurons
    if not (isinstance(given, tuple) and any(isinstance(part, list | tuple) for part in given)):
        return [(site, node.heads, node.neurons) for site in sites]

    if len({site.space for site in sites}) > 1:
        raise ValueError("(layer, head) pairs need sites in one tower.")
    by_layer: dict[int, list[Any]] = {}
    for layer, unit in _pairs(given):
        by_layer.setdefault(layer, []).append(unit)
    layers = [int(site.block.rpartition(".")[2]) if site.block else None for site in sites]
    if absent := [layer for layer in by_layer if layer not in layers]:
        raise ValueError(f"The pairs name layer {absent[0]}, which is not among the sites {node.site!r}.")
    chosen = [
        (site, tuple(by_layer[n])) for site, n in zip(sites, layers, strict=True) if n is not None and n in by_layer
    ]
    return [(site, units, None) if node.neurons is None else (site, node.heads, units) for site, units in chosen]


def checked_heads(heads: Any, site: Site) -> tuple[int, ...]:
    if heads is None:
        return tuple(range(site.heads or 0))
    if not site.heads:
        raise ValueError("heads= applies only to sites that have heads, such as those that end in .heads or .pattern.")
    return _checked("heads", heads, site.heads)


def checked_neurons(neurons: Any, site: Site) -> tuple[int, ...]:
    if neurons is not None and site.kind != "neurons":
        raise ValueError("neurons= applies only to sites that end in .neurons.")
    return () if neurons is None else _checked("neurons", neurons, site.width)


def _checked(name: str, given: Any, count: int) -> tuple[int, ...]:
    chosen = given if isinstance(given, tuple) else (given,)
    if not chosen or len(set(chosen)) < len(chosen) or not all(unit in range(count) for unit in chosen):
        raise ValueError(f"{name}={given} must be different numbers from 0 to {count - 1}.")
    return tuple(map(int, chosen))


def _pairs(given: Any) -> list[tuple[int, int]]:
    if not isinstance(given, list | tuple):
        raise ValueError(f"Give (layer, head) pairs alone, and {given!r} is not one.")
    if len(given) == 2 and all(hasattr(part, "__index__") for part in given):
        return [(int(given[0]), int(given[1]))]
    return [pair for part in given for pair in _pairs(part)]
