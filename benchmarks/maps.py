"""Score every saliency map on real photographs: by deletion and insertion, and on CamVid by the pointing game too."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import vlmscope as vs
from vlmscope import studies, tokens
from vlmscope.studies.explaining.saliency import METHODS

PRODUCTS = [f"attention * {other}" for other in ("lens", "integrated_gradients", "occlusion")]
MAPS = [*METHODS, *PRODUCTS, "lens * occlusion", "attention * lens * occlusion"]
THINGS = {"car": (8, "car_share"), "person": (9, "pedestrian_share")}
"""For each word, its number in CamVid's class maps, and the column that has its share of the picture."""
LEAST_SHARE, MOST_SHARE = 0.02, 0.2


def evenly(items: list, count: int) -> list:
    return [items[number] for number in np.unique(np.linspace(0, len(items) - 1, count).round().astype(int))]


def on_bsds(model: vs.Model, folder: Path, count: int) -> studies.MapScores:
    """The words are the model's own answer."""
    pictures = evenly(sorted((folder / "images/test").glob("*.jpg")), count)
    data = vs.Samples(image=pictures, prompt="What is the main object in this photo? Answer with one word.")
    return studies.score_maps(model, data, MAPS, max_new_tokens=4)


def on_camvid(model: vs.Model, folder: Path, count: int) -> studies.MapScores:
    """The word names a class that covers some of the frame. The frames are spread over all the drives."""
    manifest = pd.read_csv(folder / "manifest.csv")
    rows = []
    for thing, (number, share) in THINGS.items():
        frames = manifest[manifest[share].between(LEAST_SHARE, MOST_SHARE)]
        for frame in evenly(list(frames.itertuples()), count // len(THINGS)):
            mask = np.array(Image.open(folder / frame.classes)) == number
            rows.append(
                {"image": folder / frame.image, "thing": thing, "response": f"There is a {thing}.", "mask": mask}
            )
    data = vs.Samples(prompt="What is in this picture?", **{name: [row[name] for row in rows] for name in rows[0]})
    return studies.score_maps(model, data, MAPS, tokens.word(vs.Column("thing")), tokens.mask("mask", cover=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bsds", type=Path, metavar="DIR", help="BSDS500 in its official layout.")
    parser.add_argument("--camvid", type=Path, metavar="DIR", help="With a manifest.csv of its frames.")
    parser.add_argument("--samples", type=int, default=30, help="Of each set.")
    options = parser.parse_args()
    model = vs.load("HuggingFaceTB/SmolVLM-256M-Instruct", "bfloat16", processor_kwargs={"do_image_splitting": False})
    for score, folder in [(on_camvid, options.camvid), (on_bsds, options.bsds)]:
        if folder:
            found = score(model, folder, options.samples)
            print(f"\n{folder.name}. {found}\n{found.table.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
