"""The maths of the built-in ops, as plain functions that need only torch and einops to run."""

from __future__ import annotations

from collections.abc import Callable

import torch
from einops import einsum, rearrange, reduce
from jaxtyping import Bool, Float, Int
from torch import Tensor


def orthonormal(direction: Float[Tensor, "*given d"]) -> Float[Tensor, "rank d"]:
    """Return an orthonormal basis of the span of one vector or of a matrix's rows."""
    rows = torch.atleast_2d(direction).cpu().double()
    lengths = rows.norm(dim=-1, keepdim=True)
    if not (lengths.isfinite().all() and lengths.all()):
        raise ValueError("The direction is zero or holds NaN or infinity, so it spans nothing.")
    mixing, singular, _ = torch.linalg.svd((rows / lengths).detach(), full_matrices=False)
    # Rows that are dependent up to float32 rounding, like a softmax probe's, must not add an axis of noise.
    independent = mixing[:, singular > 1e-5 * singular[0]].T @ (rows / lengths)
    # The gradient of an SVD is infinite where singular values are equal, and that of a QR decomposition is not.
    return torch.linalg.qr(independent.T).Q.T


def orthonormal_pieces(directions: Float[Tensor, "piece *given d"]) -> Float[Tensor, "piece rank d"]:
    """Return a basis for each piece, on its device. A dependent row becomes zero, and a zero row makes all NaN."""
    rows = rearrange(directions, "piece ... d -> piece (...) d")
    rows = rows / rows.norm(dim=-1, keepdim=True)
    if rows.shape[1] == 1:
        return rows
    _, singular, basis = torch.linalg.svd(rows.nan_to_num(), full_matrices=False)
    is_real = singular > 1e-5 * singular[:, :1]
    return basis * is_real[..., None] + 0 * reduce(rows, "piece given d -> piece 1 1", "sum")


def component(hidden: Float[Tensor, "*batch d"], basis: Float[Tensor, "rank d"]) -> Float[Tensor, "*batch d"]:
    """Return the part of `hidden` that lies in an orthonormal `basis`: B^T B h."""
    coordinates = einsum(hidden, basis, "... d, rank d -> ... rank")
    return einsum(coordinates, basis, "... rank, rank d -> ... d")


def add(
    hidden: Float[Tensor, "*batch d"], vector: Float[Tensor, "... d"], scale: float | Float[Tensor, "..."]
) -> Float[Tensor, "*batch d"]:
    return hidden + scale * vector


def scale(hidden: Float[Tensor, "*batch d"], factor: float | Float[Tensor, "..."]) -> Float[Tensor, "*batch d"]:
    return factor * hidden


def contrast(
    logits: Float[Tensor, "*batch vocab"],
    other: Float[Tensor, "... vocab"],
    dose: float | Float[Tensor, "..."],
    cutoff: float | Float[Tensor, "..."],
) -> Float[Tensor, "*batch vocab"]:
    best = logits.detach().amax(-1, keepdim=True)
    lowest = best + (torch.zeros_like(best) + cutoff).log()
    is_plausible = logits >= lowest.clamp(min=torch.finfo(logits.dtype).min)
    difference = logits - other
    if torch.is_grad_enabled():
        # A token that both sides rule out has NaN here, which would reach the gradient of the dose.
        difference = difference.where(is_plausible, 0)
    return (logits + dose * difference).where(is_plausible, -torch.inf)


def translate(
    hidden: Float[Tensor, "*batch d"], weight: Float[Tensor, "d d"] | None, bias: Float[Tensor, "... d"] | None
) -> Float[Tensor, "*batch d"]:
    moved = hidden if weight is None else hidden + hidden @ weight.T
    return moved if bias is None else moved + bias


def lens(hidden: Float[Tensor, "*batch d"], unembed: Callable[[Tensor], Tensor]) -> Float[Tensor, "*batch vocab"]:
    return unembed(hidden)


def log_softmax(logits: Float[Tensor, "*batch vocabulary"]) -> Float[Tensor, "*batch vocabulary"]:
    return logits.log_softmax(-1)


def project_out(
    hidden: Float[Tensor, "*batch d"],
    basis: Float[Tensor, "rank d"],
    center: Float[Tensor, "... d"] | None,
    dose: float | Float[Tensor, "..."],
) -> Float[Tensor, "*batch d"]:
    return hidden - dose * component(hidden if center is None else hidden - center, basis)


def patch(
    hidden: Float[Tensor, "*batch d"],
    donor: Float[Tensor, "... d"],
    basis: Float[Tensor, "rank d"] | None,
    dose: float | Float[Tensor, "..."],
) -> Float[Tensor, "*batch d"]:
    if basis is None:
        return torch.lerp(hidden, donor, dose)
    return hidden + dose * component(donor - hidden, basis)


