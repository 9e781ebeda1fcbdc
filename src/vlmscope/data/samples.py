"""A table of samples: images, a prompt, and any other columns."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from PIL import Image

from vlmscope.data import preview, roles
from vlmscope.data.cells import plain
from vlmscope.data.chats import IMAGE, VIDEO, turns_of
from vlmscope.data.clips import Clip, Sampler, film_ids, portable, require_readable, short_digest
from vlmscope.data.columns import column_key, format_column
from vlmscope.data.images import Picture, fingerprint, in_eight_bits, picture_id
from vlmscope.data.manifest import read_table
from vlmscope.data.maps import maps_in
from vlmscope.data.picture_paths import download
from vlmscope.data.questions import filled
from vlmscope.data.reading import advice_on_missing, root_of, rows_to_keep
from vlmscope.data.validation import check_maps, for_each_row, refuse_unclear_rotation, sizes_of
from vlmscope.data.video_column import clips_of, is_one_video
from vlmscope.values import Column, Value, walk


class Samples(Value):
    """A table of pictures or videos, prompts and any other columns.

    A list is a column, and a scalar is repeated. Index by a column's name for its values, and by a slice, positions or
    a boolean mask for those rows. With no `image` or no `prompt`, a column with a usual name for it is taken, such as
    `img` or `question`.

    Args:
        image: Each cell is a path, a file's bytes, a PIL image or a uint8 array; a list of them; or None for text
            alone.
        prompt: The user's turn. Images go before it, or wherever it says `<image>`. In one text for all rows, `{name}`
            stands for that column's cell.
        video: Each cell is a video file, a `vs.Clip` or None. An array, a list or a folder of frames needs their rate,
            as a column `fps` or in a `Clip`. It goes after the images, or wherever the prompt says `<video>`.
        **columns: Any others. A `response` is a supplied answer, which follows the prompt, and a `history` holds the
            (role, text) of earlier turns. `split`, `twin` and `group` decide how probes and studies divide the rows.

    Example:
        >>> samples = vs.Samples(image=data["image"], prompt="What is this?", label=["empty", "busy"])
        >>> samples[samples["label"] == "busy"]
        Samples(1 rows: image, prompt, label)
    """

    columns: dict[str, tuple[Any, ...]]
    root: str | None = None
    """The manifest's folder, which the paths of masks are relative to."""

    atomic: ClassVar[bool] = True

    def __init__(self, image: Any = ..., prompt: Any = ..., *, video: Any = ..., **columns: Any) -> None:
        by_role = {"image": image, "video": video, "prompt": prompt}
        given = {name: cells for name, cells in by_role.items() if cells is not ...}
        table = _columns({name: cells for name, cells in given.items() if cells is not None} | columns)
        if isinstance(prompt, str):
            table = _columns(table | {"prompt": filled(prompt, table)})
        self._set(columns=_columns(roles.with_usual_names(table, settled=given)), root=None)
        self.__post_init__()
        roles.refuse_other_media(self.columns)

    def __post_init__(self) -> None:
        lengths = {name: len(cells) for name, cells in self.columns.items()}
        if not lengths.keys() & {"image", "video", "prompt"}:
            raise ValueError("Samples needs an image column, a video column or a prompt.")
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns must be equally long, and their lengths are {lengths}.")
        if not len(self):
            raise ValueError("There are no samples: the columns are empty.")
        if "video" in self.columns and not all(isinstance(cell, Clip | None) for cell in self.columns["video"]):
            self._set(columns=self.columns | {"video": clips_of(self.columns)})

    @classmethod
    def read(
        cls,
        path: Any,
        *,
        root: str | Path | None = None,
        names: list[str] | None = None,
        without_picture: str | None = None,
        bits: int | None = None,
        encoding: str | None = None,
        download_to: str | Path | None = None,
        **columns: Any,
    ) -> Samples:
        """Read samples from a manifest, a benchmark's files, a folder of pictures or a table in memory.

        A table whose pictures or questions would go unused is refused, and every unreadable file is reported at once.

        Args:
            path: A CSV, TSV, Excel, JSON, JSON Lines or Parquet file; a folder; a DataFrame; a Hugging Face `Dataset`;
                or chat messages.
            root: The pictures' folder, if it is not the manifest's.
            names: The columns of a file that has no header, or what each level of a folder's subfolders is.
            without_picture: "drop" or "keep", for rows that have no picture. By default such a row is refused.
            bits: How many bits of 16-bit pictures are in use, such as 12, if their files do not say.
            encoding: Of a text file, such as "cp1250", if too little of it is beyond ASCII to tell.
            download_to: A folder to fetch pictures with a URL into. Without it, a URL is an error.
            **columns: Columns to add or replace, or with None to drop. `image=vs.Column("bild")` and
                `prompt=vs.Column("frage")` name columns that do not have a usual name, and
                `prompt="Is it true that {caption}?"` fills one in. `image=None` reads text alone.
                `video=vs.Clip(vs.Column("video"), count=8)` chooses the frames of each row's video.

        Returns:
            The samples, with their columns' names in lower case.
        """
        arguments = [value._columns if isinstance(value, Clip) else value for value in columns.values()]
        wanted = [column_key(part.name) for part in walk(arguments) if isinstance(part, Column)]
        table, folder = read_table(path, wanted, names, encoding)
        pictures = root_of(root, folder or Path.cwd())
        by_role, origins = roles.with_roles(table, columns, pictures, is_root=root is not None)
        samples = cls._from_fields(columns=_columns(by_role), root=str(folder or pictures))._from(origins)
        roles.refuse_other_media(samples.columns)
        if columns.get("image", ...) is None and "video" not in samples.columns:
            return samples
        shown = [samples.columns.get(name, [None] * len(samples)) for name in ("image", "video")]
        samples = samples[rows_to_keep([video or image for image, video in zip(*shown, strict=True)], without_picture)]
        if "video" in samples.columns:
            samples._check_clips()
            return samples._with_stills_read(bits, download_to, pictures, folder) if "image" in samples else samples
        samples = samples._with_stills_read(bits, download_to, pictures, folder)
        sizes = samples.image_sizes(progress=False)
        for name in samples.columns.keys() - {"image"}:
            refuse_unclear_rotation(samples, name, sizes)
        return samples

    def _with_stills_read(self, bits: int | None, download_to: Any, pictures: Path, folder: Path | None) -> Samples:
        samples = self
        if download_to is not None:
            samples = samples._with_pictures(partial(download, folder=Path(download_to).expanduser().absolute()))
        try:
            samples = samples._with_pictures(partial(in_eight_bits, bits=bits)) if bits else samples
            for_each_row(len(samples), lambda row: sizes_of(samples._stills(row)), "Images")
        except FileNotFoundError as error:
            advice = advice_on_missing(samples.columns["image"], pictures, folder or pictures)
            raise FileNotFoundError(f"{error}{advice}") from None
        return samples

    @property
    def origins(self) -> dict[str, str]:
        """For a column that was read from others, their names."""
        return vars(self).get("_origins", {})

    def _from(self, origins: dict[str, str]) -> Samples:
        # This only informs the reader, so it is no field, and is neither compared nor saved.
        vars(self)["_origins"] = origins
        return self

    def _with_pictures(self, convert: Callable[[Any], Any]) -> Samples:
        cells = self.columns["image"]
        return self.assign(image=for_each_row(len(cells), lambda row: convert(cells[row]), "Images"))._from(
            self.origins
        )

    def join(self, source: Any, on: str = "id") -> Samples:
        """Add the columns of a second table, such as a benchmark's file of labels.

        Args:
            source: A file or a table in memory, as for `read`. It needs one row for each of these samples.
            on: The column by which rows are matched.

        Returns:
            A copy with the columns that it lacked. Those that both tables have must agree.
        """
        table = read_table(source, [column_key(on)])[0]
        key = column_key(on)
        if key not in table:
            raise ValueError(f"The second table has no column {on!r}. Its columns are {list(table)}.")
        places = pd.Index([str(plain(cell)) for cell in table[key]])
        if places.has_duplicates:
            raise ValueError(f"The second table has several rows with the {on} {places[places.duplicated()][0]}.")
        rows = places.get_indexer(list(map(str, self.cells(on))))
        if (rows < 0).any():
            raise ValueError(f"The second table has no row with the {on} {self.cells(on)[rows.argmin()]}.")
        added = {name: tuple(plain(cells[row]) for row in rows) for name, cells in table.items() if name != key}
        # The paths of these samples' pictures are absolute by now, and the second table's are not.
        added = {name: cells for name, cells in added.items() if name not in ("image", "video")}
        differing = [name for name, cells in added.items() if name in self and self.cells(name) != cells]
        if differing:
            raise ValueError(f"Both tables have the column {differing[0]!r}, with other values. Drop one of them.")
        return self.assign(**added)

    def assign(self, **columns: Any) -> Samples:
        """Add, replace or drop columns.

        Args:
            **columns: A list, a scalar for all rows, or None to drop the column. In a prompt, `{name}` stands for that
                column's cell.

        Returns:
            A changed copy.
        """
        # `label=` replaces a column `Label`, which would otherwise stay beside it.
        given = {self._name_of(name) if name in self else name: cells for name, cells in columns.items()}
        given = {name: roles.given_cells(name, cells, self.columns) for name, cells in given.items()}
        # Boxes need not be in the format of those that they replace.
        given = {format_column(name): None for name in given if format_column(name) in self.columns} | given
        merged = _columns({name: cells for name, cells in (self.columns | given).items() if cells is not None})
        roles.refuse_other_media({name: cells for name, cells in merged.items() if name in {*given, "image", "video"}})
        origins = {name: origin for name, origin in self.origins.items() if name not in given}
        return self._from_fields(columns=merged, root=self.root)._from(origins)

    def split_by(self, column: str, test: Any, val: Any = ()) -> Samples:
        """Split the rows by a column, so that each town, scene or patient stays on one side.

        Args:
            column: Its name.
            test: The value or values whose rows are for testing.
            val: Those for validation. All other rows are for training.

        Returns:
            A copy with the column `split`.
        """
        cells = [str(cell).strip().casefold() for cell in self.cells(column)]
        parts: dict[str, str] = {}
        for part, values in {"test": test, "val": val}.items():
            for value in [values] if np.isscalar(values) else values:
                key = str(value).strip().casefold()
                if key not in cells:
                    known = list(dict.fromkeys(self.cells(column)))
                    raise ValueError(f"No row has the {column} {value!r}. The data has {known[:30]}.")
                if parts.setdefault(key, part) != part:
                    raise ValueError(f"The {column} {value!r} is in both test and val.")
        return self.assign(split=[parts.get(cell, "train") for cell in cells])

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __contains__(self, name: str) -> bool:
        return column_key(name) in map(column_key, self.columns)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return _array(self.cells(key))
        rows = np.atleast_1d(np.arange(len(self))[key if isinstance(key, slice) else np.asarray(key)])
        columns = {name: tuple(cells[row] for row in rows) for name, cells in self.columns.items()}
        return self._from_fields(columns=columns, root=self.root)._from(self.origins)

    def cells(self, name: str) -> tuple[Any, ...]:
        """Get one column as it is held, with no conversion to an array.

        Args:
            name: The column's name, in any letter case.

        Returns:
            A cell for each row.
        """
        return self.columns[self._name_of(name)]

    def _name_of(self, name: str) -> str:
        """Return a column's name as the data spells it."""
        for candidate in [name, *self.columns]:
            if candidate in self.columns and column_key(candidate) == column_key(name):
                return candidate
        raise ValueError(f"The data has no column {name!r}. Its columns are {list(self.columns)}.")

    def pictures(self, row: int) -> list[Picture]:
        """Get one row's pictures.

        Args:
            row: Its number.

        Returns:
            The pictures as they were given and its clip's frames, in the prompt's order and not yet opened. The token
            table's `image` counts them.
        """
        stills = self._stills(row)
        clip = self.clip(row)
        if clip is None:
            return stills
        before = self._frame_span(row).start
        return [*stills[:before], *clip._frames.pictures, *stills[before:]]

    def frame_times(self, row: int) -> tuple[float, ...]:
        """Get the times of one row's frames.

        Args:
            row: Its number.

        Returns:
            The seconds of each, and nothing for a row with no video.
        """
        clip = self.clip(row)
        return clip._frames.times if clip else ()

    def clip(self, row: int) -> Clip | None:
        """Get a row's video.

        Args:
            row: The row's number.

        Returns:
            Its clip, or None.
        """
        return self.columns["video"][row] if "video" in self.columns else None

    @property
    def has_clips(self) -> bool:
        """Whether any row has a video."""
        return any(self.columns.get("video", ()))

    def _frame_span(self, row: int) -> slice:
        """Say where a row's frames lie among its pictures."""
        clip = self.clip(row)
        if clip is None:
            return slice(0, 0)
        text = "".join(text for _, text in self._turns(row))
        before = text.partition(VIDEO)[0].count(IMAGE)
        return slice(before, before + len(clip._frames.times))

    def _turns(self, row: int) -> list[tuple[str, str]]:
        """Return a row's history and prompt, with a mark for each image and video. Unmarked ones open the prompt."""
        history = self._history(row)
        prompt = self.text("prompt", row)
        counts = ({VIDEO: 1} if self.clip(row) else {}) | {IMAGE: len(self._stills(row))}
        for mark, count in counts.items():
            marked = sum(text.count(mark) for _, text in history) + prompt.count(mark)
            if marked not in (0, count):
                raise ValueError(f"Sample {row} has {count} {mark[1:-1]}s, and its prompt says {mark} {marked} times.")
            prompt = prompt if marked else mark * count + prompt
        return [*history, ("user", prompt)]

    def _with_frames(self, sampler: Sampler) -> Samples:
        """Return the samples with each clip's frames settled, by a model's own sampling where none was chosen."""
        clips = self.columns.get("video", ())
        if all(clip is None or clip._is_settled for clip in clips):
            return self
        settled = for_each_row(len(self), lambda row: clips[row] and clips[row]._settled(sampler), "Videos", False)
        return self._from_fields(columns=self.columns | {"video": tuple(settled)}, root=self.root)._from(self.origins)

    def _check_clips(self, progress: bool = True) -> None:
        """Report every missing or damaged video at once."""
        for_each_row(len(self), lambda row: require_readable(self.clip(row)), "Videos", progress)

    def _for_each_picture(self, row: int, cell: Any, what: str) -> list[Any]:
        """Return an entry for each picture of a row with a clip, from a track or from one entry for all.

        A track has an entry for each sampled frame or for each of the whole video, and is reordered as the frames are.
        """
        frames, span = self.clip(row)._frames, self._frame_span(row)  # type: ignore[union-attr]
        entries = list(cell)
        count = len(frames.times) + len(self._stills(row))
        if len(entries) == 1:
            return entries * count
        if len(entries) == count == frames.total and frames.numbers != frames.places:
            raise ValueError(f"these {what} could be those of the sampled frames or of the video's, which differ.")
        if len(entries) == count:
            track = [entries[span][place] for place in frames.places]
            return [*entries[: span.start], *track, *entries[span.stop :]]
        if len(entries) == frames.total and not self._stills(row):
            return [entries[number] for number in frames.numbers]
        raise ValueError(
            f"a list of {what} is a track, with an entry for each of the {count} frames and pictures, and this has "
            f"{len(entries)}."
        )

    def _stills(self, row: int) -> list[Picture]:
        """Return a row's pictures that are no frames."""
        cell = self.columns["image"][row] if "image" in self.columns else None
        pictures = [] if cell is None else list(cell) if isinstance(cell, list | tuple) else [cell]
        wrong = [picture for picture in pictures if not isinstance(picture, Picture)]
        if wrong:
            raise TypeError(f"Sample {row}: an image is a path, a PIL image or an array, not {type(wrong[0])}.")
        return pictures

    def text(self, column: str, row: int) -> str:
        """Get a row's prompt or response.

        Args:
            column: "prompt" or "response".
            row: The row's number.

        Returns:
            The text, which is empty if the row has none.
        """
        cell = self.columns[column][row] if column in self.columns else None
        if isinstance(cell, list | tuple | Mapping):
            raise TypeError(f"The {column} of sample {row} is not text. Read chat messages with vs.Samples.read.")
        return "" if cell is None or cell != cell else str(cell)

    def _history(self, row: int) -> tuple[tuple[str, str], ...]:
        """Return the (role, text) of each turn before a row's prompt."""
        cell = self.columns["history"][row] if "history" in self.columns else None
        return turns_of(cell) if isinstance(cell, list | tuple) else ()

    def _texts(self, row: int) -> tuple[Any, ...]:
        """Return all that a row says to the model."""
        return self._history(row), self.text("prompt", row), self.text("response", row)

    def image_sizes(self, progress: bool = True) -> list[tuple[tuple[int, int], ...]]:
        """Read the pictures' sizes, and report every missing or unreadable one at once.

        Args:
            progress: Whether to show a progress bar.

        Returns:
            For each row, the width and height of each picture and frame.
        """
        return for_each_row(len(self), lambda row: sizes_of(self.pictures(row)), "Images", progress)

    def picture_ids(self) -> np.ndarray:
        """Identify each row's pictures by their content.

        Returns:
            A text for each row, which is equal for copies and empty for a row with no picture.
        """
        return np.array([self._picture_id(row, fingerprint) for row in range(len(self))])

    def _picture_id(self, row: int, name_of: Callable[[Picture], str]) -> str:
        """Identify a row's pictures, of which a clip counts as one."""
        names = list(map(name_of, self.pictures(row)))
        frames = names[self._frame_span(row)]
        if frames:
            names[self._frame_span(row)] = [short_digest(frames)]
        return picture_id(names)

    def _film_ids(self, name_of: Callable[[Picture], str] = fingerprint) -> dict[str, np.ndarray]:
        """Return the column `film_id`, which is equal for clips of one video. Without clips, there is none."""
        if not self.has_clips:
            return {}
        return {"film_id": np.array(film_ids(self.columns["video"], name_of))}

    def has_picture(self, row: int) -> bool:
        """Say whether a row shows the model anything.

        Args:
            row: The row's number.

        Returns:
            True if it has a picture or a clip.
        """
        return bool(self.clip(row) or self._stills(row))

    def _maps(self, column: str, row: int, sizes: Any, what: str = "map") -> list[np.ndarray]:
        """Return a row's upright masks or maps at those sizes. A column's first use checks all its files."""
        checked = vars(self).setdefault("_checked", set())
        if column not in checked:
            check_maps(self, column)
            checked.add(column)
        return maps_in(self, column, row, sizes, what)

    def coordinates(self) -> dict[str, np.ndarray]:
        """Gather the columns that results carry on their `sample` dimension.

        Returns:
            An array for each. Lists become JSON, and columns of arrays are left out.
        """
        plain_columns = {
            name: _array([str(cell) if isinstance(cell, Path) else cell for cell in cells])
            for name, cells in self.columns.items()
            if all(map(_is_plain, cells))
        }
        if self.has_clips:
            plain_columns["video"] = _array([clip and clip.name for clip in self.columns["video"]])
        return plain_columns | {name: texts.copy() for name, texts in self._lists_as_text.items()}

    @cached_property
    def _lists_as_text(self) -> dict[str, np.ndarray]:
        columns = {}
        for name, cells in self.columns.items():
            if name not in ("image", "video") and not all(map(_is_plain, cells)):
                with suppress(TypeError):
                    texts = [cell if _is_plain(cell) else json.dumps(cell, ensure_ascii=False) for cell in cells]
                    columns[name] = np.array(texts, dtype=object)
        return columns

    def _saved_fields(self) -> dict[str, Any]:
        if "image" not in self.columns:
            return self._field_values()
        images = [[portable(picture) for picture in self._stills(row)] for row in range(len(self))]
        cells = [row[0] if len(row) == 1 else row or None for row in images]
        return self._field_values() | {"columns": self.columns | {"image": cells}}

    def _repr_html_(self) -> str:
        return preview.as_html(self)

    def __repr__(self) -> str:
        return f"Samples({len(self)} rows: {', '.join(self.columns)})"


