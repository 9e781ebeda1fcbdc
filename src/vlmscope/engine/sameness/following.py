"""Follow a model that changes after it was wrapped, so that a call gives what a newly wrapped one would."""

from __future__ import annotations

from collections.abc import Sequence

from vlmscope.anatomy import Anatomy
from vlmscope.anatomy.added_sites.classes import with_texts
from vlmscope.anatomy.anatomy import decompress
from vlmscope.anatomy.checks.rerun import Rerun, process_small
from vlmscope.anatomy.inputs.prompts import without_text
from vlmscope.anatomy.observing.reruns import Small
from vlmscope.engine.sameness.digests import digest


def has_other_structure(anatomy: Anatomy) -> bool:
    """Say whether a module, its class's `forward`, a weight's shape or the configuration has changed."""
    if anatomy.hosting:
        return False
    decompress(anatomy.given.model)
    if anatomy.has_other_modules():
        return True
    # The texts of a zero-shot classifier were embedded once, by weights that no call runs.
    embedded_by = anatomy.options.text_encoder
    return embedded_by is not None and embedded_by != digest(anatomy.dual_encoder)


def as_classifier(anatomy: Anatomy, texts: Sequence[str]) -> Anatomy:
    """Give a dual encoder logits for some texts, and note the weights that embedded those."""
    return with_texts(anatomy, texts).with_options(text_encoder=digest(anatomy.dual_encoder))


def follow_processor(anatomy: Anatomy) -> Small:
    """Rerun the processor on a small picture, and forget what rests on its earlier behaviour if that has changed."""
    small = process_small(anatomy)
    if _gives_other_output(anatomy, "picture", small):
        anatomy.forget_shapes()
    elif small.user_code:
        # It may treat the small picture as before, and a larger one otherwise.
        anatomy.observations.processed_shapes.clear()
    return small


def follow_video_processor(anatomy: Anatomy) -> Small:
    """Do as `follow_processor` does, with a small clip."""
    small = process_small(anatomy, as_clip=True)
    if _gives_other_output(anatomy, "clip", small) or small.user_code:
        anatomy.forget_shapes()
    return small


def runs_other_patches(anatomy: Anatomy, small: Small) -> bool:
    """Say whether a model whose family was measured now runs other code of the user's than it did then."""
    if not anatomy.family.is_measured:
        return False
    brief = Rerun(anatomy, small, None, generates=False).brief
    if brief is None:
        return False
    patches = set().union(*brief.user_code.values())
    # The first are kept, since an edited model shares them with its original, and each must notice the change itself.
    if anatomy.observations.measured_patches is None:
        anatomy.observations.measured_patches = patches
    return patches != anatomy.observations.measured_patches


def _gives_other_output(anatomy: Anatomy, kind: str, small: Small) -> bool:
    outputs = anatomy.observations.processor_outputs
    output = digest(without_text(small.inputs or {}))
    earlier = outputs.get(kind, output)
    outputs[kind] = output
    return earlier != output
