"""Immutable values. Ops, selectors and graphs are trees of them, so one walk compares, prints and rewrites all."""

from __future__ import annotations

import dataclasses
import json
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np
import torch
import xarray as xr

TYPES: dict[str, type[Value]] = {}
"""Every kind of value by name: all that a saved file can construct."""


@dataclass_transform(frozen_default=True, eq_default=False)
class Value:
    """A subclass becomes a frozen dataclass that compares by content, tensors included."""

    atomic: ClassVar[bool] = False
    """Whether `walk` and `substitute` stay out of its fields."""
    is_scope: ClassVar[bool] = False
    """Whether the names and columns inside it are its own, as those of a `Run` are."""
    _names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        cls._names = tuple(field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]
        TYPES[cls._type_name()] = cls

    def __post_init__(self) -> None:
        """Check and normalise the fields."""

    @classmethod
    def _type_name(cls) -> str:
        # Our own names carry no module, so that saved files survive a move within the package.
        return cls.__name__ if cls.__module__.startswith("vlmscope.") else f"{cls.__module__}.{cls.__qualname__}"

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        value = object.__new__(cls)
        value._set(**fields)
        value.__post_init__()
        return value

    def _field_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def _saved_fields(self) -> dict[str, Any]:
        """Return the fields as they go into a file. `_from_fields` must accept them."""
        return self._field_values()

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Value) and type(self) is type(other) and same(self._field_values(), other._field_values())
        )

    def __hash__(self) -> int:
        return hash((type(self), *map(_hashable, self._field_values().values())))

    def __repr__(self) -> str:
        shown = [
            brief(value) if field.default is dataclasses.MISSING else f"{field.name}={brief(value)}"
            for field, value in zip(dataclasses.fields(self), self._field_values().values(), strict=True)  # type: ignore[arg-type]
            if not same(value, field.default)
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


class Placeholder(Value):
    """An argument whose value is known only when a graph runs."""


class Column(Placeholder):
    """Each row's own value of a column of the data, as any argument of an op or a selector.

    It also names a column for `Samples`, as in `Samples.read(path, prompt=vs.Column("frage"))`.

    Args:
        name: The column's name.

    Example:
        >>> right = vs.Read("logits", tokens.last, ops.LogProbs([vs.Column("label")]))
        >>> model.run(vs.Graph(right=right), data)["right"].shape
        (2, 1)
    """

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"A Column takes the name of one of the data's columns, not {self.name!r}.")


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and cell != cell) or (isinstance(cell, str) and not cell.strip())


def unquoted(cell: Any) -> Any:
    """Parse a list that a text file holds as text."""
    return json.loads(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell


def brief(value: Any) -> str:
    """Return a repr in which tensors show only their shape."""
    if isinstance(value, torch.Tensor | np.ndarray | xr.DataArray):
        return f"tensor{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(brief, value)) + "]"
    return repr(value)


def walk(value: Any, in_scope: bool = False) -> Iterator[Any]:
    """Yield the value and everything inside it, outermost first. With `in_scope`, stay out of other scopes."""
    yield value
    for child in _children(value, in_scope).values():
        yield from walk(child, in_scope)


def substitute(value: Any, replace: Callable[[Any], Any], in_scope: bool = False) -> Any:
    """Pass every part through `replace`, outermost first. Parts that do not change keep their identity."""
    replaced = replace(value)
    if replaced is not value:
        return substitute(replaced, replace, in_scope)
    old = _children(value, in_scope)
    new = {key: substitute(child, replace, in_scope) for key, child in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, Value):
        return value._from_fields(**new)
    return new if isinstance(value, Mapping) else type(value)(new.values())


def _children(value: Any, in_scope: bool) -> Mapping[Any, Any]:
    if isinstance(value, Value):
        return {} if value.atomic or (in_scope and value.is_scope) else value._field_values()
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _hashable(value: Any) -> Any:
    """Return what is equal for values that are the same. Tensors and tables count only in a comparison."""
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value if isinstance(value, str | Value | numbers.Real) and value == value else None


def same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return torch.equal(a, b)
    if isinstance(a, xr.DataArray) or isinstance(b, xr.DataArray):
        return type(a) is type(b) and a.variable.equals(b.variable)
    if isinstance(a, torch.Tensor | np.ndarray) or isinstance(b, torch.Tensor | np.ndarray):
        return type(a) is type(b) and np.array_equal(a, b)
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b or (a != a and b != b))
