"""Compile each point of a graph into actions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from vlmscope.anatomy import Feed, Site
from vlmscope.engine.compile.actions import Action, Point, blamed_on, label_of, last_edit, rehearse, signature
from vlmscope.engine.compile.arguments import Arguments, narrowed
from vlmscope.engine.compile.outcomes import outcome_of, refuse_gradient
from vlmscope.engine.compile.refusals import refuse_idle_edits, refuse_unreachable, refuse_wrong_values
from vlmscope.engine.compile.selection import Picker, Selection
from vlmscope.engine.compile.transcoders import acting_sites
from vlmscope.engine.compile.units import checked_heads, checked_neurons, sites_and_units
from vlmscope.graph import Grad, Graph, Sweep
from vlmscope.graph.baselines import with_baselines
from vlmscope.graph.nodes import Node
from vlmscope.graph.selector import All
from vlmscope.graph.sweep import choices, chosen
from vlmscope.ops import Baseline, LogLikelihood, Ref
from vlmscope.ops.base import Chain, Place
from vlmscope.ops.steps import ACTIVATION, ATTENDED, BUILT_IN, TARGETS, Reference, Step
from vlmscope.tokens import response
from vlmscope.values import substitute, walk


class Compiler:
    """Without `with_ops`, the actions have only their sites and selections.

    With `may_generate`, an edit of generated tokens alone is passed over where there are none.
    """

    def __init__(
        self, feed: Feed, fingerprint: str | None, generating: bool, with_ops: bool = True, may_generate: bool = False
    ) -> None:
        self.feed, self.anatomy, self.generating, self._with_ops = feed, feed.anatomy, generating, with_ops
        anatomy, self._arguments = feed.anatomy, Arguments(feed)
        self.order = {name: position for position, name in enumerate(anatomy.sites)}
        self.place = Place(
            model=anatomy.name,
            fingerprint=fingerprint,
            tokenizer=anatomy.tokenizer,
            spell=cache(anatomy.spell),
            classes=anatomy.classes,
            text_columns=feed.text_columns(),
            sites_of_hook=cache(anatomy.sites_of_hook),
            can_continue=True,
        )
        self._predicts_reply = cache(partial(_any_row_predicts_reply, feed))
        self._donors: dict[int, tuple[Any, dict[Any, Action]]] = {}
        """Each donor data set by identity, with the reads that all points need from it."""
        self._donor_keys: set[str] = set()
        self._selections: dict[Any, Selection] = {}
        self._expand = cache(anatomy.expand)
        self._rehearsed: set[Any] = set()
        self._linked_actions: dict[Any, Action] = {}
        self._may_generate, self._standing = may_generate, self._standing_actions()
        refuse_idle_edits([action for action in self._standing if action.is_edit], anatomy)

    def compile(self, graph: Graph, apart: bool) -> list[Point]:
        """With `apart`, no two points have a key in common."""
        nodes = _nodes(with_baselines(graph))
        used = [sorted({part.name for part in walk(node) if isinstance(part, Sweep)}) for _, node in nodes]
        variants: dict[tuple[int, ...], list[Action]] = {}
        points, first = [], len(_nodes(self.anatomy.edits))
        for choice, is_unedited in choices(graph.sweeps):
            actions = []
            for number, ((name, node), sweeps) in enumerate(zip(nodes, used, strict=True), start=first):
                if name is None and is_unedited:
                    continue
                if (variant := (number, *(choice[sweep] for sweep in sweeps))) not in variants:
                    variants[variant] = self._actions(variant, name, chosen(node, choice))
                actions += variants[variant]
            refuse_idle_edits([action for action in actions if action.is_edit], self.anatomy)
            actions = self._in_order([*(self._standing if self.generating else self._standing_for(actions)), *actions])
            linked = self._linked(actions, str(choice) if apart else "", "")
            # A generated token carries every edit back to the LLM's first site.
            points.append(self._linked(actions, "", last_edit(linked)) if self.generating and not apart else linked)
        return points

    def donors(self, feed_of: Callable[[Any], Feed]) -> list[tuple[Feed, Point]]:
        """Each data set that the points need an unedited run of, with that run's actions. This comes last."""
        runs = []
        for number, (data, reads) in enumerate(self._donors.values()):
            # An edited model treats a donor by the donor's own columns.
            self._arguments = Arguments(feed := feed_of(data))
            self._standing = self._standing_actions()
            standing = self._linked(self._in_order(self._standing_for([*reads.values()])), f"donors {number}", "")
            runs.append((feed, self._in_order([*standing, *reads.values()])))
        return runs

    def _standing_actions(self) -> Point:
        return [
            replace(action, standing=True)
            for number, (name, node) in enumerate(_nodes(self.anatomy.edits))
            for action in self._actions((number,), name, node, standing=True)
        ]

    def _standing_for(self, actions: Point) -> Point:
        """The edited model's own actions, as far as the last read."""
        end = max((self.order[action.site.name] for action in actions if action.read), default=-1)
        return [action for action in self._standing if self.order[action.site.name] <= end]

    def _in_order(self, actions: Point) -> Point:
        return sorted(actions, key=lambda action: (self.order[action.site.name], action.turn))

    def _actions(self, variant: tuple[int, ...], name: str | None, node: Node, standing: bool = False) -> list[Action]:
        if not all(isinstance(part, str | tuple) for part in walk(node.site)):
            raise ValueError(f"A site can be swept, and cannot be {node.site}.")
        sites = [self.anatomy.sites[site] for site in self._expand(node.site)]
        return [self._action(variant, name, node, *units, standing) for units in sites_and_units(node, sites)]

    def _action(
        self,
        variant: tuple[int, ...],
        name: str | None,
        node: Node,
        site: Site,
        heads: Any,
        neurons: Any,
        standing: bool,
    ) -> Action:
        with blamed_on(label_of(name, site)):
            named = site
            site, source = acting_sites(node, named, self.anatomy)
            if site is not named:
                node = node.from_fields(**node.fields() | {"site": site.name})
            refuse_unreachable(site, name is None, self.anatomy)
            if node.keys is not None and not site.has_keys:
                raise ValueError("keys= applies only to sites that end in .pattern or .scores.")
            first_op = node.op.ops[0] if isinstance(node.op, Chain) else node.op
            selection = self._selection(
                site,
                node,
                predicts=isinstance(first_op, LogLikelihood) and site.kind == "logits",
                stepwise=name is None and self.feed.has_replies,
                optional=name is None and (standing or self._may_generate),
                standing=standing,
            )
            refuse_wrong_values(selection, site, name is None, self.anatomy.sites, self.order)
            units = checked_heads(heads, site), checked_neurons(neurons, site)
            action = Action(
                site, selection, *units, [], variant[0], node, name, f"{variant}@{site.name}", source=source
            )
            if isinstance(node, Grad):
                refuse_gradient(self.anatomy, self.generating)
                action = replace(action, outcome=node.of)
            return replace(action, steps=self._steps(action)) if node.op is not None and self._with_ops else action

    def _steps(self, action: Action) -> list[Step]:
        site = action.site

        def value_of(part: Any) -> Any:
            return (
                self._baseline(action, part)
                if isinstance(part, Baseline)
                else self._arguments.value_of(part, site, action.heads, action.neurons)
            )

        place = replace(
            self.place,
            site=site.name,
            record=partial(self._donor_read, action),
            width=action.width,
            heads=action.heads,
            head_count=site.heads or 0,
            source=action.source.name if action.source else None,
            predicts_reply=partial(self._predicts_reply, action.selection),
        )
        steps = substitute(action.node.op, value_of).steps(place)
        action = replace(action, steps=[narrowed(step, site, action.heads, action.neurons) for step in steps])
        if ATTENDED in action.references and not site.has_keys:
            raise ValueError("ops.VALUES exists only at sites that end in .pattern.")
        if ATTENDED in action.references and site.is_output:
            raise ValueError("a bridge does not show the values beside its pattern. Load the model with vs.load.")
        if ATTENDED in action.references and self.generating:
            raise ValueError("it needs the attention's values, which generate does not keep. Use model.run.")
        if ACTIVATION in action.references and action.outcome is None:
            raise ValueError("its op multiplies a gradient, so it belongs in a vs.Grad.")
        if TARGETS in action.references and not action.selection.predicts:
            raise ValueError("LogLikelihood takes the logits themselves, so it must be the first op.")
        largest_id = max(step["largest_id"] for step in steps)
        if (rehearsal := (signature(action), site.kind, site.width, largest_id)) not in self._rehearsed:
            rehearse(action)
            self._rehearsed.add(rehearsal)
        return action.steps

    def _selection(
        self,
        site: Site,
        node: Node,
        predicts: bool = False,
        stepwise: bool = False,
        optional: bool = False,
        standing: bool = False,
    ) -> Selection:
        keys = (All() if node.keys is None else node.keys) if site.has_keys else None
        tokens = response if predicts and isinstance(node.tokens, All) else node.tokens
        windowed = keys is not None and site.windowed
        fields = site.space, tokens, keys, windowed, site.needs_image, predicts, stepwise, optional, standing
        return self._selections.setdefault(fields, Selection(*fields))

    def _donor_read(self, action: Action, data: Any, elsewhere: str | None = None) -> Ref:
        """The action's own tokens as they are, on other data."""
        site = action.site
        if elsewhere is not None:
            site, *others = (self.anatomy.sites[name] for name in self._expand(elsewhere))
            if others or any(getattr(site, one) != getattr(action.site, one) for one in ("space", "width", "heads")):
                raise ValueError(
                    f"the donors' site must be one with the same tokens and width, and {elsewhere} is not."
                )
            refuse_unreachable(site, False, self.anatomy)
        selection = self._selection(site, action.node, predicts=action.selection.predicts)
        _, reads = self._donors.setdefault(id(data), (data, {}))
        if (where := (site.name, selection, action.heads, action.neurons)) not in reads:
            read = replace(action, site=site, selection=selection, steps=[], number=-1, outcome=None, source=None)
            reads[where] = self._as_donor(read)
        return Ref(reads[where].key)

    def _baseline(self, action: Action, baseline: Baseline) -> Ref:
        if (read := baseline.read) is None:
            return self._donor_read(action, self.feed.data)
        _, reads = self._donors.setdefault(id(self.feed.data), (self.feed.data, {}))
        if read not in reads:
            actions = self._actions((0,), "of the Baseline", read)
            if len(actions) != 1:
                raise ValueError(f"a Baseline needs a read of one site, and that read has {len(actions)}.")
            if actions[0].is_tracked:
                raise ValueError(
                    "a Baseline cannot be a gradient or have learned arguments. Run that read first, and give the op "
                    "its result."
                )
            is_single = actions[0].selection.tokens.single or actions[0].site.space == "pooled"
            reads[read] = self._as_donor(replace(actions[0], number=len(self._donor_keys), squeezed=is_single))
        return Ref(reads[read].key)

    def _as_donor(self, read: Action) -> Action:
        name = f"donors {len(self._donor_keys)}"
        self._donor_keys.add(f"{name}@")
        return replace(read, read=name, key=f"{name}@", is_donor=True)

    def _linked(self, actions: Point, history: str, fed_back: str) -> Point:
        """With their final keys, and with the names in Refs turned into the keys of the reads that they mean."""
        linked: Point = []
        for action in actions:
            sources = {name: self._source(name, action, actions, linked) for name in action.references}
            identity = (action.key, history, fed_back if action.in_llm else "", *sources.values())
            if identity not in self._linked_actions:
                key = f"{action.read or 'edit'}@{action.site.name}#{len(self._linked_actions)}"
                steps = [_with_sources(step, sources) for step in action.steps] if sources else action.steps
                self._linked_actions[identity] = replace(action, steps=steps, key=key)
            linked.append(self._linked_actions[identity])
            history = linked[-1].key if action.is_edit else history
        return [self._with_outcome(action, linked) if action.outcome else action for action in linked]

    def _with_outcome(self, gradient: Action, point: Point) -> Action:
        """A gradient also depends on every edit up to its outcome, whose key stands for those."""
        outcome = outcome_of(gradient, point).key
        if (identity := (gradient.key, outcome)) not in self._linked_actions:
            key = f"{gradient.read}@{gradient.site.name}#{len(self._linked_actions)}"
            self._linked_actions[identity] = replace(gradient, key=key, outcome=outcome)
        return self._linked_actions[identity]

    def _source(self, name: str, action: Action, actions: Point, earlier: Point) -> str:
        if name in BUILT_IN or name in self._donor_keys:
            return name
        places = [place for place, other in enumerate(actions) if other.read == name]
        with blamed_on(action.label):
            if not places:
                reads = list(dict.fromkeys(other.read for other in actions if other.read and not other.standing))
                raise ValueError(f"Ref({name!r}) names no read. The graph's reads are {reads}.")
            if len(places) > 1:
                raise ValueError(f"Ref({name!r}) needs a read of one site, and that read has {len(places)}.")
            if actions[places[0]].outcome:
                raise ValueError(
                    f"Ref({name!r}) is a gradient, which exists only after the pass. Run it first, and give the op its "
                    "result."
                )
            if places[0] >= len(earlier):
                raise ValueError(
                    f"Ref({name!r}) is read at {actions[places[0]].site.name}, which is not earlier. A read comes "
                    "after the edits at its own site. For its value in the unedited run, use vs.Baseline."
                )
        return earlier[places[0]].key


def _nodes(graph: Graph) -> list[tuple[str | None, Node]]:
    return [*((None, edit) for edit in graph.edits), *graph.named_reads]


def _with_sources(step: Step, sources: dict[str, str]) -> Step:
    refs = {
        name: Reference(keys=[sources[ref["keys"][0]]], prepare=ref["prepare"]) for name, ref in step["refs"].items()
    }
    return {**step, "refs": refs}


def _any_row_predicts_reply(feed: Feed, selection: Selection) -> bool:
    return any(Picker(feed, row).predicts_reply(selection) for row in range(len(feed)))
