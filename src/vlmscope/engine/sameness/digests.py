"""A digest of any value by its content, which is the same in every process: the one test of sameness.

It walks through everything that a value holds. Of a module that is every attribute, buffer, weight and hook. Of a
user's function it is the code, and the values that it captures or names. A library's code goes by its name. What any
code goes on to call or read is not followed: a rerun decides whether that has changed.
"""

from __future__ import annotations

import copyreg
import dis
import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import methodcaller
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xarray as xr
from PIL import Image
from torch.utils.hooks import RemovableHandle

from vlmscope.anatomy.observing.user_code import is_installed, is_users_function
from vlmscope.data import Clip, Samples
from vlmscope.data.images import fingerprint
from vlmscope.engine.sameness.checksums import checksums
from vlmscope.values import Value

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_COMMONEST = frozenset({type(None), bool, int, float, str})
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_OF_LOADING = {
    "name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "_original_object_hash", "hf_device_map",
    "_hf_hook", "_old_forward", "_is_hf_initialized", "_weight_conversions",
}  # fmt: skip
# What a forward pass, nnsight or a bridge leaves behind, and sets anew before it matters.
_OF_RUNNING = {
    "rope_deltas", "_output_capturing_hooks_installed", "__nnsight__", "_persistent_id", "forward", "_fired_hook_out",
    "_suppress_next_hook_in",
}  # fmt: skip
_INCIDENTAL = frozenset({*_OF_LOADING, *_OF_RUNNING, *vars(torch.nn.Module())})
"""The attributes of modules and configurations that decide no result, or that are digested in another form."""


class UnknowableError(ValueError):
    """A value holds something whose state cannot be seen."""


def digest(value: object) -> str:
    return Digester().digest(value)


class Digester:
    """It passes over the objects that are `left_out`, and the `ignored` attributes of modules and configurations."""

    def __init__(self, left_out: Sequence[Any] = (), ignored: frozenset[str] = frozenset()) -> None:
        self._ignored = _INCIDENTAL | ignored
        self._left_out = {id(part): (part, "left out") for part in left_out}
        self.met_absent_weights = False
        """Whether some are offloaded, or on a server."""
        self.met_user_code = False
        """Code can also depend on files, the environment and chance, which no digest shows."""
        self._tensors: list[torch.Tensor] = []
        self._known: dict[int, tuple[Any, str]] = {}

    def digest(self, value: object) -> str:
        """Digest a value. Its tensors are summed together at the end, so that a device is waited for once."""
        self._tensors = []
        self._known = dict(self._left_out)
        return _hashed([self._text(value), *checksums(self._tensors)])

    def _text(self, value: Any) -> str:
        if id(value) in self._known:
            return self._known[id(value)][1]
        if type(value) in _COMMONEST or isinstance(value, PLAIN):
            return repr(value)
        if isinstance(value, PurePath):
            return repr(str(value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        if type(value) in (list, tuple):
            return f"{type(value).__name__}({','.join(map(self._text, value))})"
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, Value):
            return _hashed(list(map(self._text, self.inside(value))))
        self._known[id(value)] = value, "an enclosing value"
        self._known[id(value)] = value, _hashed(list(map(self._text, self.inside(value))))
        return self._known[id(value)][1]

    def _tensor(self, tensor: torch.Tensor) -> str:
        """Describe a tensor, with any attributes, in which a quantised weight keeps its scales.

        Its values are summed later.
        """
        extra = [_if_knowable(part) for name, part in vars(tensor).items() if name not in _INCIDENTAL]
        self.met_absent_weights |= tensor.is_meta
        if not (tensor.is_meta or hasattr(tensor, "__tensor_flatten__")):
            self._tensors.append(tensor.to_dense() if tensor.is_sparse else tensor)
        return f"{tensor.dtype} {tuple(tensor.shape)} {extra and self._text(extra)}"

    def inside(self, value: Any) -> list[Any]:
        """Return the parts of a value that decide its effect."""
        match value:
            case torch.nn.Module():
                return self._module(value)
            case Samples():
                pictures = [list(map(fingerprint, value._stills(row))) for row in range(len(value))]
                return [pictures, {name: cells for name, cells in value.columns.items() if name != "image"}]
            case Clip():
                return value._identity()
            case Value():
                return [type(value), *value._field_values().values()]
            case Mapping():
                return list(value.items())
            case list() | tuple():
                return [type(value), *value]
            case np.ndarray():
                return [value.tolist()]
            case xr.DataArray():
                return [value.dims, value.values]
            case set() | frozenset():
                return sorted(repr(part) if isinstance(part, PLAIN) else digest(part) for part in value)
            case Image.Image():
                return [np.asarray(value)]
            case FunctionType():
                return self._function(value)
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names]
            case MethodType():
                return [value.__func__, value.__self__]
            case ModuleType():
                return [value.__name__, {}]
            case type():
                return self._class(value)
            case RemovableHandle():
                return []  # Its hook is digested with the module.
        if hasattr(value, "hf_model"):
            return [value.hf_model]
        if type(value).__module__.startswith("transformers") and type(value).__name__.endswith("Config"):
            return [type(value).__name__, *_settings(value, self._ignored)]
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()) and is_installed(type(value).__module__):
            return [type(value), value.__wrapped__]
        return pickled_state(value)

    def _module(self, module: torch.nn.Module) -> list[Any]:
        attributes = vars(module)
        hooks = [hook for table in _HOOKS for hook in attributes[table].values() if not _is_capturing(hook)]
        self.met_user_code |= bool(hooks)
        # nnsight takes the place of `forward`, and keeps what was there.
        forward = attributes.get("forward")
        if type(forward).__module__.startswith("nnsight") or "_hf_hook" in attributes:
            forward = getattr(attributes.get("__nnsight__"), "original", None)
        members = {**attributes["_parameters"], **attributes["_buffers"], **attributes["_modules"]}
        changed = [*hooks, *([] if forward in (None, type(module).forward) else [forward])]
        return [
            type(module),
            " ".join(members),
            *members.values(),
            *_settings(module, self._ignored),
            *([changed] if changed else []),
        ]

    def _class(self, kind: type) -> list[Any]:
        """Return a class's name, and for a user's class its methods and constants too."""
        members: dict[str, Any] = {}
        for base in reversed(kind.__mro__):
            if not is_installed(base.__module__):
                members |= {name: part for name, part in vars(base).items() if _is_written(name, part)}
        return [kind.__qualname__, {name: _underlying(member) for name, member in members.items()}]

    def _function(self, function: FunctionType) -> list[Any]:
        captured = captured_by(function)
        if not is_users_function(function):
            return [function.__module__, function.__qualname__, list(map(_if_simple, captured))]
        self.met_user_code = True
        outside = [*globals_of(function), *captured]
        outside = [part.__name__ if isinstance(part, ModuleType) else part for part in outside]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), outside]


