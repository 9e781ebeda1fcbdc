"""Actions: one op at one site, with all sweeps resolved.

An action's key stands for its op, its site and every edit before it. So two actions with one key, at whichever sweep
points, give the same result, which is what the planner shares work by.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from vlmscope.anatomy import Site
from vlmscope.engine.compile.draws import Draw
from vlmscope.engine.compile.selection import Selection
from vlmscope.graph.nodes import Node
from vlmscope.ops import Drop
from vlmscope.ops.rows import ByRow
from vlmscope.ops.steps import BUILT_IN, Step, apply_steps, check_shapes


@dataclass(frozen=True, eq=False)
class Action:
    site: Site
    selection: Selection
    heads: tuple[int, ...]
    """Empty at a site that has none. Where they differ by row, the selection has them, and these are the longest."""
    neurons: tuple[int, ...]
    """Empty unless some are picked."""
    steps: list[Step]
    number: int
    """Which of the graph's nodes it comes from. Actions at one site run in this order."""
    node: Node
    read: str | None
    """The read's name; None for an edit."""
    key: str
    standing: bool = False
    """Whether it is an edited model's own, and not the graph's."""
    is_donor: bool = False
    """Whether it is a read for an op of another run."""
    mirrors: bool = False
    """Whether such a read takes that other action's own tokens, which must then line up."""
    squeezed: bool = False
    """Whether such a read's one token has no axis."""
    outcome: str | None = None
    """Of a gradient, the read that it is the gradient of: its name, and once the point is linked its key."""
    source: Site | None = None
    """An earlier site of the same block, whose activation its op takes too."""

    @property
    def learns(self) -> bool:
        return any(step["learned"] for step in self.steps)

    @property
    def is_tracked(self) -> bool:
        """Whether a backward pass has to reach it."""
        return self.outcome is not None or self.learns

    @property
    def turn(self) -> int:
        """Its rank at its site: edits come first, and then gradients, so that a read there can be their outcome."""
        if self.is_edit:
            return 0
        return 2 if self.outcome is None else 1

    @property
    def width(self) -> int:
        return len(self.neurons) or self.site.width

    @property
    def answer_step(self) -> int:
        """Where an answer has several tokens, the number of the step that scores it."""
        return next(number for number, step in enumerate(self.steps) if step["forms"] is not None)

    @property
    def is_edit(self) -> bool:
        return self.read is None

    @property
    def is_drop(self) -> bool:
        return self.is_edit and isinstance(self.node.op, Drop)

    @property
    def is_marker(self) -> bool:
        """Whether it is an edit that the planner carries out, with no op to apply."""
        return self.is_edit and isinstance(self.node.op, Drop | Draw)

    @property
    def has_lens(self) -> bool:
        return any(step["vocabulary"] for step in self.steps)

    @property
    def has_logits(self) -> bool:
        return self.site.kind == "logits" or self.has_lens

    @property
    def in_llm(self) -> bool:
        return self.site.space == "llm"

    @property
    def label(self) -> str:
        if self.is_donor:
            return f"The {'patch' if self.mirrors else 'Baseline'} at {self.site.name}"
        return label_of(self.read, self.site)

    @property
    def references(self) -> list[str]:
        return [ref["keys"][0] for step in self.steps for ref in step["refs"].values()]


Point = list[Action]
"""What a graph does for one choice of its sweeps' values, in the order in which it runs."""


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    """Begin the message of any ValueError with the label."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


def last_edit(actions: Point) -> str:
    """Return the key of a point's last edit, which stands for all its edits."""
    return next((action.key for action in reversed(actions) if action.is_edit), "")


