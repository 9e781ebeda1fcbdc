"""Compile each point of a graph into actions: one op at one site. Nothing here depends on the data's rows.

An action's key stands for its op, its site and every edit before it. So two actions with one key, at whichever sweep
points, give the same result, which is what the planner shares work by.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from vlmscope.anatomy import Anatomy, Site
from vlmscope.engine.compile.selection import Selection
from vlmscope.graph import Graph, Sweep
from vlmscope.graph.nodes import Node
from vlmscope.graph.selector import All, Selector
from vlmscope.ops import Ref
from vlmscope.ops.base import Place
from vlmscope.ops.steps import ATTENDED, Reference, Step, apply_steps, check_shapes
from vlmscope.values import Column, substitute, walk


@dataclass(frozen=True, eq=False)
class Action:
    site: Site
    selection: Selection
    heads: tuple[int, ...]
    """Empty at a site that has none."""
    steps: list[Step]
    number: int
    """Which of the graph's nodes it comes from, or -1 for a donor's read."""
    node: Node
    read: str | None
    """The read's name; None for an edit."""
    key: str

    @property
    def is_edit(self) -> bool:
        return self.read is None

    @property
    def in_llm(self) -> bool:
        return self.site.space == "llm"

    @property
    def label(self) -> str:
        return _label(self.read, self.site)

    @property
    def references(self) -> list[str]:
        return [ref["keys"][0] for step in self.steps for ref in step["refs"].values()]


Point = list[Action]
"""What a graph does for one choice of its sweeps' values, in the order in which it runs."""


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


def last_edit(actions: Point) -> str:
    """Its key, which stands for all the edits."""
    return next((action.key for action in reversed(actions) if action.is_edit), "")


