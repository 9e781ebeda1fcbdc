"""Which heads carry a difference? Patch each one, or each path into a later head."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import pandas as pd

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies.causal.counterfactuals import OWN, Pairs
from vlmscope.studies.causal.ranking import Components
from vlmscope.studies.toolkit.sites import block_of, part_of
from vlmscope.tokens import Selector


def head_patching(
    model: vs.Model,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    answer: vs.ops.Op | vs.Read,
    sites: str | Sequence[str] = "llm.*.heads",
    tokens: Selector = tokens.all,
    seed: int = 0,
) -> Components:
    """Activation patching of every attention head, one at a time (Wang et al., 2022).

    Each counterfactual runs with one head's output from its clean partner. The head's recovery is
    `(patched - counterfactual) / (clean - counterfactual)`, and shows that it is enough to bring back that share of the
    difference. Heads that act only together, or that make up for one another, do not show.

    Args:
        model: The model to study.
        clean: The samples that have the property.
        counterfactual: For each of them, a sample without it whose tokens line up, such as a twin or
            `vs.scenes.blanked(clean)`.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        sites: The `heads` sites to patch.
        tokens: The tokens at which a head is patched. `tokens.last` is by far the quickest.
        seed: For the intervals.

    Returns:
        Each head's recovery, with a heatmap by head and layer.

    Example:
        >>> answer = ops.LogitDiff("Yes", "No")
        >>> heads = vs.studies.head_patching(model, data[1], data[0], answer, "llm.27:.heads", tokens.last)
        >>> list(heads.top(3))
        ['site', 'unit', 'value', 'low', 'high']
    """
    pairs = Pairs(model, clean, counterfactual, answer, seed)
    heads = _heads(pairs, sites, tokens)
    patch = ops.Patch(clean)
    cases = [[vs.Edit(site, tokens, patch, heads=head)] for site, head in heads.itertuples(index=False)]
    table = heads.join(pairs.shares(pairs.effects(cases)))
    return Components(table, tokens, pairs, "Patching each head", pairs.rounding(cases))


def path_patching(
    model: vs.Model,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    answer: vs.ops.Op | vs.Read,
    receiver: str,
    head: int,
    senders: Any = None,
    tokens: Selector = tokens.all,
    seed: int = 0,
) -> Components:
    """Path patching: patch only the path from each earlier head into one later head (Wang et al., 2022).

    First the sender is taken from the clean run, all other heads are held as they are in the counterfactual, and what
    reaches the receiver is recorded. So the path runs through the residual stream and the MLPs, and through no other
    head. Then the counterfactual runs with that alone. Heads that share the receiver's keys and values are held too.
    Paths that matter only together do not show, and neither do those that end at the later tokens of an answer.

    Args:
        model: The model to study.
        clean: The samples that have the property.
        counterfactual: For each of them, a sample without it whose tokens line up, such as a twin or
            `vs.scenes.blanked(clean)`.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        receiver: A site such as "llm.20.v", which ends in q, k or v.
        head: The receiving head, numbered as at `llm.20.heads`.
        senders: Their `heads` sites, by default those of all earlier blocks.
        tokens: The tokens at which a sender is patched.
        seed: For the intervals.

    Returns:
        Each sender's share of the difference in the answer.
    """
    block, _, into = model.sites(receiver)[0].rpartition(".")
    if into not in ("q", "k", "v") or not block_of(block):
        raise ValueError(f"The receiver is a site that ends in q, k or v, after the first block, and not {receiver}.")
    earlier = model.sites(f"{part_of(block)}.:{block_of(block)}.heads")
    late = [site for site in model.sites(senders or earlier) if site not in earlier]
    if late:
        raise ValueError(f"A sender is a heads site in a block before {block}, and {late[0]} is not.")
    pairs = Pairs(model, clean, counterfactual, answer, seed)
    heads = _heads(pairs, senders or earlier, tokens)
    count = len(_heads(pairs, f"{block}.heads", tokens))
    if head not in range(count):
        raise ValueError(f"{block} has the heads 0 to {count - 1}, and no head {head}.")
    site, sender = vs.Sweep("sender", list(heads.itertuples(index=False, name=None)))
    group = head * len(_heads(pairs, receiver, tokens)) // count
    frozen = vs.Edit(earlier, vs.tokens.all, ops.Replace(vs.Baseline()))
    sent = vs.Edit(site, tokens, ops.Patch(clean), heads=sender)
    read = vs.Read(receiver, heads=group)
    arriving = pairs.model.run(vs.Graph(frozen, sent, arriving=read), counterfactual)["arriving"]

    by_sender = [ops.Replace(arriving.isel(sender=n, drop=True)) for n in range(len(heads))]
    cases = [[vs.Edit(receiver, OWN, op, heads=group)] for op in by_sender]
    others = [other for other in range(count) if other != head]
    held = [vs.Edit(f"{block}.heads", vs.tokens.all, ops.Replace(vs.Baseline()), heads=others)] if others else []
    table = heads.join(pairs.shares(pairs.effects(cases, *held)))
    return Components(table, tokens, pairs, f"Paths into {receiver}, head {head}", pairs.rounding(cases))


def _heads(pairs: Pairs, sites: str | Sequence[str], where: Selector) -> pd.DataFrame:
    read = vs.Read(pairs.model.sites(sites), where, ops.Sum("token", "feature"))
    sums = pairs.model.run(vs.Graph(heads=read), pairs.clean[0])["heads"]
    if "head" not in sums.dims:
        raise ValueError(f"{sites} has no heads. Use sites such as 'llm.*.heads'.")
    return pd.DataFrame(product(sums["site"].values.tolist(), range(sums.sizes["head"])), columns=["site", "unit"])
