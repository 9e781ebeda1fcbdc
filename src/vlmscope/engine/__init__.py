"""From a call to arrays: lower it to a program of runs, plan each batch of a run as a job, run the job, and label the
values. Data travels one way, from `program/` through `compile/`, `plan/` and `runtime/` to `output/`."""

from vlmscope.engine.compile.context import after_prefill
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.edited_model import Carrier, suspended
from vlmscope.engine.fitting import Training, fit, joined_fits
from vlmscope.engine.following import follow_processor, follow_video_processor, has_other_structure, runs_other_patches
from vlmscope.engine.gradient_check import checked_stretches, describe_faults
from vlmscope.engine.hooks import as_hooks
from vlmscope.engine.output.results import Results
from vlmscope.engine.output.tensors import Tensors
from vlmscope.engine.plan.cache import Cache
from vlmscope.engine.plan.resources import Resources
from vlmscope.engine.program.execution import Execution
from vlmscope.engine.program.explain import explain
from vlmscope.engine.program.lowering import Call, lower, standing_actions
from vlmscope.engine.remote import RemoteError, load_remote
from vlmscope.engine.selected import Selected
from vlmscope.engine.tracing import Traced

__all__ = [
    "Cache", "Call", "Carrier", "Execution", "Generation", "RemoteError", "Resources", "Results", "Selected", "Tensors",
    "Traced", "Training", "after_prefill", "as_hooks", "checked_stretches", "describe_faults", "explain", "fit",
    "follow_processor", "follow_video_processor", "has_other_structure", "joined_fits", "load_remote", "lower",
    "runs_other_patches", "standing_actions", "suspended",
]  # fmt: skip
