"""Arrange a graph's points into passes, so that what they have in common runs once. No pixels are needed for that.

Points with the same edits are one *lane*. What all lanes do before they part is the *trunk*, which runs first and keeps
its activations. Each lane then takes over at its *fork*, the last site of the residual stream before its own first
edit, and lanes that fit the memory budget together are further rows of one pass.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from vlmscope.anatomy import Anatomy, Shortcuts, Site
from vlmscope.engine.actions import Action, Selection, last_edit
from vlmscope.engine.generation import Generation
from vlmscope.engine.survey import Survey
from vlmscope.graph import Read
from vlmscope.graph.selector import All

# What the image encoder and `generate` return are planned as two more reads.
FEATURES = Site("features", "projector", "", "features")
TEXT = Site("text", "llm", "", "text")
UNEDITED = "features#"
_KEYS_PER_TOKEN = 8
"""About so many tokens' keys and values in one block take the memory of one token's activations."""


@dataclass(frozen=True)
class Lane:
    actions: list[Action]
    features: str | None = None
    """The key of the image features that it starts from, if not from pixels."""
    fork: Site | None = None
    tail: int = 0
    """If not 0, it needs only so many tokens at the end of the prompt, and takes the others' keys from the trunk."""

    @property
    def until(self) -> Site:
        return self.actions[-1].site


@dataclass(frozen=True)
class Outline:
    """One pass."""

    lanes: list[Lane]
    until: Site
    keeps: tuple[Site, ...] = ()
    """The forks that a trunk keeps."""
    prefix: bool = False
    """Whether a trunk keeps its keys and values."""
    tokens: float = 0
    """How much of the budget its lanes take for each sample."""


@dataclass(frozen=True)
class Stage:
    """Passes over the same inputs."""

    outlines: list[Outline]
    encodes: bool
    """Whether its passes start from pixels."""
    images_only: bool = False

    @property
    def keys(self) -> list[str]:
        actions = (action for outline in self.outlines for lane in outline.lanes for action in lane.actions)
        return list(dict.fromkeys(action.key for action in actions if action.read is not None))


def pseudo_read(site: Site, actions: list[Action]) -> Action:
    """Of the features or the text that these actions lead to."""
    read = Read(site.name)
    return Action(Selection(site, All(), None, None), [], 0, read, site.name, key=f"{site.name}#{last_edit(actions)}")


