"""What the runs of one call work with: its models, the cache, and the batch size that the user has asked for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from vlmscope.anatomy import Anatomy, Shortcuts
from vlmscope.engine.compile.preflight import Encoders
from vlmscope.engine.plan.cache import Cache
from vlmscope.engine.sameness.model_state import ModelState


class Resources:
    """What one call works with. `models` has each anatomy with its trace, and the first one's cache serves all."""

    def __init__(
        self, models: Sequence[tuple[Anatomy, Any]], model_cache: Cache, batch_size: int | None = None
    ) -> None:
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
        self.cache = model_cache
        self.batch_size = batch_size
        self._models = models
        self._anatomies = [anatomy for anatomy, _ in models]
        by_module: dict[Any, Any] = {}
        for anatomy, traced in models:
            by_module.setdefault(anatomy.model, traced)
        if len(by_module) > 1 and any(anatomy.hosting for anatomy in self._anatomies):
            raise ValueError(
                "A server runs each job on one model, so a Run cannot join a remote model with another. Record the "
                "other's activations, and give those to the op."
            )
        self._modules = list(by_module)
        self.traces = list(by_module.values())
        """A job's passes name their model by its place here."""
        # Each of these looks at a whole model, which is done once however many runs the call has.
        self.state_of = cache(ModelState)
        self.shortcuts_of = cache(Shortcuts.of)

    def uncached(self, batch_size: int) -> Resources:
        no_cache = Cache()
        no_cache.limit = 0
        return Resources(self._models, no_cache, batch_size)

    def number_of(self, anatomy: Anatomy) -> int:
        return self._modules.index(anatomy.model)

    @cached_property
    def encoders(self) -> Encoders:
        """A mark for each further model that cannot share the first one's image features, by its anatomy's id."""
        own, *others = self._anatomies
        encoders = {}
        for number, other in enumerate(others, start=1):
            if other.model is own.model and other.processor is own.processor:
                continue
            stamp = None if own.hosting else self.state_of(own).vision
            if stamp is None or stamp != self.state_of(other).vision:
                encoders[id(other)] = f"model {number} "
        return encoders
