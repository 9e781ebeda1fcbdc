"""Serialise a request for a server that has neither vlmscope nor the user's modules.

What the server can import goes by name. Any other function goes as its source, with what that source refers to.
Whatever would not arrive whole is refused here, since the server could only call the payload corrupt.
"""

from __future__ import annotations

import ast
import inspect
import io
import pickle
import sys
import textwrap
from collections.abc import Collection
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil
from nnsight.intervention.serialization import DEFAULT_PROTOCOL, CustomCloudPickler

from vlmscope.engine.sameness.digests import instructions

ASSURED = frozenset({"cloudpickle", "nnsight", "numpy", "torch", "transformers"})
"""What every server has."""


def dumps(payload: Any, packages: Collection[str]) -> bytes:
    """Serialise a payload for a server that can import those `packages`."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, packages)
    try:
        pickler.dump(payload)
    except (TypeError, pickle.PicklingError) as error:
        raise pickler.refusal(f"holds something that cannot be serialised ({error})") from None
    return buffer.getvalue()


@cache
def _installed() -> set[str]:
    """Return the installed packages' names. A user's own `utils.py` is not the server's package of that name."""
    return set(packages_distributions()) - {"vlmscope"}


def _modules_imported(source: str) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or ".")
    return names


def _is_stale(code: CodeType) -> bool:
    """Say whether a function's file has changed since its import. What travels is the file's text."""
    file = Path(code.co_filename)
    if not file.is_file() or file.stat().st_mtime < psutil.Process().create_time() - 2:
        return False
    try:
        codes = [compile(file.read_bytes(), file, "exec", dont_inherit=True)]
    except SyntaxError:
        return True
    for outer in codes:  # It grows.
        codes += [inner for inner in outer.co_consts if isinstance(inner, CodeType)]
    return code not in codes


class _Pickler(CustomCloudPickler):
    def __init__(self, file: io.BytesIO, packages: Collection[str]) -> None:
        super().__init__(file, protocol=DEFAULT_PROTOCOL)
        self.packages = {*ASSURED, *_installed().intersection(packages), *sys.stdlib_module_names}
        self.culprit = "The graph"

    def refusal(self, fault: str) -> ValueError:
        return ValueError(f"{self.culprit} cannot be sent to the server: it {fault}.")

    def is_missing(self, module: str | None) -> bool:
        return (module or "__main__").partition(".")[0] not in self.packages

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, ModuleType) and self.is_missing(part.__name__):
            raise self.refusal(
                f"uses the module {part.__name__}, which the server lacks. If that is a module of yours, import the "
                "functions themselves, and they travel as source"
            )
        if isinstance(part, type) and self.is_missing(part.__module__):
            raise self.refusal(f"uses the class {part.__name__}, which the server lacks. Use functions and tensors")
        if (
            callable(part)
            and hasattr(part, "__qualname__")
            and self.is_missing(getattr(part, "__module__", "builtins") or "builtins")
        ):
            return self._as_source(part)
        return super().reducer_override(part)

    def _as_source(self, function: Any) -> Any:
        # The tests wrap our kernels in a type checker.
        is_ours = function.__module__.startswith("vlmscope.")
        function = inspect.unwrap(function) if is_ours else function
        self.culprit = self.culprit if is_ours else f"The function {function.__qualname__}"
        if hasattr(function, "__wrapped__") or not isinstance(function, FunctionType):
            raise self.refusal("is not a plain function. Remove any decorator but @vs.op")
        if _is_stale(function.__code__):
            raise self.refusal(f"has changed in {function.__code__.co_filename} since it was imported. Reload it")
        try:
            source = textwrap.dedent(inspect.getsource(function))
        except OSError:
            raise self.refusal("has no source that Python can find. Define it in a file or a notebook cell") from None
        # A lambda's source may be part of a line, and can hold no import.
        imported = [] if function.__name__ == "<lambda>" else _modules_imported(source)
        missing = [name for name in imported if self.is_missing(name)]
        if missing:
            raise self.refusal(f"imports {missing[0]}, which the server lacks. Import its functions at the top")
        load, (source, name, defaults, keywords, _, *origin), named, *rest = self._dynamic_function_reduce(function)
        # Annotations are left behind, and with them jaxtyping and whatever else only they name.
        used = {step.argval for step in instructions(function.__code__) if isinstance(step.argval, str)}
        kept = {key: value for key, value in named.items() if key in used}
        return load, (source, name, defaults, keywords, None, *origin), kept, *rest
