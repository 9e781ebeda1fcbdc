"""`vs.explore`: per-token results over their pictures, as one self-contained page."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from vlmscope import engine
from vlmscope.data import Samples
from vlmscope.data.images import Picture, open_image
from vlmscope.display import default_maps, explorer_input
from vlmscope.display.explorer_text import text_of
from vlmscope.display.explorer_view import Explorer, explorer_of
from vlmscope.display.figures import thumbnail_uri
from vlmscope.display.maps import axes_of, maps_of, refuse_too_many
from vlmscope.model import Model
from vlmscope.views import counted

_PICTURE_SIDE = 896
_COMPUTED = {"attention": default_maps.attention, "attribution": default_maps.attribution}
_QUANTITIES = {"attention": "attention", "attribution": "gradient times activation"}
_TITLES = {"attention": "Where does the model look?", "attribution": "Gradient times activation"}


def explore(
    model: Model,
    data: Samples,
    values: str | xr.DataArray | Mapping[str, xr.DataArray] = "attention",
    *,
    sites: Any = None,
    lens: bool = True,
    title: str | None = None,
    **generate_kwargs: Any,
) -> Explorer:
    """Show per-token values over their pictures, with a control for each other dimension.

    Point at a word of the reply to see the map that produced it, and at a patch to see its value and its logit-lens
    words. Drag over the picture to rank the blocks and heads by that region. A clip has a timeline with each frame's
    total. Attention and gradients show where the model looks, and `studies.why` tests what its answer depends on.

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
        title: The page's heading.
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
    call = _call(values, sites, lens, title, generate_kwargs)
    if isinstance(values, str):
        if values not in _COMPUTED:
            raise ValueError(f"values is 'attention', 'attribution' or a result, not {values!r}.")
        explorer_input.refuse_many_samples(len(data))
        data = default_maps.answered(model, data, **generate_kwargs)
        reads = {values: _COMPUTED[values](model, data, sites)}
        quantities = _QUANTITIES
        title = title or _TITLES[values]
    else:
        reads = _given(model, data, values, sites, generate_kwargs)
        quantities = {name: name for name in reads}
        title = title or f"{', '.join(reads)} over the picture"
    refuse_too_many(sum(read.size for by_row in reads.values() for read in by_row.values()), "these results")

    samples = []
    rows = dict.fromkeys(row for by_row in reads.values() for row in by_row)
    for row in counted("Drawing", list(rows)):
        results = [
            {"name": name, "quantity": quantities[name]}
            | _result(model, data[row], by_row[row], _generated(values, row), sites, lens)
            for name, by_row in reads.items()
            if row in by_row
        ]
        label = f"{row}: {data.cells('label')[row]}" if "label" in data else str(row)
        samples.append({"name": label, "pictures": list(map(_embedded, data.pictures(row))), "results": results})
    # A page is shared, and the path of a local folder is nobody else's business.
    model_name = Path(model.name).name if Path(model.name).is_dir() else model.name
    return explorer_of(samples, title, model_name, call)


def _call(values: Any, sites: Any, lens: bool, title: str | None, generate_kwargs: dict[str, Any]) -> str:
    """Write the call as code, with the usual names for the arguments that are too large to spell out."""
    options = {"sites": sites, "lens": None if lens else False, "title": title}
    given = {name: value for name, value in options.items() if value is not None} | generate_kwargs
    arguments = ["model", "data", repr(values) if isinstance(values, str) else "results"]
    arguments += [f"{name}={value!r}" for name, value in given.items()]
    return f"vs.explore({', '.join(arguments)})"


def _given(
    model: Model, data: Samples, values: Any, sites: Any, generate_kwargs: dict[str, Any]
) -> dict[str, dict[int, xr.DataArray]]:
    if generate_kwargs:
        raise ValueError(f"Nothing is generated for a result, so {', '.join(generate_kwargs)} would have no effect.")
    reads = explorer_input.per_token(values)
    if sites is not None and all({"site", "read_site"} & set(read.coords) for read in reads.values()):
        raise ValueError("These results have their sites, so sites= would have no effect. Pick some with .sel().")
    return {name: explorer_input.by_row(model, data, read) for name, read in reads.items()}


def _generated(values: Any, row: int) -> xr.DataArray | None:
    """Return a sample's generated text. Only in one run's own results is that sure to belong to the reads."""
    if not isinstance(values, engine.Results) or "text" not in values or values["text"].dtype.kind == "f":
        return None
    return values["text"].sel(sample=row)


def _result(
    model: Model, sample: Samples, read: xr.DataArray, generated: xr.DataArray | None, sites: Any, lens: bool
) -> dict[str, Any]:
    coordinate = read.coords.get("read_site", read.coords.get("site"))
    if coordinate is None and sites is None:
        raise ValueError(f"{read.name!r} does not say which site its tokens are of. Name one with sites=.")
    names = model.sites(sites) if coordinate is None else np.ravel(coordinate).tolist()
    table = model.token_table(list(dict.fromkeys(names)), sample)
    if coordinate is None:
        explorer_input.require_same_tokens(read, table)
    maps = maps_of(read, table)
    has_lens = lens and model.can_generate and coordinate is not None
    words = default_maps.lens_words(model, sample, names) if has_lens else {}

    def words_at(positions: list[int]) -> list[Any]:
        return [[words[site].get(position) for position in positions] if site in words else None for site in names]

    along = str(coordinate.dims[0]) if coordinate is not None and coordinate.ndim else None
    lens_words = {"along": along, "words": words_at(maps["positions"]), "queries": words_at(maps["queries"])}
    return {**maps, "text": text_of(table, read, axes_of(read).others, generated), "lens": lens_words}


def _embedded(picture: Picture) -> dict[str, Any]:
    image = open_image(picture)
    return {"width": image.width, "height": image.height, "uri": thumbnail_uri(image, _PICTURE_SIDE)}
