"""Refuse a gradient that would pass through a part of the model whose backward pass is wrong."""

from __future__ import annotations

from contextlib import suppress

from vlmscope.anatomy import Anatomy
from vlmscope.anatomy.checks.derivatives import Stretch, check_derivatives
from vlmscope.anatomy.observing.memory import OUT_OF_MEMORY
from vlmscope.anatomy.observing.reruns import RerunResults
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.sameness.model_state import behaviour_of

_LARGEST_BATCH = 8


def checked_stretches(anatomy: Anatomy) -> list[Stretch]:
    """Test the model's backward pass, unless that was done and its rerun shows that the same code still runs."""
    rerun = anatomy.options.rerun
    if anatomy.hosting or rerun is None:
        return []
    brief = rerun.brief
    if brief is None or rerun.towers != anatomy.towers or any(brief.user_code.values()):
        # A hook or a patch may act otherwise than it did in the last call.
        return _checked_with_users_code(anatomy, rerun)
    # A kernel with no backward can give the very same numbers, so the functions that ran count too.
    behaviour = behaviour_of(anatomy)
    code = set(brief.all_code.values())
    known = anatomy.observations.checked_derivatives
    if known.get("behaviour") != behaviour or not code <= known["code"]:
        known.update(behaviour=behaviour, code=code, stretches=check_derivatives(anatomy, rerun.some_inputs))
    return known["stretches"]


def _checked_with_users_code(anatomy: Anatomy, rerun: RerunResults) -> list[Stretch]:
    """Check on the user's own samples, since their code may hold a tensor that fits only a whole batch of those."""
    patched = [tower for tower in anatomy.towers if rerun.brief and rerun.brief.user_code[tower]]
    with suppress(IndexError, RuntimeError):
        return check_derivatives(anatomy, rerun.own_inputs(1), patched)
    try:
        return check_derivatives(anatomy, rerun.own_inputs(_LARGEST_BATCH), patched)
    except (IndexError, RuntimeError) as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        raise ValueError(
            "The gradients cannot be checked against finite differences, since the model with your hooks and patches "
            f"fails on the first sample and on the first {_LARGEST_BATCH}: {error}"
        ) from error


def require_true_gradients(experiment: Experiment) -> None:
    compiled = experiment.compiled
    runs = [(donor.feed.anatomy, donor.actions) for donor in compiled.donors]
    runs.append((compiled.anatomy, list(dict.fromkeys(action for point in compiled.points for action in point))))
    for anatomy, actions in runs:
        tracked = [action for action in actions if action.is_tracked]
        outcomes = [compiled.by_key[action.outcome or experiment.loss or ""].site.name for action in tracked]
        if tracked:
            _require_true(anatomy, tracked, outcomes)


def _require_true(anatomy: Anatomy, tracked: list[Action], outcomes: list[str]) -> None:
    faults = [stretch for stretch in checked_stretches(anatomy) if not stretch.is_sound]
    order = {"pixels": -1} | {name: place for place, name in enumerate(anatomy.sites)}
    for action, outcome in zip(tracked, outcomes, strict=True):
        crossed = [
            one for one in faults if order[one.end] > order[action.site.name] and order[one.start] < order[outcome]
        ]
        if crossed:
            raise ValueError(f"{action.label} has no true gradient. {describe_faults(crossed)}")


def describe_faults(faults: list[Stretch]) -> str:
    worst = max(faults, key=lambda stretch: stretch.error)
    others = f", and so is that of {len(faults) - 1} more parts" if faults[1:] else ""
    return (
        f"The backward pass of {worst.name} is {worst.error:.0%} off a finite difference{others}. The usual causes "
        "are a kernel with no backward (load the model with use_kernels=False), activations that are quantised, as "
        "in FP8 (load the unquantised checkpoint), and a hook or patch that detaches."
    )
