"""Compare planned runs with plain ones. That is how a discovered model earns each shortcut, and how `check` holds a
family to them on the user's checkpoint."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope import engine, ops, tokens
from vlmscope.anatomy import Anatomy, Shortcuts
from vlmscope.anatomy.memory import OUT_OF_MEMORY
from vlmscope.anatomy.shortcuts import EARNED
from vlmscope.data import Samples
from vlmscope.data.images import noise_image
from vlmscope.graph import Edit, Graph, Read, Sweep

WORTH_A_TRIAL = 8
"""A call of fewer rows and sweep points than this takes fewer plain passes than the trial would."""
_COMPARED = 3


@ops.op(batched=True)
def scramble(hidden: Float[Tensor, "... d"], size: float) -> Float[Tensor, "... d"]:
    return hidden + size * hidden.flip(-1)


class Trial:
    """Two pictures of different sizes, with prompts of different lengths, edited early and late in each tower."""

    def __init__(self, anatomy: Anatomy, traced: Any, generates: bool) -> None:
        self._anatomy, self._traced, self._generates = copy.copy(anatomy), traced, generates
        self._anatomy.edits = Graph()
        prompts = ["What is this?", "Describe what you see in this picture, and say where it is."]
        self._data = Samples(image=[noise_image((224, 168), 0), noise_image((140, 280), 1)], prompt=prompts)
        used = [site for site in anatomy.sites.values() if site.name == site.block and not site.unused]
        vision, llm = ([site.name for site in used if site.space == tower] for tower in ("vision", "llm"))
        forks = [site.name for site in Shortcuts.possible(anatomy).forks if site.name in llm[:-1]] or llm or vision
        late = tokens.last if llm else tokens.all
        # Only the first few are compared. The others make it worth the planner's while to reuse the KV cache.
        seeing = [vision[len(vision) // 2], *{"projector"} & anatomy.sites.keys()]
        self._cases: list[Any] = [(seeing, tokens.all, 0.5), (forks[0], tokens.all, 0.5)]
        self._cases += [(forks[-1], late, 1.0), *((forks[0], late, size) for size in (1.0, 2.0, 3.0, 4.0))]
        self._plain = self._outputs(self._cases[:_COMPARED], frozenset(), planned=False)

    @property
    def tolerance(self) -> float:
        is_rounded = self._anatomy.model.dtype.itemsize < 4 or torch.is_autocast_enabled(self._traced.device.type)
        return 0.1 if is_rounded or self._anatomy.quantisation else 1e-3

    def error(self, earned: frozenset[str] = frozenset()) -> float:
        """The largest relative error of an output, with those shortcuts if the model is a discovered one."""
        planned = self._outputs(self._cases, earned, planned=True)[:, :_COMPARED]
        return float(np.max(np.linalg.norm(planned - self._plain, axis=-1) / np.linalg.norm(self._plain, axis=-1)))

    def passes(self, earned: frozenset[str]) -> bool:
        """A shortcut that does not fit a model can fail in any way."""
        try:
            return self.error(earned) <= self.tolerance
        except Exception as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise
            return False

    def _outputs(self, cases: list[Any], earned: frozenset[str], planned: bool) -> Float[np.ndarray, "row case ... d"]:
        anatomy = copy.copy(self._anatomy)
        site, where, size = Sweep("case", cases)
        last = list(self._anatomy.sites)[-1]
        anatomy.earned, cache, generation = earned, engine.Cache(), None
        cache.limit = 0
        read = Read(last, tokens.last) if anatomy.family.llm else Read(last, tokens.all, ops.Mean())
        if self._generates:
            # One token is forced, so that rounding cannot send the two runs different ways.
            forced = anatomy.processor.tokenizer.encode("a", add_special_tokens=False)[:1]
            generation = engine.Generation(anatomy, None, {"max_new_tokens": 2, "sequence_bias": [[forced, 1e4]]})
            read = Read(last, tokens.last | tokens.generated)
        graph = Graph(Edit(site, where, scramble(size)), output=read)
        experiment = engine.Experiment(anatomy, graph, self._data, generation=generation, planned=planned, strict=False)
        values = engine.run(engine.Strategy(experiment, None, cache), self._traced, None, None, False)["output"].values
        return np.nan_to_num(values - np.nanmean(values, -1, keepdims=True), neginf=0)


def with_earned_shortcuts(anatomy: Anatomy, traced: Any, generates: bool, passes: int) -> Anatomy:
    """A discovered model with the shortcuts that hold for it. They are tried once a call has so many `passes`."""
    assert anatomy.discovered
    known, key = anatomy.discovered.earned, (Shortcuts.possible(anatomy), generates)
    if key not in known and passes >= WORTH_A_TRIAL:
        earned = frozenset[str]()
        with suppress(ValueError):  # A model may refuse the trial's pictures, and still take the user's.
            trial = Trial(anatomy, traced, generates)
            if not trial.passes(earned := frozenset(EARNED)):
                earned = frozenset()
                for name, needs in EARNED.items():
                    earned |= {name} if needs <= earned and trial.passes(earned | {name}) else set()
        known[key] = earned
    anatomy = copy.copy(anatomy)
    anatomy.earned = known.get(key, frozenset())
    return anatomy
