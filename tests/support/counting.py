"""Print, as JSON, how many operations and waits vlmscope's own code causes on the pretend accelerator."""

import json

import torch
import xarray as xr

import vlmscope as vs
from support import pretend_device, tiny
from support.oracle import picture
from vlmscope import Edit, Graph, Read, Ref, Sweep, ops, tokens
from vlmscope.engine.runtime import kv_cache

ANSWER = Read("logits", tokens.last, ops.LogitDiff("Yes", "No"))


def samples(rows, seed=0):
    """Prompts of many lengths."""
    images = [picture(40, 40, seed + row) for row in range(rows)]
    return vs.Samples(image=images, prompt=["A cat. " * (1 + row % 7) for row in range(rows)])


def work(rows, points):
    data, vectors = samples(rows), torch.randn(points, 32, generator=torch.Generator().manual_seed(0))
    doses, heads = Sweep("dose", torch.linspace(0, 1, points)), Sweep("h", [n % 4 for n in range(points)])
    pooled, steps = Read("llm.*", tokens.text, ops.Mean()), tokens.last | tokens.generated
    steer = Edit("llm.1", steps, ops.Add(vectors[0], doses))
    return {
        "dose sweep with pooled reads": (
            Graph(Edit("llm.0", tokens.text, ops.ProjectOut(vectors[0], doses)), x=pooled),
            data,
        ),
        "directions": (Graph(Edit("llm.1", tokens.last, ops.ProjectOut(Sweep("u", vectors))), x=ANSWER), data),
        "heads": (Graph(Edit("llm.1.heads", tokens.last, ops.Patch(samples(rows, 99)), heads=heads), x=ANSWER), data),
        "ref": (
            Graph(
                Edit("llm.2", tokens.all, ops.ProjectOut(Ref("m"), doses)),
                m=Read("llm.0", tokens.text, ops.Mean()),
                x=ANSWER,
            ),
            data,
        ),
        "knockout": (Graph(Edit("llm.1.pattern", tokens.last, ops.Zero(), heads, tokens.text), x=ANSWER), data),
        "questions": (Graph(steer, x=ANSWER), data.assign(image=data.cells("image")[0])),
        "by row": (
            Graph(
                Edit("llm.1.neurons", tokens.last, ops.Add(torch.ones(2), vs.Column("dose")), neurons=[1, 5]),
                Edit("llm.2", tokens.text, ops.ProjectOut(vs.Column("vector"), doses)),
                x=Read("logits", tokens.last, ops.KL()),
            ),
            data.assign(dose=range(rows), vector=list(torch.linspace(1, 2, 32) ** torch.linspace(0, 1, rows)[:, None])),
        ),
        "inside a block": (
            Graph(
                *(Edit(f"llm.1.{part}", tokens.last, ops.Replace(doses)) for part in ("q", "k", "result")),
                Edit("llm.1.scores", tokens.last, ops.Zero()),
                Edit("llm.2.mid", tokens.last, ops.Add(vectors[0])),
                x=Read("logits", tokens.response, ops.LogLikelihood()),
            ),
            data.assign(response="A cat."),
        ),
        "generation": (Graph(steer, x=Read("llm.2", steps, ops.Norm())), data),
    }


def measured(model, name, graph, data):
    options = {"max_new_tokens": 3, "min_new_tokens": 3} if name == "generation" else {}
    model.cache.clear()
    pretend_device.OPERATIONS.clear()
    pretend_device.WAITS.clear()
    result = (model.generate if options else model.run)(graph, data, progress=False, **options)["x"]
    tallies = {"operations": pretend_device.OPERATIONS, "waits": pretend_device.WAITS}
    return result, {
        key: sum(n for line, n in tally.items() if line.startswith("vlmscope")) for key, tally in tallies.items()
    }


def waits_in_a_step(on_cpu, on_device):
    """Those of transformers too, with padded prompts. Each text must also be that of the CPU."""
    data, steps = samples(4), tokens.last | tokens.generated
    steer = Edit("llm.*", steps, ops.Add(torch.ones(32), Sweep("dose", [0, 0.1])))
    reads = Graph(x=Read("llm.*", steps), attention=Read("llm.*.pattern", steps, keys=tokens.visual))
    contrast = Graph(Edit("logits", steps, ops.Contrast(data.assign(image=None), cutoff=0)))
    cases = {
        "steering and reads": (Graph(steer) + reads, {}),
        "contrast": (contrast, {}),
        "dropping": (Graph(Edit("llm.1", tokens.visual, ops.Drop())), {}),
        "sampling": (Graph(steer), {"do_sample": True, "seed": 0, "top_p": 0.9}),
        "beams": (contrast, {"num_beams": 2}),
    }
    waits = {}
    for name, (graph, options) in cases.items():
        totals = []
        for count in (3, 7):
            settings = options | {"max_new_tokens": count, "min_new_tokens": count, "progress": False}
            on_device.cache.clear()
            pretend_device.WAITS.clear()
            texts = on_device.generate(graph, data, **settings)["text"]
            totals.append(sum(pretend_device.WAITS.values()))
        xr.testing.assert_equal(texts, on_cpu.generate(graph, data, **settings)["text"])
        waits[name] = (totals[1] - totals[0]) / 4
    return waits


def main():
    torch.set_num_threads(1)
    hf, processor = tiny.llava()
    on_cpu, on_device = vs.wrap(*tiny.llava()), vs.wrap(hf.to(pretend_device.NAME), processor)
    measured(on_device, "", Graph(x=ANSWER), samples(1))  # The weights come to the host once, for their checksums.
    kv_cache._WORTH_A_BUFFER = 0  # The small batches would otherwise grow their caches in another way.
    counts = {}
    for rows, points in [(4, 5), (24, 11)]:
        for name, (graph, data) in work(rows, points).items():
            result, count = measured(on_device, name, graph, data)
            xr.testing.assert_allclose(result, measured(on_cpu, name, graph, data)[0], atol=1e-4)
            counts.setdefault(name, {})[f"{rows} rows x {points} points"] = count
    print(json.dumps({"work": counts, "steps": waits_in_a_step(on_cpu, on_device)}))


if __name__ == "__main__":
    main()
