"""From a graph to arrays: compile it to checked actions, plan each batch as a job, run the job, label the values."""

from vlmscope.engine.by_value import with_token_values
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.edited_model import Carrier, suspended
from vlmscope.engine.fitting import Training, fit
from vlmscope.engine.following import follow_processor, has_other_structure, runs_other_patches
from vlmscope.engine.gradient_check import checked_stretches, describe_faults
from vlmscope.engine.hooks import as_hooks
from vlmscope.engine.output.results import Results
from vlmscope.engine.plan.cache import Cache
from vlmscope.engine.plan.explain import explain
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.remote import RemoteError, load_remote
from vlmscope.engine.running import run
from vlmscope.engine.selected import Selected
from vlmscope.engine.tracing import Traced

__all__ = [
    "Cache", "Carrier", "Experiment", "Generation", "RemoteError", "Results", "Selected", "Strategy", "Traced",
    "Training", "as_hooks", "checked_stretches", "describe_faults", "explain", "fit", "follow_processor",
    "has_other_structure", "load_remote", "run", "runs_other_patches", "suspended", "with_token_values",
]  # fmt: skip
