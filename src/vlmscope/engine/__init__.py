"""From a call to arrays. `docs/engine.md` follows one call all the way.

`program/` lowers the call to runs, `compile/` checks each run on its samples, and `plan/` writes each batch as a job.
`running/` hands the jobs to the interpreter in `runtime/`, here or through `remote/`, and `output/` labels the values.
`sameness/` says what may be reused, and `user_passes/` serves a forward pass that the user makes.
"""

from vlmscope.engine.compile.context import after_prefill
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.compile.gradient_check import checked_stretches, describe_faults
from vlmscope.engine.output.results import Results
from vlmscope.engine.output.tensors import Tensors
from vlmscope.engine.plan.cache import Cache
from vlmscope.engine.plan.resources import Resources
from vlmscope.engine.program.execution import Execution
from vlmscope.engine.program.explain import explain
from vlmscope.engine.program.fitting import Training, fit, joined_fits
from vlmscope.engine.program.lowering import Call, lower, standing_actions
from vlmscope.engine.remote import RemoteError, load_remote
from vlmscope.engine.running.tracing import Traced
from vlmscope.engine.sameness.following import (
    as_classifier,
    follow_processor,
    follow_video_processor,
    has_other_structure,
    runs_other_patches,
)
from vlmscope.engine.user_passes.edited_model import Carrier, suspended
from vlmscope.engine.user_passes.hooks import as_hooks
from vlmscope.engine.user_passes.selected import Selected

__all__ = [
    "Cache", "Call", "Carrier", "Execution", "Generation", "RemoteError", "Resources", "Results", "Selected", "Tensors",
    "Traced", "Training", "after_prefill", "as_classifier", "as_hooks", "checked_stretches", "describe_faults",
    "explain", "fit", "follow_processor", "follow_video_processor", "has_other_structure", "joined_fits", "load_remote",
    "lower", "runs_other_patches", "standing_actions", "suspended",
]  # fmt: skip
