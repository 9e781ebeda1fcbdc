"""What a graph means, in plain PyTorch: one unpadded sequence a pass, with no cache, and nothing of vlmscope's engine.

Every quantity is a function of a sequence. Decoding runs the whole sequence anew for each token, so a donor or a
baseline needs no special care there: it is one more pass over the same tokens.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch


@dataclass(frozen=True)
class PlainEdit:
    site: str
    change: object
    """From the activation, the `Pass` and this edit, to the new activation."""
    is_standing: bool = False


@dataclass(frozen=True, eq=False)
class Prompt:
    """One sample as one model takes it."""

    oracle: object
    inputs: dict
    row: int
    response: tuple = ()


@dataclass(frozen=True, eq=False)
class Pass:
    prompt: Prompt
    edits: tuple = ()
    generated: tuple = ()
    answer: tuple = ()
    """The start of an answer, after any generated tokens."""
    keeps_response: bool = True
    is_prefill: bool = False
    """Whether the response counts as prompt."""
    dose: float = 1.0
    learned: object = None

    @cached_property
    def ids(self):
        response = self.prompt.response if self.keeps_response else ()
        return [*self.prompt.inputs["input_ids"][0].tolist(), *response, *self.generated, *self.answer]

    @cached_property
    def kinds(self):
        prompt = self.prompt.inputs["input_ids"][0].numpy()
        is_visual = prompt == getattr(self.prompt.oracle.hf.config, "image_token_id", -1)
        response = ["response"] * len(self.prompt.response) * self.keeps_response
        later = ["generated"] * len(self.generated) + ["answer"] * len(self.answer)
        return np.array([*np.where(is_visual, "visual", "text"), *response, *later])

    def of_kind(self, *kinds):
        return torch.from_numpy(np.isin(self.kinds, kinds))

    @property
    def last(self):
        """The position of the prompt's last token."""
        return int(self.of_kind("visual", "text", *["response"] * self.is_prefill).sum()) - 1

    @property
    def steps(self):
        """`tokens.last | tokens.generated`."""
        return (torch.arange(len(self.ids)) == self.last) | self.of_kind("generated", "answer")

    @cached_property
    def _seen(self):
        return {}

    def seen(self, site):
        """A site's activation after its edits, so far or in the whole pass."""
        if site not in self._seen:
            self.logits  # noqa: B018 - runs the pass
        return self._seen[site]

    @cached_property
    def logits(self):
        oracle = self.prompt.oracle
        # Other passes run first, since they would set off this one's hooks.
        changes = [(edit.site, edit.change(self, edit)) for edit in self.edits]
        sites = {"llm.0", "llm.1", "llm.2", *(site for site, _ in changes)} - {"logits"}
        sites |= {"vision.0"} if "vision" in oracle.paths else set()
        ids = torch.tensor([self.ids])
        inputs = dict(self.prompt.inputs) | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        with ExitStack() as stack:
            for site in sites:
                at_site = [change for where, change in changes if where == site]
                stack.enter_context(oracle.hook(site, partial(self._visit, site, at_site)))
            logits = oracle.hf(**inputs, use_cache=False).logits[0]
        for change in (change for site, change in changes if site == "logits"):
            logits = change(logits)
        return logits

    def _visit(self, site, changes, hidden):
        for change in changes:
            hidden = change(hidden)
        if not hidden.requires_grad:
            hidden.requires_grad_()
        self._seen[site] = hidden
        return hidden

    def before(self, edit=None):
        """The same tokens without the graph's edits, and for an edited model's own edit without any."""
        standing = () if edit and edit.is_standing else tuple(one for one in self.edits if one.is_standing)
        return replace(self, edits=standing)

    def up_to(self, site):
        """The same pass with only the edits that can change `site`, from which tokens can be chosen ahead."""
        order = ["vision.0", "projector", "llm.0"]
        return replace(self, edits=tuple(one for one in self.edits if one.site in order[: order.index(site) + 1]))

    def own(self):
        """The sample's own sequence, of which this may be a continuation by an answer."""
        return replace(self, answer=(), keeps_response=True)

    def continued(self, position, start):
        """The tokens through `position`, and then the start of an answer."""
        given = int((~self.of_kind("generated")).sum())
        if position < given - 1:
            return replace(self, generated=(), answer=start, keeps_response=False)
        return replace(self, generated=self.generated[: position + 1 - given], answer=start)

    def decoded(self, count, allowed):
        """Return the greedy choices among `allowed`."""
        chosen = ()
        for _ in range(count):
            logits = replace(self, generated=chosen).logits[-1]
            chosen += (allowed[int(logits[allowed].argmax())],)
        return chosen
