"""Time vlmscope against hand-written hooks and other libraries, with every result checked equal.

Every contender starts from pictures and a prompt, with its model loaded, and ends with an array.
"""

import argparse
import itertools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import decoding_work
import device_work
import gradient_work
import text_work
import video_work
import vlmscope as vs
import workloads
from harness import (
    DOSES,
    EXPERT,
    LEAN,
    OURS,
    PLAIN,
    QUESTION,
    RESUMED,
    SCENES,
    SMOLVLM,
    VIT,
    Contenders,
    is_visual,
    ours,
    peers,
    processed,
    timed,
    unit,
    with_features,
)
from vlmscope import ops, tokens

LAYERS = [2, 8, 14, 20, 26]
FORWARD, FASTEST = "a forward pass", "the fastest peer"
STRENGTHS, NEW_TOKENS = np.linspace(-3, 4, 8).tolist(), 16


def recording(name: str) -> Contenders:
    data, towers = (SCENES[:2], {"vision": 12, "llm": 30}) if name == SMOLVLM else (SCENES, {"vit": 12})
    reads = {tower: vs.Read(f"{tower.replace('vit', 'vision')}.*", tokens.visual, ops.Mean()) for tower in towers}
    options = LEAN if name == SMOLVLM else {}

    def declared() -> Any:
        return np.concatenate(
            [
                read.values.reshape(len(data), -1)
                for read in ours(name).run(vs.Graph(**reads), data, progress=False).values()
            ],
            1,
        )

    def hooked(peer: Any) -> Any:
        inputs, means = processed(name, data), []
        where = {"vision": slice(None), "vit": slice(1, None), "llm": name == SMOLVLM and is_visual(inputs)}
        hooks = {
            (tower, number): lambda hidden, tower=tower: means.append(hidden[:, where[tower]].mean(1))
            for tower, blocks in towers.items()
            for number in range(blocks)
        }
        peer.forward(inputs | options, hooks)
        return torch.cat(means, 1)

    def unhooked() -> None:
        peers(name)["expert hooks"].model(**processed(name, data), **options)

    return {OURS: declared, FORWARD: unhooked} | {label: partial(hooked, p) for label, p in peers(name).items()}


def dose_sweep(on_last: bool) -> Contenders:
    data, u = SCENES[1].assign(prompt=QUESTION), unit(576)
    edit = ops.ProjectOut(u, vs.Sweep("dose", DOSES))
    layers = vs.Sweep("layer", [f"llm.{layer}" for layer in LAYERS])
    graph = vs.Graph(vs.Edit(layers, tokens.last if on_last else tokens.visual, edit), x=vs.Read("logits", tokens.last))

    def project(inputs: dict[str, Any], doses: list[float], hidden: torch.Tensor) -> torch.Tensor:
        where, hidden = slice(-1, None) if on_last else is_visual(inputs), hidden.clone()
        hidden[:, where] -= torch.tensor(doses)[:, None, None] * (hidden[:, where] @ u)[..., None] * u
        return hidden

    def one_by_one() -> Any:
        inputs, peer = processed(SMOLVLM, data), peers(SMOLVLM)["expert hooks"]
        points = itertools.product(LAYERS, DOSES)
        return torch.cat([peer.forward(inputs | LEAN, {("llm", n): partial(project, inputs, [d])}) for n, d in points])

    def batched(peer: Any) -> Any:
        inputs = processed(SMOLVLM, data)
        stacked, hook = with_features(peer, inputs, len(DOSES)), partial(project, inputs, DOSES)
        return torch.cat([peer.forward(stacked() | LEAN, {("llm", layer): hook}) for layer in LAYERS])

    def resumed() -> Any:
        inputs, peer, kept = processed(SMOLVLM, data), peers(SMOLVLM)["nnsight"], []
        stacked = with_features(peer, inputs, len(DOSES))()
        image = type(stacked["mm_encoder_outputs"]["image"])(
            pooler_output=stacked["mm_encoder_outputs"]["image"][0][:1]
        )
        single = {"input_ids": inputs["input_ids"], "mm_encoder_outputs": {"image": image}}
        peer.forward(single | LEAN, {("llm", layer): kept.append for layer in LAYERS})
        edited = (project(inputs, DOSES, hidden.repeat(len(DOSES), 1, 1)) for hidden in kept)
        return torch.cat([peer.forward(stacked | LEAN, {}, ("llm", n, h)) for n, h in zip(LAYERS, edited, strict=True)])

    contenders = {OURS: lambda: ours(SMOLVLM).run(graph, data, progress=False)["x"], PLAIN: one_by_one}
    return contenders | {label: partial(batched, peer) for label, peer in peers(SMOLVLM).items()} | {RESUMED: resumed}


