"""Chat messages as columns: the images, the last question, its answer, and the turns before."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

IMAGE = "<image>"
VIDEO = "<video>"
COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_IMAGE_KEYS = ("image", "url", "path", "image_url")
_VIDEO_KEYS = ("video", "url", "path", "video_url")
_CLIP_ARGUMENTS = {"fps": "fps", "nframes": "count", "num_frames": "count", "video_start": "start", "video_end": "end"}


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and bool(cell) and all(isinstance(turn, Mapping) for turn in cell)


def take_chats(columns: dict[str, list[Any]]) -> list[Any] | None:
    """Removes them from the columns. They may also be a `prompt` of messages, and its `completion`."""
    holding = [key for key in ("prompt", "completion", *COLUMNS) if any(map(is_chat, columns.get(key, ())))]
    if holding[:2] == ["prompt", "completion"]:
        return [[*(a or ()), *(b or ())] for a, b in zip(columns.pop("prompt"), columns.pop("completion"), strict=True)]
    return columns.pop(holding[0]) if holding and (holding[0] == "prompt" or "prompt" not in columns) else None


def turns_of(history: Any) -> tuple[tuple[str, str], ...]:
    """Return a chat's turns, from (role, text) pairs or from messages of text."""
    pairs: list[Any] = [
        (turn.get("role"), turn.get("content")) if isinstance(turn, Mapping) else turn for turn in history
    ]
    for turn in pairs:
        if not (
            isinstance(turn, list | tuple) and len(turn) == 2 and str(turn[0]) in _ROLES and isinstance(turn[1], str)
        ):
            raise ValueError(
                f"A turn of history is (role, text), with the role system, user or assistant: not {turn!r:.80}."
            )
    return tuple((_ROLES[role], text) for role, text in pairs)


def chat_columns(chats: list[Any], images: list[Any], videos: list[Any]) -> dict[str, list[Any]]:
    """`images` and `videos` have each row's own, for messages that only mark where those go.

    A message's settings for its video come back in the column `video_settings`, as arguments of `Clip`.
    """
    rows = []
    for row, (chat, pictures, video) in enumerate(zip(chats, images, videos, strict=True)):
        spare = [] if pictures is None else list(pictures) if isinstance(pictures, list | tuple) else [pictures]
        try:
            rows.append(_row(chat, spare, video))
        except ValueError as error:
            raise ValueError(f"In the messages of sample {row}: {error}") from None
    filled = [name for name in rows[0] if name == "image" or any(row[name] is not None for row in rows)]
    return {name: [row[name] for row in rows] for name in filled}


def _row(chat: Any, spare: list[Any], video: Any) -> dict[str, Any]:
    if not is_chat(chat):
        raise ValueError("a chat is a list of messages, each with a role and content.")
    if video is not None and not spare and str(chat).count(IMAGE) == 1 and VIDEO not in str(chat):
        chat = _with_video_marked(chat)
    turns = []
    slots: list[Any] = []
    videos: list[Any] = []
    for message in chat:
        role = message.get("role", message.get("from"))
        content = message.get("content", message.get("value"))
        if str(role).lower() not in _ROLES:
            raise ValueError(f"the role {role!r} is not system, user or assistant.")
        parts = content if isinstance(content, list | tuple) else [content]
        turns.append((_ROLES[str(role).lower()], "".join(_text(part, slots, videos) for part in parts)))
    response = turns.pop()[1] if turns[-1][0] == "assistant" else None
    if not turns or turns[-1][0] != "user":
        raise ValueError("a chat must end with the user's turn, or with one answer to it.")

    # With no marks, the pictures go before the first question.
    if spare and not slots:
        first = next(n for n, (role, _) in enumerate(turns) if role == "user")
        turns[first] = ("user", IMAGE * len(spare) + turns[first][1])
        slots = [None] * len(spare)
    marked = sum(slot is None for slot in slots)
    if marked != len(spare):
        raise ValueError(f"they mark {marked} images without giving them, and the image column has {len(spare)}.")
    pictures = [spare.pop(0) if slot is None else slot for slot in slots]
    image = pictures[0] if len(pictures) == 1 else pictures or None

    # With no video, `<video>` in a text is just a word.
    videos = [part for part in videos if part or video is not None]
    if len(videos) > 1:
        raise ValueError("a sample takes one video, and they have several.")
    part = videos[0] if videos else {}
    source = next((part[key] for key in _VIDEO_KEYS if part.get(key) is not None), None)
    if source is not None and video is not None:
        raise ValueError("they give a video, and so does the video column.")
    if videos and source is None and video is None:
        raise ValueError("they mark a video without giving it, and the row has none.")
    if video is not None and not videos:
        first = next(n for n, (role, _) in enumerate(turns) if role == "user")
        turns[first] = ("user", VIDEO + turns[first][1])
    limits = [key for key in ("max_frames", "min_frames") if part.get(key) is not None]
    if limits:
        raise ValueError(f"a video's {limits[0]} is not followed. Give its nframes or its fps alone.")
    settings = {name: part[key] for key, name in _CLIP_ARGUMENTS.items() if part.get(key) is not None}
    return {
        "image": image,
        "video": video if source is None else source.get("url", source) if isinstance(source, Mapping) else source,
        "video_settings": settings or None,
        "prompt": turns[-1][1] or None,
        "response": response or None,
        "history": tuple(turns[:-1]) or None,
    }


def _with_video_marked(chat: Any) -> list[dict[str, Any]]:
    """Mark the video as one, since LLaVA's files mark it as they do a picture."""
    return [
        {key: part.replace(IMAGE, VIDEO) if isinstance(part, str) else part for key, part in message.items()}
        for message in chat
    ]


def _text(part: Any, slots: list[Any], videos: list[Any]) -> str:
    """Return the text. Each image goes into `slots`, as None if only marked, and each video into `videos`."""
    part = {"type": "text", "text": part} if isinstance(part, str) else part
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if kind == "text":
        # A template puts its own line break after an image.
        text = str(part.get("text") or "").replace(f"{IMAGE}\n", IMAGE).replace(f"{VIDEO}\n", VIDEO)
        slots += [None] * text.count(IMAGE)
        videos += [{}] * text.count(VIDEO)
        return text
    if kind in ("video", "video_url"):
        videos.append(part)
        return VIDEO
    if kind not in ("image", "image_url"):
        raise ValueError(f"content is text, images or a video, not {kind!r}.")
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    slots.append(source.get("url", source) if isinstance(source, Mapping) else source)
    return IMAGE