def captured_by(function: FunctionType) -> list[Any]:
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            captured.append(cell.cell_contents)
    return captured


def globals_of(function: FunctionType) -> list[Any]:
    """Return the value of each global that the function or an inner one names."""
    names = [step.argval for step in instructions(function.__code__) if step.opname == "LOAD_GLOBAL"]
    return [function.__globals__[name] for name in names if name in function.__globals__]


def pickled_state(value: object) -> list[Any]:
    """Return a value's state as pickle would see it."""
    if isinstance(value, np.ufunc) or (inspect.isroutine(value) and is_installed(getattr(value, "__module__", None))):
        return [value.__name__]
    try:
        reduced = copyreg.dispatch_table.get(type(value), methodcaller("__reduce_ex__", 4))(value)
    except (TypeError, RuntimeError):
        raise UnknowableError(
            f"The graph or the model uses a {type(value).__name__}, and a store could not tell whether that has "
            "changed. Give your op or hook numbers, tensors or other values that can be pickled."
        ) from None
    return [reduced] if isinstance(reduced, str) else [list(p) if isinstance(p, Iterator) else p for p in reduced]


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def _hashed(texts: list[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="backslashreplace")).hexdigest()[:32]


def _settings(owner: Any, ignored: frozenset[str]) -> list[Any]:
    """Return an object's attributes. The plain ones come as one text, since a model has thousands."""
    attributes = vars(owner)
    pairs = [(name, attributes[name]) for name in sorted(attributes.keys() - ignored)]
    plain = [pair for pair in pairs if type(pair[1]) in _COMMONEST]
    return [repr(plain), *(pair for pair in pairs if type(pair[1]) not in _COMMONEST)]


def _is_capturing(hook: object) -> bool:
    """Say whether a hook is one of those that transformers adds on a model's first pass."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _is_written(name: str, member: object) -> bool:
    """Say whether a class's author wrote a member, and not Python or `dataclass`."""
    function = _underlying(member)
    if isinstance(function, FunctionType) and name.startswith("__"):
        return Path(function.__code__.co_filename).name not in ("<string>", "dataclasses.py", "reprlib.py")
    return not (name.startswith(("__", "_abc")) or inspect.ismemberdescriptor(member))


def _underlying(member: object) -> Any:
    return getattr(member, "__func__", getattr(member, "fget", member))


def _if_knowable(value: object) -> Any:
    if isinstance(value, (*PLAIN, FunctionType, type, ModuleType, torch.Tensor)):
        return value
    try:
        pickled_state(value)
    except UnknowableError:
        return type(value).__name__
    return value


def _if_simple(value: Any) -> Any:
    """Return a simple value, or else its type's name. A library's machinery may differ from one process to the next."""
    if type(value) in (list, tuple):
        return list(map(_if_simple, value))
    is_simple = isinstance(value, (*PLAIN, FunctionType, MethodType, torch.Tensor, torch.nn.Module, np.ndarray))
    return value if is_simple else type(value).__name__
