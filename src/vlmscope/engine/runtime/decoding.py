"""The decoding loop: choose a token for each sequence, feed it to every stream, and let go of finished sequences.

transformers' `generate` prepares the inputs, the KV cache, the logits processors and the stopping criteria, and hands
over at the prompt. Each sequence that is decoded is a *lane*. The processors and criteria always see every lane, so
those that go by a row's number work although the model runs fewer rows. The host waits for the device once a step.
"""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vlmscope.engine.runtime.beams import beam_search
from vlmscope.engine.runtime.choosing import new_noise, raise_if_stuck, redrawn, scores_of, soundness
from vlmscope.engine.runtime.job import Decoding, Loop, State, Stream
from vlmscope.engine.runtime.operations import finish_reads
from vlmscope.engine.runtime.patterns import read_deferred
from vlmscope.engine.runtime.streams import advance, in_step, keep_lanes, open_stream, preallocate
from vlmscope.engine.runtime.tracing import trace_generate
from vlmscope.engine.runtime.values import file

STREAMS = "the streams of donors"
"""The key under which those wait for their recipient."""
_WORTH_DROPPING = 1 / 8
"""Dropping rows copies the KV cache, so it waits until this share of them has finished."""


def generate(inputs: dict[str, Tensor], decoding: Decoding, state: State) -> None:
    """Decode a pass's rows, and file their tokens and reads. A donor's pass only gets ready to follow."""
    loop = decoding["loop"]
    with torch.random.fork_rng():
        # This is for a user's op that draws random numbers.
        torch.manual_seed(decoding["seed"])
        if loop is None:
            texts = _by_transformers(inputs, decoding, state)
        elif loop["follows"]:
            stream = open_stream(inputs, decoding, state)
            nothing = np.arange(0)
            state["values"].setdefault(STREAMS, []).append({"source": stream, "pieces": nothing, "samples": nothing})
            return
        else:
            texts = _by_loop(open_stream(inputs, decoding, state), decoding, loop, state)
    branches, places = np.divmod(np.arange(len(texts)), len(state["plan"]["samples"]))
    file(state["values"], decoding["keys"], texts, branches, np.array(state["plan"]["samples"])[places])
    read_deferred(state)
    finish_reads(np.array(list(map(len, texts))), inputs["input_ids"].shape[1], state)


def _by_loop(recipient: Stream, decoding: Decoding, loop: Loop, state: State) -> list[list[int]]:
    donors = [part["source"] for part in state["values"].get(STREAMS, ())]
    search = beam_search if loop["beams"] else _one_token_at_a_time
    # This saves the host a tenth of a step.
    with torch.inference_mode(loop["is_inference"] or torch.is_inference_mode_enabled()), torch.no_grad():
        streams = in_step(donors, recipient, loop["beams"]["count"] if loop["beams"] else 1)
        if not loop["beams"]:
            preallocate(streams, loop["steps"])
        return search(recipient, streams, decoding, state)


def _one_token_at_a_time(recipient: Stream, streams: list[Stream], decoding: Decoding, state: State) -> list[list[int]]:
    loop = decoding["loop"]
    assert loop is not None
    ids = recipient["shown"]
    logits = recipient["logits"]
    lanes, prompt = ids.shape
    held = np.arange(lanes)
    lengths = np.zeros(lanes, int)
    is_done = torch.zeros(lanes, dtype=torch.bool, device=ids.device)
    noise = new_noise(loop["seeds"], logits.shape[1], ids.device) if loop["seeds"] else None

    if loop["streamer"]:
        loop["streamer"].put(recipient["ids"].cpu())

    for step in range(loop["steps"] + 1):
        scores, is_finite = scores_of(logits, held, ids, state)
        scores = recipient["processors"](ids, scores)
        # Dividing the probabilities by exponential noise, and taking the largest, is a draw from them.
        if noise is not None:
            scores = scores.softmax(-1).div_(redrawn(noise, state))
        best, tokens = scores.max(-1)
        faults = soundness(is_finite, best, is_done)
        tokens = tokens.masked_fill(is_done, decoding["pad"])
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        is_done = is_done | recipient["criteria"](ids, None)
        if loop["streamer"]:
            loop["streamer"].put(tokens.cpu())

        flags = np.array(torch.cat([faults, is_done]).tolist())
        raise_if_stuck(flags[: len(faults)], decoding, state)
        lengths[(lengths == 0) & flags[len(faults) :]] = step + 1
        state["tick"](1 / (loop["steps"] + 1))
        if lengths.all() or step == loop["steps"]:
            break

        unfinished = np.flatnonzero(lengths == 0)
        if loop["drops_rows"] and len(unfinished) <= (1 - _WORTH_DROPPING) * len(held):
            held = unfinished
            keep_lanes(streams, held, held, state)
        logits = advance(streams, tokens, step + 1, state)

    if loop["streamer"]:
        loop["streamer"].end()
    return [row[: length or None] for row, length in zip(ids[:, prompt:].tolist(), lengths.tolist(), strict=True)]


def _by_transformers(inputs: dict[str, Tensor], decoding: Decoding, state: State) -> list[list[int]]:
    """Decode with transformers' own loop, which alone can run in a sandbox, where the model is in another process."""
    ids = trace_generate(inputs, decoding, state).cpu().numpy()
    prompts = inputs["input_ids"].numpy()
    # A generate that works from embeddings returns the new tokens alone.
    if np.array_equal(ids[:, : prompts.shape[1]], prompts):
        ids = ids[:, prompts.shape[1] :]
    return [_until_finished(row, decoding) for row in ids]


def _until_finished(ids: Int[np.ndarray, " token"], decoding: Decoding) -> list[int]:
    """Cut a row after its end token, or where another rule has stopped it, before the padding."""
    ends = np.flatnonzero(np.isin(ids, decoding["ends"]))
    if len(ends):
        return ids[: ends[0] + 1].tolist()
    last_real = np.flatnonzero(ids != decoding["pad"]).max(initial=0)
    return ids[: last_real + 1].tolist()