class Planner:
    def __init__(self, anatomy: Anatomy, shortcuts: Shortcuts, survey: Survey) -> None:
        self.shortcuts, self.tails = shortcuts, survey.tails
        self.order: dict[str, float] = {name: position for position, name in enumerate(anatomy.sites)}
        self.order |= {FEATURES.name: self.order.get("llm.embed", 0) - 0.5, TEXT.name: len(self.order)}
        self.blocks = {site: self._start(name) for name, site in anatomy.sites.items() if _is_block(name)}
        """Where each block begins among the sites."""
        self.length = max(tokens[anatomy.towers[-1]] for tokens in survey.tokens)

    def stages(
        self, points: list[list[Action]], has_image: bool, tokens: float, generation: Generation | None = None
    ) -> list[Stage]:
        """`tokens` is how many a pass may hold for each sample."""
        if generation:
            points = [[*actions, pseudo_read(TEXT, actions)] for actions in points]
        if not self.shortcuts.shares:
            return [Stage([Outline([Lane(actions)], actions[-1].site) for actions in points if actions], has_image)]
        points = [_without_idle_end(actions) for actions in points]
        forks = {space: [site for site in self.shortcuts.forks if site.space == space] for space in ("vision", "llm")}
        if not (has_image and self.shortcuts.features):
            both = forks["vision"] * has_image + forks["llm"]
            return [Stage(self._passes({None: points}, both, tokens, generation, copies=not has_image), has_image)]

        images, prompts = [], dict[str | None, list[list[Action]]]()
        for actions in points:
            images.append([action for action in actions if action.site.space != "llm"])
            if rest := actions[len(images[-1]) :]:
                images[-1].append(pseudo_read(FEATURES, images[-1]))
                prompts.setdefault(images[-1][-1].key, []).append(rest)
        first = Stage(self._passes({None: images}, forks["vision"], tokens, None, copies=False), True, images_only=True)
        second = Stage(self._passes(prompts, forks["llm"], tokens, generation, copies=True), False)
        return [first, second] if prompts else [first]

    def blocks_run(self, fork: Site | None, until: Site) -> list[Site]:
        after = self.order[fork.name] if fork else -1
        return [block for block, start in self.blocks.items() if after < start <= self.order[until.name]]

    def _passes(
        self,
        groups: dict[str | None, list[list[Action]]],
        forks: list[Site],
        tokens: float,
        generation: Generation | None,
        copies: bool,
    ) -> list[Outline]:
        """With `copies`, lanes that start from the beginning can be stacked by repeating the inputs."""
        stacks = self.shortcuts.stacks and (generation is None or generation.stacks)
        steps = generation.steps if generation else None
        outlines, unforked = [], []
        for features, points in groups.items():
            trunk, lanes = self._split([Lane(actions, features) for actions in self._merged(points)], forks, generation)
            forked = [lane for lane in lanes if lane.fork]
            unforked += [lane for lane in lanes if not lane.fork]
            outlines += [trunk] if trunk else []
            # Generation keeps a cache for every row, so it stacks only by repeating its inputs.
            joining = [lane for lane in forked if lane.fork and lane.fork.space == self.shortcuts.stackable]
            outlines += self._stacked(joining, tokens * (stacks and (copies or not generation)), steps)
            outlines += self._stacked([lane for lane in forked if all(lane is not j for j in joining)], 0, steps)
        return outlines + self._stacked(unforked, tokens * (stacks and copies), steps)

    def _merged(self, points: list[list[Action]]) -> list[list[Action]]:
        """Points that differ only in their reads need one lane."""
        merged: dict[str, list[Action]] = {}
        for actions in filter(None, points):
            merged.setdefault(last_edit(actions), []).extend(actions)
        return [self._in_order(actions) for actions in merged.values()]

    def _split(
        self, lanes: list[Lane], forks: list[Site], generation: Generation | None
    ) -> tuple[Outline | None, list[Lane]]:
        if len(lanes) < 2:
            return None, lanes
        common = set.intersection(*({action.key for action in lane.actions} for lane in lanes))
        if generation:
            # Every block needs every token's keys later, so generation can part only where the LLM begins.
            reuses = self.shortcuts.prefix and generation.plain_cache and lanes[0].features
            forks = [fork for fork in forks if fork.space == "vision" or (reuses and fork.port == "input")]

        shared, parted = [], []
        for lane in lanes:
            own = [a for a in lane.actions if (a.read is None and a.key not in common) or (generation and _in_llm(a))]
            earlier = [fork for fork in forks if own and self.order[fork.name] <= self.order[own[0].site.name]]
            if not own:
                shared += lane.actions
            elif not earlier:
                parted.append(lane)
            else:
                before, after = self._parted(lane.actions, own[0], earlier[-1])
                shared += before
                parted.append(replace(lane, actions=after, fork=earlier[-1]))

        keeps = tuple(dict.fromkeys(lane.fork for lane in parted if lane.fork))
        if not shared and not keeps:
            return None, parted
        until = self._last([*keeps, *(action.site for action in shared)])
        trunk = Outline([Lane(self._in_order(shared), lanes[0].features)], until, keeps)
        trunk, parted = self._with_prefix(trunk, parted) if self.shortcuts.prefix else (trunk, parted)
        if generation and lanes[0].features and not trunk.prefix:
            return None, lanes
        return trunk, parted

    def _parted(self, actions: list[Action], first_own: Action, fork: Site) -> tuple[list[Action], list[Action]]:
        """The trunk's actions and the lane's. The trunk keeps a fork as it was before any edit there."""
        at, own = self.order[fork.name], next(n for n, action in enumerate(actions) if action is first_own)
        before = [action for action in actions[:own] if self.order[action.site.name] <= at]
        # A deepstack projector lies outside the blocks that are skipped, so it runs again.
        again = [
            action
            for action in before
            if action.read is None
            and (action.site == fork or (action.site.space, fork.space) == ("projector", "vision"))
        ]
        return before, again + actions[len(before) :]

    def _with_prefix(self, trunk: Outline, lanes: list[Lane]) -> tuple[Outline, list[Lane]]:
        """Leave the tokens before each lane's first to the trunk, if that saves more than taking the trunk further."""
        cut, saved, ends = [], 0, [trunk.until]
        for lane in lanes:
            tail = max(
                self.tails.get(action.selection.tokens, 1) if action.site is not TEXT else 1 for action in lane.actions
            )
            blocks = self.blocks_run(lane.fork, lane.until)
            if lane.fork and lane.fork.space == "llm" and tail < self.length:
                saved, ends = saved + (self.length - tail) * len(blocks), ends + blocks[-1:]
                lane = replace(lane, tail=tail)
            cut.append(lane)
        until = self._last(ends)
        if saved <= self.length * len(self.blocks_run(trunk.until, until)):
            return trunk, lanes
        return replace(trunk, until=until, prefix=True), cut

    def _stacked(self, lanes: list[Lane], tokens: float, steps: int | None) -> list[Outline]:
        """Lanes go together if they end at one site and are of much the same length."""

        def tail(lane: Lane) -> int:
            return lane.tail or self.length

        def weight(stack: list[Lane]) -> float:
            longest = tail(stack[0])
            each = longest + (self.length - longest) / _KEYS_PER_TOKEN if steps is None else self.length + steps
            return each * len(stack)

        stacks: list[list[Lane]] = []
        for lane in sorted(lanes, key=lambda lane: (self.order[lane.until.name], -tail(lane), self._at(lane))):
            alike = stacks and lane.until == stacks[-1][0].until and 2 * tail(lane) > tail(stacks[-1][0])
            if alike and weight([*stacks[-1], lane]) <= tokens:
                stacks[-1].append(lane)
            else:
                stacks.append([lane])
        return [Outline(sorted(stack, key=self._at), stack[0].until, tokens=weight(stack)) for stack in stacks]

    def _at(self, lane: Lane) -> float:
        return self.order[lane.fork.name] if lane.fork else -1

    def _in_order(self, actions: Iterable[Action]) -> list[Action]:
        distinct = {action.key: action for action in actions}.values()
        return sorted(distinct, key=lambda action: (self.order[action.site.name], action.number))

    def _last(self, sites: list[Site]) -> Site:
        return max(sites, key=lambda site: self.order[site.name])

    def _start(self, block: str) -> float:
        return next(at for name, at in self.order.items() if f"{name}.".startswith(f"{block}.")) - 0.25


def _is_block(name: str) -> bool:
    tower, _, number = name.partition(".")
    return tower in ("vision", "llm") and number.isdigit()


def _in_llm(action: Action) -> bool:
    return action.site.space == "llm"


def _without_idle_end(actions: list[Action]) -> list[Action]:
    """A sweep may move an edit past the last read."""
    return actions[: max((n + 1 for n, action in enumerate(actions) if action.read is not None), default=0)]
