"""The largest eigenvalues of attention matrices, by their structure. Plain functions, like the other kernels.

Attention is not symmetric, so its eigenvalues are complex and can be ill-conditioned. All here goes by modulus.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float
from torch import Tensor

_DENSE_UP_TO = 128
_CHECKS = (12, 20, 32)
"""After how many Krylov steps the Ritz values are tested."""
_SQUARINGS = (3, 3, 3)
"""Before each further attempt."""
_TOLERANCE = 2e-5
_STRIP = 128


def largest_moduli(matrix: Float[Tensor, "*batch n n"], k: int) -> Float[Tensor, "*batch k"]:
    """Followed by NaN where the matrix has fewer than k."""
    flat = rearrange(matrix, "... query key -> (...) query key")
    if _is_causal(flat):
        moduli = flat.diagonal(dim1=-2, dim2=-1).abs()
    elif not flat.sum().isfinite():
        raise ValueError("The attention matrix holds NaN or infinity, so it has no eigenvalues.")
    else:
        # A block-triangular matrix has the eigenvalues of its diagonal blocks.
        blocks = [_of_block(flat[:, start:stop, start:stop], k) for start, stop in pairwise(block_bounds(flat))]
        moduli = torch.cat(blocks, dim=-1)
    top = moduli.topk(min(k, moduli.shape[-1])).values
    return torch.nn.functional.pad(top, (0, k - top.shape[-1]), value=torch.nan).reshape(*matrix.shape[:-2], k)


def _is_causal(matrix: Float[Tensor, "batch n n"]) -> bool:
    """Strip by strip, so that nothing large is copied and the lower half is never read."""
    for start in range(0, matrix.shape[-1], _STRIP):
        strip = matrix[:, start : start + _STRIP, start:]
        for above in (strip[..., :_STRIP].triu(1), strip[..., _STRIP:]):
            if above.numel() and (above.amax() != 0 or above.amin() != 0):
                return False
    return True


def block_bounds(matrix: Float[Tensor, "batch n n"]) -> list[int]:
    """Return the places that no earlier token attends past."""
    side = matrix.shape[-1]
    if matrix[:, 0, -1].any():
        return [0, side]
    columns = torch.arange(side, device=matrix.device)
    reach = (matrix.ne(0).any(0) * columns).amax(-1).cummax(0).values
    return [0, *(columns[reach <= columns] + 1).tolist()]


def _of_block(matrix: Float[Tensor, "batch n n"], k: int) -> Float[Tensor, "batch some"]:
    side = matrix.shape[-1]
    if side == 1:
        return matrix[:, 0].abs()
    moduli = torch.full((len(matrix), min(k, side)), torch.nan, dtype=torch.float64)
    if side > _DENSE_UP_TO:
        moduli = _by_powers(matrix, moduli.shape[-1])
    unsettled = moduli[:, 0].isnan()
    if unsettled.any():
        # Not torch's solver, which gives up on some matrices with many equal rows.
        dense = np.abs(np.linalg.eigvals(matrix[unsettled].detach().cpu().double().numpy()))
        moduli[unsettled] = torch.from_numpy(dense).topk(moduli.shape[-1]).values
    return moduli.to(matrix.dtype).to(matrix.device)


def _by_powers(matrix: Float[Tensor, "batch n n"], k: int) -> Float[Tensor, "batch k"]:
    """Return the top moduli, with NaN where they have not converged.

    A head that copies from one place has many eigenvalues near the unit circle. A power of it draws them apart.
    """
    moduli = _by_krylov(matrix, k, 1)
    power = 1
    left = moduli[:, 0].isnan().nonzero()[:, 0]
    scale = matrix[left].abs().sum(-1).amax(-1, keepdim=True).clamp_min(1e-30)
    matrix = matrix[left] / scale[..., None]
    for squarings in _SQUARINGS:
        if not len(left):
            break
        for _ in range(squarings):
            matrix = torch.nn.functional.hardshrink(matrix, 1e-15)  # Products of tinier numbers are very slow.
            matrix = matrix @ matrix
            power = 2 * power
        moduli[left] = _by_krylov(matrix, k, power) * scale.cpu()
        unsettled = moduli[left, 0].isnan()
        left = left[unsettled]
        matrix = matrix[unsettled]
        scale = scale[unsettled]
    return moduli


def _by_krylov(matrix: Float[Tensor, "batch n n"], k: int, power: int) -> Float[Tensor, "batch k"]:
    """Block Arnoldi on a `power` of the matrix. With k vectors to a block, it finds an eigenvalue up to k times."""
    side = matrix.shape[-1]
    generator = torch.Generator().manual_seed(0)
    moduli = torch.full((len(matrix), k), torch.nan, dtype=torch.float64)
    left = torch.arange(len(matrix))
    checks = [steps for steps in _CHECKS if steps * k <= side // 2]
    noise = torch.randn(max(checks, default=0), k, side, generator=generator, dtype=torch.float64)
    # Only the products with the matrix are taken on its device, which may have no float64.
    # There is a row for each vector of the basis, and for its product with the matrix.
    basis, images = noise.new_empty(2, len(matrix), len(noise) * k, side)
    for step in range(len(noise)):
        done = step * k
        now = slice(step * k, (step + 1) * k)
        # A trace of noise gives the search somewhere to go once it has exhausted a matrix of low rank.
        block = noise[step] * 1e-12 + (images[:, done - k : done] if step else noise[0].expand(len(matrix), -1, -1))
        for _ in range(2):
            overlaps = einsum(block, basis[:, :done], "batch k n, batch m n -> batch k m")
            rest = block - einsum(overlaps, basis[:, :done], "batch k m, batch m n -> batch k n")
            block = torch.linalg.qr(rest.mT).Q.mT
        basis[:, now] = block
        images[:, now] = einsum(
            block.to(matrix.dtype).to(matrix.device), matrix, "batch k key, batch query key -> batch k query"
        ).cpu()
        if step + 1 in checks:
            estimates, settled = _ritz(basis[:, : now.stop], images[:, : now.stop], k, power)
            moduli[left[settled]] = estimates[settled]
            if settled.all():
                break
            if settled.any():
                left = left[~settled]
                matrix = matrix[~settled]
                basis = basis[~settled]
                images = images[~settled]
    return moduli


def _ritz(
    basis: Float[Tensor, "batch m n"], images: Float[Tensor, "batch m n"], k: int, power: int
) -> tuple[Float[Tensor, "batch k"], Bool[Tensor, " batch"]]:
    """Return the top moduli within a basis, and whether each matrix's can be trusted."""
    projected = einsum(basis, images, "batch i n, batch j n -> batch i j")
    try:
        values, vectors = torch.linalg.eig(projected)
    except torch.linalg.LinAlgError:
        return basis[:, :k, 0], torch.zeros(len(basis), dtype=torch.bool)
    moduli, order = values.abs().topk(k + 3)
    chosen = vectors.take_along_dim(order[:, None], -1).mT
    outside = images - projected.mT @ basis
    residual = torch.hypot((chosen.real @ outside).norm(dim=-1), (chosen.imag @ outside).norm(dim=-1))
    # To first order, an eigenvalue is off by its condition number times the residual, or times float32's rounding.
    condition = torch.linalg.inv_ex(vectors).inverse.norm(dim=-1).take_along_dim(order, -1)
    roots = moduli[:, :k] ** (1 / power)
    allowed = _TOLERANCE * power * roots ** (power - 1)
    exact = (condition * (residual + 1e-7 * power))[:, :k] < allowed
    unrivalled = (moduli + residual)[:, k:] < (moduli[:, :k] + allowed)[:, -1:]
    return roots, exact.all(-1) & unrivalled.all(-1)
