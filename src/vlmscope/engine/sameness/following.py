"""Follow a model that changes after it was wrapped, so that a call gives what a newly wrapped one would."""

from __future__ import annotations

from vlmscope.anatomy import Anatomy
from vlmscope.anatomy.anatomy import decompress
from vlmscope.anatomy.checks.rerun import Rerun, Small, process_small
from vlmscope.anatomy.inputs.prompts import without_text
from vlmscope.engine.sameness.digests import digest


def has_other_structure(anatomy: Anatomy) -> bool:
    """Whether a module, its class's `forward`, a weight's shape or the configuration has changed."""
    if anatomy.hosting:
        return False
    decompress(anatomy.given.model)
    if anatomy.structure() != anatomy.built_on:
        return True
    # The texts of a zero-shot classifier were embedded once, by weights that no call runs.
    return bool(anatomy.zero_shot) and _has_changed(anatomy, "text encoder", digest(anatomy.dual_encoder))


def follow_processor(anatomy: Anatomy) -> Small:
    """Rerun the processor on a small picture, and forget what rests on its earlier behaviour if that has changed."""
    small = process_small(anatomy)
    if _has_changed(anatomy, "pixels", digest(without_text(small.inputs or {}))):
        anatomy.forget_shapes()
    elif small.user_code:
        # It may treat the small picture as before, and a larger one otherwise.
        anatomy.processed_shapes.clear()
    return small


def follow_video_processor(anatomy: Anatomy) -> Small:
    """The same with a small clip."""
    small = process_small(anatomy, as_clip=True)
    if _has_changed(anatomy, "frames", digest(without_text(small.inputs or {}))) or small.user_code:
        anatomy.forget_shapes()
    return small


def runs_other_patches(anatomy: Anatomy, small: Small) -> bool:
    """Whether a discovered model now runs other code of the user's than when it was measured."""
    if not anatomy.discovered:
        return False
    brief = Rerun(anatomy, small, None, generates=False).brief
    return brief is not None and _has_changed(anatomy, "patches", set().union(*brief.user_code.values()))


def _has_changed(anatomy: Anatomy, name: str, value: object) -> bool:
    earlier = anatomy.last_seen.get(name, value)
    anatomy.last_seen[name] = value
    return earlier != value
