"""Give an op's Columns and labelled arrays their values, and fit its arguments to the chosen heads or neurons."""

from __future__ import annotations

from typing import Any

import torch

from vlmscope.anatomy import Feed
from vlmscope.engine.compile.actions import Action
from vlmscope.ops.rows import Aligned, ByRow, for_each_row
from vlmscope.ops.steps import Step
from vlmscope.values import Column, is_missing


class Arguments:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._known: dict[Any, Any] = {}

    def value_of(self, part: object, action: Action) -> Any:
        """Return what an argument stands for in an action: a column's cells, an array's values there, or itself."""
        if isinstance(part, Column):
            return self.column(part.name)
        if not isinstance(part, Aligned):
            return part
        site = action.site
        chosen = _chosen_units(part, action)
        key = (id(part), site.name if part.sites else None, chosen)
        if key not in self._known:
            total = len(self._feed.data if self._feed.samples else self._feed)
            # Holding on to the array keeps its id taken.
            self._known[key] = part, part.at(site.name, chosen, site.heads or site.width, self._feed.rows, total)
        return self._known[key][1]

    def column(self, name: str) -> ByRow:
        if name not in self._known:
            self._known[name] = self._column(name)
        return self._known[name]

    def _column(self, name: str) -> ByRow:
        if self._feed.samples is None:
            raise ValueError(f"Column({name!r}) needs a table, and a processor's output has none. Use vs.Samples.")
        every = self._feed.data.cells(name)
        empty = [row for row in self._feed.rows if is_missing(every[row])]
        if empty:
            raise ValueError(f"row {empty[0]} of the column {name!r} is empty.")
        return ByRow.of(f"the column {name!r}", [every[row] for row in self._feed.rows], self._feed.rows, name)


def narrowed(step: Step, action: Action) -> Step:
    """Cut each argument that has a vector for every head, or a number for every neuron, down to the chosen ones."""
    site = action.site
    axis, chosen, size = (-1, action.neurons, site.width) if action.neurons else (-3, action.heads, site.heads)
    per_token = {name: arg for name, arg in step["args"].items() if name in step["per_token"]}
    if action.selection.units is not None:
        args = {name: _narrow_by_row(arg, axis, action.selection.units, size) for name, arg in per_token.items()}
    elif chosen and chosen != tuple(range(size or 0)):
        args = {name: _narrow(arg, axis, chosen, size) for name, arg in per_token.items()}
    else:
        return step
    wider = [name for name in step["learned"] if name in args and args[name] is not step["args"][name]]
    if wider:
        raise ValueError(
            f"the learned {wider[0]} has values for all {size} heads or neurons, and only {len(chosen)} are picked. "
            "Give it values for those alone."
        )
    return {**step, "args": step["args"] | args}


def _chosen_units(array: Aligned, action: Action) -> tuple[int, ...]:
    """Return the heads or neurons that the array's own are matched with. Where they differ by row, that is all."""
    site = action.site
    is_by_row = action.selection.units is not None
    if array.units is None:
        return ()
    if "head" in array.units.dims:
        return tuple(range(site.heads or 0)) if is_by_row else action.heads
    if site.unit is None:
        return ()
    return action.neurons if action.neurons and not is_by_row else tuple(range(site.width))


def _has_all(value: object, axis: int, size: int | None) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim >= -axis and value.shape[axis] == size


@for_each_row
def _narrow(value: Any, axis: int, chosen: tuple[int, ...], size: int) -> Any:
    return value.index_select(axis, torch.tensor(chosen, dtype=torch.long)) if _has_all(value, axis, size) else value


def _narrow_by_row(value: object, axis: int, units: ByRow, size: int | None) -> Any:
    cells = value.values if isinstance(value, ByRow) else [value]
    if not any(_has_all(cell, axis, size) for cell in cells):
        return value
    return ByRow.together([value, units]).map(lambda pair: _narrow(pair[0], axis, pair[1], size))
