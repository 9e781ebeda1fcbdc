"""Count false claims on real film: CamVid's frames, with their labels slid along the video so that they mean nothing.

The features are those of DINOv2-small, which are read once. Every ten frames are declared one group, as a user might.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing.profile import near_copies

FRAMES_IN_A_GROUP = 10


def is_readable(
    acts: xr.DataArray, labels: np.ndarray, groups: np.ndarray, drives: Any, joins: bool, seed: int
) -> bool:
    """Take the steps of `layer_profile`, after its pass."""
    design = tk.Design(labels, groups, seed=seed, within=drives)
    if joins:
        design = tk.Design(labels, near_copies([acts], design), seed=seed, within=drives)
    features = ((site, tk.at_site(acts, site)) for site in acts["site"].values)
    return tk.readability(features, design, tk.folds_of(design.groups, None, seed))["p"].min() <= tk.ALPHA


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

    joined = near_copies([acts], tk.Design(labels, groups))
    print(f"The {len(set(groups))} groups are joined into {len(set(joined))}", flush=True)

    shifts = np.linspace(len(table) // 10, 9 * len(table) // 10, options.runs).astype(int)
    variants = {
        "The groups as declared": (groups, None, False),
        "Joined": (groups, None, True),
        "Joined, with the drive held fixed": (groups, table["drive"], True),
    }
    for name, given in variants.items():
        claims = sum(is_readable(acts, np.roll(labels, shift), *given, seed) for seed, shift in enumerate(shifts))
        print(f"{name}: readable in {claims} of {options.runs}", flush=True)


if __name__ == "__main__":
    main()
