"""Choose the frames of each clip for a model, and refuse a clip that the model cannot take."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int
from PIL import Image
from transformers.video_utils import VideoMetadata

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.inputs.clips import as_videos, frames_per_token
from vlmscope.data import Clip, Samples

_SHORT_CLIP = 16
"""So many frames are quick to process, which then shows exactly how many tokens they make."""


def video_processor_of(anatomy: Anatomy) -> Any:
    """Return the processor's part for videos, or None for a model that takes none."""
    family = anatomy.family
    # A family that is measured finds out on the first clip.
    may_take_video = family.llm is not None and (family.video is not None or family.is_measured)
    return getattr(anatomy.processor, "video_processor", None) if may_take_video else None


def with_frames(anatomy: Anatomy, data: Samples, progress: bool) -> Samples:
    """Return the samples with their clips' frames chosen, once those are known to be sound and to fit the model."""
    if not data.has_clips:
        return data
    videos = video_processor_of(anatomy)
    if videos is None:
        raise ValueError(
            f"{anatomy.name} takes no video. To show it frames as pictures, give those as image=. To run without the "
            "video, use data.assign(video=None)."
        )
    data = data._with_frames(partial(_own_sampling, videos))
    for row in range(len(data)):
        clip = data.clip(row)
        if clip is not None:
            _refuse_long(anatomy, clip, row)
            _refuse_pictures_beside(anatomy, data, row)
    data._check_clips(progress)
    return data


def _own_sampling(videos: Any, count: int, duration: float, size: tuple[int, int]) -> Int[np.ndarray, " taken"]:
    """Choose frames as the video processor would. One that names neither a number nor a rate takes every frame."""
    has_rule = videos.do_sample_frames or getattr(videos, "num_frames", None) or getattr(videos, "fps", None)
    # Some processors refuse a video with fewer frames than they would take.
    is_short = not getattr(videos, "fps", None) and count <= (getattr(videos, "num_frames", None) or 0)
    if not has_rule or is_short:
        return np.arange(count)
    metadata = VideoMetadata(count, count / duration, *size, duration)
    return np.asarray(videos.sample_frames(metadata=metadata), int)


def _refuse_long(anatomy: Anatomy, clip: Clip, row: int) -> None:
    """Refuse a clip that is past the context. This comes before decoding, as an hour would not fit the memory."""
    try:
        frames = clip._frames
    except (OSError, ValueError):
        return  # That is reported with the other rows' faults.
    count = len(frames.times)
    limit = anatomy.context
    if not limit or count <= _SHORT_CLIP:
        return
    tokens = _least_tokens(anatomy, count, frames.size)
    if tokens > limit:
        raise ValueError(
            f"The {count:,} frames of sample {row} make at least {tokens:,} tokens, past this model's context of "
            f"{limit:,}. Take fewer, as vs.Clip(path, count=8) does."
        )


def _least_tokens(anatomy: Anatomy, count: int, size: tuple[int, int]) -> int:
    """Return a lower bound on the tokens that so many frames of that size make."""
    videos = video_processor_of(anatomy)
    if hasattr(videos, "get_num_of_video_patches") and hasattr(videos, "merge_size"):
        # The more frames there are, the smaller these may make each.
        return videos.get_num_of_video_patches(count, size[1], size[0], {}) // videos.merge_size**2
    if anatomy.family.is_measured:
        return count // frames_per_token(anatomy.processor)

    remembered = anatomy.observations.processed_shapes
    key = ("tokens of a frame", repr(vars(videos)), size)
    if key not in remembered:
        pictures = [Image.new("RGB", size)] * 2
        clips = as_videos([Clip(pictures, fps=1)._frames], [pictures], 1)
        ids = anatomy.processor(text=[anatomy.processor.video_token], return_tensors="pt", **clips)["input_ids"]
        remembered[key] = int(np.isin(ids, anatomy.placeholders()).sum()) // len(pictures)
    return count * remembered[key]


def _refuse_pictures_beside(anatomy: Anatomy, data: Samples, row: int) -> None:
    video = anatomy.family.video
    if data._stills(row) and not (video and video.joins_pictures):
        raise ValueError(
            f"Sample {row} has both pictures and a video, and {anatomy.name} takes only one of the two in a prompt. "
            "Give the frames as further pictures."
        )
