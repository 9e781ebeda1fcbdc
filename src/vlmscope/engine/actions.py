"""Compile each point of a graph into actions: one op at one site. Nothing here depends on the data.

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
from vlmscope.graph import Graph, Sweep
from vlmscope.graph.nodes import Node
from vlmscope.graph.selector import All, Selector
from vlmscope.ops import Ref
from vlmscope.ops.base import Place
from vlmscope.ops.steps import ATTENDED, Step, apply_steps, check_shapes
from vlmscope.values import Column, walk


@dataclass(frozen=True)
class Selection:
    """A part of an activation."""

    site: Site
    tokens: Selector
    keys: Selector | None
    heads: tuple[int, ...] | None


@dataclass(frozen=True)
class Action:
    selection: Selection
    steps: list[Step]
    number: int
    """Which of the graph's nodes it comes from."""
    node: Node
    read: str | None = None
    """The read's name; None for an edit."""
    single: bool = False
    """Whether a read's one token needs no axis."""
    key: str = ""

    @property
    def site(self) -> Site:
        return self.selection.site

    @property
    def label(self) -> str:
        return f"The edit at {self.site.name}" if self.read is None else f"The read {self.read!r} at {self.site.name}"


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


class Compiler:
    def __init__(self, anatomy: Anatomy, fingerprint: str | None, text_columns: Collection[str]) -> None:
        self.sites, self.expand = anatomy.sites, anatomy.expand
        self.routes = [name for name in self.sites if name.startswith("deepstack")]
        if anatomy.discovered and anatomy.discovered.bypassed:
            self.routes = ["another route, which the vision sites feed"]
        self.order = {name: position for position, name in enumerate(self.sites)}
        self.place = Place(
            model=anatomy.name, fingerprint=fingerprint, tokenizer=anatomy.tokenizer, text_columns=text_columns
        )
        self.donors: dict[int, tuple[Any, dict[Selection, Action]]] = {}
        """Each donor data set by identity, with the reads that all points need from it."""
        self._keys: dict[Any, str] = {}

    def compile(self, graph: Graph, apart: bool, generating: bool) -> list[list[Action]]:
        """Each point's actions, in the order in which they run. With `apart`, no two points have a key in common."""
        if columns := [part for part in walk(graph) if isinstance(part, Column)]:
            raise ValueError(f"{columns[0]} names a column for Samples, and cannot be an argument in a graph.")
        names = [sweep.name for sweep in graph.sweeps]
        swept = [{part.name for part in walk(node) if isinstance(part, Sweep)} for _, node in _nodes(graph)]
        choices = product(*(range(len(sweep.values)) for sweep in graph.sweeps))
        compiled: dict[Any, list[Action]] = {}
        points = []
        for point, choice in zip(graph.points(), choices, strict=True):
            actions = []
            for number, (name, node) in enumerate(_nodes(point)):
                variant = (number, *(n for sweep, n in zip(names, choice, strict=True) if sweep in swept[number]))
                if variant not in compiled:
                    sites = [self.sites[site] for site in self.expand(node.site)]
                    compiled[variant] = [self._action(variant, name, node, site) for site in sites]
                actions += compiled[variant]
            if generating and (needy := [action.label for action in actions if _takes_values(action)]):
                raise ValueError(
                    f"{needy[0]} needs the attention's values, which generate does not keep. Use model.run."
                )
            self._refuse_idle_edits([action for action in actions if action.read is None])
            actions.sort(key=lambda action: self.order[action.site.name])
            linked = self._linked(actions, str(choice) if apart else "", "")
            # A generated token carries every edit back to the LLM's first site.
            points.append(self._linked(actions, "", last_edit(linked)) if generating and not apart else linked)
        return _with_uniform_token_axes(points)

    def _linked(self, actions: list[Action], history: str, fed_back: str) -> list[Action]:
        """With their final keys, and with the names in Refs turned into the keys of the reads that they mean."""
        linked: list[Action] = []
        for action in actions:
            with blamed_on(action.label):
                steps = [
                    step | {"refs": {name: self._link(ref, actions, linked) for name, ref in step["refs"].items()}}
                    for step in action.steps
                ]
            sources = [ref["key"] for step in steps for ref in step["refs"].values()]
            fresh = f"{action.read or 'edit'}@{action.site.name}#{len(self._keys)}"
            key = self._keys.setdefault((action.key, history, fed_back * (action.site.space == "llm"), *sources), fresh)
            linked.append(replace(action, steps=steps, key=key))
            history = key if action.read is None else history
        return linked

    def _refuse_idle_edits(self, edits: list[Action]) -> None:
        edited = {edit.site.name for edit in edits}
        for edit in edits:
            if all(other.site.unused for other in edits if other.number == edit.number):
                raise ValueError(f"Editing {edit.site.name} cannot change the output: {edit.site.unused}.")
            open_routes = [route for route in self.routes if route not in edited]
            if edit.site.name == "projector" and open_routes and any(step["overwrites"] for step in edit.steps):
                raise ValueError(
                    f"Overwriting projector does not replace the image, which also reaches this LLM through "
                    f"{', '.join(open_routes)}. Edit those too, or to cut this one route alone, edit llm.embed."
                )

    def _action(self, variant: tuple[int, ...], name: str | None, node: Node, site: Site) -> Action:
        selection = Selection(site, node.tokens, None, None)
        action = Action(selection, [], variant[0], node, name, key=f"{variant}@{site.name}")
        with blamed_on(action.label):
            if name is None and site.port == "logits":
                raise ValueError("logits can only be read. Edit llm.norm, which is what they are computed from.")
            if node.keys is not None and site.port != "pattern":
                raise ValueError("keys= applies only to sites that end in .pattern.")
            keys = (All() if node.keys is None else node.keys) if site.port == "pattern" else None
            selection = Selection(site, node.tokens, keys, _heads(node.heads, site))
            place = replace(self.place, site=site.name, record=partial(self._record, selection, node))
            action = replace(action, selection=selection, steps=node.op.steps(place) if node.op else [])
            if _takes_values(action) and site.port != "pattern":
                raise ValueError("ops.VALUES exists only at sites that end in .pattern.")
            if _takes_values(action) and site.is_output:
                raise ValueError("a bridge does not show the values beside its pattern. Load the model with vs.load.")
            _rehearse(action)
        return action

    def _record(self, selection: Selection, node: Node, data: Any) -> Ref:
        _, reads = self.donors.setdefault(id(data), (data, {}))
        name = f"donors {list(self.donors).index(id(data))}.{len(reads)}"
        return Ref(reads.setdefault(selection, Action(selection, [], -1, node, name, key=f"{name}@")).key)

    def _link(self, ref: dict[str, Any], actions: list[Action], earlier: list[Action]) -> dict[str, Any]:
        name = ref["key"]
        if name == ATTENDED or any(read.key == name for _, reads in self.donors.values() for read in reads.values()):
            return ref
        found = [i for i, other in enumerate(actions) if other.read == name]
        if not found:
            reads = list(dict.fromkeys(other.read for other in actions if other.read))
            raise ValueError(f"Ref({name!r}) names no read. The graph's reads are {reads}.")
        if len(found) > 1:
            raise ValueError(f"Ref({name!r}) needs a read of one site, and that read has {len(found)}.")
        if found[0] >= len(earlier):
            raise ValueError(
                f"Ref({name!r}) is read at {actions[found[0]].site.name}, which is not earlier. "
                "A read comes after the edits at its own site."
            )
        return ref | {"key": earlier[found[0]].key}