def _is_plain(cell: Any) -> bool:
    is_scalar = pd.api.types.is_scalar(cell) and not getattr(cell, "ndim", 0)  # pandas takes any tensor for a number.
    return isinstance(cell, Path) or (is_scalar and not isinstance(cell, bytes))


def _columns(given: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    def is_scalar(name: str, cells: Any) -> bool:
        if name == "image" and isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return cells.ndim <= 3
        if name == "video" and is_one_video(cells):
            return True
        is_single = isinstance(cells, str | bytes | Mapping | Image.Image) or not isinstance(cells, Iterable)
        return is_single or getattr(cells, "ndim", 1) == 0

    def cell(value: Any) -> Any:
        return value.item() if getattr(value, "ndim", None) == 0 else value

    listed = {name: tuple(map(cell, cells)) for name, cells in given.items() if not is_scalar(name, cells)}
    length = max(map(len, listed.values()), default=1)
    return {name: listed.get(name, (cell(cells),) * length) for name, cells in given.items()}


def _array(cells: Any) -> np.ndarray:
    """Numbers and text get their own dtype; anything mixed stays as objects, so that no cell changes its meaning."""
    for kinds in [(str,), (bool,), (int, float)]:
        if all(type(cell) in kinds for cell in cells):
            return np.array(cells)
    return np.fromiter(cells, dtype=object, count=len(cells))
