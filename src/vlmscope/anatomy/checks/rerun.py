"""A small rerun of the model, which shows whether it still computes what it did, and whether any of that is the user's.

Weights and attributes can be digested, and code cannot: any function may be patched, registered again or replaced by a
`partial`. So each call sends a small picture through the processor and the model. One block of each kind runs, on a few
tokens, and the others are passed over. The same code gives the same numbers.

A user's function may act only in some blocks, at some tokens or on some samples, so no rerun can vouch for it. The
rerun notes where one has run.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.feeding.feed import Feed
from vlmscope.anatomy.observing.abridging import BlockCall, standing_in, tuple_length
from vlmscope.anatomy.observing.observe import Done, evaluating, on_input_device
from vlmscope.anatomy.observing.reruns import Outcome, Small
from vlmscope.anatomy.observing.user_code import is_hooked, note_patch, watching_calls
from vlmscope.data import Samples

_PICTURE_SIZE = (224, 56)
"""A flat picture makes few tiles where a processor scales the longest edge up."""
_PLAIN_DATA = {int, float, dict, OrderedDict, list, tuple, set, type(None)}


def process_small(anatomy: Anatomy, as_clip: bool = False) -> Small:
    """Send a small picture or clip through the processor, and note which of the user's functions run."""
    small = Small()
    if anatomy.processor is None:
        return small

    def note(frame: FrameType, is_users: bool) -> None:
        if is_users:
            small.user_code.add(frame.f_code)
            note_patch(small.patches, frame)

    # If the processor is broken, the user's own samples will show how.
    with suppress(Exception):
        feed = Feed(anatomy, anatomy.example_clip(_PICTURE_SIZE) if as_clip else anatomy.example(_PICTURE_SIZE))
        with watching_calls(note):
            small.inputs = feed.encode([0]).inputs
    return small


class Rerun:
    """The rerun of one call.

    Nothing runs until it is asked for, so a graph that is refused has not touched the model.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        small: Small,
        data: Samples | Mapping[str, Any] | None,
        generates: bool,
        clip: Small | None = None,
    ) -> None:
        self.clip = clip
        """If the call has a video, a small one. It takes another way through the processor and the model."""
        self._anatomy = anatomy
        self._small = small
        self._data = data
        self._generates = generates
        self.inputs: Mapping[str, Any] | None = small.inputs
        """The small sample, or for a model with no processor the call's own inputs."""
        if anatomy.processor is None and isinstance(data, Mapping):
            self.inputs = Feed(anatomy, data).encode([]).inputs

    @property
    def some_inputs(self) -> Mapping[str, Any]:
        """The small sample, or if the processor has refused the small picture, the call's first sample."""
        return self.inputs or self.own_inputs(1)

    def own_inputs(self, count: int) -> Mapping[str, Any]:
        """Return the first few of the call's own samples, as a batch."""
        feed = Feed(self._anatomy, self._data)
        return feed.encode(list(range(min(count, len(feed))))).inputs

    @cached_property
    def towers(self) -> list[str]:
        """The towers that can be rerun. A hook may count or record its calls, so the rerun ends before the first."""
        anatomy = self._anatomy
        if anatomy.hosting or self.inputs is None:
            return []
        hooked = {module for module in anatomy.model.modules() if is_hooked(module)}
        if not hooked:
            return anatomy.towers
        in_llm = {module for part in anatomy.llm_parts for module in part.modules()}
        return ["vision"] if hooked <= in_llm else []

    @cached_property
    def brief(self) -> Outcome | None:
        """What the pass has shown, or None if the model cannot be rerun."""
        if not self.towers:
            return None
        outcome = self._run(self.inputs)
        if outcome:
            outcome.user_code["vision"] |= self._small.user_code
            outcome.patches |= self._small.patches
        if not (outcome and self.clip):
            return outcome
        of_clip = Rerun(self._anatomy, self.clip, None, self._generates).brief
        if of_clip is None:
            return None
        for tower in outcome.tensors:
            outcome.tensors[tower] += of_clip.tensors[tower]
            outcome.user_code[tower] |= of_clip.user_code[tower]
        outcome.patches |= of_clip.patches
        outcome.all_code |= of_clip.all_code
        return outcome

    def _run(self, inputs: Any) -> Outcome | None:
        """Make the pass. Some blocks need an earlier one, or all their tokens, so each attempt leaves out less."""
        for skips, shortens in [(True, True), (False, True), (False, False)]:
            with suppress(Exception):
                return _Pass(self._anatomy, self.towers, skips, shortens).run(inputs, self._generates)
        return None


