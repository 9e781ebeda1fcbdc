"""`vs.explore`: per-token results over their pictures, as one self-contained page."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
import pandas as pd
import xarray as xr

from vlmscope import tokens
from vlmscope.data import Samples
from vlmscope.data.images import Picture, open_image
from vlmscope.display import default_maps
from vlmscope.display.maps import axes_of, maps_of, refuse_too_many, swept_positions
from vlmscope.graph import Graph, Read
from vlmscope.model import Model
from vlmscope.ops.direction import is_same_model
from vlmscope.views import counted

MOST_SAMPLES = 100
_PICTURE_SIDE = 896
_PAGE_HEIGHT, _TIMELINE_HEIGHT = 620, 120
_COMPUTED = {"attention": default_maps.attention, "attribution": default_maps.attribution}


@dataclass(frozen=True, repr=False)
class Explorer:
    """What `explore` returns. A notebook shows it, and it needs neither Python nor a network after that."""

    html: str
    """The whole page."""
    height: int = _PAGE_HEIGHT

    def save(self, path: str | Path) -> None:
        """Write the page to a file.

        Args:
            path: Where to write it, such as "attention.html".
        """
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        attributes = f'title="Explorer" sandbox="allow-scripts" style="width: 100%; height: {self.height}px; border: 0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'

    def __repr__(self) -> str:
        return f"Explorer({len(self.html) / 1e6:.1f} MB: show it in a notebook, or call .save('explorer.html'))"


def explore(
    model: Model,
    data: Samples,
    values: str | xr.DataArray | Mapping[str, xr.DataArray] = "attention",
    *,
    sites: Any = None,
    lens: bool = True,
    **generate_kwargs: Any,
) -> Explorer:
    """Show per-token values over their pictures, with a control for each other dimension.

    Point at a token of the prompt or the reply to see its map, and at a patch to see its value and its logit-lens
    words. A clip has a timeline with each frame's total. Attention and gradients show where the model looks, not what
    its answer depends on; an edit tests that.

    Args:
        model: The model that the values are of.
        data: The samples. For results, all of the data that was run, even if you have picked some samples since.
        values: "attention" shows that of every head, from each token after the picture; in an encoder, from the CLS
            token. "attribution" shows gradient times activation for the log-probability of each token of the reply.
            Both let the model reply, unless the data has a `response`. Or give a result of your own, or several by
            name, with a value for each `token` or for each key of a pattern. Of several, those with none are left out.
        sites: The pattern sites for "attention", or the sites for "attribution". For a result that does not say which
            site its tokens are of, as after a mean over sites or a sweep of edits at `tokens.at(i)`, one such site.
        lens: Whether to decode the LLM's visual and text tokens with the logit lens, in the unedited model.
        **generate_kwargs: For the reply, as in `Model.generate`.

    Returns:
        The view. Over 16 million values or 100 samples are refused.

    Example:
        >>> norms = model.run(vs.Graph(norms=vs.Read("llm.*", tokens.visual, ops.Norm())), data)
        >>> vs.explore(model, data, norms).save("norms.html")
        >>> vs.explore(model, data[1], max_new_tokens=4).save("attention.html")
    """
    if not isinstance(data, Samples):
        raise TypeError(f"explore draws over the pictures of vs.Samples, and the data is a {type(data).__name__}.")
    data = model.sample_frames(data)
    if isinstance(values, str):
        if values not in _COMPUTED:
            raise ValueError(f"values is 'attention', 'attribution' or a result, not {values!r}.")
        _refuse_many_samples(len(data))
        data = default_maps.answered(model, data, **generate_kwargs)
        reads = {values: _COMPUTED[values](model, data, sites)}
    elif generate_kwargs:
        raise ValueError(f"Nothing is generated for a result, so {', '.join(generate_kwargs)} would have no effect.")
    else:
        given = _per_token(values)
        if sites is not None and all({"site", "read_site"} & set(read.coords) for read in given.values()):
            raise ValueError("These results have their sites, so sites= would have no effect. Pick some with .sel().")
        reads = {name: _by_row(model, data, read) for name, read in given.items()}
    refuse_too_many(sum(read.size for by_row in reads.values() for read in by_row.values()), "these results")

    samples = []
    rows = dict.fromkeys(row for by_row in reads.values() for row in by_row)
    for row in counted("Drawing", list(rows)):
        shown = {name: by_row[row] for name, by_row in reads.items() if row in by_row}
        results = [{"name": name} | _result(model, data[row], read, sites, lens) for name, read in shown.items()]
        label = f"{row}: {data.cells('label')[row]}" if "label" in data else str(row)
        samples.append({"name": label, "pictures": list(map(_embedded, data.pictures(row))), "results": results})
    colours = {
        name: matplotlib.colormaps[name](np.arange(256), bytes=True)[:, :3].tolist() for name in ("viridis", "RdBu")
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("vlmscope.display", "."), autoescape=True)
    page = templates.get_template("explorer.html.j2").render(content={"samples": samples, "colours": colours})
    return Explorer(page, _PAGE_HEIGHT + _TIMELINE_HEIGHT * data.has_clips)


def _refuse_many_samples(count: int) -> None:
    if count > MOST_SAMPLES:
        raise ValueError(f"This is too large to explore: it has {count} samples, and a page holds {MOST_SAMPLES}.")


def _per_token(values: Any) -> dict[str, xr.DataArray]:
    if isinstance(values, xr.DataArray):
        return {str(values.name or "value"): _with_token_dimension(values)}
    if not isinstance(values, Mapping) or not all(isinstance(read, xr.DataArray) for read in values.values()):
        raise TypeError("values is 'attention', 'attribution', or what model.run returned, or one of its arrays.")
    reads = {name: _with_token_dimension(read) for name, read in values.items()}
    per_token = {name: read for name, read in reads.items() if {"token", "key_position"} & {*read.dims, *read.coords}}
    if not per_token:
        raise ValueError(f"The explorer needs a value for each token, and none of {list(values)} has that.")
    return per_token


def _with_token_dimension(read: xr.DataArray) -> xr.DataArray:
    """An outcome under a sweep of edits at `tokens.at(i)` is a value for each of those tokens, at the edit's site."""
    if "token" in read.dims or "key_position" in read.coords or (positions := swept_positions(read)) is None:
        return read
    (dim,) = positions.dims
    read = read.drop_vars([dim, "position", "token_id", "token_text"], errors="ignore")
    read = read.drop_vars([name for name in ("site", "read_site") if name in read.coords and name not in read.dims])
    return read.assign_coords(position=positions).rename({dim: "token"})


