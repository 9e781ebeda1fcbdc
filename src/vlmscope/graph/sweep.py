"""Sweeps: one argument with several values, which becomes a dimension of the results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr

from vlmscope.graph.selector import Selector
from vlmscope.ops import Op
from vlmscope.ops.rows import aligned
from vlmscope.values import Placeholder, Value, brief, substitute


class Unedited(Value):
    def __repr__(self) -> str:
        return "unedited"


UNEDITED = Unedited()
"""As a value of any sweep: a point at which none of the graph's edits is made. Its label is "unedited"."""


class Sweep(Placeholder):
    """Several values for one argument, op, site or selector, which become a dimension of every result.

    A sweep that is used twice is still one dimension. To move several arguments together, sweep tuples or dicts, and
    index or unpack the sweep. At the value `vs.UNEDITED`, the graph makes no edit.

    Args:
        name: The dimension's name.
        values: A sequence, or a dict whose keys label the values. Numbers, text, selectors and ops label themselves,
            and anything else is numbered.

    Example:
        >>> site, factor = vs.Sweep("case", {"early": ("llm.2", 0.5), "late": ("llm.20", 0.0)})
        >>> damage = vs.Read("logits", tokens.last, ops.KL())
        >>> graph = vs.Graph(vs.Edit(site, tokens.visual, ops.Scale(factor)), x=damage)
        >>> model.run(graph, data)["x"]["case"].values.tolist()
        ['early', 'late']
    """

    name: str
    values: tuple[Any, ...]
    labels: tuple[Any, ...]

    def __init__(self, name: str, values: Any) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A sweep begins with its name, as in Sweep('dose', [0, 1]), not with {name!r}.")
        if isinstance(values, str) or not hasattr(values, "__iter__"):
            raise TypeError(f"The sweep {name!r} needs a list of values, not {values!r}.")
        items = tuple(map(_frozen, values.values() if isinstance(values, Mapping) else values))
        if not items:
            raise ValueError(f"The sweep {name!r} has no values.")
        self._set(name=name, values=items, labels=tuple(values) if isinstance(values, Mapping) else _labels(items))

    def __getitem__(self, key: Any) -> Linked:
        try:
            return Linked(self, tuple(value if isinstance(value, Unedited) else value[key] for value in self.values))
        except (TypeError, LookupError):
            raise ValueError(f"Not every value of the sweep {self.name!r} has a part {key!r}.") from None

    def __iter__(self) -> Iterator[Linked]:
        values = [value for value in self.values if not isinstance(value, Unedited)]
        if not all(isinstance(value, tuple | list) for value in values) or len(set(map(len, values))) != 1:
            raise TypeError(f"Only a sweep of equally long tuples unpacks. For the values of {self}, use .values.")
        return (self[part] for part in range(len(values[0])))

    def __repr__(self) -> str:
        return f"Sweep({self.name!r}, {list(self.labels)})"


class Linked(Placeholder):
    """An argument that moves together with a sweep, and has a value of its own for each of the sweep's."""

    sweep: Sweep
    values: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"Sweep({self.sweep.name!r}, {brief(self.values)})"


def choices(sweeps: list[Sweep]) -> Iterator[tuple[dict[str, int], bool]]:
    """List for each point the number of each sweep's value, and whether it is unedited. The last varies fastest."""
    for numbers in product(*(range(len(sweep.values)) for sweep in sweeps)):
        pairs = list(zip(sweeps, numbers, strict=True))
        yield {sweep.name: at for sweep, at in pairs}, any(isinstance(s.values[at], Unedited) for s, at in pairs)


def chosen(value: Any, choice: Mapping[str, int]) -> Any:
    """Replace each sweep by its value of that number."""

    def choose(part: Any) -> Any:
        if isinstance(part, Sweep | Linked):
            return part.values[choice[part.name if isinstance(part, Sweep) else part.sweep.name]]
        return part

    return substitute(value, choose)


def alternatives(value: Any) -> Iterator[Any]:
    """Return all that a value, a list or a sweep of them can stand for."""
    if isinstance(value, Sweep | Linked | tuple | list):
        for part in value if isinstance(value, tuple | list) else value.values:
            yield from alternatives(part)
    elif not isinstance(value, Unedited):
        yield value


def _frozen(value: Any) -> Any:
    """Return a private copy. A list stays a list, since as an index it means something else than a tuple does."""
    if isinstance(value, list):
        return list(map(_frozen, value))
    if type(value) is tuple:
        return tuple(map(_frozen, value))
    if type(value) is dict:
        return {key: _frozen(part) for key, part in value.items()}
    value = aligned(value)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | xr.DataArray):
        if not value.ndim:
            return value.item()
        if isinstance(value, xr.DataArray):
            return xr.DataArray(value.values.copy(), dims=value.dims)
        return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()
    return value


def _labels(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if any(isinstance(value, Unedited) for value in values):
        others = iter(_labels(tuple(value for value in values if not isinstance(value, Unedited))))
        return tuple("unedited" if isinstance(value, Unedited) else next(others) for value in values)
    if all(isinstance(value, int | float) for value in values) or all(isinstance(value, str) for value in values):
        return values
    shown = tuple(repr(value).replace("tokens.", "") for value in values if isinstance(value, Selector | Op))
    return shown if len(set(shown)) == len(values) else tuple(range(len(values)))