class Compiler:
    def __init__(self, anatomy: Anatomy, fingerprint: str | None, text_columns: Collection[str]) -> None:
        self.sites, self.expand = anatomy.sites, anatomy.expand
        self.routes = [name for name in self.sites if name.startswith("deepstack")]
        if anatomy.discovered and anatomy.discovered.bypassed:
            self.routes = ["another route, which the vision sites feed"]
        self.order = {name: position for position, name in enumerate(self.sites)}
        self.place = Place(None, anatomy.name, fingerprint, anatomy.tokenizer, text_columns=text_columns)
        self.donors: dict[int, tuple[Any, dict[Any, Action]]] = {}
        """Each donor data set by identity, with the reads that all points need from it."""
        self._donor_keys: set[str] = set()
        self._selections: dict[Any, Selection] = {}
        self._expanded: dict[Any, list[str]] = {}
        self._rehearsed: set[Any] = set()
        self._linked_actions: dict[Any, Action] = {}

    def compile(self, graph: Graph, apart: bool, generating: bool) -> list[Point]:
        """With `apart`, no two points have a key in common."""
        if columns := [part for part in walk(graph) if isinstance(part, Column)]:
            raise ValueError(f"{columns[0]} names a column for Samples, and cannot be an argument in a graph.")
        sweeps = graph.sweeps
        nodes: list[tuple[str | None, Node]] = [*((None, edit) for edit in graph.edits), *graph.named_reads]
        used = [{part.name for part in walk(node) if isinstance(part, Sweep)} for _, node in nodes]
        variants: dict[tuple[int, ...], list[Action]] = {}
        points = []
        for choice in product(*(range(len(sweep.values)) for sweep in sweeps)):
            actions = []
            for number, (name, node) in enumerate(nodes):
                chosen = [(sweep, at) for sweep, at in zip(sweeps, choice, strict=True) if sweep.name in used[number]]
                if (variant := (number, *(at for _, at in chosen))) not in variants:
                    values = {sweep.name: sweep.values[at] for sweep, at in chosen}
                    variants[variant] = self._actions(variant, name, node, values, generating)
                actions += variants[variant]
            self._refuse_idle_edits([action for action in actions if action.is_edit])
            actions.sort(key=lambda action: self.order[action.site.name])
            linked = self._linked(actions, str(choice) if apart else "", "")
            # A generated token carries every edit back to the LLM's first site.
            points.append(self._linked(actions, "", last_edit(linked)) if generating and not apart else linked)
        return points

    def _actions(
        self, variant: tuple[int, ...], name: str | None, node: Node, values: dict[str, Any], generating: bool
    ) -> list[Action]:
        node = substitute(node, lambda part: values[part.name] if isinstance(part, Sweep) else part)
        if node.site not in self._expanded:
            self._expanded[node.site] = self.expand(node.site)
        actions = [self._action(variant, name, node, self.sites[site]) for site in self._expanded[node.site]]
        if generating and (needy := [action.label for action in actions if ATTENDED in action.references]):
            raise ValueError(f"{needy[0]} needs the attention's values, which generate does not keep. Use model.run.")
        return actions

    def _action(self, variant: tuple[int, ...], name: str | None, node: Node, site: Site) -> Action:
        with blamed_on(_label(name, site)):
            if name is None and site.kind == "logits":
                raise ValueError("logits can only be read. Edit llm.norm, which is what they are computed from.")
            if node.keys is not None and site.kind != "pattern":
                raise ValueError("keys= applies only to sites that end in .pattern.")
            keys = (All() if node.keys is None else node.keys) if site.kind == "pattern" else None
            selection, heads = self._selection(site, node.tokens, keys), _heads(node.heads, site)
            action = Action(site, selection, heads, [], variant[0], node, name, f"{variant}@{site.name}")
            if node.op is None:
                return action
            place = replace(self.place, site=site.name, record=partial(self._donor_read, action))
            action = replace(action, steps=node.op.steps(place))
            if ATTENDED in action.references and site.kind != "pattern":
                raise ValueError("ops.VALUES exists only at sites that end in .pattern.")
            if ATTENDED in action.references and site.is_output:
                raise ValueError("a bridge does not show the values beside its pattern. Load the model with vs.load.")
            if (rehearsal := (signature(action), site.kind, site.width, _largest_id(action))) not in self._rehearsed:
                _rehearse(action)
                self._rehearsed.add(rehearsal)
        return action

    def _selection(self, site: Site, tokens: Selector, keys: Selector | None) -> Selection:
        fields = site.space, tokens, keys, keys is not None and site.windowed, site.needs_image
        return self._selections.setdefault(fields, Selection(*fields))

    def _donor_read(self, action: Action, data: Any) -> Ref:
        _, reads = self.donors.setdefault(id(data), (data, {}))
        if (where := (action.site.name, action.selection, action.heads)) not in reads:
            name = f"donors {len(self._donor_keys)}"
            reads[where] = replace(action, number=-1, read=name, key=f"{name}@")
            self._donor_keys.add(reads[where].key)
        return Ref(reads[where].key)

    def _linked(self, actions: Point, history: str, fed_back: str) -> Point:
        """With their final keys, and with the names in Refs turned into the keys of the reads that they mean."""
        linked: Point = []
        for action in actions:
            sources = {name: self._source(name, action, actions, linked) for name in action.references}
            identity = (action.key, history, fed_back * action.in_llm, *sources.values())
            if identity not in self._linked_actions:
                key = f"{action.read or 'edit'}@{action.site.name}#{len(self._linked_actions)}"
                steps = [_with_sources(step, sources) for step in action.steps] if sources else action.steps
                self._linked_actions[identity] = replace(action, steps=steps, key=key)
            linked.append(self._linked_actions[identity])
            history = linked[-1].key if action.is_edit else history
        return linked

    def _source(self, name: str, action: Action, actions: Point, earlier: Point) -> str:
        if name == ATTENDED or name in self._donor_keys:
            return name
        places = [place for place, other in enumerate(actions) if other.read == name]
        with blamed_on(action.label):
            if not places:
                reads = list(dict.fromkeys(other.read for other in actions if other.read))
                raise ValueError(f"Ref({name!r}) names no read. The graph's reads are {reads}.")
            if len(places) > 1:
                raise ValueError(f"Ref({name!r}) needs a read of one site, and that read has {len(places)}.")
            if places[0] >= len(earlier):
                raise ValueError(
                    f"Ref({name!r}) is read at {actions[places[0]].site.name}, which is not earlier. "
                    "A read comes after the edits at its own site."
                )
        return earlier[places[0]].key

    def _refuse_idle_edits(self, edits: list[Action]) -> None:
        edited, used = {edit.site.name for edit in edits}, {edit.number for edit in edits if not edit.site.unused}
        for edit in edits:
            if edit.number not in used:
                raise ValueError(f"Editing {edit.site.name} cannot change the output: {edit.site.unused}.")
            open_routes = [route for route in self.routes if route not in edited]
            if edit.site.name == "projector" and open_routes and any(step["overwrites"] for step in edit.steps):
                raise ValueError(
                    f"Overwriting projector does not replace the image, which also reaches this LLM through "
                    f"{', '.join(open_routes)}. Edit those too, or to cut this one route alone, edit llm.embed."
                )


