"""`vs.Learn`: an op's argument that `model.fit` trains."""

from __future__ import annotations

import math
import uuid
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.ops.direction import Direction, as_tensor, by_name
from vlmscope.values import Placeholder, brief


class Learn(Placeholder):
    """An argument that `model.fit` trains: a steering vector, a subspace, a dose, or any tensor of your own op.

    One `Learn` is one set of values, however many ops and sites use it.

    Args:
        initial: The values that training starts from, such as `torch.zeros(576)` for a vector to add.
        shape: In place of `initial`, the shape of a random start with rows of about unit length, such as `(4, 576)` for
            a subspace of rank 4.
        name: `Learn` arguments with one name are one argument.
    """

    initial: Any = None
    shape: Any = None
    name: str = ""

    atomic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if (self.initial is None) == (self.shape is None):
            raise TypeError("Learn takes either the values to start from, or the shape= of a random start.")
        if self.initial is not None:
            given = self.initial.vector if isinstance(self.initial, Direction) else self.initial
            self._set(initial=as_tensor(by_name(given, "start", per_token=False), "start").float())
        else:
            self._set(shape=tuple(torch.Size([self.shape] if isinstance(self.shape, int) else self.shape)))
        self._set(name=self.name or f"#{uuid.uuid4().hex}")

    def _start(self, seed: int) -> Float[Tensor, "..."]:
        if self.initial is not None:
            return self.initial.clone()
        noise = torch.randn(self.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        return noise / math.sqrt(math.prod(self.shape[-1:]))

    def __repr__(self) -> str:
        shown = f"shape={self.shape}" if self.initial is None else brief(self.initial)
        return f"Learn({shown})" if self.name.startswith("#") else f"Learn({shown}, name={self.name!r})"
