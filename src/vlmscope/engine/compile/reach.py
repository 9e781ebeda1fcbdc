"""Whether an edit can change anything that a run returns. Where it cannot, a gradient is zero too."""

from __future__ import annotations

import numpy as np

from vlmscope.anatomy import Anatomy
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.picking import Picker
from vlmscope.engine.compile.selection import Positions


def why_no_effect(edit: Action, later: list[Action], picker: Picker, anatomy: Anatomy, generating: bool) -> str | None:
    """Say why an edit reaches neither the generated text nor any of the `later` reads, or return None if it does."""
    site = edit.site
    causal = anatomy.family.causal and edit.site.space == "llm"
    edited = picker.tokens(edit.selection)
    layout = picker.layouts[site.space]
    pieces = picker.pieces(edit.selection)
    if causal and pieces and all(piece.keys is not None and piece.keys[0] > piece.tokens[-1] for piece in pieces):
        return "its keys all come after its queries, where attention is masked. The selector picks the queries"

    def blocked(read_site: str, read: Positions) -> str | None:
        if (site.final or read_site == site.name) and not np.isin(read, edited).any():
            return "no attention follows before the reads, so a change stays in its own tokens, and none is read"
        if causal and read[-1] < edited[0]:
            return "the tokens read all come before the tokens edited, and attention looks only backwards"
        return None

    # A projector that takes patches alone, unlike one that attends, never sees CLS.
    projected = picker.layouts["projector"]
    dropped = (
        site.final and set(layout.kind[edited]) == {"cls"} and not projected.unplaced and "cls" not in projected.kind
    )
    onward = "the projector takes no CLS token, and no attention follows that would spread it" if dropped else None
    if not anatomy.family.llm:
        onward = None if "cls" in layout.kind[edited] or not site.final else "the final norm takes only CLS"

    causes = []
    if generating:
        causes.append(
            blocked("logits", np.arange(len(layout))[-1 - np.sum(layout.kind == "generated") :])
            if site.space == "llm"
            else onward
        )
    for read in later:
        if read.site.space == "pooled":
            causes.append(onward if anatomy.family.vision and anatomy.family.vision.pools_cls else None)
        elif read.site.space != site.space:
            causes.append(onward)
        elif read.site.unused and read.site.name != site.name:
            causes.append(None)  # The tower goes on past the features that the model uses.
        elif read.site.kind == "scores" and read.site.name != site.name:
            causes.append(None)  # Before the mask, a query meets every key.
        else:
            causes.append(blocked(read.site.name, picker.tokens(read.selection)))
    if None in causes:
        return None
    return causes[-1] if causes else "nothing is read at that site or after it"
