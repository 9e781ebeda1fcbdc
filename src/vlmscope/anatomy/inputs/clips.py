"""Hand clips to a model's processor with their true times."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image
from transformers.video_utils import VideoMetadata

from vlmscope.data.clips import Frames

_TICKS = 10**6
"""A processor divides a frame's number by a rate. With so many to the second, any time has a number."""


def as_videos(clips: list[Frames], pictures: list[list[Image.Image]], least: int) -> dict[str, Any]:
    """Return the processor's arguments for some clips, whose frames are to show those pictures.

    A token that covers `least` frames is filled up with the last one, as the processors do for all but a lone frame.
    """
    arrays = [_as_array(frames + frames[-1:] * (least - len(frames))) for frames in pictures]
    metadata = [_metadata(clip, len(array)) for clip, array in zip(clips, arrays, strict=True)]
    return {"videos": arrays, "video_metadata": metadata, "do_sample_frames": False}


def frames_per_token(processor: Any) -> int:
    return getattr(getattr(processor, "video_processor", None), "temporal_patch_size", None) or 1


def _as_array(frames: list[Image.Image]) -> np.ndarray:
    """Stack frames with their channels first, as a processor would have to guess that axis in a frame 3 pixels high."""
    if all(frame is frames[0] for frame in frames):
        return np.array(frames[0]).transpose(2, 0, 1)[None].repeat(len(frames), 0)
    return np.stack([np.asarray(frame).transpose(2, 0, 1) for frame in frames])


def _metadata(clip: Frames, count: int) -> VideoMetadata:
    times = [*clip.times, *clip.times[-1:] * (count - len(clip.times))]
    # Qwen2.5-VL takes the frames' rate for their number over the total, which must thus be that of their own stretch.
    return VideoMetadata(
        total_num_frames=round(count * clip.gap * _TICKS),
        fps=_TICKS,
        width=clip.size[0],
        height=clip.size[1],
        duration=clip.duration,
        frames_indices=[round(time * _TICKS) for time in times],
    )
