"""Give a point's actions their final keys, and turn the names in Refs into the keys of the reads that they mean."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from vlmscope.engine.compile.actions import Action, Point, blamed_on, last_edit
from vlmscope.engine.compile.context import Context
from vlmscope.engine.compile.refusals import refuse_later_value
from vlmscope.ops.steps import BUILT_IN, Reference, Step


class Linker:
    """The linker of one run. `requests` has the reads that runs make for one another, by key."""

    def __init__(self, context: Context, requests: Mapping[str, Action]) -> None:
        self._context = context
        self._requests = requests
        self._known: dict[Any, Action] = {}

    def linked_point(self, actions: Point) -> Point:
        """Link one of several points, which share the keys of all that they have in common."""
        linked = self.linked(actions)
        # A generated token carries every edit back to the LLM's first site.
        apart = {action for action in actions if action.in_llm and self._context.horizon.generates}
        apart |= _bound_to_their_rows(actions)
        return self.linked(actions, apart=apart, mark=last_edit(linked)) if apart else linked

    def linked(self, actions: Point, history: str = "", apart: Collection[Action] = (), mark: str = "") -> Point:
        """Link a point's actions. `history` sets all the keys apart, and `mark` those of the actions in `apart`."""
        linked: Point = []
        for action in actions:
            names = [name for name in action.references if name not in BUILT_IN]
            sources = {name: self._source(name, action, actions, linked) for name in names}
            identity = (action.key, history, mark if action in apart else "", *(one.key for one in sources.values()))
            if identity not in self._known:
                self._known[identity] = self._with_sources(action, sources)
            linked.append(self._known[identity])
            if action.is_edit:
                history = linked[-1].key
        return [self._with_outcome(action, linked) if action.outcome else action for action in linked]

    def _with_sources(self, action: Action, sources: dict[str, Action]) -> Action:
        for source in sources.values():
            with blamed_on(action.label):
                refuse_later_value(action, source, self._requests, self._context.horizon)
        keys = {name: source.key for name, source in sources.items()}
        steps = [_with_keys(step, keys) for step in action.steps] if sources else action.steps
        return self._renamed(replace(action, steps=steps), list(sources.values()))

    def _with_outcome(self, gradient: Action, point: Point) -> Action:
        """Tie a gradient to its outcome, whose key stands for every edit that the gradient also depends on."""
        outcome = _outcome_of(gradient, point)
        identity = (gradient.key, outcome.key)
        if identity not in self._known:
            self._known[identity] = self._renamed(replace(gradient, outcome=outcome.key), [outcome])
        return self._known[identity]

    def _renamed(self, action: Action, sources: list[Action]) -> Action:
        """Return the action with a new key, and with no tokens in a sample in which one of its sources has none."""
        selection = action.selection
        may_lack = [one.selection for one in sources if not one.mirrors and _may_be_absent(one, self._context)]
        if may_lack and selection.role != "step":
            selection = self._context.selection(selection, requires=(*selection.requires, *may_lack))
        key = f"{action.read or 'edit'}@{action.site.name}#{next(self._context.numbers)}"
        return replace(action, key=key, selection=selection)

    def _source(self, name: str, action: Action, actions: Point, earlier: Point) -> Action:
        """Return the read that a Ref names, which must be among the `earlier` actions or another run's."""
        if name in self._requests:
            return self._requests[name]
        places = [place for place, other in enumerate(actions) if other.read == name]
        with blamed_on(action.label):
            if not places:
                reads = list(dict.fromkeys(other.read for other in actions if other.read and not other.standing))
                raise ValueError(f"Ref({name!r}) names no read. The graph's reads are {reads}.")
            if len(places) > 1:
                raise ValueError(f"Ref({name!r}) needs a read of one site, and that read has {len(places)}.")
            if actions[places[0]].outcome:
                raise ValueError(
                    f"Ref({name!r}) is a gradient, which exists only after the pass. For its value in the unedited "
                    "run, use vs.Baseline."
                )
            if places[0] >= len(earlier):
                raise ValueError(
                    f"Ref({name!r}) is read at {actions[places[0]].site.name}, which is not earlier. A read comes "
                    "after the edits at its own site. For its value in the unedited run, use vs.Baseline."
                )
        return earlier[places[0]]


def _bound_to_their_rows(actions: Point) -> set[Action]:
    """Return the reads whose values no other point may take, although they are equal.

    A gradient flows back through a Ref into the rows that it was read in. And the parts of a long answer are found
    again by its key, which at the logits stands for all the edits, and at a lens does not.
    """
    referenced = {name for action in actions for name in action.references}
    bound = set()
    is_tracked = False
    for action in actions:
        is_tracked |= action.is_tracked
        if (is_tracked and action.read in referenced) or (action.selection.role == "answer" and action.has_lens):
            bound.add(action)
    return bound


def _may_be_absent(read: Action, context: Context) -> bool:
    selection = read.selection
    return bool(selection.requires) or (context.horizon.generates and selection.takes_generated)


def _outcome_of(gradient: Action, point: Point) -> Action:
    name = gradient.outcome
    places = [place for place, action in enumerate(point) if action.read == name]
    with blamed_on(gradient.label):
        if not places or point[places[0]].outcome:
            reads = list(dict.fromkeys(one.read for one in point if one.read and not (one.standing or one.outcome)))
            raise ValueError(f"of={name!r} must name a vs.Read. The graph's are {reads}.")
        if len(places) > 1:
            raise ValueError(f"of={name!r} needs a read of one site, and that read has {len(places)}.")
        if places[0] < point.index(gradient):
            raise ValueError(f"{name!r} is read earlier, at {point[places[0]].site.name}, so it cannot depend on it.")
    return point[places[0]]


def _with_keys(step: Step, keys: dict[str, str]) -> Step:
    refs = {}
    for name, ref in step["refs"].items():
        (source,) = ref["keys"]
        refs[name] = Reference(keys=[keys.get(source, source)], prepare=ref["prepare"])
    return {**step, "refs": refs}
