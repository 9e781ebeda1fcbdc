"""Follow four concepts through SmolVLM, as "Probing Visual Concepts in Lightweight Vision-Language Models" does.

Every run of the model is kept in DIR/runs, so the same command resumes after an interruption.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import vlmscope as vs
from vlmscope import studies
from vlmscope.report.page import plain

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CATEGORIES = {"presence-1": (5, 40), "count-1": (5, 40), "spatial-2": (10, 40), "orientation-2": (5, 40)}
INSTRUCTED = ("spatial-2", "orientation-2")
"""SmolVLM declines these as bare questions. Under the paper's instruction, it repeats the others' list of answers."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="For figures, numbers and runs.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--per-class", type=int, default=40, help="At each distance. Counts get half as many.")
    options = parser.parse_args()
    model = vs.load(options.model, processor_kwargs={"do_image_splitting": False}).storing(options.out / "runs")
    numbers, flows, tables = {}, {}, {}

    def report(name: str, finding: studies.toolkit.Finding) -> None:
        numbers[name] = {"sentence": finding.sentence} | finding.summary()
        print(f"\n{name}: {finding.sentence}", flush=True)
        (options.out / f"{name}.png").write_bytes(finding.png())

    for category, distances in CATEGORIES.items():
        data = vs.scenes.counterfactuals(category, options.per_class // (2 if "count" in category else 1), distances)
        other = data["prompt" if category in INSTRUCTED else "instruction"][0]
        data = data.assign(prompt=data["instruction"]) if category in INSTRUCTED else data
        flow = flows[category] = studies.concept_flow(model, data, by="distance")
        report(f"{category}-flow", flow)
        report(f"{category}-diagnosis", diagnosis := studies.diagnose(model, flow))
        for where in ("visual", "last"):
            report(f"{category}-steering-{where}", steering := studies.probe_steering(model, flow, where=where))
            for (picture, prompt), texts in steering.texts.iterrows():
                print(f"  picture {picture}: {prompt}", *(f"    {s:g}: {t!r}" for s, t in texts.items()), sep="\n")
        tables[category] = diagnosis.table
        near = flow.data[flow.rows(distances[0], "test")]
        report(f"{category}-other-prompt", studies.model_answers(model, near.assign(prompt=other)))

    barrels = studies.concept_flow(model, vs.scenes.counterfactuals("presence-2", options.per_class, 5))
    report("flows", studies.compare_flows(flows))
    report("cosines", studies.concept_cosines({"presence-2": barrels} | flows))
    report("transfer", studies.probe_transfer(model, flows["presence-1"], barrels))
    print("", pd.concat(tables).round(2).to_string(), sep="\n")
    (options.out / "concept_flow.json").write_text(json.dumps(plain(numbers), indent=1))


if __name__ == "__main__":
    main()
