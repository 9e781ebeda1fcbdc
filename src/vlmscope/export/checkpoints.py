"""Write folded weights as a whole checkpoint or as a PEFT LoRA, and load either again."""

from __future__ import annotations

import importlib.util
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import BitsAndBytesConfig, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from vlmscope.anatomy import Anatomy
from vlmscope.anatomy.family import join_path
from vlmscope.anatomy.loading.adapters import twin_of
from vlmscope.anatomy.loading.checkpoints import load_checkpoint
from vlmscope.anatomy.observing.memory import ROOM_FOR_WEIGHTS, memory_of
from vlmscope.export.folding import Folding
from vlmscope.export.layers import with_weights

_ROUNDING = 1e-6
"""The share of a weight's norm that is taken for float32's error in computing its change."""


def write_checkpoint(anatomy: Anatomy, folding: Folding, folder: Path) -> list[str]:
    """Return the names of the weights that have changed."""
    changed = {}
    for layer, old_weights, new_weights in folding.weights():
        for path, old, new in zip((layer.weight, layer.bias), old_weights, new_weights, strict=True):
            if path and not torch.equal(old, new):
                changed[path] = _finite(new.to(anatomy.model.get_parameter(path).dtype).contiguous(), path)

    twin = with_weights(anatomy.given.model, changed, _prefix(anatomy))
    if _is_tied(anatomy.given.model) and not _is_tied(twin):
        # The words' embeddings and the head were one matrix, and only one of them is to change.
        for config in (twin.config, twin.config.get_text_config()):
            config.tie_word_embeddings = False
    if twin.can_generate():
        # transformers loads, and refuses to save, such published settings as a temperature with no sampling.
        settings = twin.generation_config
        twin.generation_config = GenerationConfig()
        twin.save_pretrained(folder)
        settings.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True, keys_to_pop=["compile_config"])
    else:
        twin.save_pretrained(folder)
    return list(changed)


def load_written_checkpoint(anatomy: Anatomy, folder: Path) -> tuple[Any, Any]:
    return _load_beside(anatomy.given.model, folder, {})


def _load_beside(model: Any, name: str | Path, options: dict[str, Any]) -> tuple[Any, Any]:
    """Load a checkpoint on the model's device, or on the host if there is no room there."""
    fits = model.get_memory_footprint() < ROOM_FOR_WEIGHTS * memory_of(model.device).free
    return load_checkpoint(name, model.dtype, model.device if fits else "cpu", None, {}, options)[:2]


def write_adapter(anatomy: Anatomy, folding: Folding, folder: Path) -> list[str]:
    """Return the names of the weights that the adapter changes."""
    if not importlib.util.find_spec("peft"):
        raise ValueError("An adapter needs PEFT. Install it with: pip install peft")
    import peft

    _require_adaptable(anatomy, folding)
    factors = {}
    shifts = {}
    changed = []
    for layer, (weight, bias), (new_weight, new_bias) in folding.weights():
        path = join_path(_prefix(anatomy), layer.module)
        change = _finite(new_weight - weight, layer.weight)
        factors[path] = _low_rank(change.movedim(layer.axis, 0), _ROUNDING * weight.norm())
        changed += [layer.weight] if factors[path][0].numel() else []
        if layer.bias and not torch.equal(bias, new_bias):
            shifts[path] = new_bias - bias
            changed.append(layer.bias)

    # vLLM takes one rank for all layers, so the smaller ones are filled up with zeros.
    rank = max(1, *(len(read) for _, read in factors.values()))
    targets = "|".join(map(re.escape, factors))
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules=targets, lora_bias=bool(shifts), revision=anatomy.revision
    )
    twin = twin_of(anatomy.given.model)
    if shifts and any(isinstance(twin.get_submodule(path), torch.nn.Embedding) for path in factors):
        raise ValueError("A LoRA cannot change both the words' embeddings and a bias. Save with adapter=False.")
    with _leaving_as_is(anatomy.given.model):
        adapted = peft.get_peft_model(twin, config)
    for path, (write, read) in factors.items():
        _fill(twin.get_submodule(path), write, read, shifts.get(path))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return changed


def load_written_adapter(anatomy: Anatomy, folder: Path) -> Any:
    """Put it on the base model as its files hold that, since the weights in memory may have been changed."""
    import peft

    model = anatomy.given.model
    options = {"revision": anatomy.revision}
    if isinstance(anatomy.quantisation, BitsAndBytesConfig):
        options["quantization_config"] = anatomy.quantisation
    base, _ = _load_beside(model, model.name_or_path, options)
    with _leaving_as_is(model):
        return peft.PeftModel.from_pretrained(base, folder)


def _require_adaptable(anatomy: Anatomy, folding: Folding) -> None:
    model = anatomy.model
    words = model.get_input_embeddings() if anatomy.family.llm else None
    for layer in folding.layers:
        module = model.get_submodule(layer.module)
        if _is_tied(model) and module in (words, model.get_output_embeddings()):
            raise ValueError(
                "The edits change one of the words' embeddings and the head, which are one matrix in this model. "
                "Merging a LoRA would change both. Save with adapter=False, which unties them."
            )
        if not (layer.weight.endswith(".weight") and (isinstance(module, torch.nn.Linear) or module is words)):
            raise ValueError(
                f"The edits change {layer.weight}, and a LoRA changes only linear layers and the words' embeddings. "
                "Save with adapter=False."
            )


@contextmanager
def _leaving_as_is(model: torch.nn.Module) -> Iterator[None]:
    """PEFT freezes the weights that a twin shares with the model, and draws from the user's random state."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        with torch.random.fork_rng(), warnings.catch_warnings():
            # If one layer's adapter has a bias then all have, and it stays zero where the layer has none.
            warnings.filterwarnings("ignore", message=".*lora_bias.*")
            yield
    finally:
        for weight in trained:
            weight.requires_grad = True


def _fill(adapted: Any, write: Tensor, read: Tensor, shift: Tensor | None) -> None:
    if adapted.lora_embedding_A:
        writing = adapted.lora_embedding_B["default"]
        reading = adapted.lora_embedding_A["default"]
    else:
        writing = adapted.lora_B["default"].weight
        reading = adapted.lora_A["default"].weight
    writing.data.zero_()[:, : len(read)] = write
    reading.data.zero_()[: len(read)] = read
    if shift is not None:
        adapted.lora_B["default"].bias.data.copy_(shift)


def _low_rank(
    change: Float[Tensor, "out in"], tolerance: Tensor
) -> tuple[Float[Tensor, "out rank"], Float[Tensor, "rank in"]]:
    """Return two thin matrices whose product is the change. Small ranks are tried first, being quick and usual."""
    rank = 8
    while True:
        rank = min(rank, *change.shape)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            left, singular, right = torch.svd_lowrank(change, rank)
        if singular[-1] <= tolerance or rank == min(change.shape):
            is_kept = singular > tolerance
            return left[:, is_kept] * singular[is_kept], right[:, is_kept].T
        rank *= 4


def _finite(weight: Tensor, path: str) -> Tensor:
    if not weight.isfinite().all():
        raise ValueError(f"With the edits, {path} would hold NaN or infinity in {weight.dtype}.")
    return weight


def _is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def _prefix(anatomy: Anatomy) -> str:
    """The sites of a CLIP or SigLIP model are in its vision half."""
    return "" if anatomy.dual_encoder is None else "vision_model"
