"""The memory that reading attention adds to a pass, for one 1920 x 1080 picture at Qwen2.5-VL-3B's widths."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

import random_models
import vlmscope as vs
from vlmscope import ops, tokens

SITE = "vision.0.pattern"
READS = {
    "No pattern": vs.Read("vision.0.heads", tokens.at(0)),
    "One query": vs.Read(SITE, tokens.at(0)),
    "The entropy of all queries": vs.Read(SITE, tokens.all, ops.Entropy()),
    "The mean head's spectral gap": vs.Read(SITE, tokens.all, ops.MeanHead() >> ops.SpectralGap()),
}


def measured(name: str) -> tuple[int, float, float]:
    """The tokens, the peak of resident memory above that at the start, and the seconds."""
    model, process, done = vs.wrap(*random_models.qwen(1, torch.float32)), psutil.Process(), threading.Event()
    data = vs.Samples(image=vs.scenes.pedestrians(1).cells("image")[1].resize((1920, 1080)), prompt="What is this?")
    count, seen = len(model.token_table("vision.0", data)), [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model.run(vs.Graph(x=READS[name]), data, progress=False)
    done.set()
    return count, max(seen) - seen[0], time.perf_counter() - start


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        found = dict(zip(READS, pool.map(measured, READS), strict=True))
    for name, (count, size, seconds) in found.items():
        print(f"{name}, of {count:,} tokens: {(size - found['No pattern'][1]) / 1e9:+.2f} GB, {seconds:.0f} s")
