"""Linear probes by gradient descent, as "Probing Visual Concepts in Lightweight Vision-Language Models" trains them."""

from __future__ import annotations

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from vlmscope.fit.rows import Features, Rows

RATES = (1e-4, 5e-4, 1e-3, 5e-3, 1e-2, 5e-2, 1e-1, 5e-1)
REPEATS = 10
EPOCHS = 30
BATCH = 64


@torch.inference_mode(False)
@torch.enable_grad()
def train_repeats(
    rows: Rows, x: Features, labels: Int[np.ndarray, " train"], rates: tuple[float, ...] = RATES
) -> tuple[Float[np.ndarray, "repeat *classes d"], Float[np.ndarray, "repeat *classes"], list[float]]:
    """Return each repeat's best weight, bias and learning rate, by validation accuracy and then by loss."""
    generator = torch.Generator().manual_seed(rows.seed)
    is_binary = rows.kind == "binary"
    inputs = pad(torch.tensor(x).float(), (0, 1), value=1)
    seen = inputs[rows.train]
    known = torch.tensor(labels)
    shape = (REPEATS, 1 if is_binary else len(rows.classes), inputs.shape[1])
    start = (2 * torch.rand(shape, generator=generator) - 1) / x.shape[1] ** 0.5  # As torch.nn.Linear starts.
    weights = [start.clone().requires_grad_() for _ in rates]
    optimiser = torch.optim.AdamW(
        [{"params": [weight], "lr": rate} for weight, rate in zip(weights, rates, strict=True)]
    )

    def scored(batch: Float[Tensor, "repeat row d"], truth: Int[Tensor, "repeat row"]) -> tuple[Tensor, Tensor]:
        logits = einsum(torch.stack(weights), batch, "rate repeat c d, repeat row d -> rate c repeat row")
        logits = pad(logits, (0, 0, 0, 0, 1, 0)) if is_binary else logits
        loss = cross_entropy(logits, truth.expand(len(rates), -1, -1), reduction="none")
        return loss.mean(-1), (logits.argmax(1) == truth).float().mean(-1)

    for _ in range(EPOCHS):
        for chosen in torch.rand(REPEATS, len(seen), generator=generator).argsort().split(BATCH, dim=1):
            optimiser.zero_grad()
            scored(seen[chosen], known[chosen])[0].sum().backward()
            optimiser.step()

    with torch.no_grad():
        unseen = inputs[rows.val].expand(REPEATS, -1, -1)
        truth = torch.tensor(rows.truth[rows.val]).expand(REPEATS, -1)
        loss, accuracy = scored(unseen, truth)
        best = np.lexsort((loss.numpy(), -accuracy.numpy()), axis=0)[0]
        kept = torch.stack(weights)[best, range(REPEATS)].double().numpy()
    kept = rearrange(kept, "repeat 1 d -> repeat d") if is_binary else kept
    return kept[..., :-1], kept[..., -1], [rates[number] for number in best]
