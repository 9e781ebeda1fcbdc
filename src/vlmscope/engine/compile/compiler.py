"""Compile one run's graphs into actions, and ask other runs for the reads that those need.

A run's edits come in *layers*: one for each `model.edited`, and in a `vs.Run` one more for its graph. Donors and
baselines are runs with the layers before the one that asks for them, so the asking comes to an end.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from vlmscope import tokens
from vlmscope.anatomy import Feed, Site
from vlmscope.engine.compile.actions import Action, Point, blamed_on, label_of, rehearse, signature
from vlmscope.engine.compile.arguments import Arguments, narrowed
from vlmscope.engine.compile.context import Context
from vlmscope.engine.compile.dropped import refuse_drop
from vlmscope.engine.compile.picking import Known, Picker
from vlmscope.engine.compile.refusals import (
    refuse_foresight,
    refuse_gradient,
    refuse_idle_edits,
    refuse_unreachable,
    refuse_wrong_steps,
    vocabulary_at,
)
from vlmscope.engine.compile.selection import Role, Selection
from vlmscope.engine.compile.transcoders import acting_sites
from vlmscope.engine.compile.units import Units, sites_and_units
from vlmscope.graph import Grad, Graph, Read
from vlmscope.graph.edited_model import edits_alone
from vlmscope.graph.nodes import Node
from vlmscope.graph.selector import All
from vlmscope.ops import Baseline, Drop, Lens, LogLikelihood, Op, Patch, Ref, Run
from vlmscope.ops.base import Chain, Place
from vlmscope.ops.forms import longest
from vlmscope.ops.steps import Step
from vlmscope.values import substitute, walk


@dataclass(frozen=True)
class Origin:
    """Where a node stands in its run."""

    variant: tuple[int, ...]
    """Its number, and then that of the value of each sweep that it uses."""
    name: str | None
    """None for an edit."""
    layer: int
    """How many layers of edits come before it."""
    is_step: bool
    """Whether it is an edit, or a read that an edit refers to."""
    is_standing: bool = False
    """Whether it belongs to a layer itself."""


class Compiler:
    """The compiler of one run. `donors` is where all the job's other runs are kept, and a donor has a `recipient`."""

    def __init__(
        self,
        context: Context,
        donors: list[Compiler],
        feed: Feed,
        layers: tuple[Graph, ...],
        recipient: Feed | None = None,
        follows: bool = False,
    ) -> None:
        self.follows = follows
        """Whether it is a donor that edits need at generated tokens, which makes no other reads."""
        self.feed = feed
        anatomy = feed.anatomy
        self.anatomy = anatomy
        self.layers = layers
        self.recipient = feed if recipient is None else recipient
        self.order = {name: position for position, name in enumerate(anatomy.sites)}
        self.requests: dict[Any, Action] = {}
        """The reads that other runs have asked for."""
        self.context = context
        self._donors = donors
        self._arguments = Arguments(feed)
        self._foresight = context.foresight(feed)
        self._place = Place(
            model=anatomy.name,
            fingerprint=context.fingerprint(anatomy),
            tokenizer=anatomy.tokenizer,
            spell=cache(anatomy.spell),
            classes=anatomy.classes,
            text_columns=feed.text_columns(),
            sites_of_hook=cache(anatomy.sites_of_hook),
            can_continue=True,
        )
        self._predicts_reply = cache(partial(_any_row_predicts_reply, feed, Known(context.horizon)))
        self._expand = cache(anatomy.expand)
        self._rehearsed: set[Any] = set()
        self.nodes = 0
        """How many nodes the layers have."""

    def standing_actions(self, with_ops: bool = True) -> Point:
        """Compile the layers."""
        actions = []
        for layer, graph in enumerate(self.layers):
            prepared = edits_alone(self.context.prepared(graph, self.feed, self.layers[:layer]))
            for name, node in named_nodes(prepared):
                origin = Origin((self.nodes,), name, layer, is_step=True, is_standing=True)
                actions += self.actions(origin, node) if with_ops else self.bare_actions(origin, node)
                self.nodes += 1
        refuse_idle_edits([action for action in actions if action.is_edit], self.anatomy)
        return actions

    def actions(self, origin: Origin, node: Node) -> list[Action]:
        """Compile a node that has no sweeps, at each of its sites."""
        outcomes = []
        if isinstance(node, Grad) and isinstance(node.of, Baseline):
            # It has come out of its graph with its outcome inside it.
            name = f"the outcome of {origin.name}"
            outcomes = self.actions(replace(origin, name=name, variant=(*origin.variant, -1)), node.of.read)
            node = node._from_fields(**node._field_values() | {"of": name})
        actions = [self._with_steps(origin, action) for action in self.bare_actions(origin, node)]
        return [*outcomes, *actions]

    def bare_actions(self, origin: Origin, node: Node) -> list[Action]:
        """Compile a node's sites and selections, and not yet its op."""
        if not all(isinstance(part, str | tuple) for part in walk(node.site)):
            raise ValueError(f"A site can be swept, and cannot be {node.site}.")
        sites = [self.anatomy.sites[site] for site in self._expand(node.site)]
        located = sites_and_units(node, sites, self._arguments, partial(label_of, origin.name))
        return [self._bare_action(origin, node, site, units) for site, units in located]

    def in_order(self, actions: Point) -> Point:
        return sorted(actions, key=lambda action: (self.order[action.site.name], action.turn))

    def _bare_action(self, origin: Origin, node: Node, named: Site, units: Units) -> Action:
        with blamed_on(label_of(origin.name, named)):
            site, source = acting_sites(node, named, self.anatomy)
            if site is not named:
                node = node._from_fields(**node._field_values() | {"site": site.name})
            refuse_unreachable(site, origin.name is None, self.anatomy)
            if node.keys is not None and not site.has_keys:
                raise ValueError("keys= applies only to sites that end in .pattern or .scores.")
            if isinstance(node, Grad):
                refuse_gradient(self.anatomy)
            return Action(
                site,
                self._selection(origin, node, site, units),
                units.heads,
                units.neurons,
                steps=[],
                number=origin.variant[0],
                node=node,
                read=origin.name,
                key=f"{origin.variant}@{site.name}",
                standing=origin.is_standing,
                outcome=node.of if isinstance(node, Grad) else None,
                source=source,
            )

    def _selection(self, origin: Origin, node: Node, site: Site, units: Units) -> Selection:
        through_lens, on_logits = _split_at_lens(node.op)
        has_logits = bool(through_lens) or site.kind == "logits"
        predicts = has_logits and any(isinstance(op, LogLikelihood) for op in on_logits[:1])
        selector = node.tokens
        if predicts and isinstance(selector, All):
            scores_generated = self._foresight.generates and not self.feed.has_responses
            selector = tokens.generated if scores_generated else tokens.response
        keys = None
        if site.has_keys:
            keys = All() if node.keys is None else node.keys
        role: Role = "step" if origin.is_step else "read"
        if isinstance(node, Grad):
            role = "gradient"

        finds_words = role != "step" and site.space == "llm"
        takes_generated = site.space == "llm" and self._foresight.takes_generated(selector, finds_words)
        waits = self._foresight.waits(selector, finds_words)
        if keys is not None:
            waits = waits or self._foresight.waits(keys, finds_words and takes_generated)
        selection = Selection(
            site.space,
            selector,
            keys,
            windowed=keys is not None and site.windowed,
            needs_image=site.needs_image,
            role=role,
            predicts=predicts,
            is_lenient=origin.is_standing,
            has_own_columns=origin.is_standing,
            takes_generated=takes_generated or waits,
            waits=waits,
            units=units.by_row,
        )
        refuse_foresight(selection, self.context.value_runs.runs)
        return self.context.selection(selection)

    def _with_steps(self, origin: Origin, action: Action) -> Action:
        """Compile an action's op, and try it on a stand-in so that a wrong shape is refused before the model runs."""
        if action.node.op is None:
            return action
        with blamed_on(action.label):
            action = replace(action, steps=self._steps(origin, action))
            forms = next((step["forms"] for step in action.steps if step["forms"] is not None), None)
            if forms is not None and longest(forms) > 1:
                selection = self.context.selection(action.selection, role="answer", answers=forms)
                action = replace(action, selection=selection)
            refuse_wrong_steps(action)
            if any(isinstance(op, Drop) for op in walk(action.node.op, in_scope=True)):
                refuse_drop(action, self.anatomy)

            site = action.site
            largest_id = max(step["largest_id"] for step in action.steps)
            rehearsal = (signature(action), site.kind, site.width, largest_id)
            if rehearsal not in self._rehearsed:
                rehearse(action)
                self._rehearsed.add(rehearsal)
        return action

    def _steps(self, origin: Origin, action: Action) -> list[Step]:
        through_lens, later = _split_at_lens(action.node.op)
        if not through_lens:
            return self._steps_of(action.node.op, origin, action)
        steps = self._steps_of(Chain(through_lens), origin, action, vocabulary_at(action.site, self.anatomy))
        # What follows the lens is compiled as it would be at the logits, from which its donors come too.
        return steps + self._steps_of(Chain(later), origin, replace(action, site=self.anatomy.sites["logits"]))

    def _steps_of(self, op: Op, origin: Origin, action: Action, vocabulary: int = 0) -> list[Step]:
        """Compile an op, with each of its placeholders replaced by a value or by a reference to another run's read."""
        site = action.site
        record = partial(self._donor_read, origin, action)

        def value_of(part: object) -> Any:
            if isinstance(part, Baseline):
                return self._baseline(origin, action, part)
            if isinstance(part, Patch) and isinstance(part.donors, Run):
                donors = record(part.donors, part.site)
                return part._from_fields(**part._field_values() | {"donors": donors, "site": None})
            if isinstance(part, Run):
                return record(part)
            return self._arguments.value_of(part, action)

        place = replace(
            self._place,
            site=site.name,
            record=record,
            width=action.width,
            vocabulary=vocabulary,
            heads=() if action.selection.units else action.heads,
            head_count=site.heads or 0,
            source=action.source.name if action.source else None,
            predicts_reply=partial(self._predicts_reply, action.selection),
        )
        steps = substitute(op, value_of, in_scope=True)._steps(place)
        return [narrowed(step, action) for step in steps]

    def _donor_read(self, origin: Origin, action: Action, donors: Any, elsewhere: str | None = None) -> Ref:
        """Ask another run for the action's own tokens, perhaps at another site."""
        follows = origin.is_step and action.selection.takes_generated
        donor = self._donor(donors if isinstance(donors, Run) else Run(donors), origin.layer, follows)
        with blamed_on("in the donors' model"):
            names = donor._expand(action.site.name if elsewhere is None else elsewhere)
        site = donor.anatomy.sites[names[0]]
        is_alike = all(getattr(site, name) == getattr(action.site, name) for name in ("space", "width", "heads"))
        if len(names) > 1 or not is_alike:
            where = elsewhere or f"{site.name} of {donor.anatomy.name}"
            raise ValueError(f"the donors' site must be one with the same tokens and width, and {where} is not.")
        refuse_unreachable(site, False, donor.anatomy)

        selection = self.context.selection(
            action.selection,
            role="step" if origin.is_step else "read",
            windowed=action.selection.keys is not None and site.windowed,
            needs_image=site.needs_image,
            has_own_columns=False,
        )
        request = (site.name, selection, action.heads, action.neurons)
        if request not in donor.requests:
            read = replace(action, site=site, selection=selection, steps=[], outcome=None, source=None, standing=False)
            donor.requests[request] = replace(self._as_request(read), mirrors=True, number=-1)
        return Ref(donor.requests[request].key)

    def _baseline(self, origin: Origin, action: Action, baseline: Baseline) -> Ref:
        """Ask the run without this layer's edits for a Baseline's read."""
        if baseline.read is None:
            return self._donor_read(origin, action, Run())
        # Where the read has no generated tokens, its one value serves every step.
        in_llm = any(self.anatomy.sites[name].space == "llm" for name in self._expand(baseline.read.site))
        is_step = origin.is_step and in_llm and self._foresight.takes_generated(baseline.read.tokens, False)
        return Ref(self._donor(Run(), origin.layer, is_step)._requested(baseline.read, is_step).key)

    def _requested(self, read: Read, is_step: bool) -> Action:
        """Compile a Baseline's read into this run."""
        if (read, is_step) in self.requests:
            return self.requests[read, is_step]
        outcome = None
        read_alone = read
        if isinstance(read, Grad):
            outcome = self._requested(read.of.read, is_step=False)
            read_alone = read._from_fields(**read._field_values() | {"of": outcome.key})
        origin = Origin((0,), "of the Baseline", len(self.layers), is_step)
        action, *others = self.actions(origin, read_alone)
        if others:
            raise ValueError(f"a Baseline needs a read of one site, and that read has {1 + len(others)}.")
        if action.learns:
            raise ValueError("a Baseline is a fixed point of comparison, so it cannot have learned arguments.")
        if outcome and self.order[outcome.site.name] < self.order[action.site.name]:
            raise ValueError(f"its outcome is read earlier, at {outcome.site.name}, so it cannot depend on it.")
        if self._foresight.generates:
            # The generated text may lack the tokens of a read that this one depends on.
            keys = [*action.references, action.outcome]
            sources = [one.selection for one in self.requests.values() if one.key in keys and not one.mirrors]
            if sources and not is_step:
                action = replace(action, selection=self.context.selection(action.selection, requires=tuple(sources)))
        is_single = action.selection.tokens._single or action.site.space == "pooled"
        self.requests[read, is_step] = self._as_request(replace(action, squeezed=is_single))
        return self.requests[read, is_step]

    def _as_request(self, read: Action) -> Action:
        """Give a read the name and the key under which another run finds it."""
        number = next(self.context.numbers)
        return replace(read, read=f"donors {number}", key=f"donors {number}@", number=number, is_donor=True)

    def _donor(self, run: Run, layer: int, takes_steps: bool) -> Compiler:
        """Return the run that a node of that layer means, for a read that `takes_steps` or for any other."""
        follows = takes_steps and self._foresight.generates
        if run.model is None:
            anatomy = self.anatomy
            layers = self.layers[:layer]
        else:
            anatomy = self.context.others[id(run.model)]
            layers = anatomy.options.edit_layers
        if run.graph is not None and run.graph.edits:
            layers = (*layers, edits_alone(run.graph, "the run's {}"))
        feed = self.context.feed_of(anatomy, self.feed.data if run.data is None else run.data)
        for donor in self._donors:
            has_same_rows = donor.feed is feed and donor.recipient is self.feed
            if has_same_rows and donor.layers == layers and donor.follows == follows:
                return donor
        donor = Compiler(self.context, self._donors, feed, layers, self.feed, follows)
        self._donors.append(donor)
        return donor


def named_nodes(graph: Graph) -> list[tuple[str | None, Node]]:
    return [*((None, edit) for edit in graph.edits), *graph.named_reads]


def _split_at_lens(op: Op | None) -> tuple[tuple[Op, ...], tuple[Op, ...]]:
    """Return the ops up to and including a lens, which are none if there is no lens, and the rest."""
    if op is None:
        return (), ()
    ops = op.ops if isinstance(op, Chain) else (op,)
    end = next((number + 1 for number, one in enumerate(ops) if isinstance(one, Lens)), 0)
    return ops[:end], ops[end:]


def _any_row_predicts_reply(feed: Feed, known: Known, selection: Selection) -> bool:
    return any(Picker(feed, row, known).predicts_reply(selection) for row in range(len(feed)))