def _by_row(model: Model, data: Samples, read: xr.DataArray) -> dict[int, xr.DataArray]:
    """Once the read is seen to be of this model and these pictures, since any other would be drawn just as well."""
    if "sample" not in read.coords:
        raise ValueError(
            f"{read.name!r} has no sample coordinate, so its pictures are unknown. Do not reduce over that."
        )
    _refuse_many_samples(read["sample"].size)
    refuse_too_many(read.size, " x ".join(f"{size} {dim}" for dim, size in read.sizes.items()))
    rows = {
        int(sample["sample"]): sample for sample in (read.transpose("sample", ...) if "sample" in read.dims else [read])
    }
    for row, of_sample in rows.items():
        axes_of(of_sample)
        _require_same_sample(of_sample, data, row)
    ours = model.run(Graph(first=Read("vision.embed", tokens.at(0))), data[min(rows)], progress=False)["first"].attrs
    origins = ((attrs.get("model"), attrs.get("fingerprint")) for attrs in (ours, read.attrs))
    if not is_same_model(*origins) or read.attrs.get("processor", ours["processor"]) != ours["processor"]:
        raise ValueError(
            f"{read.name!r} came from another model or other processor settings, so its tokens may differ."
        )
    return rows


def _require_same_sample(read: xr.DataArray, data: Samples, row: int) -> None:
    advice = "Pass the whole table that you ran, even if you show only some of its samples."
    if row >= len(data):
        raise ValueError(f"{read.name!r} has a sample {row}, and this data has no such row. {advice}")
    if not {"picture_id", "image"} & set(read.coords):
        raise ValueError(
            f"{read.name!r} no longer says which pictures it is of, as after subtracting one for other pictures. "
            "To keep the first one's coordinates, write a - b.values."
        )
    known = data[row].coordinates() | {"picture_id": data[row].picture_ids()}
    for name in ["picture_id" if "picture_id" in read.coords else "image", *{"prompt", "response"} & set(read.coords)]:
        if name not in known or str(read[name].item()) != str(known[name][0]):
            what = name if name in ("prompt", "response") else "picture"
            raise ValueError(f"Sample {row} of {read.name!r} has another {what} than row {row} of this data. {advice}")