def signature(action: Action) -> tuple[Any, ...]:
    """Return a key that is equal for actions whose ops can run as one, with their differing arguments stacked."""

    def of_argument(step: Step, name: str, value: object) -> Any:
        if isinstance(value, ByRow):
            return value
        if step["batching"] == "vmap" and isinstance(value, torch.Tensor):
            return value.shape, value.dtype
        if step["batching"] == "vmap" and name in step["amounts"]:
            return "an amount"
        return (type(value), value) if isinstance(value, int | float | str | None) else id(value)

    def of_step(step: Step) -> tuple[Any, ...]:
        refs = tuple((name, ref["keys"][0] in BUILT_IN) for name, ref in step["refs"].items())
        args = tuple((name, of_argument(step, name, value)) for name, value in step["args"].items())
        return id(step["fn"]), step["name"], step["batching"], str([step["padding"], step["gives"]]), refs, args

    units = (len(action.heads), len(action.neurons))
    return action.number, action.selection.role, *units, *map(of_step, action.steps)


def label_of(read: str | None, site: Site) -> str:
    return f"The edit at {site.name}" if read is None else f"The read {read!r} at {site.name}"


def rehearse(action: Action) -> None:
    """Try the op on a stand-in, as far as it depends neither on the number of tokens nor on a user's code."""
    if action.selection.units is not None:
        return
    for row, steps in kinds_of_row(action.steps).items():
        try:
            _rehearse(action, steps)
        except ValueError as error:
            places = " and ".join(argument.where(argument.index[row]) for argument in varying(action.steps))
            raise ValueError(f"{places}: {error}" if places else error) from None


def _rehearse(action: Action, steps: list[Step]) -> None:
    site = action.site
    axes = action.site.axes
    # A step that takes the heads together may need them all.
    heads = [len(action.heads) if any("of_joined" in step["args"] for step in steps) else 1] if site.heads else []
    stand_in = torch.eye(2, action.width or 2).expand(1, *heads, -1, -1)
    value = stand_in
    for step in steps:
        shapes = {name: arg.shape for name, arg in step["args"].items() if isinstance(arg, torch.Tensor)}
        if step["vocabulary"]:
            value = torch.eye(2, step["vocabulary"])[None] if "token" in axes else torch.ones(1, step["vocabulary"])
            continue
        if step["forms"] is not None and action.selection.role == "answer":
            value = torch.zeros(1, 2, 1 + int(step["args"]["answers"].max()))  # It takes each form's log-probability.
        if step["takes"] is None or (not site.width and (shapes or step["refs"] or "k" in step["args"])):
            return
        if step["refs"] or any(name in step["per_token"] and len(shape) > 1 for name, shape in shapes.items()):
            return check_shapes({**step, "per_token": []}, shapes, value.shape[1:])
        applied = apply_steps([step], value, axes)
        value = applied["value"]
        axes = applied["axes"]
    if action.is_edit and value.shape != stand_in.shape:
        raise ValueError(f"an edit must keep the activation's shape, and {action.node.op} is a readout. Use vs.Read.")


def varying(steps: list[Step]) -> list[ByRow]:
    """Return the steps' arguments that differ by row."""
    return [value for step in steps for value in step["args"].values() if isinstance(value, ByRow)]


def kinds_of_row(steps: list[Step]) -> dict[int, list[Step]]:
    """Return the steps of one row for each way in which the arguments' shapes or settings differ."""
    arguments = varying(steps)
    if not arguments:
        return {0: steps}
    amounts = {id(step["args"].get(name)) for step in steps for name in step["amounts"]}
    forms = [argument.map(_form) for argument in arguments if id(argument) not in amounts]
    rows = {tuple(form.at(row) for form in forms): row for row in reversed(range(len(arguments[0].index)))}
    return {row: [_at_row(step, row) for step in steps] for row in sorted(rows.values())}


def _at_row(step: Step, row: int) -> Step:
    args = {name: value.at(row) if isinstance(value, ByRow) else value for name, value in step["args"].items()}
    return {**step, "args": args}


def _form(value: object) -> Any:
    return value.shape if isinstance(value, torch.Tensor) else repr(value)
