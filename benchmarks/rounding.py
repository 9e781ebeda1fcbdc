"""Measure how often head patching in bfloat16 is further from float32 than the study's own bound on rounding.

The simulation takes narrow models of SmolVLM's architecture with random weights. The last line is of the real one.
"""

import argparse
import copy

import numpy as np
import torch
import transformers

import vlmscope as vs
from harness import SMOLVLM
from vlmscope import ops, tokens
from vlmscope.studies.causal.counterfactuals import Pairs

ANSWER = ops.LogitDiff("Yes", "No")


def narrow(seed: int, processor: transformers.ProcessorMixin) -> vs.Model:
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    widths = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "initializer_range": 0.1}
    config.vision_config.update(widths | {"num_hidden_layers": 1, "image_size": 32})
    config.text_config.update(widths | {"num_hidden_layers": 6, "num_key_value_heads": 4, "head_dim": 16})
    config.scale_factor = 1
    torch.manual_seed(seed)
    return vs.wrap(transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval(), processor)


def errors_and_bound(model: vs.Model, data: vs.Samples, sites: str) -> tuple[np.ndarray, float]:
    """Both are shares of the difference in the answer. The judge has the same weights in float32."""
    clean, empty = data[1::2], data[::2]
    judge = vs.wrap(copy.deepcopy(model.hf_model).float(), model.processor)
    rounded, exact = (Pairs(own, clean, empty, ANSWER, 0) for own in (model, judge))
    heads, patch = range(model.hf_model.config.text_config.num_attention_heads), ops.Patch(clean)
    cases = [[vs.Edit(site, tokens.last, patch, heads=head)] for site in model.sites(sites) for head in heads]
    return np.abs(rounded.share(rounded.effects(cases) - exact.effects(cases))), rounded.rounding(cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    runs = parser.parse_args().runs
    settings = {"do_image_splitting": False, "max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 32}}
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, image_seq_len=4, **settings)
    for pairs in (1, 8):
        data = vs.scenes.pedestrians(pairs)
        data = data.assign(image=[image.resize((32, 32)) for image in data.cells("image")])
        outcomes = (errors_and_bound(narrow(seed, processor), data, "llm.*.heads") for seed in range(runs))
        beyond = sum(errors.max() > bound for errors, bound in outcomes)
        print(f"{pairs} pairs: some effect's error is beyond the bound in {beyond} of {runs} runs", flush=True)
    model = vs.load(SMOLVLM, dtype="bfloat16", processor_kwargs={"do_image_splitting": False})
    errors, bound = errors_and_bound(model, vs.scenes.pedestrians(4), "llm.14:.heads")
    print(f"SmolVLM, 4 pairs: the largest of {len(errors)} errors is {errors.max():.1%}, and the bound {bound:.1%}")


if __name__ == "__main__":
    main()
