"""Write an export to a draft folder, compare it with the edited model, and only then put it in its place."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from vlmscope import tokens
from vlmscope.anatomy import Anatomy, Feed
from vlmscope.anatomy.loading.adapters import has_adapters
from vlmscope.anatomy.observing.precision import rounding_of
from vlmscope.data import Samples
from vlmscope.export import checkpoints, destination
from vlmscope.export.card import write_card
from vlmscope.export.folding import Folding
from vlmscope.graph import Edit, Graph, Read
from vlmscope.ops import Scale

RunGraph = Callable[[Anatomy, Graph, Samples], Mapping[str, xr.DataArray]]
_LEAST_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Export:
    """What `save_pretrained` has written.

    Attributes:
        folder: Where it is.
        changed: The names of the weights that differ from the unedited model's.
        error: How far the reloaded model's output is from the edited model's on a trial input, relative to its size.
        effect: How far the unedited model's output is from it.
    """

    folder: Path
    changed: list[str]
    error: float
    effect: float

    def __repr__(self) -> str:
        count = len(self.changed)
        return f"Saved to {self.folder}, with {count} changed weight{'s' * (count != 1)}. {_sentence(self)}"


def save_pretrained(anatomy: Anatomy, run: RunGraph, folder: Path, is_adapter: bool, overwrite: bool) -> Export:
    _require_exportable(anatomy, is_adapter)
    destination.require_free(folder, anatomy.given.model.name_or_path, overwrite)
    trial = anatomy.example((336, 224))
    folding = Folding(Feed(anatomy, trial))

    folder.parent.mkdir(parents=True, exist_ok=True)
    # Beside the folder, the draft is on the same disk, so that moving it cannot run out of room.
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as temporary:
        draft = Path(temporary)
        anatomy.given.processor.save_pretrained(draft)
        if is_adapter:
            changed = checkpoints.write_adapter(anatomy, folding, draft)
            model = checkpoints.load_written_adapter(anatomy, draft)
            processor = anatomy.given.processor
        else:
            changed = checkpoints.write_checkpoint(anatomy, folding, draft)
            model, processor = checkpoints.load_written_checkpoint(anatomy, draft)
        reloaded = anatomy.rewrapped(same_layout=True, model=model, processor=processor).with_options(edit_layers=())

        export = Export(folder, changed, *_compared(anatomy, reloaded, run, trial))
        write_card(anatomy, draft, is_adapter, changed, _sentence(export))
        destination.move(draft, folder)
    return export


def _require_exportable(anatomy: Anatomy, is_adapter: bool) -> None:
    model = anatomy.given.model
    if not anatomy.edits.edits:
        raise ValueError("This model has no edits to save. Use model.edited(graph).save_pretrained(folder).")
    if anatomy.hosting:
        raise ValueError("A remote model's weights are on the server. Save the graph, and export where they are.")
    if anatomy.is_bridged:
        raise ValueError("A bridge has replaced the model's modules. Load the checkpoint with vs.load, and edit that.")
    if anatomy.given.processor is None:
        raise ValueError("A checkpoint is saved with its processor. Pass processor= to vs.wrap.")
    if not type(model).__module__.startswith("transformers."):
        raise ValueError(f"{type(model).__name__} is no class of transformers, which could not load it by itself.")
    if has_adapters(model):
        raise ValueError("This model has a PEFT adapter. Call merge_and_unload() first, and save with adapter=False.")
    if is_adapter and not model.name_or_path:
        raise ValueError("An adapter names its base model, and this one was loaded from none. Save with adapter=False.")
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("Some of this model's weights are offloaded. To export it, load it with device='cpu'.")
    if anatomy.quantisation and not is_adapter:
        raise ValueError(
            "Quantised weights cannot hold the edits exactly. Save with adapter=True, or load the model unquantised."
        )


def _compared(edited: Anatomy, reloaded: Anatomy, run: RunGraph, trial: Samples) -> tuple[float, float]:
    """Refuse a reloaded model that is not the edited one. Return its error at the output, and the edits' effect."""
    # Each tower's end is compared too, since the output may hardly depend on an early edit.
    ends = {block.space: block.name for block in edited.blocks if not block.unused}
    sites = [name for name in reloaded.sites if name in (*ends.values(), "llm.embed", "vision.norm", "logits")]
    sites = [name for name in sites if not reloaded.sites[name].unused]
    reads = {name: Read(name, tokens.last if name == "logits" else tokens.all) for name in sites}
    expected = run(edited, Graph(**reads), trial)

    def distances(anatomy: Anatomy, *edits: Edit) -> dict[str, float]:
        found = run(anatomy, Graph(*edits, **reads), trial)
        return {name: _distance(found[name].values, expected[name].values) for name in sites}

    errors = distances(reloaded)
    tolerances = dict.fromkeys(sites, _LEAST_TOLERANCE)
    spacing = rounding_of(edited.model)
    if spacing > torch.finfo(torch.float32).eps or edited.quantisation:
        # What rounding can explain is measured, by changing each tower's input in its last bit.
        nudges = [Edit(f"{tower}.embed", tokens.all, Scale(1 + spacing)) for tower in edited.towers]
        tolerances = {name: max(3 * noise, _LEAST_TOLERANCE) for name, noise in distances(edited, *nudges).items()}
    for name in sites:
        if not errors[name] <= tolerances[name]:
            raise ValueError(
                f"Reloaded, the export differs from the edited model by {errors[name]:.1%} at {name}, where rounding "
                f"explains {tolerances[name]:.1%}, so nothing was saved. The model or its processor may have been "
                "changed in a way that their files do not record. For an adapter, that includes any change to the "
                "weights since they were loaded, which adapter=False would keep."
            )

    unedited = edited.with_options(edit_layers=())
    return errors[sites[-1]], distances(unedited)[sites[-1]]


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the mean over the tokens of their relative distances, so that no few huge ones decide it."""
    if found.shape != expected.shape:
        return np.inf
    sizes = np.linalg.norm(expected, axis=-1)
    return float(np.mean(np.linalg.norm(found - expected, axis=-1) / sizes.clip(1e-3 * sizes.mean() + 1e-30)))


def _sentence(export: Export) -> str:
    sentence = (
        f"Reloaded, its output on a trial input is within {export.error:.1e} of the edited model's, relative to its "
        f"size. The unedited model's is {export.effect:.1e} away."
    )
    if export.effect < 3 * export.error:
        sentence += " So on that input the edits do little more than rounding does."
    return sentence