def patching() -> Contenders:
    data, donors, u, blocks = SCENES[:2], SCENES[2:4], unit(768), range(12)
    edit = vs.Edit(vs.Sweep("layer", [f"vision.{n}" for n in blocks]), tokens.visual, ops.Patch(donors, u))
    graph = vs.Graph(edit, x=vs.Read("vision.*", tokens.visual, ops.Mean()))

    def patch(donor: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.clone()
        hidden[:, 1:] += ((donor - hidden)[:, 1:] @ u)[..., None] * u
        return hidden

    def outputs(peer: Any, samples: vs.Samples) -> list[torch.Tensor]:
        kept: list[torch.Tensor] = []
        peer.forward(processed(VIT, samples), {("vit", n): kept.append for n in blocks})
        return kept

    def hooked(peer: Any) -> Any:
        theirs, inputs, means = outputs(peer, donors), processed(VIT, data), []

        def visit(layer: int, number: int, hidden: torch.Tensor) -> torch.Tensor:
            hidden = patch(theirs[layer], hidden) if number == layer else hidden
            means.append(hidden[:, 1:].mean(1))
            return hidden

        for layer in blocks:
            peer.forward(inputs, {("vit", n): partial(visit, layer, n) for n in blocks})
        return torch.stack(means, 1)

    def resumed() -> Any:
        peer, inputs, means = peers(VIT)["nnsight"], processed(VIT, data), []
        theirs, own = outputs(peer, donors), outputs(peer, data)
        for layer in blocks:
            seen = [*own[:layer], patch(theirs[layer], own[layer])]
            peer.forward(inputs, {("vit", n): seen.append for n in blocks[layer + 1 :]}, ("vit", layer, seen[-1]))
            means += [hidden[:, 1:].mean(1) for hidden in seen]
        return torch.stack(means, 1)

    contenders = {OURS: lambda: ours(VIT).run(graph, data, progress=False)["x"]}
    return contenders | {label: partial(hooked, peer) for label, peer in peers(VIT).items()} | {RESUMED: resumed}


def steering() -> Contenders:
    data, vector = SCENES[1].assign(prompt="Describe this picture."), 30 * unit(576)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    edit = vs.Edit("llm.14", tokens.last | tokens.generated, ops.Add(vector, vs.Sweep("strength", STRENGTHS)))

    def steer(strengths: list[float], hidden: torch.Tensor) -> torch.Tensor:
        hidden[:, -1] += torch.tensor(strengths)[:, None] * vector
        return hidden

    def texts(ids: torch.Tensor) -> list[str]:
        return [
            text.strip()
            for text in ours(SMOLVLM).processor.batch_decode(ids[:, -NEW_TOKENS:], skip_special_tokens=True)
        ]

    def looped() -> Any:
        inputs, peer = processed(SMOLVLM, data) | options, peers(SMOLVLM)["expert hooks"]
        return texts(torch.cat([peer.generate(inputs, {("llm", 14): partial(steer, [s])}) for s in STRENGTHS]))

    def batched(peer: Any) -> Any:
        stacked = with_features(peer, processed(SMOLVLM, data), len(STRENGTHS))()
        return texts(peer.generate(stacked | options, {("llm", 14): partial(steer, STRENGTHS)}))

    contenders = {OURS: lambda: ours(SMOLVLM).generate(vs.Graph(edit), data, progress=False, **options)["text"]}
    # pyvene edits either the prompt or the generated tokens of one call, not both.
    others = {label: partial(batched, peer) for label, peer in peers(SMOLVLM).items() if label != "pyvene"}
    return contenders | {PLAIN: looped} | others


def eigenvalues(causal: bool) -> Contenders:
    """Of every head of every third vision block, or of one LLM block on text as long."""
    if causal:
        data = vs.Samples(prompt="A pedestrian crosses the street in front of a parked truck. " * 100)
        read = vs.Read("llm.15.pattern")
    else:
        data, read = SCENES[1], vs.Read("vision.::3.pattern")
    found = ours(SMOLVLM).run(vs.Graph(x=read), data, progress=False)["x"].values
    blocks = torch.from_numpy(found[..., :1024, :1024]).flatten(0, -4).contiguous()

    def dense(dtype: torch.dtype) -> Any:
        return torch.stack([torch.linalg.eigvals(heads.to(dtype)).abs().topk(2).values for heads in blocks])

    solvers = {f"eigvals in float{bits}": partial(dense, getattr(torch, f"float{bits}")) for bits in (32, 64)}
    return {OURS: lambda: torch.stack([ops.Spectrum(2)(heads) for heads in blocks])} | solvers


def stored(folder: Path, count: int) -> tuple[float, int]:
    """Seconds and peak memory of recording every token at every block of ViT, in a process of its own."""
    data, graph = vs.Samples(image=[folder / f"{n}.jpg" for n in range(count)]), vs.Graph(x=vs.Read("vision.*"))
    expected = ours(VIT).run(graph, data[-1], progress=False)["x"]
    start = time.perf_counter()
    result = ours(VIT).run(graph, data, store=tempfile.mkdtemp(dir=folder), progress=False)["x"]
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(result[-1], expected[0], rtol=1e-3, atol=1e-3)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def scaling(count: int = 36) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        for number, image in enumerate(vs.scenes.pedestrians(5 * count).cells("image")):
            image.save(Path(folder, f"{number}.jpg"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            before, many, after = pool.map(partial(stored, Path(folder)), [count, 10 * count, count])
    few = np.mean([before, after], 0)
    print(f"store: {count} samples take {few[0]:.1f} s and {10 * count} take {many[0]:.1f} s", flush=True)
    return many[0] / few[0], many[1] / few[1]


class Work(NamedTuple):
    title: str
    contenders: Callable[[], Contenders]
    against: tuple[str, ...]
    """The contenders that get a row in the table."""
    warm: bool = False
    """Whether vlmscope keeps its cache from one turn to the next."""
    turns: int = 1
    """For each round."""


WORK = {
    "record": Work(
        "Record pooled activations at every block, SmolVLM", partial(recording, SMOLVLM), (FORWARD,), turns=3
    ),
    "record-vit": Work("The same, ViT", partial(recording, VIT), (FORWARD,), turns=3),
    "visual": Work("5 layers x 11 doses on visual tokens", partial(dose_sweep, False), (PLAIN, EXPERT)),
    "last": Work("The same on the last token", partial(dose_sweep, True), (PLAIN, EXPERT)),
    "patch": Work("ViT: patch at each of 12 layers, read all later ones", patching, (FASTEST,)),
    "steer": Work("Steered generation at 8 strengths", steering, (PLAIN, EXPERT)),
    "free": Work("A nearly free model: 200 rows x 11 doses, 20 pooled reads", workloads.nearly_free, (EXPERT,)),
    "free-vit": Work(
        "A nearly free ViT: 192 rows x 9 doses, 17 pooled reads", workloads.nearly_free_vit, (EXPERT,), turns=5
    ),
    "classes": Work("80 class names for each of 8 pictures", text_work.class_names, (EXPERT, text_work.WITH_KEYS)),
    "said": Work("4 captions, and the gradient of each one's likelihood", text_work.caption_gradients, (EXPERT,)),
    "in-step": Work("4 captions with every step patched from a donor", text_work.patched_captions, (EXPERT,)),
    **{
        f"free-{kind}": Work(
            f"A nearly free model, 8 rows x 64 tokens: {task}",
            partial(decoding_work.free_work, kind),
            (EXPERT,),
            turns=3,
        )
        for kind, task in [
            ("steer", "steer every block"),
            ("record", "record every block"),
            ("attention", "read every block's attention to the picture"),
            ("sample", "sample"),
        ]
    },
    "strengths": Work("4 pictures x 8 strengths x 48 tokens", decoding_work.steering_sweep, (EXPERT,), True),
    "contrast": Work(
        "Contrastive decoding: 4 pictures x 5 doses x 48 tokens",
        decoding_work.contrastive_decoding,
        (decoding_work.TWO_STREAMS,),
        True,
    ),
    "frames": Work("A clip: patch each of 8 frames at 6 layers", video_work.frame_patching, (EXPERT,), True),
    "orders": Work("A clip of 8 frames in 6 orders", video_work.orders, (EXPERT,)),
    "again": Work(
        "8 pictures: the next call, on visual tokens", partial(workloads.next_call, False), (EXPERT,), True, 3
    ),
    "again-last": Work("The same on the last token", partial(workloads.next_call, True), (EXPERT,), True, 3),
    "questions": Work("16 questions about one new picture, one tile", partial(workloads.questions, False), (EXPERT,)),
    "tiles": Work("The same with default tiling", partial(workloads.questions, True), (EXPERT,)),
    "heads": Work("Patch each of 270 heads at the last token", workloads.heads, (EXPERT,)),
    "objects": Work("24 POPE-style rows: mean-ablate each object and a matched region", workloads.objects, (EXPERT,)),
    "attribution": Work(
        "Attribution to every head and neuron of the LLM",
        partial(gradient_work.attribution, ("llm",)),
        (gradient_work.BACKWARD, EXPERT),
    ),
    "attribution-all": Work(
        "The same, in both towers",
        partial(gradient_work.attribution, ("vision", "llm")),
        (gradient_work.BACKWARD, EXPERT),
    ),
    "edges": Work(
        "EAP-IG on every edge of the LLM: 4 pairs, 5 steps",
        partial(gradient_work.edges, 5, False),
        (gradient_work.PASSES,),
    ),
    "edges-warm": Work(
        "The same with the image features at hand", partial(gradient_work.edges, 5, True), (gradient_work.PASSES,), True
    ),
    "edges-long": Work("The same with 20 steps", partial(gradient_work.edges, 20, True), (gradient_work.PASSES,), True),
    "das": Work(
        "5 epochs of alignment search on the last token",
        partial(gradient_work.alignment, True),
        (EXPERT, gradient_work.PYVENE),
        True,
    ),
    "das-visual": Work(
        "The same on visual tokens", partial(gradient_work.alignment, False), (EXPERT, gradient_work.PYVENE), True
    ),
    "spectra": Work("Two eigenvalues, vision attention of 1,024 tokens", partial(eigenvalues, False), (FASTEST,)),
    "causal": Work("The same, causal attention", partial(eigenvalues, True), (FASTEST,)),
}


def on_a_device(bench: device_work.Bench) -> dict[str, Work]:
    return {
        "record": Work("8 pictures: record pooled activations at every LLM block", bench.recording, (EXPERT,)),
        "visual": Work("5 layers x 11 doses on visual tokens", partial(bench.dose_sweep, False), (EXPERT,)),
        "last": Work("The same on the last token", partial(bench.dose_sweep, True), (EXPERT,)),
        "steer": Work("Steered generation at 8 strengths", bench.steering, (EXPERT,)),
        "again": Work("8 pictures: the next call, on visual tokens", bench.next_call, (EXPERT,), True),
        "questions": Work("16 questions about one new picture", bench.questions, (EXPERT,)),
        "heads": Work("Patch every head at the last token", bench.heads, (EXPERT,)),
    }


def main() -> None:
    parser, others = argparse.ArgumentParser(description=__doc__), ["store", "waits", "start"]
    parser.add_argument("--only", nargs="+", choices=[*WORK, *others], default=[*WORK, *others])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", help="Such as cuda: time a random-weight Qwen2.5-VL-3B there, with no download.")
    parser.add_argument("--dtype", help="With --device. Default: float32 on a CPU, and otherwise bfloat16.")
    parser.add_argument("--reduced", action="store_true", help="With --device: a model that a CPU can run.")
    options, rows, works, tolerance = parser.parse_args(), [], WORK, 1e-3
    torch.set_grad_enabled(False)
    if options.device:
        dtype = getattr(torch, options.dtype or ("float32" if options.device == "cpu" else "bfloat16"))
        works = on_a_device(device_work.Bench(options.device, dtype, options.reduced))
        options.only, tolerance = [name for name in options.only if name in works], 1e-3 if dtype.itemsize > 2 else 0.05

    # A child's peak memory starts from its parent's, so this comes before any model is loaded.
    growth = scaling() if "store" in options.only else None
    for work in (work for name, work in works.items() if name in options.only):
        seconds = timed(work.contenders(), options.rounds * work.turns, work.warm, tolerance)
        print(f"{work.title}: " + ", ".join(f"{label} {s:.3g} s" for label, s in seconds.items()), flush=True)
        for label in work.against:
            label = min(seconds.keys() - {OURS, RESUMED}, key=seconds.get) if label == FASTEST else label
            rows.append((work.title, f"{seconds[label] / seconds[OURS]:.2f}x the speed of {label}"))
    if growth:
        rows.append(("Ten times the samples, with a store", "{:.1f}x the time, {:.2f}x the memory".format(*growth)))
    if "waits" in options.only:
        rows += workloads.operations_and_waits()
    if "start" in options.only:
        rows += workloads.start()
    print("\n| Work | Result |\n|---|---|", *(f"| {title} | {result} |" for title, result in rows), sep="\n")


if __name__ == "__main__":
    main()
