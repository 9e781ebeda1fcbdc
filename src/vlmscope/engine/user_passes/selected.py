"""A selector's tokens in a batch, for activations that the user's own trace or hook supplies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmscope.anatomy import Anatomy, Feed
from vlmscope.data import Samples
from vlmscope.engine.compile.picking import Picker
from vlmscope.engine.compile.selection import Selection
from vlmscope.graph.selector import Selector, as_selector
from vlmscope.ops.base import Op, Place, as_op
from vlmscope.ops.steps import apply_steps

Hidden = Float[Tensor, "*batch d"]


class Selected:
    """Some tokens of a batch, for use in your own trace or hook. `model.select` makes one.

    Attributes:
        path: The site's module, for `NNsight(model.hf_model).get(path)`. The sites `embed`, `mlp_in` and `neurons` are
            its input, and others its output.
    """

    def __init__(self, anatomy: Anatomy, site: str, selector: Selector, data: Samples | Mapping[str, Any]) -> None:
        self.site = anatomy.sites[site]
        feed = Feed(anatomy, data)
        if self.site.heads:
            raise ValueError(f"{site} has an axis of heads. Select in a block's output, or use a graph.")
        is_zero_shot = self.site.kind == "logits" and anatomy.options.zero_shot
        if is_zero_shot or self.site.kind in ("pixels", "mid", "router", "experts"):
            raise ValueError(f"{site} is no one module's input or output. Use a graph.")
        self.path = self.site.path
        batch = feed.encode(list(range(len(feed))))
        space = self.site.space
        width = batch.inputs["input_ids"].shape[1] if space == "llm" else 0
        self._slots = len(feed) * width or batch.slots[space]
        self._indices = []
        for row, layouts in enumerate(batch.layouts):
            picked = Picker(feed, row).positions(space, as_selector(selector))
            layout = layouts[space]
            self._indices.append(torch.from_numpy(layout.row[picked] * width + layout.column[picked]))
        selection = Selection(space, as_selector(selector), None, windowed=False, needs_image=False)
        predicts_reply = any(Picker(feed, row).predicts_reply(selection) for row in range(len(feed)))
        self._place = Place(
            site,
            anatomy.name,
            anatomy.fingerprint(),
            anatomy.tokenizer,
            spell=anatomy.spell,
            classes=anatomy.classes,
            sites_of_hook=anatomy.sites_of_hook,
            predicts_reply=lambda: predicts_reply,
        )

    def mask(self, hidden: Hidden) -> Bool[Tensor, "*batch"]:
        """Mark the selected tokens.

        Args:
            hidden: The site's whole activation for `model.encode(data)`, `[..., d]`.

        Returns:
            Booleans, so that `hidden[mask]` is the selected tokens of all samples.
        """
        mask = torch.zeros(len(self._flat(hidden)), dtype=torch.bool, device=hidden.device)
        mask[torch.cat(self._indices)] = True
        return mask.reshape(hidden.shape[:-1])

    def read(self, hidden: Hidden, op: Op | None = None) -> list[Float[Tensor, "..."]]:
        """Read the selected tokens. Gradients flow through.

        Args:
            hidden: The site's whole activation for `model.encode(data)`, `[..., d]`.
            op: What to apply to each sample's tokens.

        Returns:
            For each sample, its tokens `[token, d]` or `op` of them.
        """
        return [value for _, value in self._applied(hidden, op)]

    def edit(self, hidden: Hidden, op: Op) -> Hidden:
        """Edit the selected tokens. Gradients flow through.

        Args:
            hidden: The site's whole activation for `model.encode(data)`, `[..., d]`.
            op: What replaces each sample's tokens.

        Returns:
            An edited copy of `hidden`.
        """
        edited = self._flat(hidden).clone()
        for index, value in self._applied(hidden, op):
            if value.shape != (len(index), hidden.shape[-1]):
                raise ValueError(f"An edit must keep the activation's shape, and {op} gave {list(value.shape)}.")
            edited[index] = value.to(hidden)
        return edited.reshape(hidden.shape)

    def _scattered(self, values: Float[np.ndarray, "sample token d"]) -> Float[Tensor, "row token d"]:
        """Lay out a read of these tokens as the batch's activation is. Every other token is zero."""
        whole = torch.zeros(self._slots, values.shape[-1])
        for index, vectors in zip(self._indices, values, strict=True):
            whole[index] = torch.from_numpy(vectors[: len(index)]).float()
        is_by_sample = self.site.space == "llm" or len(set(map(len, self._indices))) == 1
        return whole.unflatten(0, (len(values) if is_by_sample and not self._slots % len(values) else 1, -1))

    def _applied(self, hidden: Hidden, op: Op | None) -> Iterator[tuple[Int[Tensor, " token"], Float[Tensor, "..."]]]:
        steps = [] if op is None else as_op(op)._bare_steps(self._place)
        for index in self._indices:
            yield index, apply_steps(steps, self._flat(hidden)[index][None], ["token", "feature"])["value"][0]

    def _flat(self, hidden: Hidden) -> Float[Tensor, "slot d"]:
        if hidden.shape[:-1].numel() != self._slots:
            raise ValueError(
                f"{self.site.name} has {self._slots} tokens for this data, padding included, and the activation has "
                f"shape {list(hidden.shape)}. Run the model on model.encode(data)."
            )
        return hidden.reshape(self._slots, -1)
