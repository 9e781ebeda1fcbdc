"""Give an op's Columns and labelled arrays their values, and fit its arguments to the chosen heads or neurons."""

from __future__ import annotations

from typing import Any

import torch

from vlmscope.anatomy import Feed, Site
from vlmscope.ops.rows import Aligned, ByRow, for_each_row
from vlmscope.ops.steps import Step
from vlmscope.values import Column, is_missing


class Arguments:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._known: dict[Any, Any] = {}

    def value_of(self, part: Any, site: Site, heads: tuple[int, ...], neurons: tuple[int, ...]) -> Any:
        if isinstance(part, Column) and part.name not in self._known:
            self._known[part.name] = self._column(part.name)
        if isinstance(part, Aligned):
            chosen = _chosen_units(part, site, heads, neurons)
            if (key := (id(part), site.name if part.sites else None, chosen)) not in self._known:
                total = len(self._feed.data if self._feed.samples else self._feed)
                self._known[key] = part, part.at(site.name, chosen, site.heads or site.width, self._feed.rows, total)
            return self._known[key][1]
        return self._known[part.name] if isinstance(part, Column) else part

    def _column(self, name: str) -> ByRow:
        if self._feed.samples is None:
            raise ValueError(f"Column({name!r}) needs a table, and a processor's output has none. Use vs.Samples.")
        every = self._feed.data.cells(name)
        if empty := [row for row in self._feed.rows if is_missing(every[row])]:
            raise ValueError(f"row {empty[0]} of the column {name!r} is empty.")
        return ByRow.of(f"the column {name!r}", [every[row] for row in self._feed.rows], self._feed.rows, name)


def narrowed(step: Step, site: Site, heads: tuple[int, ...], neurons: tuple[int, ...]) -> Step:
    """An argument that has a vector for every head, or a number for every neuron, keeps those of the chosen ones."""
    axis, chosen, size = (-1, neurons, site.width) if neurons else (-3, heads, site.heads)
    if not chosen or chosen == tuple(range(size or 0)):
        return step
    args = {name: _narrow(arg, axis, chosen, size) for name, arg in step["args"].items() if name in step["per_token"]}
    if wider := [name for name in step["learned"] if name in args and args[name] is not step["args"][name]]:
        raise ValueError(
            f"the learned {wider[0]} has values for all {size} heads or neurons, and only {len(chosen)} are picked. "
            "Give it values for those alone."
        )
    return {**step, "args": step["args"] | args}


def varying(steps: list[Step]) -> list[ByRow]:
    return [value for step in steps for value in step["args"].values() if isinstance(value, ByRow)]


def kinds_of_row(steps: list[Step]) -> dict[int, list[Step]]:
    """The steps as some rows have them: one row for each way in which the arguments' shapes or settings differ."""
    if not (arguments := varying(steps)):
        return {0: steps}
    amounts = {id(step["args"].get(name)) for step in steps for name in step["amounts"]}
    forms = [argument.map(_form) for argument in arguments if id(argument) not in amounts]
    rows = {tuple(form.at(row) for form in forms): row for row in reversed(range(len(arguments[0].index)))}
    return {row: [_at_row(step, row) for step in steps] for row in sorted(rows.values())}


def _chosen_units(array: Aligned, site: Site, heads: tuple[int, ...], neurons: tuple[int, ...]) -> tuple[int, ...]:
    """Those that the array's own numbers are to be matched with."""
    if array.units is None or "head" in array.units.dims:
        return () if array.units is None else heads
    return neurons or tuple(range(site.width)) if site.kind == "neurons" else ()


def _at_row(step: Step, row: int) -> Step:
    args = {name: value.at(row) if isinstance(value, ByRow) else value for name, value in step["args"].items()}
    return {**step, "args": args}


def _form(value: Any) -> Any:
    return value.shape if isinstance(value, torch.Tensor) else repr(value)


@for_each_row
def _narrow(value: Any, axis: int, chosen: tuple[int, ...], size: int) -> Any:
    has_all = isinstance(value, torch.Tensor) and value.ndim >= -axis and value.shape[axis] == size
    return value.index_select(axis, torch.tensor(chosen)) if has_all else value
