"""Each read over all sweep points and sites: the dimensions of its result, and how large that will be."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from vlmscope.engine.compile.actions import Action, Point, kinds_of_row, signature
from vlmscope.engine.compile.compiled import Compiled
from vlmscope.engine.compile.preflight import Preflight
from vlmscope.graph import Sweep
from vlmscope.graph.sites import is_plural
from vlmscope.ops.steps import Step, apply_steps

_LARGEST_TRIAL = 2**20


class CompiledRead:
    def __init__(
        self, name: str, points: list[Point], sweeps: list[Sweep], compiled: Compiled, preflight: Preflight
    ) -> None:
        anatomy = compiled.anatomy
        self.name = name
        self.sweeps = sweeps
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
        by_frame = {action.selection.is_relative for action in self.actions}
        if len(by_frame) > 1:
            raise ValueError(
                f"The keys of the read {name!r} go by the query's frame only at some points. Use two reads."
            )
        by_tile = preflight.tiled and any(one.site.has_keys and not one.in_llm for one in self.actions)
        self.piece_dim = "tile" if by_tile else None
        if by_frame.pop():
            self.piece_dim = "frame"
        """The dimension along which a sample has several attention matrices, if it has."""
        self.single = name in compiled.single_reads
        """Whether it takes one token at every point, and so needs no token axis."""

        if len({action.site.kind if action.site.heads else None for action in self.actions}) > 1:
            raise ValueError(f"The read {name!r} mixes head, pattern and other sites. Give each its own read.")
        self.check_names([] if self.actions[0].steps else self.actions[0].site.axes)  # An op may remove axes.
        self.sizes = self._expected_sizes(preflight)
        """Of every dimension but `sample`. None if that depends on a Ref, on a user's code or on the text."""

    @property
    def bytes_per_sample(self) -> int:
        return 0 if self.sizes is None else 4 * math.prod(self.sizes.values())

    def front(self, tiles: int) -> dict[str, int]:
        """Return the sizes of the dimensions between `sample` and those that the op leaves."""
        sizes = {sweep.name: len(sweep.values) for sweep in self.sweeps}
        return (
            sizes
            | ({"site": len(self.sites)} if self.plural else {})
            | ({self.piece_dim: tiles} if self.piece_dim else {})
        )

    def check_names(self, axes: Sequence[str]) -> None:
        taken = {"sample", *(["site"] if self.plural else []), self.piece_dim, *axes}
        clash = [sweep.name for sweep in self.sweeps if sweep.name in taken]
        if clash:
            raise ValueError(f"The read {self.name!r} has a dimension named {clash[0]!r} already. Rename the sweep.")

    def _expected_sizes(self, preflight: Preflight) -> dict[str, int] | None:
        tried: dict[object, dict[str, int] | None] = {}
        tiles = 1
        for action in {(id(action.steps), action.selection): action for action in self.actions}.values():
            if action.selection not in preflight.extents or action.selection.units is not None:
                return None
            most_tiles, tokens, keys = preflight.extents[action.selection]
            shape = (*([len(action.heads)] if action.heads else []), tokens, keys or action.width)
            tiles = max(tiles, most_tiles)
            trial = (signature(action), shape)
            if trial not in tried:
                tried[trial] = _tried_on_zeros(action, shape)
        known = [sizes for sizes in tried.values() if sizes is not None]
        if len(known) < len(tried):
            return None
        axes = [axis for axis in known[0] if axis != "token" or not self.single]
        return self.front(tiles) | {axis: max(sizes.get(axis, 1) for sizes in known) for axis in axes}


def require_one_number(read: CompiledRead) -> None:
    """Refuse an outcome or a loss that gives more, as far as can be known ahead of the run."""
    swept = {sweep.name for sweep in read.sweeps}
    sizes = {dim: size for dim, size in (read.sizes or {}).items() if dim not in swept}
    if read.piece_dim or math.prod(sizes.values()) > 1 or len(read.by_point[0]) > 1:
        raise ValueError(
            f"The read {read.name!r} must give one number for each sample to be differentiated, and gives "
            f"{sizes or 'several'}. Read one site and tile, and reduce it, as >> ops.Sum() does."
        )


def in_words(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 4)
    return f"{size / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}"


def _tried_on_zeros(action: Action, shape: tuple[int, ...]) -> dict[str, int] | None:
    if not all(shape) or any(step["custom"] or step["refs"] for step in action.steps):
        return None
    steps, *others = kinds_of_row(action.steps).values()
    if others:
        return None
    if action.selection.role == "answer":
        # From that step on, the op takes each form's log-probability.
        steps = steps[action.answer_step :]
        shape = (shape[0], 1 + int(steps[0]["args"]["answers"].max()))
    elif action.has_lens:
        steps = list(map(_without_weights, steps))
    # A large pattern is never held whole. Without values, an op that looks at them fails, and its sizes stay unknown.
    is_large = action.has_lens or (action.site.has_keys and math.prod(shape) > _LARGEST_TRIAL)
    device = "meta" if is_large else "cpu"
    try:
        applied = apply_steps(steps, torch.zeros((), device=device).expand(1, *shape), action.site.axes)
    except (ValueError, RuntimeError):
        return None  # The run will say what is wrong, and in which sample.
    return dict(zip(applied["axes"], applied["value"].shape[1:], strict=True))


def _without_weights(step: Step) -> Step:
    """Return the step, or for the lens one that gives zeros of the same shape."""

    def unembed(hidden: torch.Tensor) -> torch.Tensor:
        return hidden.new_zeros(()).expand(*hidden.shape[:-1], step["vocabulary"])

    return {**step, "args": {"unembed": unembed}} if step["vocabulary"] else step
