"""The sites inside a block, by plain hooks and a patched attention kernel."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import vlmscope as vs
from support.oracle import heads_of, picture

PARTS = ["q", "k", "v", "scores", "result", "mid", "mlp_in", "neurons"]


@contextmanager
def inside(module, patch):
    """The patch holds while the module runs."""

    def enter(*_):
        patch.start()

    def leave(*_):
        patch.stop()

    with module.register_forward_pre_hook(enter), module.register_forward_hook(leave, always_call=True):
        yield


@contextmanager
def hooked(oracle, site, fn):
    """`fn` gets the activation, with any heads first. Modules are found by what they do, and not by their names."""
    tower, number, part = site.split(".")
    paths = oracle.paths[tower]
    block = oracle.hf.get_submodule(f"{paths.blocks}.{number}")
    attention, heads = block.get_submodule(paths.attn), heads_of(oracle.hf, tower)

    def kernel(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        states, groups = {"q": q, "k": k, "v": v}, getattr(attention, "num_key_value_groups", 1)
        if part in states:
            step = groups if part != "q" and states[part].shape[1] == heads else 1
            states[part] = fn(states[part][:, ::step].transpose(0, 1).clone()).transpose(0, 1)
        q, k, v = (one.repeat_interleave(heads // one.shape[1], 1) for one in states.values())
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        scores = fn(scores.transpose(0, 1).clone()).transpose(0, 1) if part == "scores" else scores
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -1e30) if attn_mask.dtype == torch.bool else scores + attn_mask
        return scores.softmax(-1) @ v

    def on_input(module, args):
        return fn(args[0].clone())

    def on_norm(module, args):
        args[0].copy_(fn(args[0].clone()))

    if part in ("mid", "mlp_in", "neurons"):
        mlp = block if paths.mlp == "fc2" else block.get_submodule(paths.mlp)
        called = calls_in(oracle, block)
        layers = [one for one in called if "Linear" in type(one).__name__ and one in set(mlp.children())]
        first = layers[0] if paths.mlp == "fc2" else mlp
        norm = [one for one in called[: called.index(first)] if "Norm" in type(one).__name__][-1]
        module = {"mid": norm, "mlp_in": first, "neurons": layers[-1]}[part]
        with module.register_forward_pre_hook(on_norm if part == "mid" else on_input):
            yield
    else:
        with inside(attention, mock.patch("torch.nn.functional.scaled_dot_product_attention", kernel)):
            yield


def calls_in(oracle, block):
    called = []
    with ExitStack() as stack:
        for module in block.modules():
            stack.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(module)))
        oracle.output(oracle.encode(vs.Samples(image=picture(40, 40, 0), prompt="A cat."), [0]))
    return called
