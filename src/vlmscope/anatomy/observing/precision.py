"""Make a model of any dtype compute in float32, for the checks that rounding would blunt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel

from vlmscope.anatomy.observing.observe import input_device
from vlmscope.ops.steps import matmul_backends, rounds_float32

_NARROW = (torch.bfloat16, torch.float16)
_ATTRIBUTES = {"__get__", "__set__", "size", "dim", "numel", "is_floating_point"}
_LOOKUPS = {"embedding", "__getitem__"}


def autocast_dtype(model: PreTrainedModel) -> torch.dtype | None:
    """Return the dtype that autocast has the model compute in, if it is on."""
    kind = input_device(model).type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def rounding_of(model: PreTrainedModel) -> float:
    """Return the relative spacing of the numbers that the model now computes with."""
    spacing = torch.finfo(autocast_dtype(model) or model.dtype).eps
    # TF32 has the ten bits of float16.
    return max(spacing, torch.finfo(torch.float16).eps) if rounds_float32() else spacing


@contextmanager
def in_float32(model: PreTrainedModel) -> Iterator[None]:
    """Widen each weight as it is used, so that the model is not copied. A kernel that needs 16 bits raises an error."""
    with ExitStack() as stack:
        if autocast_dtype(model):
            stack.enter_context(torch.autocast(input_device(model).type, enabled=False))
        if rounds_float32():
            for backend in matmul_backends():
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        if model.dtype in _NARROW:
            stack.enter_context(_Widening())
        yield


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _ATTRIBUTES:
            return func(*args, **kwargs)
        if name in _LOOKUPS:
            # The rows that are looked up are far fewer than the table's.
            return _widened(func(*args, **kwargs))
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if is_in_place else ()
        return func(*kept, *tree_map(_widened, args[len(kept) :]), **tree_map(_widened, kwargs))


def _widened(value: object) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value
