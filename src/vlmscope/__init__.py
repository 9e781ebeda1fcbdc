"""Causal experiments on Hugging Face vision-language models."""

from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlmscope import lens, ops, studies, tokens
    from vlmscope.circuit import Circuit
    from vlmscope.data import Clip, Samples, scenes
    from vlmscope.display import Explorer, explore, overlay
    from vlmscope.engine import RemoteError
    from vlmscope.fit import Eraser, Probes, fit_eraser, fit_probes, mlp_scores, reading_vector
    from vlmscope.graph import UNEDITED, Edit, Grad, Graph, Read, Sweep
    from vlmscope.model import Model, load, wrap
    from vlmscope.ops import Baseline, Direction, Learn, Ref, Run, load_sae, op
    from vlmscope.values import Column

__version__ = metadata.version("vlmscope")
__all__ = [
    "UNEDITED", "Baseline", "Circuit", "Clip", "Column", "Direction", "Edit", "Eraser", "Explorer", "Grad", "Graph",
    "Learn", "Model", "Probes", "Read", "Ref", "RemoteError", "Run", "Samples", "Sweep", "explore", "fit_eraser",
    "fit_probes", "lens", "load", "load_sae", "mlp_scores", "op", "ops", "overlay", "reading_vector", "scenes",
    "studies", "tokens", "wrap",
]  # fmt: skip

# Names resolve on first use, so that the command line starts without importing torch.
_HOMES = {
    "circuit": ["Circuit"],
    "data": ["Clip", "Samples", "scenes"],
    "display": ["Explorer", "explore", "overlay"],
    "engine": ["RemoteError"],
    "fit": ["Eraser", "Probes", "fit_eraser", "fit_probes", "mlp_scores", "reading_vector"],
    "graph": ["UNEDITED", "Edit", "Grad", "Graph", "Read", "Sweep"],
    "model": ["Model", "load", "wrap"],
    "ops": ["Baseline", "Direction", "Learn", "Ref", "Run", "load_sae", "op"],
    "values": ["Column"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"vlmscope.{home}"), name)
    if name in __all__:
        return import_module(f"vlmscope.{name}")
    raise AttributeError(f"module 'vlmscope' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
