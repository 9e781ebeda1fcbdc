"""Run a compiled op on a batch of pieces, keeping track of what its axes mean."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from itertools import combinations
from typing import Any, Literal, TypedDict

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

ATTENDED = "@values"
"""The key of a ref to the attention's own values."""
TARGETS = "@targets"
"""The key of a ref to the ids of the tokens that the selected logits predict."""
ACTIVATION = "@activation"
"""The key of a ref to the activations at which a gradient was taken."""
SOURCE = "@source"
"""The key of a ref to the same tokens' activations at the site that a transcoder encodes."""
LISTED = " item "
"""Between the name of an argument that is a list of Refs, and the number of one of them."""
BUILT_IN = (ATTENDED, TARGETS, ACTIVATION, SOURCE)


class RowValues(TypedDict):
    """An argument that differs between the samples of a batch. Those of one group can run together."""

    groups: Int[np.ndarray, " sample"]
    values: list[Any]
    """For each group, the value that its samples share, or with `places` a stack of theirs."""
    places: Int[np.ndarray, " sample"] | None


class Reference(TypedDict):
    keys: list[str]
    """Of the earlier read, for each action that the step serves."""
    prepare: Callable[[Tensor], Tensor] | None


class Learned(TypedDict):
    """An argument that is being trained. Each pass brings its present value."""

    name: str
    prepare: Callable[[Tensor], Tensor] | None


class Step(TypedDict):
    """One function of an op. It is a dict, so that it can travel to a server that has no vlmscope."""

    name: str
    fn: Callable[..., Any]
    """Called as `fn(tensor, **args)`."""
    args: dict[str, Any]
    varying: dict[str, Tensor]
    """Arguments with a value for each action, once the planner has made one step of several."""
    by_row: dict[str, RowValues]
    """Arguments with a value for each sample, once the planner knows the batch."""
    refs: dict[str, Reference]
    learned: dict[str, Learned]
    """In `args`, these have their initial values."""
    takes: list[str] | None
    """The axes that `fn` consumes, which are moved last. None hands it the tensor as it is."""
    gives: list[str] | None
    """The axes that `fn` leaves in their place. None infers them from `pattern`, or else from the sizes."""
    pattern: list[list[str]] | None
    """The two sides of an einops pattern, as lists of axis names."""
    batching: Literal["vmap", "leading", "none"]
    """Whether `fn` can be mapped over pieces with any arguments, takes them along a leading axis, or takes one."""
    across: list[str] | None
    """Of a user's function, the only axes along which it mixes entries, if it has declared them."""
    padding: list[str]
    """Along which of "token" and "key" pieces may be padded without a change to their values."""
    along: list[str]
    """Arguments whose last axis must be as wide as the tensor."""
    per_token: list[str]
    """Arguments that hold one vector for all tokens, or one for each."""
    amounts: list[str]
    """Arguments that hold one number for all tokens, or one for each."""
    largest_id: int
    """That the last axis must have an entry for."""
    vocabulary: int
    """If it is the lens, how many logits it gives. The interpreter then supplies its argument `unembed`."""
    forms: Any
    """If it scores answers, their sequences of tokens. The planner leaves them behind."""
    labels: list[Any] | None
    """What the entries of the last axis stand for afterwards."""
    overwrites: bool
    """Whether nothing of the input is meant to remain."""
    custom: bool
    """Whether `fn` is a user's, which may write to its arguments or draw random numbers."""


class Applied(TypedDict):
    value: Float[Tensor, "piece ..."]
    """In float32 or better."""
    index: Int[Tensor, "piece ..."] | None
    """Of each value, if the last step picks some."""
    axes: list[str]
    """Those after `piece`."""


Calls = list[tuple[list[int] | None, Callable[[Tensor], Any]]]
"""For each step that has run: how its input's axes were reordered, and the function with all its other arguments."""


