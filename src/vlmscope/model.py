"""`load`, `wrap` and the model that they return: the one facade."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import xarray as xr

from vlmscope import engine
from vlmscope.anatomy import Anatomy, Feed
from vlmscope.anatomy.loading import load_checkpoint
from vlmscope.graph import Graph
from vlmscope.graph.sites import expand


def load(
    id_or_folder: str | Path,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    remote: bool | str = False,
    processor_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Model:
    """Load a checkpoint, on a GPU if there is one. Other keywords go to `from_pretrained`.

    The default dtype is float32 on a CPU and the checkpoint's on a GPU. The processor keeps its own defaults, apart
    from `processor_kwargs`.
    """
    if remote:
        raise NotImplementedError("This version of vlmscope runs models locally only.")
    return Model(Anatomy(*load_checkpoint(id_or_folder, dtype, device, processor_kwargs or {}, kwargs)))


def wrap(hf_model: Any, processor: Any = None) -> Model:
    """Run graphs on a model that is already loaded. With no processor, it takes only processed inputs."""
    if not (isinstance(hf_model, torch.nn.Module) and hasattr(hf_model, "base_model_prefix")):
        raise TypeError(f"wrap takes a loaded transformers model, not {type(hf_model).__name__}. For a name, use load.")
    return Model(Anatomy(hf_model, processor))


class Model:
    """A model that graphs run on. `data` is always `Samples`, or what the processor returned for one batch."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._traced = engine.traceable(anatomy.model)
        self.name, self.hf_model, self.processor = anatomy.name, anatomy.model, anatomy.processor

    def sites(self, spec: Any = None) -> list[str]:
        """Every site in the order in which the model reaches them, or those that `spec` means."""
        return list(self._anatomy.sites) if spec is None else expand(spec, list(self._anatomy.sites))

    def run(
        self, graph: Graph, data: Any, batch_size: int | None = None, *, progress: bool = True
    ) -> dict[str, xr.DataArray]:
        """Each read's values, by name. The default batch size follows from the samples' token counts."""
        return self._execute(engine.Experiment(self._anatomy, graph, data, batch_size), progress)

    def generate(
        self,
        graph: Graph,
        data: Any,
        *,
        batch_size: int | None = None,
        seed: int | None = None,
        progress: bool = True,
        **generate_kwargs: Any,
    ) -> dict[str, xr.DataArray]:
        """The reads and the generated `text`, with the edits applied throughout.

        Decoding is greedy and 32 tokens long unless `generate_kwargs` say otherwise. Sampling draws from `seed`, or
        from the one last given to `torch.manual_seed`, and leaves the global random state alone.
        """
        if "response" in getattr(data, "columns", ()):
            raise ValueError("generate writes the response itself. Drop that column with data.assign(response=None).")
        generation = engine.Generation(self._anatomy, seed, generate_kwargs)
        return self._execute(engine.Experiment(self._anatomy, graph, data, batch_size, generation), progress)

    def explain(self, graph: Graph, data: Any, batch_size: int | None = None) -> str:
        """What `run` would do and what it would cost, after all its checks, without running the model."""
        return engine.explain(engine.Experiment(self._anatomy, graph, data, batch_size))

    def token_table(self, site: str, data: Any) -> pd.DataFrame:
        """A row per token at a site: `sample, position, kind, image, tile, x0, y0, x1, y1`.

        Boxes are pixels of the original picture; for a processor's output, of the picture as it was resized. Tokens
        that belong to no image or tile have -1 there.
        """
        spaces = {self._anatomy.sites[name].space for name in self.sites(site)}
        if len(spaces) > 1:
            raise ValueError(f"The sites {site} have different tokens. Ask for one of them.")
        feed, space = Feed(self._anatomy, data), spaces.pop()
        tables = {row: feed.layouts(row)[space].table() for row in range(len(feed))}
        return pd.concat(tables, names=["sample"]).reset_index("sample").reset_index(drop=True)

    def _execute(self, experiment: engine.Experiment, progress: bool) -> dict[str, xr.DataArray]:
        with _evaluating(self.hf_model):
            return experiment.run(self._traced, progress)

    def __repr__(self) -> str:
        last = {re.sub(r"\d+", "0", name): name for name in self.sites() if not re.search(r"\d\.", name)}
        sites = [first if first == name else f"{first} to {name}" for first, name in last.items()]
        return f"Model({self.name}, {str(self.hf_model.dtype).removeprefix('torch.')}: {', '.join(sites)})"


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Dropout is off during a run, whatever mode the model was given in."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
