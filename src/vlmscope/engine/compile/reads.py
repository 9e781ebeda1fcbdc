"""Each read over all sweep points and sites: the dimensions of its result, and how large that will be."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from vlmscope.anatomy import Anatomy
from vlmscope.engine.compile.actions import Action, Point, signature
from vlmscope.engine.compile.arguments import kinds_of_row
from vlmscope.engine.compile.preflight import Preflight
from vlmscope.graph import Sweep
from vlmscope.graph.sites import is_plural
from vlmscope.ops.forms import ONE_TOKEN_ADVICE, longest
from vlmscope.ops.steps import apply_steps
from vlmscope.tokens import at, last

_LARGEST_TRIAL = 2**20


class CompiledRead:
    def __init__(
        self, name: str, points: list[Point], sweeps: list[Sweep], anatomy: Anatomy, preflight: Preflight
    ) -> None:
        self.name, self.sweeps = name, sweeps
        self.by_point = [[action for action in point if action.read == name] for point in points]
        self.actions = list(dict.fromkeys(action for point in self.by_point for action in point))
        specs = list(dict.fromkeys(action.node.site for action in self.actions))
        used = {action.site.name for action in self.actions}
        if not used:
            raise ValueError(f"The read {name!r} has no heads or neurons to read.")
        self.sites = [site for site in anatomy.expand(specs) if site in used]
        if len(specs) > 1:
            self.sites.sort(key=list(anatomy.sites).index)
        self.plural = any(map(is_plural, specs))
        self.tiled = preflight.tiled and any(one.site.has_keys and not one.in_llm for one in self.actions)
        self.single = all(one.tokens.single or one.space == "pooled" for one in {a.selection for a in self.actions})
        """Whether it takes one token at every point, and so needs no token axis."""
        self.is_scored = any(map(has_long_answers, {id(action.steps): action for action in self.actions}.values()))
        """Whether it has an answer of several tokens, and so takes passes of its own."""
        if self.is_scored and not all(_is_plain_answer(action, preflight) for action in self.actions):
            raise ValueError(
                f"The read {name!r} has an answer of several tokens, which is scored at tokens.last, by LogitDiff or "
                f"LogProbs with no other op, and not after a prefill. {ONE_TOKEN_ADVICE}"
            )

        if len({action.site.kind if action.site.heads else None for action in self.actions}) > 1:
            raise ValueError(f"The read {name!r} mixes head, pattern and other sites. Give each its own read.")
        self.check_names([] if self.actions[0].steps else self.actions[0].site.axes)  # An op may remove axes.
        self.sizes = self._expected_sizes(preflight)
        """Of every dimension but `sample`. None if that depends on a Ref or on a user's code."""

    @property
    def bytes_per_sample(self) -> int:
        return 0 if self.sizes is None else 4 * math.prod(self.sizes.values())

    def front(self, tiles: int) -> dict[str, int]:
        """The dimensions between `sample` and those that the op leaves."""
        sizes = {sweep.name: len(sweep.values) for sweep in self.sweeps}
        return sizes | ({"site": len(self.sites)} if self.plural else {}) | ({"tile": tiles} if self.tiled else {})

    def check_names(self, axes: Sequence[str]) -> None:
        taken = {"sample", *(["site"] if self.plural else []), *(["tile"] if self.tiled else []), *axes}
        if clash := [sweep.name for sweep in self.sweeps if sweep.name in taken]:
            raise ValueError(f"The read {self.name!r} has a dimension named {clash[0]!r} already. Rename the sweep.")

    def _expected_sizes(self, preflight: Preflight) -> dict[str, int] | None:
        tried: dict[object, dict[str, int] | None] = {}
        tiles = 1
        for action in {(id(action.steps), action.selection): action for action in self.actions}.values():
            most_tiles, tokens, keys = preflight.extents[action.selection]
            shape = (*([len(action.heads)] if action.heads else []), tokens, keys or action.width)
            tiles = max(tiles, most_tiles)
            if (trial := (signature(action), shape)) not in tried:
                tried[trial] = _tried_on_zeros(action, shape)
        known = [sizes for sizes in tried.values() if sizes is not None]
        if len(known) < len(tried):
            return None
        axes = [axis for axis in known[0] if axis != "token" or not self.single]
        return self.front(tiles) | {axis: max(sizes.get(axis, 1) for sizes in known) for axis in axes}


def has_long_answers(action: Action) -> bool:
    return any(step["forms"] is not None and longest(step["forms"]) > 1 for step in action.steps)


def _is_plain_answer(action: Action, preflight: Preflight) -> bool:
    tokens = action.selection.tokens
    is_at_prompt_end = tokens == last or (tokens == at(-1) and not preflight.has_responses)
    return len(action.steps) == 1 and action.steps[0]["forms"] is not None and is_at_prompt_end


def in_words(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 4)
    return f"{size / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}"


def _tried_on_zeros(action: Action, shape: tuple[int, ...]) -> dict[str, int] | None:
    if not all(shape) or any(step["custom"] or step["refs"] for step in action.steps):
        return None
    steps, *others = kinds_of_row(action.steps).values()
    if others:
        return None
    # A large pattern is never held whole. Without values, an op that looks at them fails, and its sizes stay unknown.
    device = "meta" if action.site.has_keys and math.prod(shape) > _LARGEST_TRIAL else "cpu"
    try:
        applied = apply_steps(steps, torch.zeros((), device=device).expand(1, *shape), action.site.axes)
    except (ValueError, RuntimeError):
        return None  # The run will say what is wrong, and in which sample.
    return dict(zip(applied["axes"], applied["value"].shape[1:], strict=True))
