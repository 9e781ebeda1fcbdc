"""Guess where an unknown model's towers are, from its module tree alone. `confirmation` tests the guess."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from vlmscope.anatomy.family import Tower, join_path

PATHS_HELP = (
    'Name the modules yourself: paths={"vision": "its.list.of.blocks", "projector": "its.projector", '
    '"llm": "its.list.of.blocks"}.'
)
_NORMS = (
    *("norm", "final_layer_norm", "final_layernorm", "post_layernorm", "layernorm", "ln_post", "ln_f", "post_norm"),
    "embedding_norm",
)


def guess_towers(model: PreTrainedModel, paths: Mapping[str, str]) -> tuple[Tower, Tower | None]:
    """Return the vision tower and the LLM: the longest list of blocks in each part that transformers points to."""
    modules = dict(model.named_modules())
    _check_paths(paths, modules)
    kind = model.config.model_type
    if model.config.is_encoder_decoder or getattr(model.config.get_text_config(), "is_encoder_decoder", False):
        raise ValueError(f"{kind!r} has an encoder-decoder language model, and vlmscope follows decoder-only ones.")
    if model.main_input_name == "pixel_values" and not hasattr(model, "generate") and "llm" not in paths:
        return _tower(modules, "vision", paths.get("vision") or _longest_list(modules, model, ""), kind), None

    encoder = model.get_encoder(modality="image")
    vision = paths.get("vision") or (None if encoder in (model, None) else _longest_list(modules, encoder, ""))
    tower = _tower(modules, "vision", vision, kind)
    outside = next((name for name, module in modules.items() if module is encoder and name), tower.blocks[0])
    llm = paths.get("llm") or _longest_list(modules, model.get_decoder(), outside)
    return tower, _tower(modules, "llm", llm, kind)


def _check_paths(paths: Mapping[str, str], modules: dict[str, Any]) -> None:
    for part, path in paths.items():
        if part not in ("vision", "projector", "llm"):
            raise ValueError(f"paths has the key {part!r}. {PATHS_HELP}")
        if path not in modules:
            nearest = difflib.get_close_matches(path, modules, n=1, cutoff=0)[0]
            raise ValueError(f"The model has no module {path!r}. Did you mean {nearest!r}?")
        if part != "projector" and not isinstance(modules[path], nn.ModuleList):
            inner = _longest_list(modules, modules[path], "")
            raise ValueError(
                f"paths[{part!r}] must be the list of blocks" + (f", such as {inner!r}." if inner else ".")
            )


def _longest_list(modules: dict[str, Any], within: Any, outside: str) -> str | None:
    """Return the path of the longest list of blocks in the module `within`, leaving out those under `outside`."""
    members = set(within.modules())
    lists = []
    for name, module in modules.items():
        is_excluded = bool(outside) and f"{name}.".startswith(f"{outside}.")
        if module in members and not is_excluded and _is_list_of_blocks(name, module):
            lists.append(name)
    return max(lists, key=lambda name: len(modules[name]), default=None)


def _is_list_of_blocks(name: str, module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList) or not len(module):
        return False
    is_inside_block = "expert" in name or any(part.isdigit() for part in name.split("."))
    return not is_inside_block and all(block._modules and not isinstance(block, nn.ModuleList) for block in module)


def _tower(modules: dict[str, Any], part: str, blocks: str | None, kind: str) -> Tower:
    if blocks is None:
        what = "vision tower" if part == "vision" else "language model"
        raise ValueError(f"vlmscope finds no {what} made of a list of blocks in this {kind!r} model. {PATHS_HELP}")
    parent = blocks.rpartition(".")[0]
    owners = [parent, parent.rpartition(".")[0]] if part == "vision" else [parent]
    candidates = (join_path(owner, name) for owner in owners for name in _NORMS)
    norm = next((path for path in candidates if path in modules), None)
    return Tower("", (blocks,), norm)
