"""Put the tests' models on the pretend accelerator, as the environment variable PRETEND says.

It holds one of `one`, `sharded` and `reversed`, and any of `mps`, `bfloat16` and `autocast`, joined by "+".
"""

import os
from contextlib import nullcontext

import accelerate
import numpy as np
import torch

import vlmscope as vs

SETUP = set(filter(None, os.environ.get("PRETEND", "").split("+")))
assert {"one", "sharded", "reversed", "mps", "bfloat16", "autocast"} >= SETUP
DTYPE, IS_ROUNDED = torch.bfloat16 if "bfloat16" in SETUP else torch.float32, bool(SETUP & {"bfloat16", "autocast"})
if SETUP:
    from support import pretend_device

    pretend_device.RULES["float64"] = "mps" not in SETUP


def wrapped(hf, processor):
    if SETUP:
        hf = hf.to(DTYPE)
        # As with real GPUs, inputs go to device 0. PaliGemma's own mask needs them on the embedding's device.
        main = "pretend:1" if "reversed" in SETUP and hf.config.model_type == "paligemma" else "pretend:0"
        hf = hf.to("pretend:0") if "one" in SETUP else accelerate.dispatch_model(hf, halves(hf), main_device=main)
    return vs.wrap(hf, processor)


def halves(hf):
    """The last tower is cut after its second block. A head that is tied to the embedding stays with that."""
    blocks = [
        name for name, module in hf.named_modules() if isinstance(module, torch.nn.ModuleList) and len(module) > 2
    ]
    cut, placed = f"{blocks[-1]}.2", {}
    devices = ["pretend:1", "pretend:0"] if "reversed" in SETUP else ["pretend:0", "pretend:1"]

    def place(prefix, module):
        for name, _ in [*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False)]:
            placed[name] = devices[0]
        for name, child in module.named_children():
            path = f"{prefix}.{name}".lstrip(".")
            if cut.startswith(f"{path}."):
                place(path, child)
            else:
                placed[path] = devices[path == cut or devices[1] in placed.values()]

    place("", hf)
    heads = [name for name in placed if name.endswith("lm_head") and getattr(hf, "all_tied_weights_keys", None)]
    return placed | dict.fromkeys(heads, devices[0])


def precision():
    return torch.autocast("pretend", torch.bfloat16) if "autocast" in SETUP else nullcontext()


def assert_near(actual, expected):
    """In 16 bits, as a whole and within a few roundings."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert np.nansum((actual - expected) ** 2) <= 0.06**2 * np.nansum(expected**2)
