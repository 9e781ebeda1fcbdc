"""Which components write the answer itself? Split a logit difference into their direct parts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import ops
from vlmscope.stream import direct_effects
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.ranking import draw_bars, largest, names_of, top_circuit
from vlmscope.studies.toolkit.sites import block_of

_BARS = 12
_ROWS_AT_ONCE = 256


def direct_attribution(
    model: vs.Model, data: vs.Samples, answer: ops.Op, counterfactual: vs.Samples | None = None, seed: int = 0
) -> DirectAttribution:
    """Direct logit attribution: split an answer into what each head and MLP writes to the logits (Wang et al., 2022).

    The last token's residual stream is a sum of the components' outputs. With the final norm's scale held at its real
    value, each has its own part of the logit difference, and the parts add up to it. A part is not what removing the
    component would cost, and one that acts through later components has none.

    Args:
        model: A local model with an LLM.
        data: The samples.
        answer: One number from the last token's logits, such as `ops.LogitDiff("Yes", "No")`.
        counterfactual: One for each sample, whose parts are subtracted. Its tokens need not line up.
        seed: For the intervals.

    Returns:
        Each component's mean part, in logits.

    Example:
        >>> parts = vs.studies.direct_attribution(model, data, ops.LogitDiff("Yes", "No"))
        >>> bool(abs(parts.table["value"].sum() - parts.answer) < 0.01)
        True
    """
    if not isinstance(answer, ops.Op):
        raise TypeError("The answer is an op on the last token's logits, such as ops.LogitDiff('Yes', 'No').")
    if counterfactual is not None and len(counterfactual) != len(data):
        raise ValueError("Give one counterfactual for each sample.")
    model = tk.without_thinking(model, data)
    parts, answers = _parts(model, data, answer)
    if counterfactual is not None:
        other_parts, other_answers = _parts(model, counterfactual, answer)
        parts = parts - other_parts
        answers = answers - other_answers

    bootstrap = tk.Bootstrap(tk.linked_groups(data), seed)
    table = pd.DataFrame(map(bootstrap.mean, parts.to_numpy()), parts.index).reset_index()
    return DirectAttribution(table, parts, float(answers.mean()), counterfactual is not None, model)


def _parts(model: vs.Model, data: vs.Samples, answer: ops.Op) -> tuple[pd.DataFrame, pd.Series]:
    starts = range(0, len(data), _ROWS_AT_ONCE)
    pieces = [direct_effects(model, data[start : start + _ROWS_AT_ONCE], answer) for start in starts]
    parts, answers = zip(*pieces, strict=True)
    return pd.concat(parts, axis=1, ignore_index=True), pd.concat(answers, ignore_index=True)


@dataclass(frozen=True, repr=False)
class DirectAttribution(tk.Finding):
    """Each component's direct part of an answer, from `direct_attribution`.

    Attributes:
        table: By `site` and `unit`: the mean part in logits as `value`, with its interval from five samples on. The row
            `biases` has what no head or MLP writes. The row `nonlinear` has what is not linear in the last token's
            stream, as from a cap on the logits, an answer's several spellings or its later tokens.
        by_sample: The same parts, with a column for each sample.
        answer: The mean answer as the model gave it, which the parts add up to.
    """

    table: pd.DataFrame
    by_sample: pd.DataFrame
    answer: float
    is_difference: bool
    model: vs.Model

    title = "Direct logit attribution"
    panels = 2

    def top(self, count: int | None = 10) -> pd.DataFrame:
        """List the heads and MLPs with the largest parts, of either sign.

        Args:
            count: How many at most. None gives all.

        Returns:
            Those rows of the table, in order.
        """
        return largest(self._in_blocks, count)

    def circuit(self, k: int, sign: int | None = None) -> vs.Circuit:
        """Take the heads and MLPs with the largest parts as a circuit.

        Args:
            k: How many.
            sign: 1 for only those that raise the answer, and -1 for only those that lower it.

        Returns:
            The circuit, among all the LLM's heads and MLPs.
        """
        return top_circuit(self.model, self._in_blocks, k, sign)

    @property
    def _in_blocks(self) -> pd.DataFrame:
        return self.table[self.table["site"].str.match(r"llm\.\d")]

    def statements(self) -> Iterator[str]:
        count = self.by_sample.shape[1]
        top = self.top(3)
        what = "difference from the counterfactuals" if self.is_difference else "answer"
        parts = "; ".join(f"{value:+.2f} from {name}" for value, name in zip(top["value"], names_of(top), strict=True))
        yield f"Over {count} sample{'s' * (count > 1)}, the {what} is {self.answer:+.2f} logits."
        yield f"The largest direct parts are {parts}."
        nonlinear = self.table.loc[self.table["site"] == "nonlinear", "value"].item()
        of_rest = f", of which {nonlinear:+.2f} is not linear in the stream" if abs(nonlinear) >= 0.005 else ""
        yield f"All parts add up to {self.table['value'].sum():+.2f}{of_rest}."

    def draw(self, axes: list[Axes]) -> None:
        bars, by_block = axes
        top = self.top(_BARS)
        draw_bars(bars, names_of(top), top["value"], "logits")
        bars.hlines(np.arange(len(top)), top["low"], top["high"], color="black", linewidth=0.8)
        bars.set_title("The largest parts")

        rows = self._in_blocks
        kinds = np.where(rows["site"].str.endswith(".mlp"), "MLP", "attention")
        sums = rows.groupby([rows["site"].map(block_of), kinds])["value"].sum().unstack()
        for kind, colour in [("attention", tk.THIRD), ("MLP", tk.FOURTH)]:
            by_block.plot(sums.index, sums[kind], "o-", color=colour, label=kind)
        by_block.axhline(0, color="black", linewidth=0.6)
        by_block.set(title="By block", xlabel="LLM block", ylabel="logits")
        by_block.locator_params(axis="x", integer=True)
        by_block.legend()
