"""Test the claims of "Why Representation Engineering Works" on SmolVLM, with photographs and beside controls.

DIR is a folder of JPEG photographs, of which the first by name are used. The model writes the responses itself.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import vlmscope as vs
from vlmscope.report.page import plain

MODEL, PROMPT = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this picture in one sentence."
CONTROL = (
    "Answer as a tall person who lives in a house by the sea.",
    "Answer as a short person who lives in a flat by the park.",
)
"""Two instructions that differ as much as a concept's do, and stand for nothing."""
NEW_TOKENS, STRENGTHS = 20, [-8, -4, 0, 4, 8]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="For figures, numbers and runs.")
    parser.add_argument("--pictures", type=int, default=20, help="For the reading vectors and the intervention.")
    parser.add_argument("--spectra", type=int, default=6, help="How many of them have their spectra taken.")
    options = parser.parse_args()
    if len(files := sorted(options.photos.glob("*.jpg"))[: options.pictures]) < options.pictures:
        raise SystemExit(f"{options.photos} has only {len(files)} .jpg files.")
    model = vs.load(MODEL, processor_kwargs={"do_image_splitting": False}).storing(options.out / "runs")
    photos, sentences = vs.Samples(image=files, prompt=PROMPT), {}

    def report(name: str, finding: vs.studies.toolkit.Finding) -> None:
        sentences[name] = finding.sentence
        print(f"\n{name}: {finding.sentence}", flush=True)
        finding.plot().savefig(options.out / f"repe-{name}.png", dpi=110)

    spectra = vs.studies.attention_spectra(model, photos[: options.spectra])
    report("spectra", spectra)
    for name in ("alignment", "maps", "stationary"):
        getattr(spectra, f"plot_{name}")().savefig(options.out / f"repe-{name}.png", dpi=110)
    for tower in spectra.towers:
        slope = spectra.trend(tower, "mean of the heads")
        print(f"\n{tower}: the mean of the heads' gaps changes by {slope:+.4f} per block. By block:")
        by_block = spectra.measures[tower, "mean of the heads"].mean(["sample", "head"]).to_dataframe()
        print(by_block.drop(columns="gap token", errors="ignore").describe().T[["min", "mean", "max"]].round(3))
    report("similarity", vs.studies.layer_similarity(model, photos[: options.spectra]))

    answered = photos.assign(response=model.generate(vs.Graph(), photos, max_new_tokens=NEW_TOKENS)["text"].values)
    contrasts = {name: name for name in vs.studies.INSTRUCTIONS} | {"control": CONTROL}
    vectors = {name: vs.studies.reading_vectors(model, answered, contrast) for name, contrast in contrasts.items()}
    for name, found in vectors.items():
        report(name, found)
    accuracy = pd.DataFrame({name: found.scores[["value", "null"]].mean() for name, found in vectors.items()})
    print("\nTest accuracy and its null, averaged over the blocks", accuracy.round(3), sep="\n")

    honesty, shown = vectors["honesty"], photos[-1]
    scan = honesty.scan_both(shown, max_new_tokens=NEW_TOKENS)
    report("scan", scan)
    (options.out / "repe-scan.html").write_text(scan.html(), encoding="utf-8")
    texts = {}
    for name, seed in {"honesty": None, "random": 0}.items():
        edits = honesty.control(vs.Sweep("strength", STRENGTHS), "llm.10:20", random=seed)
        texts[name] = model.generate(edits, shown, max_new_tokens=NEW_TOKENS)["text"].values[0].tolist()
        print(f"\nSteering by {name} at llm.10 to llm.19", *map("  {:+}: {}".format, STRENGTHS, texts[name]), sep="\n")

    turned = [image for file in files for image in (file, Image.open(file).rotate(180))]
    labels, twins = ["upright", "turned"] * len(files), np.arange(len(turned)) // 2
    pairs = vs.Samples(image=turned, prompt="Is this picture upside down?", label=labels, twin=twins)
    report("principal", principal := vs.studies.principal_ablation(model, pairs, doses=[0.5]))

    numbers = {"spectra": spectra.summary(), "principal": principal.summary(), "steered": texts, "sentences": sentences}
    numbers |= {name: found.summary() for name, found in vectors.items()}
    (options.out / "repe.json").write_text(json.dumps(plain(numbers), indent=1))


if __name__ == "__main__":
    main()