def last_edit(actions: list[Action]) -> str:
    """Its key, which stands for all the edits."""
    return next((action.key for action in reversed(actions) if action.read is None), "")


def _takes_values(action: Action) -> bool:
    return any(ref["key"] == ATTENDED for step in action.steps for ref in step["refs"].values())


def _nodes(graph: Graph) -> list[tuple[str | None, Node]]:
    return [*((None, edit) for edit in graph.edits), *graph.named_reads]


def _with_uniform_token_axes(points: list[list[Action]]) -> list[list[Action]]:
    """A read drops its token axis only if it takes a single token at every point."""
    several = {action.read for actions in points for action in actions if not action.selection.tokens.single}
    return [[replace(action, single=action.read not in several) for action in actions] for actions in points]


def _heads(heads: Any, site: Site) -> tuple[int, ...] | None:
    if heads is None:
        return None
    if not site.heads:
        raise ValueError("heads= applies only to sites that end in .heads or .pattern.")
    chosen = heads if isinstance(heads, tuple) else (heads,)
    if not chosen or len(set(chosen)) < len(chosen) or not all(head in range(site.heads) for head in chosen):
        raise ValueError(f"heads={heads} must be different numbers from 0 to {site.heads - 1}.")
    return tuple(map(int, chosen))


def _rehearse(action: Action) -> None:
    """Try the op on a stand-in, as far as it depends neither on the number of tokens nor on a user's code."""
    site = action.site
    stand_in = torch.eye(2, site.width or 2).expand(*[1] * (len(site.axes) - 2), -1, -1)
    result: dict[str, Any] = {"value": stand_in, "axes": site.axes}
    for step in action.steps:
        tensors = {name: arg for name, arg in step["args"].items() if isinstance(arg, torch.Tensor)}
        if step["takes"] is None or (site.port == "pattern" and (tensors or step["refs"] or "k" in step["args"])):
            return
        if step["refs"] or any(name in step["per_token"] and arg.ndim > 1 for name, arg in tensors.items()):
            return check_shapes(step | {"per_token": []}, tensors, result["value"])
        result = apply_steps([step], result["value"], result["axes"])
    if action.read is None and result["value"].shape != stand_in.shape:
        raise ValueError(f"an edit must keep the activation's shape, and {action.node.op} is a readout. Use vs.Read.")
