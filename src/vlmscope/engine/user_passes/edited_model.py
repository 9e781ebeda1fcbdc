"""Make a plain transformers model carry an edited model's edits, for code that calls it itself.

Its `forward` and `generate` are replaced by functions that plan the edits for the inputs that they are given, and then
make the caller's own call inside a trace.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import Anatomy
from vlmscope.engine.compile.generation import FIXED, SEVERAL_TEXTS, Generation, without_compiling
from vlmscope.engine.plan.cache import Cache
from vlmscope.engine.plan.resources import Resources
from vlmscope.engine.program.lowering import Call
from vlmscope.engine.running.tracing import attached
from vlmscope.engine.runtime.checks import raise_failed
from vlmscope.engine.runtime.job import Operation, Pass
from vlmscope.engine.runtime.tracing import trace_forward, trace_generate
from vlmscope.engine.user_passes.hooks import one_pass
from vlmscope.graph import Graph
from vlmscope.ops import Run
from vlmscope.values import walk

_CARRIERS: weakref.WeakKeyDictionary[torch.nn.Module, Carrier] = weakref.WeakKeyDictionary()
_CACHES = ("past_key_values", "cache", "inputs_embeds", "mm_encoder_outputs")


class Carrier:
    """The context in which a model carries its edits.

    `current` returns the model's anatomy and trace as they are then, since it may change inside the block.
    """

    def __init__(self, anatomy: Anatomy, current: Callable[[], tuple[Anatomy, Any]]) -> None:
        if anatomy.hosting:
            raise ValueError("A remote model's hf_model has no weights, so it cannot carry edits. Use its generate.")
        self._anatomy = anatomy
        self._current = current
        self._undo = ExitStack()

    def __enter__(self) -> None:
        anatomy = self._anatomy
        model = self._anatomy.model
        if model in _CARRIERS:
            raise ValueError("This model carries edits already. To add more, use model.edited(a).edited(b).")
        _CARRIERS[model] = self
        self._undo.callback(_CARRIERS.pop, model)
        for name in ("forward", "generate"):
            if hasattr(model, name):
                original = getattr(type(model), name).__get__(model)
                self._replace(model, name, update_wrapper(partial(self._call, name, original), original))
        self._replace(anatomy.given.model, "save_pretrained", _refuse_saving)
        for site in (anatomy.sites[f"{tower}.embed"] for tower in anatomy.towers):
            self._undo.enter_context(model.get_submodule(site.path).register_forward_pre_hook(_refuse_part))

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _replace(self, model: torch.nn.Module, name: str, method: Callable[..., Any]) -> None:
        self._undo.callback(_restore, model, name, vars(model).get(name))
        setattr(model, name, method)

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **given: Any) -> Any:
        generates = name == "generate"
        given |= dict(zip(inspect.signature(method).parameters, args, strict=False))
        if given.get("inputs") is not None:
            given["input_ids"] = given.pop("inputs")
        passed = [name for name in _CACHES if given.get(name) is not None]
        if passed:
            raise ValueError(
                f"Edits are placed by a whole prompt and its pixels, so this call cannot take {passed[0]}."
            )
        with self._anatomy.lock, suspended(self._anatomy):
            self._anatomy, traced = self._current()
            anatomy = self._anatomy
            is_input = {name for name, value in given.items() if torch.is_tensor(value) or "image" in name}
            inputs = {name: given[name] for name in is_input - {"logits_to_keep"} if given[name] is not None}
            generation = _generation(anatomy, given) if generates else None
            if any(isinstance(part, Run) and part.model is not None for part in walk(anatomy.edits)):
                raise ValueError("hf_model cannot carry an edit that runs another model. Use the edited model itself.")
            state = one_pass(Call(anatomy, Graph(), inputs, generation), Resources([(anatomy, traced)], Cache()))
            state["plan"] = _with_padding_as_given(state["plan"], inputs)
            with attached(traced):
                decoding = state["plan"]["decoding"]
                if decoding:
                    output = trace_generate(without_compiling(given), decoding, state)
                else:
                    output = trace_forward(anatomy.model.forward, given, state)
            raise_failed(state["checks"])
            return output


@contextmanager
def suspended(anatomy: Anatomy) -> Iterator[None]:
    """Take off the edits that the model may be carrying, for the length of a block."""
    with ExitStack() as stack:
        carrier = _CARRIERS.get(anatomy.model)
        if carrier:
            carrier.__exit__()
            stack.callback(carrier.__enter__)
        yield


def _generation(anatomy: Anatomy, given: dict[str, Any]) -> Generation:
    """Describe the caller's own call of `generate`, which has transformers' defaults."""
    configs = [anatomy.model.generation_config, given.get("generation_config")]
    settings = {name: value for config in configs if config for name, value in config.to_diff_dict().items()}
    settings |= {name: value for name, value in given.items() if value is not None}
    longest = settings.get("max_length") or given["input_ids"].shape[1] + 20
    count = settings.get("max_new_tokens") or max(longest - given["input_ids"].shape[1], 1)
    count = min(count, (anatomy.context or 2**30) - given["input_ids"].shape[1] + 1)
    checked = {name: settings[name] for name in (*FIXED, *SEVERAL_TEXTS) if name in settings}
    return Generation(anatomy, 0, checked | {"max_new_tokens": count}, is_foreign=True)


def _with_padding_as_given(plan: Pass, inputs: dict[str, Any]) -> Pass:
    """Move a pass's columns to where the caller's padding puts them. It was planned for padding on the left."""
    mask = inputs.get("attention_mask")
    if mask is None or (mask.diff() >= 0).all():
        return plan
    order = mask.long().argsort(dim=1, stable=True).cpu().numpy()

    def moved(operation: Operation) -> Operation:
        pieces: Any = dict(operation["pieces"])
        for name in (name for name in ("columns", "keys") if pieces[name] is not None):
            is_in_prompt = (pieces[name] >= 0) & (pieces[name] < order.shape[1])
            given = order[pieces["row"][:, None], pieces[name] * is_in_prompt]
            pieces[name] = np.where(is_in_prompt, given, pieces[name])
        return {**operation, "pieces": pieces}

    def fitted(visit: Any) -> Any:
        if visit["kind"] == "drop":
            return {**visit, "gone": np.take_along_axis(visit["gone"], order.argsort(1), 1)}
        if visit["kind"] != "site" or not visit["in_llm"]:
            return visit
        return {
            **visit,
            "operations": [*map(moved, visit["operations"])],
            "on_scores": [*map(moved, visit["on_scores"])],
        }

    decoding = plan["decoding"]
    if decoding:
        decoding = {**decoding, "visits": [(place, fitted(visit)) for place, visit in decoding["visits"]]}
    return {**plan, "visits": [*map(fitted, plan["visits"])], "decoding": decoding}


def _restore(model: torch.nn.Module, name: str, original: object) -> None:
    if original is None:
        delattr(model, name)
    else:
        setattr(model, name, original)


def _refuse_part(*_: Any) -> None:
    raise ValueError("The edits are made in calls of hf_model and its generate, and this calls only a part of it.")


def _refuse_saving(*_: Any, **__: Any) -> None:
    raise ValueError(
        "The edits are made as the model runs, and are not in its weights, so this would save the unedited model. "
        "To build them in, use model.edited(graph).save_pretrained(folder)."
    )