def signature(action: Action) -> tuple[Any, ...]:
    """Equal for actions whose ops can run as one, with their differing arguments stacked."""

    def of_argument(step: Step, name: str, value: Any) -> Any:
        if step["batching"] == "vmap" and isinstance(value, torch.Tensor):
            return value.shape, value.dtype
        if step["batching"] == "vmap" and name in step["amounts"]:
            return "an amount"
        return (type(value), value) if isinstance(value, int | float | str | None) else id(value)

    def of_step(step: Step) -> tuple[Any, ...]:
        refs = tuple((name, ref["keys"][0] == ATTENDED) for name, ref in step["refs"].items())
        args = tuple((name, of_argument(step, name, value)) for name, value in step["args"].items())
        return id(step["fn"]), step["name"], step["batching"], str([step["padding"], step["gives"]]), refs, args

    return action.number, len(action.heads), *map(of_step, action.steps)


def _label(read: str | None, site: Site) -> str:
    return f"The edit at {site.name}" if read is None else f"The read {read!r} at {site.name}"


def _largest_id(action: Action) -> int:
    return max(step["largest_id"] for step in action.steps)


def _with_sources(step: Step, sources: dict[str, str]) -> Step:
    refs = {
        name: Reference(keys=[sources[ref["keys"][0]]], prepare=ref["prepare"]) for name, ref in step["refs"].items()
    }
    return {**step, "refs": refs}


def _heads(heads: Any, site: Site) -> tuple[int, ...]:
    if heads is None:
        return tuple(range(site.heads or 0))
    if not site.heads:
        raise ValueError("heads= applies only to sites that end in .heads or .pattern.")
    chosen = heads if isinstance(heads, tuple) else (heads,)
    if not chosen or len(set(chosen)) < len(chosen) or not all(head in range(site.heads) for head in chosen):
        raise ValueError(f"heads={heads} must be different numbers from 0 to {site.heads - 1}.")
    return tuple(map(int, chosen))


def _rehearse(action: Action) -> None:
    """Try the op on a stand-in, as far as it depends neither on the number of tokens nor on a user's code."""
    site, axes = action.site, action.site.axes
    stand_in = value = torch.eye(2, site.width or 2).expand(*[1] * (len(axes) - 1), -1, -1)
    for step in action.steps:
        shapes = {name: arg.shape for name, arg in step["args"].items() if isinstance(arg, torch.Tensor)}
        if step["takes"] is None or (site.kind == "pattern" and (shapes or step["refs"] or "k" in step["args"])):
            return
        if step["refs"] or any(name in step["per_token"] and len(shape) > 1 for name, shape in shapes.items()):
            return check_shapes({**step, "per_token": []}, shapes, value.shape[1:])
        applied = apply_steps([step], value, axes)
        value, axes = applied["value"], applied["axes"]
    if action.is_edit and value.shape != stand_in.shape:
        raise ValueError(f"an edit must keep the activation's shape, and {action.node.op} is a readout. Use vs.Read.")
