"""Ops that make logits of a residual stream, and that set one run's logits against another's."""

from __future__ import annotations

from typing import Any

from vlmscope.ops import kernels
from vlmscope.ops.base import Op, Place, number_argument, tensor_argument
from vlmscope.ops.edits import donor_argument, recorded
from vlmscope.ops.rows import for_each_row
from vlmscope.ops.steps import Step


class Contrast(Op):
    """Contrastive decoding: move logits away from another run's, `z + dose * (z - other)` (Li et al., 2023).

    With a blind or a noisy picture as the other run, that favours the words which the picture itself suggests (Leng et
    al., 2024). The cutoff alone changes what is sampled, so compare with `dose=0` and not only with the unedited model.

    Args:
        other: Donors or a `vs.Run`, which are fed each token that is chosen. Or a `Baseline` or `Ref` of logits.
        dose: How far to move.
        cutoff: Only tokens at least this many times as likely as `z`'s best are kept. The others get minus infinity.

    Example:
        >>> ops.Contrast(torch.tensor([2.0, 0.0, -9.0]))(torch.tensor([[2.0, 1.5, -3.0]]))
        tensor([[2., 3., -inf]])
    """

    other: Any
    dose: Any = 1.0
    cutoff: Any = 0.1

    def __post_init__(self) -> None:
        self._set(other=donor_argument(self.other), dose=number_argument(self.dose, "dose"))
        self._set(cutoff=_share(number_argument(self.cutoff, "cutoff")))

    def _steps(self, place: Place) -> list[Step]:
        if place.site not in (None, "logits"):
            raise ValueError("Contrast works on logits. Edit the site 'logits', or read with ops.Lens() before it.")
        args = {"other": recorded(self.other, place), "dose": self.dose, "cutoff": self.cutoff}
        return self._step(
            place, kernels.contrast, args, along=["other"], per_token=["other"], amounts=["dose", "cutoff"]
        )


class Lens(Op):
    """The logit lens: decode the LLM's residual stream as if it were the last block's (nostalgebraist, 2020).

    Any op on logits can follow it, and takes its donors and baselines from the site `logits`. So `Lens() >> KL()` is
    how far a block is from the model's own prediction. Early blocks were never trained to be read like this, so a word
    that does not show may be there all the same.

    With a `weight` or `bias` it is a tuned lens, which decodes `h + weight @ h + bias` (Belrose et al., 2023).

    Args:
        weight: `[d, d]`, or a `vs.Learn` of zeros to train it with `model.fit`.
        bias: `[d]`, likewise.

    Example:
        >>> guess = vs.Read("llm.24:", tokens.last, ops.Lens() >> ops.TopK(1))
        >>> model.run(vs.Graph(guess=guess), data)["guess"]["word"].shape
        (2, 6, 1)
    """

    weight: Any = None
    bias: Any = None

    def __post_init__(self) -> None:
        given = {name: value for name, value in self._field_values().items() if value is not None}
        self._set(**{name: tensor_argument(value, name) for name, value in given.items()})

    def _steps(self, place: Place) -> list[Step]:
        if not place.vocabulary:
            raise ValueError("Lens reads the LLM's residual stream in a graph, at llm.embed, llm.N or llm.N.mid.")
        steps = []
        if self.weight is not None or self.bias is not None:
            steps = self._step(
                place, kernels.translate, self._field_values(), along=["weight", "bias"], per_token=["bias"]
            )
        return steps + self._step(place, kernels.lens, vocabulary=place.vocabulary)


@for_each_row
def _share(value: Any) -> Any:
    if not 0 <= value <= 1:
        raise ValueError(f"The cutoff is a share of the likeliest token's probability, from 0 to 1, not {value}.")
    return value
