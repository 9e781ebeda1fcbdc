"""A transformers model as nnsight traces it.

nnsight puts a controller in the place of every module's `forward`, which goes on calling the function that it found
there. So the controllers are in place only while a job runs. In between, the model is the user's own: a patch of a
class takes effect, ends when it is removed, and is what the next job finds. Even then only the modules that the job
looks up get one, since a step of decoding would otherwise spend a fifth of its time in them.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from nnsight import NNsight
from nnsight.intervention.source import STATE, install_controller

from vlmscope.anatomy.observing.observe import input_device


class Traced(NNsight):
    def __init__(self, model: Any) -> None:
        with warnings.catch_warnings(), _restoring_forwards(model):
            warnings.filterwarnings("ignore", "Module .* has a submodule named")  # Only its own syntax is affected.
            super().__init__(model)
        self._is_attached = False

    def get(self, path: str) -> Any:
        envoy = super().get(path)
        if self._is_attached:
            _install(envoy)
        return envoy

    @property
    def device(self) -> torch.device:
        """Where nnsight moves the inputs."""
        return input_device(self._module)


@contextmanager
def attached(traced: Any) -> Iterator[None]:
    """Put nnsight's controllers in place, so that the model can be traced. A remote model always can."""
    if not isinstance(traced, Traced) or traced._is_attached:
        yield
        return
    with _restoring_forwards(traced._module):
        _install(traced)
        traced._is_attached = True
        try:
            yield
        finally:
            traced._is_attached = False


def _install(envoy: Any) -> None:
    attributes = vars(envoy._module)
    if "_hf_hook" not in attributes or STATE in attributes:
        install_controller(envoy)
        return
    # On a module that accelerate has placed, nnsight would run the class's forward, and drop a kernel or a patch.
    forward = attributes["forward"]
    is_accelerates = isinstance(forward, partial) and forward.func.__module__.startswith("accelerate.")
    attributes["forward"] = attributes["_old_forward"] if is_accelerates else forward
    hook = attributes.pop("_hf_hook")
    install_controller(envoy)
    attributes["_hf_hook"] = hook


@contextmanager
def _restoring_forwards(model: torch.nn.Module) -> Iterator[None]:
    """Take the controllers out again afterwards. Those that were there belong to the user's own `NNsight`."""
    untraced = [(vars(module), vars(module).get("forward")) for module in model.modules() if STATE not in vars(module)]
    try:
        yield
    finally:
        for attributes, forward in untraced:
            attributes.pop(STATE, None)
            if forward is None:
                attributes.pop("forward", None)
            else:
                attributes["forward"] = forward
