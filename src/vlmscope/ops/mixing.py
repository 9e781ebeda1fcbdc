"""The maths of attention as a Markov chain, as plain functions that need only torch and einops to run."""

from __future__ import annotations

import torch
from einops import einsum, rearrange, reduce, repeat
from jaxtyping import Float
from torch import Tensor

from vlmscope.ops.eigen import block_bounds, largest_moduli

ALIGNMENTS = [
    f"{measure} of {part}" for measure in ("row norms", "mean share", "principal") for part in ("output", "values")
]


def spectrum(matrix: Float[Tensor, "*batch query key"], k: int) -> Float[Tensor, "*batch k"]:
    _require_square(matrix)
    return largest_moduli(matrix, k)


def spectral_gap(matrix: Float[Tensor, "*batch query key"]) -> Float[Tensor, "*batch"]:
    first, second = spectrum(matrix, 2).unbind(-1)
    return first - second


def singular_values(matrix: Float[Tensor, "*batch query key"], k: int) -> Float[Tensor, "*batch k"]:
    top = torch.linalg.svdvals(matrix)[..., :k]
    return torch.nn.functional.pad(top, (0, k - top.shape[-1]), value=torch.nan)


def effective_rank(matrix: Float[Tensor, "*batch query key"]) -> Float[Tensor, "*batch"]:
    return effective_count(torch.linalg.svdvals(matrix))


def effective_count(amounts: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch"]:
    return entropy(amounts / amounts.sum(-1, keepdim=True)).exp()


def entropy(shares: Float[Tensor, "*batch key"]) -> Float[Tensor, "*batch"]:
    if (shares < 0).any():
        raise ValueError("Entropy needs probabilities, and some of these are negative.")
    return reduce(torch.special.entr(shares), "... key -> ...", "sum")


def stationary(matrix: Float[Tensor, "*batch query key"]) -> Float[Tensor, "*batch key"]:
    """Return pi with pi A = pi. Where there are several, it is the one that a walk from a uniform start settles to."""
    return reduce(principal(matrix), "... query key -> ... key", "mean")


def principal(matrix: Float[Tensor, "*batch query key"]) -> Float[Tensor, "*batch query key"]:
    """Return the projector onto the eigenvalue 1. It is 1 pi^T, unless some tokens never reach the others."""
    _require_square(matrix)
    # It is solved on the host in float64, which not every device has.
    matrices = rearrange(matrix.cpu(), "... query key -> (...) query key")
    if not torch.allclose(reduce(matrices, "n query key -> n query", "sum"), matrices.new_ones(()), atol=0.02):
        raise ValueError("A stationary distribution needs rows that sum to 1. Select every query and key.")
    return torch.stack([_limit_of_walks(one) for one in matrices]).reshape(matrix.shape).to(matrix.device)


def _limit_of_walks(matrix: Float[Tensor, "n n"]) -> Float[Tensor, "n n"]:
    """Return for each token where a walk from it ends up."""
    # Tokens that all attend back, as under a causal mask, drain into the first block however slowly.
    first = block_bounds(matrix[None])[1]
    side = first if matrix[first:].tril(first - 1).any(-1).all() else len(matrix)
    walk = matrix[:side, :side].double()
    identity = torch.eye(side, dtype=torch.float64)
    # The walk restarts once in 1e10 steps, which makes the system regular.
    system = identity - (1 - 1e-10) * walk / walk.sum(-1, keepdim=True)
    # If all attend to one token, every start ends alike, and one solve does for all.
    starts = identity.mean(0, keepdim=True) if side < len(matrix) or walk.all(0).any() else identity
    visits = torch.linalg.solve(system, starts, left=False).clamp_min(0)
    shares = torch.nn.functional.pad(visits / visits.sum(-1, keepdim=True), (0, len(matrix) - side))
    return shares.to(matrix).expand_as(matrix)


def keep_principal(
    matrix: Float[Tensor, "*batch query key"], dose: float | Float[Tensor, "..."]
) -> Float[Tensor, "*batch query key"]:
    return torch.lerp(matrix, principal(matrix), dose)


def remove_principal(
    matrix: Float[Tensor, "*batch query key"], dose: float | Float[Tensor, "..."]
) -> Float[Tensor, "*batch query key"]:
    return matrix - dose * principal(matrix)


def alignment(
    matrix: Float[Tensor, "*batch query key"], values: Float[Tensor, "*batch key d"]
) -> Float[Tensor, "*batch 6"]:
    """Return the cosines that `ALIGNMENTS` names, of a head's outputs and of its values."""
    if matrix.ndim != values.ndim:
        raise ValueError("Each head has its own values, so the mean head has no alignment. Average the result instead.")
    settled = _mixed(principal(matrix), values)
    cosines = []
    for part in (_mixed(matrix, values), values):
        norms = torch.linalg.vector_norm(part, dim=-1, keepdim=True)
        mean = repeat(reduce(part, "... token d -> ... d", "mean"), "... d -> ... token d", token=part.shape[-2])
        cosines.append(
            torch.stack([_cosine(norms, torch.ones_like(norms)), _cosine(part, mean), _cosine(part, settled)])
        )
    return rearrange(cosines, "part measure ... -> ... (measure part)")


def _mixed(
    matrix: Float[Tensor, "*batch query key"], values: Float[Tensor, "*batch key d"]
) -> Float[Tensor, "*batch query d"]:
    return einsum(matrix, values, "... query key, ... key d -> ... query d")


def _cosine(a: Float[Tensor, "*batch n d"], b: Float[Tensor, "*batch n d"]) -> Float[Tensor, "*batch"]:
    a, b = (rearrange(part, "... n d -> ... (n d)") for part in (a, b))
    return torch.cosine_similarity(a, b, dim=-1)


def _require_square(matrix: Float[Tensor, "*batch query key"]) -> None:
    queries, keys = matrix.shape[-2:]
    if queries != keys:
        raise ValueError(
            f"Eigenvalues need a square matrix, and this has {queries} queries and {keys} keys. "
            "Select tokens.all, or give the same selector as keys= too."
        )
