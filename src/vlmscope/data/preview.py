"""The first rows of a table as a model will get them, for a notebook and for the terminal."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from vlmscope.data.clips import Clip
from vlmscope.data.images import Picture, image_size, open_image

_ROWS_IN_NOTEBOOK = 5
_ROWS_IN_TERMINAL = 3
_THUMBNAIL = (96, 96)
_LONGEST_TEXT = 400
_MOST_PICTURES = 4


class Table(Protocol):
    """What a preview needs of `Samples`, which themselves show one."""

    @property
    def columns(self) -> Mapping[str, Any]: ...

    @property
    def origins(self) -> Mapping[str, str]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Table: ...

    def coordinates(self) -> Mapping[str, Any]: ...

    def cells(self, name: str, /) -> Sequence[Any]: ...

    def text(self, name: str, row: int, /) -> str: ...

    def _stills(self, row: int, /) -> Sequence[Picture]: ...

    def clip(self, row: int, /) -> Clip | None: ...


def as_html(data: Table) -> str:
    first = data[:_ROWS_IN_NOTEBOOK]
    names = [
        name for name in dict.fromkeys(["image", "video", "prompt", "label", *first.columns]) if name in first.columns
    ]
    texts = first.coordinates()
    header = "".join(
        f"<th>{html.escape(name)}<br><small>{html.escape(_origin(data, name))}</small></th>" for name in names
    )
    rows = []
    for row in range(len(first)):
        cells = []
        for name in names:
            if name == "image":
                cells.append("".join(map(_thumbnail, first._stills(row)[:_MOST_PICTURES])) or "no picture")
            elif name == "video":
                cells.append(_strip(first.clip(row)))
            else:
                cell = texts[name][row] if name in texts else type(first.columns[name][row]).__name__
                cells.append(html.escape(_shortened("" if cell is None else cell)))
        rows.append("".join(f'<td style="text-align: left; white-space: pre-wrap">{cell}</td>' for cell in cells))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    note = "<small>The first five.</small>" if len(data) > len(first) else ""
    return f'<b>{len(data)} samples</b><table class="dataframe"><tr>{header}</tr>{body}</table>{note}'


def as_text(data: Table, label: str) -> str:
    origins = [f"{name} {origin}" for name in ("image", "video", "prompt") if (origin := _origin(data, name))]
    lines = [f"Read {len(data)} samples: {', '.join([*origins, f'label from {label}'])}. They begin:"]
    for row in range(min(len(data), _ROWS_IN_TERMINAL)):
        clip = data.clip(row)
        videos = ["{} ({} x {})".format(Path(clip.name).name, *clip.size)] if clip else []
        pictures = ", ".join([*map(_described, data._stills(row)), *videos]) or "no picture"
        cell = data.cells(label)[row]
        lines.append(f"  {pictures} | {_shortened(data.text('prompt', row))!r} | {_shortened(cell)!r}")
    return "\n".join(lines)


def _origin(data: Table, name: str) -> str:
    origin = data.origins.get(name)
    return f"from {origin}" if origin else ""


def _shortened(cell: Any) -> str:
    text = str(cell)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _described(picture: Picture) -> str:
    name = Path(picture).name if isinstance(picture, str | Path) else "a picture"
    return "{} ({} x {})".format(name, *image_size(picture))


def _strip(clip: Clip | None) -> str:
    if clip is None or not clip._is_settled:
        return html.escape(repr(clip)) if clip else "no video"
    try:
        frames = clip._frames
    except (OSError, ValueError, ImportError) as error:
        return html.escape(str(error))
    caption = f"{len(frames.times)} frames, from {frames.times[0]:g} to {frames.times[-1]:g} s"
    spacing = -(-len(frames.times) // _MOST_PICTURES)
    return f"{''.join(map(_thumbnail, frames.pictures[::spacing]))}<br><small>{caption}</small>"


def _thumbnail(picture: Picture) -> str:
    try:
        image = open_image(picture).copy()
    except (OSError, ValueError) as error:
        return html.escape(str(error))
    image.thumbnail(_THUMBNAIL)
    buffer = io.BytesIO()
    image.save(buffer, "jpeg")
    source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img src="{source}" title="{html.escape(_described(picture))}">'
