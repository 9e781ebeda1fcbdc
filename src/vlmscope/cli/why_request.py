"""From the options of `vlmscope why` to an explanation."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import vlmscope as vs
from vlmscope.data.images import open_image
from vlmscope.data.video_column import is_video
from vlmscope.studies.explaining.saliency import factors_of
from vlmscope.studies.explaining.why import DEFAULT_MAP


def explained(
    files: list[Path],
    prompt: str,
    answer: str | None,
    frames: int | None,
    method: str | None,
    max_new_tokens: int,
    model: str,
    loading: dict[str, Any],
) -> vs.studies.Why:
    # Whatever can be refused is refused before the model is loaded.
    sample = _sample(files, prompt, frames)
    method = method or DEFAULT_MAP
    factors_of(method)
    if answer is not None and not answer.strip():
        raise ValueError("--answer is empty. Leave it out to explain the model's own reply.")
    settings = {"max_new_tokens": max_new_tokens} if answer is None else {}
    return vs.studies.why(vs.load(model, **loading), sample, answer, method, **settings)


def _sample(files: list[Path], prompt: str, frames: int | None) -> vs.Samples:
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"There is no file {file}.")
    videos = [file for file in files if is_video(file)]
    if videos and len(files) > 1:
        raise ValueError("Give one video, or any number of pictures.")
    if frames and not videos:
        raise ValueError("--frames is for a video, and this is a picture.")
    # In a list, the prompt is this row's own, and so braces in it stand for no column.
    if videos:
        return vs.Samples(video=vs.Clip(videos[0], count=frames), prompt=[prompt])
    for file in files:
        open_image(file)
    return vs.Samples(image=[files], prompt=[prompt])
