"""Through which blocks and heads does the picture reach some words? Each gets its output from a grey picture."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies.explaining.reply import Reply, Target, summed

VERIFIED = 3
"""How many of each word's heads are patched."""


def block_costs(reply: Reply, targets: Sequence[Target]) -> pd.DataFrame:
    """Return what each target loses with each block's attention patched, by `target` and `site`."""
    sites = _sites(reply.model, ".attn")
    costs = summed(_patched(reply, [(site, None) for site in sites]), targets)
    return pd.DataFrame(costs, columns=pd.Index(sites, name="site")).rename_axis("target")


def head_costs(reply: Reply, targets: Sequence[Target]) -> pd.DataFrame:
    """Return each target's heads with the largest `estimate`, by attribution patching, and the real `cost` of each."""
    sites = _sites(reply.model, ".heads")
    op = ops.Attribution(reply.grey) >> ops.Sum("token", "feature")
    counts = pd.Series(reply.model.unit_counts(sites))
    # One read takes sites with equally many heads, and blocks of linear attention may have another number.
    reads = {
        f"of {count}": vs.Grad(list(alike.index), _after_picture(reply), op, of="said")
        for count, alike in counts.groupby(counts)
    }
    results = reply.run(vs.Graph(said=reply.outcome(targets), **reads))
    estimates = pd.concat(-results[name].transpose("target", "site", "head").to_series() for name in reads)

    top = estimates.rename("estimate").reset_index().rename(columns={"head": "unit"})
    top = top.sort_values("estimate", ascending=False).groupby("target").head(VERIFIED)
    heads = list(dict.fromkeys(zip(top["site"], top["unit"].tolist(), strict=True)))
    costs = summed(_patched(reply, heads), targets)
    top["cost"] = [costs[row.target, heads.index((row.site, row.unit))] for row in top.itertuples()]
    return top.sort_values(["target", "cost"], ascending=[True, False], ignore_index=True)


def _sites(model: vs.Model, part: str) -> list[str]:
    return [site for site in model.sites() if site.startswith("llm") and site.endswith(part)]


def _after_picture(reply: Reply) -> tokens.Selector:
    return tokens.all if reply.visual.empty else tokens.after(tokens.visual)


def _patched(reply: Reply, components: Sequence[tuple[str, int | None]]) -> Float[np.ndarray, "component token"]:
    patch = ops.Patch(reply.grey)
    # The baseline runs in the same call, so that in 16 bits it has nearly the same rounding.
    cases = [(*components[0], ops.Scale(1)), *((*component, patch) for component in components)]
    site, head, op = vs.Sweep("case", dict(enumerate(cases)))
    heads = None if components[0][1] is None else head
    plain, *patched = reply.log_probs(vs.Edit(site, _after_picture(reply), op, heads=heads))
    return plain - np.array(patched)