def _require_same_tokens(read: xr.DataArray, table: pd.DataFrame) -> None:
    """For a read whose site is only the user's word."""
    has_ids, is_llm = "token_id" in read.coords, table["token_id"].max() >= 0
    if has_ids > is_llm or (not has_ids and axes_of(read).cells.max() >= len(table)):
        raise ValueError(f"The tokens of {read.name!r} are not those at these sites=. Name a site that it was read at.")


def _result(model: Model, sample: Samples, read: xr.DataArray, sites: Any, lens: bool) -> dict[str, Any]:
    coordinate = read.coords.get("read_site", read.coords.get("site"))
    if coordinate is None and sites is None:
        raise ValueError(f"{read.name!r} does not say which site its tokens are of. Name one with sites=.")
    names = model.sites(sites) if coordinate is None else np.ravel(coordinate).tolist()
    table = model.token_table(list(dict.fromkeys(names)), sample)
    if coordinate is None:
        _require_same_tokens(read, table)
    maps, words = maps_of(read, table), {}
    if lens and model.can_generate and coordinate is not None:
        words = default_maps.lens_words(model, sample, names)

    def words_at(positions: list[int]) -> list[Any]:
        return [[words[site].get(position) for position in positions] if site in words else None for site in names]

    along = str(coordinate.dims[0]) if coordinate is not None and coordinate.ndim else None
    lens_words = {"along": along, "words": words_at(maps["positions"]), "queries": words_at(maps["queries"])}
    return {**maps, "text": _text(table, read), "lens": lens_words}


def _text(table: pd.DataFrame, read: xr.DataArray) -> list[dict[str, Any]]:
    """The tokens that are not drawn on the picture. Each run of the others becomes one mark."""
    # The line breaks between a picture's tiles count as the picture.
    kinds = table["kind"].mask((table["kind"] == "text") & table["token_text"].str.isspace()).bfill().fillna("text")
    is_text = kinds.isin(["text", "response", "cls", "register"])
    table = table[is_text | (~is_text & is_text.shift(fill_value=True) & (table["token_id"] >= 0))]
    texts = table["token_text"].where(table["token_id"] >= 0, "[" + table["kind"] + "]").where(is_text, "[picture]")
    entries = table[["position", "kind"]].assign(text=texts, kind=table["kind"].where(is_text, "picture"))
    if "token_text" in read.coords:
        positions, words = (np.ravel(part) for part in xr.broadcast(read["position"], read["token_text"]))
        later = pd.DataFrame({"position": positions, "kind": "generated", "text": words}).drop_duplicates("position")
        entries = pd.concat([entries, later[later["position"] >= len(is_text)].sort_values("position")])
    return entries.to_dict("records")


def _embedded(picture: Picture) -> dict[str, Any]:
    image, buffer = open_image(picture).copy(), io.BytesIO()
    width, height = image.size
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.save(buffer, "jpeg", quality=88)
    return {
        "width": width,
        "height": height,
        "uri": f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}",
    }
