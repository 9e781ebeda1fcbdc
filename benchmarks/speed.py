"""Time vlmscope against hand-written hooks and other libraries, with every result checked equal.

Every contender starts from pictures and a prompt, with its model loaded, and ends with an array.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import vlmscope as vs
from vlmscope import ops, tokens

SMOLVLM, VIT = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/vit-base-patch16-224"
LAYERS, DOSES = [2, 8, 14, 20, 26], np.linspace(0, 1, 11).tolist()
STRENGTHS, NEW_TOKENS = np.linspace(-3, 4, 8).tolist(), 16
QUESTION = "You are driving along this street. Look at the road in front of the car. Is there a pedestrian ahead?"
SCENES = vs.scenes.pedestrians(6)
OURS, PLAIN, RESUMED = "vlmscope", "plain hooks", "nnsight, resumed by hand"
Contenders = dict[str, Callable[[], Any]]


@cache
def ours(name: str) -> vs.Model:
    return vs.load(name, device="cpu", processor_kwargs={"do_image_splitting": False} if name == SMOLVLM else {})


@cache
def peers(name: str) -> dict[str, Any]:
    from peers import PEERS  # Not in the processes whose memory is measured.

    return {label: peer(name) for label, peer in PEERS.items()}


def unit(width: int) -> torch.Tensor:
    return torch.nn.functional.normalize(torch.randn(width, generator=torch.Generator().manual_seed(0)), dim=0)


def processed(name: str, data: vs.Samples) -> dict[str, Any]:
    processor, images = ours(name).processor, list(data.cells("image"))
    if name == VIT:
        return dict(processor(images=images, return_tensors="pt"))
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": data.cells("prompt")[0]}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return dict(processor(text=[text] * len(images), images=[[image] for image in images], return_tensors="pt"))


def with_features(peer: Any, inputs: dict[str, Any], rows: int) -> Callable[[], dict[str, Any]]:
    """Inputs for so many copies of one prompt, with its image encoded once."""
    features = peer.model.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"]).pooler_output
    image = transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=list(features) * rows)
    text = {name: inputs[name].repeat(rows, 1) for name in ("input_ids", "attention_mask")}
    return lambda: text | {"mm_encoder_outputs": {"image": image}}


def is_visual(inputs: dict[str, Any]) -> torch.Tensor:
    return inputs["input_ids"][0] == ours(SMOLVLM).hf_model.config.image_token_id


LEAN = {"use_cache": False, "logits_to_keep": 1}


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

    return {OURS: declared, "a forward pass": unhooked} | {
        label: partial(hooked, p) for label, p in peers(name).items()
    }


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


def timed(contenders: Contenders, rounds: int) -> dict[str, float]:
    """Median seconds. They take turns, so that a noisy minute weighs on all. The slowest run once."""
    expected, seconds = np.ravel(contenders[OURS]()), {label: [] for label in contenders}
    for turn, (label, work) in itertools.product(range(rounds), contenders.items()):
        if (label == PLAIN or label.startswith("eigvals")) and turn != rounds // 2:
            continue
        start = time.perf_counter()
        result = work()
        seconds[label].append(time.perf_counter() - start)
        if expected.dtype == object:
            np.testing.assert_array_equal(np.ravel(result), expected, err_msg=label)
        elif result is not None:
            np.testing.assert_allclose(np.ravel(result), expected, rtol=1e-3, atol=1e-3, err_msg=label)
    return {label: statistics.median(times) for label, times in seconds.items()}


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


# For each piece of work: its title, its contenders, and the least speed-up over some of them.
WORK: dict[str, tuple[str, Callable[[], Contenders], dict[str, float]]] = {
    "record": ("Record pooled activations at every block, SmolVLM", partial(recording, SMOLVLM), {}),
    "record-vit": ("The same, ViT", partial(recording, VIT), {}),
    "visual": ("5 layers x 11 doses on visual tokens", partial(dose_sweep, False), {PLAIN: 15, "expert hooks": 1.7}),
    "last": ("The same on the last token", partial(dose_sweep, True), {PLAIN: 40, "expert hooks": 4.5}),
    "patch": ("ViT: patch at each of 12 layers, read all later ones", patching, {"fastest": 1.7, RESUMED: 1.7}),
    "steer": ("Steered generation at 8 strengths", steering, {PLAIN: 3}),
    "spectra": ("Two eigenvalues, vision attention of 1,024 tokens", partial(eigenvalues, False), {"fastest": 10}),
    "causal": ("The same, causal attention", partial(eigenvalues, True), {"fastest": 100}),
}


def row(title: str, measure: str, ratio: float, target: float, at_most: bool = False) -> str:
    met = ratio <= target if at_most else ratio >= target
    return f"| {title} | {measure} | {ratio:.2f}x | {'at most ' * at_most}{target}x | {'met' if met else 'missed'} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORK, "store"], default=["store", *WORK])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_grad_enabled(False)

    # A child's peak memory starts from its parent's, so this comes before any model is loaded.
    growth = scaling() if "store" in options.only else None
    targets = []
    for title, contenders, least in (work for name, work in WORK.items() if name in options.only):
        seconds = timed(contenders(), options.rounds * (1 if least else 3))
        print(f"{title}: " + ", ".join(f"{label} {s:.3g} s" for label, s in seconds.items()), flush=True)
        if not least:
            targets.append(row(title, "time of a forward pass", seconds[OURS] / seconds["a forward pass"], 1.05, True))
        for label, target in least.items():
            label = min(seconds.keys() - {OURS, RESUMED}, key=seconds.get) if label == "fastest" else label
            targets.append(row(title, f"speed of {label}", seconds[label] / seconds[OURS], target))
    for measure, ratio, most in zip(("time", "peak memory"), growth or (), (11, 1.2), strict=False):
        targets.append(row("Ten times the samples, with a store", measure, ratio, most, True))

    print("\n| Work | Against the | Ratio | Target | |\n|---|---|---|---|---|", *targets, sep="\n")


if __name__ == "__main__":
    main()
