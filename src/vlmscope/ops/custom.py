"""`@vs.op`: a user's own function as an op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vlmscope.ops.base import Op, Place, Ref, is_trainable
from vlmscope.ops.learn import Learn
from vlmscope.ops.rows import ByRow, for_each_row
from vlmscope.ops.steps import LISTED, Step
from vlmscope.values import Placeholder, brief, walk

_DEFINED: dict[str, Callable[..., Any]] = {}


def op(
    fn: Callable[..., Any] | None = None, *, axes: str | None = None, batched: bool = False, across: str | None = None
) -> Any:
    """Turn a function `fn(hidden, ...)` into an op, as a decorator. Call the result with the other arguments.

    Args:
        fn: Its `hidden` is one sample's selected tokens in float32 or better, `[token, feature]`, with `head` in front
            at sites that have heads. A list of `Ref` arguments arrives stacked along a new first axis.
        axes: The result's axes, as in "token" or "... rank", where its sizes leave them ambiguous.
        batched: Whether to call the function once for many samples that have equally many tokens and the same other
            arguments. `hidden`, any `Ref` and the result then have a further leading axis, which `axes` leaves out.
        across: The only axes along which the function mixes entries, such as "token feature" if it treats each head
            alone. A large attention pattern is then given to it a few heads or queries at a time.

    Returns:
        The op, or with no `fn` the decorator.

    Example:
        >>> @vs.op
        ... def clip(hidden, limit):
        ...     return hidden.clamp(-limit, limit)
        >>> clip(limit=1)(torch.tensor([[3.0, 0.5]]))
        tensor([[1.0000, 0.5000]])
    """
    if fn is None:
        return functools.partial(op, axes=axes, batched=batched, across=across)
    if across is not None and not {"feature"} <= set(across.split()) <= {"head", "token", "feature"}:
        raise ValueError(f"across names 'feature', and perhaps 'head' and 'token', not {across!r}.")
    _DEFINED[_name(fn)] = fn
    return Custom(fn, axes, None, batched, across)


class Custom(Op):
    fn: Any
    axes: str | None
    arguments: dict[str, Any] | None
    """None until the decorated function has been called with them."""
    batched: bool = False
    across: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.fn, str):
            if self.fn not in _DEFINED:
                raise ValueError(f"The graph uses the op {self.fn}. Import or define it with @vs.op before loading.")
            self._set(fn=_DEFINED[self.fn])
        if self.arguments:
            self._set(arguments={name: _private(value) for name, value in self.arguments.items()})
        self._set(__doc__=self.fn.__doc__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        takes_arguments = len(inspect.signature(self.fn).parameters) > 1
        if self.arguments is not None or (args and not takes_arguments):
            return super().__call__(*args, **kwargs)
        return Custom(self.fn, self.axes, self._bind(*args, **kwargs), self.batched, self.across)

    def _bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        signature = inspect.signature(self.fn)
        try:
            bound = signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"The op {self.fn.__name__}{signature}: {error}.") from None
        named = dict(list(bound.arguments.items())[1:])
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named |= named.pop(name, {})
        return named

    def _steps(self, place: Place) -> list[Step]:
        arguments = self._bind() if self.arguments is None else self.arguments
        arguments = dict(arguments)
        for name, value in list(arguments.items()):
            if type(value) in (list, tuple) and value and all(isinstance(part, Ref) for part in value):
                arguments |= {f"{name}{LISTED}{number}": ref for number, ref in enumerate(arguments.pop(name))}
            elif not isinstance(value, Placeholder) and any(
                isinstance(one, ByRow | Ref | Learn) for one in walk(value)
            ):
                raise ValueError(f"A Column, Ref or Learn must be a whole argument, and not a part of {name}.")
        gives = None if self.axes is None else self.axes.split()
        details: Any = {"name": self.fn.__name__, "batching": "leading" if self.batched else "none", "custom": True}
        return self._step(
            place, self.fn, arguments, takes=None, gives=gives, across=self.across and self.across.split(), **details
        )

    def _saved_fields(self) -> dict[str, Any]:
        """Return the fields with the function as its name, which is all that a file holds, and so must identify it."""
        if id(_DEFINED[_name(self.fn)]) != id(self.fn):
            raise ValueError(f"Cannot save the op {self.fn.__name__}: it has been redefined. Build the graph again.")
        captured = inspect.unwrap(self.fn).__code__.co_freevars
        if captured:
            raise ValueError(f"Cannot save the op {self.fn.__name__}: it captures {captured}. Pass them as arguments.")
        return self._field_values() | {"fn": _name(self.fn)}

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={brief(value)}" for name, value in (self.arguments or {}).items())
        return f"{self.fn.__name__}({shown})"


def _name(fn: Callable[..., Any]) -> str:
    return f"{fn.__module__}.{fn.__qualname__}"


@for_each_row
def _private(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if is_trainable(value) else value.to("cpu", copy=True)
    if getattr(value, "ndim", 0) and hasattr(value, "__array__"):
        return torch.from_numpy(np.array(value))
    if type(value) in (list, tuple):
        return type(value)(map(_private, value))
    return {key: _private(part) for key, part in value.items()} if type(value) is dict else value
