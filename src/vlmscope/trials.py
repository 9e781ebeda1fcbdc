"""Compare planned runs with plain ones. That is how a discovered model earns each shortcut, and how `check` holds a
family to them on the user's checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope import engine, ops, tokens
from vlmscope.anatomy import Anatomy, Shortcuts, tolerances
from vlmscope.anatomy.observing.memory import OUT_OF_MEMORY
from vlmscope.anatomy.observing.precision import in_float32, rounding_of
from vlmscope.anatomy.shortcuts import EARNED
from vlmscope.data import Samples
from vlmscope.data.images import noise_image
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.graph.selector import Selector

WORTH_A_TRIAL = 8
"""A call of fewer rows and sweep points than this takes fewer plain passes than the trial would."""
_COMPARED = 3
_FLOAT32 = torch.finfo(torch.float32).eps


@ops.op(batched=True)
def scramble(hidden: Float[Tensor, "... d"], size: float) -> Float[Tensor, "... d"]:
    return hidden + size * hidden.flip(-1)


class Case(NamedTuple):
    """One edit of a trial."""

    site: str | list[str]
    where: Selector
    make_op: Callable[[float], ops.Op]
    size: float


class Trial:
    """Two pictures of different sizes, with prompts of different lengths, edited early and late in each tower.

    Where prompts can be packed, one picture has a second question.
    """

    def __init__(self, anatomy: Anatomy, traced: Any, generates: bool) -> None:
        self._traced = traced
        self._generates = generates
        self._data = _samples_for(anatomy)
        self._cases = _cases_for(anatomy)
        self._anatomy = anatomy.with_options(edit_layers=(), widens=rounding_of(anatomy.model) > _FLOAT32)
        try:
            self._plain = self._outputs(self._cases[:_COMPARED], frozenset(), planned=False)
        except Exception:
            if not self._anatomy.options.widens:
                raise
            # Some kernels, such as flash attention's, take only 16 bits.
            self._anatomy = self._anatomy.with_options(widens=False)
            self._plain = self._outputs(self._cases[:_COMPARED], frozenset(), planned=False)

    @cached_property
    def tolerance(self) -> float:
        """The error that rounding can explain.

        In 16 bits that is as large as the error of wrong positions, which is why the trial runs in float32. Where
        something still rounds more, that is measured, by edits whose sizes differ only in their last bits.
        """
        spacing = _FLOAT32 if self._anatomy.options.widens else rounding_of(self._anatomy.model)
        if spacing <= _FLOAT32 and not self._anatomy.quantisation:
            return tolerances.FLOAT32
        nudged = [case._replace(size=case.size * (1 + 2 * spacing)) for case in self._cases[:_COMPARED]]
        noise = self._error_of(self._outputs(nudged, frozenset(), planned=False))
        return max(tolerances.FLOAT32, 3 * noise)

    def error(self, earned: frozenset[str] = frozenset()) -> float:
        """Return the largest relative error of an output, with those shortcuts if the family needs a trial."""
        return self._error_of(self._outputs(self._cases, earned, planned=True))

    def _error_of(self, outputs: list[Float[np.ndarray, "row case ... d"]]) -> float:
        errors = []
        for output, plain in zip(outputs, self._plain, strict=True):
            difference = np.linalg.norm(output[:, :_COMPARED] - plain, axis=-1)
            errors.append(np.max(difference / np.linalg.norm(plain, axis=-1).clip(1e-30)))
        return float(np.max(errors))

    def passes(self, earned: frozenset[str]) -> bool:
        """Say whether those shortcuts give the plain results. One that does not fit a model can fail in any way."""
        try:
            return self.error(earned) <= self.tolerance
        except Exception as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise
            return False

    def _outputs(
        self, cases: list[Case], earned: frozenset[str], planned: bool
    ) -> list[Float[np.ndarray, "row case ... d"]]:
        anatomy = self._anatomy.with_options(earned=earned)
        cache = engine.Cache()
        cache.limit = 0
        site, where, op = Sweep("case", [(case.site, case.where, case.make_op(case.size)) for case in cases])
        last = list(anatomy.sites)[-1]
        reads = {"output": Read(last, tokens.last) if anatomy.family.llm else Read(last, tokens.all, ops.Mean())}
        generation = None
        if self._generates:
            # One token is forced, so that rounding cannot send the two runs different ways.
            forced = anatomy.processor.tokenizer.encode("a", add_special_tokens=False)[:1]
            generation = engine.Generation(anatomy, None, {"max_new_tokens": 2, "sequence_bias": [[forced, 1e4]]})
            reads["output"] = Read(last, tokens.last | tokens.generated)
        elif anatomy.family.llm:
            # The last token hardly minds the order of the visual ones, so each of those is compared itself.
            reads["order"] = Read("llm.embed", tokens.all)
        graph = Graph(Edit(site, where, op), **reads)
        program = engine.lower(engine.Call(anatomy, graph, self._data, generation, planned=planned, is_strict=False))
        resources = engine.Resources([(anatomy, self._traced)], cache)
        with in_float32(anatomy.model) if anatomy.options.widens else nullcontext():
            results = engine.Execution(program, resources).results(None)
        arrays = [np.nan_to_num(results[name].values, neginf=0) for name in reads]
        return [array - array.mean(-1, keepdims=True) for array in arrays]


def _samples_for(anatomy: Anatomy) -> Samples:
    prompts = ["What is this?", "Describe what you see in this picture, and say where it is."]
    pictures = [noise_image((224, 168), 0), noise_image((140, 280), 1)]
    if Shortcuts.of(anatomy).packs:
        pictures.append(pictures[0])
        prompts.append("What is the colour of this?")
    return Samples(image=pictures if anatomy.family.vision else None, prompt=prompts)


def _cases_for(anatomy: Anatomy) -> list[Case]:
    """Return the edits. The first few are compared, and the others make it worthwhile to reuse the KV cache."""
    used = [block for block in anatomy.blocks if not block.unused]
    vision = [block.name for block in used if block.space == "vision"]
    llm = [block.name for block in used if block.space == "llm"]
    forks = [site.name for site in Shortcuts.possible(anatomy).forks if site.name in llm[:-1]] or llm or vision
    early = ["llm.embed"]
    if vision:
        early = [vision[len(vision) // 2]]
        if "projector" in anatomy.sites:
            early.append("projector")
    late = tokens.last if llm else tokens.all
    return [
        # An op of one's own on the picture's tokens would keep the prompts from being packed.
        Case(early, tokens.all, ops.Scale, 0.5),
        Case(forks[0], tokens.all, ops.Scale, 0.5),
        Case(forks[-1], late, scramble, 1.0),
        *(Case(forks[0], late, scramble, size) for size in (1.0, 2.0, 3.0, 4.0)),
    ]


def with_earned_shortcuts(anatomy: Anatomy, traced: Any, generates: bool, passes: int) -> Anatomy:
    """Return the anatomy with the shortcuts that hold for it. They are tried once a call has enough `passes`."""
    known = anatomy.observations.earned
    key = (Shortcuts.possible(anatomy), generates)
    if key not in known and passes >= WORTH_A_TRIAL:
        try:
            known[key] = _earned_in(Trial(anatomy, traced, generates))
        except ValueError:
            # A model may refuse the trial's pictures, and still take the user's.
            known[key] = frozenset()
    return anatomy.with_options(earned=known.get(key, frozenset()))


def _earned_in(trial: Trial) -> frozenset[str]:
    """Try all the shortcuts at once, and if that fails, add one after another."""
    if trial.passes(frozenset(EARNED)):
        return frozenset(EARNED)
    earned = frozenset[str]()
    for name, needs in EARNED.items():
        if needs <= earned and trial.passes(earned | {name}):
            earned |= {name}
    return earned
