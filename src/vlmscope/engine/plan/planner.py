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
    """The sites at which one of its passes can take over from another."""
    from_pixels: bool
    images_only: bool = False
    generation: Generation | None = None

    @property
    def keys(self) -> list[str]:
        actions = (action for points in self.points.values() for point in points for action in point)
        return list(dict.fromkeys(action.key for action in actions if not action.is_edit))


@dataclass(frozen=True, eq=False)
class Branch:
    """The work of all the points that have the same edits."""

    actions: list[Action]
    features: str | None
    """The key of the image features that it starts from."""
    fork: Site | None = None
    """Where it takes over from the trunk. With None it runs from the start."""
    tail: int = 0
    """If not 0, it needs only so many tokens at the end of the prompt, and takes the others' keys from the trunk."""

    @property
    def until(self) -> Site:
        return self.actions[-1].site


@dataclass(frozen=True)
class PassPlan:
    """One call of the model, with a row for each branch and sample."""

    branches: list[Branch]
    until: Site
    """The last site that it must reach."""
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
    """Return an action that reads the image features or the text that a point's edits lead to."""
    key = f"{site.name}#{last_edit(point)}"
    return Action(site, _NO_TOKENS, (), (), [], 0, Read(site.name), site.name, key)


class Planner:
    """It plans for one model, and sees no sample.

    `tails` says for each selection how many tokens at the end of a prompt it needs. `length` is the most tokens that
    the last tower gets.
    """

    def __init__(self, anatomy: Anatomy, shortcuts: Shortcuts, tails: dict[Selection, int], length: int) -> None:
        self.shortcuts = shortcuts
        self.tails = tails
        self.length = length
        self.order: dict[str, float] = {name: position for position, name in enumerate(anatomy.sites)}
        """Each site's position in a forward pass. What is no site of the model lies between two whole numbers."""
        self.blocks: dict[Site, float] = {}
        """The position at which each block begins, which is just before its first site."""
        for name, position in self.order.items():
            block = anatomy.sites[name].block
            if block:
                self.blocks.setdefault(anatomy.sites[block], position - 0.25)
        # The image features are finished just before the LLM begins, and the text after all else.
        self.order |= {FEATURES.name: self.order.get("llm.embed", 0) - 0.5, TEXT.name: len(self.order)}
        self._blocks_run: dict[tuple[str | None, str], list[Site]] = {}

    def stages(
        self, points: list[Point], has_image: bool, generation: Generation | None, gives_unedited: bool
    ) -> list[Stage]:
        """Divide the points' work between the image encoder and the LLM, or return one stage for the whole model.

        With `gives_unedited`, the encoder also makes the unedited image features, which a later run needs.
        """
        if generation:
            points = [[*point, pseudo_read(TEXT, point)] for point in points]
        if not self.shortcuts.shares:
            return [Stage({None: points}, [], has_image, generation=generation)]

        points = [_without_idle_end(point) for point in points]
        vision_forks = [site for site in self.shortcuts.forks if site.space == "vision"]
        llm_forks = [site for site in self.shortcuts.forks if site.space == "llm"]
        encodes_apart = has_image and bool(self.shortcuts.features)
        from_pixels = has_image and not encodes_apart
        # The tokens to come need the prompt's keys in every block, so generation can resume only where those are kept.
        if generation and (from_pixels or not (self.shortcuts.records and generation.plain_cache)):
            llm_forks = []
        if not encodes_apart:
            forks = vision_forks + llm_forks if has_image else llm_forks
            return [Stage({None: points}, forks, from_pixels, generation=generation)]

        encoder_points: list[Point] = []
        llm_points: dict[str | None, list[Point]] = {}
        for point in points:
            before_llm = [action for action in point if not action.in_llm]
            in_llm = point[len(before_llm) :]
            if in_llm:
                features = pseudo_read(FEATURES, before_llm)
                before_llm.append(features)
                llm_points.setdefault(features.key, []).append(in_llm)
            encoder_points.append(before_llm)
        if gives_unedited:
            encoder_points.append([pseudo_read(FEATURES, [])])

        stages = [Stage({None: encoder_points}, vision_forks, from_pixels=True, images_only=True)]
        if llm_points:
            stages.append(Stage(llm_points, llm_forks, from_pixels=False, generation=generation))
        return stages

    def trees(self, stage: Stage, tokens: float, held: Held | None) -> list[Tree]:
        """Return a stage's passes: a tree for each trunk, and a last one for the branches that share no work.

        `tokens` is how many a pass may hold for each sample. `held` is what the cache already has of the unedited
        trunk, or None if nothing is to be cached.
        """
        if not self.shortcuts.shares:
            return [Tree([PassPlan([Branch(point, None)], point[-1].site) for point in stage.points[None] if point])]

        generation = stage.generation
        can_stack = self.shortcuts.stacks and (generation is None or generation.stacks)
        budget = tokens if can_stack else 0
        trees: list[Tree] = []
        unforked: list[Branch] = []
        for features, points in stage.points.items():
            branches = [Branch(actions, features) for actions in self._merge_equal_edits(points)]
            may_cache = held is not None and features in (None, UNEDITED)
            trunk, branches = self._split_off_trunk(branches, stage, may_cache)
            unforked += [branch for branch in branches if not branch.fork]
            if trunk is None:
                continue

            is_cached = may_cache and bool(trunk.keeps) and not last_edit(trunk.branches[0].actions)
            passes = self._uncached_part(trunk, stage, held) if held and is_cached else [trunk]
            # Rows can join a pass midway in only one tower. A branch that forks in the other gets a pass of its own.
            stackable = [one for one in branches if one.fork and one.fork.space == self.shortcuts.stackable]
            solitary = [one for one in branches if one.fork and one.fork.space != self.shortcuts.stackable]
            passes += self._stack_into_passes(stackable, budget, generation)
            passes += self._stack_into_passes(solitary, 0, generation)
            trees.append(Tree(passes, is_cached))

        # These are stacked by repeating the inputs, which must not repeat the work on their pixels.
        unforked_budget = 0 if stage.from_pixels else budget
        return [*trees, Tree(self._stack_into_passes(unforked, unforked_budget, generation))]

    def blocks_run(self, fork: Site | None, until: Site) -> list[Site]:
        """Return the blocks that a pass enters if it takes over at `fork`, or at the start, and stops at `until`."""
        span = (fork.name if fork else None, until.name)
        if span not in self._blocks_run:
            after = self._position(fork)
            end = self._position(until)
            self._blocks_run[span] = [block for block, start in self.blocks.items() if after < start <= end]
        return self._blocks_run[span]

    def _merge_equal_edits(self, points: list[Point]) -> list[list[Action]]:
        """Return the actions of each branch. Points that differ only in their reads need just one."""
        by_edits: dict[str, list[Action]] = {}
        for point in filter(None, points):
            by_edits.setdefault(last_edit(point), []).extend(point)
        return [self._in_model_order(actions) for actions in by_edits.values()]

    def _split_off_trunk(
        self, branches: list[Branch], stage: Stage, may_cache: bool
    ) -> tuple[PassPlan | None, list[Branch]]:
        """Return the pass that does what the branches have in common, if there is any, and what is left of each.

        Even a lone branch parts from an unedited trunk if that is cached, since the next call can take it up.
        """
        is_alone = len(branches) == 1
        if not branches or (is_alone and not may_cache):
            return None, branches
        keys_by_branch = [{action.key for action in branch.actions} for branch in branches]
        common_keys = set() if is_alone else set.intersection(*keys_by_branch)

        trunk_actions: list[Action] = []
        remaining: list[Branch] = []
        for branch in branches:
            first_own = self._first_own_action(branch, common_keys, stage, is_alone)
            parts_at = -1 if first_own is None else self._position(branch.actions[first_own].site)
            fork = next((site for site in reversed(stage.forks) if self._position(site) <= parts_at), None)
            if first_own is None and not is_alone:
                # The trunk can do all that this branch does.
                trunk_actions += branch.actions
            elif fork is None:
                remaining.append(branch)
            else:
                shared = [one for one in branch.actions[:first_own] if self._position(one.site) <= self._position(fork)]
                # A deepstack projector lies outside the blocks that are skipped, so its edits are made again.
                is_in_vision = fork.space == "vision"
                repeated = [one for one in shared if is_in_vision and one.is_edit and one.site.space == "projector"]
                trunk_actions += shared
                remaining.append(replace(branch, actions=repeated + branch.actions[len(shared) :], fork=fork))

        checkpoints = tuple(dict.fromkeys(branch.fork for branch in remaining if branch.fork))
        if not trunk_actions and not checkpoints:
            return None, remaining
        until = self._last([*checkpoints, *(action.site for action in trunk_actions)])
        keeps_keys = stage.generation is not None and until.space == "llm"
        trunk_branch = Branch(self._in_model_order(trunk_actions), branches[0].features)
        trunk = PassPlan([trunk_branch], until, checkpoints, keeps_keys)
        if self.shortcuts.prefix:
            # A cached trunk is taken to serve one more call.
            trunk, remaining = self._share_prefix(trunk, remaining, uses=2 if may_cache else 1)
        if is_alone and not self.blocks_run(None, trunk.until):
            return None, branches  # There is no work to remember.
        return trunk, remaining

    def _first_own_action(self, branch: Branch, common_keys: set[str], stage: Stage, is_alone: bool) -> int | None:
        """Return the index of the branch's first action that a trunk cannot do for it, or None if it can do all."""
        for index, action in enumerate(branch.actions):
            is_own_edit = action.is_edit and action.key not in common_keys
            is_part_of_decoding = stage.generation is not None and action.in_llm
            # A gradient needs its own pass's graph, and every later block must be told of a dropped token.
            if is_own_edit or is_part_of_decoding or action.is_tracked or action.is_drop:
                return index

        # A lone branch of reads is worth a checkpoint if that lies in the later half of its tower.
        site = branch.actions[0].site
        if not is_alone or site.space != self.shortcuts.stackable:
            return None
        starts = [start for block, start in self.blocks.items() if block.space == site.space]
        return 0 if starts and self._position(site) > starts[len(starts) // 2] else None

    def _share_prefix(self, trunk: PassPlan, branches: list[Branch], uses: int) -> tuple[PassPlan, list[Branch]]:
        """Cut the branches down to the last tokens of the prompt, and leave the earlier tokens to the trunk.

        The trunk must then go on as far as any such branch does, and keep its keys and values. If that costs more than
        the branches save over so many `uses`, both are returned as they were.
        """
        shortened: list[Branch] = []
        saving = 0
        trunk_ends = [trunk.until]
        for branch in branches:
            tail = max(self.tails.get(action.selection, 1) for action in branch.actions)
            if branch.fork and branch.fork.space == "llm" and tail <= _LONGEST_TAIL * self.length:
                blocks = self.blocks_run(branch.fork, branch.until)
                saving += (self.length - tail) * len(blocks)
                trunk_ends += blocks[-1:]
                branch = replace(branch, tail=tail)
            shortened.append(branch)

        # Both are counted in tokens times blocks.
        until = self._last(trunk_ends)
        cost = self.length * len(self.blocks_run(trunk.until, until))
        if uses * saving <= cost:
            return trunk, branches
        return replace(trunk, until=until, records=True), shortened

    def _uncached_part(self, trunk: PassPlan, stage: Stage, held: Held) -> list[PassPlan]:
        """Return the pass that makes what the cache lacks of a trunk, or no pass if it lacks nothing."""
        (branch,) = trunk.branches
        new_checkpoints = tuple(site for site in trunk.keeps if site.name not in held.checkpoints)
        llm_blocks = [block for block in self.blocks_run(None, trunk.until) if block.space == "llm"]
        without_keys = llm_blocks[held.blocks :] if trunk.records else []
        needed = [*new_checkpoints, *(action.site for action in branch.actions), *without_keys]
        if not needed:
            return []

        # The pass takes over at the last cached checkpoint before anything that it needs.
        earliest = min(map(self._position, needed))
        if without_keys:
            earliest = min(earliest, self.blocks[without_keys[0]])
        forks = [site for site in stage.forks if site.name in held.checkpoints and self._position(site) <= earliest]
        resumed = replace(branch, fork=forks[-1] if forks else None)
        return [PassPlan([resumed], self._last(needed), new_checkpoints, records=bool(without_keys))]

    def _stack_into_passes(
        self, branches: list[Branch], tokens: float, generation: Generation | None
    ) -> list[PassPlan]:
        """Make branches the rows of as few passes as hold so many `tokens` for each sample.

        Branches go together if they end at one site, and each has more than half the tokens of the longest.
        """

        def token_count(branch: Branch) -> int:
            return branch.tail or self.length

        def row_cost(longest: Branch) -> float:
            """Return a row's cost in tokens. It is padded to the longest, and holds the keys of those it leaves out."""
            if generation:
                return self.length + generation.steps
            return token_count(longest) + (self.length - token_count(longest)) / _KEYS_PER_TOKEN

        def fits(branch: Branch, stack: list[Branch]) -> bool:
            longest = stack[0]
            is_alike = branch.until == longest.until and 2 * token_count(branch) > token_count(longest)
            return is_alike and row_cost(longest) * (len(stack) + 1) <= tokens

        def by_end_and_length(branch: Branch) -> tuple[float, int, float]:
            return self._position(branch.until), -token_count(branch), self._position(branch.fork)

        stacks: list[list[Branch]] = []
        for branch in sorted(branches, key=by_end_and_length):
            if stacks and fits(branch, stacks[-1]):
                stacks[-1].append(branch)
            else:
                stacks.append([branch])

        passes = []
        for stack in stacks:
            rows = sorted(stack, key=lambda branch: self._position(branch.fork))
            if generation:
                # It keeps a KV cache for all its rows, so none can join later than the others.
                rows = [replace(branch, fork=rows[0].fork) for branch in rows]
            passes.append(PassPlan(rows, stack[0].until, tokens=row_cost(stack[0]) * len(stack)))
        return passes

    def _position(self, site: Site | None) -> float:
        """Return when a pass reaches the site. None stands for its start."""
        return self.order[site.name] if site else -1

    def _in_model_order(self, actions: Iterable[Action]) -> list[Action]:
        """Return each distinct action once, in the order in which a pass does them."""
        distinct = {action.key: action for action in actions}.values()
        return sorted(distinct, key=lambda action: (self.order[action.site.name], action.turn, action.number))

    def _last(self, sites: list[Site]) -> Site:
        return max(sites, key=self._position)


def _without_idle_end(point: Point) -> Point:
    """Drop the edits after a point's last read, where a sweep of sites may have moved them."""
    reads = [index for index, action in enumerate(point) if not action.is_edit]
    return point[: reads[-1] + 1] if reads else []
