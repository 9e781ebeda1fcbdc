"""Follow the eight categories of "Probing Visual Concepts in Lightweight Vision-Language Models" through a model.

The pictures are drawn, unless --carla names the paper's. Every run of the model is kept in DIR/runs, so the same
command resumes after an interruption.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score

import driving_data
import vlmscope as vs
from reporting import Log
from vlmscope import studies
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.probe_steering import probe_steerer

MODEL, DESCRIBE = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe the image briefly."
STRENGTHS, STEERED, NEW_TOKENS = (0.4, 0.8, 1.6), 3, 32
_PEOPLE, _BARRELS = "person|people|pedestrians?|m[ae]n|wom[ae]n|individuals?|figures?", "barrels?|cones?|drums?"
MENTIONS = {
    "presence-1": ("no", "yes", _PEOPLE),
    "presence-2": ("no", "yes", _BARRELS),
    "count-1": (1, 2, rf"two (\w+ ){{0,3}}({_PEOPLE})"),
    "count-2": (1, 2, rf"two (\w+ ){{0,3}}({_BARRELS})"),
}
"""The class of the steered pictures, the class steered toward, and the words that show it in a description."""
SIDES = ("left", "right", "right")


def prompted(model: vs.Model, data: vs.Samples) -> tuple[vs.Samples, str]:
    """With the paper's instruction, unless the model names an answer more often for the bare question."""
    train = data[data["split"] == "train"]
    some = train[pd.Series(train["label"]).groupby(train["label"]).head(3).index.to_numpy()]
    named = {
        column: np.mean(studies.model_answers(model, some.assign(prompt=some[column])).greedy >= 0)
        for column in ("instruction", "prompt")
    }
    column = max(named, key=named.get)
    return data.assign(question=data["prompt"], prompt=data[column]), "bare" if column == "prompt" else column


def decodings(model: vs.Model, flow: studies.ConceptFlow) -> dict[str, float]:
    """The paper's Table 5, at the nearest distance: test accuracies, with those of AdamW's ten runs."""
    near, row = flow.subsets[0], {}
    test, rows = flow.data[flow._rows(near, "test")], flow._rows(near, "train", "val", "test")
    for prompt in ("instruction", "question"):
        accuracy = studies.model_answers(model, test.assign(prompt=test[prompt])).accuracy
        row |= {f"{prompt}, {decoding}": estimate.value for decoding, estimate in accuracy.items()}
    for name, site in {"vision": model.sites("vision.*", used=True)[-1], "LLM": flow.used[-1]}.items():
        given = (column[rows] for column in (flow.data["label"], flow.data["split"], flow.design.groups))
        acts = flow.features.joined(flow.reads, "average", site, rows)
        runs = vs.fit_probes(acts, *given, task="classification", solver="adamw", shuffles=0).fits[site]["accuracies"]
        row |= {f"{name} probe, mean": np.mean(runs), f"{name} probe, deviation": np.std(runs, ddof=1)}
    return row | {"test pictures": len(test)}


