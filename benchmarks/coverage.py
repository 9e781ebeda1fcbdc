"""Try vlmscope on every type in transformers' image-text-to-text mapping, and print what a user can do with each.

A type is the tests' tiny model of it, or else is cut down from its config. It is *executed* if a picture goes through a
real image processor and the plain model: then vlmscope must match that model, edit each tower as a plain hook does,
pool, and generate. Its regions are *verified* if its tokens' boxes can be measured, and pass the test of changing their
pixels. For that, a type's family is set aside. With --video, the types that have a video processor get the test of
changing one frame's pixels instead, which takes a real processor and so one of the tests' tiny models.

    python benchmarks/coverage.py [TYPE ...] [--video] [--verbose]
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import sys
import time
import traceback
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers as tf
from transformers.models.auto import modeling_auto
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

import vlmscope as vs
from cut_down import SETTINGS, cut_down
from vlmscope import Edit, Graph, Read, ops, tokens
from vlmscope.anatomy.families import FAMILIES
from vlmscope.check import check
from vlmscope.data.images import noise_image

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.families import CASES

TYPES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
DATA = vs.Samples(image=noise_image((224, 112), 0), prompt="What is this?")
EVERYWHERE = "Graphs and studies, with regions in both towers"
IN_THE_TOWER = "Graphs and studies, with regions in the vision tower alone"
NOWHERE = "Graphs and studies, with no regions"
NO_TEXT, _ONLY_RUN = "Graphs in `model.run`, but no `generate` and so few studies", ["blip"]
"""BLIP's own generate drops the prompt's last token, and takes no pad token."""
UNTRIED = "Not tried, since this script cannot build or feed it. Run `vlmscope check` on your checkpoint."
ON_CLIPS = "Graphs and studies on clips, with frames and regions in both towers"
VIDEO_UNTRIED = "Not tried with a clip. Run `vlmscope check` on your checkpoint."
FAILED = "FAILED"
REFUSALS = {
    "encoder-decoder": "Nothing: its language model is an encoder-decoder",
    "finds no": "Nothing: it has no vision tower or LLM that is a list of blocks",
    "refutes": "Nothing: its blocks do not work on one vector for each token of the prompt or picture",
}


def exercise(model: vs.Model, generates: bool) -> None:
    """Raises unless vlmscope agrees with the plain model under plain hooks."""
    hf, logits, inputs = model.hf_model, Read("logits", tokens.last), model.encode(DATA)
    plain = hf(**inputs).logits[0, -1]
    np.testing.assert_allclose(model.run(Graph(x=logits), DATA, progress=False)["x"][0], plain, atol=1e-3)

    def flip(_: Any, args: Any, output: Any) -> Any:
        return (output[0].flip(-1), *output[1:]) if isinstance(output, tuple) else output.flip(-1)

    sites = ["vision.0", "llm.0"]
    graph = Graph(Edit(sites, tokens.all, vs.op(lambda hidden: hidden.flip(-1))), x=logits)
    graph += Graph(pooled=Read("vision.1", tokens.visual, ops.Mean()))
    call = partial(model.generate, max_new_tokens=2) if generates else model.run
    ours = call(graph, DATA, progress=False)
    with contextlib.ExitStack() as hooks:
        for site in sites:
            block = hf.get_submodule(model.anatomy.sites[site].path)
            hooks.enter_context(block.register_forward_hook(flip, prepend=True))
        hooked = hf(**inputs).logits[0, -1]
        generated = hf.generate(**inputs, max_new_tokens=2, do_sample=False)[0]
    np.testing.assert_allclose(ours["x"][0], hooked, atol=2e-3, equal_nan=False)
    assert not torch.allclose(hooked, plain, atol=1e-2) and np.isfinite(ours["pooled"]).all()
    new = generated[inputs["input_ids"].shape[1] :] if len(generated) > 2 else generated
    assert not generates or ours["text"][0] == model.anatomy.tokenizer.decode(new, skip_special_tokens=True).strip()


def refusal(error: Exception) -> str | None:
    return next(
        (said for words, said in REFUSALS.items() if isinstance(error, ValueError) and words in str(error)), None
    )


def say_why_unplaced(model: vs.Model) -> None:
    try:
        model.run(vs.Graph(x=vs.Read("llm.0", vs.tokens.left())), DATA)
    except ValueError as error:
        print(error, file=sys.stderr)


def outcome(kind: str, verbose: bool) -> str:
    said = UNTRIED
    try:
        if kind not in CASES:
            with torch.device("meta"):
                config = tf.AutoConfig.for_model(kind, **copy.deepcopy(SETTINGS.get(kind, {})))
                vs.wrap(tf.AutoModelForImageTextToText.from_config(config))
        hf, processor, encode = (*CASES[kind].build(), None) if kind in CASES else cut_down(kind, *DATA.pictures(0))
        said = FAILED
        exercise(model := vs.wrap(hf, processor, encode=encode), kind not in _ONLY_RUN)
        if kind in FAMILIES:
            with mock.patch.dict(FAMILIES, clear=True):
                model = vs.wrap(hf, processor)
        vision, llm = (model.token_table(site, DATA)["x0"].notna().any() for site in ("vision.0", "llm.0"))
        if verbose and not llm:
            say_why_unplaced(model)
    except Exception as error:
        if verbose:
            traceback.print_exception(error, limit=-2)
        return refusal(error) or said
    return NO_TEXT if kind in _ONLY_RUN else EVERYWHERE if llm else IN_THE_TOWER if vision else NOWHERE


def video_outcome(kind: str) -> str:
    if kind not in CASES:
        return VIDEO_UNTRIED
    verdicts = [verdict for verdict in check(vs.wrap(*CASES[kind].build())) if "video" in verdict.name]
    return ON_CLIPS if any(verdict.passed and "llm.embed" in verdict.detail for verdict in verdicts) else FAILED


def print_table(found: dict[str, list[str]]) -> None:
    print("| What you can do | Types, with the families in bold |\n|---|---|")
    for said, kinds in (row for row in found.items() if row[1]):
        print(f"| {said} | {', '.join(f'**`{kind}`**' if kind in FAMILIES else f'`{kind}`' for kind in kinds)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(TYPES))
    parser.add_argument("--video", action="store_true", help="try clips in the place of pictures")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    arguments = parser.parse_args()
    tf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)

    if arguments.video:
        by_outcome = defaultdict(list, {ON_CLIPS: []})
        for kind in filter(VIDEO_PROCESSOR_MAPPING_NAMES.get, arguments.types):
            by_outcome[video_outcome(kind)].append(kind)
        print_table(by_outcome)
        raise SystemExit(FAILED in by_outcome)

    found = defaultdict(list, {said: [] for said in (EVERYWHERE, IN_THE_TOWER, NOWHERE, NO_TEXT, UNTRIED)})
    for kind in arguments.types:
        start = time.monotonic()
        found[said := outcome(kind, arguments.verbose)].append(kind)
        print(f"{kind}, in {time.monotonic() - start:.0f} s: {said}", file=sys.stderr, flush=True)
        gc.collect()
    print_table(found)
    both, tower, *others = (len(found[said]) for said in (EVERYWHERE, IN_THE_TOWER, NOWHERE, NO_TEXT))
    executed = both + tower + sum(others)
    print(f"\nOf {len(arguments.types)} types in transformers {tf.__version__}, {executed} were executed.")
    print(f"{both} have verified regions in both towers, and {tower} more in the vision tower.")
    raise SystemExit(FAILED in found)


if __name__ == "__main__":
    main()