def apply_steps(
    steps: list[Step],
    pieces: Float[Tensor, "piece ..."],
    axes: list[str],
    by_piece: list[dict[str, Tensor]] | None = None,
    counted: Bool[Tensor, "piece token"] | None = None,
    moved: dict[Any, Any] | None = None,
    by_head: Collection[tuple[int, str]] = (),
    calls: Calls | None = None,
) -> Applied:
    """Run an op's steps on some pieces, in float32 or better.

    `by_piece` has each step's arguments with a leading axis of pieces, and `counted` marks the tokens that are not
    padding. `moved` keeps the other arguments once they are on the device. `by_head` has the step's number and the name
    of those in `by_piece` that have a value for each head, and none for each token. The steps' calls are added to
    `calls`.
    """
    value = pieces.to(torch.promote_types(pieces.dtype, torch.float32))
    index = None
    for number, step in enumerate(steps):
        shared = {name: beside(arg, value, {} if moved is None else moved) for name, arg in step["args"].items()}
        of_pieces = dict(by_piece[number]) if by_piece else {}
        if step["takes"] is None:
            call = _bound(step, value.ndim, _copied(shared) if step["custom"] else shared, of_pieces)
            if calls is not None:
                calls.append((None, call))
            with without_autocast(value):
                result = call(value)
            axes = _infer_axes(step, axes, value.shape[1:], result.shape[1:])
            value = result
            index = None
            continue

        missing = [axis for axis in step["takes"] if axis not in axes]
        if missing:
            raise ValueError(f"{step['name']} works on the {missing[0]} axis, and its input has only {axes}.")
        kept = [axis for axis in axes if axis not in step["takes"]]
        order = [0, *(1 + axes.index(axis) for axis in kept + step["takes"])]
        value = value.permute(order)
        for name in step["per_token"] + step["amounts"]:
            if (number, name) in by_head and kept[:2] == ["head", "token"]:
                # Broadcasting would line its heads up with the tokens.
                pooled = of_pieces[name]
                of_pieces[name] = pooled.unsqueeze(2).expand(-1, -1, value.shape[2], *pooled.shape[2:])
        shapes = {name: arg.shape for name, arg in shared.items() if isinstance(arg, Tensor)}
        check_shapes(step, shapes | {name: arg.shape[1:] for name, arg in of_pieces.items()}, value.shape[1:])
        # A Ref can give an amount for each token, which must not be spread along the features.
        of_pieces.update({name: of_pieces[name][..., None] for name in step["amounts"] if name in of_pieces})
        if counted is not None and step["takes"] == ["token"]:
            of_pieces["counted"] = counted
        call = _bound(step, value.ndim, shared, of_pieces)
        if calls is not None:
            calls.append((None if order == sorted(order) else order, call))
        with without_autocast(value):
            result = call(value)
        value, index = result if isinstance(result, tuple) else (result, None)
        axes = (kept + (step["gives"] or []))[: value.ndim - 1]
    return {"value": value, "axes": axes, "index": index}


def repeat_calls(calls: Calls, pieces: Float[Tensor, "piece ..."]) -> Float[Tensor, "piece ..."]:
    """Do to other pieces of the same shape what `apply_steps` has done, and return the result in their dtype."""
    is_narrow = pieces.element_size() < 4
    value = pieces.float() if is_narrow else pieces
    with without_autocast(value):
        for order, call in calls:
            result = call(value if order is None else value.permute(order))
            value = result[0] if isinstance(result, tuple) else result
    return value.to(pieces.dtype) if is_narrow else value


def without_autocast(tensor: Tensor) -> Any:
    """Return a context in which float32 stays float32. NDIF runs every job under autocast, and so may a user."""
    kind = tensor.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def matmul_backends() -> list[Any]:
    return [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]


def rounds_float32() -> bool:
    """Say whether torch may multiply float32 matrices with fewer bits, as TF32 does."""
    return any(backend.fp32_precision in ("tf32", "bf16") for backend in matmul_backends())


