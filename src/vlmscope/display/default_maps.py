"""What the explorer shows when it is given no result: attention, attribution and the logit lens."""

from __future__ import annotations

import math
from typing import Any

import xarray as xr

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.display.maps import refuse_too_many
from vlmscope.graph import Edit, Grad, Graph, Read, Sweep
from vlmscope.model import Model
from vlmscope.views import counted

LENS_WORDS = 3
_AFTER_THE_PICTURE = tokens.after(tokens.visual) & (tokens.text | tokens.response)


def answered(model: Model, data: Samples, **generate_kwargs: Any) -> Samples:
    """Add the model's own reply as the `response`, unless there is one. The reply is tokenised again."""
    if "response" in data or not model.can_generate:
        if generate_kwargs:
            raise ValueError(f"Nothing is generated here, so {', '.join(generate_kwargs)} would have no effect.")
        return data
    return data.assign(response=model.generate(Graph(), data, **generate_kwargs)["text"].values)


def attention(model: Model, data: Samples, sites: Any) -> dict[int, xr.DataArray]:
    """Read each row's attention to the visual tokens, from the text after them or from an encoder's CLS token."""
    tower = "llm" if model.can_generate else "vision"
    sites = model.sites(sites) if sites else [s for s in model.sites() if s.startswith(tower) and s.endswith("pattern")]
    wrong = [site for site in sites if not site.endswith(".pattern")]
    if wrong:
        raise ValueError(f"Attention is read at sites such as '{tower}.*.pattern', and {wrong[0]} is not one.")
    table = model.token_table(sites, data)
    is_visual = table["kind"] == "visual"
    in_llm = sites[0].startswith("llm")
    has_cls = "cls" in table["kind"].values
    # With no CLS token, every patch is a query, and all heads of all blocks would be far too many.
    queries, op = (
        (_AFTER_THE_PICTURE, None) if in_llm else (tokens.cls, None) if has_cls else (tokens.visual, ops.MeanHead())
    )
    graph = Graph(attention=Read(sites, queries, op, keys=tokens.visual))
    asking = table["kind"].isin(["text", "response"] if in_llm else ["cls" if has_cls else "visual"])
    pairs = (asking.groupby(table["sample"]).sum() * is_visual.groupby(table["sample"]).sum()).sum()
    heads = 1 if op else model.anatomy.sites[sites[0]].heads or 1
    refuse_too_many(len(sites) * heads * pairs, f"{len(sites)} sites x {heads} heads x {pairs:,} pairs of tokens")
    rows = counted("Reading attention", range(len(data)))
    return {row: model.run(graph, data[row], progress=len(data) == 1)["attention"][0] for row in rows}


def attribution(model: Model, data: Samples, sites: Any) -> dict[int, xr.DataArray]:
    """Read gradient times activation, for the log-probability of each token of each row's response."""
    if not model.can_generate:
        raise ValueError("An image encoder has no reply to attribute. Run a vs.Grad, and explore its result.")
    blocks = ["llm.embed", *model.sites("llm.*")[:-1]]
    by_token = {}
    sites = model.sites(sites) if sites else blocks[:: math.ceil(len(blocks) / 10)]
    for row in counted("Attributing", range(len(data))):
        positions = model.token_table("llm.0", data[row]).query("kind == 'response'")["position"]
        if positions.empty:
            raise ValueError(f"The reply to sample {row} is empty, so there is nothing to attribute.")
        graph = Graph(
            said=Read("logits", Sweep("target", map(tokens.at, positions.tolist())), ops.LogLikelihood()),
            attribution=Grad(sites, tokens.visual, ops.TimesActivation() >> ops.Sum("feature"), of="said"),
        )
        by_token[row] = model.run(graph, data[row], progress=len(data) == 1)["attribution"][0]
    return by_token


def lens_reads(model: Model, sites: Any, where: Any, **reads: ops.Op) -> Graph:
    """Make reads of the logit lens on any model: by `ops.Lens`, or where that does not work by `lens_edit`.

    Args:
        model: One that has an LLM.
        sites: Blocks of that.
        where: A selector of the tokens.
        **reads: For each read, its op on the logits.

    Returns:
        A graph with those reads and the sweep `block`.
    """
    if not model.has_lens:
        return lens_edit(model, sites, where) + Graph(**{name: Read("logits", where, op) for name, op in reads.items()})
    block = Sweep("block", model.sites(sites))
    return Graph(**{name: Read(block, where, ops.Lens() >> op) for name, op in reads.items()})


def lens_edit(model: Model, sites: Any, where: Any = tokens.visual) -> Graph:
    """Make the edit after which `logits` at some tokens is the logit lens (nostalgebraist, 2020).

    An earlier block's output takes the last block's place, so the model's own final norm and head decode it.

    Args:
        model: A vision-language model.
        sites: Blocks of its LLM.
        where: A selector of those tokens.

    Returns:
        A graph with that edit and the sweep `block`. Add your reads of `logits` to it.
    """
    earlier = ops.Baseline(Read(Sweep("block", model.sites(sites)), where))
    return Graph(Edit(model.sites("llm.*")[-1], where, ops.Replace(earlier)))


def lens_words(model: Model, sample: Samples, sites: list[str]) -> dict[str, dict[int, list[tuple[str, float]]]]:
    """Return the likeliest words with their probabilities, for each site and each visual or text token."""
    streams = {site: ".".join(site.split(".")[:2]) for site in sites}
    streams = {site: block for site, block in streams.items() if block in ["llm.embed", *model.sites("llm.*")]}
    if not streams:
        return {}
    where = tokens.visual | tokens.text | tokens.response
    graph = lens_reads(model, list(streams.values()), where, top=ops.LogSoftmax() >> ops.TopK(LENS_WORDS))
    top = model.run(graph, sample)["top"][0]
    by_block = {}
    for site, block in streams.items():
        at_block = top.sel(block=block)
        rows = zip(
            at_block["position"].values.tolist(),
            at_block["word"].values.tolist(),
            at_block.values.tolist(),
            strict=True,
        )
        by_block[site] = {
            position: [(word, round(math.exp(value), 3)) for word, value in zip(words, values, strict=True)]
            for position, words, values in rows
        }
    return by_block
