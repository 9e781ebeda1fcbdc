"""From a graph to arrays: compile it to actions, check them on the data, plan each batch, and interpret the plan."""

from vlmscope.engine.experiment import Experiment
from vlmscope.engine.explain import explain
from vlmscope.engine.generation import Generation
from vlmscope.engine.gradients import gradients
from vlmscope.engine.hooks import as_hooks
from vlmscope.engine.remote import RemoteError, load_remote
from vlmscope.engine.running import run
from vlmscope.engine.selected import Selected
from vlmscope.engine.tracing import Traced

__all__ = [
    "Experiment",
    "Generation",
    "RemoteError",
    "Selected",
    "Traced",
    "as_hooks",
    "explain",
    "gradients",
    "load_remote",
    "run",
]
