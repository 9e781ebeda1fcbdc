"""Evaluate selections on one sample's token tables, and refuse what would silently do nothing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from vlmscope.data import Samples
from vlmscope.engine.actions import Selection
from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Selector

Positions = Int[np.ndarray, " picked"]


class Picker:
    """Every site of a space has the same table, so a selector is evaluated once for them all."""

    def __init__(self, layouts: dict[str, Layout], row: int, steps: int = 0) -> None:
        """`steps` is how many generated tokens can be fed back."""
        self.row = row
        self.layouts = layouts | ({"llm": layouts["llm"].extended(steps)} if steps else {})
        self._picked: dict[tuple[str, Selector], Positions] = {}

    @classmethod
    def of_donor(cls, layouts: dict[str, Layout], recipients: Samples | None, row: int) -> Picker:
        """It reads the recipient's columns, so that a mask means one region in both."""
        source = None if recipients is None else (recipients, row)
        return cls({space: replace(layout, source=source) for space, layout in layouts.items()}, row)

    def positions(self, space: str, selector: Selector) -> Positions:
        if (space, selector) not in self._picked:
            layout = self.layouts[space]
            try:
                picked = np.flatnonzero(selector.pick(layout))
            except ValueError as error:
                raise ValueError(f"in sample {self.row}, {error}") from None
            if not len(picked):
                raise ValueError(
                    f"{selector} selects no token in sample {self.row}. {self._why_empty(layout, selector)}"
                )
            self._picked[space, selector] = picked
        return self._picked[space, selector]

    def pieces(self, selection: Selection) -> list[tuple[int, Positions, Positions | None]]:
        """(tile, tokens, keys) for each tensor that the op is applied to.

        A sample is one piece, except that each tile or window has its own attention matrix in the vision tower.
        """
        space = selection.site.space
        if selection.site.needs_image and not self.layouts[space].sizes:
            raise ValueError(f"the model skips that block for sample {self.row}, which has no image.")
        tokens = self.positions(space, selection.tokens)
        if selection.keys is None:
            return [(0, tokens, None)]
        keys, layout = self.positions(space, selection.keys), self.layouts[space]
        if space == "llm":
            return [(0, tokens, keys)]
        if np.any(layout.image < 0):
            raise ValueError(f"sample {self.row}'s images cannot be told apart, and their attention must not be mixed.")
        group = np.unique(
            np.stack([layout.image, layout.window * selection.site.windowed]), axis=1, return_inverse=True
        )[1]
        shared = np.intersect1d(group[tokens], group[keys]).tolist()
        if not shared:
            raise ValueError(f"the queries and keys of sample {self.row} lie in different tiles, which never meet.")
        return [(tile, tokens[group[tokens] == tile], keys[group[keys] == tile]) for tile in shared]

    def check_donor(self, donor: Picker, selection: Selection) -> None:
        space = selection.site.space
        ours, theirs = self.layouts[space], donor.layouts[space]
        for selector in (s for s in (selection.tokens, selection.keys) if s is not None):
            here, there = self.positions(space, selector), np.flatnonzero(selector.pick(theirs))
            if "generated" in ours.kind[here]:
                raise ValueError(f"donors generate nothing to patch from. Select {selector} & ~tokens.generated.")
            if len(here) != len(there):
                fault = f"{len(here)} tokens in it and {len(there)} in its donor"
            elif np.any(ours.kind[here] != theirs.kind[there]):
                fault = "different kinds of token in it and in its donor"
            elif not np.allclose(ours.box[here], theirs.box[there], atol=0.02, equal_nan=True):
                fault = "different parts of the picture in it and in its donor"
            else:
                continue
            raise ValueError(
                f"the donors do not line up. For sample {self.row}, {selector} selects {fault}. Pair images of the "
                "same shape and prompts of the same length, or select only tokens that both have."
            )

    def _why_empty(self, layout: Layout, selector: Selector) -> str:
        if "generated" in repr(selector) and "generated" not in layout.kind:
            return "Generated tokens exist only at llm sites, in model.generate with max_new_tokens above 1."
        if "response" in repr(selector) and "response" not in layout.kind:
            return "Responses come from the data's 'response' column, and exist only at llm sites."
        if not layout.sizes and (layout.ids is None or "word" not in repr(selector)):
            return "That sample has no image: leave it out, or select its text at an llm site."
        if layout.unplaced and "visual" not in layout.kind:
            return layout.unplaced
        kinds = ", ".join(f"{n} {kind}" for kind, n in zip(*np.unique(layout.kind, return_counts=True), strict=True))
        return f"Its tokens there are {kinds}; model.token_table(site, data) lists them."
