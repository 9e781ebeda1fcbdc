"""Time `make demo` against plain forward passes of its model, and print its verdicts and its memory."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import vlmscope as vs

MOST_PASSES = 150
MOST_GB = 4
CLAIMS = ("readable", "used", "steerable")


def plain_passes(model: vs.Model, data: vs.Samples) -> list[float]:
    """Return the seconds of a forward pass for each sample, without its processing."""
    seconds = []
    for row in range(len(data)):
        inputs = model.encode(data[row])
        start = time.perf_counter()
        with torch.no_grad():
            model.hf_model(**inputs)
        seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    model = vs.load("HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs={"do_image_splitting": False})
    scenes = vs.scenes.counterfactuals("presence-1", 3, [10])

    missed = False
    for seed in options.seeds:
        # The machine's speed drifts, so plain passes are timed on both sides of the command.
        before = plain_passes(model, scenes)
        with tempfile.TemporaryDirectory() as folder:
            command = [Path(sys.executable).with_name("vlmscope"), "study", "--seed", str(seed), "--out", folder]
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            taken = time.perf_counter() - start
            summary = json.loads((Path(folder) / "summary.json").read_text())
        passes = taken / statistics.median(before + plain_passes(model, scenes))
        gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9

        verdicts = "; ".join(f"{name}: {summary[name]['verdict']} (p = {summary[name]['p']:.2g})" for name in CLAIMS)
        print(f"Seed {seed}: {taken:.0f} s, or {passes:.0f} plain passes, and {gigabytes:.2f} GB at most. {verdicts}.")
        missed |= passes > MOST_PASSES or gigabytes > MOST_GB
        missed |= any(summary[name]["verdict"] != "Yes" for name in CLAIMS)
    raise SystemExit(int(missed))


if __name__ == "__main__":
    main()
