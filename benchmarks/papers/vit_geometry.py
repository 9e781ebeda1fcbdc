"""Replicate "What a Vision Transformer Knows About Space" on depth, on boundaries or on both, with controls.

Every run of the model is kept in a store, so the same command resumes. That takes up to 10 GB for each data set.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dense_data
import vlmscope as vs
from reporting import Log
from vlmscope import ops, studies
from vlmscope.fit.rows import TOKEN_DRAWS, aligned
from vlmscope.studies import toolkit as tk

MODEL = "google/vit-base-patch16-224-in21k"
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PAPER_AP = [0.456, 0.722, 0.791, 0.817, 0.827, 0.833, 0.832, 0.821, 0.803, 0.780, 0.764, 0.700, 0.617]
LAYERS = {site: layer for layer, site in enumerate(["vision.embed", *(f"vision.{n}" for n in range(12))])}
"""The paper counts the embedding as layer 0."""
PENALTIES = {"boundary": 30, "depth": 1000}
PROJECTIONS = 10


def by_layer(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename(index=LAYERS, columns=LAYERS)


def probed(log: Log, profile: studies.DenseProfile) -> pd.DataFrame:
    """Prints the probes' scores, and returns the linear probe's by layer for each resampling of the test pictures."""
    target, metric = profile.target, profile.metric
    scores = pd.DataFrame({probe: profile.curve(probe)["value"] for probe in profile.scores["probe"].unique()})
    prefixes = {"linear": "", "MLP": "mlp_", "random weights": "random_", "position": "position_"}
    log.keep(**{prefix + metric: list(scores[probe]) for probe, prefix in prefixes.items()})
    scores = scores.join(profile.curve("linear")[["low", "high", "null"]])
    log.table(f"{target}: test {metric}", by_layer(scores.assign(paper=PAPER_AP) if metric == "ap" else scores))
    log.finding(f"vit-{target}-profile", profile)
    log.figure(f"vit-{target}-predictions", profile.plot_predictions())

    test, draws, removals = profile.data["split"] == "test", {}, {}
    bootstrap, noise = tk.Bootstrap(profile.data["group"][test], draws=TOKEN_DRAWS), torch.Generator().manual_seed(0)
    for site in LAYERS:
        acts = profile.at(site)[test]
        labels = aligned(profile.labels["vision"][test], acts)
        known = ~np.isnan(labels)
        hidden, weights = torch.from_numpy(acts.values[known]), bootstrap.weights[:, np.nonzero(known)[0]]
        score = partial(getattr(tk.metrics, metric), labels[known])
        probe = ops.Score(profile.probes, site)
        draws[site] = score(probe(hidden).numpy(), weights)
        # The paper's own test: no centring, isotropic directions, and the probe that defined the direction.
        random = torch.randn(PROJECTIONS, hidden.shape[1], generator=noise)
        edits = [ops.ProjectOut(u) >> probe for u in (profile.probes.direction(site), *random)]
        own, *others = (score(edit(hidden).numpy().round(4), weights[:1])[0] / draws[site][0] - 1 for edit in edits)
        removals[site] = {"probe's direction": own, "largest of ten random": max(others, key=abs)}
    log.table(
        f"{target}: relative change in the same probe's {metric}, as in the paper", by_layer(pd.DataFrame(removals).T)
    )
    return by_layer(pd.DataFrame(draws))


def intervened(log: Log, profile: studies.DenseProfile) -> None:
    target, best = profile.target, profile.best()
    log.finding(f"vit-{target}-erasure", erasure := studies.erasure(profile))
    log.table(f"{target}: a probe refitted at layer {LAYERS[best]}", erasure.table)

    log.finding(f"vit-{target}-ablation", ablation := studies.dense_ablation(profile, doses=[], samples=8))
    full = ablation.table.query("dose == 1").assign(random=lambda table: table["control"] > 0)
    full = full.pivot_table("value", "site", ["curve", "random"], sort=False)
    full.columns = [f"{curve}, random" if random else curve for curve, random in full.columns]
    log.table(f"{target}: scores, and the change in the final CLS token, with a direction removed", by_layer(full))

    log.finding(f"vit-{target}-doses", doses := studies.dense_ablation(profile, best, samples=8))
    by_dose = doses.table.query("control == 0").pivot_table("value", "dose", "curve", sort=False)
    log.table(f"{target}: the same at layer {LAYERS[best]}, by dose", by_dose)

    log.finding(f"vit-{target}-retention", retention := studies.retention(profile))
    for measure in ("observed", "passive", "along"):
        log.table(f"{target}: {measure} retention of a patch at the row's layer", by_layer(retention.matrix(measure)))


def peaks(log: Log, draws: dict[str, pd.DataFrame]) -> None:
    """Each resampling of the test pictures has its own best layer. The two data sets are resampled apart."""
    best = {name: (-own if name == "depth" else own).idxmax(axis=1) for name, own in draws.items()}
    if len(best) == 2:
        best["depth less boundary"] = best["depth"] - best["boundary"]
    rows = {name: [own[0], own.quantile(0.025, "lower"), own.quantile(0.975, "higher")] for name, own in best.items()}
    log.table("The best layer, with its 95% interval", pd.DataFrame(rows, ["value", "low", "high"]).T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nyu", type=Path, metavar="DIR", help=dense_data.nyu.__doc__)
    parser.add_argument("--bsds", type=Path, metavar="DIR", help="BSDS500, with images/ and groundTruth/.")
    parser.add_argument("--json", type=Path, required=True, metavar="OUT")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="Where to save the figures.")
    parser.add_argument("--store", type=Path, metavar="DIR", help="By default OUT's name with -runs, beside it.")
    options = parser.parse_args()
    sources = {"depth": (dense_data.nyu, options.nyu), "boundary": (dense_data.bsds, options.bsds)}
    if not (sets := {target: read(folder) for target, (read, folder) in sources.items() if folder}):
        parser.error("Give --nyu, --bsds or both.")
    log, store = Log(options.json, options.plots), options.store or options.json.with_name(f"{options.json.stem}-runs")
    model, draws = vs.load(MODEL, processor_kwargs=IMAGENET).storing(store), {}
    for target, data in sets.items():
        profile = studies.dense_profile(model, data, target, penalty=PENALTIES[target], store=store)
        log.table(f"{target}: pictures", pd.Series(profile.data["split"], name="split").value_counts().to_frame())
        draws[target] = probed(log, profile)
        intervened(log, profile)
    peaks(log, draws)


if __name__ == "__main__":
    main()
