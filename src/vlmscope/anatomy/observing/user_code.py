"""Tell a researcher's code from a library's, and find out which of it runs.

A library's code does what its name says. A researcher's may depend on anything, and changes from one cell to the next.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE

LIBRARIES = {"vlmscope", "torch", "transformers", "transformers_modules", "nnsight", *sys.stdlib_module_names}
"""The packages that count as installed wherever they lie. A checkpoint's own code is in `transformers_modules`."""
_KERNEL_FOLDERS = (HF_HUB_CACHE, os.environ.get("KERNELS_CACHE") or HF_HUB_CACHE)


def is_installed(module: str | None) -> bool:
    """Say whether the module belongs to a library, or to a kernel from the Hugging Face Hub."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in LIBRARIES or module in LIBRARIES or "-packages" in file or file.startswith(_KERNEL_FOLDERS)


def is_users_function(value: object) -> bool:
    """Say whether a value is the user's function. Its globals decide, since a decorator copies `__module__`."""
    return isinstance(value, FunctionType) and _is_users_code(value.__code__, value.__globals__)


def is_hooked(module: torch.nn.Module) -> bool:
    """Say whether a PyTorch hook of the user's runs with the module."""
    everywhere = torch.nn.modules.module
    tables = [module._forward_hooks, module._forward_pre_hooks]
    tables += [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    return any(is_users_hook(hook) for table in tables for hook in table.values())


def is_users_hook(hook: object) -> bool:
    """Say whether a hook is the user's, as any is but those by which transformers collects outputs."""
    return not getattr(hook, "__module__", "").startswith("transformers.")


def is_patched(module: torch.nn.Module) -> bool:
    """Say whether the module's `forward` is the user's, on its class or on the instance."""
    forward = module.forward
    while isinstance(forward, partial):
        forward = forward.func
    return is_users_function(getattr(forward, "__func__", forward))


def is_hooked_or_patched(module: torch.nn.Module) -> bool:
    return is_hooked(module) or is_patched(module)


@contextmanager
def watching_calls(note: Callable[[FrameType, bool], None]) -> Iterator[None]:
    """Call `note` as each Python function begins in this thread, with its frame and whether it is the user's."""
    verdicts: dict[int, tuple[CodeType, bool]] = {}

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        code = frame.f_code
        if id(code) not in verdicts:
            verdicts[id(code)] = code, _is_users_code(code, frame.f_globals)
        note(frame, verdicts[id(code)][1])

    # A trace function, unlike a profile function, is not called for what is written in C, and leaves cProfile alone.
    earlier = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(earlier)


def note_patch(patches: dict[CodeType, Any], frame: FrameType) -> None:
    """Keep a user's function that was just called, with what it captures and the plain values that it was given."""
    code = frame.f_code
    if code in patches or any(code in outer.co_consts for outer in patches):
        return  # A function inside another is part of that one's code.
    cells = tuple(CellType(frame.f_locals.get(name)) for name in code.co_freevars)
    settings = {name: value for name, value in frame.f_locals.items() if isinstance(value, float | int | str)}
    patches[code] = [FunctionType(code, frame.f_globals, closure=cells), settings]


def _is_users_code(code: CodeType, namespace: dict[str, Any]) -> bool:
    if code.co_name == "<module>" or code.co_filename == "<template>":
        return False  # The one only defines things, as an import does. The other is a compiled chat template.
    if code.co_filename == "<string>":
        # Python writes a dataclass's and a named tuple's methods so. Anything else was typed, or given to `exec`.
        return not (code.co_name.startswith("__") or str(namespace.get("__name__")).startswith("namedtuple_"))
    return not is_installed(namespace.get("__name__"))
