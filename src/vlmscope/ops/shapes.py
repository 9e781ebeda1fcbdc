"""einops as ops. A pattern describes one sample: `token feature`, with `head` in front at head and pattern sites."""

from __future__ import annotations

import re
from typing import Any

import einops
from jaxtyping import Float
from torch import Tensor

from vlmscope.ops.base import Op, Place, tensor_argument
from vlmscope.ops.rows import refuse_by_row
from vlmscope.ops.steps import Step


class Rearrange(Op):
    """Reorder, split or join axes, with `einops.rearrange`.

    Args:
        pattern: It describes one sample: "token feature", with `head` in front at sites that have heads.
        **sizes: The lengths of axes that the pattern splits.
    """

    pattern: str
    sizes: dict[str, Any]

    def __init__(self, pattern: str, **sizes: Any) -> None:
        self._set(pattern=pattern, sizes=sizes)

    def _steps(self, place: Place) -> list[Step]:
        args = {"pattern": self.pattern, **self.sizes}
        return self._step(place, einops.rearrange, args, takes=None, gives=None, pattern=_sides(self.pattern))


class Reduce(Op):
    """Reduce over axes, with `einops.reduce`.

    Args:
        pattern: It describes one sample: "token feature", with `head` in front at sites that have heads.
        how: "mean", "sum", "max", "min" or "prod".
        **sizes: The lengths of axes that the pattern splits.
    """

    pattern: str
    how: str
    sizes: dict[str, Any]

    def __init__(self, pattern: str, how: str, **sizes: Any) -> None:
        self._set(pattern=pattern, how=how, sizes=sizes)

    def _steps(self, place: Place) -> list[Step]:
        args = {"pattern": self.pattern, "reduction": self.how, **self.sizes}
        return self._step(place, einops.reduce, args, takes=None, gives=None, pattern=_sides(self.pattern))


class Einsum(Op):
    """Contract the activations with other tensors, with `einops.einsum`.

    Args:
        pattern: It describes one sample: "token feature", with `head` in front at sites that have heads. The
            activations come first in it.
        *operands: The other tensors.
    """

    pattern: str
    operands: tuple[Any, ...]

    def __init__(self, pattern: str, *operands: Any) -> None:
        self._set(pattern=pattern, operands=operands)
        self.__post_init__()

    def __post_init__(self) -> None:
        self._set(operands=tuple(tensor_argument(operand, "operand") for operand in self.operands))

    def _steps(self, place: Place) -> list[Step]:
        args = {"pattern": self.pattern} | {f"operand_{i}": operand for i, operand in enumerate(self.operands)}
        return self._step(place, _einsum, args, takes=None, gives=None, pattern=_sides(self.pattern))


def _einsum(hidden: Float[Tensor, "..."], pattern: str, **operands: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    ordered = [operands[f"operand_{i}"] for i in range(len(operands))]
    return einops.einsum(hidden, *ordered, pattern)  # type: ignore[call-overload]


def _sides(pattern: str) -> list[list[str]]:
    """Return the axes of the first input and of the output. A group such as `(head d)` counts as one, `head_d`."""
    refuse_by_row(pattern, "An einops pattern")
    left, arrow, right = pattern.partition("->")
    if not arrow:
        raise ValueError(f"The einops pattern {pattern!r} has no '->'.")
    sides = [re.findall(r"\([^)]*\)|[^\s()]+", side) for side in (left.split(",")[0], right)]
    return [[axis if axis[0] != "(" else "_".join(re.findall(r"\w+", axis)) or "1" for axis in side] for side in sides]
