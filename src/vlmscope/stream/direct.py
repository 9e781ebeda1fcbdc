"""Split an answer into what each component writes straight to the logits."""

from __future__ import annotations

from functools import cache

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope import tokens
from vlmscope.anatomy.observing.observe import input_device
from vlmscope.anatomy.weights import norm_at
from vlmscope.data import Samples
from vlmscope.graph import Grad, Graph, Read
from vlmscope.model import Model
from vlmscope.ops import Op
from vlmscope.ops.steps import without_autocast
from vlmscope.stream.parts import BETWEEN_BLOCKS, HeadWriters, Stream

BIASES = "biases"
NONLINEAR = "nonlinear"


def direct_effects(model: Model, data: Samples, answer: Op) -> tuple[pd.DataFrame, pd.Series]:
    """Return each component's part, with a column for each sample, and the answers that the parts add up to.

    The answer is linear in the final norm's output `y` but for a rest, which is `answer - gradient . y`. With the
    norm's deviation held at its real value, `y` is in turn linear in the stream.
    """
    anatomy = model._current_anatomy()
    if not (anatomy.has_lens and "llm.norm" in anatomy.sites):
        raise ValueError("Direct attribution takes an LLM whose last block leads through a norm and a head alone.")
    stream = Stream(anatomy, "llm")
    reads = {kind: Read(sites, tokens.last) for kind, sites in stream.reads_of(stream.writers).items()}
    reads["normed"] = Read("llm.norm", tokens.last)
    reads["answer"] = Read("logits", tokens.last, answer)
    reads["gradient"] = Grad("llm.norm", tokens.last, of="answer")
    tensors = model._tensors(Graph(**reads), data)
    device = input_device(anatomy.model)

    @cache
    def run(site: str, read: str | None = None) -> Tensor:
        kind = "heads" if stream.anatomy.sites[site].heads else "stream"
        return tensors.joined(read or kind, site, 0, device).float()

    gradient = run("llm.norm", "gradient")
    answers = run("logits", "answer").flatten()
    with torch.no_grad(), without_autocast(gradient):
        norm = norm_at(anatomy, anatomy.sites["llm.norm"].path, gradient.shape[-1])
        direction = norm.centred(gradient * norm.gain.to(device)) / norm.deviation(run(stream.end))
        biases = gradient @ norm.bias.to(device)
        components = []
        parts = []
        for writer, scale in zip(stream.writers, stream.writer_scales, strict=True):
            if writer.name == BETWEEN_BLOCKS:
                continue  # It adds to the picture's tokens alone.
            carried = direction * (stream.scale / scale)
            components += writer.components
            parts.append((writer.written(run) * carried).sum(-1))
            if isinstance(writer, HeadWriters):
                biases = biases + (writer.bias(run) * carried).sum(-1)
        by_feature = gradient * run("llm.norm", "normed")
        linear = torch.cat([*parts, biases[None]])
        _require_sum(model, linear, by_feature)
        nonlinear = answers - by_feature.sum(-1)
        values = torch.cat([linear, nonlinear[None]]).cpu().double().numpy()

    index = pd.DataFrame([*components, (BIASES, None), (NONLINEAR, None)], columns=["site", "unit"])
    index = pd.MultiIndex.from_frame(index.astype({"unit": "Int64"}))
    return pd.DataFrame(values, index), pd.Series(answers.cpu().double().numpy())


def _require_sum(model: Model, parts: Float[Tensor, "part sample"], by_feature: Float[Tensor, "sample d"]) -> None:
    """Refuse parts that miss the answer's linear part by more than rounding can."""
    # Layers of 8 bits round their inputs as well as their weights.
    share = 1e-4 + 2 * model.rounding + (0.02 if model.anatomy.quantisation else 0)
    gaps = (parts.sum(0) - by_feature.sum(-1)).abs()
    if (gaps > share * by_feature.abs().sum(-1)).any():
        raise ValueError(
            f"The direct parts miss the answer by up to {gaps.max():.2g} logits, so something else writes to the "
            "stream, such as an edit or a hook. Edits of heads, neurons and MLPs count as those components' own. For "
            "any other, study the model without it, or load its export."
        )
