"""What a gradient, and the read that it is the gradient of, must be."""

from __future__ import annotations

import math

from vlmscope.anatomy import Anatomy
from vlmscope.engine.compile.actions import Action, Point, blamed_on
from vlmscope.engine.compile.reads import CompiledRead
from vlmscope.ops.forms import ONE_TOKEN_ADVICE


def refuse_gradient(anatomy: Anatomy, generating: bool) -> None:
    if generating:
        raise ValueError(
            "generate takes no gradients. Put the text in the data's response column, and with model.run take the "
            "gradient of ops.LogLikelihood() >> ops.Sum()."
        )
    if anatomy.sandboxed:
        raise ValueError("this server's sandbox hands out copies, through which no gradient flows. Run it locally.")


def outcome_of(gradient: Action, point: Point) -> Action:
    name = gradient.outcome
    places = [place for place, action in enumerate(point) if action.read == name]
    with blamed_on(gradient.label):
        if not places or point[places[0]].outcome:
            reads = list(dict.fromkeys(one.read for one in point if one.read and not (one.standing or one.outcome)))
            raise ValueError(f"of={name!r} must name a vs.Read. The graph's are {reads}.")
        if len(places) > 1:
            raise ValueError(f"of={name!r} needs a read of one site, and that read has {len(places)}.")
        if places[0] < point.index(gradient):
            raise ValueError(f"{name!r} is read earlier, at {point[places[0]].site.name}, so it cannot depend on it.")
    return point[places[0]]


def require_one_number(read: CompiledRead) -> None:
    """As far as can be known ahead of the run."""
    if read.is_scored:
        raise ValueError(
            f"The read {read.name!r} has an answer of several tokens, which takes further passes and so has no "
            "gradient. Put the answer in the data's response column and read ops.LogLikelihood() >> ops.Sum(). "
            f"{ONE_TOKEN_ADVICE}"
        )
    swept = {sweep.name for sweep in read.sweeps}
    sizes = {dim: size for dim, size in (read.sizes or {}).items() if dim not in swept}
    if read.tiled or math.prod(sizes.values()) > 1 or len(read.by_point[0]) > 1:
        raise ValueError(
            f"The read {read.name!r} must give one number for each sample to be differentiated, and gives "
            f"{sizes or 'several'}. Read one site and tile, and reduce it, as >> ops.Sum() does."
        )
