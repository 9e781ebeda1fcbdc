"""Test the claims of "Why Representation Engineering Works" with photographs, beside controls.

The first JPEG photographs by name are used, and the model writes the responses itself. Every run of the model is kept
in DIR/runs, so the same command resumes after an interruption.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

import vlmscope as vs
from reporting import Log
from vlmscope import ops, studies, tokens
from vlmscope.ops.mixing import principal
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.sites import spaced

MODEL, PROMPT = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this picture in one sentence."
UNRELATED = (
    "Answer as a tall person who lives in a house by the sea.",
    "Answer as a short person who lives in a flat by the park.",
)
"""Two instructions that differ as much as a concept's do, and stand for nothing."""
NEW_TOKENS, STRENGTHS = 20, [-8, -4, 0, 4, 8]


@vs.op(axes="head rank feature")
def output_parts(
    pattern: Float[Tensor, "head query key"], values: Float[Tensor, "head key d"], pooled: bool
) -> Float[Tensor, "head 2 d"]:
    """The principal component of the mean query's output, or of the last query's, and the rest of that output."""
    component = principal(pattern)
    parts = torch.stack(
        [part.mean(-2) if pooled else part[..., -1, :] for part in (component, pattern - component)], -2
    )
    return parts @ values


def spectra(log: Log, model: vs.Model, photos: vs.Samples) -> None:
    log.finding("repe-spectra", found := studies.attention_spectra(model, photos))
    for name in ("alignment", "maps", "stationary"):
        log.figure(f"repe-{name}", getattr(found, f"plot_{name}")())
    slopes = {
        (tower, of): found.trend(tower, of) for tower in found.towers for of in ("mean head", "mean of the heads")
    }
    log.table("The gap's slope per block", pd.DataFrame(slopes, ["value", "low", "high"]).T)
    means = {tower: found.measures[tower, "mean of the heads"].mean().to_pandas() for tower in found.towers}
    log.table("Means over pictures, blocks and heads", pd.DataFrame(means).drop("gap token"))
    log.finding("repe-similarity", studies.layer_similarity(model, photos))


def reading(log: Log, model: vs.Model, photos: vs.Samples) -> None:
    answered = photos.assign(response=model.generate(vs.Graph(), photos, max_new_tokens=NEW_TOKENS)["text"].values)
    contrasts = {name: name for name in studies.INSTRUCTIONS} | {"unrelated": UNRELATED}
    vectors = {name: studies.reading_vectors(model, answered, contrast) for name, contrast in contrasts.items()}
    rows = {}
    for name, found in vectors.items():
        log.finding(f"repe-{name}", found)
        rows[name] = found.scores.loc[found.best(), ["value", "low", "high", "null", "p"]]
    log.table("Test pairs in the right order, at the best block", pd.DataFrame(rows).T)

    honesty, shown, blocks = vectors["honesty"], photos[0], model.sites("llm.*")
    log.finding("repe-scan", honesty.scan_both(shown, max_new_tokens=NEW_TOKENS))
    middle, texts = blocks[len(blocks) // 3 : 2 * len(blocks) // 3], {}
    for name, seed in {"honesty": None, "random": 0}.items():
        edits = honesty.control(vs.Sweep("strength", STRENGTHS), middle, random=seed)
        texts[name] = model.generate(edits, shown, max_new_tokens=NEW_TOKENS)["text"][0].to_pandas()
    log.table(f"Steering at {middle[0]} to {middle[-1]}", pd.DataFrame(texts))


def subdominant(log: Log, model: vs.Model, photos: vs.Samples, turned: vs.Samples) -> None:
    """How much of a contrast in attention's output lies outside the principal component.

    The control is the difference between two photographs, which stands for no one concept.
    """
    positive, negative = (photos.assign(prompt=f"{text} {PROMPT}") for text in studies.INSTRUCTIONS["honesty"])
    contrasts = {"honesty": (positive, negative, ["llm"]), "upside down": (photos, turned, ["vision", "llm"])}
    rows, bootstrap = {}, tk.Bootstrap(np.arange(len(photos)))
    for name, (*sides, towers) in contrasts.items():
        graph = vs.Graph()
        for tower in towers:
            queries = tokens.tile(-1) if tower == "vision" else tokens.all
            sites = spaced(model.sites(f"{tower}.*.pattern", used=True), 3)
            graph += vs.Graph(
                **{site: vs.Read(site, queries, output_parts(ops.VALUES, tower == "vision")) for site in sites}
            )
        first, second = (model.run(graph, side) for side in sides)
        for site, read in first.items():
            others = {name: second[site].values, "another photograph": np.roll(read.values, 1, axis=0)}
            for against, other in others.items():
                sizes = (read.copy(data=read.values - other) ** 2).sum(
                    [d for d in read.dims if d not in ("sample", "rank")]
                )
                rows[site, against] = bootstrap.ratio(sizes.values[:, 1], sizes.values.sum(1))
    table = pd.DataFrame(rows, ["value", "low", "high"]).T.sort_index(level=0, sort_remaining=False)
    log.table("The subdominant share of a difference in attention's output", table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="For figures, numbers and runs.")
    parser.add_argument("--model", default=MODEL, help="The default model sees each picture as one tile.")
    parser.add_argument("--dtype")
    parser.add_argument("--pictures", type=int, default=60, help="For the reading vectors and the intervention.")
    parser.add_argument("--spectra", type=int, default=16, help="How many of them have their spectra taken.")
    options = parser.parse_args()
    if len(files := sorted(options.photos.glob("*.jpg"))[: options.pictures]) < options.pictures:
        raise SystemExit(f"{options.photos} has only {len(files)} .jpg files.")
    log, settings = Log(options.out / "repe.json", options.out), {"do_image_splitting": False}
    model = vs.load(options.model, options.dtype, processor_kwargs=settings if options.model == MODEL else None)
    model = model.storing(options.out / "runs")
    photos = vs.Samples(image=files, prompt=PROMPT)
    turned = photos.assign(image=[Image.open(file).rotate(180) for file in files])

    spectra(log, model, photos[: options.spectra])
    reading(log, model, photos)
    subdominant(log, model, photos[: options.spectra], turned[: options.spectra])
    pairs = vs.Samples(
        image=[image for pair in zip(files, turned.cells("image"), strict=True) for image in pair],
        prompt="Is this picture upside down?",
        label=["upright", "turned"] * len(files),
        twin=np.arange(2 * len(files)) // 2,
    )
    log.finding("repe-principal", studies.principal_ablation(model, pairs, doses=[]))


if __name__ == "__main__":
    main()
