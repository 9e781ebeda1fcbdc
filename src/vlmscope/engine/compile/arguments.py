"""Give an op's Columns and labelled arrays their values, and fit its arguments to the chosen heads or neurons."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from vlmscope.anatomy import Feed
from vlmscope.ops.rows import Aligned, ByRow, for_each_row
from vlmscope.ops.steps import Step
from vlmscope.values import Column, is_missing

if TYPE_CHECKING:
    from vlmscope.engine.compile.actions import Action


class Arguments:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._known: dict[Any, Any] = {}

    def value_of(self, part: Any, action: Action) -> Any:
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
    """An argument that has a vector for every head, or a number for every neuron, keeps those of the chosen ones."""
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


def varying(steps: list[Step]) -> list[ByRow]:
    return [value for step in steps for value in step["args"].values() if isinstance(value, ByRow)]


def kinds_of_row(steps: list[Step]) -> dict[int, list[Step]]:
    """The steps as some rows have them: one row for each way in which the arguments' shapes or settings differ."""
    arguments = varying(steps)
    if not arguments:
        return {0: steps}
    amounts = {id(step["args"].get(name)) for step in steps for name in step["amounts"]}
    forms = [argument.map(_form) for argument in arguments if id(argument) not in amounts]
    rows = {tuple(form.at(row) for form in forms): row for row in reversed(range(len(arguments[0].index)))}
    return {row: [_at_row(step, row) for step in steps] for row in sorted(rows.values())}


def _chosen_units(array: Aligned, action: Action) -> tuple[int, ...]:
    """Return those that the array's own numbers are to be matched with. Where they differ by row, that is all."""
    site = action.site
    is_by_row = action.selection.units is not None
    if array.units is None:
        return ()
    if "head" in array.units.dims:
        return tuple(range(site.heads or 0)) if is_by_row else action.heads
    if site.unit is None:
        return ()
    return action.neurons if action.neurons and not is_by_row else tuple(range(site.width))


def _at_row(step: Step, row: int) -> Step:
    args = {name: value.at(row) if isinstance(value, ByRow) else value for name, value in step["args"].items()}
    return {**step, "args": args}


def _form(value: Any) -> Any:
    return value.shape if isinstance(value, torch.Tensor) else repr(value)


def _has_all(value: Any, axis: int, size: int | None) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim >= -axis and value.shape[axis] == size


@for_each_row
def _narrow(value: Any, axis: int, chosen: tuple[int, ...], size: int) -> Any:
    return value.index_select(axis, torch.tensor(chosen, dtype=torch.long)) if _has_all(value, axis, size) else value


def _narrow_by_row(value: Any, axis: int, units: ByRow, size: int | None) -> Any:
    cells = value.values if isinstance(value, ByRow) else [value]
    if not any(_has_all(cell, axis, size) for cell in cells):
        return value
    return ByRow.together([value, units]).map(lambda pair: _narrow(pair[0], axis, pair[1], size))
