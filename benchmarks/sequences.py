"""Count false claims on real film: CamVid's frames, with their labels slid along the video so that they mean nothing.

The features are those of DINOv2-small, which are read once. Every ten frames are declared one group, as a user might.
"""

import argparse
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing.profile import near_copies
from vlmscope.studies.toolkit.sites import at_site

FRAMES_IN_A_GROUP, STEPS = 10, (1, 4, 8)


def outcome(acts: xr.DataArray, labels: np.ndarray, groups: np.ndarray, joins: bool, seed: int) -> str:
    """Take the steps of `layer_profile`, after its pass."""
    design = tk.Design(labels, groups, seed=seed)
    if joins:
        design = tk.Design(labels, near_copies([acts], design), seed=seed)
    if design.independent < FEWEST_GROUPS:
        return "refused"
    features = ((site, at_site(acts, site)) for site in acts["site"].values)
    p = tk.readability(features, design, tk.folds_of(design.groups, None, seed))["p"].min()
    return "readable" if p <= tk.ALPHA else "not shown"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--camvid", type=Path, required=True, metavar="DIR", help="With a manifest.csv of its frames.")
    parser.add_argument("--runs", type=int, default=40)
    options = parser.parse_args()
    table = pd.read_csv(options.camvid / "manifest.csv")
    labels = np.where(table["pedestrian_share"] > table["pedestrian_share"].median(), "yes", "no")
    groups = np.arange(len(table)) // FRAMES_IN_A_GROUP
    frames = vs.Samples(image=[options.camvid / name for name in table["image"]])
    graph = vs.Graph(acts=vs.Read(["vision.embed", "vision.5", "vision.11"], tokens.visual, ops.Mean()))
    acts = vs.load("facebook/dinov2-small").run(graph, frames)["acts"]

    shifts = np.linspace(len(table) // 10, 9 * len(table) // 10, options.runs).astype(int)
    for step, joins in product(STEPS, (False, True)):
        counts = Counter(
            outcome(acts[::step], np.roll(labels, shift)[::step], groups[::step], joins, seed)
            for seed, shift in enumerate(shifts)
        )
        print(f"One frame in {step}, {'joined' if joins else 'as declared'}: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
