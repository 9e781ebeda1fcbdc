"""Run a compiled op on one tensor, keeping track of what its axes mean.

A step is a dict, so that it can travel to a server that has no vlmscope:

    name       the op, for error messages
    fn         called as fn(tensor, **args)
    args       its arguments
    refs       arguments that come from an earlier read: name -> {"key", "prepare"}
    takes      the axes that fn consumes, which are moved last; None hands it the tensor as it is
    gives      the axes that fn leaves in their place; None infers them from `pattern`, or else from the sizes
    pattern    the two sides of an einops pattern, as lists of axis names
    along      arguments whose last axis must be as wide as the tensor
    per_token  arguments that hold one vector for all tokens, or one for each
    amounts    arguments that hold one number for all tokens, or one for each
    labels     what the entries of the last axis stand for afterwards
    overwrites whether nothing of the input is meant to remain
    custom     whether fn is a user's, which may write to its arguments or draw random numbers
"""

from __future__ import annotations

from itertools import combinations
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Step = dict[str, Any]
ATTENDED = "@values"
"""The key of a ref to the attention's own values."""


def apply_steps(
    steps: list[Step], tensor: Float[Tensor, "..."], axes: list[str], known: dict[str, Tensor] | None = None
) -> dict[str, Any]:
    """Returns the `value` in float32 or better, its `axes`, and the `index` of each value if the last step picks."""
    value, index = tensor.to(torch.promote_types(tensor.dtype, torch.float32)), None
    for step in steps:
        args = dict(step["args"])
        for name, ref in step["refs"].items():
            read = (known or {})[ref["key"]]
            args[name] = ref["prepare"](read) if ref["prepare"] else read
        args = {name: _beside(_copied(arg) if step["custom"] else arg, value) for name, arg in args.items()}

        if step["takes"] is None:
            result = step["fn"](value, **args)
            if not isinstance(result, Tensor):
                raise TypeError(f"{step['name']} must return a tensor, not {type(result).__name__}.")
            value, axes, index = result, _infer_axes(step, axes, value.shape, result.shape), None
            continue

        if missing := [axis for axis in step["takes"] if axis not in axes]:
            raise ValueError(f"{step['name']} works on the {missing[0]} axis, and its input has only {axes}.")
        kept = [axis for axis in axes if axis not in step["takes"]]
        value = value.permute([axes.index(axis) for axis in kept + step["takes"]])
        check_shapes(step, args, value)
        # A Ref can give an amount for each token, which must not be spread along the features.
        args |= {name: args[name][..., None] for name in step["amounts"] if isinstance(args[name], Tensor)}
        result = step["fn"](value, **args)
        value, index = result if isinstance(result, tuple) else (result, None)
        axes = (kept + step["gives"])[: value.ndim]
    return {"value": value, "axes": axes, "index": index}


def _copied(arg: Any) -> Any:
    if type(arg) in (list, tuple):
        return type(arg)(map(_copied, arg))
    if type(arg) is dict:
        return {key: _copied(part) for key, part in arg.items()}
    return arg.clone() if isinstance(arg, Tensor) else arg


def _beside(arg: Any, value: Float[Tensor, "..."]) -> Any:
    if not isinstance(arg, Tensor):
        return arg
    return arg.to(value) if arg.is_floating_point() and value.is_floating_point() else arg.to(value.device)


def check_shapes(step: Step, args: dict[str, Any], value: Float[Tensor, "..."]) -> None:
    """Refuse what torch would broadcast in silence."""
    for name, arg in args.items():
        if not isinstance(arg, Tensor):
            continue
        if name in step["along"] and arg.shape[-1:] != value.shape[-1:]:
            raise ValueError(
                f"{step['name']} was given a vector of width {arg.shape[-1] if arg.ndim else 1}, "
                f"but the activation has width {value.shape[-1]}."
            )
        if name in step["amounts"] and arg.ndim and arg.shape != value.shape[-1 - arg.ndim : -1]:
            raise ValueError(
                f"The {name} of {step['name']} must be one number, or one for each of the {value.shape[-2]} selected "
                f"tokens, not shape {list(arg.shape)}."
            )
        by_head = arg.ndim == value.ndim == 3 and arg.shape == (len(value), 1, value.shape[-1])
        if name in step["per_token"] and arg.ndim and arg.shape != value.shape[-arg.ndim :] and not by_head:
            raise ValueError(
                f"The {name} of {step['name']} has shape {list(arg.shape)}, which does not line up with the "
                f"selected activations of shape {list(value.shape)}."
            )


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
    """An axis that passes through an einops pattern keeps its name, whatever the pattern calls it."""
    start = left.index("...") if "..." in left else len(left)
    stop = len(axes) - len(left[start + 1 :])
    known = {"...": axes[start:stop]}
    for alias, axis in zip(left[:start] + left[start + 1 :], axes[:start] + axes[stop:], strict=True):
        known[alias] = [axis]
    names = [name for alias in right for name in known.get(alias, [alias])]
    if right and right[-1] not in known and "feature" not in names:
        names[-1] = "feature"
    return [name if names.index(name) == i else f"{name}_{i}" for i, name in enumerate(names)]
