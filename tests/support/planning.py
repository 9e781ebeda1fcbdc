"""Compare planned with plain results, and count the planner's savings at torch's own linear layers."""

import traceback
from contextlib import contextmanager
from unittest import mock

import torch
import xarray as xr

from vlmscope.anatomy.checks import derivatives, rerun


def is_small_rerun():
    """Whether the caller belongs to a check that the model is still the same, or that its gradients are true."""
    checks = (rerun.__name__, derivatives.__name__)
    return any(frame.f_globals.get("__name__") in checks for frame, _ in traceback.walk_stack(None))


def assert_alike(planned, plain, atol=1e-4):
    assert planned.keys() == plain.keys()
    for name in plain:
        if name == "text" and plain[name].dtype == object:
            xr.testing.assert_equal(planned[name], plain[name])
        else:
            xr.testing.assert_allclose(planned[name], plain[name], atol=atol, rtol=1e-4)


@contextmanager
def counted(subject):
    """For each tower, the [rows, tokens] that enter the attention output of one of its blocks, call by call."""
    towers = {
        id(block.get_submodule(f"{paths.attn}.{paths.out}").weight): tower
        for tower, paths in subject.oracle.paths.items()
        if tower != "projector"
        for block in subject.model.hf_model.get_submodule(paths.blocks)
    }
    seen, linear = {tower: [] for tower in towers.values()}, torch.nn.functional.linear

    def noting(hidden, weight, bias=None):
        if id(weight) in towers and not is_small_rerun():
            seen[towers[id(weight)]].append(tuple(hidden.shape[:2]))
        return linear(hidden, weight, bias)

    with mock.patch("torch.nn.functional.linear", noting):
        yield seen


def rows(calls):
    return sum(count for count, _ in calls)


@contextmanager
def encodings():
    """The size of each batch of pictures that the encoder embeds."""
    seen, conv2d = [], torch.nn.functional.conv2d

    def noting(pixels, *args, **kwargs):
        if not is_small_rerun():
            seen.append(len(pixels))
        return conv2d(pixels, *args, **kwargs)

    with mock.patch("torch.nn.functional.conv2d", noting):
        yield seen


@contextmanager
def memory_for(most, error):
    """Stands in for an accelerator that holds only so many rows at once."""
    linear, widest = torch.nn.functional.linear, []

    def limited(hidden, weight, bias=None):
        if hidden.ndim == 3 and len(hidden) > most:
            raise error
        widest.append(len(hidden))
        return linear(hidden, weight, bias)

    with mock.patch("torch.nn.functional.linear", limited):
        yield widest
