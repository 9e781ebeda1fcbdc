"""A transformers model as nnsight traces it."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from nnsight import NNsight

from vlmscope.anatomy.observe import input_device


class Traced(NNsight):
    def __init__(self, model: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Module .* has a submodule named")  # Only its own syntax is affected.
            super().__init__(model)

    @property
    def device(self) -> torch.device:
        """Where nnsight moves the inputs."""
        return input_device(self._module)