def steered(log: Log, model: vs.Model, flow: studies.ConceptFlow, category: str) -> dict[str, Any]:
    """Steer the visual tokens at the first block whose probe is nearly the best, and search the description."""
    against, toward, words = MENTIONS.get(category, SIDES)
    near, blocks = flow.subsets[0], model.sites("llm.*")
    scores = (
        flow.at(near).scores.query("pooling == 'average'").set_index("site")["validation"][blocks[: len(blocks) // 2]]
    )
    site, test = (scores >= scores.max() - 0.05).idxmax(), flow._rows(near, "test")
    data = flow.data[test[flow.data["label"][test] == against][:STEERED]].assign(prompt=DESCRIBE)
    steerer = probe_steerer(flow, site, "visual", toward, against)

    def texts(numbers: Any, strengths: Any = STRENGTHS) -> np.ndarray:
        found = model.generate(steerer.graph(numbers, strengths), data, max_new_tokens=NEW_TOKENS)["text"]
        return found.values.reshape(len(data), len(numbers), -1)

    def rates(replies: np.ndarray) -> np.ndarray:
        return np.vectorize(lambda text: bool(re.search(rf"\b({words})\b", text.lower())))(replies).mean((0, 2))

    before, after = texts([0], [0.0]), texts([0])
    effect = rates(after)[0]
    p, random = tk.rank_test(effect, lambda numbers: rates(texts([number + 1 for number in numbers])))
    shown = zip((0, *STRENGTHS), (*before[0, 0], *after[0, 0]), strict=True)
    log.say(f"{category}, from {against} toward {toward}", "\n".join(f"  {size}: {text!r}" for size, text in shown))
    found = {"unsteered": rates(before)[0], "steered": effect, "shuffled": random.mean(), "controls": len(random)}
    return {"site": site} | found | {"p": p}


def gap_heatmap(diagnoses: pd.DataFrame) -> Figure:
    """The paper's Figure 7, with this study's verdicts."""
    gaps, verdicts = (
        column.unstack(sort=False).sort_index(axis=1)
        for column in (diagnoses["probe"] - diagnoses["model"], diagnoses["verdict"])
    )
    with tk.canvas(None, (1, 1), (3 + 1.1 * gaps.shape[1], 4.2)) as (ax,):
        shown = ax.imshow(gaps, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        for (row, column), gap in np.ndenumerate(gaps):
            if not np.isnan(gap):
                colour = "white" if abs(gap) > 0.6 else "black"
                ax.text(column, row, f"{gap:+.2f}\n{verdicts.iat[row, column]}", ha="center", va="center", color=colour)
        ax.set_xticks(range(gaps.shape[1]), [f"{distance} m" for distance in gaps.columns])
        ax.set_yticks(range(len(gaps)), gaps.index)
        ax.set_title("The probe at the final norm, less the model")
        ax.figure.colorbar(shown, ax=ax, label="chance-corrected accuracy")
    return ax.figure


def on_real_streets(log: Log, model: vs.Model, flow: studies.ConceptFlow, drives: dict[str, vs.Samples]) -> None:
    """Drives differ in light and in how busy they are, so each is scored alone."""
    rows, sites = {}, {"vision": model.sites("vision.*", used=True)[-1], "LLM": flow.used[-1]}
    for drive, frames in drives.items():
        frames = frames.assign(prompt=flow.data["prompt"][0])
        scores = studies.probe_transfer(model, flow, frames).scores.set_index(["site", "metric"])["value"]
        rows[drive] = {
            f"{name} probe, {m}": scores[site, m] for name, site in sites.items() for m in ("accuracy", "ap")
        }
        answers = studies.model_answers(model, frames)
        lean = np.diff(answers.log_probs.values)[:, 0]
        rows[drive] |= {"model, accuracy": np.mean(answers.choice == answers.design.truth)}
        rows[drive] |= {"model, AUC": roc_auc_score(answers.design.truth, lean), "frames": len(frames)}
    log.table("The nearest presence-1 probes on CamVid, where chance is 0.5", pd.DataFrame(rows).T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="For figures, numbers and runs.")
    parser.add_argument("--model", default=MODEL, help="The default model sees each picture as one tile.")
    parser.add_argument("--dtype")
    parser.add_argument("--carla", type=Path, metavar="DIR", help=driving_data.carla.__doc__)
    parser.add_argument("--camvid", type=Path, metavar="DIR", help="CamVid, with a manifest.csv of its frames.")
    parser.add_argument("--categories", nargs="+", default=list(vs.scenes.CATEGORIES), choices=vs.scenes.CATEGORIES)
    parser.add_argument(
        "--per-class", type=int, default=30, help="Drawn streets at each distance; for counts, 2/3 of it."
    )
    parser.add_argument("--distances", type=int, nargs="+", default=[10, 40], help="Of the drawn scenes, in metres.")
    options = parser.parse_args()
    log, settings = Log(options.out / "concept_flow.json", options.out), {"do_image_splitting": False}
    model = vs.load(options.model, options.dtype, processor_kwargs=settings if options.model == MODEL else None)
    model = model.storing(options.out / "runs")

    flows, diagnoses, accuracies, steering, sparse = {}, {}, {}, {}, {}
    for category in options.categories:
        if options.carla:
            data = driving_data.carla(options.carla, category)
        else:
            count = options.per_class * 2 // 3 if "count" in category else options.per_class
            data = vs.scenes.counterfactuals(category, count, options.distances)
        data, prompt = prompted(model, data)
        flow = flows[category] = studies.concept_flow(model, data, by="distance")
        log.finding(f"{category}-flow", flow)
        log.finding(f"{category}-diagnosis", diagnosis := studies.diagnose(model, flow))
        diagnoses[category] = diagnosis.table.assign(prompt=prompt)
        if diagnosis.logit_probe:
            kept = diagnosis.logit_probe.tokens
            sparse[category] = {"tokens": kept["id"].nunique(), "strongest": list(kept["token"][:5])}
        accuracies[category], steering[category] = decodings(model, flow), steered(log, model, flow, category)
        if category == "presence-1" and options.camvid:
            on_real_streets(log, model, flow, driving_data.camvid(options.camvid, 12))

    table = pd.concat(diagnoses, names=["category", "distance"])
    shown = ["prompt", "verdict", "samples", "probe", "last_token", "model", "shifted", "logit_probe", "logit_null"]
    log.table("Chance-corrected accuracies at the final norm", table.reindex(columns=shown))
    log.figure("gaps", gap_heatmap(table))
    log.table("Test accuracies at the nearest distance", pd.DataFrame(accuracies).T)
    log.table("The sparse probes on the logits", pd.DataFrame(sparse).T)
    holm = pd.Series({name: row["p"] for name, row in steering.items()}).sort_values()
    holm = (holm * np.arange(len(holm), 0, -1)).cummax().clip(upper=1)
    log.table("Descriptions that name the target", pd.DataFrame(steering).T.assign(**{"p, by Holm's correction": holm}))
    log.finding("flows", studies.compare_flows(flows))
    if len(flows) > 1:
        log.finding("cosines", studies.concept_cosines(flows))
    if {"presence-1", "presence-2"} <= flows.keys():
        log.finding("transfer", studies.probe_transfer(model, flows["presence-1"], flows["presence-2"]))


if __name__ == "__main__":
    main()
