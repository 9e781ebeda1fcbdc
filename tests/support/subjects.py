"""The models under test, each with its oracle and samples."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import vlmscope as vs
from support import devices, families
from support.oracle import Oracle, Paths, config_of, frames, heads_of, picture
from vlmscope import tokens

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIT = "google/vit-base-patch16-224"
# It keeps the real weights, and takes a fifth of the time.
QUARTER_TILE = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}


@dataclass
class Subject:
    """A model under test, the oracle that judges it, and samples of mixed sizes and lengths."""

    model: vs.Model
    oracle: Oracle
    data: vs.Samples
    tolerance: float
    case: families.Case

    @property
    def is_real(self):
        return self.model.name in (SMOLVLM, VIT)

    @property
    def output(self):
        """The read that `Oracle.output` corresponds to."""
        return vs.Read("logits", tokens.last) if self.oracle.is_vlm else vs.Read("vision.norm", tokens.at(0))

    @property
    def site(self):
        """A block early in the last tower."""
        return "llm.1" if self.oracle.is_vlm else "vision.1"

    @property
    def seen(self):
        """The tokens that carry the image at `site`."""
        return tokens.text if self.oracle.hf.config.model_type == "mllama" else tokens.visual

    def vector(self, site, seed=0):
        config = config_of(self.oracle.hf, site)
        width = getattr(config, "embed_dim", config.hidden_size)
        width //= heads_of(self.oracle.hf, site) if site.endswith("heads") else 1
        return torch.randn(width, generator=torch.Generator().manual_seed(seed))

    def run(self, *edits, data=None, **options):
        graph = vs.Graph(*edits, output=self.output)
        return self.model.run(graph, self.data if data is None else data, **options)["output"].values

    def inputs(self, row):
        return self.oracle.encode(self.data, [row])

    def plain(self):
        return torch.stack([self.oracle.output(self.inputs(row)) for row in range(len(self.data))]).numpy()

    def assert_same(self, actual, expected):
        assert np.shape(actual) == np.shape(expected)
        if devices.IS_ROUNDED:
            return devices.assert_near(actual, expected)
        np.testing.assert_allclose(actual, expected, atol=self.tolerance, rtol=1e-5)

    def assert_different(self, actual, expected):
        assert np.abs(np.asarray(actual) - np.asarray(expected)).max() > 10 * self.tolerance


def build(name):
    """A name that ends in "+video" has clips in the place of its pictures."""
    if name.endswith("+video"):
        subject = build(name.removesuffix("+video"))
        clips = [vs.Clip(frames(4), fps=2), vs.Clip(frames(3, 40, 50, seed=1), fps=0.5)]
        clips.append(vs.Clip([*clips[0].path[2:], *frames(2, seed=2)], fps=0.25))
        # Gemma 4's rounding grows with its tokens, of which a clip has several times as many.
        tolerance = max(subject.tolerance, 2e-3 * name.startswith("gemma4"))
        return replace(subject, data=subject.data.assign(image=None, video=clips), tolerance=tolerance)
    images = [picture(90, 50, 0), picture(40, 70, 1)]
    prompts = ["What is this?", "Describe the cat and the dog. Is there a pedestrian ahead?"]
    if name == "real-smolvlm":
        model, case = vs.load(SMOLVLM, device="cpu", processor_kwargs=QUARTER_TILE), families.VLMS["idefics3"]
    elif name == "real-vit":
        model = vs.load(VIT, device="cpu")
        case = families.Case(None, {"vision": Paths("vit.layers", "vit.layernorm", "attention")})
    else:
        case = families.CASES[name]
        model = devices.wrapped(*case.build())
        if "llm" in case.paths and case.several_images:
            images, prompts = [*images, [picture(60, 60, 2), picture(100, 30, 3)]], [*prompts, "A cat."]
    # On a device, the oracle judges from a copy of its own on the CPU.
    oracle = Oracle(case.build()[0].to(devices.DTYPE) if devices.SETUP else model.hf_model, model.processor, case.paths)
    tolerance = 1e-3 if "real" in name or devices.IS_ROUNDED else 5e-5
    # Linear attention works in chunks, which padding shifts. Gemma 4's attention is unscaled, and magnifies rounding.
    tolerance = max(tolerance, 5e-4) if name.startswith(("qwen3_5", "gemma4")) else tolerance
    return Subject(model, oracle, vs.Samples(image=images, prompt=prompts), tolerance, case)


SHARED = {}


def shared(name):
    if name not in SHARED:
        SHARED[name] = build(name)
    return SHARED[name]
