"""How far two results may differ and still count as equal, in each check of a model.

All are relative errors, unless their own docstring says otherwise.
"""

FLOAT32 = 1e-3
"""Between two ways to compute one thing in float32, whose sums run in other orders."""
GRADIENT = 0.02
"""Between a gradient and a finite difference, beyond the noise of that difference."""
LENS = 0.02
"""Between the logits and what the final norm and the head make of the last block. 16-bit rounding stays under it."""
CAUSAL = 1e-5
"""By which a token may move when a later one changes. It is not 0, as a mixture of experts batches the tokens anew."""
CHART = 0.02
"""Between two processed test charts, as a share of their spread. A shift by a thousandth of the picture comes near it,
and rounding to 8 bits to a quarter of it."""
SCALED_GRADIENT = 0.02
"""Between the factor that a token's gradient was scaled by, and the one that arrives at its pixels."""
STRAY_PIXELS = 0.02
"""The share of the pixels whose token may be unreadable through rounding."""
SAME_DIRECTION = 0.999
"""The least cosine between a projector's output and the token that the LLM gets."""


def of_identity(spacing: float) -> float:
    """Return the room for an identity between a block's parts, where numbers have that relative spacing."""
    return max(FLOAT32, 8 * spacing)


def of_output(spacing: float, largest: float) -> float:
    """Return the absolute room for a model's outputs, given the size of the largest."""
    return max(FLOAT32, 4 * spacing * largest)


def of_row_sum(spacing: float) -> float:
    """Return how far from 1 a row of attention probabilities may sum."""
    return max(1e-4, 4 * spacing)
