"""Time `studies.why` against plain forward passes, and draw the manual's figure of it."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import skimage.data
import torch

import vlmscope as vs

FIGURE = Path(__file__).parent.parent / "docs/figures/why.png"
PROMPT = "Describe this picture in one sentence."
REPLY_TOKENS = 12


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    settings = {"do_image_splitting": False}
    model = vs.load("HuggingFaceTB/SmolVLM-256M-Instruct", options.dtype, processor_kwargs=settings)

    for name in ("coffee", "astronaut", "cat"):
        photo = vs.Samples(image=getattr(skimage.data, name)(), prompt=PROMPT)
        with torch.no_grad():
            plain = statistics.median(seconds(partial(model.hf_model, **model.encode(photo))) for _ in range(3))
        taken = seconds(partial(vs.studies.why, model, photo, max_new_tokens=REPLY_TOKENS))
        print(f"{name}: {taken:.1f} s, or {taken / plain:.1f} plain passes of {plain:.2f} s", flush=True)

    photo = vs.Samples(image=skimage.data.cat(), prompt="What colour are the cat's eyes?")
    found = vs.studies.why(model, photo)
    print(photo.text("prompt", 0), found.sample.text("response", 0), found)
    found.plot().savefig(FIGURE, dpi=90)


if __name__ == "__main__":
    main()
