"""Arrange a graph's points into passes, so that what they have in common runs once. No pixels are needed for that.

Points with the same edits are one *branch*. What all branches do before they part is the *trunk*, which runs first and
keeps checkpoints. Each branch then takes over at its *fork*, the last site of the residual stream before its own first
edit, and branches that fit the memory budget together are further rows of one pass.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from vlmscope.anatomy import Anatomy, Shortcuts, Site
from vlmscope.engine.compile.actions import Action, Point, last_edit
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.compile.selection import Selection
from vlmscope.graph import Read
from vlmscope.graph.selector import All

# What the image encoder and `generate` return are planned as two more reads.
FEATURES = Site("features", "projector", "", "output")
TEXT = Site("text", "llm", "", "output")
UNEDITED = "features#"
_NO_TOKENS = Selection("", All(), None, False, False)
_LONGEST_TAIL = 2 / 3
"""As a share of the prompt. Joining keys, and the mask that it takes, cost more than a longer tail would save."""
_KEYS_PER_TOKEN = 8
"""About so many tokens' keys and values in one block take the memory of one token's activations."""


@dataclass(frozen=True, eq=False)
class Stage:
    """What runs over the same inputs: the image encoder, the LLM on its features, or the whole model."""

    points: dict[str | None, list[Point]]
    """By the key of the image features that they start from, if any."""
    forks: list[Site]
    from_pixels: bool
    images_only: bool = False
    generation: Generation | None = None

    @property
    def keys(self) -> list[str]:
        actions = (action for points in self.points.values() for point in points for action in point)
        return list(dict.fromkeys(action.key for action in actions if not action.is_edit))


@dataclass(frozen=True, eq=False)
class Branch:
    actions: list[Action]
    features: str | None
    fork: Site | None = None
    tail: int = 0
    """If not 0, it needs only so many tokens at the end of the prompt, and takes the others' keys from the trunk."""

    @property
    def until(self) -> Site:
        return self.actions[-1].site


@dataclass(frozen=True)
class PassPlan:
    branches: list[Branch]
    until: Site
    keeps: tuple[Site, ...] = ()
    """The checkpoints that a trunk keeps."""
    records: bool = False
    """Whether a trunk keeps its keys and values."""
    tokens: float = 0
    """How much of the budget its branches take for each sample."""


@dataclass(frozen=True)
class Tree:
    """A trunk, if one has to run, and the passes of its branches."""

    passes: list[PassPlan]
    cached: bool = False
    """Whether its trunk is the unedited one that the model's cache keeps."""


@dataclass(frozen=True)
class Held:
    """What the cache has of a batch's unedited trunk."""

    checkpoints: frozenset[str] = frozenset()
    blocks: int = 0
    """How many of the LLM's first blocks have their keys and values."""


def pseudo_read(site: Site, point: Point) -> Action:
    """Of the features or the text that a point leads to."""
    return Action(site, _NO_TOKENS, (), (), [], 0, Read(site.name), site.name, f"{site.name}#{last_edit(point)}")


