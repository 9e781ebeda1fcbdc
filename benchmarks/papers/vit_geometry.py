"""Replicate the boundary experiments of "What a Vision Transformer Knows About Space", with their controls.

DIR is BSDS500 in its official layout: `images/SPLIT/*.jpg` and `groundTruth/SPLIT/*.mat`.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.io import loadmat

import vlmscope as vs

MODEL, SIDE = "google/vit-base-patch16-224-in21k", 224
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PAPER_AP = [0.456, 0.722, 0.791, 0.817, 0.827, 0.833, 0.832, 0.821, 0.803, 0.780, 0.764, 0.700, 0.617]
LAYERS = {site: layer for layer, site in enumerate(["vision.embed", *(f"vision.{n}" for n in range(12))])}
"""The paper counts the embedding as layer 0."""


def boundaries(file: Path) -> np.ndarray:
    """The pixels that at least half of the annotators marked."""
    marked = [drawing["Boundaries"].item() for drawing in loadmat(file)["groundTruth"].ravel()]
    return np.mean(marked, 0) >= 0.5


def bsds(folder: Path) -> vs.Samples:
    """Squashed to the model's size, as in the paper. Resizing a boundary map first loses some of its thin lines."""
    files = [file for split in ("train", "val", "test") for file in sorted(folder.glob(f"images/{split}/*.jpg"))]
    if not files:
        raise SystemExit(f"{folder} has no images/train/*.jpg. Give the folder that holds images/ and groundTruth/.")
    maps = [boundaries(folder / "groundTruth" / file.parent.name / f"{file.stem}.mat") for file in files]
    return vs.Samples(
        image=[Image.open(file).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for file in files],
        boundary=[Image.fromarray(found).resize((SIDE, SIDE), Image.Resampling.NEAREST) for found in maps],
        split=[file.parent.name for file in files],
    )


def show(title: str, table: pd.DataFrame, start: float) -> None:
    table = table.rename(index=LAYERS, columns=LAYERS)
    print(f"\n{title} ({(time.monotonic() - start) / 60:.1f} min so far)")
    print(
        table.to_string(
            float_format=lambda value: f"{value:.1e}" if 1e-9 < abs(value) < 1e-3 else f"{value:.3f}", na_rep=""
        ),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bsds", type=Path, required=True, metavar="DIR")
    parser.add_argument("--json", type=Path, required=True, metavar="OUT")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="Where to save the figures.")
    options, start = parser.parse_args(), time.monotonic()
    options.json.parent.mkdir(parents=True, exist_ok=True)

    data, model = bsds(options.bsds), vs.load(MODEL, processor_kwargs=IMAGENET)
    profile = vs.studies.dense_profile(model, data, "boundary", penalty=30)
    positives = profile.labels["vision"].sum("token").to_pandas().groupby(data["split"]).sum().astype(int).to_dict()
    print(f"Boundary patches: {positives}")
    ap = pd.DataFrame({probe: profile.curve(probe)["value"] for probe in profile.scores["probe"].unique()})
    show("Test AP by layer", ap.assign(paper=PAPER_AP)[["paper", *ap]], start)

    erasure = vs.studies.erasure(profile, "vision.4")
    show("AP of a probe refitted at layer 5", erasure.table, start)
    ablation = vs.studies.dense_ablation(profile, doses=[], samples=8)
    full = ablation.table.query("dose == 1").assign(random=lambda table: table["control"] > 0)
    full = full.pivot_table("value", "site", ["curve", "random"], sort=False)
    full.columns = [f"{curve}{', random' * random}" for curve, random in full.columns]
    show("AP, and the change in the final CLS token, with a direction removed", full, start)

    doses = vs.studies.dense_ablation(profile, "vision.4", samples=8)
    by_dose = doses.table.query("control == 0").pivot_table("value", "dose", "curve", sort=False)
    show("The same at layer 5, by dose", by_dose, start)

    retention = vs.studies.retention(profile)
    show("Retention of a patch at the row's layer", retention.matrix("observed"), start)
    show("Passive carry", retention.matrix("passive"), start)
    show("Blocks until half of the change is left along its direction", retention.half_lives(), start)

    findings = {"profile": profile, "erasure": erasure, "ablation": ablation, "doses": doses, "retention": retention}
    print("", *(finding.sentence for finding in findings.values()), sep="\n\n")
    found = {"ap": list(ap["linear"]), "random_ap": list(ap["random weights"]), "paper_ap": PAPER_AP}
    found |= {"mlp_ap": list(ap["MLP"]), "position_ap": list(ap["position"]), "positives": positives}
    tables = {"ablation": ablation.table, "doses": doses.table, "retention": retention.table}
    tables |= {"erasure": erasure.table.reset_index(), "scores": profile.scores}
    found |= {name: json.loads(table.to_json(orient="records")) for name, table in tables.items()}
    options.json.write_text(json.dumps(found, indent=1))
    if options.plots:
        options.plots.mkdir(parents=True, exist_ok=True)
        for name, finding in findings.items():
            finding.plot().savefig(options.plots / f"vit-{name}.png", dpi=110)
        profile.plot_predictions().savefig(options.plots / "vit-predictions.png", dpi=110)


if __name__ == "__main__":
    main()
