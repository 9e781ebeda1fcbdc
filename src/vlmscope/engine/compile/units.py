"""Which heads, neurons or experts a node means at each of its sites.

Neurons and experts are both features of their site, so from here on experts count as its neurons.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from vlmscope.anatomy import Site
from vlmscope.engine.compile.actions import blamed_on
from vlmscope.engine.compile.arguments import Arguments
from vlmscope.graph.nodes import UNITS, Node
from vlmscope.ops.rows import ByRow
from vlmscope.values import Column, Placeholder, unquoted, walk


@dataclass(frozen=True)
class Units:
    """As in `Action`."""

    heads: tuple[int, ...]
    neurons: tuple[int, ...]
    by_row: ByRow | None = None


def sites_and_units(
    node: Node, sites: list[Site], arguments: Arguments, label: Callable[[Site], str]
) -> list[tuple[Site, Units]]:
    """Return each site that the node applies to, with its heads or neurons there. Pairs leave some sites out."""
    named = [name for name in UNITS if getattr(node, name) is not None]
    if len(named) > 1:
        raise ValueError(f"No site has both {named[0]} and {named[1]}. Give each an edit or a read of its own.")
    name = named[0] if named else "heads"
    given = getattr(node, name)
    if isinstance(given, Column):
        column = arguments.column(given.name).map(_as_units)
        by_site = column.map(partial(_by_site, node=node, sites=sites))
    elif any(isinstance(part, Placeholder) for part in walk(given)):
        raise ValueError(
            "Heads, neurons and experts are numbers, a sweep of those, or one vs.Column for all of a row's."
        )
    else:
        by_site = None
        fixed = _by_site(given, node, sites)

    located = []
    for site in sites:
        with blamed_on(label(site)):
            if by_site is not None:
                units = _of_rows(by_site, name, site)
            else:
                units = _units(name, fixed[site], site) if site in fixed else None
        if units is not None:
            located.append((site, units))
    return located


def _by_site(given: object, node: Node, sites: list[Site]) -> dict[Site, Any]:
    if not (isinstance(given, tuple) and any(isinstance(part, list | tuple) for part in given)):
        return dict.fromkeys(sites, given)
    if len({site.space for site in sites}) > 1:
        raise ValueError("(layer, head) pairs need sites in one tower.")
    by_layer: dict[int, list[Any]] = {}
    for layer, unit in _pairs(given):
        by_layer.setdefault(layer, []).append(unit)
    layers = {site: int(site.block.rpartition(".")[2]) for site in sites if site.block}
    absent = [layer for layer in by_layer if layer not in layers.values()]
    if absent:
        raise ValueError(f"The pairs name layer {absent[0]}, which is not among the sites {node.site!r}.")
    return {site: tuple(by_layer[layer]) for site, layer in layers.items() if layer in by_layer}


def _units(name: str, given: object, site: Site) -> Units:
    if given is None:
        return Units(tuple(range(site.heads or 0)), ())
    if name == "heads":
        if not site.heads:
            raise ValueError(
                "heads= applies only to sites that have heads, such as those that end in .heads or .pattern."
            )
        return Units(_checked(name, given, site.heads), ())
    if site.unit != name:
        endings = ".neurons" if name == "neurons" else ".router or .experts"
        raise ValueError(f"{name}= applies only to sites that end in {endings}.")
    return Units((), _checked(name, given, site.width))


def _of_rows(by_site: ByRow, name: str, site: Site) -> Units | None:
    """Return None if no row has a head or a neuron at the site."""

    def of_row(given: dict[Site, Any]) -> tuple[int, ...]:
        if site not in given:
            return ()
        units = _units(name, given[site], site)
        return units.heads or units.neurons

    by_row = by_site.map(of_row)
    longest = max(by_row.values, key=len)
    if not longest:
        return None
    return Units(longest, (), by_row) if name == "heads" else Units((), longest, by_row)


def _as_units(cell: object) -> Any:
    """Read heads or neurons from a cell, which may hold a list as text, and a whole number as a float."""
    cell = unquoted(cell)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple):
        return tuple(map(_as_units, cell))
    if isinstance(cell, bool) or not isinstance(cell, int | float) or cell != int(cell):
        raise ValueError(f"a head or a neuron is a whole number, and not {cell!r}.")
    return int(cell)


def _checked(name: str, given: object, count: int) -> tuple[int, ...]:
    chosen = given if isinstance(given, tuple) else (given,)
    if not chosen or len(set(chosen)) < len(chosen) or not all(unit in range(count) for unit in chosen):
        raise ValueError(f"{name}={given} must be different numbers from 0 to {count - 1}.")
    return tuple(map(int, chosen))


def _pairs(given: object) -> list[tuple[int, int]]:
    if not isinstance(given, list | tuple):
        raise ValueError(f"Give (layer, head) pairs alone, and {given!r} is not one.")
    if len(given) == 2 and all(hasattr(part, "__index__") for part in given):
        return [(int(given[0]), int(given[1]))]
    return [pair for part in given for pair in _pairs(part)]