def copied_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device, in the background where that is safe.

    A copy to the host must be whole when this returns. MPS reads a background copy's source after it has been freed.
    """
    return tensor.to(device, non_blocking=device.type != "cpu" and "mps" not in (device.type, tensor.device.type))


def steps_apart(steps: list[Step], axes: list[str], axis: str) -> int:
    """Count the first steps that treat each entry along `axis` alone, and so can be given a few at a time."""
    known: list[str] | None = axes
    for number, step in enumerate(steps):
        tensors = {name: arg.ndim for name, arg in step["args"].items() if isinstance(arg, Tensor)}
        tensors.update({name: table.ndim - 1 for name, table in step["varying"].items()})
        may_line_up = step["takes"] is None or [n for n in step["per_token"] if tensors.get(n, 0) > 1]
        refs = [ref for ref in step["refs"].values() if ref["keys"][0] != ATTENDED]
        if refs or step["by_row"] or step["learned"] or (may_line_up and any(tensors.values())):
            return number
        if step["pattern"] is not None:
            # A pattern may make a new axis of the same name.
            if not known or "@" not in _axes_by_pattern(["@" if n == axis else n for n in known], *step["pattern"]):
                return number
            known = _axes_by_pattern(known, *step["pattern"])
            continue
        mixed = step["across"] if step["takes"] is None else step["takes"]
        if mixed is None or axis in mixed or any(tensors.get(name) for name in step["amounts"]):
            return number
        # Whether a step adds an axis of its own shows only once it has run.
        is_plain = step["takes"] is not None and step["gives"] in ([], mixed)
        known = [name for name in known if name not in mixed] + (step["gives"] or []) if known and is_plain else None
    return len(steps)


def beside(arg: Any, value: Float[Tensor, "..."], moved: dict[Any, Any]) -> Any:
    """Move a tensor to the value's device, and if it holds floats, to the dtype that ops compute in there."""
    if not isinstance(arg, Tensor):
        return arg
    dtype = torch.promote_types(value.dtype, torch.float32) if arg.is_floating_point() else arg.dtype
    key = (id(arg), value.device, dtype)
    if key not in moved:
        # Holding on to the original keeps its id taken.
        usable = arg.clone() if arg.is_inference() else arg  # Autograd can keep no tensor from inference mode.
        moved[key] = arg, copied_to(usable.to(dtype).contiguous(), value.device)
    return moved[key][1]


def check_shapes(step: Step, shapes: dict[str, Any], shape: Any) -> None:
    """Refuse what torch would broadcast in silence. `shape` is one piece's."""
    if shape and step["largest_id"] >= shape[-1]:
        raise ValueError(f"Token id {step['largest_id']} is outside the vocabulary of {shape[-1]}.")
    for name, given in shapes.items():
        if name in step["along"] and given[-1:] != shape[-1:]:
            raise ValueError(
                f"{step['name']} was given a vector of width {given[-1] if given else 1}, "
                f"but the activation has width {shape[-1]}."
            )
        if name in step["amounts"] and given and given != shape[-1 - len(given) : -1]:
            raise ValueError(
                f"The {name} of {step['name']} must be one number, or one for each of the {shape[-2]} selected "
                f"tokens, not shape {list(given)}."
            )
        by_head = len(shape) == 3 and given == (shape[0], 1, shape[-1])
        if name in step["per_token"] and given and given != shape[-len(given) :] and not by_head:
            raise ValueError(
                f"The {name} of {step['name']} has shape {list(given)}, which does not line up with the "
                f"selected activations of shape {list(shape)}."
            )


def _bound(step: Step, ndim: int, shared: dict[str, Any], of_pieces: dict[str, Tensor]) -> Callable[[Tensor], Any]:
    """Return the step as a function of the pieces alone, which have so many axes."""
    is_kernel = step["batching"] == "vmap" and step["takes"] == ["feature"]
    if is_kernel and of_pieces.keys() <= {*step["amounts"], *step["per_token"]}:
        # The kernel broadcasts these, which is several times quicker than mapping it over the pieces.
        spread = {name: arg[:, *[None] * (ndim - arg.ndim)] for name, arg in of_pieces.items()}
        return partial(step["fn"], **shared, **spread)
    return partial(_call, step, shared, of_pieces)