def displace(
    hidden: Float[Tensor, "*batch d"],
    toward: Float[Tensor, "..."],
    basis: Float[Tensor, "1 d"],
    along: Float[Tensor, "1 d"],
    dose: float | Float[Tensor, "..."],
) -> Float[Tensor, "*batch d"]:
    return hidden + dose * einsum(toward - hidden, basis, "... d, rank d -> ... rank") * along[0]


def unit(direction: Float[Tensor, "*given d"]) -> Float[Tensor, "1 d"]:
    if direction.numel() != direction.shape[-1]:
        raise ValueError("This takes one direction, and not a subspace.")
    return (direction / direction.norm()).reshape(1, -1)


def unit_pieces(directions: Float[Tensor, "piece *given d"]) -> Float[Tensor, "piece 1 d"]:
    return torch.vmap(unit)(directions)


def erase(
    hidden: Float[Tensor, "*batch d"],
    write: Float[Tensor, "d rank"],
    read: Float[Tensor, "rank d"],
    center: Float[Tensor, "d"] | None,
) -> Float[Tensor, "*batch d"]:
    coordinates = einsum(hidden if center is None else hidden - center, read, "... d, rank d -> ... rank")
    return hidden - einsum(coordinates, write, "... rank, d rank -> ... d")


def replace(hidden: Float[Tensor, "*batch d"], value: float | Float[Tensor, "..."]) -> Float[Tensor, "*batch d"]:
    return torch.zeros_like(hidden) + value


def mean(
    hidden: Float[Tensor, "*batch token"], counted: Bool[Tensor, " token"] | None = None
) -> Float[Tensor, "*batch"]:
    if counted is None:
        return reduce(hidden, "... token -> ...", "mean")
    return reduce(hidden.where(counted, 0), "... token -> ...", "sum") / counted.sum()


def total(hidden: Float[Tensor, "*batch n"], counted: Bool[Tensor, " n"] | None = None) -> Float[Tensor, "*batch"]:
    return reduce(hidden if counted is None else hidden.where(counted, 0), "... n -> ...", "sum")


def times_activation(
    gradient: Float[Tensor, "*batch d"], hidden: Float[Tensor, "*batch d"]
) -> Float[Tensor, "*batch d"]:
    return gradient * hidden


def attribution(
    gradient: Float[Tensor, "*batch d"], hidden: Float[Tensor, "*batch d"], donor: Float[Tensor, "..."]
) -> Float[Tensor, "*batch d"]:
    return gradient * (donor - hidden)


def norm(hidden: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch"]:
    return torch.linalg.vector_norm(hidden, dim=-1)


def affine(
    hidden: Float[Tensor, "*batch d"], weight: Float[Tensor, "*out d"], bias: float | Float[Tensor, "*out"]
) -> Float[Tensor, "*batch"] | Float[Tensor, "*batch rank"]:
    return einsum(hidden, weight, "... d, d -> ..." if weight.ndim == 1 else "... d, rank d -> ... rank") + bias


def answer_logits(
    logits: Float[Tensor, "*batch vocab"], answers: Int[Tensor, "answer form"]
) -> Float[Tensor, "*batch answer"]:
    """Return each answer's logit, with the probabilities of its token ids added up. An id of -1 is padding."""
    forms = logits.index_select(-1, rearrange(answers.clamp(min=0), "answer form -> (answer form)"))
    forms = rearrange(forms, "... (answer form) -> ... answer form", answer=len(answers))
    return forms.where(answers >= 0, -torch.inf).logsumexp(-1)


def logit_diff(logits: Float[Tensor, "*batch vocab"], answers: Int[Tensor, "2 form"]) -> Float[Tensor, "*batch"]:
    first, second = answer_logits(logits, answers).unbind(-1)
    return first - second


def log_probs(
    logits: Float[Tensor, "*batch vocab"], answers: Int[Tensor, "answer form"]
) -> Float[Tensor, "*batch answer"]:
    return answer_logits(logits, answers) - logits.logsumexp(-1, keepdim=True)


def top_k(values: Float[Tensor, "*batch d"], k: int) -> tuple[Float[Tensor, "*batch k"], Int[Tensor, "*batch k"]]:
    if k > values.shape[-1]:
        raise ValueError(f"Cannot take the top {k} of {values.shape[-1]} values.")
    top = values.topk(k)
    return top.values, top.indices


def log_likelihood(logits: Float[Tensor, "token vocab"], ids: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
    return logits.gather(-1, ids[:, None])[:, 0] - logits.logsumexp(-1)


def kl(logits: Float[Tensor, "*batch vocab"], reference: Float[Tensor, "... vocab"]) -> Float[Tensor, "*batch"]:
    """Return sum p log(p / q), where `reference` gives p. A token that p rules out adds nothing."""
    log_p = reference.log_softmax(-1)
    log_q = logits.log_softmax(-1)
    terms = torch.where(log_p > -torch.inf, log_p.exp() * (log_p - log_q), 0)
    return reduce(terms, "... vocab -> ...", "sum").clamp(min=0)
