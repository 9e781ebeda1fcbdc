"""Pass over a model's blocks, or run them on a few tokens. The rest of a forward pass costs next to nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from vlmscope.anatomy.structure.site import Site

_FEW_TOKENS = 8
_CACHES = ("past_key_values", "cache")


@dataclass(frozen=True)
class BlockCall:
    """A call of a block that the model was about to make."""

    block: Site
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Float[Tensor, "... token d"]:
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    def __call__(self, hidden: Float[Tensor, "... token d"] | None = None) -> Any:
        """Run the block, perhaps on another input."""
        if hidden is None:
            return self.forward(*self.args, **self.kwargs)
        if self.args:
            return self.forward(hidden, *self.args[1:], **self.kwargs)
        return self.forward(**self.kwargs | {next(iter(self.kwargs)): hidden})

    def shortened(self) -> BlockCall:
        """Return the call on the first few tokens, with their masks and positions."""
        count = self.hidden.shape[-2]
        if count <= _FEW_TOKENS:
            return self
        args = tuple(_shortened(argument, "", count) for argument in self.args)
        kwargs = {name: _shortened(argument, name, count) for name, argument in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    def without_cache(self) -> BlockCall:
        """Return the call in a form that can be made again and again."""
        return replace(self, kwargs={name: None if name in _CACHES else part for name, part in self.kwargs.items()})

    def passed_over(self, tuple_length: int) -> Any:
        """Return the input in the form of the block's output, which is a tuple of that length, or with 0 a tensor."""
        return (self.hidden, *[None] * (tuple_length - 1)) if tuple_length else self.hidden


def tuple_length(output: object) -> int:
    return len(output) if isinstance(output, tuple) else 0


@contextmanager
def standing_in(model: PreTrainedModel, blocks: Iterable[Site], stand_in: Callable[[BlockCall], Any]) -> Iterator[None]:
    """Hand each call of those blocks to `stand_in`, which returns the block's output."""

    def forward(block: Site, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stand_in(BlockCall(block, original, args, kwargs))

    with ExitStack() as stack:
        for block in blocks:
            module = model.get_submodule(block.path)
            stack.enter_context(mock.patch.dict(vars(module), forward=partial(forward, block, module.forward)))
        yield


def passing_over(model: PreTrainedModel, blocks: Iterable[Site], tuple_lengths: dict[str, int]) -> Any:
    """Return a context in which those blocks do nothing. `tuple_lengths` has the form of each one's output."""
    return standing_in(model, blocks, lambda call: call.passed_over(tuple_lengths[call.block.path]))


def _shortened(argument: Any, name: str, count: int) -> Any:
    """Cut one of a block's arguments down to the first few of `count` tokens, whose axes are known by their size."""
    if type(argument) in (tuple, list):
        return type(argument)(_shortened(part, name, count) for part in argument)
    if not isinstance(argument, Tensor) or not argument.ndim:
        return argument
    if name.startswith("cu_") or (argument.ndim == 1 and argument.dtype == torch.int32):
        # These are the bounds of the windows in a packed sequence.
        return argument.new_tensor([0, _FEW_TOKENS])
    is_mask = "mask" in name or (argument.ndim == 4 and argument.shape[-2:] == (count, count))
    if argument.ndim > 1 and argument.shape[-2] == count:
        argument = argument[..., :_FEW_TOKENS, :]
    elif argument.ndim > 2 and argument.shape[1] == count:
        argument = argument[:, :_FEW_TOKENS]
    if argument.shape[-1] == count and (is_mask or not argument.is_floating_point()):
        argument = argument[..., :_FEW_TOKENS]
    return argument.contiguous()