def _call(step: Step, shared: dict[str, Any], of_pieces: dict[str, Tensor], value: Float[Tensor, "piece ..."]) -> Any:
    fn = partial(step["fn"], **shared)
    if step["custom"]:
        of_pieces = _with_lists(of_pieces)
    # A kernel takes any leading axes, whereas an einops pattern names them all.
    if step["batching"] == "vmap" and (of_pieces or step["pattern"]):
        return torch.vmap(lambda piece, args: fn(piece, **args))(value, of_pieces)
    is_alone = step["batching"] == "none"
    result = fn(value[0], **{name: arg[0] for name, arg in of_pieces.items()}) if is_alone else fn(value, **of_pieces)
    if step["takes"] is None and not isinstance(result, Tensor):
        raise TypeError(f"{step['name']} must return a tensor, not {type(result).__name__}.")
    if step["custom"] and not is_alone and result.shape[:1] != value.shape[:1]:
        raise ValueError(f"{step['name']} was given a batch of {len(value)}, and returned shape {list(result.shape)}.")
    return result[None] if is_alone else result


def _with_lists(of_pieces: dict[str, Tensor]) -> dict[str, Tensor]:
    """Stack the values of each list of Refs, along an axis after that of the pieces."""
    whole = {name: arg for name, arg in of_pieces.items() if LISTED not in name}
    lists: dict[str, list[Tensor]] = {}
    for name in (name for name in of_pieces if LISTED in name):
        lists.setdefault(name.partition(LISTED)[0], []).append(of_pieces[name])
    return whole | {name: torch.stack(parts, 1) for name, parts in lists.items()}


def _copied(arg: Any) -> Any:
    if type(arg) in (list, tuple):
        return type(arg)(map(_copied, arg))
    if type(arg) is dict:
        return {key: _copied(part) for key, part in arg.items()}
    return arg.clone() if isinstance(arg, Tensor) else arg


def _infer_axes(step: Step, axes: list[str], before: torch.Size, after: torch.Size) -> list[str]:
    if step["gives"] is not None:
        names = step["gives"]
        if names[:1] == ["..."]:
            names = axes[: max(len(after) - len(names) + 1, 0)] + names[1:]
        if len(names) != len(after):
            raise ValueError(f"{step['name']} declares the axes {step['gives']} but returned shape {list(after)}.")
        return names
    if step["pattern"] is not None:
        return _axes_by_pattern(axes, *step["pattern"])
    if len(after) == len(before) and sum(old != new for old, new in zip(before, after, strict=True)) < 2:
        return axes
    fits = [
        [axes[i] for i in kept]
        for kept in combinations(range(len(axes)), len(after))
        if tuple(before[i] for i in kept) == tuple(after)
    ]
    if len(fits) != 1:
        raise ValueError(
            f"{step['name']} turned {dict(zip(axes, before, strict=True))} into shape {list(after)}, and the sizes "
            'do not tell which axes those are. Name them, as in @vs.op(axes="token rank").'
        )
    return fits[0]


def _axes_by_pattern(axes: list[str], left: list[str], right: list[str]) -> list[str]:
    """Name the axes after an einops pattern. One that passes through keeps its name, whatever the pattern calls it."""
    start = left.index("...") if "..." in left else len(left)
    stop = len(axes) - len(left[start + 1 :])
    known = {"...": axes[start:stop]}
    for alias, axis in zip(left[:start] + left[start + 1 :], axes[:start] + axes[stop:], strict=True):
        known[alias] = [axis]
    names = [name for alias in right for name in known.get(alias, [alias])]
    if right and right[-1] not in known and "feature" not in names:
        names[-1] = "feature"
    return [name if names.index(name) == i else f"{name}_{i}" for i, name in enumerate(names)]