class _Pass:
    """One attempt at a rerun. It `skips` all but the first block of each kind, and `shortens` those to a few tokens."""

    def __init__(self, anatomy: Anatomy, towers: list[str], skips: bool, shortens: bool) -> None:
        self._anatomy = anatomy
        self._towers = towers
        self._skips = skips
        self._shortens = shortens
        blocks = anatomy.blocks
        self._last = blocks[-1]
        self._last_used = {block.space: block for block in blocks if not block.unused}.values()
        self._kinds = {block: _kind_of(anatomy.model.get_submodule(block.path)) for block in blocks}
        self._tuple_lengths: dict[Any, int] = {}
        """Of each kind of block that has run."""
        self._tower = "vision"
        self._outcome = Outcome()

    def run(self, inputs: Mapping[str, Any], generates: bool) -> Outcome:
        anatomy = self._anatomy
        model = self._anatomy.model
        inputs = on_input_device(model, inputs)
        with ExitStack() as stack, evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
            stack.enter_context(standing_in(model, self._kinds, self._stand_in))
            for site in anatomy.sites.values():
                if site.space == "projector":
                    stack.enter_context(model.get_submodule(site.path).register_forward_hook(self._note_features))
            if anatomy.family.llm:
                entry = model.get_submodule(anatomy.family.llm.path or anatomy.sites["llm.embed"].path)
                stack.enter_context(entry.register_forward_pre_hook(self._enter_llm, prepend=True))
            with suppress(Done), watching_calls(self._note_call):
                if generates:
                    (anatomy.own_generate or model.generate)(**inputs, max_new_tokens=1, do_sample=False)
                else:
                    model(**inputs)
        return self._outcome

    def _stand_in(self, call: BlockCall) -> Any:
        block = call.block
        kind = self._kinds[call.block]
        tensors = self._outcome.tensors[block.space]
        if not (self._skips and kind in self._tuple_lengths):
            brief_output = (call.shortened() if self._shortens else call)()
            self._tuple_lengths[kind] = tuple_length(brief_output)
            tensors += _tensors_in([call.args, call.kwargs, brief_output])
        output = call.passed_over(self._tuple_lengths[kind])
        self._outcome.tuple_lengths[block.path] = self._tuple_lengths[kind]
        if block in self._last_used:
            tensors += _tensors_in(output)
        if block is self._last:
            raise Done
        return output

    def _note_features(self, module: torch.nn.Module, args: tuple[Any, ...], output: object) -> None:
        self._outcome.tensors["vision"] += _tensors_in(output)

    def _enter_llm(self, *_: Any) -> None:
        if "llm" not in self._towers:
            raise Done
        self._tower = "llm"

    def _note_call(self, frame: FrameType, is_users: bool) -> None:
        outcome = self._outcome
        code = frame.f_code
        outcome.all_code[id(code)] = code
        if is_users:
            outcome.user_code[self._tower].add(code)
            note_patch(outcome.patches, frame)


def _kind_of(block: torch.nn.Module) -> tuple[Any, ...]:
    """Return a key that is equal for blocks with the same classes, switches, functions and configuration."""
    kind: list[Any] = []
    for module in block.modules():
        kind.append(type(module))
        kind += [_identity(value) for value in vars(module).values() if type(value) not in _PLAIN_DATA]
    return tuple(kind)


def _identity(value: object) -> Any:
    if isinstance(value, str | bool):
        return value
    if isinstance(value, partial):
        # Each block has its own, such as a GELU with its approximation.
        return tuple(map(_identity, [value.func, *value.args, *value.keywords.values()]))
    return None if isinstance(value, Tensor) else id(getattr(value, "__func__", value))


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
