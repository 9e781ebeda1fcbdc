"""Beam search, by the rules of transformers' own. Row `r` of the pass has the lanes from `r * count` on."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.engine.runtime.choosing import new_noise, raise_if_stuck, redrawn, scores_of, soundness
from vlmscope.engine.runtime.job import Beams, Decoding, Noise, State, Stream
from vlmscope.engine.runtime.streams import advance, keep_lanes
from vlmscope.ops.steps import copied_to

Finished = list[tuple[float, list[int]]]
"""One row's best finished texts, the best first, each with its log-probability after the length penalty."""
_RULED_OUT = -1e9


def beam_search(recipient: Stream, streams: list[Stream], decoding: Decoding, state: State) -> list[list[int]]:
    loop = decoding["loop"]
    assert loop is not None and loop["beams"] is not None
    beams = loop["beams"]
    count = loop["beams"]["count"]
    ids = recipient["shown"].repeat_interleave(count, 0)
    logits = recipient["logits"].repeat_interleave(count, 0)
    rows = len(recipient["shown"])
    vocabulary = logits.shape[1]
    # Each end token can finish every beam, and `count` others must be left.
    candidates = max(2, 1 + len(decoding["ends"])) * count
    noise = new_noise(loop["seeds"], count * vocabulary, ids.device) if loop["seeds"] else None

    # At first a row's beams are all the same, so only one of them counts.
    totals = torch.full((rows, count), _RULED_OUT, dtype=torch.float32, device=ids.device)
    totals[:, 0] = 0
    texts: list[list[int]] = [[] for _ in ids]
    finished: list[Finished] = [[] for _ in range(rows)]
    is_open = np.ones(rows, bool)
    held = np.arange(len(ids))
    firsts = torch.arange(0, len(ids), count, device=ids.device)[:, None]

    for step in range(loop["steps"] + 1):
        scores, is_finite = scores_of(logits, held, ids, state)
        # The processors were made for the pass's rows, so they get one beam of each at a time.
        scores = scores.log_softmax(-1)
        by_beam = [recipient["processors"](ids[beam::count], scores[beam::count]) for beam in range(count)]
        scores = (torch.stack(by_beam, 1) + totals[..., None]).flatten(1)
        is_closed = copied_to(torch.from_numpy(~is_open), ids.device)
        faults = soundness(is_finite.view(rows, count).all(-1), scores.amax(-1), is_closed)
        best, choices = _best(scores, candidates, noise, state)
        parents = firsts + choices // vocabulary
        tokens = choices % vocabulary
        longer = torch.cat([ids.index_select(0, parents.flatten()), tokens.view(-1, 1)], dim=1)
        ends = recipient["criteria"](longer, None).view(rows, candidates) | (step == loop["steps"])

        totals, ranks = (best + _RULED_OUT * ends).topk(count)
        ids = longer.view(rows, candidates, -1).take_along_dim(ranks[..., None], 1).flatten(0, 1)
        # float32 holds every token's id exactly, so all of this comes to the host in one copy.
        parts = [faults, best, ends, parents, tokens, ranks, totals[:, 0]]
        flat = np.array(torch.cat([part.flatten().float() for part in parts]).tolist())
        flags, *tables, leaders = np.split(flat, np.cumsum([part.numel() for part in parts[:-1]]))
        raise_if_stuck(flags, decoding, state)
        log_probs, has_ended, lanes, new_tokens, kept = (table.reshape(rows, -1) for table in tables)
        lanes = lanes.astype(int)
        new_tokens = new_tokens.astype(int)
        kept = kept.astype(int)

        for row in np.flatnonzero(is_open):
            for rank in np.flatnonzero(has_ended[row, :count]):
                text = [*texts[lanes[row, rank]], int(new_tokens[row, rank])]
                finished[row].append((log_probs[row, rank] / len(text) ** beams["length_penalty"], text))
            finished[row] = sorted(finished[row], key=_negated_score)[:count]
            goes_on = not has_ended[row].all()
            is_open[row] = goes_on and _can_improve(finished[row], leaders[row], step + 1, loop["steps"] + 1, beams)
        state["tick"](1 / (loop["steps"] + 1))
        if not is_open.any():
            break

        sources, added = (np.take_along_axis(table, kept, 1).ravel() for table in (lanes, new_tokens))
        texts = [[*texts[lane], token] for lane, token in zip(sources.tolist(), added.tolist(), strict=True)]
        if loop["drops_rows"]:
            held = np.flatnonzero(is_open.repeat(count))
        keep_lanes(streams, held, sources[held], state)
        logits = advance(streams, ids[:, -1], step + 1, state)

    return [of_row[min(rank, len(of_row) - 1)][1] for of_row, rank in zip(finished, beams["ranks"], strict=True)]


def _best(
    scores: Float[Tensor, "row choice"], count: int, noise: Noise | None, state: State
) -> tuple[Float[Tensor, "row candidate"], Int[Tensor, "row candidate"]]:
    """Return the highest scores in order, or with noise those of so many draws without replacement."""
    if noise is None:
        best, choices = scores.topk(count)
        return best, choices
    choices = (scores - redrawn(noise, state).log()).topk(count).indices
    best, order = scores.gather(1, choices).sort(descending=True)
    return best, choices.gather(1, order)


def _can_improve(finished: Finished, leader: float, length: int, longest: int, beams: Beams) -> bool:
    """Say whether the best unfinished beam, whose log-probability is `leader`, may yet displace a finished text."""
    if len(finished) < beams["count"]:
        return True
    if beams["early_stopping"] is True:
        return False
    if beams["early_stopping"] == "never" and beams["length_penalty"] > 0:
        length = longest
    return bool(leader / length ** beams["length_penalty"] > finished[-1][0])


def _negated_score(entry: tuple[float, list[int]]) -> float:
    return -entry[0]