class Planner:
    """`tails` is as in `RunTables`, and `length` is the most tokens that the last tower gets."""

    def __init__(self, anatomy: Anatomy, shortcuts: Shortcuts, tails: dict[Selection, int], length: int) -> None:
        self.shortcuts = shortcuts
        self.tails = tails
        self.length = length
        self.order: dict[str, float] = {name: position for position, name in enumerate(anatomy.sites)}
        self.blocks: dict[Site, float] = {}
        """Where each block begins among the sites."""
        for name, position in self.order.items():
            block = anatomy.sites[name].block
            if block:
                self.blocks.setdefault(anatomy.sites[block], position - 0.25)
        self.order |= {FEATURES.name: self.order.get("llm.embed", 0) - 0.5, TEXT.name: len(self.order)}
        self._blocks_run: dict[tuple[str | None, str], list[Site]] = {}

    def stages(
        self, points: list[Point], has_image: bool, generation: Generation | None, gives_unedited: bool
    ) -> list[Stage]:
        """With `gives_unedited`, the run also makes the unedited image features, for a later one."""
        if generation:
            points = [[*point, pseudo_read(TEXT, point)] for point in points]
        if not self.shortcuts.shares:
            return [Stage({None: points}, [], has_image, generation=generation)]
        points = [_without_idle_end(point) for point in points]
        vision, llm = ([site for site in self.shortcuts.forks if site.space == space] for space in ("vision", "llm"))
        from_pixels = has_image and not self.shortcuts.features
        # The tokens to come need the prompt's keys in every block, so generation can resume only where those are kept.
        if generation and (from_pixels or not (self.shortcuts.records and generation.plain_cache)):
            llm = []
        if from_pixels or not has_image:
            return [Stage({None: points}, vision * has_image + llm, has_image, generation=generation)]

        images = []
        prompts: dict[str | None, list[Point]] = {}
        for point in points:
            images.append([action for action in point if not action.in_llm])
            rest = point[len(images[-1]) :]
            if rest:
                images[-1].append(pseudo_read(FEATURES, images[-1]))
                prompts.setdefault(images[-1][-1].key, []).append(rest)
        if gives_unedited:
            images.append([pseudo_read(FEATURES, [])])
        first = Stage({None: images}, vision, from_pixels=True, images_only=True)
        return [first, Stage(prompts, llm, from_pixels=False, generation=generation)] if prompts else [first]

    def trees(self, stage: Stage, tokens: float, held: Held | None) -> list[Tree]:
        """`tokens` is how many a pass may hold for each sample. `held` is None if nothing is to be cached."""
        if not self.shortcuts.shares:
            return [Tree([PassPlan([Branch(point, None)], point[-1].site) for point in stage.points[None] if point])]
        generation = stage.generation
        budget = tokens if self.shortcuts.stacks and (generation is None or generation.stacks) else 0
        trees = []
        unforked = []
        for features, points in stage.points.items():
            branches = [Branch(actions, features) for actions in self._merged(points)]
            caches = held is not None and features in (None, UNEDITED)
            trunk, branches = self._split(branches, stage, caches)
            unforked += [branch for branch in branches if not branch.fork]
            if trunk is None:
                continue
            caches = caches and bool(trunk.keeps) and not last_edit(trunk.branches[0].actions)
            joining: list[Branch] = []
            alone: list[Branch] = []
            for branch in (branch for branch in branches if branch.fork):
                (joining if branch.fork and branch.fork.space == self.shortcuts.stackable else alone).append(branch)
            passes = self._resumed(trunk, stage, held) if held and caches else [trunk]
            passes += self._stacked(joining, budget, generation) + self._stacked(alone, 0, generation)
            trees.append(Tree(passes, caches))
        # These are stacked by repeating the inputs, which must not repeat the work on their pixels.
        return [*trees, Tree(self._stacked(unforked, 0 if stage.from_pixels else budget, generation))]

    def blocks_run(self, fork: Site | None, until: Site) -> list[Site]:
        span = (fork.name if fork else None, until.name)
        if span not in self._blocks_run:
            after = self._position(fork)
            end = self._position(until)
            self._blocks_run[span] = [block for block, start in self.blocks.items() if after < start <= end]
        return self._blocks_run[span]

    def _merged(self, points: list[Point]) -> list[list[Action]]:
        """Points that differ only in their reads need one branch."""
        merged: dict[str, list[Action]] = {}
        for point in filter(None, points):
            merged.setdefault(last_edit(point), []).extend(point)
        return [self._in_order(actions) for actions in merged.values()]

    def _split(self, branches: list[Branch], stage: Stage, caches: bool) -> tuple[PassPlan | None, list[Branch]]:
        """Even a lone branch parts from an unedited trunk if that is cached, since the next call can take it up."""
        if not branches or (len(branches) == 1 and not caches):
            return None, branches
        keys = [{action.key for action in branch.actions} for branch in branches]
        common = set.intersection(*keys) if len(branches) > 1 else set()

        shared = []
        parted = []
        for branch in branches:
            first = self._first_own(branch, common, stage, is_alone=len(branches) == 1)
            at = -1 if first is None else self._position(branch.actions[first].site)
            fork = next((site for site in reversed(stage.forks) if self._position(site) <= at), None)
            if first is None and len(branches) > 1:
                shared += branch.actions
            elif fork is None:
                parted.append(branch)
            else:
                before = [a for a in branch.actions[:first] if self._position(a.site) <= self._position(fork)]
                # A deepstack projector lies outside the blocks that are skipped, so it runs again.
                again = [a for a in before if a.is_edit and (a.site.space, fork.space) == ("projector", "vision")]
                shared += before
                parted.append(replace(branch, actions=again + branch.actions[len(before) :], fork=fork))

        keeps = tuple(dict.fromkeys(branch.fork for branch in parted if branch.fork))
        if not shared and not keeps:
            return None, parted
        until = self._last([*keeps, *(action.site for action in shared)])
        records = stage.generation is not None and until.space == "llm"
        trunk = PassPlan([Branch(self._in_order(shared), branches[0].features)], until, keeps, records)
        if self.shortcuts.prefix:
            trunk, parted = self._with_prefix(trunk, parted, uses=2 if caches else 1)
        if len(branches) == 1 and not self.blocks_run(None, trunk.until):
            return None, branches  # There is no work to remember.
        return trunk, parted

    def _first_own(self, branch: Branch, common: set[str], stage: Stage, is_alone: bool) -> int | None:
        """The place of the first action that the trunk cannot do for it."""
        for place, action in enumerate(branch.actions):
            if (
                (action.is_edit and action.key not in common)
                or action.is_tracked
                or action.is_drop  # Every later block must be told of it.
                or (stage.generation and action.in_llm)
            ):
                return place
        # A lone branch of reads is worth a checkpoint if that lies late.
        site = branch.actions[0].site
        blocks = [
            start for block, start in self.blocks.items() if block.space == site.space == self.shortcuts.stackable
        ]
        return 0 if is_alone and blocks and self._position(site) > blocks[len(blocks) // 2] else None

    def _with_prefix(self, trunk: PassPlan, branches: list[Branch], uses: int) -> tuple[PassPlan, list[Branch]]:
        """Leave the tokens before each branch's first to the trunk, if that saves more than a longer trunk costs."""
        cut = []
        saved = 0
        ends = [trunk.until]
        for branch in branches:
            tail = max(self.tails.get(action.selection, 1) for action in branch.actions)
            if branch.fork and branch.fork.space == "llm" and tail <= _LONGEST_TAIL * self.length:
                blocks = self.blocks_run(branch.fork, branch.until)
                saved += (self.length - tail) * len(blocks)
                ends += blocks[-1:]
                branch = replace(branch, tail=tail)
            cut.append(branch)
        until = self._last(ends)
        if uses * saved <= self.length * len(self.blocks_run(trunk.until, until)):
            return trunk, branches
        return replace(trunk, until=until, records=True), cut

    def _resumed(self, trunk: PassPlan, stage: Stage, held: Held) -> list[PassPlan]:
        """What is left of a trunk beyond what the cache holds, if anything is."""
        (branch,) = trunk.branches
        keeps = tuple(site for site in trunk.keeps if site.name not in held.checkpoints)
        recorded = [block for block in self.blocks_run(None, trunk.until) if block.space == "llm" and trunk.records]
        lacking = recorded[held.blocks :]
        needed = [*keeps, *(action.site for action in branch.actions), *lacking]
        if not needed:
            return []
        first = min([*map(self._position, needed), *(self.blocks[block] for block in lacking[:1])])
        forks = [site for site in stage.forks if site.name in held.checkpoints and self._position(site) <= first]
        resumed = replace(branch, fork=forks[-1] if forks else None)
        return [PassPlan([resumed], self._last(needed), keeps, records=bool(lacking))]

    def _stacked(self, branches: list[Branch], tokens: float, generation: Generation | None) -> list[PassPlan]:
        """Branches go together if they end at one site and are of much the same length."""

        def tail(branch: Branch) -> int:
            return branch.tail or self.length

        def weight(longest: Branch) -> float:
            if generation:
                return self.length + generation.steps
            return tail(longest) + (self.length - tail(longest)) / _KEYS_PER_TOKEN

        stacks: list[list[Branch]] = []
        for branch in sorted(branches, key=lambda b: (self._position(b.until), -tail(b), self._position(b.fork))):
            alike = stacks and branch.until == stacks[-1][0].until and 2 * tail(branch) > tail(stacks[-1][0])
            if alike and weight(stacks[-1][0]) * (len(stacks[-1]) + 1) <= tokens:
                stacks[-1].append(branch)
            else:
                stacks.append([branch])
        plans = []
        for stack in stacks:
            ordered = sorted(stack, key=lambda branch: self._position(branch.fork))
            if generation:  # It keeps a KV cache for all its rows, so none can join later than the others.
                ordered = [replace(branch, fork=ordered[0].fork) for branch in ordered]
            plans.append(PassPlan(ordered, stack[0].until, tokens=weight(stack[0]) * len(stack)))
        return plans

    def _position(self, site: Site | None) -> float:
        return self.order[site.name] if site else -1

    def _in_order(self, actions: Iterable[Action]) -> list[Action]:
        distinct = {action.key: action for action in actions}.values()
        return sorted(distinct, key=lambda action: (self.order[action.site.name], action.turn, action.number))

    def _last(self, sites: list[Site]) -> Site:
        return max(sites, key=self._position)


def _without_idle_end(point: Point) -> Point:
    """A sweep may move an edit past the last read."""
    return point[: max((place + 1 for place, action in enumerate(point) if not action.is_edit), default=0)]
